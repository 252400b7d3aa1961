//! One network: what is known about it, and the next thing to do for it.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::mem;
use std::time::Duration;

use dhcp_driver::{Network, Outcome, Port, Server};
use neutron_types::{NetworkId, PortId, SegmentationId, SubnetId};
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::cache::{Cache, Stamp};
use super::dhcp_port::{PortChange, Post, is_in, posts};
use super::retry::Retry;
use super::{Phase, Shared, Summary};
use crate::neutron::{Load, PortRecord, ServerError, Snapshot};

/// One call to the server or the driver.
#[derive(Debug)]
pub(crate) enum Step {
    Fetch(Stamp),
    ChangePort(PortChange),
    /// With `inspect`, the driver takes nothing on the host for granted.
    Serve {
        network: Box<Network>,
        inspect: bool,
    },
    Disable,
    Release(String),
}

impl Step {
    pub(crate) fn is_on_host(&self) -> bool {
        matches!(self, Self::Serve { .. } | Self::Disable)
    }
}

/// What came of a [`Step`].
#[derive(Debug)]
pub(crate) enum StepResult {
    Fetched(Stamp, Result<Option<Snapshot>, ServerError>),
    PortChanged(PortChange, Result<Option<PortRecord>, ServerError>),
    Served(Result<Outcome, dhcp_driver::Error>),
    /// Serving failed, but only for the ports of these subnets.
    PartlyServed(dhcp_driver::Error, BTreeSet<SubnetId>),
    Disabled(Result<Vec<SegmentationId>, dhcp_driver::Error>),
    Released(String, Result<(), ServerError>),
    Panicked,
}

/// Whether the network is scheduled to this host. Only a sync can ask the server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scheduled {
    Yes,
    /// Until a sync that starts after the stamp says, a port that we already have is used,
    /// but none is claimed or created.
    Perhaps(Stamp),
    No,
}

pub(super) struct NetworkState {
    id: NetworkId,
    scheduled: Scheduled,
    cache: Cache,
    /// The cache lacks something that a fetch started after this stamp will have.
    stale: Option<Stamp>,
    /// What was just fetched is used before any other fetch, so events cannot starve it.
    just_fetched: bool,
    /// The cache has changed since it was last given to the driver.
    dirty: bool,
    inspect: bool,
    /// Whether the driver may have anything for this network.
    on_host: bool,
    /// The ports that the driver was last told to serve through.
    serving: Vec<PortId>,
    /// The device ids under which the server may hold a port for us.
    device_ids: BTreeSet<String>,
    /// The port changes made since the last fetch.
    tried: Vec<PortChange>,
    /// The server strips or deletes our port as the first step of deleting a subnet or a
    /// network. Repairing it before this time could make that deletion fail.
    hands_off_until: Option<Instant>,
    /// Replacing a segment's port interrupts it, so after an attempt that gained no address there
    /// is no other until one may have come free.
    may_replace: bool,
    /// These are apart so that what can be served is, while the server refuses the rest.
    server_retry: Retry,
    host_retry: Retry,
    last_error: Option<String>,
    /// Whether the driver has served it since it was last removed.
    is_served: bool,
}

impl NetworkState {
    pub(super) fn new(id: NetworkId, on_host: bool) -> Self {
        Self {
            id,
            scheduled: Scheduled::Perhaps(Stamp::default()),
            cache: Cache::default(),
            stale: None,
            just_fetched: false,
            dirty: false,
            inspect: true,
            on_host,
            serving: Vec::new(),
            device_ids: BTreeSet::new(),
            tried: Vec::new(),
            hands_off_until: None,
            may_replace: true,
            server_retry: Retry::default(),
            host_retry: Retry::default(),
            last_error: None,
            is_served: false,
        }
    }

    /// Whether nothing is left of the network, so that it can be forgotten.
    pub(super) fn is_gone(&self) -> bool {
        self.scheduled == Scheduled::No && !self.on_host && self.device_ids.is_empty()
    }

    pub(super) fn is_failing(&self) -> bool {
        self.server_retry.is_failing() || self.host_retry.is_failing()
    }

    /// Whether a network with no step to take has stopped holding up the first sync. A lasting
    /// failure may be one tenant's doing, and must not keep the whole host unready.
    pub(super) fn is_settled(&self, now: Instant) -> bool {
        self.wakes_at(now).is_none()
            || self.server_retry.is_lasting()
            || self.host_retry.is_lasting()
    }

    pub(super) fn summary(&self) -> Summary {
        let phase = match self.scheduled {
            _ if self.is_failing() => Phase::Failing,
            Scheduled::No => Phase::Leaving,
            _ if self.is_served => Phase::Served,
            _ if self.on_host || self.dirty || self.cache.layout().is_none() => Phase::Waiting,
            _ => Phase::Idle,
        };
        let error = self.last_error.clone().filter(|_| self.is_failing());
        Summary { phase, ports: self.cache.ports().len(), error }
    }

    pub(super) fn load(&self) -> Option<Load> {
        let network = self.cache.layout().map(|layout| &layout.network);
        let subnets = network.map_or(0, |n| n.subnets.len() + n.non_local_subnets.len());
        self.on_host.then(|| Load { networks: 1, subnets, ports: self.cache.ports().len() })
    }

    /// When [`next_step`](Self::next_step) should be asked again, if nothing else happens.
    pub(super) fn wakes_at(&self, now: Instant) -> Option<Instant> {
        let retries = [&self.server_retry, &self.host_retry].map(|retry| retry.waits_until(now));
        retries.into_iter().chain([self.hands_off_until]).flatten().min()
    }

    /// The network or a subnet was added or changed, which may well cure a failure.
    pub(super) fn changed(&mut self, trusted: bool, shared: &mut Shared) {
        let stamp = shared.clock.advance();
        if trusted {
            self.scheduled = Scheduled::Yes;
        } else if self.scheduled == Scheduled::No {
            self.scheduled = Scheduled::Perhaps(stamp);
        }
        self.hands_off_until = None;
        self.subnets_changed(shared);
    }

    pub(super) fn subnets_changed(&mut self, shared: &mut Shared) {
        self.stale = Some(shared.clock.advance());
        self.may_replace = true;
        self.server_retry.reset();
        self.host_retry.reset();
    }

    pub(super) fn doubt(&mut self, shared: &mut Shared) {
        if self.scheduled != Scheduled::No {
            self.scheduled = Scheduled::Perhaps(shared.clock.advance());
        }
    }

    pub(super) fn unschedule(&mut self, shared: &mut Shared) {
        if self.scheduled == Scheduled::No {
            return;
        }
        let cache = mem::take(&mut self.cache);
        for port in cache.ports() {
            shared.ready.forget(port.id);
        }
        let mut device_ids = mem::take(&mut self.device_ids);
        device_ids.extend(shared.identity.owned(self.id, &cache));
        *self = Self { scheduled: Scheduled::No, device_ids, ..Self::new(self.id, self.on_host) };
    }

    /// A sync that began at `started` lists the network.
    pub(super) fn listed(&mut self, snapshot: Snapshot, started: Stamp, shared: &mut Shared) {
        self.compared(snapshot, started, shared);
        self.suspect_host();
        self.touch();
    }

    /// The same, with no reason to doubt the host. Returns whether it told of a change that no
    /// event had.
    pub(super) fn compared(&mut self, snapshot: Snapshot, started: Stamp, shared: &Shared) -> bool {
        if !matches!(self.scheduled, Scheduled::Perhaps(since) if since > started) {
            self.scheduled = Scheduled::Yes;
        }
        let is_missed =
            self.stale.is_none() && self.cache.is_behind(&snapshot, started, &shared.deleted);
        self.merge(snapshot, started, shared);
        is_missed
    }

    /// Whether it is served, and nothing has been heard that could end that.
    pub(super) fn is_in_service(&self) -> bool {
        self.scheduled == Scheduled::Yes && self.is_served && self.stale.is_none()
    }

    pub(super) fn serves_through(&self, ports: &HashSet<PortId>) -> bool {
        self.serving.iter().any(|port| ports.contains(port))
    }

    /// Has the driver check all that the host has for the network. This cuts no back-off
    /// short, because a plug that fails disturbs the device itself.
    pub(super) fn suspect_host(&mut self) {
        (self.dirty, self.inspect) = (true, true);
    }

    /// Has the network fetched, unless any other fetch brings it first.
    pub(super) fn fetch_if_unknown(&mut self) {
        if self.cache.layout().is_none() {
            self.stale.get_or_insert_default();
        }
    }

    pub(super) fn port_changed(&mut self, record: PortRecord, now: Instant, shared: &mut Shared) {
        let id = record.port.id;
        if self.scheduled == Scheduled::No || shared.deleted.contains(id) {
            return;
        }
        let ours = self.cache.port(id).filter(|_| self.serving.contains(&id));
        if ours.is_some_and(|ours| !same_role(ours, &record.port)) {
            if !self.cache.is_outdated(&record) {
                self.hands_off_until = Some(now + shared.resync_interval);
            }
            return;
        }
        self.fetch_if_unknown();
        shared.ready.forget(id);
        self.cache.put(record, shared.clock.advance());
        self.touch();
    }

    pub(super) fn port_deleted(&mut self, id: PortId, now: Instant, shared: &mut Shared) {
        shared.deleted.insert(id);
        shared.ready.forget(id);
        if self.serving.contains(&id) {
            self.hands_off_until = Some(now + shared.resync_interval);
        }
        let ours = || self.serving.iter().filter_map(|&id| self.cache.port(id));
        let freed = self.cache.port(id).filter(|port| port.is_served()).map(|port| &port.fixed_ips);
        self.may_replace |=
            freed.into_iter().flatten().any(|ip| !ours().any(|port| is_in(port, ip.subnet_id)));
        self.cache.remove(id);
        self.touch();
    }

    fn touch(&mut self) {
        self.dirty = true;
        self.server_retry.hasten();
        self.host_retry.hasten();
    }

    fn merge(&mut self, snapshot: Snapshot, started: Stamp, shared: &Shared) {
        self.cache.merge(snapshot, started, &shared.deleted);
        self.stale = self.stale.filter(|since| *since > started);
        self.tried.clear();
        self.dirty = true;
    }

    /// The next call to make: fetch, get our ports right, serve, and release what is left over.
    pub(super) fn next_step(&mut self, now: Instant, shared: &mut Shared) -> Option<Step> {
        if self.scheduled == Scheduled::No {
            return self.host_step(&[], now).or_else(|| self.release_step(&[], now));
        }
        let waited = self.hands_off_until.take_if(|until| *until <= now).is_some();
        if waited || self.stale.is_none() && self.cache.has_gaps() {
            self.stale = Some(shared.clock.advance());
        }
        if self.just_fetched || self.stale.is_none() || !self.server_retry.allows(now) {
            let step = self.step_from_cache(now, shared);
            self.just_fetched &= matches!(step, Some(Step::ChangePort(_)));
            if step.is_some() {
                return step;
            }
        }
        let fetch = self.stale.is_some() && self.server_retry.allows(now);
        fetch.then(|| Step::Fetch(shared.clock.advance()))
    }

    fn step_from_cache(&mut self, now: Instant, shared: &mut Shared) -> Option<Step> {
        let layout = self.cache.layout()?;
        let posts = posts(layout, shared.identity);
        self.device_ids.extend(shared.identity.owned(self.id, &self.cache));

        let change = |post: &Post| post.next_change(&self.cache, &layout.project_id, &self.tried);
        let allowed = |change: &PortChange| self.may_replace || change.undo.is_none();
        match posts.iter().filter_map(change).find(allowed) {
            Some(_) if self.hands_off_until.is_some() || !self.server_retry.allows(now) => {}
            Some(_) if self.scheduled != Scheduled::Yes => shared.sync_needed = true,
            Some(change) if self.tried.contains(&change) => {
                self.port_failed("the server gave it no address in some subnet", now, shared);
            }
            Some(change) => {
                self.device_ids.insert(change.device_id.clone());
                self.tried.push(change.clone());
                if change.undo.is_some() {
                    self.may_replace = false;
                    self.serving.clear();
                }
                return Some(Step::ChangePort(change));
            }
            None if self.stale.is_none() && self.surplus(&posts).is_none() => {
                self.server_retry.reset();
            }
            None => {}
        }
        self.host_step(&posts, now).or_else(|| self.release_step(&posts, now))
    }

    fn host_step(&mut self, posts: &[Post], now: Instant) -> Option<Step> {
        if !self.host_retry.allows(now) {
            return None;
        }
        if posts.is_empty() {
            self.dirty = false;
            self.serving.clear();
            return self.on_host.then_some(Step::Disable);
        }
        if !self.dirty {
            return None;
        }

        let (mut servers, mut covered) = (Vec::new(), Vec::new());
        for (post, port) in posts.iter().filter_map(|post| Some((post, post.port(&self.cache)?))) {
            if post.covered(port).next().is_some() {
                covered.extend(post.covered(port));
                servers.push(Server::new(port.id, post.segment));
            }
        }
        if servers.is_empty() {
            return None;
        }
        self.serving = servers.iter().map(|server| server.port).collect();
        let network = Box::new(self.cache.view(servers, &covered)?);
        self.dirty = false;
        self.on_host = true;
        Some(Step::Serve { network, inspect: mem::take(&mut self.inspect) })
    }

    /// A port is released only once the host has let go of it.
    fn release_step(&self, posts: &[Post], now: Instant) -> Option<Step> {
        let let_go = if posts.is_empty() { !self.on_host } else { !self.dirty };
        let device_id = self.surplus(posts).filter(|_| let_go && self.server_retry.allows(now))?;
        Some(Step::Release(device_id.clone()))
    }

    fn surplus(&self, posts: &[Post]) -> Option<&String> {
        self.device_ids.iter().find(|id| posts.iter().all(|post| post.device_id != **id))
    }

    pub(super) fn finished(&mut self, result: StepResult, now: Instant, shared: &mut Shared) {
        let network = self.id;
        match result {
            StepResult::Fetched(..) | StepResult::PortChanged(..)
                if self.scheduled == Scheduled::No => {}
            StepResult::Fetched(_, Ok(None)) => self.unschedule(shared),
            StepResult::Fetched(started, Ok(Some(snapshot))) => {
                self.merge(snapshot, started, shared);
                self.just_fetched = true;
                // Unscheduling renames our port, and if we seemed dead, nobody tells us.
                let stem = shared.identity.device_id(network, None);
                let mut ours = self.serving.iter().filter_map(|&id| self.cache.port(id));
                if ours.any(|port| !port.device_id.starts_with(&stem)) {
                    self.serving.clear();
                    self.doubt(shared);
                }
            }
            StepResult::Fetched(_, Err(error)) => {
                self.server_failed("fetch it", error, now, shared)
            }
            StepResult::PortChanged(change, result) => {
                self.port_result(change, result, now, shared)
            }
            StepResult::Served(Ok(outcome)) => {
                if outcome > Outcome::Reloaded || self.host_retry.is_failing() {
                    info!(%network, ?outcome, "serving the network");
                } else {
                    debug!(%network, ?outcome, "serving the network");
                }
                self.host_retry.reset();
                self.is_served = true;
                self.report_ports(&BTreeSet::new(), now, shared);
            }
            StepResult::PartlyServed(error, unserved) => {
                self.report_ports(&unserved, now, shared);
                self.host_failed("serve all of it", error, now, shared);
            }
            StepResult::Served(Err(error)) => self.host_failed("serve it", error, now, shared),
            StepResult::Disabled(Ok(segments)) => {
                info!(%network, "removed the network from this host");
                let segments = segments.into_iter().map(Some).chain([None]);
                self.device_ids.extend(segments.map(|s| shared.identity.device_id(network, s)));
                self.host_retry.reset();
                self.is_served = false;
                (self.on_host, self.dirty, self.inspect) = (false, true, true);
            }
            StepResult::Disabled(Err(error)) => self.host_failed("remove it", error, now, shared),
            StepResult::Released(device_id, Ok(())) => {
                self.dirty |= self.cache.ports().any(|port| port.device_id == device_id);
                self.cache.remove_device(&device_id);
                self.device_ids.remove(&device_id);
            }
            StepResult::Released(_, Err(error)) => {
                self.server_failed("release its DHCP port", error, now, shared);
            }
            StepResult::Panicked => {
                self.stale = Some(shared.clock.advance());
                self.server_retry.failed(now, shared.resync_interval);
                self.host_failed("handle it", "the attempt panicked", now, shared);
            }
        }
    }

    fn report_ports(&mut self, unserved: &BTreeSet<SubnetId>, now: Instant, shared: &mut Shared) {
        for (port, lane) in self.cache.take_reports(unserved) {
            shared.ready.push(port, lane, now);
        }
    }

    fn port_result(
        &mut self,
        change: PortChange,
        result: Result<Option<PortRecord>, ServerError>,
        now: Instant,
        shared: &mut Shared,
    ) {
        if change.undo.is_some() {
            let undone = matches!(&result, Ok(Some(record)) if !change.is_met_by(&record.port));
            self.may_replace |= !undone;
            if result.is_ok() {
                self.cache.remove_device(&change.device_id);
            }
        }
        match result {
            Ok(Some(record)) if !shared.deleted.contains(record.port.id) => {
                info!(network = %self.id, port = %record.port.id, "{} the DHCP port", change.verb());
                self.cache.put(record, shared.clock.advance());
                self.dirty = true;
            }
            // It has gone, or another agent was quicker. There may be another reserved port.
            Ok(None) if change.is_renaming() => {}
            Ok(_) => self.port_failed("the network changed meanwhile", now, shared),
            Err(error) => {
                if matches!(error, ServerError::NotScheduled) {
                    self.doubt(shared);
                    shared.sync_needed = true;
                }
                self.port_failed(error, now, shared);
            }
        }
    }

    /// A request that failed may still have taken effect, so the next attempt fetches first.
    fn port_failed(&mut self, cause: impl Display, now: Instant, shared: &mut Shared) {
        self.just_fetched = false;
        if self.stale.replace(shared.clock.advance()).is_some() {
            debug!(network = %self.id, "the DHCP port was set up from old data: {cause}");
        } else {
            self.server_failed("set up its DHCP port", cause, now, shared);
        }
    }

    fn server_failed(&mut self, action: &str, cause: impl Display, now: Instant, shared: &Shared) {
        let wait = self.server_retry.failed(now, shared.resync_interval);
        self.note_failure(action, cause, wait);
    }

    fn host_failed(&mut self, action: &str, cause: impl Display, now: Instant, shared: &Shared) {
        (self.dirty, self.inspect) = (true, true);
        let wait = self.host_retry.failed(now, shared.resync_interval);
        self.note_failure(action, cause, wait);
    }

    fn note_failure(&mut self, action: &str, cause: impl Display, wait: Duration) {
        let error = format!("cannot {action}: {cause}");
        warn!("network {}: {error}; trying again in {wait:?}", self.id);
        self.last_error = Some(error);
    }
}

/// Whether a new version of our port is still ours, in the same subnets.
fn same_role(old: &Port, new: &Port) -> bool {
    let subnets =
        |port: &Port| port.fixed_ips.iter().map(|ip| ip.subnet_id).collect::<HashSet<_>>();
    old.device_id == new.device_id && subnets(old) == subnets(new)
}
