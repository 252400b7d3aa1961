//! The model's objects as Neutron 29 sends them, in [`escaped`] text. The real server leaves out
//! some of the nulls.

use serde_json::{Value, json};

use super::template::{escaped, fill, list};
use crate::growth::model::{Kind, PREFIX_LENGTH, Port, Rule, SUBNET};

pub(super) const PROJECT: &str = "7c0e4d1fa6b24c0f9d3a5e8b1f2c6d47";
const DATE: &str = "2026-01-05T09:30:00Z";
const MTU: u32 = 1450;

/// A type of versioned object that is pushed.
#[derive(Clone, Copy, Debug)]
pub(in crate::growth) enum Type {
    Port,
    Network,
    SecurityGroup,
    SecurityGroupRule,
}

impl Type {
    pub(super) const ALL: [Self; 4] =
        [Self::Port, Self::Network, Self::SecurityGroup, Self::SecurityGroupRule];

    fn version(self) -> &'static str {
        match self {
            Self::Port => "1.11",
            Self::Network | Self::SecurityGroupRule => "1.3",
            Self::SecurityGroup => "1.6",
        }
    }

    pub(super) fn exchange(self) -> String {
        format!("neutron-vo-{self:?}-{}_fanout", self.version())
    }

    fn object(self, data: Value) -> Value {
        object(&format!("{self:?}"), self.version(), record(data))
    }
}

fn object(name: &str, version: &str, data: Value) -> Value {
    json!({
        "versioned_object.name": name, "versioned_object.namespace": "versionedobjects",
        "versioned_object.version": version, "versioned_object.data": data,
    })
}

/// Adds the fields that every top-level record has.
fn record(mut fields: Value) -> Value {
    let common = json!({
        "id": "$id$", "project_id": PROJECT, "description": "", "created_at": DATE,
        "updated_at": DATE, "revision_number": 1,
    });
    for (name, value) in common.as_object().into_iter().flatten() {
        fields.as_object_mut().expect("an object").entry(name).or_insert(value.clone());
    }
    fields
}

fn vif_details() -> Value {
    json!({
        "connectivity": "l2", "port_filter": true, "ovs_hybrid_plug": false,
        "datapath_type": "netdev", "bridge_name": "br-int",
    })
}

fn segment() -> Value {
    let data = json!({
        "id": "$segment$", "network_id": "$network$", "name": null, "network_type": "vxlan",
        "physical_network": null, "segmentation_id": "<vni>", "is_dynamic": false,
        "segment_index": 0, "hosts": [], "description": null, "created_at": DATE,
        "updated_at": DATE, "revision_number": 0,
    });
    object("NetworkSegment", "1.0", data)
}

/// What both shapes of a port say of its use.
struct Use {
    device: String,
    owner: &'static str,
    status: &'static str,
    vif_type: &'static str,
    groups: String,
}

impl Use {
    fn of(port: &Port) -> Self {
        let (device, owner) = match &port.dhcp_device {
            Some(device) => (device.clone(), "network:dhcp"),
            None => (Kind::Instance.id(port.number), "compute:nova"),
        };
        Self {
            device,
            owner,
            status: if port.is_active { "ACTIVE" } else { "DOWN" },
            vif_type: if port.host.is_empty() { "unbound" } else { "ovs" },
            groups: list(port.group.map(|it| fill!(json!("$id$"), id = Kind::Group.id(it)))),
        }
    }
}

fn port_shape() -> Value {
    let binding = json!({
        "port_id": "$id$", "host": "$host$", "profile": "{}", "vif_type": "$vif_type$",
        "vif_details": vif_details().to_string(), "vnic_type": "normal", "status": "ACTIVE",
    });
    let address = json!({
        "port_id": "$id$", "subnet_id": "$subnet$", "network_id": "$network$", "ip_address": "$ip$",
    });
    let security = json!({"id": "$id$", "port_security_enabled": "<is_filtered>"});
    Type::Port.object(json!({
        "name": "", "network_id": "$network$", "mac_address": "$mac$", "admin_state_up": true,
        "device_id": "$device$", "device_owner": "$owner$", "status": "$status$",
        "revision_number": "<revision>", "allowed_address_pairs": "<pairs>",
        "bindings": [object("PortBinding", "1.0", binding)], "binding_levels": "<levels>",
        "fixed_ips": [object("IPAllocation", "1.0", address)],
        "security": object("PortSecurity", "1.0", security), "security_group_ids": "<groups>",
        "data_plane_status": null, "dhcp_options": [], "distributed_bindings": [], "dns": null,
        "hints": null, "pvlan_type": null, "pvlan_community": null, "qos_policy_id": null,
        "qos_network_policy_id": null, "numa_affinity_policy": null, "device_profile": null,
        "hardware_offload_type": null, "trusted": null,
    }))
}

pub(in crate::growth) fn port(port: &Port) -> String {
    let (id, mac, network) = (port.id(), port.mac(), Kind::Network.id(port.network));
    let pair = |nth| {
        fill!(
            object(
                "AllowedAddressPair",
                "1.0",
                json!({"port_id": "$id$", "mac_address": "$mac$", "ip_address": "$ip$"})
            ),
            id = id,
            mac = mac,
            ip = Port::pair(nth),
        )
    };
    let level = || {
        fill!(
            object(
                "PortBindingLevel",
                "1.1",
                json!({"port_id": "$id$", "host": "$host$", "level": 0, "driver": "openvswitch",
                    "segment": segment(), "segment_id": "$segment$"})
            ),
            id = id,
            host = port.host,
            network = network,
            segment = Kind::Segment.id(port.network),
            vni = port.network,
        )
    };
    let Use { device, owner, status, vif_type, groups } = Use::of(port);
    fill!(
        port_shape(),
        id = id,
        network = network,
        mac = mac,
        ip = port.ip(),
        subnet = Kind::Subnet.id(port.network),
        host = port.host,
        revision = port.revision,
        is_filtered = port.group.is_some(),
        pairs = list((0..port.pairs).map(pair)),
        levels = list((!port.host.is_empty()).then(level)),
        device = device,
        owner = owner,
        status = status,
        vif_type = vif_type,
        groups = groups,
    )
}

pub(in crate::growth) fn network(number: u32) -> String {
    fill!(
        Type::Network.object(json!({
            "id": "$network$", "name": "net-$vni$", "status": "ACTIVE", "admin_state_up": true,
            "vlan_transparent": null, "qinq": null, "availability_zone_hints": [], "shared": false,
            "mtu": MTU, "segments": [segment()], "pvlan": null, "dns_domain": null,
            "qos_policy_id": null,
            "security": object("NetworkPortSecurity", "1.0",
                json!({"id": "$network$", "port_security_enabled": true})),
        })),
        network = Kind::Network.id(number),
        segment = Kind::Segment.id(number),
        vni = number,
    )
}

pub(in crate::growth) fn group(number: u32, rules: &[Rule]) -> String {
    fill!(
        Type::SecurityGroup.object(json!({
            "name": "default", "shared": false, "stateful": true, "is_default": false,
            "rules": "<rules>",
        })),
        id = Kind::Group.id(number),
        rules = list(rules.iter().map(|each| rule(number, each))),
    )
}

pub(in crate::growth) fn rule(group: u32, rule: &Rule) -> String {
    let port = |end: usize| json!(rule.service.map(|(_, ports)| ports[end]));
    fill!(
        Type::SecurityGroupRule.object(json!({
            "security_group_id": "$group$", "remote_group_id": "<remote>",
            "direction": "$direction$", "ethertype": "$ethertype$", "protocol": "<protocol>",
            "port_range_min": "<first>", "port_range_max": "<last>", "remote_ip_prefix": null,
            "remote_address_group_id": null, "normalized_cidr": null,
            "belongs_to_default_sg": false,
        })),
        id = Kind::Rule.id(rule.number),
        group = Kind::Group.id(group),
        remote = escaped(&json!(rule.remote_group.map(|remote| Kind::Group.id(remote)))),
        direction = rule.direction,
        ethertype = rule.ethertype,
        protocol = escaped(&json!(rule.service.map(|(protocol, _)| protocol))),
        first = port(0),
        last = port(1),
    )
}

/// What is pushed for a deletion: an object of which only the id is known.
pub(super) fn deleted(kind: Type, id: &str) -> String {
    fill!(
        {
            let mut shape = object("$name$", "$version$", json!({"id": "$id$"}));
            shape["versioned_object.changes"] = json!(["id"]);
            shape
        },
        name = format!("{kind:?}"),
        version = kind.version(),
        id = id,
    )
}

/// A port as the REST API and the DHCP calls show it.
pub(super) fn api_port(port: &Port) -> String {
    let mac = port.mac();
    let pair = |nth| {
        fill!(
            json!({"mac_address": "$mac$", "ip_address": "$ip$"}),
            mac = mac,
            ip = Port::pair(nth)
        )
    };
    let Use { device, owner, status, vif_type, groups } = Use::of(port);
    fill!(
        record(json!({
            "name": "", "network_id": "$network$", "tenant_id": PROJECT, "mac_address": "$mac$",
            "admin_state_up": true, "status": "$status$", "device_id": "$device$",
            "device_owner": "$owner$", "revision_number": "<revision>", "standard_attr_id": "<row>",
            "fixed_ips": [{"subnet_id": "$subnet$", "ip_address": "$ip$"}],
            "allowed_address_pairs": "<pairs>", "extra_dhcp_opts": [], "security_groups": "<groups>",
            "binding:vnic_type": "normal", "binding:profile": {}, "binding:host_id": "$host$",
            "binding:vif_type": "$vif_type$", "binding:vif_details": vif_details(),
            "port_security_enabled": true, "qos_policy_id": null, "qos_network_policy_id": null,
            "dns_name": "$name$", "hints": null, "resource_request": null, "tags": [],
            "ip_allocation": "immediate",
            "dns_assignment": [
                {"ip_address": "$ip$", "hostname": "$name$", "fqdn": "$name$.cloud.test."},
            ],
        })),
        id = port.id(),
        row = port.number,
        network = Kind::Network.id(port.network),
        subnet = Kind::Subnet.id(port.network),
        mac = mac,
        pairs = list((0..port.pairs).map(pair)),
        ip = port.ip(),
        name = port.hostname(),
        host = port.host,
        revision = port.revision,
        device = device,
        owner = owner,
        status = status,
        vif_type = vif_type,
        groups = groups,
    )
}

fn api_network_shape() -> Value {
    let subnet = record(json!({
        "id": "$subnet$", "name": "", "tenant_id": PROJECT, "network_id": "$id$", "ip_version": 4,
        "subnetpool_id": null, "enable_dhcp": true, "ipv6_ra_mode": null, "ipv6_address_mode": null,
        "cidr": format!("{SUBNET}/{PREFIX_LENGTH}"), "gateway_ip": "10.0.0.1",
        "allocation_pools": [{"start": "10.0.0.2", "end": "10.3.255.254"}], "host_routes": [],
        "dns_nameservers": [], "shared": false, "service_types": [], "segment_id": null, "tags": [],
    }));
    record(json!({
        "name": "net-$vni$", "tenant_id": PROJECT, "admin_state_up": true, "mtu": MTU,
        "status": "ACTIVE", "shared": false, "availability_zone_hints": [],
        "availability_zones": ["nova"], "ipv4_address_scope": null, "ipv6_address_scope": null,
        "router:external": false, "vlan_transparent": null, "port_security_enabled": true,
        "qos_policy_id": null, "dns_domain": "", "l2_adjacency": true, "tags": [],
        "provider:network_type": "vxlan", "provider:physical_network": null,
        "provider:segmentation_id": "<vni>", "subnets": [subnet], "non_local_subnets": [],
        "ports": "<ports>",
    }))
}

/// A network as a DHCP agent fetches it.
pub(super) fn api_network<'a>(number: u32, ports: impl Iterator<Item = &'a Port>) -> String {
    fill!(
        api_network_shape(),
        id = Kind::Network.id(number),
        subnet = Kind::Subnet.id(number),
        vni = number,
        ports = list(ports.map(api_port)),
    )
}
