//! What the agent needs from the Neutron server, in the agent's own terms.

use std::collections::HashSet;
use std::net::IpAddr;

use async_trait::async_trait;
use dhcp_driver::{Network, Port, Segment};
use neutron_types::{MacAddr, NetworkId, PortId, SubnetId};

/// The server. Every call has a deadline.
#[async_trait]
pub(crate) trait Neutron: Send + Sync {
    /// Every network that this host should serve.
    async fn networks(&self) -> Result<Listing, ServerError>;

    /// Whether this agent's `admin_state_up` is true, if the server can say.
    async fn is_enabled(&self) -> Result<Option<bool>, ServerError>;

    /// One network, wherever it is scheduled. `None` if it has been deleted.
    async fn network(&self, id: NetworkId) -> Result<Option<Snapshot>, ServerError>;

    /// Creates or changes a DHCP port. `None` if the request no longer fits the network.
    async fn write_port(
        &self,
        network: NetworkId,
        request: &PortRequest,
    ) -> Result<Option<PortRecord>, ServerError>;

    /// Deletes the network's ports that have this device id, if there are any.
    async fn release_port(&self, network: NetworkId, device_id: &str) -> Result<(), ServerError>;

    /// Says that these ports are being served, which lets them become ACTIVE.
    async fn ports_ready(&self, ports: &[PortId]) -> Result<(), ServerError>;
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ServerError {
    #[error("the server says that the network is not scheduled here")]
    NotScheduled,
    #[error("{0}")]
    Other(String),
}

/// The networks that are scheduled to this host and administratively up.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub(crate) networks: Vec<Snapshot>,
    /// The listed networks that could not be parsed. They must not count as absent.
    pub(crate) unreadable: Vec<NetworkId>,
}

/// The counts by which the server's scheduler chooses an agent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub(crate) networks: usize,
    pub(crate) subnets: usize,
    pub(crate) ports: usize,
}

/// A network as the server had it at some moment during a call.
#[derive(Debug, Clone)]
pub(crate) struct Snapshot {
    pub(crate) info: NetworkInfo,
    pub(crate) ports: Vec<PortRecord>,
}

/// A network's attributes, subnets and segments, without its ports.
#[derive(Debug, Clone)]
pub(crate) struct NetworkInfo {
    /// Has no ports and no servers.
    pub(crate) network: Network,
    pub(crate) project_id: String,
    pub(crate) admin_state_up: bool,
    /// Empty unless the network is routed.
    pub(crate) segments: Vec<Segment>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PortRecord {
    pub(crate) port: Port,
    pub(crate) revision: u64,
    /// Whether its status is ACTIVE.
    pub(crate) active: bool,
    /// Whether a fetch found that the server has not tried to bind the port. An event cannot show
    /// this, since a new port's event is sent before binding.
    pub(crate) unbound: bool,
}

/// An address to keep, or with `None`, a subnet to get one from.
pub(crate) type WantedAddress = (SubnetId, Option<IpAddr>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum PortRequest {
    Create {
        device_id: String,
        project_id: String,
        addresses: Vec<WantedAddress>,
        mac: Option<MacAddr>,
    },
    Rename {
        port: PortId,
        device_id: String,
    },
    Readdress {
        port: PortId,
        addresses: Vec<WantedAddress>,
    },
}

/// Something that happened outside the agent. It is a hint: it may be late, repeated or lost.
#[derive(Debug, Clone)]
pub(crate) enum Event {
    /// The network was scheduled here or changed, or a subnet was added to it or changed.
    NetworkChanged(NetworkId),
    /// The network was deleted, or taken off this host.
    NetworkRemoved(NetworkId),
    SubnetDeleted(NetworkId),
    PortChanged(NetworkId, Box<PortRecord>),
    PortDeleted(NetworkId, PortId),
    /// The switch has lost or remade the devices of these ports, which need not be ours.
    DevicesDisturbed(HashSet<PortId>),
    /// The server has had its first heartbeat.
    Registered,
    /// This agent was enabled or disabled.
    AdminStateChanged(bool),
    /// The set of networks may have changed in any way.
    Resync,
    /// The subscription has broken.
    Interrupted,
    /// The subscription is established, for the first time or again. Events may have been lost, and
    /// old events may be replayed.
    Connected,
}
