//! What a daemon last heard from the server, kept in a file for the time when the server is away.
//!
//! A file is never believed on its own, since it may be older than what the host enforces. Each file
//! has a [`Seal`], which the daemon stores beside what it has wired. The daemon withdraws the seal
//! before it wires anything newer, and at its next start uses only the file that the seal names.

mod file;
mod format;
mod saver;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use self::file::{Restored, StateFile};
pub use self::format::{Seal, Unusable};
pub use self::saver::Saver;
use crate::admin::{Gauge, Metrics, Status};

/// Tells an operator that a daemon works from saved state.
#[derive(Debug, Clone)]
pub struct Indicator {
    in_use: Gauge,
    age: Gauge,
}

impl Indicator {
    /// Adds the gauges `saved_state_in_use` and `saved_state_age_seconds`.
    pub fn new(metrics: &mut Metrics) -> Self {
        let in_use = "1 while the agent works from saved state, and otherwise 0.";
        let age = "The age of the saved state that the agent works from, or 0.";
        Self {
            in_use: metrics.gauge("saved_state_in_use", in_use, ""),
            age: metrics.gauge("saved_state_age_seconds", age, ""),
        }
    }

    /// Sets the gauges. While saved state of this `age` is in use, it also adds a failing check.
    pub fn show(&self, status: Status, age: Option<Duration>) -> Status {
        let seconds = age.map_or(0, |age| age.as_secs());
        self.in_use.set("", age.is_some().into());
        self.age.set("", seconds.try_into().unwrap_or(usize::MAX));
        let detail = format!("working from saved state that is {seconds} s old");
        if age.is_some() { status.check("saved_state", Err(detail)) } else { status }
    }
}

/// Reads a file's bytes as any daemon would, for the fuzzers and for tests of old formats.
#[doc(hidden)]
pub fn decode<T: serde::de::DeserializeOwned>(
    program: &str,
    version: u32,
    bytes: &[u8],
) -> Result<T, Unusable> {
    let (_, body) = format::open(program, version, bytes)?;
    Ok(format::Body::<T>::parse(body)?.state)
}
