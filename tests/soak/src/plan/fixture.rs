//! The part of the cloud that is the same in every run, and carries the steady streams.

use std::ops::RangeInclusive;

use crate::model::{
    Action, Direction, GroupId, Guest, GuestId, HOSTS, Network, NetworkId, NetworkType, Peer,
    Protocol, Rule, address,
};

/// The ports that the changing rules open and close. No rule covers the port that probes come
/// from, so an answer never opens a connection for later probes to ride on.
pub(crate) const PROBED_PORTS: RangeInclusive<u16> = 5000..=5002;
pub(crate) const BEACON_PORT: u16 = 6000;
pub(crate) const STREAM_PORT: u16 = 7000;

/// The group that allows the streams.
pub(super) const STEADY: GroupId = GroupId(0);
pub(super) const NETWORKS: [NetworkId; 2] = [NetworkId(0), NetworkId(1)];

/// The network and the host of each *anchor*: a guest that stays, enabled and in [`STEADY`].
/// Anchors are the first guests.
const ANCHORS: [(usize, usize); 7] = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 0)];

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
    Rule { group: STEADY, direction, protocol: Protocol::Udp, ports, peer }
}

pub(super) fn is_anchor(guest: GuestId) -> bool {
    usize::from(guest.0) < ANCHORS.len()
}

pub(super) fn actions() -> Vec<Action> {
    let network = |index: usize, kind| {
        let dhcp_hosts = [HOSTS[index], HOSTS[index + 1]];
        Action::AddNetwork(NETWORKS[index], Network { kind, dhcp_hosts, nameserver: address(200) })
    };
    let mut actions = vec![
        Action::AddGroup(STEADY),
        Action::AddRule(steady(Direction::Egress, (*PROBED_PORTS.start(), STREAM_PORT), Peer::Any)),
        Action::AddRule(steady(
            Direction::Ingress,
            (STREAM_PORT, STREAM_PORT),
            Peer::Group(STEADY),
        )),
        network(0, NetworkType::Vxlan),
        network(1, NetworkType::Vlan),
    ];
    for (number, (network, host)) in (0..).zip(ANCHORS) {
        let guest = Guest {
            network: NETWORKS[network],
            host: HOSTS[host],
            ip: address(16 + number),
            groups: [STEADY].into(),
            is_enabled: true,
            boot_file: None,
        };
        actions.push(Action::AddGuest(GuestId(number.into()), guest));
    }
    actions
}
