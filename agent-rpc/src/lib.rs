#![doc = include_str!("../README.md")]

pub mod api;
pub mod cache;
pub mod dhcp;
mod error;
mod heartbeat;
mod lenient;
pub mod notify;
pub mod plugin;
pub mod resources;
mod retry;
mod settings;
mod state;
mod transport;
mod version;

pub use cache::ResourceCache;
pub use dhcp::{DhcpClient, DhcpEvent};
pub use error::{Error, RemoteError};
pub use heartbeat::{Heartbeat, HeartbeatEvent};
pub use lenient::{Listing, Malformed};
pub use neutron_types;
pub use plugin::PluginClient;
pub use settings::{LoginMethod, RabbitOptions, Settings, SettingsError, TransportUrl};
pub use state::{AgentState, AgentStatus, StateClient};
#[cfg(any(fuzzing, feature = "internals"))]
#[doc(hidden)]
pub use transport::fuzzing;
pub use transport::{
    ConnectionState, Endpoint, Event, Request, Source, Subscription, Target, Transport,
};
pub use version::Version;
