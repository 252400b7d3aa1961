//! `metadata_path`. Guests ask from their own namespaces, and the stand-in for Nova listens on the
//! loopback device of their host's.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use neutron_lab::{Agent, Cloud, Host, Ini, Network, PATIENCE, Signal, Vm, eventually};
use serde_json::{Value, json};

use crate::{AGENT, CIDR, ask, options, restart_changes_no_flow};

const URL: &str = "http://169.254.169.254/latest";
const SECRET: &str = "not-for-guests";

/// Answers each request with its own head, and keeps those.
struct Nova(Arc<Mutex<Vec<String>>>);

impl Nova {
    fn on(host: &Host) -> Self {
        let listener = host.netns().enter(|| TcpListener::bind("127.0.0.1:8775")).unwrap();
        let heard = Arc::<Mutex<Vec<String>>>::default();
        let log = heard.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let head = head(&stream);
                log.lock().unwrap().push(head.clone());
                let _ = write!(
                    stream,
                    "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{head}",
                    head.len()
                );
            }
        });
        Self(heard)
    }

    fn has_heard(&self, text: &str) -> bool {
        self.0.lock().unwrap().iter().any(|head| head.contains(text))
    }
}

fn head(stream: &TcpStream) -> String {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).map(|line| line.to_lowercase() + "\n").collect()
}

fn with_metadata(firewall: &str) -> Ini {
    options("qos,metadata_path", firewall).set("METADATA", "metadata_proxy_shared_secret", SECRET)
}

fn guest(host: &Host, network: &Network, fields: Value) -> Vm {
    let vm = host.boot_vm(network, fields);
    vm.sh("ip route add 169.254.169.254 dev eth0");
    vm
}

fn get(vm: &Vm, arguments: &str) -> Option<String> {
    let output = vm.output(&format!("curl --noproxy '*' -gfsS --max-time 1 {arguments}"));
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
}

/// Checks that Nova is told that the guest is `instance`, and returns the request.
#[track_caller]
fn assert_is(vm: &Vm, instance: &str, arguments: &str) -> String {
    let head = eventually(&format!("{instance} to get {arguments}"), || get(vm, arguments));
    let signed = vm.sh(&format!("printf {instance} | openssl dgst -sha256 -hmac {SECRET}"));
    for header in [
        format!("x-instance-id: {instance}\n"),
        format!("x-tenant-id: {}\n", vm.port()["project_id"].as_str().unwrap()),
        format!("x-instance-id-signature: {}\n", signed.rsplit(' ').next().unwrap()),
    ] {
        assert!(head.contains(&header), "no {header}in\n{head}");
    }
    head
}

fn proxy_pid(host: &Host) -> String {
    host.sh(&format!(
        "cat {}/external/pids/host_metadata_proxy.pid.haproxy",
        host.state_path().display()
    ))
}

#[test]
fn a_guest_reads_its_own_metadata_whatever_it_claims() {
    let cloud = Cloud::attach();
    let options = with_metadata("openvswitch").set("METADATA", "host_proxy_listen_port", 8080);
    let [host] = &cloud.ovs_hosts(&options);
    let nova = Nova::on(host);
    let [red, blue] = [(); 2].map(|()| cloud.network("vxlan", CIDR));
    cloud.subnet(&red.id, "2001:db8:1::/64", json!({}));
    let at = |ips: &[&str]| Value::from_iter(ips.iter().map(|ip| json!({"ip_address": ip})));
    let addresses = at(&["10.0.0.5", "10.0.0.6", "2001:db8:1::5"]);
    let a =
        guest(host, &red, json!({"device_id": "a", "fixed_ips": addresses, "security_groups": []}));
    // It has the same addresses on another network.
    let twin = json!({"device_id": "twin", "fixed_ips": at(&["10.0.0.5"]), "mac_address": a.mac()});
    let twin = guest(host, &blue, twin);
    let open = json!({"device_id": "open", "fixed_ips": at(&["10.0.0.9"]), "port_security_enabled": false});
    let open = guest(host, &red, open);

    assert!(assert_is(&a, "a", URL).contains("x-forwarded-for: 10.0.0.5\n"));
    assert!(assert_is(&a, "a", &format!("--interface 10.0.0.6 {URL}")).contains(": 10.0.0.6\n"));
    assert_is(&a, "a", "'http://[fe80::a9fe:a9fe%25eth0]/latest'");
    assert_is(&twin, "twin", URL);
    let claims =
        ["X-Instance-ID", "x_instance_id", "X.Tenant.ID", "X-Metadata-Provider", "X-Forwarded-For"];
    let claims = claims.map(|name| format!("-H '{name}: forged' ")).concat();
    assert!(!assert_is(&open, "open", &format!("{claims} {URL}")).contains("forged"));
    assert_is(&open, "open", "http://169.254.169.254/admin/stats");
    let answer = ask(host, &options, &format!("flows --port {}", a.id()));
    assert!(answer.contains("metadata_path"), "{answer}");
    let question = format!("explain --from {} --to 169.254.169.254 --proto tcp --port 80", a.id());
    let answer = ask(host, &options, &question);
    assert!(answer.contains("hands it to this host's metadata proxy"), "{answer}");
    let answer = ask(host, &options, "check");
    assert!(answer.contains("Problems") && !answer.contains("flows of br-"), "{answer}");

    // With no port security, it can take another's MAC address and either of its IP addresses.
    let provider = host.vsctl(&format!("get Port {} other_config:provider_ip", a.ovs_port()));
    let (provider, victim) = (provider.trim_matches('"'), a.wire());
    open.sh(&format!("ip address add 10.0.0.5/32 dev eth0; ip address add {provider}/32 dev eth0"));
    open.sh("ip route add 240.0.0.1 dev eth0");
    for mac in [open.mac(), a.mac()] {
        open.sh(&format!(
            "ip link set eth0 address {mac}
             ip neighbour replace 169.254.169.254 lladdr fa:16:ee:ff:ff:ff dev eth0
             ip neighbour replace 240.0.0.1 lladdr fa:16:ee:00:00:01 dev eth0"
        ));
        let asks = [("10.0.0.5", URL), (provider, URL), (provider, "http://240.0.0.1:8080")];
        std::thread::scope(|scope| {
            for (source, url) in asks {
                let (open, arguments) = (&open, format!("--interface {source} {url}/stolen"));
                scope.spawn(move || assert_eq!(get(open, &arguments), None, "{arguments}"));
            }
        });
    }
    assert!(!nova.has_heard("stolen"));
    let is_answer = |frame: &[u8]| {
        frame.get(26..30) == Some(&[169, 254, 169, 254]) && frame.get(47) == Some(&0x12)
    };
    assert_eq!(victim.receive(std::time::Duration::from_millis(100), is_answer), None);

    let state = host.state_path();
    assert_eq!(host.sh(&format!("stat -c %a {}/host_metadata_proxy.map", state.display())), "600");
    let listening = host.sh("ss -Hltn sport = :8080");
    assert!(listening.lines().all(|line| line.contains("%tap-meta")), "{listening}");
    assert!(!host.log(AGENT).contains(SECRET));
}

#[test]
fn the_proxy_lasts_through_changes_and_restarts() {
    let cloud = Cloud::attach();
    let options = with_metadata("iptables_hybrid").set("agent", "enable_distributed_routing", true);
    let [host] = &cloud.ovs_hosts(&options);
    let _nova = Nova::on(host);
    let network = cloud.network("vxlan", CIDR);
    let a = guest(host, &network, json!({"device_id": "a"}));
    assert_is(&a, "a", URL);
    let pid = proxy_pid(host);

    let service = (Ipv4Addr::new(169, 254, 169, 254), 80);
    let b = guest(host, &network, json!({"device_id": "b"}));
    assert_is(&b, "b", URL);
    let mut begun = a.netns().enter(|| TcpStream::connect(service)).unwrap();
    begun.write_all(b"GET /latest HTTP/1.1\r\n").unwrap();
    cloud.update("port", b.id(), json!({"device_id": "c"}));
    eventually("the new instance", || {
        get(&b, URL).is_some_and(|it| it.contains("instance-id: c\n"))
    });
    begun.write_all(b"Host: lab\r\n\r\n").unwrap();
    begun.set_read_timeout(Some(PATIENCE)).unwrap();
    assert!(head(&begun).starts_with("http/1.1 200"));

    // A guest that holds all the connections that it may shuts out only itself.
    let mut hoard = Vec::new();
    eventually("the limit", || {
        hoard.extend(b.netns().enter(|| [(); 40].map(|()| TcpStream::connect(service).ok())));
        get(&b, URL).is_none()
    });
    assert_is(&a, "a", URL);
    drop(hoard);
    assert_is(&b, "c", URL);

    cloud.update("port", b.id(), json!({"device_id": "c\n240.0.0.2 c"}));
    eventually("the fault to show", || {
        ask(host, &options, "status").contains("its device_id is not")
    });
    assert_eq!(get(&b, URL), None);

    restart_changes_no_flow(host, &options, || drop(assert_is(&a, "a", URL)));
    assert_is(&a, "a", URL);
    assert_eq!(proxy_pid(host), pid);

    host.sh(&format!("kill -KILL {pid}"));
    host.wait_log(AGENT, "started the metadata proxy");
    assert_is(&a, "a", URL);
    host.restart_vswitchd(Signal::SIGKILL);
    assert_is(&a, "a", URL);
    host.vsctl("del-br br-meta");
    assert_is(&a, "a", URL);
}

#[test]
fn nova_is_reached_over_tls_only_if_its_certificate_is_trusted() {
    let cloud = Cloud::attach();
    let host = &cloud.host();
    let dir = host.dir().display();
    host.sh(&format!(
        "cd {dir}; for name in nova client; do
             openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1 \
                 -keyout $name.key -out $name.crt 2>/dev/null
         done"
    ));
    let files = format!("-cert {dir}/nova.crt -key {dir}/nova.key -CAfile {dir}/client.crt");
    host.start("nova", &format!("openssl s_server -accept 127.0.0.1:8775 -www -Verify 1 {files}"));
    let trusting = |name| {
        with_metadata("noop")
            .set("METADATA", "nova_metadata_protocol", "https")
            .set("METADATA", "auth_ca_cert", format!("{dir}/{name}.crt"))
            .set("METADATA", "nova_client_cert", format!("{dir}/client.crt"))
            .set("METADATA", "nova_client_priv_key", format!("{dir}/client.key"))
    };
    host.start_agent(Agent::Ovs, &trusting("nova"));
    host.wait_registered(Agent::Ovs);
    let vm = guest(host, &cloud.network("local", CIDR), json!({}));
    eventually("an answer", || get(&vm, URL));

    host.replace_agent(Signal::SIGTERM, Agent::Ovs, &trusting("client"));
    host.wait_log(AGENT, "started the metadata proxy");
    let status =
        format!("curl --noproxy '*' -s --max-time 10 -o /dev/null -w '%{{http_code}}' {URL}");
    eventually("a refusal", || vm.output(&status).stdout == b"503");
}

#[test]
#[ignore = "it starts upstream's agent"]
fn either_agent_takes_over_from_the_other() {
    let cloud = Cloud::attach();
    let (host, options) = (&cloud.host(), with_metadata("openvswitch"));
    let _nova = Nova::on(host);
    host.add_bridge("br-meta");
    host.start_agent(Agent::UpstreamOvs, &options);
    host.wait_registered(Agent::Ovs);
    let vm = guest(host, &cloud.network("vxlan", CIDR), json!({"device_id": "a"}));
    let provider = || host.vsctl(&format!("get Port {} other_config:provider_ip", vm.ovs_port()));
    assert_is(&vm, "a", URL);
    let first = provider();
    // Only our proxy names the guest's address.
    for (agent, is_ours) in [(Agent::Ovs, true), (Agent::UpstreamOvs, false), (Agent::Ovs, true)] {
        host.replace_agent(Signal::SIGTERM, agent, &options);
        host.wait_log(AGENT, if is_ours { "pass 1:" } else { "Cleaning stale br-int flows" });
        eventually("the other proxy", || {
            get(&vm, URL).is_some_and(|it| it.contains("x-forwarded-for") == is_ours)
        });
        assert_is(&vm, "a", URL);
        assert_eq!(provider(), first);
    }
}
