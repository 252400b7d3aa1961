//! Native OVSDB and OpenFlow clients for Open vSwitch.
//!
#![cfg_attr(feature = "client", doc = include_str!("../README.md"))]

#[cfg(feature = "client")]
mod bridge;
pub mod flow;
pub mod openflow;
#[cfg(feature = "client")]
pub mod ovsdb;

#[cfg(feature = "client")]
pub use bridge::{Bridge, BridgeError, BridgeSpec};
pub use ipnet::IpNet;
pub use neutron_types::{MacAddr, TunnelType};
