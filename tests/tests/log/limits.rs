//! Floods, and a kernel that cannot log.

use std::net::UdpSocket;

use neutron_lab::{Agent, binary, eventually};
use serde_json::json;

use crate::{AGENT, CLOSED, OPEN, Scene, port_of, to_port, with_each_firewall};

with_each_firewall!(a_flood_costs_no_other_port_a_line_and_is_counted);
fn a_flood_costs_no_other_port_a_line_and_is_counted(driver: &str) {
    const ROUNDS: usize = 10;
    const BURST: usize = 60;

    let scene = Scene::new(driver);
    scene.allow(&scene.group, "tcp", OPEN, json!({}));
    scene.create_log(json!({"event": "DROP"}));
    scene.start();
    let [sender, flooded, quiet] = &scene.guests();
    let connections = [flooded, quiet]
        .map(|target| eventually("a connection", || sender.probe(target).port(OPEN).tcp()));
    scene.logs(&[&port_of(quiet), &to_port(9)], || sender.probe(quiet).port(9).udp());

    let socket = sender.netns().enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let logged = |vm| scene.lines(&[&port_of(vm), &to_port(CLOSED)]).len();
    for round in 1..=ROUNDS {
        for target in [flooded; BURST].into_iter().chain([quiet]) {
            socket.send_to(b"", (target.ip(), CLOSED)).unwrap();
        }
        // The round trips empty the queues on the way, so that every datagram meets the filter.
        assert!(connections.iter().all(|connection| connection.is_alive()));
        // On the kernel datapath they pass the queues to the agent by, so this empties those.
        eventually("the quiet port's line", || logged(quiet) == round);
    }
    let left_out = |vm| -> usize {
        let count = |line: &String| line.split_once("left_out=")?.1.split(' ').next()?.parse().ok();
        scene.lines(&["event=DROP", &port_of(vm)]).iter().filter_map::<usize, _>(count).sum()
    };
    eventually("every datagram to be logged or counted", || {
        logged(flooded) + left_out(flooded) >= ROUNDS * BURST && logged(quiet) == ROUNDS
    });
    assert!(left_out(flooded) < ROUNDS * BURST && left_out(quiet) == 0);
    assert!(scene.metric("log_left_out_total") >= left_out(flooded) as u64);
    assert_eq!(scene.metric("log_ports"), 3);
}

#[test]
fn a_kernel_that_refuses_the_logs_rules_still_filters() {
    let scene = Scene::new("iptables_hybrid");
    scene.create_log(json!({}));
    let (host, real) = (&scene.host, scene.host.sh("command -v iptables-restore"));
    let script = format!("#!/bin/sh\nsed s/NFLOG/NO_SUCH_TARGET/ | {} \"$@\"\n", real.trim());
    host.sh(&format!("chmod +x {}", host.write("iptables-restore", script).display()));
    let (flags, folder) = (host.configure(Agent::Ovs, &scene.options), host.dir().display());
    let path = host.sh("echo $PATH");
    host.start(
        AGENT,
        &format!("env PATH={folder}:{} {} {flags}", path.trim(), binary(AGENT).display()),
    );
    host.wait_registered(Agent::Ovs);

    let [a, b] = &scene.guests();
    eventually("the allowed port to work", || a.probe(b).port(OPEN).udp());
    assert!(!a.probe(b).port(CLOSED).udp());
    let status = scene.run("status");
    assert!(status.contains(b.id()) && status.contains("not logged"), "{status}");
    let [row] = &scene.drops(&format!("{} --reason no_rule", b.id()))[..] else { panic!() };
    assert!(row["packets"].as_u64() > Some(0) && row["samples"] == json!([]), "{row}");
}
