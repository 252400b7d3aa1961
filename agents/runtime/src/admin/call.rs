//! Calls from the listeners to the daemon's main loop.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::report::{Reply, Status};

/// How long a client waits for the main loop before it is told that the loop is busy.
const LOOP_DEADLINE: Duration = Duration::from_secs(5);
/// How long the loop may leave calls unanswered before it counts as stuck. Each of the loop's own
/// waits has a shorter deadline.
pub(super) const STUCK_AFTER: Duration = Duration::from_secs(60);
/// How long a client has to send its request and take its reply.
pub(super) const CLIENT_DEADLINE: Duration = Duration::from_secs(30);

/// A question for the main loop. `Q` is the daemon's own kind of question.
#[derive(Debug)]
pub enum Call<Q> {
    /// A request for the daemon's status. One precedes each scrape, so this is the time to update
    /// gauges.
    Status(Responder<Status>),
    /// A query of the daemon's own. An error is a message for the operator.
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
pub(super) enum Request<Q> {
    Status,
    Config,
    Metrics,
    Query(Q),
}

/// The listeners' channel to the main loop.
#[derive(Debug)]
pub(super) struct LoopChannel<Q> {
    pub(super) calls: mpsc::Sender<Call<Q>>,
    /// When the oldest call was made that the loop has not yet taken.
    pub(super) silent_since: Mutex<Option<Instant>>,
}

impl<Q> LoopChannel<Q> {
    pub(super) async fn status(&self) -> Status {
        self.set_silence(|since| since.or(Some(Instant::now())));
        let Some(status) = self.call(LOOP_DEADLINE, Call::Status).await else {
            let busy = format!("it has not answered for {} s", self.silence().as_secs());
            return Status::default().check("loop", Err(busy));
        };
        status
    }

    pub(super) async fn query(&self, query: Q) -> Result<Reply, String> {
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

    pub(super) fn silence(&self) -> Duration {
        let since = *self.silent_since.lock().unwrap_or_else(PoisonError::into_inner);
        since.map(|since| since.elapsed()).unwrap_or_default()
    }

    pub(super) fn set_silence(&self, change: impl FnOnce(Option<Instant>) -> Option<Instant>) {
        let mut since = self.silent_since.lock().unwrap_or_else(PoisonError::into_inner);
        *since = change(*since);
    }
}
