//! OpenFlow 1.4, as Open vSwitch 3.0 and later speak it.
//!
//! With the `client` feature, a `Connection` commits changes atomically, dumps flows, groups and
//! counters, makes tables equal to a desired set, reports what others change, and receives the
//! packets that are sent to the controller. The rest needs no I/O.
//!
//! # Limits
//!
//! The switch leaves a few conditions out of an OpenFlow 1.4 dump; see
//! [`InvalidFlow::Unreportable`](crate::flow::InvalidFlow::Unreportable). This library refuses to
//! add such a flow. One that another program added is dumped without the condition, and can be
//! deleted by a filter but not by its key.

#[cfg(feature = "client")]
mod client;
pub mod codec;
mod diff;
mod dump;
mod meter;
mod packet_in;
mod port;
mod refusal;
mod report;
mod scope;
mod stats;
mod table;

#[cfg(feature = "client")]
pub use client::{Connection, Error, FlowMonitor, Listener, Options, Packets};
#[cfg(feature = "client")]
pub(crate) use client::{FilledBundle, PacketSink};
pub use diff::{FlowDiff, diff};
pub use dump::{FlowDump, ParseDumpError};
pub use meter::{Meter, MeterBand, MeterUnit};
pub use packet_in::PacketIn;
pub use port::{AnnouncedPorts, PortDescription};
pub use refusal::SwitchError;
pub use report::{FlowEvent, FlowStats};
pub use scope::Scope;
pub use stats::{GroupStats, MeterStats, PortCounters, PortStats, TableStats, Traffic};
pub use table::{Eviction, TableSettings};
