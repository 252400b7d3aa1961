//! The flows that report verdicts, on a host whose [`Settings::logging`] is set.
//!
//! An accept is reported from the rules' own table, straight after the search. So it is seen
//! wherever the packet goes next, and whatever kind of rule allowed it.

use ovs_lib::flow::{Action, CtState, Field, Flow, Match, OfPort, Value};
use ovs_lib::openflow::PacketIn;

use super::copies::Audience;
use super::state::{
    ARRIVED, COPIED, Conditions, EXCEPTION, FROM_FILTERED, GENERAL, GRANTED, OTHERWISE, RECORDS,
    SPECIFIC, STATELESS, Stage, TRACKED, rules_table,
};
use crate::common::{any, drop};
use crate::firewall::log::{Event, Reason, Report};
use crate::firewall::{Direction, Settings};
use crate::tables::{REG_PORT, int};

/// What reporting adds to the look-ups of a port's filter.
pub(super) const LOOK_UPS: usize = 2;

/// The flows that run `report` for one event of a port.
pub fn port_flows(port: OfPort, event: Event, report: &Action) -> [Flow; 2] {
    Direction::BOTH.map(|direction| {
        let (table, priority, matches) = match (event, direction) {
            (Event::Accept, _) => {
                (rules_table(direction), SPECIFIC, Stage::Searched.matches().is(GRANTED))
            }
            (Event::Drop, Direction::Ingress) => (int::DROP_HOOK, SPECIFIC, any().is(ARRIVED)),
            (Event::Drop, Direction::Egress) => (int::DROP_HOOK, GENERAL, any().is(FROM_FILTERED)),
        };
        Flow::new(table, priority, matches.with(REG_PORT, port), [report.clone()])
    })
}

/// What a packet from one of [`port_flows`] stands for.
pub fn read_report(event: Event, packet: &PacketIn) -> Report {
    let is_ingress = match event {
        Event::Accept => packet.table == int::INGRESS_RULES,
        Event::Drop => ARRIVED.is_in(packet),
    };
    let direction = if is_ingress { Direction::Ingress } else { Direction::Egress };
    Report { event, direction, reason: (event == Event::Drop).then(|| reason(packet)) }
}

fn reason(packet: &PacketIn) -> Reason {
    let is_at = |stages: &[Stage]| stages.iter().any(|stage| stage.is_in(packet));
    let has = |flag: CtState| packet.read(Field::CT_STATE) & Value::from(flag).0 != 0;
    if is_at(&[Stage::Source, Stage::OwnMac, Stage::Target]) {
        Reason::Spoofed
    } else if is_at(&[Stage::OwnAddress, Stage::Reassembled]) {
        Reason::Forbidden
    } else if STATELESS.is_in(packet) || !TRACKED.is_in(packet) || has(CtState::NEW) {
        Reason::NoRule
    } else if has(CtState::INVALID) {
        Reason::Invalid
    } else {
        // This covers the packet that marks its connection, whose state that commit has cleared.
        Reason::Revoked
    }
}

/// Lets a port's flows see the outcome of a search of its rules.
pub(super) fn after_search(settings: &Settings, direction: Direction) -> Vec<Action> {
    let hook = settings.logging.map(|_| Stage::Searched.run(rules_table(direction)));
    hook.into_iter().flatten().collect()
}

/// Drops a packet that no rule allows where others can see it go, and which way it was going.
pub(super) fn refusal(settings: &Settings, direction: Direction) -> Vec<Action> {
    let is_marked = settings.logging.is_some() && direction == Direction::Ingress;
    is_marked.then(|| ARRIVED.set()).into_iter().chain([Action::resubmit(int::DROP_HOOK)]).collect()
}

pub(super) fn base(settings: &Settings) -> Vec<Flow> {
    if settings.logging.is_none() {
        return Vec::new();
    }
    let at = || Stage::Searched.matches();
    let mut flows = Vec::new();
    for table in Direction::BOTH.map(rules_table) {
        let stateful = at().is(RECORDS).unless(STATELESS);
        flows.extend([
            drop(table, EXCEPTION, stateful.ct_state(CtState::TRACKED, CtState::NEW)),
            drop(table, OTHERWISE, at()),
        ]);
    }
    // A flood is judged once for many ports, and was addressed to none of them.
    let (table, copied) = (int::INGRESS_RULES, |base: Match| base.is(COPIED));
    flows.extend(Audience::crowds(copied(at())).map(|crowd| drop(table, EXCEPTION, crowd)));
    let addressed = Audience::holders(copied(Stage::Verdict.matches()));
    flows.push(Flow::new(table, GENERAL + 1, addressed, refusal(settings, Direction::Ingress)));
    flows
}
