//! Kinds of flow that every bridge uses.

use neutron_types::MacAddr;
use ovs_lib::flow::{Action, Field, Flow, Match, OfPort, TableId, eth_type, ip_proto};

pub(crate) const ARP_REQUEST: u16 = 1;
pub(crate) const ROUTER_ADVERTISEMENT: u8 = 134;
pub(crate) const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

pub(crate) fn any() -> Match {
    Match::new()
}

pub(crate) fn from(port: OfPort) -> Match {
    Match::new().in_port(port)
}

pub(crate) fn unicast(base: Match) -> Match {
    base.masked(Field::ETH_DST, MacAddr::ZERO, MacAddr::GROUP_BIT)
}

pub(crate) fn multicast(base: Match) -> Match {
    base.masked(Field::ETH_DST, MacAddr::GROUP_BIT, MacAddr::GROUP_BIT)
}

pub(crate) fn icmpv6(base: Match, kind: u8) -> Match {
    base.eth_type(eth_type::IPV6).ip_proto(ip_proto::ICMPV6).with(Field::ICMPV6_TYPE, kind)
}

pub(crate) fn goto(table: TableId, priority: u16, matches: Match, next: TableId) -> Flow {
    Flow::new(table, priority, matches, [Action::GotoTable(next)])
}

pub(crate) fn drop(table: TableId, priority: u16, matches: Match) -> Flow {
    Flow::new(table, priority, matches, [])
}

/// Switches as a learning bridge does.
pub(crate) fn normal(table: TableId, priority: u16, matches: Match) -> Flow {
    Flow::new(table, priority, matches, [Action::NORMAL])
}
