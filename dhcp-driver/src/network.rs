//! A network as a DHCP server needs to know it.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use neutron_types::{MacAddr, NetworkId, PortId, SegmentId, SegmentationId, SubnetId};

/// A network, with everything that decides how this host serves it.
///
/// The order of its subnets, ports and servers does not matter.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Network {
    /// The network's id.
    pub id: NetworkId,
    /// The MTU to set and to announce. Zero means unknown.
    pub mtu: u32,
    /// The subnets that reach this host, with or without DHCP.
    pub subnets: Vec<Subnet>,
    /// On a routed network, the subnets of segments that do not reach this host.
    pub non_local_subnets: Vec<Subnet>,
    /// Every port, this host's own included.
    pub ports: Vec<Port>,
    /// The DHCP servers that this host runs: one, or on a routed network one per local segment.
    pub servers: Vec<Server>,
}

impl Network {
    /// A network with nothing in it.
    pub fn new(id: NetworkId) -> Self {
        Self {
            id,
            mtu: 0,
            subnets: Vec::new(),
            non_local_subnets: Vec::new(),
            ports: Vec::new(),
            servers: Vec::new(),
        }
    }

    /// The local subnets, and then the others.
    pub fn all_subnets(&self) -> impl Iterator<Item = &Subnet> {
        self.subnets.iter().chain(&self.non_local_subnets)
    }
}

/// One DHCP server on this host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Server {
    /// The port that it speaks through, which must be among [`Network::ports`].
    pub port: PortId,
    /// The segment whose subnets it serves. With none, it serves every local subnet.
    pub segment: Option<Segment>,
}

impl Server {
    /// A server on this port.
    pub fn new(port: PortId, segment: Option<Segment>) -> Self {
        Self { port, segment }
    }
}

/// A segment of a routed network.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// The segment's id, as in [`Subnet::segment_id`].
    pub id: SegmentId,
    /// Its VLAN or tunnel key. A flat segment has none.
    pub segmentation_id: Option<SegmentationId>,
}

impl Segment {
    /// A segment with these ids.
    pub fn new(id: SegmentId, segmentation_id: Option<SegmentationId>) -> Self {
        Self { id, segmentation_id }
    }
}

/// A subnet.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subnet {
    /// The subnet's id.
    pub id: SubnetId,
    /// Its addresses.
    pub cidr: IpNet,
    /// The addresses that its ports are given. A sender with one of these is taken for a guest, and
    /// may not speak for another MAC address as a DHCP relay does.
    pub allocation_pools: Vec<RangeInclusive<IpAddr>>,
    /// Whether it is served.
    pub enable_dhcp: bool,
    /// The default router.
    pub gateway_ip: Option<IpAddr>,
    /// The DNS servers to announce. A lone `0.0.0.0` or `::` announces none.
    pub dns_nameservers: Vec<IpAddr>,
    /// The routes to announce.
    pub host_routes: Vec<HostRoute>,
    /// How guests get an IPv6 address.
    pub ipv6_address_mode: Option<Ipv6Mode>,
    /// What the router advertises.
    pub ipv6_ra_mode: Option<Ipv6Mode>,
    /// Whether its subnet pool is `prefix_delegation`.
    pub prefix_delegation: bool,
    /// Its segment, on a routed network.
    pub segment_id: Option<SegmentId>,
}

impl Subnet {
    /// A subnet with DHCP on and nothing else set.
    pub fn new(id: SubnetId, cidr: IpNet) -> Self {
        Self {
            id,
            cidr,
            allocation_pools: Vec::new(),
            enable_dhcp: true,
            gateway_ip: None,
            dns_nameservers: Vec::new(),
            host_routes: Vec::new(),
            ipv6_address_mode: None,
            ipv6_ra_mode: None,
            prefix_delegation: false,
            segment_id: None,
        }
    }

    /// Whether a port's address in it derives from the port's MAC address.
    pub fn derives_addresses(&self) -> bool {
        [self.ipv6_address_mode, self.ipv6_ra_mode]
            .iter()
            .any(|mode| matches!(mode, Some(Ipv6Mode::Slaac | Ipv6Mode::Stateless)))
    }
}

/// A way to configure IPv6 guests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ipv6Mode {
    /// `dhcpv6-stateful`: addresses and options come from DHCPv6.
    Stateful,
    /// `dhcpv6-stateless`: guests derive their addresses, and options come from DHCPv6.
    Stateless,
    /// `slaac`: no DHCPv6 at all.
    Slaac,
}

/// A route announced to guests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostRoute {
    /// Where it leads.
    pub destination: IpNet,
    /// The router to use.
    pub nexthop: IpAddr,
}

impl HostRoute {
    /// A route to `destination` by way of `nexthop`.
    pub fn new(destination: IpNet, nexthop: IpAddr) -> Self {
        Self { destination, nexthop }
    }
}

/// A port. Its text is taken as a tenant gave it: drivers check it where they write it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The port's id.
    pub id: PortId,
    /// Its Ethernet address.
    pub mac_address: MacAddr,
    /// Its IP addresses.
    pub fixed_ips: Vec<FixedIp>,
    /// The kind of device that uses it, such as `network:dhcp`.
    pub device_owner: String,
    /// The id of that device.
    pub device_id: String,
    /// Whether it is administratively up.
    pub admin_state_up: bool,
    /// Its `binding:host_id`, or empty.
    pub host: String,
    /// The DHCP options set for this port alone.
    pub extra_dhcp_opts: Vec<ExtraOption>,
    /// The names of its addresses.
    pub dns_assignment: Vec<DnsAssignment>,
}

impl Port {
    /// A port that is up, with no address and no owner.
    pub fn new(id: PortId, mac_address: MacAddr) -> Self {
        Self {
            id,
            mac_address,
            fixed_ips: Vec::new(),
            device_owner: String::new(),
            device_id: String::new(),
            admin_state_up: true,
            host: String::new(),
            extra_dhcp_opts: Vec::new(),
            dns_assignment: Vec::new(),
        }
    }

    /// Whether it is a DHCP agent's port, on any host.
    pub fn is_dhcp(&self) -> bool {
        self.device_owner == "network:dhcp"
    }

    /// Its addresses in one subnet.
    pub fn addresses_in(&self, subnet: SubnetId) -> impl Iterator<Item = IpAddr> {
        self.fixed_ips.iter().filter(move |ip| ip.subnet_id == subnet).map(|ip| ip.ip_address)
    }

    /// Whether the port gets leases and names. Neutron's own service ports do not.
    pub fn is_served(&self) -> bool {
        !matches!(
            self.device_owner.strip_prefix("network:"),
            Some("dhcp" | "floatingip" | "router_ha_interface" | "distributed")
        )
    }
}

/// One address of a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct FixedIp {
    /// The subnet that it comes from.
    pub subnet_id: SubnetId,
    /// The address.
    pub ip_address: IpAddr,
}

impl FixedIp {
    /// An address in this subnet.
    pub fn new(subnet_id: SubnetId, ip_address: IpAddr) -> Self {
        Self { subnet_id, ip_address }
    }
}

/// A version of IP.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IpVersion {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl From<IpAddr> for IpVersion {
    fn from(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// One of a port's `extra_dhcp_opts`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExtraOption {
    /// dnsmasq's name for the option, or its number. Tags may lead it: `tag:ipxe,bootfile-name`.
    pub name: String,
    /// Its value, in dnsmasq's notation.
    pub value: String,
    /// Whether it is for DHCPv4 or DHCPv6.
    pub ip_version: IpVersion,
}

impl ExtraOption {
    /// An option with this name and value.
    pub fn new(name: impl Into<String>, value: impl Into<String>, ip_version: IpVersion) -> Self {
        Self { name: name.into(), value: value.into(), ip_version }
    }
}

/// The DNS names of one address.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DnsAssignment {
    /// The address.
    pub ip_address: IpAddr,
    /// Its short name.
    pub hostname: String,
    /// Its full name.
    pub fqdn: String,
}

impl DnsAssignment {
    /// These names for this address.
    pub fn new(ip_address: IpAddr, hostname: impl Into<String>, fqdn: impl Into<String>) -> Self {
        Self { ip_address, hostname: hostname.into(), fqdn: fqdn.into() }
    }
}
