//! Having the server finish a binding that it has left half done.
//!
//! The server first stores a port's new host, and then tries its drivers. If it dies in between,
//! nothing resumes the work, and the port stays unbound for good. Asking for the port's details
//! makes the server bind it. That also changes its status, which brings a push if the binding had
//! in fact been finished and only its push was lost.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use agent_rpc::PluginClient;
use net_support::Backoff;
use neutron_types::PortId;
use tracing::warn;

use crate::config::Settings;
use crate::extension::{Call, Feature, Reply, Rpc, View};
use crate::host::{Dead, PortState, is_being_bound, is_bound_to};

/// Every binding is half done for a moment, so the first wait leaves a busy server its time.
const PATIENCE: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(60));
/// The server binds a call's ports one after another.
const PORTS_PER_CALL: usize = 8;

#[derive(Debug, Default)]
struct HalfBound {
    /// The ports that are dead for want of a binding. One that names this host has a wait.
    unbound: BTreeMap<PortId, Option<Backoff>>,
    is_calling: bool,
}

#[derive(Debug)]
pub(crate) struct FinishBindings(pub(crate) Vec<PortId>);

impl Rpc for FinishBindings {
    type Output = ();

    const KIND: &str = "binding";

    fn purpose(&self) -> String {
        format!("have {} ports bound", self.0.len())
    }

    async fn call(&self, server: &PluginClient) -> Result<(), agent_rpc::Error> {
        server.get_devices_details_list_and_failed_devices(&self.0).await.map(drop)
    }
}

pub(super) fn start(_: &Settings, _: &View) -> Option<Box<dyn Feature>> {
    Some(Box::<HalfBound>::default())
}

impl Feature for HalfBound {
    fn conclude(&mut self, view: &View) {
        let is_unbound = |id| matches!(view.state(id), Some(PortState::Dead(Dead::Unbound)));
        self.unbound.retain(|&id, _| is_unbound(id));
        for (id, _) in view.vifs().filter(|&(id, _)| is_unbound(id)) {
            self.unbound.entry(id).or_default();
        }
    }

    fn calls(&mut self, view: &View) -> Vec<Call> {
        let (now, mut due) = (view.now(), Vec::new());
        for (&id, wait) in &mut self.unbound {
            let record = view.record(id).found().filter(|_| !view.is_provisional());
            if !record.is_some_and(|it| is_being_bound(it) && is_bound_to(it, view.host())) {
                *wait = None;
            } else if let Some(wait) = wait {
                if wait.is_ready(now) && !self.is_calling && due.len() < PORTS_PER_CALL {
                    warn!("the server has not finished binding port {id}, and is asked to");
                    wait.failed(now);
                    due.push(id);
                }
            } else {
                wait.insert(PATIENCE).failed(now);
            }
        }
        self.is_calling |= !due.is_empty();
        Vec::from_iter((!due.is_empty()).then(|| Call::new(FinishBindings(due))))
    }

    fn answer(&mut self, _: &View, _: Reply) {
        self.is_calling = false;
    }

    fn next_call(&self, now: Instant) -> Option<Instant> {
        self.unbound.values().flatten().filter_map(|wait| wait.pending(now)).min()
    }
}
