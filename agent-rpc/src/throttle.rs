//! Keeping a repeated fault from flooding the log.

use std::time::Duration;

use tokio::time::Instant;

/// Lets a lasting fault into the log once a minute.
#[derive(Default)]
pub(crate) struct LogThrottle {
    last: Option<(String, Instant)>,
}

impl LogThrottle {
    const PERIOD: Duration = Duration::from_secs(60);

    /// Whether to log this fault now: it is a different one, or it has not been logged lately.
    pub(crate) fn admits(&mut self, fault: &impl ToString) -> bool {
        let fault = fault.to_string();
        let logged = |(last, at): &(String, Instant)| *last == fault && at.elapsed() < Self::PERIOD;
        let admit = !self.last.as_ref().is_some_and(logged);
        if admit {
            self.last = Some((fault, Instant::now()));
        }
        admit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_lasting_fault_is_logged_once_a_minute_and_a_new_one_at_once() {
        let mut throttle = LogThrottle::default();
        assert!(throttle.admits(&"refused"));
        assert!(!throttle.admits(&"refused"));
        assert!(throttle.admits(&"bad password"));
        tokio::time::advance(LogThrottle::PERIOD).await;
        assert!(throttle.admits(&"bad password"));
    }
}
