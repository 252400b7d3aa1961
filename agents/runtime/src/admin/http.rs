//! `/metrics`, `/healthz` and `/readyz`: one request on each connection.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpListener;

use super::call::{LoopChannel, STUCK_AFTER};
use super::listener::{Clients, MAX_REQUEST, finish, listen_with_retry, pause};
use super::metrics::Exposition;

const MAX_HEADERS: usize = 64;
const OK: &str = "200 OK";
const UNAVAILABLE: &str = "503 Service Unavailable";
const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) async fn serve<Q: Send + 'static>(
    address: SocketAddr,
    channel: Arc<LoopChannel<Q>>,
    metrics: Arc<Exposition>,
) {
    let listener = listen_with_retry(address.to_string(), || TcpListener::bind(address)).await;
    let mut clients = Clients::default();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                clients.admit(answer(stream, Arc::clone(&channel), Arc::clone(&metrics)))
            }
            Err(_) => pause().await,
        }
    }
}

pub(super) async fn answer<Q>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    channel: Arc<LoopChannel<Q>>,
    metrics: Arc<Exposition>,
) -> io::Result<()> {
    let (method, path) = read_request(&mut stream).await?.unwrap_or_default();
    let (code, kind, body) = match (method.as_str(), path.split('?').next().unwrap_or_default()) {
        ("GET" | "HEAD", "/metrics") => (OK, OPEN_METRICS, metrics.encode(&channel.status().await)),
        ("GET" | "HEAD", "/healthz") => {
            channel.status().await;
            match channel.silence() < STUCK_AFTER {
                true => (OK, TEXT, "ok\n".into()),
                false => (UNAVAILABLE, TEXT, "the main loop is stuck\n".into()),
            }
        }
        ("GET" | "HEAD", "/readyz") => match channel.status().await.readiness() {
            (true, text) => (OK, TEXT, text),
            (false, text) => (UNAVAILABLE, TEXT, text),
        },
        ("GET" | "HEAD", _) => {
            ("404 Not Found", TEXT, "try /metrics, /healthz or /readyz\n".into())
        }
        _ => (
            "400 Bad Request",
            TEXT,
            format!(
                "expected a GET request of up to {MAX_REQUEST} bytes and {MAX_HEADERS} headers\n"
            ),
        ),
    };
    let length = body.len();
    let body = if method == "HEAD" { "" } else { &body };
    let head = format!(
        "HTTP/1.1 {code}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close"
    );
    finish(stream, format!("{head}\r\n\r\n{body}").as_bytes()).await
}

/// The method and the path, unless the request is malformed or too long.
async fn read_request(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<Option<(String, String)>> {
    let (mut buffer, mut filled) = (vec![0; MAX_REQUEST], 0);
    loop {
        let count = stream.read(&mut buffer[filled..]).await?;
        filled += count;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&buffer[..filled]) {
            Ok(httparse::Status::Complete(_)) => {
                return Ok(request.method.map(String::from).zip(request.path.map(String::from)));
            }
            Ok(httparse::Status::Partial) if count > 0 => {}
            _ => return Ok(None),
        }
    }
}
