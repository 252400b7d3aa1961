//! Subnets.

use std::net::IpAddr;

use ipnet::IpNet;
use neutron_types::{NetworkId, SegmentId, SubnetId};
use serde::{Deserialize, Serialize};

use super::lenient_children;
use crate::api::{HostRoute, Ipv6Mode};

/// A subnet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Subnet {
    /// Its id.
    pub id: SubnetId,
    /// A number that grows as it changes, though not for new name servers or routes.
    pub revision: u64,
    /// Its network.
    pub network_id: NetworkId,
    /// On a routed network, its segment.
    pub segment_id: Option<SegmentId>,
    /// Its addresses.
    pub cidr: IpNet,
    /// Its gateway.
    pub gateway_ip: Option<IpAddr>,
    /// Whether its ports get their addresses by DHCP.
    pub enable_dhcp: bool,
    /// Its name servers, in the tenant's order. An unreadable address is left out.
    pub dns_nameservers: Vec<IpAddr>,
    /// The routes for its guests, sorted. An unreadable route is left out.
    pub host_routes: Vec<HostRoute>,
    /// How guests get their IPv6 addresses.
    pub ipv6_address_mode: Option<Ipv6Mode>,
    /// What Neutron's routers advertise.
    pub ipv6_ra_mode: Option<Ipv6Mode>,
}

impl Subnet {
    /// A subnet with DHCP, and with no gateway, name server or route.
    pub fn new(id: SubnetId, network_id: NetworkId, cidr: IpNet) -> Self {
        Self {
            id,
            revision: 0,
            network_id,
            segment_id: None,
            cidr,
            gateway_ip: None,
            enable_dhcp: true,
            dns_nameservers: Vec::new(),
            host_routes: Vec::new(),
            ipv6_address_mode: None,
            ipv6_ra_mode: None,
        }
    }
}

#[derive(Deserialize)]
pub(super) struct SubnetFields {
    id: SubnetId,
    revision_number: Option<u64>,
    network_id: NetworkId,
    segment_id: Option<SegmentId>,
    cidr: IpNet,
    gateway_ip: Option<IpAddr>,
    enable_dhcp: Option<bool>,
    #[serde(default, deserialize_with = "lenient_children")]
    dns_nameservers: Vec<NameServerFields>,
    #[serde(default, deserialize_with = "lenient_children")]
    host_routes: Vec<HostRoute>,
    ipv6_address_mode: Option<Ipv6Mode>,
    ipv6_ra_mode: Option<Ipv6Mode>,
}

#[derive(Deserialize)]
struct NameServerFields {
    address: IpAddr,
    order: Option<i64>,
}

impl From<SubnetFields> for Subnet {
    fn from(mut fields: SubnetFields) -> Self {
        fields.dns_nameservers.sort_unstable_by_key(|server| (server.order, server.address));
        fields.host_routes.sort_unstable_by_key(|route| (route.destination, route.nexthop));
        Self {
            id: fields.id,
            revision: fields.revision_number.unwrap_or_default(),
            network_id: fields.network_id,
            segment_id: fields.segment_id,
            cidr: fields.cidr,
            gateway_ip: fields.gateway_ip,
            enable_dhcp: fields.enable_dhcp.unwrap_or_default(),
            dns_nameservers: fields.dns_nameservers.iter().map(|server| server.address).collect(),
            host_routes: fields.host_routes,
            ipv6_address_mode: fields.ipv6_address_mode,
            ipv6_ra_mode: fields.ipv6_ra_mode,
        }
    }
}
