//! What the agents have built up by changes and repairs equals what they build from nothing.
//!
//! A restart alone would adopt what is there, so all of it is deleted first. Only the switch's
//! database and the namespaces stay, which keeps the local VLANs and the VIFs' port numbers.
//! The database is not compared. Nor is a host's first fresh start after a change of driver.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neutron_lab::{Agent, Host, Signal, eventually, is_learned};

use super::isolation::Lapse;
use super::steady::Scope;
use super::{Invariant, Verdict, compare, recovery};
use crate::model::HostId;
use crate::site::{Site, processes};

/// How long a host must stay the same to count as finished.
const STILLNESS: Duration = Duration::from_secs(1);
const BRIDGES: [&str; 4] = ["br-int", "br-tun", "br-phys1", "br-phys2"];
/// Chains that upstream's agent makes and leaves empty.
const SCAFFOLDING: [&str; 3] =
    ["neutron-filter-top", "neutron-openvswi-local", "neutron-openvswi-OUTPUT"];

/// Returns how many flows, rules and lines were compared.
pub(crate) fn check(site: &Site, id: HostId) -> Verdict<usize> {
    let host = &site[id];
    let old = site.expect(Invariant::FreshStart, || still_state(host))?;
    host.write("before-fresh-start.txt", Vec::from_iter(old.iter().cloned()).join("\n"));

    let (outage, breach) = (
        site.traffic.begin_outage(Scope::Switch(id)),
        site.traffic.begin_breach(id, Lapse::Anything),
    );
    wipe_switch(host);
    host.start_again(Agent::Ovs.name());
    wipe_dhcp(host);
    host.start_again(Agent::Dhcp.name());
    recovery::check_host(site, id)?;
    breach.end(site);
    outage.end(site)?;

    // A live VIF keeps its firewall driver, so the wipe has only now changed that of some.
    if site.take_driver_change(id) {
        return Ok(0);
    }
    site.expect(Invariant::FreshStart, || {
        compare(&format!("{id:?} differed from its fresh start"), &old, &still_state(host)?)
    })?;
    Ok(old.len())
}

fn wipe_switch(host: &Host) {
    host.stop(Agent::Ovs.name(), Signal::SIGTERM);
    for bridge in BRIDGES {
        host.ofctl(&format!("del-flows {bridge}"));
    }
    host.sh("for program in iptables ip6tables; do
                 printf '*%s\\nCOMMIT\\n' filter raw nat mangle | $program-restore
             done");
    // The kernel lets go of a deleted rule's set a moment later.
    eventually("the ipsets to go", || host.succeeds("ipset destroy"));
    assert!(flows(host).is_empty() && netfilter(host).is_empty(), "the wipe left something");
}

fn wipe_dhcp(host: &Host) {
    host.stop(Agent::Dhcp.name(), Signal::SIGTERM);
    for (name, pid) in processes(host) {
        if ["dnsmasq", "haproxy"].contains(&name.as_str()) {
            host.output(&format!("kill -KILL {pid}"));
        }
    }
    host.sh(&format!("cd {}; rm -r dhcp/* ns-metadata-proxy/*", host.state_path().display()));
}

fn still_state(host: &Host) -> Result<BTreeSet<String>, String> {
    let read = || {
        dhcp(host).map(|dhcp| BTreeSet::from_iter([flows(host), netfilter(host), dhcp].concat()))
    };
    let state = read()?;
    std::thread::sleep(STILLNESS);
    compare(&format!("{} keeps changing", host.name()), &read()?, &state).map(|()| state)
}

/// Ports go by name, since a tunnel that is made again gets a new number.
fn flows(host: &Host) -> Vec<String> {
    let of_bridge = |bridge: &str| {
        let dump =
            host.sh(&format!("ovs-ofctl -O OpenFlow14 --names --no-stats dump-flows {bridge}"));
        // Upstream's DVR leaves flows in this table of a physical bridge, which nothing leads to.
        let is_litter = |flow: &str| bridge.starts_with("br-phys") && flow.contains("table=22,");
        let flows = dump.lines().filter(|flow| !is_learned(flow) && !is_litter(flow));
        Vec::from_iter(flows.map(|flow| format!("{bridge} {}", flow.trim())))
    };
    BRIDGES.into_iter().flat_map(of_bridge).collect()
}

fn netfilter(host: &Host) -> Vec<String> {
    let mut lines = Vec::new();
    for program in ["iptables-save", "ip6tables-save"] {
        lines.extend(rules(&host.sh(program)).iter().map(|rule| format!("{program} {rule}")));
    }
    // What follows a set's type is its size and its hash seed.
    let sets = host.sh("ipset save");
    lines.extend(sets.lines().map(|line| Vec::from_iter(line.split(' ').take(3)).join(" ")));
    lines
}

/// The chains and rules of `iptables-save`, without what depends on the order in which ports came:
/// the numbers of their zones, and the order among the rules that each pick out one device.
///
/// Upstream's rules are adopted in place, so its comments and its empty chains are left out too.
fn rules(saved: &str) -> Vec<String> {
    let lines = saved.lines().filter(|line| !SCAFFOLDING.iter().any(|it| line.contains(it)));
    let bare = Vec::from_iter(lines.map(without_comment));
    let (mut table, mut lines) = ("", Vec::new());
    let (mut places, mut copies) = (BTreeMap::new(), BTreeMap::new());
    for line in &bare {
        match Vec::from_iter(line.split(' '))[..] {
            [name] if name.starts_with('*') => table = name,
            [chain, "-", _] if chain.starts_with(':') => lines.push(format!("{table} {chain}")),
            ["-A", chain, ..] => {
                let place = places.entry((table, chain)).or_insert(0);
                let rule = line.split(" --zone ").next().unwrap_or(line);
                let copy = copies.entry((table, *place, rule)).or_insert(0);
                lines.push(format!("{table} {place}.{copy} {rule}"));
                *copy += 1;
                *place += usize::from(![" tap", " qvb", " qbr"].iter().any(|it| line.contains(it)));
            }
            _ => {}
        }
    }
    lines
}

fn without_comment(rule: &str) -> String {
    let parts = rule.split_once(" -m comment --comment \"");
    let bare = parts.and_then(|(start, rest)| Some([start, rest.split_once('"')?.1].concat()));
    bare.unwrap_or_else(|| rule.into())
}

/// dnsmasq's files and arguments, and haproxy's configuration. Leases are dnsmasq's own.
/// The hidden files record one run's processes, leases and seals.
fn dhcp(host: &Host) -> Result<Vec<String>, String> {
    let listing = host.output(&format!(
        "cd {}
         pgrep --list-full --exact dnsmasq | cut -d' ' -f2-
         find dhcp ns-metadata-proxy ! -name '.*'
         grep -r '' --exclude=leases --exclude=pid --exclude='.*' dhcp ns-metadata-proxy",
        host.state_path().display()
    ));
    match listing.status.success() {
        true => Ok(String::from_utf8_lossy(&listing.stdout).lines().map(String::from).collect()),
        false => {
            Err(format!("cannot read the files: {}", String::from_utf8_lossy(&listing.stderr)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(one: &[&str], other: &[&str]) -> bool {
        let read = |lines: &[&str]| BTreeSet::from_iter(rules(&lines.join("\n")));
        read(one) == read(other)
    }

    #[test]
    fn only_zones_and_the_order_of_devices_may_differ() {
        let (a, b) = ("-A in -i tap1 -j CT --zone 1", "-A in -i tap2 -j CT --zone 2");
        let (accept, drop) = ("-A in -j ACCEPT", "-A in -j DROP");
        assert!(same(&[a, b, accept], &[b, "-A in -i tap1 -j CT --zone 7", accept]));
        assert!(!same(&[a, accept], &[accept, a]) && !same(&[accept, drop], &[drop, accept]));
        assert!(!same(&[a], &[a, a]) && !same(&[a], &[":old - [0:0]", a]));
        assert!(!same(&["*raw", a], &["*nat", a]));
    }

    #[test]
    fn upstreams_comments_and_empty_chains_do_not_count() {
        let theirs = ["-A in -j neutron-filter-top", "-A in -m comment --comment \"a b\" -j DROP"];
        assert!(same(&theirs, &["-A in -j DROP"]) && !same(&theirs, &["-A in -j ACCEPT"]));
    }
}
