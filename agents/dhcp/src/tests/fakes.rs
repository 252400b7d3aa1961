//! A server and a host that hold state, take time, and fail when told to.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use agent_runtime::saved::StateFile;
use agent_runtime::{Args, Config, Daemon};
use async_trait::async_trait;
use dhcp_driver::{DhcpDriver, Error, FixedIp, Network, Outcome, Port, Segment, Subnet};
use futures_util::{StreamExt, stream};
use neutron_types::{MacAddr, NetworkId, PortId, SegmentId, SegmentationId, SubnetId};
use tempfile::TempDir;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::agent::{self, Backends, Input};
use crate::metrics::Instruments;
use crate::neutron::{
    Event, Listing, Load, NetworkInfo, Neutron, PortRecord, PortRequest, ServerError, Snapshot,
    WantedAddress,
};
use crate::serve::resume;
use crate::state::{HostIdentity, Pacing, State};

pub(super) const RESERVED: &str = "reserved_dhcp_port";
const HOST: &str = "node1";
const CALL_DEADLINE: Duration = Duration::from_secs(60);

pub(super) async fn pass(seconds: f64) {
    sleep(Duration::from_secs_f64(seconds)).await;
}

pub(super) fn device_id(network: NetworkId, segment: Option<u32>) -> String {
    HostIdentity::new(HOST).device_id(network, segment.map(SegmentationId))
}

pub(super) struct CloudNetwork {
    pub(super) info: NetworkInfo,
    pub(super) ports: BTreeMap<PortId, PortRecord>,
    pub(super) scheduled: bool,
}

/// The state of both fakes.
#[derive(Default)]
pub(super) struct World {
    pub(super) networks: BTreeMap<NetworkId, CloudNetwork>,
    pub(super) served: BTreeMap<NetworkId, Network>,
    /// Whether the next agent finds every dnsmasq dead.
    pub(super) rebooted: bool,
    /// What the server says of the agent's `admin_state_up`, if it can.
    pub(super) is_enabled: Option<bool>,
    /// `None` for a driver that keeps no seals.
    pub(super) seals: Option<BTreeMap<NetworkId, String>>,
    pub(super) reported: Vec<PortId>,
    pub(super) load: watch::Sender<Load>,
    /// Each call, when it began, and for which network.
    pub(super) calls: Vec<(&'static str, Option<NetworkId>, Instant)>,
    /// Seconds that each kind of call takes. For `ready`, that is for each port.
    pub(super) delays: BTreeMap<&'static str, f64>,
    /// Calls that fail, for one network or for all.
    pub(super) failing: BTreeSet<(&'static str, Option<NetworkId>)>,
    /// Port writes take effect, but their replies are lost.
    pub(super) replies_lost: bool,
    pub(super) exhausted: BTreeSet<SubnetId>,
    pub(super) unreadable: BTreeSet<NetworkId>,
    pub(super) largest_batch: usize,
    pub(super) most_at_once: usize,
    busy: BTreeSet<NetworkId>,
    /// What the driver was last given, which it may have put into effect in any part.
    given: BTreeMap<NetworkId, Network>,
    ever_served: BTreeSet<PortId>,
    /// Broken rules. The agent contains panics, so they are asserted when the test ends.
    violations: Vec<String>,
    ids: u128,
}

impl World {
    fn id(&mut self) -> u128 {
        self.ids += 1;
        self.ids
    }

    pub(super) fn network(&mut self, id: NetworkId) -> &mut CloudNetwork {
        self.networks.get_mut(&id).unwrap()
    }

    /// A scheduled network with one subnet.
    pub(super) fn add_network(&mut self) -> NetworkId {
        let id = NetworkId::from_u128(self.id());
        let network = Network::new(id);
        let info =
            NetworkInfo { network, project_id: "p".into(), admin_state_up: true, segments: vec![] };
        self.networks.insert(id, CloudNetwork { info, ports: BTreeMap::new(), scheduled: true });
        self.add_subnet(id);
        id
    }

    pub(super) fn add_subnet(&mut self, network: NetworkId) -> SubnetId {
        let id = self.id();
        let cidr = ipnet::Ipv4Net::new(Ipv4Addr::from_bits((id as u32) << 16), 16).unwrap();
        let subnet = Subnet::new(SubnetId::from_u128(id), cidr.into());
        self.subnets(network).push(subnet);
        SubnetId::from_u128(id)
    }

    pub(super) fn subnets(&mut self, network: NetworkId) -> &mut Vec<Subnet> {
        &mut self.network(network).info.network.subnets
    }

    /// Puts the network's last subnet on a new segment.
    pub(super) fn add_segment(&mut self, network: NetworkId, vlan: Option<u32>) {
        let id = SegmentId::from_u128(self.id());
        self.subnets(network).last_mut().unwrap().segment_id = Some(id);
        self.network(network).info.segments.push(Segment::new(id, vlan.map(SegmentationId)));
    }

    /// A bound instance's port, with this host number in the network's last subnet.
    pub(super) fn add_port(&mut self, network: NetworkId, host: u16) -> PortRecord {
        let subnet = self.subnets(network).last().unwrap().id;
        let mut record = self.new_port(vec![address(subnet, host)]);
        record.port.device_owner = "compute:nova".into();
        self.store(network, record)
    }

    pub(super) fn add_dhcp_port(
        &mut self,
        network: NetworkId,
        host: u16,
        device: &str,
    ) -> PortRecord {
        let mut record = self.add_port(network, host);
        (record.port.device_owner, record.port.device_id) = ("network:dhcp".into(), device.into());
        self.store(network, record)
    }

    fn new_port(&mut self, fixed_ips: Vec<FixedIp>) -> PortRecord {
        let id = self.id();
        let mac = MacAddr::new([2, 0, 0, (id >> 16) as u8, (id >> 8) as u8, id as u8]);
        let mut port = Port::new(PortId::from_u128(id), mac);
        (port.fixed_ips, port.host) = (fixed_ips, HOST.into());
        PortRecord { port, revision: 0, active: false, unbound: false }
    }

    /// Saves the next revision of a port.
    pub(super) fn store(&mut self, network: NetworkId, mut record: PortRecord) -> PortRecord {
        record.revision += 1;
        self.network(network).ports.insert(record.port.id, record.clone());
        record
    }

    pub(super) fn dhcp_ports(&mut self, network: NetworkId) -> Vec<Port> {
        let ports = self.network(network).ports.values().map(|record| &record.port);
        ports.filter(|port| port.device_owner == "network:dhcp").cloned().collect()
    }

    pub(super) fn served_port(&self, network: NetworkId, id: PortId) -> Option<&Port> {
        self.served.get(&network)?.ports.iter().find(|port| port.id == id)
    }

    pub(super) fn count(&self, call: &str) -> usize {
        self.calls.iter().filter(|(name, ..)| *name == call).count()
    }

    fn snapshot(&self, id: NetworkId) -> Option<Snapshot> {
        let CloudNetwork { info, ports, .. } = self.networks.get(&id)?;
        Some(Snapshot { info: info.clone(), ports: ports.values().cloned().collect() })
    }

    /// `None` if a subnet is gone.
    fn allocate(&mut self, id: NetworkId, wanted: &[WantedAddress]) -> Reply<Option<Vec<FixedIp>>> {
        let mut given = Vec::new();
        for &(subnet, ip) in wanted {
            if self.subnets(id).iter().all(|known| known.id != subnet) {
                return Ok(None);
            }
            given.push(match ip {
                Some(ip) => FixedIp::new(subnet, ip),
                None if self.exhausted.contains(&subnet) => return Err(failure("no addresses")),
                None => address(subnet, 40_000 + self.id() as u16),
            });
        }
        Ok(Some(given))
    }

    fn write_port(&mut self, id: NetworkId, request: &PortRequest) -> Reply<Option<PortRecord>> {
        let Some(network) = self.networks.get(&id) else { return Ok(None) };
        let updatable = |port| {
            let ours = [RESERVED.to_owned(), device_id(id, None)];
            match network.ports.get(port).filter(|old| ours.contains(&old.port.device_id)) {
                Some(_) if !network.scheduled => Err(ServerError::NotScheduled),
                found => Ok(found.cloned()),
            }
        };
        let record = match request {
            PortRequest::Create { device_id, addresses, mac, .. } => {
                self.allocate(id, addresses)?.map(|fixed_ips| {
                    let mut record = self.new_port(fixed_ips);
                    record.port.mac_address = mac.unwrap_or(record.port.mac_address);
                    record.port.device_owner = "network:dhcp".into();
                    record.port.device_id = device_id.clone();
                    record
                })
            }
            PortRequest::Rename { port, device_id } => updatable(port)?.map(|mut record| {
                record.port.device_id = device_id.clone();
                record
            }),
            PortRequest::Readdress { port, addresses } => updatable(port)?
                .zip(self.allocate(id, addresses)?)
                .map(|(mut record, fixed_ips)| {
                    record.port.fixed_ips = fixed_ips;
                    record
                }),
        };
        Ok(record.map(|record| self.store(id, record)))
    }
}

pub(super) fn address(subnet: SubnetId, host: u16) -> FixedIp {
    let bits = (subnet.as_u128() as u32) << 16 | u32::from(host);
    FixedIp::new(subnet, IpAddr::V4(Ipv4Addr::from_bits(bits)))
}

type Reply<T> = Result<T, ServerError>;

fn failure(text: &str) -> ServerError {
    ServerError::Other(text.into())
}

#[derive(Default)]
struct Fakes(Mutex<World>);

impl Fakes {
    fn world(&self) -> MutexGuard<'_, World> {
        self.0.try_lock().expect("one thread, so only a second borrow could block")
    }

    /// Notes a call, and returns how long it takes.
    fn begin(&self, call: &'static str, network: Option<NetworkId>) -> Reply<Duration> {
        let mut world = self.world();
        world.calls.push((call, network, Instant::now()));
        if world.failing.contains(&(call, network)) || world.failing.contains(&(call, None)) {
            return Err(failure("told to fail"));
        }
        Ok(Duration::from_secs_f64(world.delays.get(call).copied().unwrap_or(0.001)))
    }

    /// Makes a change on the host, once the call's time has passed.
    async fn on_host<T>(
        &self,
        call: &'static str,
        id: NetworkId,
        change: impl FnOnce(&mut World) -> T,
    ) -> Result<T, Error> {
        let broken = |_| Error::Process { program: "dnsmasq".into(), problem: "failed".into() };
        let delay = self.begin(call, Some(id)).map_err(broken)?;
        {
            let mut world = self.world();
            if !world.busy.insert(id) {
                world.violations.push(format!("two calls at once for {id}"));
            }
            world.most_at_once = world.most_at_once.max(world.busy.len());
        }
        sleep(delay).await;
        let mut world = self.world();
        world.busy.remove(&id);
        Ok(change(&mut world))
    }

    async fn change_seals(
        &self,
        call: &'static str,
        id: NetworkId,
        change: impl FnOnce(&mut BTreeMap<NetworkId, String>) -> Option<String>,
    ) -> Result<(), Error> {
        if self.world().seals.is_none() {
            return Ok(());
        }
        self.on_host(call, id, |world| drop(world.seals.as_mut().map(change))).await
    }

    async fn serve(&self, call: &'static str, network: &Network) -> Result<Outcome, Error> {
        self.world().given.insert(network.id, network.clone());
        let serve = |world: &mut World| {
            let held = || network.ports.iter().flat_map(|port| &port.fixed_ips);
            if held().map(|ip| ip.ip_address).collect::<BTreeSet<_>>().len() != held().count() {
                world.violations.push(format!("an address has two owners in {}", network.id));
            }
            let ours =
                network.ports.iter().filter(|p| network.servers.iter().any(|s| s.port == p.id));
            let covered: Vec<_> = ours.flat_map(|p| &p.fixed_ips).map(|ip| ip.subnet_id).collect();
            if network.subnets.iter().any(|s| s.enable_dhcp && !covered.contains(&s.id)) {
                world.violations.push(format!("a subnet of {} has no server", network.id));
            }
            world.ever_served.extend(network.ports.iter().map(|port| port.id));
            world.served.insert(network.id, network.clone());
            Outcome::Reloaded
        };
        let outcome = self.on_host(call, network.id, serve).await?;
        if self.world().failing.contains(&("proxy", Some(network.id))) {
            let cause = Error::Process { program: "haproxy".into(), problem: "failed".into() };
            return Err(Error::Metadata { cause: cause.into() });
        }
        Ok(outcome)
    }
}

/// A read sees the state at its start, so its reply is as old as it can be.
#[async_trait]
impl Neutron for Fakes {
    async fn networks(&self) -> Reply<Listing> {
        let delay = self.begin("sync", None)?;
        let mut listing = Listing::default();
        {
            let world = self.world();
            let listed =
                world.networks.iter().filter(|(_, n)| n.scheduled && n.info.admin_state_up);
            for (&id, _) in listed {
                if world.unreadable.contains(&id) {
                    listing.unreadable.push(id);
                } else {
                    listing.networks.extend(world.snapshot(id));
                }
            }
        }
        sleep(delay).await;
        Ok(listing)
    }

    async fn is_enabled(&self) -> Reply<Option<bool>> {
        let answer = self.world().is_enabled;
        let delay = self.world().delays.get("admin").copied();
        pass(delay.unwrap_or(0.001)).await;
        Ok(answer)
    }

    async fn network(&self, id: NetworkId) -> Reply<Option<Snapshot>> {
        let delay = self.begin("fetch", Some(id))?;
        let snapshot = self.world().snapshot(id);
        sleep(delay).await;
        if self.world().unreadable.contains(&id) {
            Err(failure("unreadable"))
        } else {
            Ok(snapshot)
        }
    }

    async fn write_port(&self, id: NetworkId, request: &PortRequest) -> Reply<Option<PortRecord>> {
        let delay = self.begin("write", Some(id))?;
        let reply = self.world().write_port(id, request);
        sleep(delay).await;
        if self.world().replies_lost { Err(failure("timed out")) } else { reply }
    }

    async fn release_port(&self, id: NetworkId, device_id: &str) -> Reply<()> {
        let delay = self.begin("release", Some(id))?;
        if let Some(network) = self.world().networks.get_mut(&id) {
            network.ports.retain(|_, record| record.port.device_id != device_id);
        }
        sleep(delay).await;
        Ok(())
    }

    async fn ports_ready(&self, ports: &[PortId]) -> Reply<()> {
        let delay = self.begin("ready", None)? * ports.len() as u32;
        {
            let mut world = self.world();
            world.largest_batch = world.largest_batch.max(ports.len());
            if let Some(early) = ports.iter().find(|port| !world.ever_served.contains(port)) {
                world.violations.push(format!("{early} was reported before it was served"));
            }
        }
        sleep(delay.min(CALL_DEADLINE)).await;
        if delay > CALL_DEADLINE {
            return Err(failure("timed out"));
        }
        self.world().reported.extend(ports);
        Ok(())
    }
}

#[async_trait]
impl DhcpDriver for Fakes {
    async fn enable(&self, network: &Network) -> Result<Outcome, Error> {
        self.serve("enable", network).await
    }

    async fn reload_allocations(&self, network: &Network) -> Result<Outcome, Error> {
        self.serve("reload", network).await
    }

    async fn restart(&self, network: &Network) -> Result<Outcome, Error> {
        self.world().violations.push("the agent forced a restart".into());
        self.serve("restart", network).await
    }

    async fn disable(&self, id: NetworkId) -> Result<Vec<SegmentationId>, Error> {
        self.world().given.remove(&id);
        let remove = |world: &mut World| {
            let servers = world.served.remove(&id).into_iter().flat_map(|network| network.servers);
            servers.filter_map(|server| server.segment?.segmentation_id).collect()
        };
        self.on_host("disable", id, remove).await
    }

    async fn existing_networks(&self) -> Result<BTreeSet<NetworkId>, Error> {
        Ok(self.world().served.keys().copied().collect())
    }

    async fn supervise_existing(&self) -> Result<BTreeSet<NetworkId>, Error> {
        let world = self.world();
        Ok(world.served.keys().copied().filter(|_| !world.rebooted).collect())
    }

    async fn seal(&self, id: NetworkId, seal: &str) -> Result<(), Error> {
        self.change_seals("seal", id, |seals| seals.insert(id, seal.into())).await
    }

    async fn unseal(&self, id: NetworkId) -> Result<(), Error> {
        self.change_seals("unseal", id, |seals| seals.remove(&id)).await
    }

    async fn seals(&self) -> Result<Option<BTreeMap<NetworkId, String>>, Error> {
        Ok(self.world().seals.clone())
    }

    /// Saved state may differ from what the host was given only by ports that the server has deleted.
    async fn restore(&self, network: &Network) -> Result<Outcome, Error> {
        {
            let (mut world, id) = (self.world(), network.id);
            let mut had = world.given.get(&id).cloned();
            let is_kept = |port: &Port| {
                network.ports.iter().any(|it| it.id == port.id)
                    || world.networks[&id].ports.contains_key(&port.id)
            };
            had.iter_mut().for_each(|had| had.ports.retain(is_kept));
            if had.as_ref() != Some(network) {
                world.violations.push(format!("{network:#?} was restored over {had:#?}"));
            }
        }
        self.serve("restore", network).await
    }
}

/// The fakes, and the agent between them.
#[derive(Default)]
pub(super) struct Bench {
    fakes: Arc<Fakes>,
    pub(super) parallel: Option<NonZeroUsize>,
    /// Without it, no comparison comes in a test's time.
    pub(super) comparison_interval: Option<Duration>,
    /// Notified when the agent counts an event as missed.
    pub(super) missed: Arc<Notify>,
    state_path: Option<TempDir>,
    /// The number of the present boot.
    pub(super) boot: u32,
    pub(super) offline_start_max_age: u32,
    queries: Option<mpsc::UnboundedSender<Input>>,
    agent: Option<(mpsc::UnboundedSender<Event>, Daemon, JoinHandle<()>)>,
}

impl Bench {
    /// An agent that has served one network and gone quiet, with its calls forgotten.
    pub(super) async fn serving() -> (Self, NetworkId) {
        let mut bench = Self::default();
        let network = bench.world().add_network();
        bench.start();
        pass(10.0).await;
        assert!(bench.world().served.contains_key(&network));
        bench.world().calls.clear();
        (bench, network)
    }

    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        self.fakes.world()
    }

    /// Gives the driver seals, and the agent a place for its file.
    pub(super) fn saving() -> Self {
        let mut bench = Self::default();
        bench.state_path = Some(tempfile::tempdir().unwrap());
        bench.world().seals = Some(BTreeMap::new());
        bench
    }

    pub(super) fn file(&self) -> StateFile {
        let path =
            self.state_path.as_ref().map_or(PathBuf::from("/nowhere"), |it| it.path().into());
        let environment = [
            ("OS_DEFAULT__HOST", HOST.into()),
            ("OS_DEFAULT__STATE_PATH", path.display().to_string()),
            ("OS_AGENT__OFFLINE_START_MAX_AGE", self.offline_start_max_age.to_string()),
        ];
        let environment = environment.map(|(name, value): (_, String)| (name.into(), value));
        let args = Args::default().config_file("/dev/null");
        let config = Config::load_with_environment(&crate::PROGRAM, &args, environment).unwrap();
        let settings = dhcp_driver::Settings::new(HOST, path);
        crate::saved::file(&config.read().unwrap(), "fake", &settings)
            .in_boot(self.boot.to_string())
    }

    /// Ends the agent wherever it is, and its calls with it.
    pub(super) async fn kill(&mut self) {
        let (_events, _, task) = self.agent.take().unwrap();
        task.abort();
        assert!(task.await.unwrap_err().is_cancelled());
        tokio::task::yield_now().await;
        self.world().busy.clear();
    }

    pub(super) fn start(&mut self) {
        self.start_unconnected();
        self.send(Event::Connected);
        self.send(Event::Registered);
    }

    pub(super) fn start_unconnected(&mut self) {
        // Fixes the jitter of every back-off.
        fastrand::seed(1);
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let (queries, mut admin_queries) = mpsc::unbounded_channel();
        self.queries = Some(queries);
        let (fakes, daemon) = (self.fakes.clone(), Daemon::default());
        let pacing = Pacing {
            comparison_interval: self.comparison_interval.unwrap_or(Duration::from_secs(86_400)),
            resync_interval: Duration::from_secs(5),
            resync_throttle: Duration::from_secs(1),
            parallel: self.parallel,
        };
        let (file, missed) = (self.file(), self.missed.clone());
        let task = tokio::spawn({
            let daemon = daemon.clone();
            async move {
                let resumed = resume(HostIdentity::new(HOST), pacing, file, &*fakes).await;
                let (state, keeper) = resumed.unwrap();
                let (instruments, _) = Instruments::new();
                let backends =
                    Backends { neutron: fakes.clone(), driver: fakes.clone(), instruments, missed };
                let events = stream::poll_fn(move |cx| receiver.poll_recv(cx)).map(Input::Event);
                let queries = stream::poll_fn(move |cx| admin_queries.poll_recv(cx));
                let load = fakes.world().load.clone();
                let inputs = stream::select(events, queries);
                agent::run(state, backends, keeper, inputs, load, &daemon).await;
            }
        });
        self.agent = Some((sender, daemon, task));
    }

    pub(super) async fn stop(&mut self) {
        let (_events, daemon, task) = self.agent.take().unwrap();
        daemon.shutdown().cancel();
        task.await.unwrap();
    }

    /// Looks at the running agent's state, as an operator's call does.
    pub(super) async fn look<T: Send + 'static>(&self, read: fn(&State) -> T) -> T {
        let (sender, answer) = oneshot::channel();
        let query = Box::new(move |state: &State| drop(sender.send(read(state))));
        assert!(self.queries.as_ref().unwrap().send(Input::AdminQuery(query)).is_ok());
        answer.await.unwrap()
    }

    pub(super) fn sender(&self) -> mpsc::UnboundedSender<Event> {
        self.agent.as_ref().unwrap().0.clone()
    }

    pub(super) fn send(&self, event: Event) {
        self.sender().send(event).unwrap();
    }

    pub(super) fn announce(&self, network: NetworkId, record: &PortRecord) -> PortId {
        self.send(Event::PortChanged(network, Box::new(record.clone())));
        record.port.id
    }

    /// Creates a port and announces it.
    pub(super) fn boot(&self, network: NetworkId, host: u16) -> PortId {
        let record = self.world().add_port(network, host);
        self.announce(network, &record)
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.world().violations, [""; 0]);
        }
    }
}
