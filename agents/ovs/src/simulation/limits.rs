//! A port whose policy is too large.

use std::net::IpAddr;

use agent_pipeline::firewall::Limit;
use agent_rpc::resources::AddressPair;

use super::Simulation;
use super::cloud::{group_id, mac};
use crate::host::PortState;

#[test]
fn a_port_past_a_limit_is_dead_alone_and_only_for_as_long() {
    for driver in ["openvswitch", "iptables_hybrid"] {
        let mut sim = Simulation::new(&format!("[securitygroup]\nfirewall_driver = {driver}"));
        for n in [0, 1] {
            sim.cloud().bind(n, Some(0));
            sim.switch().plug(n);
        }
        let too_many = Limit::AddressPairs.max() + 1;
        for (count, is_open) in [(1, true), (too_many, false), (2, true)] {
            sim.cloud().change_port(0, |port| port.address_pairs = pairs(count));
            sim.settle();
            assert_eq!([0, 1].map(|n| sim.forwards(n)), [is_open, true], "{driver}");
            let reason = match sim.state(0) {
                Some(PortState::Dead(dead)) => Some(dead.to_string()),
                _ => None,
            };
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
        let mut sim = Simulation::new("[securitygroup]\nfirewall_driver = openvswitch");
        for (n, host) in [(0, 0), (1, 0), (2, 1)] {
            sim.cloud().bind(n, Some(host));
            sim.cloud().change_port(n, |port| port.security_groups = vec![group_id(n)]);
        }
        sim.cloud().add_rule(0, 53, Some(2));
        sim.cloud().change_port(holder, |port| port.address_pairs = pairs(PAIRS));
        sim.settle();
        [0, 1].into_iter().for_each(|n| sim.switch().plug(n));
        sim.round();
        sim.round();
        assert_eq!([0, 1].map(|n| sim.forwards(n)), [false, true]);
        assert!((0..PAIRS).any(|_| {
            sim.round();
            sim.forwards(0)
        }));
        assert_eq!(sim.settle(), 0);
        sim.restart();
        assert_eq!(sim.settle(), 0, "it was opened with flows missing");

        // A port that carries traffic changes in one step.
        sim.cloud().change_port(holder, |port| port.address_pairs = pairs(2 * PAIRS));
        sim.cloud().deliver_pushes();
        assert!(sim.round() >= PAIRS && sim.forwards(0));
        assert_eq!(sim.settle(), 0);
    }
}

fn pairs(count: usize) -> Vec<AddressPair> {
    let pair = |n: u32| AddressPair { mac: mac(0), prefix: IpAddr::from(n.to_be_bytes()).into() };
    (1..=count as u32).map(pair).collect()
}
