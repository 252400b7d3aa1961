//! A daemon's metrics. Each has at most one label, whose values come from a small, fixed set.

use std::sync::atomic::Ordering;
use std::time::Duration;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::{counter, gauge, histogram};
use prometheus_client::registry::{Metric, Registry};

use super::Status;

type Labels = Vec<(&'static str, String)>;

/// The metrics that `/metrics` serves.
#[derive(Debug)]
pub struct Metrics(Registry);

impl Metrics {
    /// An empty registry. Each metric's name will begin with `prefix` and an underscore.
    pub fn new(prefix: &str) -> Self {
        Self(Registry::with_prefix(prefix))
    }

    /// Adds a count that only grows. Its name gains `_total`, and each of `values` starts at 0.
    pub fn counter(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: &[&str],
    ) -> Counter {
        let counter = Counter(self.add(name, help, Family::default()), label);
        values.iter().for_each(|value| counter.add(value, 0));
        counter
    }

    /// Adds a count of what there is now.
    pub fn gauge(&mut self, name: &str, help: &str, label: &'static str) -> Gauge {
        Gauge(self.add(name, help, Family::default()), label)
    }

    /// Adds a histogram of times, from 1 ms to about two minutes. An empty `label` means none.
    pub fn histogram(&mut self, name: &str, help: &str, label: &'static str) -> Histogram {
        let new: fn() -> _ =
            || histogram::Histogram::new(histogram::exponential_buckets(0.001, 2.0, 18));
        Histogram(self.add(name, help, Family::new_with_constructor(new)), label)
    }

    fn add<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M {
        self.0.register(name, help, metric.clone());
        metric
    }
}

/// A daemon's metrics, and those that every daemon has.
#[derive(Debug)]
pub(super) struct Exposition {
    metrics: Metrics,
    ready: Gauge,
    checks: Gauge,
}

impl Exposition {
    pub(super) fn new(mut metrics: Metrics) -> Self {
        metrics.gauge("build_info", "Always 1", "version").set(env!("CARGO_PKG_VERSION"), 1);
        let ready = metrics.gauge("ready", "1 if every check passes, and otherwise 0", "");
        let checks = metrics.gauge("check_failing", "1 for each check that fails", "check");
        Self { metrics, ready, checks }
    }

    pub(super) fn encode(&self, status: &Status) -> String {
        self.ready.set("", status.failed_checks().is_empty().into());
        // Some checks are made only while they fail.
        self.checks.0.clear();
        status.outcomes().for_each(|(check, is_ok)| self.checks.set(check, (!is_ok).into()));
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.metrics.0);
        text
    }
}

/// See [`Metrics::counter`]. Clones share it.
#[derive(Debug, Clone)]
pub struct Counter(Family<Labels, counter::Counter>, &'static str);

impl Counter {
    /// Adds to the count for one value of the label.
    pub fn add(&self, value: &str, count: u64) {
        self.0.get_or_create(&labels(self.1, value)).inc_by(count);
    }

    /// Brings the count up to a total that is kept elsewhere.
    pub fn raise_to(&self, value: &str, total: u64) {
        self.0.get_or_create(&labels(self.1, value)).inner().fetch_max(total, Ordering::Relaxed);
    }
}

/// See [`Metrics::gauge`]. Clones share it.
#[derive(Debug, Clone)]
pub struct Gauge(Family<Labels, gauge::Gauge>, &'static str);

impl Gauge {
    /// Sets the count for one value of the label.
    pub fn set(&self, value: &str, count: usize) {
        self.0.get_or_create(&labels(self.1, value)).set(count.try_into().unwrap_or(i64::MAX));
    }
}

/// See [`Metrics::histogram`]. Clones share it.
#[derive(Debug, Clone)]
pub struct Histogram(
    Family<Labels, histogram::Histogram, fn() -> histogram::Histogram>,
    &'static str,
);

impl Histogram {
    /// Records a time for one value of the label.
    pub fn observe(&self, value: &str, time: Duration) {
        self.0.get_or_create(&labels(self.1, value)).observe(time.as_secs_f64());
    }
}

fn labels(label: &'static str, value: &str) -> Labels {
    let escaped = value.replace(|c: char| c == '"' || c == '\\' || c.is_control(), "_");
    (!label.is_empty()).then_some((label, escaped)).into_iter().collect()
}
