//! Single stories, with the server held back at the moment that matters.

use std::time::Duration;

use agent_rpc::resources::PortStatus;
use neutron_types::LocalVlan;

use super::World;
use super::cloud::{NETWORKS, VLAN_NETWORK, group_id, port_id};
use crate::config::BridgeId;
use crate::host::Status;

const OPENFLOW: &str = "l2_population = true\n[securitygroup]\nfirewall_driver = openvswitch";

fn boot(world: &mut World, ports: &[u8]) {
    for &n in ports {
        world.cloud.bind(n, Some(0));
        world.plug(n);
    }
    world.settle();
    assert!(ports.iter().all(|&n| world.is_open(port_id(n))));
    world.cloud.reports.clear();
}

/// Whether any flow admits this UDP port.
fn admits(world: &World, port: u16) -> bool {
    let wanted = format!("tp_dst={port} ");
    world.flows[BridgeId::INTEGRATION]
        .values()
        .any(|flow| flow.to_string().replace(',', " ").contains(&wanted))
}

#[test]
fn a_port_is_reported_only_after_its_tag_is_confirmed() {
    let mut world = World::new(OPENFLOW);
    world.cloud.bind(0, Some(0));
    world.settle();
    world.plug(0);
    world.round();
    world.serve();
    assert!(!world.is_open(port_id(0)) && world.cloud.reports.is_empty());
    world.round();
    world.serve();
    assert!(world.is_open(port_id(0)));
    assert_eq!(world.cloud.reports, [(Status::UpAndRefresh, port_id(0))]);
}

#[test]
fn a_restart_reports_one_port_for_each_tunnel_network_and_any_that_is_not_active() {
    let mut world = World::new(OPENFLOW);
    boot(&mut world, &[0, NETWORKS, 2 * NETWORKS, VLAN_NETWORK, VLAN_NETWORK + NETWORKS]);
    world.cloud.change_port(VLAN_NETWORK, |port| port.status = PortStatus::Build);
    world.restart();
    world.settle();
    assert_eq!(
        world.cloud.reports,
        [(Status::UpAndRefresh, port_id(0)), (Status::Up, port_id(VLAN_NETWORK))]
    );
}

#[test]
fn a_port_keeps_its_old_groups_while_new_ones_are_fetched_but_not_for_ever() {
    let mut world = World::new(OPENFLOW);
    world.cloud.add_rule(0, 1111, None);
    world.cloud.add_rule(1, 2222, None);
    world.cloud.change_port(0, |port| port.security_groups = vec![group_id(0)]);
    boot(&mut world, &[0]);

    world.cloud.change_port(0, |port| port.security_groups = vec![group_id(1)]);
    world.deliver_pushes();
    assert_eq!(world.round(), 0);
    assert!(admits(&world, 1111));

    world.now = world.host.next_deadline(world.now).unwrap();
    world.round();
    assert!(!admits(&world, 1111) && !admits(&world, 2222));
    world.settle();
    assert!(admits(&world, 2222));
}

#[test]
fn forwarding_entries_outlast_a_dump_that_is_minutes_late() {
    let mut world = World::new(OPENFLOW);
    world.cloud.bind(NETWORKS, Some(1));
    boot(&mut world, &[0]);
    assert_eq!(world.tunnels.len(), 1);

    // The peer leaves unheard, so that no dump is ever sent.
    world.cloud.delete_port(NETWORKS);
    world.restart();
    assert_eq!(world.settle(), 0);
    world.now += Duration::from_secs(9 * 60);
    assert_eq!(world.settle(), 0);
    world.settle_for_good();
    assert!(world.tunnels.is_empty());
}

#[test]
fn running_out_of_vlans_fails_one_port_until_a_vlan_is_free() {
    let mut world = World::new(OPENFLOW);
    boot(&mut world, &[0]);
    for n in 1..u128::from(LocalVlan::MAX.get()) {
        let network = neutron_types::NetworkId::from_u128(n << 64);
        let segment =
            vlan_manager::Segment::new(network, neutron_types::NetworkType::Local, None, None);
        world.host.vlans.attach(neutron_types::PortId::from_u128(n << 64), &segment).unwrap();
    }
    world.cloud.bind(1, Some(0));
    world.plug(1);
    boot(&mut world, &[NETWORKS]);
    assert!(!world.is_open(port_id(1)));

    world.host.vlans.detach(neutron_types::PortId::from_u128(1 << 64));
    world.settle();
    assert!(world.is_open(port_id(1)));
}
