//! The seal of the state file, in the integration bridge's `Controller` row.
//!
//! That row outlives the flows, and `ovs-vswitchd` does not watch its `external_ids`, so a change of
//! seal costs the switch nothing. Neutron's agent and our first release know nothing of seals, but
//! each sets `inactivity_probe` to whole seconds when it starts. So a seal counts only while that
//! column has one millisecond more, which the switch ignores.

use ovs_lib::ovsdb::{
    Condition, ControllerRow, Datum, Mutation, Replica, Results, Row, Step, StringMap, Table,
    Transaction,
};
use serde::Deserialize;

use super::bridge_row;
use crate::config::{BridgeId, Layout};

const KEY: &str = "neutron-saved-state";
const MARK: i64 = 1;

#[derive(Deserialize)]
struct SealRow {
    inactivity_probe: Option<i64>,
    external_ids: StringMap,
}

impl Table for SealRow {
    const NAME: &str = ControllerRow::NAME;
}

/// Selects what [`found`] reads.
pub(crate) fn read(replica: &Replica, layout: &Layout) -> Option<(Transaction, Step)> {
    let mut transaction = Transaction::new();
    let step = transaction.select_rows::<SealRow>([Condition::row(row(replica, layout)?.id)]);
    Some((transaction, step))
}

pub(crate) fn found(results: &Results, step: Step) -> Option<String> {
    let row = results.decode::<SealRow>(step).ok()?.pop()?;
    row.external_ids.get(KEY).filter(|_| is_marked(row.inactivity_probe)).map(String::from)
}

/// Replaces the seal. There is no such transaction while the bridge has no controller.
pub(crate) fn place(replica: &Replica, layout: &Layout, seal: &str) -> Option<Transaction> {
    let (id, mut transaction) = (row(replica, layout)?.id, withdraw());
    transaction.require(ControllerRow::NAME, [Condition::row(id)]);
    let insert = Mutation::insert("external_ids", Datum::map([(KEY, seal)]));
    transaction.mutate(ControllerRow::NAME, [Condition::row(id)], [insert]);
    let probe = row(replica, layout)?.inactivity_probe? / 1000 * 1000;
    let marked = Row::new().with("inactivity_probe", probe.saturating_add(MARK));
    transaction.update(ControllerRow::NAME, [Condition::row(id)], marked);
    Some(transaction)
}

/// Removes the seal from whichever row has it.
pub(crate) fn withdraw() -> Transaction {
    let mut transaction = Transaction::new();
    let delete = Mutation::delete("external_ids", Datum::set([KEY]));
    transaction.mutate(ControllerRow::NAME, [], [delete]);
    transaction
}

/// Whether the row is one that no seal has been placed in since its probe was last set.
pub(crate) fn is_broken(replica: &Replica, layout: &Layout) -> bool {
    row(replica, layout).is_some_and(|row| !is_marked(row.inactivity_probe))
}

fn row<'a>(replica: &'a Replica, layout: &Layout) -> Option<&'a ControllerRow> {
    replica.controllers_of(bridge_row(replica, layout, BridgeId::INTEGRATION)?).next()
}

fn is_marked(probe: Option<i64>) -> bool {
    probe.is_some_and(|milliseconds| milliseconds % 1000 == MARK)
}
