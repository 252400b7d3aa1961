//! When to try again after a failure.

use std::time::{Duration, Instant};

/// A delay that doubles with each failure in a row, up to a limit.
///
/// Jitter shortens each delay by up to a quarter, so that hosts which failed together do not retry
/// together. It comes from the thread's `fastrand` generator: a test that calls `fastrand::seed`
/// gets the same delays on every run.
///
/// The default starts at 250 ms and stops growing at 30 s.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
    /// The time of the last failure, and the delay that follows it.
    wait: Option<(Instant, Duration)>,
}

impl Backoff {
    /// Starts at `first` and stops growing at `longest`, or at `first` if that is longer.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, failures: 0, wait: None }
    }

    /// The delay after so many failures in a row, for a caller that keeps its own count.
    /// One failure gives the first delay, and so does none.
    pub fn delay(&self, failures: u32) -> Duration {
        let doubled = self.first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
        let full = doubled.min(self.longest.max(self.first));
        full - (full / 4).mul_f64(fastrand::f64())
    }

    /// Counts a failure, and returns how long the next attempt must wait.
    pub fn failed(&mut self, now: Instant) -> Duration {
        self.failures = self.failures.saturating_add(1);
        let delay = self.delay(self.failures);
        self.wait = Some((now, delay));
        delay
    }

    /// Forgets the failures, and ends the wait.
    pub fn reset(&mut self) {
        *self = Self::new(self.first, self.longest);
    }

    /// Shortens the current wait to the first delay, counted from the last failure. The count of
    /// failures stays.
    pub fn hasten(&mut self) {
        if let Some((_, delay)) = &mut self.wait {
            *delay = self.first.min(*delay);
        }
    }

    /// The number of failures since the last reset.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// Whether there was a failure since the last reset.
    pub fn has_failed(&self) -> bool {
        self.failures > 0
    }

    /// When the current wait ends, if that is after `now`.
    pub fn pending(&self, now: Instant) -> Option<Instant> {
        self.wait.map(|(since, delay)| since + delay).filter(|due| *due > now)
    }

    /// Whether the next attempt may start.
    pub fn is_ready(&self, now: Instant) -> bool {
        self.pending(now).is_none()
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_millis(250), Duration::from_secs(30))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn the_delay_doubles_up_to_the_limit_and_jitter_only_shortens_it() {
        let (mut backoff, now) = (Backoff::new(SECOND, 5 * SECOND), Instant::now());
        for full in [1, 2, 4].into_iter().chain([5; 70]).map(Duration::from_secs) {
            let delay = backoff.failed(now);
            assert!((full * 3 / 4..=full).contains(&delay), "{delay:?} for {full:?}");
            assert_eq!(backoff.pending(now), Some(now + delay));
            assert!(backoff.is_ready(now + delay));
        }
        backoff.reset();
        assert_eq!(backoff, Backoff::new(SECOND, 5 * SECOND));
    }

    #[test]
    fn a_limit_below_the_first_delay_does_not_shorten_it() {
        assert!(Backoff::new(8 * SECOND, SECOND).delay(9) >= 6 * SECOND);
    }

    #[test]
    fn hastening_keeps_the_first_delay_and_the_count() {
        let (mut backoff, now) = (Backoff::new(SECOND, 60 * SECOND), Instant::now());
        for _ in 0..4 {
            backoff.failed(now);
        }
        backoff.hasten();
        assert_eq!((backoff.pending(now), backoff.failures()), (Some(now + SECOND), 4));
    }

    #[test]
    fn the_seed_decides_the_jitter() {
        let delay = |seed| {
            fastrand::seed(seed);
            Backoff::default().delay(3)
        };
        assert_eq!(delay(1), delay(1));
        assert_ne!(delay(1), delay(2));
    }
}
