//! The calls that a layer 2 agent makes to the ML2 plugin.

pub mod classic;
mod compare;
mod dvr;
mod lookup;
mod pull;
pub mod routers;
mod trunk;
mod turn;

use std::net::IpAddr;
use std::sync::Arc;

use neutron_types::{NetworkId, PortId, TunnelType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

pub use self::dvr::{DvrMac, DvrSubnet};
pub use self::lookup::{AddressUsers, AgentRecord};
pub use self::pull::Filter;
use crate::lenient::readable;
use crate::resources::ResourceVersions;
use crate::{Error, Listing, Target, Transport, api};

/// The plugin's topic, at a minor version of its interface.
fn target(minor: u16) -> Target {
    Target::new("q-plugin").version(1, minor)
}

/// A layer 2 agent's client of the plugin. Clones share the transport and the versions.
#[derive(Debug, Clone)]
pub struct PluginClient {
    transport: Transport,
    host: Arc<str>,
    agent_id: Arc<str>,
    versions: ResourceVersions,
}

/// What became of each port of [`PluginClient::update_device_list`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct DeviceListReply {
    /// Taken as up. That includes ports which do not exist, or are bound elsewhere.
    #[serde(rename = "devices_up")]
    pub up: Vec<PortId>,
    /// Taken as down. That too includes ports which do not exist, or are bound elsewhere.
    #[serde(rename = "devices_down", deserialize_with = "devices")]
    pub down: Vec<PortId>,
    /// To be reported up again.
    #[serde(rename = "failed_devices_up")]
    pub failed_up: Vec<PortId>,
    /// To be reported down again.
    #[serde(rename = "failed_devices_down")]
    pub failed_down: Vec<PortId>,
}

#[derive(Deserialize)]
struct DeviceDown {
    device: PortId,
}

fn devices<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<PortId>, D::Error> {
    Ok(Vec::<DeviceDown>::deserialize(list)?.into_iter().map(|down| down.device).collect())
}

/// A host's end of the tunnels of one type.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct TunnelEndpoint {
    /// Its address.
    pub ip_address: IpAddr,
    /// Its host.
    pub host: Option<String>,
}

impl PluginClient {
    /// A client for the agent on `host`. The server only logs `agent_id`, which by custom is
    /// `ovs-agent-<host>`.
    pub fn new(transport: &Transport, host: impl AsRef<str>, agent_id: impl AsRef<str>) -> Self {
        Self {
            transport: transport.clone(),
            host: host.as_ref().into(),
            agent_id: agent_id.as_ref().into(),
            versions: ResourceVersions::default(),
        }
    }

    /// Whether the broker is connected, so that a call would not wait for it.
    pub fn is_connected(&self) -> bool {
        self.transport.state() == crate::ConnectionState::Connected
    }

    /// Reports ports as wired or as gone.
    ///
    /// Reporting a port up is what lets it become `ACTIVE`, and tells Nova that the guest may
    /// run. With `refresh_tunnels`, l2population also sends this host the whole forwarding
    /// table of each port's network. The server works through the ports one by one, so keep
    /// the lists short.
    pub async fn update_device_list(
        &self,
        up: &[PortId],
        down: &[PortId],
        refresh_tunnels: bool,
    ) -> Result<DeviceListReply, Error> {
        let args =
            json!({"devices_up": up, "devices_down": down, "refresh_tunnels": refresh_tunnels});
        self.call_as_agent(9, "update_device_list", args).await
    }

    /// Registers this host's tunnel endpoint, which the server announces to every agent, and
    /// returns all the endpoints of that type, this one included.
    pub async fn tunnel_sync(
        &self,
        ip: IpAddr,
        kind: TunnelType,
    ) -> Result<Vec<TunnelEndpoint>, Error> {
        #[derive(Deserialize)]
        struct Reply {
            #[serde(deserialize_with = "readable")]
            tunnels: Vec<TunnelEndpoint>,
        }
        let args = json!({"tunnel_ip": ip, "tunnel_type": kind, "host": *self.host});
        Ok(self.call::<Reply>(4, "tunnel_sync", args).await?.tunnels)
    }

    /// The ports that have a binding on this host.
    pub async fn ports_on_host(&self) -> Result<Listing<api::Port>, Error> {
        self.ports(&json!({"binding:host_id": [*self.host]})).await
    }

    /// The ports that are bound to this host with a vnic type, such as `smart-nic`.
    pub async fn ports_by_vnic_type(&self, vnic_type: &str) -> Result<Listing<api::Port>, Error> {
        let args = json!({"vnic_type": vnic_type, "host": *self.host});
        self.call(7, "get_ports_by_vnic_type_and_host", args).await
    }

    /// The ports that match filters, which map a field of the REST API to a list of values.
    pub async fn ports(&self, filters: &Value) -> Result<Listing<api::Port>, Error> {
        self.call(0, "get_ports", json!({"filters": filters})).await
    }

    /// A network. One that does not exist is the remote error `NetworkNotFound`.
    pub async fn network_details(&self, network: NetworkId) -> Result<api::NetworkSummary, Error> {
        self.call_as_agent(6, "get_network_details", json!({"network": network})).await
    }

    pub(crate) async fn call<R: DeserializeOwned>(
        &self,
        minor: u16,
        method: &str,
        args: Value,
    ) -> Result<R, Error> {
        self.transport.call(&target(minor), method, &args).await
    }

    /// Adds the `host` argument.
    pub(crate) async fn call_as_host<R: DeserializeOwned>(
        &self,
        minor: u16,
        method: &str,
        mut args: Value,
    ) -> Result<R, Error> {
        args["host"] = json!(*self.host);
        self.call(minor, method, args).await
    }

    /// Adds the `host` and `agent_id` arguments.
    async fn call_as_agent<R: DeserializeOwned>(
        &self,
        minor: u16,
        method: &str,
        mut args: Value,
    ) -> Result<R, Error> {
        args["agent_id"] = json!(*self.agent_id);
        self.call_as_host(minor, method, args).await
    }
}
