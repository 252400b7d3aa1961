//! The calls that agents made before there were versioned objects. The server still serves them.
//!
//! **Asking for a device's details is a write.** A port that is bound to the caller's host goes
//! to `BUILD`, even from `ACTIVE`, or to `DOWN` if it is administratively down. That change is
//! pushed to every agent, and the port stays so until it is reported up. The server may also try
//! to bind the port. To read without writing, use [`PluginClient::bulk_pull`].

use std::collections::HashMap;

use ipnet::IpNet;
use neutron_types::{
    AddressGroupId, MacAddr, NetworkId, NetworkType, PortId, QosPolicyId, SecurityGroupId,
    SegmentationId,
};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::PluginClient;
use crate::lenient::{or_default, parse_prefix, prefix, readable, yes};
use crate::resources::{AddressPair, Direction, EtherType};
use crate::{Error, api};

/// What the server says of a device.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// It is bound.
    Bound(Box<DeviceDetails>),
    /// It is a server's port whose active binding is on another host.
    ActiveElsewhere(PortId),
    /// It is unbound, or does not exist.
    Unbound(PortId),
}

impl<'de> Deserialize<'de> for Device {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Value::deserialize(deserializer)?;
        let device = if fields.get("port_id").is_some() {
            Box::deserialize(fields).map(Self::Bound)
        } else if fields.get("no_active_binding").is_some() {
            PortId::deserialize(&fields["device"]).map(Self::ActiveElsewhere)
        } else {
            PortId::deserialize(&fields["device"]).map(Self::Unbound)
        };
        device.map_err(serde::de::Error::custom)
    }
}

/// What it takes to wire a port.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct DeviceDetails {
    /// The port.
    pub port_id: PortId,
    /// Its network.
    pub network_id: NetworkId,
    /// Its MAC address.
    pub mac_address: MacAddr,
    /// Whether it is administratively up.
    pub admin_state_up: bool,
    /// The kind of thing that uses it.
    pub device_owner: String,
    /// Its segment's type.
    pub network_type: NetworkType,
    /// Its segment's physical network.
    pub physical_network: Option<String>,
    /// Its segment's VLAN, VNI or GRE key.
    pub segmentation_id: Option<SegmentationId>,
    /// Its network's MTU.
    pub mtu: Option<u32>,
    /// Its addresses.
    pub fixed_ips: Vec<api::FixedIp>,
    /// The further addresses that it may send from.
    #[serde(default, deserialize_with = "pairs")]
    pub allowed_address_pairs: Vec<AddressPair>,
    /// Whether its traffic is filtered.
    #[serde(default = "yes")]
    pub port_security_enabled: bool,
    /// Its own QoS policy.
    pub qos_policy_id: Option<QosPolicyId>,
    /// Its network's QoS policy.
    pub qos_network_policy_id: Option<QosPolicyId>,
}

fn pairs<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<AddressPair>, D::Error> {
    #[derive(Deserialize)]
    struct Pair {
        mac_address: MacAddr,
        #[serde(deserialize_with = "prefix")]
        ip_address: IpNet,
    }
    let pair = |pair: Pair| AddressPair { mac: pair.mac_address, prefix: pair.ip_address };
    Ok(readable(list)?.into_iter().map(pair).collect())
}

/// The details of several devices.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Devices {
    /// Those that the server could answer for.
    pub devices: Vec<Device>,
    /// Those to ask for again.
    pub failed_devices: Vec<PortId>,
}

/// The security groups of some ports.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct SecurityGroupInfo {
    /// The ports. Those owned by `network:*` are left out.
    pub devices: HashMap<PortId, SecuredDevice>,
    /// The rules of each of their groups.
    pub security_groups: HashMap<SecurityGroupId, Vec<RuleInfo>>,
    /// By the id of each remote group or address group, its addresses.
    sg_member_ips: HashMap<String, HashMap<EtherType, Vec<MemberAddress>>>,
}

/// An address or prefix, and perhaps a MAC address.
type MemberAddress = (String, Option<String>);

impl SecurityGroupInfo {
    /// The addresses of a remote group's members, for the IP versions that rules ask about.
    pub fn members(&self, group: SecurityGroupId) -> impl Iterator<Item = IpNet> {
        self.addresses_of(group.to_string())
    }

    /// The addresses of an address group, for the IP versions that rules ask about.
    pub fn addresses(&self, group: AddressGroupId) -> impl Iterator<Item = IpNet> {
        self.addresses_of(group.to_string())
    }

    fn addresses_of(&self, id: String) -> impl Iterator<Item = IpNet> {
        let by_version = self.sg_member_ips.get(&id).into_iter().flat_map(HashMap::values);
        by_version.flatten().filter_map(|(address, _)| parse_prefix(address))
    }
}

/// A port of a [`SecurityGroupInfo`].
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct SecuredDevice {
    /// Its MAC address.
    pub mac_address: MacAddr,
    /// Its groups.
    #[serde(default, deserialize_with = "or_default")]
    pub security_groups: Vec<SecurityGroupId>,
    /// Its addresses.
    #[serde(default, deserialize_with = "readable")]
    pub fixed_ips: Vec<std::net::IpAddr>,
    /// The further addresses that it may send from.
    #[serde(default, deserialize_with = "pairs")]
    pub allowed_address_pairs: Vec<AddressPair>,
    /// Whether its traffic is filtered.
    #[serde(default = "yes")]
    pub port_security_enabled: bool,
}

/// A rule of a [`SecurityGroupInfo`]. Its fields mean what a [`Rule`](crate::resources::Rule)'s do.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct RuleInfo {
    /// The direction that it allows.
    pub direction: Direction,
    /// The IP version that it allows.
    pub ethertype: EtherType,
    /// A protocol's name or number.
    pub protocol: Option<String>,
    /// The lowest port, or the ICMP type.
    pub port_range_min: Option<u16>,
    /// The highest port, or the ICMP code.
    pub port_range_max: Option<u16>,
    /// The other side's addresses.
    #[serde(alias = "source_ip_prefix", alias = "dest_ip_prefix")]
    pub remote_prefix: Option<String>,
    /// The group that the other side must be a member of.
    pub remote_group_id: Option<SecurityGroupId>,
    /// The address group that the other side must be in.
    pub remote_address_group_id: Option<AddressGroupId>,
    /// Whether its group is stateful.
    #[serde(default = "yes")]
    pub stateful: bool,
}

impl PluginClient {
    /// One device's details. **This changes the port's status**: see [`classic`](self).
    pub async fn get_device_details(&self, device: PortId) -> Result<Device, Error> {
        self.call_as_agent(9, "get_device_details", json!({"device": device})).await
    }

    /// Several devices' details, or an error if any fails. **This changes the ports' status**:
    /// see [`classic`](self).
    pub async fn get_devices_details_list(&self, devices: &[PortId]) -> Result<Vec<Device>, Error> {
        self.call_as_agent(9, "get_devices_details_list", json!({"devices": devices})).await
    }

    /// Several devices' details, each failing alone. **This changes the ports' status**: see
    /// [`classic`](self).
    pub async fn get_devices_details_list_and_failed_devices(
        &self,
        devices: &[PortId],
    ) -> Result<Devices, Error> {
        let method = "get_devices_details_list_and_failed_devices";
        self.call_as_agent(9, method, json!({"devices": devices})).await
    }

    /// Reports one port as wired, with the effects of [`Self::update_device_list`].
    pub async fn update_device_up(&self, device: PortId) -> Result<(), Error> {
        self.call_as_agent(9, "update_device_up", json!({"device": device})).await
    }

    /// Reports one port as gone. If it is bound to this host it goes `DOWN`. l2population
    /// withdraws its addresses either way.
    pub async fn update_device_down(&self, device: PortId) -> Result<(), Error> {
        // The reply's `exists` is true even of a port that does not.
        self.call_as_agent::<IgnoredAny>(9, "update_device_down", json!({"device": device}))
            .await
            .map(drop)
    }

    /// Some ports' groups, rules and remote members. It changes nothing, but the server reads
    /// every rule and member again on each call.
    pub async fn security_group_info_for_devices(
        &self,
        devices: &[PortId],
    ) -> Result<SecurityGroupInfo, Error> {
        let args = json!({"devices": devices, "call_version": "1.3"});
        self.call(3, "security_group_info_for_devices", args).await
    }
}
