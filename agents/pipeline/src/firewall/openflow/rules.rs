//! The flows of a group's rules. Each rule has one set for each [`View`].

use std::collections::{BTreeMap, BTreeSet};

use net_support::Gather;
use neutron_types::SecurityGroupId;
use ovs_lib::flow::{Action, CtState, Field, Flow, Match, ip_proto};

use super::search::{peer, recorded_peer};
use super::state::{
    BY_RECORD, Conditions, GRANTED, GROUP, REMOTE, SPECIFIC, Stage, View, rules_table,
};
use crate::firewall::rule::{Peer, Rule, Service};
use crate::firewall::spoofing::within;
use crate::firewall::{Driver, Family, Limit, Policy, Remote};

/// `ip_frag=later`.
const LATER_FRAGMENT: u8 = 3;

/// A group's flows, and the remotes whose members of each family they search.
pub(super) fn compile(
    policy: &Policy,
    group: SecurityGroupId,
) -> (Vec<Flow>, BTreeSet<(Remote, Family)>) {
    let at = |stage: Stage, view, family| {
        stage.matches().with(GROUP, group.as_u128()).view(view).family(family)
    };
    let mut flows = Vec::new();
    let mut remotes = BTreeMap::<_, BTreeSet<_>>::new();
    for rule in policy.rules(group).iter().filter(|rule| rule.obstacle(Driver::OpenFlow).is_none())
    {
        for view in View::ALL {
            flows.extend(grants(rule, view, |stage| at(stage, view, rule.family)));
        }
        if let Some(remote) = rule.remote() {
            remotes.entry((rule.direction, rule.family)).or_default().insert(remote);
        }
    }
    for (&(direction, family), remotes) in &remotes {
        flows.extend(View::ALL.map(|view| {
            let table = rules_table(view.side(direction));
            let searches = remotes.iter().take(Limit::Groups.max()).flat_map(|remote| {
                [Action::set(REMOTE, remote.as_u128())].into_iter().chain(Stage::Member.run(table))
            });
            Flow::new(table, SPECIFIC, at(Stage::Remotes, view, family), searches)
        }));
    }
    let searched = remotes
        .into_iter()
        .flat_map(|((_, family), remotes)| remotes.into_iter().map(move |remote| (remote, family)));
    (flows, searched.gather())
}

/// Rules may overlap freely, as all their flows do the same.
fn grants(rule: &Rule, view: View, at: impl Fn(Stage) -> Match) -> impl Iterator<Item = Flow> {
    let Rule { direction, family, service, .. } = *rule;
    let (side, is_by_record) = (view.side(direction), view == View::Record);
    let base = match rule.peer {
        Peer::Any => at(Stage::AnyPeer),
        Peer::Prefix(prefix) if is_by_record => {
            within(at(Stage::Prefix), recorded_peer(direction, family), prefix)
        }
        Peer::Prefix(prefix) => within(at(Stage::Prefix), peer(side, family), prefix),
        Peer::Remote(remote) => at(Stage::RemoteRule).with(REMOTE, remote.as_u128()),
    };
    let (matches, lowest) = match is_by_record {
        true => (recorded_service(base, family, service), BY_RECORD),
        false => (shown_service(base, family, service, view), SPECIFIC),
    };
    // A broad rule goes first, so that the look-up ends before it has read the ports.
    let breadth = match service {
        Service::Any => 2,
        Service::Protocol(_) => 1,
        Service::Ports { .. } | Service::Icmp { .. } => 0,
    };
    let grant =
        move |matches| Flow::new(rules_table(side), lowest + breadth, matches, [GRANTED.set()]);
    matches.into_iter().map(grant)
}

/// The packets whose own headers show a service: its requests, or its replies.
fn shown_service(base: Match, family: Family, service: Service, view: View) -> Vec<Match> {
    let is_reply = view == View::Reply;
    match service {
        Service::Any => vec![base],
        Service::Protocol(protocol) => vec![base.ip_proto(protocol)],
        Service::Icmp { kind, code } => {
            let v6 = [Field::ICMPV6_TYPE, Field::ICMPV6_CODE];
            let fields = family.pick([Field::ICMP_TYPE, Field::ICMP_CODE], v6);
            // The switch reads every fragment as type 0, code 0.
            let whole = base.ip_proto(family.icmp()).masked(Field::IP_FRAG, 0, 1);
            let kind = if is_reply { answer(family, kind) } else { Some(kind) };
            kind.map(|kind| icmp(whole, fields, kind, code)).into_iter().collect()
        }
        Service::Ports { protocol, first, last } => {
            let [src, dst] = match protocol {
                ip_proto::TCP => [Field::TCP_SRC, Field::TCP_DST],
                ip_proto::UDP => [Field::UDP_SRC, Field::UDP_DST],
                ip_proto::SCTP => [Field::SCTP_SRC, Field::SCTP_DST],
                _ => return Vec::new(),
            };
            range(base.ip_proto(protocol), if is_reply { src } else { dst }, first, last).collect()
        }
    }
}

/// The packets whose connection is on record as one of a service.
fn recorded_service(base: Match, family: Family, service: Service) -> Vec<Match> {
    let base = base.ct_state(CtState::TRACKED, CtState::INVALID);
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
            let ranges = range(of(protocol), Field::CT_TP_DST, first, last);
            ranges.chain([later_fragments(protocol)]).collect()
        }
    }
}

/// The ICMP type that answers a query: echo, timestamp, information or address mask.
fn answer(family: Family, query: u8) -> Option<u8> {
    match (family, query) {
        (Family::V4, 8) => Some(0),
        (Family::V4, 13 | 15 | 17) | (Family::V6, 128 | 139) => Some(query + 1),
        _ => None,
    }
}

fn icmp(base: Match, [type_field, code_field]: [Field; 2], kind: u8, code: Option<u8>) -> Match {
    code.into_iter().fold(base.with(type_field, kind), |base, code| base.with(code_field, code))
}

/// Covers `first..=last` with the fewest aligned blocks.
fn range(base: Match, field: Field, first: u16, last: u16) -> impl Iterator<Item = Match> {
    let (mut next, end) = (u32::from(first), u32::from(last) + 1);
    std::iter::from_fn(move || {
        let size = 1 << (end - next).checked_ilog2()?.min(next.trailing_zeros());
        let block = base.clone().masked(field, next, !(size - 1) & 0xffff_u32);
        next += size;
        Some(block)
    })
}
