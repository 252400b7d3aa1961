//! The dnsmasq driver: gives each network its turn.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{fmt, fs, panic};

use async_trait::async_trait;
use neutron_types::{NetworkId, SegmentationId, SubnetId};
use ovs_lib::ovsdb::Client;
use tokio::sync::Semaphore;
use tracing::{Instrument, Span, debug, info_span};

use crate::host::{Switch, aside};
use crate::metadata::Proxies;
use crate::process::Supervisor;
use crate::scope::Slot;
use crate::site::{Care, Directories, Host, Site};
use crate::{DhcpDriver, Error, Network, Outcome, Presence, Settings, inspect};

/// How many networks are inspected, plugged or removed at once, which bounds threads, child
/// processes and descriptors. Reloads and respawns do not queue behind them.
const HEAVY_PASSES: usize = 16;

type Turn = Arc<tokio::sync::Mutex<Site>>;

/// The [`DhcpDriver`] that runs dnsmasq and haproxy in a namespace per network, on Open vSwitch.
///
/// It supervises them for as long as it or a clone exists, which costs a task and a descriptor
/// for each. A call runs to its end even if its future is dropped.
#[derive(Clone)]
pub struct Dnsmasq(Arc<Inner>);

struct Inner {
    host: Host,
    sites: Mutex<HashMap<NetworkId, Turn>>,
    heavy: Semaphore,
    respawns: Arc<AtomicU64>,
}

impl Dnsmasq {
    /// Checks the settings. Nothing on the host is touched before the first call.
    pub fn new(settings: Settings, switch: Client) -> Result<Self, Error> {
        let settings = Arc::new(settings.normalized()?);
        let disabled = fs::read_to_string("/proc/sys/net/ipv6/conf/default/disable_ipv6");
        let host = Host {
            directories: Directories::new(settings.dhcp_confs.clone()),
            switch: Switch::new(switch, settings.integration_bridge.clone()),
            proxies: Proxies::new(settings.clone())?,
            has_ipv6: disabled.is_ok_and(|flag| flag.trim() == "0"),
            settings,
        };
        let heavy = Semaphore::new(HEAVY_PASSES);
        Ok(Self(Arc::new(Inner { host, sites: Mutex::default(), heavy, respawns: Arc::default() })))
    }

    /// Supervises each dnsmasq that runs already, without waiting to be told about its network,
    /// and returns those networks. One that dies is started again with the ranges and files that
    /// it had, until the first call for its network takes over.
    pub async fn supervise_existing(&self) -> Result<BTreeSet<NetworkId>, Error> {
        let host = &self.0.host;
        let mut served = BTreeSet::new();
        for (network, slot) in host.directories.list()? {
            let turn = self.turn(network);
            let mut site = turn.lock().await;
            let _span = span(network).entered();
            match site.watch_found(host, network, slot, &self.supervisor(&turn)) {
                Ok(runs) => served.extend(runs.then_some(network)),
                // The first call for the network meets this too, and returns it.
                Err(error) => debug!("{error}"),
            }
        }
        Ok(served)
    }

    /// What runs for each network that has state on this host. It changes nothing.
    pub async fn inventory(&self) -> Result<BTreeMap<NetworkId, Presence>, Error> {
        let inner = self.0.clone();
        aside(move || inspect::inventory(&inner.host)).await
    }

    /// What [`enable`](DhcpDriver::enable) would do to the namespace, devices and daemons, in
    /// lines for an operator. It changes nothing, so it is safe beside another agent.
    ///
    /// Addresses, routes and leases are not compared.
    pub async fn preview(&self, network: &Network) -> Result<Vec<String>, Error> {
        inspect::preview(&self.0.host, network).await
    }

    /// How many times a daemon has died and been brought back.
    pub fn respawns(&self) -> u64 {
        self.0.respawns.load(Ordering::Relaxed)
    }

    fn sites(&self) -> MutexGuard<'_, HashMap<NetworkId, Turn>> {
        self.0.sites.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn turn(&self, network: NetworkId) -> Turn {
        self.sites().entry(network).or_default().clone()
    }

    fn supervisor(&self, turn: &Turn) -> Supervisor<Site> {
        let turn = if self.0.host.settings.respawn { Arc::downgrade(turn) } else { Weak::new() };
        Supervisor { turn, respawns: self.0.respawns.clone() }
    }

    async fn converge(&self, network: &Network, mut care: Care) -> Result<Outcome, Error> {
        if network.servers.is_empty() {
            return self.disable(network.id).await.map(|_| Outcome::Unchanged);
        }
        let (inner, span) = (self.0.clone(), span(network.id));
        let turn = self.turn(network.id);
        let mut site = turn.clone().lock_owned().await;
        let plan = span.in_scope(|| site.plan(&inner.host, network))?;
        if care == Care::Trust && !site.is_wired_for(&plan)? {
            care = Care::Inspect;
        }
        let supervisor = self.supervisor(&turn);

        to_the_end(span, async move {
            let _permit = match care {
                Care::Trust => None,
                Care::Inspect | Care::Restart => inner.heavy.acquire().await.ok(),
            };
            site.converge(&inner.host, plan, care, supervisor).await
        })
        .await
    }
}

/// Has no parent, because it lives on in the tasks that watch the daemons.
fn span(network: NetworkId) -> Span {
    info_span!(parent: None, "driver", %network)
}

/// Runs a pass as a task of its own, since its threads and children cannot be cancelled.
async fn to_the_end<T: Send + 'static>(
    span: Span,
    pass: impl Future<Output = T> + Send + 'static,
) -> T {
    match tokio::spawn(pass.instrument(span)).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

#[async_trait]
impl DhcpDriver for Dnsmasq {
    async fn enable(&self, network: &Network) -> Result<Outcome, Error> {
        self.converge(network, Care::Inspect).await
    }

    async fn reload_allocations(&self, network: &Network) -> Result<Outcome, Error> {
        self.converge(network, Care::Trust).await
    }

    async fn restart(&self, network: &Network) -> Result<Outcome, Error> {
        self.converge(network, Care::Restart).await
    }

    async fn served_subnets(&self, network: &Network) -> BTreeSet<SubnetId> {
        let site = self.turn(network.id).lock_owned().await;
        let served = site.served_subnets(&self.0.host, network).await;
        served.inspect_err(|error| debug!("{error}")).unwrap_or_default()
    }

    async fn disable(&self, network: NetworkId) -> Result<Vec<SegmentationId>, Error> {
        let driver = self.clone();
        let mut site = self.turn(network).lock_owned().await;
        let slots = to_the_end(span(network), async move {
            let _permit = driver.0.heavy.acquire().await;
            let removed = site.remove(&driver.0.host, network).await;
            // The map and this guard are its only holders unless a call is waiting.
            let mut sites = driver.sites();
            if site.is_empty() && sites.get(&network).is_some_and(|it| Arc::strong_count(it) == 2) {
                sites.remove(&network);
            }
            removed
        });
        let segmentation_id = |slot| if let Slot::Segment(id) = slot { id } else { None };
        Ok(slots.await?.into_iter().filter_map(segmentation_id).collect())
    }

    async fn existing_networks(&self) -> Result<BTreeSet<NetworkId>, Error> {
        Ok(self.0.host.directories.list()?.into_iter().map(|(network, _)| network).collect())
    }
}

impl fmt::Debug for Dnsmasq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dnsmasq").field("settings", &self.0.host.settings).finish_non_exhaustive()
    }
}
