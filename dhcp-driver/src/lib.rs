#![doc = include_str!("../README.md")]

mod dnsmasq;
mod driver;
mod error;
mod host;
mod inspect;
mod metadata;
mod network;
mod process;
mod runtime;
mod scope;
mod service;
mod settings;

pub use async_trait::async_trait;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use dnsmasq::fuzzing;
pub use driver::{DhcpDriver, Outcome, Presence};
pub use error::Error;
pub use host::{DeviceManager, Namespace};
pub use ipnet::IpNet;
pub use network::{
    DnsAssignment, ExtraOption, FixedIp, HostRoute, IpVersion, Ipv6Mode, Network, Port, Segment,
    Server, Subnet,
};
pub use neutron_types;
pub use ovs_lib::ovsdb;
pub use service::Dnsmasq;
pub use settings::{DnsmasqSettings, MetadataSettings, ProxyTimeouts, RateLimit, Settings};
