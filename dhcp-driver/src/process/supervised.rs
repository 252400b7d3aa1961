//! Bringing back a daemon that dies, and replacing one that no longer answers.

use std::convert::Infallible;
use std::future::pending;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use net_support::Backoff;
use net_support::daemon::Signal;
use neutron_types::NetworkId;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};
use tracing::{Instrument, error, info, warn};

use super::Process;
use super::pulse::Pulse;
use crate::Error;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));
/// A daemon that lived this long has recovered from its earlier deaths.
const HEALTHY_LIFE: Duration = Duration::from_secs(10);
/// The pause between looks at a daemon that seems well, and at one that does not.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
const CLOSE_LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A daemon is replaced once it has had no pulse at this many looks in a row.
const SILENT_LOOKS: u32 = 6;
const ASSIST_PAUSE: Duration = Duration::from_secs(30);

/// A daemon that can be started again from what is on disk.
pub(crate) trait Respawn: Send + Sync + 'static {
    fn signal(
        &self,
        process: &Process,
        signal: Signal,
    ) -> impl Future<Output = Result<(), Error>> + Send;

    fn respawn(&self) -> impl Future<Output = Result<Process, Error>> + Send;

    /// Work beside the daemon, which is dropped when the daemon ends.
    fn assist(&self, _process: &Process) -> impl Future<Output = Result<(), Error>> + Send {
        async { Ok(()) }
    }

    /// Whether another daemon of the network works only if it was started after this one.
    fn must_precede(&self, _other: &Process) -> bool {
        false
    }
}

/// What has become of one daemon.
struct Condition {
    /// The latest process. A respawn replaces it only under the network's lock.
    process: Arc<Process>,
    fault: Option<String>,
    /// Whether it was told to end so that it starts again, which is no fault of its own.
    is_dismissed: bool,
}

impl Condition {
    fn new(process: Process) -> Self {
        Self { process: process.into(), fault: None, is_dismissed: false }
    }
}

type Cell = Mutex<Condition>;

/// All the daemons that a driver watches.
#[derive(Default)]
pub(crate) struct Roster {
    cells: Mutex<Vec<(NetworkId, Weak<Cell>)>>,
    respawns: AtomicU64,
}

impl Roster {
    pub(crate) fn respawns(&self) -> u64 {
        self.respawns.load(Ordering::Relaxed)
    }

    /// Reads each daemon's state anew, so one that was stopped since its last look is named too.
    pub(crate) fn faults(&self) -> Vec<(NetworkId, String)> {
        let fault = |(network, cell): (NetworkId, Weak<Cell>)| {
            let cell = cell.upgrade()?;
            let (process, fault) = (current(&cell), hold(&cell).fault.clone());
            let fault = fault.or_else(|| process.is_stopped().then(|| SILENT.into()))?;
            Some((network, format!("{} {} {fault}", process.program.name(), process.pid)))
        };
        let cells = hold(&self.cells).clone();
        cells.into_iter().filter_map(fault).collect()
    }

    fn of(&self, network: NetworkId) -> Vec<Arc<Cell>> {
        let cells = hold(&self.cells);
        cells.iter().filter(|(id, _)| *id == network).filter_map(|(_, it)| it.upgrade()).collect()
    }
}

const SILENT: &str = "runs but does not answer";

/// A network's lock, whatever is behind it.
type Lock = Weak<tokio::sync::Mutex<dyn Send>>;

/// Watches the daemons of one network.
#[derive(Clone)]
pub(crate) struct Supervisor {
    pub(crate) network: NetworkId,
    /// `None` if daemons are not to be brought back.
    pub(crate) lock: Option<Lock>,
    pub(crate) roster: Arc<Roster>,
}

/// A daemon under watch. Dropping this ends the watch and leaves the daemon running.
pub(crate) struct Supervised<D> {
    pub(crate) daemon: Arc<D>,
    cell: Arc<Cell>,
    watch: AbortHandle,
}

impl<D> Supervised<D> {
    /// The latest process, which may have died.
    pub(crate) fn process(&self) -> Arc<Process> {
        current(&self.cell)
    }
}

impl<D> Drop for Supervised<D> {
    fn drop(&mut self) {
        self.watch.abort();
    }
}

impl Supervisor {
    pub(crate) fn watch<D: Respawn>(&self, daemon: Arc<D>, process: Process) -> Supervised<D> {
        let cell = Arc::new(Mutex::new(Condition::new(process)));
        let mut cells = hold(&self.roster.cells);
        cells.retain(|(_, cell)| cell.strong_count() > 0);
        cells.push((self.network, Arc::downgrade(&cell)));
        let watch = self.clone().keep_alive(daemon.clone(), Arc::downgrade(&cell));
        Supervised { daemon, cell, watch: tokio::spawn(watch.in_current_span()).abort_handle() }
    }

    /// Returns `None` once there is nothing left to watch.
    async fn keep_alive<D: Respawn>(self, daemon: Arc<D>, cell: Weak<Cell>) -> Option<()> {
        let (mut deaths, mut pause) = (0u32, Duration::ZERO);
        loop {
            let (process, since) = (current(&*cell.upgrade()?), Instant::now());
            let (name, pid) = (process.program.name(), process.pid);
            tokio::select! {
                biased;
                () = process.exited() => {}
                _ = self.end_if_silent(&*daemon, &process, &cell) => return None,
                never = keep_assisting(&*daemon, &process) => match never {},
            }
            if since.elapsed() > HEALTHY_LIFE {
                (deaths, pause) = (0, Duration::ZERO);
            }
            let is_dismissed = std::mem::take(&mut hold(&*cell.upgrade()?).is_dismissed);
            if !is_dismissed {
                if !pause.is_zero() {
                    hold(&*cell.upgrade()?).fault.get_or_insert_with(|| "keeps dying".into());
                    sleep(pause).await;
                }
                deaths = deaths.saturating_add(1);
                pause = BACKOFF.delay(deaths);
            }

            // An operation that stopped or replaced the daemon has dropped the cell by now.
            let Some(lock) = self.lock.as_ref().and_then(Weak::upgrade) else {
                info!("{name} {pid} has ended");
                hold(&*cell.upgrade()?).fault = Some("has ended".into());
                return None;
            };
            let _guard = lock.lock().await;
            let cell = cell.upgrade()?;
            match daemon.respawn().await {
                Ok(new) if is_dismissed => *hold(&cell) = Condition::new(new),
                Ok(new) => {
                    self.roster.respawns.fetch_add(1, Ordering::Relaxed);
                    warn!("{name} {pid} died, and is back as {}", new.pid);
                    *hold(&cell) = Condition::new(new);
                    self.dismiss_followers(&*daemon).await;
                }
                Err(error) => {
                    error!("{name} {pid} died; next try in {pause:.1?}: {error}");
                    hold(&cell).fault = Some(format!("died, and is not back: {error}"));
                }
            }
        }
    }

    /// Ends the daemons that must be newer than this one. Their own watches start them again.
    async fn dismiss_followers(&self, daemon: &impl Respawn) {
        for cell in self.roster.of(self.network) {
            let process = current(&cell);
            if process.is_alive() && daemon.must_precede(&process) {
                let (name, pid) = (process.program.name(), process.pid);
                info!("restarting {name} {pid}: it must be newer than the one that is back");
                hold(&cell).is_dismissed = true;
                if let Err(error) = daemon.signal(&process, Signal::TERM).await {
                    error!("{error}");
                    hold(&cell).is_dismissed = false;
                }
            }
        }
    }

    /// Takes the process's pulse for as long as it is watched, and kills it if that stays away.
    async fn end_if_silent(
        &self,
        daemon: &impl Respawn,
        process: &Process,
        cell: &Weak<Cell>,
    ) -> Option<()> {
        let (mut pulse, mut looks) = (Pulse::default(), 0u32);
        loop {
            let seems_well = looks == 0 && !pulse.has_backlog();
            sleep(if seems_well { LOOK_INTERVAL } else { CLOSE_LOOK_INTERVAL }).await;
            looks = if pulse.is_absent(process) { looks.saturating_add(1) } else { 0 };
            hold(&*cell.upgrade()?).fault = (looks > 0).then(|| SILENT.into());
            if looks == SILENT_LOOKS {
                warn!("{} {} {SILENT}", process.program.name(), process.pid);
                if self.lock.is_some() {
                    daemon.signal(process, Signal::KILL).await.unwrap_or_else(|it| error!("{it}"));
                    looks = 1;
                }
            }
        }
    }
}

/// Begins a daemon's [`assist`](Respawn::assist) again whenever it fails.
async fn keep_assisting(daemon: &impl Respawn, process: &Process) -> Infallible {
    // Boxed, so that a daemon that needs none keeps no room for it.
    while let Err(error) = Box::pin(daemon.assist(process)).await {
        warn!("{error}");
        sleep(ASSIST_PAUSE).await;
    }
    pending().await
}

fn hold<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn current(cell: &Cell) -> Arc<Process> {
    hold(cell).process.clone()
}
