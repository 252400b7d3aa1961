//! The database edits that give each flow table its settings.

use std::collections::BTreeSet;

use net_support::Gather;
use ovs_lib::flow::TableId;
use ovs_lib::openflow::{Eviction, TableSettings};
use ovs_lib::ovsdb::{Batch, BridgeRow, Datum, FlowTableRow, Replica, Row, RowId};

/// In `external_ids`, marks a bound that the agent set, and may therefore change.
const MARK: (&str, &str) = ("bounded-by", "neutron-openvswitch-agent");
const EVICT: &str = "evict";
/// Each change to the database makes the switch walk every port, so a limit moves in steps.
const STEP: u32 = 4096;

/// A table's settings, as its bridge needs them now.
pub(super) struct Wanted {
    pub(super) table: TableId,
    /// Its limit is that of the learned flows alone.
    pub(super) settings: TableSettings,
    /// How many flows of ours it must hold besides, unless that is not known yet.
    pub(super) permanent: Option<u32>,
}

/// Adds the edit, if any is needed. Columns that `wanted` does not speak of keep their values.
pub(super) fn configure(
    batch: &mut Batch,
    replica: &Replica,
    bridge: RowId<BridgeRow>,
    wanted: &Wanted,
) {
    let found = replica.bridge(bridge).and_then(|bridge| replica.flow_table(bridge, wanted.table));
    let mut columns = Vec::<(_, Datum)>::new();
    let prefixes: BTreeSet<_> = wanted.settings.prefixes.iter().map(ToString::to_string).gather();
    if !prefixes.is_empty() && found.is_none_or(|row| row.prefixes != prefixes) {
        columns.push(("prefixes", Datum::set(prefixes)));
    }
    let mut mark = None;
    if let Some((eviction, permanent)) = wanted.settings.eviction.zip(wanted.permanent)
        && !found.is_some_and(|row| is_bounded(row, eviction, permanent))
    {
        mark = Some(MARK);
        columns.extend([
            ("flow_limit", limit(eviction, permanent).into()),
            ("overflow_policy", EVICT.into()),
            ("groups", eviction.group_by.to_string().into()),
        ]);
    }
    if columns.is_empty() {
        return;
    }
    if let Some(row) = found.filter(|row| !is_shared(replica, row)) {
        let edit = batch.edit(row.id).external_ids(mark);
        columns.into_iter().fold(edit, |edit, (column, value)| edit.set(column, value));
    } else {
        let row = Row::new().with("external_ids", Datum::map(mark));
        let row = columns.into_iter().fold(row, |row, (column, value)| row.with(column, value));
        batch.edit(bridge).flow_table(wanted.table, row);
    }
}

fn limit(eviction: Eviction, permanent: u32) -> u32 {
    eviction.limit.saturating_add(permanent.next_multiple_of(STEP))
}

fn is_bounded(row: &FlowTableRow, eviction: Eviction, permanent: u32) -> bool {
    let Some(found) = row.flow_limit else { return false };
    let (least, wanted) = (i64::from(permanent), i64::from(limit(eviction, permanent)));
    let evicts = row.overflow_policy.as_deref() == Some(EVICT);
    if row.external_ids.get(MARK.0) != Some(MARK.1) {
        // The operator's own bound stands for as long as our flows leave it room to learn in.
        return evicts && found > least;
    }
    // A count that hovers at a step must not move the limit back and forth.
    evicts
        && row.groups.iter().eq([&eviction.group_by.to_string()])
        && (found == wanted || permanent > 0 && found == wanted + i64::from(STEP))
}

/// Whether another table has the same row, and would be changed along with this one.
fn is_shared(replica: &Replica, row: &FlowTableRow) -> bool {
    let rows = replica.bridges().flat_map(|bridge| bridge.flow_tables.values());
    rows.filter(|&&id| id == row.id).count() > 1
}

#[cfg(test)]
mod tests {
    use agent_pipeline::tables::tun;
    use ovs_lib::ovsdb::Uuid;
    use serde_json::json;

    use super::*;

    /// Whether a bound of ours is left alone, on a table that may learn 100 flows.
    fn stands(flow_limit: u32, permanent: Option<u32>) -> bool {
        let [bridge, row] = [1, 2].map(Uuid::from_u128);
        let tables = json!({"name": "br", "flow_tables": ["map", [[20, ["uuid", row]]]]});
        let columns = json!({
            "flow_limit": flow_limit, "overflow_policy": EVICT, "groups": "NXM_OF_VLAN_TCI[0..11]",
            "external_ids": ["map", [MARK]],
        });
        let updates = json!({
            "Bridge": {bridge.to_string(): {"insert": tables}},
            "Flow_Table": {row.to_string(): {"insert": columns}},
        });
        let (mut replica, mut batch) = (Replica::default(), Batch::new());
        replica.apply(&updates.to_string()).unwrap();
        let (table, settings) = tun::settings(100).remove(0);
        configure(&mut batch, &replica, bridge.into(), &Wanted { table, settings, permanent });
        batch.is_empty()
    }

    #[test]
    fn the_limit_follows_our_own_flows_in_steps() {
        assert!(stands(100 + STEP, Some(1)) && stands(100 + STEP, Some(STEP)));
        assert!(!stands(100 + STEP, Some(STEP + 1)));
        assert!(stands(100 + 2 * STEP, Some(STEP)) && !stands(100 + 3 * STEP, Some(STEP)));
        assert!(stands(100 + 500 * STEP, Some(500 * STEP)));
        assert!(stands(100 + 500 * STEP, None));
    }
}
