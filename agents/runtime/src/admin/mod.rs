//! How operators and monitors ask a running daemon questions.
//!
//! [`Admin`] serves a unix socket for the daemon's subcommands and, if `[metrics] listen` is set, HTTP
//! for `/metrics`, `/healthz` and `/readyz`. All reading and writing happens in tasks of its own. The
//! main loop sees only whole, well-formed [`Call`]s, so no client can hold it up.

mod client;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod http;
mod metrics;
mod reach;
mod report;
mod socket;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, timeout};

pub use self::client::Subcommands;
pub use self::metrics::{Counter, Gauge, Histogram, Metrics};
pub use self::report::{Findings, Reply, Status, Table, by_prefix};
use crate::{CommonOptions, Config, ConfigError};

/// How long a client waits for the main loop before it is told that the loop is busy.
const LOOP_DEADLINE: Duration = Duration::from_secs(5);
/// How long the loop may leave calls unanswered before it counts as stuck. Every wait of its own has
/// a shorter deadline.
const STUCK_AFTER: Duration = Duration::from_secs(60);
/// How long a client has to send its request and take its reply.
const CLIENT_DEADLINE: Duration = Duration::from_secs(30);
const MAX_CLIENTS: usize = 32;
const MAX_REQUEST: usize = 8192;
/// How much of an overlong request is read and thrown away, so that its sender hears the refusal.
const MAX_DISCARDED: u64 = 1 << 20;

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
}

impl Endpoints {
    /// The socket is `PROGRAM.sock` under `state_path`.
    pub fn read(config: &Config) -> Result<Self, ConfigError> {
        let directory = config.read::<CommonOptions>()?.state_path;
        let socket = directory.join(format!("{}.sock", config.program().name));
        Ok(Self { socket, http: config.read::<AdminOptions>()?.listen })
    }
}

/// A question for the main loop. `Q` is the daemon's own kind of question.
#[derive(Debug)]
pub enum Call<Q> {
    /// How is it? This also precedes each scrape, so it is the time to bring gauges up to date.
    Status(Responder<Status>),
    /// Anything else. An error is a message for the operator.
    Query(Q, Responder<Result<Reply, String>>),
}

/// Takes the answer to a [`Call`].
#[derive(Debug)]
pub struct Responder<T>(oneshot::Sender<T>);

impl<T> Responder<T> {
    /// Sends the answer. It never waits, and a client that has gone is no error.
    pub fn send(self, answer: T) {
        let _ = self.0.send(answer);
    }
}

/// What a client writes to the socket, as one line of JSON.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request<Q> {
    Status,
    Query(Q),
}

/// A daemon's listeners. Dropping it closes them.
#[derive(Debug)]
pub struct Admin<Q> {
    calls: mpsc::Receiver<Call<Q>>,
    line: Arc<Line<Q>>,
    _listeners: JoinSet<()>,
}

impl<Q: DeserializeOwned + Send + 'static> Admin<Q> {
    /// Starts to listen. An address that cannot be had is logged and tried again: it never stops a daemon.
    pub fn start(endpoints: &Endpoints, metrics: Metrics) -> Self {
        let (sender, calls) = mpsc::channel(MAX_CLIENTS);
        let line = Arc::new(Line { calls: sender, silent_since: Mutex::new(None) });
        let mut listeners = JoinSet::new();
        listeners.spawn(socket::serve(endpoints.socket.clone(), Arc::clone(&line)));
        if let Some(address) = endpoints.http {
            listeners.spawn(http::serve(address, Arc::clone(&line), Arc::new(metrics)));
        }
        Self { calls, line, _listeners: listeners }
    }

    /// Waits for the next call. It is cancel safe, so it can be a branch of the main loop's `select!`.
    pub async fn next(&mut self) -> Call<Q> {
        let Some(call) = self.calls.recv().await else { return std::future::pending().await };
        // The loop is alive, even if this call's client has given up.
        self.line.set_silence(|_| None);
        call
    }
}

/// The listeners' line to the main loop.
#[derive(Debug)]
struct Line<Q> {
    calls: mpsc::Sender<Call<Q>>,
    /// When the first of the calls that the loop has yet to take was made.
    silent_since: Mutex<Option<Instant>>,
}

impl<Q> Line<Q> {
    async fn status(&self) -> Status {
        self.set_silence(|since| since.or(Some(Instant::now())));
        let Some(status) = self.call(LOOP_DEADLINE, Call::Status).await else {
            let busy = format!("it has not answered for {} s", self.silence().as_secs());
            return Status::default().check("loop", Err(busy));
        };
        status
    }

    async fn query(&self, query: Q) -> Result<Reply, String> {
        let answer =
            self.call(CLIENT_DEADLINE / 2, |responder| Call::Query(query, responder)).await;
        answer.unwrap_or_else(|| Err("the agent is too busy to answer".into()))
    }

    async fn call<T>(
        &self,
        deadline: Duration,
        call: impl FnOnce(Responder<T>) -> Call<Q>,
    ) -> Option<T> {
        let (responder, answer) = oneshot::channel();
        let exchange = async {
            self.calls.send(call(Responder(responder))).await.ok()?;
            answer.await.ok()
        };
        timeout(deadline, exchange).await.ok()?
    }

    fn silence(&self) -> Duration {
        let since = *self.silent_since.lock().unwrap_or_else(PoisonError::into_inner);
        since.map(|since| since.elapsed()).unwrap_or_default()
    }

    fn set_silence(&self, change: impl FnOnce(Option<Instant>) -> Option<Instant>) {
        let mut since = self.silent_since.lock().unwrap_or_else(PoisonError::into_inner);
        *since = change(*since);
    }
}

/// A listener's clients. When there are too many the oldest goes, so idle ones cannot lock a probe out.
#[derive(Default)]
struct Clients {
    tasks: JoinSet<()>,
    oldest_first: VecDeque<AbortHandle>,
}

impl Clients {
    fn admit(&mut self, client: impl Future<Output = std::io::Result<()>> + Send + 'static) {
        while self.tasks.try_join_next().is_some() {}
        self.oldest_first.retain(|task| !task.is_finished());
        if self.oldest_first.len() >= MAX_CLIENTS {
            self.oldest_first.pop_front().inspect(AbortHandle::abort);
        }
        // A client's failure is its own affair.
        let task = self.tasks.spawn(async { drop(timeout(CLIENT_DEADLINE, client).await) });
        self.oldest_first.push_back(task);
    }
}

/// Sends the whole of a reply. Closing with some of the request unread would reset the connection.
async fn finish(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    reply: &[u8],
) -> std::io::Result<()> {
    stream.write_all(reply).await?;
    stream.shutdown().await?;
    tokio::io::copy(&mut stream.take(MAX_DISCARDED), &mut tokio::io::sink()).await.map(drop)
}

/// Tries until it can listen, and says once why it cannot.
async fn listen_patiently<T, F>(place: String, listen: impl Fn() -> F) -> T
where
    F: Future<Output = std::io::Result<T>>,
{
    let mut has_warned = false;
    loop {
        match listen().await {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("cannot listen on {place}, and will keep trying: {error}");
            }
            Err(_) => {}
        }
        pause().await;
    }
}

async fn pause() {
    tokio::time::sleep(Duration::from_secs(1)).await;
}
