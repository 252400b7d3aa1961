//! The search of a port's rules, as a chain of look-ups with the ids in registers: port to groups,
//! group to remotes, remote to the peer's address, and back to the rules for that remote. No flow
//! names two of port, rule and member, so their numbers add up and never multiply.
//!
//! Whatever a search looks at narrows the datapath's cached flow. So it goes through all of a
//! port's groups for rules that name no peer, then for prefixes, and only then for remotes, and it
//! ends at the first rule that matches.

use ovs_lib::flow::{Action, Field, Flow, Match};

use super::log;
use super::state::{
    Conditions, EXCEPTION, GRANTED, GROUP, NOT_BY_RECORD, OTHERWISE, REMOTE, SEARCHING, SPECIFIC,
    SUBSTITUTED, Stage, View, rules_table,
};
use super::verdict::{reply, request};
use crate::common::{any, drop};
use crate::firewall::policy::Outline;
use crate::firewall::port::Address;
use crate::firewall::spoofing::within;
use crate::firewall::{Direction, Family, FilteredPort, Limit, Policy, Remote};
use crate::tables::REG_PORT;

/// The switch allows a packet 4,096 look-ups between two visits to the datapath. This many are
/// left for the filters of receivers, after other bridges have had a few.
pub(super) const OWN_LOOK_UPS: usize = 3800;
/// This many are left after the sender's search too, even one at [`Limit::Groups`].
pub(super) const SHARED_LOOK_UPS: usize = OWN_LOOK_UPS - 3 * Limit::Groups.max();
/// What a port's filter takes besides its search. Counting a drop is its longest way.
const FILTER_LOOK_UPS: usize = 9;

/// The steps that fit one flow, and the stages that are enough for a port at its limit.
const PAGE: usize = 800;
const PAGES: [Stage; 4] = [Stage::Groups, Stage::Groups2, Stage::Groups3, Stage::Groups4];

/// The most look-ups that a port's filter can take.
pub(super) fn cost(policy: &Policy, port: &FilteredPort) -> usize {
    let of_group = |outline: Outline| passes(outline).count() + 3 * outline.most_remotes();
    let own = FILTER_LOOK_UPS + policy.settings().logging.map_or(0, |_| log::LOOK_UPS);
    own + port.groups.iter().map(|&id| of_group(policy.outline(id))).sum::<usize>()
}

/// The stages at which a group has rules.
fn passes(outline: Outline) -> impl Iterator<Item = Stage> {
    let all = [
        (Stage::AnyPeer, outline.has_any_peer),
        (Stage::Prefix, outline.has_prefix),
        (Stage::Remotes, outline.most_remotes() > 0),
    ];
    all.into_iter().filter_map(|(stage, has_rules)| has_rules.then_some(stage))
}

/// Searches a port's groups, in the table of each side.
pub(super) fn groups(policy: &Policy, port: &FilteredPort) -> Vec<Flow> {
    let groups = port.groups.iter().take(Limit::Groups.max());
    let mut steps: Vec<_> =
        groups.flat_map(|&id| passes(policy.outline(id)).map(move |stage| (stage, id))).collect();
    steps.sort_by_key(|&(stage, _)| stage as u8);
    let mut flows = Vec::new();
    for table in Direction::BOTH.map(rules_table) {
        let mut pages = steps.chunks(PAGE).zip(PAGES).peekable();
        while let Some((page, stage)) = pages.next() {
            let searches = page.iter().flat_map(|(stage, group)| {
                [Action::set(GROUP, group.as_u128())].into_iter().chain(stage.run(table))
            });
            let rest = pages.peek().into_iter().flat_map(|(_, next)| next.run(table));
            let matches = stage.matches().with(REG_PORT, port.ofport);
            flows.push(Flow::new(table, SPECIFIC, matches, searches.chain(rest)));
        }
    }
    flows
}

/// Finds one of a remote's addresses, as the source on one side and the destination on the other.
pub(super) fn member(remote: Remote, address: Address) -> [Flow; 2] {
    Direction::BOTH.map(|side| {
        let (table, family) = (rules_table(side), Family::of(address.network));
        let at = Stage::Member.matches().with(REMOTE, remote.as_u128()).family(family);
        let matches = match address.mac {
            Some(mac) => at.with(peer_mac(side), mac),
            None => within(at, peer(side, family), address.network),
        };
        Flow::new(table, SPECIFIC, matches, Stage::RemoteRule.run(table))
    })
}

/// The ends of a search: it has found a rule, or has nothing more to try here.
pub(super) fn base() -> Vec<Flow> {
    let searching = || any().bits(SEARCHING, 1);
    let mut flows = Vec::new();
    for side in Direction::BOTH {
        let table = rules_table(side);
        flows.extend([
            drop(table, EXCEPTION, searching().is(GRANTED)),
            drop(table, OTHERWISE, searching().view(View::Request)),
            drop(table, OTHERWISE, searching().view(View::Reply)),
            drop(table, NOT_BY_RECORD, searching()),
        ]);
        flows.extend(Family::BOTH.into_iter().flat_map(|family| substitution(side, family)));
    }
    flows
}

/// Members are found by a packet's own addresses. For one that is judged by its connection's
/// record, the record's peer is put in their place for the length of the look-up.
fn substitution(side: Direction, family: Family) -> [Flow; 2] {
    let table = rules_table(side);
    let at = || Stage::Member.matches().view(View::Record).unless(SUBSTITUTED).family(family);
    let address = (recorded_peer(side, family), peer(side, family));
    let mac = (peer_mac(side.opposite()), peer_mac(side));
    let substitute = |matches: Match, moves: &[(Field, Field)]| {
        let before =
            moves.iter().flat_map(|&(from, to)| [Action::push(to), Action::copy(from, to)]);
        let look = [SUBSTITUTED.set(), Action::resubmit(table), SUBSTITUTED.clear()];
        let after = moves.iter().rev().map(|&(_, to)| Action::pop(to));
        Flow::new(table, SPECIFIC + 1, matches, before.chain(look).chain(after))
    };
    [substitute(request(at()), &[address]), substitute(reply(at()), &[address, mac])]
}

/// The field that holds the peer's address, in the table of `side`.
pub(super) fn peer(side: Direction, family: Family) -> Field {
    match side {
        Direction::Ingress => family.pick(Field::IPV4_SRC, Field::IPV6_SRC),
        Direction::Egress => family.pick(Field::IPV4_DST, Field::IPV6_DST),
    }
}

/// The field that holds it in the record of a connection that was opened in this direction.
pub(super) fn recorded_peer(opened: Direction, family: Family) -> Field {
    match opened {
        Direction::Ingress => family.pick(Field::CT_NW_SRC, Field::CT_IPV6_SRC),
        Direction::Egress => family.pick(Field::CT_NW_DST, Field::CT_IPV6_DST),
    }
}

fn peer_mac(side: Direction) -> Field {
    if side == Direction::Ingress { Field::ETH_SRC } else { Field::ETH_DST }
}
