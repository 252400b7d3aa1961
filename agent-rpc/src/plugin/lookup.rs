//! Finding ports and agents anywhere in the cloud. None of these calls changes anything.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use neutron_types::{MacAddr, NetworkId, PortId};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::PluginClient;
use crate::lenient::{or_default, parse_prefix};
use crate::{Error, api};

/// Twice the server's default `agent_down_time`, which no call tells.
const AGENT_DOWN_TIME: Duration = Duration::from_secs(150);

/// The server's record of an agent.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct AgentRecord {
    /// Whether it has reported within 150 s, by this host's clock.
    pub is_alive: bool,
    /// What it last said of itself.
    pub configurations: Value,
}

impl AgentRecord {
    /// A live agent that has said this of itself.
    pub fn new(configurations: Value) -> Self {
        Self { is_alive: true, configurations }
    }
}

/// The ports of a network that may use an address which is not their own.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AddressUsers {
    /// Those with an allowed address pair that covers it.
    pub paired: Vec<PortId>,
    /// The guests with no port security, which may use any address.
    pub unsecured: Vec<PortId>,
}

impl PluginClient {
    /// The ports that have a fixed address, on one network or on any.
    pub async fn ports_with_address(
        &self,
        network: Option<NetworkId>,
        address: IpAddr,
    ) -> Result<Vec<PortId>, Error> {
        let mut filters = json!({"fixed_ips": {"ip_address": [address]}});
        if let Some(network) = network {
            filters["network_id"] = json!([network]);
        }
        self.port_ids(&filters).await
    }

    /// The ports that have a MAC address.
    pub async fn ports_with_mac(&self, mac: MacAddr) -> Result<Vec<PortId>, Error> {
        self.port_ids(&json!({"mac_address": [mac]})).await
    }

    /// The ports whose id begins with `prefix`, except those that are owned by `network:*`.
    ///
    /// The server reads the groups of each, so keep the prefix long.
    pub async fn ports_with_prefix(&self, prefix: &str) -> Result<Vec<PortId>, Error> {
        #[derive(Deserialize)]
        struct Reply {
            devices: BTreeMap<PortId, IgnoredAny>,
        }
        let args = json!({"devices": [prefix], "call_version": "1.3"});
        let reply: Reply = self.call(3, "security_group_info_for_devices", args).await?;
        Ok(reply.devices.into_keys().collect())
    }

    /// Who may use an address that is not theirs. The server has no filter for this, so it lists
    /// the whole network.
    pub async fn address_users(
        &self,
        network: NetworkId,
        address: IpAddr,
    ) -> Result<AddressUsers, Error> {
        #[derive(Deserialize)]
        struct Port {
            id: PortId,
            #[serde(default, deserialize_with = "or_default")]
            device_owner: String,
            port_security_enabled: Option<bool>,
            #[serde(default, deserialize_with = "or_default")]
            allowed_address_pairs: Vec<Pair>,
        }
        #[derive(Deserialize)]
        struct Pair {
            ip_address: String,
        }
        let args = json!({"filters": {"network_id": [network]}});
        let covers =
            |pair: &Pair| parse_prefix(&pair.ip_address).is_some_and(|it| it.contains(&address));
        let mut users = AddressUsers::default();
        for port in self.call::<Vec<Port>>(0, "get_ports", args).await? {
            if port.allowed_address_pairs.iter().any(covers) {
                users.paired.push(port.id);
            } else if port.port_security_enabled == Some(false)
                && !port.device_owner.starts_with("network:")
            {
                users.unsecured.push(port.id);
            }
        }
        Ok(users)
    }

    /// The agent of a type, such as `L3 agent`, that is registered for a host.
    pub async fn agent(&self, agent_type: &str, host: &str) -> Result<Option<AgentRecord>, Error> {
        #[derive(Deserialize)]
        struct Fields {
            heartbeat_timestamp: String,
            configurations: Value,
        }
        let filters = json!({"agent_type": agent_type, "host": host});
        let Some(agent) = self.pull_fields::<Fields>("Agent", filters).await?.pop() else {
            return Ok(None);
        };
        let heard: jiff::Timestamp = (agent.heartbeat_timestamp.parse())
            .map_err(|error| Error::invalid("heartbeat_timestamp", error))?;
        let silence = jiff::Timestamp::now().duration_since(heard);
        Ok(Some(AgentRecord {
            is_alive: silence.is_negative() || silence.unsigned_abs() <= AGENT_DOWN_TIME,
            // A free-form map travels as JSON text inside the JSON.
            configurations: match agent.configurations {
                Value::String(text) => serde_json::from_str(&text).unwrap_or_default(),
                map => map,
            },
        }))
    }

    pub(super) async fn port_ids(&self, filters: &Value) -> Result<Vec<PortId>, Error> {
        let ports: Vec<api::Port> = self.call(0, "get_ports", json!({"filters": filters})).await?;
        Ok(ports.into_iter().map(|port| port.id).collect())
    }

    /// Pulls objects for a few of their fields. One that cannot be read fails the whole call.
    pub(super) async fn pull_fields<T: DeserializeOwned>(
        &self,
        kind: &str,
        filters: Value,
    ) -> Result<Vec<T>, Error> {
        let args = json!({"resource_type": kind, "version": null, "filter_kwargs": filters});
        let objects: Vec<Object<T>> = self.call(1, "bulk_pull", args).await?;
        Ok(objects.into_iter().map(|object| object.data).collect())
    }
}

/// A versioned object.
#[derive(Deserialize)]
pub(super) struct Object<T> {
    #[serde(rename = "versioned_object.data")]
    pub(super) data: T,
}
