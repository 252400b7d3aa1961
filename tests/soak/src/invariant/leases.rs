//! Every enabled guest gets a lease, and each of its network's servers offers it its own address and
//! the present options. With the `dhcp` extension, its own host is its one server.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use neutron_lab::wire::mac_bytes;
use neutron_lab::{Vm, stretched};

use super::{Invariant, Verdict};
use crate::site::Site;
use crate::tenant::Tenant;

/// How long the slower server may take, after the client has its lease from the faster.
const LAG: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    address: Ipv4Addr,
    nameserver: Ipv4Addr,
    boot_file: Option<String>,
}

/// Returns how many leases were given.
pub(crate) fn check(site: &Site, tenant: &Tenant) -> Verdict<usize> {
    let model = &tenant.model;
    // A subport has no device for a client to use.
    let guests = Vec::from_iter(model.guests.iter().filter(|(_, guest)| {
        guest.is_enabled
            && guest.parent().is_none()
            && !model.networks[&guest.network].dhcp_hosts.is_empty()
    }));
    for &(&id, guest) in &guests {
        let network = &model.networks[&guest.network];
        let (address, nameserver) = (guest.ip, network.nameserver);
        let wanted = Offer { address, nameserver, boot_file: guest.boot_file.clone() };
        let servers = if site.setup.has_host_dhcp { 1 } else { network.dhcp_hosts.len() };
        site.expect(Invariant::Leases, || {
            let offers = lease(tenant.vm(id), servers);
            let offers = offers.ok_or_else(|| format!("{id:?} gets no lease"))?;
            match offers.len() == servers && offers.iter().all(|(_, offer)| *offer == wanted) {
                true => Ok(()),
                false => Err(format!("{id:?} is offered {offers:?}, not {servers} of {wanted:?}")),
            }
        })?;
    }
    Ok(guests.len())
}

/// Takes a lease with a real client, and returns what each server offered meanwhile.
fn lease(vm: &Vm, servers: usize) -> Option<BTreeSet<(Ipv4Addr, Offer)>> {
    let (wire, mac) = (vm.wire(), mac_bytes(vm.mac()));
    vm.try_lease()?;
    let mut offers = BTreeSet::new();
    loop {
        let patience = if offers.len() < servers { stretched(LAG) } else { Duration::ZERO };
        let Some(frame) = wire.receive(patience, |frame| read(frame, &mac).is_some()) else {
            return Some(offers);
        };
        offers.extend(read(&frame, &mac));
    }
}

/// The server and the content of a DHCPOFFER to this MAC address.
fn read(frame: &[u8], mac: &[u8]) -> Option<(Ipv4Addr, Offer)> {
    const FROM_SERVER_TO_CLIENT: [u8; 4] = [0, 67, 0, 68];
    const NAMESERVER: u8 = 6;
    const MESSAGE_TYPE: u8 = 53;
    const SERVER: u8 = 54;
    const BOOT_FILE: u8 = 67;
    const OFFER: [u8; 1] = [2];

    frame.get(34..38).filter(|ports| *ports == FROM_SERVER_TO_CLIENT)?;
    let (header, mut rest) = frame.get(42..)?.split_at_checked(240)?;
    let mut options = BTreeMap::new();
    while let [code @ 1..=254, length, tail @ ..] = rest {
        let (value, tail) = tail.split_at_checked((*length).into())?;
        options.insert(*code, value);
        rest = tail;
    }
    options.get(&MESSAGE_TYPE).filter(|kind| **kind == OFFER && header[28..34] == *mac)?;

    let ip = |bytes: &[u8]| Some(Ipv4Addr::from(*bytes.first_chunk::<4>()?));
    // The boot file comes as an option or in the header.
    let boot_file = String::from_utf8_lossy(options.get(&BOOT_FILE).unwrap_or(&&header[108..236]))
        .trim_end_matches('\0')
        .to_owned();
    let offer = Offer {
        address: ip(&header[16..])?,
        nameserver: options.get(&NAMESERVER).and_then(|it| ip(it)).unwrap_or(Ipv4Addr::UNSPECIFIED),
        boot_file: Some(boot_file).filter(|name| !name.is_empty()),
    };
    Some((ip(options.get(&SERVER)?)?, offer))
}
