//! Starting a program that puts itself in the background and writes a pid file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use net_support::daemon::{CapabilitySet, Signal, installed};
use tokio::time::{Instant, sleep};

use super::invocation::is_script;
use super::{Invocation, Process};
use crate::Error;
use crate::host::{Namespace, files};

/// A wrapper may return before the daemon in its container has written the pid file.
const PID_FILE_LIMIT: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Program {
    Dnsmasq,
    Haproxy,
}

impl Program {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Dnsmasq => "dnsmasq",
            Self::Haproxy => "haproxy",
        }
    }

    /// Whether the name runs a script, such as kolla's, which starts the program in a side
    /// container.
    pub(crate) fn is_wrapped(self) -> bool {
        installed(self.name()).first().is_some_and(|it| is_script(it))
    }

    /// The program itself, behind any wrappers.
    pub(crate) fn unwrapped(self) -> Option<PathBuf> {
        installed(self.name()).into_iter().find(|it| !is_script(it))
    }

    /// The file in these arguments that no other instance uses.
    pub(crate) fn own_file(self, args: &[String]) -> Option<&Path> {
        let file = match self {
            Self::Dnsmasq => args.iter().find_map(|arg| arg.strip_prefix("--pid-file=")),
            Self::Haproxy => args.iter().skip_while(|arg| *arg != "-f").nth(1).map(String::as_str),
        };
        file.map(Path::new)
    }

    /// Whether these arguments are those of the instance with this file, however it is spelled.
    pub(crate) fn is_for(self, args: &[String], own_file: &Path) -> bool {
        let folder = |path: &Path| path.parent()?.canonicalize().ok();
        self.own_file(args).is_some_and(|file| {
            file == own_file
                || (file.iter().rev().take(2).eq(own_file.iter().rev().take(2))
                    && folder(file).is_some_and(|it| Some(it) == folder(own_file)))
        })
    }

    /// The capabilities that the program needs under an agent that is not root. It faces guests, so
    /// it gets no others.
    fn capabilities(self) -> CapabilitySet {
        CapabilitySet::NET_BIND_SERVICE
            | match self {
                Self::Dnsmasq => CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW,
                Self::Haproxy => CapabilitySet::SETUID | CapabilitySet::SETGID,
            }
    }
}

/// How to start one instance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Daemon {
    pub(crate) program: Program,
    pub(crate) args: Vec<String>,
    pub(crate) pid_file: PathBuf,
    /// Names the instance to wrappers.
    pub(crate) key: String,
}

impl Daemon {
    pub(crate) fn own_file(&self) -> &Path {
        self.program.own_file(&self.args).unwrap_or(&self.pid_file)
    }

    /// The running instance, whoever started it and with whatever other arguments.
    pub(crate) fn find(&self) -> Result<Option<Process>, Error> {
        Process::from_pid_file(&self.pid_file, self.program, self.own_file())
    }

    /// Ends the processes of this instance that no pid file names. The children that dnsmasq
    /// forks for TCP clients outlive its crash, and keep its successor off port 53.
    pub(crate) async fn evict(
        &self,
        kill_scripts: Option<&Path>,
        namespace: Option<&Namespace>,
    ) -> Result<(), Error> {
        let (program, file) = (self.program, self.own_file().to_owned());
        for stray in Process::search(program, None, move |args| program.is_for(args, &file)).await?
        {
            stray.end(&[Signal::KILL], kill_scripts, namespace).await?;
        }
        Ok(())
    }

    /// Starts the daemon. On return it has bound its sockets.
    pub(crate) async fn start(&self, namespace: &Namespace) -> Result<Process, Error> {
        let name = self.program.name();
        if let Some(folder) = self.pid_file.parent()
            && !files::is_writable_unaided(folder)
            && !self.program.is_wrapped()
        {
            let problem = format!("cannot write in {}, which is another user's", folder.display());
            return Err(Error::process(name, problem));
        }
        files::remove(&self.pid_file)?;
        Invocation::new(name, &self.args)
            .env("PROCESS_TAG", format!("{name}-{}", self.key))
            .inheriting(self.program.capabilities())
            .run(Some(namespace))
            .await?;

        let start = Instant::now();
        loop {
            let written = files::read(&self.pid_file)?.filter(|text| text.ends_with('\n'));
            // haproxy's master executes itself again, and meanwhile shows no command line.
            let has_ended = written.is_some_and(|pid| !Process::exists(pid.trim()));
            match self.find()? {
                Some(mut process) => {
                    process.is_ours = true;
                    return Ok(process);
                }
                None if has_ended => {
                    return Err(Error::process(name, "ended as soon as it started"));
                }
                None if start.elapsed() > PID_FILE_LIMIT => {
                    return Err(Error::process(
                        name,
                        format!("wrote no {}", self.pid_file.display()),
                    ));
                }
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    }

    /// Neutron's agent finds a daemon by its pid file alone.
    pub(crate) fn repair_pid_file(&self, process: &Process) -> Result<(), Error> {
        let text = format!("{}\n", process.pid);
        if files::read(&self.pid_file)?.as_ref() == Some(&text) {
            return Ok(());
        }
        files::replace(&self.pid_file, &text)
    }
}
