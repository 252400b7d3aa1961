//! Which keys of one kind are wanted, and how far each is from having been pulled.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::time::Duration;

use net_support::Backoff;

use super::clock::{Clock, Tick};

const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(5));

/// Keys wait in three lanes, so that a new port is never behind a resync or a failing batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Lane {
    First,
    Refresh,
    Retry,
}

impl Lane {
    const ALL: [Self; 3] = [Self::First, Self::Refresh, Self::Retry];

    /// How many requests may be under way.
    fn width(self) -> usize {
        if self == Self::First { 4 } else { 1 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Current,
    Waiting {
        lane: Lane,
        since: Tick,
    },
    /// With `again`, the key went stale after the request, and must be pulled once more.
    Asked {
        at: Tick,
        again: bool,
    },
}

#[derive(Debug)]
struct Entry {
    holders: u32,
    known: bool,
    stage: Stage,
}

/// Keys to ask for in one request.
pub(super) struct Batch<K> {
    pub(super) keys: Vec<K>,
    pub(super) asked: Tick,
    pub(super) pause: Duration,
    pub(super) is_first: bool,
}

#[derive(Debug)]
pub(super) struct Tracker<K> {
    entries: HashMap<K, Entry>,
    lanes: [BTreeSet<(Tick, K)>; 3],
    under_way: Vec<(Tick, Lane)>,
    batch_size: usize,
    /// Halves when a batch fails, so that one key which the server cannot answer for ends up
    /// failing alone.
    retry_size: usize,
    failures: u32,
    /// The value of `failures` before the last answer, for `reject_answer` to restore.
    failures_before: u32,
}

impl<K: Copy + Ord + Hash> Tracker<K> {
    pub(super) fn new(batch_size: usize) -> Self {
        Self {
            entries: HashMap::new(),
            lanes: Default::default(),
            under_way: Vec::new(),
            batch_size,
            retry_size: batch_size,
            failures: 0,
            failures_before: 0,
        }
    }

    pub(super) fn wants(&self, key: K) -> bool {
        self.entries.contains_key(&key)
    }

    /// Whether the server has answered for a key since it became wanted.
    pub(super) fn knows(&self, key: K) -> bool {
        self.entries.get(&key).is_some_and(|entry| entry.known)
    }

    /// Whether a pull of a key is due or under way.
    pub(super) fn is_outstanding(&self, key: K) -> bool {
        self.entries.get(&key).is_some_and(|entry| entry.stage != Stage::Current)
    }

    pub(super) fn is_settled(&self) -> bool {
        self.under_way.is_empty() && self.lanes.iter().all(BTreeSet::is_empty)
    }

    /// Whether every key that is due or under way has failed before.
    pub(super) fn awaits_only_retries(&self) -> bool {
        self.under_way.iter().all(|&(_, lane)| lane == Lane::Retry)
            && [Lane::First, Lane::Refresh].iter().all(|&it| self.lanes[it as usize].is_empty())
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = K> {
        self.entries.keys().copied()
    }

    /// Adds a reason to want a key. Returns whether it is the first.
    pub(super) fn hold(&mut self, key: K, now: Tick) -> bool {
        let fresh = Entry { holders: 0, known: false, stage: Stage::Current };
        let entry = self.entries.entry(key).or_insert(fresh);
        entry.holders += 1;
        let first = entry.holders == 1;
        if first {
            self.set_stage(key, Stage::Waiting { lane: Lane::First, since: now });
        }
        first
    }

    /// Removes a reason to want a key. Returns whether no reason is left.
    pub(super) fn release(&mut self, key: K) -> bool {
        let Some(entry) = self.entries.get_mut(&key) else { return false };
        entry.holders -= 1;
        let last = entry.holders == 0;
        if last {
            self.set_stage(key, Stage::Current);
            self.entries.remove(&key);
        }
        last
    }

    /// Notes that a key's value has come by a push.
    pub(super) fn pushed(&mut self, key: K) {
        self.entries.entry(key).and_modify(|entry| entry.known = true);
    }

    /// Notes that a key's value has come from a snapshot, so that it needs no first pull.
    pub(super) fn restored(&mut self, key: K) {
        self.pushed(key);
        self.cancel_pull(key);
    }

    /// Calls off the pull of a key.
    pub(super) fn cancel_pull(&mut self, key: K) {
        self.set_stage(key, Stage::Current);
    }

    /// Has a key pulled by a request that starts after now.
    pub(super) fn mark_stale(&mut self, key: K, now: Tick) {
        match self.entries.get(&key).map(|entry| entry.stage) {
            Some(Stage::Current) => {
                self.set_stage(key, Stage::Waiting { lane: Lane::Refresh, since: now });
            }
            Some(Stage::Asked { at, .. }) => self.set_stage(key, Stage::Asked { at, again: true }),
            Some(Stage::Waiting { .. }) | None => {}
        }
    }

    /// Has every key pulled again, and ignores the answers to the requests under way.
    pub(super) fn invalidate(&mut self, now: Tick) {
        self.under_way.clear();
        (self.failures, self.retry_size) = (0, self.batch_size);
        self.lanes = Default::default();
        for (&key, entry) in &mut self.entries {
            let lane = if entry.known { Lane::Refresh } else { Lane::First };
            entry.stage = Stage::Waiting { lane, since: now };
            self.lanes[lane as usize].insert((now, key));
        }
    }

    /// The next batch, if keys wait in a lane that has room.
    pub(super) fn next_batch(&mut self, clock: &mut Clock) -> Option<Batch<K>> {
        let lane = Lane::ALL.into_iter().find(|&lane| {
            let busy = self.under_way.iter().filter(|(_, used)| *used == lane).count();
            busy < lane.width() && !self.lanes[lane as usize].is_empty()
        })?;
        let (size, pause) = match lane {
            Lane::Retry => (self.retry_size, RETRY.delay(self.failures)),
            _ => (self.batch_size, Duration::ZERO),
        };
        let keys: Vec<K> =
            self.lanes[lane as usize].iter().take(size).map(|&(_, key)| key).collect();
        let asked = clock.tick();
        for &key in &keys {
            self.set_stage(key, Stage::Asked { at: asked, again: false });
        }
        self.under_way.push((asked, lane));
        Some(Batch { keys, asked, pause, is_first: lane == Lane::First })
    }

    /// Ends a request that was answered. Returns the keys that were still waiting for this
    /// request, and marks those keys as known.
    pub(super) fn answered(&mut self, keys: &[K], asked: Tick, now: Tick) -> Vec<K> {
        self.failures_before = self.failures;
        if self.finish_request(asked) == Some(Lane::Retry) {
            (self.failures, self.retry_size) = (0, (self.retry_size * 2).min(self.batch_size));
        }
        let mut counted = Vec::new();
        for &key in keys {
            let Some(again) = self.awaits(key, asked) else { continue };
            self.entries.entry(key).and_modify(|entry| entry.known = true);
            self.set_stage(key, Stage::Current);
            if again {
                self.mark_stale(key, now);
            }
            counted.push(key);
        }
        counted
    }

    /// Ends a request that failed. With `may_be_bad_key`, one of its keys may be the cause.
    pub(super) fn failed(&mut self, keys: &[K], asked: Tick, now: Tick, may_be_bad_key: bool) {
        if self.finish_request(asked).is_none() {
            return;
        }
        self.failures = self.failures.saturating_add(1);
        if may_be_bad_key {
            self.retry_size = keys.len().div_ceil(2);
        }
        for &key in keys {
            if self.awaits(key, asked).is_some() {
                self.retry(key, now);
            }
        }
    }

    /// Has a key of the last answer pulled again, as if that request had failed.
    pub(super) fn reject_answer(&mut self, key: K, now: Tick) {
        self.failures = self.failures_before.saturating_add(1);
        self.retry(key, now);
    }

    fn retry(&mut self, key: K, now: Tick) {
        self.set_stage(key, Stage::Waiting { lane: Lane::Retry, since: now });
    }

    /// `None` unless the key waits for this request. Otherwise, whether the key needs another pull.
    fn awaits(&self, key: K, asked: Tick) -> Option<bool> {
        match self.entries.get(&key)?.stage {
            Stage::Asked { at, again } if at == asked => Some(again),
            _ => None,
        }
    }

    fn finish_request(&mut self, asked: Tick) -> Option<Lane> {
        let index = self.under_way.iter().position(|&(at, _)| at == asked)?;
        Some(self.under_way.swap_remove(index).1)
    }

    fn set_stage(&mut self, key: K, stage: Stage) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if let Stage::Waiting { lane, since } = std::mem::replace(&mut entry.stage, stage) {
            self.lanes[lane as usize].remove(&(since, key));
        }
        if let Stage::Waiting { lane, since } = stage {
            self.lanes[lane as usize].insert((since, key));
        }
    }
}
