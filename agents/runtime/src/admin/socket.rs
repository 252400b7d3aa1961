//! The unix socket: one line of JSON in, and one reply out.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::call::{LoopChannel, Request};
use super::listener::{Clients, MAX_REQUEST, finish, listen_with_retry, pause};

pub(super) async fn serve<Q: DeserializeOwned + Send + 'static>(
    path: PathBuf,
    channel: Arc<LoopChannel<Q>>,
) {
    let listener = listen_with_retry(path.display().to_string(), || bind(&path)).await;
    let mut clients = Clients::default();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => clients.admit(answer(stream, Arc::clone(&channel))),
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
) -> io::Result<()> {
    // The socket's mode is set a moment after it is made, so it cannot be the only guard.
    if ![0, nix::unistd::geteuid().as_raw()].contains(&stream.peer_cred()?.uid()) {
        return Ok(());
    }
    let mut request = Vec::new();
    BufReader::new((&mut stream).take(MAX_REQUEST as u64)).read_until(b'\n', &mut request).await?;
    let reply = match serde_json::from_slice(&request) {
        Ok(Request::Status) => Ok(channel.status().await.into_reply()),
        Ok(Request::Query(query)) => channel.query(query).await,
        Err(_) if request.len() == MAX_REQUEST => {
            Err(format!("the request is over {MAX_REQUEST} bytes"))
        }
        Err(error) => Err(format!("the agent does not understand the request: {error}")),
    };
    finish(stream, &serde_json::to_vec(&reply)?).await
}
