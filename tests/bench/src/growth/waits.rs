//! What must stay as it is while time passes, or while the agents come and go.

use std::thread::sleep;
use std::time::{Duration, Instant};

use neutron_lab::{Host, Ini, Signal, eventually};

use super::Rig;
use super::compute::{self, Compute};
use super::model::{ELSEWHERE, Port};
use super::network_node::{self, NetworkNode};
use super::server::World;
use crate::figure::{Figure, Target, Unit};
use crate::report::{Sheet, progress};
use crate::usage::{cpu, wait_quiet};

const AGENTS: [&str; 2] = [compute::AGENT, network_node::AGENT];

/// How many heartbeats an agent on `host` has sent.
fn heartbeats(world: &World, host: &Host, agent: &str) -> usize {
    let binary = match agent {
        compute::AGENT => "neutron-openvswitch-agent",
        _ => "neutron-dhcp-agent",
    };
    let states = world.calls("report_state").iter().map(|it| &it["agent_state"]["agent_state"]);
    states.filter(|state| state["host"] == host.name() && state["binary"] == binary).count()
}

/// A host with 200 ports.
fn full_host(rig: &Rig) -> (Compute<'_>, Vec<Port>) {
    let host = Compute::boot(rig, &Ini::new());
    let ports = host.tenants_ports(200);
    // Each has a twin on another host, for l2population to name.
    rig.server.world().insert(ports.iter().map(|port| Port::new(port.network, ELSEWHERE)));
    host.populate(&ports);
    (host, ports)
}

/// Three hosts share one wait. Each watch on the flows is shown to see a change in the end.
pub(super) fn run(rig: &Rig, sheet: &mut Sheet<'_>, wait: Duration) {
    let server = &rig.server;
    let [(frozen, frozen_ports), (uninformed, uninformed_ports), (idle, _)] =
        [(); 3].map(|()| full_host(rig));
    let node = NetworkNode::new(server, &idle, 50);
    node.start();

    let witness = frozen.witness(frozen_ports[0].network);
    let sender = frozen.wired_guest(&frozen.new_port(witness.network));
    frozen.settle();
    let frozen_watch = frozen.watch_flows();
    let stream = sender.probe(&witness.vm).stream();
    frozen.signal(compute::AGENT, Signal::SIGSTOP);

    let is_remote_unicast = |flow: &&String| flow.contains("dl_dst=fa:16:3e");
    let entries = uninformed.flows("br-tun", "table=20").iter().filter(is_remote_unicast).count();
    assert_eq!(entries, uninformed_ports.len(), "the twins' flows");
    let uninformed_watch = uninformed.watch_flows();
    server.world().faults.no_entries_for = Some(uninformed.name().to_owned());
    let reports = server.world().calls("update_device_list").len();
    uninformed.restart(compute::AGENT, Signal::SIGTERM);
    server.when("the restarted agent to ask for entries", |world| {
        let mut since = world.calls("update_device_list")[reports..].iter();
        since.any(|args| args["host"] == uninformed.name() && args["refresh_tunnels"] == true)
    });

    wait_quiet(Duration::from_secs(1), &AGENTS.map(|agent| (&***idle, agent)));
    let read = || AGENTS.map(|it| (cpu(&idle, it), heartbeats(&server.world(), &idle, it)));
    let (before, start) = (read(), Instant::now());
    progress(format_args!("    waiting for {wait:?}"));
    sleep(wait);
    let (after, window) = (read(), start.elapsed());
    for ((agent, before), after) in AGENTS.iter().zip(before).zip(after) {
        assert!(after.1 > before.1, "the wait must be long enough to hold a heartbeat");
        let share = 100.0 * (after.0 - before.0).div_duration_f64(window);
        let figure =
            Figure::new(format!("An idle {agent}'s share of a core"), Unit::Percent, share);
        sheet.record(figure.target(Target::AtMost(0.1)));
    }

    let changes = uninformed_watch.changes().len() as u64;
    sheet.record(Figure::violations("Flows changed while forwarding entries were late", changes));
    let joiner = Port::new(uninformed_ports[0].network, ELSEWHERE);
    server.world().insert([joiner.clone()]);
    let late = server.world().forwarding_entries(uninformed.name(), &[joiner.network]);
    server.publish(late);
    eventually("the late entries to be used", || {
        uninformed_watch.changes().iter().any(|change| change.contains(&joiner.mac()))
    });

    let beats = heartbeats(&server.world(), &frozen, compute::AGENT);
    frozen.signal(compute::AGENT, Signal::SIGCONT);
    server.when("a heartbeat", |world| heartbeats(world, &frozen, compute::AGENT) > beats);
    // The broker and the switch may have hung up on it, and what it does on finding them counts.
    sleep(Duration::from_secs(3));
    frozen.settle();
    let changes = frozen_watch.changes().len() as u64;
    sheet.record(Figure::violations("Flows changed by freezing and thawing the agent", changes));
    sheet.record(Figure::violations("Datagrams lost meanwhile", stream.finish().lost));
    frozen.wired_guest(&frozen.new_port(witness.network));
    assert!(frozen_watch.changes().len() as u64 > changes, "the watch misses a new port's flows");
}

pub(super) fn queues(rig: &Rig, sheet: &mut Sheet<'_>) {
    let host = Compute::boot(rig, &Ini::new());
    host.populate(&host.tenants_ports(1));
    let node = NetworkNode::new(&rig.server, &host, 1);
    node.start();
    let count = || rig.cloud.controller().rabbitmqctl("list_queues name --no-table-headers");
    let count = || count().lines().count() as f64;
    let first = count();
    sheet.record(Figure::new("Queues after the first start", Unit::Count, first));

    for _ in 0..20 {
        AGENTS.iter().for_each(|agent| assert!(host.stop(agent, Signal::SIGTERM).success()));
        // The OVS agent makes this call only once it has subscribed.
        let syncs = rig.server.world().calls("tunnel_sync").len();
        AGENTS.iter().for_each(|agent| host.start_again(agent));
        rig.server.when("a restart", |world| world.calls("tunnel_sync").len() > syncs);
        node.wait_in_sync();
    }
    let last = Figure::new("Queues after the last", Unit::Count, count());
    sheet.record(last.target(Target::AtMost(first)));
}
