//! Asking the resolvers, from the host's own network namespace.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_proto::op::{Metadata, ResponseCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::question::{LONGEST_DATAGRAM, Question, framed, set_id};

/// How long a resolver may be silent before the next is asked too. Waiting out its whole timeout
/// would outlast the guest's patience.
const HEAD_START: Duration = Duration::from_secs(1);

/// The resolvers, as one lookup is to use them.
#[derive(Debug, Clone)]
pub(super) struct Resolvers {
    pub(super) addresses: Arc<[SocketAddr]>,
    pub(super) timeout: Duration,
    /// The place of the one to ask first.
    pub(super) preferred: usize,
}

impl Resolvers {
    /// The first good answer to `query`, and the place of the resolver that gave it.
    pub(super) async fn ask(&self, question: &Question, query: &[u8]) -> Option<(Vec<u8>, usize)> {
        let count = self.addresses.len();
        let mut unasked = (0..count).map(|step| (self.preferred + step) % count);
        let attempt = async |place: usize| {
            let resolver = self.addresses[place];
            let outcome = timeout(self.timeout, exchange(resolver, question, query)).await;
            let outcome = outcome.unwrap_or_else(|elapsed| Err(elapsed.into()));
            // The name is the tenant's business, and stays out of the log.
            outcome
                .inspect_err(|error| debug!("resolver {resolver} failed: {error}"))
                .ok()
                .zip(Some(place))
        };
        let mut attempts = FuturesUnordered::new();
        loop {
            attempts.extend(unasked.next().map(&attempt));
            tokio::select! {
                ended = attempts.next() => if let Some(answer) = ended? {
                    return Some(answer);
                },
                () = sleep(HEAD_START), if unasked.len() > 0 => {}
            }
        }
    }
}

async fn exchange(resolver: SocketAddr, question: &Question, query: &[u8]) -> io::Result<Vec<u8>> {
    let (id, mut query) = (rand::random(), query.to_vec());
    set_id(&mut query, id);
    let check = |answer: &[u8]| question.check_answer(answer, id);
    let (answer, header) = match over_udp(resolver, &query, check).await? {
        Some(whole) => whole,
        None => over_tcp(resolver, &query, check).await?,
    };
    match header.response_code {
        code @ (ResponseCode::ServFail | ResponseCode::Refused) => {
            Err(io::Error::other(code.to_str()))
        }
        _ => question.adopt(answer).ok_or_else(|| io::Error::other("its answer is unusable")),
    }
}

/// The answer, unless it is too long for a datagram.
///
/// A forger must guess the id and the port of a new socket, which hears only the resolver.
async fn over_udp(
    resolver: SocketAddr,
    query: &[u8],
    check: impl Fn(&[u8]) -> Option<Metadata>,
) -> io::Result<Option<(Vec<u8>, Metadata)>> {
    let any: IpAddr = if resolver.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(resolver).await?;
    socket.send(query).await?;
    // The kernel cuts a longer datagram to fit without a word. The spare byte shows that it did.
    let mut buffer = vec![0; usize::from(LONGEST_DATAGRAM) + 1];
    loop {
        let length = socket.recv(&mut buffer).await?;
        if let Some(header) = check(&buffer[..length]) {
            let is_whole = !header.truncation && length < buffer.len();
            return Ok(is_whole.then(|| (buffer[..length].into(), header)));
        }
    }
}

async fn over_tcp(
    resolver: SocketAddr,
    query: &[u8],
    check: impl Fn(&[u8]) -> Option<Metadata>,
) -> io::Result<(Vec<u8>, Metadata)> {
    let mut stream = TcpStream::connect(resolver).await?;
    stream.write_all(&framed(query)).await?;
    let mut answer = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut answer).await?;
    let header = check(&answer).ok_or_else(|| io::Error::other("it answered another question"))?;
    Ok((answer, header))
}
