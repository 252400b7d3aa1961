//! What the switch's database says of the links and tunnels.

use std::collections::BTreeMap;
use std::net::IpAddr;

use agent_pipeline::names;
use net_support::Gather;
use neutron_types::TunnelType;
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::{BridgeRow, InterfaceRow, PortRow, Replica, RootRow};

use crate::config::{BridgeId, Layout, LinkKind, PerBridge};

/// A tunnel's type and far end.
pub(crate) type Peer = (TunnelType, IpAddr);

/// The OpenFlow ports of a link, as far as they exist.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Ends {
    pub(crate) inner: Option<OfPort>,
    pub(crate) outer: Option<OfPort>,
    /// Both are open, and of the configured type.
    pub(crate) is_whole: bool,
    /// It is whole, and nothing in the database keeps packets from crossing.
    pub(crate) is_joined: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Topology {
    pub(crate) links: PerBridge<Ends>,
    pub(crate) tunnels: BTreeMap<Peer, OfPort>,
    /// The integration bridge's links to bridges that are no longer configured.
    pub(crate) strays: Vec<OfPort>,
}

impl Topology {
    pub(crate) fn of(replica: &Replica, layout: &Layout) -> Self {
        let links = layout.bridges.map(|bridge| {
            let Some(link) = &bridge.link else { return Ends::default() };
            let inner = link_end(replica, layout.integration_bridge(), &link.inner);
            let outer = link_end(replica, &bridge.name, &link.outer);
            let is_patch = link.kind == LinkKind::Patch;
            let is_open =
                |end: &InterfaceRow| end.ofport.is_some() && (end.kind == "patch") == is_patch;
            let both = inner.zip(outer).filter(|(inner, outer)| is_open(inner) && is_open(outer));
            Ends {
                inner: inner.and_then(|end| end.ofport),
                outer: outer.and_then(|end| end.ofport),
                is_whole: both.is_some(),
                is_joined: both.is_some_and(|(inner, outer)| {
                    !is_patch || has_peer(inner, &outer.name) && has_peer(outer, &inner.name)
                }),
            }
        });
        let strays = stray_links(replica, layout).flat_map(|port| replica.interfaces_of(port));
        let strays = strays.filter_map(|interface| interface.ofport).collect();
        let tunnels = tunnel_ports(replica, layout);
        let tunnels = tunnels.filter_map(|tunnel| Some((tunnel.peer, tunnel.interface.ofport?)));
        Self { links, tunnels: tunnels.gather(), strays }
    }
}

/// One end of a link, if it is on its bridge.
pub(super) fn link_end<'a>(
    replica: &'a Replica,
    bridge: &str,
    name: &str,
) -> Option<&'a InterfaceRow> {
    let interface = replica.interface_named(name)?;
    let owner = replica.bridge_of(replica.port_of(interface.id)?.id)?;
    (owner.name == bridge).then_some(interface)
}

pub(super) fn has_peer(end: &InterfaceRow, peer: &str) -> bool {
    end.options.get("peer") == Some(peer)
}

/// Such a link would keep its bridge's old translations in use, and so hand that bridge whichever
/// networks get those local VLANs next.
pub(super) fn stray_links<'a>(
    replica: &'a Replica,
    layout: &'a Layout,
) -> impl Iterator<Item = &'a PortRow> {
    let has_outer_end =
        |suffix| replica.port_named(&format!("{}{suffix}", names::PHYSICAL_END)).is_some();
    let bridge = bridge_row(replica, layout, BridgeId::INTEGRATION);
    let links = bridge.into_iter().flat_map(move |bridge| {
        let tunnel = replica.ports_with_prefix(bridge, &layout.tunnel_patch);
        let physical = replica.ports_with_prefix(bridge, names::INTEGRATION_END);
        tunnel.filter(|port| port.name == layout.tunnel_patch).chain(physical.filter(move |port| {
            port.name.strip_prefix(names::INTEGRATION_END).is_some_and(has_outer_end)
        }))
    });
    links.filter(|port| layout.links().all(|(_, link)| link.inner != port.name))
}

pub(crate) struct TunnelPort<'a> {
    pub(crate) peer: Peer,
    pub(crate) port: &'a PortRow,
    pub(crate) interface: &'a InterfaceRow,
}

/// The ports on the tunnel bridge that either agent made: flows set their key, but not their far end.
pub(crate) fn tunnel_ports<'a>(
    replica: &'a Replica,
    layout: &Layout,
) -> impl Iterator<Item = TunnelPort<'a>> {
    let bridge =
        layout.overlay.as_ref().and_then(|overlay| bridge_row(replica, layout, overlay.bridge));
    let ports = bridge.into_iter().flat_map(|bridge| replica.ports_of(bridge));
    ports.filter_map(|port| {
        let interface = replica.interfaces_of(port).next()?;
        let kind = match interface.kind.as_str() {
            "ip6gre" => TunnelType::Gre,
            other => other.parse().ok()?,
        };
        let remote = interface.options.get("remote_ip")?.parse().ok()?;
        let is_keyed_by_flows = interface.options.get("in_key") == Some("flow");
        is_keyed_by_flows.then_some(TunnelPort { peer: (kind, remote), port, interface })
    })
}

pub(crate) fn bridge_row<'a>(
    replica: &'a Replica,
    layout: &Layout,
    id: BridgeId,
) -> Option<&'a BridgeRow> {
    replica.bridge_named(&layout.bridges[id].name)
}

/// Bridges that something else switches, whose VIFs are only reported up and down. They are
/// marked by a `bridge-id` that is their own name.
pub(crate) fn ancillary_bridges<'a>(
    replica: &'a Replica,
    layout: &'a Layout,
) -> impl Iterator<Item = &'a str> {
    let is_managed = |name: &str| layout.bridges.iter().any(|(_, bridge)| bridge.name == name);
    replica
        .bridges()
        .filter(|bridge| bridge.external_ids.get("bridge-id") == Some(&bridge.name))
        .map(|bridge| bridge.name.as_str())
        .filter(move |name| !is_managed(name))
}

/// The switch's major and minor version. Start-up scripts write it, so one started by hand has none.
pub(crate) fn release(root: &RootRow) -> Option<(u32, u32)> {
    let mut numbers = root.ovs_version.as_ref()?.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
