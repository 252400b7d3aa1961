//! Security group rules: Neutron's raw values, and their checked form.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use neutron_types::{AddressGroupId, RuleId, SecurityGroupId};
use ovs_lib::flow::{eth_type, ip_proto};

use super::Driver;

const DCCP: u8 = 33;
const UDP_LITE: u8 = 136;

/// The protocol names that Neutron's API accepts. Number 0 stands for every protocol.
pub(super) const PROTOCOL_NAMES: &[(&str, u8)] = &[
    ("any", 0),
    ("ip", 0),
    ("hopopt", 0),
    ("icmp", ip_proto::ICMP),
    ("igmp", 2),
    ("ipip", 4),
    ("tcp", ip_proto::TCP),
    ("egp", 8),
    ("udp", ip_proto::UDP),
    ("dccp", DCCP),
    ("ipv6-encap", 41),
    ("ipv6-route", 43),
    ("ipv6-frag", 44),
    ("rsvp", 46),
    ("gre", 47),
    ("esp", 50),
    ("ah", 51),
    ("ipv6-icmp", ip_proto::ICMPV6),
    ("icmpv6", ip_proto::ICMPV6),
    ("ipv6-nonxt", 59),
    ("ipv6-opts", 60),
    ("ospf", 89),
    ("vrrp", 112),
    ("pgm", 113),
    ("sctp", ip_proto::SCTP),
    ("udplite", UDP_LITE),
];

/// Which way a packet goes, as the port's guest sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    /// Towards the guest.
    Ingress,
    /// From the guest.
    Egress,
}

impl Direction {
    /// Both directions.
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    /// Its name in Neutron's API.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }

    /// The other direction.
    #[must_use]
    pub fn opposite(self) -> Self {
        match self {
            Self::Ingress => Self::Egress,
            Self::Egress => Self::Ingress,
        }
    }
}

/// A version of IP.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    /// Both versions.
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    /// The version of an address or a prefix.
    pub fn of(address: impl Into<IpNet>) -> Self {
        match address.into() {
            IpNet::V4(_) => Self::V4,
            IpNet::V6(_) => Self::V6,
        }
    }

    /// Chooses between an IPv4 value and an IPv6 one.
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    pub(super) fn eth_type(self) -> u16 {
        self.pick(eth_type::IPV4, eth_type::IPV6)
    }

    pub(super) fn icmp(self) -> u8 {
        self.pick(ip_proto::ICMP, ip_proto::ICMPV6)
    }

    /// The /0.
    pub(super) fn everywhere(self) -> IpNet {
        self.pick(IpNet::V4(Ipv4Net::default()), IpNet::V6(Ipv6Net::default()))
    }

    /// The source of a host that has no address yet.
    pub(super) fn unspecified(self) -> IpNet {
        self.pick(IpAddr::from([0u8; 4]), IpAddr::from([0u8; 16])).into()
    }
}

/// A named set of peers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Remote {
    /// The ports in a security group.
    Group(SecurityGroupId),
    /// The prefixes in an address group.
    Addresses(AddressGroupId),
}

impl Remote {
    pub(super) fn as_u128(self) -> u128 {
        match self {
            Self::Group(id) => id.as_u128(),
            Self::Addresses(id) => id.as_u128(),
        }
    }
}

/// A security group, as Neutron gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group<'a> {
    /// Whether replies pass without a rule of their own.
    pub stateful: bool,
    /// Its rules, in any order.
    pub rules: Vec<RawRule<'a>>,
}

impl<'a> Group<'a> {
    /// The group with these rules.
    pub fn new(stateful: bool, rules: Vec<RawRule<'a>>) -> Self {
        Self { stateful, rules }
    }
}

/// A rule with Neutron's values, none of which is trusted.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawRule<'a> {
    /// Its id.
    pub id: RuleId,
    /// `ingress` or `egress`.
    pub direction: &'a str,
    /// `IPv4` or `IPv6`.
    pub ethertype: &'a str,
    /// A name or a decimal number.
    pub protocol: Option<&'a str>,
    /// The first destination port, or the ICMP type.
    pub port_range_min: Option<i64>,
    /// The last destination port, or the ICMP code.
    pub port_range_max: Option<i64>,
    /// Neutron's `normalized_cidr`, or failing that its `remote_ip_prefix`.
    pub remote_ip_prefix: Option<&'a str>,
    /// The security group whose members are the peers.
    pub remote_group: Option<SecurityGroupId>,
    /// The address group that lists the peers.
    pub remote_address_group: Option<AddressGroupId>,
}

impl<'a> RawRule<'a> {
    /// The rule that allows every protocol and peer.
    pub fn new(id: RuleId, direction: &'a str, ethertype: &'a str) -> Self {
        Self {
            id,
            direction,
            ethertype,
            protocol: None,
            port_range_min: None,
            port_range_max: None,
            remote_ip_prefix: None,
            remote_group: None,
            remote_address_group: None,
        }
    }
}

/// A rule that grants nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct RejectedRule {
    /// The rule.
    pub id: RuleId,
    /// What is wrong with it.
    pub reason: RuleError,
}

/// Why a rule cannot be compiled. Text from the rule is quoted and cut short.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RuleError {
    /// A field holds something that it cannot.
    #[error("{value:?} is not a valid {field}")]
    Invalid {
        /// The field.
        field: &'static str,
        /// The start of its value.
        value: String,
    },
    /// The ports, or the ICMP type and code, are out of range or out of order.
    #[error("{0:?} to {1:?} is not a valid port range or ICMP type and code")]
    Range(Option<i64>, Option<i64>),
    /// Ports were given for a protocol that has none.
    #[error("the protocol has no ports")]
    NoPorts,
    /// Ports were given for a protocol whose header the switch cannot read.
    #[error("Open vSwitch cannot match the ports of IP protocol {0}")]
    UnreadablePorts(u8),
    /// The prefix is of the other version of IP.
    #[error("the prefix {0} is not of the rule's ethertype")]
    WrongFamily(IpNet),
    /// The rule names its peers in more than one way.
    #[error("it has more than one of a remote prefix, group and address group")]
    SeveralRemotes,
}

fn invalid(field: &'static str, value: &str) -> RuleError {
    RuleError::Invalid { field, value: value.chars().take(64).collect() }
}

/// A checked rule. It prints as what it allows, and sorts by its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub(super) id: RuleId,
    pub(super) direction: Direction,
    pub(super) family: Family,
    pub(super) service: Service,
    pub(super) peer: Peer,
}

/// The traffic that a rule is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Service {
    Any,
    Protocol(u8),
    Ports { protocol: u8, first: u16, last: u16 },
    Icmp { kind: u8, code: Option<u8> },
}

/// The far end of that traffic.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Peer {
    Any,
    /// Never a /0.
    Prefix(IpNet),
    Remote(Remote),
}

impl Rule {
    /// Its id.
    pub fn id(&self) -> RuleId {
        self.id
    }

    /// The rule, whichever driver is to enforce it.
    pub(super) fn parse(raw: &RawRule<'_>) -> Result<Self, RuleError> {
        let direction = match raw.direction {
            "ingress" => Direction::Ingress,
            "egress" => Direction::Egress,
            other => return Err(invalid("direction", other)),
        };
        let family = match raw.ethertype {
            "IPv4" => Family::V4,
            "IPv6" => Family::V6,
            other => return Err(invalid("ethertype", other)),
        };
        let service = service(raw, family)?;
        Ok(Self { id: raw.id, direction, family, service, peer: peer(raw, family)? })
    }

    /// Why the rule grants nothing at a port that `driver` filters.
    pub(super) fn obstacle(&self, driver: Driver) -> Option<RuleError> {
        match (driver, self.service) {
            (Driver::OpenFlow, Service::Ports { protocol: protocol @ (DCCP | UDP_LITE), .. }) => {
                Some(RuleError::UnreadablePorts(protocol))
            }
            _ => None,
        }
    }

    pub(super) fn remote(&self) -> Option<Remote> {
        match self.peer {
            Peer::Remote(remote) => Some(remote),
            Peer::Any | Peer::Prefix(_) => None,
        }
    }
}

pub(super) fn protocol(text: &str, family: Family) -> Result<u8, RuleError> {
    let named = PROTOCOL_NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    match named.map(|&(_, number)| number).or_else(|| text.parse().ok()) {
        Some(ip_proto::ICMP) => Ok(family.icmp()),
        Some(number) => Ok(number),
        None => Err(invalid("protocol", text)),
    }
}

fn service(raw: &RawRule<'_>, family: Family) -> Result<Service, RuleError> {
    let protocol = raw.protocol.map_or(Ok(0), |text| protocol(text, family))?;
    let (min, max) = (raw.port_range_min, raw.port_range_max);
    let bad_range = || RuleError::Range(min, max);
    if (min, max) == (None, None) {
        return Ok(if protocol == 0 { Service::Any } else { Service::Protocol(protocol) });
    }
    if protocol == family.icmp() {
        let byte =
            |value: Option<i64>| value.map(u8::try_from).transpose().map_err(|_| bad_range());
        return Ok(Service::Icmp { kind: byte(min)?.ok_or_else(bad_range)?, code: byte(max)? });
    }
    if ![ip_proto::TCP, ip_proto::UDP, ip_proto::SCTP, DCCP, UDP_LITE].contains(&protocol) {
        return Err(RuleError::NoPorts);
    }
    let port = |value: Option<i64>| u16::try_from(value?).ok();
    match (port(min), port(max)) {
        (Some(1), Some(u16::MAX)) => Ok(Service::Protocol(protocol)),
        (Some(first @ 1..), Some(last)) if first <= last => {
            Ok(Service::Ports { protocol, first, last })
        }
        _ => Err(bad_range()),
    }
}

fn peer(raw: &RawRule<'_>, family: Family) -> Result<Peer, RuleError> {
    match (raw.remote_ip_prefix, raw.remote_group, raw.remote_address_group) {
        (None, None, None) => Ok(Peer::Any),
        (None, Some(group), None) => Ok(Peer::Remote(Remote::Group(group))),
        (None, None, Some(group)) => Ok(Peer::Remote(Remote::Addresses(group))),
        (Some(text), None, None) => {
            let prefix = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            match prefix.map_err(|_| invalid("remote prefix", text))?.trunc() {
                prefix if Family::of(prefix) != family => Err(RuleError::WrongFamily(prefix)),
                prefix if prefix.prefix_len() == 0 => Ok(Peer::Any),
                prefix => Ok(Peer::Prefix(prefix)),
            }
        }
        _ => Err(RuleError::SeveralRemotes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn raw<'a>(ethertype: &'a str, protocol: &'a str, range: [Option<i64>; 2]) -> RawRule<'a> {
        let mut rule = RawRule::new(RuleId::from_u128(1), "ingress", ethertype);
        (rule.protocol, [rule.port_range_min, rule.port_range_max]) = (Some(protocol), range);
        rule
    }

    #[test]
    fn names_and_numbers_mean_the_same() {
        let ports = |protocol| Service::Ports { protocol, first: 5, last: 9 };
        for (rule, expected) in [
            (raw("IPv4", "any", [None; 2]), Service::Any),
            (raw("IPv4", "0", [None; 2]), Service::Any),
            (raw("IPv4", "VRRP", [None; 2]), Service::Protocol(112)),
            (raw("IPv6", "254", [None; 2]), Service::Protocol(254)),
            (raw("IPv6", "icmp", [None; 2]), Service::Protocol(58)),
            (raw("IPv4", "6", [Some(5), Some(9)]), ports(6)),
            (raw("IPv6", "udplite", [Some(5), Some(9)]), ports(136)),
            (raw("IPv4", "udp", [Some(1), Some(65535)]), Service::Protocol(17)),
            (raw("IPv4", "1", [Some(0), None]), Service::Icmp { kind: 0, code: None }),
            (raw("IPv6", "icmpv6", [Some(1), Some(0)]), Service::Icmp { kind: 1, code: Some(0) }),
        ] {
            assert_eq!(Rule::parse(&rule).unwrap().service, expected, "{rule:?}");
        }
    }

    #[test]
    fn a_bad_rule_says_what_is_wrong() {
        let from = |text| RawRule { remote_ip_prefix: Some(text), ..raw("IPv4", "tcp", [None; 2]) };
        let both =
            RawRule { remote_group: Some(SecurityGroupId::from_u128(1)), ..from("1.0.0.0/8") };
        for (rule, expected) in [
            (raw("IPv5", "tcp", [None; 2]), r#""IPv5" is not a valid ethertype"#),
            (raw("IPv4", "256", [None; 2]), r#""256" is not a valid protocol"#),
            (raw("IPv4", "tcp\n-j ACCEPT", [None; 2]), r#""tcp\n-j ACCEPT" is not a valid"#),
            (raw("IPv4", "vrrp", [Some(1), Some(1)]), "has no ports"),
            (raw("IPv4", "any", [Some(1), Some(1)]), "has no ports"),
            (raw("IPv4", "dccp", [Some(1), Some(1)]), "cannot match the ports of IP protocol 33"),
            (raw("IPv4", "tcp", [Some(9), Some(5)]), "not a valid port range"),
            (raw("IPv4", "tcp", [Some(0), Some(5)]), "not a valid port range"),
            (raw("IPv4", "tcp", [Some(1), Some(65536)]), "not a valid port range"),
            (raw("IPv4", "tcp", [Some(1), None]), "not a valid port range"),
            (raw("IPv4", "icmp", [None, Some(0)]), "ICMP type and code"),
            (raw("IPv4", "icmp", [Some(8), Some(256)]), "ICMP type and code"),
            (from("10.0.0.0/33"), "not a valid remote prefix"),
            (from("::/0"), "not of the rule's ethertype"),
            (both, "more than one"),
        ] {
            let error =
                Rule::parse(&rule).map_or_else(Some, |rule| rule.obstacle(Driver::OpenFlow));
            let error = error.unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
