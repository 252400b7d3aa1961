//! Which ports the `log` extension covers, as its logs and their ports change.

use std::collections::BTreeSet;

use agent_rpc::resources::{Log, LogEvent, PortDetails, Push, Resource, ResourceId};
use neutron_types::LogId;
use ovs_lib::flow::Flow;

use super::Simulation;
use super::cloud::{group_id, port_id};

/// The sockets of the switch are nowhere, so the extension finds no meter to read.
const FIREWALL: &str = "[securitygroup]\nfirewall_driver = openvswitch\n\
    [ovs]\novsdb_connection = unix:/dev/null/db\n\
    [network_log]\nlocal_output_log_base = /dev/null\n";

/// Ports 1 and 2 are in project `a`, and 3 is in `b`. Ports 2 and 3 are in group 1.
fn serve(extensions: &str) -> Simulation {
    let mut sim = Simulation::new(&format!("extensions = {extensions}\n{FIREWALL}"));
    for (n, project, group) in [(1, "a", 0), (2, "a", 1), (3, "b", 1)] {
        sim.cloud().change_port(n, |port| {
            let mut details = PortDetails::default();
            details.project_id = project.into();
            (port.details, port.security_groups) = (Some(details.into()), vec![group_id(group)]);
        });
    }
    sim.boot(&[1, 2, 3]);
    sim
}

fn log(edit: impl FnOnce(&mut Log)) -> Log {
    let mut log = Log::new(LogId::from_u128(1), "a");
    edit(&mut log);
    log
}

fn publish(sim: &mut Simulation, log: Option<Log>) {
    sim.cloud().logs = Some(Vec::from_iter(log.clone()));
    let push = log.map(|log| Push::Updated(Resource::Log(log.into())));
    sim.cloud().pushes.push(push.unwrap_or(Push::Deleted(ResourceId::Log(LogId::from_u128(1)))));
    sim.settle();
}

/// The ports whose packets go to the agent from a table.
fn reported(sim: &Simulation, table: u8) -> Vec<u8> {
    let flows = sim.integration_flows();
    let actions = flows.iter().filter(|flow| flow.key.table.0 == table).map(Flow::to_string);
    let actions: BTreeSet<_> = actions.map(|text| text.replace('.', "")).collect();
    let is_named = |n: &u8| {
        let id = format!("{:032x},meter_id", port_id(*n).as_u128());
        actions.iter().any(|text| text.contains(&id))
    };
    (1..=3).filter(is_named).collect()
}

fn accepts_and_drops(sim: &Simulation) -> [Vec<u8>; 2] {
    [reported(sim, 82), reported(sim, 93)]
}

#[test]
fn a_log_covers_exactly_the_ports_that_it_names() {
    let mut sim = serve("log");
    let unlogged = sim.integration_flows();
    let (group, port) = (Some(group_id(1)), |n| Some(port_id(n)));
    let cases: [(Log, [&[u8]; 2]); 8] = [
        (log(|_| ()), [&[1, 2], &[1, 2]]),
        (log(|it| it.enabled = false), [&[], &[]]),
        (log(|it| it.event = LogEvent::Drop), [&[], &[1, 2]]),
        (log(|it| (it.resource_id, it.event) = (group, LogEvent::Accept)), [&[2, 3], &[]]),
        (log(|it| it.target_id = port(1)), [&[1], &[1]]),
        (log(|it| (it.resource_id, it.target_id) = (group, port(1))), [&[], &[]]),
        (log(|it| it.resource_type = "snat".into()), [&[], &[]]),
        (log(|it| (it.resource_id, it.target_id) = (group, port(2))), [&[2], &[2]]),
    ];
    for (log, expected) in cases {
        publish(&mut sim, Some(log.clone()));
        assert_eq!(accepts_and_drops(&sim), expected, "{log:?}");
    }
    publish(&mut sim, None);
    assert_eq!(sim.integration_flows(), unlogged);
    assert!(sim.switch().meters.is_empty());
}

#[test]
fn a_port_is_logged_while_it_is_in_the_group_and_filtered() {
    let mut sim = serve("log");
    publish(&mut sim, Some(log(|it| it.resource_id = Some(group_id(1)))));
    sim.cloud().change_port(1, |port| port.security_groups.push(group_id(1)));
    sim.cloud().change_port(2, |port| port.security_groups = vec![group_id(0)]);
    sim.cloud().change_port(3, |port| port.port_security = false);
    sim.settle();
    assert_eq!(reported(&sim, 93), [1]);
}

#[test]
fn a_restart_changes_no_flow_and_a_lost_push_is_made_up_for() {
    let mut sim = serve("log");
    publish(&mut sim, Some(log(|_| ())));
    sim.restart();
    assert_eq!(sim.settle(), 0);

    sim.cloud().logs = Some(vec![log(|it| it.project_id = "b".into())]);
    sim.cloud().lose_notifications();
    sim.settle();
    assert_eq!(reported(&sim, 93), [3]);
}

#[test]
fn a_server_that_cannot_list_logs_holds_up_no_port() {
    let mut sim = serve("log");
    sim.cloud().logs = None;
    sim.restart();
    sim.boot(&[4]);
    sim.cloud().logs = Some(vec![log(|_| ())]);
    sim.settle_for(super::A_WHILE);
    assert_eq!(reported(&sim, 93), [1, 2]);
}

#[test]
fn a_switch_that_refuses_the_logs_flows_keeps_the_firewalls() {
    let mut sim = serve("log");
    let unlogged = sim.integration_flows();
    sim.switch().refuses = |flow| flow.to_string().contains("controller");
    publish(&mut sim, Some(log(|_| ())));
    assert_eq!(sim.integration_flows(), unlogged);
}
