//! Wiring what a running host's resync finds as one change.
//!
//! The server answers for ports, groups and members one by one. A mix of old and new answers could
//! drop what both policies allow, or allow what neither does. Most resyncs find nothing, so the switch
//! is left as it is only from the first answer that changes a filter. A push or a new port does not count.

use std::time::{Duration, Instant};

use agent_pipeline::Subject;
use agent_rpc::cache::PullRequest;

use super::Host;
use super::tracker::Step;

/// New ports, revocations and repairs wait for no longer.
const LONGEST_HOLD: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Resync {
    #[default]
    Idle,
    Pulling,
    /// One of its answers has come since the last review.
    Answered,
    HeldUntil(Instant),
}

impl Resync {
    pub(super) fn hear(&mut self, request: &PullRequest) {
        if *self == Self::Pulling && !request.is_first() {
            *self = Self::Answered;
        }
    }

    pub(super) fn held_until(self) -> Option<Instant> {
        if let Self::HeldUntil(end) = self { Some(end) } else { None }
    }
}

impl Host {
    /// A host that works from saved state has a hold of its own.
    pub(super) fn begin_resync(&mut self) {
        if self.is_synced && !self.is_provisional() && self.resync == Resync::Idle {
            self.resync = Resync::Pulling;
        }
    }

    /// Starts or ends the hold, if it is time. Call it before the cache's changes are taken.
    pub(super) fn review_resync(&mut self) {
        let (cache, now) = (&self.view.world.cache, self.view.now());
        let is_over = cache.awaits_only_retries();
        self.resync = match self.resync {
            Resync::Pulling | Resync::Answered if is_over => Resync::Idle,
            Resync::Answered if cache.has_filter_changes() => Resync::HeldUntil(now + LONGEST_HOLD),
            Resync::Answered => Resync::Pulling,
            Resync::HeldUntil(end) if is_over || end <= now => {
                // The rounds that were held have left their tasks to the next one.
                self.view.tracker.schedule((Step::Tunnels, Subject::Host));
                Resync::Idle
            }
            unchanged => unchanged,
        };
    }
}
