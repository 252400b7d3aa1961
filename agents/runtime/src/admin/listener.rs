//! What the unix and HTTP listeners share.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use super::call::CLIENT_DEADLINE;

pub(super) const MAX_CLIENTS: usize = 32;
pub(super) const MAX_REQUEST: usize = 8192;
/// How much of an overlong request is read and thrown away, so that its sender hears the refusal.
const MAX_DISCARDED: u64 = 1 << 20;

/// A listener's clients. When there are too many the oldest goes, so idle ones cannot lock a probe out.
#[derive(Default)]
pub(super) struct Clients {
    tasks: JoinSet<()>,
    oldest_first: VecDeque<AbortHandle>,
}

impl Clients {
    pub(super) fn admit(
        &mut self,
        client: impl Future<Output = std::io::Result<()>> + Send + 'static,
    ) {
        while self.tasks.try_join_next().is_some() {}
        self.oldest_first.retain(|task| !task.is_finished());
        if self.oldest_first.len() >= MAX_CLIENTS {
            self.oldest_first.pop_front().inspect(AbortHandle::abort);
        }
        // A client's failure affects only that client.
        let task = self.tasks.spawn(async { drop(timeout(CLIENT_DEADLINE, client).await) });
        self.oldest_first.push_back(task);
    }
}

/// Sends the whole of a reply. Closing with some of the request unread would reset the connection.
pub(super) async fn finish(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    reply: &[u8],
) -> std::io::Result<()> {
    stream.write_all(reply).await?;
    stream.shutdown().await?;
    tokio::io::copy(&mut stream.take(MAX_DISCARDED), &mut tokio::io::sink()).await.map(drop)
}

/// Retries until the address can be bound, and logs the first failure.
pub(super) async fn listen_with_retry<T, F>(place: String, listen: impl Fn() -> F) -> T
where
    F: Future<Output = std::io::Result<T>>,
{
    let mut has_warned = false;
    loop {
        match listen().await {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("cannot listen on {place}, and will keep trying: {error}");
            }
            Err(_) => {}
        }
        pause().await;
    }
}

pub(super) async fn pause() {
    tokio::time::sleep(Duration::from_secs(1)).await;
}
