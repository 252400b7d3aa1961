//! When each guest last took its lease.
//!
//! dnsmasq records only when a lease ends, from which its start follows. But each start of dnsmasq
//! replaces the lease file, and the driver itself asks for leases, so the driver keeps a record too.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use net_support::Gather;
use neutron_types::MacAddr;

use super::leases::{self, Reassigned};

/// dnsmasq grants no shorter lease, whatever its arguments say.
const SHORTEST_LEASE: u32 = 120;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Record {
    mac: MacAddr,
    /// The end of the last lease that was seen. A lease with the same end is no news.
    expiry: u64,
    /// In seconds since 1970, or 0 if the guest has taken no lease.
    taken: u64,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct History {
    /// The lease time of the dnsmasq that wrote the lease file, or 0 for no end.
    duration: u32,
    records: BTreeMap<IpAddr, Record>,
}

impl History {
    /// `duration` is assumed for a dnsmasq that has no record.
    pub(super) fn parse(text: &str, duration: Option<u32>) -> Self {
        let record = |line: &str| {
            let [address, mac, expiry, taken] = Vec::from_iter(line.split(' '))[..] else {
                return None;
            };
            let (expiry, taken) = (expiry.parse().ok()?, taken.parse().ok()?);
            Some((address.parse().ok()?, Record { mac: mac.parse().ok()?, expiry, taken }))
        };
        let recorded = text.lines().next().and_then(|line| line.parse().ok());
        let records = text.lines().filter_map(record).gather();
        Self { duration: recorded.or(duration).unwrap_or(0), records }
    }

    /// Takes in a lease file, and forgets the addresses that `host` no longer gives to their guests.
    /// The leases of `own` were asked for by the driver.
    pub(super) fn update(
        &mut self,
        leases: &str,
        host: &str,
        reassigned: &Reassigned,
        own: &[IpAddr],
    ) {
        let owners = leases::by_address(host);
        self.records.retain(|ip, record| owners.get(ip).is_some_and(|it| it.mac == record.mac));
        for lease in leases::all(leases).filter(|lease| lease.expiry != 0) {
            let owner = owners.get(&lease.address).filter(|it| lease.is_held_by(it, reassigned));
            let Some(owner) = owner else { continue };
            let first = Record { mac: owner.mac, expiry: 0, taken: 0 };
            let record = self.records.entry(lease.address).or_insert(first);
            if record.expiry != lease.expiry && self.duration != 0 && !own.contains(&lease.address)
            {
                record.taken =
                    lease.expiry.saturating_sub(self.duration.max(SHORTEST_LEASE).into());
            }
            record.expiry = lease.expiry;
        }
    }

    /// Sets the lease time of the next dnsmasq.
    pub(super) fn set_duration(&mut self, duration: Option<u32>) {
        self.duration = duration.unwrap_or(0);
    }

    pub(super) fn leased_at(&self, address: IpAddr) -> Option<SystemTime> {
        let record = self.records.get(&address).filter(|record| record.taken != 0)?;
        UNIX_EPOCH.checked_add(Duration::from_secs(record.taken))
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.duration)?;
        self.records.iter().try_for_each(|(address, Record { mac, expiry, taken })| {
            writeln!(f, "{address} {mac} {expiry} {taken}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "02:00:00:00:00:01,a,10.0.0.1\n02:00:00:00:00:01,tag:dhcpv6,a,[fd00::1]\n";
    const IPV6: &str = "1700 7 fd00::1 a 00:03\n";

    /// Updates the history as it comes back from its file. Returns both addresses' times.
    fn update(history: &mut History, leases: &str, host: &str, own: &[IpAddr]) -> [u64; 2] {
        *history = History::parse(&history.to_string(), None);
        history.update(leases, host, &Reassigned::default().after(HOST, host), own);
        let since_1970 = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap().as_secs();
        ["10.0.0.1", "fd00::1"]
            .map(|ip| history.leased_at(ip.parse().unwrap()).map_or(0, since_1970))
    }

    fn ipv4(expiry: u64) -> String {
        format!("{expiry} 02:00:00:00:00:01 10.0.0.1 a *\n")
    }

    #[test]
    fn a_time_outlasts_a_restart_with_another_lease_time_but_not_its_port() {
        let history = &mut History::parse("", Some(600));
        assert_eq!(update(history, &ipv4(0), HOST, &[]), [0, 0]);
        assert_eq!(update(history, &(ipv4(1600) + IPV6), HOST, &[]), [1000, 1100]);
        history.set_duration(Some(60));
        assert_eq!(update(history, &(ipv4(0) + IPV6), HOST, &[]), [1000, 1100]);
        assert_eq!(update(history, &ipv4(2120), HOST, &[]), [2000, 1100]);

        let reused = HOST.replace(":01,", ":02,");
        assert_eq!(update(history, &(ipv4(2120) + IPV6), &reused, &[]), [0, 0]);
    }

    #[test]
    fn a_lease_that_the_driver_asked_for_is_not_the_guests() {
        let history = &mut History::parse("", Some(600));
        assert_eq!(update(history, &ipv4(1600), HOST, &["10.0.0.1".parse().unwrap()]), [0, 0]);
        assert_eq!(update(history, &ipv4(1600), HOST, &[]), [0, 0]);
        assert_eq!(update(history, &ipv4(1605), HOST, &[]), [1005, 0]);
    }
}
