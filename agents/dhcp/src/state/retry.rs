//! When to try again.

use std::time::Duration;

use tokio::time::Instant;

/// The back-off stops growing here, unless it starts higher.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LASTING_FAILURES: u32 = 3;

/// The back-off of one piece of work. The wait doubles with each failure in a row.
#[derive(Debug, Default)]
pub(super) struct Retry {
    failures: u32,
    wait: Option<Wait>,
}

#[derive(Debug)]
struct Wait {
    earliest: Instant,
    due: Instant,
}

impl Retry {
    /// Counts a failure, and returns how long the next attempt must wait.
    pub(super) fn failed(&mut self, now: Instant, first: Duration) -> Duration {
        let doubled = first.saturating_mul(2u32.saturating_pow(self.failures));
        let wait = doubled.min(LONGEST_WAIT.max(first));
        self.failures = self.failures.saturating_add(1);
        self.wait = Some(Wait { earliest: now + first, due: now + wait });
        wait
    }

    pub(super) fn reset(&mut self) {
        *self = Self::default();
    }

    /// Shortens the current wait to the length of the first.
    pub(super) fn hasten(&mut self) {
        if let Some(wait) = &mut self.wait {
            wait.due = wait.earliest;
        }
    }

    /// When the current wait ends, if there is one.
    pub(super) fn waits_until(&self, now: Instant) -> Option<Instant> {
        self.wait.as_ref().map(|wait| wait.due).filter(|due| *due > now)
    }

    pub(super) fn allows(&self, now: Instant) -> bool {
        self.waits_until(now).is_none()
    }

    /// Whether it has failed too often in a row for the fault to be a passing one.
    pub(super) fn is_lasting(&self) -> bool {
        self.failures >= LASTING_FAILURES
    }

    pub(super) fn is_failing(&self) -> bool {
        self.failures > 0
    }
}
