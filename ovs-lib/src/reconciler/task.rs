//! The task that keeps a reconciler's connection open, and watches for changes that others make.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tracing::{info, warn};

use crate::Bridge;
use crate::flow::{FlowKey, TableId};
use crate::openflow::{Connection, Error, FlowEvent, FlowMonitor, PacketSink, Scope};

/// A restarting switch forwards nothing until it has its flows back, so look for it often at first.
const EAGER_RETRY: Duration = Duration::from_millis(20);
const EAGER_PERIOD: Duration = Duration::from_secs(10);
const PATIENT_RETRY: Duration = Duration::from_millis(250);

/// Counts the occasions on which the bridge may have ceased to equal the ledger.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Revision {
    /// The bridge may have lost every flow between two connections.
    pub(super) connections: u64,
    /// The changes that others have made to flows in the scope.
    pub(super) drift: u64,
}

#[derive(Debug, Clone, Default)]
pub(super) struct State {
    pub(super) connection: Option<Connection>,
    pub(super) revision: Revision,
}

/// Where in the scope the ledger's `learn` actions write. Changes there are not drift.
#[derive(Debug, Clone, Default)]
pub(super) struct Learned {
    /// Tables and priorities.
    pub(super) targets: BTreeSet<(TableId, u16)>,
    /// The ledger's own flows at those priorities, which are still watched.
    pub(super) desired: HashSet<FlowKey>,
}

pub(super) struct Task {
    pub(super) bridge: Bridge,
    pub(super) scope: Scope,
    pub(super) learned: watch::Receiver<Learned>,
    pub(super) sinks: watch::Receiver<Vec<PacketSink>>,
    pub(super) state: watch::Sender<State>,
    pub(super) connection: watch::Sender<Option<Connection>>,
}

impl Task {
    pub(super) async fn run(mut self) {
        let name = self.bridge.name().to_owned();
        loop {
            let connection = self.connect().await;
            let monitor = match connection.monitor_scope(&self.scope).await {
                Ok(monitor) => Some(monitor),
                Err(error) if error.is_disconnect() => {
                    tokio::time::sleep(EAGER_RETRY).await;
                    continue;
                }
                Err(error) => {
                    warn!("changes to the flows of {name} will go unnoticed: {error}");
                    None
                }
            };
            self.forward_packets(&connection).await;
            if self.state.borrow().revision.connections > 0 {
                info!("reached bridge {name} again");
            }
            self.publish(Some(connection.clone()));
            let cause = self.watch(&connection, monitor).await;
            warn!("lost the connection to bridge {name}: {cause}");
            self.publish(None);
        }
    }

    async fn connect(&self) -> Connection {
        let start = Instant::now();
        let mut has_warned = false;
        loop {
            let error = match self.bridge.dial().await {
                Ok(connection) => return connection,
                Err(error) => error,
            };
            let is_eager = start.elapsed() < EAGER_PERIOD;
            if !is_eager && !std::mem::replace(&mut has_warned, true) {
                warn!("cannot reach bridge {}, and will keep trying: {error}", self.bridge.name());
            }
            tokio::time::sleep(if is_eager { EAGER_RETRY } else { PATIENT_RETRY }).await;
        }
    }

    /// Counts drift until the connection closes, and says why it did.
    async fn watch(&mut self, connection: &Connection, mut monitor: Option<FlowMonitor>) -> Error {
        loop {
            tokio::select! {
                Some(event) = async { monitor.as_mut()?.next().await } => {
                    if self.is_drift(&event) {
                        self.state.send_modify(|state| state.revision.drift += 1);
                    }
                }
                Ok(()) = self.sinks.changed() => self.forward_packets(connection).await,
                cause = connection.closed() => return cause,
            }
        }
    }

    async fn forward_packets(&mut self, connection: &Connection) {
        let sinks = self.sinks.borrow_and_update().clone();
        if let Err(error) = connection.forward_packets(&sinks).await
            && !error.is_disconnect()
        {
            warn!("bridge {} will send no packets: {error}", self.bridge.name());
        }
    }

    fn is_drift(&self, event: &FlowEvent) -> bool {
        let Some(key) = event.key() else { return true };
        let learned = self.learned.borrow();
        let is_learned =
            learned.targets.contains(&(key.table, key.priority)) && !learned.desired.contains(key);
        self.scope.contains(key) && !is_learned
    }

    fn publish(&self, connection: Option<Connection>) {
        self.state.send_modify(|state| {
            state.revision.connections += u64::from(connection.is_some());
            state.connection.clone_from(&connection);
        });
        self.connection.send_replace(connection);
    }
}

impl Drop for Task {
    /// A subscriber that outlives the reconciler must not keep the connection open.
    fn drop(&mut self) {
        self.publish(None);
    }
}
