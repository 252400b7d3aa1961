//! One guest's TCP connection, served from the packets that the switch hands over.
//!
//! Each has a small TCP stack to itself. So tenants' addresses may overlap, and no guest's packet
//! reaches the host's own stack.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Checksum, Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::wire::{HardwareAddress, IpCidr};

use super::question::framed;
use crate::features::responder::frame::Envelope;

/// How long a connection may go without a whole query (RFC 7766).
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// The least time between two turns that no packet has caused, so that none spins the agent's loop.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_QUERY: usize = 1024;
const RECEIVE_BUFFER: usize = 2 * LONGEST_QUERY;
const SEND_BUFFER: usize = 8 * 1024;
/// How many queries may await their answers at once. Further ones stay in the socket.
const MOST_PENDING: usize = 8;
/// A guest that leaves more than a whole answer unread is cut when the next one comes.
const LONGEST_BACKLOG: usize = 64 * 1024;

/// A connection. Each answer is sent when it is ready, so a slow lookup holds up no other (RFC 7766).
pub(super) struct Connection {
    /// The addresses of the frames that it sends.
    envelope: Envelope,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
    link: Link,
    pub(super) opened: Instant,
    /// The query that has come so far, with its length in front.
    inbound: Vec<u8>,
    /// The part of the answers that the socket has had no room for.
    outbound: VecDeque<u8>,
    /// How many queries have yet to be answered.
    pending: usize,
    /// When it is cut. There is no such time while the guest waits for an answer.
    idle_at: Option<Instant>,
    wake_at: Option<Instant>,
}

impl Connection {
    /// Prepares for a first packet with these addresses. It is answered with a reset unless it
    /// opens a connection and `is_welcome`.
    pub(super) fn new(request: Envelope, mtu: u16, is_welcome: bool, now: Instant) -> Self {
        let mut link = Link { mtu, received: None, sent: Vec::new() };
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = rand::random();
        let mut interface = Interface::new(config, &mut link, smoltcp::time::Instant::ZERO);
        let own = ipnet::IpNet::from(request.to.ip());
        interface
            .update_ip_addrs(|all| all.extend([IpCidr::new(own.addr().into(), own.prefix_len())]));

        let buffer = |size| SocketBuffer::new(vec![0; size]);
        let mut socket = Socket::new(buffer(RECEIVE_BUFFER), buffer(SEND_BUFFER));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        if is_welcome {
            // It fails only for port 0, and then the socket stays closed.
            let _ = socket.listen(request.to.address.port());
        }
        let mut sockets = SocketSet::new(Vec::new());
        Self {
            envelope: request.reversed(),
            interface,
            socket: sockets.add(socket),
            sockets,
            link,
            opened: now,
            inbound: Vec::new(),
            outbound: VecDeque::new(),
            pending: 0,
            idle_at: Some(now + IDLE_TIMEOUT),
            wake_at: None,
        }
    }

    /// Takes in an IP packet from the guest.
    pub(super) fn receive(&mut self, packet: &[u8], now: Instant) {
        self.link.received = Some(packet.into());
        self.run(now);
    }

    /// Does what is due. Returns the next query, which must be [answered](Self::answer).
    pub(super) fn advance(&mut self, now: Instant) -> Option<Vec<u8>> {
        let socket = self.sockets.get_mut::<Socket<'_>>(self.socket);
        while let Ok(count @ 1..) = socket.send_slice(self.outbound.as_slices().0) {
            self.outbound.drain(..count);
        }
        let mut query = None;
        match self.idle_at {
            Some(idle_at) if idle_at <= now => socket.abort(),
            _ if self.outbound.is_empty() && self.pending < MOST_PENDING => {
                query = read_query(socket, &mut self.inbound, self.pending == 0);
            }
            _ => {}
        }
        if query.is_some() {
            (self.pending, self.idle_at) = (self.pending + 1, None);
        }
        self.run(now);
        query
    }

    /// Queues the answer to a query. Without one, the connection is cut.
    pub(super) fn answer(&mut self, message: Option<Vec<u8>>, now: Instant) {
        let Some(message) = message.filter(|_| self.outbound.len() <= LONGEST_BACKLOG) else {
            self.sockets.get_mut::<Socket<'_>>(self.socket).abort();
            return self.run(now);
        };
        self.outbound.extend(framed(&message));
        self.pending = self.pending.saturating_sub(1);
        self.idle_at = (self.pending == 0).then_some(now + IDLE_TIMEOUT);
        self.wake_at = Some(now + SHORTEST_PAUSE);
    }

    /// The frames that it has to send.
    pub(super) fn take_frames(&mut self) -> Vec<Vec<u8>> {
        self.link.sent.drain(..).map(|packet| self.envelope.ethernet(&packet)).collect()
    }

    /// When it must next [advance](Self::advance), even if nothing comes.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.wake_at.into_iter().chain(self.idle_at).min()
    }

    pub(super) fn is_open(&self) -> bool {
        self.sockets.get::<Socket<'_>>(self.socket).is_active()
    }

    fn run(&mut self, now: Instant) {
        let clock = smoltcp::time::Instant::ZERO + (now - self.opened).into();
        self.interface.poll(clock, &mut self.link, &mut self.sockets);
        let delay = self.interface.poll_delay(clock, &self.sockets);
        self.wake_at = delay.map(|delay| now + SHORTEST_PAUSE.max(delay.into()));
    }
}

/// Moves what has come into `inbound`, and takes a query from that once it is whole. If the guest
/// has closed its side and `is_answered`, this side is closed too.
fn read_query(
    socket: &mut Socket<'_>,
    inbound: &mut Vec<u8>,
    is_answered: bool,
) -> Option<Vec<u8>> {
    loop {
        let length = inbound.first_chunk().map(|&bytes| usize::from(u16::from_be_bytes(bytes)));
        let missing = 2 + length.unwrap_or(0) - inbound.len();
        if missing == 0 {
            return Some(std::mem::take(inbound).split_off(2));
        } else if length > Some(LONGEST_QUERY) {
            socket.abort();
            return None;
        }
        let taken = socket.recv(|bytes| {
            let count = missing.min(bytes.len());
            inbound.extend(&bytes[..count]);
            (count, count)
        });
        match taken {
            Ok(1..) => {}
            Err(smoltcp::socket::tcp::RecvError::Finished) if is_answered => {
                socket.close();
                return None;
            }
            _ => return None,
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Connection").field("envelope", &self.envelope).finish_non_exhaustive()
    }
}

/// The IP packets on their way between the stack and the switch.
struct Link {
    mtu: u16,
    received: Option<Vec<u8>>,
    sent: Vec<Vec<u8>>,
}

struct Received(Vec<u8>);
struct Sender<'a>(&'a mut Vec<Vec<u8>>);

impl Device for Link {
    type RxToken<'a> = Received;
    type TxToken<'a> = Sender<'a>;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Received, Sender<'_>)> {
        Some((Received(self.received.take()?), Sender(&mut self.sent)))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<Sender<'_>> {
        Some(Sender(&mut self.sent))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = self.mtu.into();
        // A guest may leave its checksums to its device.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl TxToken for Sender<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let mut packet = vec![0; length];
        let result = write(&mut packet);
        self.0.push(packet);
        result
    }
}
