//! The networks in the state directory, which are fetched one by one if the first sync is slow.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use net_support::Gather;
use neutron_types::NetworkId;

/// How long the first sync may keep a network waiting whose dnsmasq died with the last agent.
const DELAY_IF_DOWN: Duration = Duration::from_secs(2);
/// The same delay for a network that is still served. Single fetches cost the server far more than
/// the sync.
const DELAY_IF_UP: Duration = Duration::from_secs(20);

/// A network that has state on this host when the agent starts.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ExistingNetwork {
    pub(crate) network: NetworkId,
    pub(crate) is_served: bool,
}

/// The existing networks that neither a sync nor an early fetch has reached.
#[derive(Default)]
pub(super) struct EarlyFetches {
    waiting: BTreeSet<(Duration, NetworkId)>,
    first_sync: Option<Instant>,
}

impl EarlyFetches {
    pub(super) fn new(found: &[ExistingNetwork]) -> Self {
        let delay = |it: &ExistingNetwork| if it.is_served { DELAY_IF_UP } else { DELAY_IF_DOWN };
        Self { waiting: found.iter().map(|it| (delay(it), it.network)).gather(), first_sync: None }
    }

    pub(super) fn sync_started(&mut self, now: Instant) {
        self.first_sync.get_or_insert(now);
    }

    pub(super) fn due(&self) -> Option<Instant> {
        Some(self.first_sync? + self.waiting.first()?.0)
    }

    pub(super) fn pop(&mut self) -> Option<NetworkId> {
        self.waiting.pop_first().map(|(_, network)| network)
    }
}
