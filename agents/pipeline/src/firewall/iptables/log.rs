//! The rules that report a port's verdicts through NFLOG.
//!
//! Each reported event has a chain, which the port's rules go to in place of their verdict. It
//! stays as it is while they change, and so keeps its token buckets and its counters.

use std::collections::BTreeMap;

use neutron_types::PortId;

use super::names::{Device, FALLBACK};
use crate::firewall::log::{Event, Events, RateLimit, Report};
use crate::firewall::{Direction, Policy};

/// The NFLOG group that reports go to.
pub const GROUP: u16 = 6633;

/// iptables keeps the time between packets in these parts of a second. Only a rate that divides
/// this number is listed as it was written.
const TICKS: u32 = 10_000;
const MAX_BURST: u32 = 10_000;

/// The ends of one port's rules.
pub(super) struct Verdicts {
    pub(super) id: PortId,
    pub(super) events: Events,
}

impl Verdicts {
    /// Passes a packet that a rule allows. The end of a chain that was entered by `-g` returns from
    /// the chain before it.
    pub(super) fn grant(&self) -> String {
        self.chain(Event::Accept).map_or("-j RETURN".into(), |chain| format!("-g {chain}"))
    }

    /// The target for what no rule could allow.
    pub(super) fn drop(&self) -> String {
        self.chain(Event::Drop).unwrap_or("DROP".into())
    }

    /// The target for what no rule allows.
    pub(super) fn fallback(&self) -> String {
        self.chain(Event::Drop).unwrap_or(FALLBACK.into())
    }

    fn chain(&self, event: Event) -> Option<String> {
        self.events.contains(event).then(|| Device::of_port(self.id).log_chain(event))
    }

    pub(super) fn chains(&self, policy: &Policy, is_stateful: bool) -> Vec<(String, Vec<String>)> {
        let Some(limit) = policy.settings().logging.map(limit) else { return Vec::new() };
        let chain = |event| {
            let mut rules = Vec::new();
            if event == Event::Accept && is_stateful {
                rules.push("-m conntrack --ctstate RELATED,ESTABLISHED -j RETURN".into());
            }
            rules.extend(Direction::BOTH.map(|direction| {
                let not = if direction == Direction::Ingress { "! " } else { "" };
                let side = format!("-m physdev {not}--physdev-in tap{}", self.id.prefix(11));
                let prefix = prefix(self.id, event, direction);
                format!("{side} {limit} -j NFLOG --nflog-prefix {prefix} --nflog-group {GROUP}")
            }));
            rules.push(if event == Event::Accept { "-j RETURN" } else { "-j DROP" }.into());
            (Device::of_port(self.id).log_chain(event), rules)
        };
        self.events.iter().map(chain).collect()
    }
}

fn limit(RateLimit { rate, burst }: RateLimit) -> String {
    let rate = (rate.max(1)..TICKS).find(|&rate| TICKS.is_multiple_of(rate)).unwrap_or(TICKS);
    format!("-m limit --limit {rate}/sec --limit-burst {}", burst.min(MAX_BURST))
}

fn prefix(port: PortId, event: Event, direction: Direction) -> String {
    format!("{port}_{event}_{}", direction.name())
}

/// What a packet with this NFLOG prefix stands for.
pub fn read_prefix(prefix: &str) -> Option<(PortId, Report)> {
    let (port, (event, direction)) =
        prefix.split_once('_').and_then(|(port, rest)| Some((port, rest.split_once('_')?)))?;
    let event = Event::BOTH.into_iter().find(|it| it.name() == event)?;
    let direction = Direction::BOTH.into_iter().find(|it| it.name() == direction)?;
    Some((port.parse().ok()?, Report { event, direction, reason: None }))
}

/// How many packets each rate limit has kept from being reported, by one family's
/// `iptables-save --counters`. A chain's last rule counts them all, and its NFLOG rules the others.
pub fn read_excess(saved: &str) -> BTreeMap<(PortId, Event), u64> {
    let (mut reported, mut excess) = (BTreeMap::<&str, (_, u64)>::new(), BTreeMap::new());
    for (packets, chain, rule) in saved.lines().filter_map(counted_rule) {
        let mut words = rule.split_whitespace().skip_while(|&word| word != "--nflog-prefix");
        if let Some((port, report)) = words.nth(1).and_then(|it| read_prefix(it.trim_matches('"')))
        {
            let (_, sum) = reported.entry(chain).or_insert(((port, report.event), 0));
            *sum = sum.saturating_add(packets);
        } else if let Some((stream, sum)) = reported.remove(chain) {
            excess.insert(stream, packets.saturating_sub(sum));
        }
    }
    excess
}

/// Splits `[packets:bytes] -A chain rule`.
fn counted_rule(line: &str) -> Option<(u64, &str, &str)> {
    let (counters, rest) = line.strip_prefix('[')?.split_once("] -A ")?;
    let (chain, rule) = rest.split_once(' ')?;
    Some((counters.split_once(':')?.0.parse().ok()?, chain, rule))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::firewall::{Driver, Settings};

    #[test]
    fn the_excess_is_what_a_chain_saw_and_did_not_report() {
        let mut settings = Settings::new(Driver::Hybrid);
        settings.logging = Some(RateLimit { rate: 300, burst: 25 });
        let id = PortId::from_u128(7);
        let verdicts = Verdicts { id, events: Event::BOTH.into_iter().collect() };
        let chains = verdicts.chains(&Policy::new(settings), true);
        let rules = chains.iter().flat_map(|(name, rules)| rules.iter().map(move |it| (name, it)));
        let saved: String = rules
            .zip([900, 2, 3, 5, 25, 10, 100])
            .map(|((name, rule), packets)| format!("[{packets}:1] -A {name} {rule}\n"))
            .collect();
        assert!(saved.contains("--limit 400/sec --limit-burst 25"), "{saved}");
        assert_eq!(read_excess(&saved), [((id, Event::Accept), 0), ((id, Event::Drop), 65)].into());
    }
}
