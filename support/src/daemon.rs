//! Programs that put themselves in the background, and outlive the process that started them.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::io::Errno;
pub use rustix::process::Signal;
use rustix::process::{
    Pid, PidfdFlags, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
pub use rustix::thread::CapabilitySet;
use rustix::thread::configure_capability_in_ambient_set;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::Command;
use tokio::time::timeout;

use crate::process::{Limits, Running};

/// How long a process has to obey a signal that should end it.
pub const GRACE: Duration = Duration::from_secs(5);

const START: Limits = Limits { deadline: Duration::from_secs(60), stdout: None, stderr: 1024 };

/// These directories are searched after `PATH`, since an unprivileged user's tends to lack them.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin";

/// How to start, and find again, a daemon that writes its pid file before its parent exits.
#[derive(Debug, Clone)]
pub struct Daemon {
    /// The program's name.
    pub program: &'static str,
    /// Its arguments, which tell it from any other instance.
    pub args: Vec<String>,
    /// Where it writes its pid.
    pub pid_file: PathBuf,
    /// The ambient capabilities that it inherits.
    pub capabilities: CapabilitySet,
}

impl Daemon {
    /// The running instance, whoever started it.
    pub fn find(&self) -> io::Result<Option<Handle>> {
        let pid = match fs::read_to_string(&self.pid_file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text?.trim().parse().unwrap_or(0),
        };
        let handle = Handle::open(pid)?;
        let is_it = arguments(pid, self.program).is_some_and(|args| args == self.args);
        // If the process still lives, its pid was not reused, and so those were its arguments.
        Ok(handle.filter(|handle| is_it && handle.is_alive()))
    }

    /// Starts an instance. If that fails, the error has the start of its standard error.
    pub async fn start(&self) -> io::Result<Handle> {
        let (daemon, runtime) = (self.clone(), tokio::runtime::Handle::current());
        let (sender, running) = tokio::sync::oneshot::channel();
        std::thread::Builder::new().spawn(move || {
            let _context = runtime.enter();
            let command = confined(Path::new(daemon.program), daemon.capabilities);
            let start = |mut it: Command| Running::start(it.args(&daemon.args), &[], START);
            let _ = sender.send(command.and_then(start));
        })?;
        let done = running.await.map_err(io::Error::other)??.finish().await?;
        if !done.status.success() {
            let cause = done.stderr.trim().replace('\n', "; ");
            return Err(io::Error::other(format!("it ended with {}: {cause}", done.status)));
        }
        self.find()?.ok_or_else(|| io::Error::other("it ended as soon as it started"))
    }
}

/// A process, held by a pidfd so that it cannot be mistaken for a later one with its pid.
#[derive(Debug)]
pub struct Handle {
    pid: i32,
    pidfd: AsyncFd<OwnedFd>,
}

impl Handle {
    /// Takes hold of a process, if there is one with this id. It needs a tokio runtime.
    #[expect(unsafe_code, reason = "tokio has no safe way to wait on a descriptor of this kind")]
    pub fn open(pid: i32) -> io::Result<Option<Self>> {
        let pidfd = match Pid::from_raw(pid.max(0)).map(|it| pidfd_open(it, PidfdFlags::empty())) {
            Some(Ok(pidfd)) => pidfd,
            // The last two are for the id of a thread.
            None | Some(Err(Errno::SRCH | Errno::INVAL | Errno::NOENT)) => return Ok(None),
            Some(Err(cause)) => return Err(cause.into()),
        };
        // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
        Ok(Some(Self { pid, pidfd }))
    }

    /// Its id.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Whether it has yet to end.
    pub fn is_alive(&self) -> bool {
        let mut exit = [PollFd::new(self.pidfd.as_fd(), PollFlags::POLLIN)];
        poll(&mut exit, PollTimeout::ZERO) != Ok(1)
    }

    /// Waits for its end.
    pub async fn exited(&self) {
        let _ = self.pidfd.readable().await;
    }

    /// Sends it a signal. If it has ended, that is no error.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        match pidfd_send_signal(&self.pidfd, signal) {
            Err(cause) if self.is_alive() => Err(cause.into()),
            _ => Ok(()),
        }
    }

    /// Ends it, by SIGKILL if it ignores SIGTERM.
    pub async fn stop(&self) -> io::Result<()> {
        for signal in [Signal::TERM, Signal::KILL] {
            self.signal(signal)?;
            if timeout(GRACE, self.exited()).await.is_ok() {
                return Ok(());
            }
        }
        Err(io::Error::other(format!("process {} does not stop", self.pid)))
    }
}

impl Drop for Handle {
    /// Where we are a container's first process, daemons become our children and need reaping.
    fn drop(&mut self) {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let _ = waitid(WaitId::PidFd(self.pidfd.as_fd()), options);
    }
}

/// The text of a file under `/proc/<pid>`, which is empty once the process has gone.
pub fn detail(pid: i32, name: &str) -> String {
    // These files claim to be empty, so `fs::read` would take them in many small pieces.
    let mut bytes = Vec::with_capacity(4096);
    let file = fs::File::open(format!("/proc/{pid}/{name}"));
    let read = file.and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    read.map(|_| String::from_utf8_lossy(&bytes).into_owned()).unwrap_or_default()
}

/// The arguments of `pid`, without empty ones, if it runs `program`. A zombie has none.
pub fn arguments(pid: i32, program: &str) -> Option<Vec<String>> {
    let line = detail(pid, "cmdline");
    let mut words = line.split('\0').filter(|word| !word.is_empty());
    let runs_it = Path::new(words.next()?).file_name()? == program;
    runs_it.then(|| words.map(str::to_owned).collect())
}

/// The files that have a program's name, led by the one that would be run.
pub fn installed(program: impl AsRef<Path>) -> Vec<PathBuf> {
    let files = env::split_paths(&search_path()).map(|dir| dir.join(&program)).collect::<Vec<_>>();
    files.into_iter().filter(|it| it.is_file()).collect()
}

/// A command with an empty environment, since ours may hold passwords, and with none of our
/// ambient capabilities but `kept`.
///
/// This lowers the calling thread's capabilities, so it needs a thread of its own, from which the
/// command must be spawned.
pub fn confined(program: &Path, kept: CapabilitySet) -> io::Result<Command> {
    for capability in (CapabilitySet::all() - kept).iter() {
        // This fails only for a capability that the kernel does not know.
        let _ = configure_capability_in_ambient_set(capability, false);
    }
    let found = installed(program).into_iter().next();
    let mut command = Command::new(found.ok_or(io::ErrorKind::NotFound)?);
    command.arg0(program).env_clear().env("PATH", search_path()).current_dir("/").process_group(0);
    Ok(command)
}

fn search_path() -> String {
    match env::var("PATH") {
        Ok(path) if !path.is_empty() => format!("{path}:{SYSTEM_PATH}"),
        _ => SYSTEM_PATH.into(),
    }
}
