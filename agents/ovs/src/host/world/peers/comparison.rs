//! Checking the peers against the ports that the server lists.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use agent_pipeline::fdb::Entry;
use net_support::Gather;
use neutron_types::{MacAddr, NetworkId};

use super::{Peers, TunnelNetwork};

/// How many remote ports one comparison asks about in turn. Each costs the server a whole port.
const ROLL_CALL: usize = 50;

/// A remote port, as l2population knows it.
pub(crate) type Remote = (NetworkId, MacAddr);

/// A port of one of this host's networks, as the server lists it.
#[derive(Debug)]
pub(crate) struct Neighbour<'a> {
    pub(crate) network: NetworkId,
    pub(crate) mac: MacAddr,
    pub(crate) addresses: Vec<IpAddr>,
    /// `None` if the entries say nothing of that, as for a port of this host or an HA router's.
    pub(crate) whereabouts: Option<Whereabouts<'a>>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Whereabouts<'a> {
    /// It is active on this other host.
    At(&'a str),
    Nowhere,
}

/// What is wrong with the way to a neighbour.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Discrepancy<'a> {
    /// The full mesh was made without its host.
    UnlistedHost(&'a str),
    /// Its entries lead to another endpoint than its host's.
    OtherEndpoint,
    /// It lacks an entry, or has one that it should not, or ARP is answered for another port.
    Entries,
}

impl Peers {
    pub(crate) fn networks(&self) -> Vec<NetworkId> {
        Vec::from_iter(self.segments.values().map(|it| it.network.id).gather::<BTreeSet<_>>())
    }

    /// The next remote ports to ask the server about. It lists no deleted port, so only such a
    /// question shows that a removal was lost.
    pub(crate) fn roll_call(&mut self) -> BTreeSet<Remote> {
        let all = || {
            let fdbs = self.fdbs.all().iter();
            fdbs.flat_map(|(network, fdb)| fdb.macs().map(|mac| (network.id, mac)))
        };
        let has_had_turn = |remote: &Remote| Some(*remote) <= self.last_called;
        let turn = all().filter(|it| !has_had_turn(it)).chain(all().filter(has_had_turn));
        let called = Vec::from_iter(turn.take(ROLL_CALL));
        self.last_called = called.last().copied();
        called.into_iter().gather()
    }

    /// Removes the entries of a port that the server no longer has. Returns whether there were any.
    pub(crate) fn remove_vanished(&mut self, (id, mac): Remote) -> bool {
        let mut was_known = false;
        for network in self.networks_where(|network| network.id == id) {
            let Some(endpoint) = self.fdbs.get(network).and_then(|it| it.endpoint_of(mac)) else {
                continue;
            };
            let entry = Entry::Port(mac, Ipv6Addr::UNSPECIFIED.into());
            self.fdbs.edit(network, |fdb| fdb.remove(endpoint, entry));
            // Only a dump tells whether its host still needs broadcasts, and what else was lost.
            let joined = self.segments.values_mut().filter(|it| it.network == network);
            joined.for_each(|joined| joined.needs_dump = true);
            was_known = true;
        }
        was_known
    }

    pub(crate) fn agrees_with(&self, neighbour: &Neighbour) -> bool {
        self.discrepancy(neighbour).is_none()
    }

    /// Asks the server for whatever a neighbour shows to be wrong. Returns whether that is news of
    /// a lost announcement.
    pub(crate) fn correct(&mut self, neighbour: &Neighbour) -> bool {
        let Some((network, discrepancy)) = self.discrepancy(neighbour) else { return false };
        let Some(mesh) = self.meshes.get_mut(&network.kind) else { return false };
        match discrepancy {
            Discrepancy::UnlistedHost(host) => {
                mesh.hosts.insert(host.into(), None);
                mesh.sync.outdate();
                // Announcements name no host, so any since the last sync may have been this one's.
                let known = self.endpoints.get(network.kind).map_or(0, |it| it.endpoints().len());
                return known <= mesh.hosts.values().flatten().count();
            }
            // It may be the list of hosts that is out of date.
            Discrepancy::OtherEndpoint => mesh.sync.outdate(),
            Discrepancy::Entries => {}
        }
        let joined = self.segments.values_mut().find(|it| it.network == network);
        joined.is_some_and(|it| !std::mem::replace(&mut it.needs_dump, true))
    }

    fn discrepancy<'a>(&self, port: &Neighbour<'a>) -> Option<(TunnelNetwork, Discrepancy<'a>)> {
        let network = self.segments.values().find(|it| it.network.id == port.network)?.network;
        let (hosts, fdb) = (&self.meshes.get(&network.kind)?.hosts, self.fdbs.get(network)?);
        if !self.is_populated() {
            let Whereabouts::At(host) = port.whereabouts? else { return None };
            return (!hosts.contains_key(host))
                .then_some((network, Discrepancy::UnlistedHost(host)));
        }
        // An address that is used again cannot wait for its last port's turn in the roll call.
        let is_usurped = port.addresses.iter().any(|&address| match address {
            IpAddr::V4(address) => fdb.mac_of(address).is_some_and(|mac| mac != port.mac),
            IpAddr::V6(_) => false,
        });
        let found = fdb.endpoint_of(port.mac);
        let is_misrouted = match port.whereabouts {
            Some(Whereabouts::At(host)) => {
                let endpoint = hosts.get(host).copied().flatten();
                if endpoint.zip(found).is_some_and(|(right, found)| right != found) {
                    return Some((network, Discrepancy::OtherEndpoint));
                }
                !port.addresses.iter().all(|&address| fdb.has(port.mac, address))
            }
            Some(Whereabouts::Nowhere) => found.is_some(),
            None => false,
        };
        (is_usurped || is_misrouted).then_some((network, Discrepancy::Entries))
    }
}
