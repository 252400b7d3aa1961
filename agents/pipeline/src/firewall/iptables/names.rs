//! The names of chains, devices and sets. They are those of Neutron's own agent.

use std::ops::RangeInclusive;

use neutron_types::PortId;
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use crate::firewall::{Direction, Family, Remote};

const PREFIX: &str = "neutron-openvswi-";
pub(super) const FORWARD: &str = "neutron-openvswi-FORWARD";
pub(super) const INPUT: &str = "neutron-openvswi-INPUT";
pub(super) const PREROUTING: &str = "neutron-openvswi-PREROUTING";
pub(super) const DISPATCH: &str = "neutron-openvswi-sg-chain";
pub(super) const FALLBACK: &str = "neutron-openvswi-sg-fallback";
/// Leads the packets of cut connections to their ports' counters. Neutron's agent has no such chain.
pub(super) const CUT: &str = "neutron-openvswi-cut";

/// The chains that hold a rule or two for each port.
pub(super) const SHARED: [(Table, &str); 6] = [
    (Table::Filter, FORWARD),
    (Table::Filter, INPUT),
    (Table::Filter, DISPATCH),
    (Table::Raw, PREROUTING),
    (Table::Nat, PREROUTING),
    (Table::Mangle, CUT),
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

/// A port's chain that reports and counts one kind of verdict, and the letter in its name.
///
/// Neutron's agent has none of them, but removes those in `filter` with all others that have its prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, VariantArray)]
#[repr(u8)]
pub(super) enum Outcome {
    Accepted = b'a',
    /// By the rules.
    Denied = b'd',
    Spoofed = b'p',
    Forbidden = b'f',
    Cut = b'c',
}

impl Outcome {
    pub(super) fn of_chain(chain: &str) -> Option<(Device, Self)> {
        let letter = chain.strip_prefix(PREFIX)?.bytes().next()?;
        let outcome = Self::VARIANTS.iter().copied().find(|&outcome| outcome as u8 == letter)?;
        Some((Device::parse(&chain[PREFIX.len() + 1..])?, outcome))
    }
}

/// The table that a port's own chain is in.
pub(super) fn table_of(chain: &str) -> Table {
    match Outcome::of_chain(chain) {
        Some((_, Outcome::Cut)) => Table::Mangle,
        _ => Table::Filter,
    }
}

/// The start of a port's id: all that the names of its chains tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{:08x}-{:x}", _0 >> 4, _0 & 0xf)]
pub struct Device(u64);

impl Device {
    /// A port's.
    pub fn of_port(id: PortId) -> Self {
        Self((id.as_u128() >> 92) as u64)
    }

    /// The device behind the name of a VIF's link or Linux bridge.
    pub fn of_link(name: &str) -> Option<Self> {
        Self::parse(["tap", "qvb", "qbr"].into_iter().find_map(|kind| name.strip_prefix(kind))?)
    }

    /// The ids that begin with it.
    pub fn ports(self) -> RangeInclusive<PortId> {
        let first = u128::from(self.0) << 92;
        PortId::from_u128(first)..=PortId::from_u128(first | ((1 << 92) - 1))
    }

    /// The device that a port's own chain is for.
    pub(super) fn of_chain(chain: &str) -> Option<Self> {
        let rules = chain.strip_prefix(PREFIX)?.strip_prefix(['i', 'o', 's']);
        rules.map_or_else(|| Some(Outcome::of_chain(chain)?.0), Self::parse)
    }

    /// The device that a rule in a shared chain is for.
    pub(super) fn of_rule(rule: &str) -> Option<Self> {
        rule.split(' ').find_map(Self::of_link)
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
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

    pub(super) fn outcome_chain(self, outcome: Outcome) -> String {
        format!("{PREFIX}{}{self}", char::from(outcome as u8))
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
