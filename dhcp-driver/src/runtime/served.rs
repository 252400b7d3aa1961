//! What is being served, after a pass that failed somewhere.

use std::collections::BTreeSet;

use neutron_types::SubnetId;

use super::{Host, NetworkPlan, NetworkRuntime};
use crate::host::Wiring;
use crate::netns::Namespace;
use crate::scope::ServerScope;
use crate::{Error, Network, Subnet};

impl NetworkRuntime {
    /// Inspects the host, because a failed pass cannot know what it has left working.
    pub(crate) async fn served_subnets(
        &self,
        host: &Host,
        network: &Network,
    ) -> Result<BTreeSet<SubnetId>, Error> {
        let plan = NetworkPlan::new(&host.settings, host.has_ipv6, network, &mut Vec::new())?;
        let namespace = Namespace::require(network.id)?;
        let wiring = Wiring { switch: &host.switch, namespace: Some(&namespace) };
        let (found, addresses) = (wiring.found_devices().await?, wiring.addresses().await?);

        let mut served = BTreeSet::new();
        let servers = plan.servers.iter().zip(&plan.spec.devices);
        for (scope, (server, device)) in ServerScope::all(network)?.iter().zip(servers) {
            let Some(Some(running)) = self.servers.get(&server.slot) else { continue };
            if !(server.has_read_tables(running)? && wiring.is_plugged(device, &found).await?) {
                continue;
            }
            // A relay may speak to any address, and a neighbour only to one in its own subnet.
            let is_reached = |subnet: &Subnet| {
                let is_local = scope.local.iter().any(|local| local.id == subnet.id);
                addresses.iter().any(|address| match is_local {
                    true => subnet.cidr.contains(address),
                    false => address.is_ipv6() == subnet.is_ipv6(),
                })
            };
            let subnets = scope.subnets().filter(|subnet| {
                !subnet.has_range() || is_reached(subnet) && server.offers(running, subnet)
            });
            served.extend(subnets.map(|subnet| subnet.id));
        }
        Ok(served)
    }
}
