//! Which packets may pass, worked out from the model alone.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Direction, Guest, GuestId, Model, Peer, Protocol, Rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Service {
    /// An ARP request, which no security group stops.
    Broadcast,
    Udp(u16),
}

/// A packet from one guest arriving at another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Passage {
    pub(crate) from: GuestId,
    pub(crate) to: GuestId,
    pub(crate) service: Service,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    guests: BTreeMap<GuestId, Guest>,
    rules: BTreeSet<Rule>,
}

impl Policy {
    pub(crate) fn of(model: &Model) -> Self {
        Self { guests: model.guests.clone(), rules: model.rules.clone() }
    }

    /// Also allows what any mixture of the two would. Until a change settles, each host may know
    /// of a different part of it.
    pub(crate) fn widen(&mut self, other: &Self) {
        self.rules.extend(&other.rules);
        for (&id, theirs) in &other.guests {
            let ours = self.guests.entry(id).or_insert_with(|| theirs.clone());
            ours.groups.extend(&theirs.groups);
            ours.is_enabled |= theirs.is_enabled;
        }
    }

    pub(crate) fn allows(&self, passage: Passage) -> bool {
        let enabled = |id| self.guests.get(&id).filter(|guest| guest.is_enabled);
        let (Some(from), Some(to)) = (enabled(passage.from), enabled(passage.to)) else {
            return false;
        };
        from.network == to.network
            && match passage.service {
                Service::Broadcast => true,
                Service::Udp(port) => {
                    self.grants(from, Direction::Egress, port, to)
                        && self.grants(to, Direction::Ingress, port, from)
                }
            }
    }

    fn grants(&self, guest: &Guest, direction: Direction, port: u16, other: &Guest) -> bool {
        self.rules.iter().any(|rule| {
            guest.groups.contains(&rule.group)
                && (rule.direction, rule.protocol) == (direction, Protocol::Udp)
                && (rule.ports.0..=rule.ports.1).contains(&port)
                && self.covers(rule.peer, other)
        })
    }

    fn covers(&self, peer: Peer, guest: &Guest) -> bool {
        match peer {
            Peer::Any => true,
            Peer::Prefix(base, length) => {
                (base.to_bits() ^ guest.ip.to_bits()).leading_zeros() >= length.into()
            }
            // A remote group is its members' addresses, whatever their network or state.
            Peer::Group(group) => {
                self.guests.values().any(|it| it.ip == guest.ip && it.groups.contains(&group))
            }
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::model::{GroupId, HostId, NetworkId, address};

    pub(crate) const REQUEST: Passage =
        Passage { from: GuestId(1), to: GuestId(2), service: Service::Udp(53) };

    fn rule(group: u16, direction: Direction, peer: Peer) -> Rule {
        Rule { group: GroupId(group), direction, protocol: Protocol::Udp, ports: (53, 54), peer }
    }

    fn guest(network: u16, last: u8, group: u16) -> Guest {
        let (network, groups) = (NetworkId(network), [GroupId(group)].into());
        let (host, ip) = (HostId(1), address(last));
        Guest { network, host, ip, groups, is_enabled: true, boot_file: None }
    }

    /// Guest 1 may send to anyone, and guest 2 receive from `peer`. Guest 3 is like guest 1, but
    /// on another network and in another group.
    pub(crate) fn policy(peer: Peer) -> Policy {
        let guests = [guest(1, 17, 1), guest(1, 18, 2), guest(2, 17, 3)];
        let out = |group| rule(group, Direction::Egress, Peer::Any);
        let rules = [out(1), out(3), rule(2, Direction::Ingress, peer)].into();
        Policy { guests: (1..).map(GuestId).zip(guests).collect(), rules }
    }

    #[test]
    fn a_packet_needs_a_rule_at_each_end_for_its_port() {
        let open = policy(Peer::Any);
        let on = |port| open.allows(Passage { service: Service::Udp(port), ..REQUEST });
        assert_eq!([52, 53, 54, 55].map(on), [false, true, true, false]);
        for needed in open.rules.iter().filter(|rule| rule.group != GroupId(3)) {
            let mut other = open.clone();
            other.rules.remove(needed);
            other.rules.insert(Rule { protocol: Protocol::Tcp, ..*needed });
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
        let broadcast = Passage { service: Service::Broadcast, ..REQUEST };
        for passage in [REQUEST, broadcast] {
            assert!(open.allows(passage) && !open.allows(Passage { from: GuestId(3), ..passage }));
        }
        open.guests.get_mut(&GuestId(2)).unwrap().is_enabled = false;
        assert!(!open.allows(REQUEST) && !open.allows(broadcast));
    }

    #[test]
    fn a_mixture_may_allow_what_neither_policy_does() {
        let (mut old, mut new) = (policy(Peer::Group(GroupId(2))), policy(Peer::Any));
        new.rules.retain(|rule| rule.direction == Direction::Ingress);
        assert!(!old.allows(REQUEST) && !new.allows(REQUEST));
        old.widen(&new);
        assert!(old.allows(REQUEST));
    }
}
