//! Reads `iptables-save`, whether this process, an earlier one or Neutron's agent wrote the rules.

use std::collections::{BTreeMap, HashMap};

use ipnet::IpNet;

use super::compile::{self, ACCEPT, Hook};
use super::names::{self, DISPATCH, Device, FALLBACK, SHARED, Table};
use super::tables::{Installed, Tables, digest};
use crate::firewall::rule::PROTOCOL_NAMES;

/// The names that iptables knows without `/etc/protocols`, and Neutron does not.
const OWN_NAMES: [(&str, u8); 4] =
    [("ipcomp", 108), ("mobility-header", 135), ("ipv6-mh", 135), ("mh", 135)];

/// The names by which `iptables-save` may print protocols.
pub(super) struct Protocols<'a>(HashMap<&'a str, u8>);

impl<'a> Protocols<'a> {
    /// `listing` is the text of `/etc/protocols`.
    pub(super) fn new(listing: &'a str) -> Self {
        let listed = listing.lines().filter_map(|line| {
            let mut words = line.split('#').next()?.split_whitespace();
            Some((words.next()?, words.next()?.parse().ok()?))
        });
        let built_in = PROTOCOL_NAMES.iter().copied().chain(OWN_NAMES);
        Self(built_in.chain(listed).collect())
    }

    /// A rule as the compiler would spell it.
    fn respell(&self, rule: &str) -> String {
        let rule = without_comment(rule).replace("-j NOTRACK", "-j CT --notrack");
        let mut flag = "";
        let words = rule.split_whitespace().map(|word| {
            let respelled = match std::mem::replace(&mut flag, word) {
                "-p" => self.0.get(word).map(u8::to_string),
                "-s" | "-d" => word.parse::<IpNet>().ok().map(|network| network.to_string()),
                "--mac-source" => Some(word.to_ascii_lowercase()),
                _ => None,
            };
            respelled.unwrap_or_else(|| word.into())
        });
        words.collect::<Vec<_>>().join(" ")
    }
}

fn without_comment(rule: &str) -> String {
    let Some((before, rest)) = rule.split_once("-m comment --comment ") else { return rule.into() };
    let end = match rest.strip_prefix('"') {
        Some(quoted) => quoted.split_once("\" "),
        None => rest.split_once(' '),
    };
    format!("{before}{}", end.map_or("", |(_, after)| after))
}

/// A table with rules of the agent's that this output of `iptables-save` leaves out.
///
/// The nftables version skips a table in which it cannot read some rule, and still succeeds. To
/// take that table for empty would flush the shared chains, and leave every port open for a moment.
pub fn unlisted_table(saved: &str) -> Option<&'static str> {
    let skipped = saved.lines().filter_map(|line| {
        Some(line.strip_prefix("# Table `")?.split_once("' is incompatible")?.0)
    });
    skipped.filter_map(|name| name.parse::<Table>().ok()).map(Into::into).next()
}

/// Keeps what is the agent's, and of all else only the sets that it uses.
pub(super) fn read(text: &str, protocols: &Protocols<'_>) -> Tables {
    let mut tables = Tables::default();
    for ((table, chain), rules) in chains(text) {
        let table = table.parse().ok();
        let device = Device::of_chain(chain).filter(|_| table == Some(names::table_of(chain)));
        let owner = tables.units.entry(device).or_default();
        let sets = rules.iter().filter_map(|rule| names::set_in(rule)).map(String::from);
        if device.is_some() || (table, chain) == (Some(Table::Filter), FALLBACK) {
            let respelled: Vec<_> = rules.iter().map(|rule| protocols.respell(rule)).collect();
            owner.chains.insert(chain.into(), digest(&respelled));
            owner.judges_established |= compile::judges_established(&respelled);
            owner.sets.extend(sets);
            continue;
        }
        tables.borrowed_sets.extend(sets);
        let Some(table) = table else { continue };
        if let Some((table, chain)) = SHARED.into_iter().find(|shared| *shared == (table, chain)) {
            tables.shared.insert((table, chain));
            read_shared(&mut tables, table, chain, &rules, protocols);
        } else {
            read_foreign(&mut tables, table, chain, &rules, protocols);
        }
    }
    tables
}

/// Reads a built-in chain, or another program's.
fn read_foreign(
    tables: &mut Tables,
    table: Table,
    chain: &str,
    rules: &[&str],
    protocols: &Protocols<'_>,
) {
    let entries = compile::entries();
    let entries = || entries.iter().filter(|hook| (hook.table, hook.chain) == (table, chain));
    let is_shared = |name| SHARED.contains(&(table, name)) || name == FALLBACK;
    for &saved in rules {
        if let Some(hook) = entries().find(|hook| protocols.respell(saved) == hook.rule) {
            let found = Installed::found(hook.clone(), saved);
            tables.units.entry(None).or_default().hooks.push(found);
        } else {
            tables.lends_chains |= saved.rsplit(' ').next().is_some_and(is_shared);
        }
    }
}

fn read_shared(
    tables: &mut Tables,
    table: Table,
    chain: &'static str,
    rules: &[&str],
    protocols: &Protocols<'_>,
) {
    for (index, &saved) in rules.iter().enumerate() {
        let mut rule = protocols.respell(saved);
        if chain == DISPATCH && rule == ACCEPT && index + 1 != rules.len() {
            // It is the wanted rule only in the last place. Anywhere else it hides ports' filters.
            rule.push_str(" (misplaced)");
        }
        let unit = tables.units.entry(Device::of_rule(&rule)).or_default();
        unit.hooks.push(Installed::found(Hook { table, chain, rule }, saved));
    }
}

/// Each table and chain, with its rules.
fn chains(text: &str) -> BTreeMap<(&str, &str), Vec<&str>> {
    let mut chains = BTreeMap::<_, Vec<_>>::new();
    let mut table = "";
    for line in text.lines().map(str::trim_end) {
        if let Some(name) = line.strip_prefix('*') {
            table = name;
        } else if let Some((chain, _)) =
            line.strip_prefix(':').and_then(|rest| rest.split_once(' '))
        {
            chains.entry((table, chain)).or_default();
        } else if let Some(rest) = line.strip_prefix("-A ") {
            let (chain, rule) = rest.split_once(' ').unwrap_or((rest, ""));
            chains.entry((table, chain)).or_default().push(rule);
        }
    }
    chains
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_skipped_table_is_not_an_empty_one() {
        let skipped =
            |table| format!("*nat\nCOMMIT\n# Table `{table}' is incompatible, use 'nft' tool.\n");
        assert_eq!(unlisted_table(&skipped("filter")), Some("filter"));
        assert_eq!(unlisted_table(&skipped("security")), None);
        assert_eq!(unlisted_table("# Table `raw' contains incompatible base-chains\n*raw"), None);
    }

    #[test]
    fn every_spelling_of_a_rule_reads_alike() {
        let protocols = Protocols::new("# list\nipencap 4 IP-ENCAP # comment\nbad x\n");
        for (saved, expected) in [
            ("-p ipencap -j RETURN", "-p 4 -j RETURN"),
            ("-p ipcomp -j RETURN", "-p 108 -j RETURN"),
            ("-p ipv6-mh -j RETURN", "-p 135 -j RETURN"),
            ("-p ipv6-icmp -m icmp6 --icmpv6-type 1", "-p 58 -m icmp6 --icmpv6-type 1"),
            ("-s ::1.2.3.4/128 -j DROP", "-s ::102:304/128 -j DROP"),
            ("-m mac --mac-source FA:16:3E:00:00:01", "-m mac --mac-source fa:16:3e:00:00:01"),
            (r#"-i qvb1 -m comment --comment "a -j b" -j NOTRACK"#, "-i qvb1 -j CT --notrack"),
            ("-m comment --comment word -j DROP", "-j DROP"),
        ] {
            assert_eq!(protocols.respell(saved), expected);
        }
    }
}
