//! What is sent next, and what has been heard.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neutron_lab::wire::Wire;

use super::frame::{self, Endpoint, Heard, Stamp};
use crate::clock::Moment;
use crate::invariant::isolation::Isolation;
use crate::invariant::steady::Steady;
use crate::model::{GuestId, HostId};
use crate::oracle::{Passage, Service};
use crate::plan::fixture::{BEACON_PORT, PROBED_PORTS, STREAM_PORT, STREAMS};

/// At this rate every probe is sent about once in two seconds.
const PROBES_PER_TICK: usize = 6;
/// One datagram of a stream in this many is answered, which keeps its connection established.
const ANSWERED: u64 = 16;

#[derive(Clone)]
pub(super) struct Speaker {
    pub(super) endpoint: Endpoint,
    pub(super) host: HostId,
    pub(super) wire: Arc<Wire>,
}

#[derive(Clone, Copy)]
enum Probe {
    Broadcast(GuestId),
    Datagram(GuestId, GuestId, u16),
}

#[derive(Default)]
pub(super) struct Board {
    pub(super) isolation: Isolation,
    pub(super) steady: Steady,
    speakers: BTreeMap<GuestId, Speaker>,
    /// What is left of the present sweep through all probes.
    queue: Vec<Probe>,
    survey_start: Moment,
    sweeps_since_survey: usize,
    /// When the last packet to make each passage was sent.
    passed: BTreeMap<Passage, Moment>,
}

impl Board {
    pub(super) fn add(&mut self, speaker: Speaker) {
        self.speakers.insert(speaker.endpoint.guest, speaker);
    }

    pub(super) fn remove(&mut self, speaker: &Speaker) {
        self.speakers.retain(|_, other| !Arc::ptr_eq(&other.wire, &speaker.wire));
    }

    pub(super) fn tick(&mut self) {
        let now = Moment::now();
        for (from, to) in self.steady.send(now) {
            self.send(Probe::Datagram(from, to, STREAM_PORT), now);
        }
        if self.queue.is_empty() {
            self.queue = self.probes();
            self.sweeps_since_survey += 1;
        }
        for probe in self.queue.split_off(self.queue.len().saturating_sub(PROBES_PER_TICK)) {
            self.send(probe, now);
        }
    }

    /// Returns whether the frame should be answered.
    pub(super) fn hear(&mut self, heard: Heard, at: Endpoint, host: HostId) -> bool {
        self.isolation.judge(heard, (at.guest, at.network, host), Moment::now());
        let (Some(stamp), Some(service)) = (heard.stamp, heard.service) else { return false };
        if service == Service::Udp(STREAM_PORT) {
            return self.steady.receive((heard.from, at.guest), stamp.sent) % ANSWERED == 1;
        }
        let last = self.passed.entry(Passage { from: heard.from, to: at.guest, service });
        last.and_modify(|last| *last = stamp.sent.max(*last)).or_insert(stamp.sent);
        service != Service::Broadcast
    }

    pub(super) fn begin_survey(&mut self) {
        self.queue.clear();
        self.passed.clear();
        (self.survey_start, self.sweeps_since_survey) = (Moment::now(), 0);
    }

    pub(super) fn is_survey_sent(&self) -> bool {
        self.sweeps_since_survey > 1
    }

    pub(super) fn survey(&self) -> (BTreeSet<Passage>, BTreeSet<Passage>) {
        let passages = |probe| match probe {
            Probe::Broadcast(from) => (self.speakers.keys().filter(|&&to| to != from))
                .map(|&to| Passage { from, to, service: Service::Broadcast })
                .collect(),
            Probe::Datagram(from, to, port) => {
                vec![Passage { from, to, service: Service::Udp(port) }]
            }
        };
        let passed = self.passed.iter().filter(|&(_, &sent)| sent >= self.survey_start);
        (self.probes().into_iter().flat_map(passages).collect(), passed.map(|it| *it.0).collect())
    }

    /// Each guest broadcasts, tries each port of each neighbour, and tries one stranger.
    fn probes(&self) -> Vec<Probe> {
        let beacons = STREAMS.map(|(from, to)| Probe::Datagram(from, to, BEACON_PORT));
        let mut probes = Vec::from(beacons);
        for (&from, speaker) in &self.speakers {
            let others = self.speakers.range(from..).skip(1).chain(self.speakers.range(..from));
            let (neighbours, strangers): (Vec<_>, Vec<_>) = (others.map(|(_, it)| it.endpoint))
                .partition(|other| other.network == speaker.endpoint.network);
            probes.push(Probe::Broadcast(from));
            for to in neighbours.iter().chain(strangers.first()) {
                probes.extend(PROBED_PORTS.map(|port| Probe::Datagram(from, to.guest, port)));
            }
        }
        probes
    }

    /// Sends nothing from or to a guest that has gone since the sweep began.
    fn send(&mut self, probe: Probe, sent: Moment) -> Option<()> {
        let (Probe::Broadcast(from) | Probe::Datagram(from, ..)) = probe;
        let Speaker { endpoint, host, wire } = self.speakers.get(&from)?;
        let stamp = Stamp { host: *host, sent };
        wire.send(&match probe {
            Probe::Broadcast(_) => frame::broadcast(*endpoint, stamp),
            Probe::Datagram(_, to, port) => {
                frame::datagram(*endpoint, self.speakers.get(&to)?.endpoint, port, stamp)
            }
        });
        self.isolation.count_sent();
        Some(())
    }
}
