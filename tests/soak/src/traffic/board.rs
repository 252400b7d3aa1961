//! What is sent next, and what has been heard.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;

use neutron_lab::wire::{Wire, tagged};

use super::frame::{self, End, Heard, Mac, Stamp};
use super::probes::{self, Attempt, Effect};
use crate::clock::Moment;
use crate::invariant::Verdict;
use crate::invariant::isolation::{Arrival, Isolation};
use crate::invariant::privacy::{Privacy, Stray};
use crate::invariant::readiness::Readiness;
use crate::invariant::steady::{self, Steady};
use crate::model::{Family, GuestId, HostId, Model, NetworkId, Protocol, Role, beside};
use crate::oracle::{Policy, Probe, Service, Target};
use crate::plan::fixture::STREAM_PORT;

/// At this rate a sweep takes two or three seconds.
const PROBES_PER_TICK: usize = 12;
/// One datagram of a stream in this many is answered, which keeps its connection established.
const ANSWERED: u64 = 16;
const STREAM: Service = Service::Ip(Family::V4, Protocol::Udp, STREAM_PORT);
/// Over ten minutes' worth, which is longer than any fault holds a frame.
const KEPT_ATTEMPTS: usize = 1 << 18;

/// Where a guest sends and listens.
#[derive(Clone)]
pub(super) struct Speaker {
    pub(super) guest: GuestId,
    pub(super) network: NetworkId,
    pub(super) host: HostId,
    pub(super) is_trunked: bool,
    pub(super) vlan: Option<u16>,
    pub(super) wire: Arc<Wire>,
}

impl Speaker {
    fn send(&self, frame: &[u8]) {
        match self.vlan {
            Some(vlan) => self.wire.send(&tagged(frame, vlan)),
            None => self.wire.send(frame),
        }
    }
}

#[derive(Default)]
pub(super) struct Board {
    pub(super) isolation: Isolation,
    pub(super) privacy: Privacy,
    pub(super) readiness: Readiness,
    pub(super) steady: Steady,
    pub(super) speakers: BTreeMap<GuestId, Speaker>,
    policy: Policy,
    /// What ARP has told the guest on the external network.
    neighbours: BTreeMap<Ipv4Addr, Mac>,
    /// What is left of the present sweep.
    queue: Vec<Probe>,
    attempts: VecDeque<Attempt>,
    /// The serial numbers of the oldest attempt that is kept, and of the next to be reviewed.
    oldest: u64,
    unreviewed: u64,
    survey_start: u64,
    /// The serial number after the survey's sweep, once that has been sent.
    survey_end: Option<u64>,
}

impl Board {
    pub(super) fn change(&mut self, model: &Model, disturbed: &[GuestId]) {
        self.policy = Policy::of(model);
        self.isolation.change(model);
        self.privacy.change(disturbed);
        let sweep = probes::sweep(&self.policy);
        self.readiness.change(&self.policy, &sweep, disturbed, Moment::now());
    }

    pub(super) fn settle(&mut self) {
        let (model, now) = (self.policy.model(), Moment::now());
        self.isolation.settle(model, now);
        self.privacy.settle(now);
        self.readiness.settle(now);
        self.steady.start(model);
    }

    /// Reports each violation once.
    pub(super) fn verdict(&mut self) -> Verdict {
        self.isolation.verdict()?;
        self.privacy.verdict()?;
        self.readiness.verdict()
    }

    pub(super) fn tick(&mut self) {
        let now = Moment::now();
        for (from, to) in self.steady.send(now) {
            self.send(Probe { from, target: Target::Guest(to), service: STREAM }, now);
        }
        if self.queue.is_empty() {
            self.survey_end.get_or_insert(self.next_serial());
            self.queue = probes::sweep(&self.policy);
        }
        for probe in self.queue.split_off(self.queue.len().saturating_sub(PROBES_PER_TICK)) {
            self.send(probe, now);
        }
        let due = now - steady::overdue();
        while let Some(attempt) = self.attempts.get((self.unreviewed - self.oldest) as usize)
            && attempt.sent < due
        {
            self.readiness.judge(attempt, |guest| self.speakers.get(&guest).map(|it| it.host));
            self.unreviewed += 1;
        }
        while self.attempts.len() > KEPT_ATTEMPTS {
            self.attempts.pop_front();
            self.oldest += 1;
        }
    }

    pub(super) fn hear(&mut self, heard: Heard, at: &Speaker) {
        let (hearer, now) = (at.guest, Moment::now());
        let attempt = heard.stamp.and_then(|stamp| self.attempt(stamp));
        let origin = attempt.map(|it| (it.probe, it.host, it.sent));
        let is_answer = heard.stamp.is_some_and(|stamp| stamp.is_answer);
        // A probe of a stranger goes to an address of another network.
        let addressed = heard.destination.owner().filter(|_| heard.stamp.is_none());
        let networks = heard.source.owner().into_iter().chain(addressed).map(|it| it.0);
        self.isolation.judge(Arrival {
            hearer,
            host: at.host,
            is_trunked: at.is_trunked,
            crossed_from: { networks }.find(|&network| network != at.network),
            probe: origin.filter(|_| !is_answer).map(|it| it.0),
            origin: origin.map_or((at.host, now), |(_, host, sent)| (host, sent)),
            now,
        });
        match (heard.stamp, origin) {
            (Some(stamp), Some((probe, _, sent))) => self.hear_probe(heard, stamp, probe, sent, at),
            _ => self.hear_other(heard, at, now),
        }
    }

    fn hear_probe(&mut self, heard: Heard, stamp: Stamp, probe: Probe, sent: Moment, at: &Speaker) {
        let addressee = self.policy.addressee(probe);
        let effect = match probe.target {
            Target::Guest(to) if stamp.is_answer => {
                (at.guest == probe.from).then_some(Effect::Answered(to))
            }
            Target::Guest(to) | Target::FloatingIp(to) if to != at.guest => None,
            Target::Shared if addressee != Some(at.guest) => None,
            _ => Some(Effect::Heard(at.guest, heard.mark)),
        };
        let Some(effect) = effect else {
            if let Some(to) = addressee {
                let is_direct = probe.target != Target::Shared && !self.policy.is_routed(probe);
                let what =
                    format!("{}{probe:?}", if stamp.is_answer { "the answer to " } else { "" });
                let ends = vec![probe.from, to];
                self.privacy.judge(Stray { what, ends, is_direct, sent, hearer: at.guest });
            }
            return;
        };
        self.attempts[(stamp.serial - self.oldest) as usize].effects.insert(effect);
        if !stamp.is_answer
            && self.policy.is_answered(probe)
            && (probe.service != STREAM
                || self.steady.receive((probe.from, at.guest), sent) % ANSWERED == 1)
        {
            let back = Probe { from: at.guest, target: Target::Guest(probe.from), ..probe };
            let answer = self.frame(back, Stamp { is_answer: true, ..stamp });
            answer.inspect(|frame| at.send(frame));
        }
    }

    fn hear_other(&mut self, heard: Heard, at: &Speaker, now: Moment) {
        let model = self.policy.model();
        if let Some((_, to)) = heard.destination.owner()
            && to != at.guest
            && model.guests.get(&to).is_some_and(|guest| guest.is_enabled)
        {
            let what = format!("a frame from {} to {to:?}", heard.source.text());
            let stray =
                Stray { what, ends: vec![to], is_direct: false, sent: now, hearer: at.guest };
            self.privacy.judge(stray);
        }
        if let (Some((sender, wanted)), Some(guest)) = (heard.arp, model.guests.get(&at.guest)) {
            if wanted == Some(guest.ip) {
                at.send(&frame::is_at(End::of(at.guest, guest), sender));
            }
            if model.role(guest) == Role::External {
                self.neighbours.insert(sender.ip, sender.mac);
            }
        }
    }

    pub(super) fn begin_survey(&mut self) {
        self.queue = probes::sweep(&self.policy);
        (self.survey_start, self.survey_end) = (self.next_serial(), None);
    }

    pub(super) fn is_survey_sent(&self) -> bool {
        self.survey_end.is_some()
    }

    /// What came of each probe of the survey's sweep.
    pub(super) fn survey(&self) -> BTreeMap<Probe, BTreeSet<Effect>> {
        let serials = self.survey_start..self.survey_end.unwrap_or(self.survey_start);
        let attempts =
            serials.filter_map(|serial| self.attempt(Stamp { serial, is_answer: false }));
        let mut found = BTreeMap::from_iter(attempts.map(|it| (it.probe, it.effects.clone())));
        let of_probe = |probe| (probe, found.remove(&probe).unwrap_or_default());
        probes::sweep(&self.policy).into_iter().map(of_probe).collect()
    }

    fn attempt(&self, stamp: Stamp) -> Option<&Attempt> {
        self.attempts.get(stamp.serial.checked_sub(self.oldest)? as usize)
    }

    fn next_serial(&self) -> u64 {
        self.oldest + self.attempts.len() as u64
    }

    /// Sends nothing from or to a guest that has gone since the sweep began.
    fn send(&mut self, probe: Probe, sent: Moment) -> Option<()> {
        let (speaker, guests) = (self.speakers.get(&probe.from)?, &self.policy.model().guests);
        if let Target::FloatingIp(to) = probe.target {
            let from = End::of(probe.from, guests.get(&probe.from)?);
            speaker.send(&frame::who_has(from, guests.get(&to)?.floating_ip()));
        }
        speaker.send(&self.frame(probe, Stamp { serial: self.next_serial(), is_answer: false })?);
        self.attempts.push_back(Attempt { probe, host: speaker.host, sent, effects: [].into() });
        self.isolation.count_sent();
        Some(())
    }

    fn frame(&self, probe: Probe, stamp: Stamp) -> Option<Vec<u8>> {
        let guests = &self.policy.model().guests;
        let guest = guests.get(&probe.from)?;
        let from = End::of(probe.from, guest);
        let to = match probe.target {
            Target::Everyone => End::EVERYONE,
            Target::Shared => End::shared(guest),
            Target::Guest(to) if self.policy.is_routed(probe) => {
                End { mac: Mac::gateway(guest.network), ip: guests.get(&to)?.ip }
            }
            Target::Guest(to) => End::of(to, guests.get(&to)?),
            Target::FloatingIp(to) => {
                let ip = guests.get(&to)?.floating_ip();
                End { mac: *self.neighbours.get(&ip)?, ip }
            }
        };
        Some(match probe.service {
            Service::Arp => frame::announcement(from, stamp),
            Service::Claim => frame::announcement(End::shared(guest), stamp),
            Service::Forgery => frame::announcement(End { ip: beside(from.ip, 99), ..from }, stamp),
            Service::Ip(family, protocol, port) => {
                frame::packet([from, to], (family, protocol, port), stamp)
            }
        })
    }
}
