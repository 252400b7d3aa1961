//! Entry points for the targets in `fuzz/`.

use std::io;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::socket::Records;
use super::{Call, Exposition, LoopChannel, Metrics, Reply, Status};

/// Serves one client of the probes.
pub async fn http(client: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    super::http::answer(client, echo::<()>(), metrics()).await
}

/// Serves one client of the socket. The reply to a query is that query, as it was understood.
pub async fn socket<Q: Serialize + DeserializeOwned + Send + 'static>(
    client: UnixStream,
) -> io::Result<()> {
    super::socket::answer(client, echo::<Q>(), Records { settings: None, metrics: metrics() }).await
}

fn metrics() -> Arc<Exposition> {
    Arc::new(Exposition::new(Metrics::new("fuzz")))
}

fn echo<Q: Serialize + Send + 'static>() -> Arc<LoopChannel<Q>> {
    let (calls, mut waiting) = mpsc::channel(1);
    tokio::spawn(async move {
        while let Some(call) = waiting.recv().await {
            match call {
                Call::Status(responder) => responder.send(Status::default()),
                Call::Query(query, responder) => {
                    responder.send(Ok(Reply::new("", json!({"query": query}))));
                }
            }
        }
    });
    Arc::new(LoopChannel { calls, silent_since: Mutex::new(None) })
}
