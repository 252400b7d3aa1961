//! The database edits that give the switch its bridges, links and tunnel ports. Pure.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use agent_pipeline::names;
use ovs_lib::ovsdb::{Batch, BridgeRow, FailMode, PortSpec, Replica, RowId, Vlan};
use tracing::{info, warn};

use super::tables::{self, Wanted};
use super::topology::{Peer, Topology, bridge_row, has_peer, link_end, stray_links, tunnel_ports};
use crate::config::{BridgeId, Layout, LinkKind, Role};

/// OpenFlow 1.4 is ours. The others are for Neutron's agent and for `ovs-ofctl`.
const PROTOCOLS: [&str; 5] = ["OpenFlow10", "OpenFlow11", "OpenFlow12", "OpenFlow13", "OpenFlow14"];
/// The peer of a patch port that must not carry anything yet.
const NO_PEER: &str = "nonexistent-peer";

/// The edits that set up each managed bridge. Leaving alone what is already right matters here:
/// a first controller or a new fail mode makes the switch drop all of that bridge's flows.
///
/// `unicast_flows` is how many flows of ours the tunnel bridge's learning table must hold. Until
/// that is known, its limit is left as it is.
pub(super) fn configure_bridges(
    replica: &Replica,
    layout: &Layout,
    unicast_flows: Option<u32>,
) -> Batch {
    let mut batch = Batch::new();
    let mut datapath_ids = HashSet::new();
    for (id, bridge) in layout.bridges.iter() {
        let row = bridge_row(replica, layout, id);
        let row_id = match (row, &bridge.role) {
            (Some(row), _) => row.id,
            // Only the operator knows which uplink belongs on it.
            (None, Role::Physical(_)) => continue,
            (None, _) => batch.create_bridge(&bridge.name),
        };
        let mut other_config = BTreeMap::from([
            ("mac-table-size", layout.mac_table_size.to_string()),
            ("disable-in-band", true.to_string()),
        ]);
        // A controller connection says which bridge it is from by this id alone.
        if let Some(mut datapath_id) = row.and_then(datapath_id) {
            while !datapath_ids.insert(datapath_id) {
                datapath_id = datapath_id.wrapping_add(1 << 48);
                other_config.insert("datapath-id", format!("{datapath_id:016x}"));
            }
        }
        if bridge.role == Role::Integration {
            let igmp = layout.igmp;
            for (key, value) in igmp.record(row) {
                other_config.extend(value.map(|value| (key, value.to_string())));
                if value.is_none() && row.is_some_and(|row| row.other_config.contains_key(key)) {
                    batch.edit(row_id).remove_other_config([key]);
                }
            }
            if row.is_none_or(|row| row.mcast_snooping_enable != igmp.snooping) {
                batch.edit(row_id).mcast_snooping(igmp.snooping);
            }
        }
        other_config
            .retain(|key, value| row.is_none_or(|row| row.other_config.get(key) != Some(value)));
        if !other_config.is_empty() {
            batch.edit(row_id).other_config(other_config);
        }
        configure_control(&mut batch, replica, layout, row_id, row);
        configure_tables(&mut batch, replica, layout, (id, row_id), unicast_flows);
    }
    batch
}

/// The part of [`configure_bridges`] that is about one bridge's tables. It disturbs no flow of ours.
pub(super) fn configure_tables(
    batch: &mut Batch,
    replica: &Replica,
    layout: &Layout,
    (id, row): (BridgeId, RowId<BridgeRow>),
    unicast_flows: Option<u32>,
) {
    let role = &layout.bridges[id].role;
    let permanent = if *role == Role::Tunnel { unicast_flows } else { Some(0) };
    for (table, settings) in role.table_settings(layout.mac_table_size) {
        tables::configure(batch, replica, row, &Wanted { table, settings, permanent });
    }
}

fn configure_control(
    batch: &mut Batch,
    replica: &Replica,
    layout: &Layout,
    id: RowId<BridgeRow>,
    row: Option<&BridgeRow>,
) {
    let lacks = |is_right: &dyn Fn(&BridgeRow) -> bool| !row.is_some_and(is_right);
    if lacks(&|row| row.fail_mode == Some(FailMode::Secure)) {
        batch.edit(id).fail_mode(FailMode::Secure);
    }
    let is_default_type = layout.datapath_type == "system";
    if lacks(&|row| {
        row.datapath_type == layout.datapath_type || is_default_type && row.datapath_type.is_empty()
    }) {
        batch.edit(id).datapath_type(&layout.datapath_type);
    }
    // Any change of protocols cuts the bridge's connections, so add none that can be done without.
    let needed = [PROTOCOLS[0], PROTOCOLS[3], PROTOCOLS[4]];
    if lacks(&|row| needed.iter().all(|&protocol| row.protocols.contains(protocol))) {
        batch.edit(id).add_protocols(PROTOCOLS);
    }
    let target = format!("tcp:{}", layout.controller);
    batch.ensure_controller(replica, id, &target, layout.controller_probe);
}

pub(super) fn datapath_id(bridge: &BridgeRow) -> Option<u64> {
    u64::from_str_radix(bridge.datapath_id.as_deref()?, 16).ok()
}

/// What setting the switch up would change, for a dry run.
pub(crate) fn preview(
    replica: &Replica,
    layout: &Layout,
    topology: &Topology,
    peers: &BTreeSet<Peer>,
    unicast_flows: u32,
) -> Vec<String> {
    let mut changes = Vec::new();
    let missing =
        layout.bridges.iter().filter(|&(id, _)| bridge_row(replica, layout, id).is_none());
    changes.extend(missing.map(|(_, bridge)| format!("bridge {} would be created", bridge.name)));
    if !configure_bridges(replica, layout, Some(unicast_flows)).is_empty() {
        changes.push("bridge settings would be written; a first controller or a new fail mode clears that bridge's flows".into());
    }
    let mut fabric = Fabric::default();
    fabric.plan(&mut Batch::new(), replica, layout, topology, peers, |_| true);
    let ends = layout.links().flat_map(|(_, link)| [&link.inner, &link.outer]);
    changes.extend(
        ends.filter(|&name| !fabric.intact.contains(name))
            .map(|name| format!("link port {name} would be added or changed")),
    );
    let tunnels =
        tunnel_ports(replica, layout).filter(|tunnel| !fabric.intact.contains(&tunnel.port.name));
    changes.extend(
        tunnels
            .map(|tunnel| format!("tunnel port {} would be changed or removed", tunnel.port.name)),
    );
    changes.extend(
        stray_links(replica, layout)
            .map(|port| format!("link port {} would be removed", port.name)),
    );
    changes
}

/// Plans the link and tunnel ports, and tells setting up from repairing.
#[derive(Debug, Default)]
pub(crate) struct Fabric {
    /// The ports that were last seen as they should be.
    intact: HashSet<String>,
    /// The repairs that have been planned, for the caller to take.
    pub(crate) repairs: u64,
}

impl Fabric {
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
        let mut plan = Plan {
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
}

struct Plan<'a> {
    batch: &'a mut Batch,
    replica: &'a Replica,
    layout: &'a Layout,
    was_intact: HashSet<String>,
    intact: &'a mut HashSet<String>,
    repairs: &'a mut u64,
}

impl Plan<'_> {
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
            if bridge == BridgeId::INTEGRATION {
                let igmp = self.layout.igmp;
                let floods = igmp.floods_uplinks(bridge_row(self.replica, self.layout, bridge));
                spec = spec
                    .other_config("mcast-snooping-flood", floods.to_string())
                    .other_config("mcast-snooping-flood-reports", igmp.flood_reports.to_string());
            }
            let is_final = is_joined || link.kind != LinkKind::Patch;
            self.ensure(bridge, spec.vlan(Vlan::default()), is_final);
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
            in_use.map(|tunnel| (tunnel.peer, &tunnel.port.name)).collect();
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
