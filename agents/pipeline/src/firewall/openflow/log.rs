//! The flows that report verdicts, on a host whose [`Settings::logging`] is set.
//!
//! An accept is reported from the rules' own table, straight after the search. So it is seen
//! wherever the packet goes next, and whatever kind of rule allowed it.

use ovs_lib::flow::{Action, CtState, Flow, OfPort};
use ovs_lib::openflow::PacketIn;

use super::copies::Audience;
use super::drops;
use super::state::{
    COPIED, Conditions, EXCEPTION, GRANTED, OTHERWISE, RECORDS, SPECIFIC, STATELESS, Stage,
    rules_table,
};
use crate::common::drop;
use crate::firewall::log::{Event, Report};
use crate::firewall::{Direction, Settings};
use crate::tables::{REG_PORT, int};

/// What reporting adds to the look-ups of a port's filter.
pub(super) const LOOK_UPS: usize = 2;

/// The flows that run `report` for one event of a port.
pub fn port_flows(port: OfPort, event: Event, report: &Action) -> [Flow; 2] {
    Direction::BOTH.map(|direction| {
        let (table, matches) = match event {
            Event::Accept => {
                (rules_table(direction), Stage::Searched.matches().is(GRANTED).with(REG_PORT, port))
            }
            Event::Drop => (int::DROP_HOOK, drops::loggable(port, direction)),
        };
        Flow::new(table, SPECIFIC, matches, [report.clone()])
    })
}

/// What a packet from one of [`port_flows`] stands for.
pub fn read_report(event: Event, packet: &PacketIn) -> Report {
    let (direction, reason) = drops::cause(packet).filter(|_| event == Event::Drop).unzip();
    let searched = Direction::BOTH.into_iter().find(|&side| rules_table(side) == packet.table);
    Report { event, direction: direction.or(searched).unwrap_or(Direction::Egress), reason }
}

/// Lets a port's flows see the outcome of a search of its rules.
pub(super) fn after_search(settings: &Settings, direction: Direction) -> Vec<Action> {
    let hook = settings.logging.map(|_| Stage::Searched.run(rules_table(direction)));
    hook.into_iter().flatten().collect()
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
    let crowds = Audience::crowds(at().is(COPIED));
    flows.extend(crowds.map(|crowd| drop(int::INGRESS_RULES, EXCEPTION, crowd)));
    flows
}
