//! A bridge's ports, as OpenFlow describes them.

use crate::flow::OfPort;

/// One port of a bridge.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortDescription {
    /// Its number.
    pub port: OfPort,
    /// Its name, cut to 15 bytes.
    pub name: String,
    /// Its own hardware address, which a change to it must repeat.
    pub address: [u8; 6],
    /// Whether the switch sends anything out of it.
    pub forwards: bool,
}
