//! How operators and monitors ask a running daemon questions.
//!
//! [`Admin`] serves a unix socket for the daemon's subcommands and, if `[metrics] listen` is set, HTTP
//! for `/metrics`, `/healthz` and `/readyz`. All reading and writing happens in tasks of its own. The
//! main loop sees only whole, well-formed [`Call`]s, so no client can hold it up.

mod bundle;
mod call;
mod client;
mod discovery;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod http;
mod listener;
mod metrics;
mod reach;
mod report;
mod selector;
mod settings;
mod socket;
mod subcommands;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use self::call::LoopChannel;
pub use self::call::{Call, Responder};
use self::listener::MAX_CLIENTS;
use self::metrics::Exposition;
pub use self::metrics::{Counter, Gauge, Histogram, Metrics};
pub use self::report::{Findings, Reply, Status, Table, by_prefix};
pub use self::selector::{PortNames, PortSelector, SelectorError};
pub use self::subcommands::Subcommands;
use crate::config::InForce;
use crate::{Config, ConfigError, Program};

crate::options! {
    pub(crate) struct AdminOptions {
        metrics {
            /// The `address:port` that serves `/metrics`, `/healthz` and `/readyz`. Unset is off.
            listen: Option<SocketAddr>,
        }
    }
}

/// Where a daemon answers.
#[derive(Debug, Clone)]
pub struct Endpoints {
    socket: PathBuf,
    http: Option<SocketAddr>,
    settings: InForce,
}

impl Endpoints {
    /// The socket is `PROGRAM.sock` under `state_path`.
    pub fn read(config: &Config) -> Result<Self, ConfigError> {
        let http = config.read::<AdminOptions>()?.listen;
        Ok(Self { socket: socket_path(config)?, http, settings: config.in_force() })
    }
}

/// It reads one option alone, so that a fault in another does not cut an operator off.
fn socket_path(config: &Config) -> Result<PathBuf, ConfigError> {
    let directory: PathBuf = config.get("DEFAULT", "state_path")?;
    Ok(directory.join(socket_name(config.program())))
}

fn socket_name(program: &Program) -> String {
    format!("{}.sock", program.name)
}

/// A daemon's listeners. Dropping it closes them.
#[derive(Debug)]
pub struct Admin<Q> {
    calls: mpsc::Receiver<Call<Q>>,
    channel: Arc<LoopChannel<Q>>,
    _listeners: JoinSet<()>,
}

impl<Q: DeserializeOwned + Send + 'static> Admin<Q> {
    /// Starts to listen. An address that cannot be had is logged and tried again: it never stops a daemon.
    pub fn start(endpoints: &Endpoints, metrics: Metrics) -> Self {
        let (sender, calls) = mpsc::channel(MAX_CLIENTS);
        let channel = Arc::new(LoopChannel { calls: sender, silent_since: Mutex::new(None) });
        let mut listeners = JoinSet::new();
        let metrics = Arc::new(Exposition::new(metrics));
        let records = socket::Records {
            settings: Some(endpoints.settings.clone()),
            metrics: Arc::clone(&metrics),
        };
        listeners.spawn(socket::serve(endpoints.socket.clone(), Arc::clone(&channel), records));
        if let Some(address) = endpoints.http {
            listeners.spawn(http::serve(address, Arc::clone(&channel), metrics));
        }
        Self { calls, channel, _listeners: listeners }
    }

    /// Waits for the next call. It is cancel safe, so it can be a branch of the main loop's `select!`.
    pub async fn next(&mut self) -> Call<Q> {
        let Some(call) = self.calls.recv().await else { return std::future::pending().await };
        // The loop is alive, even if this call's client has given up.
        self.channel.set_silence(|_| None);
        call
    }
}
