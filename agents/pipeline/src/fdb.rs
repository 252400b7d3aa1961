//! What is known of a tunnel segment beyond this host.
//!
//! The server sends changes, and on request a dump. Changes and dumps travel on different
//! queues, so a dump may be older than a change that came before it. The changes that came since
//! the request are therefore played again on top of the dump.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use net_support::Gather;
use neutron_types::MacAddr;

const MAX_CHANGES_DURING_REFRESH: usize = 50_000;

/// One fact about the host at some tunnel endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Entry {
    /// The host has ports on the segment, so it needs its broadcasts.
    Flood,
    /// The host has a port with these addresses.
    Port(MacAddr, IpAddr),
}

/// A tunnel segment's forwarding database.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Fdb {
    pub(crate) flood: BTreeSet<IpAddr>,
    pub(crate) endpoints: BTreeMap<MacAddr, IpAddr>,
    pub(crate) arp: BTreeMap<Ipv4Addr, MacAddr>,
    /// While a dump is awaited, the changes that came since it was asked for.
    since_request: Option<Vec<(IpAddr, Entry, Change)>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Change {
    Add,
    Remove,
    RemoveAddress,
}

impl Fdb {
    /// Adds an entry that is only believed to hold, so that even a dump on its way replaces it.
    pub fn presume(&mut self, endpoint: IpAddr, entry: Entry) {
        self.apply(endpoint, entry, Change::Add);
    }

    /// Adds an entry. A MAC or an IP address that was elsewhere moves.
    pub fn add(&mut self, endpoint: IpAddr, entry: Entry) {
        self.change(endpoint, entry, Change::Add);
    }

    /// Removes an entry, unless it has since moved to another endpoint.
    pub fn remove(&mut self, endpoint: IpAddr, entry: Entry) {
        self.change(endpoint, entry, Change::Remove);
    }

    /// Removes one address from a port that stays.
    pub fn remove_address(&mut self, endpoint: IpAddr, mac: MacAddr, address: IpAddr) {
        self.change(endpoint, Entry::Port(mac, address), Change::RemoveAddress);
    }

    /// Removes all that is at an endpoint. Returns whether there was anything.
    pub fn remove_endpoint(&mut self, endpoint: IpAddr) -> bool {
        let was_known = self.endpoints().contains(&endpoint);
        self.flood.remove(&endpoint);
        self.endpoints.retain(|_, at| *at != endpoint);
        self.arp.retain(|_, mac| self.endpoints.contains_key(mac));
        if let Some(changes) = &mut self.since_request {
            changes.retain(|&(at, ..)| at != endpoint);
        }
        was_known
    }

    /// Where a MAC address is.
    pub fn endpoint_of(&self, mac: MacAddr) -> Option<IpAddr> {
        self.endpoints.get(&mac).copied()
    }

    /// The remote ports' MAC addresses, in order.
    pub fn macs(&self) -> impl Iterator<Item = MacAddr> {
        self.endpoints.keys().copied()
    }

    /// The MAC address that ARP for an address is answered with.
    pub fn mac_of(&self, address: Ipv4Addr) -> Option<MacAddr> {
        self.arp.get(&address).copied()
    }

    /// Whether it has all that an entry for a port's address would add, wherever that port is.
    pub fn has(&self, mac: MacAddr, address: IpAddr) -> bool {
        self.endpoint_of(mac).is_some_and(|endpoint| self.flood.contains(&endpoint))
            && match address {
                IpAddr::V4(address) => self.arp.get(&address) == Some(&mac),
                IpAddr::V6(_) => true,
            }
    }

    /// Whether adding an entry would take a MAC or an IP address from another endpoint.
    pub fn would_displace(&self, endpoint: IpAddr, entry: Entry) -> bool {
        let Entry::Port(mac, address) = entry else { return false };
        let holder = if let IpAddr::V4(address) = address { self.mac_of(address) } else { None };
        [mac]
            .into_iter()
            .chain(holder)
            .any(|it| self.endpoint_of(it).is_some_and(|at| at != endpoint))
    }

    /// Notes that a dump was just asked for. Everything stays in use until it comes.
    pub fn begin_refresh(&mut self) {
        self.since_request = Some(Vec::new());
    }

    /// Whether a dump is awaited.
    pub fn is_refreshing(&self) -> bool {
        self.since_request.is_some()
    }

    /// Takes in a dump. One that was asked for replaces the entries; any other only adds, since
    /// it may have waited on the broker from before a restart.
    pub fn apply_dump(&mut self, dump: impl IntoIterator<Item = (IpAddr, Entry)>) {
        let newer = self.since_request.take();
        if newer.is_some() {
            *self = Self::default();
        }
        for (endpoint, entry) in dump {
            self.apply(endpoint, entry, Change::Add);
        }
        for (endpoint, entry, change) in newer.into_iter().flatten() {
            self.apply(endpoint, entry, change);
        }
    }

    /// The endpoints that get the segment's broadcasts.
    pub(crate) fn flood_endpoints(&self) -> impl Iterator<Item = IpAddr> {
        self.flood.iter().copied()
    }

    /// Every endpoint that the segment needs a tunnel to.
    pub fn endpoints(&self) -> BTreeSet<IpAddr> {
        self.flood.iter().chain(self.endpoints.values()).copied().gather()
    }

    /// Entries that would make an equal database. IPv6 addresses are not kept, so a port that has
    /// no other comes with the unspecified one.
    pub fn entries(&self) -> impl Iterator<Item = (IpAddr, Entry)> {
        let with_ipv4: BTreeSet<_> = self.arp.values().gather();
        let others = self.endpoints.keys().filter(move |mac| !with_ipv4.contains(mac));
        let ports = (self.arp.iter().map(|(&address, &mac)| (mac, address.into())))
            .chain(others.map(|&mac| (mac, Ipv6Addr::UNSPECIFIED.into())))
            .filter_map(|(mac, address)| Some((self.endpoint_of(mac)?, Entry::Port(mac, address))));
        self.flood_endpoints().map(|endpoint| (endpoint, Entry::Flood)).chain(ports)
    }

    /// Whether any remote port is known.
    pub fn has_ports(&self) -> bool {
        !self.endpoints.is_empty()
    }

    fn change(&mut self, endpoint: IpAddr, entry: Entry, kind: Change) {
        self.apply(endpoint, entry, kind);
        if let Some(changes) = &mut self.since_request {
            changes.push((endpoint, entry, kind));
            // No dump is coming, or none that is worth the memory: the entries stay as they are.
            if changes.len() > MAX_CHANGES_DURING_REFRESH {
                self.since_request = None;
            }
        }
    }

    fn apply(&mut self, endpoint: IpAddr, entry: Entry, kind: Change) {
        match (entry, kind) {
            (Entry::Flood, Change::Add) => {
                self.flood.insert(endpoint);
            }
            (Entry::Flood, _) => {
                self.flood.remove(&endpoint);
            }
            (Entry::Port(mac, address), Change::Add) => {
                self.endpoints.insert(mac, endpoint);
                if let IpAddr::V4(address) = address {
                    self.arp.insert(address, mac);
                }
            }
            (Entry::Port(mac, _), _) if self.endpoints.get(&mac) != Some(&endpoint) => {}
            (Entry::Port(mac, _), Change::Remove) => {
                self.endpoints.remove(&mac);
                self.arp.retain(|_, owner| *owner != mac);
            }
            (Entry::Port(mac, address), Change::RemoveAddress) => {
                self.arp.retain(|held, owner| (IpAddr::V4(*held), *owner) != (address, mac));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(n: u8) -> IpAddr {
        [192, 0, 2, n].into()
    }

    fn mac(n: u8) -> MacAddr {
        MacAddr::new([0xfa, 0, 0, 0, 0, n])
    }

    fn port(n: u8) -> Entry {
        Entry::Port(mac(n), [10, 0, 0, n].into())
    }

    fn fdb(entries: &[(u8, Entry)]) -> Fdb {
        let mut fdb = Fdb::default();
        entries.iter().for_each(|&(at, entry)| fdb.add(host(at), entry));
        fdb
    }

    #[test]
    fn a_late_removal_from_the_old_host_does_not_undo_a_move() {
        let mut moved = fdb(&[(1, port(7)), (2, port(7))]);
        moved.remove(host(1), port(7));
        assert_eq!(moved, fdb(&[(2, port(7))]));
        moved.remove(host(2), port(7));
        assert_eq!(moved, Fdb::default());
    }

    #[test]
    fn a_reused_address_stays_with_its_new_port() {
        let heir = Entry::Port(mac(8), [10, 0, 0, 7].into());
        let mut reused = fdb(&[(1, port(7)), (1, heir)]);
        reused.remove(host(1), port(7));
        assert_eq!(reused, fdb(&[(1, heir)]));
    }

    #[test]
    fn a_changed_address_keeps_the_port_reachable() {
        let mut changed = fdb(&[(1, port(7))]);
        changed.remove_address(host(1), mac(7), [10, 0, 0, 7].into());
        assert!(changed.arp.is_empty());
        assert_eq!(changed.endpoints[&mac(7)], host(1));
    }

    #[test]
    fn a_requested_dump_replaces_all_but_newer_changes() {
        let mut refreshed =
            fdb(&[(1, Entry::Flood), (1, port(1)), (2, Entry::Flood), (2, port(2))]);
        refreshed.begin_refresh();
        assert_eq!(refreshed.endpoints().len(), 2);
        refreshed.add(host(3), port(3));
        refreshed.remove(host(2), port(2));
        refreshed.apply_dump([(host(2), Entry::Flood), (host(2), port(2))]);
        assert_eq!(refreshed, fdb(&[(2, Entry::Flood), (3, port(3))]));
    }

    #[test]
    fn a_dump_that_nobody_asked_for_only_adds() {
        let mut kept = fdb(&[(1, port(1))]);
        kept.apply_dump([(host(2), port(2))]);
        assert_eq!(kept, fdb(&[(1, port(1)), (2, port(2))]));
    }
}
