//! The task that reads the tracker and sets its limits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use agent_pipeline::conntrack::Counters;
use agent_pipeline::tables::int;
use agent_runtime::Causes;
use net_support::Gather;
use net_support::netlink::{self, conntrack_size};
use neutron_types::LocalVlan;
use ovs_lib::control::{self, Conntrack};
use ovs_lib::flow::FlowFilter;
use ovs_lib::openflow::{self, Connection};
use tokio::sync::{Notify, watch};
use tokio::time::MissedTickBehavior;
use tracing::warn;

use super::limits::{self, Edits, Reading};
use super::tally::Tally;
use crate::config::Settings;
use crate::host::Zones;
use crate::refusals::Refusals;

const INTERVAL: Duration = Duration::from_secs(1);
/// While the kernel's tracker has no limits, its size is read this often.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Control(#[from] control::Error),
    #[error(transparent)]
    Flows(#[from] openflow::Error),
    #[error(transparent)]
    Kernel(#[from] netlink::Error),
}

pub(super) struct Keeper {
    tracker: Conntrack,
    is_kernel: bool,
    /// Whether the last reading called for no limits.
    is_roomy: bool,
    /// The zones that may have a limit of ours, once an earlier process's have been looked for.
    claimed: Option<BTreeSet<LocalVlan>>,
    tallies: BTreeMap<LocalVlan, Tally>,
    crowded: watch::Sender<BTreeSet<LocalVlan>>,
    wake: Arc<Notify>,
    refusals: Refusals,
}

impl Keeper {
    pub(super) fn new(
        settings: &Settings,
        crowded: watch::Sender<BTreeSet<LocalVlan>>,
        wake: Arc<Notify>,
        refusals: Refusals,
    ) -> Self {
        let datapath = &settings.layout.datapath_type;
        Self {
            tracker: settings.control().conntrack(datapath),
            is_kernel: datapath == "system",
            is_roomy: false,
            claimed: None,
            tallies: BTreeMap::new(),
            crowded,
            wake,
            refusals,
        }
    }

    /// Runs until `wanted` is closed.
    pub(super) async fn run(
        mut self,
        mut wanted: watch::Receiver<Option<Zones>>,
        mut bridge: watch::Receiver<Option<Connection>>,
    ) {
        let mut ticks = tokio::time::interval(INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut is_needed, mut failure) = (false, None);
        loop {
            let is_tick = tokio::select! {
                changed = wanted.changed() => match changed {
                    Ok(()) => false,
                    Err(_) => break,
                },
                Ok(()) = bridge.changed() => false,
                () = until_filling(), if is_needed && self.is_roomy => false,
                _ = ticks.tick(), if is_needed => true,
            };
            let (zones, connection) = (wanted.borrow().clone(), bridge.borrow().clone());
            let Some((zones, connection)) = zones.zip(connection) else { continue };
            let outcome = self.tend(&zones, &connection, is_tick).await;
            is_needed = !zones.is_empty() || self.claimed.as_ref().is_some_and(|it| !it.is_empty());
            // The bridge's reconciler reports a switch that has gone.
            let error = outcome.err().filter(|_| !zones.is_empty() && !connection.is_closed());
            let cause = error.map(|error| Causes(&error).to_string());
            if let Some(cause) = cause.as_ref().filter(|_| cause != failure) {
                warn!("cannot share the connection tracker between networks: {cause}");
            }
            failure = cause;
        }
        if is_needed && let Err(error) = self.release().await {
            warn!("cannot lift the connection tracker's limits: {}", Causes(&error));
        }
    }

    async fn tend(
        &mut self,
        zones: &Zones,
        bridge: &Connection,
        is_tick: bool,
    ) -> Result<(), Error> {
        let reading = self.read(zones).await?;
        let applied = self.apply(reading.share(zones.keys().copied())).await;
        if applied.is_ok() {
            self.claimed = Some(zones.keys().copied().gather());
        }
        self.tallies.retain(|zone, _| zones.contains_key(zone));
        // A new zone's tally starts at once, or the first second of a flood would be missed.
        if is_tick || zones.len() > self.tallies.len() {
            self.count(zones, &reading, bridge, is_tick).await?;
        }
        applied
    }

    async fn release(&mut self) -> Result<(), Error> {
        let reading = self.read(&Zones::new()).await?;
        let edits = reading.release(&self.crowded.borrow());
        self.apply(edits).await
    }

    async fn read(&mut self, zones: &Zones) -> Result<Reading, Error> {
        let claimed = match &mut self.claimed {
            Some(claimed) => claimed,
            None => self.claimed.insert(match self.tracker.all_limits().await {
                Ok(all) => limits::twinned(&all).gather(),
                // The kernel has more than it can list, so each must be asked for.
                Err(control::Error::Refused { .. }) => {
                    (1..4095).filter_map(LocalVlan::new).gather()
                }
                Err(error) => return Err(error.into()),
            }),
        };
        claimed.extend(zones.keys());
        if claimed.is_empty() {
            return Ok(Reading::default());
        }
        let asked: Vec<_> = claimed.iter().copied().flat_map(limits::pair).collect();
        let limits = self.tracker.limits(&asked).await?;
        let (capacity, total) = match self.is_kernel {
            true => conntrack_size()?,
            false => (self.tracker.capacity().await?, self.tracker.count().await?),
        };
        let mut reading = Reading { capacity, total, limits, ..Reading::default() };
        reading.is_roomy = self.is_kernel && limits::is_roomy(capacity, total, reading.has_ours());
        self.is_roomy = reading.is_roomy;
        if !reading.is_roomy
            && zones.keys().any(|&zone| reading.is_unlimited(zone))
            && let Ok(all) = self.tracker.all_limits().await
        {
            let zeroed = all.zones.into_iter().filter(|(_, zone)| zone.limit == 0);
            reading.zeroed = zeroed.map(|(zone, _)| zone).gather();
        }
        Ok(reading)
    }

    async fn apply(&self, edits: Edits) -> Result<(), Error> {
        self.tracker.delete_limits(&edits.delete).await?;
        Ok(self.tracker.set_limits(&edits.set).await?)
    }

    async fn count(
        &mut self,
        zones: &Zones,
        reading: &Reading,
        bridge: &Connection,
        is_tick: bool,
    ) -> Result<(), Error> {
        let mut flows = Vec::new();
        for table in [int::NEW_CONNECTION, int::RECORDED] {
            flows.extend(bridge.dump_flow_stats(&FlowFilter::all().table(table)).await?);
        }
        let counters = Counters::by_zone(flows.iter().map(|it| (&it.flow.key, it.packets)));
        for (&zone, &network) in zones {
            // A tally tells the time by its readings.
            if !is_tick && self.tallies.contains_key(&zone) {
                continue;
            }
            let counters = counters.get(&zone).copied().unwrap_or_default();
            let refused =
                self.tallies.entry(zone).or_default().update(reading.zone(zone), counters);
            self.refusals.record(network, refused);
        }
        let crowded = self.tallies.iter().filter(|(_, tally)| tally.is_crowded);
        let crowded: BTreeSet<_> = crowded.map(|(&zone, _)| zone).gather();
        if self.crowded.send_replace(crowded.clone()) != crowded {
            self.wake.notify_one();
        }
        Ok(())
    }
}

async fn until_filling() {
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        if conntrack_size().is_ok_and(|(capacity, total)| !limits::is_roomy(capacity, total, false))
        {
            return;
        }
    }
}
