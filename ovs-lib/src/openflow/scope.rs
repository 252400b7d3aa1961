//! Which of a bridge's flows a program answers for.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use net_support::Gather;

use crate::flow::{Action, Flow, FlowFilter, FlowKey, Match, MeterId, TableId};

const ALL_METERS: RangeInclusive<MeterId> = MeterId(0)..=MeterId(u32::MAX);

/// Some tables, less the priorities in them at which the switch learns flows of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    /// `None` is every table.
    tables: Option<BTreeSet<TableId>>,
    excluded: BTreeSet<(TableId, u16)>,
    narrowed: BTreeMap<TableId, Match>,
    meters: Option<RangeInclusive<MeterId>>,
    has_groups: bool,
}

impl Scope {
    /// Every table.
    pub fn all() -> Self {
        Self {
            tables: None,
            excluded: BTreeSet::new(),
            narrowed: BTreeMap::new(),
            meters: None,
            has_groups: false,
        }
    }

    /// These tables.
    pub fn tables(tables: impl IntoIterator<Item = TableId>) -> Self {
        Self { tables: Some(tables.into_iter().gather()), ..Self::all() }
    }

    /// Leaves out the flows of one priority in one table.
    #[must_use]
    pub fn excluding(mut self, table: TableId, priority: u16) -> Self {
        self.excluded.insert((table, priority));
        self
    }

    /// Leaves out every table and priority that a `learn` action of these flows writes to.
    #[must_use]
    pub fn excluding_learned(mut self, flows: impl IntoIterator<Item: Borrow<Flow>>) -> Self {
        for flow in flows {
            Action::each_learn(&flow.borrow().actions, &mut |learn| {
                self.excluded.insert((learn.table, learn.priority));
            });
        }
        self
    }

    /// Spares the switch from reporting what it learns into one of the [listed](Self::tables)
    /// tables. Every desired flow there must have the conditions of `ours`, and no learned one may.
    ///
    /// A dump or a monitor cannot leave out a priority. So other flows in that table are never
    /// monitored, and are dumped only while they are few.
    #[must_use]
    pub fn narrowing(mut self, table: TableId, ours: Match) -> Self {
        self.narrowed.insert(table, ours);
        self
    }

    /// Takes in all of the bridge's meters: a reconciler deletes those that its ledger lacks.
    /// Otherwise it deletes only meters that its ledger once had.
    #[must_use]
    pub fn with_meters(self) -> Self {
        self.with_meters_in(ALL_METERS)
    }

    /// As [`with_meters`](Self::with_meters), for the meters with these ids only.
    #[must_use]
    pub fn with_meters_in(self, ids: RangeInclusive<MeterId>) -> Self {
        Self { meters: Some(ids), ..self }
    }

    #[cfg(feature = "client")]
    pub(crate) fn meters(&self) -> Option<RangeInclusive<MeterId>> {
        self.meters.clone()
    }

    /// Whether [all meters](Self::with_meters) are in the scope.
    pub fn has_meters(&self) -> bool {
        self.meters == Some(ALL_METERS)
    }

    /// Takes in all of the bridge's groups, as [`with_meters`](Self::with_meters) does its meters.
    #[must_use]
    pub fn with_groups(self) -> Self {
        Self { has_groups: true, ..self }
    }

    /// Whether [all groups](Self::with_groups) are in the scope.
    pub fn has_groups(&self) -> bool {
        self.has_groups
    }

    /// For a flow whose match is just its table's [narrowing](Self::narrowing), the key of the
    /// flow that it stands in for: the one at its priority that matches everything.
    pub fn superseded_by(&self, key: &FlowKey) -> Option<FlowKey> {
        let is_default =
            !key.matches.is_empty() && self.narrowed.get(&key.table) == Some(&key.matches);
        is_default.then(|| FlowKey::new(key.table, key.priority, Match::new()))
    }

    /// Filters that choose the scope's tables, with those narrowed for which `is_crowded` holds.
    pub fn filters(&self, is_crowded: impl Fn(TableId) -> bool) -> Vec<FlowFilter> {
        let Some(tables) = &self.tables else { return vec![FlowFilter::all()] };
        let filter = |&table: &TableId| {
            let ours = self.narrowed.get(&table).filter(|_| is_crowded(table));
            FlowFilter::all().table(table).matching(ours.cloned().unwrap_or_default())
        };
        tables.iter().map(filter).collect()
    }

    /// Whether a table is [narrowed](Self::narrowing).
    pub fn narrows(&self, table: TableId) -> bool {
        self.narrowed.contains_key(&table)
    }

    #[cfg(feature = "client")]
    pub(super) fn is_narrowed(&self) -> bool {
        !self.narrowed.is_empty()
    }

    /// Whether a flow with this key is in the scope.
    pub fn contains(&self, key: &FlowKey) -> bool {
        self.has_priority((key.table, key.priority))
    }

    /// Whether the flows at one priority of a table are in the scope.
    pub(crate) fn has_priority(&self, (table, priority): (TableId, u16)) -> bool {
        self.has_table(table) && !self.excluded.contains(&(table, priority))
    }

    /// Whether any of a table is in the scope.
    pub(super) fn has_table(&self, table: TableId) -> bool {
        self.tables.as_ref().is_none_or(|tables| tables.contains(&table))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::tests::flow;

    #[test]
    fn a_nested_learn_excludes_only_its_own_table_and_priority() {
        let learner = flow("actions=clone(learn(table=20,priority=1))");
        let scope = Scope::tables([TableId(10), TableId(20)]).excluding_learned([&learner]);
        let contains = |key: &str| scope.contains(&key.parse().unwrap());
        assert!(contains("table=20,priority=2") && contains("table=10,priority=1"));
        assert!(!contains("table=20,priority=1") && !contains("table=21,priority=2"));
    }
}
