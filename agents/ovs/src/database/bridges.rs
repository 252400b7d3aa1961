//! The database edits that set up each managed bridge.
//!
//! Leaving alone what is already right matters here: a first controller or a new fail mode makes
//! the switch drop all of that bridge's flows.

use std::collections::HashSet;

use ovs_lib::BridgeSpec;
use ovs_lib::ovsdb::{Batch, BridgeRow, FailMode, Replica, RowId};

use super::bridge_row;
use super::tables::{self, Wanted};
use crate::config::{BridgeId, Layout, Role};

/// OpenFlow 1.4 is ours, and the other two are for Neutron's agent and for `ovs-ofctl`.
const NEEDED_PROTOCOLS: [&str; 3] = ["OpenFlow10", "OpenFlow13", "OpenFlow14"];
/// Any change of protocols cuts a bridge's connections, so these come only with a needed one.
const OTHER_PROTOCOLS: [&str; 2] = ["OpenFlow11", "OpenFlow12"];

/// How every managed bridge is controlled.
pub(crate) fn spec(layout: &Layout) -> BridgeSpec {
    BridgeSpec::default()
        .fail_mode(FailMode::Secure)
        .datapath_type(&layout.datapath_type)
        .protocols(NEEDED_PROTOCOLS)
        .controller(format!("tcp:{}", layout.controller), layout.controller_probe)
        .other_config("mac-table-size", layout.mac_table_size.to_string())
        .other_config("disable-in-band", "true")
}

/// `unicast_flows` is how many flows of ours the tunnel bridge's learning table must hold. Until
/// that is known, its limit is left as it is.
pub(crate) fn configure(replica: &Replica, layout: &Layout, unicast_flows: Option<u32>) -> Batch {
    let (mut batch, mut datapath_ids) = (Batch::new(), HashSet::new());
    for (id, bridge) in layout.bridges.iter() {
        let (row, mut spec) = (bridge_row(replica, layout, id), spec(layout));
        // Only the operator knows which uplink belongs on a physical bridge.
        if row.is_none() && matches!(bridge.role, Role::Physical(_)) {
            continue;
        }
        if !row.is_some_and(|row| NEEDED_PROTOCOLS.iter().all(|&it| row.protocols.contains(it))) {
            spec = spec.protocols(OTHER_PROTOCOLS);
        }
        // A controller connection says which bridge it is from by this id alone.
        if let Some(mut datapath_id) = row.and_then(datapath_id) {
            while !datapath_ids.insert(datapath_id) {
                datapath_id = datapath_id.wrapping_add(1 << 48);
                spec = spec.other_config("datapath-id", format!("{datapath_id:016x}"));
            }
        }
        if bridge.role == Role::Integration {
            spec = spec.mcast_snooping(layout.igmp.snooping);
            for (key, value) in layout.igmp.record(row) {
                match (value, row.filter(|row| row.other_config.contains_key(key))) {
                    (Some(value), _) => spec = spec.other_config(key, value.to_string()),
                    (None, Some(row)) => _ = batch.edit(row.id).remove_other_config([key]),
                    (None, None) => {}
                }
            }
        }
        let row_id = spec.ensure(&mut batch, replica, &bridge.name);
        configure_tables(&mut batch, replica, layout, (id, row_id), unicast_flows);
    }
    batch
}

/// The part of [`configure`] that is about one bridge's tables. It disturbs no flow of ours.
pub(crate) fn configure_tables(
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

/// What [`configure`] would change, for a dry run.
pub(crate) fn preview(replica: &Replica, layout: &Layout, unicast_flows: u32) -> Vec<String> {
    let missing =
        layout.bridges.iter().filter(|&(id, _)| bridge_row(replica, layout, id).is_none());
    let mut changes: Vec<_> =
        missing.map(|(_, bridge)| format!("bridge {} would be created", bridge.name)).collect();
    if !configure(replica, layout, Some(unicast_flows)).is_empty() {
        changes.push(
            "bridge settings would be written; \
             a first controller or a new fail mode clears that bridge's flows"
                .into(),
        );
    }
    changes
}

fn datapath_id(bridge: &BridgeRow) -> Option<u64> {
    u64::from_str_radix(bridge.datapath_id.as_deref()?, 16).ok()
}
