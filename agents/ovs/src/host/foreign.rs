//! The ports of the integration bridge that are no VIFs. An operator may have put one on a network.

use std::collections::BTreeSet;

use neutron_types::LocalVlan;
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::{BridgeRow, InterfaceRow, PortRow, Replica, VlanMode};

const NATIVE_TAGGED: &str = "native-tagged";

/// Each such port, with the VLAN whose frames it is sent untagged.
///
/// A bond that has a tag is left out where flows do the switching, and so carries nothing. They
/// would take its members for separate ports, and send a flood from one of them back by another.
pub(super) fn ports(
    replica: &Replica,
    bridge: &BridgeRow,
    has_bonds: bool,
) -> Vec<(OfPort, Option<LocalVlan>)> {
    let all = interfaces(replica, bridge).map(|(port, it)| (port, it, untagged_vlan(port)));
    all.filter(|(port, _, vlan)| has_bonds || vlan.is_none() || !is_bond(replica, port))
        .filter_map(|(_, interface, vlan)| Some((interface.ofport?, vlan)))
        .collect()
}

/// Those that are sent tagged frames, each with its list of VLANs. An empty list stands for all.
pub(super) fn trunks(replica: &Replica, bridge: &BridgeRow) -> Vec<(OfPort, BTreeSet<u16>)> {
    let trunk = |(port, interface): (&PortRow, &InterfaceRow)| {
        let native = match &port.vlan_mode {
            None if port.tag.is_none() => None,
            Some(VlanMode::Trunk) => None,
            Some(VlanMode::Other(mode)) if &**mode == NATIVE_TAGGED => port.tag,
            _ => return None,
        };
        let mut vlans = port.trunks.clone();
        vlans.extend(native.filter(|_| !port.trunks.is_empty()));
        (!is_bond(replica, port)).then_some((interface.ofport?, vlans))
    };
    interfaces(replica, bridge).filter_map(trunk).collect()
}

/// A mirror's output is left out, or a capture of one port would hold every network's floods.
fn interfaces<'a>(
    replica: &'a Replica,
    bridge: &BridgeRow,
) -> impl Iterator<Item = (&'a PortRow, &'a InterfaceRow)> + use<'a> {
    let is_capture = |port: &PortRow| replica.mirrors().any(|it| it.output_port == Some(port.id));
    let ports = replica.ports_of(bridge).filter(move |port| !is_capture(port));
    let all = ports.flat_map(|port| replica.interfaces_of(port).map(move |it| (port, it)));
    all.filter(|(_, interface)| interface.external_ids.get("iface-id").is_none())
}

fn untagged_vlan(port: &PortRow) -> Option<LocalVlan> {
    match &port.vlan_mode {
        Some(VlanMode::Trunk) => None,
        Some(VlanMode::Other(mode)) if &**mode == NATIVE_TAGGED => None,
        _ => LocalVlan::new(port.tag?),
    }
}

fn is_bond(replica: &Replica, port: &PortRow) -> bool {
    replica.interfaces_of(port).nth(1).is_some()
}
