//! Turns reports into lines, as far as each stream's share goes, and counts the rest.

use std::collections::BTreeMap;

use agent_pipeline::firewall::Policy;
use agent_pipeline::firewall::log::{Event, RateLimit, Report};
use agent_runtime::SideLog;
use agent_runtime::admin::{Counter, Gauge, Metrics};
use neutron_types::PortId;
use serde_json::{Map, Value};

use super::Stream;
use super::line::{Grounds, Heading, LeftOut, Packet};
use super::logs::Logs;
use crate::extension::View;
use crate::features::headers::{self, Headers};
use crate::shares::Shares;

/// Why a packet got no line.
#[derive(Debug, Clone, Copy)]
pub(super) enum Loss {
    /// Its stream was above the whole rate limit, so the datapath did not report it.
    Datapath,
    /// Its stream was above its share.
    Share,
    /// A queue was full, or the log could not be opened.
    Queue,
}

impl Loss {
    const NAMES: [&str; 3] = ["datapath", "share", "queue"];
}

#[derive(Debug)]
pub(super) struct Recorder {
    pub(super) output: Option<SideLog>,
    /// What has come since the loop last woke.
    reports: Vec<(PortId, Report, Vec<u8>)>,
    shares: Shares<Stream>,
    left_out: BTreeMap<Stream, u64>,
    is_summary_due: bool,
    instruments: Instruments,
}

#[derive(Debug)]
struct Instruments {
    logged: Counter,
    left_out: Counter,
    ports: Gauge,
}

impl Instruments {
    fn new(metrics: &mut Metrics) -> Self {
        let events = Event::BOTH.map(Event::name);
        Self {
            logged: metrics.counter("log_packets", "Packets that were logged", "event", &events),
            left_out: metrics.counter(
                "log_left_out",
                "Packets that a log covers and that were not logged",
                "cause",
                &Loss::NAMES,
            ),
            ports: metrics.gauge("log_ports", "The ports that a log covers", "event"),
        }
    }
}

impl Recorder {
    pub(super) fn new(limit: RateLimit) -> Self {
        Self {
            output: None,
            reports: Vec::new(),
            shares: Shares::new(limit),
            left_out: BTreeMap::new(),
            is_summary_due: false,
            instruments: Instruments::new(&mut Metrics::new("unused")),
        }
    }

    pub(super) fn declare_metrics(&mut self, metrics: &mut Metrics) {
        self.instruments = Instruments::new(metrics);
    }

    pub(super) fn measure(&self, streams: impl Iterator<Item = Stream> + Clone) {
        for event in Event::BOTH {
            let ports = streams.clone().filter(|&(_, of)| of == event).count();
            self.instruments.ports.set(event.name(), ports);
        }
    }

    pub(super) fn take_in(&mut self, port: PortId, report: Report, frame: &[u8]) {
        self.reports.push((port, report, frame[..frame.len().min(headers::LENGTH)].into()));
    }

    /// Counts packets that get no line. The log is told of those whose stream is known.
    pub(super) fn leave_out(&mut self, stream: Option<Stream>, loss: Loss, packets: u64) {
        self.instruments.left_out.add(Loss::NAMES[loss as usize], packets);
        if let Some(stream) = stream.filter(|_| packets > 0) {
            *self.left_out.entry(stream).or_default() += packets;
        }
    }

    /// Has the next [`write`](Self::write) say what has been left out.
    pub(super) fn summarize(&mut self) {
        self.is_summary_due = true;
    }

    pub(super) fn write(&mut self, view: &View, policy: &Policy, logs: &Logs) {
        if !self.reports.is_empty() {
            self.shares.refill(view.now());
        }
        for (port, report, frame) in std::mem::take(&mut self.reports) {
            let stream = (port, report.event);
            // The share comes first, so that it also bounds the work that a tenant's rules cause.
            if !self.shares.take(stream) {
                self.leave_out(Some(stream), Loss::Share, 1);
                continue;
            }
            let Some(headers) = &Headers::read(&frame) else { continue };
            let grounds = &Grounds::of(policy, port, report, headers);
            let logs = logs.of(view, port, report.event).into_iter();
            for heading in &Heading::all(port, logs.filter(|log| grounds.concern(log))) {
                let line = Packet { heading, report, headers, grounds };
                match self.put(line.to_string(), || line.data()) {
                    true => self.instruments.logged.add(report.event.name(), 1),
                    false => self.leave_out(Some(stream), Loss::Queue, 1),
                }
            }
        }
        if std::mem::take(&mut self.is_summary_due) {
            for ((port, event), packets) in std::mem::take(&mut self.left_out) {
                for heading in &Heading::all(port, logs.of(view, port, event)) {
                    let line = LeftOut { heading, event, packets };
                    self.put(line.to_string(), || line.data());
                }
            }
        }
    }

    fn put(&self, text: String, data: impl FnOnce() -> Map<String, Value>) -> bool {
        self.output.as_ref().is_some_and(|output| output.write(text, data))
    }
}
