//! The new connections that the tracker had no room for, whichever firewall they were for.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use agent_runtime::admin::Counter;
use jiff::Timestamp;
use neutron_types::NetworkId;
use tracing::warn;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// How long `status` names a network after its last refusal.
const MEMORY: Duration = Duration::from_secs(300);
/// The networks whose totals are kept. The one that was refused longest ago makes room.
const MAX_TOTALS: usize = 256;

/// Feeds the metric, the log, `status` and `drops`. Clones share it.
#[derive(Debug, Clone)]
pub(crate) struct Refusals {
    metric: Counter,
    recent: Arc<Mutex<BTreeMap<NetworkId, Recent>>>,
    totals: Arc<Mutex<Totals>>,
}

/// Each network's refusals since the agent started, and the time of the last.
pub(crate) type Totals = BTreeMap<NetworkId, (u64, Timestamp)>;

#[derive(Debug)]
struct Recent {
    count: u64,
    last: Instant,
    warned: Option<Instant>,
}

impl Refusals {
    pub(crate) fn new(metric: Counter) -> Self {
        Self { metric, recent: Arc::default(), totals: Arc::default() }
    }

    /// Adds packets that would have started a connection on a network.
    pub(crate) fn record(&self, network: NetworkId, count: u64) {
        if count == 0 {
            return;
        }
        self.metric.add("", count);
        self.add_to_total(network, count);
        let (now, mut recent) = (Instant::now(), self.recent());
        let entry = recent.entry(network).or_insert(Recent { count: 0, last: now, warned: None });
        (entry.count, entry.last) = (entry.count + count, now);
        if entry.warned.is_none_or(|warned| now - warned >= WARNING_INTERVAL) {
            entry.warned = Some(now);
            warn!("network {network}: {}", entry.describe());
        }
    }

    pub(crate) fn totals(&self) -> MutexGuard<'_, Totals> {
        self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add_to_total(&self, network: NetworkId, count: u64) {
        let mut totals = self.totals();
        let before = totals.get(&network).map_or(0, |&(total, _)| total);
        totals.insert(network, (before + count, Timestamp::now()));
        if totals.len() > MAX_TOTALS
            && let Some((&oldest, _)) = totals.iter().min_by_key(|(_, (_, last))| *last)
        {
            totals.remove(&oldest);
        }
    }

    /// The networks that were refused lately, each with its count.
    pub(crate) fn failures(&self) -> Vec<(String, String)> {
        let describe =
            |(id, entry): (&NetworkId, &Recent)| (format!("network {id}"), entry.describe());
        self.recent().iter().map(describe).collect()
    }

    fn recent(&self) -> MutexGuard<'_, BTreeMap<NetworkId, Recent>> {
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        recent.retain(|_, entry| entry.last.elapsed() < MEMORY);
        recent
    }
}

impl Recent {
    fn describe(&self) -> String {
        format!(
            "{} new connections were refused, as its share of the connection tracker is full",
            self.count
        )
    }
}
