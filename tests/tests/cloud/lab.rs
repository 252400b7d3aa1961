//! The lab's own instruments: the other tests are only as good as these.

use std::path::Path;

use neutron_lab::{Guest, Node, Signal, Switch, eventually, inside_node};

fn guest(switch: &Switch, number: u8) -> Guest {
    let guest = Guest::new(switch, &format!("tap{number}"), &format!("02:00:00:00:00:0{number}"));
    guest.add_address(&format!("10.0.0.{number}/24"));
    guest.add_address(&format!("fd00::{number}/64"));
    switch.connect("br0", &guest);
    guest
}

#[test]
fn probes_tell_an_open_path_from_a_closed_one() {
    let switch = Switch::boot();
    switch.add_bridge("br0");
    let (a, b) = (guest(&switch, 1), guest(&switch, 2));
    eventually("a ping", || a.pings(b.ip()));
    assert!(a.reaches(&b) && a.probe(&b).ipv6().udp() && a.floods_to(&b));
    assert!(a.probe(&b).source("10.0.0.99".parse().unwrap()).udp());
    assert!(a.probe(&b).ipv6().source("fd00::99".parse().unwrap()).udp());
    let connection = a.probe(&b).tcp().expect("a connection");
    assert!(connection.is_alive());
    let (whole, broken) = (a.probe(&b).port(1).stream(), a.probe(&b).port(2).stream());
    whole.wait_flowing();
    assert_eq!(whole.finish().lost, 0);

    let watch = switch.watch_flows();
    assert_eq!(watch.changes(), [""; 0]);
    switch.ofctl("del-flows br0");
    assert_eq!(watch.changes().len(), 1);
    broken.wait_cut();
    assert!(broken.finish().lost >= 100);
    assert!(!a.reaches(&b) && !a.floods_to(&b) && !connection.is_alive());

    switch.restart_ovsdb(Signal::SIGKILL);
    switch.restart_vswitchd(Signal::SIGKILL);
    eventually("the restarted switch to forward", || a.reaches(&b));
}

#[test]
fn a_node_has_no_route_out_and_leaves_nothing_behind() {
    let node = Node::new("lonely");
    assert_eq!(node.sh("hostname; ip route; ip -6 route"), "lonely");
    node.start("sleeper", "sleep 1000");
    let processes = [node.pid(), node.daemon_pid("sleeper")].map(|pid| format!("/proc/{pid}"));
    let dir = node.dir().to_owned();
    assert!(dir.exists() && processes.iter().all(|path| Path::new(path).exists()));
    drop(node);
    assert!(!dir.exists());
    eventually("its processes to end", || processes.iter().all(|path| !Path::new(path).exists()));
}

#[test]
fn a_test_can_run_inside_a_node() {
    inside_node(|node| {
        assert_eq!(std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap(), "node\n");
        let switch = Switch::on(node);
        switch.add_bridge("br0");
        let guest = guest(&switch, 1);
        assert!(Path::new("/run/openvswitch/br0.mgmt").exists());
        assert!(guest.sh("ip address").contains("10.0.0.1"));
    });
}
