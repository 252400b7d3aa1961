//! dnsmasq's lease file, kept in step with the `host` file.
//!
//! dnsmasq refuses to renew a lease that it does not know, and withholds an address for as long
//! as it believes another client to hold it. It reads the file only when it starts.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use net_support::Gather;
use neutron_types::MacAddr;

use super::arguments::Pool;
use super::hosts::{Entry, entries};
use super::text::hex_bytes;

/// One line of the lease file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Lease {
    pub(super) address: IpAddr,
    /// Its end in seconds since 1970, or 0 for none.
    pub(super) expiry: u64,
    /// The hardware address for IPv4, and the IAID for IPv6.
    pub(super) holder: String,
    /// Empty if the client sent none.
    pub(super) client_id: Vec<u8>,
}

impl Lease {
    fn parse(line: &str) -> Option<Self> {
        let [expiry, holder, address, _name, client_id] = Vec::from_iter(line.split(' '))[..]
        else {
            return None;
        };
        let client_id = hex_bytes(client_id).unwrap_or_default();
        let (address, expiry) = (address.parse().ok()?, expiry.parse().unwrap_or(0));
        Some(Self { address, expiry, holder: holder.into(), client_id })
    }

    pub(super) fn mac(&self) -> Option<MacAddr> {
        self.holder.parse().ok()
    }

    /// Whether the other is this lease, or a renewal of it.
    pub(super) fn is_same_grant(&self, other: &Self) -> bool {
        (self.address, &self.holder, &self.client_id)
            == (other.address, &other.holder, &other.client_id)
    }

    /// Whether the lease belongs to the present owner of its address.
    pub(super) fn is_held_by(&self, owner: &Entry, reassigned: &Reassigned) -> bool {
        match self.address {
            IpAddr::V4(_) => self.mac() == Some(owner.mac) || owner.has_client_id(&self.client_id),
            IpAddr::V6(_) => !reassigned.0.contains(&self.address),
        }
    }
}

/// dnsmasq rewrites the file in place, so its last line may be cut short.
fn whole_lines(leases: &str) -> impl Iterator<Item = &str> {
    leases.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'))
}

pub(super) fn server_duid(leases: &str) -> Option<Vec<u8>> {
    whole_lines(leases).find_map(|line| hex_bytes(line.strip_prefix("duid ")?))
}

pub(super) fn by_address(host: &str) -> HashMap<IpAddr, Entry<'_>> {
    entries(host).map(|entry| (entry.address, entry)).collect()
}

/// The IPv6 addresses that have a new owner. An IPv6 lease does not record the MAC, so a lease of
/// such an address may be the former owner's, who can renew until dnsmasq has read the change.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Reassigned(BTreeSet<IpAddr>);

impl Reassigned {
    pub(super) fn parse(text: &str) -> Self {
        Self(text.lines().filter_map(|line| line.parse().ok()).gather())
    }

    /// The set after the `host` file changes from `previous` to `host`.
    pub(super) fn after(&self, previous: &str, host: &str) -> Self {
        let before = by_address(previous);
        let is_reassigned = |entry: &Entry| {
            self.0.contains(&entry.address)
                || before.get(&entry.address).is_none_or(|old| old.mac != entry.mac)
        };
        let ipv6 = entries(host).filter(|entry| entry.address.is_ipv6());
        Self(ipv6.filter(is_reassigned).map(|entry| entry.address).gather())
    }
}

impl fmt::Display for Reassigned {
    /// Never empty, so that its file takes up room on the disk.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|address| writeln!(f, "{address}"))?;
        writeln!(f)
    }
}

pub(super) fn all(leases: &str) -> impl Iterator<Item = Lease> {
    whole_lines(leases).filter_map(Lease::parse)
}

/// The leases that must end under this `host` file.
pub(super) fn stale(leases: &str, host: &str, reassigned: &Reassigned) -> Vec<Lease> {
    let owners = by_address(host);
    let is_valid =
        |it: &Lease| owners.get(&it.address).is_some_and(|owner| it.is_held_by(owner, reassigned));
    all(leases).filter(|lease| !is_valid(lease)).collect()
}

/// The IPv4 address of each port that has no lease, as far as the pool has room.
pub(super) fn lacking(leases: &str, host: &str, pool: &Pool) -> Vec<(MacAddr, Ipv4Addr)> {
    let held = Vec::from_iter(all(leases));
    let addresses: HashSet<IpAddr> = held.iter().map(|lease| lease.address).collect();
    let mut holders: HashSet<MacAddr> = held.iter().filter_map(Lease::mac).collect();
    let unleased = entries(host).filter_map(|Entry { address, mac, .. }| match address {
        IpAddr::V4(ipv4) if !addresses.contains(&address) => {
            let is_served = pool.ranges.iter().any(|range| range.contains(&address));
            (is_served && holders.insert(mac)).then_some((mac, ipv4))
        }
        _ => None,
    });
    unleased.take((pool.capacity as usize).saturating_sub(held.len())).collect()
}

/// The lease file to start with: every IPv4 address is leased to its port for ever, until the
/// guest renews. IPv6 leases cannot be made up, so those that still hold are carried over.
pub(super) fn seed(leases: &str, host: &str, pool: &Pool, reassigned: &Reassigned) -> String {
    let duid = whole_lines(leases).find(|line| line.starts_with("duid "));
    let granted: HashMap<IpAddr, &str> = whole_lines(leases)
        .filter_map(|line| Some((Lease::parse(line)?.address, line)))
        .filter(|(address, _)| !reassigned.0.contains(address))
        .collect();
    let lines = entries(host)
        .filter(|entry| pool.ranges.iter().any(|range| range.contains(&entry.address)))
        .filter_map(|entry| match entry.address {
            IpAddr::V4(address) => Some(format!("0 {} {address} * *", entry.mac)),
            IpAddr::V6(_) => granted.get(&entry.address).map(|&line| line.to_owned()),
        })
        // dnsmasq does not start with more.
        .take(pool.capacity as usize);
    duid.map(str::to_owned).into_iter().chain(lines).map(|line| line + "\n").collect()
}

/// Gives a DHCPv6 server that has no DUID yet that of its port's MAC address (a DUID-LL).
///
/// The port moves with its network, so the next host's server takes the guests' RENEWs as meant for
/// it. Its NoBinding then has them ask again while their addresses are still valid. dnsmasq's own
/// DUID has a time in it. Guests would have to wait to REBIND, which version 2.92 refuses.
pub(super) fn with_server_id(seed: String, pool: &Pool, mac: Option<MacAddr>) -> String {
    match mac.filter(|_| pool.has_ipv6() && server_duid(&seed).is_none()) {
        Some(mac) => format!("duid 00:03:00:01:{mac}\n{seed}"),
        None => seed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "fa:16:3e:00:00:01,a,10.0.0.1\n\
        fa:16:3e:00:00:01,tag:dhcpv6,a,[fd00::1],[fd00::2],set:port-a\n\
        fa:16:3e:00:00:02,id:ab,b,10.0.0.2\n\
        fa:16:3e:00:00:03,relayed,10.9.0.3\n";
    const LEASES: &str = "9 fa:16:3e:00:00:01 10.0.0.1 a 01:02\n\
        9 20- 10.0.0.2 b 61:62\n\
        9 fa:16:3e:00:00:09 10.0.0.9 gone *\n\
        duid 00:01\n\
        9 7 fd00::2 a 00:03\n\
        9 8 fd00::9 gone 00:04\n\
        9 fa:16:3e:00:00:08 10.0.0.8 cut 0";

    fn stale_addresses(host: &str) -> Vec<String> {
        let reassigned = Reassigned::default().after(HOST, host);
        stale(LEASES, host, &reassigned).iter().map(|lease| lease.address.to_string()).collect()
    }

    #[test]
    fn a_lease_ends_with_its_port_or_its_owner() {
        assert_eq!(stale_addresses(HOST), ["10.0.0.9", "fd00::9"]);
        let reused = HOST.replace(":01,", ":11,");
        assert_eq!(stale_addresses(&reused), ["10.0.0.1", "10.0.0.9", "fd00::2", "fd00::9"]);
    }

    #[test]
    fn an_address_stays_reassigned_through_later_changes_until_it_is_gone() {
        let reused = HOST.replace(":01,", ":11,");
        let first = Reassigned::default().after(HOST, &reused);
        assert_eq!(first.to_string(), "fd00::1\nfd00::2\n\n");
        let stored = Reassigned::parse(&first.to_string());
        assert_eq!(stored.after(&reused, &reused), first);
        assert_eq!(stored.after(&reused, "").to_string(), "\n");
    }

    #[test]
    fn the_seed_holds_what_is_served_here_and_no_more_than_fits() {
        let ranges = vec!["10.0.0.0/24".parse().unwrap(), "fd00::/64".parse().unwrap()];
        let mut pool = Pool { ranges, capacity: 9 };
        let (first, second) =
            ("0 fa:16:3e:00:00:01 10.0.0.1 * *\n", "0 fa:16:3e:00:00:02 10.0.0.2 * *\n");
        let ipv6 = "9 7 fd00::2 a 00:03";
        let (none, ended) = (Reassigned::default(), Reassigned::parse("fd00::2"));
        assert_eq!(
            seed(LEASES, HOST, &pool, &none),
            format!("duid 00:01\n{first}{ipv6}\n{second}")
        );
        assert_eq!(seed(LEASES, HOST, &pool, &ended), format!("duid 00:01\n{first}{second}"));
        pool.capacity = 1;
        assert_eq!(seed("", HOST, &pool, &none), first);
    }

    #[test]
    fn only_a_new_dhcpv6_server_is_named_after_its_port() {
        let named = |seed: &str, range: &str| {
            let pool = Pool { ranges: vec![range.parse().unwrap()], capacity: 9 };
            with_server_id(seed.into(), &pool, Some(MacAddr::new([2, 0, 0, 0, 0, 7])))
        };
        assert_eq!(named("", "fd00::/64"), "duid 00:03:00:01:02:00:00:00:00:07\n");
        assert_eq!(named(LEASES, "fd00::/64"), LEASES);
        assert_eq!(named("", "10.0.0.0/24"), "");
    }
}
