//! Why a port is not served, as far as that shows without a look at the host.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use dhcp_driver::{FixedIp, Network, Port};
use net_support::Gather;
use neutron_types::NetworkId;

use crate::neutron::NetworkInfo;

/// Some of one network's ports.
pub(crate) struct NetworkPorts {
    pub(crate) id: NetworkId,
    /// What the driver was last given.
    pub(crate) view: Option<Arc<Network>>,
    pub(crate) ports: Vec<KnownPort>,
}

pub(crate) struct KnownPort {
    pub(crate) port: Port,
    /// Why the driver has not been asked to serve each of these addresses.
    pub(crate) refusals: BTreeMap<IpAddr, String>,
}

/// Compares the server's ports with the `view` that the driver has. `error` is the network's last.
pub(super) fn judge<'a>(
    ports: impl Iterator<Item = &'a Port>,
    info: Option<&NetworkInfo>,
    view: Option<&Network>,
    error: Option<&str>,
) -> Vec<KnownPort> {
    let given = view.into_iter().flat_map(|view| &view.ports);
    let given: HashMap<_, _> = given.map(|port| (port.id, port)).collect();
    let has_dhcp = |network: &Network, ip: &FixedIp| {
        network
            .all_subnets()
            .find(|subnet| subnet.id == ip.subnet_id)
            .map(|subnet| subnet.enable_dhcp)
    };
    let refusal = |port: &Port, ip: &FixedIp| {
        let given = given.get(&port.id);
        let is_wanted = info.and_then(|info| has_dhcp(&info.network, ip));
        let delay = if !port.is_served() {
            return Some(format!("a {} port gets no lease", port.device_owner));
        } else if info.is_some_and(|info| !info.admin_state_up) {
            return Some("its network is administratively down".into());
        } else if is_wanted == Some(false) {
            return Some("its subnet has DHCP off".into());
        } else if view.is_none() {
            "its network is not served yet"
        } else if is_wanted.is_some() && view.and_then(|view| has_dhcp(view, ip)) != Some(true) {
            "this host's DHCP port has no address in its subnet"
        } else if given.is_some_and(|it| it.fixed_ips.contains(ip)) {
            return None;
        } else if view.iter().flat_map(|view| &view.ports).any(|it| it.fixed_ips.contains(ip)) {
            "another port has its address"
        } else {
            "the DHCP server has yet to be given it"
        };
        Some(error.map_or(delay.into(), |error| format!("{delay}: {error}")))
    };
    let judged = |port: &Port| {
        let refusals =
            port.fixed_ips.iter().filter_map(|ip| Some((ip.ip_address, refusal(port, ip)?)));
        KnownPort { port: port.clone(), refusals: refusals.gather() }
    };
    ports.map(judged).collect()
}
