//! The agent's hold on Open vSwitch: its database, and a reconciler for each managed bridge.

mod backlog;
mod conntrack;
mod dataplane;
mod iptables;
mod links;
mod megaflows;
mod newcomers;
mod seal;
mod settling;
pub(crate) mod snooping;
mod support;
mod upgrade;
pub(crate) mod veth;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use agent_pipeline::firewall::{Driver, Snooping};
use agent_pipeline::tables::int;
use futures_util::future::join_all;
use ovs_lib::control::Control;
use ovs_lib::openflow::{self, Connection, Listener};
use ovs_lib::ovsdb::{self, Batch};
use ovs_lib::{Bridge, BridgeError, ControllerPort, Reconciler};
use ovs_polling::{AlwaysPoll, MonitorPolling, PollingManager};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tracing::{info, warn};

use self::conntrack::Conntrack;
use self::iptables::Iptables;
use self::newcomers::Newcomers;
pub(crate) use self::support::check_support;
use crate::Error;
use crate::config::{BridgeId, Layout, PerBridge, Role, Settings};
use crate::database::{bridge_row, bridges};
use crate::features::drops;
use crate::tools::metrics::Instruments;

const RETRY: Duration = Duration::from_millis(250);

pub(crate) struct Switch {
    layout: Layout,
    database: ovsdb::Client,
    polling: Box<dyn PollingManager>,
    bridges: PerBridge<Bridge>,
    reconcilers: PerBridge<Reconciler>,
    newcomers: Newcomers,
    packets: Option<backlog::Backlog>,
    control: Control,
    conntrack: Conntrack,
    pub(crate) iptables: Iptables,
    pub(crate) drops: drops::Watcher,
    snooping: watch::Receiver<Option<Snooping>>,
    /// Told when the conntrack zones or the snooping table call for other flows, or meters are lost.
    datapath_changed: Arc<Notify>,
    /// Told when the agent has changed flows or tags.
    forwarding_changed: Arc<Notify>,

    /// Whether `ovs-vswitchd` may not have applied all that the database says. Until it has, tags
    /// and OpenFlow ports there cannot be trusted.
    is_unsettled: bool,
    /// The bridges with a new connection, whose ports may have other numbers than the database says.
    is_reconnected: PerBridge<bool>,
    must_wipe: PerBridge<bool>,
    /// The links whose veth pair is known to be up or, for a patch, known to be gone.
    is_tended: PerBridge<bool>,
    /// How many flows of ours the tunnel bridge's learning table has room for, once that is known.
    unicast_flows: Option<u32>,
    /// The reconnections to the database and to the bridges that the metric has counted.
    reconnects: [u64; 2],
    instruments: Instruments,
    _tasks: JoinSet<()>,
}

impl Switch {
    /// Waits until no other agent holds the controller port. Meanwhile, `wait_reason` says so.
    pub(crate) async fn claim(settings: &Settings, wait_reason: &RefCell<String>) -> Listener {
        let bind = async || settings.openflow.bind(settings.layout.controller).await;
        wait_for(wait_reason, "the controller port; is another agent running?", bind).await
    }

    /// Waits for the switch for as long as it takes, and refuses one that cannot do the job.
    /// Meanwhile, `wait_reason` says what it is waiting for.
    pub(crate) async fn connect(
        settings: &Settings,
        (listener, database): (Listener, ovsdb::Client),
        wants_packets: bool,
        instruments: &Instruments,
        wait_reason: &RefCell<String>,
    ) -> Result<Self, Error> {
        let layout = settings.layout.clone();
        wait_for(wait_reason, "Open vSwitch", async || {
            settling::wait_for_switch(&database, &settings.control()).await
        })
        .await;
        check_support(&database.replica(), &layout)?;

        let (mut tasks, wake) = (JoinSet::new(), Arc::new(Notify::new()));
        let controller_port = ControllerPort::new(listener);
        tasks.spawn(upgrade::watch(database.clone(), layout.clone()));
        let forwarding_changed = Arc::new(Notify::new());
        if layout.datapath_type == "netdev" {
            // Another agent's changes may have left stale flows too.
            forwarding_changed.notify_one();
            tasks.spawn(megaflows::keep_true(settings.control(), Arc::clone(&forwarding_changed)));
        }
        // The first flows must agree with it already, or a restart would change them twice.
        let first = snooping::read(&settings.control(), &layout, &database.replica()).await;
        let (table, snooping) = watch::channel(first.unwrap_or_default());
        if layout.igmp.snooping && settings.firewall.driver != Driver::Noop {
            let (control, layout, database) =
                (settings.control(), layout.clone(), database.clone());
            tasks.spawn(snooping::follow(control, layout, database, table, Arc::clone(&wake)));
        }

        let bridge = |managed: &_| {
            settings.bridge(&database, managed).with_controller_port(controller_port.clone())
        };
        let reconcilers = layout.bridges.map(|it| {
            let reconciler = bridge(it).reconciler(settings.scope(it)).in_one_trip();
            match it.role {
                Role::Integration => reconciler.preloading(int::private_to),
                _ => reconciler,
            }
        });
        let integration = &reconcilers[BridgeId::INTEGRATION];
        let refusals = instruments.refusals.clone();
        let interval = settings.polling_interval;
        Ok(Self {
            polling: match settings.minimize_polling {
                true => Box::new(MonitorPolling::new(
                    database.clone(),
                    interval,
                    settings.respawn_interval,
                )),
                false => Box::new(AlwaysPoll::new(interval)),
            },
            bridges: layout.bridges.map(bridge),
            packets: wants_packets.then(|| backlog::Backlog::new(integration.packets())),
            drops: drops::Watcher::start(settings, integration, Arc::clone(&wake), instruments),
            control: settings.control(),
            conntrack: Conntrack::start(
                settings,
                integration.subscribe(),
                Arc::clone(&wake),
                refusals,
            ),
            reconcilers,
            newcomers: Newcomers::default(),
            iptables: Iptables::new(instruments.clone()),
            snooping,
            datapath_changed: wake,
            forwarding_changed,
            is_unsettled: false,
            is_reconnected: layout.bridges.map(|_| false),
            must_wipe: layout.bridges.map(|_| settings.drop_flows_on_start),
            is_tended: layout.bridges.map(|_| false),
            unicast_flows: None,
            reconnects: [database.replica().generation() - 1, 0],
            instruments: instruments.clone(),
            _tasks: tasks,
            layout,
            database,
        })
    }

    pub(crate) async fn stop(self) {
        self.conntrack.stop().await;
    }

    pub(crate) fn control(&self) -> Control {
        self.control.clone()
    }

    pub(crate) fn is_connected(&self, bridge: BridgeId) -> bool {
        self.reconcilers[bridge].is_connected()
    }

    /// How many packets for the features have found the agent's queue full.
    pub(crate) fn dropped_packets(&self) -> u64 {
        self.packets.as_ref().map_or(0, backlog::Backlog::dropped)
    }

    /// The parts of the switch that cannot be reached.
    pub(crate) fn faults(&self) -> Vec<String> {
        let database = (!self.database.replica().is_connected())
            .then(|| format!("the database at {} cannot be reached", self.database.endpoint()));
        let away = self.layout.bridges.iter().filter(|&(id, _)| !self.is_connected(id));
        let bridges = away.map(|(_, bridge)| format!("bridge {} cannot be reached", bridge.name));
        database.into_iter().chain(bridges).collect()
    }

    fn count_reconnects(&mut self) {
        let bridges = self.reconcilers.iter().map(|(_, it)| it.connections().saturating_sub(1));
        let counts = [self.database.replica().generation() - 1, bridges.sum()];
        for (index, peer) in ["database", "bridge"].into_iter().enumerate() {
            self.instruments.reconnects.add(peer, counts[index] - self.reconnects[index]);
        }
        self.reconnects = counts;
    }

    async fn set_up(&mut self) -> Result<(), ovsdb::Error> {
        // A short probe interval takes a second step, which the switch must not merge with the first.
        for _ in 0..2 {
            let setup =
                bridges::configure(&self.database.replica(), &self.layout, self.unicast_flows);
            if setup.is_empty() {
                break;
            }
            if self.is_unsettled {
                self.apply_while(Batch::new(), None).await?;
            }
            info!("setting up the bridges");
            // The switch may drop a bridge's flows as it applies this, and cut its connections.
            self.reconcilers.iter_mut().for_each(|(_, reconciler)| reconciler.doubt());
            self.apply_while(setup, None).await?;
        }
        Ok(())
    }

    /// Rids the bridges of the hidden fail-open flow, where they have that.
    async fn repair_fail_open(&mut self) -> Result<(), Error> {
        let ask = async |(id, bridge): (_, &mut Reconciler)| (id, bridge.is_stuck_open().await);
        for (id, is_stuck) in join_all(self.reconcilers.iter_mut().map(ask)).await {
            match is_stuck {
                Ok(true) => self.unstick(id).await?,
                Err(source) if !source.is_disconnect() => return Err(self.failed(id)(source)),
                // Its reconciler wakes the loop when the bridge is back.
                Ok(false) | Err(_) => {}
            }
        }
        Ok(())
    }

    async fn unstick(&mut self, id: BridgeId) -> Result<(), Error> {
        self.reconcilers[id].doubt();
        match self.bridges[id].repair_fail_open(&bridges::spec(&self.layout)).await {
            Ok(is_repaired) => self.instruments.repairs.add("fail_open", is_repaired.into()),
            Err(BridgeError::Ovsdb(error)) => return Err(error.into()),
            Err(BridgeError::OpenFlow(source)) => return Err(self.failed(id)(source)),
            // The bridge has gone meanwhile.
            Err(error) => warn!("cannot repair a bridge that is stuck in fail-open mode: {error}"),
        }
        Ok(())
    }

    /// Gives the tunnel bridge's learning table room for so many flows of ours.
    async fn set_room(&mut self, bridge: BridgeId, unicast_flows: u32) -> Result<(), ovsdb::Error> {
        self.unicast_flows = Some(unicast_flows);
        let (replica, mut batch) = (self.database.replica(), Batch::new());
        if let Some(row) = bridge_row(&replica, &self.layout, bridge) {
            bridges::configure_tables(
                &mut batch,
                &replica,
                &self.layout,
                (bridge, row.id),
                self.unicast_flows,
            );
        }
        if batch.is_empty() { Ok(()) } else { self.commit(batch).await }
    }

    fn failed(&self, bridge: BridgeId) -> impl FnOnce(openflow::Error) -> Error {
        Error::flows(&self.layout, bridge)
    }

    /// Runs requests on the integration bridge.
    async fn request<T>(
        &self,
        requests: impl AsyncFnOnce(&Connection) -> Result<T, openflow::Error>,
    ) -> Result<T, Error> {
        let id = BridgeId::INTEGRATION;
        async { requests(self.reconcilers[id].connection()?).await }.await.map_err(self.failed(id))
    }
}

/// Tries until it works, and says once what it waits for.
async fn wait_for<T, E: std::fmt::Display>(
    wait_reason: &RefCell<String>,
    what: &str,
    attempt: impl AsyncFn() -> Result<T, E>,
) -> T {
    let mut has_warned = false;
    wait_reason.replace(format!("waiting for {what}"));
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => wait_reason.replace(format!("waiting for {what} ({error})")),
        };
        if !std::mem::replace(&mut has_warned, true) {
            warn!("{}", wait_reason.borrow());
        }
        tokio::time::sleep(RETRY).await;
    }
}
