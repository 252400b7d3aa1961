//! Starting from saved state, and what there is to save.

use std::mem;
use std::time::{Duration, Instant};

use super::queue::Priority;
use super::{SavedNetwork, State};

/// An age that goes on growing.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Age {
    pub(crate) then: Duration,
    pub(crate) at: Instant,
}

impl Age {
    pub(crate) fn get(self, now: Instant) -> Duration {
        self.then.saturating_add(now - self.at)
    }
}

impl State {
    /// Serves these networks until the server describes them. The host must have their seals.
    pub(crate) fn restore(&mut self, networks: Vec<SavedNetwork>, age: Age) {
        for saved in networks {
            let id = saved.network.id;
            if let Some(network) = self.networks.get_mut(&id) {
                network.restore(saved);
                self.queue.request(id, Priority::Backlog);
                self.restored = Some(age);
                // After a reboot, the file must come to name the present boot.
                self.shared.is_unsaved = true;
            }
        }
    }

    /// The age of the saved state, while that stands in for the server's list of networks.
    pub(crate) fn saved_age(&self, now: Instant) -> Option<Duration> {
        self.restored.filter(|_| self.unsettled.is_none()).map(|age| age.get(now))
    }

    /// Whether what is served is the server's state at this moment, as far as the agent can know.
    pub(crate) fn is_current(&self) -> bool {
        let has_gap = self.catching_up || self.is_interrupted || self.sync_failure.is_some();
        !has_gap && !self.networks.values().any(|network| network.is_outdated())
    }

    /// Whether [`save`](Self::save) may give something new, since the last time that this was asked.
    pub(crate) fn take_unsaved(&mut self) -> bool {
        mem::take(&mut self.shared.is_unsaved)
    }

    /// In the order of their ids, so that the same state makes the same file.
    pub(crate) fn save(&self) -> Vec<SavedNetwork> {
        let mut saved =
            Vec::from_iter(self.networks.values().filter_map(|it| it.save(&self.shared)));
        saved.sort_by_key(|saved| saved.network.id);
        saved
    }
}
