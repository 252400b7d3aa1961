//! Reading routers and floating IPs, as an agent that hosts none.
//!
//! Neither is a versioned object. Only the L3 agents' `sync_routers` tells of them, and that call
//! first binds each port that is not where its router is scheduled. No argument turns that off: the
//! server skips it for a null host, but then finds no agent to answer for. So
//! [`PluginClient::router`] makes the call only where it finds nothing to bind, on any router that
//! the answer will cover. `get_router_ids`, which schedules routers, is never called.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use futures_util::future::try_join_all;
use net_support::Gather;
use neutron_types::{NetworkId, PortId, RouterId};
use serde::Deserialize;
use serde_json::json;

use super::PluginClient;
use super::lookup::Object;
use crate::api::HostRoute;
use crate::lenient::{or_default, yes};
use crate::{Error, Target};

/// The owner of a router's port on its external network.
pub const GATEWAY_OWNER: &str = "network:router_gateway";
/// The owner of a distributed router's interfaces.
pub const DISTRIBUTED_OWNER: &str = "network:router_interface_distributed";
/// The owners of the ports by which routers join networks.
pub const ROUTER_OWNERS: [&str; 4] = [
    "network:router_interface",
    "network:ha_router_replicated_interface",
    DISTRIBUTED_OWNER,
    GATEWAY_OWNER,
];
/// The owner of the port by which one host's copy of an HA router hears the others.
const VRRP_OWNER: &str = "network:router_ha_interface";
/// The most routers that are checked because they share a network with the one that is asked for.
const MAX_NEIGHBOURS: usize = 16;

/// What a router's ports do not tell, as one host's L3 agent is told it.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Router {
    /// Its extra routes.
    #[serde(default, deserialize_with = "or_default")]
    pub routes: Vec<HostRoute>,
    /// Whether what leaves by its gateway gets the gateway's IPv4 address.
    #[serde(default = "yes")]
    pub enable_snat: bool,
    /// Its floating IPs. Of a distributed router's, only those that this host serves.
    #[serde(rename = "_floatingips", default, deserialize_with = "or_default")]
    pub floating_ips: Vec<FloatingIp>,
    #[serde(rename = "_interfaces", default, deserialize_with = "or_default")]
    interfaces: Vec<ScopedPort>,
    gw_port: Option<ScopedPort>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
struct ScopedPort {
    id: PortId,
    /// By IP version.
    #[serde(default, deserialize_with = "or_default")]
    address_scopes: BTreeMap<String, Option<String>>,
}

/// A floating IP that is associated with a port.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct FloatingIp {
    /// The address on the external network.
    pub floating_ip_address: IpAddr,
    /// The address that it stands for.
    pub fixed_ip_address: IpAddr,
    /// `ACTIVE` once an L3 agent has set it up.
    #[serde(default, deserialize_with = "or_default")]
    pub status: String,
    /// Whether a distributed router serves it on its gateway's host, and not on the port's.
    #[serde(rename = "dvr_snat_bound", default, deserialize_with = "or_default")]
    pub is_centralized: bool,
}

/// Ports of a floating IP that lead to a fixed address.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct PortForwarding {
    /// The router that translates.
    pub router_id: RouterId,
    /// The protocol's name or number.
    pub protocol: String,
    /// The address that the ports lead to.
    pub internal_ip_address: IpAddr,
    external_port: Option<u16>,
    external_port_range: Option<String>,
    internal_port: Option<u16>,
    internal_port_range: Option<String>,
}

/// Why the server was not asked about a router, or told nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RouterWithheld {
    /// The host has no L3 agent that reports. Bindings may be out of date for as long as that lasts.
    #[error("its host has no live L3 agent")]
    NoAgent,
    /// Asking would have made the server bind a port.
    #[error("its ports are not all in place yet, and asking could bind them")]
    Unsettled,
    /// The same goes for a distributed router that the server would describe along with it.
    #[error("asking could bind the ports of a router that shares one of its networks")]
    UnsettledNeighbour,
    /// The router is down, or is not scheduled to the host.
    #[error("it is disabled, or not scheduled to the host of its ports")]
    NotHosted,
}

impl Router {
    /// The address scope of one of its ports, for the IP version of `address`.
    pub fn address_scope(&self, port: PortId, address: IpAddr) -> Option<&str> {
        let port = self.interfaces.iter().chain(&self.gw_port).find(|it| it.id == port)?;
        port.address_scopes.get(if address.is_ipv4() { "4" } else { "6" })?.as_deref()
    }
}

impl PortForwarding {
    /// The internal port that an external one leads to, if this forwards it.
    pub fn translate(&self, port: u16) -> Option<u16> {
        let external = range(self.external_port, self.external_port_range.as_deref())?;
        let internal = range(self.internal_port, self.internal_port_range.as_deref())?;
        let offset = external.contains(&port).then(|| port - external.start())?;
        // Several external ports may lead to one internal port.
        Some(internal.start().saturating_add(offset).min(*internal.end()))
    }
}

fn range(single: Option<u16>, text: Option<&str>) -> Option<RangeInclusive<u16>> {
    let Some(text) = text else { return single.map(|port| port..=port) };
    let (first, last) = text.split_once(':').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}

impl PluginClient {
    /// The routers that have an interface or a gateway on any of these networks.
    pub async fn routers_on(&self, networks: &[NetworkId]) -> Result<BTreeSet<RouterId>, Error> {
        // The server would take an empty list for no filter.
        if networks.is_empty() {
            return Ok(BTreeSet::new());
        }
        let filters = json!({"network_id": networks, "device_owner": ROUTER_OWNERS});
        let ports = self.ports(&filters).await?.items;
        Ok(ports.iter().filter_map(|port| port.device_id.parse().ok()).gather())
    }

    /// The ports by which a router joins networks.
    pub async fn router_ports(&self, router: RouterId) -> Result<Vec<PortId>, Error> {
        self.port_ids(&json!({"device_id": [router], "device_owner": ROUTER_OWNERS})).await
    }

    /// The port forwardings of a floating IP, whose id is its port's `device_id`.
    pub async fn port_forwardings(&self, floating_ip: &str) -> Result<Vec<PortForwarding>, Error> {
        self.pull_fields("PortForwarding", json!({"floatingip_id": floating_ip})).await
    }

    /// A router, as the L3 agent on `host` is told of it.
    ///
    /// It asks only if that agent is alive, and has left the server no port to bind. Should the
    /// router gain a port between that check and the question, the server binds the port as it
    /// would for the agent's own next call.
    pub async fn router(
        &self,
        router: RouterId,
        host: &str,
    ) -> Result<Result<Router, RouterWithheld>, Error> {
        if !self.has_l3_agent(host).await? {
            return Ok(Err(RouterWithheld::NoAgent));
        }
        let Some(ports) = self.settled_ports(router, host).await? else {
            return Ok(Err(RouterWithheld::Unsettled));
        };
        if !is_scheduled_to(&ports, host)
            && !self.are_neighbours_settled(router, &ports, host).await?
        {
            return Ok(Err(RouterWithheld::UnsettledNeighbour));
        }
        let (target, args) =
            (Target::new("q-l3-plugin"), json!({"host": host, "router_ids": [router]}));
        let mut routers: Vec<Identified> =
            self.transport.call(&target, "sync_routers", &args).await?;
        // A distributed router comes with those that share its networks.
        routers.retain(|it| it.id == router);
        Ok(routers.pop().map(|it| it.router).ok_or(RouterWithheld::NotHosted))
    }

    async fn has_l3_agent(&self, host: &str) -> Result<bool, Error> {
        Ok(self.agent("L3 agent", host).await?.is_some_and(|agent| agent.is_alive))
    }

    /// A router's ports, if `sync_routers` for `host` would leave them as they are.
    async fn settled_ports(
        &self,
        router: RouterId,
        host: &str,
    ) -> Result<Option<Vec<RouterPort>>, Error> {
        let ports = self.pull_fields("Port", json!({"device_id": router})).await?;
        if !is_settled(&ports, router, host) {
            return Ok(None);
        }
        // A dead host's ports stay active when the router is taken from it.
        let is_served = match central_hosts(&ports).first().filter(|&&central| central != host) {
            Some(central) => self.has_l3_agent(central).await?,
            None => true,
        };
        Ok(is_served.then_some(ports))
    }

    /// To a host that it is not scheduled to, a router comes with each distributed router that has
    /// an interface on one of its networks.
    async fn are_neighbours_settled(
        &self,
        router: RouterId,
        ports: &[RouterPort],
        host: &str,
    ) -> Result<bool, Error> {
        let networks = ports.iter().map(|port| port.network_id).gather::<BTreeSet<_>>();
        let filters = json!({"network_id": networks, "device_owner": [DISTRIBUTED_OWNER]});
        let interfaces = self.ports(&filters).await?.items;
        let ids = interfaces.iter().filter_map(|port| port.device_id.parse().ok());
        let neighbours: BTreeSet<RouterId> = ids.filter(|&id| id != router).gather();
        if neighbours.len() > MAX_NEIGHBOURS {
            return Ok(false);
        }
        let checks = neighbours.into_iter().map(|id| self.settled_ports(id, host));
        Ok(try_join_all(checks).await?.iter().all(Option::is_some))
    }
}

#[derive(Deserialize)]
struct Identified {
    id: RouterId,
    #[serde(flatten)]
    router: Router,
}

#[derive(Deserialize)]
struct RouterPort {
    network_id: NetworkId,
    device_owner: String,
    status: String,
    #[serde(default, deserialize_with = "or_default")]
    bindings: Vec<Object<Binding>>,
    #[serde(default, deserialize_with = "or_default")]
    distributed_bindings: Vec<Object<Binding>>,
}

#[derive(Deserialize)]
struct Binding {
    host: String,
    vif_type: String,
    router_id: Option<String>,
}

impl Binding {
    fn is_bound(&self) -> bool {
        !self.host.is_empty() && !matches!(self.vif_type.as_str(), "unbound" | "binding_failed")
    }
}

/// The ports that are on one host at a time, and move with their router.
fn central(ports: &[RouterPort]) -> impl Iterator<Item = &RouterPort> {
    ports.iter().filter(|port| ![DISTRIBUTED_OWNER, VRRP_OWNER].contains(&&*port.device_owner))
}

fn central_hosts(ports: &[RouterPort]) -> BTreeSet<&str> {
    central(ports).flat_map(|port| &port.bindings).map(|it| it.data.host.as_str()).gather()
}

/// No call tells where a router is scheduled. Its ports stay bound to a host that it has been taken
/// from, but go down.
fn is_scheduled_to(ports: &[RouterPort], host: &str) -> bool {
    central_hosts(ports) == [host].into() && central(ports).all(|port| port.status == "ACTIVE")
}

/// Whether `sync_routers` for `host` would leave all of a router's ports as they are.
fn is_settled(ports: &[RouterPort], router: RouterId, host: &str) -> bool {
    let all_bound =
        ports.iter().all(|port| match port.device_owner.as_str() {
            DISTRIBUTED_OWNER => port.distributed_bindings.iter().map(|it| &it.data).any(|it| {
                it.host == host && it.is_bound() && it.router_id == Some(router.to_string())
            }),
            _ => port.bindings.iter().any(|it| it.data.is_bound()),
        });
    let hosts = central_hosts(ports);
    let is_in_place = match ports.iter().any(|port| port.device_owner == DISTRIBUTED_OWNER) {
        // Whichever host asks, the gateway and SNAT ports are moved to where the router is scheduled.
        true => hosts.iter().all(|central| is_scheduled_to(ports, central)),
        false => hosts == [host].into(),
    };
    all_bound && is_in_place
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const ROUTER: RouterId = RouterId::from_u128(7);
    const INTERFACE: &str = ROUTER_OWNERS[0];

    fn port(owner: &str, host: &str, vif_type: &str) -> RouterPort {
        let binding = json!({"host": host, "vif_type": vif_type, "router_id": ROUTER});
        let list = if owner == DISTRIBUTED_OWNER { "distributed_bindings" } else { "bindings" };
        let fields = json!({
            "network_id": NetworkId::from_u128(1), "device_owner": owner, "status": "ACTIVE",
            list: [{"versioned_object.data": binding}],
        });
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn a_router_is_asked_for_only_where_no_port_would_be_bound() {
        let settled = |ports: &[RouterPort]| is_settled(ports, ROUTER, "one");
        let interface = || port(INTERFACE, "one", "ovs");
        assert!(settled(&[interface(), port(GATEWAY_OWNER, "one", "ovs")]));
        assert!(settled(&[interface(), port(VRRP_OWNER, "two", "ovs")]));
        assert!(!settled(&[]));
        assert!(!settled(&[port(INTERFACE, "two", "ovs")]));
        assert!(!settled(&[interface(), port(VRRP_OWNER, "one", "unbound")]));
        for (host, vif_type) in [("", "unbound"), ("one", "binding_failed"), ("two", "ovs")] {
            assert!(!settled(&[interface(), port(GATEWAY_OWNER, host, vif_type)]));
        }

        let distributed = |host| port(DISTRIBUTED_OWNER, host, "ovs");
        assert!(settled(&[distributed("one"), port(GATEWAY_OWNER, "two", "ovs")]));
        assert!(!settled(&[distributed("one"), distributed("two")]));
        assert!(!settled(&[distributed("one"), port(GATEWAY_OWNER, "", "unbound")]));
        assert!(!is_settled(&[distributed("one")], RouterId::from_u128(8), "one"));

        let abandoned = RouterPort { status: "DOWN".into(), ..port(GATEWAY_OWNER, "two", "ovs") };
        assert!(!settled(&[distributed("one"), abandoned]));
        let ports = [distributed("one"), port(GATEWAY_OWNER, "two", "ovs")];
        assert_eq!(["one", "two"].map(|host| is_scheduled_to(&ports, host)), [false, true]);
    }

    #[test]
    fn a_forwarding_maps_a_port_or_a_range() {
        let translate = |mut fields: Value, port| {
            fields["router_id"] = json!(ROUTER);
            fields["protocol"] = "tcp".into();
            fields["internal_ip_address"] = "10.0.0.5".into();
            serde_json::from_value::<PortForwarding>(fields).unwrap().translate(port)
        };
        let single = json!({"external_port": 2222, "internal_port": 22});
        assert_eq!([2222, 22].map(|port| translate(single.clone(), port)), [Some(22), None]);
        let ranges = json!({"external_port_range": "80:89", "internal_port_range": "8080:8089"});
        assert_eq!([83, 90].map(|port| translate(ranges.clone(), port)), [Some(8083), None]);
        let funnel = json!({"external_port_range": "80:89", "internal_port_range": "8080"});
        assert_eq!(translate(funnel, 83), Some(8080));
    }
}
