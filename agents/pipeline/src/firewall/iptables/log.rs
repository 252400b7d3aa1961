//! The rules that count a port's drops, and report its verdicts through NFLOG.
//!
//! Each outcome has a chain, which the port's rules go to in place of their verdict. It stays as
//! it is while they change, and so keeps its token buckets and its counters.

use std::collections::BTreeMap;

use neutron_types::PortId;

use super::bpf;
use super::names::{Device, Outcome};
use crate::firewall::drops::{Cause, Reason, SAMPLING};
use crate::firewall::log::{Event, Events, RateLimit, Report};
use crate::firewall::{Direction, FilteredPort, Policy};

/// The NFLOG group of the packets that are logged.
pub const GROUP: u16 = 6633;
/// The NFLOG group of the samples of drops.
pub const SAMPLE_GROUP: u16 = 6634;

/// iptables keeps the time between packets in these parts of a second. Only a rate that divides
/// this number is listed as it was written.
const TICKS: u32 = 10_000;
const MAX_BURST: u32 = 10_000;

const INGRESS: &str = "-m physdev ! --physdev-in";
const INVALID: &str = "-m conntrack --ctstate INVALID ";

/// The ends of one port's rules.
pub(super) struct Verdicts {
    pub(super) id: PortId,
    logged: Events,
    is_sampled: bool,
}

impl Verdicts {
    pub(super) fn new(policy: &Policy, id: PortId, port: &FilteredPort, is_silent: bool) -> Self {
        let is_logged = policy.settings().logging.is_some() && !is_silent;
        let logged = port.logged.iter().filter(|_| is_logged).collect();
        Self { id, logged, is_sampled: policy.settings().samples_drops && !is_silent }
    }

    /// Passes a packet that a rule allows. The end of a chain that was entered by `-g` returns from
    /// the chain before it.
    pub(super) fn grant(&self) -> String {
        match self.logged.contains(Event::Accept) {
            true => format!("-g {}", self.chain(Outcome::Accepted)),
            false => "-j RETURN".into(),
        }
    }

    pub(super) fn chain(&self, outcome: Outcome) -> String {
        Device::of_port(self.id).outcome_chain(outcome)
    }

    pub(super) fn chains(&self, policy: &Policy, is_stateful: bool) -> Vec<(String, Vec<String>)> {
        let [ingress, egress] = Direction::BOTH.map(|direction| self.side(direction));
        let count = |matches: &str, (direction, reason), target| {
            let report = Report { event: Event::Drop, direction, reason: Some(reason) };
            let sample =
                self.is_sampled.then(|| self.nflog(matches, report, SAMPLING, SAMPLE_GROUP));
            let reports = self.log(policy, matches, report).into_iter().chain(sample);
            reports.chain([format!("{matches}-j {target}")])
        };
        let sent = |reason| count("", (Direction::Egress, reason), "DROP");

        // A neighbour's flood was addressed to no one, and would crowd out the port's own samples.
        let mut denied = vec![format!("{ingress}{}-j DROP", bpf::to_group())];
        let mut cut = Vec::new();
        let sides = Direction::BOTH.into_iter().zip([&ingress, &egress]);
        for (direction, side) in sides.clone().filter(|_| is_stateful) {
            denied.extend(count(&format!("{side}{INVALID}"), (direction, Reason::Invalid), "DROP"));
            cut.extend(count(side, (direction, Reason::Revoked), "RETURN"));
        }
        denied.extend(count(&ingress, (Direction::Ingress, Reason::NoRule), "DROP"));
        denied.extend(sent(Reason::NoRule));

        let mut accepted = Vec::new();
        if self.logged.contains(Event::Accept) {
            let known = "-m conntrack --ctstate RELATED,ESTABLISHED -j RETURN";
            accepted.extend(is_stateful.then(|| known.into()));
            accepted.extend(sides.filter_map(|(direction, side)| {
                self.log(policy, side, Report { event: Event::Accept, direction, reason: None })
            }));
            accepted.push("-j RETURN".into());
        }
        let chains = [
            (Outcome::Accepted, accepted),
            (Outcome::Denied, denied),
            (Outcome::Spoofed, sent(Reason::Spoofed).collect()),
            (Outcome::Forbidden, sent(Reason::Forbidden).collect()),
            (Outcome::Cut, cut),
        ];
        let used = chains.into_iter().filter(|(_, rules)| !rules.is_empty());
        used.map(|(outcome, rules)| (self.chain(outcome), rules)).collect()
    }

    fn side(&self, direction: Direction) -> String {
        let test =
            if direction == Direction::Ingress { INGRESS } else { "-m physdev --physdev-in" };
        format!("{test} tap{} ", self.id.prefix(11))
    }

    fn log(&self, policy: &Policy, matches: &str, report: Report) -> Option<String> {
        let limit = policy.settings().logging.filter(|_| self.logged.contains(report.event))?;
        Some(self.nflog(matches, report, limit, GROUP))
    }

    fn nflog(&self, matches: &str, report: Report, limit: RateLimit, group: u16) -> String {
        let rate = (limit.rate.max(1)..TICKS).find(|&rate| TICKS.is_multiple_of(rate));
        let (rate, burst) = (rate.unwrap_or(TICKS), limit.burst.min(MAX_BURST));
        let verdict = report.reason.map_or(report.event.name(), Reason::name);
        let prefix = format!("{}_{}_{verdict}", Device::of_port(self.id), report.direction.name());
        format!(
            "{matches}-m limit --limit {rate}/sec --limit-burst {burst} \
             -j NFLOG --nflog-prefix {prefix} --nflog-group {group}"
        )
    }
}

/// What a packet with this NFLOG prefix stands for.
pub fn read_prefix(prefix: &str) -> Option<(Device, Report)> {
    let mut parts = prefix.splitn(3, '_');
    let (device, direction, verdict) = (parts.next()?, parts.next()?, parts.next()?);
    let direction = Direction::BOTH.into_iter().find(|it| it.name() == direction)?;
    let reason = Reason::ALL.into_iter().find(|it| it.name() == verdict);
    let accept = (verdict == Event::Accept.name()).then_some(Event::Accept);
    let event = accept.or(reason.map(|_| Event::Drop))?;
    Some((Device::parse(device)?, Report { event, direction, reason }))
}

/// What the rules have counted since they were made.
#[derive(Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// The packets that were dropped.
    pub drops: BTreeMap<(Device, Cause), u64>,
    /// The packets that a rate limit has kept from being logged.
    pub unlogged: BTreeMap<(Device, Event), u64>,
}

impl Counts {
    /// Adds one family's `iptables-save --counters`. A rule with a verdict counts all that the NFLOG
    /// rules just before it could have reported.
    pub fn add(&mut self, saved: &str) {
        let (logging, mut logged) = (format!("--nflog-group {GROUP}"), None);
        for (packets, chain, rule) in saved.lines().filter_map(counted_rule) {
            let Some((device, outcome)) = Outcome::of_chain(chain) else { continue };
            if rule.contains("-j NFLOG") {
                if rule.ends_with(&logging) {
                    logged = Some(packets.saturating_add(logged.unwrap_or(0)));
                }
                continue;
            }
            let reason = match outcome {
                Outcome::Accepted => None,
                Outcome::Denied if rule.contains("-m bpf") => continue,
                Outcome::Denied if rule.contains(INVALID) => Some(Reason::Invalid),
                Outcome::Denied => Some(Reason::NoRule),
                Outcome::Spoofed => Some(Reason::Spoofed),
                Outcome::Forbidden => Some(Reason::Forbidden),
                Outcome::Cut => Some(Reason::Revoked),
            };
            if let Some(logged) = logged.take() {
                let event = reason.map_or(Event::Accept, |_| Event::Drop);
                add(&mut self.unlogged, (device, event), packets.saturating_sub(logged));
            }
            let way = if rule.contains(INGRESS) { Direction::Ingress } else { Direction::Egress };
            if let Some(reason) = reason {
                add(&mut self.drops, (device, (way, reason)), packets);
            }
        }
    }
}

/// Most counters are zero, and those take no room.
fn add<K: Ord>(sums: &mut BTreeMap<K, u64>, key: K, packets: u64) {
    if packets > 0 {
        let sum = sums.entry(key).or_default();
        *sum = sum.saturating_add(packets);
    }
}

/// Splits `[packets:bytes] -A chain rule`.
fn counted_rule(line: &str) -> Option<(u64, &str, &str)> {
    let (counters, rest) = line.strip_prefix('[')?.split_once("] -A ")?;
    let (chain, rule) = rest.trim_end().split_once(' ')?;
    Some((counters.split_once(':')?.0.parse().ok()?, chain, rule))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::firewall::{Driver, Settings};

    const ID: PortId = PortId::from_u128(7 << 100);

    /// Every NFLOG rule has seen one packet, and every other rule ten.
    fn saved(logged: Events, is_sampled: bool) -> String {
        let mut settings = Settings::new(Driver::Hybrid);
        settings.logging = Some(RateLimit { rate: 300, burst: 25 });
        let chains = Verdicts { id: ID, logged, is_sampled }.chains(&Policy::new(settings), true);
        let line = |name: &str, rule: &str| {
            format!("[{}:1] -A {name} {rule}\n", if rule.contains("NFLOG") { 1 } else { 10 })
        };
        chains.iter().flat_map(|(name, rules)| rules.iter().map(|it| line(name, it))).collect()
    }

    #[test]
    fn each_cause_has_one_counter_with_or_without_nflog() {
        let (mut reported, mut silent) = (Counts::default(), Counts::default());
        let text = saved(Event::BOTH.into_iter().collect(), true);
        assert!(text.contains("--limit 400/sec --limit-burst 25"), "{text}");
        reported.add(&text);
        silent.add(&saved(Events::default(), false));

        let device = Device::of_port(ID);
        let both = [Reason::NoRule, Reason::Invalid, Reason::Revoked];
        let causes = both.into_iter().flat_map(|it| Direction::BOTH.map(|way| (way, it)));
        let sent = [Reason::Spoofed, Reason::Forbidden].map(|it| (Direction::Egress, it));
        let drops = BTreeMap::from_iter(causes.chain(sent).map(|cause| ((device, cause), 10)));
        assert_eq!((&reported.drops, &silent.drops), (&drops, &drops));
        let unlogged = [((device, Event::Accept), 8), ((device, Event::Drop), 8 * 9)];
        assert_eq!((reported.unlogged, silent.unlogged), (unlogged.into(), [].into()));

        let prefixes = text.split("--nflog-prefix ").skip(1).filter_map(|it| it.split(' ').next());
        for (device, report) in prefixes.map(|prefix| read_prefix(prefix).unwrap()) {
            assert!(device.ports().contains(&ID));
            let cause = report.reason.map(|reason| (device, (report.direction, reason)));
            assert_eq!(
                cause.is_some_and(|it| drops.contains_key(&it)),
                report.event == Event::Drop
            );
        }
    }
}
