//! The flows that one port has to itself.

use neutron_types::MacAddr;
use ovs_lib::flow::{Action, Flow, OfPort};

use super::base::accept;
use super::state::{GROUP, SECOND, Stage, THIRD, View, rules_table};
use crate::common::{any, from, unicast};
use crate::firewall::spoofing::{claim, probe};
use crate::firewall::{AddressPair, Direction, Family, FilteredPort, Limit, Policy};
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

/// One thing that a filtered port may send as.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Source {
    Mac(MacAddr),
    Address(AddressPair),
}

impl Source {
    /// In ascending order.
    pub(super) fn of(policy: &Policy, port: &FilteredPort) -> Box<[Self]> {
        if !policy.filters(port) {
            return Box::default();
        }
        let macs = port.macs().into_iter().map(Self::Mac);
        macs.chain(port.sources().into_iter().map(Self::Address)).collect()
    }

    pub(super) fn flows(self, ofport: OfPort) -> [Flow; 2] {
        let table = int::EGRESS_BASE;
        let at = |stage: Stage| stage.matches().in_port(ofport);
        let (sent, claimed) = match self {
            Self::Mac(mac) => {
                let own = at(Stage::Source).eth_src(mac);
                (Flow::new(table, THIRD, own, Stage::OwnMac.run(table)), probe(mac))
            }
            Self::Address(pair) => {
                let own = at(Stage::Source).eth_src(pair.mac).ip_src(pair.network);
                (Flow::new(table, SECOND, own, Stage::OwnAddress.run(table)), pair)
            }
        };
        let stage = Family::of(claimed.network).pick(Stage::Source, Stage::Target);
        [sent, Flow::new(table, SECOND, claim(at(stage), claimed), accept())]
    }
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
