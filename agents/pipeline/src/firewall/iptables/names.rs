//! The names of chains, devices and sets. They are those of Neutron's own agent.

use neutron_types::PortId;
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use crate::firewall::log::Event;
use crate::firewall::{Direction, Family, Remote};

const PREFIX: &str = "neutron-openvswi-";
pub(super) const FORWARD: &str = "neutron-openvswi-FORWARD";
pub(super) const INPUT: &str = "neutron-openvswi-INPUT";
pub(super) const PREROUTING: &str = "neutron-openvswi-PREROUTING";
pub(super) const DISPATCH: &str = "neutron-openvswi-sg-chain";
pub(super) const FALLBACK: &str = "neutron-openvswi-sg-fallback";

/// The chains that hold a rule or two for each port.
pub(super) const SHARED: [(Table, &str); 5] = [
    (Table::Filter, FORWARD),
    (Table::Filter, INPUT),
    (Table::Filter, DISPATCH),
    (Table::Raw, PREROUTING),
    (Table::Nat, PREROUTING),
];

/// Follows the name of a set, for the copy that stands in while it is edited.
pub(super) const STAND_IN: &str = "-n";
const LARGE: &str = "-l";

/// The tables, in the order of their commits. A port's filter goes in before its conntrack zone,
/// so a new zone never holds a connection that the filter has not seen.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Table {
    Filter,
    Raw,
    Nat,
    Mangle,
}

/// The start of a port's id: all that the names of its chains tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{:08x}-{:x}", _0 >> 4, _0 & 0xf)]
pub(super) struct Device(u64);

impl Device {
    pub(super) fn of_port(id: PortId) -> Self {
        Self((id.as_u128() >> 92) as u64)
    }

    /// The device that a port's own chain is for.
    pub(super) fn of_chain(chain: &str) -> Option<Self> {
        Self::parse(chain.strip_prefix(PREFIX)?.strip_prefix(['i', 'o', 's', 'a', 'd'])?)
    }

    /// The device that a rule in a shared chain is for.
    pub(super) fn of_rule(rule: &str) -> Option<Self> {
        let link = |word: &str| Self::parse(word.strip_prefix("tap").or(word.strip_prefix("qvb"))?);
        rule.split(' ').find_map(link)
    }

    fn parse(text: &str) -> Option<Self> {
        let (high, low) = text.get(..10)?.split_once('-').filter(|(high, _)| high.len() == 8)?;
        Some(Self(u64::from_str_radix(high, 16).ok()? << 4 | u64::from_str_radix(low, 16).ok()?))
    }

    pub(super) fn rules_chain(self, direction: Direction) -> String {
        let letter = if direction == Direction::Ingress { 'i' } else { 'o' };
        format!("{PREFIX}{letter}{self}")
    }

    pub(super) fn sources_chain(self) -> String {
        format!("{PREFIX}s{self}")
    }

    /// Neutron's agent has no such chain, but removes it with all others that have its prefix.
    pub(super) fn log_chain(self, event: Event) -> String {
        let letter = if event == Event::Accept { 'a' } else { 'd' };
        format!("{PREFIX}{letter}{self}")
    }
}

/// The set of a remote's addresses of one family.
pub(super) fn set(remote: Remote, family: Family) -> String {
    let id = match remote {
        Remote::Group(id) => id.prefix(24),
        Remote::Addresses(id) => id.prefix(24),
    };
    format!("{}{id}", family.pick("NIPv4", "NIPv6"))
}

/// The set that takes over from [`set`] once that is too small. Its stand-in's name must fit too.
pub(super) fn large_set(remote: Remote, family: Family) -> String {
    let mut name = set(remote, family);
    name.truncate(name.len() - LARGE.len());
    name + LARGE
}

pub(super) fn is_large_set(name: &str) -> bool {
    name.strip_suffix(STAND_IN).unwrap_or(name).ends_with(LARGE)
}

pub(super) fn is_set(name: &str) -> bool {
    name.starts_with("NIPv4") || name.starts_with("NIPv6")
}

/// The set that a rule matches against.
pub(super) fn set_in(rule: &str) -> Option<&str> {
    rule.split_once("--match-set ")?.1.split(' ').next()
}
