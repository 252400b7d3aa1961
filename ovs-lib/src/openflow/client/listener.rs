//! Being a bridge's controller.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

use super::options::no_delay;
use super::{Connection, Error, Options};

/// How many handshakes may be under way. One more ends the oldest.
pub(super) const MAX_HANDSHAKES: usize = 64;
/// The pause after a failure to accept, which is usually a lack of file descriptors.
const RETRY: Duration = Duration::from_secs(1);

/// Holds a controller port, and takes the connections that bridges make to it.
///
/// Keep calling [`accept`](Self::accept), and keep each connection even if it is never used: a
/// bridge whose controller is silent or hangs up logs that and dials again, for ever.
///
/// Nothing proves that a peer is the bridge that it claims to be. Listen on loopback only, and
/// prefer the bridge's management socket for anything that matters.
#[derive(Debug)]
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    options: Options,
    handshakes: JoinSet<Option<Connection>>,
    oldest_first: VecDeque<AbortHandle>,
}

impl Listener {
    /// Takes the port.
    pub async fn bind(address: SocketAddr) -> Result<Self, Error> {
        Options::default().bind(address).await
    }

    pub(super) async fn with_options(address: SocketAddr, options: Options) -> Result<Self, Error> {
        let io = |cause| Error::io(&address.to_string(), cause);
        let socket = TcpListener::bind(address).await.map_err(io)?;
        let address = socket.local_addr().map_err(io)?;
        Ok(Self {
            socket,
            address,
            options,
            handshakes: JoinSet::new(),
            oldest_first: VecDeque::new(),
        })
    }

    /// The address that is held.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next bridge to finish its handshake. A peer that stalls or fails is logged and dropped,
    /// and delays no other. Cancelling this loses no connection.
    pub async fn accept(&mut self) -> Connection {
        loop {
            tokio::select! {
                accepted = self.socket.accept() => match accepted {
                    Ok((stream, peer)) => self.greet(stream, peer),
                    Err(error) => {
                        tracing::warn!(address = %self.address, %error, "cannot accept a switch");
                        tokio::time::sleep(RETRY).await;
                    }
                },
                Some(finished) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = finished {
                        return connection;
                    }
                }
            }
        }
    }

    fn greet(&mut self, stream: TcpStream, peer: SocketAddr) {
        self.oldest_first.retain(|handshake| !handshake.is_finished());
        if self.oldest_first.len() == MAX_HANDSHAKES {
            self.oldest_first.pop_front().inspect(AbortHandle::abort);
        }
        let opening = self.options.open(peer.to_string(), async { no_delay(stream) });
        self.oldest_first.push_back(self.handshakes.spawn(async move {
            let log = |error: &Error| tracing::warn!(%peer, %error, "an OpenFlow handshake failed");
            opening.await.inspect_err(log).ok()
        }));
    }
}
