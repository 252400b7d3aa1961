//! What a field can hold.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::BitOr;

use net_support::MacAddr;

use super::OfPort;
use super::text::CT_STATES;

/// The contents of a field, or a mask: an integer, an address or a port.
///
/// A value that is too wide for its field is never cut short. It is kept as it is, and the flow
/// that holds it fails [`Flow::check`](super::Flow::check) and cannot be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub u128);

macro_rules! value_from {
    ($($type:ty => $convert:expr,)*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self(($convert)(value))
            }
        }
    )*};
}

value_from! {
    u8 => u128::from,
    u16 => u128::from,
    u32 => u128::from,
    u64 => u128::from,
    u128 => u128::from,
    // The type of a bare literal. Sign extension makes `!0` a full mask.
    i32 => |number| number as u128,
    MacAddr => |mac: MacAddr| mac.to_u64().into(),
    Ipv4Addr => |address: Ipv4Addr| address.to_bits().into(),
    Ipv6Addr => Ipv6Addr::to_bits,
    IpAddr => |address| match address {
        IpAddr::V4(address) => Value::from(address).0,
        IpAddr::V6(address) => Value::from(address).0,
    },
    // The 16-bit form, which suits `in_port` and `output` through a register alike.
    OfPort => |port: OfPort| port.short().map_or(port.get().into(), u128::from),
    CtState => |state: CtState| state.0.into(),
}

#[cfg(feature = "neutron")]
value_from! {
    neutron_types::LocalVlan => |vlan: neutron_types::LocalVlan| vlan.get().into(),
    neutron_types::SegmentationId => |id: neutron_types::SegmentationId| id.0.into(),
}

/// A number whose low `bits` bits are set.
pub(crate) const fn ones(bits: u8) -> u128 {
    if bits >= 128 { u128::MAX } else { (1 << bits) - 1 }
}

/// A set of connection-tracking flags. Combine them with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CtState(u8);

impl CtState {
    /// No flag.
    pub const NONE: Self = Self(0);
    /// `new`: the packet starts a connection.
    pub const NEW: Self = Self(0x01);
    /// `est`: the connection has seen packets both ways.
    pub const ESTABLISHED: Self = Self(0x02);
    /// `rel`: the packet is related to a connection, as an ICMP error is.
    pub const RELATED: Self = Self(0x04);
    /// `rpl`: the packet travels towards the side that began the connection.
    pub const REPLY: Self = Self(0x08);
    /// `inv`: the tracker could not place the packet.
    pub const INVALID: Self = Self(0x10);
    /// `trk`: the packet has been through the tracker.
    pub const TRACKED: Self = Self(0x20);
    /// `snat`: the source was translated.
    pub const SNAT: Self = Self(0x40);
    /// `dnat`: the destination was translated.
    pub const DNAT: Self = Self(0x80);

    /// The flags of both sets; `|` for constants.
    #[must_use]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Prints the names of the flags, with commas between them.
impl std::fmt::Display for CtState {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let set = CT_STATES.iter().enumerate().filter(|(bit, _)| self.0 >> bit & 1 == 1);
        out.pad(&Vec::from_iter(set.map(|(_, name)| *name)).join(","))
    }
}

impl BitOr for CtState {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}
