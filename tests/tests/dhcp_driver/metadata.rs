//! The metadata proxy, between a guest with no way out and a backend that echoes requests.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;

use dhcp_driver::{IpVersion, Ipv6Mode, Outcome, RateLimit, Settings};
use neutron_lab::{Guest, Node, eventually};

use crate::client::connect;
use crate::fixture::{Host, add_port, add_subnet, on_host, remove_port};

const IPV4: &str = "169.254.169.254:80";
const ROUTER: &str = "7d1c5a0e-0000-4000-8000-000000000001";

fn isolated(settings: &mut Settings, _: &Node) {
    settings.metadata.isolated = true;
}

/// Starts the backend, the network, and a guest whose one route leads to the proxy.
fn start(host: &Host) -> Guest {
    host.enable();
    let backend = UnixListener::bind(&host.settings.metadata.socket).unwrap();
    std::thread::spawn(move || {
        for mut stream in backend.incoming().flatten() {
            // Neutron's metadata agent also reads just once.
            let mut request = [0; 4096];
            let length = stream.read(&mut request).unwrap();
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n");
            stream.write_all(&[head.as_bytes(), &request[..length]].concat()).unwrap();
        }
    });
    let guest = host.guest(5);
    guest.add_address("10.0.0.5/24");
    guest.sh("ip route add 169.254.169.254 via 10.0.0.2");
    guest
}

fn get(guest: &Guest, address: &str, headers: &str) -> Option<String> {
    let mut stream = connect(guest, address)?;
    write!(stream, "GET /latest HTTP/1.1\r\nHost: a\r\nConnection: close\r\n{headers}\r\n").ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    Some(response)
}

/// The `X-` headers that reach the backend.
#[track_caller]
fn seen(guest: &Guest, address: &str, headers: &str) -> Vec<String> {
    let response =
        eventually("the proxy to answer", || get(guest, address, headers)).to_lowercase();
    let mut seen =
        Vec::from_iter(response.lines().filter(|it| it.starts_with('x')).map(str::to_owned));
    seen.sort();
    seen
}

const FORGED: &str = "X-Neutron-Network-ID: forged\r\nx-neutron-router-id: forged\r\n\
    X-Neutron-Router-ID: forged\r\nX_Neutron_Router_ID: forged\r\nX-Forwarded-For: 10.0.0.6\r\n\
    X_Forwarded-For: 10.0.0.6\r\nX-Other: kept\r\n";

/// LP 1865036.
#[test]
fn the_backend_sees_only_the_proxys_word_for_who_is_asking() {
    on_host(isolated, |host| {
        let guest = start(host);
        let network = format!("x-neutron-network-id: {}", host.network.id);
        assert_eq!(
            seen(&guest, IPV4, FORGED),
            ["x-forwarded-for: 10.0.0.5", &network, "x-other: kept"]
        );
        host.agent.disable(&host.network);
        host.assert_nothing_left();
    });
}

#[test]
fn the_proxy_runs_while_no_router_or_ovn_serves_metadata() {
    on_host(isolated, |host| {
        let guest = start(host);
        let serves = |host: &Host| {
            host.reload();
            assert_eq!(host.pids("haproxy").is_empty(), get(&guest, IPV4, "").is_none());
            !host.pids("haproxy").is_empty()
        };
        assert!(serves(host));
        add_port(&mut host.network, 1, &["10.0.0.1"]).device_owner =
            "network:router_interface".into();
        assert!(!serves(host));
        assert_eq!(fs::read_dir(&host.settings.metadata.config_dir).unwrap().count(), 0);

        host.settings.metadata.force = true;
        host.restart_agent();
        assert!(serves(host));
        host.restart_agent();
        let ovn = add_port(&mut host.network, 9, &["10.0.0.9"]);
        (ovn.device_owner, ovn.device_id) = ("network:distributed".into(), "ovnmeta-1".into());
        assert!(!serves(host));
    });
}

#[test]
fn a_metadata_network_speaks_for_its_router() {
    let adjust = |settings: &mut Settings, node: &Node| {
        isolated(settings, node);
        settings.metadata.metadata_network = true;
    };
    on_host(adjust, |host| {
        let attach = |network: &mut _, router: &str| {
            let port = add_port(network, 1, &["169.254.0.1"]);
            (port.device_owner, port.device_id) =
                ("network:router_interface".into(), router.into());
        };
        add_subnet(&mut host.network, "169.254.0.0/24", None);
        attach(&mut host.network, ROUTER);
        let guest = start(host);
        let by_router = format!("x-neutron-router-id: {ROUTER}");
        assert_eq!(
            seen(&guest, IPV4, FORGED),
            ["x-forwarded-for: 10.0.0.5", &by_router, "x-other: kept"]
        );
        assert!(host.settings.external_pids.join(format!("{ROUTER}.pid.haproxy")).exists());

        // A second network of that router does not take the first one's files.
        let (pid, mut second) = (host.pid("haproxy"), crate::fixture::network(2));
        add_subnet(&mut second, "169.254.0.0/24", None);
        attach(&mut second, ROUTER);
        host.agent.enable(&second).unwrap();
        assert_eq!(host.pids("haproxy").len(), 2);
        host.agent.disable(&second);
        assert_eq!(host.pid("haproxy"), pid);

        // The router is replaced, while no agent runs, by text that is no id.
        host.restart_agent();
        remove_port(&mut host.network, 1);
        attach(&mut host.network, "../x\n  http-request deny");
        host.enable();
        assert_eq!(seen(&guest, IPV4, "")[1], format!("x-neutron-network-id: {}", host.network.id));
        assert_ne!(host.pid("haproxy"), pid);

        attach(&mut host.network, ROUTER);
        host.reload();
        assert_eq!(seen(&guest, IPV4, "")[1], by_router);
        host.restart_agent();
        host.agent.disable(&host.network);
        host.assert_nothing_left();
    });
}

#[test]
fn ipv6_is_served_unless_another_agent_has_the_address() {
    on_host(isolated, |host| {
        let guest = start(host);
        let rival = host.guest(9);
        rival.add_address("fe80::a9fe:a9fe/64");
        add_subnet(&mut host.network, "fd01::/64", Some(Ipv6Mode::Slaac));
        host.reload();
        let namespace = host.namespace();
        eventually("the duplicate to be seen", || namespace.sh("ip address").contains("dadfailed"));
        assert_eq!(seen(&guest, IPV4, "")[0], "x-forwarded-for: 10.0.0.5");

        rival.sh("ip link set eth0 down");
        let pid = host.pid("haproxy");
        assert_eq!(host.enable(), Outcome::Unchanged);
        let link = guest.netns().enter(|| nix::net::if_::if_nametoindex("eth0").unwrap());
        let headers = seen(&guest, &format!("[fe80::a9fe:a9fe%{link}]:80"), FORGED);
        assert_eq!(headers[0], "x-forwarded-for: fe80::f816:3eff:fe00:5");
        assert_eq!(host.pid("haproxy"), pid);
    });
}

#[test]
fn either_window_limits_one_guest_and_not_another() {
    on_host(isolated, |host| {
        let guest = start(host);
        let other = host.guest(6);
        other.add_address("10.0.0.6/24");
        other.sh("ip route add 169.254.169.254 via 10.0.0.2");
        for (base_limit, burst_limit) in [(3, 50), (50, 3)] {
            let mut limit = RateLimit::new(IpVersion::V4);
            (limit.base_window, limit.burst_window) = (600, 300);
            (limit.base_limit, limit.burst_limit) = (base_limit, burst_limit);
            host.settings.metadata.rate_limit = Some(limit);
            host.restart_agent();
            host.enable();
            let status = |guest| get(guest, IPV4, "").unwrap()[9..12].to_owned();
            assert_eq!([(); 4].map(|()| status(&guest)), ["200", "200", "200", "429"]);
            assert_eq!(status(&other), "200");
        }
    });
}

#[test]
fn a_proxy_is_kept_for_what_its_configuration_means() {
    on_host(isolated, |host| {
        host.enable();
        let config = host.settings.metadata.config_dir.join(format!("{}.conf", host.network.id));
        let ours = fs::read_to_string(&config).unwrap();
        let start_by_hand = |host: &mut Host, text: &str| {
            host.restart_agent();
            host.kill("haproxy", host.pid("haproxy"));
            fs::write(&config, text).unwrap();
            host.namespace().sh(&format!("haproxy -f {}", config.display()));
            host.pid("haproxy")
        };

        let one_section = (ours.replace("frontend guests", "\n# by hand\nlisten proxy"))
            .replace("  default_backend agent\nbackend agent\n", "");
        assert_ne!(one_section, ours);
        let pid = start_by_hand(host, &one_section);
        host.enable();
        assert_eq!(host.pid("haproxy"), pid);

        let pid = start_by_hand(host, &one_section.replace("set-header", "add-header"));
        host.enable();
        assert_ne!(host.pid("haproxy"), pid);
        assert_eq!(fs::read_to_string(&config).unwrap(), ours);
    });
}
