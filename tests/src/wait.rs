//! Waiting on conditions.

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::machine::is_emulated;

/// How long one step may take. It is generous because tests share a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A limit for work that takes CPU, made longer in the emulated machine.
pub fn stretched(limit: Duration) -> Duration {
    if is_emulated() { 4 * limit } else { limit }
}

/// What a probe says: `true` or `Some` ends the wait.
pub trait Outcome {
    /// What the wait returns.
    type Value;

    /// The value, once the condition holds.
    fn ready(self) -> Option<Self::Value>;
}

impl Outcome for bool {
    type Value = ();

    fn ready(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;

    fn ready(self) -> Option<T> {
        self
    }
}

/// Repeats `probe` until it succeeds, and panics naming `what` after twice [`PATIENCE`],
/// [`stretched`], or after `$NEUTRON_LAB_PATIENCE` seconds. It may be waiting for upstream's
/// agents to start.
#[track_caller]
pub fn eventually<O: Outcome>(what: &str, probe: impl FnMut() -> O) -> O::Value {
    let limit = std::env::var("NEUTRON_LAB_PATIENCE").map_or(stretched(2 * PATIENCE), |seconds| {
        Duration::from_secs(seconds.parse().expect("NEUTRON_LAB_PATIENCE in whole seconds"))
    });
    within(limit, what, probe)
}

/// Repeats `probe` until it succeeds, and panics naming `what` after `limit`.
#[track_caller]
pub fn within<O: Outcome>(limit: Duration, what: &str, probe: impl FnMut() -> O) -> O::Value {
    match poll(limit, probe) {
        Some(value) => value,
        None => panic!("gave up after {limit:?} waiting for: {what}"),
    }
}

/// Repeats `probe`, with growing pauses, until it succeeds or `limit` has passed.
pub fn poll<O: Outcome>(limit: Duration, mut probe: impl FnMut() -> O) -> Option<O::Value> {
    let start = Instant::now();
    loop {
        // Read first, so that a slow probe that began in time is not the last.
        let waited = start.elapsed();
        if let Some(value) = probe().ready() {
            return Some(value);
        }
        if waited > limit {
            return None;
        }
        let [shortest, longest] = [5, 250].map(|ms| stretched(Duration::from_millis(ms)));
        sleep((waited / 4).clamp(shortest, longest));
    }
}

/// Checks that `probe` holds for the whole of `period`: for claims that nothing happens.
#[track_caller]
pub fn throughout(period: Duration, what: &str, mut probe: impl FnMut() -> bool) {
    assert!(poll(period, || !probe()).is_none(), "did not hold for {period:?}: {what}");
}

/// What `read` gives, once it has been the same for `period`.
#[track_caller]
pub fn settled<T: PartialEq>(period: Duration, read: impl Fn() -> T) -> T {
    eventually("things to settle", || {
        let first = read();
        poll(period, || read() != first).is_none().then_some(first)
    })
}

/// Binds a socket, and waits if its address is in use. A socket that was just closed lives on in any
/// child that another test's thread has forked, until that child runs its program.
#[track_caller]
pub fn once_free<T>(mut bind: impl FnMut() -> io::Result<T>) -> T {
    let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    let attempt = || Some(bind()).filter(|outcome| !outcome.as_ref().is_err_and(is_taken));
    within(PATIENCE, "an address to be free", attempt).expect("binding a socket")
}
