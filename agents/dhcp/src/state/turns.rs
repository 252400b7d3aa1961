//! Whose turn it is: many networks at once, but never one network twice.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::num::NonZeroUsize;

use neutron_types::NetworkId;
use tokio::time::Instant;

/// The driver sets up this many networks at once, and the rest wait in order of arrival. A
/// backlog waits here instead, where a network that an event names can overtake it.
pub(crate) const BACKLOG_WINDOW: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    /// An event named the network.
    Event,
    /// A sync or a timer did.
    Backlog,
}

pub(super) struct Turns {
    limit: Option<NonZeroUsize>,
    /// By priority and then by arrival.
    queue: BTreeMap<(Priority, u64), NetworkId>,
    places: HashMap<NetworkId, (Priority, u64)>,
    arrivals: u64,
    running: HashMap<NetworkId, Priority>,
    /// The backlog's turns that are with the driver.
    window: HashSet<NetworkId>,
    timers: BTreeSet<(Instant, NetworkId)>,
}

impl Turns {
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

    /// Asks for a turn. Requests for one network merge, at the best of their priorities.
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

    /// Starts the next turn, which lasts until [`end`](Self::end).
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

    /// Notes that a running turn is spent with the driver.
    pub(super) fn spend_on_host(&mut self, network: NetworkId) {
        if self.running.get(&network) == Some(&Priority::Backlog) {
            self.window.insert(network);
        }
    }

    /// Ends a turn, and returns the priority for the next one.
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

    /// How many networks are having a turn or waiting for one.
    pub(super) fn busy(&self) -> usize {
        self.queue.len() + self.running.len()
    }

    fn can_begin(&self) -> bool {
        let Some(((priority, _), _)) = self.queue.first_key_value() else { return false };
        self.limit.is_none_or(|limit| self.running.len() < limit.get())
            && (*priority == Priority::Event || self.window.len() < BACKLOG_WINDOW)
    }
}
