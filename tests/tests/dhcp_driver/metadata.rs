//! The metadata proxy, between a guest with no way out and a backend that echoes requests.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use dhcp_driver::{
    DhcpDriver, Error, IpVersion, Ipv6Mode, Network, Outcome, RateLimit, Segment, Server, Settings,
};
use neutron_lab::dhcp::Client4;
use neutron_lab::{Guest, Node, eventually};
use neutron_types::{SegmentId, SegmentationId};
use nix::libc;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::client::{connect, resolve};
use crate::fixture::{Host, add_port, add_subnet, network, on_host, remove_port, tap};

const IPV4: &str = "169.254.169.254:80";
const ROUTER: &str = "7d1c5a0e-0000-4000-8000-000000000001";

fn isolated(settings: &mut Settings, _: &Node) {
    settings.metadata.isolated = true;
}

fn by_router(settings: &mut Settings, node: &Node) {
    isolated(settings, node);
    settings.metadata.metadata_network = true;
}

fn attach(network: &mut Network, router: &str) {
    let port = add_port(network, 1, &["169.254.0.1"]);
    (port.device_owner, port.device_id) = ("network:router_interface".into(), router.into());
}

fn config_file(host: &Host, key: impl std::fmt::Display) -> PathBuf {
    host.settings.metadata.config_dir.join(format!("{key}.conf"))
}

/// Starts a proxy like Neutron's, which passes on a guest's headers, with its files named `key`.
fn start_trusting_proxy(host: &Host, key: &str) {
    let ours = fs::read_to_string(config_file(host, host.network.id)).unwrap();
    let lines = ours.lines().filter(|line| !line.contains("-m reg"));
    let text = (lines.map(|line| line.to_owned() + "\n").collect::<String>())
        .replace("http-request set-header X-Forwarded-For %[src]", "option forwardfor")
        .replace(&format!("{}.pid", host.network.id), &format!("{key}.pid"));
    fs::write(config_file(host, key), text).unwrap();
    host.namespace().sh(&format!("haproxy -f {}", config_file(host, key).display()));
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
            // Closing with bytes unread would reset the connection, and lose the echo.
            let _ = std::io::copy(&mut stream, &mut std::io::sink());
        }
    });
    let guest = host.guest(5);
    guest.add_address("10.0.0.5/24");
    guest.sh("ip route add 169.254.169.254 via 10.0.0.2");
    guest
}

fn get(guest: &Guest, address: &str, headers: &str) -> Option<String> {
    let request = format!("GET /latest HTTP/1.1\r\nHost: a\r\nConnection: close\r\n{headers}\r\n");
    send(guest, address, &request)
}

fn send(guest: &Guest, address: &str, request: &str) -> Option<String> {
    let mut stream = connect(guest, address)?;
    stream.write_all(request.as_bytes()).ok()?;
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
fn padding_cannot_cut_an_address_down_to_another_guests() {
    on_host(isolated, |host| {
        let guest = start(host);
        let id = format!("x-neutron-network-id: {}", host.network.id);
        let (mut whole, mut cut_addresses) = (0, 0);
        // The end of the backend's one read passes over each byte of the proxy's headers.
        for length in 3950..4070 {
            let seen = seen(&guest, IPV4, &format!("Pad: {}\r\n", "a".repeat(length)));
            let address = seen.iter().find_map(|it| it.strip_prefix("x-forwarded-for: "));
            if seen.contains(&id) {
                assert_eq!(address, Some("10.0.0.5"), "with {length} bytes");
                whole += 1;
            }
            cut_addresses += usize::from(address == Some("10.0.0."));
        }
        assert!(whole > 0 && cut_addresses > 0, "{whole} whole, {cut_addresses} cut");
    });
}

#[test]
fn a_password_can_be_posted() {
    on_host(isolated, |host| {
        let guest = start(host);
        let password = "p".repeat(700);
        let head = "POST /password HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: 700";
        let request = format!("{head}\r\n\r\n{password}");
        let echo = eventually("the proxy to answer", || send(&guest, IPV4, &request));
        assert!(echo.contains(&host.network.id.to_string()), "{echo}");
        assert!(echo.ends_with(&format!("\r\n\r\n{password}")), "{echo}");
    });
}

#[test]
fn a_proxy_that_trusts_guests_is_replaced_once() {
    on_host(isolated, |host| {
        let guest = start(host);
        let right = seen(&guest, IPV4, FORGED);
        host.restart_agent();
        host.kill("haproxy", host.pid("haproxy"));
        start_trusting_proxy(host, &host.network.id.to_string());
        assert!(seen(&guest, IPV4, FORGED).contains(&"x_neutron_router_id: forged".into()));

        let start = std::time::Instant::now();
        assert_eq!(host.agent.enable(&host.network).unwrap(), Outcome::Unchanged);
        println!("the pass that replaced the proxy took {:?}", start.elapsed());
        assert_eq!(seen(&guest, IPV4, FORGED), right);
        let pid = host.pid("haproxy");
        host.restart_agent();
        host.enable();
        assert_eq!(host.pid("haproxy"), pid);

        // Nor does a respawn go by a file that somebody else has written.
        fs::write(config_file(host, host.network.id), "nonsense").unwrap();
        host.kill("haproxy", pid);
        assert_eq!(seen(&guest, IPV4, FORGED), right);
    });
}

#[test]
fn a_proxy_that_trusts_guests_is_replaced_on_a_full_disk_too() {
    let small_disk = |settings: &mut Settings, node: &Node| {
        isolated(settings, node);
        let state = node.dir().join("state").display().to_string();
        node.sh(&format!("mkdir {state}; mount -t tmpfs -o size=256k,mode=755 disk {state}"));
    };
    on_host(small_disk, |host| {
        let guest = start(host);
        let right = seen(&guest, IPV4, FORGED);
        host.restart_agent();
        host.kill("haproxy", host.pid("haproxy"));
        start_trusting_proxy(host, &host.network.id.to_string());
        assert_ne!(seen(&guest, IPV4, FORGED), right);

        fs::write(host.switch.dir().join("state/filler"), vec![0; 1 << 20]).unwrap_err();
        host.agent.enable(&host.network).unwrap();
        assert_eq!(seen(&guest, IPV4, FORGED), right);
    });
}

#[test]
#[expect(unsafe_code, reason = "a debugger's hold is the one hang that a test can cause")]
fn a_proxy_that_takes_no_connections_is_named_and_replaced() {
    on_host(isolated, |host| {
        let guest = start(host);
        let (right, pid) = (seen(&guest, IPV4, ""), host.pid("haproxy"));
        let threads = host.switch.sh(&format!("ls /proc/{pid}/task"));
        let threads = Vec::from_iter(threads.lines().map(|id| id.parse::<i32>().unwrap()));
        for &thread in &threads {
            for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
                // SAFETY: neither request reads or writes any memory.
                assert_eq!(unsafe { libc::ptrace(request, thread, 0usize, 0usize) }, 0);
            }
        }

        let mut waiting = Vec::new();
        let fault = eventually("it to be named", || {
            waiting.extend(connect(&guest, IPV4));
            host.agent.runtime.block_on(host.agent.driver.faults()).pop()
        });
        assert_eq!(fault.1, format!("haproxy {pid} runs but does not answer"));
        eventually("a successor", || {
            // A thread that is held ends only once its holder has heard of that.
            let flags = Some(WaitPidFlag::WNOHANG | WaitPidFlag::__WALL);
            threads.iter().for_each(|&thread| _ = waitpid(Pid::from_raw(thread), flags));
            host.agent.driver.respawns() == 1
        });
        assert_eq!(seen(&guest, IPV4, ""), right);
    });
}

#[test]
fn a_router_id_cannot_name_another_networks_proxy() {
    on_host(by_router, |host| {
        let victim = network(2);
        add_subnet(&mut host.network, "169.254.0.0/24", None);
        attach(&mut host.network, &victim.id.to_string());
        host.enable();
        let tenants = host.pid("haproxy");
        assert!(!config_file(host, victim.id).exists());
        // Neutron's agent does use that name.
        start_trusting_proxy(host, &victim.id.to_string());
        fs::remove_file(host.settings.external_pids.join(format!("{}.pid.haproxy", victim.id)))
            .unwrap();

        host.agent.enable(&victim).unwrap();
        assert!(host.pids("haproxy").contains(&tenants));
        host.agent.disable(&host.network);
        let victims = host.pid("haproxy");
        assert!(config_file(host, victim.id).exists());
        host.agent.enable(&victim).unwrap();
        assert_eq!(host.pid("haproxy"), victims);
    });
}

#[test]
fn a_proxy_that_cannot_start_is_told_apart_from_a_failure_of_dhcp() {
    on_host(isolated, |host| {
        host.switch.write("state/ns-metadata-proxy", "in the way");
        let error = host.agent.enable(&host.network).unwrap_err();
        assert!(matches!(error, Error::Metadata { .. }), "{error}");
        host.switch.vsctl(&format!("clear Port {} tag vlan_mode trunks", host.tap()));
        Client4::new(&host.guest(5), 5).lease();

        fs::remove_file(&host.settings.metadata.config_dir).unwrap();
        assert_eq!(host.reload(), Outcome::Unchanged);
        host.pid("haproxy");
    });
}

#[test]
fn a_segment_that_cannot_be_plugged_costs_the_other_nothing() {
    on_host(isolated, |host| {
        let segment =
            |key: u32| Segment::new(SegmentId::from_u128(key.into()), Some(SegmentationId(key)));
        host.network.subnets[0].segment_id = Some(SegmentId::from_u128(200));
        host.network.servers[0].segment = Some(segment(200));
        let guest = start(host);
        let before = (host.pid("haproxy"), seen(&guest, IPV4, ""));

        // The new server would be the first, and so take DNS over.
        let network = &mut host.network;
        add_subnet(network, "10.1.0.0/24", None).segment_id = Some(SegmentId::from_u128(100));
        network.ports[0].fixed_ips.pop();
        let port = add_port(network, 3, &["10.1.0.2"]);
        port.device_owner = "network:dhcp".into();
        let port = port.id;
        network.servers.insert(0, Server::new(port, Some(segment(100))));
        // An interface of its name, inside another port, makes the switch refuse it.
        host.switch.vsctl(&format!("add-bond br-int blocker {} other", tap(port)));

        for number in [6, 7] {
            let address = format!("10.0.0.{number}");
            add_port(&mut host.network, number, &[&address]);
            let error = host.agent.reload(&host.network).unwrap_err();
            assert!(matches!(error, Error::Switch { .. }), "{error}");
            assert_eq!(Client4::new(&guest, number).lease().address, address);
            eventually("a name", || resolve(&guest, "10.0.0.2", "host-10-0-0-6"));
            assert_eq!((host.pid("haproxy"), seen(&guest, IPV4, "")), before);
        }

        host.switch.vsctl("del-port blocker");
        host.reload();
        host.wait_count("dnsmasq", 2);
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
    on_host(by_router, |host| {
        add_subnet(&mut host.network, "169.254.0.0/24", None);
        attach(&mut host.network, ROUTER);
        let guest = start(host);
        let by_router = format!("x-neutron-router-id: {ROUTER}");
        assert_eq!(
            seen(&guest, IPV4, FORGED),
            ["x-forwarded-for: 10.0.0.5", &by_router, "x-other: kept"]
        );

        // Neutron's agent has had a turn, and left a proxy named for the router beside ours.
        let ours = host.pid("haproxy");
        host.restart_agent();
        start_trusting_proxy(host, ROUTER);
        host.wait_count("haproxy", 2);
        host.enable();
        assert_eq!(host.pid("haproxy"), ours);
        assert!(!config_file(host, ROUTER).exists());

        // A second network of that router does not take the first one's files.
        let (pid, mut second) = (host.pid("haproxy"), network(2));
        add_subnet(&mut second, "169.254.0.0/24", None);
        attach(&mut second, ROUTER);
        host.agent.enable(&second).unwrap();
        host.wait_count("haproxy", 2);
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
        eventually("the duplicate to be seen", || {
            let address = namespace.sh("ip address show to fe80::a9fe:a9fe");
            // The probe is sent once, and a slow switch can bring its answer too late.
            if !address.contains("tentative") {
                namespace.sh("ip address flush to fe80::a9fe:a9fe");
                host.enable();
            }
            address.contains("dadfailed")
        });
        assert_eq!(seen(&guest, IPV4, "")[0], "x-forwarded-for: 10.0.0.5");

        rival.sh("ip link set eth0 down");
        let pid = host.pid("haproxy");
        assert_eq!(host.enable(), Outcome::Unchanged);
        let link = guest.netns().enter(|| nix::net::if_::if_nametoindex("eth0").unwrap());
        let headers = seen(&guest, &format!("[fe80::a9fe:a9fe%{link}]:80"), FORGED);
        assert_eq!(headers[0], "x-forwarded-for: fe80::f816:3eff:fe00:5");
        assert_eq!(host.pid("haproxy"), pid);

        // That socket is tied to the device, so a new device needs a new proxy.
        host.namespace().sh(&format!("ip link set {} address 02:00:00:00:00:01", host.tap()));
        host.enable();
        assert_eq!(seen(&guest, &format!("[fe80::a9fe:a9fe%{link}]:80"), FORGED), headers);
    });
}

#[test]
fn a_proxy_starts_without_its_address_in_a_namespace_that_another_agent_made() {
    on_host(isolated, |host| {
        add_subnet(&mut host.network, "fd01::/64", Some(Ipv6Mode::Slaac));
        host.enable();
        host.namespace()
            .sh("sysctl net.ipv6.ip_nonlocal_bind=0; ip address flush to fe80::a9fe:a9fe");
        host.kill("haproxy", host.pid("haproxy"));
        eventually("a successor", || host.agent.driver.respawns() == 1);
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
fn haproxy_takes_the_largest_settings_that_the_driver_does() {
    let largest = |settings: &mut Settings, node: &Node| {
        const SECONDS: u32 = 2_147_483;
        isolated(settings, node);
        let metadata = &mut settings.metadata;
        metadata.socket = format!("{:x<97}", metadata.socket.display().to_string()).into();
        (metadata.timeouts.client, metadata.timeouts.server) = (SECONDS, SECONDS);
        metadata.rate_limit.insert(RateLimit::new(IpVersion::V4)).base_window = SECONDS;
    };
    on_host(largest, |host| {
        host.enable();
        host.pid("haproxy");
    });
}

#[test]
fn a_proxy_is_kept_for_what_its_configuration_means() {
    on_host(isolated, |host| {
        host.enable();
        let config = config_file(host, host.network.id);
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
