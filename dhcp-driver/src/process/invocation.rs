//! One run of a program, to its end.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use net_support::daemon::{CapabilitySet, confined};
use net_support::process::{Finished, Limits, Running};
use tokio::time::{Instant, sleep};

use crate::Error;
use crate::netns::{Namespace, on_own_thread};

/// The deadline is long enough for a wrapper to start a container.
const LIMITS: Limits = Limits { deadline: Duration::from_secs(60), stdout: None, stderr: 1024 };

/// How Docker and Podman exit when they cannot make a container. A wrapper gives each side
/// container its namespace's name, which the engine frees some time after the last one has ended.
const NO_CONTAINER: i32 = 125;
const NAME_FREED_WITHIN: Duration = Duration::from_secs(10);
const ENGINE_PAUSE: Duration = Duration::from_millis(200);

/// A command with an empty environment, since ours may hold the broker's password.
#[derive(Clone)]
#[must_use]
pub(crate) struct Invocation {
    program: PathBuf,
    args: Vec<String>,
    env: Vec<(&'static str, String)>,
    input: String,
    capabilities: CapabilitySet,
}

impl Invocation {
    pub(crate) fn new(
        program: impl Into<PathBuf>,
        args: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let (program, args) = (program.into(), args.into_iter().map(Into::into).collect());
        let (env, input) = Default::default();
        Self { program, args, env, input, capabilities: CapabilitySet::all() }
    }

    pub(crate) fn input(self, input: String) -> Self {
        Self { input, ..self }
    }

    pub(super) fn env(mut self, name: &'static str, value: String) -> Self {
        self.env.push((name, value));
        self
    }

    /// Passes on none of our ambient capabilities but these.
    pub(super) fn inheriting(self, capabilities: CapabilitySet) -> Self {
        Self { capabilities, ..self }
    }

    /// Runs the program. If it fails, the error has the start of its standard error.
    pub(crate) async fn run(self, namespace: Option<&Namespace>) -> Result<(), Error> {
        let start = Instant::now();
        loop {
            let Finished { status, stderr, .. } = self.clone().run_once(namespace).await?;
            if status.success() {
                return Ok(());
            }
            if status.code() != Some(NO_CONTAINER) || start.elapsed() > NAME_FREED_WITHIN {
                let problem = format!("ended with {status}: {}", stderr.trim().replace('\n', "; "));
                return Err(Error::process(self.program.display(), problem));
            }
            sleep(ENGINE_PAUSE).await;
        }
    }

    async fn run_once(self, namespace: Option<&Namespace>) -> Result<Finished, Error> {
        let program = self.program.display().to_string();
        let spawn = move || {
            let failed = |cause| format!("cannot be run: {cause}");
            self.spawn().map_err(|cause| Error::process(self.program.display(), failed(cause)))
        };
        let running = match namespace {
            Some(namespace) => namespace.enter(spawn).await?,
            None => on_own_thread(spawn).await?,
        };
        running.finish().await.map_err(|cause| Error::process(program, cause))
    }

    /// Lowers the calling thread's capabilities, so it needs a thread of its own.
    fn spawn(&self) -> io::Result<Running> {
        let mut command = confined(&self.program, self.capabilities)?;
        command.args(&self.args).envs(self.env.iter().cloned());
        Running::start(&mut command, self.input.as_bytes(), LIMITS)
    }
}
