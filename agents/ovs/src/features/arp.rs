//! The parts of a flow that answers ARP, for the features that stand in for an address.

use std::net::Ipv4Addr;

use neutron_types::MacAddr;
use ovs_lib::flow::{Action, Field, Match, OfPort, eth_type};

const REQUEST: u16 = 1;
const REPLY: u16 = 2;

pub(super) fn any_request(base: Match) -> Match {
    base.eth_type(eth_type::ARP).with(Field::ARP_OP, REQUEST)
}

pub(super) fn request(base: Match, target: Ipv4Addr) -> Match {
    any_request(base).with(Field::ARP_TPA, target)
}

/// Tells the sender of a request that its target is at `mac`.
pub(super) fn reply(mac: MacAddr) -> [Action; 9] {
    [
        Action::set(Field::ARP_OP, REPLY),
        Action::copy(Field::ARP_SHA, Field::ARP_THA),
        Action::set(Field::ARP_SHA, mac),
        Action::push(Field::ARP_TPA),
        Action::copy(Field::ARP_SPA, Field::ARP_TPA),
        Action::pop(Field::ARP_SPA),
        Action::copy(Field::ETH_SRC, Field::ETH_DST),
        Action::set(Field::ETH_SRC, mac),
        Action::output(OfPort::IN_PORT),
    ]
}
