//! Starting a program that puts itself in the background and writes a pid file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use net_support::daemon::Signal;
use tokio::time::{Instant, sleep};

use super::{Invocation, Process, Program};
use crate::Error;
use crate::files;
use crate::netns::Namespace;

/// A wrapper may return before the daemon in its container has written the pid file.
const PID_FILE_LIMIT: Duration = Duration::from_secs(15);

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
        files::update(&self.pid_file, &format!("{}\n", process.pid))
    }
}
