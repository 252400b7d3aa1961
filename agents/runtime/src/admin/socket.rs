//! The unix socket: one line of JSON in, and one reply out.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Reply;
use super::call::{LoopChannel, Request};
use super::listener::{Clients, MAX_REQUEST, finish, listen_with_retry, pause};
use super::metrics::Exposition;
use crate::config::InForce;

/// How long the daemon's files may take to read before its settings are listed without them.
const FILES_DEADLINE: Duration = Duration::from_secs(3);

/// What is told without the main loop's help, and so even while that is stuck.
#[derive(Clone)]
pub(super) struct Records {
    pub(super) settings: Option<InForce>,
    pub(super) metrics: Arc<Exposition>,
}

impl Records {
    async fn settings(self) -> Result<Reply, String> {
        let settings = self.settings.ok_or("the agent has no settings")?;
        let reader = settings.clone();
        let compared = spawn_blocking(move || reader.compared_with_files());
        let listing = timeout(FILES_DEADLINE, compared).await.ok().and_then(Result::ok);
        Ok(Reply::new("", json!(listing.unwrap_or_else(|| settings.listing()))))
    }
}

pub(super) async fn serve<Q: DeserializeOwned + Send + 'static>(
    path: PathBuf,
    channel: Arc<LoopChannel<Q>>,
    records: Records,
) {
    let listener = listen_with_retry(path.display().to_string(), || bind(&path)).await;
    let mut clients = Clients::default();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => clients.admit(answer(stream, Arc::clone(&channel), records.clone())),
            Err(_) => pause().await,
        }
    }
}

/// Replaces the socket of a daemon that has gone, but not that of one that is running.
async fn bind(path: &Path) -> io::Result<UnixListener> {
    match UnixStream::connect(path).await {
        Ok(_) => return Err(io::ErrorKind::AddrInUse.into()),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path)?,
        Err(_) => path.parent().map_or(Ok(()), fs::create_dir_all)?,
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

pub(super) async fn answer<Q: DeserializeOwned>(
    mut stream: UnixStream,
    channel: Arc<LoopChannel<Q>>,
    records: Records,
) -> io::Result<()> {
    // The socket's mode is set a moment after it is made, so it cannot be the only guard.
    if ![0, nix::unistd::geteuid().as_raw()].contains(&stream.peer_cred()?.uid()) {
        return Ok(());
    }
    let mut request = Vec::new();
    BufReader::new((&mut stream).take(MAX_REQUEST as u64)).read_until(b'\n', &mut request).await?;
    let reply = match serde_json::from_slice(&request) {
        Ok(Request::Status) => Ok(channel.status().await.into_reply()),
        Ok(Request::Config) => records.settings().await,
        Ok(Request::Metrics) => {
            Ok(Reply::new(records.metrics.encode(&channel.status().await), json!({})))
        }
        Ok(Request::Query(query)) => channel.query(query).await,
        Err(_) if request.len() == MAX_REQUEST => {
            Err(format!("the request is over {MAX_REQUEST} bytes"))
        }
        Err(error) => Err(format!("the agent does not understand the request: {error}")),
    };
    finish(stream, &serde_json::to_vec(&reply)?).await
}
