//! Every decision that the agent makes, with no I/O and no clock of its own.
//!
//! [`State`] takes in events and the results of jobs, and gives out the next jobs.

mod admin_state;
mod cache;
mod dhcp_port;
mod early_fetch;
mod findings;
mod inspect;
mod load;
mod network;
mod ports;
mod queue;
mod ready;
mod saving;
mod shared;
mod summary;
mod view;

use std::collections::{HashMap, HashSet};
use std::mem;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use agent_runtime::Periodic;
use net_support::Backoff;
use neutron_types::{NetworkId, PortId};
use tracing::{debug, info, warn};

use self::admin_state::AdminState;
use self::cache::Stamp;
pub(crate) use self::dhcp_port::{HostIdentity, PortChange};
use self::early_fetch::EarlyFetches;
pub(crate) use self::early_fetch::ExistingNetwork;
use self::findings::Findings;
use self::load::LoadTotals;
use self::network::NetworkState;
pub(crate) use self::network::{Step, StepResult};
pub(crate) use self::ports::{KnownPort, NetworkPorts};
#[cfg(test)]
pub(crate) use self::queue::BACKLOG_WINDOW;
use self::queue::{Priority, WorkQueue};
use self::ready::Batch;
pub(crate) use self::saving::Age;
use self::shared::Shared;
pub(crate) use self::summary::{Phase, Summary};
pub(crate) use self::view::{Depth, Reported, SavedNetwork, Seal, Service};
use crate::neutron::{Event, Listing, Load, ServerError};

/// How many early fetches run at a time. The limit leaves the server free for the sync.
const EARLY_FETCHES: usize = 4;

/// The options that set the agent's pace.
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
    AskAdminState(Stamp),
    Step(NetworkId, Step),
    Report(Batch),
}

#[derive(Debug)]
pub(crate) enum JobResult {
    Synced(Result<Listing, ServerError>),
    AdminState(Stamp, Result<Option<bool>, ServerError>),
    Stepped(NetworkId, Box<StepResult>),
    Reported(Batch, Result<(), ServerError>),
}

/// A sync that is under way: a call for the list of this host's networks.
struct RunningSync {
    started: Stamp,
    /// For each network that an event has named since the sync started: whether it is scheduled
    /// here.
    scheduled: HashMap<NetworkId, bool>,
    /// Whether the subscription has stayed up since the sync started.
    is_gap_free: bool,
    /// Whether this is a periodic comparison, so that any difference means a missed event.
    is_comparison: bool,
    time: Instant,
}

pub(crate) struct State {
    networks: HashMap<NetworkId, NetworkState>,
    /// Updated each time that a network leaves the queue. Every change to a network queues it.
    load: LoadTotals,
    queue: WorkQueue,
    shared: Shared,
    /// An unregistered agent is given an empty list, which would read as "remove everything".
    registered: bool,
    /// Set from a break in the subscription to the end of the next sync. Old events are replayed
    /// meanwhile, so no event is trusted about where a network is scheduled.
    catching_up: bool,
    /// Whether the subscription is down.
    is_interrupted: bool,
    /// Set if the agent has started from saved state.
    restored: Option<Age>,
    sync: Option<RunningSync>,
    sync_retry: Backoff,
    sync_throttle: Duration,
    next_sync: Option<Instant>,
    early_fetches: EarlyFetches,
    /// The networks that still hold up the first sync. `None` until the server has listed them.
    unsettled: Option<HashSet<NetworkId>>,
    sync_failure: Option<String>,
    comparison_interval: Duration,
    /// `None` before the first sync.
    next_comparison: Option<Periodic>,
    /// When the last sync started during which the subscription stayed up.
    in_sync_at: Option<Instant>,
    findings: Findings,
    admin_state: AdminState,
}

impl State {
    pub(crate) fn new(identity: HostIdentity, pacing: Pacing, found: &[ExistingNetwork]) -> Self {
        let shared = Shared::new(identity, pacing.resync_interval);
        let ids = found.iter().map(|it| it.network);
        let networks: HashMap<_, _> =
            ids.map(|id| (id, NetworkState::new(id, true, &shared))).collect();
        let mut load = LoadTotals::default();
        networks.iter().for_each(|(&id, network)| load.count(id, network.load()));
        Self {
            networks,
            load,
            queue: WorkQueue::new(pacing.parallel),
            sync_retry: shared.backoff(),
            shared,
            registered: false,
            catching_up: true,
            is_interrupted: false,
            restored: None,
            sync: None,
            sync_throttle: pacing.resync_throttle,
            next_sync: None,
            early_fetches: EarlyFetches::new(found),
            unsettled: None,
            sync_failure: None,
            comparison_interval: pacing.comparison_interval,
            next_comparison: None,
            in_sync_at: None,
            findings: Findings::default(),
            admin_state: AdminState::default(),
        }
    }

    pub(crate) fn load(&self) -> Load {
        self.load.total()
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
        self.queue.busy() == 0
    }

    pub(crate) fn handle(&mut self, event: Event, now: Instant) {
        let (shared, trusted) = (&mut self.shared, !self.catching_up);
        let id = match event {
            Event::Registered => return self.registered = true,
            Event::Interrupted => return self.is_interrupted = true,
            Event::DevicesDisturbed(ports) => return self.inspect(&ports),
            Event::AdminStateChanged(is_enabled) => {
                self.admin_state.learn(is_enabled, shared.clock.advance());
                return self.resync(&event);
            }
            Event::Resync | Event::Connected => return self.resync(&event),
            Event::NetworkChanged(id) | Event::PortChanged(id, _) => {
                self.networks.entry(id).or_insert_with(|| NetworkState::new(id, false, shared));
                id
            }
            Event::NetworkRemoved(id) | Event::SubnetDeleted(id) | Event::PortDeleted(id, _) => id,
        };
        self.findings.withdraw(id);
        if let Some(sync) = &mut self.sync {
            match event {
                Event::NetworkChanged(_) => drop(sync.scheduled.insert(id, true)),
                Event::NetworkRemoved(_) => drop(sync.scheduled.insert(id, false)),
                // The sync may yet bring the network, as it was before this event.
                _ => drop(
                    self.networks.entry(id).or_insert_with(|| NetworkState::new(id, false, shared)),
                ),
            }
        }

        let Some(network) = self.networks.get_mut(&id) else { return };
        match event {
            Event::NetworkChanged(_) => network.changed(trusted, shared),
            Event::NetworkRemoved(_) if trusted => network.unschedule(shared),
            Event::NetworkRemoved(_) => network.recheck_scheduling(shared),
            Event::SubnetDeleted(_) => network.subnets_changed(shared),
            Event::PortChanged(_, record) => network.port_changed(*record, now, shared),
            Event::PortDeleted(_, port) => network.port_deleted(port, now, shared),
            Event::DevicesDisturbed(_)
            | Event::AdminStateChanged(_)
            | Event::Interrupted
            | Event::Registered
            | Event::Resync
            | Event::Connected => {}
        }
        self.queue.request(id, Priority::Event);
    }

    fn inspect(&mut self, ports: &HashSet<PortId>) {
        for (id, network) in &mut self.networks {
            if network.serves_through(ports) {
                network.request_inspection();
                self.queue.request(*id, Priority::Backlog);
            }
        }
    }

    fn resync(&mut self, event: &Event) {
        self.shared.sync_needed = true;
        self.sync_retry.reset();
        if matches!(event, Event::Connected) {
            (self.catching_up, self.is_interrupted) = (true, false);
            if let Some(sync) = &mut self.sync {
                sync.is_gap_free = false;
            }
        }
    }

    pub(crate) fn next_job(&mut self, now: Instant) -> Option<Job> {
        if let Some(batch) = self.shared.ready.next_batch(now) {
            return Some(Job::Report(batch));
        }
        if mem::take(&mut self.admin_state.is_due) {
            return Some(Job::AskAdminState(self.shared.clock.advance()));
        }
        if self.sync_due(now) == Some(now) {
            let is_comparison = !mem::take(&mut self.shared.sync_needed);
            self.next_comparison = Some(Periodic::new(self.comparison_interval, now));
            self.next_sync = Some(now + self.sync_throttle);
            self.early_fetches.sync_started(now);
            self.admin_state.is_due = true;
            let started = self.shared.clock.advance();
            self.sync = Some(RunningSync {
                started,
                scheduled: HashMap::new(),
                is_gap_free: true,
                is_comparison,
                time: now,
            });
            return Some(Job::Sync);
        }
        while self.early_fetch_due(now) == Some(now)
            && let Some(id) = self.early_fetches.pop()
        {
            if let Some(network) = self.networks.get_mut(&id) {
                network.fetch_if_unknown();
                self.queue.request(id, Priority::Backlog);
            }
        }
        while let Some(id) = self.queue.begin(now) {
            if let Some(step) = self.next_step(id, now) {
                if step.is_on_host() {
                    self.queue.mark_in_driver(id);
                }
                return Some(Job::Step(id, step));
            }
            self.queue.end(id);
        }
        None
    }

    fn next_step(&mut self, id: NetworkId, now: Instant) -> Option<Step> {
        let network = self.networks.get_mut(&id)?;
        let needed_before = self.shared.sync_needed;
        let step = network.next_step(now, &mut self.shared);
        self.load.count(id, network.load());
        // A network that the running sync leaves unconfirmed asks for another sync afterwards.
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
            self.queue.request_at(id, time);
        }
        step
    }

    /// When [`next_job`](Self::next_job) should be asked again, if nothing else happens.
    pub(crate) fn wakes_at(&self, now: Instant) -> Option<Instant> {
        let times = [
            self.shared.ready.wakes_at(now),
            self.admin_state.is_due.then_some(now),
            self.sync_due(now),
            self.early_fetch_due(now),
            self.queue.wakes_at(now),
            self.findings.next_deadline(),
        ];
        times.into_iter().flatten().min()
    }

    fn early_fetch_due(&self, now: Instant) -> Option<Instant> {
        self.early_fetches
            .due()
            .filter(|_| self.queue.busy() < EARLY_FETCHES)
            .map(|due| due.max(now))
    }

    fn sync_due(&self, now: Instant) -> Option<Instant> {
        if !self.registered || self.sync.is_some() {
            return None;
        }
        let wanted = if self.shared.sync_needed { now } else { self.next_comparison?.due() };
        let waits = [self.next_sync, self.sync_retry.pending(now)];
        waits.into_iter().flatten().chain([now, wanted]).max()
    }

    /// The networks in which comparisons have found a missed change, since the last time.
    pub(crate) fn take_missed(&mut self, now: Instant) -> Vec<NetworkId> {
        self.findings.take_missed(now)
    }

    pub(crate) fn finished(&mut self, result: JobResult, now: Instant) {
        match result {
            JobResult::Synced(Ok(listed)) => self.synced(listed, now),
            JobResult::Synced(Err(error)) => {
                self.sync = None;
                self.shared.sync_needed = true;
                self.sync_failure = Some(error.to_string());
                let wait = self.sync_retry.failed(now);
                warn!("cannot fetch this host's networks: {error}; trying again in {wait:.1?}");
            }
            JobResult::AdminState(asked, Ok(Some(is))) => self.admin_state.learn(is, asked),
            JobResult::AdminState(_, Ok(None)) => {}
            JobResult::AdminState(_, Err(error)) => {
                debug!("cannot ask whether this agent is enabled: {error}");
            }
            JobResult::Stepped(id, result) => {
                if let Some(network) = self.networks.get_mut(&id) {
                    network.finished(*result, now, &mut self.shared);
                }
                let priority = self.queue.end(id);
                self.queue.request(id, priority);
            }
            JobResult::Reported(batch, Ok(())) => {
                self.shared.ready.delivered(batch, now);
                self.shared.is_unsaved = true;
            }
            JobResult::Reported(batch, Err(error)) => {
                let ports = batch.ports.len();
                let wait = self.shared.ready.failed(batch, now);
                warn!("cannot report {ports} ports ready: {error}; trying again in {wait:.1?}");
            }
        }
    }

    fn synced(&mut self, Listing { networks: listed, unreadable }: Listing, now: Instant) {
        let Some(RunningSync { started, scheduled, is_gap_free, is_comparison, time }) =
            self.sync.take()
        else {
            return;
        };
        self.sync_retry.reset();
        self.sync_failure = None;
        self.shared.is_unsaved = true;
        self.early_fetches = EarlyFetches::default();
        let distrusted = mem::replace(&mut self.catching_up, !is_gap_free);
        self.in_sync_at = is_gap_free.then_some(time).or(self.in_sync_at);
        let is_comparison = is_comparison && is_gap_free;
        let (shared, mut differing) = (&mut self.shared, Vec::new());

        let mut ids: HashSet<NetworkId> = listed.iter().map(|s| s.info.network.id).collect();
        ids.extend(&unreadable);
        if !is_comparison {
            info!("the server lists {} networks for this host", ids.len());
        }
        // The list may be older than an event that contradicts it. A live event wins. An event that
        // may be a replay proves nothing, so the server is asked again.
        let contradicted =
            |id: &NetworkId| scheduled.get(id).is_some_and(|is| *is != ids.contains(id));
        shared.sync_needed |= distrusted && scheduled.keys().any(contradicted);

        for (id, network) in &mut self.networks {
            if !ids.contains(id) && !contradicted(id) {
                differing.extend((is_comparison && network.is_in_service()).then_some(*id));
                network.unschedule(shared);
            }
            self.queue.request(*id, Priority::Backlog);
        }
        let listed = listed.into_iter().map(|s| (s.info.network.id, Some(s)));
        let listed = listed.chain(unreadable.into_iter().map(|id| (id, None)));
        for (id, snapshot) in listed.filter(|(id, _)| !contradicted(id)) {
            let network =
                self.networks.entry(id).or_insert_with(|| NetworkState::new(id, false, shared));
            match snapshot {
                Some(snapshot) if is_comparison => {
                    differing.extend(network.compared(snapshot, started, shared).then_some(id))
                }
                Some(snapshot) => network.listed(snapshot, started, time, shared),
                // A fetch of just this unreadable network will fail, and log why.
                None => network.changed(true, shared),
            }
            self.queue.request(id, Priority::Backlog);
        }
        differing.into_iter().for_each(|id| self.findings.add(id, now));
        self.unsettled.get_or_insert_with(|| self.networks.keys().copied().collect());
    }
}
