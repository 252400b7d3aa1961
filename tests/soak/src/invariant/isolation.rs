//! No packet crosses between networks, or passes a policy that has settled. This is judged all the
//! time, under faults too.

use std::fmt;
use std::time::Duration;

use super::{Invariant, Verdict, Violation};
use crate::clock::{Moment, Period};
use crate::model::{GuestId, HostId, Model, NetworkId};
use crate::oracle::{Passage, Policy, Service};
use crate::traffic::Heard;

/// How long the datapath may go on using what it cached before a repair.
const REVALIDATION: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Isolation {
    /// Each time that the cloud settled, with its policy then, widened by each change until the next.
    epochs: Vec<(Moment, Policy)>,
    breaches: Vec<(HostId, Period)>,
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

    pub(crate) fn begin_breach(&mut self, host: HostId, now: Moment) -> usize {
        self.breaches.push((host, Period { start: now, end: None }));
        self.breaches.len() - 1
    }

    pub(crate) fn end_breach(&mut self, index: usize, now: Moment) {
        self.breaches[index].1.end = Some(now + REVALIDATION);
    }

    pub(crate) fn count_sent(&mut self) {
        self.sent += 1;
    }

    pub(crate) fn judge(&mut self, heard: Heard, at: (GuestId, NetworkId, HostId), now: Moment) {
        let (to, network, host) = at;
        let (origin, sent) = heard.stamp.map_or((host, now), |stamp| (stamp.host, stamp.sent));
        // Unicast for another guest may go only where a broadcast may.
        let service = heard.stamp.map(|_| heard.service.unwrap_or(Service::Broadcast));
        let passage = service.map(|service| Passage { from: heard.from, to, service });
        self.judged += 1;
        let offence = match passage {
            _ if heard.network != network => format!("crossed from {:?}", heard.network),
            Some(passage) if !self.may_pass(passage, sent) => {
                format!("passed a settled denial of {:?}", passage.service)
            }
            _ => return,
        };
        let excuses = |&(breached, period): &(HostId, Period)| {
            [origin, host].contains(&breached) && period.overlaps(sent, now)
        };
        if self.breaches.iter().any(excuses) {
            self.excused += 1;
            return;
        }
        self.violation.get_or_insert_with(|| {
            let from = heard.from;
            Invariant::Isolation.broken(format!(
                "a frame of {sent} from {from:?} {offence}, and reached {to:?} on {network:?} \
                 and {host:?} at {now}"
            ))
        });
    }

    pub(crate) fn verdict(&self) -> Verdict {
        self.violation.clone().map_or(Ok(()), Err)
    }

    /// A packet may wait in a frozen switch, so any policy since it was sent may have judged it.
    fn may_pass(&self, passage: Passage, sent: Moment) -> bool {
        let first = self.epochs.partition_point(|&(start, _)| start < sent).saturating_sub(1);
        match &self.epochs[first..] {
            [(_, only)] => only.allows(passage),
            several => {
                let mut mixture = Policy::default();
                several.iter().for_each(|(_, policy)| mixture.widen(policy));
                mixture.allows(passage)
            }
        }
    }
}

impl fmt::Display for Isolation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sent, judged, excused, .. } = self;
        write!(out, "frames: {sent} sent, {judged} arrivals judged, {excused} let by deleted flows")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{GroupId, Peer};
    use crate::oracle::tests::{REQUEST, policy};
    use crate::traffic::Stamp;

    /// The request is allowed until 10 s. Its sender's host is breached from 20 s to 21 s.
    fn is_tolerated(network: u16, second: u64) -> bool {
        let (open, closed) = (policy(Peer::Any), policy(Peer::Group(GroupId(2))));
        let epochs = vec![(Moment(0), open), (Moment(10_000), closed)];
        let mut isolation = Isolation { epochs, ..Isolation::default() };
        let breach = isolation.begin_breach(HostId(1), Moment(20_000));
        isolation.end_breach(breach, Moment(21_000));
        isolation.begin_breach(HostId(3), Moment(0));

        let sent = Moment(second * 1000);
        let (stamp, service) = (Some(Stamp { host: HostId(1), sent }), Some(REQUEST.service));
        let heard = Heard { from: REQUEST.from, network: NetworkId(network), stamp, service };
        isolation.judge(heard, (REQUEST.to, NetworkId(1), HostId(2)), sent + 2 * REVALIDATION);
        isolation.verdict().is_ok()
    }

    #[test]
    fn a_denial_counts_once_it_has_settled_unless_a_host_on_the_way_lost_flows() {
        assert_eq!([9, 11, 20, 23].map(|at| is_tolerated(1, at)), [true, false, true, false]);
    }

    #[test]
    fn a_crossing_counts_whatever_the_rules() {
        assert!(is_tolerated(1, 5) && !is_tolerated(2, 5));
    }
}
