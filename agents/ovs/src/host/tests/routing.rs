//! Distributed routing, where the real thing cannot be caught in the act.

use agent_pipeline::tables::int;

use super::World;
use crate::config::BridgeId;
use crate::hybrid::Protection;

#[test]
fn routed_packets_are_not_delivered_to_a_port_without_its_filter() {
    let mut world = World::new(
        "enable_distributed_routing = true\nl2_population = true\n\
         [securitygroup]\nfirewall_driver = iptables_hybrid\n",
    );
    let (router, guest) = (0, super::cloud::NETWORKS);
    let owner = "network:router_interface_distributed";
    world.cloud.change_port(router, |port| port.device_owner = owner.into());
    for port in [router, guest] {
        world.cloud.bind(port, Some(0));
        world.plug(port);
    }
    world.settle();
    let mut deliveries = |protection: fn() -> Protection<'static>| {
        world.host.gate(|_| protection());
        let flows = world.host.ledgers_mut()[BridgeId::INTEGRATION].flows().into_iter();
        flows
            .filter(|flow| flow.key.table == int::DVR_FROM_TUNNEL && !flow.actions.is_empty())
            .count()
    };
    assert_eq!(deliveries(|| Protection::Current), 1);
    assert_eq!(deliveries(|| Protection::Missing), 0);
    assert_eq!(deliveries(|| Protection::Current), 1);
}
