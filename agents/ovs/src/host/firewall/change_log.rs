//! The log of changes to the policy in force: what changed, at which revision, and for which ports.
//!
//! What the firewall first learns is no change, so a start and a plug log nothing here. Each topic
//! has its share of one rate, so a busy group hides no other's changes, nor its members its rules'.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use agent_pipeline::firewall::log::RateLimit;
use agent_pipeline::firewall::{AddressPair, FilteredPort, Member, Remote, Rule};
use ipnet::IpNet;
use net_support::Gather;
use neutron_types::{PortId, SecurityGroupId};
use tracing::info;

use crate::shares::Shares;

/// Lines a second for all topics together, and lines at once for each.
const LIMIT: RateLimit = RateLimit { rate: 10, burst: 20 };
/// How long changes that got no line are counted before a line says how many they were.
const SUMMARY_DELAY: Duration = Duration::from_secs(5);
/// The most ports or addresses in one list.
const MAX_LISTED: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Rules(SecurityGroupId),
    Members(Remote),
    Port(PortId),
}

impl Display for Topic {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rules(id) => write!(out, "rules of group {id}"),
            Self::Members(remote) => write!(out, "members of {remote}"),
            Self::Port(id) => write!(out, "port {id}"),
        }
    }
}

#[derive(Debug)]
pub(super) struct ChangeLog {
    shares: Shares<Topic>,
    /// The lines that wait for the list of their ports.
    lines: Vec<(Topic, String)>,
    left_out: BTreeMap<Topic, u64>,
    summary_due: Option<Instant>,
}

impl Default for ChangeLog {
    fn default() -> Self {
        let shares = Shares::new(LIMIT);
        Self { shares, lines: Vec::new(), left_out: BTreeMap::new(), summary_due: None }
    }
}

impl ChangeLog {
    pub(super) fn set_time(&mut self, now: Instant) {
        self.shares.refill(now);
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.summary_due
    }

    /// Both lists are in ascending order. The server pushes a rule without its group, so such a
    /// change is known only to come after the group's last `revision`.
    pub(super) fn rules(&mut self, id: SecurityGroupId, old: &[Rule], new: &[Rule], at: Revision) {
        for (what, these, others) in [("added", new, old), ("removed", old, new)] {
            for rule in these.iter().filter(|rule| others.binary_search(rule).is_err()) {
                self.note(Topic::Rules(id), || format!("{what} rule {} ({rule}){at}", rule.id()));
            }
        }
    }

    pub(super) fn statefulness(&mut self, id: SecurityGroupId, is_now: Option<bool>, at: Revision) {
        let state =
            is_now.map_or("deleted", |it| if it { "now stateful" } else { "now stateless" });
        self.note(Topic::Rules(id), || format!("the group is {state}{at}"));
    }

    pub(super) fn member(
        &mut self,
        (group, port): (SecurityGroupId, PortId),
        [old, new]: [Option<&Member>; 2],
        at: Revision,
    ) {
        let (what, member) = match (old, new) {
            (None, Some(new)) => ("joined with", new),
            (Some(old), None) => ("left with", old),
            (Some(old), Some(new)) if old != new => ("now has", new),
            _ => return,
        };
        let line = || format!("port {port} {what} {}{at}", list(member.networks()));
        self.note(Topic::Members(Remote::Group(group)), line);
    }

    pub(super) fn prefixes(&mut self, of: Remote, [old, new]: [BTreeSet<IpNet>; 2], at: Revision) {
        if let Some(changes) = differences("", &old, &new) {
            self.note(Topic::Members(of), || format!("{changes}{at}"));
        }
    }

    pub(super) fn port(
        &mut self,
        id: PortId,
        old: &FilteredPort,
        new: &FilteredPort,
        at: Revision,
    ) {
        if old == new {
            return;
        }
        let ips = |port: &FilteredPort| port.fixed_ips.iter().copied().gather::<BTreeSet<_>>();
        let pair = |it: &AddressPair| format!("{} at {}", it.network(), it.mac());
        let pairs =
            |port: &FilteredPort| port.address_pairs.iter().map(pair).gather::<BTreeSet<_>>();
        let security =
            |port: &FilteredPort| if port.port_security && !port.trusted { "on" } else { "off" };
        let changes = [
            (security(old) != security(new)).then(|| format!("port security is {}", security(new))),
            differences("group ", &old.groups, &new.groups),
            differences("address ", &ips(old), &ips(new)),
            (old.mac != new.mac).then(|| format!("its MAC address is {}", new.mac)),
            differences("pair ", &pairs(old), &pairs(new)),
        ];
        for change in changes.into_iter().flatten() {
            self.note(Topic::Port(id), || format!("{change}{at}"));
        }
    }

    /// Logs what has been noted. `concerned` gives the ports on this host that a topic bears on.
    pub(super) fn write(&mut self, now: Instant, concerned: impl Fn(Topic) -> Vec<PortId>) {
        self.take_lines(now, concerned).iter().for_each(|line| info!("policy: {line}"));
    }

    fn take_lines(
        &mut self,
        now: Instant,
        concerned: impl Fn(Topic) -> Vec<PortId>,
    ) -> Vec<String> {
        if self.summary_due.take_if(|due| *due <= now).is_some() {
            let summary = |(topic, count)| (topic, format!("{count} more changes were not logged"));
            self.lines.extend(std::mem::take(&mut self.left_out).into_iter().map(summary));
        } else if !self.left_out.is_empty() {
            self.summary_due.get_or_insert(now + SUMMARY_DELAY);
        }
        let line = |(topic, change)| match (topic, concerned(topic)) {
            (Topic::Port(_), _) => Some(format!("{topic}: {change}")),
            (_, ports) if ports.is_empty() => None,
            (_, ports) => Some(format!("{topic}: {change}, for ports {}", list(ports.iter()))),
        };
        std::mem::take(&mut self.lines).into_iter().filter_map(line).collect()
    }

    fn note(&mut self, topic: Topic, change: impl FnOnce() -> String) {
        match self.shares.take(topic) {
            true => self.lines.push((topic, change())),
            false => *self.left_out.entry(topic).or_default() += 1,
        }
    }
}

/// Where a change stands in its resource's history.
#[derive(Debug, Clone, Copy)]
pub(super) enum Revision {
    At(u64),
    After(u64),
    /// The resource has been deleted.
    None,
}

impl From<Option<u64>> for Revision {
    fn from(revision: Option<u64>) -> Self {
        revision.map_or(Self::None, Self::At)
    }
}

impl Display for Revision {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(revision) => write!(out, " at revision {revision}"),
            Self::After(revision) => write!(out, " after revision {revision}"),
            Self::None => Ok(()),
        }
    }
}

fn differences<T: Ord + Display>(
    kind: &str,
    old: &BTreeSet<T>,
    new: &BTreeSet<T>,
) -> Option<String> {
    let parts = [("added", new, old), ("removed", old, new)].map(|(what, these, others)| {
        let items = Vec::from_iter(these.difference(others));
        (!items.is_empty()).then(|| format!("{what} {kind}{}", list(items.iter())))
    });
    parts.into_iter().flatten().reduce(|first, second| format!("{first}; {second}"))
}

fn list(items: impl ExactSizeIterator<Item: Display>) -> String {
    let count = items.len();
    let listed = Vec::from_iter(items.take(MAX_LISTED).map(|item| item.to_string())).join(" ");
    match count {
        0 => "no address".into(),
        1..=MAX_LISTED => listed,
        _ => format!("{listed} and {} more", count - MAX_LISTED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_group_takes_a_few_short_lines_and_hides_no_other_change() {
        let (mut log, now) = (ChangeLog::default(), Instant::now());
        let group = SecurityGroupId::from_u128(1);
        let member = Member::new((0..=255).map(|n| [10, 0, 0, n].into()), []);
        for port in (0..50_000).map(PortId::from_u128) {
            log.member((group, port), [None, Some(&member)], Revision::At(3));
            log.member((group, port), [Some(&member); 2], Revision::At(4));
        }
        log.statefulness(group, Some(false), Revision::At(9));
        let concerned = |_| (0..200).map(PortId::from_u128).collect();

        let lines = log.take_lines(now, concerned);
        assert_eq!(lines.len(), LIMIT.burst as usize + 1);
        assert!(lines.iter().all(|line| line.len() < 700 && line.ends_with(" and 190 more")));
        assert!(lines[0].contains("10.0.0.9/32 and 246 more at revision 3, for ports "));
        assert!(lines[20].contains("the group is now stateless at revision 9"));

        let summary = log.take_lines(log.next_deadline().unwrap(), concerned);
        assert!(matches!(&summary[..], [line] if line.contains(": 49980 more changes")));
        assert_eq!(log.next_deadline(), None);
    }
}
