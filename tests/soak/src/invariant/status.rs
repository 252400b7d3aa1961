//! The server has each port on its host with the right status, and has no other port.

use std::collections::BTreeSet;

use super::{Invariant, Verdict, compare};
use crate::site::Site;
use crate::tenant::Tenant;

/// A DHCP port is named by its network, and counted, since the agent chooses its id. A router's
/// ports are judged by the traffic that they carry.
const PORTS: &str = "
    select concat_ws(' ', subject, host, status, count(*)) from (
        select if(device_owner = 'network:dhcp', concat('DHCP of ', network_id), id) as subject,
               host, ports.status
        from ports left join ml2_port_bindings on port_id = id
        where project_id = 'PROJECT'
              and (device_owner = 'network:dhcp' or device_owner not like 'network:%')
    ) as bound group by subject, host, status";

pub(crate) fn check(site: &Site, tenant: &Tenant) -> Verdict {
    let mut wanted = BTreeSet::new();
    for (&id, guest) in &tenant.model.guests {
        let status = if guest.is_enabled { "ACTIVE" } else { "DOWN" };
        wanted.insert(format!("{} {} {status} 1", tenant.port_id(id), site[guest.host].name()));
    }
    for (&id, network) in &tenant.model.networks {
        let id = tenant.network_id(id);
        wanted.extend(
            network
                .dhcp_hosts
                .iter()
                .map(|&host| format!("DHCP of {id} {} ACTIVE 1", site[host].name())),
        );
    }
    let query = PORTS.replace("PROJECT", site.cloud.project_id());
    site.expect(Invariant::Status, || {
        let found = site.cloud.sql(&query).lines().map(String::from).collect();
        compare("the server's ports are wrong", &found, &wanted)
    })
}
