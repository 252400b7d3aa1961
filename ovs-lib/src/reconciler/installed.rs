//! What a reconciler knows of a bridge's meters, or of its groups.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use net_support::Gather;

/// The meters or groups on the bridge that the reconciler answers for, by id.
#[derive(Debug)]
pub(super) struct Installed<I, T> {
    /// The ids that it answers for, besides those that its ledger has or had.
    owned: Option<RangeInclusive<I>>,
    items: BTreeMap<I, T>,
}

impl<I: Copy + Ord, T> Installed<I, T> {
    pub(super) fn new(owned: Option<RangeInclusive<I>>) -> Self {
        Self { owned, items: BTreeMap::new() }
    }

    fn owns(&self, id: &I) -> bool {
        self.owned.as_ref().is_some_and(|owned| owned.contains(id))
    }

    /// Whether a write must ask the switch. Another program may hold an id that is new to us.
    pub(super) fn is_stale(&self, desired: &BTreeMap<I, T>, is_full: bool) -> bool {
        let has_new = desired.keys().any(|id| !self.items.contains_key(id) && !self.owns(id));
        has_new || is_full && (self.owned.is_some() || !self.items.is_empty())
    }

    /// Takes in a dump.
    pub(super) fn load(&mut self, dump: Vec<T>, id: fn(&T) -> I, desired: &BTreeMap<I, T>) {
        let is_ours =
            |id| self.owns(&id) || desired.contains_key(&id) || self.items.contains_key(&id);
        let dump = dump.into_iter().map(|item| (id(&item), item));
        self.items = dump.filter(|(id, _)| is_ours(*id)).gather();
    }

    pub(super) fn get(&self, id: I) -> Option<&T> {
        self.items.get(&id)
    }

    pub(super) fn insert(&mut self, id: I, item: T) {
        self.items.insert(id, item);
    }

    /// The ids to delete, in order.
    pub(super) fn unwanted(&self, desired: &BTreeMap<I, T>) -> Vec<I> {
        self.items.keys().filter(|id| !desired.contains_key(id)).copied().collect()
    }

    /// Notes that the bridge now has just these.
    pub(super) fn confirm(&mut self, desired: BTreeMap<I, T>) {
        self.items = desired;
    }
}
