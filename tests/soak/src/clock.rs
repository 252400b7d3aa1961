//! A time that fits in a packet, never goes back, and reads like the daemons' logs.

use std::fmt;
use std::ops::{Add, Sub};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// Milliseconds since the Unix epoch. It prints as the time of day in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub(crate) u64);

impl Moment {
    pub(crate) fn now() -> Self {
        static ORIGIN: LazyLock<(Moment, Instant)> = LazyLock::new(|| {
            (Moment(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now())
        });
        ORIGIN.0 + ORIGIN.1.elapsed()
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0 + later.as_millis() as u64)
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, earlier: Duration) -> Self {
        Self(self.0.saturating_sub(earlier.as_millis() as u64))
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, milliseconds) = (self.0 / 1000, self.0 % 1000);
        let (hours, minutes) = (seconds / 3600 % 24, seconds / 60 % 60);
        write!(out, "{hours:02}:{minutes:02}:{:02}.{milliseconds:03}", seconds % 60)
    }
}

/// A stretch of time, which may not have ended yet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Period {
    pub(crate) start: Moment,
    pub(crate) end: Option<Moment>,
}

impl Period {
    pub(crate) fn overlaps(self, first: Moment, last: Moment) -> bool {
        self.start <= last && self.end.is_none_or(|end| first <= end)
    }
}
