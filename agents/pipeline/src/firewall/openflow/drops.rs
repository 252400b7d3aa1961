//! The way out for a dropped packet, on which it is sampled, counted and logged.
//!
//! ```text
//! any drop ─► 93: its port's flow ─► 93: the counting flow ─► 93: the `log` extension's flow
//!                 └─► meter ─► agent     └─► 64: a counter, learned when it is first needed
//! ```
//!
//! These flows read only registers, so they narrow no cached flow. The meter is in the datapath, so
//! what is above its rate causes no upcall. A port has up to eleven causes and seldom meets more than
//! two, which is why the counters are learned and not installed.

use neutron_types::PortId;
use ovs_lib::flow::{Action, Cookie, Field, Flow, Learn, Match, OfPort, Subfield, TableId};
use ovs_lib::openflow::{FlowStats, PacketIn};

use super::state::{EXCEPTION, STATE};
use crate::common::any;
use crate::firewall::Direction;
use crate::firewall::drops::{Cause, Reason};
use crate::tables::{COOKIE, REG_PORT, int};

/// The lowest bit is set for ingress, and the others are the [`Reason`].
const CAUSE: Subfield = Subfield::new(STATE, 24, 5);
const IS_INGRESS: Subfield = Subfield::new(STATE, 24, 1);
const STEP: Subfield = Subfield::new(STATE, 29, 2);
/// The lower bit of the step, which is set at the steps that a log may see.
const IS_LOGGABLE: Subfield = Subfield::new(STATE, 29, 1);
const CAUSE_AND_STEP: Subfield = Subfield::new(STATE, 24, 7);
/// The port's id, which unlike its OpenFlow port is still its own when a counter or a sample is read.
const PORT_ID: Field = Field::xxreg(3);

/// How long a counter lasts after its last packet.
const COUNTER_SECONDS: u16 = 3600;
/// Some ten for each port of a very large host. Those of ports that have left count until they expire.
const MAX_COUNTERS: u32 = 20_000;

/// None is zero, so that what Neutron's agent drops matches no flow here.
#[derive(Clone, Copy)]
enum Step {
    Dropped = 1,
    Named = 2,
    Counted = 3,
}

impl Step {
    fn run(self) -> [Action; 2] {
        [Action::load(STEP, self as u8), Action::resubmit(int::DROP_HOOK)]
    }
}

/// Drops a packet of the port in the port register.
pub(super) fn dismiss((direction, reason): Cause) -> [Action; 2] {
    let cause = (reason as u8) << 1 | u8::from(direction == Direction::Ingress);
    let begin = (Step::Dropped as u8) << CAUSE.width() | cause;
    [Action::load(CAUSE_AND_STEP, begin), Action::resubmit(int::DROP_HOOK)]
}

/// Drops what the port in the port register has sent.
pub(super) fn refuse(table: TableId, priority: u16, matches: Match, reason: Reason) -> Flow {
    Flow::new(table, priority, matches, dismiss((Direction::Egress, reason)))
}

/// Drops what a port has sent, ahead of the table that loads the port register.
pub(crate) fn refuse_sent(table: TableId, priority: u16, matches: Match, reason: Reason) -> Flow {
    let sender = Action::copy(Field::IN_PORT, Subfield::new(REG_PORT, 0, 16));
    let actions = [sender].into_iter().chain(dismiss((Direction::Egress, reason)));
    Flow::new(table, priority, matches, actions)
}

fn at(port: OfPort, direction: Direction) -> Match {
    any().with(REG_PORT, port).bits(IS_INGRESS, u8::from(direction == Direction::Ingress))
}

/// The drops of one side of a port, whether or not any flow counts them.
pub(super) fn loggable(port: OfPort, direction: Direction) -> Match {
    at(port, direction).bits(IS_LOGGABLE, 1)
}

/// Has the drops of one side of a port counted, and runs `sample` for each.
pub fn port_flow(id: PortId, port: OfPort, direction: Direction, sample: Option<Action>) -> Flow {
    let name = Action::set(PORT_ID, id.as_u128());
    let actions = [name].into_iter().chain(sample).chain(Step::Named.run());
    let dropped = at(port, direction).bits(STEP, Step::Dropped as u8);
    Flow::new(int::DROP_HOOK, EXCEPTION, dropped, actions)
}

/// The flow that every [`port_flow`] leads to.
pub fn counting_flow() -> Flow {
    // To enforce the limit, the switch goes over every flow that has the learned one's cookie.
    let learn = Learn::new(int::DROP_COUNTERS, 1)
        .cookie(Cookie(COOKIE.0 ^ 0x80))
        .hard_timeout(COUNTER_SECONDS)
        .limit(MAX_COUNTERS)
        .match_field(PORT_ID, PORT_ID)
        .match_field(CAUSE, CAUSE);
    // Neutron's agent must be able to read the table that it sweeps, and does not look inside a clone.
    let count = Action::Clone([Action::resubmit(int::DROP_COUNTERS), learn.into()].into());
    let actions = [count].into_iter().chain(Step::Counted.run());
    Flow::new(int::DROP_HOOK, EXCEPTION, any().bits(STEP, Step::Named as u8), actions)
}

/// Why a packet that has come from the drop hook was dropped.
pub(super) fn cause(packet: &PacketIn) -> Option<Cause> {
    decode(packet.read(CAUSE))
}

/// What a packet from a [`port_flow`] stands for.
pub fn read_sample(packet: &PacketIn) -> Option<(PortId, Cause)> {
    Some((PortId::from_u128(packet.read(PORT_ID)), cause(packet)?))
}

/// What a flow of [`int::DROP_COUNTERS`] counts, and how many packets it has counted.
pub fn read_counter(counter: &FlowStats) -> Option<(PortId, Cause, u64)> {
    let matches = &counter.flow.key.matches;
    let id = (12..16).try_fold(0, |id, part| Some(id << 32 | matches.get(Field::reg(part))?))?;
    let cause = decode(matches.get_masked(STATE)?.0 >> CAUSE.offset())?;
    // The packet that it was learned from did not match it.
    Some((PortId::from_u128(id), cause, counter.packets.saturating_add(1)))
}

fn decode(cause: u128) -> Option<Cause> {
    let direction = if cause & 1 == 1 { Direction::Ingress } else { Direction::Egress };
    Some((direction, Reason::ALL.into_iter().find(|&reason| reason as u128 == cause >> 1)?))
}
