//! Networks, subnets and ports as Neutron's REST API shapes them, which is how the DHCP, DVR
//! and classic calls return them. Null reads as empty.
//!
//! Each type can be made from JSON, with [`serde_json::from_value`] for one.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use neutron_types::{MacAddr, NetworkId, PortId, SegmentId, SubnetId};
use serde::{Deserialize, Serialize};

use crate::Listing;
use crate::lenient::{or_default, prefix, readable, yes};
use crate::resources::{PortStatus, Segment};

/// A network with its subnets and ports, as one DHCP agent sees it.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Network {
    /// Its id.
    pub id: NetworkId,
    /// The project that owns it.
    #[serde(default, deserialize_with = "or_default")]
    pub project_id: String,
    /// Whether it is administratively up.
    pub admin_state_up: bool,
    /// Its MTU.
    pub mtu: Option<u32>,
    /// Its subnets. On a routed network, those whose segment reaches this host.
    pub subnets: Listing<Subnet>,
    /// On a routed network, the other subnets.
    #[serde(default, deserialize_with = "or_default")]
    pub non_local_subnets: Listing<Subnet>,
    /// All of its ports.
    pub ports: Listing<Port>,
    /// On a routed network, its segments.
    #[serde(default, deserialize_with = "or_default")]
    pub segments: Vec<Segment>,
}

/// A network without its subnets and ports.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct NetworkSummary {
    /// Its id.
    pub id: NetworkId,
    /// Its name.
    #[serde(default, deserialize_with = "or_default")]
    pub name: String,
    /// Whether it is administratively up.
    pub admin_state_up: bool,
    /// Its MTU.
    pub mtu: Option<u32>,
}

/// A subnet. Pools, name servers and routes that cannot be read are logged and left out.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Subnet {
    /// Its id.
    pub id: SubnetId,
    /// Its network.
    pub network_id: NetworkId,
    /// Its addresses.
    pub cidr: IpNet,
    /// The addresses that its ports are given.
    #[serde(default, deserialize_with = "readable")]
    pub allocation_pools: Vec<RangeInclusive<IpAddr>>,
    /// Whether it is to be served by DHCP.
    #[serde(default, deserialize_with = "or_default")]
    pub enable_dhcp: bool,
    /// Its default gateway.
    pub gateway_ip: Option<IpAddr>,
    /// Its name servers, in order.
    #[serde(default, deserialize_with = "readable")]
    pub dns_nameservers: Vec<IpAddr>,
    /// Routes for its guests.
    #[serde(default, deserialize_with = "readable")]
    pub host_routes: Vec<HostRoute>,
    /// How guests get IPv6 addresses.
    pub ipv6_address_mode: Option<Ipv6Mode>,
    /// What Neutron's routers advertise.
    pub ipv6_ra_mode: Option<Ipv6Mode>,
    /// The pool that it came from: an id, or `prefix_delegation`.
    pub subnetpool_id: Option<String>,
    /// On a routed network, its segment.
    pub segment_id: Option<SegmentId>,
}

/// A route that a subnet gives its guests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HostRoute {
    /// Where it leads.
    #[serde(deserialize_with = "prefix")]
    pub destination: IpNet,
    /// Its gateway.
    pub nexthop: IpAddr,
}

/// A way to configure IPv6 guests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ipv6Mode {
    /// Router advertisements alone.
    #[serde(rename = "slaac")]
    Slaac,
    /// Addresses and options by DHCPv6.
    #[serde(rename = "dhcpv6-stateful")]
    Stateful,
    /// Addresses by SLAAC, and options by DHCPv6.
    #[serde(rename = "dhcpv6-stateless")]
    Stateless,
}

/// A port. DHCP options and DNS names that cannot be read are logged and left out.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// Its id.
    pub id: PortId,
    /// Its network.
    pub network_id: NetworkId,
    /// Its MAC address.
    pub mac_address: MacAddr,
    /// Its addresses.
    #[serde(default, deserialize_with = "or_default")]
    pub fixed_ips: Vec<FixedIp>,
    /// The server, router or agent that uses it.
    #[serde(default, deserialize_with = "or_default")]
    pub device_id: String,
    /// The kind of thing that uses it, such as `compute:nova` or `network:dhcp`.
    #[serde(default, deserialize_with = "or_default")]
    pub device_owner: String,
    /// Whether it is administratively up.
    #[serde(default = "yes")]
    pub admin_state_up: bool,
    /// Its status.
    #[serde(default, deserialize_with = "or_default")]
    pub status: PortStatus,
    /// A number that grows as the port changes.
    #[serde(default, deserialize_with = "or_default")]
    pub revision_number: u64,
    /// The host that it is bound to, or nothing.
    #[serde(rename = "binding:host_id", default, deserialize_with = "or_default")]
    pub host: String,
    /// How it is plugged, such as `ovs`, or else `unbound` or `binding_failed`.
    #[serde(rename = "binding:vif_type", default, deserialize_with = "or_default")]
    pub vif_type: String,
    /// What its binding says beyond that.
    #[serde(rename = "binding:vif_details", default, deserialize_with = "or_default")]
    pub vif_details: VifDetails,
    /// Its own DHCP options. These are a tenant's text, unchecked.
    #[serde(default, deserialize_with = "readable")]
    pub extra_dhcp_opts: Vec<DhcpOption>,
    /// Its DNS names.
    #[serde(default, deserialize_with = "readable")]
    pub dns_assignment: Vec<DnsAssignment>,
}

/// The details of a port's binding.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct VifDetails {
    /// The mechanism driver that bound it at each level, such as `openvswitch` or `ovn`.
    #[serde(default, deserialize_with = "or_default")]
    pub bound_drivers: std::collections::BTreeMap<String, String>,
}

/// An address of a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FixedIp {
    /// The subnet that it is from.
    pub subnet_id: SubnetId,
    /// The address.
    pub ip_address: IpAddr,
}

/// A DHCP option for one port.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DhcpOption {
    /// Its name or number.
    pub opt_name: String,
    /// Its value.
    #[serde(default, deserialize_with = "or_default")]
    pub opt_value: String,
    /// 4 or 6.
    #[serde(default = "four")]
    pub ip_version: u8,
}

fn four() -> u8 {
    4
}

/// The DNS name of one address of a port.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct DnsAssignment {
    /// The address.
    pub ip_address: IpAddr,
    /// The name without its domain.
    pub hostname: String,
    /// The whole name.
    pub fqdn: String,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_malformed_item_is_reported_and_fails_nothing_else() {
        let id = |n| PortId::from_u128(n).to_string();
        let port = |n, mac| {
            json!({"id": id(n), "network_id": id(1), "mac_address": mac, "fixed_ips": null,
                "binding:host_id": null, "extra_dhcp_opts": [{"opt_name": null}, {"opt_name": "mtu"}]})
        };
        let subnet = json!({"id": id(5), "network_id": id(1), "cidr": "10.0.0.0/24",
            "gateway_ip": null, "dns_nameservers": ["fe80::1%eth0", "10.0.0.2"], "host_routes": null});
        let reply = json!([
            {"id": id(9), "admin_state_up": true, "subnets": [], "ports": null},
            {"id": id(1), "admin_state_up": true, "project_id": null, "subnets": [subnet],
                "ports": [port(2, "nonsense"), port(3, "FA-16-3E-00-00-03")]},
        ]);

        let networks: Listing<Network> = serde_json::from_value(reply).unwrap();
        assert_eq!(networks.malformed[0].id, Some(id(9)));
        let Network { ports, subnets, .. } = &networks.items[0];
        assert_eq!(ports.malformed[0].id, Some(id(2)));
        assert!(ports.malformed[0].reason.contains("not a MAC address"));
        assert_eq!(ports.items[0].mac_address.to_string(), "fa:16:3e:00:00:03");
        assert_eq!(ports.items[0].extra_dhcp_opts.len(), 1);
        assert_eq!(subnets.items[0].dns_nameservers, [IpAddr::from([10, 0, 0, 2])]);
    }
}
