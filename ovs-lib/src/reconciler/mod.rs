//! Keeping a bridge equal to a ledger, through restarts of the switch and changes by others.

mod forms;
mod installed;
mod lanes;
mod outcome;
mod preload;
mod task;
mod write;

use tokio::sync::watch;
use tokio::task::JoinSet;

use self::forms::Forms;
use self::installed::Installed;
pub use self::outcome::{Culprit, Purge, WriteError, Written};
use self::preload::PortOf;
use self::task::{Learned, Revision, State, Task};
use crate::Bridge;
use crate::flow::{Flow, FlowKey, Group, GroupId, MeterId, OfPort};
use crate::openflow::{Connection, Error, Meter, PacketSink, Packets, Scope};

/// Keeps the flows, groups and meters in a [`Scope`] of one bridge equal to a
/// [`Ledger`](crate::flow::Ledger).
///
/// A background task keeps a connection open and counts *drift*: changes that others make to the
/// flows in the scope. A write normally sends only what changed in the ledger. After drift or a
/// reconnection, it compares the whole ledger with the bridge. Use one ledger with one reconciler.
///
/// The switch reports no changes to groups or meters. One that another program alters is put right
/// only by the next full comparison, which [`doubt`](Self::doubt) can ask for.
///
/// ```no_run
/// use ovs_lib::Bridge;
/// use ovs_lib::flow::Ledger;
/// use ovs_lib::openflow::Scope;
///
/// # async fn example(bridge: Bridge) -> Result<(), Box<dyn std::error::Error>> {
/// let mut ledger = Ledger::default();
/// ledger.set("switching", ["priority=0,actions=NORMAL".parse()?]);
/// let mut reconciler = bridge.reconciler(Scope::all());
/// loop {
///     match reconciler.write(&mut ledger).await {
///         Err(error) if !error.is_disconnect() => return Err(error.into()),
///         _ => reconciler.changed().await,
///     }
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct Reconciler {
    bridge: Bridge,
    scope: Scope,
    live: watch::Receiver<State>,
    /// The task's state at the last refresh.
    state: State,
    /// When the bridge was last known to equal the ledger.
    in_step: Option<Revision>,
    /// When the bridge was last known not to be stuck in fail-open mode.
    vetted: Option<Revision>,
    meters: Installed<MeterId, Meter>,
    groups: Installed<GroupId, Group>,
    /// What the bridge has accepted, if bundles of such flows may go [in one trip](Self::in_one_trip).
    forms: Option<Forms>,
    /// Set if large writes may be [preloaded](Self::preloading).
    port_of: Option<PortOf>,
    learned: watch::Sender<Learned>,
    sinks: watch::Sender<Vec<PacketSink>>,
    connection: watch::Receiver<Option<Connection>>,
    /// Dropping it ends the connection.
    _task: JoinSet<()>,
}

impl Bridge {
    /// Starts a reconciler, which connects in the background with a connection of its own. The
    /// bridge need not exist yet.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn reconciler(&self, scope: Scope) -> Reconciler {
        let (state, live) = watch::channel(State::default());
        let (connection_sender, connection) = watch::channel(None);
        let (learned, sinks) = (watch::Sender::default(), watch::Sender::default());
        let task = Task {
            bridge: self.clone(),
            scope: scope.clone(),
            learned: learned.subscribe(),
            sinks: sinks.subscribe(),
            state,
            connection: connection_sender,
        };
        Reconciler {
            bridge: self.clone(),
            meters: Installed::new(scope.meters()),
            groups: Installed::new(scope.has_groups().then_some(GroupId(0)..=GroupId(u32::MAX))),
            scope,
            live,
            state: State::default(),
            in_step: None,
            vetted: None,
            forms: None,
            port_of: None,
            learned,
            sinks,
            connection,
            _task: JoinSet::from_iter([task.run()]),
        }
    }
}

impl Reconciler {
    /// Lets a write take one round trip in place of three, if the bridge has accepted flows of the
    /// same forms before: with the same tables, matched bits and kinds of action.
    ///
    /// Such a bundle is committed without waiting to hear whether the switch admitted every flow to
    /// it. So ask for this only if no flow can hold a value that the switch rejects, such as a port
    /// number out of range. The write would fail, but its other flows would be in force.
    #[must_use]
    pub fn in_one_trip(self) -> Self {
        Self { forms: Some(Forms::default()), ..self }
    }

    /// Lets a large write go several times as fast, by loading flows that no packet can reach yet
    /// over further connections to the management socket. The rest follows as one bundle, so
    /// packets still see all of the write or none of it. Two kinds of flow go ahead:
    ///
    /// - While table 0 is empty, as after a restart of the switch, those of every other table.
    /// - Those that are private to a port, if the bridge has none for that port yet.
    ///
    /// `port_of` names the port that a flow is private to, if there is one. Such a flow must decide
    /// a packet's fate only by way of flows that enter the ledger with the port's first private
    /// flow. An example is a port's filter, in a table that only the port's entry flow leads to.
    ///
    /// A write that fails may leave such flows on the bridge, until the next write. Do not ask for
    /// this if another program's flows may lead into yours.
    #[must_use]
    pub fn preloading(self, port_of: fn(&FlowKey) -> Option<OfPort>) -> Self {
        Self { port_of: Some(port_of), ..self }
    }

    /// Waits until the bridge has connected, disconnected or drifted since the last call of this
    /// or of [`refresh`](Self::refresh). It is cancel safe.
    pub async fn changed(&mut self) {
        if self.live.changed().await.is_err() {
            // The task ends only with its runtime.
            std::future::pending().await
        }
    }

    /// Picks up the present connection and count of drift. Returns whether the connection is a new
    /// one, after which the bridge's ports may have other numbers.
    pub fn refresh(&mut self) -> bool {
        let before = self.state.revision.connections;
        self.state = self.live.borrow_and_update().clone();
        self.state.revision.connections != before
    }

    /// The connection as of the last refresh. Flow changes made through it are not seen as drift.
    pub fn connection(&self) -> Result<&Connection, Error> {
        self.state.connection.as_ref().ok_or(Error::Closed)
    }

    /// Whether there is a connection now, whatever the last refresh found.
    pub fn is_connected(&self) -> bool {
        self.live.borrow().connection.as_ref().is_some_and(|connection| !connection.is_closed())
    }

    /// How many connections have been made so far.
    pub fn connections(&self) -> u64 {
        self.live.borrow().revision.connections
    }

    /// A channel that holds the present connection, for other tasks to use.
    pub fn subscribe(&self) -> watch::Receiver<Option<Connection>> {
        self.connection.clone()
    }

    /// Whether the bridge confirmed the last write, and no refresh has found drift or another
    /// connection since.
    pub fn is_in_step(&self) -> bool {
        self.state.connection.is_some() && self.in_step == Some(self.state.revision)
    }

    /// Forgets what the bridge holds, so that the next write compares all of it.
    pub fn doubt(&mut self) {
        (self.in_step, self.vetted) = (None, None);
    }

    /// As [`Connection::is_stuck_open`]. The hidden flow comes only with a flush, so the switch is
    /// asked only after a reconnection, drift or [`doubt`](Self::doubt).
    pub async fn is_stuck_open(&mut self) -> Result<bool, Error> {
        let now = Some(self.state.revision);
        if self.vetted != now && self.connection()?.is_stuck_open().await? {
            return Ok(true);
        }
        self.vetted = now;
        Ok(false)
    }

    /// The bridge's flows in the scope.
    pub async fn dump(&self) -> Result<Vec<Flow>, Error> {
        self.connection()?.dump_scope(&self.scope).await
    }

    /// The packets that the bridge sends to its controller, over this and every later connection.
    ///
    /// The switch is asked for them in the background, and at the latest by the next write. The
    /// stream ends when the reconciler is dropped.
    pub fn packets(&self) -> Packets {
        let (sink, packets) = PacketSink::new();
        self.sinks.send_modify(|sinks| {
            sinks.retain(|sink| !sink.queue.is_closed());
            sinks.push(sink);
        });
        packets
    }
}
