//! The database edits that join a trunk's bridge to the integration bridge. Pure.
//!
//! Each member of a trunk has a patch. Its trunk end is an access port for the member's tag, and its
//! other end is a VIF. The names are those of Neutron's agent.

use std::collections::BTreeSet;

use agent_pipeline::names::{TRUNK_PARENT, TRUNK_SUBPORT, is_trunk_patch};
use net_support::Gather;
use neutron_types::{MacAddr, PortId, TrunkId};
use ovs_lib::ovsdb::{Batch, BridgeRow, PortRow, PortSpec, Replica, RowId, Vif, Vlan, VlanMode};

use crate::config::{BridgeId, Layout};
use crate::database::bridge_row;

const BRIDGE_PREFIX: &str = "tbr-";

/// A parent or a subport. One whose MAC address or tag is not known keeps what it has.
pub(super) struct Member {
    pub(super) port: PortId,
    pub(super) mac: Option<MacAddr>,
    /// The parent's is 0, for untagged frames.
    pub(super) tag: Option<u16>,
}

/// What a trunk bridge that has a VIF should be joined by.
pub(super) enum Wanted {
    /// The server has yet to say.
    Unchanged,
    Nothing,
    Trunk {
        id: TrunkId,
        parent: Member,
        subports: Vec<Member>,
    },
}

pub(super) fn bridge_name(trunk: TrunkId) -> String {
    format!("{BRIDGE_PREFIX}{}", trunk.prefix(10))
}

pub(super) fn bridges(replica: &Replica) -> impl Iterator<Item = &BridgeRow> {
    replica.bridges().filter(|bridge| bridge.name.starts_with(BRIDGE_PREFIX))
}

/// The instance's VIF on a trunk bridge.
pub(super) fn parent(replica: &Replica, bridge: &BridgeRow) -> Option<(PortId, Vif)> {
    let vif = replica
        .vifs(bridge)
        .filter(|vif| !is_trunk_patch(&vif.name))
        .max_by_key(Vif::precedence)?;
    Some((vif.id.parse().ok()?, vif))
}

pub(super) fn plan<'a>(
    batch: &mut Batch,
    replica: &Replica,
    layout: &Layout,
    trunks: impl Iterator<Item = (&'a Vif, Wanted)>,
) {
    let Some(integration) = bridge_row(replica, layout, BridgeId::INTEGRATION) else {
        return;
    };
    let mut kept = BTreeSet::new();
    for (vif, wanted) in trunks {
        let Some(bridge) = replica.bridge(vif.bridge) else {
            continue;
        };
        match wanted {
            Wanted::Nothing => {}
            Wanted::Unchanged => {
                let ends = patches(replica, bridge).flat_map(|port| replica.interfaces_of(port));
                kept.extend(
                    ends.flat_map(|end| [Some(end.name.as_str()), end.options.get("peer")])
                        .flatten()
                        .map(String::from),
                );
            }
            Wanted::Trunk { id, parent, subports } => {
                for (kind, member) in [(TRUNK_PARENT, &parent)]
                    .into_iter()
                    .chain(subports.iter().map(|member| (TRUNK_SUBPORT, member)))
                {
                    let [inner, outer] =
                        ['i', 't'].map(|end| format!("{kind}{end}-{}", member.port.prefix(11)));
                    // A port that two trunks claim for a moment stays with the first.
                    if kept.insert(inner.clone()) {
                        join(batch, replica, member, (integration.id, &inner), (bridge.id, &outer));
                        kept.insert(outer);
                    }
                }
                label(batch, vif, &bridge.name, id, &subports);
            }
        }
    }
    for port in bridges(replica).chain([integration]).flat_map(|bridge| patches(replica, bridge)) {
        if !kept.contains(&port.name) {
            batch.delete_port(port.id);
        }
    }
}

type End<'a> = (RowId<BridgeRow>, &'a str);

fn join(
    batch: &mut Batch,
    replica: &Replica,
    member: &Member,
    (integration, inner): End<'_>,
    (bridge, outer): End<'_>,
) {
    let (Some(mac), Some(tag)) = (member.mac, member.tag) else {
        return;
    };
    let end = |name, peer| {
        PortSpec::patch(name, peer)
            .external_id("iface-id", member.port.to_string())
            .external_id("attached-mac", mac.to_string())
    };
    let mut vif = end(inner, outer);
    // It is born dead. From then on its VLAN is the wiring's to set.
    if replica.port_named(inner).is_none() {
        vif = vif.vlan(Vlan::trunk_only(neutron_types::LocalVlan::DEAD_TAG));
    }
    batch.ensure_port(replica, integration, vif);
    let mut access = Vlan::access(tag);
    access.mode = Some(VlanMode::Access);
    batch.ensure_port(replica, bridge, end(outer, inner).vlan(access));
}

/// Neutron's agent finds what to remove by these keys, when the VIF goes after a hand-back.
fn label(batch: &mut Batch, vif: &Vif, bridge: &str, trunk: TrunkId, subports: &[Member]) {
    let ids: BTreeSet<_> = subports.iter().map(|member| member.port).gather();
    let labels = [
        ("bridge_name", bridge.to_owned()),
        ("trunk_id", trunk.to_string()),
        ("subport_ids", serde_json::json!(ids).to_string()),
    ];
    if labels.iter().any(|(key, value)| vif.external_ids.get(key) != Some(value)) {
        batch.edit(vif.interface).external_ids(labels);
    }
}

fn patches<'a>(
    replica: &'a Replica,
    bridge: &BridgeRow,
) -> impl Iterator<Item = &'a PortRow> + use<'a> {
    let is_patch =
        |port: &PortRow| replica.interfaces_of(port).all(|interface| interface.kind == "patch");
    let named = [TRUNK_PARENT, TRUNK_SUBPORT].map(|kind| replica.ports_with_prefix(bridge, kind));
    named.into_iter().flatten().filter(move |port| is_trunk_patch(&port.name) && is_patch(port))
}

/// Whether a trunk bridge has no port but its own and our patches.
pub(super) fn is_empty(replica: &Replica, bridge: &BridgeRow) -> bool {
    replica.ports_of(bridge).all(|port| port.name == bridge.name || is_trunk_patch(&port.name))
}
