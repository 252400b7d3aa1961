//! UDP and TCP traffic from one guest to another.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::guest::Guest;
use crate::stream::{self, Stream};
use crate::wait::stretched;

/// A one-off probe is sent this many times, [`ATTEMPT`] apart, before it counts as blocked.
pub(crate) const ATTEMPTS: u32 = 5;
pub(crate) const ATTEMPT: Duration = Duration::from_millis(100);

/// Traffic between two guests. Address resolution plays no part: each guest is given a permanent
/// neighbour entry for the other.
#[derive(Clone, Copy)]
#[must_use]
pub struct Probe<'a> {
    sender: &'a Guest,
    target: &'a Guest,
    source: Option<IpAddr>,
    source_port: u16,
    destination: Option<IpAddr>,
    translated: Option<IpAddr>,
    port: u16,
}

impl<'a> Probe<'a> {
    pub(crate) fn new(sender: &'a Guest, target: &'a Guest) -> Self {
        Self {
            sender,
            target,
            source: None,
            source_port: 0,
            destination: None,
            translated: None,
            port: 7000,
        }
    }

    /// Sets the destination port, which is otherwise 7000.
    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// Sets the source port, which is otherwise new each time.
    pub fn source_port(self, source_port: u16) -> Self {
        Self { source_port, ..self }
    }

    /// Sends from this address, which the sender need not have.
    pub fn source(self, ip: IpAddr) -> Self {
        Self { source: Some(ip), ..self }
    }

    /// Sends to this address of the target.
    pub fn destination(self, ip: IpAddr) -> Self {
        Self { destination: Some(ip), ..self }
    }

    /// Sends [`udp`](Self::udp) to an address that is translated to the target's, as a floating IP is.
    pub fn translated(self, ip: IpAddr) -> Self {
        Self { translated: Some(ip), ..self }
    }

    /// Sends to the target's IPv6 address.
    pub fn ipv6(self) -> Self {
        self.destination(self.target.ip6())
    }

    /// Whether a datagram gets through. Finding that it does not takes half a second.
    pub fn udp(self) -> bool {
        let (sender, receiver) = self.datagram_pair();
        receiver.set_read_timeout(Some(ATTEMPT)).expect("setting a timeout");
        let token = fastrand::u64(..).to_be_bytes();
        (1..=ATTEMPTS).any(|attempt| {
            if attempt == ATTEMPTS {
                self.sender.await_switches(self.target);
            }
            let mut heard = [0; 8];
            let _ =
                sender.send_to(&token, (self.translated.unwrap_or(self.address().ip()), self.port));
            receiver.recv(&mut heard).is_ok() && heard == token
        })
    }

    /// A TCP connection, if one can be made before the second retry of its SYN, or under
    /// emulation the third.
    pub fn tcp(self) -> Option<Connection> {
        let (client, server) = self.pair(Type::STREAM);
        server.listen(1).expect("listening");
        let limit = stretched(Duration::from_millis(1500));
        client.connect_timeout(&self.address().into(), limit).ok()?;
        server.set_read_timeout(Some(limit)).expect("setting a timeout");
        let (server, _) = TcpListener::from(server).accept().ok()?;
        Some(Connection { client: client.into(), server })
    }

    /// Starts a steady stream of datagrams. Streams to one target need different ports.
    pub fn stream(self) -> Stream {
        self.stream_every(stretched(stream::INTERVAL))
    }

    /// As [`Probe::stream`], with this pause between datagrams.
    pub fn stream_every(self, interval: Duration) -> Stream {
        let (sender, receiver) = self.datagram_pair();
        Stream::start(sender, receiver, self.address(), interval)
    }

    fn address(&self) -> SocketAddr {
        SocketAddr::new(self.destination.unwrap_or_else(|| self.target.ip()), self.port)
    }

    fn datagram_pair(&self) -> (UdpSocket, UdpSocket) {
        let (sender, receiver) = self.pair(Type::DGRAM);
        (sender.into(), receiver.into())
    }

    /// The sender's socket and the target's, both bound.
    fn pair(&self, kind: Type) -> (Socket, Socket) {
        let address = self.address();
        let (own, any): (_, IpAddr) = match address {
            SocketAddr::V4(_) => (self.sender.ip(), Ipv4Addr::UNSPECIFIED.into()),
            SocketAddr::V6(_) => (self.sender.ip6(), Ipv6Addr::UNSPECIFIED.into()),
        };
        introduce(self.sender, address.ip(), self.target);
        introduce(self.target, self.source.unwrap_or(own), self.sender);
        let source = SocketAddr::new(self.source.unwrap_or(any), self.source_port);
        (bind(self.sender, kind, source), bind(self.target, kind, address))
    }
}

fn introduce(guest: &Guest, ip: IpAddr, owner: &Guest) {
    guest.sh(&format!("ip neighbour replace {ip} lladdr {} dev eth0", owner.mac()));
}

fn bind(guest: &Guest, kind: Type, address: SocketAddr) -> Socket {
    let socket = guest.netns().enter(|| Socket::new(Domain::for_address(address), kind, None));
    let socket = socket.expect("opening a socket");
    // A transparent socket may use any address. Linux has one such flag for both families.
    socket.set_ip_transparent_v4(true).expect("making a socket transparent");
    socket.set_reuse_address(kind == Type::STREAM).expect("setting SO_REUSEADDR");
    crate::once_free(|| socket.bind(&address.into()));
    socket
}

/// Both ends of a TCP connection.
pub struct Connection {
    client: TcpStream,
    server: TcpStream,
}

impl Connection {
    /// Whether new data crosses in both directions, each within two seconds, [`stretched`].
    pub fn is_alive(&self) -> bool {
        carries(&self.client, &self.server) && carries(&self.server, &self.client)
    }
}

fn carries(mut from: &TcpStream, mut to: &TcpStream) -> bool {
    let token = fastrand::u64(..).to_be_bytes();
    to.set_read_timeout(Some(stretched(Duration::from_secs(2)))).expect("setting a timeout");
    if from.write_all(&token).is_err() {
        return false;
    }
    // Tokens of earlier checks may arrive late.
    let mut heard = [0; 8];
    while to.read_exact(&mut heard).is_ok() {
        if heard == token {
            return true;
        }
    }
    false
}
