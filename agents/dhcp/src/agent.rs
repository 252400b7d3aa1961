//! The main loop: it feeds [`State`] and runs the jobs that come out.

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent_runtime::Daemon;
use dhcp_driver::{DhcpDriver, Error};
use futures_util::future::join;
use futures_util::{FutureExt, Stream, StreamExt, TryFutureExt};
use net_support::Gather;
use neutron_types::NetworkId;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep_until, timeout};
use tracing::{debug, info, warn};

use crate::metrics::Instruments;
use crate::neutron::{Event, Load, Neutron, PortRecord, ServerError};
use crate::saved::Keeper;
use crate::state::{Depth, Job, JobResult, PortChange, Service, State, Step, StepResult};

/// Waiting events are read together so that they merge, but no more than this at a time.
const EVENTS_PER_ITERATION: usize = 1024;
/// A sync's backlog is started a few jobs at a time, so that an event can overtake it.
const JOBS_PER_ITERATION: usize = 8;
/// How long a stop waits for work on the host, such as a dnsmasq that is being replaced.
const STOP_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Backends {
    pub(crate) neutron: Arc<dyn Neutron>,
    pub(crate) driver: Arc<dyn DhcpDriver>,
    pub(crate) instruments: Instruments,
    /// Notified when a comparison finds a missed event, since the subscription may be broken.
    pub(crate) missed: Arc<Notify>,
}

/// A read of the state that answers an operator's call. It must not block.
pub(crate) type AdminQuery = Box<dyn FnOnce(&State) + Send>;

pub(crate) enum Input {
    Event(Event),
    AdminQuery(AdminQuery),
}

impl Input {
    fn deliver(self, state: &mut State, now: Instant) {
        match self {
            Self::Event(event) => state.handle(event, now),
            Self::AdminQuery(query) => query(state),
        }
    }
}

/// The time by tokio's clock, which tests can pause.
pub(crate) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// Runs until the daemon is told to stop, which removes nothing. Keeps `load` current.
pub(crate) async fn run(
    mut state: State,
    backends: Backends,
    mut keeper: Keeper,
    inputs: impl Stream<Item = Input>,
    load: watch::Sender<Load>,
    daemon: &Daemon,
) {
    let mut inputs = std::pin::pin!(inputs.fuse());
    let (mut on_host, mut on_server) = (JoinSet::new(), JoinSet::new());
    let mut watchdog = daemon.watchdog();
    let mut progress = Progress::default();

    loop {
        let start = now();
        let waiting = std::iter::from_fn(|| inputs.next().now_or_never().flatten());
        for input in waiting.take(EVENTS_PER_ITERATION) {
            input.deliver(&mut state, start);
        }
        while let Some(result) = on_host.try_join_next().or_else(|| on_server.try_join_next()) {
            result.into_iter().for_each(|result| state.finished(result, start));
        }
        for job in std::iter::from_fn(|| state.next_job(start)).take(JOBS_PER_ITERATION) {
            let local = matches!(&job, Job::Step(_, step) if step.is_on_host());
            if local { &mut on_host } else { &mut on_server }.spawn(backends.clone().perform(job));
        }
        load.send_if_modified(|load| std::mem::replace(load, state.load()) != *load);
        for network in state.take_missed(start) {
            warn!("a comparison found a missed change to network {network}");
            backends.instruments.missed.add("", 1);
            backends.missed.notify_one();
        }
        progress.note(&state, daemon);
        tokio::task::yield_now().await;

        let wake = state.wakes_at(start).into_iter().chain(keeper.advance(&mut state, start)).min();
        tokio::select! {
            biased;
            () = daemon.shutdown().cancelled() => break,
            () = watchdog.feed() => {}
            Some(input) = inputs.next() => input.deliver(&mut state, now()),
            Some(Ok(result)) = on_host.join_next() => state.finished(result, now()),
            Some(Ok(result)) = on_server.join_next() => state.finished(result, now()),
            () = keeper.finished() => {}
            () = sleep_until(wake.unwrap_or(start).into()), if wake.is_some() => {}
        }
    }
    drop(on_server);
    // The next start repairs any work that this cuts short.
    let _ = timeout(STOP_GRACE, join(on_host.join_all(), keeper.close(&mut state, now()))).await;
}

/// Logs the end of each sync, and tells systemd.
#[derive(Default)]
struct Progress {
    syncing: bool,
}

impl Progress {
    fn note(&mut self, state: &State, daemon: &Daemon) {
        if !self.syncing && state.is_syncing() {
            self.syncing = true;
            daemon.status("synchronizing with the server");
        } else if self.syncing && !state.is_syncing() && state.is_idle() {
            self.syncing = false;
            let (networks, failing) = (state.load().networks, state.failing_networks());
            info!("in sync: {networks} networks on this host, {failing} failing");
            daemon.status("in sync with the server");
        }
    }
}

impl Backends {
    async fn perform(self, job: Job) -> JobResult {
        let Instruments { rpc_time, serve_time, .. } = &self.instruments;
        let (histogram, label) = match &job {
            Job::Sync => (rpc_time, "sync"),
            Job::AskAdminState(_) => (rpc_time, "admin_state"),
            Job::Report(_) => (rpc_time, "ready"),
            Job::Step(_, Step::Fetch(_)) => (rpc_time, "fetch"),
            Job::Step(_, Step::ChangePort(_) | Step::Release(_)) => (rpc_time, "dhcp_port"),
            Job::Step(_, Step::Serve(it)) if it.depth == Depth::Reload => (serve_time, "update"),
            Job::Step(_, Step::Serve(_)) => (serve_time, "inspect"),
            Job::Step(_, Step::Disable) => (serve_time, "remove"),
        };
        let start = now();
        let result = self.attempt(job).await;
        histogram.observe(label, now() - start);
        result
    }

    /// A panic, which the panic hook has logged, fails only its own job.
    async fn attempt(&self, job: Job) -> JobResult {
        match job {
            Job::Sync => JobResult::Synced(call(self.neutron.networks()).await),
            Job::AskAdminState(asked) => {
                JobResult::AdminState(asked, call(self.neutron.is_enabled()).await)
            }
            Job::Report(batch) => {
                let result = call(self.neutron.ports_ready(&batch.ports)).await;
                JobResult::Reported(batch, result)
            }
            Job::Step(network, step) => {
                let step = self.step(network, step);
                let result = catch_panic(step).await.unwrap_or(StepResult::Panicked);
                JobResult::Stepped(network, Box::new(result))
            }
        }
    }

    async fn change_port(
        &self,
        id: NetworkId,
        change: &PortChange,
    ) -> Result<Option<PortRecord>, ServerError> {
        let Some(undo) = &change.undo else {
            return self.neutron.write_port(id, &change.request).await;
        };
        self.neutron.release_port(id, &change.device_id).await?;
        match self.neutron.write_port(id, &change.request).await {
            Ok(Some(port)) => Ok(Some(port)),
            // If the failed request took effect, its port holds the addresses, and the undo fails
            // too.
            failed => {
                let cause = failed.err().map_or("a subnet is gone".to_owned(), |e| e.to_string());
                warn!("network {id}: cannot give a segment's DHCP port more addresses: {cause}");
                self.neutron.write_port(id, undo).await
            }
        }
    }

    async fn serve(&self, Service { network, depth, seal, is_newer }: &Service) -> StepResult {
        if *is_newer && let Err(error) = self.driver.unseal(network.id).await {
            return StepResult::Served(Err(error));
        }
        let result = match depth {
            Depth::Reload => self.driver.reload_allocations(network).await,
            Depth::Inspect => self.driver.enable(network).await,
            Depth::Restore => self.driver.restore(network).await,
        };
        // Even after a failure, the host has nothing newer than this network.
        if let Err(error) = self.driver.seal(network.id, &seal.to_string()).await {
            debug!(network = %network.id, "the saved state will not be used: {error}");
        }
        match result {
            Ok(outcome) => StepResult::Served(Ok(outcome)),
            Err(error @ Error::Metadata { .. }) => StepResult::PartlyServed(error, BTreeSet::new()),
            Err(error) => {
                let served = self.driver.served_subnets(network).await;
                if served.is_empty() {
                    return StepResult::Served(Err(error));
                }
                let subnets = network.all_subnets();
                let unserved = subnets.filter(|it| it.enable_dhcp && !served.contains(&it.id));
                StepResult::PartlyServed(error, unserved.map(|subnet| subnet.id).gather())
            }
        }
    }

    async fn step(&self, id: NetworkId, step: Step) -> StepResult {
        let Self { neutron, driver, .. } = self;
        match step {
            Step::Fetch(started) => StepResult::Fetched(started, neutron.network(id).await),
            Step::ChangePort(change) => {
                let result = self.change_port(id, &change).await;
                StepResult::PortChanged(change, result)
            }
            Step::Serve(service) => self.serve(&service).await,
            Step::Disable => {
                StepResult::Disabled(driver.unseal(id).and_then(|()| driver.disable(id)).await)
            }
            Step::Release(device_id) => {
                let result = neutron.release_port(id, &device_id).await;
                StepResult::Released(device_id, result)
            }
        }
    }
}

async fn call<T>(call: impl Future<Output = Result<T, ServerError>>) -> Result<T, ServerError> {
    catch_panic(call)
        .await
        .unwrap_or_else(|| Err(ServerError::Other("the attempt panicked".into())))
}

async fn catch_panic<T>(work: impl Future<Output = T>) -> Option<T> {
    AssertUnwindSafe(work).catch_unwind().await.ok()
}
