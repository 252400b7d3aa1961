//! The daemons at work, as their units run them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixListener;
use std::thread;

use neutron_lab::{Cloud, Host, Ini, MetadataService, Node, PATIENCE, Vm, eventually, id, within};
use serde_json::json;

use crate::{
    DHCP, OVS, booted_host, children, dhcp_network, is_active, log, override_unit, property,
    unit_setting,
};

fn hybrid() -> Ini {
    Ini::new().set("securitygroup", "firewall_driver", "iptables_hybrid")
}

/// Stands for the metadata agent, and answers each request with that request.
fn echo_metadata(host: &Host) {
    let socket = "/var/lib/neutron/metadata_proxy";
    let listener = UnixListener::bind(host.path(socket)).unwrap();
    host.sh(&format!("chown neutron: {socket}"));
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut request = [0; 4096];
            let length = stream.read(&mut request).unwrap();
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n");
            stream.write_all(&[head.as_bytes(), &request[..length]].concat()).unwrap();
        }
    });
}

fn ask_metadata(vm: &Vm) -> Option<String> {
    let address = "169.254.169.254:80".parse().unwrap();
    let mut stream =
        vm.netns().enter(|| TcpStream::connect_timeout(&address, PATIENCE / 12)).ok()?;
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).ok().map(|_| answer)
}

/// Checks that the daemon is the unit's user, with the unit's capabilities and no way to others.
fn assert_confined(node: &Node, unit: &str) {
    let status = node.sh(&format!("cat /proc/{}/status", property(node, unit, "MainPID")));
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    let count = u64::from_str_radix(field("CapEff:"), 16).unwrap().count_ones() as usize;
    assert_eq!(count, unit_setting(node, unit, "AmbientCapabilities").split(' ').count());
    assert_eq!((field("CapBnd:"), field("NoNewPrivs:")), (field("CapEff:"), "1"));
    let user = node.sh("id -u neutron");
    assert!(user != "0" && field("Uid:").split('\t').all(|id| id == user), "{status}");
}

#[test]
fn the_daemons_work_with_only_what_their_units_grant() {
    let cloud = Cloud::attach();
    let options = hybrid().set("DEFAULT", "force_metadata", true).set(
        "ovs",
        "ovsdb_connection",
        "unix:/run/openvswitch/db.sock",
    );
    let host = booted_host(&cloud, &options);
    host.install_packages();
    echo_metadata(&host);
    host.sh("systemctl start ovs-agent dhcp-agent");
    let network = dhcp_network(&host);
    assert_confined(&host, OVS);
    assert_confined(&host, DHCP);

    let group = cloud.create("security_group", json!({}));
    let [a, b] = [(); 2].map(|()| host.vm(&network, json!({"security_groups": [id(&group)]})));
    cloud.boot([&a, &b]);
    assert!(a.ovs_port().starts_with("qvo"), "the plug is not hybrid");
    let lease = a.lease();
    assert_eq!(lease["ip"], a.ip().to_string());
    assert!(!a.pings(b.ip()));
    let allow = json!({
        "security_group_id": id(&group), "direction": "ingress", "protocol": "icmp",
        "remote_group_id": id(&group),
    });
    cloud.create("security_group_rule", allow);
    eventually("the rule to admit a ping", || a.pings(b.ip()));
    assert!(!a.probe(&b).udp());

    a.sh(&format!("ip route add 169.254.169.254 via {}", lease["serverid"]));
    eventually("metadata", || ask_metadata(&a).is_some_and(|it| it.contains(&network.id)));
    assert!(host.sh("ip netns").contains(&network.id));

    // An upgrade restarts the daemons, and not their children.
    let (daemons, before) =
        (|| [OVS, DHCP].map(|unit| property(&host, unit, "MainPID")), children(&host));
    let old = daemons();
    host.install_packages();
    eventually("both to be back", || {
        daemons().iter().all(|pid| !old.contains(pid)) && is_active(&host, OVS)
    });
    eventually("a second sync", || log(&host, DHCP).matches("in sync:").count() >= 2);
    assert_eq!((before.lines().count(), children(&host)), (2, before.clone()));
    a.sh(&format!("ping -n -c1 -W10 {}", b.ip()));
    // The restart has reviewed the record that a's DISCOVER left in b's conntrack zone.
    let lease = within(PATIENCE / 6, "a lease after the upgrade", || b.try_lease());
    assert_eq!(lease["ip"], b.ip().to_string());
    for unit in [OVS, DHCP] {
        let log = log(&host, unit);
        assert!(!log.contains("ERROR") && !log.contains("denied"), "{log}");
    }

    host.sh("systemctl stop ovs-agent dhcp-agent");
    assert_eq!(children(&host), before);
    assert!(!host.succeeds("systemctl start ovs-cleanup"));
    host.sh("systemctl enable ovs-cleanup; systemctl restart multi-user.target");
    assert!(!host.ports("br-int").iter().any(|port| port == a.ovs_port()));
    assert!(!host.succeeds(&format!("ip link show {}", a.ovs_port())));
}

#[test]
fn the_hosts_metadata_proxy_works_with_only_what_the_unit_grants() {
    let cloud = Cloud::attach();
    let host = booted_host(&cloud, &Ini::new().set("agent", "extensions", "metadata_path"));
    host.install_packages();
    MetadataService::on(&host);
    host.sh("systemctl start ovs-agent");
    assert_confined(&host, OVS);
    let network = cloud.network("vxlan", "10.0.0.0/24");
    let served_guest = |name: &str| {
        let vm = host.boot_vm(&network, json!({"device_id": name}));
        vm.sh("ip route add 169.254.169.254 dev eth0");
        let header = format!("x-instance-id: {name}\n");
        eventually("metadata", || ask_metadata(&vm).is_some_and(|it| it.contains(&header)));
        vm
    };
    let first = served_guest("first");
    let proxy = host.sh("pgrep -x -u neutron haproxy");
    assert_eq!(children(&host), proxy);

    // It serves on without the agent, and the next agent tells it of a new guest.
    host.sh("systemctl stop ovs-agent");
    assert!(ask_metadata(&first).is_some_and(|it| it.contains("x-instance-id: first\n")));
    host.sh("systemctl start ovs-agent");
    served_guest("second");
    assert_eq!(children(&host), proxy);

    host.sh(&format!("kill -KILL {proxy}"));
    eventually("another proxy", || ask_metadata(&first).is_some_and(|it| it.contains("first\n")));
    let log = log(&host, OVS);
    assert!(!log.contains("ERROR") && !log.contains("denied"), "{log}");
}

#[test]
fn a_daemon_that_hangs_is_replaced() {
    let host = booted_host(&Cloud::attach(), &Ini::new());
    host.install_packages();
    for unit in [OVS, DHCP] {
        assert_eq!(property(&host, unit, "Type"), "notify");
        override_unit(&host, unit, "WatchdogSec=10\nWatchdogSignal=KILL");
        host.sh(&format!("systemctl start {unit}"));
        let fed = || property(&host, unit, "WatchdogTimestampMonotonic");
        let first = fed();
        eventually("the watchdog to be fed", || fed() != first);
        assert_eq!(property(&host, unit, "NRestarts"), "0");
        host.sh(&format!("systemctl kill --kill-whom main --signal STOP {unit}"));
        eventually("a restart", || {
            property(&host, unit, "NRestarts") == "1" && is_active(&host, unit)
        });
    }
}

#[test]
fn each_missing_capability_is_named() {
    let options = hybrid().set("ovs", "ovsdb_connection", "unix:/run/openvswitch/db.sock");
    let host = booted_host(&Cloud::attach(), &options);
    host.install_packages();
    for unit in [OVS, DHCP] {
        let granted = unit_setting(&host, unit, "AmbientCapabilities");
        for missing in granted.split(' ') {
            let rest = Vec::from_iter(granted.split(' ').filter(|&it| it != missing)).join(" ");
            override_unit(
                &host,
                unit,
                &format!("Restart=no\nAmbientCapabilities=\nAmbientCapabilities={rest}"),
            );
            host.sh(&format!("systemctl reset-failed; systemctl start --no-block {unit}"));
            if (unit, missing) == (OVS, "CAP_DAC_OVERRIDE") {
                // Whether it needs this one depends on who owns the switch's sockets.
                eventually("a complaint", || log(&host, unit).contains("Permission denied"));
                host.sh(&format!("systemctl stop {unit}"));
            } else {
                eventually(missing, || log(&host, unit).contains(&format!("missing {missing}:")));
            }
            eventually("the daemon to end", || !is_active(&host, unit));
        }
    }
}

#[test]
fn a_proxy_of_another_user_needs_two_more_capabilities() {
    let cloud = Cloud::attach();
    let options = Ini::new().set("DEFAULT", "force_metadata", true).set(
        "DEFAULT",
        "metadata_proxy_user",
        "nobody",
    );
    let host = booted_host(&cloud, &options);
    host.install_packages();
    host.sh("systemctl start ovs-agent");
    assert!(!host.succeeds("systemctl start dhcp-agent"));
    assert!(log(&host, DHCP).contains("missing CAP_SETUID, CAP_SETGID:"));

    let more = ["AmbientCapabilities", "CapabilityBoundingSet"]
        .map(|key| format!("{key}=CAP_SETUID CAP_SETGID"));
    override_unit(&host, DHCP, &more.join("\n"));
    host.sh("systemctl start dhcp-agent");
    dhcp_network(&host);
    eventually("haproxy to run as nobody", || host.succeeds("pgrep -x -u nobody haproxy"));
}
