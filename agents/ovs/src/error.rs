//! What can go wrong.

use std::io;
use std::net::IpAddr;

use ovs_lib::{openflow, ovsdb};

use crate::config::{BridgeId, Layout};

/// Why the agent cannot start, or why a pass or a clean-up failed. A running agent retries.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The switch is older than the agent supports.
    #[error("Open vSwitch {found} is too old: {needed} or later is needed")]
    #[non_exhaustive]
    OldSwitch {
        /// Its version.
        found: String,
        /// The oldest that is supported.
        needed: String,
    },
    /// The switch lacks something that the configuration asks for.
    #[error("Open vSwitch lacks the {what} {name}")]
    #[non_exhaustive]
    Lacks {
        /// The kind of thing.
        what: &'static str,
        /// Its name.
        name: String,
    },
    /// A bridge in `bridge_mappings` does not exist.
    #[error("[ovs] bridge_mappings: bridge {bridge} for physical network {network} does not exist")]
    #[non_exhaustive]
    MissingBridge {
        /// The bridge.
        bridge: String,
        /// Its physical network.
        network: String,
    },
    /// No interface has the tunnel endpoint's address.
    #[error("[ovs] local_ip: no interface has the address {0}")]
    LocalIp(IpAddr),
    /// The host has filtered ports, and the files name no firewall driver.
    #[error(
        "[securitygroup] firewall_driver is not set, which would take the filters off {ports} ports; \
         name their driver, or write noop"
    )]
    #[non_exhaustive]
    WouldUnfilter {
        /// How many ports are filtered now.
        ports: usize,
    },
    /// The host's addresses could not be listed.
    #[error("cannot list this host's addresses")]
    Addresses(#[source] io::Error),
    /// The process lacks a capability that the configuration needs.
    #[error(transparent)]
    Capability(#[from] agent_runtime::CapabilityError),
    /// The broker's settings cannot be used.
    #[error(transparent)]
    Broker(#[from] agent_rpc::SettingsError),
    /// The switch's database failed.
    #[error("cannot update the switch's database")]
    Database(#[from] ovsdb::Error),
    /// A bridge's flows could not be read or written.
    #[error("cannot update bridge {bridge}")]
    #[non_exhaustive]
    Flows {
        /// The bridge.
        bridge: String,
        /// The cause.
        source: openflow::Error,
    },
    /// A veth pair could not be made, changed or deleted.
    #[error("cannot update the veth device {name}")]
    #[non_exhaustive]
    Veth {
        /// One of its ends.
        name: String,
        /// The cause.
        source: io::Error,
    },
    /// The `iptables_hybrid` firewall could not be updated.
    #[error("cannot update iptables")]
    Iptables(#[source] Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub(crate) fn flows(layout: &Layout, bridge: BridgeId) -> impl FnOnce(openflow::Error) -> Self {
        move |source| Self::Flows { bridge: layout.bridges[bridge].name.clone(), source }
    }
}

#[doc(hidden)]
impl From<crate::hybrid::Error> for Error {
    fn from(error: crate::hybrid::Error) -> Self {
        Self::Iptables(error.into())
    }
}
