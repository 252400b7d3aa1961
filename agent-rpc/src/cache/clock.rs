//! The order of what the cache has heard, and a bounded memory of recent pushes.

use std::collections::HashMap;

/// A point in the cache's history. Each push, request and answer has its own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Tick(u64);

/// The revision of a deleted object: newer than any other, since ids are never used again.
pub(super) const DELETED: u64 = u64::MAX;

/// The newest push heard of an object.
#[derive(Debug, Clone, Copy)]
pub(super) struct LastPush {
    pub(super) revision: u64,
    pub(super) at: Tick,
}

/// Remembers the revisions of the last objects pushed, wanted or not.
///
/// Without this memory, a port that has left a group would be let back in by an older push that was
/// overtaken, or by the answer to a pull that was under way. The clock holds two generations, and
/// forgets the older one whenever the newer is full.
#[derive(Debug, Default)]
pub(super) struct Clock {
    now: Tick,
    newer: HashMap<u128, LastPush>,
    older: HashMap<u128, LastPush>,
    older_ends: Tick,
    forgotten_until: Tick,
}

impl Clock {
    /// As many objects as fit a table of 8192 buckets.
    pub(super) const GENERATION: usize = 7168;

    pub(super) fn tick(&mut self) -> Tick {
        self.now.0 += 1;
        self.now
    }

    pub(super) fn now(&self) -> Tick {
        self.now
    }

    pub(super) fn last_push(&self, id: u128) -> Option<LastPush> {
        self.newer.get(&id).or_else(|| self.older.get(&id)).copied()
    }

    pub(super) fn is_deleted(&self, id: u128) -> bool {
        self.last_push(id).is_some_and(|last_push| last_push.revision == DELETED)
    }

    /// Notes a push. Returns false if a newer one has been heard.
    pub(super) fn admit(&mut self, id: u128, revision: u64) -> bool {
        if self.last_push(id).is_some_and(|newest| newest.revision > revision) {
            return false;
        }
        if self.newer.len() >= Self::GENERATION {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
            self.forgotten_until = std::mem::replace(&mut self.older_ends, self.now);
        }
        self.newer.insert(id, LastPush { revision, at: self.now });
        true
    }

    /// Whether a pulled object is older than a push that came before the request did. This
    /// happens only if the server reads a database replica that lags.
    pub(super) fn shows_lag(&self, id: u128, revision: u64, asked: Tick) -> bool {
        self.last_push(id).is_some_and(|newest| {
            newest.at < asked && newest.revision > revision && newest.revision != DELETED
        })
    }

    /// Whether every push since that moment is still remembered.
    pub(super) fn remembers_since(&self, moment: Tick) -> bool {
        self.forgotten_until < moment
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.newer.capacity() + self.older.capacity()
    }
}
