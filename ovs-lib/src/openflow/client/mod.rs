//! Connections to a bridge.

mod claims;
mod connection;
mod error;
mod exchange;
mod listener;
mod monitor;
mod options;
mod packets;
mod queries;
mod task;
#[cfg(test)]
mod tests;

pub use connection::Connection;
pub(crate) use connection::FilledBundle;
pub use error::Error;
pub use listener::Listener;
pub use monitor::FlowMonitor;
pub use options::Options;
pub(crate) use packets::PacketSink;
pub use packets::Packets;
