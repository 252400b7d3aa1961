//! The dnsmasq driver. It runs one call at a time for each network.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;
use std::{fmt, panic};

use async_trait::async_trait;
use net_support::Gather;
use neutron_types::{NetworkId, PortId, SegmentationId, SubnetId};
use ovs_lib::ovsdb::Client;
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tokio::time::sleep;
use tracing::{Instrument, Span, debug, info_span};

use crate::host::{Switch, has_ipv6};
use crate::metadata::Proxies;
use crate::netns::on_own_thread;
use crate::pass::CheckDepth;
use crate::process::{Roster, Supervisor};
use crate::runtime::{Directories, Host, NetworkRuntime};
use crate::scope::SegmentSlot;
use crate::{DhcpDriver, Error, Network, Outcome, PortService, Presence, Settings, inspect};

/// How many networks are inspected, plugged or removed at once, which bounds threads, child
/// processes and descriptors. Reloads and respawns do not queue behind them.
const HEAVY_PASSES: usize = 16;
/// How long enrolment stands back when a pass has its network.
const ENROLMENT_PAUSE: Duration = Duration::from_millis(50);

type NetworkLock = Arc<tokio::sync::Mutex<NetworkRuntime>>;

/// The [`DhcpDriver`] that runs dnsmasq and haproxy in a namespace per network, on Open vSwitch.
///
/// It supervises those daemons for as long as it or a clone exists, which costs a task and a
/// descriptor for each, and one more for DHCPv6. A call runs to its end even if its future is dropped.
#[derive(Clone)]
pub struct Dnsmasq(Arc<Inner>);

struct Inner {
    host: Host,
    runtimes: Mutex<HashMap<NetworkId, NetworkLock>>,
    heavy: Semaphore,
    /// Between passes, one dnsmasq at a time is given leases, so that the rest have the processors.
    enrolling: Arc<tokio::sync::Mutex<()>>,
    roster: Arc<Roster>,
}

impl Dnsmasq {
    /// Checks the settings. Nothing on the host is touched before the first call.
    pub fn new(settings: Settings, switch: Client) -> Result<Self, Error> {
        let settings = Arc::new(settings.normalized()?);
        let host = Host {
            directories: Directories::new(settings.dhcp_confs.clone()),
            switch: Switch::new(switch, settings.integration_bridge.clone()),
            proxies: Proxies::new(settings.clone())?,
            has_ipv6: has_ipv6(),
            settings,
        };
        let heavy = Semaphore::new(HEAVY_PASSES);
        Ok(Self(Arc::new(Inner {
            host,
            runtimes: Mutex::default(),
            heavy,
            enrolling: Arc::default(),
            roster: Arc::default(),
        })))
    }

    fn runtimes(&self) -> MutexGuard<'_, HashMap<NetworkId, NetworkLock>> {
        self.0.runtimes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn network_lock(&self, network: NetworkId) -> NetworkLock {
        self.runtimes().entry(network).or_default().clone()
    }

    fn supervisor(&self, network: NetworkId, lock: &NetworkLock) -> Supervisor {
        let lock = Arc::downgrade(lock);
        let lock = self.0.host.settings.respawn.then_some(lock as _);
        Supervisor { network, lock, roster: self.0.roster.clone() }
    }

    async fn converge(&self, network: &Network, mut depth: CheckDepth) -> Result<Outcome, Error> {
        if network.servers.is_empty() {
            return self.disable(network.id).await.map(|_| Outcome::Unchanged);
        }
        let (inner, span) = (self.0.clone(), span(network.id));
        let lock = self.network_lock(network.id);
        let mut runtime = lock.clone().lock_owned().await;
        let mut plan = span.in_scope(|| runtime.plan(&inner.host, network))?;
        plan.keeps_strangers = depth == CheckDepth::Restore;
        if depth == CheckDepth::FilesOnly && !runtime.is_wired_for(&plan)? {
            depth = CheckDepth::Inspect;
        }
        let supervisor = self.supervisor(network.id, &lock);

        run_detached(span, async move {
            let _permit = match depth {
                CheckDepth::FilesOnly => None,
                _ => inner.heavy.acquire().await.ok(),
            };
            let was_enrolling = runtime.is_enrolling();
            let outcome = runtime.converge(&inner.host, plan, depth, supervisor).await;
            if runtime.is_enrolling() && !was_enrolling {
                let lock = Arc::downgrade(OwnedMutexGuard::mutex(&runtime));
                tokio::spawn(enrol(lock, inner.enrolling.clone()).in_current_span());
            }
            outcome
        })
        .await
    }
}

/// Finishes a network's enrolments, and lets go of it after each batch, so that a pass waits for no
/// more than one.
async fn enrol(
    network: Weak<tokio::sync::Mutex<NetworkRuntime>>,
    turn: Arc<tokio::sync::Mutex<()>>,
) {
    loop {
        let own_turn = turn.lock().await;
        let Some(lock) = network.upgrade() else { return };
        // To wait for one network's slow pass would hold up the other networks.
        let Ok(mut runtime) = lock.try_lock_owned() else {
            drop(own_turn);
            sleep(ENROLMENT_PAUSE).await;
            continue;
        };
        runtime.enrol().await;
        if !runtime.is_enrolling() {
            return;
        }
    }
}

/// The span has no parent, because it lives on in the tasks that watch the daemons.
fn span(network: NetworkId) -> Span {
    info_span!(parent: None, "driver", %network)
}

/// Runs a pass as a task of its own, since its threads and children cannot be cancelled.
async fn run_detached<T: Send + 'static>(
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
        self.converge(network, CheckDepth::Inspect).await
    }

    async fn reload_allocations(&self, network: &Network) -> Result<Outcome, Error> {
        self.converge(network, CheckDepth::FilesOnly).await
    }

    async fn restart(&self, network: &Network) -> Result<Outcome, Error> {
        self.converge(network, CheckDepth::Restart).await
    }

    async fn served_subnets(&self, network: &Network) -> BTreeSet<SubnetId> {
        let runtime = self.network_lock(network.id).lock_owned().await;
        let served = runtime.served_subnets(&self.0.host, network).await;
        served.inspect_err(|error| debug!("{error}")).unwrap_or_default()
    }

    async fn disable(&self, network: NetworkId) -> Result<Vec<SegmentationId>, Error> {
        let driver = self.clone();
        let mut runtime = self.network_lock(network).lock_owned().await;
        let slots = run_detached(span(network), async move {
            let _permit = driver.0.heavy.acquire().await;
            let removed = runtime.remove(&driver.0.host, network).await;
            // Unless a call is waiting, only the map and this guard hold the lock.
            let mut runtimes = driver.runtimes();
            if runtime.is_empty()
                && runtimes.get(&network).is_some_and(|it| Arc::strong_count(it) == 2)
            {
                runtimes.remove(&network);
            }
            removed
        });
        let segmentation_id = |slot| if let SegmentSlot::Segment(id) = slot { id } else { None };
        Ok(slots.await?.into_iter().filter_map(segmentation_id).collect())
    }

    async fn existing_networks(&self) -> Result<BTreeSet<NetworkId>, Error> {
        Ok(self.0.host.directories.list()?.into_iter().map(|(network, _)| network).gather())
    }

    /// A dnsmasq that dies is started again with the ranges and files that it had, until the first
    /// call for its network takes over.
    async fn supervise_existing(&self) -> Result<BTreeSet<NetworkId>, Error> {
        let host = &self.0.host;
        let mut served = BTreeSet::new();
        for (network, slot) in host.directories.list()? {
            let lock = self.network_lock(network);
            let mut runtime = lock.lock().await;
            let _span = span(network).entered();
            match runtime.watch_existing(host, network, slot, &self.supervisor(network, &lock)) {
                Ok(runs) => served.extend(runs.then_some(network)),
                // The first call for the network gets the same error, and returns it.
                Err(error) => debug!("{error}"),
            }
        }
        Ok(served)
    }

    async fn inventory(&self) -> Result<BTreeMap<NetworkId, Presence>, Error> {
        let inner = self.0.clone();
        on_own_thread(move || inspect::inventory(&inner.host)).await
    }

    /// Addresses, routes and leases are not compared.
    async fn preview(&self, network: &Network) -> Result<Vec<String>, Error> {
        inspect::preview(&self.0.host, network).await
    }

    async fn ports(&self, network: &Network) -> Result<BTreeMap<PortId, PortService>, Error> {
        inspect::ports(&self.0.host, network).await
    }

    async fn faults(&self) -> Vec<(NetworkId, String)> {
        let roster = self.0.roster.clone();
        on_own_thread(move || Ok(roster.faults())).await.unwrap_or_default()
    }

    async fn seal(&self, network: NetworkId, seal: &str) -> Result<(), Error> {
        // A respawn replaces a file that the seal describes.
        let _runtime = self.network_lock(network).lock_owned().await;
        self.0.host.directories.seal(network, seal)
    }

    async fn unseal(&self, network: NetworkId) -> Result<(), Error> {
        let _runtime = self.network_lock(network).lock_owned().await;
        self.0.host.directories.unseal(network, self.0.host.settings.durable_seals).await
    }

    async fn seals(&self) -> Result<Option<BTreeMap<NetworkId, String>>, Error> {
        self.0.host.directories.seals().map(Some)
    }

    async fn restore(&self, network: &Network) -> Result<Outcome, Error> {
        self.converge(network, CheckDepth::Restore).await
    }

    fn respawns(&self) -> u64 {
        self.0.roster.respawns()
    }
}

impl fmt::Debug for Dnsmasq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dnsmasq").field("settings", &self.0.host.settings).finish_non_exhaustive()
    }
}
