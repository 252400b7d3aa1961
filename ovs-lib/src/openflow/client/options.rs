//! Opening connections.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::{Connection, Error, Listener};
use crate::openflow::codec::{HEADER_SIZE, Reply, Request, message_length};

/// The deadlines and limits of a connection, and the ways to open one with them.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub(super) timeout: Duration,
    pub(super) probe_interval: Duration,
    pub(super) max_reply: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(30),
            probe_interval: Duration::from_secs(30),
            max_reply: 512 << 20,
        }
    }
}

impl Options {
    /// How long connecting may take, and how long the switch may go without progress on a request
    /// or leave an echo unanswered, before the connection is closed. The default is 30 seconds.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long the switch may be silent before it is sent an echo. The default is 30 seconds.
    #[must_use]
    pub fn probe_interval(self, probe_interval: Duration) -> Self {
        Self { probe_interval, ..self }
    }

    /// How many bytes the switch may send in answer to one request, before the connection is
    /// closed. The default is 512 MiB, which is a dump of some three million flows.
    #[must_use]
    pub fn max_reply(self, max_reply: usize) -> Self {
        Self { max_reply, ..self }
    }

    /// As [`Connection::connect_unix`].
    pub async fn connect_unix(self, path: impl AsRef<Path>) -> Result<Connection, Error> {
        let path = path.as_ref();
        self.open(path.display().to_string(), UnixStream::connect(path)).await
    }

    /// As [`Connection::connect_tcp`].
    pub async fn connect_tcp(self, address: SocketAddr) -> Result<Connection, Error> {
        self.open(address.to_string(), async { no_delay(TcpStream::connect(address).await?) }).await
    }

    /// As [`Listener::bind`].
    pub async fn bind(self, address: SocketAddr) -> Result<Listener, Error> {
        Listener::with_options(address, self).await
    }

    /// Waits for a stream and does the handshake on it, all within the timeout.
    pub(super) async fn open<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        self,
        address: String,
        stream: impl Future<Output = std::io::Result<S>>,
    ) -> Result<Connection, Error> {
        let handshake = async {
            let mut stream = stream.await.map_err(|cause| Error::io(&address, cause))?;
            greet(&mut stream, &address).await?;
            Connection::start(stream, address, self).await
        };
        let outcome = tokio::time::timeout(self.timeout, handshake).await;
        outcome.unwrap_or(Err(Error::Timeout(self.timeout)))
    }
}

/// Requests are batched here, and each batch ends in a barrier that should not be held back.
pub(super) fn no_delay(stream: TcpStream) -> std::io::Result<TcpStream> {
    stream.set_nodelay(true).map(|()| stream)
}

/// Exchanges hellos.
async fn greet(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    address: &str,
) -> Result<(), Error> {
    let io = |cause| Error::io(address, cause);
    let mut hello = Vec::new();
    Request::Hello.encode(0, &mut hello).expect("a hello fits a message");
    stream.write_all(&hello).await.map_err(io)?;

    hello.resize(HEADER_SIZE, 0);
    stream.read_exact(&mut hello).await.map_err(io)?;
    hello.resize(message_length(&hello).map_err(Error::Malformed)?.unwrap_or(HEADER_SIZE), 0);
    stream.read_exact(&mut hello[HEADER_SIZE..]).await.map_err(io)?;
    match Reply::decode(&hello).map_err(Error::Malformed)? {
        (_, Reply::Hello { compatible: true }) => Ok(()),
        _ => Err(Error::Version),
    }
}
