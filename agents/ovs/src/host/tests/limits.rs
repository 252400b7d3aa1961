//! A port whose policy is too large.

use std::net::IpAddr;

use agent_pipeline::firewall::Limit;
use agent_rpc::resources::AddressPair;

use super::World;
use super::cloud::{mac, port_id};

#[test]
fn a_port_past_a_limit_is_dead_alone_and_only_for_as_long() {
    for driver in ["openvswitch", "iptables_hybrid"] {
        let mut world = World::new(&format!("[securitygroup]\nfirewall_driver = {driver}"));
        for n in [0, 1] {
            world.cloud.bind(n, Some(0));
            world.plug(n);
        }
        let too_many = Limit::AddressPairs.max() as u32 + 1;
        for (count, is_open) in [(1, true), (too_many, false), (2, true)] {
            let pair =
                |n: u32| AddressPair { mac: mac(0), prefix: IpAddr::from(n.to_be_bytes()).into() };
            world.cloud.change_port(0, |port| port.address_pairs = (1..=count).map(pair).collect());
            world.settle();
            assert_eq!([0, 1].map(|n| world.is_open(port_id(n))), [is_open, true], "{driver}");
            let reason =
                world.host.ports[&port_id(0)].state.as_ref().err().map(ToString::to_string);
            let expected = "it has 16385 allowed address pairs, and the limit is 16384";
            assert_eq!(reason.as_deref(), (!is_open).then_some(expected));
        }
    }
}
