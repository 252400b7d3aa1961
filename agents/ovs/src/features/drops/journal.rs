//! What is known of each port's drops. Pure, and bounded: a port has room for its own alone.

use std::collections::{BTreeMap, VecDeque};

use agent_pipeline::firewall::drops::Cause;
use jiff::{SignedDuration, Timestamp};
use net_support::Gather;
use neutron_types::PortId;

use crate::features::headers::Summary;

/// The samples that are kept for each cause of each port.
const KEPT: usize = 5;
/// The samples, of all ports, that wait for a follower's next question.
const RECENT: usize = 256;
/// The ports that are remembered although they are dead or have left.
const MAX_ABSENT: usize = 256;
/// A sample brings a reading of the counters well within this time.
const READING_DELAY: SignedDuration = SignedDuration::from_mins(2);

/// One port's drops for one cause.
pub(super) type Stream = (PortId, Cause);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Sample {
    pub(super) time: Timestamp,
    pub(super) headers: Summary,
}

#[derive(Debug, Default)]
pub(super) struct Entry {
    counted: u64,
    sampled: u64,
    /// It is unknown if all were dropped before the agent started.
    pub(super) last_seen: Option<Timestamp>,
    /// The oldest comes first.
    pub(super) samples: VecDeque<Sample>,
}

impl Entry {
    /// A counter lags behind its samples, and may go before it is read.
    pub(super) fn packets(&self) -> u64 {
        self.counted.max(self.sampled)
    }
}

#[derive(Debug, Default)]
pub(super) struct Journal {
    pub(super) entries: BTreeMap<Stream, Entry>,
    recent: VecDeque<(Stream, Sample)>,
    /// How many samples there have been.
    pub(super) cursor: u64,
}

impl Journal {
    pub(super) fn sample(&mut self, stream: Stream, sample: Sample) {
        let entry = self.entries.entry(stream).or_default();
        (entry.sampled, entry.last_seen) = (entry.sampled + 1, Some(sample.time));
        push(&mut entry.samples, KEPT, sample);
        push(&mut self.recent, RECENT, (stream, sample));
        self.cursor += 1;
    }

    /// Adds packets that a reading at `time` has found. An earlier agent's have no time.
    pub(super) fn count(&mut self, stream: Stream, packets: u64, time: Option<Timestamp>) {
        let entry = self.entries.entry(stream).or_default();
        entry.counted = entry.counted.saturating_add(packets);
        let is_dated = |now: Timestamp| {
            entry.samples.back().is_some_and(|last| now.duration_since(last.time) < READING_DELAY)
        };
        if time.is_some_and(|now| !is_dated(now)) {
            entry.last_seen = time;
        }
    }

    /// How many samples after `cursor` are gone, and the rest.
    pub(super) fn after(&self, cursor: u64) -> (u64, impl Iterator<Item = &(Stream, Sample)>) {
        let oldest = self.cursor - self.recent.len() as u64;
        let known = cursor.saturating_sub(oldest).try_into().unwrap_or(usize::MAX);
        (oldest.saturating_sub(cursor), self.recent.iter().skip(known))
    }

    /// Forgets the absent ports that have been quiet longest, if there are too many.
    pub(super) fn prune(&mut self, is_present: impl Fn(PortId) -> bool) {
        let mut absent = BTreeMap::new();
        for (&(port, _), entry) in self.entries.iter().filter(|((port, _), _)| !is_present(*port)) {
            let last_seen = absent.entry(port).or_default();
            *last_seen = entry.last_seen.max(*last_seen);
        }
        let mut absent = Vec::from_iter(absent);
        absent.sort_by_key(|&(_, last_seen)| last_seen);
        absent.truncate(absent.len().saturating_sub(MAX_ABSENT));
        let forgotten = absent.into_iter().gather::<BTreeMap<_, _>>();
        self.entries.retain(|(port, _), _| !forgotten.contains_key(port));
    }
}

fn push<T>(ring: &mut VecDeque<T>, size: usize, item: T) {
    if ring.len() == size {
        ring.pop_front();
    }
    ring.reserve_exact(1);
    ring.push_back(item);
}

#[cfg(test)]
pub(super) mod tests {
    use agent_pipeline::firewall::Direction;
    use agent_pipeline::firewall::drops::Reason;

    use super::*;
    use crate::features::headers::Headers;

    pub(in crate::features::drops) fn stream(port: u128) -> Stream {
        (PortId::from_u128(port), (Direction::Ingress, Reason::NoRule))
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn sample(second: i64) -> Sample {
        Sample { time: at(second), headers: Headers::read(&[0; 14]).unwrap().summary }
    }

    #[test]
    fn a_flood_displaces_only_its_own_samples() {
        let mut journal = Journal::default();
        journal.sample(stream(1), sample(0));
        (1..=1000).for_each(|second| journal.sample(stream(2), sample(second)));
        assert_eq!(journal.entries[&stream(1)].samples, [sample(0)]);
        assert_eq!(journal.entries[&stream(2)].samples, [996, 997, 998, 999, 1000].map(sample));
        let follow = |cursor| {
            let (missed, rest) = journal.after(cursor);
            (missed, rest.count())
        };
        assert_eq!([1, 999, 1001].map(follow), [(744, RECENT), (0, 2), (0, 0)]);
    }

    #[test]
    fn a_reading_dates_only_what_no_sample_does() {
        let mut journal = Journal::default();
        let mut count = |packets, time| {
            journal.count(stream(1), packets, time);
            let entry = &journal.entries[&stream(1)];
            let outcome = (entry.packets(), entry.last_seen);
            journal.sample(stream(1), sample(100));
            outcome
        };
        assert_eq!(count(7, None), (7, None));
        assert_eq!(count(3, Some(at(130))), (10, Some(at(100))));
        assert_eq!(count(1, Some(at(900))), (11, Some(at(900))));
    }

    #[test]
    fn ports_that_come_and_go_displace_no_port_that_stays() {
        let mut journal = Journal::default();
        (0..1000).for_each(|port| journal.sample(stream(port), sample(port as i64)));
        journal.prune(|port| port == stream(0).0);
        let kept = [0].into_iter().chain(1000 - MAX_ABSENT as u128..1000).map(stream);
        assert!(journal.entries.keys().copied().eq(kept));
    }
}
