//! Ports and their bindings.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use neutron_types::{MacAddr, NetworkId, PortId, QosPolicyId, SecurityGroupId, SubnetId};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Child, PortDetails, Segment, children};
use crate::error::excerpt;
use crate::lenient::parse_prefix;

/// A port.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// Its id.
    pub id: PortId,
    /// A number that grows as it changes.
    pub revision: u64,
    /// Its network.
    pub network_id: NetworkId,
    /// Its MAC address.
    pub mac: MacAddr,
    /// Whether it is administratively up.
    pub admin_state_up: bool,
    /// Its status.
    pub status: PortStatus,
    /// The kind of thing that uses it, such as `compute:nova` or `network:dhcp`.
    pub device_owner: String,
    /// The server, router or agent that uses it.
    pub device_id: String,
    /// Its addresses, sorted.
    pub fixed_ips: Vec<FixedIp>,
    /// The further addresses that it may send from, sorted.
    pub address_pairs: Vec<AddressPair>,
    /// Whether its traffic is filtered.
    pub port_security: bool,
    /// Its security groups, sorted.
    pub security_groups: Vec<SecurityGroupId>,
    /// Its bindings: one that is active, and during a migration one that is not.
    pub bindings: Vec<Binding>,
    /// For a distributed router's port, a binding on each host.
    pub distributed_bindings: Vec<Binding>,
    /// The segments that it is bound to, sorted by host and level.
    pub levels: Vec<BindingLevel>,
    /// Its hints for the `other_config` column of its Open vSwitch interface.
    pub other_config: BTreeMap<String, String>,
    /// Its own QoS policy.
    pub qos_policy_id: Option<QosPolicyId>,
    /// Its network's QoS policy when the port last changed. The network's own field is newer.
    pub qos_network_policy_id: Option<QosPolicyId>,
    /// The addresses and pairs that were left out because they could not be read.
    pub ignored: Vec<String>,
    /// Its project, DHCP options, DNS name and cabling. Every pushed or pulled port has these, but
    /// a cache keeps them only [if asked to](crate::ResourceCache::with_port_details).
    pub details: Option<Box<PortDetails>>,
}

/// What the server believes of a port.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum PortStatus {
    /// Wired.
    Active,
    /// Being wired.
    Build,
    /// Not wired.
    #[default]
    Down,
    /// Failed.
    Error,
    /// Anything else, such as a floating IP's `N/A`.
    #[serde(other)]
    Other,
}

/// An address of a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FixedIp {
    /// The subnet that it is from.
    pub subnet_id: SubnetId,
    /// The address.
    pub ip: IpAddr,
}

/// An allowed address pair.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AddressPair {
    /// The MAC address, which may be the port's own.
    pub mac: MacAddr,
    /// The addresses. Host bits are as the tenant wrote them.
    pub prefix: IpNet,
}

/// A port's tie to one host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Binding {
    /// The host, or nothing for an unbound port.
    pub host: String,
    /// Whether the binding is in force. A distributed one is once its host has reported it up.
    pub active: bool,
    /// How the port is plugged, such as `ovs`; or `unbound` or `binding_failed`.
    pub vif_type: String,
    /// The kind of interface asked for, such as `normal` or `direct`.
    pub vnic_type: String,
    /// The host that the profile says the port is moving to.
    pub migrating_to: Option<String>,
}

/// One step of a port's binding on one host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BindingLevel {
    /// The host.
    pub host: String,
    /// 0 is the network's own segment. The highest level is the one that reaches the host.
    pub level: u32,
    /// The segment, unless it has been deleted.
    pub segment: Option<Segment>,
}

impl Binding {
    /// An active binding to a host's Open vSwitch.
    pub fn new(host: impl Into<String>) -> Self {
        let (vif_type, vnic_type) = ("ovs".into(), "normal".into());
        Self { host: host.into(), active: true, vif_type, vnic_type, migrating_to: None }
    }
}

impl BindingLevel {
    /// Level 0 on a host.
    pub fn new(host: impl Into<String>, segment: Segment) -> Self {
        Self { host: host.into(), level: 0, segment: Some(segment) }
    }
}

impl Port {
    /// An unbound port that is administratively up, with port security and nothing else.
    pub fn new(id: PortId, network_id: NetworkId, mac: MacAddr) -> Self {
        Self {
            id,
            revision: 0,
            network_id,
            mac,
            admin_state_up: true,
            status: PortStatus::Down,
            device_owner: String::new(),
            device_id: String::new(),
            fixed_ips: Vec::new(),
            address_pairs: Vec::new(),
            port_security: true,
            security_groups: Vec::new(),
            bindings: Vec::new(),
            distributed_bindings: Vec::new(),
            levels: Vec::new(),
            other_config: BTreeMap::new(),
            qos_policy_id: None,
            qos_network_policy_id: None,
            ignored: Vec::new(),
            details: None,
        }
    }

    /// Whether it belongs to a server.
    pub fn is_compute(&self) -> bool {
        self.device_owner.starts_with("compute:")
    }

    /// The binding that is in force.
    pub fn active_binding(&self) -> Option<&Binding> {
        self.bindings.iter().find(|binding| binding.active)
    }

    /// The host that the active binding's profile names, or else that of a server port's
    /// inactive binding. Just after an activation, that is the host which the port has left.
    pub fn migration_target(&self) -> Option<&str> {
        let inactive = self.bindings.iter().find(|binding| !binding.active && self.is_compute());
        let named = self.active_binding().and_then(|binding| binding.migrating_to.as_deref());
        named.or(inactive.map(|binding| binding.host.as_str()))
    }

    /// Whether it has a binding of any kind on this host, or is moving here.
    pub fn concerns(&self, host: &str) -> bool {
        let mut bindings = self.bindings.iter().chain(&self.distributed_bindings);
        bindings.any(|binding| binding.host == host) || self.migration_target() == Some(host)
    }

    /// The segment to wire it to on a host: that host's own, or else the one that it has where
    /// it is bound. `None` means unbound.
    pub fn segment(&self, host: &str) -> Option<&Segment> {
        let on = |host: &str| self.levels.iter().rfind(|level| level.host == host);
        let level = on(host).or_else(|| on(&self.active_binding()?.host)).or(self.levels.last());
        level?.segment.as_ref()
    }
}

#[derive(Deserialize)]
pub(super) struct PortFields<'a> {
    id: PortId,
    revision_number: Option<u64>,
    network_id: NetworkId,
    mac_address: MacAddr,
    admin_state_up: bool,
    status: Option<PortStatus>,
    device_owner: Option<String>,
    device_id: Option<String>,
    #[serde(default, deserialize_with = "children")]
    fixed_ips: Vec<FixedIpFields>,
    #[serde(default, deserialize_with = "children")]
    allowed_address_pairs: Vec<PairFields>,
    security: Option<Child<SecurityFields>>,
    security_group_ids: Option<Vec<SecurityGroupId>>,
    #[serde(default, deserialize_with = "children")]
    bindings: Vec<BindingFields>,
    #[serde(default, deserialize_with = "children")]
    distributed_bindings: Vec<BindingFields>,
    #[serde(default, deserialize_with = "children")]
    binding_levels: Vec<LevelFields>,
    hints: Option<Child<HintsFields>>,
    qos_policy_id: Option<QosPolicyId>,
    qos_network_policy_id: Option<QosPolicyId>,
    #[serde(borrow)]
    project_id: Option<&'a RawValue>,
    #[serde(borrow)]
    dhcp_options: Option<&'a RawValue>,
    #[serde(borrow)]
    dns: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct FixedIpFields {
    subnet_id: SubnetId,
    ip_address: String,
}

#[derive(Deserialize)]
pub(super) struct PairFields {
    mac_address: String,
    ip_address: String,
}

impl PairFields {
    pub(super) fn read(&self) -> Option<AddressPair> {
        let (mac, prefix) = (self.mac_address.parse().ok()?, parse_prefix(&self.ip_address)?);
        Some(AddressPair { mac, prefix })
    }
}

#[derive(Deserialize)]
struct SecurityFields {
    port_security_enabled: Option<bool>,
}

#[derive(Deserialize)]
struct BindingFields {
    host: Option<String>,
    status: Option<String>,
    vif_type: Option<String>,
    vnic_type: Option<String>,
    #[serde(default, deserialize_with = "embedded")]
    profile: Value,
}

impl BindingFields {
    fn is_active(&self) -> bool {
        self.status.as_deref() == Some("ACTIVE")
    }
}

#[derive(Deserialize)]
struct LevelFields {
    host: String,
    level: u32,
    segment: Option<Child<Segment>>,
}

impl From<LevelFields> for BindingLevel {
    fn from(LevelFields { host, level, segment }: LevelFields) -> Self {
        Self { host, level, segment: segment.map(|child| child.data) }
    }
}

#[derive(Deserialize)]
struct HintsFields {
    #[serde(default, deserialize_with = "embedded")]
    hints: Value,
}

/// Free-form maps travel as JSON text inside the JSON.
fn embedded<'de, D: Deserializer<'de>>(value: D) -> Result<Value, D::Error> {
    Ok(match Value::deserialize(value)? {
        Value::String(text) => serde_json::from_str(&text).unwrap_or_default(),
        other => other,
    })
}

fn bindings(fields: Vec<BindingFields>) -> Vec<Binding> {
    let binding = |fields: BindingFields| Binding {
        active: fields.is_active(),
        host: fields.host.unwrap_or_default(),
        vif_type: fields.vif_type.unwrap_or_default(),
        vnic_type: fields.vnic_type.unwrap_or_default(),
        migrating_to: fields.profile["migrating_to"]
            .as_str()
            .filter(|host| !host.is_empty())
            .map(String::from),
    };
    let mut bindings: Vec<_> = fields.into_iter().map(binding).collect();
    bindings.sort_unstable_by(|a, b| a.host.cmp(&b.host));
    bindings
}

/// The server's lists come in no fixed order. Sorted, equal ports compare equal.
impl From<PortFields<'_>> for Port {
    fn from(fields: PortFields<'_>) -> Self {
        let profile = fields.bindings.iter().find(|it| it.is_active()).map(|it| &it.profile);
        let details =
            PortDetails::read(fields.project_id, fields.dhcp_options, fields.dns, profile);
        let security = fields.security.and_then(|security| security.data.port_security_enabled);
        let mut port = Self {
            revision: fields.revision_number.unwrap_or_default(),
            admin_state_up: fields.admin_state_up,
            status: fields.status.unwrap_or_default(),
            device_owner: fields.device_owner.unwrap_or_default(),
            device_id: fields.device_id.unwrap_or_default(),
            port_security: security.unwrap_or(true),
            security_groups: fields.security_group_ids.unwrap_or_default(),
            bindings: bindings(fields.bindings),
            distributed_bindings: bindings(fields.distributed_bindings),
            levels: fields.binding_levels.into_iter().map(Into::into).collect(),
            qos_policy_id: fields.qos_policy_id,
            qos_network_policy_id: fields.qos_network_policy_id,
            details: Some(Box::new(details)),
            ..Self::new(fields.id, fields.network_id, fields.mac_address)
        };
        for FixedIpFields { subnet_id, ip_address } in fields.fixed_ips {
            match ip_address.parse() {
                Ok(ip) => port.fixed_ips.push(FixedIp { subnet_id, ip }),
                Err(_) => port.ignored.push(excerpt(&format!("address {ip_address}"))),
            }
        }
        for pair @ PairFields { mac_address, ip_address } in &fields.allowed_address_pairs {
            match pair.read() {
                Some(pair) => port.address_pairs.push(pair),
                None => port.ignored.push(excerpt(&format!("pair {mac_address} {ip_address}"))),
            }
        }
        let hints = fields.hints.map(|hints| hints.data.hints).unwrap_or_default();
        for (key, value) in hints["openvswitch"]["other_config"].as_object().into_iter().flatten() {
            port.other_config.extend(value.as_str().map(|value| (key.clone(), value.into())));
        }
        port.fixed_ips.sort_unstable();
        port.address_pairs.sort_unstable();
        port.security_groups.sort_unstable();
        port.ignored.sort_unstable();
        port.levels.sort_unstable_by(|a, b| (&a.host, a.level).cmp(&(&b.host, b.level)));
        // Most of these lists have one item and room for four, and a cache keeps every port.
        port.fixed_ips.shrink_to_fit();
        port.security_groups.shrink_to_fit();
        port.bindings.shrink_to_fit();
        port.levels.shrink_to_fit();
        port
    }
}
