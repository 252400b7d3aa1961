#![cfg_attr(feature = "neutron", doc = include_str!("../README.md"))]
#![cfg_attr(
    not(feature = "neutron"),
    doc = "oslo.messaging over RabbitMQ. Start with [`Transport`] and [`notifications`]."
)]

mod context;
mod error;
mod settings;
mod throttle;
mod transport;
mod turn;
mod version;

pub use context::RequestContext;
pub use error::{Error, RemoteError};
pub use settings::{LoginMethod, RabbitOptions, Settings, SettingsError, TransportUrl};
#[cfg(all(feature = "neutron", any(fuzzing, feature = "internals")))]
#[doc(hidden)]
pub use transport::fuzzing;
pub use transport::{
    ConnectionState, Endpoint, Event, Request, Source, Subscription, Target, Transport,
    notifications,
};
pub use version::Version;

#[cfg(feature = "neutron")]
pub mod api;
#[cfg(feature = "neutron")]
pub mod cache;
#[cfg(feature = "neutron")]
pub mod dhcp;
#[cfg(feature = "neutron")]
mod heartbeat;
#[cfg(feature = "neutron")]
mod lenient;
#[cfg(feature = "neutron")]
pub mod notify;
#[cfg(feature = "neutron")]
pub mod plugin;
#[cfg(feature = "neutron")]
pub mod resources;
#[cfg(feature = "neutron")]
mod state;

#[cfg(feature = "neutron")]
pub use {
    cache::ResourceCache,
    dhcp::{DhcpClient, DhcpEvent},
    heartbeat::{Heartbeat, HeartbeatEvent},
    lenient::{Listing, Malformed},
    neutron_types,
    plugin::PluginClient,
    state::{AgentState, AgentStatus, StateClient},
};
