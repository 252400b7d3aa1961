//! The packets that are in the tracker while our flows replace those of Neutron's agent.
//!
//! The datapath caches the ways to and from the tracker apart, and renews them one at a time. So for
//! a moment, packets begin in that agent's filter and come back to ours, with no stage. That agent
//! has checked their source, and uses the same port and VLAN registers, zones and tables of rules.

use ovs_lib::flow::{Action, CtState, Flow};

use super::state::{FROM_MANAGED, STATE, Stage, TRACKED, rules_table};
use crate::common::any;
use crate::firewall::Direction;

/// After a hand-back, that agent's flows for a port decide all of its packets above this.
const PRIORITY: u16 = 1;

/// Has our rules judge such a packet.
pub(super) fn base() -> Vec<Flow> {
    let resume = |direction| {
        let table = rules_table(direction);
        let flags = [Some(TRACKED), FROM_MANAGED.when(direction == Direction::Egress)];
        let actions = [Stage::Rules.enter(flags.into_iter().flatten()), Action::resubmit(table)];
        let stageless = any().with(STATE, 0).ct_state(CtState::TRACKED, CtState::NONE);
        Flow::new(table, PRIORITY, stageless, actions)
    };
    Direction::BOTH.map(resume).into()
}
