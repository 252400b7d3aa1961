//! A port whose policy is too large.

use std::net::IpAddr;

use agent_pipeline::firewall::Limit;
use agent_rpc::resources::AddressPair;

use super::World;
use super::cloud::{group_id, mac, port_id};

#[test]
fn a_port_past_a_limit_is_dead_alone_and_only_for_as_long() {
    for driver in ["openvswitch", "iptables_hybrid"] {
        let mut world = World::new(&format!("[securitygroup]\nfirewall_driver = {driver}"));
        for n in [0, 1] {
            world.cloud.bind(n, Some(0));
            world.plug(n);
        }
        let too_many = Limit::AddressPairs.max() + 1;
        for (count, is_open) in [(1, true), (too_many, false), (2, true)] {
            world.cloud.change_port(0, |port| port.address_pairs = pairs(count));
            world.settle();
            assert_eq!([0, 1].map(|n| world.is_open(port_id(n))), [is_open, true], "{driver}");
            let reason =
                world.host.ports[&port_id(0)].state.as_ref().err().map(ToString::to_string);
            let expected = "it has 16385 allowed address pairs, and the limit is 16384";
            assert_eq!(reason.as_deref(), (!is_open).then_some(expected));
        }
    }
}

/// The addresses are port 0's own pairs, or those of port 2, in a group that its rule names.
#[test]
fn a_port_with_many_addresses_is_shut_until_it_has_them_all_and_holds_up_no_other() {
    const PAIRS: usize = 1200;
    for holder in [0, 2] {
        let mut world = World::new("[securitygroup]\nfirewall_driver = openvswitch");
        for (n, host) in [(0, 0), (1, 0), (2, 1)] {
            world.cloud.bind(n, Some(host));
            world.cloud.change_port(n, |port| port.security_groups = vec![group_id(n)]);
        }
        world.cloud.add_rule(0, 53, Some(2));
        world.cloud.change_port(holder, |port| port.address_pairs = pairs(PAIRS));
        world.settle();
        [0, 1].into_iter().for_each(|n| world.plug(n));
        world.round();
        world.round();
        assert_eq!([0, 1].map(|n| world.is_open(port_id(n))), [false, true]);
        assert!((0..PAIRS).any(|_| {
            world.round();
            world.is_open(port_id(0))
        }));
        world.restart();
        assert_eq!(world.settle(), 0, "it was opened with flows missing");

        // A port that carries traffic changes in one step.
        world.cloud.change_port(holder, |port| port.address_pairs = pairs(2 * PAIRS));
        world.deliver_pushes();
        assert!(world.round() >= PAIRS && world.is_open(port_id(0)));
        assert_eq!(world.settle(), 0);
    }
}

fn pairs(count: usize) -> Vec<AddressPair> {
    let pair = |n: u32| AddressPair { mac: mac(0), prefix: IpAddr::from(n.to_be_bytes()).into() };
    (1..=count as u32).map(pair).collect()
}
