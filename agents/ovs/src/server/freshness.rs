//! When to compare with the server, and how long ago the agent was last in step with it.

use std::time::{Duration, Instant};

use agent_rpc::cache::Depth;
use agent_runtime::Periodic;

/// With a comparison's own 5 s and a pull, a revoked rule that was missed closes within 90 s.
const RECENT_INTERVAL: Duration = Duration::from_secs(75);

#[derive(Debug)]
pub(super) struct Freshness {
    pub(super) interval: Duration,
    next: Periodic,
    next_whole: Periodic,
    running: Option<(Depth, Instant)>,
    /// When the last resync or successful comparison began.
    checked: Instant,
    /// When the resync or whole comparison began whose pulls are yet to be answered.
    pending: Option<Instant>,
    in_step: Option<Instant>,
}

impl Freshness {
    pub(super) fn new(interval: Duration, now: Instant) -> Self {
        Self {
            interval,
            next: Periodic::new(interval.min(RECENT_INTERVAL), now),
            next_whole: Periodic::new(interval, now),
            running: None,
            checked: now,
            pending: None,
            in_step: None,
        }
    }

    /// Everything is being pulled again, which is as good as a comparison.
    pub(super) fn resyncing(&mut self, now: Instant) {
        self.next.restart(now);
        self.postpone_whole(now);
        (self.pending, self.checked) = (Some(now), now);
    }

    /// A resync is coming, which will do its work.
    pub(super) fn postpone_whole(&mut self, now: Instant) {
        self.next_whole.restart(now);
    }

    /// Lets a comparison that is due go by. Held over, every host's would begin as the broker returns.
    pub(super) fn skip(&mut self, now: Instant) {
        for period in [&mut self.next, &mut self.next_whole] {
            if period.due() <= now {
                period.restart(now);
            }
        }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.running.is_none().then(|| self.next.due().min(self.next_whole.due()))
    }

    /// Starts a comparison, if one is due. It comes with how far back it must look.
    pub(super) fn start(&mut self, now: Instant) -> Option<(Depth, Duration)> {
        self.due().filter(|due| *due <= now)?;
        let depth = if self.next_whole.due() <= now { Depth::Whole } else { Depth::Recent };
        self.next.restart(now);
        if depth == Depth::Whole {
            self.next_whole.restart(now);
        }
        self.running = Some((depth, now));
        let gap = (now - self.checked).saturating_sub(RECENT_INTERVAL);
        Some((depth, if depth == Depth::Whole { self.interval + gap } else { gap }))
    }

    pub(super) fn finish(&mut self, succeeded: bool) {
        if let Some((_, start)) = self.running.filter(|_| succeeded) {
            self.checked = self.checked.max(start);
        }
        match self.running.take() {
            Some((Depth::Whole, start)) if succeeded => {
                self.pending = self.pending.max(Some(start))
            }
            // The next one, which is soon, makes up for it.
            Some((Depth::Whole, _)) => self.next_whole.hasten(self.next.due()),
            _ => {}
        }
    }

    /// No pull is due or under way.
    pub(super) fn settled(&mut self) {
        self.in_step = self.pending.take().or(self.in_step);
    }

    pub(super) fn age(&self, now: Instant) -> Option<Duration> {
        self.in_step.map(|since| now - since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_comparison_after_an_outage_looks_back_over_all_of_it() {
        let (start, hour) = (Instant::now(), Duration::from_secs(3600));
        let mut freshness = Freshness::new(Duration::from_secs(540), start);
        freshness.skip(start + hour);
        assert_eq!(freshness.start(start + hour), None);
        let mut compare = || {
            let started = freshness.start(freshness.due().unwrap()).unwrap();
            freshness.finish(true);
            started
        };
        assert!(compare().1 + RECENT_INTERVAL > hour);
        assert_eq!(compare(), (Depth::Recent, Duration::ZERO));
    }

    #[test]
    fn only_a_whole_comparison_whose_pulls_are_answered_makes_the_agent_in_step() {
        let start = Instant::now();
        let mut freshness = Freshness::new(Duration::from_secs(540), start);
        let mut now = start;
        while let Some(due) = freshness.due() {
            assert!(due - now <= RECENT_INTERVAL && due - start <= freshness.interval);
            now = due;
            if freshness.start(now) == Some((Depth::Recent, Duration::ZERO)) {
                freshness.finish(true);
            }
        }
        freshness.finish(false);
        freshness.settled();
        assert_eq!(freshness.age(now), None);

        let retry = freshness.due().unwrap();
        assert!(retry > now && retry - now <= RECENT_INTERVAL);
        assert!(matches!(freshness.start(retry), Some((Depth::Whole, _))));
        freshness.finish(true);
        assert_eq!(freshness.age(retry), None);
        freshness.settled();
        assert_eq!(freshness.age(retry + RECENT_INTERVAL), Some(RECENT_INTERVAL));
    }
}
