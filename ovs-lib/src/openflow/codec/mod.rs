//! OpenFlow 1.4 messages as bytes, for programs that bring their own I/O.
//!
//! ```
//! use ovs_lib::openflow::codec::{Reply, Request, message_length};
//!
//! let mut bytes = Vec::new();
//! Request::Echo(b"ping").encode(7, &mut bytes)?;
//! assert_eq!(message_length(&bytes)?, Some(12));
//! assert_eq!(Reply::decode(&bytes)?, (7, Reply::Echo(b"ping".to_vec())));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod reply;
mod request;
mod stats;
#[cfg(test)]
mod tests;

pub use reply::{Reply, message_length};
pub use request::{BundleStep, Request};

pub use crate::flow::wire::DecodeError;

/// The wire number of OpenFlow 1.4.
const VERSION: u8 = 5;
/// The size of the version, type, length and xid that start every message.
pub(super) const HEADER_SIZE: usize = 8;
/// The element of a hello that lists versions.
const VERSION_BITMAP: u16 = 1;
/// The bit of a port's configuration that drops all that is sent to it.
const NO_FORWARD: u32 = 1 << 5;

/// Types of message.
mod kind {
    pub(super) const HELLO: u8 = 0;
    pub(super) const ERROR: u8 = 1;
    pub(super) const ECHO_REQUEST: u8 = 2;
    pub(super) const ECHO_REPLY: u8 = 3;
    pub(super) const EXPERIMENTER: u8 = 4;
    pub(super) const FEATURES_REQUEST: u8 = 5;
    pub(super) const FEATURES_REPLY: u8 = 6;
    pub(super) const PORT_STATUS: u8 = 12;
    pub(super) const PACKET_OUT: u8 = 13;
    pub(super) const FLOW_MOD: u8 = 14;
    pub(super) const GROUP_MOD: u8 = 15;
    pub(super) const PORT_MOD: u8 = 16;
    pub(super) const MULTIPART_REQUEST: u8 = 18;
    pub(super) const MULTIPART_REPLY: u8 = 19;
    pub(super) const BARRIER_REQUEST: u8 = 20;
    pub(super) const BARRIER_REPLY: u8 = 21;
    pub(super) const SET_ASYNC: u8 = 28;
    pub(super) const METER_MOD: u8 = 29;
    pub(super) const BUNDLE_CONTROL: u8 = 33;
    pub(super) const BUNDLE_ADD: u8 = 34;
}

/// Subtypes of Nicira messages.
mod nx {
    pub(super) const SET_PACKET_IN_FORMAT: u32 = 16;
    pub(super) const FLUSH_ZONE: u32 = 29;
    pub(super) const PACKET_IN: u32 = 30;
}

/// Types of multipart message.
mod multipart {
    pub(super) const FLOWS: u16 = 1;
    pub(super) const TABLES: u16 = 3;
    pub(super) const PORT_STATS: u16 = 4;
    pub(super) const GROUP_STATS: u16 = 6;
    pub(super) const GROUPS: u16 = 7;
    pub(super) const METER_STATS: u16 = 9;
    pub(super) const METERS: u16 = 10;
    pub(super) const TABLE_FEATURES: u16 = 12;
    pub(super) const PORTS: u16 = 13;
    pub(super) const FLOW_MONITOR: u16 = 16;
}

/// Types of meter band.
mod band {
    pub(super) const DROP: u16 = 1;
    pub(super) const REMARK: u16 = 2;
}
