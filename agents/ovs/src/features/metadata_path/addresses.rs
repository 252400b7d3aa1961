//! The provider addresses, each of which stands for one address of one guest.
//!
//! The proxy knows a guest by its provider address alone. So an address that falls free rests before
//! another port may have it: until then the host may still be sending to its last holder.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use neutron_types::PortId;

/// Longer than all of haproxy's timeouts for one connection together.
const REST: Duration = Duration::from_secs(300);
/// How many addresses a port may have however few are left. It gets more only while half of the
/// pool is free, so that ports with very many leave every other port its first.
const ASSURED: usize = 4;

#[derive(Debug)]
pub(super) struct Pool {
    range: Range<u32>,
    held: BTreeMap<PortId, Vec<Ipv4Addr>>,
    taken: BTreeSet<Ipv4Addr>,
    /// When each address's rest ends.
    resting: BTreeMap<Ipv4Addr, Instant>,
}

impl Pool {
    /// The hosts of `cidr` but the first, which is the proxy's.
    pub(super) fn new(cidr: Ipv4Net) -> Self {
        Self {
            range: cidr.network().to_bits() + 2..cidr.broadcast().to_bits(),
            held: BTreeMap::new(),
            taken: BTreeSet::new(),
            resting: BTreeMap::new(),
        }
    }

    pub(super) fn of(&self, port: PortId) -> &[Ipv4Addr] {
        self.held.get(&port).map_or(&[], Vec::as_slice)
    }

    /// Gives a port an address that it had under an earlier agent, unless that cannot be its own.
    pub(super) fn restore(&mut self, port: PortId, address: Ipv4Addr) {
        if self.range.contains(&address.to_bits()) && self.taken.insert(address) {
            self.held.entry(port).or_default().push(address);
        }
    }

    /// Puts an address to rest, unless a port has it.
    pub(super) fn retire(&mut self, address: Ipv4Addr, now: Instant) {
        if self.range.contains(&address.to_bits()) && self.taken.insert(address) {
            self.resting.insert(address, now + REST);
        }
    }

    /// Gives a port more addresses until it has `count`, or all that it may. It keeps any that it no
    /// longer needs, so that a tenant cannot drain the pool by changing a port over and over.
    pub(super) fn grow(&mut self, port: PortId, count: usize) {
        let mut all = self.range.clone().map(Ipv4Addr::from_bits);
        for held in self.of(port).len()..count {
            let available = self.range.len() / if held < ASSURED { 1 } else { 2 };
            if self.taken.len() >= available {
                return;
            }
            let Some(free) = all.find(|address| !self.taken.contains(address)) else { return };
            self.restore(port, free);
        }
    }

    /// Takes back the addresses of the ports that have gone, and frees those that have rested.
    pub(super) fn reclaim(&mut self, is_here: impl Fn(PortId) -> bool, now: Instant) {
        let gone = self.held.extract_if(.., |&port, _| !is_here(port));
        self.resting.extend(gone.flat_map(|(_, addresses)| addresses).map(|it| (it, now + REST)));
        for (address, _) in self.resting.extract_if(.., |_, end| *end <= now) {
            self.taken.remove(&address);
        }
    }

    /// Every address that is held or resting.
    pub(super) fn taken(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.taken.iter().copied()
    }

    /// When the next rest ends.
    pub(super) fn next_free(&self) -> Option<Instant> {
        self.resting.values().copied().min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool() -> (Pool, [PortId; 2], Instant) {
        (Pool::new("240.0.0.0/29".parse().unwrap()), [1, 2].map(PortId::from_u128), Instant::now())
    }

    #[test]
    fn a_stored_address_is_kept_only_if_it_is_free_and_a_guests() {
        let (mut pool, [a, b], _) = pool();
        let address = |last| Ipv4Addr::new(240, 0, 0, last);
        pool.restore(a, address(2));
        [0, 1, 2, 7, 8].into_iter().for_each(|last| pool.restore(b, address(last)));
        assert_eq!(pool.of(b).len(), 0);
        pool.grow(b, 1);
        assert_eq!([pool.of(a), pool.of(b)], [[address(2)], [address(3)]]);
    }

    #[test]
    fn a_port_may_have_many_addresses_but_leaves_others_theirs() {
        let (_, [a, b], _) = pool();
        let mut pool = Pool::new("240.0.0.0/24".parse().unwrap());
        pool.grow(a, 100);
        assert_eq!(pool.of(a).len(), 100);
        [a, b].into_iter().for_each(|port| pool.grow(port, 1000));
        assert_eq!([pool.of(a).len(), pool.of(b).len()], [126, ASSURED]);
    }

    #[test]
    fn an_address_rests_before_it_changes_hands() {
        let (mut pool, [a, b], now) = pool();
        pool.grow(a, 4);
        pool.grow(PortId::from_u128(3), 1);
        for (time, count) in [(now, 0), (now + REST / 2, 0), (now + REST, 1)] {
            pool.reclaim(|port| port == b, time);
            pool.grow(b, 1);
            assert_eq!(pool.of(b).len(), count);
        }
    }
}
