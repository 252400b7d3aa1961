//! The daemons at work, as their units run them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixListener;
use std::thread;

use neutron_lab::{Cloud, Host, Ini, Node, NotifySocket, PATIENCE, Vm, eventually, id, within};
use serde_json::json;

use crate::machine::{
    children, configured_host, install, is_active, log, override_unit, unit_setting,
};
use crate::{DHCP, OVS, dhcp_network, serve_dhcp};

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
    let status = node.sh(&format!("cat /proc/$(cat /run/systemd/{unit}.pid)/status"));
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
    let host = configured_host(&cloud, &options);
    install(&host);
    echo_metadata(&host);
    host.sh("systemctl start ovs-agent dhcp-agent");
    let network = dhcp_network(&cloud);
    serve_dhcp(&host, &network);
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
    let (daemons, before) = (|| host.sh("cat /run/systemd/*.pid"), children(&host));
    let old = daemons();
    install(&host);
    assert!(daemons().lines().all(|pid| !old.lines().any(|it| it == pid)));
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

    host.sh("systemctl stop ovs-agent dhcp-agent; systemctl start ovs-cleanup");
    assert!(!host.ports("br-int").iter().any(|port| port == a.ovs_port()));
    assert!(!host.succeeds(&format!("ip link show {}", a.ovs_port())));
}

#[test]
fn systemd_hears_from_both_daemons() {
    let host = configured_host(&Cloud::attach(), &Ini::new());
    install(&host);
    for unit in [OVS, DHCP] {
        let path = format!("/run/systemd/{unit}.notify");
        let systemd = NotifySocket::bind(&host.path(&path));
        let hear = |expected| systemd.hear(expected);
        assert!(unit_setting(&host, unit, "WatchdogSec").parse::<u32>().unwrap() > 0);
        override_unit(&host, unit, "WatchdogSec=1");
        host.sh(&format!("chmod 777 {path}; systemctl start {unit}"));
        ["READY=1", "WATCHDOG=1", "WATCHDOG=1"].into_iter().for_each(hear);
        host.sh(&format!("kill $(cat /run/systemd/{unit}.pid)"));
        hear("STOPPING=1");
    }
}

#[test]
fn each_missing_capability_is_named() {
    let options = hybrid().set("ovs", "ovsdb_connection", "unix:/run/openvswitch/db.sock");
    let host = configured_host(&Cloud::attach(), &options);
    install(&host);
    for unit in [OVS, DHCP] {
        let granted = unit_setting(&host, unit, "AmbientCapabilities");
        for missing in granted.split(' ') {
            let rest = Vec::from_iter(granted.split(' ').filter(|&it| it != missing)).join(" ");
            override_unit(&host, unit, &format!("AmbientCapabilities={rest}"));
            host.sh(&format!("systemctl start {unit}"));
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
    let host = configured_host(&cloud, &options);
    install(&host);
    host.sh("systemctl start ovs-agent dhcp-agent");
    eventually("a refusal", || {
        log(&host, DHCP).contains("missing CAP_SETUID, CAP_SETGID:") && !is_active(&host, DHCP)
    });

    for key in ["AmbientCapabilities", "CapabilityBoundingSet"] {
        let granted = unit_setting(&host, DHCP, key);
        override_unit(&host, DHCP, &format!("{key}={granted} CAP_SETUID CAP_SETGID"));
    }
    host.sh("systemctl start dhcp-agent");
    serve_dhcp(&host, &dhcp_network(&cloud));
    eventually("haproxy to run as nobody", || host.succeeds("pgrep -x -u nobody haproxy"));
}

/// The lab's `systemctl` has no control groups and makes no mount namespaces, so this reads the unit.
#[test]
fn the_dhcp_unit_spares_its_children_and_shares_its_mounts() {
    let unit = include_str!("../../../packaging/systemd/dhcp-agent.service");
    assert!(unit.lines().any(|line| line == "KillMode=process"));
    let mounting = ["Private", "Protect", "Mount", "Bind", "Read", "Inaccessible", "Temporary"];
    assert_eq!(unit.lines().find(|line| mounting.iter().any(|it| line.starts_with(it))), None);
}
