//! The server has each port on its host with the right status, and has no other port.

use std::collections::BTreeSet;

use super::{Invariant, Verdict, compare};
use crate::site::Site;
use crate::tenant::Tenant;

/// A DHCP port is named by its network, and counted, since the agent chooses its id.
const PORTS: &str = "
    select concat_ws(' ', subject, host, status, count(*)) from (
        select if(device_owner = 'network:dhcp', concat('DHCP of ', network_id), id) as subject,
               host, ports.status
        from ports left join ml2_port_bindings on port_id = id
    ) as bound group by subject, host, status";

pub(crate) fn check(site: &Site, tenant: &Tenant) -> Verdict {
    let mut wanted = BTreeSet::new();
    for (&id, guest) in &tenant.model.guests {
        let status = if guest.is_enabled { "ACTIVE" } else { "DOWN" };
        wanted.insert(format!("{} {:?} {status} 1", tenant.vm(id).id(), guest.host));
    }
    for (&id, network) in &tenant.model.networks {
        let id = tenant.network_id(id);
        wanted.extend(network.dhcp_hosts.map(|host| format!("DHCP of {id} {host:?} ACTIVE 1")));
    }
    site.expect(Invariant::Status, || {
        let found = site.cloud.sql(PORTS).lines().map(String::from).collect();
        compare("the server's ports are wrong", &found, &wanted)
    })
}
