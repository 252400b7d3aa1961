//! What a DHCP agent asks the server, and what the server tells it.

use std::net::IpAddr;

use neutron_types::{MacAddr, NetworkId, PortId, SubnetId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::notify::{Decoder, accept, argument};
use crate::plugin::PluginClient;
use crate::transport::Incoming;
use crate::{Endpoint, Error, Listing, Request, Source, Subscription, Transport, Version, api};

/// The topic that DHCP agents listen on, and name in their state reports.
pub const TOPIC: &str = "dhcp_agent";

/// A DHCP agent's client of the plugin.
#[derive(Debug, Clone)]
pub struct DhcpClient {
    plugin: PluginClient,
}

/// A change to a DHCP port.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortUpdate {
    /// Claims a reserved port.
    DeviceId(String),
    /// Replaces its addresses.
    FixedIps(Vec<IpRequest>),
}

/// An address to keep or to allocate.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct IpRequest {
    /// The subnet.
    pub subnet_id: SubnetId,
    /// The address, or `None` for any free one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip_address: Option<IpAddr>,
}

impl IpRequest {
    /// A given address of a subnet, or any free one.
    pub fn new(subnet_id: SubnetId, ip_address: Option<IpAddr>) -> Self {
        Self { subnet_id, ip_address }
    }
}

impl DhcpClient {
    /// A client for the agent on `host`.
    pub fn new(transport: &Transport, host: impl AsRef<str>) -> Self {
        Self { plugin: PluginClient::new(transport, host, TOPIC) }
    }

    /// The networks that are scheduled to this host and administratively up, with all of their
    /// subnets. The server first schedules networks that lack an agent.
    ///
    /// An agent that is not registered, or is administratively down, gets an empty list.
    pub async fn active_networks(&self) -> Result<Listing<api::Network>, Error> {
        self.plugin
            .call_as_host(1, "get_active_networks_info", json!({"enable_dhcp_filter": false}))
            .await
    }

    /// One network with all of its subnets, or `None` if it has been deleted. The server checks
    /// neither that it is scheduled here nor that it is up.
    pub async fn network_info(&self, network: NetworkId) -> Result<Option<api::Network>, Error> {
        let args = json!({"network_id": network, "enable_dhcp": null});
        self.plugin.call_as_host(0, "get_network_info", args).await
    }

    /// Creates a DHCP port on this host, with the addresses asked for. `None` means that the
    /// network or a subnet is gone. A full subnet raises `IpAddressGenerationFailure`.
    ///
    /// Each call makes another port, so after a timeout look for it before calling again.
    pub async fn create_port(
        &self,
        network: NetworkId,
        project_id: &str,
        device_id: &str,
        fixed_ips: &[IpRequest],
    ) -> Result<Option<api::Port>, Error> {
        self.create_port_with_mac(network, project_id, device_id, fixed_ips, None).await
    }

    /// As [`create_port`](Self::create_port), with this MAC address if one is given.
    pub async fn create_port_with_mac(
        &self,
        network: NetworkId,
        project_id: &str,
        device_id: &str,
        fixed_ips: &[IpRequest],
        mac: Option<MacAddr>,
    ) -> Result<Option<api::Port>, Error> {
        // Older servers know the project only as the tenant.
        let mut port = json!({"name": "", "admin_state_up": true, "network_id": network,
            "project_id": project_id, "tenant_id": project_id, "device_id": device_id,
            "fixed_ips": fixed_ips});
        if let Some(mac) = mac {
            port["mac_address"] = json!(mac);
        }
        self.plugin.call_as_host(1, "create_dhcp_port", json!({"port": {"port": port}})).await
    }

    /// Changes a DHCP port, and binds it to this host. `None` means that something is gone, or
    /// that the port is another agent's. `NetworkNotFound` also means "not scheduled here".
    pub async fn update_port(
        &self,
        port: PortId,
        network: NetworkId,
        update: PortUpdate,
    ) -> Result<Option<api::Port>, Error> {
        let fields = match update {
            PortUpdate::DeviceId(id) => json!({"network_id": network, "device_id": id}),
            PortUpdate::FixedIps(ips) => json!({"network_id": network, "fixed_ips": ips}),
        };
        let args = json!({"port_id": port, "port": {"port": fields}});
        self.plugin.call_as_host(1, "update_dhcp_port", args).await
    }

    /// Deletes all of a network's ports that have this device id.
    pub async fn release_port(&self, network: NetworkId, device_id: &str) -> Result<(), Error> {
        let args = json!({"network_id": network, "device_id": device_id});
        self.plugin.call_as_host(0, "release_dhcp_port", args).await
    }

    /// A port, or `None` if it does not exist.
    pub async fn port(&self, port: PortId) -> Result<Option<api::Port>, Error> {
        match self.plugin.call(8, "get_dhcp_port", json!({"port_id": port})).await {
            Err(error) if error.is_remote("PortNotFound") => Ok(None),
            reply => reply,
        }
    }

    /// Reports that ports are being served, which they need to become `ACTIVE`. Unknown ids are
    /// ignored. The server works through them one by one, so keep the list short.
    pub async fn ports_ready(&self, ports: &[PortId]) -> Result<(), Error> {
        self.plugin.call(5, "dhcp_ready_on_ports", json!({"port_ids": ports})).await
    }

    /// The ports that match filters, which map a field of the REST API to a list of values.
    pub async fn ports(&self, filters: &Value) -> Result<Listing<api::Port>, Error> {
        self.plugin.ports(filters).await
    }

    /// The networks that match such filters.
    pub async fn networks(&self, filters: &Value) -> Result<Listing<api::NetworkSummary>, Error> {
        let fields = ["id", "name", "admin_state_up", "mtu"];
        self.plugin.call(7, "get_networks", json!({"filters": filters, "fields": fields})).await
    }
}

/// A message for a DHCP agent.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum DhcpEvent {
    /// A network was scheduled to this host.
    NetworkCreated(NetworkId),
    /// A network changed.
    NetworkUpdated {
        /// The network.
        id: NetworkId,
        /// Whether it is now administratively up.
        admin_state_up: bool,
    },
    /// A network was deleted, which all agents hear, or was taken from this host.
    NetworkDeleted(NetworkId),
    /// A subnet was created.
    SubnetCreated {
        /// The subnet.
        id: SubnetId,
        /// Its network.
        network_id: NetworkId,
    },
    /// A subnet changed.
    SubnetUpdated {
        /// The subnet.
        id: SubnetId,
        /// Its network.
        network_id: NetworkId,
    },
    /// A subnet was deleted.
    SubnetDeleted {
        /// The subnet.
        id: SubnetId,
        /// Its network, if the server says.
        network_id: Option<NetworkId>,
    },
    /// A port was created, or attached to a router.
    PortCreated(Box<api::Port>),
    /// A port's addresses, DHCP options or DNS names changed.
    PortUpdated(Box<api::Port>),
    /// A port was deleted, or detached from a router.
    PortDeleted {
        /// The port.
        id: PortId,
        /// Its network, if the server says.
        network_id: Option<NetworkId>,
    },
    /// This agent was enabled or disabled.
    AgentUpdated {
        /// Whether it is now administratively up.
        admin_state_up: bool,
    },
}

/// Subscribes to a host's DHCP events. This also answers openstack-helm's probes.
pub fn subscribe(transport: &Transport, host: impl AsRef<str>) -> Subscription<DhcpEvent> {
    let sources = watch::channel(Source::fanout_and_host(TOPIC, host.as_ref()).into()).1;
    let methods = DECODERS.map(|(method, _)| method);
    transport.subscribe_as(sources, Endpoint::new(Version::new(1, 0), &methods))
}

/// Reads the named keys of a request's `payload`, and makes an event of them.
macro_rules! payload {
    ($($key:ident: $type:ty),* => $event:expr) => {
        |request| {
            #[derive(Deserialize)]
            struct Payload {
                $($key: $type,)*
            }
            argument!(request, payload: Payload).map(|Payload { $($key),* }| $event)
        }
    };
}

#[derive(Deserialize)]
struct NetworkName {
    id: NetworkId,
}

#[derive(Deserialize)]
struct SubnetName {
    id: SubnetId,
    network_id: NetworkId,
}

const DECODERS: [Decoder<DhcpEvent>; 10] = {
    use DhcpEvent::*;
    [
        ("network_create_end", payload!(network: NetworkName => NetworkCreated(network.id))),
        (
            "network_update_end",
            payload!(network: api::NetworkSummary =>
                NetworkUpdated { id: network.id, admin_state_up: network.admin_state_up }),
        ),
        ("network_delete_end", payload!(network_id: NetworkId => NetworkDeleted(network_id))),
        (
            "subnet_create_end",
            payload!(subnet: SubnetName =>
                SubnetCreated { id: subnet.id, network_id: subnet.network_id }),
        ),
        (
            "subnet_update_end",
            payload!(subnet: SubnetName =>
                SubnetUpdated { id: subnet.id, network_id: subnet.network_id }),
        ),
        (
            "subnet_delete_end",
            payload!(subnet_id: SubnetId, network_id: Option<NetworkId> =>
                SubnetDeleted { id: subnet_id, network_id }),
        ),
        ("port_create_end", payload!(port: Box<api::Port> => PortCreated(port))),
        ("port_update_end", payload!(port: Box<api::Port> => PortUpdated(port))),
        (
            "port_delete_end",
            payload!(port_id: PortId, network_id: Option<NetworkId> =>
                PortDeleted { id: port_id, network_id }),
        ),
        ("agent_updated", payload!(admin_state_up: bool => AgentUpdated { admin_state_up })),
    ]
};

impl Incoming for DhcpEvent {
    async fn accept(request: Request) -> Result<Self, Error> {
        accept(&DECODERS, request).await
    }
}
