//! Flows as plain data: matches, actions, groups, and their `ovs-ofctl` text.
//!
//! Everything here has one form, whichever of its spellings or encodings it came from, so a flow
//! that a program builds is `==` to the same flow parsed from text or dumped from a switch.
//!
//! ```
//! use ovs_lib::flow::{Action, Flow, Match, OfPort, TableId};
//!
//! let built = Flow::new(
//!     TableId(0),
//!     3,
//!     Match::new().in_port(OfPort::new(1)).vlan(100),
//!     [Action::set_vlan(7), Action::GotoTable(TableId(60))],
//! );
//! let written = "priority=3,in_port=1,dl_vlan=100 actions=mod_vlan_vid:7,goto_table:60";
//! assert_eq!(built, written.parse()?);
//! # Ok::<(), ovs_lib::flow::ParseFlowError>(())
//! ```

/// Values here read best as the text that `ovs-ofctl` uses, in a failed assertion too.
macro_rules! debug_as_display {
    ($($type:ty),+) => {$(
        impl std::fmt::Debug for $type {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, out)
            }
        }
    )+};
}

mod action;
mod claim;
mod controller;
mod ct;
mod encap;
mod entry;
mod error;
mod field;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod group;
mod hashing;
mod ids;
mod learn;
mod ledger;
mod matches;
mod names;
mod sample;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod text;
mod value;
pub(crate) mod wire;

pub use action::{Action, SetField};
pub use controller::{Controller, PacketInReason};
pub use ct::{Ct, CtZone, Nat, NatSide};
pub use encap::{Encap, NshProperty};
pub use entry::{Flow, FlowFilter, FlowKey, FlowMod};
pub use error::{InvalidFlow, ParseFlowError};
pub use field::{Field, Subfield};
pub use group::{Bucket, Group, GroupKind, Selection};
pub use hashing::{Bundle, BundleAlgorithm, HashFields, Multipath, MultipathAlgorithm};
pub use ids::{Cookie, GroupId, MeterId, OfPort, TableId};
pub use learn::{Learn, LearnSource, LearnSpec};
pub use ledger::{FlowOwner, Ledger};
pub use matches::Match;
#[cfg(feature = "client")]
pub(crate) use matches::Term;
pub use names::Names;
pub use sample::{Sample, SampleDirection};
pub use text::{DisplayActions, parse_actions};
pub use value::{CtState, Value};

/// Common values of [`Field::ETH_TYPE`].
pub mod eth_type {
    /// IPv4.
    pub const IPV4: u16 = 0x0800;
    /// ARP.
    pub const ARP: u16 = 0x0806;
    /// Reverse ARP.
    pub const RARP: u16 = 0x8035;
    /// An 802.1Q tag.
    pub const VLAN: u16 = 0x8100;
    /// An 802.1ad tag.
    pub const SERVICE_VLAN: u16 = 0x88a8;
    /// Unicast MPLS.
    pub const MPLS: u16 = 0x8847;
    /// Multicast MPLS.
    pub const MPLS_MULTICAST: u16 = 0x8848;
    /// IPv6.
    pub const IPV6: u16 = 0x86dd;
}

/// Common values of [`Field::IP_PROTO`].
pub mod ip_proto {
    /// ICMP for IPv4.
    pub const ICMP: u8 = 1;
    /// IGMP.
    pub const IGMP: u8 = 2;
    /// TCP.
    pub const TCP: u8 = 6;
    /// UDP.
    pub const UDP: u8 = 17;
    /// ICMP for IPv6.
    pub const ICMPV6: u8 = 58;
    /// SCTP.
    pub const SCTP: u8 = 132;
}
