//! Version 1 of the agent's part of its state file.
//!
//! The types here fix the format, so that a change to the driver's types cannot alter it unnoticed.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use dhcp_driver::{self as driver, IpNet, IpVersion, Ipv6Mode};
use net_support::Gather;
use neutron_types::{MacAddr, NetworkId, PortId, SegmentId, SegmentationId, SubnetId};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::state::{Reported, SavedNetwork, Seal};

pub(crate) const PROGRAM: &str = "dhcp-agent";
pub(crate) const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Payload {
    pub(crate) networks: Vec<SavedNetwork>,
}

#[derive(Serialize, Deserialize)]
struct Network {
    id: NetworkId,
    seal: Seal,
    mtu: u32,
    servers: Vec<Server>,
    subnets: Vec<Subnet>,
    non_local_subnets: Vec<Subnet>,
    ports: Vec<Port>,
}

#[derive(Serialize, Deserialize)]
struct Server {
    port: PortId,
    segment: Option<(SegmentId, Option<u32>)>,
}

#[derive(Serialize, Deserialize)]
struct Subnet {
    id: SubnetId,
    cidr: IpNet,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    allocation_pools: Vec<RangeInclusive<IpAddr>>,
    enable_dhcp: bool,
    gateway_ip: Option<IpAddr>,
    dns_nameservers: Vec<IpAddr>,
    /// Each destination, and its next hop.
    host_routes: Vec<(IpNet, IpAddr)>,
    ipv6_address_mode: Option<Mode>,
    ipv6_ra_mode: Option<Mode>,
    prefix_delegation: bool,
    segment_id: Option<SegmentId>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    Stateful,
    Stateless,
    Slaac,
}

#[derive(Serialize, Deserialize)]
struct Port {
    id: PortId,
    mac_address: MacAddr,
    fixed_ips: Vec<(SubnetId, IpAddr)>,
    device_owner: String,
    device_id: String,
    admin_state_up: bool,
    host: String,
    /// Each name and value, and whether it is for IPv6.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    extra_dhcp_opts: Vec<(String, String, bool)>,
    /// Each address, with its short and its full name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    dns_assignment: Vec<(IpAddr, String, String)>,
    /// The revision at which the server knew the port to be served.
    #[serde(skip_serializing_if = "Option::is_none")]
    reported: Option<u64>,
}

impl Serialize for SavedNetwork {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { network, seal, reported } = self;
        let server = |server: &driver::Server| Server {
            port: server.port,
            segment: server.segment.map(|it| (it.id, it.segmentation_id.map(|id| id.0))),
        };
        let saved = Network {
            id: network.id,
            seal: *seal,
            mtu: network.mtu,
            servers: network.servers.iter().map(server).collect(),
            subnets: network.subnets.iter().map(Subnet::of).collect(),
            non_local_subnets: network.non_local_subnets.iter().map(Subnet::of).collect(),
            ports: network.ports.iter().map(|port| Port::of(port, reported)).collect(),
        };
        saved.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SavedNetwork {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let saved = Network::deserialize(deserializer)?;
        // To the driver, a network with no server is one to remove.
        let has_port = |server: &Server| saved.ports.iter().any(|port| port.id == server.port);
        if saved.servers.is_empty() || !saved.servers.iter().all(has_port) {
            return Err(de::Error::custom("a network lacks its DHCP port"));
        }
        let server = |Server { port, segment }| {
            let segment =
                segment.map(|(id, key)| driver::Segment::new(id, key.map(SegmentationId)));
            driver::Server::new(port, segment)
        };
        let reported = saved.ports.iter().filter_map(|it| Some((it.id, it.reported?))).gather();
        let mut network = driver::Network::new(saved.id);
        network.mtu = saved.mtu;
        network.servers = saved.servers.into_iter().map(server).collect();
        network.subnets = saved.subnets.into_iter().map(Subnet::restore).collect();
        network.non_local_subnets =
            saved.non_local_subnets.into_iter().map(Subnet::restore).collect();
        network.ports = saved.ports.into_iter().map(Port::restore).collect();
        Ok(Self { network: network.into(), seal: saved.seal, reported })
    }
}

impl Subnet {
    fn of(subnet: &driver::Subnet) -> Self {
        let mode = |mode| match mode {
            Ipv6Mode::Stateful => Mode::Stateful,
            Ipv6Mode::Stateless => Mode::Stateless,
            _ => Mode::Slaac,
        };
        Self {
            id: subnet.id,
            cidr: subnet.cidr,
            allocation_pools: subnet.allocation_pools.clone(),
            enable_dhcp: subnet.enable_dhcp,
            gateway_ip: subnet.gateway_ip,
            dns_nameservers: subnet.dns_nameservers.clone(),
            host_routes: subnet.host_routes.iter().map(|it| (it.destination, it.nexthop)).collect(),
            ipv6_address_mode: subnet.ipv6_address_mode.map(mode),
            ipv6_ra_mode: subnet.ipv6_ra_mode.map(mode),
            prefix_delegation: subnet.prefix_delegation,
            segment_id: subnet.segment_id,
        }
    }

    fn restore(self) -> driver::Subnet {
        let mode = |mode| match mode {
            Mode::Stateful => Ipv6Mode::Stateful,
            Mode::Stateless => Ipv6Mode::Stateless,
            Mode::Slaac => Ipv6Mode::Slaac,
        };
        let route = |(destination, nexthop)| driver::HostRoute::new(destination, nexthop);
        let mut subnet = driver::Subnet::new(self.id, self.cidr);
        subnet.allocation_pools = self.allocation_pools;
        subnet.enable_dhcp = self.enable_dhcp;
        subnet.gateway_ip = self.gateway_ip;
        subnet.dns_nameservers = self.dns_nameservers;
        subnet.host_routes = self.host_routes.into_iter().map(route).collect();
        subnet.ipv6_address_mode = self.ipv6_address_mode.map(mode);
        subnet.ipv6_ra_mode = self.ipv6_ra_mode.map(mode);
        subnet.prefix_delegation = self.prefix_delegation;
        subnet.segment_id = self.segment_id;
        subnet
    }
}

impl Port {
    fn of(port: &driver::Port, reported: &Reported) -> Self {
        let option = |it: &driver::ExtraOption| {
            (it.name.clone(), it.value.clone(), it.ip_version == IpVersion::V6)
        };
        let names =
            |it: &driver::DnsAssignment| (it.ip_address, it.hostname.clone(), it.fqdn.clone());
        Self {
            id: port.id,
            mac_address: port.mac_address,
            fixed_ips: port.fixed_ips.iter().map(|ip| (ip.subnet_id, ip.ip_address)).collect(),
            device_owner: port.device_owner.clone(),
            device_id: port.device_id.clone(),
            admin_state_up: port.admin_state_up,
            host: port.host.clone(),
            extra_dhcp_opts: port.extra_dhcp_opts.iter().map(option).collect(),
            dns_assignment: port.dns_assignment.iter().map(names).collect(),
            reported: reported.get(&port.id).copied(),
        }
    }

    fn restore(self) -> driver::Port {
        let address = |(subnet, address)| driver::FixedIp::new(subnet, address);
        let option = |(name, value, is_ipv6)| {
            driver::ExtraOption::new(
                name,
                value,
                if is_ipv6 { IpVersion::V6 } else { IpVersion::V4 },
            )
        };
        let names = |(address, short, full)| driver::DnsAssignment::new(address, short, full);
        let mut port = driver::Port::new(self.id, self.mac_address);
        port.fixed_ips = self.fixed_ips.into_iter().map(address).collect();
        port.device_owner = self.device_owner;
        port.device_id = self.device_id;
        port.admin_state_up = self.admin_state_up;
        port.host = self.host;
        port.extra_dhcp_opts = self.extra_dhcp_opts.into_iter().map(option).collect();
        port.dns_assignment = self.dns_assignment.into_iter().map(names).collect();
        port
    }
}

#[cfg(test)]
mod tests {
    use agent_runtime::saved::decode;
    use serde_json::Value;

    use super::*;

    /// Later releases must go on reading this file, so it is never edited.
    const SAMPLE: &[u8] = include_bytes!("version-1.state");

    #[test]
    fn a_file_of_version_1_is_read_whole() {
        let payload: Payload = decode(PROGRAM, 1, SAMPLE).unwrap();
        let [SavedNetwork { network, reported, .. }] = &payload.networks[..] else { panic!() };
        let guest = &network.ports[1];
        assert_eq!(network.servers[0].segment.unwrap().segmentation_id, Some(SegmentationId(110)));
        assert_eq!(network.subnets[1].ipv6_address_mode, Some(Ipv6Mode::Stateful));
        assert_eq!(network.subnets[0].host_routes[0].nexthop.to_string(), "10.0.0.9");
        assert_eq!(network.subnets[0].allocation_pools[0].end().to_string(), "10.0.0.254");
        assert_eq!(guest.extra_dhcp_opts[1].ip_version, IpVersion::V6);
        assert_eq!(*reported, [(guest.id, 4)].into());
        assert_eq!(serde_json::json!(payload), decode::<Value>(PROGRAM, 1, SAMPLE).unwrap());
    }

    #[test]
    fn a_network_without_a_server_is_refused() {
        let mut state: Value = decode(PROGRAM, 1, SAMPLE).unwrap();
        state["networks"][0]["servers"] = Value::Array(Vec::new());
        assert!(serde_json::from_value::<Payload>(state).is_err());
    }
}
