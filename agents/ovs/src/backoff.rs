//! When to try something again that failed.

use std::time::{Duration, Instant};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(30);

/// A delay that doubles with each failure in a row. Time is an argument, so pure code can own one.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Backoff {
    failures: u32,
    due: Option<Instant>,
}

impl Backoff {
    pub(crate) fn failed(&mut self, now: Instant) {
        let delay = FIRST_DELAY.saturating_mul(1 << self.failures.min(16));
        self.due = Some(now + delay.min(LONGEST_DELAY));
        self.failures = self.failures.saturating_add(1);
    }

    pub(crate) fn reset(&mut self) {
        *self = Self::default();
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failures > 0
    }

    pub(crate) fn failures(&self) -> u32 {
        self.failures
    }

    /// When the wait ends, unless it has.
    pub(crate) fn pending(&self, now: Instant) -> Option<Instant> {
        self.due.filter(|due| *due > now)
    }

    pub(crate) fn is_ready(&self, now: Instant) -> bool {
        self.pending(now).is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_limit() {
        let (mut backoff, now) = (Backoff::default(), Instant::now());
        assert!(backoff.is_ready(now));
        let delays: Vec<_> = (0..40)
            .map(|_| {
                backoff.failed(now);
                backoff.pending(now).unwrap() - now
            })
            .collect();
        assert_eq!(delays[..2], [FIRST_DELAY, 2 * FIRST_DELAY]);
        assert_eq!(delays[39], LONGEST_DELAY);
        assert!(backoff.is_ready(now + LONGEST_DELAY));
    }
}
