//! Keeps one haproxy running, with the table that it should have. haproxy outlives the agent.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use net_support::Backoff;
use net_support::daemon::{CapabilitySet, Daemon, Handle};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use super::options::Settings;
use super::table::{self, Table};
use super::{haproxy, tap};
use crate::extension::Failure;

pub(super) const PROGRAM: &str = "haproxy";
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
/// How often the device's addresses are checked, and haproxy must answer.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// The least time between two starts of a haproxy that keeps dying.
const START_INTERVAL: Duration = Duration::from_secs(1);

/// What the proxy should be.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Order {
    pub(super) table: Arc<Table>,
    /// The device's index and state, as the switch has them. A change calls for a new look at it.
    pub(super) device: (Option<i64>, Option<String>),
}

#[derive(Debug)]
pub(super) struct Report {
    /// The table that haproxy now has, or why it has not.
    pub(super) outcome: Result<Arc<Table>, String>,
    pub(super) starts: u64,
}

#[derive(Debug)]
pub(super) struct Proxy {
    settings: Arc<Settings>,
    daemon: Daemon,
    running: Option<Handle>,
    starts: u64,
    next_start: Instant,
}

impl Proxy {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        let [config, pid] =
            [settings.config_file(), settings.pid_file()].map(|it| it.display().to_string());
        // The arguments are those of Neutron's agent, so that each agent finds the other's haproxy.
        let daemon = Daemon {
            program: PROGRAM,
            args: vec!["-f".into(), config, "-p".into(), pid],
            pid_file: settings.pid_file(),
            capabilities: CapabilitySet::NET_BIND_SERVICE,
        };
        Self { settings, daemon, running: None, starts: 0, next_start: Instant::now() }
    }

    /// Carries out the latest order, until either channel closes.
    pub(super) async fn run(
        mut self,
        mut orders: watch::Receiver<Order>,
        reports: mpsc::Sender<Report>,
    ) {
        let mut failures = 0u32;
        loop {
            let table = orders.borrow_and_update().table.clone();
            let outcome = self.converge(&table).await.map(|()| table).map_err(|it| it.to_string());
            failures = if outcome.is_ok() { 0 } else { failures.saturating_add(1) };
            if reports.send(Report { outcome, starts: self.starts }).await.is_err() {
                return;
            }
            let running = self.running.as_ref().filter(|_| failures == 0);
            let Some(running) = running else {
                sleep(BACKOFF.delay(failures)).await;
                continue;
            };
            tokio::select! {
                changed = orders.changed() => if changed.is_err() { return },
                () = running.exited() => warn!("the metadata proxy, haproxy {}, died", running.pid()),
                () = sleep(CHECK_INTERVAL) => {}
            }
        }
    }

    /// The map's file is written only after haproxy has the map, or while none runs. So the next
    /// agent can take the file for what haproxy has. The same goes for the configuration.
    async fn converge(&mut self, table: &Table) -> Result<(), Failure> {
        let settings = self.settings.clone();
        let tap = spawn_blocking(move || tap::configure(&settings)).await??;
        let (config, map) = (haproxy::config(&self.settings, tap), table::lines(table).concat());
        if !self.running.as_ref().is_some_and(Handle::is_alive) {
            self.running = self.daemon.find()?;
        }
        if let Some(running) = &self.running {
            let on_disk = fs::read_to_string(self.settings.config_file());
            if on_disk.is_ok_and(|text| text == config) {
                match haproxy::load(&self.settings, table).await {
                    Ok(()) => {
                        write(&self.daemon.pid_file, format!("{}\n", running.pid())).await?;
                        return write(&self.settings.map_file(), map).await;
                    }
                    Err(error) => warn!("cannot give the metadata proxy its guests: {error}"),
                }
            }
            info!("stopping the metadata proxy, haproxy {}", running.pid());
            running.stop().await?;
        }
        write(&self.settings.config_file(), config).await?;
        write(&self.settings.map_file(), map).await?;
        self.start().await
    }

    async fn start(&mut self) -> Result<(), Failure> {
        let options = &self.settings.options;
        if self.settings.uses_tls() && options.nova_client_cert.is_some() {
            let mut bundle = String::new();
            for path in options.nova_client_cert.iter().chain(&options.nova_client_priv_key) {
                let failed = |cause| format!("cannot read {}: {cause}", path.display());
                bundle += &(fs::read_to_string(path).map_err(failed)? + "\n");
            }
            write(&self.settings.certificate_file(), bundle).await?;
        }
        write(&self.daemon.pid_file, String::new()).await?;
        sleep_until(self.next_start).await;
        self.next_start = Instant::now() + START_INTERVAL;
        let started = self.daemon.start().await;
        let running = started.map_err(|cause| format!("cannot start haproxy: {cause}"))?;
        info!("started the metadata proxy, haproxy {}", running.pid());
        (self.running, self.starts) = (Some(running), self.starts + 1);
        Ok(())
    }
}

/// Replaces a file in one step, unless it is right. Only the agent's user can read it.
async fn write(path: &Path, text: String) -> Result<(), Failure> {
    let target = path.to_owned();
    let replace = move || -> io::Result<()> {
        if fs::read_to_string(&target).is_ok_and(|old| old == text) {
            return Ok(());
        }
        target.parent().map(fs::create_dir_all).transpose()?;
        let staged = target.with_added_extension("new");
        let _ = fs::remove_file(&staged);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&staged)?;
        file.write_all(text.as_bytes())?;
        fs::rename(staged, target)
    };
    let written = spawn_blocking(replace).await?;
    written.map_err(|cause| format!("cannot write {}: {cause}", path.display()).into())
}
