//! The networks in which a comparison found a change that no event had told of.
//!
//! The change is applied at once. But the server commits a change before it announces it, so the
//! event may still be on its way, and is given time before it counts as missed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use neutron_types::NetworkId;

/// How long an event may be on its way.
const EVENT_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Findings {
    /// When each network's event counts as missed.
    deadlines: BTreeMap<NetworkId, Instant>,
}

impl Findings {
    pub(super) fn add(&mut self, network: NetworkId, now: Instant) {
        self.deadlines.entry(network).or_insert(now + EVENT_DELAY);
    }

    /// An event about the network has come. If it is another one, the subscription still works.
    pub(super) fn withdraw(&mut self, network: NetworkId) {
        self.deadlines.remove(&network);
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.values().min().copied()
    }

    pub(super) fn take_missed(&mut self, now: Instant) -> Vec<NetworkId> {
        self.deadlines.extract_if(.., |_, deadline| *deadline <= now).map(|(id, _)| id).collect()
    }
}
