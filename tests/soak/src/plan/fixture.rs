//! The part of the cloud that is the same in every run, and carries the steady streams.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use crate::model::{
    Action, Direction, Family, GroupId, Guest, GuestId, HOSTS, Network, NetworkId, NetworkType,
    OUTSIDE, Peer, Protocol, Role, Router, Rule, address, beside,
};

/// The ports that the changing rules open and close. No rule covers the port that probes come
/// from, so an answer never opens a connection for later probes to ride on.
pub(crate) const PROBED_PORTS: RangeInclusive<u16> = 5000..=5001;
pub(crate) const BEACON_PORT: u16 = 6000;
pub(crate) const STREAM_PORT: u16 = 7000;

/// Where a host answers for names and metadata.
pub(crate) const SERVICES: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
pub(crate) const DNS_PORT: u16 = 53;
pub(crate) const HTTP_PORT: u16 = 80;

/// The group that allows the streams, and questions to [`SERVICES`].
pub(crate) const STEADY: GroupId = GroupId(0);
/// Lower numbers are the fixture's.
pub(super) const FIRST_SERIAL: u16 = 10;

/// The network and the host of each *anchor*: a guest that stays, enabled and in [`STEADY`].
/// Anchors are the first guests.
const ANCHORS: [(u16, usize); 7] = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 0)];
/// With a router, there are also guests on a second routed network, and one on the external network.
const ROUTED_ANCHORS: [(u16, usize); 3] = [(2, 0), (2, 2), (3, 0)];

/// A ring through the tunnels, a ring over the VLAN, and a stream within one host.
pub(crate) const STREAMS: [(GuestId, GuestId); 7] = [
    (GuestId(0), GuestId(1)),
    (GuestId(1), GuestId(2)),
    (GuestId(2), GuestId(0)),
    (GuestId(3), GuestId(4)),
    (GuestId(4), GuestId(5)),
    (GuestId(5), GuestId(3)),
    (GuestId(6), GuestId(0)),
];

/// Each round ends by adding or removing this rule. Traffic may look right by chance while an
/// agent still has a backlog, but the beacon shows that each host has heard the last change.
pub(super) const BEACON: Rule = steady(Direction::Ingress, (BEACON_PORT, BEACON_PORT), Peer::Any);

const fn steady(direction: Direction, ports: (u16, u16), peer: Peer) -> Rule {
    Rule { group: STEADY, direction, family: Family::V4, protocol: Protocol::Udp, ports, peer }
}

pub(super) fn is_anchor(guest: GuestId) -> bool {
    guest.0 < FIRST_SERIAL
}

pub(super) fn actions(router: Option<Router>) -> Vec<Action> {
    let mut actions = vec![Action::AddGroup(STEADY)];
    let out = steady(Direction::Egress, (*PROBED_PORTS.start(), STREAM_PORT), Peer::Any);
    for family in [Family::V4, Family::V6] {
        let rules = [Protocol::Udp, Protocol::Tcp].map(|protocol| Rule { family, protocol, ..out });
        actions.extend(rules.map(Action::AddRule));
    }
    let streams = steady(Direction::Ingress, (STREAM_PORT, STREAM_PORT), Peer::Group(STEADY));
    let question = |port| steady(Direction::Egress, (port, port), Peer::Prefix(SERVICES, 32));
    let metadata = Rule { protocol: Protocol::Tcp, ..question(HTTP_PORT) };
    actions.extend([streams, question(DNS_PORT), metadata].map(Action::AddRule));

    let network = |kind, role, subnet, dhcp_hosts: &[_]| Network {
        kind,
        role,
        subnet,
        dhcp_hosts: dhcp_hosts.into(),
        nameserver: address(200),
    };
    let role = router.map_or(Role::Isolated, |_| Role::Routed);
    let mut networks = vec![
        network(NetworkType::Vxlan, role, address(0), &HOSTS[..2]),
        network(NetworkType::Vlan, Role::Isolated, address(0), &HOSTS[1..]),
    ];
    let mut anchors = Vec::from(ANCHORS);
    if router.is_some() {
        networks.push(network(NetworkType::Vlan, role, Ipv4Addr::new(10, 2, 0, 0), &[]));
        networks.push(network(NetworkType::Flat, Role::External, OUTSIDE, &[]));
        anchors.extend(ROUTED_ANCHORS);
    }
    actions
        .extend((0..).zip(&networks).map(|(id, it)| Action::AddNetwork(NetworkId(id), it.clone())));
    actions.extend(router.map(Action::AddRouter));
    for (number, (network, host)) in (0..).zip(anchors) {
        let Network { subnet, role, .. } = networks[usize::from(network)];
        let groups = (role != Role::External).then(|| [STEADY].into());
        let guest =
            Guest::new(NetworkId(network), HOSTS[host], beside(subnet, 16 + number), groups);
        actions.push(Action::AddGuest(GuestId(number.into()), guest));
    }
    actions
}
