//! What has changed between scans.

use std::collections::{BTreeMap, BTreeSet};

use ovs_lib::ovsdb::Vif;

use crate::Scan;

/// A VIF as it was and as it is.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// What it was.
    pub old: Vif,
    /// What it is.
    pub new: Vif,
}

/// The work of one pass, by `iface-id`.
///
/// `added`, `updated` and `re_added` are disjoint parts of `current`. `removed` and `not_ready` lie
/// outside `current`, and a VIF that has just lost its OpenFlow port is in both.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortDiff {
    /// Every VIF that is ready.
    pub current: BTreeSet<String>,
    /// Those that were not ready before.
    pub added: BTreeMap<String, Vif>,
    /// Those that are the same rows on the same bridge, but differ in some other way.
    pub updated: BTreeMap<String, Change>,
    /// Those that were unplugged and plugged again.
    pub re_added: BTreeMap<String, Change>,
    /// Those that were ready and are not, as they were last seen.
    pub removed: BTreeMap<String, Vif>,
    /// Every VIF that has no OpenFlow port.
    pub not_ready: BTreeSet<String>,
    /// Every interface that lost to another with the same `iface-id`.
    pub duplicates: Vec<Vif>,
}

impl PortDiff {
    /// The difference between two scans.
    pub fn between(old: &Scan, new: &Scan) -> Self {
        PortTracker { scan: old.clone(), pending: BTreeMap::new() }.begin(new.clone())
    }

    /// Whether any VIF was added, updated, re-added or removed.
    pub fn has_changes(&self) -> bool {
        self.changed().next().is_some() || !self.removed.is_empty()
    }

    /// The VIFs to wire: those added, updated or re-added, as they are now.
    pub fn changed(&self) -> impl Iterator<Item = &Vif> {
        let changes = self.updated.values().chain(self.re_added.values());
        self.added.values().chain(changes.map(|change| &change.new))
    }

    /// Turns the old scan's ready VIFs into the new scan's.
    pub fn apply(&self, vifs: &mut BTreeMap<String, Vif>) {
        for id in self.removed.keys() {
            vifs.remove(id);
        }
        vifs.extend(self.changed().map(|vif| (vif.id.clone(), vif.clone())));
    }
}

/// A change that no pass has completed, with what the VIF was before it.
#[derive(Debug, Clone)]
enum Pending {
    Added,
    Updated(Vif),
    ReAdded(Vif),
    Removed(Vif),
}

/// Turns a series of scans into diffs, and repeats each change until a pass completes it.
///
/// A failed pass may have done any part of its work. So a VIF that it was told about comes up
/// again even if the change has since been undone: as removed, if it came and went, and as updated
/// or re-added, if it is back as it was.
#[derive(Debug, Clone, Default)]
pub struct PortTracker {
    scan: Scan,
    pending: BTreeMap<String, Pending>,
}

impl PortTracker {
    /// A tracker that has seen nothing, and so will report every ready VIF as added.
    pub fn new() -> Self {
        Self::default()
    }

    /// The latest scan.
    pub fn scan(&self) -> &Scan {
        &self.scan
    }

    /// Starts a pass: returns what is new in `scan`, and what earlier passes left undone.
    pub fn begin(&mut self, scan: Scan) -> PortDiff {
        let mut before = std::mem::replace(&mut self.scan, scan).ready;
        for (id, new) in &self.scan.ready {
            let old = before.remove(id);
            if old.as_ref() == Some(new) {
                continue;
            }
            let same_rows = old.as_ref().is_some_and(|old| {
                (old.bridge, old.port, old.interface) == (new.bridge, new.port, new.interface)
            });
            let change = match (self.pending.remove(id), old) {
                (Some(Pending::Added), _) | (None, None) => Pending::Added,
                (Some(Pending::Removed(old) | Pending::ReAdded(old)), _) => Pending::ReAdded(old),
                (Some(Pending::Updated(old)), _) | (None, Some(old)) => {
                    if same_rows {
                        Pending::Updated(old)
                    } else {
                        Pending::ReAdded(old)
                    }
                }
            };
            self.pending.insert(id.clone(), change);
        }
        self.pending.extend(before.into_iter().map(|(id, old)| (id, Pending::Removed(old))));
        self.diff()
    }

    /// Ends the pass: everything that [`begin`](Self::begin) returned has been dealt with.
    pub fn complete(&mut self) {
        self.pending.clear();
    }

    /// Ends the pass for all but the VIFs that `failed` picks by id, which the next one repeats.
    pub fn complete_except(&mut self, mut failed: impl FnMut(&str) -> bool) {
        self.pending.retain(|id, _| failed(id));
    }

    fn diff(&self) -> PortDiff {
        let mut diff = PortDiff {
            current: self.scan.ready.keys().cloned().collect(),
            not_ready: self.scan.not_ready.keys().cloned().collect(),
            duplicates: self.scan.duplicates.clone(),
            ..PortDiff::default()
        };
        for (id, pending) in &self.pending {
            // Only a removed VIF is missing from the scan.
            let new = || self.scan.ready[id].clone();
            match pending.clone() {
                Pending::Added => {
                    diff.added.insert(id.clone(), new());
                }
                Pending::Updated(old) => {
                    diff.updated.insert(id.clone(), Change { old, new: new() });
                }
                Pending::ReAdded(old) => {
                    diff.re_added.insert(id.clone(), Change { old, new: new() });
                }
                Pending::Removed(old) => {
                    diff.removed.insert(id.clone(), old);
                }
            }
        }
        diff
    }
}
