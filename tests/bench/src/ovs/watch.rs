//! Judges by packets when the crowd is both reachable and protected.

use std::thread;
use std::time::{Duration, Instant};

use neutron_lab::{Stream, Vm};

use super::crowd::{Crowd, Tenant};
use crate::subject::SETTLED;
use crate::timing::{first_datagram, when};

/// Each datagram wakes the userspace switch, so more of them would slow what is measured.
const INTERVAL: Duration = Duration::from_millis(50);

/// Two streams to each of a sample of guests: one that policy admits, and one that it denies.
pub(super) struct Watch<'a> {
    sample: Vec<(&'a Tenant, &'a Vm)>,
    allowed: Vec<Stream>,
    denied: Vec<Stream>,
}

impl<'a> Watch<'a> {
    /// Uses UDP ports `port` and `port + 1`.
    pub(super) fn start(crowd: &'a Crowd, port: u16) -> Self {
        let sample = crowd.sample();
        let streams = |(tenant, guest): &(&Tenant, &Vm)| {
            let allowed = tenant.insider.probe(guest).port(port).stream_every(INTERVAL);
            (allowed, tenant.outsider.probe(guest).port(port + 1).stream_every(INTERVAL))
        };
        let (allowed, denied) = sample.iter().map(streams).unzip();
        Self { sample, allowed, denied }
    }

    /// Waits until every allowed stream has got through since `start`, and says how long that took.
    pub(super) fn wait_forwarding(&self, start: Instant) -> Duration {
        self.allowed.iter().map(|stream| first_datagram(stream, start)).max().expect("a stream")
    }

    /// Waits until every allowed stream, and no denied one, has got through lately.
    pub(super) fn wait_enforced(&self) {
        let flows =
            |stream: &Stream| stream.last_arrival().is_some_and(|at| at.elapsed() < SETTLED);
        when("policy to be enforced", INTERVAL, || {
            self.allowed.iter().all(flows) && !self.denied.iter().any(flows)
        });
    }

    /// The time from `start` to the later of forwarding and the last leak, and the count of leaks.
    pub(super) fn finish(self, start: Instant) -> (Duration, u64) {
        for (tenant, guest) in &self.sample {
            tenant.check_outsider_is_wired(guest);
        }
        let last_leak = self.denied.iter().filter_map(Stream::last_arrival).max();
        let filtered = last_leak.map_or(Duration::ZERO, |at| at.saturating_duration_since(start));
        let time = self.wait_forwarding(start).max(filtered);
        let leaks = self.denied.iter().map(Stream::received).sum();
        // Each takes a moment to stop.
        thread::scope(|scope| {
            for stream in self.allowed.into_iter().chain(self.denied) {
                scope.spawn(move || drop(stream));
            }
        });
        (time, leaks)
    }
}
