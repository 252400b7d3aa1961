//! The numbers by which OpenFlow names things.

use std::fmt;

use derive_more::Display;

/// A flow table. Open vSwitch offers tables 0 to 253.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
pub struct TableId(pub u8);

/// A label on a flow, which has no effect on packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
#[display("{_0:#x}")]
pub struct Cookie(pub u64);

/// A meter. Numbers start at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
pub struct MeterId(pub u32);

/// A group. Numbers go up to `0xffff_ff00`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
pub struct GroupId(pub u32);

/// An OpenFlow port: an interface's `ofport`, or one of the reserved ports.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Debug)]
#[debug("OfPort({self})")]
pub struct OfPort(u32);

impl OfPort {
    /// The port that the packet came in on.
    pub const IN_PORT: Self = Self(0xffff_fff8);
    /// The start of the pipeline, for a packet sent by the controller.
    pub const TABLE: Self = Self(0xffff_fff9);
    /// The bridge's own MAC-learning switch.
    pub const NORMAL: Self = Self(0xffff_fffa);
    /// Every port on which flooding is enabled, but the input port.
    pub const FLOOD: Self = Self(0xffff_fffb);
    /// Every port but the input port.
    pub const ALL: Self = Self(0xffff_fffc);
    /// The controller.
    pub const CONTROLLER: Self = Self(0xffff_fffd);
    /// The interface that has the bridge's name.
    pub const LOCAL: Self = Self(0xffff_fffe);
    /// No port in particular.
    pub const ANY: Self = Self(0xffff_ffff);

    pub(crate) const NAMES: [(Self, &str); 8] = [
        (Self::IN_PORT, "IN_PORT"),
        (Self::TABLE, "TABLE"),
        (Self::NORMAL, "NORMAL"),
        (Self::FLOOD, "FLOOD"),
        (Self::ALL, "ALL"),
        (Self::CONTROLLER, "CONTROLLER"),
        (Self::LOCAL, "LOCAL"),
        (Self::ANY, "ANY"),
    ];

    /// The port with this number. OVSDB gives reserved ports their 16-bit numbers, so 65534 is
    /// [`LOCAL`](Self::LOCAL) too.
    pub const fn new(number: u32) -> Self {
        match number {
            0xff00..=0xffff => Self(number | 0xffff_0000),
            _ => Self(number),
        }
    }

    /// The port's 32-bit number.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The 16-bit number that the switch uses inside, unless the port is out of its range.
    pub(crate) const fn short(self) -> Option<u16> {
        match self.0 {
            0..0xff00 | 0xffff_ff00.. => Some(self.0 as u16),
            _ => None,
        }
    }
}

impl fmt::Display for OfPort {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMES.iter().find(|(port, _)| port == self) {
            Some((_, name)) => out.pad(name),
            None => fmt::Display::fmt(&self.0, out),
        }
    }
}
