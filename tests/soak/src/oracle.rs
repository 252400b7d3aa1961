//! Who should hear each probe, and who may, worked out from the model alone.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use crate::model::{
    Direction, Family, GroupId, Guest, GuestId, Model, Peer, Protocol, Role, Share,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Service {
    /// An ARP request, which no security group stops.
    Arp,
    /// One from the shared address.
    Claim,
    /// One from an address that no port has.
    Forgery,
    /// A datagram, or the first segment of a connection, to a port.
    Ip(Family, Protocol, u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    /// Broadcast, or for IPv6 the group of all nodes.
    Everyone,
    /// A guest's own addresses, by way of the router if that leads there.
    Guest(GuestId),
    /// The shared address of the sender's network.
    Shared,
    FloatingIp(GuestId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Probe {
    pub(crate) from: GuestId,
    pub(crate) target: Target,
    pub(crate) service: Service,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Policy(Model);

impl Policy {
    pub(crate) fn of(model: &Model) -> Self {
        Self(model.clone())
    }

    pub(crate) fn model(&self) -> &Model {
        &self.0
    }

    /// Also allows what any mixture of the two would. Until a change settles, each host may know
    /// of a different part of it. Only [`Self::may_hear`] makes sense of the result.
    pub(crate) fn widen(&mut self, Self(other): &Self) {
        self.0.rules.extend(&other.rules);
        self.0.networks.extend(other.networks.clone());
        for (&id, theirs) in &other.guests {
            let ours = self.0.guests.entry(id).or_insert_with(|| theirs.clone());
            ours.is_enabled |= theirs.is_enabled;
            ours.has_floating_ip |= theirs.has_floating_ip;
            ours.share = ours.share.max(theirs.share);
            match (&mut ours.groups, &theirs.groups) {
                (Some(ours), Some(theirs)) => ours.extend(theirs),
                (None, None) => {}
                // It is both a member of its groups and unfiltered.
                (ours, theirs) => {
                    let groups = ours.take().or_else(|| theirs.clone());
                    *ours = groups.map(|it| it.into_iter().chain([UNFILTERED]).collect());
                }
            }
        }
    }

    /// The one guest that a unicast probe is meant for, if that is there to be reached.
    pub(crate) fn addressee(&self, probe: Probe) -> Option<GuestId> {
        let from = self.0.guests.get(&probe.from)?;
        let id = match probe.target {
            Target::Everyone => return None,
            Target::Shared => self.0.holder(from.network)?,
            Target::Guest(id) | Target::FloatingIp(id) => id,
        };
        self.enabled(id).filter(|to| to.network == from.network || self.is_routed(probe))?;
        Some(id)
    }

    /// Whether the router takes the probe to another network.
    pub(crate) fn is_routed(&self, probe: Probe) -> bool {
        let (Target::Guest(to) | Target::FloatingIp(to)) = probe.target else { return false };
        let [Some(from), Some(to)] = [probe.from, to].map(|id| self.0.guests.get(&id)) else {
            return false;
        };
        match (probe.target, self.0.role(from), self.0.role(to)) {
            (Target::Guest(_), Role::Routed, Role::Routed | Role::External) => {
                from.network != to.network
            }
            // The router knows addresses, and may still have the rule of an earlier guest's.
            (Target::FloatingIp(_), Role::External, Role::Routed) => {
                self.0.guests.values().any(|it| it.ip == to.ip && it.has_floating_ip)
            }
            _ => false,
        }
    }

    /// Who must hear the probe.
    pub(crate) fn audience(&self, probe: Probe) -> BTreeSet<GuestId> {
        let meant = match probe.target {
            Target::Everyone => self.0.guests.keys().copied().collect(),
            _ => Vec::from_iter(self.addressee(probe)),
        };
        meant.into_iter().filter(|&id| self.may_hear(probe, id)).collect()
    }

    /// Whether networks and filters let the probe reach `hearer`, whoever it is meant for. A switch
    /// floods a frame for an address that it does not know.
    pub(crate) fn may_hear(&self, probe: Probe, hearer: GuestId) -> bool {
        let (Some(from), Some(to)) = (self.enabled(probe.from), self.enabled(hearer)) else {
            return false;
        };
        let named = match probe.target {
            Target::Guest(id) | Target::FloatingIp(id) => self.0.guests.get(&id),
            Target::Everyone | Target::Shared => None,
        };
        let is_on_path = to.network == from.network
            || named.is_some_and(|it| it.network == to.network) && self.is_routed(probe);
        let destination = match probe.target {
            Target::Shared => from.shared_ip(),
            _ => named.map_or(Ipv4Addr::BROADCAST, |guest| guest.ip),
        };
        is_on_path
            // A distributed router sends it back over the same network, to its SNAT port.
            && (probe.from != hearer || self.is_routed(probe))
            && match probe.service {
                Service::Arp => true,
                Service::Claim => from.share != Share::None || is_unfiltered(from),
                Service::Forgery => is_unfiltered(from),
                service @ Service::Ip(..) => {
                    self.grants(from, Direction::Egress, service, destination)
                        && self.grants(to, Direction::Ingress, service, from.ip)
                }
            }
    }

    /// Whether the addressee answers. The answer must pass, since every group is stateful.
    pub(crate) fn is_answered(&self, probe: Probe) -> bool {
        let is_inside = |id| self.enabled(id).is_some_and(|it| self.0.role(it) != Role::External);
        matches!(probe.target, Target::Guest(to) if is_inside(to))
    }

    /// The DSCP mark that the probe arrives with.
    pub(crate) fn mark(&self, probe: Probe) -> u8 {
        let qos = self.0.guests.get(&probe.from).and_then(|guest| guest.qos);
        qos.filter(|_| matches!(probe.service, Service::Ip(..))).map_or(0, |it| self.0.marks[&it])
    }

    fn enabled(&self, id: GuestId) -> Option<&Guest> {
        self.0.guests.get(&id).filter(|guest| guest.is_enabled)
    }

    fn grants(
        &self,
        guest: &Guest,
        direction: Direction,
        service: Service,
        peer: Ipv4Addr,
    ) -> bool {
        let Service::Ip(family, protocol, port) = service else { return false };
        is_unfiltered(guest)
            || self.0.rules.iter().any(|rule| {
                (rule.direction, rule.family, rule.protocol) == (direction, family, protocol)
                    && (rule.ports.0..=rule.ports.1).contains(&port)
                    && is_member(guest, rule.group)
                    && self.covers(rule.peer, peer)
            })
    }

    fn covers(&self, peer: Peer, ip: Ipv4Addr) -> bool {
        match peer {
            Peer::Any => true,
            Peer::Prefix(base, length) => {
                (base.to_bits() ^ ip.to_bits()).leading_zeros() >= length.into()
            }
            // A remote group is its members' addresses, whatever their network or state.
            Peer::Group(group) => self.0.guests.values().any(|it| {
                (it.ip == ip || it.share != Share::None && it.shared_ip() == ip)
                    && is_member(it, group)
            }),
        }
    }
}

/// In a widened policy, the group of the guests that have been without port security.
const UNFILTERED: GroupId = GroupId(u16::MAX);

fn is_member(guest: &Guest, group: GroupId) -> bool {
    guest.groups.as_ref().is_some_and(|groups| groups.contains(&group))
}

fn is_unfiltered(guest: &Guest) -> bool {
    guest.groups.is_none() || is_member(guest, UNFILTERED)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::model::{HostId, Network, NetworkId, NetworkType, Rule, address};

    pub(crate) const SERVER: GuestId = GuestId(2);
    pub(crate) const REQUEST: Probe =
        Probe { from: GuestId(1), target: Target::Guest(SERVER), service: udp(53) };

    const fn udp(port: u16) -> Service {
        Service::Ip(Family::V4, Protocol::Udp, port)
    }

    fn rule(group: u16, direction: Direction, peer: Peer) -> Rule {
        let (group, family, protocol) = (GroupId(group), Family::V4, Protocol::Udp);
        Rule { group, direction, family, protocol, ports: (53, 54), peer }
    }

    fn guest(network: u16, last: u8, group: u16) -> Guest {
        let host = HostId(group);
        Guest::new(NetworkId(network), host, address(last), Some([GroupId(group)].into()))
    }

    /// Guest 1 may send to anyone, and guest 2 receive from `peer`. Guest 3 is like guest 1, but
    /// on another network and in another group. Guest 4 is like guest 2.
    pub(crate) fn policy(peer: Peer) -> Policy {
        let guests = [guest(1, 17, 1), guest(1, 18, 2), guest(2, 17, 3), guest(1, 19, 2)];
        let out = |group| rule(group, Direction::Egress, Peer::Any);
        let network = Network {
            kind: NetworkType::Vxlan,
            role: Role::Isolated,
            subnet: address(0),
            dhcp_hosts: Vec::new(),
            nameserver: address(200),
        };
        Policy(Model {
            networks: [1, 2].map(|id| (NetworkId(id), network.clone())).into(),
            guests: (1..).map(GuestId).zip(guests).collect(),
            rules: [out(1), out(3), rule(2, Direction::Ingress, peer)].into(),
            ..Model::default()
        })
    }

    impl Policy {
        fn allows(&self, probe: Probe) -> bool {
            self.may_hear(probe, SERVER)
        }

        fn guest(&mut self, number: u16) -> &mut Guest {
            self.0.guests.get_mut(&GuestId(number)).unwrap()
        }
    }

    #[test]
    fn a_packet_needs_a_rule_at_each_end_for_its_family_protocol_and_port() {
        let open = policy(Peer::Any);
        let on = |port| open.allows(Probe { service: udp(port), ..REQUEST });
        assert_eq!([52, 53, 54, 55].map(on), [false, true, true, false]);
        for &needed in open.0.rules.iter().filter(|rule| rule.group != GroupId(3)) {
            let mut other = open.clone();
            other.0.rules.remove(&needed);
            other.0.rules.insert(Rule { protocol: Protocol::Tcp, ..needed });
            other.0.rules.insert(Rule { family: Family::V6, ..needed });
            assert!(!other.allows(REQUEST));
        }
    }

    #[test]
    fn peers_are_judged_by_address() {
        let from = |peer| policy(peer).allows(REQUEST);
        assert_eq!([1, 2, 3].map(|group| from(Peer::Group(GroupId(group)))), [true, false, true]);
        assert_eq!([31, 32].map(|length| from(Peer::Prefix(address(16), length))), [true, false]);
    }

    #[test]
    fn nothing_crosses_networks_or_reaches_a_disabled_port() {
        let mut open = policy(Peer::Any);
        let arp = Probe { target: Target::Everyone, service: Service::Arp, ..REQUEST };
        for probe in [REQUEST, arp] {
            assert!(open.allows(probe) && !open.allows(Probe { from: GuestId(3), ..probe }));
        }
        open.guest(2).is_enabled = false;
        assert!(!open.allows(REQUEST) && !open.allows(arp));
    }

    #[test]
    fn only_the_router_joins_networks() {
        let (mut open, probe) = (policy(Peer::Any), Probe { from: GuestId(3), ..REQUEST });
        open.0.networks.values_mut().for_each(|network| network.role = Role::Routed);
        assert!(open.allows(probe) && !open.allows(Probe { target: Target::Everyone, ..probe }));

        open.0.networks.get_mut(&NetworkId(2)).unwrap().role = Role::External;
        let floated = Probe { target: Target::FloatingIp(SERVER), ..probe };
        assert!(!open.allows(floated));
        open.guest(2).has_floating_ip = true;
        assert!(open.allows(floated) && !open.allows(probe));
    }

    #[test]
    fn the_shared_address_is_meant_for_its_holder_alone() {
        let (mut open, probe) = (policy(Peer::Any), Probe { target: Target::Shared, ..REQUEST });
        assert!(open.audience(probe).is_empty());
        (open.guest(2).share, open.guest(4).share) = (Share::Standby, Share::Holder);
        assert_eq!(open.audience(probe), [GuestId(4)].into());
    }

    #[test]
    fn a_mixture_may_allow_what_neither_policy_does() {
        let (mut old, mut new) = (policy(Peer::Group(GroupId(2))), policy(Peer::Any));
        new.0.rules.retain(|rule| rule.direction == Direction::Ingress);
        assert!(!old.allows(REQUEST) && !new.allows(REQUEST));
        old.widen(&new);
        assert!(old.allows(REQUEST));
    }

    #[test]
    fn a_port_that_is_losing_its_security_may_forge_and_is_still_a_member() {
        let forgery = Probe { target: Target::Everyone, service: Service::Forgery, ..REQUEST };
        let mut old = policy(Peer::Group(GroupId(1)));
        let mut new = old.clone();
        new.guest(1).groups = None;
        assert!(!old.allows(forgery) && new.allows(forgery) && !new.allows(REQUEST));
        old.widen(&new);
        assert!(old.allows(forgery) && old.allows(REQUEST));
    }
}
