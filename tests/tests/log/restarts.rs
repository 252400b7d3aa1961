//! Logs that end, and agents and switches that come and go.

use std::fs;

use neutron_lab::{Agent, Signal, Vm, eventually};
use serde_json::json;

use crate::{AGENT, CLOSED, OPEN, Scene, port_of, to_port, with_each_firewall};

fn logs_a_drop(scene: &Scene, [a, b]: &[Vm; 2], port: u16) {
    scene.logs(&["action=DROP", &port_of(b), &to_port(port)], || a.probe(b).port(port).udp());
}

with_each_firewall!(logging_outlasts_restarts_and_ends_with_its_log);
fn logging_outlasts_restarts_and_ends_with_its_log(driver: &str) {
    let scene = Scene::new(driver);
    scene.start();
    let (host, guests) = (&scene.host, &scene.guests());
    let rules = || host.sh("(iptables-save; ip6tables-save) | { grep '^-A' || true; }");
    eventually("the allowed port to work", || guests[0].probe(&guests[1]).port(OPEN).udp());
    let unlogged = rules();
    let log = format!("log/logs/{}", scene.create_log(json!({})));
    logs_a_drop(&scene, guests, CLOSED);

    // The counters of a chain that is written again start from zero.
    let drops =
        || host.sh("iptables-save -c | { grep '^\\[[1-9].*wi-d.*-j DROP' || true; } | wc -l");
    let (watch, logged, counted) = (host.watch_flows(), rules(), drops());
    host.restart(AGENT, Signal::SIGKILL);
    eventually("the agent", || scene.run("status").starts_with("ready"));
    assert!(drops() >= counted);
    fs::rename(scene.file(), host.dir().join("rotated.log")).unwrap();
    logs_a_drop(&scene, guests, CLOSED);
    assert_eq!((watch.changes(), rules()), (vec![], logged));
    let check = scene.run("check");
    assert!(!check.contains("the flows of br-int"), "{check}");
    assert!(!host.log(AGENT).contains("repaired"), "{}", host.log(AGENT));
    let question = format!("explain --from {} --to {}", guests[0].id(), guests[1].id());
    assert!(!scene.run(&question).contains("altered"));
    drop(watch);

    host.restart_vswitchd(Signal::SIGKILL);
    logs_a_drop(&scene, guests, CLOSED + 1);

    scene.cloud.request("PUT", &log, Some(json!({"log": {"enabled": false}})));
    eventually("both ports' hooks to go", || scene.hooks().is_empty());
    assert_eq!(rules(), unlogged);
    eventually("the allowed port to work", || guests[0].probe(&guests[1]).port(OPEN).udp());
}

#[test]
#[ignore = "upstream's agent is slow to start"]
fn either_agent_takes_over_the_others_logging() {
    let scene = Scene::new("openvswitch");
    scene.create_log(json!({}));
    scene.host.start_agent(Agent::UpstreamOvs, &scene.options);
    scene.host.wait_registered(Agent::UpstreamOvs);
    let guests = &scene.guests();
    logs_a_drop(&scene, guests, CLOSED);
    for (agent, port) in [(Agent::Ovs, CLOSED + 1), (Agent::UpstreamOvs, CLOSED + 2)] {
        scene.host.replace_agent(Signal::SIGTERM, agent, &scene.options);
        logs_a_drop(&scene, guests, port);
        assert!(guests[0].probe(&guests[1]).port(OPEN).udp());
        // Upstream's agent misses what a rule with a remote group and a protocol accepts.
        scene.allow(&scene.group, "udp", port + 100, json!({}));
        scene.logs(&["action=ACCEPT", &port_of(&guests[1]), &to_port(port + 100)], || {
            guests[0].probe(&guests[1]).port(port + 100).udp()
        });
    }
    eventually("our flows to go", || scene.hooks().is_empty());
}
