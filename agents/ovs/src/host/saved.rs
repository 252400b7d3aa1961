//! Saving what the server has said, and working from that until the server has confirmed it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use agent_pipeline::Subject;
use agent_rpc::cache::Snapshot;
use net_support::Gather;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::tracker::Step;
use super::world::SavedPeers;
use super::{Answer, Host, Request};
use crate::extension::Saved;

/// How long a server that has begun to answer may be silent before what it has said is wired anyway.
const PATIENCE: Duration = Duration::from_secs(10);

/// The agent's part of its state file. `docs/maintainers/formats.md` describes it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SavedState {
    resources: Snapshot,
    peers: SavedPeers,
    features: BTreeMap<String, Saved>,
}

/// Where a host stands that started from saved state, until the server has confirmed all of it.
#[derive(Debug, Default)]
pub(super) struct Restoration {
    /// The features that took their part of it.
    features: BTreeSet<&'static str>,
    has_revalidated: bool,
    /// Whether the server has said anything. Until it has, no state can be newer than the file's.
    has_news: bool,
    has_pulled: bool,
    /// The features' calls that are under way, once they have had the chance to start any.
    pub(super) feature_calls: Option<usize>,
    /// Until when the switch is left as it is. The server's answers come piece by piece, and a mix
    /// of old and new could drop what both allow, or allow what neither does.
    held_until: Option<Instant>,
}

impl Restoration {
    pub(super) fn covers(&self, feature: &str) -> bool {
        self.features.contains(feature)
    }

    /// Starts the hold, if this is the server's first word.
    pub(super) fn hear(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.has_news, true) {
            self.held_until = Some(now + PATIENCE);
        }
    }

    /// Only a pull brings the end nearer, so only a pull prolongs the hold. Returns whether this is
    /// the first.
    pub(super) fn note(&mut self, answer: &Answer, now: Instant) -> bool {
        if let (Answer::Feature(..), Some(count)) = (answer, &mut self.feature_calls) {
            *count -= 1;
        }
        match answer {
            Answer::Revalidate(comparison, _) if comparison.is_empty() => {}
            Answer::Pull(_, Ok(_)) | Answer::Revalidate(_, Some(_)) => {
                let is_first = !std::mem::replace(&mut self.has_pulled, true);
                if is_first || self.held_until.is_some() {
                    (self.has_news, self.held_until) = (true, Some(now + PATIENCE));
                }
                return is_first;
            }
            Answer::Feature(_, reply) if reply.is_success() => self.hear(now),
            Answer::TunnelSync(_, Some(_)) => self.hear(now),
            _ => {}
        }
        false
    }
}

impl Host {
    /// From now on, any change to what this returns makes [`take_unsaved`](Self::take_unsaved) true.
    pub(crate) fn save(&self) -> SavedState {
        let world = &self.view.world;
        let features =
            self.features.named().filter_map(|(name, it)| Some((name.into(), it.save()?)));
        self.view.tracker.run((Step::Save, Subject::Host), || SavedState {
            resources: world.snapshot(),
            peers: world.peers.save(),
            features: features.gather(),
        })
    }

    /// Starts from saved state. Call it before anything else is fed to the host.
    pub(crate) fn restore(&mut self, mut saved: SavedState) {
        self.view.world.restore(saved.resources);
        self.view.world.peers.restore(saved.peers);
        self.view.is_provisional.set(true);
        let mut restoration = Restoration::default();
        for (name, feature) in self.features.named_mut() {
            match saved.features.remove(name).map(|saved| feature.restore(&self.view, &saved)) {
                Some(Ok(())) => _ = restoration.features.insert(name),
                Some(Err(failure)) => warn!("{name} cannot read its saved state: {failure}"),
                None => {}
            }
        }
        self.restoration = Some(restoration);
    }

    /// Whether the state has changed since it was last saved or restored. That is only known of
    /// what has been [absorbed](Self::absorb), and does not count while the switch is left as it is.
    pub(crate) fn take_unsaved(&mut self) -> bool {
        self.restoration.as_ref().is_none_or(|it| it.has_news && it.held_until.is_none())
            && std::mem::take(&mut self.is_unsaved)
    }

    /// Whether a port's status has changed since the last call. The saved state stays good.
    pub(crate) fn take_new_statuses(&mut self) -> bool {
        std::mem::take(&mut self.view.world.has_new_statuses)
    }

    pub(crate) fn can_save(&self) -> bool {
        self.is_synced && !self.is_held()
    }

    /// Whether it works from saved state.
    pub(crate) fn is_provisional(&self) -> bool {
        self.restoration.is_some()
    }

    /// Whether the switch must be left as it is until the server has said the rest.
    pub(crate) fn is_held(&self) -> bool {
        self.restoration.as_ref().is_some_and(|it| it.held_until.is_some())
            || self.resync.held_until().is_some()
    }

    /// The first resync after a restoration asks only for the ports' revisions.
    pub(super) fn start_revalidation(&mut self) -> Option<Request> {
        let restoration = self.restoration.as_mut()?;
        let is_first = !std::mem::replace(&mut restoration.has_revalidated, true);
        is_first.then(|| Request::Revalidate(self.view.world.cache.revalidate()))
    }

    /// When [`review_restoration`](Self::review_restoration) next has something to do.
    pub(super) fn next_review(&self, now: Instant) -> Option<Instant> {
        self.is_confirmed().then_some(now).or(self.restoration.as_ref()?.held_until)
    }

    /// Whether the server has answered for all that was restored. One tenant's object that cannot be
    /// pulled must not keep every port from being reported, so after the hold the ports suffice.
    fn is_confirmed(&self) -> bool {
        let Some(restoration) = &self.restoration else { return false };
        let cache = &self.view.world.cache;
        let has_waited = restoration.has_pulled && restoration.held_until.is_none();
        restoration.feature_calls == Some(0) && cache.is_settled()
            || has_waited && (cache.awaits_only_retries() || self.pull_failures.is_overdue())
    }

    /// Ends the hold, or the whole restoration, if it is time.
    pub(super) fn review_restoration(&mut self) {
        let is_confirmed = self.is_confirmed();
        let Some(restoration) = &mut self.restoration else { return };
        if is_confirmed {
            self.restoration = None;
            self.view.is_provisional.set(false);
            if self.is_synced {
                info!("the first sync is complete, with {} ports", self.port_count());
            }
        } else if restoration.held_until.take_if(|end| *end <= self.view.now()).is_none() {
            return;
        }
        // The rounds that were held have left their tasks to the next one.
        self.view.tracker.schedule((Step::Tunnels, Subject::Host));
    }
}
