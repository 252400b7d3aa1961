//! Native OVSDB and OpenFlow clients for Open vSwitch.
//!
#![cfg_attr(feature = "client", doc = include_str!("../README.md"))]

#[cfg(feature = "client")]
mod bridge;
#[cfg(feature = "client")]
pub mod control;
pub mod flow;
pub mod openflow;
#[cfg(feature = "client")]
pub mod ovsdb;
#[cfg(feature = "client")]
mod reconciler;

#[cfg(feature = "client")]
pub use bridge::{Bridge, BridgeError, BridgeSpec, ControllerPort, Snapshot};
pub use ipnet::IpNet;
pub use net_support::{MacAddr, TunnelType};
#[cfg(feature = "client")]
pub use reconciler::{Culprit, Purge, Reconciler, WriteError, Written};
