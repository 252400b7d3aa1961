//! Why packets are dropped, and how the switch counts them. Counting never changes a verdict.

use super::Direction;
use super::log::RateLimit;
pub(crate) use super::openflow::drops::refuse_sent;
pub use super::openflow::drops::{counting_flow, port_flow, read_counter, read_sample};

/// The samples that the datapath takes of one direction of one port.
pub const SAMPLING: RateLimit = RateLimit { rate: 2, burst: 10 };

/// Why a packet was dropped.
///
/// The switch's counters outlive the agent and hold these numbers, so they must not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// No rule allows it.
    NoRule = 0,
    /// It belongs to no connection and cannot open one, and no rule allows it by itself.
    Invalid = 1,
    /// No rule allows its connection any more.
    Revoked = 2,
    /// It claims an address that is not the port's.
    Spoofed = 3,
    /// A guest may not be a DHCP server or a router.
    Forbidden = 4,
    /// Its Ethernet type is not permitted, or it has a VLAN tag.
    EtherType = 5,
    /// Its port is dead, or is still being wired.
    DeadPort = 6,
    /// It is above one of its port's rate limits.
    Limit = 7,
}

impl Reason {
    /// Every reason.
    pub const ALL: [Self; 8] = [
        Self::NoRule,
        Self::Invalid,
        Self::Revoked,
        Self::Spoofed,
        Self::Forbidden,
        Self::EtherType,
        Self::DeadPort,
        Self::Limit,
    ];

    /// Its name in a log, a listing or a metric.
    pub const fn name(self) -> &'static str {
        match self {
            Self::NoRule => "no_rule",
            Self::Invalid => "invalid",
            Self::Revoked => "revoked",
            Self::Spoofed => "spoofed",
            Self::Forbidden => "forbidden",
            Self::EtherType => "ethertype",
            Self::DeadPort => "dead_port",
            Self::Limit => "limit",
        }
    }
}

/// The side of a port at which a packet was dropped, and the reason.
pub type Cause = (Direction, Reason);
