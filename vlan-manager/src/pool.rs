//! Which tags may be handed out, and in what order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use neutron_types::LocalVlan;

use crate::SegmentKey;

/// A tag is in `free` exactly when it is neither owned, reserved nor unpurged. An owned tag may
/// also be reserved, but is never unpurged.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Pool {
    /// Longest free first.
    free: VecDeque<LocalVlan>,
    owners: BTreeMap<LocalVlan, SegmentKey>,
    reserved: BTreeSet<LocalVlan>,
    unpurged: BTreeSet<LocalVlan>,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            free: (0..=LocalVlan::MAX.get()).filter_map(LocalVlan::new).collect(),
            owners: BTreeMap::new(),
            reserved: BTreeSet::new(),
            unpurged: BTreeSet::new(),
        }
    }
}

impl Pool {
    pub(crate) fn available(&self) -> usize {
        self.free.len()
    }

    pub(crate) fn next_free(&self) -> Option<LocalVlan> {
        self.free.front().copied()
    }

    pub(crate) fn owner(&self, vlan: LocalVlan) -> Option<SegmentKey> {
        self.owners.get(&vlan).copied()
    }

    pub(crate) fn reserved(&self) -> &BTreeSet<LocalVlan> {
        &self.reserved
    }

    pub(crate) fn unpurged(&self) -> &BTreeSet<LocalVlan> {
        &self.unpurged
    }

    /// Gives a tag to `owner`, whoever had it. It must not be unpurged.
    pub(crate) fn assign(&mut self, vlan: LocalVlan, owner: SegmentKey) {
        self.withdraw(vlan);
        self.owners.insert(vlan, owner);
    }

    pub(crate) fn reclaim(&mut self, vlan: LocalVlan) {
        self.owners.remove(&vlan);
        self.unpurged.insert(vlan);
    }

    pub(crate) fn reserve(&mut self, vlan: LocalVlan) {
        self.withdraw(vlan);
        self.reserved.insert(vlan);
    }

    pub(crate) fn unreserve(&mut self, vlan: LocalVlan) {
        if self.reserved.remove(&vlan) && !self.owners.contains_key(&vlan) {
            self.unpurged.insert(vlan);
        }
    }

    pub(crate) fn confirm_purged(&mut self, vlan: LocalVlan) {
        if self.unpurged.remove(&vlan) && !self.reserved.contains(&vlan) {
            self.free.push_back(vlan);
        }
    }

    fn withdraw(&mut self, vlan: LocalVlan) {
        if let Some(index) = self.free.iter().position(|&other| other == vlan) {
            self.free.remove(index);
        }
    }
}
