//! One port's rules, spelled as `iptables-save` spells them but with protocols by number.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use net_support::Gather;
use neutron_types::MacAddr;
use ovs_lib::flow::ip_proto;

use super::log::Verdicts;
use super::names::{CUT, DISPATCH, Device, FALLBACK, FORWARD, INPUT, Outcome, PREROUTING, Table};
use super::{MARK_BY_MAC, MARK_REVOKED, MARK_WITNESS, bpf, filters, opened_mark};
use crate::firewall::essential::{self, Control};
use crate::firewall::rule::{Peer, Rule, Service};
use crate::firewall::{Direction, Family, FilteredPort, Policy, Remote};

/// The last rule of the dispatch chain: no port's chain dropped the packet.
pub(super) const ACCEPT: &str = "-j ACCEPT";

/// A rule in a chain that is not its port's own. Their order does not matter.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Hook {
    pub(super) table: Table,
    pub(super) chain: &'static str,
    pub(super) rule: String,
}

/// All that one port needs in one family, or that all of them share.
#[derive(Debug, Default)]
pub(super) struct Wanted {
    /// Whole chains.
    pub(super) chains: Vec<(String, Vec<String>)>,
    pub(super) hooks: Vec<Hook>,
}

/// The rules in the built-in chains, which hold other programs' rules too.
pub(super) fn entries() -> [Hook; 7] {
    let jump = |table, chain, target| Hook { table, chain, rule: format!("-j {target}") };
    // Neutron's agent leaves this table alone, so a cut connection stays cut after a hand-back.
    let is_cut = format!("-m connmark --mark {MARK_REVOKED:#x}/{MARK_REVOKED:#x}");
    let cut = |side| {
        let link = format!("-m physdev --physdev-{side} qvb+ --physdev-is-bridged");
        Hook { table: Table::Mangle, chain: "FORWARD", rule: format!("{link} {is_cut} -j DROP") }
    };
    [
        jump(Table::Filter, "FORWARD", FORWARD),
        jump(Table::Filter, "INPUT", INPUT),
        jump(Table::Raw, "PREROUTING", PREROUTING),
        jump(Table::Nat, "PREROUTING", PREROUTING),
        cut("in"),
        cut("out"),
        // They are counted in an earlier chain, since the rules of one chain have no set order.
        Hook { table: Table::Mangle, chain: "PREROUTING", rule: format!("{is_cut} -j {CUT}") },
    ]
}

pub(super) fn base() -> Wanted {
    let mut hooks = Vec::from(entries());
    hooks.push(Hook { table: Table::Filter, chain: DISPATCH, rule: ACCEPT.into() });
    let rule = format!("-i qbr+ -j MARK --set-xmark {MARK_WITNESS:#x}/{MARK_WITNESS:#x}");
    hooks.push(Hook { table: Table::Raw, chain: PREROUTING, rule });
    Wanted { chains: vec![(FALLBACK.into(), vec!["-j DROP".into()])], hooks }
}

/// The set that holds each remote's addresses. Those of any other are written into the rules.
pub(super) type SetNames = BTreeMap<(Remote, Family), String>;

/// A filtered port with no `zone` is stateless.
pub(super) fn port(
    policy: &Policy,
    sets: &SetNames,
    verdicts: &Verdicts,
    port: &FilteredPort,
    family: Family,
    zone: Option<u16>,
) -> Wanted {
    let (device, short) = (Device::of_port(verdicts.id), verdicts.id.prefix(11));
    let mut wanted = Wanted::default();
    let mut hook = |table, chain, rule| wanted.hooks.push(Hook { table, chain, rule });
    for (direction, side) in [(Direction::Ingress, "out"), (Direction::Egress, "in")] {
        let tap = format!("-m physdev --physdev-{side} tap{short}");
        let bridged = |target: &str| format!("{tap} --physdev-is-bridged -j {target}");
        // The host's own address translation must leave bridged packets alone.
        hook(Table::Nat, PREROUTING, format!("{tap} {ACCEPT}"));
        if !filters(policy, port) {
            // The policy of the host's `FORWARD` chain may be to drop.
            hook(Table::Filter, FORWARD, bridged("ACCEPT"));
            continue;
        }
        let chain = device.rules_chain(direction);
        hook(Table::Filter, FORWARD, bridged(DISPATCH));
        hook(Table::Filter, DISPATCH, bridged(&chain));
        if direction == Direction::Egress {
            hook(Table::Filter, INPUT, format!("{tap} -j {chain}"));
        }
        let rules = filter(policy, sets, port, verdicts, direction, family, zone.is_some());
        wanted.chains.push((chain, rules));
    }
    if filters(policy, port) {
        let track = zone.map_or("--notrack".into(), |zone| format!("--zone {zone}"));
        for link in ["-m physdev --physdev-in qvb", "-i qvb", "-m physdev --physdev-in tap"] {
            hook(Table::Raw, PREROUTING, format!("{link}{short} -j CT {track}"));
        }
        if zone.is_some() {
            hook(Table::Mangle, CUT, format!("-i qbr{short} -j {}", verdicts.chain(Outcome::Cut)));
        }
        wanted.chains.push((device.sources_chain(), sources(port, family, verdicts)));
        wanted.chains.extend(verdicts.chains(policy, zone.is_some()));
    }
    wanted
}

fn sources(port: &FilteredPort, family: Family, verdicts: &Verdicts) -> Vec<String> {
    let pairs = port.sources().into_iter().filter(|pair| Family::of(pair.network) == family);
    let own = pairs.map(|pair| {
        format!("{}-m mac --mac-source {} -j RETURN", prefix("-s", pair.network), pair.mac)
    });
    own.chain([format!("-j {}", verdicts.chain(Outcome::Spoofed))]).collect()
}

/// Returning from the chain passes the packet.
fn filter(
    policy: &Policy,
    sets: &SetNames,
    port: &FilteredPort,
    verdicts: &Verdicts,
    direction: Direction,
    family: Family,
    stateful: bool,
) -> Vec<String> {
    let each = |controls: &[Control], source: &str, target: &str| -> Vec<String> {
        controls.iter().map(|&kind| format!("{source}{}-j {target}", control(kind))).collect()
    };
    let mut rules = Vec::new();
    if direction == Direction::Egress {
        rules.extend(each(
            essential::unaddressed(family),
            &prefix("-s", family.unspecified()),
            "RETURN",
        ));
        rules.push(format!("-j {}", Device::of_port(verdicts.id).sources_chain()));
        rules.extend(each(essential::forbidden(family), "", &verdicts.chain(Outcome::Forbidden)));
    }
    rules.extend(each(essential::allowed(direction, family), "", "RETURN"));

    let granting = |way| policy.rules_of(port, way).filter(move |rule| rule.family == family);
    let grants = |way, leg: Leg| {
        let all = granting(way).flat_map(|rule| grants(policy, sets, rule, leg));
        let target = if leg == Leg::Request { verdicts.grant() } else { "-j RETURN".into() };
        let all: BTreeSet<_> = all.map(|(is_by_mac, grant)| (is_by_mac, grant + &target)).gather();
        all.into_iter().map(|(_, grant)| grant)
    };
    if stateful {
        let macs = |way| -> BTreeSet<_> {
            let remotes: BTreeSet<_> = granting(way).filter_map(Rule::remote).gather();
            remotes.into_iter().flat_map(|remote| member_macs(policy, remote, family)).gather()
        };
        let (asking, answering) = (macs(direction), macs(direction.opposite()));
        if asking.is_empty() && answering.is_empty() {
            rules.push("-m conntrack --ctstate RELATED,ESTABLISHED -j RETURN".into());
        } else {
            // Conntrack records no MAC address, so only the rules can tell a connection's standing.
            let related = "-m conntrack --ctstate RELATED";
            rules.push(format!("{related} -m connmark --mark 0x0/{MARK_BY_MAC:#x} -j RETURN"));
            let members = asking.union(&answering).map(|&mac| peer_mac(direction, mac));
            rules.extend(members.map(|member| format!("{related} {member}-j RETURN")));
            if asking.is_empty() {
                rules.push("-m conntrack --ctstate ESTABLISHED --ctdir ORIGINAL -j RETURN".into());
            }
            if answering.is_empty() {
                rules.push(format!("{REPLY}-j RETURN"));
            } else {
                rules.extend(grants(direction.opposite(), Leg::Reply));
                rules.push(format!("{REPLY}-j {}", verdicts.chain(Outcome::Denied)));
            }
        }
        let mark = opened_mark(direction);
        rules.push(format!(
            "-m conntrack --ctstate NEW -j CONNMARK --set-xmark {mark:#x}/{mark:#x}"
        ));
    }
    rules.extend(grants(direction, Leg::Request));
    rules.push(format!("-j {}", verdicts.chain(Outcome::Denied)));
    rules
}

/// Whether a chain holds the packets of established connections against its rules.
pub(super) fn judges_established(rules: &[String]) -> bool {
    rules.iter().any(|rule| rule.contains(REPLY))
}

/// The members of a remote that count by their MAC addresses.
fn member_macs(policy: &Policy, remote: Remote, family: Family) -> impl Iterator<Item = MacAddr> {
    policy.addresses_at(remote, family.everywhere()).filter_map(|address| address.mac)
}

/// The packets that a rule is compiled for: those that it describes, or the answers to them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Leg {
    Request,
    Reply,
}

/// The matches for a rule. Each comes with whether it is for one MAC address. Those match least
/// often, so they go last.
fn grants(policy: &Policy, sets: &SetNames, rule: &Rule, leg: Leg) -> Vec<(bool, String)> {
    let (direction, service, state) = match (leg, answer(rule)) {
        (Leg::Request, _) => (rule.direction, rule.service, ""),
        (Leg::Reply, Some(answer)) => (rule.direction.opposite(), answer, REPLY),
        (Leg::Reply, None) => return Vec::new(),
    };
    let (flag, end) = if direction == Direction::Ingress { ("-s", "src") } else { ("-d", "dst") };
    let service = self::service(service, rule.family, leg);
    let grant = |before: &str, after: &str| format!("{before}{service}{state}{after}");
    let within = |network| (false, grant(&prefix(flag, network), ""));
    let Peer::Remote(remote) = rule.peer else {
        let Peer::Prefix(network) = rule.peer else { return vec![(false, grant("", ""))] };
        return vec![within(network)];
    };
    let by_mac = member_macs(policy, remote, rule.family);
    let mut grants: Vec<_> =
        by_mac.map(|mac| (true, grant("", &peer_mac(direction, mac)))).collect();
    if let Some(set) = sets.get(&(remote, rule.family)) {
        grants.push((false, grant("", &format!("-m set --match-set {set} {end} "))));
    } else {
        let plain = policy.addresses(remote).filter(|address| address.mac.is_none());
        let networks = plain.map(|address| address.network);
        grants.extend(networks.filter(|&network| Family::of(network) == rule.family).map(within));
    }
    grants
}

/// What answers a rule's traffic, but for ports changing places. Of ICMP, only queries get answers.
fn answer(rule: &Rule) -> Option<Service> {
    let Service::Icmp { kind, code } = rule.service else { return Some(rule.service) };
    let queries: &[(u8, u8)] =
        rule.family.pick(&[(8, 0), (13, 14), (15, 16), (17, 18)], &[(128, 129), (139, 140)]);
    let &(_, kind) = queries.iter().find(|(query, _)| *query == kind)?;
    Some(Service::Icmp { kind, code })
}

// Each of these is empty or ends with a space.

const REPLY: &str = "-m conntrack --ctstate ESTABLISHED --ctdir REPLY ";

fn peer_mac(direction: Direction, mac: MacAddr) -> String {
    match direction {
        Direction::Ingress => format!("-m mac --mac-source {mac} "),
        Direction::Egress => bpf::destination(mac),
    }
}

fn prefix(flag: &str, network: IpNet) -> String {
    if network.prefix_len() == 0 { String::new() } else { format!("{flag} {network} ") }
}

fn control(control: Control) -> String {
    match control {
        Control::Udp { src, dst } => {
            format!("-p {} -m udp --sport {src} --dport {dst} ", ip_proto::UDP)
        }
        Control::Icmpv6(kind) => {
            service(Service::Icmp { kind, code: None }, Family::V6, Leg::Request)
        }
        Control::Igmp => {
            format!("{}-p {} ", prefix("-d", essential::MULTICAST), control.protocol())
        }
    }
}

fn service(service: Service, family: Family, leg: Leg) -> String {
    match service {
        Service::Any => String::new(),
        Service::Protocol(protocol) => format!("-p {protocol} "),
        Service::Ports { protocol, first, last } => {
            let end = if leg == Leg::Request { 'd' } else { 's' };
            let module = match protocol {
                ip_proto::TCP => format!("tcp --{end}port"),
                ip_proto::UDP => format!("udp --{end}port"),
                _ => format!("multiport --{end}ports"),
            };
            let upto = if first == last { String::new() } else { format!(":{last}") };
            format!("-p {protocol} -m {module} {first}{upto} ")
        }
        Service::Icmp { kind: u8::MAX, code } if family == Family::V4 => {
            format!("-p {} {}", ip_proto::ICMP, bpf::icmp(u8::MAX, code))
        }
        Service::Icmp { kind, code } => {
            let module = family.pick("icmp --icmp-type", "icmp6 --icmpv6-type");
            let code = code.map(|code| format!("/{code}")).unwrap_or_default();
            format!("-p {} -m {module} {kind}{code} ", family.icmp())
        }
    }
}
