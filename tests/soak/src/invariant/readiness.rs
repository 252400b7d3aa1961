//! Whenever the OVS agents at both ends of a probe say that they are ready, the probe fares as the
//! model says. This is judged all the time.
//!
//! A change takes a while to arrive, so its probes get some grace. Those that nothing has changed
//! since the cloud settled get next to none, however a host has just been restarted or repaired.
//!
//! A frozen switch, a cut cable and lost pushes are excused, since they give the agent no sign.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use neutron_lab::stretched;

use super::{Invariant, Verdict, Violation};
use crate::clock::{Moment, Period};
use crate::model::{GuestId, HostId};
use crate::oracle::{Policy, Probe, Target};
use crate::traffic::{Attempt, Effect, effects};

/// It outlasts the time that an agent takes to notice a silent server, and its longest back-off.
const GRACE: Duration = Duration::from_secs(45);
/// More than one sweep, since the userspace datapath loses a packet now and then.
const MOMENTARY: Duration = Duration::from_secs(3);

struct Expectation {
    effects: BTreeSet<Effect>,
    since: Moment,
    is_settled: bool,
    /// The first of an unbroken run of attempts that went wrong between ready hosts.
    wrong_since: Option<Moment>,
}

#[derive(Default)]
pub(crate) struct Readiness {
    /// The first and the last of each host's present run of good answers.
    ready: BTreeMap<HostId, (Moment, Moment)>,
    /// The times in which a host has a fault that its agent cannot see at once.
    blind: Vec<(HostId, Period)>,
    expectations: BTreeMap<Probe, Expectation>,
    violation: Option<Violation>,
    judged: u64,
    /// The longest that ready hosts have been wrong about a probe, in milliseconds.
    worst: u64,
}

impl Readiness {
    pub(crate) fn record(&mut self, host: HostId, is_ready: bool, now: Moment) {
        match is_ready {
            true => self.ready.entry(host).or_insert((now, now)).1 = now,
            false => drop(self.ready.remove(&host)),
        }
    }

    pub(crate) fn begin_blindness(&mut self, host: HostId, now: Moment) -> usize {
        self.blind.push((host, Period { start: now - MOMENTARY, end: None }));
        self.blind.len() - 1
    }

    pub(crate) fn end_blindness(&mut self, index: usize, now: Moment) {
        self.blind[index].1.end = Some(now);
    }

    /// Leaves out the probes that depend on a router, or on a third host.
    pub(crate) fn change(
        &mut self,
        policy: &Policy,
        sweep: &[Probe],
        disturbed: &[GuestId],
        now: Moment,
    ) {
        let mut old = std::mem::take(&mut self.expectations);
        for &probe in sweep {
            if matches!(probe.target, Target::Shared | Target::FloatingIp(_))
                || policy.is_routed(probe)
            {
                continue;
            }
            let effects = effects(policy, probe);
            let mut guests = effects.iter().map(|effect| effect.guest()).chain([probe.from]);
            let is_disturbed = guests.any(|guest| disturbed.contains(&guest));
            let kept = old.remove(&probe).filter(|it| it.effects == effects && !is_disturbed);
            let fresh = Expectation { effects, since: now, is_settled: false, wrong_since: None };
            self.expectations.insert(probe, kept.unwrap_or(fresh));
        }
    }

    pub(crate) fn settle(&mut self, now: Moment) {
        for it in self.expectations.values_mut() {
            (it.since, it.is_settled, it.wrong_since) = (now, true, None);
        }
    }

    /// `host_of` says where a guest runs, unless it is between hosts.
    pub(crate) fn judge(&mut self, attempt: &Attempt, host_of: impl Fn(GuestId) -> Option<HostId>) {
        let Attempt { probe, host, sent, ref effects } = *attempt;
        let Some(wanted) = self.expectations.get_mut(&probe).filter(|it| it.since < sent) else {
            return;
        };
        let vouches = |host| {
            self.ready.get(&host).is_some_and(|&(first, last)| first < sent && sent < last)
                && !self.blind.iter().any(|(it, time)| *it == host && time.overlaps(sent, sent))
        };
        let wrong = wanted.effects.symmetric_difference(effects);
        let blamed = wrong.filter(|it| vouches(host) && host_of(it.guest()).is_some_and(vouches));
        self.judged += u64::from(vouches(host));
        if blamed.count() == 0 {
            wanted.wrong_since = None;
            return;
        }
        let since = *wanted.wrong_since.get_or_insert(sent);
        self.worst = self.worst.max(sent.0 - since.0);
        if sent > since + stretched(if wanted.is_settled { MOMENTARY } else { GRACE }) {
            self.violation.get_or_insert(Invariant::Readiness.broken(format!(
                "from {since} to {sent}, between ready hosts, {probe:?} from {host:?} had the \
                 effects {effects:?}, not {:?}",
                wanted.effects
            )));
            wanted.wrong_since = None;
        }
    }

    pub(crate) fn verdict(&mut self) -> Verdict {
        self.violation.take().map_or(Ok(()), Err)
    }
}

impl fmt::Display for Readiness {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (judged, worst) = (self.judged, Duration::from_millis(self.worst));
        write!(out, "readiness: {judged} probes from ready hosts, none wrong for over {worst:.1?}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Peer;
    use crate::oracle::tests::{REQUEST, policy};

    /// An allowed probe is lost at 10 s and again at `until`. Its hosts have been ready since 1 s.
    fn is_tolerated(until: u64, meanwhile: impl FnOnce(&mut Readiness)) -> bool {
        let (mut readiness, hosts) = (Readiness::default(), [HostId(1), HostId(2)]);
        readiness.change(&policy(Peer::Any), &[REQUEST], &[], Moment(0));
        readiness.settle(Moment(0));
        hosts.into_iter().for_each(|host| readiness.record(host, true, Moment(1000)));
        meanwhile(&mut readiness);
        hosts.into_iter().for_each(|host| readiness.record(host, true, Moment(99_000)));
        for sent in [10, until].map(|second| Moment(second * 1000)) {
            let attempt = Attempt { probe: REQUEST, host: hosts[0], sent, effects: [].into() };
            readiness.judge(&attempt, |_| Some(hosts[1]));
        }
        readiness.verdict().is_ok()
    }

    #[test]
    fn only_a_change_gets_grace() {
        assert!(is_tolerated(12, |_| {}) && !is_tolerated(14, |_| {}));
        let change = |guest| {
            move |it: &mut Readiness| {
                it.change(&policy(Peer::Any), &[REQUEST], &[GuestId(guest)], Moment(5000));
            }
        };
        assert!(is_tolerated(50, change(2)) && !is_tolerated(60, change(2)));
        assert!(!is_tolerated(14, change(3)));
    }

    #[test]
    fn a_host_on_the_way_that_is_unready_or_blind_promises_nothing() {
        let unready = |host| is_tolerated(60, |it| it.record(HostId(host), false, Moment(2000)));
        let blind = |host| is_tolerated(60, |it| _ = it.begin_blindness(HostId(host), Moment(0)));
        assert_eq!([[1, 2, 3].map(unready), [1, 2, 3].map(blind)], [[true, true, false]; 2]);
    }
}
