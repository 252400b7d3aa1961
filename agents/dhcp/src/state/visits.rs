//! The networks in the state directory, which are fetched one by one if the first sync is slow.

use std::collections::BTreeSet;
use std::time::Duration;

use neutron_types::NetworkId;
use tokio::time::Instant;

/// How long the first sync may keep a network waiting whose dnsmasq died with the last agent.
const PATIENCE_IF_DOWN: Duration = Duration::from_secs(2);
/// One that is still served can wait longer. Fetching each costs the server far more than the sync.
const PATIENCE_IF_UP: Duration = Duration::from_secs(20);

/// A network that has state on this host when the agent starts.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Found {
    pub(crate) network: NetworkId,
    pub(crate) is_served: bool,
}

/// Those that neither a sync nor a visit has reached.
#[derive(Default)]
pub(super) struct Visits {
    waiting: BTreeSet<(Duration, NetworkId)>,
    first_sync: Option<Instant>,
}

impl Visits {
    pub(super) fn new(found: &[Found]) -> Self {
        let patience = |it: &Found| if it.is_served { PATIENCE_IF_UP } else { PATIENCE_IF_DOWN };
        Self {
            waiting: found.iter().map(|it| (patience(it), it.network)).collect(),
            first_sync: None,
        }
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
