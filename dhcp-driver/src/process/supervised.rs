//! Bringing back a daemon that dies.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use net_support::Backoff;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};
use tracing::{Instrument, error, info, warn};

use super::Process;
use crate::Error;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));
/// A daemon that lived this long has recovered from its earlier deaths.
const HEALTHY_LIFE: Duration = Duration::from_secs(10);

/// A daemon that can be started again from what is on disk.
pub(crate) trait Respawn: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    fn respawn(&self) -> impl Future<Output = Result<Process, Error>> + Send;
}

/// A network's lock, whatever is behind it.
type Lock = Weak<tokio::sync::Mutex<dyn Send>>;

/// Watches the daemons of one network.
pub(crate) struct Supervisor {
    /// `None` if daemons are not to be brought back.
    pub(crate) lock: Option<Lock>,
    pub(crate) respawns: Arc<AtomicU64>,
}

/// A daemon under watch. Dropping this ends the watch and leaves the daemon running.
pub(crate) struct Supervised<D> {
    pub(crate) daemon: Arc<D>,
    process: Arc<Mutex<Arc<Process>>>,
    watch: AbortHandle,
}

impl Supervisor {
    pub(crate) fn watch<D: Respawn>(&self, daemon: Arc<D>, process: Process) -> Supervised<D> {
        let process = Arc::new(Mutex::new(Arc::new(process)));
        let watch = keep_alive(
            daemon.clone(),
            Arc::downgrade(&process),
            self.lock.clone(),
            self.respawns.clone(),
        );
        Supervised { daemon, process, watch: tokio::spawn(watch.in_current_span()).abort_handle() }
    }
}

impl<D> Supervised<D> {
    /// The latest process, which may have died. A respawn replaces it only under the network's
    /// lock.
    pub(crate) fn process(&self) -> Arc<Process> {
        current(&self.process)
    }
}

impl<D> Drop for Supervised<D> {
    fn drop(&mut self) {
        self.watch.abort();
    }
}

fn current(cell: &Mutex<Arc<Process>>) -> Arc<Process> {
    cell.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// Returns `None` once there is nothing left to watch.
async fn keep_alive<D: Respawn>(
    daemon: Arc<D>,
    cell: Weak<Mutex<Arc<Process>>>,
    lock: Option<Lock>,
    respawns: Arc<AtomicU64>,
) -> Option<()> {
    let name = daemon.name();
    let (mut deaths, mut pause) = (0u32, Duration::ZERO);
    loop {
        let (process, since) = (current(&*cell.upgrade()?), Instant::now());
        process.exited().await;
        if since.elapsed() > HEALTHY_LIFE {
            (deaths, pause) = (0, Duration::ZERO);
        }
        sleep(pause).await;
        deaths = deaths.saturating_add(1);
        pause = BACKOFF.delay(deaths);

        // An operation that stopped or replaced the daemon has dropped the cell by now.
        let Some(lock) = lock.as_ref().and_then(Weak::upgrade) else {
            info!("{name} {} has ended", process.pid);
            return None;
        };
        let _guard = lock.lock().await;
        let cell = cell.upgrade()?;
        match daemon.respawn().await {
            Ok(new) => {
                respawns.fetch_add(1, Ordering::Relaxed);
                warn!("{name} {} died, and is back as {}", process.pid, new.pid);
                *cell.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(new);
            }
            Err(error) => error!("{name} {} died; next try in {pause:.1?}: {error}", process.pid),
        }
    }
}
