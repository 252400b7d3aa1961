//! A time that recurs, but not in step with a thousand other hosts.

use std::time::{Duration, Instant};

/// Falls due after two thirds to all of its period, at random. It has no clock of its own.
#[derive(Debug, Clone, Copy)]
pub struct Periodic {
    period: Duration,
    due: Instant,
}

impl Periodic {
    /// Starts the first period at `now`.
    pub fn new(period: Duration, now: Instant) -> Self {
        Self { period, due: now + period.mul_f64(1.0 - fastrand::f64() / 3.0) }
    }

    /// Starts another period.
    pub fn restart(&mut self, now: Instant) {
        *self = Self::new(self.period, now);
    }

    /// Ends the present period by this time.
    pub fn hasten(&mut self, due: Instant) {
        self.due = self.due.min(due);
    }

    /// When the present period ends.
    pub fn due(&self) -> Instant {
        self.due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_that_start_together_spread_over_the_last_third() {
        fastrand::seed(1);
        let now = Instant::now();
        let wait = |_| (Periodic::new(Duration::from_secs(90), now).due() - now).as_secs();
        let waits: std::collections::BTreeSet<_> = (0..1000).map(wait).collect();
        assert_eq!(waits, (60..90).collect());
    }
}
