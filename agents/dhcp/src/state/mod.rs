//! Every decision that the agent makes, with no I/O and no clock of its own.
//!
//! [`State`] takes in events and the results of jobs, and gives out the next jobs.

mod cache;
mod census;
mod dhcp_port;
mod network;
mod ready;
mod retry;
mod summary;
mod turns;
mod visits;

use std::collections::{HashMap, HashSet};
use std::mem;
use std::num::NonZeroUsize;
use std::time::Duration;

use agent_runtime::Periodic;
use neutron_types::{NetworkId, PortId};
use tokio::time::Instant;
use tracing::{info, warn};

use self::cache::{Stamp, Tombstones};
use self::census::Census;
pub(crate) use self::dhcp_port::{Identity, PortChange};
use self::network::NetworkState;
pub(crate) use self::network::{Step, StepResult};
use self::ready::{Batch, ReadyQueue};
use self::retry::Retry;
pub(crate) use self::summary::{Phase, Summary};
#[cfg(test)]
pub(crate) use self::turns::BACKLOG_WINDOW;
use self::turns::{Priority, Turns};
pub(crate) use self::visits::Found;
use self::visits::Visits;
use crate::neutron::{Event, Listing, Load, ServerError};

/// How many networks are visited at a time, so as to leave the server free for the sync.
const EARLY_VISITS: usize = 4;

/// What the operator decides about pace.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pacing {
    /// The first wait after a failure.
    pub(crate) resync_interval: Duration,
    /// The least time between the starts of two syncs.
    pub(crate) resync_throttle: Duration,
    /// The most time between the starts of two syncs.
    pub(crate) comparison_interval: Duration,
    /// How many networks are worked on at once.
    pub(crate) parallel: Option<NonZeroUsize>,
}

#[derive(Debug)]
pub(crate) enum Job {
    Sync,
    Step(NetworkId, Step),
    Report(Batch),
}

#[derive(Debug)]
pub(crate) enum JobResult {
    Synced(Result<Listing, ServerError>),
    Stepped(NetworkId, Box<StepResult>),
    Reported(Batch, Result<(), ServerError>),
}

/// What all networks share.
struct Shared {
    identity: Identity,
    resync_interval: Duration,
    clock: Stamp,
    deleted: Tombstones,
    ready: ReadyQueue,
    sync_needed: bool,
}

/// A call for the list of this host's networks, which is under way.
struct RunningSync {
    started: Stamp,
    /// What events have said since it started: whether each network is scheduled here.
    news: HashMap<NetworkId, bool>,
    /// Whether there has been no gap in events since it started.
    unbroken: bool,
    /// Whether only time called for it, so that whatever it changes had been missed.
    is_comparison: bool,
    time: Instant,
}

pub(crate) struct State {
    networks: HashMap<NetworkId, NetworkState>,
    /// Each network as of its last turn. Whatever changes a network asks for one.
    census: Census,
    turns: Turns,
    shared: Shared,
    /// An unregistered agent is given an empty list, which would read as "remove everything".
    registered: bool,
    /// From a gap in events to the end of the next sync. Old events are replayed then, so
    /// none is believed about where a network is scheduled.
    catching_up: bool,
    sync: Option<RunningSync>,
    sync_retry: Retry,
    sync_throttle: Duration,
    next_sync: Option<Instant>,
    visits: Visits,
    /// The networks that the first sync has yet to settle, once it has its list.
    unsettled: Option<HashSet<NetworkId>>,
    sync_failure: Option<String>,
    comparison_interval: Duration,
    /// There is none before the first sync.
    next_comparison: Option<Periodic>,
    /// When the last sync began that saw no gap.
    in_step: Option<Instant>,
    missed: u64,
}

impl State {
    pub(crate) fn new(identity: Identity, pacing: Pacing, found: &[Found]) -> Self {
        let ids = found.iter().map(|it| it.network);
        let networks: HashMap<_, _> = ids.map(|id| (id, NetworkState::new(id, true))).collect();
        let mut census = Census::default();
        networks.iter().for_each(|(&id, network)| census.count(id, network.load()));
        Self {
            networks,
            census,
            turns: Turns::new(pacing.parallel),
            shared: Shared {
                identity,
                resync_interval: pacing.resync_interval,
                clock: Stamp::default(),
                deleted: Tombstones::default(),
                ready: ReadyQueue::default(),
                sync_needed: false,
            },
            registered: false,
            catching_up: true,
            sync: None,
            sync_retry: Retry::default(),
            sync_throttle: pacing.resync_throttle,
            next_sync: None,
            visits: Visits::new(found),
            unsettled: None,
            sync_failure: None,
            comparison_interval: pacing.comparison_interval,
            next_comparison: None,
            in_step: None,
            missed: 0,
        }
    }

    pub(crate) fn load(&self) -> Load {
        self.census.total()
    }

    pub(crate) fn failing_networks(&self) -> usize {
        self.networks.values().filter(|network| network.is_failing()).count()
    }

    /// Whether the list of networks is still to come.
    pub(crate) fn is_syncing(&self) -> bool {
        self.catching_up
            || self.shared.sync_needed
            || self.sync.as_ref().is_some_and(|it| !it.is_comparison)
    }

    /// Whether every network has been served, or has failed and waits for its retry.
    pub(crate) fn is_idle(&self) -> bool {
        self.turns.busy() == 0
    }

    pub(crate) fn handle(&mut self, event: Event, now: Instant) {
        let (shared, trusted) = (&mut self.shared, !self.catching_up);
        let id = match event {
            Event::Registered => return self.registered = true,
            Event::DevicesDisturbed(ports) => return self.inspect(&ports),
            Event::Resync | Event::Connected => return self.resync(&event),
            Event::NetworkChanged(id) | Event::PortChanged(id, _) => {
                self.networks.entry(id).or_insert_with(|| NetworkState::new(id, false));
                id
            }
            Event::NetworkRemoved(id) | Event::SubnetDeleted(id) | Event::PortDeleted(id, _) => id,
        };
        if let Some(sync) = &mut self.sync {
            match event {
                Event::NetworkChanged(_) => drop(sync.news.insert(id, true)),
                Event::NetworkRemoved(_) => drop(sync.news.insert(id, false)),
                // The sync may yet bring the network, as it was before this event.
                _ => drop(self.networks.entry(id).or_insert_with(|| NetworkState::new(id, false))),
            }
        }

        let Some(network) = self.networks.get_mut(&id) else { return };
        match event {
            Event::NetworkChanged(_) => network.changed(trusted, shared),
            Event::NetworkRemoved(_) if trusted => network.unschedule(shared),
            Event::NetworkRemoved(_) => network.doubt(shared),
            Event::SubnetDeleted(_) => network.subnets_changed(shared),
            Event::PortChanged(_, record) => network.port_changed(*record, now, shared),
            Event::PortDeleted(_, port) => network.port_deleted(port, now, shared),
            Event::DevicesDisturbed(_) | Event::Registered | Event::Resync | Event::Connected => {}
        }
        self.turns.request(id, Priority::Event);
    }

    fn inspect(&mut self, ports: &HashSet<PortId>) {
        for (id, network) in &mut self.networks {
            if network.serves_through(ports) {
                network.suspect_host();
                self.turns.request(*id, Priority::Backlog);
            }
        }
    }

    fn resync(&mut self, event: &Event) {
        self.shared.sync_needed = true;
        self.sync_retry.reset();
        if matches!(event, Event::Connected) {
            self.catching_up = true;
            if let Some(sync) = &mut self.sync {
                sync.unbroken = false;
            }
        }
    }

    pub(crate) fn next_job(&mut self, now: Instant) -> Option<Job> {
        if let Some(batch) = self.shared.ready.next_batch(now) {
            return Some(Job::Report(batch));
        }
        if self.sync_due(now) == Some(now) {
            let is_comparison = !mem::take(&mut self.shared.sync_needed);
            self.next_comparison = Some(Periodic::new(self.comparison_interval, now.into_std()));
            self.next_sync = Some(now + self.sync_throttle);
            self.visits.sync_started(now);
            let started = self.shared.clock.advance();
            self.sync = Some(RunningSync {
                started,
                news: HashMap::new(),
                unbroken: true,
                is_comparison,
                time: now,
            });
            return Some(Job::Sync);
        }
        while self.visit_due(now) == Some(now)
            && let Some(id) = self.visits.pop()
        {
            if let Some(network) = self.networks.get_mut(&id) {
                network.fetch_if_unknown();
                self.turns.request(id, Priority::Backlog);
            }
        }
        while let Some(id) = self.turns.begin(now) {
            if let Some(step) = self.next_step(id, now) {
                if step.is_on_host() {
                    self.turns.spend_on_host(id);
                }
                return Some(Job::Step(id, step));
            }
            self.turns.end(id);
        }
        None
    }

    fn next_step(&mut self, id: NetworkId, now: Instant) -> Option<Step> {
        let network = self.networks.get_mut(&id)?;
        let needed_before = self.shared.sync_needed;
        let step = network.next_step(now, &mut self.shared);
        self.census.count(id, network.load());
        // A network in doubt asks again after the running sync, if that leaves it in doubt.
        if self.sync.is_some() {
            self.shared.sync_needed = needed_before;
        }
        if let Some(unsettled) = &mut self.unsettled
            && step.is_none()
            && (network.is_gone() || network.is_settled(now))
        {
            unsettled.remove(&id);
        }
        if step.is_none() && network.is_gone() {
            self.networks.remove(&id);
        } else if let (None, Some(time)) = (&step, network.wakes_at(now)) {
            self.turns.request_at(id, time);
        }
        step
    }

    /// When [`next_job`](Self::next_job) should be asked again, if nothing else happens.
    pub(crate) fn wakes_at(&self, now: Instant) -> Option<Instant> {
        let times = [
            self.shared.ready.wakes_at(now),
            self.sync_due(now),
            self.visit_due(now),
            self.turns.wakes_at(now),
        ];
        times.into_iter().flatten().min()
    }

    fn visit_due(&self, now: Instant) -> Option<Instant> {
        self.visits.due().filter(|_| self.turns.busy() < EARLY_VISITS).map(|due| due.max(now))
    }

    fn sync_due(&self, now: Instant) -> Option<Instant> {
        if !self.registered || self.sync.is_some() {
            return None;
        }
        let wanted = if self.shared.sync_needed { now } else { self.next_comparison?.due().into() };
        let waits = [self.next_sync, self.sync_retry.waits_until(now)];
        waits.into_iter().flatten().chain([now, wanted]).max()
    }

    /// In how many networks comparisons have found a missed change, since the last time.
    pub(crate) fn take_missed(&mut self) -> u64 {
        mem::take(&mut self.missed)
    }

    pub(crate) fn finished(&mut self, result: JobResult, now: Instant) {
        match result {
            JobResult::Synced(Ok(listed)) => self.synced(listed),
            JobResult::Synced(Err(error)) => {
                self.sync = None;
                self.shared.sync_needed = true;
                self.sync_failure = Some(error.to_string());
                let wait = self.sync_retry.failed(now, self.shared.resync_interval);
                warn!("cannot fetch this host's networks: {error}; trying again in {wait:?}");
            }
            JobResult::Stepped(id, result) => {
                if let Some(network) = self.networks.get_mut(&id) {
                    network.finished(*result, now, &mut self.shared);
                }
                let priority = self.turns.end(id);
                self.turns.request(id, priority);
            }
            JobResult::Reported(batch, Ok(())) => self.shared.ready.delivered(batch, now),
            JobResult::Reported(batch, Err(error)) => {
                let ports = batch.ports.len();
                let wait = self.shared.ready.failed(batch, now);
                warn!("cannot report {ports} ports ready: {error}; trying again in {wait:?}");
            }
        }
    }

    fn synced(&mut self, Listing { networks: listed, unreadable }: Listing) {
        let Some(RunningSync { started, news, unbroken, is_comparison, time }) = self.sync.take()
        else {
            return;
        };
        self.sync_retry.reset();
        self.sync_failure = None;
        self.visits = Visits::default();
        let distrusted = mem::replace(&mut self.catching_up, !unbroken);
        self.in_step = unbroken.then_some(time).or(self.in_step);
        let is_comparison = is_comparison && unbroken;
        let (shared, mut missed) = (&mut self.shared, Vec::new());

        let mut ids: HashSet<NetworkId> = listed.iter().map(|s| s.layout.network.id).collect();
        ids.extend(&unreadable);
        if !is_comparison {
            info!("the server lists {} networks for this host", ids.len());
        }
        // The list may be older than an event that contradicts it. A live event is believed.
        // One that may be a replay settles nothing, so the server is asked again.
        let contradicted = |id: &NetworkId| news.get(id).is_some_and(|is| *is != ids.contains(id));
        shared.sync_needed |= distrusted && news.keys().any(contradicted);

        for (id, network) in &mut self.networks {
            if !ids.contains(id) && !contradicted(id) {
                missed.extend((is_comparison && network.is_in_service()).then_some(*id));
                network.unschedule(shared);
            }
            self.turns.request(*id, Priority::Backlog);
        }
        let listed = listed.into_iter().map(|s| (s.layout.network.id, Some(s)));
        let listed = listed.chain(unreadable.into_iter().map(|id| (id, None)));
        for (id, snapshot) in listed.filter(|(id, _)| !contradicted(id)) {
            let network = self.networks.entry(id).or_insert_with(|| NetworkState::new(id, false));
            match snapshot {
                Some(snapshot) if is_comparison => {
                    missed.extend(network.compared(snapshot, started, shared).then_some(id))
                }
                Some(snapshot) => network.listed(snapshot, started, shared),
                // Its own fetch will fail alone, and say why.
                None => network.changed(true, shared),
            }
            self.turns.request(id, Priority::Backlog);
        }
        missed.iter().for_each(|id| warn!("a comparison found a missed change to network {id}"));
        self.missed += missed.len() as u64;
        self.unsettled.get_or_insert_with(|| self.networks.keys().copied().collect());
    }
}
