//! What a client and its task both see.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::sync::{Notify, oneshot, watch};

use super::Membership;
use crate::ovsdb::{Endpoint, Error, Options, Servers};

/// A local copy of some tables, which a session keeps current.
pub(in crate::ovsdb) trait Mirror: Clone + Send + Sync + 'static {
    /// The method that starts the monitor, and the method of its notifications.
    const METHODS: (&'static str, &'static str);

    /// What to monitor, by table, of a database that has this schema.
    fn request(&self, schema: &Schema) -> Result<Value, Error>;

    /// A copy with no rows.
    fn emptied(&self) -> Self;

    /// Takes in a snapshot or a notification. After an error the copy is thrown away.
    fn apply(&mut self, updates: &str) -> Result<(), Error>;

    fn status(&mut self) -> &mut Status;
}

/// Which connection a [`Mirror`] comes from.
#[derive(Debug, Clone, Copy, Default)]
pub(in crate::ovsdb) struct Status {
    pub(in crate::ovsdb) is_connected: bool,
    pub(in crate::ovsdb) generation: u64,
}

#[derive(Deserialize)]
pub(in crate::ovsdb) struct Schema {
    pub(in crate::ovsdb) tables: BTreeMap<String, TableSchema>,
}

#[derive(Deserialize)]
pub(in crate::ovsdb) struct TableSchema {
    pub(in crate::ovsdb) columns: BTreeMap<String, IgnoredAny>,
}

/// A database, and where to look for it.
#[derive(Debug)]
pub(in crate::ovsdb) struct Target {
    pub(in crate::ovsdb) database: String,
    pub(in crate::ovsdb) servers: Servers,
    /// `None` takes any server that answers, and does not ask it about its cluster.
    pub(in crate::ovsdb) membership: Option<Membership>,
}

#[derive(Debug)]
pub(in crate::ovsdb) struct Shared<M> {
    pub(in crate::ovsdb) target: Target,
    pub(in crate::ovsdb) options: Options,
    pub(in crate::ovsdb) replica: watch::Sender<M>,
    pub(in crate::ovsdb) retry: Notify,
    attempts: Mutex<Attempts>,
}

#[derive(Debug, Default)]
struct Attempts {
    /// The server in use.
    server: Option<Endpoint>,
    /// Why each server has failed since the last connection was made, by its place in the list.
    failures: BTreeMap<usize, String>,
}

impl<M> Shared<M> {
    pub(in crate::ovsdb) fn new(target: Target, options: Options, empty: M) -> Self {
        let replica = watch::Sender::new(empty);
        Self { target, options, replica, retry: Notify::new(), attempts: Mutex::default() }
    }

    pub(in crate::ovsdb) fn server(&self) -> Option<Endpoint> {
        self.attempts().server.clone()
    }

    pub(in crate::ovsdb) fn unavailable(&self) -> Error {
        Error::Unavailable { endpoint: self.target.servers.to_string(), cause: self.cause() }
    }

    /// Why there is no connection: a reason for each server, in their order.
    pub(super) fn cause(&self) -> String {
        let attempts = self.attempts();
        let reason = |index| attempts.failures.get(&index).map_or("it does not answer", |it| it);
        Vec::from_iter((0..self.target.servers.len()).map(reason)).join("; ")
    }

    pub(super) fn note_server(&self, server: Option<&Endpoint>) {
        let mut attempts = self.attempts();
        attempts.server = server.cloned();
        if server.is_some() {
            attempts.failures.clear();
        }
    }

    /// Returns whether that server's last failure was another.
    pub(super) fn note_failure(&self, index: usize, cause: String) -> bool {
        self.attempts().failures.insert(index, cause.clone()) != Some(cause)
    }

    fn attempts(&self) -> MutexGuard<'_, Attempts> {
        self.attempts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The right to decide a request's fate. The session takes it to send the request, and the caller
/// to give up on it, so a caller that wins knows that the request will never be sent.
#[derive(Debug, Clone, Default)]
pub(in crate::ovsdb) struct Claim(Arc<AtomicBool>);

impl Claim {
    pub(in crate::ovsdb) fn take(&self) -> bool {
        !self.0.swap(true, Ordering::Relaxed)
    }
}

pub(super) type Reply = Result<String, Error>;

/// A transaction on its way to the socket.
#[derive(Debug)]
pub(in crate::ovsdb) struct Request {
    pub(super) params: String,
    pub(super) claim: Claim,
    pub(super) reply: oneshot::Sender<Reply>,
}

impl Request {
    pub(in crate::ovsdb) fn new(params: String) -> (Self, Claim, oneshot::Receiver<Reply>) {
        let (reply, receiver) = oneshot::channel();
        let claim = Claim::default();
        (Self { params, claim: claim.clone(), reply }, claim, receiver)
    }
}
