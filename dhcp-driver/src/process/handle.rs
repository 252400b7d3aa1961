//! A running process, held by a pidfd so that it cannot be mistaken for a later one with its pid.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use net_support::daemon::{self, GRACE, Handle, Signal};
use tokio::time::{Instant, timeout};

use super::{Invocation, Program};
use crate::Error;
use crate::files;
use crate::netns::{Namespace, NamespaceId, on_own_thread};

/// How long to wait for a process to run out of work. A slow disk can hold it for seconds, and
/// under a flood it never does.
const BUSY_LIMIT: Duration = Duration::from_secs(5);
/// How long to wait for one that is stopped, or is dumping core.
const STUCK_LIMIT: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// Why a process was not seen idle.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NotIdle {
    Busy,
    /// It has ended, or is as good as ended.
    Lost,
}

pub(crate) struct Process {
    pub(crate) pid: i32,
    pub(crate) namespace: NamespaceId,
    /// Whether we started it.
    pub(crate) is_ours: bool,
    pub(super) program: Program,
    handle: Handle,
}

fn arguments(pid: i32, program: Program) -> Option<Vec<String>> {
    daemon::arguments(pid, program.name())
}

/// If a process with this `/proc` status is asleep, a text that changes each time it falls asleep.
fn sleep_marker(status: &str) -> Option<&str> {
    shows_sleep(status).then(|| sleep_count(status))
}

pub(super) fn sleep_count(status: &str) -> &str {
    status.lines().find(|line| line.starts_with("voluntary_ctxt_switches")).unwrap_or_default()
}

pub(super) fn shows_sleep(status: &str) -> bool {
    status.contains("\nState:\tS")
}

pub(super) fn shows_stop(status: &str) -> bool {
    status.contains("\nState:\tT")
}

impl Process {
    /// Takes hold of `pid` if it is `program` and its arguments are `wanted`.
    fn open(
        pid: i32,
        program: Program,
        wanted: impl Fn(&[String]) -> bool,
    ) -> Result<Option<Self>, Error> {
        let failed = |cause: io::Error| Error::kernel("inspect process", pid, cause);
        let Some(handle) = Handle::open(pid).map_err(failed)? else { return Ok(None) };
        if !arguments(pid, program).is_some_and(|args| wanted(&args)) {
            return Ok(None);
        }
        let namespace = match NamespaceId::of(format!("/proc/{pid}/ns/net")) {
            Ok(namespace) => namespace,
            Err(_) if arguments(pid, program).is_none() => return Ok(None),
            Err(cause) => return Err(failed(cause)),
        };
        // If the process still lives, its pid was not reused, and so the files above described it.
        Ok(Some(Self { pid, namespace, is_ours: false, program, handle }).filter(Self::is_alive))
    }

    /// The process that a pid file names, if it is `program` at work on `own_file`.
    pub(crate) fn from_pid_file(
        pid_file: &Path,
        program: Program,
        own_file: &Path,
    ) -> Result<Option<Self>, Error> {
        let Some(pid) = files::read(pid_file)?.and_then(|text| text.trim().parse().ok()) else {
            return Ok(None);
        };
        Self::open(pid, program, |args| program.is_for(args, own_file))
    }

    /// Every process of `program` whose arguments are `wanted`. This reads all of `/proc`.
    pub(crate) async fn search(
        program: Program,
        within: Option<NamespaceId>,
        wanted: impl Fn(&[String]) -> bool + Send + 'static,
    ) -> Result<Vec<Self>, Error> {
        on_own_thread(move || {
            let pids = files::list(Path::new("/proc"))?;
            (pids.iter().filter_map(|name| name.parse().ok()))
                .filter(|&pid| arguments(pid, program).is_some_and(|args| wanted(&args)))
                .filter_map(|pid| Self::open(pid, program, &wanted).transpose())
                .filter(|found| {
                    !found.as_ref().is_ok_and(|it| within.is_some_and(|id| id != it.namespace))
                })
                .collect()
        })
        .await
    }

    /// Whether any process but a zombie has this id.
    pub(super) fn exists(pid: &str) -> bool {
        fs::read(format!("/proc/{pid}/status"))
            .is_ok_and(|status| !String::from_utf8_lossy(&status).contains("\nState:\tZ"))
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.handle.is_alive()
    }

    /// Whether a signal such as SIGSTOP has stopped it. A tracer's brief stops do not count.
    pub(crate) fn is_stopped(&self) -> bool {
        shows_stop(&self.detail("status"))
    }

    pub(super) async fn exited(&self) {
        self.handle.exited().await;
    }

    pub(super) fn detail(&self, name: &str) -> String {
        daemon::detail(self.pid, name)
    }

    /// Its arguments, without empty ones.
    pub(crate) fn arguments(&self) -> Vec<String> {
        arguments(self.pid, self.program).unwrap_or_default()
    }

    pub(crate) fn parent(&self) -> Option<i32> {
        let status = self.detail("status");
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    }

    /// The path at which the agent can read one of the process's files. A side container has mounts
    /// of its own.
    pub(crate) fn view_of(&self, path: &Path) -> PathBuf {
        format!("/proc/{}/root/{}", self.pid, path.display()).into()
    }

    /// How long after boot it started, rounded up to the kernel's 10 ms.
    pub(crate) fn started_after_boot(&self) -> Option<Duration> {
        let status = self.detail("stat");
        let ticks: u64 = status.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
        Some(Duration::from_millis(10 * (ticks + 1)))
    }

    /// Two processes can start within one tick of that clock, and then their pids give the order.
    pub(crate) fn is_newer_than(&self, other: &Self) -> bool {
        (self.started_after_boot(), self.pid) > (other.started_after_boot(), other.pid)
    }

    pub(crate) fn started_at(&self) -> Option<SystemTime> {
        let uptime: f64 =
            fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
        let boot = SystemTime::now() - Duration::try_from_secs_f64(uptime).ok()?;
        Some(boot + self.started_after_boot()?)
    }

    /// Waits until the process has handled every signal and packet so far, and calls `look` to read
    /// its files. The result counts only if the process slept throughout that call.
    ///
    /// dnsmasq acknowledges no signal. But a signal wakes dnsmasq before the sending call returns,
    /// so a dnsmasq that is next seen waiting for work has handled the signal.
    pub(crate) async fn when_idle<T>(&self, look: impl Fn() -> T) -> Result<T, NotIdle> {
        let start = Instant::now();
        while self.is_alive() {
            let status = self.detail("status");
            if status.contains("\nCoreDumping:\t1") || shows_stop(&status) {
                if start.elapsed() > STUCK_LIMIT {
                    break;
                }
            } else if sleep_marker(&status).is_some() && !self.detail("wchan").contains("nanosleep")
            {
                let seen = look();
                if sleep_marker(&self.detail("status")) == sleep_marker(&status) && self.is_alive()
                {
                    return Ok(seen);
                }
            }
            if start.elapsed() > BUSY_LIMIT {
                return Err(NotIdle::Busy);
            }
            let pause = start.elapsed() / 2 + Duration::from_micros(500);
            let _ = timeout(pause.min(LONGEST_PAUSE), self.exited()).await;
        }
        Err(NotIdle::Lost)
    }

    /// Sends a signal, through the operator's kill script if there is one. A process that has
    /// ended gets none, and that is no error.
    pub(crate) async fn signal(
        &self,
        signal: Signal,
        kill_scripts: Option<&Path>,
        namespace: Option<&Namespace>,
    ) -> Result<(), Error> {
        let name = self.program.name();
        let script =
            kill_scripts.map(|it| it.join(format!("{name}-kill"))).filter(|it| it.is_file());
        let sent = match script {
            _ if !self.is_alive() => Ok(()),
            Some(script) => {
                let signal =
                    if signal == Signal::HUP { "HUP".into() } else { signal.as_raw().to_string() };
                Invocation::new(script, [signal, self.pid.to_string()]).run(namespace).await
            }
            None => self
                .handle
                .signal(signal)
                .map_err(|cause| Error::kernel("signal", format!("{name} {}", self.pid), cause)),
        };
        if self.is_alive() { sent } else { Ok(()) }
    }

    /// Ends the process, by SIGKILL if it ignores SIGTERM.
    pub(crate) async fn stop(
        &self,
        kill_scripts: Option<&Path>,
        namespace: Option<&Namespace>,
    ) -> Result<(), Error> {
        self.end(&[Signal::TERM, Signal::KILL], kill_scripts, namespace).await
    }

    /// Sends each signal in turn until the process has ended.
    pub(super) async fn end(
        &self,
        signals: &[Signal],
        kill_scripts: Option<&Path>,
        namespace: Option<&Namespace>,
    ) -> Result<(), Error> {
        for &signal in signals {
            self.signal(signal, kill_scripts, namespace).await?;
            if timeout(GRACE, self.exited()).await.is_ok() {
                return Ok(());
            }
        }
        Err(Error::process(self.program.name(), format!("{} does not stop", self.pid)))
    }
}
