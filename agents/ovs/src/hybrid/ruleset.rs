//! Keeps the agent's nftables rules in step with its ports and with the connection tracker.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use agent_pipeline::firewall::iptables::{Credits, Usage};
use net_support::Gather;
use net_support::netlink::conntrack_size;
use neutron_types::LocalVlan;
use tracing::warn;

use super::chains::{self, LEASE, Ports, Reporting, opened_counter, refused_counter};
use super::conntrack;
use super::netlink::Netlink;
use super::nftables::{self, Batch};

const RENEWAL: Duration = Duration::from_secs(LEASE.as_secs() / 4);

#[derive(Debug, Default)]
pub(super) struct Ruleset {
    pub(super) ports: Ports,
    pub(super) permitted_ethertypes: BTreeSet<u16>,
    /// The most entries to share out, if that is less than the tracker's size.
    pub(super) capacity: Option<u64>,
    /// New connections that were refused, and have not been reported.
    pub(super) refused: BTreeMap<LocalVlan, u64>,
    /// The commits that iptables has made for the agent since `generation`.
    pub(super) iptables_commits: u32,
    /// `None` during an exchange, so that a cancelled exchange leaves no unread reply behind.
    netlink: Option<Netlink>,
    credits: Credits,
    reporting: Reporting,
    /// Whether the kernel has refused the rules that count and report drops.
    is_silent: bool,
    written: Option<(Ports, Instant)>,
    was_refused: bool,
    /// The kernel's count of commits when it was last read, plus this ruleset's commits since.
    generation: Option<u32>,
}

impl Ruleset {
    /// Whether the ports have changed since the rules were last written.
    pub(super) fn is_behind(&self) -> bool {
        self.written.as_ref().is_none_or(|(ports, _)| *ports != self.ports)
    }

    /// Makes the next [`tend`](Self::tend) write every rule.
    pub(super) fn invalidate(&mut self) {
        self.written = None;
    }

    pub(super) fn set_reporting(&mut self, reporting: Reporting) {
        if self.reporting != reporting {
            self.reporting = reporting;
            self.invalidate();
        }
    }

    /// Reads the counters, and writes the rules if they are out of date.
    pub(super) async fn tend(&mut self) -> io::Result<()> {
        let mut netlink = self.netlink.take().map_or_else(Netlink::open, Ok)?;
        let networks: BTreeSet<_> = self.ports.values().flatten().map(|&(vlan, _)| vlan).gather();
        let (mut usage, mut counters) = self.read(&mut netlink, &networks).await?;
        if self.credits.needs_count(usage, Instant::now()) {
            let (zones, mut held) = (conntrack::count_by_zone().await?, BTreeMap::new());
            for &(vlan, zone) in self.ports.values().flatten().gather::<BTreeSet<_>>() {
                *held.entry(vlan).or_default() += zones.get(&zone).unwrap_or(&0);
            }
            self.credits.count(&held, usage, Instant::now());
            // Counting takes long enough for a flood to change everything.
            (usage, counters) = self.read(&mut netlink, &networks).await?;
        }

        let is_due = |(_, at): &(_, Instant)| !self.ports.is_empty() && at.elapsed() >= RENEWAL;
        if self.is_behind()
            || self.written.as_ref().is_some_and(is_due)
            || (!networks.is_empty() && (counters.is_empty() || self.credits.is_stale(usage)))
        {
            // Whatever made the kernel refuse the last batch may be in the tables.
            let starts_afresh = self.ports.is_empty() || self.was_refused;
            (self.written, self.was_refused) = (None, true);
            let grant = (!self.ports.is_empty()).then(|| self.credits.grant(usage));
            let batch = |reporting| {
                let mut batch = Batch::default();
                if starts_afresh {
                    chains::remove(&mut batch);
                }
                if let Some(grant) = grant {
                    let kept = counters.keys().filter(|_| !starts_afresh).map(String::as_str);
                    let (ports, types) = (&self.ports, &self.permitted_ethertypes);
                    chains::write(&mut batch, ports, types, grant, kept.gather(), reporting);
                }
                batch
            };
            let reporting = (!self.is_silent).then_some(&self.reporting);
            if let Err(error) = batch(reporting).commit(&mut netlink).await {
                netlink = Netlink::open()?;
                batch(None).commit(&mut netlink).await?;
                if !std::mem::replace(&mut self.is_silent, true) {
                    warn!(
                        "frames that are dropped for their type are not counted or logged: {error}"
                    );
                }
            }
            (self.written, self.was_refused) = (Some((self.ports.clone(), Instant::now())), false);
            self.generation = self.generation.map(|count| count.wrapping_add(1));
        }
        self.netlink = Some(netlink);
        Ok(())
    }

    /// Whether another program has changed any nftables rule since the last call.
    pub(super) async fn others_have_written(&mut self) -> io::Result<bool> {
        let mut netlink = self.netlink.take().map_or_else(Netlink::open, Ok)?;
        let now = nftables::generation(&mut netlink).await?;
        self.netlink = Some(netlink);
        // The older iptables makes no commit that nftables counts.
        let own = [0, std::mem::take(&mut self.iptables_commits)];
        Ok(self.generation.replace(now).is_some_and(|then| !own.contains(&now.wrapping_sub(then))))
    }

    async fn read(
        &mut self,
        netlink: &mut Netlink,
        networks: &BTreeSet<LocalVlan>,
    ) -> io::Result<(Usage, BTreeMap<String, u64>)> {
        let counters = nftables::take_counters(netlink).await?;
        let each = |name: fn(LocalVlan) -> String| -> BTreeMap<_, _> {
            let count =
                |&vlan| Some((vlan, *counters.get(&name(vlan)).filter(|count| **count > 0)?));
            networks.iter().filter_map(count).gather()
        };
        for (vlan, count) in each(refused_counter) {
            *self.refused.entry(vlan).or_default() += count;
        }
        // Without a filtered port, the tracker's module may not be loaded.
        let usage = if networks.is_empty() { Usage { max: 0, tracked: 0 } } else { self.usage()? };
        self.credits.update(networks, &each(opened_counter), usage);
        Ok((usage, counters))
    }

    fn usage(&self) -> io::Result<Usage> {
        let (size, tracked) = conntrack_size().map_err(|error| error.cause)?;
        // A size of 0 is no limit.
        let size = Some(u64::from(size)).filter(|&size| size > 0);
        let max = size.into_iter().chain(self.capacity).min().unwrap_or(u32::MAX.into());
        Ok(Usage { max, tracked: tracked.into() })
    }
}
