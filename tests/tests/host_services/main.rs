//! What a host does for its own ports: metadata, local IPs, and plugging on a smart NIC.

mod local_ip;
mod metadata;
mod routers;
mod smartnic;

use std::time::Duration;

use neutron_lab::{Agent, Host, Ini, Signal, binary, settled};

const AGENT: &str = "ovs-agent";
const CIDR: &str = "10.0.0.0/24";
const METRICS: &str = "busybox wget -q -Y off -O- http://127.0.0.1:9101/metrics";

fn options(extensions: &str, firewall: &str) -> Ini {
    Ini::new().set("agent", "extensions", extensions).set(
        "securitygroup",
        "firewall_driver",
        firewall,
    )
}

/// What one of the agent's subcommands prints.
fn ask(host: &Host, options: &Ini, arguments: &str) -> String {
    let (program, flags) = (binary(AGENT), host.configure(Agent::Ovs, options));
    let output = host.output(&format!("{} {flags} {arguments}", program.display()));
    String::from_utf8(output.stdout).unwrap()
}

/// A gauge of an agent whose metrics are on port 9101.
fn metric(host: &Host, name: &str) -> u64 {
    let (text, name) = (host.sh(METRICS), format!("neutron_ovs_agent_{name} "));
    text.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
}

/// Kills the agent, does `meanwhile`, and checks that the next agent changes no flow.
fn restart_changes_no_flow(host: &Host, options: &Ini, meanwhile: impl FnOnce()) {
    let lasting = || Vec::from_iter(host.all_flows().into_iter().filter(|it| !is_reply(it)));
    settled(Duration::from_millis(500), lasting);
    let watch = host.watch_flows();
    host.stop(AGENT, Signal::SIGKILL);
    meanwhile();
    host.start_agent(Agent::Ovs, options);
    host.wait_log(AGENT, "the first sync is complete");
    // The loop answers only between passes.
    ask(host, options, "status");
    let changes = watch.changes().into_iter().filter(|it| !is_reply(it));
    assert_eq!(Vec::from_iter(changes), [""; 0]);
}

/// Whether the switch learned this flow for a local IP.
fn is_reply(flow: &str) -> bool {
    flow.split("actions=").next().is_some_and(|head| head.contains("table=33"))
}
