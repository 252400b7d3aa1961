//! What a network's namespace should hold.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use neutron_types::{MacAddr, PortId};

use crate::scope::ServerScope;
use crate::{Network, Settings, Subnet};

/// The devices of a namespace, one for each server and in the same order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct NamespaceSpec {
    pub(crate) devices: Vec<Device>,
    pub(crate) mtu: u32,
    /// The addresses that the guests on its links have.
    pub(super) pools: Vec<RangeInclusive<IpAddr>>,
    /// Whether any subnet of its servers is an IPv6 one, on its links or behind a relay.
    pub(super) has_ipv6_subnet: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) mac: MacAddr,
    pub(crate) addresses: Vec<IpNet>,
    pub(crate) port: PortId,
    /// The namespace's default routers that lie on this link.
    pub(super) gateways: Vec<IpAddr>,
}

pub(crate) const METADATA_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
pub(crate) const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0xa9fe, 0xa9fe);

const INTERNAL_PREFIX: &str = "tap";
const VETH_PREFIX: &str = "ns-";

fn device_name(port: PortId, settings: &Settings) -> String {
    format!("{}{}", if settings.use_veth { VETH_PREFIX } else { INTERNAL_PREFIX }, port.prefix(11))
}

/// The name on the switch of a device in the namespace: its own, or its veth peer's.
pub(super) fn switch_name(device: &str) -> String {
    device.strip_prefix(VETH_PREFIX).map_or(device.into(), |id| format!("{INTERNAL_PREFIX}{id}"))
}

impl Device {
    pub(super) fn is_veth(&self) -> bool {
        self.name.starts_with(VETH_PREFIX)
    }
}

impl NamespaceSpec {
    pub(crate) fn new(
        scopes: &[ServerScope<'_>],
        settings: &Settings,
        host_has_ipv6: bool,
    ) -> Self {
        let mut unrouted = vec![false, true];
        let devices = scopes.iter().map(|scope| {
            let port = scope.own_port;
            let mut addresses = Vec::from_iter(scope.served().flat_map(|subnet| {
                let prefix = subnet.cidr.prefix_len();
                // A subnet that awaits its delegated prefix is `::/64`, and no device can have `::1`.
                let usable = port.addresses_in(subnet.id).filter(|ip| !ip.is_loopback());
                usable.filter_map(move |ip| IpNet::new(ip, prefix).ok())
            }));
            if settings.metadata.force || settings.metadata.isolated {
                addresses.push(IpAddr::V4(METADATA_V4).into());
                if host_has_ipv6 && scope.local.iter().any(|subnet| subnet.is_ipv6()) {
                    addresses.push(IpAddr::V6(METADATA_V6).into());
                }
            }

            let mut gateways = Vec::new();
            unrouted.retain(|&ipv6| {
                let found =
                    scope.served().filter_map(usable_gateway).find(|it| it.is_ipv6() == ipv6);
                gateways.extend(found);
                found.is_none()
            });
            let name = device_name(port.id, settings);
            Device { name, mac: port.mac_address, addresses, port: port.id, gateways }
        });
        let mtu = scopes.first().map_or(0, |scope| scope.network.mtu);
        let subnets = scopes.iter().flat_map(|scope| &scope.local);
        let mut pools = Vec::from_iter(subnets.flat_map(|it| it.allocation_pools.iter().cloned()));
        pools.sort_by_key(|pool| *pool.start());
        let has_ipv6_subnet = scopes.iter().flat_map(ServerScope::subnets).any(Subnet::is_ipv6);
        Self { devices: devices.collect(), mtu, pools, has_ipv6_subnet }
    }

    /// The devices that somebody else may have put in the namespace, such as an operator's probe.
    pub(crate) fn foreign_devices(network: &Network, settings: &Settings) -> Vec<String> {
        let ports = network.ports.iter().filter(|port| !port.is_dhcp());
        let here = ports.filter(|port| port.host.is_empty() || port.host == settings.host);
        here.map(|port| device_name(port.id, settings)).collect()
    }
}

fn usable_gateway(subnet: &Subnet) -> Option<IpAddr> {
    let prefix = subnet.cidr.prefix_len();
    let odd_prefix = !(1..=126).contains(&prefix) || (subnet.derives_addresses() && prefix != 64);
    subnet.gateway_ip.filter(|_| !(subnet.prefix_delegation || (subnet.is_ipv6() && odd_prefix)))
}
