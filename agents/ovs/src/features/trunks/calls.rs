//! The calls about one trunk: fetching it, binding its subports, and reporting its status.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use agent_rpc::PluginClient;
use agent_rpc::cache::Lookup;
use agent_rpc::resources::{Port, SubPort, Trunk, TrunkStatus};
use net_support::Backoff;
use neutron_types::{PortId, TrunkId};
use tracing::{info, warn};

use crate::extension::{Fetch, Input, Rpc, View};
use crate::host::{Dead, PortState, is_bound_to};

const SUBPORT_OWNER: &str = "trunk:subport";
/// The server's answer does not tell a passing failure from a lasting one. Each try makes the
/// trunk's status flicker, so they become rare.
const REBINDING: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(600));

#[derive(Debug)]
pub(crate) struct TrunkCall {
    pub(crate) parent: PortId,
    pub(crate) step: Step,
}

#[derive(Debug)]
pub(crate) enum Step {
    Fetch,
    /// One at a time, since the server gives up on the rest of a call when one cannot be bound.
    Bind(SubPort),
    SetStatus(TrunkId, TrunkStatus),
}

#[derive(Debug)]
pub(crate) enum TrunkReply {
    /// The trunk, unless the port is no trunk's parent.
    Fetched(Option<Trunk>),
    /// A subport, and whether the server could bind it.
    Bound(PortId, bool),
    StatusSet(TrunkStatus),
}

impl Rpc for TrunkCall {
    type Output = TrunkReply;

    const KIND: &str = "trunk";

    fn purpose(&self) -> String {
        format!("fetch or update the trunk of port {}", self.parent)
    }

    async fn call(&self, server: &PluginClient) -> Result<TrunkReply, agent_rpc::Error> {
        Ok(match &self.step {
            Step::Fetch => TrunkReply::Fetched(server.trunk_of(self.parent).await?),
            Step::Bind(subport) => {
                let bound = server.update_subport_bindings(std::slice::from_ref(subport)).await?;
                TrunkReply::Bound(subport.port_id, bound.values().any(|it| !it.items.is_empty()))
            }
            &Step::SetStatus(id, status) => {
                server.update_trunk_status(id, status).await?;
                TrunkReply::StatusSet(status)
            }
        })
    }
}

/// Where a trunk's calls stand.
#[derive(Debug, Default)]
pub(super) struct Dialogue {
    /// One call at a time keeps a fetched status from being older than one that we set.
    pub(super) fetch: Fetch,
    /// The host that the parent is on, and any that it is migrating to.
    hosts: Option<(String, Option<String>)>,
    /// The subports that the server has been asked to bind since those changed, and whether it could.
    bound: BTreeMap<PortId, bool>,
    /// The wait before those that it could not bind are tried again.
    rebinding: Option<Backoff>,
}

impl Dialogue {
    /// Starts the next call, if one is due.
    pub(super) fn next(
        &mut self,
        view: &View,
        parent: PortId,
        record: &Lookup<Trunk>,
    ) -> Option<TrunkCall> {
        if !self.fetch.is_idle(view.now()) {
            return None;
        }
        // The server resets the status when the parent is unbound, and sends no word of that.
        let binding = view.record(parent).found().and_then(Port::active_binding);
        let hosts = binding.map(|it| (it.host.clone(), it.migrating_to.clone()));
        if self.hosts != hosts {
            self.hosts = hosts;
            self.bound.clear();
            self.fetch.outdate();
        }
        if self.rebinding.as_ref().is_some_and(|wait| wait.is_ready(view.now())) {
            self.bound.retain(|_, is_bound| *is_bound);
        }
        // During a migration the server would bind subports to the target. l2population would then
        // send their traffic there for as long as the guest's memory was being copied.
        let is_home = binding.is_some_and(|it| {
            it.host == view.host() && it.migrating_to.as_ref().is_none_or(|to| *to == it.host)
        });
        let step = match record {
            _ if self.fetch.start(view.now()) => Step::Fetch,
            _ if view.is_provisional() => return None,
            Lookup::Found(record) if is_home => {
                self.update(view, parent, record).inspect(|_| self.fetch.start_other())?
            }
            _ => return None,
        };
        Some(TrunkCall { parent, step })
    }

    /// When the next call may be due, if that is after `now`.
    pub(super) fn wakes_at(&self, now: Instant) -> Option<Instant> {
        let rebinding = self.rebinding.as_ref().and_then(|wait| wait.pending(now));
        self.fetch.retry_at(now).into_iter().chain(rebinding).min()
    }

    /// What the server must do or hear, for a trunk that is here.
    fn update(&self, view: &View, parent: PortId, record: &Trunk) -> Option<Step> {
        let (mut is_degraded, mut is_pending) = (false, false);
        for subport in &record.sub_ports {
            let port = view.record(subport.port_id).found()?;
            let has_failed =
                port.active_binding().is_some_and(|it| it.vif_type == "binding_failed");
            let is_here =
                is_bound_to(port, view.host()) && port.device_owner == SUBPORT_OWNER && !has_failed;
            let health = match self.bound.get(&port.id) {
                _ if is_here => is_as_wanted(view, port.id),
                None => return Some(Step::Bind(subport.clone())),
                // The push of its binding is on its way.
                Some(true) => None,
                Some(false) => Some(false),
            };
            is_pending |= health.is_none();
            is_degraded |= health == Some(false);
        }
        let status = match is_as_wanted(view, parent)? {
            false => TrunkStatus::Error,
            true if is_pending => return None,
            true if is_degraded => TrunkStatus::Degraded,
            true => TrunkStatus::Active,
        };
        (record.status != status).then_some(Step::SetStatus(record.id, status))
    }

    /// Fetches the trunk again, and gives the subports that could not be bound another try.
    pub(super) fn restart(&mut self) {
        self.bound.retain(|_, is_bound| *is_bound);
        self.fetch.restart();
    }

    /// Ends a call. One that failed has no reply.
    pub(super) fn finish(
        &mut self,
        record: &mut Input<Lookup<Trunk>>,
        reply: Option<TrunkReply>,
        now: Instant,
    ) {
        match reply {
            None => self.fetch.failed(now),
            // The back-off goes on growing while the call after each fetch fails.
            Some(TrunkReply::Fetched(trunk)) => {
                let subports = trunk.iter().flat_map(|trunk| &trunk.sub_ports);
                self.bound.retain(|&port, _| subports.clone().any(|it| it.port_id == port));
                record.set(trunk.map_or(Lookup::Absent, Lookup::Found));
                self.fetch.finished();
            }
            Some(TrunkReply::Bound(subport, is_bound)) => {
                if !is_bound {
                    warn!("the server cannot bind subport {subport} to this host");
                    self.rebinding.get_or_insert(REBINDING).failed(now);
                }
                self.bound.insert(subport, is_bound);
                self.fetch.succeeded();
                // Binding changes the trunk's status.
                self.fetch.outdate();
            }
            Some(TrunkReply::StatusSet(status)) => {
                record.update(|record| {
                    if let Lookup::Found(trunk) = record {
                        info!("trunk {} is {status:?}", trunk.id);
                        trunk.status = status;
                    }
                });
                self.rebinding.take_if(|_| status == TrunkStatus::Active);
                self.fetch.succeeded();
            }
        }
    }
}

/// Whether a member works or is meant not to, once that is known.
fn is_as_wanted(view: &View, member: PortId) -> Option<bool> {
    match view.state(member)? {
        PortState::Open(_) => Some(true),
        PortState::Dead(dead) => Some(*dead == Dead::AdminDown),
        _ => None,
    }
}
