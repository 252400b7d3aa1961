//! Having the server finish a binding that it has left half done.
//!
//! The server first stores a port's new host, and then tries its drivers. If it dies in between,
//! nothing resumes the work, and the port stays unbound for good. Asking for the port's details
//! makes the server bind it. That also changes its status, which brings a push if the binding had
//! in fact been finished and only its push was lost.
//!
//! A binding that has failed is tried again in the same way. The cause may have passed, as when
//! this agent seemed dead, or the server's database was away.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use agent_rpc::PluginClient;
use agent_rpc::resources::Port;
use net_support::Backoff;
use neutron_types::PortId;
use tracing::warn;

use crate::config::Settings;
use crate::extension::{Call, Feature, Reply, Rpc, View};
use crate::host::{Dead, PortState};

/// Every binding is half done for a moment, so the first wait leaves a busy server its time.
/// A failure may be lasting, so the waits grow long.
const PATIENCE: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(600));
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
            if !record.is_some_and(|it| awaits_binding(it, view.host())) {
                *wait = None;
            } else if let Some(wait) = wait {
                if wait.is_ready(now) && !self.is_calling && due.len() < PORTS_PER_CALL {
                    warn!(
                        "port {id} has this host but no binding, so the server is asked to bind it"
                    );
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

fn awaits_binding(port: &Port, host: &str) -> bool {
    let binding = port.active_binding().filter(|it| it.host == host);
    binding.is_some_and(|it| matches!(&*it.vif_type, "unbound" | "binding_failed"))
}
