//! The flows that one port has to itself.

use ovs_lib::flow::{Action, Flow};

use super::base::accept;
use super::state::{GROUP, SECOND, Stage, THIRD, View, rules_table};
use crate::common::{any, from, unicast};
use crate::firewall::spoofing::{advertised_targets, arp_senders};
use crate::firewall::{Direction, FilteredPort, Limit, Policy};
use crate::tables::{REG_PORT, REG_VLAN, int};

pub(super) fn flows(policy: &Policy, port: &FilteredPort) -> Vec<Flow> {
    let enter = |stage: Stage, view, table| {
        let identity = [Action::set(REG_PORT, port.ofport), Action::set(REG_VLAN, port.vlan)];
        let actions = identity.into_iter().chain([stage.begin(view), Action::resubmit(table)]);
        Flow::new(int::DISPATCH, 100, from(port.ofport), actions)
    };
    if policy.filters(port) {
        let view = View::of_port(policy.is_stateless(port));
        let mut flows = vec![enter(Stage::Source, view, int::EGRESS_BASE)];
        flows.extend(source_checks(port));
        flows.extend(Direction::BOTH.map(|direction| groups(port, direction)));
        flows
    } else {
        let mut flows = vec![enter(Stage::Unfiltered, View::Connection, int::EGRESS_ACCEPTED)];
        flows.extend(
            straight_to_uplink(port).filter(|_| policy.settings().explicitly_egress_direct),
        );
        flows
    }
}

fn source_checks(port: &FilteredPort) -> Vec<Flow> {
    let table = int::EGRESS_BASE;
    let at = |stage: Stage| stage.matches().in_port(port.ofport);
    let mut flows = Vec::new();
    for pair in port.sources() {
        let own = at(Stage::Source).eth_src(pair.mac).ip_src(pair.network);
        flows.push(Flow::new(table, SECOND, own, Stage::OwnAddress.run(table)));
    }
    for mac in port.macs() {
        let own = at(Stage::Source).eth_src(mac);
        flows.push(Flow::new(table, THIRD, own, Stage::OwnMac.run(table)));
    }
    let claims = arp_senders(port, &at(Stage::Source));
    let claims = claims.chain(advertised_targets(port, &at(Stage::Target)));
    flows.extend(claims.map(|claim| Flow::new(table, SECOND, claim, accept())));
    flows
}

/// Searches each of the port's groups in turn.
fn groups(port: &FilteredPort, direction: Direction) -> Flow {
    let table = rules_table(direction);
    let searches = port.groups.iter().take(Limit::Groups.max()).flat_map(|group| {
        [Action::set(GROUP, group.as_u128())].into_iter().chain(Stage::Group.run(table))
    });
    Flow::new(table, SECOND, Stage::Port.matches().with(REG_PORT, port.ofport), searches)
}

fn straight_to_uplink(port: &FilteredPort) -> Option<Flow> {
    let sent = unicast(any().with(REG_VLAN, port.vlan).eth_src(port.mac));
    let actions = [Action::push_vlan(), Action::set_vlan(port.vlan), Action::output(port.uplink?)];
    Some(Flow::new(int::EGRESS_OUTPUT, 10, sent, actions))
}
