//! The queue of networks that need work. Many networks run at once, but each has one job at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::num::NonZeroUsize;
use std::time::Instant;

use neutron_types::NetworkId;

/// The driver sets up this many networks at once, and makes the rest wait in order of arrival. A
/// backlog waits in this queue instead, where a network that an event names can overtake it.
pub(crate) const BACKLOG_WINDOW: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    /// An event named the network.
    Event,
    /// A sync or a timer named the network.
    Backlog,
}

pub(super) struct WorkQueue {
    limit: Option<NonZeroUsize>,
    /// By priority and then by arrival.
    queue: BTreeMap<(Priority, u64), NetworkId>,
    places: HashMap<NetworkId, (Priority, u64)>,
    arrivals: u64,
    running: HashMap<NetworkId, Priority>,
    /// The backlog's networks whose running job is a call to the driver.
    window: HashSet<NetworkId>,
    timers: BTreeSet<(Instant, NetworkId)>,
}

impl WorkQueue {
    pub(super) fn new(limit: Option<NonZeroUsize>) -> Self {
        Self {
            limit,
            queue: BTreeMap::new(),
            places: HashMap::new(),
            arrivals: 0,
            running: HashMap::new(),
            window: HashSet::new(),
            timers: BTreeSet::new(),
        }
    }

    /// Queues a network. Requests for one network merge, at the best of their priorities.
    pub(super) fn request(&mut self, network: NetworkId, priority: Priority) {
        if let Some(running) = self.running.get_mut(&network) {
            *running = priority.min(*running);
        } else if self.places.get(&network).is_none_or(|&(queued, _)| priority < queued) {
            self.arrivals += 1;
            if let Some(old) = self.places.insert(network, (priority, self.arrivals)) {
                self.queue.remove(&old);
            }
            self.queue.insert((priority, self.arrivals), network);
        }
    }

    pub(super) fn request_at(&mut self, network: NetworkId, time: Instant) {
        self.timers.insert((time, network));
    }

    /// Takes the next network, which counts as running until [`end`](Self::end).
    pub(super) fn begin(&mut self, now: Instant) -> Option<NetworkId> {
        while let Some(&(time, network)) = self.timers.first()
            && time <= now
        {
            self.timers.pop_first();
            self.request(network, Priority::Backlog);
        }
        if !self.can_begin() {
            return None;
        }
        let ((priority, _), network) = self.queue.pop_first()?;
        self.places.remove(&network);
        self.running.insert(network, priority);
        Some(network)
    }

    /// Notes that a network's running job is a call to the driver.
    pub(super) fn mark_in_driver(&mut self, network: NetworkId) {
        if self.running.get(&network) == Some(&Priority::Backlog) {
            self.window.insert(network);
        }
    }

    /// Ends a network's job, and returns the priority for its next job.
    pub(super) fn end(&mut self, network: NetworkId) -> Priority {
        self.window.remove(&network);
        self.running.remove(&network).unwrap_or(Priority::Backlog)
    }

    pub(super) fn wakes_at(&self, now: Instant) -> Option<Instant> {
        if self.can_begin() {
            return Some(now);
        }
        self.timers.first().map(|&(time, _)| time)
    }

    /// How many networks are running or queued.
    pub(super) fn busy(&self) -> usize {
        self.queue.len() + self.running.len()
    }

    fn can_begin(&self) -> bool {
        let Some(((priority, _), _)) = self.queue.first_key_value() else { return false };
        self.limit.is_none_or(|limit| self.running.len() < limit.get())
            && (*priority == Priority::Event || self.window.len() < BACKLOG_WINDOW)
    }
}
