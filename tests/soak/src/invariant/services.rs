//! A host tells each guest the names of its own network and its own metadata, and takes it to the
//! local IP's port if that is on the same host. Only guests whose rules let them ask are judged.

use std::net::Ipv4Addr;

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};

use super::{Invariant, Verdict};
use crate::model::{GUEST_ADDRESSES, GuestId, beside};
use crate::plan::fixture::{DNS_PORT, HTTP_PORT, SERVICES, STEADY, STREAM_PORT};
use crate::site::Site;
use crate::tenant::Tenant;
use crate::traffic::{Client, Mac};

/// Returns how many guests asked.
pub(crate) fn check(site: &Site, tenant: &Tenant) -> Verdict<usize> {
    let guests = tenant.model.guests.keys().copied();
    let askers = Vec::from_iter(guests.filter(|&id| can_ask(tenant, id)));
    for &id in &askers {
        site.expect(Invariant::Services, || {
            let client = client(tenant, id);
            let check = || {
                let next_hop = client.resolve(SERVICES).ok_or("gets no answer to ARP")?;
                check_names(tenant, id, &client, next_hop)?;
                check_metadata(site, tenant, id, &client, next_hop)?;
                check_local_ip(tenant, id, &client)
            };
            check().map_err(|complaint| format!("{id:?} {complaint}"))
        })?;
    }
    Ok(askers.len())
}

/// A subport has no device of its own.
fn can_ask(tenant: &Tenant, id: GuestId) -> bool {
    let guest = &tenant.model.guests[&id];
    guest.is_enabled
        && guest.parent().is_none()
        && guest.groups.as_ref().is_none_or(|groups| groups.contains(&STEADY))
}

fn client(tenant: &Tenant, id: GuestId) -> Client {
    Client::new(tenant.vm(id), id, &tenant.model.guests[&id])
}

/// Most networks have the same subnet, so a name that is absent here is often another network's.
fn check_names(tenant: &Tenant, id: GuestId, client: &Client, via: Mac) -> Result<(), String> {
    let guest = &tenant.model.guests[&id];
    for ip in GUEST_ADDRESSES.map(|last| beside(guest.ip, last)) {
        let name = format!("host-{}.", ip.to_string().replace('.', "-"));
        let found = look_up(client, via, &name).ok_or(format!("gets no answer for {name}"))?;
        let exists = !tenant.model.is_free(guest.network, ip);
        if found != Vec::from_iter(exists.then_some(ip)) {
            return Err(format!("is told that {name} is {found:?}"));
        }
    }
    Ok(())
}

fn look_up(client: &Client, via: Mac, name: &str) -> Option<Vec<Ipv4Addr>> {
    let mut query = Message::query();
    query.add_query(Query::query(Name::from_ascii(name).expect("a name"), RecordType::A));
    let port = client.send((via, SERVICES), DNS_PORT, &query.to_vec().expect("a query"));
    let reply = Message::from_vec(&client.datagram((DNS_PORT, port))?.payload).ok()?;
    reply.answers.iter().map(|record| record.data.to_string().parse().ok()).collect()
}

fn check_metadata(
    site: &Site,
    tenant: &Tenant,
    id: GuestId,
    client: &Client,
    via: Mac,
) -> Result<(), String> {
    let request = "GET /latest HTTP/1.0\r\n\r\n";
    let head = client.request((via, SERVICES), HTTP_PORT, request).ok_or("gets no metadata")?;
    let query = format!("select device_id from ports where id = '{}'", tenant.port_id(id));
    let instance = site.cloud.sql(&query);
    match head.contains(&format!("x-instance-id: {instance}\n")) {
        true => Ok(()),
        false => Err(format!("is {instance}, but Nova is told {head}")),
    }
}

/// Nothing else answers for a local IP, since it has no real owner.
fn check_local_ip(tenant: &Tenant, id: GuestId, asker: &Client) -> Result<(), String> {
    let (model, guest) = (&tenant.model, &tenant.model.guests[&id]);
    let (address, holder) = (guest.local_ip(), model.local_ip_holder(guest.network));
    let Some(holder) = holder.filter(|it| *it != id && model.guests[it].host == guest.host) else {
        let answer = asker.resolve(address);
        return answer.map_or(Ok(()), |mac| Err(format!("finds {address} at {}", mac.text())));
    };
    // The streams' rule admits only the members of its group.
    if !can_ask(tenant, holder) || guest.groups.is_none() {
        return Ok(());
    }
    let (server, wanted) = (client(tenant, holder), model.guests[&holder].ip);
    let via = asker.resolve(address).ok_or(format!("does not find {address}"))?;
    let port = asker.send((via, address), STREAM_PORT, b"to the local IP");
    match server.datagram((port, STREAM_PORT)).map(|it| it.destination) {
        Some(destination) if destination == wanted => Ok(()),
        other => Err(format!("sends to {address}, and {holder:?} gets it for {other:?}")),
    }
}
