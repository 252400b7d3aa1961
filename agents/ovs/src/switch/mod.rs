//! The agent's hold on Open vSwitch: its database, and a connection to each managed bridge.

mod channel;
mod conntrack;
mod fabric;
mod flows;
pub(crate) mod shaping;
pub(crate) mod snooping;
mod support;
mod tables;
mod topology;
pub(crate) mod trunk;
mod upgrade;
pub(crate) mod veth;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use agent_pipeline::firewall::{Driver, Snooping};
use agent_runtime::admin::Counter;
use futures_util::future::OptionFuture;
use ovs_lib::openflow::{self, Connection, Listener};
use ovs_lib::ovsdb::{self, Batch, Replica};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tracing::{info, warn};

use self::channel::{Channel, ChannelState};
use self::conntrack::Conntrack;
pub(crate) use self::conntrack::Zones;
pub(crate) use self::fabric::{Fabric, preview};
pub(crate) use self::flows::{Culprit, FlowWriter, Purge, WriteError};
pub(crate) use self::support::check_support;
pub(crate) use self::topology::{
    Ends, Peer, Topology, ancillary_bridges, bridge_row, tunnel_ports,
};
use crate::Error;
use crate::config::{BridgeId, Layout, LinkKind, PerBridge, Settings};
use crate::tools::metrics::Instruments;

const RETRY: Duration = Duration::from_millis(250);

pub(crate) struct Switch {
    layout: Layout,
    pub(crate) database: ovsdb::Client,
    pub(crate) writers: PerBridge<FlowWriter>,
    pub(crate) conntrack: Conntrack,
    /// Whether `ovs-vswitchd` may not have applied all that the database says. Until it has, tags
    /// and OpenFlow ports there cannot be trusted.
    is_unsettled: bool,
    /// The links whose veth pair is known to be up or, for a patch, known to be gone.
    is_tended: PerBridge<bool>,
    /// How many flows of ours the tunnel bridge's learning table has room for, once that is known.
    unicast_flows: Option<u32>,
    repairs: Counter,
    pub(crate) snooping: watch::Receiver<Option<Snooping>>,
    wake: Arc<Notify>,
    _tasks: JoinSet<()>,
}

impl Switch {
    /// Waits until no other agent holds the controller port. Meanwhile, `obstacle` says so.
    pub(crate) async fn claim(settings: &Settings, obstacle: &RefCell<String>) -> Listener {
        let bind = async || settings.openflow.bind(settings.layout.controller).await;
        patiently(obstacle, "the controller port; is another agent running?", bind).await
    }

    /// Waits for the switch for as long as it takes, and refuses one that cannot do the job.
    /// Meanwhile, `obstacle` says what it is waiting for.
    pub(crate) async fn connect(
        settings: &Settings,
        listener: Listener,
        instruments: &Instruments,
        obstacle: &RefCell<String>,
    ) -> Result<Self, Error> {
        let layout = settings.layout.clone();
        let database = settings.ovsdb.connect();
        patiently(obstacle, "Open vSwitch", async || {
            database.connected().await?;
            database.apply(Batch::new()).await
        })
        .await;
        check_support(&database.replica(), &layout)?;

        let mut tasks = JoinSet::new();
        let (accepted_sender, accepted) = watch::channel(HashMap::new());
        tasks.spawn(channel::accept_controllers(listener, accepted_sender));
        tasks.spawn(upgrade::watch(database.clone(), layout.clone()));
        let wake = Arc::new(Notify::new());

        // The first flows must agree with it already, or a restart would change them twice.
        let first = snooping::read(&settings.control(), &layout, &database.replica()).await;
        let (table, snooping) = watch::channel(first.unwrap_or_default());
        if layout.igmp.snooping && settings.firewall.driver != Driver::Noop {
            let wake = Arc::clone(&wake);
            tasks.spawn(snooping::follow(
                settings.control(),
                layout.clone(),
                database.clone(),
                table,
                wake,
            ));
        }

        let writers = layout.bridges.map(|bridge| {
            let (state, receiver) = watch::channel(ChannelState::default());
            let channel = Channel {
                bridge: bridge.name.clone(),
                scope: settings.scope(bridge),
                socket: settings.management_socket(bridge),
                options: settings.openflow,
                database: database.clone(),
                accepted: accepted.clone(),
                state,
                wake: Arc::clone(&wake),
                reconnects: instruments.reconnects.clone(),
            };
            tasks.spawn(channel.run());
            FlowWriter::new(
                &bridge.name,
                settings.scope(bridge),
                receiver,
                instruments.repairs.clone(),
            )
        });
        let bridge = writers[BridgeId::INTEGRATION].subscribe();
        let conntrack =
            Conntrack::start(settings, bridge, Arc::clone(&wake), instruments.refusals.clone());
        let is_tended = layout.bridges.map(|_| false);
        Ok(Self {
            layout,
            database,
            writers,
            conntrack,
            is_unsettled: false,
            is_tended,
            unicast_flows: None,
            repairs: instruments.repairs.clone(),
            snooping,
            wake,
            _tasks: tasks,
        })
    }

    /// Waits until a bridge connects, disconnects or has its flows changed, or a conntrack zone
    /// nears its limit. It is cancel safe.
    pub(crate) async fn changed(&self) {
        self.wake.notified().await;
    }

    pub(crate) fn is_up(&self) -> bool {
        self.database.replica().is_connected() && self.writers[BridgeId::INTEGRATION].is_connected()
    }

    /// The parts of the switch that cannot be reached.
    pub(crate) fn faults(&self) -> Vec<String> {
        let database = (!self.database.replica().is_connected())
            .then(|| format!("the database at {} cannot be reached", self.database.endpoint()));
        let away = self.layout.bridges.iter().filter(|&(id, _)| !self.writers[id].is_connected());
        database
            .into_iter()
            .chain(away.map(|(_, bridge)| format!("bridge {} cannot be reached", bridge.name)))
            .collect()
    }

    /// Sets the bridges up if they need it, and returns a view of the database that the switch has
    /// applied. While the database is away, that is the last one known.
    pub(crate) async fn survey(&mut self) -> Result<Replica, Error> {
        self.set_up().await?;
        // A switch that restarted may have given its ports other numbers.
        for (_, writer) in self.writers.iter_mut() {
            self.is_unsettled |= writer.refresh();
        }
        // Waiting for a switch that has gone would keep the heartbeat and the probes from saying so.
        if self.is_unsettled && self.writers[BridgeId::INTEGRATION].connection().is_ok() {
            self.apply(Batch::new()).await?;
        }
        for id in self.layout.bridges.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            match self.writers[id].is_stuck_open().await {
                Ok(true) => self.close(id).await?,
                Err(source) if !source.is_disconnect() => return Err(self.failed(id)(source)),
                // Its channel wakes the loop when it is back.
                Ok(false) | Err(_) => {}
            }
        }
        Ok(self.database.replica())
    }

    async fn set_up(&mut self) -> Result<(), ovsdb::Error> {
        // A short probe interval takes a second step, which the switch must not merge with the first.
        for _ in 0..2 {
            let replica = self.database.replica();
            let setup = fabric::configure_bridges(&replica, &self.layout, self.unicast_flows);
            if setup.is_empty() {
                break;
            }
            if self.is_unsettled {
                self.apply_while(Batch::new(), None).await?;
            }
            info!("setting up the bridges");
            // The switch may drop a bridge's flows as it applies this.
            self.writers.iter_mut().for_each(|(_, writer)| writer.doubt());
            // That may cut the bridges' connections too.
            self.apply_while(setup, None).await?;
        }
        Ok(())
    }

    /// Rids a bridge of the hidden fail-open flow, which only a flush of all its flows removes. The
    /// others are put back at once, since the server may be away, or behind this very bridge.
    async fn close(&mut self, id: BridgeId) -> Result<(), Error> {
        let replica = self.database.replica();
        let Some(row) = bridge_row(&replica, &self.layout, id) else { return Ok(()) };
        let connection = self.writers[id].connection().map_err(self.failed(id))?.clone();
        let snapshot = connection.snapshot().await.map_err(self.failed(id))?;
        let mut batch = Batch::new();
        batch.edit(row.id).remove_controllers();
        self.writers[id].doubt();
        self.apply_while(batch, None).await?;
        warn!("repaired bridge {}, whose hidden fail-open flow took every packet", row.name);
        self.repairs.add("fail_open", 1);
        self.set_up().await?;
        connection.restore(snapshot).await.map_err(self.failed(id))
    }

    /// Makes room for so many flows of ours in the tunnel bridge's learning table. The room that
    /// is over is given back only after [`fit_room`](Self::fit_room).
    pub(crate) async fn make_room(&mut self, unicast_flows: u32) -> Result<(), ovsdb::Error> {
        self.fit_room(self.unicast_flows.map_or(unicast_flows, |room| room.max(unicast_flows)))
            .await
    }

    /// Call it when the table holds just so many flows of ours.
    pub(crate) async fn fit_room(&mut self, unicast_flows: u32) -> Result<(), ovsdb::Error> {
        self.unicast_flows = Some(unicast_flows);
        let (replica, mut batch) = (self.database.replica(), Batch::new());
        if let Some(id) = self.layout.overlay.as_ref().map(|overlay| overlay.bridge)
            && let Some(row) = bridge_row(&replica, &self.layout, id)
        {
            fabric::configure_tables(
                &mut batch,
                &replica,
                &self.layout,
                (id, row.id),
                self.unicast_flows,
            );
        }
        if batch.is_empty() { Ok(()) } else { self.apply(batch).await }
    }

    pub(crate) fn failed(&self, bridge: BridgeId) -> impl FnOnce(openflow::Error) -> Error {
        move |source| Error::Flows { bridge: self.layout.bridges[bridge].name.clone(), source }
    }

    /// Commits edits, and waits until the switch has applied them, or has gone.
    pub(crate) async fn apply(&mut self, batch: Batch) -> Result<(), ovsdb::Error> {
        let bridge = self.writers[BridgeId::INTEGRATION].connection().ok().cloned();
        self.apply_while(batch, bridge).await
    }

    /// Gives up as soon as the database, or `bridge`, is lost.
    async fn apply_while(
        &mut self,
        batch: Batch,
        bridge: Option<Connection>,
    ) -> Result<(), ovsdb::Error> {
        if !self.database.replica().is_connected() {
            return Err(ovsdb::Error::Disconnected);
        }
        let mut replicas = self.database.subscribe();
        self.is_unsettled = true;
        tokio::select! {
            biased;
            applied = self.database.apply(batch) => drop(applied?),
            _ = replicas.wait_for(|replica| !replica.is_connected()) => return Err(ovsdb::Error::Disconnected),
            Some(_) = OptionFuture::from(bridge.as_ref().map(Connection::closed)) => return Err(ovsdb::Error::Disconnected),
        }
        self.is_unsettled = false;
        Ok(())
    }

    /// Whether a bridge and the integration bridge both have the flows for their link.
    pub(crate) fn is_guarded(&self, bridge: BridgeId) -> bool {
        [BridgeId::INTEGRATION, bridge].into_iter().all(|id| self.writers[id].is_in_step())
    }

    /// Makes the veth pairs that are missing. A pair is down until both its ends are guarded.
    ///
    /// Returns whether the ports of one had to be removed, to be added again.
    pub(crate) async fn tend_veths(
        &mut self,
        replica: &Replica,
        topology: &Topology,
    ) -> Result<bool, Error> {
        let mut stale = Batch::new();
        for (bridge, link) in self.layout.links() {
            let LinkKind::Veth { mtu } = link.kind else {
                // A link that has become a patch leaves its veth pair behind.
                if topology.links[bridge].is_joined
                    && !std::mem::replace(&mut self.is_tended[bridge], true)
                    && let Err(error) = veth::delete(&link.inner).await
                {
                    warn!("cannot delete the unused veth pair {}: {error}", link.inner);
                }
                continue;
            };
            let (ends, up) = ([&link.inner, &link.outer], topology.links[bridge].is_whole);
            let is_running = |end: &&String| {
                replica
                    .interface_named(end)
                    .is_some_and(|row| row.link_state.as_deref() == Some("up"))
            };
            let is_due = match up {
                true => {
                    !(self.is_tended[bridge] && ends.iter().all(is_running))
                        && self.is_guarded(bridge)
                }
                false => bridge_row(replica, &self.layout, bridge).is_some(),
            };
            if !is_due {
                continue;
            }
            let failed = |source| Error::Veth { name: link.inner.clone(), source };
            let is_new = veth::create(link).await.map_err(failed)?;
            self.is_tended[bridge] = up && !is_new;
            veth::configure(link, mtu, self.is_tended[bridge]).await.map_err(failed)?;
            // The userspace datapath goes on holding a device that has gone.
            if is_new && up {
                ends.iter()
                    .filter_map(|end| replica.port_named(end))
                    .for_each(|port| stale.delete_port(port.id));
            }
        }
        if stale.is_empty() {
            return Ok(false);
        }
        self.apply(stale).await?;
        Ok(true)
    }
}

/// Tries until it works, and says once what it waits for.
async fn patiently<T, E: std::fmt::Display>(
    obstacle: &RefCell<String>,
    what: &str,
    attempt: impl AsyncFn() -> Result<T, E>,
) -> T {
    let mut has_warned = false;
    obstacle.replace(format!("waiting for {what}"));
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => obstacle.replace(format!("waiting for {what} ({error})")),
        };
        if !std::mem::replace(&mut has_warned, true) {
            warn!("{}", obstacle.borrow());
        }
        tokio::time::sleep(RETRY).await;
    }
}
