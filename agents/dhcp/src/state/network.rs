//! One network: what is known about it, and the next thing to do for it.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::mem;
use std::time::{Duration, Instant};

use dhcp_driver::{Outcome, Port, Server};
use net_support::Backoff;
use neutron_types::{NetworkId, PortId, SegmentationId, SubnetId};
use tracing::{debug, info, warn};

use super::cache::{Cache, Stamp, is_in};
use super::dhcp_port::{DhcpPortSpec, PortChange, port_specs};
use super::ports::{self, NetworkPorts};
use super::shared::Shared;
use super::summary::{Phase, Summary};
use super::view::{Depth, Reported, SavedNetwork, Service, View};
use crate::neutron::{Load, PortRecord, ServerError, Snapshot};

/// After this many failures in a row, a fault counts as lasting.
const LASTING_FAILURES: u32 = 3;
/// Serving from saved state inspects the host. A sync that follows this soon does not do so again.
const INSPECTION_HOLDS: Duration = Duration::from_secs(10);

/// One call to the server or the driver.
#[derive(Debug)]
pub(crate) enum Step {
    Fetch(Stamp),
    ChangePort(PortChange),
    Serve(Service),
    Disable,
    Release(String),
}

impl Step {
    pub(crate) fn is_on_host(&self) -> bool {
        matches!(self, Self::Serve(_) | Self::Disable)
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
    /// Unknown until a sync that starts after the stamp. Meanwhile an existing DHCP port is used,
    /// but no port is claimed or created.
    Unconfirmed(Stamp),
    No,
}

pub(super) struct NetworkState {
    id: NetworkId,
    scheduled: Scheduled,
    cache: Cache,
    /// Set while the cache is incomplete. A fetch that starts after this stamp clears it.
    stale: Option<Stamp>,
    /// A fetch's result is served before the next fetch, so that events cannot starve the driver.
    just_fetched: bool,
    /// The cache has changed since it was last given to the driver.
    dirty: bool,
    inspect: bool,
    restored_at: Option<Instant>,
    /// Whether the driver may have anything for this network.
    on_host: bool,
    view: Option<View>,
    /// What the last run had reported, until the first fetch shows what has changed since.
    reported: Reported,
    /// The ports that the driver was last told to serve through.
    serving: Vec<PortId>,
    /// The device ids under which the server may hold a port for us.
    device_ids: BTreeSet<String>,
    /// The port changes made since the last fetch.
    tried: Vec<PortChange>,
    /// The server strips or deletes our port as the first step of deleting a subnet or a network.
    /// Repairing the port before this time could make that deletion fail.
    repair_after: Option<Instant>,
    /// Replacing a segment's port interrupts its service. So after a replacement that gained no
    /// address, the next one waits until an address may have come free.
    may_replace: bool,
    /// The two back-offs are separate, so that the driver goes on serving while the server refuses.
    server_retry: Backoff,
    host_retry: Backoff,
    last_error: Option<String>,
    /// Whether the driver has served the network since it last removed it.
    is_served: bool,
}

impl NetworkState {
    pub(super) fn new(id: NetworkId, on_host: bool, shared: &Shared) -> Self {
        Self {
            id,
            scheduled: Scheduled::Unconfirmed(Stamp::default()),
            cache: Cache::default(),
            stale: None,
            just_fetched: false,
            dirty: false,
            inspect: true,
            restored_at: None,
            on_host,
            view: None,
            reported: Reported::new(),
            serving: Vec::new(),
            device_ids: BTreeSet::new(),
            tried: Vec::new(),
            repair_after: None,
            may_replace: true,
            server_retry: shared.backoff(),
            host_retry: shared.backoff(),
            last_error: None,
            is_served: false,
        }
    }

    /// The saved view stays out of the cache, from which alone ports are changed and reported, and
    /// networks removed.
    pub(super) fn restore(&mut self, SavedNetwork { network, seal, reported }: SavedNetwork) {
        self.serving = network.servers.iter().map(|server| server.port).collect();
        (self.view, self.reported) = (Some(View::restored(network, seal)), reported);
    }

    pub(super) fn save(&self, shared: &Shared) -> Option<SavedNetwork> {
        Some(self.view.as_ref()?.save(match self.cache.info() {
            Some(_) => self.cache.reported(&shared.ready),
            None => self.reported.clone(),
        }))
    }

    /// The view, while the server has yet to describe the network.
    fn saved_view(&self) -> Option<&View> {
        self.view.as_ref().filter(|_| self.cache.info().is_none())
    }

    /// Whether what is served is known to lag behind the server.
    pub(super) fn is_outdated(&self) -> bool {
        let cannot_fetch = self.stale.is_some() && self.server_retry.has_failed();
        self.view.as_ref().is_some_and(|view| view.is_saved || cannot_fetch)
    }

    /// Whether nothing is left of the network, so that it can be forgotten.
    pub(super) fn is_gone(&self) -> bool {
        self.scheduled == Scheduled::No && !self.on_host && self.device_ids.is_empty()
    }

    pub(super) fn is_failing(&self) -> bool {
        self.server_retry.has_failed() || self.host_retry.has_failed()
    }

    /// Whether a network with no step to take has stopped holding up the first sync. A lasting
    /// failure may be one tenant's doing, and must not keep the whole host unready.
    pub(super) fn is_settled(&self, now: Instant) -> bool {
        self.wakes_at(now).is_none()
            || self.server_retry.failures().max(self.host_retry.failures()) >= LASTING_FAILURES
    }

    pub(super) fn summary(&self) -> Summary {
        let phase = match self.scheduled {
            _ if self.is_failing() => Phase::Failing,
            Scheduled::No => Phase::Leaving,
            _ if self.is_served && self.view.as_ref().is_some_and(|it| it.is_saved) => Phase::Saved,
            _ if self.is_served => Phase::Served,
            _ if self.on_host || self.dirty || self.cache.info().is_none() => Phase::Waiting,
            _ => Phase::Idle,
        };
        let error = self.last_error.clone().filter(|_| self.is_failing());
        let fails_on_host = self.host_retry.failures() >= LASTING_FAILURES;
        Summary { phase, ports: self.known_ports().count(), error, fails_on_host }
    }

    fn known_ports(&self) -> impl Iterator<Item = &Port> {
        let saved = self.saved_view().map(|view| &view.network.ports);
        let cached = saved.is_none().then(|| self.cache.ports());
        saved.into_iter().flatten().chain(cached.into_iter().flatten())
    }

    pub(super) fn ports(&self, wanted: impl Fn(&Port) -> bool) -> NetworkPorts {
        let (info, error) = (self.cache.info(), self.summary().error);
        let view = self.view.as_ref().map(|view| view.network.clone());
        let ports = self.known_ports().filter(|port| wanted(port));
        let ports = ports::judge(ports, info, view.as_deref(), error.as_deref());
        NetworkPorts { id: self.id, view, ports }
    }

    pub(super) fn load(&self) -> Option<Load> {
        let network = self.cache.info().map(|info| &info.network);
        let subnets = network.map_or(0, |network| network.all_subnets().count());
        self.on_host.then(|| Load { networks: 1, subnets, ports: self.cache.ports().len() })
    }

    /// When [`next_step`](Self::next_step) should be asked again, if nothing else happens.
    pub(super) fn wakes_at(&self, now: Instant) -> Option<Instant> {
        let retries = [&self.server_retry, &self.host_retry].map(|retry| retry.pending(now));
        retries.into_iter().chain([self.repair_after]).flatten().min()
    }

    /// The network or a subnet was added or changed, which may well cure a failure.
    pub(super) fn changed(&mut self, trusted: bool, shared: &mut Shared) {
        let stamp = shared.clock.advance();
        if trusted {
            self.scheduled = Scheduled::Yes;
        } else if self.scheduled == Scheduled::No {
            self.scheduled = Scheduled::Unconfirmed(stamp);
        }
        self.repair_after = None;
        self.subnets_changed(shared);
    }

    pub(super) fn subnets_changed(&mut self, shared: &mut Shared) {
        self.stale = Some(shared.clock.advance());
        self.may_replace = true;
        self.server_retry.reset();
        self.host_retry.reset();
    }

    pub(super) fn recheck_scheduling(&mut self, shared: &mut Shared) {
        if self.scheduled != Scheduled::No {
            self.scheduled = Scheduled::Unconfirmed(shared.clock.advance());
        }
    }

    pub(super) fn unschedule(&mut self, shared: &mut Shared) {
        if self.scheduled == Scheduled::No {
            return;
        }
        shared.is_unsaved |= self.view.is_some();
        let cache = mem::take(&mut self.cache);
        for port in cache.ports() {
            shared.ready.forget(port.id);
        }
        let mut device_ids = mem::take(&mut self.device_ids);
        device_ids.extend(shared.identity.owned(self.id, &cache));
        *self = Self {
            scheduled: Scheduled::No,
            device_ids,
            ..Self::new(self.id, self.on_host, shared)
        };
    }

    /// A sync that began at `started`, or by the clock at `time`, lists the network.
    pub(super) fn listed(
        &mut self,
        snapshot: Snapshot,
        started: Stamp,
        time: Instant,
        shared: &mut Shared,
    ) {
        self.compared(snapshot, started, shared);
        if self.restored_at.take().is_none_or(|then| then + INSPECTION_HOLDS <= time) {
            self.request_inspection();
        }
        self.mark_dirty();
    }

    /// Merges a sync's version of the network, and requests no inspection of the host. Returns
    /// whether that version had a change that no event had announced.
    pub(super) fn compared(
        &mut self,
        snapshot: Snapshot,
        started: Stamp,
        shared: &mut Shared,
    ) -> bool {
        if !matches!(self.scheduled, Scheduled::Unconfirmed(since) if since > started) {
            self.scheduled = Scheduled::Yes;
        }
        let is_missed =
            self.stale.is_none() && self.cache.is_behind(&snapshot, started, &shared.deleted);
        self.merge(snapshot, started, shared);
        is_missed
    }

    /// Whether the network is served, and no event suggests that this should end.
    pub(super) fn is_in_service(&self) -> bool {
        self.scheduled == Scheduled::Yes && self.is_served && self.stale.is_none()
    }

    pub(super) fn serves_through(&self, ports: &HashSet<PortId>) -> bool {
        self.serving.iter().any(|port| ports.contains(port))
    }

    /// Has the driver check all that the host has for the network. The back-off is not shortened,
    /// because a failed plug disturbs the device too, and would retry itself at once.
    pub(super) fn request_inspection(&mut self) {
        (self.dirty, self.inspect) = (true, true);
    }

    /// Requests a fetch if the network has never been fetched. A sync satisfies the request too.
    pub(super) fn fetch_if_unknown(&mut self) {
        if self.cache.info().is_none() {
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
                self.repair_after = Some(now + shared.resync_interval);
            }
            return;
        }
        self.fetch_if_unknown();
        shared.ready.forget(id);
        self.cache.put(record, shared.clock.advance());
        self.mark_dirty();
    }

    pub(super) fn port_deleted(&mut self, id: PortId, now: Instant, shared: &mut Shared) {
        shared.deleted.insert(id);
        shared.ready.forget(id);
        if self.serving.contains(&id) {
            self.repair_after = Some(now + shared.resync_interval);
        }
        let ours = || self.serving.iter().filter_map(|&id| self.cache.port(id));
        let freed = self.cache.port(id).filter(|port| port.is_served()).map(|port| &port.fixed_ips);
        self.may_replace |=
            freed.into_iter().flatten().any(|ip| !ours().any(|port| is_in(port, ip.subnet_id)));
        self.cache.remove(id);
        // A deletion holds however old its event is. Any other change waits for the fetch.
        if let Some(view) = self.view.as_mut().filter(|view| view.is_saved) {
            shared.is_unsaved |= view.remove_port(id);
        }
        self.mark_dirty();
    }

    fn mark_dirty(&mut self) {
        self.dirty = true;
        self.server_retry.hasten();
        self.host_retry.hasten();
    }

    fn merge(&mut self, snapshot: Snapshot, started: Stamp, shared: &mut Shared) {
        self.cache.merge(snapshot, started, &shared.deleted);
        self.cache.spare_reports(mem::take(&mut self.reported));
        shared.is_unsaved = true;
        self.stale = self.stale.filter(|since| *since > started);
        self.tried.clear();
        self.dirty = true;
    }

    /// The next call to make: fetch, get our ports right, serve, and release what is left over.
    pub(super) fn next_step(&mut self, now: Instant, shared: &mut Shared) -> Option<Step> {
        if self.scheduled == Scheduled::No {
            return self.host_step(&[], now, shared).or_else(|| self.release_step(&[], now));
        }
        if self.saved_view().is_some_and(|view| self.inspect || view.is_newer)
            && self.host_retry.is_ready(now)
        {
            (self.inspect, self.restored_at) = (false, Some(now));
            return Some(Step::Serve(self.view.as_mut()?.serve(Depth::Restore)));
        }
        let waited = self.repair_after.take_if(|until| *until <= now).is_some();
        if waited || self.stale.is_none() && self.cache.has_gaps() {
            self.stale = Some(shared.clock.advance());
        }
        if self.just_fetched || self.stale.is_none() || !self.server_retry.is_ready(now) {
            let step = self.step_from_cache(now, shared);
            self.just_fetched &= matches!(step, Some(Step::ChangePort(_)));
            if step.is_some() {
                return step;
            }
        }
        let fetch = self.stale.is_some() && self.server_retry.is_ready(now);
        fetch.then(|| Step::Fetch(shared.clock.advance()))
    }

    fn step_from_cache(&mut self, now: Instant, shared: &mut Shared) -> Option<Step> {
        let info = self.cache.info()?;
        let specs = port_specs(info, shared.identity, &self.cache);
        self.device_ids.extend(shared.identity.owned(self.id, &self.cache));

        let change =
            |spec: &DhcpPortSpec| spec.next_change(&self.cache, &info.project_id, &self.tried);
        let allowed = |change: &PortChange| self.may_replace || change.undo.is_none();
        match specs.iter().filter_map(change).find(allowed) {
            Some(_) if self.repair_after.is_some() || !self.server_retry.is_ready(now) => {}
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
            None if self.stale.is_none() && self.surplus(&specs).is_none() => {
                self.server_retry.reset();
            }
            None => {}
        }
        self.host_step(&specs, now, shared).or_else(|| self.release_step(&specs, now))
    }

    fn host_step(
        &mut self,
        specs: &[DhcpPortSpec],
        now: Instant,
        shared: &mut Shared,
    ) -> Option<Step> {
        if !self.host_retry.is_ready(now) {
            return None;
        }
        if specs.is_empty() {
            self.dirty = false;
            shared.is_unsaved |= self.view.take().is_some();
            self.serving.clear();
            return self.on_host.then_some(Step::Disable);
        }
        if !self.dirty {
            return None;
        }

        let (mut servers, mut covered) = (Vec::new(), Vec::new());
        for (spec, port) in specs.iter().filter_map(|spec| Some((spec, spec.port(&self.cache)?))) {
            if spec.covered(port).next().is_some() {
                covered.extend(spec.covered(port));
                servers.push(Server::new(port.id, spec.segment));
            }
        }
        if servers.is_empty() {
            return None;
        }
        self.serving = servers.iter().map(|server| server.port).collect();
        let network = self.cache.view(servers, &covered)?;
        let mut view = View::after(self.view.take(), network);
        let depth = if mem::take(&mut self.inspect) { Depth::Inspect } else { Depth::Reload };
        let service = view.serve(depth);
        shared.is_unsaved |= service.is_newer;
        self.view = Some(view);
        self.dirty = false;
        self.on_host = true;
        Some(Step::Serve(service))
    }

    /// A DHCP port is released only once the driver has stopped using it.
    fn release_step(&self, specs: &[DhcpPortSpec], now: Instant) -> Option<Step> {
        let is_unused = if specs.is_empty() { !self.on_host } else { !self.dirty };
        let device_id =
            self.surplus(specs).filter(|_| is_unused && self.server_retry.is_ready(now))?;
        Some(Step::Release(device_id.clone()))
    }

    fn surplus(&self, specs: &[DhcpPortSpec]) -> Option<&String> {
        self.device_ids.iter().find(|id| specs.iter().all(|spec| spec.device_id != **id))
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
                // Unscheduling renames our port, and an agent that seemed dead gets no event for
                // that.
                let stem = shared.identity.device_id(network, None);
                let mut ours = self.serving.iter().filter_map(|&id| self.cache.port(id));
                if ours.any(|port| !port.device_id.starts_with(&stem)) {
                    self.serving.clear();
                    self.recheck_scheduling(shared);
                }
            }
            StepResult::Fetched(_, Err(error)) => self.server_failed("fetch it", error, now),
            StepResult::PortChanged(change, result) => {
                self.port_result(change, result, now, shared)
            }
            StepResult::Served(Ok(outcome)) => {
                if outcome > Outcome::Reloaded || self.host_retry.has_failed() {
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
                self.host_failed("serve all of it", error, now);
            }
            StepResult::Served(Err(error)) => self.host_failed("serve it", error, now),
            StepResult::Disabled(Ok(segments)) => {
                info!(%network, "removed the network from this host");
                let segments = segments.into_iter().map(Some).chain([None]);
                self.device_ids.extend(segments.map(|s| shared.identity.device_id(network, s)));
                self.host_retry.reset();
                self.is_served = false;
                (self.on_host, self.dirty, self.inspect) = (false, true, true);
            }
            StepResult::Disabled(Err(error)) => self.host_failed("remove it", error, now),
            StepResult::Released(device_id, Ok(())) => {
                self.dirty |= self.cache.ports().any(|port| port.device_id == device_id);
                self.cache.remove_device(&device_id);
                self.device_ids.remove(&device_id);
            }
            StepResult::Released(_, Err(error)) => {
                self.server_failed("release its DHCP port", error, now);
            }
            StepResult::Panicked => {
                self.stale = Some(shared.clock.advance());
                self.server_retry.failed(now);
                self.host_failed("handle it", "the attempt panicked", now);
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
            // The reserved port has gone, or another agent claimed it. There may be another.
            Ok(None) if change.is_renaming() => {}
            Ok(_) => self.port_failed("the network changed meanwhile", now, shared),
            Err(error) => {
                if matches!(error, ServerError::NotScheduled) {
                    self.recheck_scheduling(shared);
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
            self.server_failed("set up its DHCP port", cause, now);
        }
    }

    fn server_failed(&mut self, action: &str, cause: impl Display, now: Instant) {
        let wait = self.server_retry.failed(now);
        self.note_failure(action, cause, wait);
    }

    fn host_failed(&mut self, action: &str, cause: impl Display, now: Instant) {
        (self.dirty, self.inspect) = (true, true);
        // The failure may have been the withdrawal of the older seal.
        self.view.iter_mut().for_each(|view| view.is_newer = true);
        let wait = self.host_retry.failed(now);
        self.note_failure(action, cause, wait);
    }

    fn note_failure(&mut self, action: &str, cause: impl Display, wait: Duration) {
        let error = format!("cannot {action}: {cause}");
        warn!("network {}: {error}; trying again in {wait:.1?}", self.id);
        self.last_error = Some(error);
    }
}

/// Whether a new version of our port is still ours, in the same subnets.
fn same_role(old: &Port, new: &Port) -> bool {
    let subnets =
        |port: &Port| port.fixed_ips.iter().map(|ip| ip.subnet_id).collect::<HashSet<_>>();
    old.device_id == new.device_id && subnets(old) == subnets(new)
}
