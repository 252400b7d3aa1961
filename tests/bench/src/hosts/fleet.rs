//! Puts the simulated hosts and their tenants in the database, and runs the hosts on one thread.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use agent_rpc::neutron_types::PortId;
use agent_rpc::plugin::Filter;
use agent_rpc::{PluginClient, Settings, Transport};
use futures_util::{StreamExt, stream};
use neutron_lab::Cloud;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::oneshot;

use super::agent::{self, AGENT_TYPE, BINARY, Behaviour, FIRST_ENDPOINT, Seed};
use super::board::Board;
use crate::report::progress;
use crate::tenant::{HOST_PREFIX, Placement, Tenant};

/// Each tenant's network spans about this many hosts, and each host has one tenant.
const HOSTS_PER_TENANT: usize = 25;
/// How many hosts connect at once at the start, which is not measured.
const STARTING: usize = 16;

/// The hosts, which run until this is dropped.
pub(super) struct Fleet {
    pub(super) board: Arc<Board>,
    /// One of their ports.
    pub(super) port: PortId,
    log: PathBuf,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

/// Lets this program, and the broker that it will start, have a socket for every host.
pub(super) fn allow_sockets() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("reading a limit");
    // Erlang makes a table of this size.
    setrlimit(Resource::RLIMIT_NOFILE, most.min(65536), most).expect("raising a limit");
}

impl Fleet {
    /// Returns once every host has subscribed.
    pub(super) fn start(cloud: &Cloud, hosts: usize, ports: usize, behaviour: Behaviour) -> Self {
        progress("  filling the database");
        let tenants = create_tenants(cloud, hosts, ports, behaviour);
        register(cloud, hosts, behaviour);

        progress("  starting the hosts");
        let log = cloud.controller().dir().join("simulated-hosts.log");
        let writer = Mutex::new(File::create(&log).expect("opening a log"));
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(writer).init();
        let settings = Settings::new(cloud.transport_url().parse().expect("the lab's URL"));
        let (board, port) = (Arc::new(Board::new(hosts)), tenants[0].ports[0].0);
        let ((stop, stopped), (ready, started)) = (oneshot::channel(), mpsc::channel());
        let shared = board.clone();
        let thread = cloud.controller().netns().thread(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("a runtime").block_on(async {
                let start = |seed| {
                    let (sender, subscribed) = oneshot::channel();
                    tokio::spawn(agent::run(seed, settings.clone(), shared.clone(), sender));
                    async { subscribed.await.expect("a host to start") }
                };
                let seeds = seeds(&settings, &tenants, behaviour).await;
                stream::iter(seeds).for_each_concurrent(STARTING, start).await;
                let _ = ready.send(());
                let _ = stopped.await;
            });
        });
        started.recv().expect("the hosts to start");
        Self { board, port, log, stop: Some(stop), thread: Some(thread) }
    }

    /// The hosts' warnings.
    pub(super) fn log(&self) -> String {
        fs::read_to_string(&self.log).expect("reading a log")
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn create_tenants(cloud: &Cloud, hosts: usize, ports: usize, behaviour: Behaviour) -> Vec<Tenant> {
    let kind = if behaviour.has_tunnels { "vxlan" } else { "vlan" };
    let count = hosts.div_ceil(HOSTS_PER_TENANT);
    let tenant = |number: usize| {
        let [first_host, end] = [number, number + 1].map(|it| it * hosts / count);
        let hosts = end - first_host;
        Tenant::create(cloud, kind, &Placement { ports: hosts * ports, first_host, hosts })
    };
    (0..count).map(tenant).collect()
}

/// Writes the records that the hosts' first heartbeats and `tunnel_sync`s would have left.
fn register(cloud: &Cloud, hosts: usize, behaviour: Behaviour) {
    let rows = format!("from seq_0_to_{}", hosts - 1);
    let name = format!("concat('{HOST_PREFIX}', seq)");
    let endpoint = format!("inet_ntoa(inet_aton('{FIRST_ENDPOINT}') + seq)");
    let configurations = agent::configurations("ENDPOINT", behaviour);
    // The first heartbeat may be minutes away, and must not find the agent given up for dead.
    cloud.sql(&format!(
        "insert into agents (id, agent_type, `binary`, topic, host, admin_state_up, created_at,
                 started_at, heartbeat_timestamp, configurations, `load`)
             select uuid(), '{AGENT_TYPE}', '{BINARY}', 'N/A', {name}, 1, utc_timestamp(),
                 utc_timestamp() - interval 1 day, utc_timestamp() + interval 1 hour,
                 replace('{configurations}', 'ENDPOINT', {endpoint}), 0 {rows};
         insert into ml2_vxlan_endpoints (ip_address, udp_port, host)
             select {endpoint}, 4789, {name} {rows} where {}",
        behaviour.has_tunnels
    ));
}

/// Pulls each tenant's objects once, for all of its hosts.
async fn seeds(settings: &Settings, tenants: &[Tenant], behaviour: Behaviour) -> Vec<Seed> {
    let transport = Transport::connect(settings.clone()).expect("usable settings");
    let plugin = PluginClient::new(&transport, "bench", "bench");
    let mut seeds = Vec::new();
    for &Tenant { network, group, ref ports } in tenants {
        let mut resources = Vec::new();
        for filter in [
            Filter::NetworkPorts(vec![network]),
            Filter::Networks(vec![network]),
            Filter::SecurityGroups(vec![group]),
        ] {
            resources.extend(plugin.bulk_pull(&filter).await.expect("a pull").items);
        }
        let (resources, mut ports) = (Arc::new(resources), ports.clone());
        ports.sort_by_key(|&(_, host)| host);
        seeds.extend(ports.chunk_by(|one, other| one.1 == other.1).map(|local| Seed {
            number: local[0].1,
            network,
            ports: local.iter().map(|&(port, _)| port).collect(),
            resources: resources.clone(),
            versions: plugin.versions(),
            behaviour,
        }));
    }
    transport.close().await;
    seeds
}
