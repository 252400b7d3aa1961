//! What takes a broker of one's own: TLS, lost queues, a resource alarm, a restart, and a split.

use agent_rpc::{ConnectionState, Error, Event, Source, Target, Transport};
use neutron_lab::{Cloud, Controller, Node, PATIENCE, Proxy, Signal, binary, quote};
use serde_json::json;

use crate::support::*;

const BROKER: &str = "rabbitmq";

/// Makes two authorities, and from the first a certificate for `localhost` and one for `guest`.
const CERTIFICATES: &str = r#"
new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
    -keyout $1.key -out $1.pem -subj /CN=$1 "${@:2}" 2>/dev/null; }
new ca
new other-ca
for name in localhost guest; do
    new $name -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:$name
done
"#;

fn rabbitmq(node: &Node, program: &str) -> String {
    let dir = node.dir().display();
    format!(
        "env HOME={dir} RABBITMQ_NODENAME=own@localhost RABBITMQ_CONFIG_FILE={dir}/own.conf \
         RABBITMQ_ENABLED_PLUGINS_FILE={dir}/plugins RABBITMQ_MNESIA_BASE=/run/own \
         RABBITMQ_LOG_BASE={dir} RABBITMQ_LOGS=- RABBITMQ_CONF_ENV_FILE=/nonexistent \
         ERL_FLAGS='+S 1:1 +sbwt none' /usr/lib/rabbitmq/bin/{program}"
    )
}

#[test]
fn tls_lost_queues_a_blocked_broker_and_a_restart() {
    let node = Node::new("broker");
    let dir = node.dir().display().to_string();
    node.sh(&format!("cd {dir}\n{CERTIFICATES}"));
    node.write("plugins", "[rabbitmq_auth_mechanism_ssl].");
    node.write(
        "own.conf",
        format!(
            "listeners.ssl.default = 5671\nssl_options.cacertfile = {dir}/ca.pem\n\
             ssl_options.certfile = {dir}/localhost.pem\nssl_options.keyfile = {dir}/localhost.key\n\
             ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n\
             ssl_cert_login_from = common_name\n\
             auth_mechanisms.1 = AMQPLAIN\nauth_mechanisms.2 = EXTERNAL\n"
        ),
    );
    node.start(BROKER, &rabbitmq(&node, "rabbitmq-server"));
    run_in(node.netns(), async || {
        // It starts before the broker does.
        let transport = connect("rabbit://guest:guest@127.0.0.1/?rabbit_interval_max=1");
        booted(&transport).await;
        let (mut server, target) = server(&transport).await;
        tls(&dir).await;
        old_names_and_the_systems_authorities(&node);
        lost_queues(&node).await;

        let watermark = |limit| {
            node.sh(&rabbitmq(&node, &format!("rabbitmqctl set_vm_memory_high_watermark {limit}")))
        };
        let (hurried, args) = (target.clone().timeout(BRIEF), json!({}));
        let nowhere = Target::new(unique()).timeout(BRIEF);
        let stopping = connect("rabbit://guest:guest@127.0.0.1/");
        reach(&stopping, ConnectionState::Connected).await;
        watermark("0");
        for transport in [&transport, &stopping] {
            // The broker blocks a connection when it next publishes.
            soon("a block", async {
                while transport.state() != ConnectionState::Blocked {
                    let _ = transport.cast(&nowhere, "echo", &args).await;
                }
            })
            .await;
        }
        let outcome = transport.call::<()>(&hurried, "echo", &args).await;
        assert!(
            matches!(&outcome, Err(Error::Unavailable(why)) if why.contains("memory")),
            "{outcome:?}"
        );
        soon("a stop while blocked", stopping.close()).await;
        watermark("0.9");
        round_trip(&transport, &mut server, &target).await;

        node.signal_group(BROKER, Signal::SIGKILL);
        node.wait_exit(BROKER);
        node.start_again(BROKER);
        assert!(matches!(next(&mut server).await, Event::Interrupted(_)));
        booted(&transport).await;
        while !matches!(next(&mut server).await, Event::Established) {}
        round_trip(&transport, &mut server, &target).await;
    });
}

/// Waits for a connection to a broker that is starting, which on a busy machine takes long.
async fn booted(transport: &Transport) {
    let connecting = transport.state_after(ConnectionState::Connecting);
    let state = tokio::time::timeout(4 * PATIENCE, connecting).await;
    assert_eq!(state, Ok(ConnectionState::Connected));
}

/// Leaves a reply queue and a host's queue as a cluster with Khepri does when their node is down:
/// on record, but with no process. Declaring one is then not answered for over a minute.
async fn lost_queues(node: &Node) {
    const LOSE: &str = r#"
        Dead = spawn(fun() -> ok end),
        Lose = fun(Queue) -> amqqueue:set_pid(Queue, Dead) end,
        [{atomic, ok} = mnesia:transaction(fun() ->
            rabbit_amqqueue:store_queue(Lose(element(2,
                rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, Name))))) end)
            || Name <- [<<"reply_h:p:1">>, <<"lost.host0">>]]."#;
    let url = "rabbit://guest:guest@127.0.0.1/?use_queue_manager=1&hostname=h&processname=p";
    let listen =
        |transport| established(serve(transport, Source::fanout_and_host("lost", "host0")));
    let before = connect(url);
    listen(&before).await;
    before.close().await;
    node.sh(&rabbitmq(node, &format!("rabbitmqctl eval {}", quote(LOSE))));

    let after = connect(url);
    round_trip(&after, &mut listen(&after).await, &Target::new("lost").host("host0")).await;
}

/// This takes a process of its own, as the trusted authorities come from its environment.
fn old_names_and_the_systems_authorities(node: &Node) {
    let dir = node.dir().display();
    for (host, more, is_refused) in [
        ("localhost", "", false),
        ("127.0.0.1", "", true),
        ("127.0.0.1", "ssl_enforce_hostname_verification = false", false),
    ] {
        let options = format!(
            "[DEFAULT]\ntransport_url = rabbit://guest:guest@{host}:5671/\nstate_path = {dir}\n\
             [oslo_messaging_rabbit]\nrabbit_use_ssl = true\n{more}\n\
             kombu_ssl_certfile = {dir}/guest.pem\nkombu_ssl_keyfile = {dir}/guest.key\n"
        );
        let (program, file) = (binary("ovs-agent"), node.write("agent.ini", options));
        let command = format!("{} --config-file {}", program.display(), file.display());
        node.start("agent", &format!("env SSL_CERT_FILE={dir}/ca.pem {command}"));
        node.wait_log(
            "agent",
            if is_refused { "not valid for name" } else { "connected to the broker" },
        );
        node.stop("agent", Signal::SIGTERM);
    }
}

async fn tls(dir: &str) {
    let client = format!("ssl_cert_file={dir}/guest.pem&ssl_key_file={dir}/guest.key");
    let url = |host: &str, ca: &str, more: &str| {
        format!("rabbit://{host}:5671/?ssl=1&ssl_ca_file={dir}/{ca}.pem&{more}")
    };
    let any_name = format!("{client}&ssl_enforce_hostname_verification=0");
    for url in [
        url("guest:guest@localhost", "ca", &client),
        url("no:one@localhost", "ca", &format!("{client}&rabbit_login_method=EXTERNAL")),
        url("guest:guest@127.0.0.1", "ca", &format!("{any_name}&tls_maximum_version=1.2")),
    ] {
        let transport = connect(&url);
        let (mut server, target) = server(&transport).await;
        round_trip(&transport, &mut server, &target).await;
    }
    for (url, why) in [
        (url("guest:guest@127.0.0.1", "ca", &client), "not valid for name"),
        (url("guest:guest@localhost", "other-ca", &client), "UnknownIssuer"),
        (url("guest:guest@127.0.0.1", "other-ca", &any_name), "UnknownIssuer"),
        (url("guest:guest@localhost", "ca", ""), "cannot connect"),
    ] {
        failure_naming(&connect(&url), why).await;
    }
    let missing = Transport::connect(settings(&url("localhost", "missing", &client)));
    assert_eq!(missing.unwrap_err().option, "ssl_ca_file");
}

/// Two brokers that know nothing of each other are what some partitions leave.
#[test]
fn a_broker_that_has_no_server_is_left_for_one_that_has() {
    let alone = Cloud::without_server();
    in_cloud(async |cloud| {
        let [near, far] = [cloud, &alone].map(|cloud| cloud.controller().netns());
        let (sound, split) =
            (cloud.broker_proxy(), Proxy::start(near, far, Controller::BROKER_ADDRESS));
        let (mut server, target) = server(&connect(&cloud.transport_url())).await;
        sound.cut();
        let [one, other] = [&sound, &split].map(Proxy::address);
        let transport = connect(&format!("rabbit://guest:guest@{one},guest:guest@{other}/"));
        let outcome = transport.call::<()>(&target, "echo", &json!({})).await;
        assert!(matches!(outcome, Err(Error::NoServer(_))), "{outcome:?}");

        sound.restore();
        reach(&transport, ConnectionState::Connecting).await;
        round_trip(&transport, &mut server, &target).await;
    });
}
