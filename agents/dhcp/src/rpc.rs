//! The real server, by way of `agent-rpc`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use agent_rpc::dhcp::{IpRequest, PortUpdate};
use agent_rpc::resources::PortStatus;
use agent_rpc::{DhcpClient, DhcpEvent, Listing as Items, StateClient, Transport, api};
use async_trait::async_trait;
use dhcp_driver::{
    DnsAssignment, ExtraOption, FixedIp, HostRoute, IpVersion, Ipv6Mode, Network, Port, Segment,
    Subnet,
};
use neutron_types::{NetworkId, PortId};
use tokio::sync::Semaphore;
use tracing::warn;

use crate::neutron::{
    Event, Listing, NetworkInfo, Neutron, PortRecord, PortRequest, ServerError, Snapshot,
    WantedAddress,
};

/// A port write costs the server a good part of a second. Hundreds at once would all time
/// out, and still take effect.
const WRITES_AT_ONCE: usize = 16;
const ADMIN_STATE_DEADLINE: Duration = Duration::from_secs(30);
pub(crate) const AGENT_TYPE: &str = "DHCP agent";

pub(crate) struct NeutronRpc {
    client: DhcpClient,
    writes: Semaphore,
    host: String,
    agents: StateClient,
    /// Cleared by an older server, which logs an error for each such question.
    tells_admin_state: AtomicBool,
}

impl NeutronRpc {
    pub(crate) fn new(transport: &Transport, host: &str) -> Self {
        Self {
            client: DhcpClient::new(transport, host),
            writes: Semaphore::new(WRITES_AT_ONCE),
            host: host.into(),
            agents: StateClient::new(transport, ADMIN_STATE_DEADLINE),
            tells_admin_state: true.into(),
        }
    }
}

impl From<agent_rpc::Error> for ServerError {
    fn from(error: agent_rpc::Error) -> Self {
        Self::Other(error.to_string())
    }
}

#[async_trait]
impl Neutron for NeutronRpc {
    async fn networks(&self) -> Result<Listing, ServerError> {
        listing(self.client.active_networks().await?)
    }

    async fn is_enabled(&self) -> Result<Option<bool>, ServerError> {
        if !self.tells_admin_state.load(Ordering::Relaxed) {
            return Ok(None);
        }
        match self.agents.is_enabled(AGENT_TYPE, &self.host).await {
            Err(error) if error.is_remote("UnsupportedVersion") => {
                self.tells_admin_state.store(false, Ordering::Relaxed);
                Ok(None)
            }
            reply => Ok(reply?),
        }
    }

    async fn network(&self, id: NetworkId) -> Result<Option<Snapshot>, ServerError> {
        self.client.network_info(id).await?.map(snapshot).transpose()
    }

    async fn write_port(
        &self,
        network: NetworkId,
        request: &PortRequest,
    ) -> Result<Option<PortRecord>, ServerError> {
        let _permit = self.writes.acquire().await;
        let requests = |addresses: &[WantedAddress]| -> Vec<_> {
            addresses.iter().map(|&(subnet, ip)| IpRequest::new(subnet, ip)).collect()
        };
        let reply = match request {
            PortRequest::Create { device_id, project_id, addresses, mac } => {
                let addresses = requests(addresses);
                self.client
                    .create_port_with_mac(network, project_id, device_id, &addresses, *mac)
                    .await
            }
            PortRequest::Rename { port, device_id } => {
                let update = PortUpdate::DeviceId(device_id.clone());
                self.client.update_port(*port, network, update).await
            }
            PortRequest::Readdress { port, addresses } => {
                let update = PortUpdate::FixedIps(requests(addresses));
                self.client.update_port(*port, network, update).await
            }
        };
        match reply {
            Err(error) if error.is_remote("NetworkNotFound") => Err(ServerError::NotScheduled),
            reply => Ok(reply?.map(port_record)),
        }
    }

    async fn release_port(&self, network: NetworkId, device_id: &str) -> Result<(), ServerError> {
        let _permit = self.writes.acquire().await;
        Ok(self.client.release_port(network, device_id).await?)
    }

    async fn ports_ready(&self, ports: &[PortId]) -> Result<(), ServerError> {
        Ok(self.client.ports_ready(ports).await?)
    }
}

/// What a message from the broker means to the agent.
pub(crate) fn event(event: agent_rpc::Event<DhcpEvent>) -> Event {
    let message = match event {
        agent_rpc::Event::Established => return Event::Connected,
        agent_rpc::Event::Interrupted(_) => return Event::Interrupted,
        agent_rpc::Event::Message(message) => message,
    };
    match message {
        DhcpEvent::NetworkCreated(id)
        | DhcpEvent::NetworkUpdated { id, .. }
        | DhcpEvent::SubnetCreated { network_id: id, .. }
        | DhcpEvent::SubnetUpdated { network_id: id, .. } => Event::NetworkChanged(id),
        DhcpEvent::NetworkDeleted(id) => Event::NetworkRemoved(id),
        DhcpEvent::SubnetDeleted { network_id: Some(id), .. } => Event::SubnetDeleted(id),
        DhcpEvent::PortCreated(port) | DhcpEvent::PortUpdated(port) => {
            Event::PortChanged(port.network_id, Box::new(port_record(*port)))
        }
        DhcpEvent::PortDeleted { id, network_id: Some(network) } => Event::PortDeleted(network, id),
        DhcpEvent::AgentUpdated { admin_state_up } => Event::AdminStateChanged(admin_state_up),
        // Something changed in a network that is not named.
        _ => Event::Resync,
    }
}

pub(crate) fn listing(listed: Items<api::Network>) -> Result<Listing, ServerError> {
    let mut listing = Listing::default();
    for malformed in listed.malformed {
        let id = malformed.id.and_then(|id| id.parse().ok());
        let nameless = || ServerError::Other(format!("a network has no id: {}", malformed.reason));
        listing.unreadable.push(id.ok_or_else(nameless)?);
    }
    for network in listed.items {
        let id = network.id;
        match snapshot(network) {
            Ok(snapshot) => listing.networks.push(snapshot),
            Err(_) => listing.unreadable.push(id),
        }
    }
    Ok(listing)
}

/// An unreadable port is left out, to spare the others. An unreadable subnet fails the network,
/// because leaving it out would tear down what serves it.
fn snapshot(fetched: api::Network) -> Result<Snapshot, ServerError> {
    let subnets = |subnets: Items<api::Subnet>| match subnets.malformed.first() {
        Some(bad) => Err(ServerError::Other(format!("a subnet is unreadable: {}", bad.reason))),
        None => Ok(subnets.items.into_iter().map(subnet).collect()),
    };
    let mut network = Network::new(fetched.id);
    network.mtu = fetched.mtu.unwrap_or(0);
    network.subnets = subnets(fetched.subnets)?;
    network.non_local_subnets = subnets(fetched.non_local_subnets)?;
    for bad in fetched.ports.malformed {
        warn!(network = %network.id, port = bad.id, "leaving out an unreadable port: {}", bad.reason);
    }
    let info = NetworkInfo {
        network,
        project_id: fetched.project_id,
        admin_state_up: fetched.admin_state_up,
        segments: fetched.segments.iter().map(|s| Segment::new(s.id, s.segmentation_id)).collect(),
    };
    let record =
        |port: api::Port| PortRecord { unbound: port.vif_type == "unbound", ..port_record(port) };
    Ok(Snapshot { info, ports: fetched.ports.items.into_iter().map(record).collect() })
}

fn subnet(fetched: api::Subnet) -> Subnet {
    let mode = |mode| match mode {
        api::Ipv6Mode::Slaac => Ipv6Mode::Slaac,
        api::Ipv6Mode::Stateful => Ipv6Mode::Stateful,
        api::Ipv6Mode::Stateless => Ipv6Mode::Stateless,
    };
    let routes = fetched.host_routes.iter();
    let mut subnet = Subnet::new(fetched.id, fetched.cidr);
    subnet.allocation_pools = fetched.allocation_pools;
    subnet.enable_dhcp = fetched.enable_dhcp;
    subnet.gateway_ip = fetched.gateway_ip;
    subnet.dns_nameservers = fetched.dns_nameservers;
    subnet.host_routes = routes.map(|r| HostRoute::new(r.destination, r.nexthop)).collect();
    subnet.ipv6_address_mode = fetched.ipv6_address_mode.map(mode);
    subnet.ipv6_ra_mode = fetched.ipv6_ra_mode.map(mode);
    subnet.prefix_delegation = fetched.subnetpool_id.as_deref() == Some("prefix_delegation");
    subnet.segment_id = fetched.segment_id;
    subnet
}

fn port_record(fetched: api::Port) -> PortRecord {
    let address = |ip: &api::FixedIp| FixedIp::new(ip.subnet_id, ip.ip_address);
    let names = |it: api::DnsAssignment| DnsAssignment::new(it.ip_address, it.hostname, it.fqdn);
    let option = |option: api::DhcpOption| {
        let version = if option.ip_version == 6 { IpVersion::V6 } else { IpVersion::V4 };
        ExtraOption::new(option.opt_name, option.opt_value, version)
    };
    let mut port = Port::new(fetched.id, fetched.mac_address);
    port.fixed_ips = fetched.fixed_ips.iter().map(address).collect();
    port.device_owner = fetched.device_owner;
    port.device_id = fetched.device_id;
    port.admin_state_up = fetched.admin_state_up;
    port.host = fetched.host;
    port.extra_dhcp_opts = fetched.extra_dhcp_opts.into_iter().map(option).collect();
    port.dns_assignment = fetched.dns_assignment.into_iter().map(names).collect();
    let active = fetched.status == PortStatus::Active;
    PortRecord { port, revision: fetched.revision_number, active, unbound: false }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(reply: Value) -> Result<Listing, ServerError> {
        listing(serde_json::from_value(reply).unwrap())
    }

    #[test]
    fn what_cannot_be_read_is_never_taken_for_absent() {
        let [a, b, c] = [1, 2, 3].map(NetworkId::from_u128);
        let listing = read(json!([
            {"id": a, "admin_state_up": true, "subnets": null, "ports": []},
            {"id": b, "admin_state_up": true, "subnets": [{"cidr": "?"}], "ports": []},
            {"id": c, "admin_state_up": true, "subnets": [], "ports": [{"mac_address": "?"}]},
        ]));
        let Listing { networks, unreadable } = listing.unwrap();
        assert_eq!((networks[0].info.network.id, unreadable), (c, vec![a, b]));
        assert!(read(json!([{"admin_state_up": true}])).is_err());
    }
}
