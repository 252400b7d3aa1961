//! Broadcast, multicast and floods, which reach a filtered port only through its rules.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use neutron_types::MacAddr;
use ovs_lib::flow::{Field, Flow, Match, OfPort, eth_type};

use super::copies::Audience;
use super::state::{Conditions, EXCEPTION, GENERAL, OTHERWISE, SPECIFIC, Stage};
use super::switching::{Segment, TABLE};
use super::verdict::{matching, record};
use crate::common::{drop, icmpv6};
use crate::firewall::essential;
use crate::firewall::{Direction, Family, Settings, Snooping};
use crate::tables::REG_VLAN;

/// The ICMPv6 types by which a host joins and leaves groups.
const LISTENER_REPORTS: [u8; 3] = [131, 132, 143];

/// The addresses of protocols that end at the first bridge: IEEE's, and Cisco's discovery and
/// spanning tree. Each has the bits that vary within its range.
const LINK_ONLY: [([u8; 6], u8); 2] =
    [([0x01, 0x80, 0xc2, 0, 0, 0], 0x0f), ([0x01, 0x00, 0x0c, 0xcc, 0xcc, 0xcc], 0x01)];

/// The groups that are flooded in spite of snooping: local control, all nodes, all routers, DHCPv6
/// servers and solicited nodes. The switch forgets a listener that no querier asks, and a guest
/// could then neither configure IPv6 nor find a neighbour.
const NEVER_SNOOPED: [IpNet; 5] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 24),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1)), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2)), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2)), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0)), 104),
];
const NEIGHBOUR_SOLICITATION: u8 = 135;

pub(super) fn base(settings: &Settings) -> Vec<Flow> {
    let at = || Stage::Multicast.matches();
    let mut flows = Vec::from(LINK_ONLY.map(|(first, varying)| {
        let mask = MacAddr::new([0xff, 0xff, 0xff, 0xff, 0xff, !varying]);
        drop(TABLE, EXCEPTION + 2, at().masked(Field::ETH_DST, MacAddr::new(first), mask))
    }));
    if !settings.filter_flooded_traffic {
        flows.extend([at(), Stage::Flood.matches()].map(|all| unchecked(OTHERWISE, all)));
        return flows;
    }
    flows.extend([
        Flow::new(TABLE, OTHERWISE, at(), Stage::Flood.run(TABLE)),
        drop(TABLE, OTHERWISE, Stage::Flood.matches()),
    ]);
    let other_types = settings.permitted_ethertypes.iter().chain([&eth_type::ARP]);
    flows.extend(other_types.map(|&kind| unchecked(EXCEPTION + 1, at().eth_type(kind))));
    for family in Family::BOTH {
        let controls = essential::allowed(Direction::Ingress, family).iter();
        let controls = controls.map(|&control| matching(at().family(family), control));
        flows.extend(controls.map(|control| unchecked(EXCEPTION + 1, control)));
    }
    flows
}

pub(super) fn segment(segment: &Segment<'_>) -> Vec<Flow> {
    let mut flows = Vec::new();
    if segment.policy.settings().filter_flooded_traffic {
        let everyone = segment.copy(Audience::Everyone, |_| true, &mut flows);
        let flood = Stage::Flood.matches().with(REG_VLAN, segment.vlan);
        flows.push(Flow::new(TABLE, SPECIFIC, flood, everyone));
        if let Some(snooping) = segment.policy.snooping() {
            snooped(segment, snooping, &mut flows);
        }
    }
    flows
}

/// The switch still does the snooping, from the reports and queries that it forwards itself. These
/// flows send other multicast where it would have.
fn snooped(segment: &Segment<'_>, snooping: &Snooping, flows: &mut Vec<Flow>) {
    let at = || Stage::Multicast.matches().with(REG_VLAN, segment.vlan);
    flows.extend(LISTENER_REPORTS.map(|kind| unchecked(EXCEPTION + 1, icmpv6(at(), kind))));
    // As control traffic, these would go to the switch, which snoops them.
    let [first, mask] = [0x33, 0xff].map(|it| MacAddr::new([it, it, 0xff, 0, 0, 0]));
    let solicitation = icmpv6(at().masked(Field::ETH_DST, first, mask), NEIGHBOUR_SOLICITATION);
    flows.push(Flow::new(TABLE, EXCEPTION + 2, solicitation, Stage::Flood.run(TABLE)));
    let flooded = NEVER_SNOOPED.map(|groups| at().ip_dst(groups));
    let flooded = flooded.into_iter().chain([at().eth_dst(MacAddr::BROADCAST)]);
    flows.extend(flooded.map(|all| Flow::new(TABLE, SPECIFIC + 1, all, Stage::Flood.run(TABLE))));

    let wants_all = |port: OfPort| {
        snooping.routers.contains(&(segment.vlan, port))
            || snooping.floods_uplinks && segment.uplink() == Some(port)
    };
    for (group, listeners) in snooping.groups_of(segment.vlan) {
        if !NEVER_SNOOPED.iter().any(|groups| groups.contains(&group)) {
            let audience = Audience::Listeners(group);
            let copies =
                segment.copy(audience, |port| wants_all(port) || listeners.contains(&port), flows);
            flows.push(Flow::new(TABLE, SPECIFIC, audience.select(at()), copies));
        }
    }
    if !snooping.floods_unregistered {
        let copies = segment.copy(Audience::Routers, wants_all, flows);
        let ip = Family::BOTH.map(|family| at().family(family));
        flows.extend(ip.map(|ip| Flow::new(TABLE, GENERAL, ip, copies.clone())));
    }
}

fn unchecked(priority: u16, matches: Match) -> Flow {
    Flow::new(TABLE, priority, matches, record().into_iter().chain(Stage::Unchecked.run(TABLE)))
}
