//! A packet that the switch sends to its controller.

use net_support::MacAddr;

use crate::flow::{Cookie, Match, OfPort, PacketInReason, Subfield, TableId};

/// A packet from the switch, with the state of the pipeline at the action that sent it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PacketIn {
    /// The Ethernet frame, as the actions before had left it.
    pub frame: Vec<u8>,
    /// The port that it came in on.
    pub in_port: OfPort,
    /// The table of the flow that sent it.
    pub table: TableId,
    /// The cookie of the flow that sent it, or all ones if no flow did.
    pub cookie: Cookie,
    /// Why it was sent.
    pub reason: PacketInReason,
    /// The registers and the tunnel and connection-tracking fields. The switch leaves out those
    /// that are zero, which [`read`](Self::read) allows for.
    pub metadata: Match,
    /// The [userdata](crate::flow::Controller::userdata) of the action that sent it.
    pub userdata: Vec<u8>,
}

impl PacketIn {
    /// A frame that an action in table 0 sent, with no other metadata. A test may set the rest.
    pub fn new(in_port: OfPort, frame: impl Into<Vec<u8>>) -> Self {
        Self {
            frame: frame.into(),
            in_port,
            table: TableId(0),
            cookie: Cookie(0),
            reason: PacketInReason::Action,
            metadata: Match::new().in_port(in_port),
            userdata: Vec::new(),
        }
    }

    /// The frame's Ethernet destination, unless the frame is too short to have one.
    pub fn eth_dst(&self) -> Option<MacAddr> {
        self.frame.first_chunk().copied().map(MacAddr::new)
    }

    /// The frame's Ethernet source, unless the frame is too short to have one.
    pub fn eth_src(&self) -> Option<MacAddr> {
        self.frame.get(6..)?.first_chunk().copied().map(MacAddr::new)
    }

    /// The value of a field of the [metadata](Self::metadata), or of some of its bits. The
    /// headers of the frame are not metadata, and read as zero.
    pub fn read(&self, bits: impl Into<Subfield>) -> u128 {
        let bits = bits.into();
        let value = |field| self.metadata.get_masked(field).map_or(0, |(value, _)| value);
        let whole = match bits.field().parts() {
            Some(parts) => parts.zip((0..).step_by(32)).map(|(part, at)| value(part) << at).sum(),
            None => value(bits.field()),
        };
        whole >> bits.offset() & u128::MAX >> (128 - bits.width())
    }
}
