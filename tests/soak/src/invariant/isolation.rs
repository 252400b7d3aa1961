//! No packet crosses between networks, or passes a policy that has settled. This is judged all the
//! time, under faults too.
//!
//! A host is excused for as long as it has a `Lapse`, and for `REVALIDATION` after that.

use std::fmt;
use std::time::Duration;

use neutron_lab::stretched;

use super::{Invariant, Verdict, Violation};
use crate::clock::{Moment, Period};
use crate::model::{GuestId, HostId, Model, NetworkId};
use crate::oracle::{Policy, Probe};

/// How long the datapath may go on using what it cached before a repair.
const REVALIDATION: Duration = Duration::from_secs(1);

/// What a host may let through, for a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lapse {
    /// The run has deleted its flows.
    Anything,
    /// It runs upstream's agent, which lets some frames past the rules but keeps networks apart,
    /// except that it adds a trunk's patch ports with no tag. Those hear every network for a while.
    WithinNetworks,
}

/// A frame that a guest has heard.
pub(crate) struct Arrival {
    pub(crate) hearer: GuestId,
    pub(crate) host: HostId,
    /// Whether the hearer is a trunk's parent or subport.
    pub(crate) is_trunked: bool,
    /// The other network that one of its MAC addresses belongs to.
    pub(crate) crossed_from: Option<NetworkId>,
    pub(crate) probe: Option<Probe>,
    /// Where and when it was sent, as far as that is known.
    pub(crate) origin: (HostId, Moment),
    pub(crate) now: Moment,
}

#[derive(Default)]
pub(crate) struct Isolation {
    /// Each time that the cloud settled, with its policy then, widened by each change until the next.
    epochs: Vec<(Moment, Policy)>,
    breaches: Vec<(HostId, Lapse, Period)>,
    violation: Option<Violation>,
    sent: u64,
    judged: u64,
    excused: u64,
}

impl Isolation {
    pub(crate) fn change(&mut self, model: &Model) {
        match self.epochs.last_mut() {
            Some((_, policy)) => policy.widen(&Policy::of(model)),
            None => self.settle(model, Moment::default()),
        }
    }

    pub(crate) fn settle(&mut self, model: &Model, now: Moment) {
        self.epochs.push((now, Policy::of(model)));
    }

    pub(crate) fn begin_breach(&mut self, host: HostId, lapse: Lapse, now: Moment) -> usize {
        self.breaches.push((host, lapse, Period { start: now, end: None }));
        self.breaches.len() - 1
    }

    pub(crate) fn end_breach(&mut self, index: usize, now: Moment) {
        self.breaches[index].2.end = Some(now + stretched(REVALIDATION));
    }

    pub(crate) fn count_sent(&mut self) {
        self.sent += 1;
    }

    pub(crate) fn judge(&mut self, arrival: Arrival) {
        let Arrival { hearer, host, is_trunked, crossed_from, probe, origin: (origin, sent), now } =
            arrival;
        self.judged += 1;
        let offence = match (crossed_from, probe) {
            (Some(network), _) => format!("crossed from {network:?}"),
            (_, Some(probe)) if !self.may_hear(probe, hearer, sent) => {
                "passed a settled denial".into()
            }
            _ => return,
        };
        let excuses = |&(breached, lapse, period): &(HostId, Lapse, Period)| {
            let may_cross = lapse == Lapse::Anything || (is_trunked && breached == host);
            [origin, host].contains(&breached)
                && period.overlaps(sent, now)
                && (may_cross || crossed_from.is_none())
        };
        if self.breaches.iter().any(excuses) {
            self.excused += 1;
            return;
        }
        self.violation.get_or_insert_with(|| {
            Invariant::Isolation.broken(format!(
                "a frame of {sent} from {origin:?} {offence}, and reached {hearer:?} on {host:?} \
                 at {now}: {probe:?}"
            ))
        });
    }

    pub(crate) fn verdict(&mut self) -> Verdict {
        self.violation.take().map_or(Ok(()), Err)
    }

    /// A packet may wait in a frozen switch, so any policy since it was sent may have judged it.
    fn may_hear(&self, probe: Probe, hearer: GuestId, sent: Moment) -> bool {
        let first = self.epochs.partition_point(|&(start, _)| start < sent).saturating_sub(1);
        match &self.epochs[first..] {
            [(_, only)] => only.may_hear(probe, hearer),
            several => {
                let mut mixture = Policy::default();
                several.iter().for_each(|(_, policy)| mixture.widen(policy));
                mixture.may_hear(probe, hearer)
            }
        }
    }
}

impl fmt::Display for Isolation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sent, judged, excused, .. } = self;
        write!(
            out,
            "frames: {sent} sent, {judged} arrivals judged, {excused} let by deleted flows or upstream's agent"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{GroupId, Peer};
    use crate::oracle::tests::{REQUEST, SERVER, policy};

    /// The request is allowed until 10 s. Its sender's host is breached from 20 s to 21 s.
    fn is_tolerated(crossed_from: Option<NetworkId>, second: u64, lapse: Lapse) -> bool {
        let (open, closed) = (policy(Peer::Any), policy(Peer::Group(GroupId(2))));
        let epochs = vec![(Moment(0), open), (Moment(10_000), closed)];
        let mut isolation = Isolation { epochs, ..Isolation::default() };
        let breach = isolation.begin_breach(HostId(1), lapse, Moment(20_000));
        isolation.end_breach(breach, Moment(21_000));
        isolation.begin_breach(HostId(3), Lapse::Anything, Moment(0));

        let sent = Moment(second * 1000);
        let (origin, now) = ((HostId(1), sent), sent + 2 * REVALIDATION);
        let (hearer, host, probe) = (SERVER, HostId(2), Some(REQUEST));
        isolation.judge(Arrival {
            hearer,
            host,
            is_trunked: false,
            crossed_from,
            probe,
            origin,
            now,
        });
        isolation.verdict().is_ok()
    }

    #[test]
    fn a_denial_counts_once_it_has_settled_unless_a_host_on_the_way_lost_flows() {
        assert_eq!(
            [9, 11, 20, 23].map(|at| is_tolerated(None, at, Lapse::WithinNetworks)),
            [true, false, true, false]
        );
    }

    #[test]
    fn a_crossing_counts_whatever_the_rules() {
        let crosses = |second, lapse| is_tolerated(Some(NetworkId(2)), second, lapse);
        assert!(!crosses(5, Lapse::Anything) && !crosses(20, Lapse::WithinNetworks));
        assert!(crosses(20, Lapse::Anything));
    }

    #[test]
    fn under_upstreams_agent_only_that_hosts_trunks_may_hear_another_network() {
        let is_excused = |(host, is_trunked)| {
            let mut isolation = Isolation::default();
            isolation.begin_breach(HostId(1), Lapse::WithinNetworks, Moment(0));
            let (origin, now, crossed_from) =
                ((HostId(1), Moment(5)), Moment(6), Some(NetworkId(2)));
            let (hearer, host, probe) = (SERVER, HostId(host), None);
            isolation.judge(Arrival { hearer, host, is_trunked, crossed_from, probe, origin, now });
            isolation.verdict().is_ok()
        };
        assert_eq!([(1, true), (1, false), (2, true)].map(is_excused), [true, false, false]);
    }
}
