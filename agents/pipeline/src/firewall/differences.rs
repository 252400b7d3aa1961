//! Where a port's traffic fares otherwise than under Neutron's own agent with the same driver.

use std::ops::RangeInclusive;

use neutron_types::{RuleId, SecurityGroupId};

use super::rule::{Peer, Rule, Service};
use super::{Direction, Driver, Family, FilteredPort, Policy, Remote};

const VRRP: u8 = 112;
/// The source ports that Linux gives clients.
const CLIENT_PORTS: RangeInclusive<u16> = 32768..=60999;

/// Something that Neutron's agent lets a port do, and this policy does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Difference {
    /// Its stateless groups were treated as stateful.
    Stateless {
        /// A rule whose replies no other rule passes.
        unanswered: Option<RuleId>,
    },
    /// One of its rules grants nothing.
    Rejected {
        /// The rule's group.
        group: SecurityGroupId,
        /// The rule.
        rule: RuleId,
    },
    /// It heard all broadcast and multicast.
    Floods,
    /// Likewise, and it looks like one of a pair that decide by VRRP which has an address.
    Vrrp,
    /// It could use any protocol besides IP and ARP.
    Ethertypes,
    /// It could send any ICMPv6.
    Icmpv6,
    /// It has no address of its own, and so could use any.
    NoAddress,
    /// A member's /0 pair made every address a member of a group that its rules name.
    DefaultRoutePair {
        /// That group.
        group: SecurityGroupId,
    },
    /// It was not filtered, since it has no Linux bridge for iptables to see it on.
    NoBridge,
}

impl Difference {
    /// Whether traffic that the port's owner evidently means to have would stop.
    pub fn cuts_traffic(self) -> bool {
        matches!(
            self,
            Self::Stateless { unanswered: Some(_) }
                | Self::Rejected { .. }
                | Self::Vrrp
                | Self::NoAddress
        )
    }
}

impl Policy {
    /// How a port's treatment changes when this policy takes over from Neutron's agent.
    pub fn differences(&self, port: &FilteredPort) -> Vec<Difference> {
        if !self.filters(port) {
            return Vec::new();
        }
        let mut found = match self.settings().driver {
            Driver::Hybrid if !port.has_linux_bridge => return vec![Difference::NoBridge],
            Driver::Hybrid => self.hybrid_differences(port),
            _ => self.openflow_differences(port),
        };
        for &group in &port.groups {
            found.extend(self.rejected(group).map(|rule| Difference::Rejected { group, rule }));
        }
        found
    }

    fn openflow_differences(&self, port: &FilteredPort) -> Vec<Difference> {
        let mut found = Vec::new();
        if self.is_stateless(port) {
            let mut rules = Direction::BOTH.into_iter().flat_map(|way| self.rules_of(port, way));
            let has_family = |family| port.fixed_ips.iter().any(|&ip| Family::of(ip) == family);
            // A rule for clients' ports is there only to pass replies.
            let is_answered = |rule: &Rule| {
                let mut others = self.rules_of(port, rule.direction.opposite());
                is_for_clients(rule.service) || others.any(|other| answers(other, rule))
            };
            let unanswered = rules.find(|rule| has_family(rule.family) && !is_answered(rule));
            found.push(Difference::Stateless { unanswered: unanswered.map(|rule| rule.id) });
        }
        let ingress = || self.rules_of(port, Direction::Ingress);
        let is_open = ingress().any(|rule| (rule.service, rule.peer) == (Service::Any, Peer::Any));
        if self.settings().filter_flooded_traffic && !is_open {
            let mut pairs = port.address_pairs.iter().map(|pair| pair.network);
            let shares = pairs.any(|it| it.prefix_len() == it.max_prefix_len());
            let is_deaf = !ingress().any(|rule| allows_all(rule.service, VRRP));
            found.push(if shares && is_deaf { Difference::Vrrp } else { Difference::Floods });
        }
        found
    }

    fn hybrid_differences(&self, port: &FilteredPort) -> Vec<Difference> {
        let mut found = vec![Difference::Ethertypes];
        if port.fixed_ips.is_empty() && port.address_pairs.is_empty() {
            found.push(Difference::NoAddress);
        }
        let may_ping = self.rules_of(port, Direction::Egress).any(|rule| {
            (rule.family, rule.peer) == (Family::V6, Peer::Any)
                && allows_all(rule.service, Family::V6.icmp())
        });
        if !may_ping && port.fixed_ips.iter().any(|ip| ip.is_ipv6()) {
            found.push(Difference::Icmpv6);
        }
        for rule in Direction::BOTH.into_iter().flat_map(|way| self.rules_of(port, way)) {
            if let Some(remote @ Remote::Group(group)) = rule.remote()
                && self.addresses_at(remote, rule.family.everywhere()).next().is_some()
            {
                found.push(Difference::DefaultRoutePair { group });
            }
        }
        found
    }
}

fn allows_all(service: Service, protocol: u8) -> bool {
    [Service::Any, Service::Protocol(protocol)].contains(&service)
}

fn is_for_clients(service: Service) -> bool {
    matches!(service, Service::Ports { first, last, .. }
        if first <= *CLIENT_PORTS.start() && last >= *CLIENT_PORTS.end())
}

/// Whether `reply` passes the answers to all that `request` passes the other way.
fn answers(reply: &Rule, request: &Rule) -> bool {
    let covers_peer = match (reply.peer, request.peer) {
        (Peer::Prefix(wide), Peer::Prefix(narrow)) => wide.contains(&narrow),
        (peer, other) => peer == Peer::Any || peer == other,
    };
    let covers_service = match (reply.service, request.service) {
        (Service::Ports { protocol, .. }, Service::Ports { protocol: asked, .. }) => {
            protocol == asked && is_for_clients(reply.service)
        }
        (service, Service::Protocol(protocol) | Service::Ports { protocol, .. }) => {
            allows_all(service, protocol)
        }
        (service, Service::Icmp { .. }) => allows_all(service, request.family.icmp()),
        (service, Service::Any) => service == Service::Any,
    };
    reply.family == request.family && covers_peer && covers_service
}

#[cfg(test)]
mod tests {
    use neutron_types::{LocalVlan, PortId};
    use ovs_lib::flow::OfPort;

    use super::super::{AddressPair, Group, Member, RawRule, Settings};
    use super::*;

    const GROUP: SecurityGroupId = SecurityGroupId::from_u128(1);

    /// Its id is its protocol's number, or 0.
    fn rule(direction: &'static str, protocol: &'static str, ports: &[i64]) -> RawRule<'static> {
        let mut rule = RawRule::new(id(protocol.parse().unwrap()), direction, "IPv4");
        rule.protocol = Some(protocol);
        (rule.port_range_min, rule.port_range_max) =
            (ports.first().copied(), ports.last().copied());
        rule
    }

    fn id(number: u128) -> RuleId {
        RuleId::from_u128(number)
    }

    fn port(address: &str) -> FilteredPort {
        let mac = "fa:16:3e:00:00:01".parse().unwrap();
        let mut port = FilteredPort::new(OfPort::new(1), LocalVlan::MIN, mac);
        port.fixed_ips.extend(address.parse::<std::net::IpAddr>());
        port.groups.insert(GROUP);
        port
    }

    fn policy(driver: Driver, stateful: bool, rules: Vec<RawRule<'_>>) -> Policy {
        let mut policy = Policy::new(Settings::new(driver));
        policy.set_group(GROUP, Some(Group::new(stateful, rules)));
        policy
    }

    #[test]
    fn a_stateless_group_cuts_traffic_unless_its_rules_pass_the_replies() {
        let unanswered = |rules| match policy(Driver::OpenFlow, false, rules)
            .differences(&port("10.0.0.1"))[0]
        {
            Difference::Stateless { unanswered } => unanswered,
            other => panic!("{other:?}"),
        };
        let ssh = || rule("ingress", "6", &[22]);
        assert_eq!(unanswered(vec![ssh()]), Some(id(6)));
        assert_eq!(unanswered(vec![ssh(), rule("egress", "6", &[1024, 65535])]), None);
        // Its own requests go out, and their replies cannot come in.
        assert_eq!(unanswered(vec![ssh(), rule("egress", "0", &[])]), Some(id(0)));
        assert_eq!(unanswered(vec![rule("ingress", "0", &[]), rule("egress", "0", &[])]), None);
    }

    #[test]
    fn a_shared_address_needs_a_rule_for_vrrp() {
        let mut port = port("10.0.0.1");
        let under = |rules, port: &_| policy(Driver::OpenFlow, true, rules).differences(port);
        assert_eq!(under(vec![], &port), [Difference::Floods]);
        port.address_pairs
            .push(AddressPair::new(port.mac, "10.0.0.9/32".parse::<ipnet::IpNet>().unwrap()));
        assert_eq!(under(vec![], &port), [Difference::Vrrp]);
        assert_eq!(under(vec![rule("ingress", "112", &[])], &port), [Difference::Floods]);
        assert_eq!(under(vec![rule("ingress", "0", &[])], &port), []);
        let rejected = Difference::Rejected { group: GROUP, rule: id(33) };
        assert!(under(vec![rule("ingress", "33", &[80])], &port).contains(&rejected));
    }

    #[test]
    fn each_difference_under_hybrid_is_found() {
        use Difference::{DefaultRoutePair, Ethertypes, Icmpv6, NoAddress, NoBridge};
        let mut from_members = rule("ingress", "0", &[]);
        from_members.remote_group = Some(GROUP);
        let mut policy = policy(Driver::Hybrid, true, vec![from_members]);
        assert_eq!(policy.differences(&port("")), [Ethertypes, NoAddress]);
        assert_eq!(policy.differences(&port("fd00::1")), [Ethertypes, Icmpv6]);

        let mut port = port("10.0.0.1");
        let pair = AddressPair::new(port.mac, Family::V4.everywhere());
        policy.set_member(GROUP, PortId::from_u128(2), Some(Member::new([], [pair])));
        assert_eq!(policy.differences(&port), [Ethertypes, DefaultRoutePair { group: GROUP }]);
        port.has_linux_bridge = false;
        assert_eq!(policy.differences(&port), [NoBridge]);
        port.port_security = false;
        assert_eq!(policy.differences(&port), []);
    }
}
