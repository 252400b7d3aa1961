#![doc = include_str!("../README.md")]

mod dnsmasq;
mod driver;
mod error;
mod files;
mod host;
mod inspect;
mod metadata;
mod netns;
mod network;
mod pass;
mod process;
mod runtime;
mod scope;
mod service;
mod settings;

pub use async_trait::async_trait;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use dnsmasq::fuzzing;
pub use driver::{DhcpDriver, OfferedOption, OptionSource, Outcome, PortService, Presence};
pub use error::Error;
pub use host::DeviceManager;
pub use ipnet::IpNet;
pub use netns::Namespace;
pub use network::{
    DnsAssignment, ExtraOption, FixedIp, HostRoute, IpVersion, Ipv6Mode, Network, Port, Segment,
    Server, Subnet,
};
pub use neutron_types;
pub use ovs_lib::ovsdb;
pub use service::Dnsmasq;
pub use settings::{DnsmasqSettings, MetadataSettings, ProxyTimeouts, RateLimit, Settings};
