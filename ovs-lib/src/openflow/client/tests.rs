//! Deadlines and misbehaving peers, against a scripted switch and a paused clock.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex};
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::listener::MAX_HANDSHAKES;
use super::*;
use crate::flow::tests::flow;
use crate::flow::{FlowMod, MeterId};

const ERROR: u8 = 1;
const ECHO: u8 = 2;
const ECHO_REPLY: u8 = 3;
const MULTIPART: u8 = 18;
const BARRIER: u8 = 20;
const BUNDLE_CONTROL: u8 = 33;

const TIMEOUT: Duration = Duration::from_secs(3);
const PROBE: Duration = Duration::from_secs(10);
const MAX_REPLY: usize = 4096;

fn options() -> Options {
    Options::default().timeout(TIMEOUT).probe_interval(PROBE).max_reply(MAX_REPLY)
}

struct Peer<S>(S);

impl<S: AsyncRead + AsyncWrite + Unpin> Peer<S> {
    async fn send(&mut self, kind: u8, xid: u32, body: &[u8]) {
        let length = (8 + body.len() as u16).to_be_bytes();
        let message = [&[5, kind], &length[..], &xid.to_be_bytes(), body].concat();
        self.0.write_all(&message).await.unwrap();
    }

    /// Skips to the next message of a kind, and gives its xid and body.
    async fn expect(&mut self, kind: u8) -> (u32, Vec<u8>) {
        loop {
            let [_, found, high, low] = self.0.read_u32().await.unwrap().to_be_bytes();
            let xid = self.0.read_u32().await.unwrap();
            let mut body = vec![0; usize::from(u16::from_be_bytes([high, low])) - 8];
            self.0.read_exact(&mut body).await.unwrap();
            if found == kind {
                return (xid, body);
            }
        }
    }

    async fn answer_barrier(&mut self) {
        let (xid, _) = self.expect(BARRIER).await;
        self.send(BARRIER + 1, xid, &[]).await;
    }

    async fn handshake(&mut self) {
        self.send(0, 0, &[]).await;
        let (xid, _) = self.expect(5).await;
        self.send(6, xid, &42u64.to_be_bytes()).await;
        self.answer_barrier().await;
    }
}

async fn connect() -> (Connection, Peer<DuplexStream>) {
    let (ours, theirs) = duplex(1024);
    let mut peer = Peer(theirs);
    let opening = options().open("peer".to_owned(), async { Ok(ours) });
    (tokio::join!(opening, peer.handshake()).0.unwrap(), peer)
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_never_greets_times_out() {
    let (ours, _theirs) = duplex(1024);
    let outcome = options().open("peer".to_owned(), async { Ok(ours) }).await;
    assert!(matches!(outcome, Err(Error::Timeout(TIMEOUT))), "{outcome:?}");
}

#[tokio::test(start_paused = true)]
async fn an_idle_switch_is_probed_and_dropped_once_it_stops_answering() {
    let (connection, mut peer) = connect().await;
    let start = Instant::now();
    let (xid, _) = peer.expect(ECHO).await;
    peer.send(ECHO_REPLY, xid, &[]).await;
    assert!(matches!(connection.closed().await, Error::Timeout(TIMEOUT)));
    assert_eq!(start.elapsed(), 2 * PROBE + TIMEOUT);
}

#[tokio::test(start_paused = true)]
async fn echoes_are_answered_but_do_not_extend_a_deadline() {
    let (connection, mut peer) = connect().await;
    let start = Instant::now();
    let chatter = async {
        tokio::time::sleep(TIMEOUT / 2).await;
        peer.send(ECHO, 77, b"still here").await;
        assert_eq!(peer.expect(ECHO_REPLY).await, (77, b"still here".to_vec()));
    };
    let (outcome, ()) = tokio::join!(connection.barrier(), chatter);
    assert!(matches!(outcome, Err(Error::Timeout(TIMEOUT))), "{outcome:?}");
    assert_eq!(start.elapsed(), TIMEOUT);
    assert!(connection.is_closed());
}

#[tokio::test(start_paused = true)]
async fn a_dump_that_never_ends_closes_the_connection() {
    let (connection, mut peer) = connect().await;
    // Each part takes 16 bytes, and the barrier's reply 8.
    let mut dump = async |parts: usize| {
        let script = async {
            let (xid, _) = peer.expect(BARRIER).await;
            for _ in 0..parts {
                peer.send(MULTIPART + 1, xid, &[0, 10, 0, 1, 0, 0, 0, 0]).await;
            }
            peer.send(BARRIER + 1, xid, &[]).await;
        };
        tokio::join!(connection.dump_meters(), script).0
    };
    for _ in 0..2 {
        dump(MAX_REPLY / 16 - 1).await.unwrap();
    }
    let outcome = dump(MAX_REPLY / 16).await;
    assert!(matches!(outcome, Err(Error::ReplyTooLong(MAX_REPLY))), "{outcome:?}");
    assert!(connection.closed().await.is_disconnect());
}

#[tokio::test(start_paused = true)]
async fn replies_reach_their_own_callers_in_any_order() {
    let (connection, mut peer) = connect().await;
    let script = async {
        let (first, second) = (peer.expect(BARRIER).await.0, peer.expect(BARRIER).await.0);
        peer.send(ERROR, 9999, &[0, 1, 0, 1]).await;
        peer.send(BARRIER + 1, second, &[]).await;
        peer.send(ERROR, first, &[0, 12, 0, 2]).await;
        peer.send(BARRIER + 1, first, &[]).await;
    };
    let (first, second, ()) =
        tokio::join!(connection.delete_meter(MeterId(0)), connection.barrier(), script);
    let message = "the switch refused deleting meter 0: OFPMMFC_INVALID_METER";
    assert_eq!(first.unwrap_err().to_string(), message);
    second.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_bundle_that_expires_while_it_is_filled_is_discarded() {
    let (connection, mut peer) = connect().await;
    let script = async {
        let (open, _) = peer.expect(BUNDLE_CONTROL).await;
        peer.send(ERROR, open, &[0, 17, 0, 14]).await;
        peer.answer_barrier().await;
        let (_, ending) = peer.expect(BUNDLE_CONTROL).await;
        peer.answer_barrier().await;
        ending[5]
    };
    let changes = vec![FlowMod::Add(flow("actions=NORMAL")); 2000];
    let (outcome, step) = tokio::join!(connection.commit(changes), script);
    assert_eq!(outcome.unwrap_err().to_string(), "the switch refused a bundle: OFPBFC_TIMEOUT");
    assert_eq!(step, crate::openflow::codec::BundleStep::Discard as u8);
}

#[tokio::test(start_paused = true)]
async fn a_malformed_message_closes_the_connection_with_its_cause() {
    let (connection, mut peer) = connect().await;
    peer.0.write_all(&[5, ECHO, 0, 0, 0, 0, 0, 0]).await.unwrap();
    let message = "the switch sent a bad OpenFlow message: its length is 0";
    assert_eq!(connection.closed().await.to_string(), message);
    assert_eq!(connection.barrier().await.unwrap_err().to_string(), message);
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_reads_nothing_cannot_make_replies_pile_up() {
    let (connection, mut peer) = connect().await;
    let echo = [&[5, ECHO, 0x80, 0], &[0; 0x7ffc][..]].concat();
    let mut sent = 0;
    while peer.0.write_all(&echo).await.is_ok() {
        sent += echo.len();
        assert!(sent < 1 << 20);
    }
    assert!(matches!(connection.closed().await, Error::Timeout(_)));
}

#[tokio::test(start_paused = true)]
async fn the_last_handle_closes_the_socket() {
    let (connection, mut peer) = connect().await;
    let clone = connection.clone();
    drop(connection);
    tokio::join!(clone.barrier(), peer.answer_barrier()).0.unwrap();
    drop(clone);
    assert_eq!(peer.0.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn silent_peers_do_not_keep_a_bridge_from_the_listener() {
    let options = Options::default().timeout(Duration::MAX);
    let mut listener = options.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).await.unwrap();
    let address = listener.local_addr();
    let peers = async {
        let mut peers = Vec::new();
        for _ in 0..=MAX_HANDSHAKES {
            let mut peer = Peer(TcpStream::connect(address).await.unwrap());
            peer.expect(0).await;
            peers.push(peer);
        }
        assert_eq!(peers[0].0.read(&mut [0]).await.unwrap(), 0, "the oldest makes room");
        peers[MAX_HANDSHAKES].handshake().await;
        peers
    };
    let both = tokio::time::timeout(Duration::from_secs(60), async {
        tokio::join!(listener.accept(), peers)
    });
    assert_eq!(both.await.unwrap().0.datapath_id(), 42);
}
