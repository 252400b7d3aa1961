//! What Neutron's records give one port. There is no other state, so any host answers alike.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use agent_rpc::api::{DhcpOption, Ipv6Mode};
use agent_rpc::resources::{Port, Subnet};
use ipnet::{IpNet, Ipv4Net};
use neutron_types::MacAddr;

use super::extra::Server;
use super::settings::{METADATA_ADDRESS, Settings};
use crate::features::responder::naming;

/// A port, as a DHCP client.
#[derive(Debug)]
pub(super) struct Client<'a> {
    pub(super) settings: &'a Settings,
    pub(super) record: &'a Port,
    pub(super) mac: MacAddr,
    pub(super) mtu: u16,
    pub(super) domains: Vec<String>,
    /// Every subnet of its network.
    pub(super) subnets: Vec<&'a Subnet>,
}

/// An IPv4 address that a port may lease.
#[derive(Debug, Clone, Copy)]
pub(super) struct Binding<'a> {
    pub(super) address: Ipv4Addr,
    pub(super) cidr: Ipv4Net,
    pub(super) subnet: &'a Subnet,
}

/// A route's destination and its next hop. An unspecified hop means the link itself.
pub(super) type Route = (Ipv4Net, Ipv4Addr);

impl<'a> Client<'a> {
    /// The port's addresses on subnets that have DHCP.
    fn addresses(&self) -> impl Iterator<Item = (IpAddr, &'a Subnet)> {
        self.record.fixed_ips.iter().filter_map(|fixed| {
            let subnet = *self.subnets.iter().find(|subnet| subnet.id == fixed.subnet_id)?;
            (subnet.enable_dhcp && subnet.cidr.contains(&fixed.ip)).then_some((fixed.ip, subnet))
        })
    }

    pub(super) fn bindings(&self) -> impl Iterator<Item = Binding<'a>> {
        self.addresses().filter_map(|(address, subnet)| match (address, subnet.cidr) {
            (IpAddr::V4(address), IpNet::V4(cidr)) => Some(Binding { address, cidr, subnet }),
            _ => None,
        })
    }

    /// Its IPv6 addresses, each with the way in which a guest comes by it.
    pub(super) fn ipv6(&self) -> impl Iterator<Item = (Ipv6Addr, Ipv6Mode, &'a Subnet)> {
        self.addresses().filter(|_| self.settings.serves_ipv6).filter_map(|(address, subnet)| {
            let IpAddr::V6(address) = address else { return None };
            // A subnet is `::/64` while it awaits its delegated prefix.
            if subnet.cidr.network().is_unspecified() {
                return None;
            }
            let mode = subnet.ipv6_address_mode.or(subnet.ipv6_ra_mode);
            Some((address, mode.unwrap_or(Ipv6Mode::Stateful), subnet))
        })
    }

    /// The subnet whose options DHCPv6 gives, if the port has any use for DHCPv6.
    pub(super) fn dhcpv6_subnet(&self) -> Option<&'a Subnet> {
        let with = |wanted| self.ipv6().find(|&(_, mode, _)| mode == wanted);
        with(Ipv6Mode::Stateful).or_else(|| with(Ipv6Mode::Stateless)).map(|(.., subnet)| subnet)
    }

    /// A subnet's name servers of its own family. A lone unspecified address means none at all.
    pub(super) fn name_servers(&self, subnet: &Subnet) -> Vec<IpAddr> {
        let usable = |servers: &[IpAddr]| {
            let is_ipv4 = subnet.cidr.addr().is_ipv4();
            Vec::from_iter(servers.iter().copied().filter(|ip| ip.is_ipv4() == is_ipv4))
        };
        match usable(&subnet.dns_nameservers) {
            own if own.is_empty() => usable(&self.settings.name_servers),
            own => own.into_iter().filter(|ip| !ip.is_unspecified()).collect(),
        }
    }

    /// The port's `dns_name`, or else the name of this address of it.
    pub(super) fn host_name(&self, address: IpAddr) -> String {
        let given = self.settings.domain.relative(naming::dns_name(self.record));
        given.unwrap_or_else(|| naming::generated(address))
    }

    pub(super) fn extra_options(&self) -> &'a [DhcpOption] {
        self.record.details.as_ref().map_or(&[], |details| &details.dhcp_options)
    }

    /// The server, to a client that knows it by this address.
    pub(super) fn server(&self, address: IpAddr) -> Server<'a> {
        Server { address, name_servers: &self.settings.name_servers }
    }

    /// The link-local addresses that a guest is told to reach directly, and that the switch
    /// therefore answers ARP for.
    pub(super) fn on_link_services(&self, binding: Binding<'_>) -> Vec<Ipv4Addr> {
        let name_servers = self.settings.name_servers.iter().copied().filter_map(ipv4);
        let mut services =
            Vec::from_iter(name_servers.filter(|&ip| ip.is_link_local() && ip != METADATA_ADDRESS));
        if self.settings.has_metadata || binding.gateway().is_none_or(|it| it == binding.address) {
            services.push(METADATA_ADDRESS);
        }
        services.retain(|&ip| !binding.cidr.contains(&ip) && !binding.has_host_route(ip));
        services
    }

    /// The classless routes, but for the default one. The last matter most.
    pub(super) fn routes(&self, binding: Binding<'_>) -> Vec<Route> {
        let neighbours = self.subnets.iter().filter_map(|other| match other.cidr {
            IpNet::V4(cidr) if other.segment_id == binding.subnet.segment_id => {
                (cidr != binding.cidr).then_some((cidr, Ipv4Addr::UNSPECIFIED))
            }
            _ => None,
        });
        let own = binding.host_routes().filter(|(destination, _)| destination.prefix_len() > 0);
        let services = self.on_link_services(binding);
        let is_routed =
            !services.contains(&METADATA_ADDRESS) && !binding.has_host_route(METADATA_ADDRESS);
        let metadata = binding.gateway().filter(|_| is_routed);
        let all = Vec::from_iter(neighbours.chain(own));
        // Other routes are of no use without the one that puts their next hop on the link.
        let (carriers, rest): (Vec<_>, Vec<_>) = all.iter().partition(|(destination, hop)| {
            hop.is_unspecified() && all.iter().any(|(_, other)| destination.contains(other))
        });
        rest.into_iter()
            .chain(carriers)
            .chain(services.into_iter().map(|ip| (ip.into(), Ipv4Addr::UNSPECIFIED)))
            .chain(metadata.map(|gateway| (METADATA_ADDRESS.into(), gateway)))
            .collect()
    }
}

impl Binding<'_> {
    /// The subnet's gateway, or else the next hop of a default route among its host routes.
    pub(super) fn gateway(self) -> Option<Ipv4Addr> {
        let default = || self.host_routes().find(|(destination, _)| destination.prefix_len() == 0);
        self.subnet.gateway_ip.and_then(ipv4).or_else(|| default().map(|(_, hop)| hop))
    }

    /// The server identifier. It is the one of Neutron's own agent, so that leases outlive a swap.
    /// A guest that is the gateway could not send to its own address.
    pub(super) fn server(self) -> Ipv4Addr {
        let gateway = self.subnet.gateway_ip.and_then(ipv4);
        gateway.filter(|&it| it != self.address).unwrap_or(METADATA_ADDRESS)
    }

    fn host_routes(self) -> impl Iterator<Item = Route> {
        self.subnet.host_routes.iter().filter_map(|route| match route.destination {
            IpNet::V4(destination) => Some((destination.trunc(), ipv4(route.nexthop)?)),
            IpNet::V6(_) => None,
        })
    }

    fn has_host_route(self, address: Ipv4Addr) -> bool {
        self.host_routes().any(|(destination, _)| destination == address.into())
    }
}

fn ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    match address {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    }
}

/// Addresses, one after another.
pub(super) fn octets(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<u8> {
    let each = addresses.into_iter().flat_map(|address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    });
    each.collect()
}

/// A route in the form of RFC 3442: the prefix's length, its significant bytes, and the next hop.
pub(super) fn route_octets((destination, hop): Route) -> Vec<u8> {
    let length = destination.prefix_len();
    let significant = &destination.network().octets()[..length.div_ceil(8).into()];
    [&[length], significant, &hop.octets()].concat()
}
