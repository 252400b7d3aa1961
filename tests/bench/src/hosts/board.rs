//! What the simulated hosts have seen, for the thread that measures.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// A port's `device_id` begins with this to mark a change that is timed.
pub(super) const MARK: &str = "change-";

pub(super) struct Board(Mutex<State>);

struct State {
    hosts: Vec<Host>,
    deliveries: u64,
    /// For each marked change, how many pushes of it have arrived, and when the last did.
    changes: HashMap<String, (usize, Instant)>,
    slowest_call: Duration,
}

#[derive(Clone, Default)]
struct Host {
    is_subscribed: bool,
    /// Its network's MTU, while it is in step.
    mtu: Option<u32>,
}

impl Board {
    pub(super) fn new(hosts: usize) -> Self {
        Self(Mutex::new(State {
            hosts: vec![Host::default(); hosts],
            deliveries: 0,
            changes: HashMap::new(),
            slowest_call: Duration::ZERO,
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("hosts that do not panic")
    }

    pub(super) fn note_host(&self, number: usize, is_subscribed: bool, mtu: Option<u32>) {
        self.state().hosts[number] = Host { is_subscribed, mtu };
    }

    pub(super) fn count_delivery(&self) {
        self.state().deliveries += 1;
    }

    pub(super) fn note_change(&self, device_id: &str) {
        if device_id.starts_with(MARK) {
            let (mut state, now) = (self.state(), Instant::now());
            let change = state.changes.entry(device_id.to_owned()).or_insert((0, now));
            *change = (change.0 + 1, now);
        }
    }

    /// Notes how long a call took.
    pub(super) async fn timed<T>(&self, call: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let outcome = call.await;
        let mut state = self.state();
        state.slowest_call = state.slowest_call.max(start.elapsed());
        outcome
    }

    pub(super) fn subscribed(&self) -> usize {
        self.state().hosts.iter().filter(|host| host.is_subscribed).count()
    }

    /// How many hosts are in step, and have heard that their network has this MTU.
    pub(super) fn in_step(&self, mtu: u32) -> usize {
        self.state().hosts.iter().filter(|host| host.mtu == Some(mtu)).count()
    }

    pub(super) fn deliveries(&self) -> u64 {
        self.state().deliveries
    }

    /// When the last host heard of a change, if all have.
    pub(super) fn heard_by_all(&self, device_id: &str) -> Option<Instant> {
        let state = self.state();
        let &(count, last) = state.changes.get(device_id)?;
        (count >= state.hosts.len()).then_some(last)
    }

    /// The slowest pull or report since the last time.
    pub(super) fn take_slowest_call(&self) -> Duration {
        std::mem::take(&mut self.state().slowest_call)
    }
}
