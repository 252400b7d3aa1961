//! The database edits that give the switch its links and tunnel ports.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use agent_pipeline::names;
use net_support::Gather;
use neutron_types::LocalVlan;
use ovs_lib::ovsdb::{Batch, PortSpec, Replica, Vlan};
use tracing::{info, warn};

use super::topology::{Peer, Topology, bridge_row, has_peer, link_end, stray_links, tunnel_ports};
use crate::config::{BridgeId, Layout, LinkKind, Role};

/// The peer of a patch port that must not carry anything yet.
const NO_PEER: &str = "nonexistent-peer";

/// Plans the link and tunnel ports, and tells setting up from repairing.
#[derive(Debug, Default)]
pub(crate) struct LinkPorts {
    /// The ports that were last seen as they should be.
    intact: HashSet<String>,
    /// The repairs that have been planned, for the caller to take.
    pub(crate) repairs: u64,
}

impl LinkPorts {
    /// Adds the edits that make the ports right.
    ///
    /// A link is joined only once `is_guarded` says that both its bridges have the flows for its
    /// present ends. Before that it would carry every local VLAN to the uplink and back.
    pub(crate) fn plan(
        &mut self,
        batch: &mut Batch,
        replica: &Replica,
        layout: &Layout,
        topology: &Topology,
        peers: &BTreeSet<Peer>,
        is_guarded: impl Fn(BridgeId) -> bool,
    ) {
        let mut plan = Planner {
            batch,
            replica,
            layout,
            was_intact: std::mem::take(&mut self.intact),
            intact: &mut self.intact,
            repairs: &mut self.repairs,
        };
        for (bridge, _) in layout.links() {
            plan.link(bridge, topology.links[bridge].is_whole, is_guarded(bridge));
        }
        for stray in stray_links(replica, layout) {
            info!("removing {}: its bridge is no longer configured", stray.name);
            plan.batch.delete_port(stray.id);
        }
        plan.tunnels(topology, peers);
    }

    /// What the last plan would change, for a dry run.
    pub(crate) fn preview(&self, replica: &Replica, layout: &Layout) -> Vec<String> {
        let is_wrong = |name: &&String| !self.intact.contains(*name);
        let ends = layout.links().flat_map(|(_, link)| [&link.inner, &link.outer]).filter(is_wrong);
        let tunnels = tunnel_ports(replica, layout).map(|it| &it.port.name).filter(is_wrong);
        let strays = stray_links(replica, layout).map(|port| &port.name);
        (ends.map(|name| format!("link port {name} would be added or changed")))
            .chain(tunnels.map(|name| format!("tunnel port {name} would be changed or removed")))
            .chain(strays.map(|name| format!("link port {name} would be removed")))
            .collect()
    }
}

struct Planner<'a> {
    batch: &'a mut Batch,
    replica: &'a Replica,
    layout: &'a Layout,
    was_intact: HashSet<String>,
    intact: &'a mut HashSet<String>,
    repairs: &'a mut u64,
}

impl Planner<'_> {
    fn link(&mut self, outer_bridge: BridgeId, is_whole: bool, is_guarded: bool) {
        let Some(link) = &self.layout.bridges[outer_bridge].link else { return };
        let ends = [
            (BridgeId::INTEGRATION, &link.inner, &link.outer),
            (outer_bridge, &link.outer, &link.inner),
        ];
        for (bridge, name, peer) in ends {
            let existing = link_end(self.replica, &self.layout.bridges[bridge].name, name);
            let is_joined = existing.is_some_and(|end| has_peer(end, peer));
            let mut spec = match link.kind {
                LinkKind::Veth { .. } => PortSpec::system(name),
                LinkKind::Patch if is_joined || is_whole && is_guarded => {
                    PortSpec::patch(name, peer)
                }
                LinkKind::Patch => PortSpec::patch(name, NO_PEER),
            };
            let mut vlan = Vlan::default();
            if bridge == BridgeId::INTEGRATION
                && self.layout.bridges[outer_bridge].role == Role::Extension
            {
                // Only the extension's flows may send there. Ordinary switching would flood every
                // VLAN to it, and the untagged frames of a VIF that the agent has yet to see.
                vlan = Vlan::trunk_only(LocalVlan::DEAD_TAG);
            } else if bridge == BridgeId::INTEGRATION {
                let igmp = self.layout.igmp;
                let floods = igmp.floods_uplinks(bridge_row(self.replica, self.layout, bridge));
                spec = spec
                    .other_config("mcast-snooping-flood", floods.to_string())
                    .other_config("mcast-snooping-flood-reports", igmp.flood_reports.to_string());
            }
            let is_final = is_joined || link.kind != LinkKind::Patch;
            self.ensure(bridge, spec.vlan(vlan), is_final);
        }
    }

    fn tunnels(&mut self, topology: &Topology, peers: &BTreeSet<Peer>) {
        let Some(overlay) = &self.layout.overlay else { return };
        let existing: Vec<_> = tunnel_ports(self.replica, self.layout).collect();
        // Of two ports to one peer, the switch has opened only one.
        let in_use = existing.iter().filter(|tunnel| {
            topology.tunnels.get(&tunnel.peer) == tunnel.interface.ofport.as_ref()
        });
        let present_names: BTreeMap<_, _> =
            in_use.map(|tunnel| (tunnel.peer, &tunnel.port.name)).gather();
        let is_offloaded = self.replica.root().is_some_and(|root| {
            root.other_config
                .get("hw-offload")
                .is_some_and(|value| value.eq_ignore_ascii_case("true"))
        });

        let mut kept = HashSet::new();
        for &(kind, remote) in peers {
            let present = present_names.get(&(kind, remote)).map(ToString::to_string);
            let name = present.unwrap_or_else(|| names::tunnel_port(kind, remote));
            // A port that was pointed at another peer goes to whichever of the two comes first.
            if !kept.insert(name.clone()) {
                continue;
            }
            let mut spec = PortSpec::tunnel(name, &overlay.tunnel(kind, remote));
            // A tenant packet's mark must not steer its tunnel packet. Hardware cannot clear it.
            if !is_offloaded {
                spec = spec.option("egress_pkt_mark", "0");
            }
            self.ensure(overlay.bridge, spec, true);
        }
        for unused in existing.iter().filter(|tunnel| !kept.contains(&tunnel.port.name)) {
            self.batch.delete_port(unused.port.id);
        }
    }

    fn ensure(&mut self, bridge: BridgeId, spec: PortSpec, is_final: bool) {
        let Some(bridge) = bridge_row(self.replica, self.layout, bridge) else { return };
        let mut edits = Batch::new();
        edits.ensure_port(self.replica, bridge.id, spec.clone());
        if edits.is_empty() {
            self.intact.extend(is_final.then(|| spec.name().to_owned()));
            return;
        }
        if self.was_intact.contains(spec.name()) {
            *self.repairs += 1;
            warn!("repaired port {} on {}, which was deleted or altered", spec.name(), bridge.name);
        }
        self.batch.ensure_port(self.replica, bridge.id, spec);
    }
}
