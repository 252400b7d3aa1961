//! The order of what the cache has heard, and a bounded memory of recent pushes.

use std::collections::HashMap;

/// A point in the cache's history. Each push, request and answer has its own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Moment(u64);

/// The revision of a deleted object: newer than any other, since ids are never used again.
pub(super) const DELETED: u64 = u64::MAX;

/// The newest push heard of an object.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sighting {
    pub(super) revision: u64,
    pub(super) at: Moment,
}

/// Remembers the revisions of the last objects pushed, wanted or not.
///
/// Without it, a port that has left a group would be let back in by an older push that was
/// overtaken, or by the answer to a pull that was under way. It holds two generations, and
/// forgets the older one whenever the newer is full.
#[derive(Debug, Default)]
pub(super) struct Clock {
    now: Moment,
    newer: HashMap<u128, Sighting>,
    older: HashMap<u128, Sighting>,
    older_ends: Moment,
    forgotten_until: Moment,
}

impl Clock {
    /// As many objects as fit a table of 8192 buckets.
    pub(super) const GENERATION: usize = 7168;

    pub(super) fn tick(&mut self) -> Moment {
        self.now.0 += 1;
        self.now
    }

    pub(super) fn now(&self) -> Moment {
        self.now
    }

    pub(super) fn sighting(&self, id: u128) -> Option<Sighting> {
        self.newer.get(&id).or_else(|| self.older.get(&id)).copied()
    }

    pub(super) fn is_deleted(&self, id: u128) -> bool {
        self.sighting(id).is_some_and(|sighting| sighting.revision == DELETED)
    }

    /// Notes a push. Returns false if a newer one has been heard.
    pub(super) fn admit(&mut self, id: u128, revision: u64) -> bool {
        if self.sighting(id).is_some_and(|newest| newest.revision > revision) {
            return false;
        }
        if self.newer.len() >= Self::GENERATION {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
            self.forgotten_until = std::mem::replace(&mut self.older_ends, self.now);
        }
        self.newer.insert(id, Sighting { revision, at: self.now });
        true
    }

    /// Whether a pulled object is older than a push that came before the request did. That
    /// takes a server whose database replica lags.
    pub(super) fn shows_lag(&self, id: u128, revision: u64, asked: Moment) -> bool {
        self.sighting(id).is_some_and(|newest| {
            newest.at < asked && newest.revision > revision && newest.revision != DELETED
        })
    }

    /// Whether every push since that moment is still remembered.
    pub(super) fn remembers_since(&self, moment: Moment) -> bool {
        self.forgotten_until < moment
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.newer.capacity() + self.older.capacity()
    }
}
