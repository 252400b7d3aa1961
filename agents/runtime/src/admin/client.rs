//! The subcommands' side of the socket: finds the daemon, and asks.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::call::Request;
use super::discovery::{self, NotFound};
use super::{Reply, socket_path};
use crate::config::Listing;
use crate::process::Process;
use crate::{Args, Config, ConfigError, Program};

/// The daemon says what it runs with even while its main loop is busy.
const LISTING_DEADLINE: Duration = Duration::from_secs(5);

/// Why a subcommand has no answer.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    NotFound(#[from] NotFound),
    #[error("not running: nothing listens on {}", .0.display())]
    NotListening(PathBuf),
    #[error("it is running, but {} cannot be reached from here: run this in its container, or as root", .0.display())]
    OutOfReach(PathBuf),
    #[error("only root and the agent's user may ask on {}", .0.display())]
    Forbidden(PathBuf),
    #[error("no answer on {}: {cause}", .0.display(), cause = .1)]
    Silent(PathBuf, io::Error),
    /// The question is wrong, or cannot be answered now.
    #[error("{0}")]
    Refused(String),
}

impl Failure {
    pub(super) fn is_not_running(&self) -> bool {
        matches!(
            self,
            Self::NotListening(_) | Self::NotFound(NotFound::Absent | NotFound::Untrusted(_))
        )
    }
}

/// The way to one daemon.
#[derive(Debug)]
pub(super) struct Client {
    socket: PathBuf,
    /// Whether it was seen to listen, as opposed to being named by the options.
    was_found: bool,
    process: Option<Process>,
}

impl Client {
    /// The daemon that the options name or, if they name none, the one that is running.
    pub(super) fn locate(program: &Program, args: &Args) -> Result<Self, Failure> {
        if args.names_a_daemon() {
            return Ok(Self::at(socket_path(&Config::load_unchecked(program, args)?)?));
        }
        let listener = discovery::find(program)?;
        Ok(Self { socket: listener.socket(), was_found: true, process: listener.process })
    }

    pub(super) fn at(socket: PathBuf) -> Self {
        Self { socket, was_found: false, process: None }
    }

    /// Its options, unless the paths in its files mean something else here.
    pub(super) async fn local_args(&self) -> Option<Args> {
        let shares_state = !self.socket.starts_with("/proc");
        self.args().await.filter(|args| shares_state && !args.is_in_container())
    }

    /// The options that it was started with. It need not be able to answer.
    pub(super) async fn args(&self) -> Option<Args> {
        let peer = async || connect(&self.socket).await.ok()?.peer_cred().ok()?.pid();
        let process = match self.process {
            Some(process) => process,
            None => Process(peer().await?.try_into().ok()?),
        };
        Args::of_process(process)
    }

    /// The settings that it runs with.
    pub(super) async fn listing(&self) -> Result<Listing, Failure> {
        let reply = self.ask(&Request::<()>::Config, LISTING_DEADLINE).await?;
        serde_json::from_value(reply.json).map_err(|error| self.failure(error.into()))
    }

    pub(super) async fn ask(
        &self,
        request: &Request<impl Serialize>,
        deadline: Duration,
    ) -> Result<Reply, Failure> {
        let late = || io::Error::new(ErrorKind::TimedOut, format!("waited {deadline:?}"));
        let answer = tokio::time::timeout(deadline, self.exchange(request)).await;
        let answer = answer.unwrap_or_else(|_| Err(late()));
        answer.map_err(|error| self.failure(error))?.map_err(Failure::Refused)
    }

    async fn exchange(&self, request: &impl Serialize) -> io::Result<Result<Reply, String>> {
        let mut stream = connect(&self.socket).await?;
        stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).await?;
        Ok(serde_json::from_slice(&reply)?)
    }

    fn failure(&self, error: io::Error) -> Failure {
        let socket = self.socket.clone();
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => match self.was_found {
                true => Failure::OutOfReach(socket),
                false => Failure::NotListening(socket),
            },
            ErrorKind::PermissionDenied => Failure::Forbidden(socket),
            _ => Failure::Silent(socket, error),
        }
    }
}

/// Connects by way of a descriptor, since a path into a container can be too long for an address.
async fn connect(socket: &Path) -> io::Result<UnixStream> {
    if !socket.starts_with("/proc") {
        return UnixStream::connect(socket).await;
    }
    let file = File::options().read(true).custom_flags(nix::libc::O_PATH).open(socket)?;
    UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd())).await
}
