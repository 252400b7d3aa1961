//! The half of a client that is the same for every database: the handle on its session task.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::session::{Mirror, Request, Shared, Target, supervise};
use super::{Error, Options, Results, Transaction};

/// Transactions that may wait to be sent. Further callers wait for room, within their deadlines.
const QUEUE: usize = 64;

/// The task ends with the last clone.
#[derive(Debug, Clone)]
pub(super) struct Link<M> {
    pub(super) shared: Arc<Shared<M>>,
    requests: mpsc::Sender<Request>,
    _task: Arc<JoinSet<()>>,
}

impl<M: Mirror> Link<M> {
    pub(super) fn start(target: Target, options: Options, empty: M) -> Self {
        let shared = Arc::new(Shared::new(target, options, empty));
        let (requests, queue) = mpsc::channel(QUEUE);
        let _task = Arc::new(JoinSet::from_iter([supervise(shared.clone(), queue)]));
        Self { shared, requests, _task }
    }

    pub(super) fn timeout(&self) -> Duration {
        self.shared.options.timeout
    }

    pub(super) fn replica(&self) -> M {
        self.shared.replica.borrow().clone()
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<M> {
        self.shared.replica.subscribe()
    }

    pub(super) async fn connected(&self, is_connected: fn(&M) -> bool) -> Result<M, Error> {
        let live = |replica: &M| is_connected(replica).then(|| replica.clone());
        self.wait_for(self.timeout(), live).await.ok_or_else(|| self.shared.unavailable())
    }

    pub(super) async fn refresh(&self) -> Result<M, Error> {
        // The server sends the updates that it owes before any reply.
        self.transact_within(self.timeout(), &Transaction::new()).await?;
        Ok(self.replica())
    }

    pub(super) async fn wait_for<T>(
        &self,
        limit: Duration,
        mut find: impl FnMut(&M) -> Option<T>,
    ) -> Option<T> {
        let mut changes = self.subscribe();
        let search = async {
            loop {
                let replica = changes.borrow_and_update().clone();
                if let Some(found) = find(&replica) {
                    return Some(found);
                }
                changes.changed().await.ok()?;
            }
        };
        timeout(limit, search).await.ok().flatten()
    }

    pub(super) async fn transact_within(
        &self,
        limit: Duration,
        transaction: &Transaction,
    ) -> Result<Results, Error> {
        let params = transaction.encode(&self.shared.target.database)?;
        let (request, claim, reply) = Request::new(params);
        let exchange = async {
            self.requests.send(request).await.map_err(|_| self.shared.unavailable())?;
            reply.await.unwrap_or(Err(Error::Disconnected))
        };
        match timeout(limit, exchange).await {
            Ok(result) => transaction.decode(&result?),
            Err(_) if claim.take() => Err(self.shared.unavailable()),
            Err(_) => Err(Error::Timeout(limit)),
        }
    }
}
