//! How many more connections each network may open.
//!
//! The kernel's own limit, `connlimit`, walks all the connections that it counts for each new one.
//! A token bucket costs the same however many there are, so each network gets one, which holds what
//! it may still open. Connections that end put nothing back, so the buckets are set anew from time
//! to time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use neutron_types::LocalVlan;

/// A network may hold this many times what is spare. Alone, it gets 91% of the tracker.
const WEIGHT: u64 = 16;
/// One part in this many is never spare. Each greedy network takes most of what the last one left,
/// so without it a few would leave nothing.
const RESERVED_PART: u64 = 32;
/// Counting reads the whole tracker, so a network that stays short of room waits this long for it.
const COUNT_INTERVAL: Duration = Duration::from_secs(5);

/// The state of the connection tracker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// `nf_conntrack_max`.
    pub max: u64,
    /// `nf_conntrack_count`.
    pub tracked: u64,
}

impl Usage {
    fn free(self) -> u64 {
        self.max.saturating_sub(self.tracked)
    }

    fn spare(self) -> u64 {
        self.free().saturating_sub(self.max / RESERVED_PART)
    }

    /// What a network that holds `held` may add, before it has [`WEIGHT`] times what is then spare.
    fn share(self, held: u64) -> u64 {
        (WEIGHT * self.spare()).saturating_sub(held) / (WEIGHT + 1)
    }

    /// What is left of its part of the reserve. One part is kept for a network that is yet to come.
    fn reserve(self, held: u64, networks: usize) -> u64 {
        let part = self.max / RESERVED_PART / (networks as u64 + 1);
        part.saturating_sub(held).min(self.free() / 2)
    }

    fn credit(self, held: u64, networks: usize) -> u64 {
        self.share(held).max(self.reserve(held, networks))
    }
}

/// The sizes of the buckets. A new connection needs its network's credit, and then either that
/// network's reserve or the pool. So not even all networks at once can take all that is free.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// Each network's credit.
    pub credits: BTreeMap<LocalVlan, u64>,
    /// What each network has to itself.
    pub reserves: BTreeMap<LocalVlan, u64>,
    /// What they all share.
    pub pool: u64,
    /// What holds instead once the buckets are no longer set anew.
    pub standing: Standing,
}

/// Rates that need no count of what each network holds. They keep room in the tracker as long as
/// entries last at most two minutes, as those of a flood and of closed connections do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Standing {
    /// What each network has to itself.
    pub reserve: Allowance,
    /// What each may draw from the pool beyond that.
    pub credit: Allowance,
    /// What they all share.
    pub pool: Allowance,
}

/// A rate of new connections.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Allowance {
    /// How many may come at once.
    pub burst: u64,
    /// How many more may come in each minute.
    pub per_minute: u64,
}

impl Allowance {
    /// A bucket that refills in two minutes, which is how long the tracker keeps a closed TCP
    /// connection. So a busy network keeps working while the agent restarts.
    pub fn of(size: u64) -> Self {
        Self { burst: size, per_minute: size.div_ceil(2) }
    }
}

impl Standing {
    fn of(max: u64, networks: usize) -> Self {
        Self {
            reserve: Allowance::of(max / RESERVED_PART / (networks as u64 + 1)),
            credit: Allowance { burst: max / 32, per_minute: max * 3 / 8 },
            pool: Allowance { burst: max / 16, per_minute: max * 7 / 16 },
        }
    }
}

#[derive(Debug)]
struct Account {
    /// No fewer than the connections that it has.
    held: u64,
    /// What it has opened since the last grant.
    spent: u64,
    /// Whether it was short of room even when `held` was exact.
    was_short: bool,
}

impl Account {
    fn is_short(&self, usage: Usage, networks: usize) -> bool {
        usage.credit(self.held, networks) < usage.credit(0, networks) / 2
    }
}

/// Every network's account.
#[derive(Debug, Default)]
pub struct Credits {
    accounts: BTreeMap<LocalVlan, Account>,
    granted: Grant,
    counted_at: Option<Instant>,
}

impl Credits {
    /// Takes in which networks there are, and what each has `opened` since the last call.
    pub fn update(
        &mut self,
        networks: &BTreeSet<LocalVlan>,
        opened: &BTreeMap<LocalVlan, u64>,
        usage: Usage,
    ) {
        self.accounts.retain(|vlan, _| networks.contains(vlan));
        for &vlan in networks {
            let unknown = Account { held: u64::MAX, spent: 0, was_short: false };
            let account = self.accounts.entry(vlan).or_insert(unknown);
            let opened = opened.get(&vlan).copied().unwrap_or_default();
            account.held = account.held.saturating_add(opened).min(usage.tracked);
            account.spent = account.spent.saturating_add(opened);
        }
    }

    /// Whether some network may have much more room than it seems to.
    pub fn needs_count(&self, usage: Usage, now: Instant) -> bool {
        let is_due = self.counted_at.is_none_or(|then| now >= then + COUNT_INTERVAL);
        let (networks, mut accounts) = (self.accounts.len(), self.accounts.values());
        accounts.any(|account| account.is_short(usage, networks) && (is_due || !account.was_short))
    }

    /// Takes in how many connections each network was found to hold.
    pub fn count(&mut self, held: &BTreeMap<LocalVlan, u64>, usage: Usage, now: Instant) {
        self.counted_at = Some(now);
        let networks = self.accounts.len();
        for (vlan, account) in &mut self.accounts {
            account.held = held.get(vlan).copied().unwrap_or_default();
            account.was_short = account.is_short(usage, networks);
        }
    }

    /// Whether a bucket may hold much more, or much less, than it should.
    pub fn is_stale(&self, usage: Usage) -> bool {
        let differs = |granted: u64, spent: u64, wanted: u64| {
            granted > wanted + usage.spare() / 32
                || granted.saturating_sub(spent) < wanted - wanted / 4
        };
        let spent =
            self.accounts.values().map(|account| account.spent).fold(0, u64::saturating_add);
        differs(self.granted.pool, spent, usage.share(0))
            || self.accounts.iter().any(|(vlan, account)| {
                let granted = self.granted.credits.get(vlan).copied().unwrap_or_default();
                differs(granted, account.spent, usage.credit(account.held, self.accounts.len()))
            })
    }

    /// The buckets as they should now be. The caller sets them so.
    pub fn grant(&mut self, usage: Usage) -> &Grant {
        let networks = self.accounts.len();
        let standing = Standing::of(usage.max, networks);
        self.granted = Grant { pool: usage.share(0), standing, ..Grant::default() };
        for (&vlan, account) in &mut self.accounts {
            account.spent = 0;
            self.granted.credits.insert(vlan, usage.credit(account.held, networks));
            self.granted.reserves.insert(vlan, usage.reserve(account.held, networks));
        }
        &self.granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX: u64 = 108_800;

    #[test]
    fn standing_rates_fill_no_tracker_in_two_minutes_and_leave_room_beside_a_flood() {
        let most = |rate: Allowance| rate.burst + 2 * rate.per_minute;
        for networks in [1, 2, 50, 1000] {
            let Standing { reserve, credit, pool } = Standing::of(MAX, networks);
            // A reserve's rate is rounded up, by one connection at most.
            assert!(most(pool) + networks as u64 * (most(reserve) - 1) <= MAX);
            assert!(most(pool) - most(credit) >= MAX / 8 && reserve.burst > 0);
        }
    }

    /// A tracker with buckets, and an agent that looks at it once a second.
    struct Host {
        credits: Credits,
        held: Vec<u64>,
        left: Grant,
        opened: BTreeMap<LocalVlan, u64>,
        now: Instant,
        counts: u32,
        grants: u32,
    }

    fn vlan(network: usize) -> LocalVlan {
        LocalVlan::new(network as u16 + 1).unwrap()
    }

    impl Host {
        fn new(networks: usize) -> Self {
            let (credits, left, opened) = Default::default();
            let (held, now) = (vec![0; networks], Instant::now());
            let mut host = Self { credits, held, left, opened, now, counts: 0, grants: 0 };
            host.tick();
            host
        }

        fn tick(&mut self) {
            self.now += Duration::from_secs(1);
            let usage = Usage { max: MAX, tracked: self.held.iter().sum() };
            let held: BTreeMap<_, _> = (0..).map(vlan).zip(self.held.clone()).collect();
            let networks = held.keys().copied().collect();
            self.credits.update(&networks, &std::mem::take(&mut self.opened), usage);
            if self.credits.needs_count(usage, self.now) {
                self.credits.count(&held, usage, self.now);
                self.counts += 1;
            }
            if self.credits.is_stale(usage) {
                self.left = self.credits.grant(usage).clone();
                self.grants += 1;
            }
        }

        /// Returns how many were admitted.
        fn open(&mut self, network: usize, count: u64) -> u64 {
            let credit = self.left.credits.get_mut(&vlan(network)).unwrap();
            let charged = count.min(*credit);
            let reserve = self.left.reserves.get_mut(&vlan(network)).unwrap();
            let own = charged.min(*reserve);
            let pooled = (charged - own).min(self.left.pool);
            (*credit, *reserve) = (*credit - charged, *reserve - own);
            self.left.pool -= pooled;
            let admitted = own + pooled;
            *self.opened.entry(vlan(network)).or_default() += charged;
            self.held[network] += admitted;
            admitted
        }
    }

    #[test]
    fn a_network_gets_nine_tenths_at_once_and_leaves_the_rest() {
        let mut host = Host::new(3);
        assert_eq!(host.open(0, u64::MAX), 99_200);
        for _ in 0..20 {
            host.tick();
            assert_eq!([host.open(0, 1), host.open(1, 100)], [0, 100]);
        }
        host.held[0] = 0;
        host.tick();
        assert!(host.open(0, u64::MAX) > 96_000);
    }

    #[test]
    fn many_networks_at_once_leave_room_for_another() {
        let mut host = Host::new(11);
        for _ in 0..20 {
            for network in 0..10 {
                host.open(network, u64::MAX);
            }
            host.tick();
        }
        assert_eq!(host.open(10, 250), 250);
        assert!(host.held.iter().sum::<u64>() < MAX);
    }

    #[test]
    fn connections_that_come_and_go_are_never_refused_and_seldom_counted() {
        for (steady, most_counts) in [(1_000, 0), (85_000, 40)] {
            let mut host = Host::new(2);
            host.open(0, steady);
            for _ in 0..100 {
                host.tick();
                assert_eq!([0, 1].map(|network| host.open(network, 1_000)), [1_000; 2]);
                host.held = vec![steady, 0];
            }
            assert!(host.counts <= most_counts, "{} counts", host.counts);
        }
    }

    #[test]
    fn an_idle_host_is_left_alone() {
        let mut host = Host::new(2);
        (0..100).for_each(|_| host.tick());
        assert_eq!((host.counts, host.grants), (0, 1));
    }
}
