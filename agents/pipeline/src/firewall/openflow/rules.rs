//! The flows of a group's rules, and of a remote's members.
//!
//! A search is a chain of look-ups, with the ids in registers: port to groups, group to remotes,
//! remote to the peer's address, and back to the rules for that remote. No flow names two of port,
//! rule and member, so their numbers add up and never multiply.

use std::collections::BTreeSet;

use ipnet::IpNet;
use neutron_types::SecurityGroupId;
use ovs_lib::flow::{Action, CtState, Field, Flow, Match, ip_proto};

use super::state::{GRANTED, GROUP, REMOTE, SECOND, Stage, THIRD, View, rules_table};
use crate::firewall::port::Address;
use crate::firewall::rule::{Peer, Rule, Service};
use crate::firewall::spoofing::within;
use crate::firewall::{Direction, Family, Limit, Policy, Remote};

/// `ip_frag=later`.
const LATER_FRAGMENT: u8 = 3;

/// A group's rules, as stateful ports or stateless ones use them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct RuleSet {
    pub(super) group: SecurityGroupId,
    pub(super) stateless: bool,
}

/// One way in which rules search a remote. Only these ways cost flows for its members.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Search {
    pub(super) remote: Remote,
    direction: Direction,
    family: Family,
    view: View,
}

impl Search {
    /// Every way to search a remote.
    pub(super) fn all(remote: Remote) -> impl Iterator<Item = Self> {
        let ways = Direction::BOTH.into_iter().flat_map(|side| Family::BOTH.map(|ip| (side, ip)));
        ways.flat_map(move |(direction, family)| {
            View::ALL.map(|view| Self { remote, direction, family, view })
        })
    }

    /// The flows by which this search finds one address.
    pub(super) fn member(self, address: Address) -> Vec<Flow> {
        if Family::of(address.network) != self.family {
            return Vec::new();
        }
        let base =
            searching(Stage::Member, self.view, self.family).with(REMOTE, self.remote.as_u128());
        let ingress = self.direction == Direction::Ingress;
        let (request, reply) = if ingress {
            (Field::ETH_SRC, Field::ETH_DST)
        } else {
            (Field::ETH_DST, Field::ETH_SRC)
        };
        let matches = match (address.mac, self.view) {
            (None, view) => vec![peer(base, view, self.direction, address.network)],
            (Some(mac), View::Connection) => {
                legs(&base, [request, reply]).map(|(leg, field)| leg.with(field, mac)).into()
            }
            (Some(mac), View::Packet | View::StrayIcmp) => vec![base.with(request, mac)],
        };
        let table = rules_table(self.direction);
        let found = |matches| Flow::new(table, SECOND, matches, Stage::RemoteRule.run(table));
        matches.into_iter().map(found).collect()
    }
}

impl RuleSet {
    /// The set's flows, and the searches that they make.
    pub(super) fn compile(self, policy: &Policy) -> (Vec<Flow>, BTreeSet<Search>) {
        let (mut flows, mut searches) = (Vec::new(), BTreeSet::new());
        for rule in policy.rules(self.group) {
            let stray = !self.stateless && rule.names_untracked_icmp();
            for view in
                [View::of_port(self.stateless)].into_iter().chain(stray.then_some(View::StrayIcmp))
            {
                flows.extend(self.grants(rule, view));
                let (direction, family) = (rule.direction, rule.family);
                searches.extend(rule.remote().map(|remote| Search {
                    remote,
                    direction,
                    family,
                    view,
                }));
            }
        }
        let mut ordered: Vec<_> = searches.iter().collect();
        let way = |search: &Search| (search.direction, search.family, search.view);
        ordered.sort_by_key(|search| way(search));
        flows.extend(ordered.chunk_by(|a, b| way(a) == way(b)).map(|alike| self.remotes(alike)));
        (flows, searches)
    }

    fn searching(self, stage: Stage, view: View, family: Family) -> Match {
        searching(stage, view, family).with(GROUP, self.group.as_u128())
    }

    /// Rules may overlap freely, as all their flows do the same.
    fn grants(self, rule: &Rule, view: View) -> impl Iterator<Item = Flow> {
        let at = |stage| self.searching(stage, view, rule.family);
        let base = match rule.peer {
            Peer::Any => at(Stage::Group),
            Peer::Prefix(prefix) => peer(at(Stage::Group), view, rule.direction, prefix),
            Peer::Remote(remote) => at(Stage::RemoteRule).with(REMOTE, remote.as_u128()),
        };
        let matches = match view {
            View::Connection => connection_service(base, rule.family, rule.service),
            View::Packet | View::StrayIcmp => packet_service(base, rule.family, rule.service),
        };
        let table = rules_table(rule.direction);
        let grant = move |matches| Flow::new(table, SECOND, matches, [Action::load(GRANTED, 1)]);
        matches.into_iter().map(grant)
    }

    /// Where no other rule of the group matched, looks for the peer in each remote in turn.
    fn remotes(self, alike: &[&Search]) -> Flow {
        let Search { direction, family, view, .. } = *alike[0];
        let table = rules_table(direction);
        let actions = alike.iter().take(Limit::Groups.max()).flat_map(|search| {
            [Action::set(REMOTE, search.remote.as_u128())]
                .into_iter()
                .chain(Stage::Member.run(table))
        });
        Flow::new(table, THIRD, self.searching(Stage::Group, view, family), actions)
    }
}

/// Once a rule has matched, nothing else does: the search ends early, and the datapath's cached
/// flow depends on no more of the packet than it must.
fn searching(stage: Stage, view: View, family: Family) -> Match {
    let base = view.at(stage).bits(GRANTED, 0).eth_type(family.eth_type());
    if view == View::Connection { base.ct_state(CtState::TRACKED, CtState::INVALID) } else { base }
}

/// Splits a match into requests and replies, for a header that the tracker does not record.
fn legs(base: &Match, [request, reply]: [Field; 2]) -> [(Match, Field); 2] {
    [
        (base.clone().ct_state(CtState::NONE, CtState::REPLY), request),
        (base.clone().ct_state(CtState::REPLY, CtState::NONE), reply),
    ]
}

fn peer(base: Match, view: View, direction: Direction, network: IpNet) -> Match {
    let (v4, v6) = match (view == View::Connection, direction) {
        (true, Direction::Ingress) => (Field::CT_NW_SRC, Field::CT_IPV6_SRC),
        (true, Direction::Egress) => (Field::CT_NW_DST, Field::CT_IPV6_DST),
        (false, Direction::Ingress) => (Field::IPV4_SRC, Field::IPV6_SRC),
        (false, Direction::Egress) => (Field::IPV4_DST, Field::IPV6_DST),
    };
    within(base, Family::of(network).pick(v4, v6), network)
}

fn connection_service(base: Match, family: Family, service: Service) -> Vec<Match> {
    let of = |protocol: u8| base.clone().with(Field::CT_NW_PROTO, protocol);
    // The userspace datapath reassembles for the tracker but forwards the fragments, and only the
    // first has ports. It alone can be refused, which makes the others useless.
    let later_fragments = |protocol| of(protocol).with(Field::IP_FRAG, LATER_FRAGMENT);
    match service {
        Service::Any => vec![base],
        Service::Protocol(protocol) => vec![of(protocol)],
        Service::Icmp { kind, code } => {
            let exact = icmp(of(family.icmp()), [Field::CT_TP_SRC, Field::CT_TP_DST], kind, code);
            vec![exact, later_fragments(family.icmp())]
        }
        Service::Ports { protocol, first, last } => {
            let mut fields = vec![(of(protocol), Field::CT_TP_DST)];
            if protocol == ip_proto::SCTP {
                // Before Open vSwitch 3.2, the userspace tracker records no ports for SCTP.
                fields.extend(legs(
                    &of(protocol).ip_proto(protocol),
                    [Field::SCTP_DST, Field::SCTP_SRC],
                ));
            }
            let ranges = fields.iter().flat_map(|(base, field)| range(base, *field, first, last));
            ranges.chain([later_fragments(protocol)]).collect()
        }
    }
}

fn packet_service(base: Match, family: Family, service: Service) -> Vec<Match> {
    match service {
        Service::Any => vec![base],
        Service::Protocol(protocol) => vec![base.ip_proto(protocol)],
        Service::Icmp { kind, code } => {
            let v6 = [Field::ICMPV6_TYPE, Field::ICMPV6_CODE];
            let fields = family.pick([Field::ICMP_TYPE, Field::ICMP_CODE], v6);
            // The switch reads every fragment as type 0, code 0.
            let whole = base.ip_proto(family.icmp()).masked(Field::IP_FRAG, 0, 1);
            vec![icmp(whole, fields, kind, code)]
        }
        Service::Ports { protocol, first, last } => {
            let field = match protocol {
                ip_proto::TCP => Field::TCP_DST,
                ip_proto::UDP => Field::UDP_DST,
                ip_proto::SCTP => Field::SCTP_DST,
                _ => return Vec::new(),
            };
            range(&base.ip_proto(protocol), field, first, last).collect()
        }
    }
}

fn icmp(base: Match, [type_field, code_field]: [Field; 2], kind: u8, code: Option<u8>) -> Match {
    code.into_iter().fold(base.with(type_field, kind), |base, code| base.with(code_field, code))
}

/// Covers `first..=last` with the fewest aligned blocks.
fn range(base: &Match, field: Field, first: u16, last: u16) -> impl Iterator<Item = Match> {
    let (mut next, end) = (u32::from(first), u32::from(last) + 1);
    std::iter::from_fn(move || {
        let size = 1 << (end - next).checked_ilog2()?.min(next.trailing_zeros());
        let block = base.clone().masked(field, next, !(size - 1) & 0xffff_u32);
        next += size;
        Some(block)
    })
}
