//! A packet's way through a port's filter: to the tracker, to the rules, and back for the verdict.

use ovs_lib::flow::{Action, CtState, Field, Flow, Match, Subfield, TableId, eth_type, ip_proto};

use super::copies::Audience;
use super::drops::dismiss;
use super::state::{
    BY_MARK, COPIED, COSTLY, Conditions, EXCEPTION, GENERAL, GRANTED, INSPECTED, OTHERWISE,
    RECORDED, RECORDS, SPECIFIC, STATELESS, Stage, TRACKED, View, conntrack, rules_table, track,
};
use super::switching::accept;
use super::{log, search};
use crate::common::{drop, icmpv6};
use crate::firewall::drops::Reason;
use crate::firewall::essential::{self, Control, UNTRACKABLE};
use crate::firewall::{Direction, Family, FilteredPort, Policy, Settings};
use crate::tables::{REG_PORT, int};

/// The conntrack mark of a connection that the rules no longer allow. No verdict here depends on
/// it, but Neutron's agent relies on it after a hand-back.
const MARK_REVOKED: u32 = 1;

/// Takes a packet through a port's ingress filter, and delivers it if that passes it.
pub(super) fn arrive(policy: &Policy, port: &FilteredPort) -> [Action; 3] {
    let is_costly = search::cost(policy, port) > search::SHARED_LOOK_UPS;
    let flags = [STATELESS.when(policy.is_stateless(port)), COSTLY.when(is_costly)];
    [
        Action::set(REG_PORT, port.ofport),
        Stage::Arriving.begin(flags.into_iter().flatten()),
        Action::resubmit(int::INGRESS_BASE),
    ]
}

/// Tells the tracker, if it needs telling, of a packet that every filter on its way has passed.
/// Waiting until then keeps refused packets off record.
pub(super) fn record() -> [Action; 2] {
    Stage::Record.run(int::EGRESS_HOOK)
}

/// A flow that changes the `packets` that every filter has passed, just before they are sent on.
///
/// `unmark` must keep a packet from matching again. A packet that is copied to several ports is left
/// as it is, since the next port's filter has yet to see it.
pub fn before_delivery(
    packets: Match,
    unmark: Action,
    changes: impl IntoIterator<Item = Action>,
) -> Flow {
    let actions = [unmark, Action::resubmit(int::EGRESS_HOOK)].into_iter().chain(changes);
    Flow::new(
        int::EGRESS_HOOK,
        EXCEPTION + 10,
        Stage::Record.among(packets).unless(COPIED),
        actions,
    )
}

/// A flow that runs `aside` on a copy of the `packets` that every filter has passed, whether they
/// go to one port or to several. `unmark` must keep a packet from matching again.
pub fn once_passed(packets: Match, unmark: Action, aside: Vec<Action>) -> Flow {
    let actions = [unmark, Action::resubmit(int::EGRESS_HOOK), Action::Clone(aside.into())];
    Flow::new(int::EGRESS_HOOK, EXCEPTION + 11, Stage::Record.among(packets), actions)
}

pub(super) fn base(settings: &Settings) -> Vec<Flow> {
    let mut flows = arriving(settings);
    for direction in Direction::BOTH {
        flows.extend(views(settings, direction));
        flows.extend(refusal(direction));
    }
    flows.extend(passage());
    flows.extend(records());
    flows
}

/// What is on its way to a filtered port.
fn arriving(settings: &Settings) -> Vec<Flow> {
    let table = int::INGRESS_BASE;
    let at = || Stage::Arriving.matches();
    let exempt = |matches| {
        let actions = [GRANTED.set()].into_iter().chain(Stage::Verdict.run(int::INGRESS_RULES));
        Flow::new(table, EXCEPTION, matches, actions)
    };
    let mut flows = vec![Flow::new(table, OTHERWISE, at(), Stage::Verdict.run(int::INGRESS_RULES))];
    let other_types = settings.permitted_ethertypes.iter().chain([&eth_type::ARP]);
    flows.extend(other_types.map(|&kind| exempt(at().eth_type(kind))));
    for family in Family::BOTH {
        let ip = || at().family(family);
        let allowed = essential::allowed(Direction::Ingress, family).iter();
        flows.extend(allowed.map(|&control| exempt(matching(ip(), control))));
        let rules = || Stage::Rules.run(int::INGRESS_RULES);
        flows.extend([
            // Copies have been tracked already, if they are to be at all.
            Flow::new(table, SPECIFIC + 2, ip().is(COPIED), rules()),
            // The switch counts look-ups afresh behind the tracker.
            Flow::new(
                table,
                SPECIFIC + 1,
                ip().is(COSTLY),
                track(Stage::Rules, int::INGRESS_RULES),
            ),
            // Sender and receiver share a zone, so one visit to the tracker serves both.
            Flow::new(table, SPECIFIC, ip().is(TRACKED), rules()),
        ]);
        flows.extend(to_rules(table, ip(), Direction::Ingress));
    }
    flows
}

/// Sends IP on to the rules, through the tracker unless the port is stateless. Even then fragments
/// go that way, as only the tracker reassembles.
pub(super) fn to_rules(table: TableId, ip: Match, direction: Direction) -> [Flow; 4] {
    let rules = rules_table(direction);
    let tracked = || track(Stage::Rules, rules);
    [
        Flow::new(table, SPECIFIC + 3, ip.clone().ip_proto(UNTRACKABLE), Stage::Rules.run(rules)),
        Flow::new(table, GENERAL + 2, ip.clone().fragment(), tracked()),
        Flow::new(table, GENERAL + 1, ip.clone().is(STATELESS), Stage::Rules.run(rules)),
        Flow::new(table, GENERAL, ip, [INSPECTED.set()].into_iter().chain(tracked())),
    ]
}

/// Chooses the view in which the rules judge a packet, searches them, and asks for the verdict.
fn views(settings: &Settings, direction: Direction) -> Vec<Flow> {
    let table = rules_table(direction);
    let at = || Stage::Rules.matches();
    let fragments = |base: Match| Family::BOTH.map(|family| base.clone().family(family).fragment());
    let related = |base: Match| base.ct_state(CtState::RELATED, CtState::NONE);
    let invalid = at().ct_state(CtState::TRACKED | CtState::INVALID, CtState::NONE);
    let lone_request = request(at().is(STATELESS)).ct_state(CtState::NONE, CtState::RELATED);
    let hidden = |leg: Match| fragments(leg.clone()).into_iter().chain([related(leg)]).collect();
    let (own, other) = (direction, direction.opposite());
    // The first that fits is taken: the packets, their view, whose rules, and whether state counts.
    let cases: [(Vec<Match>, _, _, _); 7] = [
        (vec![at().unless(TRACKED), invalid], View::Request, own, false),
        (fragments(lone_request).into(), View::Record, own, false),
        (vec![at().is(STATELESS)], View::Request, own, false),
        (hidden(request(at())), View::Record, own, true),
        (hidden(reply(at())), View::Record, other, true),
        (vec![request(at())], View::Request, own, true),
        (vec![reply(at())], View::Reply, other, true),
    ];
    let mut flows = vec![Flow::new(table, OTHERWISE, at(), Stage::Refused.run(table))];
    for ((packets, view, rules, is_stateful), priority) in
        cases.into_iter().zip((0..=EXCEPTION).rev())
    {
        let actions = || {
            let search = Stage::Groups.run(rules_table(view.side(rules)));
            let prepare = is_stateful.then(|| RECORDS.set()).into_iter().chain([view.load()]);
            let report = log::after_search(settings, direction);
            prepare.chain(search).chain(report).chain(Stage::Verdict.run(table))
        };
        flows.extend(
            packets.into_iter().map(|packet| Flow::new(table, priority, packet, actions())),
        );
    }
    flows
}

/// The verdict on what no rule allows.
fn refusal(direction: Direction) -> Vec<Flow> {
    let table = rules_table(direction);
    let at = || Stage::Verdict.matches();
    let mut flows = vec![Flow::new(table, BY_MARK - 1, at(), Stage::Refused.run(table))];
    if direction == Direction::Ingress {
        // A copy may not even be meant for this port, so it says nothing about its connection. It is
        // one of the port's drops only if it was addressed to the port.
        let addressed = Audience::holders(at().is(COPIED));
        flows.push(Flow::new(table, GENERAL + 1, addressed, Stage::Refused.run(table)));
        flows.push(drop(table, GENERAL, at().is(COPIED)));
    }
    let refused = || Stage::Refused.matches();
    let because = |priority, matches, reason| {
        Flow::new(table, priority, matches, dismiss((direction, reason)))
    };
    for family in Family::BOTH {
        let live = established(at().is(RECORDS).unless(STATELESS).family(family), 0);
        let actions = [mark(MARK_REVOKED)].into_iter().chain(dismiss((direction, Reason::Revoked)));
        flows.push(Flow::new(table, BY_MARK, live, actions));
        flows.push(because(GENERAL, refused().family(family), Reason::NoRule));
    }
    let tracked = |set, unset| refused().is(TRACKED).unless(STATELESS).ct_state(set, unset);
    let known = tracked(CtState::TRACKED, CtState::NEW | CtState::INVALID);
    let invalid = tracked(CtState::TRACKED | CtState::INVALID, CtState::NONE);
    flows.extend([
        because(SPECIFIC, known, Reason::Revoked),
        because(SPECIFIC, invalid, Reason::Invalid),
        because(OTHERWISE, refused(), Reason::EtherType),
    ]);
    flows
}

/// The verdict on what a rule allows, or needs none.
fn passage() -> [Flow; 4] {
    let table = int::INGRESS_RULES;
    let granted = || Stage::Verdict.matches().is(GRANTED);
    let deliver = || record().into_iter().chain([output()]);
    let opening = deliver().chain([Action::resubmit(int::INGRESS_HOOK)]);
    [
        Flow::new(int::EGRESS_RULES, SPECIFIC, granted(), accept()),
        Flow::new(table, EXCEPTION, granted().is(COPIED), Stage::Class.run(int::INGRESS_BASE)),
        Flow::new(table, SPECIFIC + 1, new(granted().is(RECORDS)), opening),
        Flow::new(table, SPECIFIC, granted(), deliver()),
    ]
}

/// What the tracker must be told: that a connection is new, or is allowed again.
fn records() -> Vec<Flow> {
    let table = int::EGRESS_HOOK;
    let mut flows = vec![
        drop(table, OTHERWISE, Stage::Record.matches().unless(RECORDS)),
        drop(table, BY_MARK - 1, Stage::Record.matches()),
    ];
    for family in Family::BOTH {
        let due = || Stage::Record.matches().unless(RECORDED).family(family);
        let open = vec![Action::resubmit(int::NEW_CONNECTION), conntrack().commit().into()];
        for (matches, tell) in
            [(new(due()), open), (established(due(), MARK_REVOKED), vec![mark(0)])]
        {
            // The next copy needs the packet's state, which a commit clears. And the userspace
            // tracker would let out every fragment, the first too, with the last port's copy.
            let aside = [Action::Clone(tell.clone().into()), RECORDED.set()];
            flows.push(Flow::new(table, BY_MARK + 1, matches.clone().is(COPIED), aside));
            flows.push(Flow::new(table, BY_MARK, matches, tell));
        }
    }
    flows
}

pub(super) fn request(base: Match) -> Match {
    base.ct_state(CtState::TRACKED, CtState::INVALID | CtState::REPLY)
}

pub(super) fn reply(base: Match) -> Match {
    base.ct_state(CtState::TRACKED | CtState::REPLY, CtState::INVALID)
}

fn new(base: Match) -> Match {
    base.ct_state(CtState::NEW, CtState::ESTABLISHED)
}

fn established(base: Match, mark: u32) -> Match {
    base.ct_state(CtState::ESTABLISHED, CtState::RELATED).with(Field::CT_MARK, mark)
}

pub(super) fn matching(ip: Match, control: Control) -> Match {
    match control {
        Control::Udp { src, dst } => {
            ip.ip_proto(ip_proto::UDP).with(Field::UDP_SRC, src).with(Field::UDP_DST, dst)
        }
        Control::Icmpv6(kind) => icmpv6(ip, kind),
        Control::Igmp => ip.ip_proto(control.protocol()).ip_dst(essential::MULTICAST),
    }
}

/// Sends the packet to the port in the port register.
pub(super) fn output() -> Action {
    Action::output_from(Subfield::new(REG_PORT, 0, 16))
}

fn mark(value: u32) -> Action {
    conntrack().commit().exec([Action::set(Field::CT_MARK, value)]).into()
}
