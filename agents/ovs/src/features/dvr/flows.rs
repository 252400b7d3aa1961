//! Which of [`agent_pipeline::dvr`]'s flows the host and each segment need.

use std::collections::{BTreeMap, BTreeSet};

use agent_pipeline::dvr::{self, Arrival, Uplink};
use agent_pipeline::physical::ProviderSegment;
use net_support::Gather;
use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{Flow, OfPort};

use crate::extension::{Plan, View, WiredPort};
use crate::host::Path;

const ROUTER_INTERFACE: &str = "network:router_interface_distributed";

/// The defaults of the routing stages, and the flows that pick out what other hosts have routed.
pub(super) fn host(view: &View, own: Option<MacAddr>, all: &BTreeSet<MacAddr>) -> Plan {
    let peers: Vec<_> = all.iter().copied().filter(|&mac| Some(mac) != own).collect();
    let mut plan = Plan::of(dvr::integration_base());
    for (id, bridge) in view.layout().bridges.iter() {
        let (Some(uplink), ends) = (bridge.role.uplink(), view.links()[id]) else { continue };
        plan.add_to(id, dvr::uplink_base(uplink));
        let Some(own) = own else { continue };
        plan.flows
            .extend(ends.inner.iter().flat_map(|&end| dvr::classify(uplink, end, own, &peers)));
        plan.add_to(
            id,
            ends.outer.iter().flat_map(|&end| dvr::bypass_learning(uplink, end, &peers)),
        );
    }
    plan
}

pub(super) fn segment(view: &View, vlan: LocalVlan, own: MacAddr) -> Option<Plan> {
    let (bridge, uplink, provider_vlan) = match view.path(vlan)? {
        Path::Tunnel(bridge, ..) => (bridge, Uplink::Tunnel, None),
        Path::Provider(bridge, tag) => (bridge, Uplink::Physical, tag),
        Path::Local => return None,
    };
    let (interfaces, others): (Vec<_>, Vec<_>) =
        view.ports_on(vlan).partition(|port| port.record.device_owner == ROUTER_INTERFACE);
    let mut plan = Plan::default();
    for interface in &interfaces {
        let addresses: Vec<_> = interface.record.fixed_ips.iter().map(|fixed| fixed.ip).collect();
        plan.add_to(bridge, dvr::conceal(uplink, vlan, interface.mac, &addresses, own));
    }
    if let Some(link) = interfaces.first()?.uplink {
        let arrival = match uplink {
            Uplink::Tunnel => Arrival::from_tunnel(link, vlan),
            Uplink::Physical => {
                Arrival::from_physical(link, ProviderSegment::new(vlan, provider_vlan))
            }
        };
        plan.flows = inbound(arrival, &interfaces, &others);
    }
    Some(plan)
}

/// The flows for what other hosts send to a segment's router interfaces, and route to its other
/// ports.
fn inbound(arrival: Arrival, interfaces: &[WiredPort<'_>], others: &[WiredPort<'_>]) -> Vec<Flow> {
    let mut flows = Vec::new();
    for (index, interface) in interfaces.iter().enumerate() {
        flows.extend(dvr::replies(arrival, interface.ofport, interface.mac, index == 0));
    }
    let mut owned = BTreeMap::<MacAddr, (MacAddr, Vec<OfPort>)>::new();
    let mut paired = owned.clone();
    for port in others {
        let is_on = |subnet| port.record.fixed_ips.iter().any(|fixed| fixed.subnet_id == subnet);
        let serves = |it: &&WiredPort<'_>| it.record.fixed_ips.iter().any(|ip| is_on(ip.subnet_id));
        let Some(gateway) = interfaces.iter().find(serves).or(interfaces.first()) else { break };
        // Routed packets are output to a VIF whatever its tag, so until its gate is open they would
        // reach a guest that may have no filter.
        let outlet = port.is_open.then_some(port.ofport);
        owned.insert(port.mac, (gateway.mac, Vec::from_iter(outlet)));
        let macs: BTreeSet<_> = port.record.address_pairs.iter().map(|pair| pair.mac).gather();
        for mac in macs.into_iter().filter(|mac| !mac.is_multicast()) {
            paired.entry(mac).or_insert((gateway.mac, Vec::new())).1.extend(outlet);
        }
    }
    // A port's own address wins, so that another's address pair cannot draw its packets away.
    paired.append(&mut owned);
    for (&mac, (gateway, vifs)) in paired.iter().filter(|(_, (_, vifs))| !vifs.is_empty()) {
        flows.extend(dvr::deliver(arrival, *gateway, mac, vifs));
    }
    flows
}
