//! A client for any database, with the caller's own types for its rows.

mod tables;

use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::sync::watch;

pub(super) use self::tables::new_row;
pub use self::tables::{RowChange, Tables};
use super::link::Link;
use super::session::{Membership, Target};
use super::{Endpoint, Error, Options, Results, Servers, Table, Transaction};

/// Which database a [`Database`] uses, and which of its tables it replicates.
#[derive(Debug, Clone)]
#[must_use]
pub struct DatabaseSpec {
    name: String,
    pub(super) tables: Tables,
    membership: Membership,
    options: Options,
}

impl DatabaseSpec {
    /// The database with this name, such as `OVN_Northbound`, with no table replicated.
    pub fn new(name: impl Into<String>) -> Self {
        let (tables, options) = Default::default();
        Self { name: name.into(), tables, membership: Membership::Leader, options }
    }

    /// Replicates the table of `T`, in place of any other type for that table.
    ///
    /// Only the columns that `T` has fields for are monitored, or all of them if it has a
    /// flattened field. A field renamed to `_uuid` gets the row's id. A field that is an `Option`
    /// or has a default may name a column that the server lacks.
    ///
    /// A row that does not [decode](super::Row::decode) ends the connection, so that the replica
    /// is never wrong in silence. Calls then fail with the reason.
    pub fn table<T: Table + DeserializeOwned + Send + Sync + 'static>(mut self) -> Self {
        self.tables.add_table::<T>();
        self
    }

    /// Uses any server that is in touch with its cluster, or a relay, and not only the leader.
    ///
    /// This spreads the load of readers. Such a server may lag, and the replica may show a
    /// transaction's changes only after the transaction has returned.
    pub fn any_member(self) -> Self {
        Self { membership: Membership::Any, ..self }
    }

    /// Sets the deadlines, the limits and the credentials.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Starts connecting in the background, and returns at once.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn connect(self, servers: impl Into<Servers>) -> Database {
        let Self { name, tables, membership, options } = self;
        let target =
            Target { database: name, servers: servers.into(), membership: Some(membership) };
        Database(Link::start(target, options, tables))
    }
}

/// A connection to any OVSDB database that mends itself, and [`Tables`] that it keeps current.
///
/// Of a cluster's servers it uses the leader, and moves when the leader does. It passes over a
/// server that is cut off from its cluster, or whose data is older than some that it has seen.
/// Clones share one connection. When a transaction returns, the replica shows its changes.
///
/// ```no_run
/// use ovs_lib::ovsdb::{DatabaseSpec, Servers, Table, Transaction};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Switch {
///     name: String,
/// }
///
/// impl Table for Switch {
///     const NAME: &'static str = "Logical_Switch";
/// }
///
/// # async fn example() -> Result<(), ovs_lib::ovsdb::Error> {
/// let servers: Servers = "tcp:192.0.2.1:6641,tcp:192.0.2.2:6641,tcp:192.0.2.3:6641".parse()?;
/// let north = DatabaseSpec::new("OVN_Northbound").table::<Switch>().connect(servers);
/// let mut transaction = Transaction::new();
/// let id = transaction.insert_row(&Switch { name: "sw0".into() })?;
/// north.transact(transaction).await?;
/// assert_eq!(north.replica().get(id).unwrap().name, "sw0");
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Database(Link<Tables>);

impl Database {
    /// The server in use, if there is a connection.
    pub fn server(&self) -> Option<Endpoint> {
        self.0.shared.server()
    }

    /// The latest replica: empty before the first connection, and stale between connections.
    pub fn replica(&self) -> Tables {
        self.0.replica()
    }

    /// A channel that signals every change of the replica, losing and regaining a server included.
    ///
    /// Clone what you borrow from it: a borrow that is held blocks the client.
    pub fn subscribe(&self) -> watch::Receiver<Tables> {
        self.0.subscribe()
    }

    /// The latest replica, waiting up to the timeout for a connection if there is none.
    pub async fn connected(&self) -> Result<Tables, Error> {
        self.0.connected(Tables::is_connected).await
    }

    /// A replica that shows all that the server had committed before this call.
    pub async fn refresh(&self) -> Result<Tables, Error> {
        self.0.refresh().await
    }

    /// Tries `find` on the replica now and after each change, until it finds something or `limit`
    /// has passed.
    pub async fn wait_for<T>(
        &self,
        limit: Duration,
        find: impl FnMut(&Tables) -> Option<T>,
    ) -> Option<T> {
        self.0.wait_for(limit, find).await
    }

    /// Runs a transaction, within the timeout. That includes any wait for a connection.
    ///
    /// It is sent at most once. If the leader changes meanwhile, it fails with
    /// [`Error::Disconnected`], and only the next replica tells whether it was committed.
    pub async fn transact(&self, transaction: Transaction) -> Result<Results, Error> {
        self.0.transact_within(self.0.timeout(), &transaction).await
    }
}
