//! Stopwatches.

use std::env;
use std::thread::sleep;
use std::time::{Duration, Instant};

use neutron_lab::Stream;

/// How long `work` takes.
pub(crate) fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// When `holds` is first seen to be true. The lab's own waits back off, so they cannot time.
///
/// It panics after five minutes, or after `$NEUTRON_LAB_PATIENCE` seconds.
#[track_caller]
pub(crate) fn when(what: &str, step: Duration, mut holds: impl FnMut() -> bool) -> Instant {
    let seconds = env::var("NEUTRON_LAB_PATIENCE").ok().and_then(|seconds| seconds.parse().ok());
    let (start, limit) = (Instant::now(), Duration::from_secs(seconds.unwrap_or(300)));
    while !holds() {
        assert!(start.elapsed() < limit, "gave up after {limit:?} waiting for: {what}");
        sleep(step);
    }
    Instant::now()
}

/// Waits for a datagram to arrive after `start`, and says how long after it did.
#[track_caller]
pub(crate) fn first_datagram(stream: &Stream, start: Instant) -> Duration {
    when("a datagram", Duration::from_millis(10), || stream.arrival_after(start).is_some());
    stream.arrival_after(start).expect("an arrival") - start
}
