//! The handle through which a program uses the switch's database.

use std::time::Duration;

use tokio::sync::watch;

use super::link::Link;
use super::session::Target;
use super::{Batch, Committed, Endpoint, Error, Replica, Results, Ticket, Transaction};

const DATABASE: &str = "Open_vSwitch";

/// The settings of a [`Client`] or a [`Database`](super::Database).
#[derive(Debug, Clone)]
#[must_use]
pub struct Options {
    pub(super) timeout: Duration,
    pub(super) probe_interval: Duration,
    pub(super) max_backoff: Duration,
    pub(super) max_message: usize,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<super::Tls>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            probe_interval: Duration::from_secs(10),
            max_backoff: Duration::from_secs(1),
            max_message: 64 << 20,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }
}

impl Options {
    /// The deadline for a transaction, for a wait on the switch, and for one attempt to connect
    /// and load the replica. The default is 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// After this much silence the client sends an echo, and after as much again it reconnects.
    /// The default is 10 s.
    pub fn probe_interval(self, probe_interval: Duration) -> Self {
        Self { probe_interval, ..self }
    }

    /// The longest pause between attempts to connect, which starts at 50 ms and doubles, less
    /// some jitter. The default is 1 s.
    pub fn max_backoff(self, max_backoff: Duration) -> Self {
        Self { max_backoff, ..self }
    }

    /// The largest message accepted, in bytes. The first snapshot must fit. The default is 64 MiB.
    pub fn max_message(self, max_message: usize) -> Self {
        Self { max_message, ..self }
    }

    /// The credentials for an `ssl:` endpoint.
    #[cfg(feature = "tls")]
    pub fn tls(self, tls: super::Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }
}

/// A connection to `ovsdb-server` that mends itself, and a [`Replica`] that it keeps current.
///
/// Clones share one connection, which closes with the last of them. Any number of transactions may
/// be in flight. When one returns, the replica already shows its changes.
#[derive(Debug, Clone)]
pub struct Client(Link<Replica>);

impl Client {
    /// A client with the default [`Options`]. See [`with_options`](Self::with_options).
    pub fn new(endpoint: Endpoint) -> Self {
        Self::with_options(endpoint, Options::default())
    }

    /// Starts connecting in the background, and returns at once.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn with_options(endpoint: Endpoint, options: Options) -> Self {
        let target =
            Target { database: DATABASE.into(), servers: endpoint.into(), membership: None };
        Self(Link::start(target, options, Replica::default()))
    }

    /// Where the server is.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.shared.target.servers[0]
    }

    /// The deadline of this client's calls.
    pub fn timeout(&self) -> Duration {
        self.0.timeout()
    }

    /// The latest replica: empty before the first connection, and stale between connections.
    pub fn replica(&self) -> Replica {
        self.0.replica()
    }

    /// A channel that signals every change of the replica, losing and regaining the server included.
    ///
    /// Clone what you borrow from it: a borrow that is held blocks the client.
    pub fn subscribe(&self) -> watch::Receiver<Replica> {
        self.0.subscribe()
    }

    /// The latest replica, waiting up to the timeout for a connection if there is none.
    pub async fn connected(&self) -> Result<Replica, Error> {
        self.0.connected(Replica::is_connected).await
    }

    /// A replica that shows everything that any program committed before this call, at the cost
    /// of a round trip.
    pub async fn refresh(&self) -> Result<Replica, Error> {
        self.0.refresh().await
    }

    /// Tries `find` on the replica now and after each change, until it finds something or `limit`
    /// has passed.
    pub async fn wait_for<T>(
        &self,
        limit: Duration,
        find: impl FnMut(&Replica) -> Option<T>,
    ) -> Option<T> {
        self.0.wait_for(limit, find).await
    }

    /// Cuts short the pause before the next attempt to connect, if the client is in one.
    pub fn retry_now(&self) {
        self.0.shared.retry.notify_waiters();
    }

    /// Runs a transaction, within the client's timeout.
    pub async fn transact(&self, transaction: Transaction) -> Result<Results, Error> {
        self.transact_within(self.timeout(), &transaction).await
    }

    /// Runs a transaction, within `limit`. That includes any wait for a connection.
    ///
    /// It is sent at most once, and not at all after the deadline or once this future is dropped.
    pub async fn transact_within(
        &self,
        limit: Duration,
        transaction: &Transaction,
    ) -> Result<Results, Error> {
        self.0.transact_within(limit, transaction).await
    }

    /// Commits a batch. The database then has it, but `ovs-vswitchd` may not have acted yet.
    /// An empty batch is not sent.
    pub async fn commit(&self, batch: Batch) -> Result<Committed, Error> {
        if batch.is_empty() {
            return Ok(Committed::default());
        }
        batch.outcome(&self.transact_within(self.timeout(), &batch.transaction).await?)
    }

    /// Waits up to the timeout until `ovs-vswitchd` has acted on a commit. By then each new
    /// interface has its OpenFlow port or its error, and any wipe of flows is over.
    pub async fn wait_applied(&self, ticket: Ticket) -> Result<(), Error> {
        let applied = |replica: &Replica| ticket.is_applied(replica).then_some(());
        self.wait_for(self.timeout(), applied).await.ok_or(Error::NotApplied(self.timeout()))
    }

    /// Commits a batch, and waits until `ovs-vswitchd` has acted on it and on all before it.
    pub async fn apply(&self, mut batch: Batch) -> Result<Committed, Error> {
        batch.bump_next_cfg();
        let committed = self.commit(batch).await?;
        if let Some(ticket) = committed.ticket {
            self.wait_applied(ticket).await?;
        }
        Ok(committed)
    }
}
