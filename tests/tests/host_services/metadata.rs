//! `metadata_path`. Guests ask from their own namespaces, and the stand-in for Nova listens on the
//! loopback device of their host's.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use neutron_lab::dhcp::{checksum, v4};
use neutron_lab::wire::{ethernet, ip_bytes};
use neutron_lab::{
    Agent, Cloud, Host, Ini, MetadataService, Network, PATIENCE, Signal, Vm, eventually,
};
use serde_json::{Value, json};

use crate::{AGENT, CIDR, ask, metric, options, restart_changes_no_flow};

pub(crate) const URL: &str = "http://169.254.169.254/latest";
const SECRET: &str = "not-for-guests";

pub(crate) fn with_metadata(firewall: &str) -> Ini {
    options("qos,metadata_path", firewall).set("METADATA", "metadata_proxy_shared_secret", SECRET)
}

fn guest(host: &Host, network: &Network, fields: Value) -> Vm {
    let vm = host.boot_vm(network, fields);
    vm.sh("ip route add 169.254.169.254 dev eth0");
    vm
}

/// Checks that Nova is told that the guest is `instance`, and returns the request.
#[track_caller]
pub(crate) fn assert_is(vm: &Vm, instance: &str, arguments: &str) -> String {
    let head = eventually(&format!("{instance} to get {arguments}"), || vm.curl(arguments));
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
    let nova = MetadataService::on(host);
    let [red, blue] = [(); 2].map(|()| cloud.network("vxlan", CIDR));
    cloud.subnet(&red.id, "2001:db8:1::/64", json!({}));
    let at = |ips: &[&str]| Value::from_iter(ips.iter().map(|ip| json!({"ip_address": ip})));
    let addresses = at(&[
        "10.0.0.5",
        "10.0.0.6",
        "10.0.0.71",
        "10.0.0.72",
        "10.0.0.73",
        "10.0.0.74",
        "2001:db8:1::5",
    ]);
    let a =
        guest(host, &red, json!({"device_id": "a", "fixed_ips": addresses, "security_groups": []}));
    // It has the same addresses on another network.
    let twin = json!({"device_id": "twin", "fixed_ips": at(&["10.0.0.5"]), "mac_address": a.mac()});
    let twin = guest(host, &blue, twin);
    let open = json!({"device_id": "open", "fixed_ips": at(&["10.0.0.9"]), "port_security_enabled": false});
    let open = guest(host, &red, open);

    assert!(assert_is(&a, "a", URL).contains("x-forwarded-for: 10.0.0.5\n"));
    for source in ["10.0.0.6", "10.0.0.74"] {
        let head = assert_is(&a, "a", &format!("--interface {source} {URL}"));
        assert!(head.contains(&format!(": {source}\n")), "{head}");
    }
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
                scope.spawn(move || assert_eq!(open.curl(&arguments), None, "{arguments}"));
            }
        });
    }
    assert!(!nova.has_heard("stolen"));
    let is_answer = |frame: &[u8]| {
        frame.get(26..30) == Some(&[169, 254, 169, 254]) && frame.get(47) == Some(&0x12)
    };
    assert_eq!(victim.receive(Duration::from_millis(100), is_answer), None);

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
    MetadataService::on(host);
    let network = cloud.network("vxlan", CIDR);
    let a = guest(host, &network, json!({"device_id": "a"}));
    assert_is(&a, "a", URL);
    let pid = proxy_pid(host);

    let service = (Ipv4Addr::new(169, 254, 169, 254), 80);
    let addresses = vec![json!({"subnet_id": network.subnet_id}); 2];
    let b = guest(host, &network, json!({"device_id": "b", "fixed_ips": addresses}));
    assert_is(&b, "b", URL);
    let mut begun = a.netns().enter(|| TcpStream::connect(service)).unwrap();
    begun.write_all(b"GET /latest HTTP/1.1\r\n").unwrap();
    cloud.update("port", b.id(), json!({"device_id": "c"}));
    eventually("the new instance", || {
        b.curl(URL).is_some_and(|it| it.contains("instance-id: c\n"))
    });
    begun.write_all(b"Host: lab\r\n\r\n").unwrap();
    begun.set_read_timeout(Some(PATIENCE)).unwrap();
    assert!(BufReader::new(&begun).lines().next().unwrap().unwrap().starts_with("HTTP/1.1 200"));

    // A guest that holds all the connections that it may shuts out only itself, at all its addresses.
    let mut hoard = Vec::new();
    eventually("the limit", || {
        hoard.extend(b.netns().enter(|| [(); 40].map(|()| TcpStream::connect(service).ok())));
        let sources = b.port()["fixed_ips"].as_array().unwrap().iter();
        let mut sources = sources.map(|it| it["ip_address"].as_str().unwrap());
        sources.all(|source| b.curl(&format!("--interface {source} {URL}")).is_none())
    });
    assert_is(&a, "a", URL);
    drop(hoard);
    assert_is(&b, "c", URL);

    cloud.update("port", b.id(), json!({"device_id": "c\n240.0.0.2 c"}));
    eventually("the fault to show", || {
        ask(host, &options, "status").contains("its device_id is not")
    });
    assert_eq!(b.curl(URL), None);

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

/// A guest's SYN to the metadata service.
fn syn(vm: &Vm, source_port: u16) -> Vec<u8> {
    let addresses = [ip_bytes(vm.ip()), v4("169.254.169.254")].concat();
    let mut ip = [&[0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0], &addresses[..]].concat();
    let rest = [0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 2, 16, 0, 0, 0, 0, 0];
    let mut tcp = [&source_port.to_be_bytes()[..], &rest].concat();
    let sums = [checksum(&ip), checksum(&[&addresses[..], &[0, 6, 0, 20], &tcp].concat())];
    ip[10..12].copy_from_slice(&sums[0].to_be_bytes());
    tcp[16..18].copy_from_slice(&sums[1].to_be_bytes());
    ethernet(vm.mac(), "fa:16:ee:ff:ff:ff", 0x0800, &[ip, tcp].concat())
}

#[test]
fn a_flood_is_metered_and_delays_no_other_guest() {
    const RATE: u64 = 2000;

    let cloud = Cloud::attach();
    let options = with_metadata("openvswitch").set("metrics", "listen", "127.0.0.1:9101");
    let [host] = &cloud.ovs_hosts(&options);
    MetadataService::on(host);
    let network = cloud.network("vxlan", CIDR);
    let [loud, quiet] =
        ["loud", "quiet"].map(|name| guest(host, &network, json!({"device_id": name})));
    assert_is(&loud, "loud", URL);
    assert_is(&quiet, "quiet", URL);
    assert_eq!(metric(host, "metadata_ports"), 2);
    let dropped = |vm: &Vm| -> u64 {
        let meter = 0x0a9f_0000 + host.ofport(vm.ovs_port()).unwrap();
        let counts = host.ofctl(&format!("meter-stats br-int meter={meter}"));
        counts.rsplit("packet_count:").next().unwrap().split(' ').next().unwrap().parse().unwrap()
    };
    let arrived = || -> u64 {
        host.sh("awk '$1 == \"tap-meta:\" { print $3 }' /proc/net/dev").parse().unwrap()
    };

    let (start, before) = (Instant::now(), arrived());
    let (wire, flood) = (loud.wire(), Vec::from_iter((1024..1124).map(|port| syn(&loud, port))));
    std::thread::scope(|scope| {
        let neighbour = scope.spawn(|| {
            eventually("the meter to drop packets", || dropped(&loud) > 0);
            // Nothing is asked twice, so nothing may be refused.
            for _ in 0..10 {
                let head = quiet.curl(&format!("--max-time {} {URL}", PATIENCE.as_secs()));
                assert!(head.is_some_and(|it| it.contains("x-instance-id: quiet\n")));
            }
        });
        while !neighbour.is_finished() {
            flood.iter().for_each(|frame| wire.send(frame));
            // This paces the flood, so that the lab's one switch thread can still forward.
            wire.receive(Duration::from_millis(5), |_| false);
        }
    });
    let (count, seconds) = (arrived() - before, start.elapsed().as_secs() + 3);
    assert!(count <= RATE * seconds, "{count} packets in {seconds} s");
    assert_eq!(dropped(&quiet), 0);
    assert_is(&loud, "loud", URL);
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
    eventually("an answer", || vm.curl(URL));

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
    MetadataService::on(host);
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
            vm.curl(URL).is_some_and(|it| it.contains("x-forwarded-for") == is_ours)
        });
        assert_is(&vm, "a", URL);
        assert_eq!(provider(), first);
    }
}
