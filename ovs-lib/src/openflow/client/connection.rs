//! The handle on a connection.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::Range;
use std::path::Path;
use std::slice::from_ref;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use net_support::Gather;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{OnceCell, broadcast, mpsc, oneshot, watch};

use super::claims::ClaimGuard;
use super::exchange::{Bundle, Call, Exchange};
use super::packets::{PacketSink, PacketSinks};
use super::task::{Events, Job, Task};
use super::{Error, FlowMonitor, Options, Packets};
use crate::flow::{Action, Flow, FlowFilter, FlowKey, FlowMod, MeterId, OfPort, TableId};
use crate::openflow::codec::{Reply, Request};
use crate::openflow::diff::Comparison;
use crate::openflow::{AnnouncedPorts, FlowDiff, FlowEvent, FlowStats, Meter, Scope, SwitchError};

/// An OpenFlow 1.4 connection to one bridge.
///
/// Clones share the connection and may be used at once; it closes when the last is dropped. Every
/// method returns only after the switch has done the work, or with the reason why not. A closed
/// connection stays closed: the switch may have lost its flows meanwhile, so connecting again is
/// the caller's business.
#[derive(Clone, derive_more::Debug)]
#[debug("Connection({datapath_id:016x})")]
pub struct Connection {
    jobs: mpsc::Sender<Job>,
    shared: Arc<Shared>,
    datapath_id: u64,
}

/// Changes that the switch has admitted to a bundle. If this is dropped, the bundle expires.
pub(crate) struct FilledBundle {
    connection: Connection,
    bundle: Bundle,
}

impl FilledBundle {
    pub(crate) async fn commit(self) -> Result<(), Error> {
        self.connection.end(self.bundle).await.map(drop)
    }
}

#[derive(Default)]
struct Shared {
    last_xid: AtomicU32,
    /// Why the task ended. It is set before the task lets go of any job.
    failure: OnceLock<Error>,
    events: Events,
    monitoring: OnceCell<()>,
    packets: PacketSinks,
    ports: watch::Sender<AnnouncedPorts>,
    /// Whether the switch has been asked to speak unasked, of packets and of ports.
    listening: OnceCell<()>,
}

impl Connection {
    /// Connects to a bridge's management socket, such as `/run/openvswitch/br-int.mgmt`.
    pub async fn connect_unix(path: impl AsRef<Path>) -> Result<Self, Error> {
        Options::default().connect_unix(path).await
    }

    /// Connects to a bridge that has a `ptcp:` controller.
    pub async fn connect_tcp(address: SocketAddr) -> Result<Self, Error> {
        Options::default().connect_tcp(address).await
    }

    /// Takes over a stream on which hellos have been exchanged.
    pub(super) async fn start(
        stream: impl AsyncRead + AsyncWrite + Send + 'static,
        address: String,
        options: Options,
    ) -> Result<Self, Error> {
        let (jobs, mut queue) = mpsc::channel(1);
        let shared = Arc::<Shared>::default();
        let connection = Self { jobs, shared: shared.clone(), datapath_id: 0 };
        tokio::spawn(async move {
            let Shared { events, packets, ports, .. } = &*shared;
            let mut task =
                Task::new(address, options, events.clone(), packets.clone(), ports.clone());
            if let Err(error) = task.run(stream, &mut queue).await {
                shared.failure.get_or_init(|| error);
            }
        });
        let features = connection.call("a handshake", Request::Features, None, |id, reply| {
            if let Reply::Features { datapath_id } = reply {
                *id = Some(datapath_id);
            }
        });
        let datapath_id = features.await?.ok_or(Error::Version)?;
        Ok(Self { datapath_id, ..connection })
    }

    /// The number that identifies the bridge: its `datapath_id` column, read as hex.
    pub fn datapath_id(&self) -> u64 {
        self.datapath_id
    }

    /// Whether the connection has closed.
    pub fn is_closed(&self) -> bool {
        self.jobs.is_closed()
    }

    /// Waits until the connection closes, and says why it did.
    pub async fn closed(&self) -> Error {
        self.jobs.closed().await;
        self.failure()
    }

    /// Makes a round trip, after which the switch has handled everything that it was sent before.
    pub async fn barrier(&self) -> Result<(), Error> {
        // Every exchange ends in a barrier.
        self.command("a barrier", Request::Echo(&[])).await
    }

    /// Applies changes in order, as one: no packet sees only some of them, and if any fails none
    /// is applied. The error then names that one. Nothing is sent for an empty list.
    ///
    /// If the call is cancelled, the changes are applied either all or not at all.
    pub async fn commit(&self, changes: impl IntoIterator<Item = FlowMod>) -> Result<(), Error> {
        self.bundle(changes.into_iter().collect(), Bundle::new).await.map(drop)
    }

    /// As [`commit`](Self::commit), in one round trip, for changes that the switch is sure to admit
    /// to a bundle. If it turns one away, it commits the others.
    pub(crate) async fn commit_unchecked(&self, changes: Vec<FlowMod>) -> Result<(), Error> {
        self.bundle(changes, Bundle::unchecked).await.map(drop)
    }

    /// The first half of a [`commit`](Self::commit), which has the switch admit the changes.
    pub(crate) async fn fill(&self, changes: Vec<FlowMod>) -> Result<FilledBundle, Error> {
        let xids = self.xids(changes.len() as u32 + 1);
        let bundle = self.run(xids.clone(), Bundle::new(changes, xids)).await?;
        match bundle.failure.clone() {
            None => Ok(FilledBundle { connection: self.clone(), bundle }),
            Some(failure) => self.end(bundle).await.and(Err(failure)),
        }
    }

    /// The flows that a filter chooses, in no particular order.
    pub async fn dump_flows(&self, filter: &FlowFilter) -> Result<Vec<Flow>, Error> {
        self.fold_flows(from_ref(filter), Vec::new(), |flows, stats| flows.push(stats.flow)).await
    }

    /// As [`dump_flows`](Self::dump_flows), with each flow's counters.
    pub async fn dump_flow_stats(&self, filter: &FlowFilter) -> Result<Vec<FlowStats>, Error> {
        self.fold_flows(from_ref(filter), Vec::new(), Vec::push).await
    }

    /// The flows in a scope, in no particular order. No other table is read.
    pub async fn dump_scope(&self, scope: &Scope) -> Result<Vec<Flow>, Error> {
        let filters = self.filters(scope, &[]).await?;
        let mut flows =
            self.fold_flows(&filters, Vec::new(), |flows, stats| flows.push(stats.flow)).await?;
        flows.retain(|flow| scope.contains(&flow.key));
        Ok(flows)
    }

    /// How many flows each table holds. It takes the same time however many there are.
    pub async fn count_flows(&self) -> Result<BTreeMap<TableId, u32>, Error> {
        Ok(self.table_stats().await?.iter().map(|stats| (stats.table, stats.flows)).gather())
    }

    /// Deletes the flows of a table that output to a port.
    pub async fn delete_flows_to(&self, table: TableId, port: OfPort) -> Result<(), Error> {
        let what = format!("deleting the flows to port {port}");
        self.command(what, Request::DeleteFlowsTo(table, port)).await
    }

    /// What [`sync_flows`](Self::sync_flows) would change. This changes nothing.
    pub async fn diff_flows(
        &self,
        scope: &Scope,
        desired: impl IntoIterator<Item = Flow>,
    ) -> Result<FlowDiff, Error> {
        let desired = Vec::from_iter(desired);
        if let Some(stray) = desired.iter().find(|flow| !scope.has_table(flow.key.table)) {
            return Err(Error::OutOfScope(stray.key.to_string()));
        }
        let filters = self.filters(scope, &desired).await?;
        let state = (scope.clone().excluding_learned(&desired), Comparison::new(desired));
        let (_, comparison) = self
            .fold_flows(&filters, state, |(scope, comparison), stats| {
                comparison.see(&stats.flow, scope.contains(&stats.flow.key));
            })
            .await?;
        Ok(comparison.finish())
    }

    /// Makes the flows in a scope equal to the desired ones, in one [`commit`](Self::commit), and
    /// says what that took. Flows that are already right are not touched.
    ///
    /// Nothing is deleted from a table and priority that the scope excludes, or that a `learn`
    /// among the desired flows writes to. Of several desired flows with one key, the last counts.
    /// What others change between the dump and the commit is missed: start a
    /// [monitor](Self::monitor_flows) first to hear of it.
    pub async fn sync_flows(
        &self,
        scope: &Scope,
        desired: impl IntoIterator<Item = Flow>,
    ) -> Result<FlowDiff, Error> {
        let diff = self.diff_flows(scope, desired).await?;
        let added = diff.added.len();
        // The diff is taken apart and put together again, to avoid holding its flows twice.
        let changes = self.bundle(diff.into_mods(), Bundle::new).await?;
        let mut diff = FlowDiff::default();
        for change in changes {
            match change {
                FlowMod::Add(flow) if diff.added.len() < added => diff.added.push(flow),
                FlowMod::Add(flow) => diff.changed.push(flow),
                FlowMod::DeleteStrict(key) => diff.deleted.push(key),
                _ => unreachable!("a diff deletes by key"),
            }
        }
        Ok(diff)
    }

    /// Reports every later change to the bridge's flows, learned ones included, except those made
    /// through this connection. After [`Lost`](crate::openflow::FlowEvent::Lost), some of those
    /// may be reported too. The monitor keeps the connection open.
    pub async fn monitor_flows(&self) -> Result<FlowMonitor, Error> {
        let events = self.subscribe();
        // The id is fresh in case an earlier call was cancelled after the switch had heard it.
        let start = || self.command("a flow monitor", Request::MonitorFlows(self.xids(1).start));
        self.shared.monitoring.get_or_try_init(start).await?;
        Ok(FlowMonitor { events, connection: self.clone() })
    }

    /// As [`monitor_flows`](Self::monitor_flows), but the switch reports only on a scope's tables.
    /// The monitors of one connection all hear what any of them has asked for.
    pub async fn monitor_scope(&self, scope: &Scope) -> Result<FlowMonitor, Error> {
        let events = self.subscribe();
        let filters = scope.filters(|_| true);
        let start = |filter| Request::MonitorSomeFlows(self.xids(1).start, filter);
        let requests: Vec<_> = filters.iter().map(start).collect();
        self.call_all("a flow monitor", &requests, (), |(), _| ()).await?;
        Ok(FlowMonitor { events, connection: self.clone() })
    }

    fn subscribe(&self) -> broadcast::Receiver<Box<FlowEvent>> {
        let monitors = &self.shared.events.monitors;
        monitors.get_or_init(|| broadcast::Sender::new(FlowMonitor::CAPACITY)).subscribe()
    }

    /// Has the monitors pass over these flows' addition through another connection, as they would
    /// through this one. Keep the guard until a later request here has been answered.
    pub(crate) fn claim_additions<'a>(
        &self,
        keys: impl Iterator<Item = &'a FlowKey>,
    ) -> ClaimGuard {
        self.shared.events.claims.claim(keys)
    }

    /// The packets that the bridge sends to its controller from now on. The stream keeps the
    /// connection open, and ends when that closes.
    pub async fn packets(&self) -> Result<Packets, Error> {
        let (sink, packets) = PacketSink::new();
        self.forward_packets(from_ref(&sink)).await?;
        let connection = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = connection.closed() => {}
                () = sink.queue.closed() => {}
            }
        });
        Ok(packets)
    }

    /// Feeds these sinks for as long as they live. Only the first sink costs a round trip.
    pub(crate) async fn forward_packets(&self, sinks: &[PacketSink]) -> Result<(), Error> {
        for sink in sinks {
            self.shared.packets.add(sink);
            self.listen().await?;
        }
        Ok(())
    }

    /// The ports that the bridge gets from now on. The channel wakes its reader for each new one.
    pub async fn announced_ports(&self) -> Result<watch::Receiver<AnnouncedPorts>, Error> {
        self.listen().await.map(|()| self.shared.ports.subscribe())
    }

    async fn listen(&self) -> Result<(), Error> {
        let request = || self.command("a request for packets", Request::SendPackets);
        self.shared.listening.get_or_try_init(request).await.copied()
    }

    /// Adds a meter, which must exist before a flow can use it.
    pub async fn add_meter(&self, meter: &Meter) -> Result<(), Error> {
        self.command(format!("adding meter {}", meter.id), Request::AddMeter(meter)).await
    }

    /// Adds meters in one round trip. After a refusal, any of the others may have been added.
    pub(crate) async fn add_meters(&self, meters: &[&Meter]) -> Result<(), Error> {
        let requests = Vec::from_iter(meters.iter().map(|meter| Request::AddMeter(meter)));
        self.call_all("adding meters", &requests, (), |(), _| ()).await
    }

    /// As [`delete_meter`](Self::delete_meter), for several in one round trip.
    pub(crate) async fn delete_meters(&self, meters: &[MeterId]) -> Result<(), Error> {
        let requests = Vec::from_iter(meters.iter().copied().map(Request::DeleteMeter));
        self.call_all("deleting meters", &requests, (), |(), _| ()).await
    }

    /// Changes a meter, and keeps the flows that use it.
    pub async fn modify_meter(&self, meter: &Meter) -> Result<(), Error> {
        self.command(format!("changing meter {}", meter.id), Request::ModifyMeter(meter)).await
    }

    /// Deletes a meter, if it exists, **and every flow that uses it**.
    pub async fn delete_meter(&self, meter: MeterId) -> Result<(), Error> {
        self.command(format!("deleting meter {meter}"), Request::DeleteMeter(meter)).await
    }

    /// Stops or resumes all output, floods included, on those of these ports that exist. The
    /// setting lasts until the port is deleted or the switch restarts.
    pub async fn set_forwarding(
        &self,
        ports: &BTreeSet<OfPort>,
        forwards: bool,
    ) -> Result<(), Error> {
        const RETRIES: usize = 3;

        let mut retries = 0..RETRIES;
        loop {
            let mut due = self.dump_ports().await?;
            due.retain(|found| found.forwards != forwards && ports.contains(&found.port));
            if due.is_empty() {
                return Ok(());
            }
            match self.command("a change of ports", Request::SetForwarding(&due, forwards)).await {
                // One has gone, or taken another address, since the dump.
                Err(Error::Refused { reason, .. })
                    if reason.kind == SwitchError::PORT_MOD_FAILED && retries.next().is_some() => {}
                outcome => return outcome,
            }
        }
    }

    /// Forgets every tracked connection in a zone. Bridges of one datapath share their zones.
    pub async fn flush_conntrack_zone(&self, zone: u16) -> Result<(), Error> {
        self.command(format!("flushing zone {zone}"), Request::FlushConntrackZone(zone)).await
    }

    /// Runs actions on an Ethernet frame, as if it had come in on `in_port`, which may be
    /// [`OfPort::CONTROLLER`].
    pub async fn packet_out(
        &self,
        in_port: OfPort,
        actions: &[Action],
        frame: &[u8],
    ) -> Result<(), Error> {
        self.command("a packet", Request::PacketOut(in_port, actions, frame)).await
    }

    /// Commits changes, and hands them back.
    async fn bundle(
        &self,
        changes: Vec<FlowMod>,
        open: fn(Vec<FlowMod>, Range<u32>) -> Bundle,
    ) -> Result<Vec<FlowMod>, Error> {
        if changes.is_empty() {
            return Ok(changes);
        }
        let xids = self.xids(changes.len() as u32 + 1);
        self.end(self.run(xids.clone(), open(changes, xids)).await?).await
    }

    /// Commits a bundle that has been filled, or discards it if the switch has refused a change.
    async fn end(&self, mut bundle: Bundle) -> Result<Vec<FlowMod>, Error> {
        if !bundle.has_ended {
            bundle.conclude();
            bundle = self.run(bundle.xids.clone(), bundle).await?;
        }
        bundle.failure.map_or(Ok(bundle.changes), Err)
    }

    /// What to dump of a scope that should hold these flows.
    async fn filters(&self, scope: &Scope, desired: &[Flow]) -> Result<Vec<FlowFilter>, Error> {
        /// How many flows of others are worth reading past, to find a stray among them.
        const FEW: usize = 1024;

        let counts = if scope.is_narrowed() { self.count_flows().await? } else { BTreeMap::new() };
        Ok(scope.filters(|table| {
            let ours = desired.iter().filter(|flow| flow.key.table == table).count();
            counts.get(&table).is_some_and(|&count| count as usize > ours + FEW)
        }))
    }

    async fn fold_flows<T: Send + 'static>(
        &self,
        filters: &[FlowFilter],
        state: T,
        each: fn(&mut T, FlowStats),
    ) -> Result<T, Error> {
        let requests: Vec<_> = filters.iter().map(Request::DumpFlows).collect();
        let dump =
            self.call_all("a dump of flows", &requests, (state, each), |(state, each), reply| {
                if let Reply::Flows(flows) = reply {
                    flows.into_iter().for_each(|stats| each(state, stats));
                }
            });
        Ok(dump.await?.0)
    }

    async fn command(&self, what: impl Display, request: Request<'_>) -> Result<(), Error> {
        self.call(what, request, (), |(), _| ()).await
    }

    /// Sends one request, and folds its replies into `state` as they arrive.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        what: impl Display,
        request: Request<'_>,
        state: T,
        fold: fn(&mut T, Reply),
    ) -> Result<T, Error> {
        self.call_all(what, &[request], state, fold).await
    }

    /// The same for several requests, in one round trip.
    async fn call_all<T: Send + 'static>(
        &self,
        what: impl Display,
        requests: &[Request<'_>],
        state: T,
        fold: fn(&mut T, Reply),
    ) -> Result<T, Error> {
        let xids = self.xids(1);
        let mut call = Call { request: Vec::new(), state, fold, refusal: None };
        let encode = |request: &Request<'_>| request.encode(xids.start, &mut call.request);
        if let Err(reason) = requests.iter().try_for_each(encode) {
            return Err(Error::Invalid { request: what.to_string(), index: None, reason });
        }
        let call = self.run(xids, call).await?;
        match call.refusal {
            Some(reason) => Err(Error::Refused { request: what.to_string(), index: None, reason }),
            None => Ok(call.state),
        }
    }

    async fn run<E: Exchange>(&self, xids: Range<u32>, exchange: E) -> Result<E, Error> {
        let (done, finished) = oneshot::channel();
        let job = Job { xids, exchange: Box::new(exchange), received: 0, done };
        self.jobs.send(job).await.map_err(|_| self.failure())?;
        let exchange: Box<dyn Any> = finished.await.map_err(|_| self.failure())?;
        Ok(*exchange.downcast().expect("the task returns the exchange that it was given"))
    }

    /// Reserves consecutive xids. Zero is never one of them.
    fn xids(&self, count: u32) -> Range<u32> {
        let after = |last: u32| if last < u32::MAX - count { last } else { 0 };
        let last = (self.shared.last_xid)
            .update(Ordering::Relaxed, Ordering::Relaxed, |last| after(last) + count);
        after(last) + 1..after(last) + 1 + count
    }

    fn failure(&self) -> Error {
        self.shared.failure.get().cloned().unwrap_or(Error::Closed)
    }
}
