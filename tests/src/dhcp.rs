//! DHCP clients that send exactly what a test asks for.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV6, UdpSocket};
use std::time::Duration;

use crate::guest::Guest;
use crate::wait::{PATIENCE, eventually};
use crate::wire::{BROADCAST, Wire, ethernet, ip_bytes, mac_bytes};

/// How long to listen when a message may get no answer.
pub const SILENCE: Duration = Duration::from_millis(500);

/// The type of a DHCPDISCOVER.
pub const DISCOVER: u8 = 1;
/// The type of a request, in both versions.
pub const REQUEST: u8 = 3;
/// The type of a DHCPDECLINE.
pub const DECLINE: u8 = 4;
/// The type of a DHCPACK.
pub const ACK: u8 = 5;
/// The type of a DHCPNAK.
pub const NAK: u8 = 6;
/// The type of a DHCPRELEASE.
pub const RELEASE: u8 = 7;

/// The MAC address that a test gives its port of this number.
pub fn mac(port: u8) -> String {
    format!("fa:16:3e:00:00:{port:02x}")
}

/// The bytes of an address, of either family.
pub fn v4(address: &str) -> Vec<u8> {
    ip_bytes(address.parse().unwrap())
}

/// The Internet checksum, which is zero over data that includes a correct one.
pub fn checksum(data: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let sum: u32 = data.chunks(2).map(word).sum();
    let sum = (sum >> 16) + (sum & 0xffff);
    !((sum + (sum >> 16)) as u16)
}

/// A DHCPv4 client on a guest's link, with the MAC of any port.
pub struct Client4 {
    wire: Wire,
    /// The number that gives its [`mac`].
    pub port: u8,
    /// The port that its messages name as the client, if not the one that sends them.
    pub poses_as: Option<u8>,
    /// Sent with every message.
    pub options: Vec<(u8, Vec<u8>)>,
}

/// A DHCPv4 server's message.
#[derive(Debug, PartialEq)]
pub struct Reply4 {
    /// Its message type.
    pub kind: u8,
    /// The address that it gives.
    pub address: String,
    /// Its options' values, by their codes.
    pub options: BTreeMap<u8, Vec<u8>>,
}

impl Reply4 {
    /// An option's value, as text.
    pub fn text(&self, option: u8) -> Option<&str> {
        Some(str::from_utf8(self.options.get(&option)?).ok()?.trim_end_matches('\0'))
    }
}

impl Client4 {
    /// A client that asks for the usual options.
    pub fn new(guest: &Guest, port: u8) -> Self {
        let wanted = vec![1, 3, 6, 15, 26, 42, 66, 67, 119, 121];
        Self { wire: guest.wire(), port, poses_as: None, options: vec![(55, wanted)] }
    }

    /// Sends one message: broadcast, or from one address to another at the MAC of a server's port.
    pub fn send(
        &self,
        kind: u8,
        unicast: Option<(&str, &str, u8)>,
        options: &[(u8, Vec<u8>)],
        patience: Duration,
    ) -> Option<Reply4> {
        let (source, destination, server) = unicast.unwrap_or(("0.0.0.0", "255.255.255.255", 0));
        let transaction = fastrand::u32(..).to_be_bytes();
        let mut message = vec![0; 236];
        message[..3].copy_from_slice(&[1, 1, 6]);
        message[4..8].copy_from_slice(&transaction);
        message[12..16].copy_from_slice(&v4(source));
        message[28..34].copy_from_slice(&mac_bytes(&mac(self.poses_as.unwrap_or(self.port))));
        message.extend([99, 130, 83, 99, 53, 1, kind]);
        for (code, value) in self.options.iter().chain(options) {
            message.extend([*code, value.len() as u8].iter().chain(value));
        }
        message.push(255);

        let length = |header: usize| ((header + message.len()) as u16).to_be_bytes();
        let fixed = [0, 0, 0, 0, 64, 17, 0, 0];
        let mut ip = [&[0x45, 0], &length(28)[..], &fixed, &v4(source), &v4(destination)].concat();
        let sum = checksum(&ip);
        ip[10..12].copy_from_slice(&sum.to_be_bytes());
        let packet = [&ip, &[0, 68, 0, 67][..], &length(8), &[0, 0], &message].concat();
        let to = if unicast.is_some() { mac(server) } else { BROADCAST.into() };
        self.wire.send(&ethernet(&mac(self.port), &to, 0x0800, &packet));

        let is_reply = |frame: &[u8]| frame.len() > 282 && frame[46..50] == transaction;
        let frame = self.wire.receive(patience, is_reply)?;
        let (mut options, mut rest) = (BTreeMap::new(), &frame[282..]);
        while let [code @ 1..=254, length, tail @ ..] = rest {
            let (value, tail) = tail.split_at(usize::from(*length));
            options.insert(*code, value.to_vec());
            rest = tail;
        }
        let address = Ipv4Addr::new(frame[58], frame[59], frame[60], frame[61]).to_string();
        Some(Reply4 { kind: options[&53][0], address, options })
    }

    /// Gives up soon, so only `None` can be expected of it.
    pub fn try_offer(&self) -> Option<Reply4> {
        self.send(DISCOVER, None, &[], SILENCE)
    }

    /// Takes a lease with no second try, so the server must be ready when this is called.
    #[track_caller]
    pub fn lease_at_once(&self) -> Reply4 {
        let offer = self.send(DISCOVER, None, &[], PATIENCE / 6).expect("an offer");
        let choice = [(50, v4(&offer.address)), (54, offer.options[&54].clone())];
        let reply = self.send(REQUEST, None, &choice, PATIENCE / 6).expect("an answer");
        assert_eq!(reply.kind, ACK, "{:?}", reply.text(56));
        reply
    }

    /// Asks until it is offered an address.
    #[track_caller]
    pub fn offer(&self) -> Reply4 {
        eventually("an offer", || self.try_offer())
    }

    /// Takes a lease, once the server answers.
    #[track_caller]
    pub fn lease(&self) -> Reply4 {
        self.offer();
        self.lease_at_once()
    }
}

/// A DHCPv6 client, which the server knows by its guest's MAC.
pub struct Client6 {
    socket: UdpSocket,
    servers: SocketAddrV6,
    duid: Vec<u8>,
}

/// DHCPv6 options' values, by their codes.
pub type Options6 = BTreeMap<u16, Vec<u8>>;

fn option6(code: u16, value: &[u8]) -> Vec<u8> {
    [&code.to_be_bytes(), &(value.len() as u16).to_be_bytes(), value].concat()
}

fn options6(mut rest: &[u8]) -> Options6 {
    let mut options = BTreeMap::new();
    while let [a, b, c, d, tail @ ..] = rest {
        let (value, tail) = tail.split_at(u16::from_be_bytes([*c, *d]).into());
        options.insert(u16::from_be_bytes([*a, *b]), value.to_vec());
        rest = tail;
    }
    options
}

/// What is inside a reply's identity association.
pub fn association(reply: &Options6) -> Options6 {
    reply.get(&3).map(|value| options6(&value[12..])).unwrap_or_default()
}

/// The address that a reply grants for more than no time.
pub fn granted(reply: &Options6) -> Option<String> {
    let value = association(reply).remove(&5).filter(|value| value[20..24] != [0; 4])?;
    Some(Ipv6Addr::from(<[u8; 16]>::try_from(&value[..16]).unwrap()).to_string())
}

impl Client6 {
    /// The type of a Solicit.
    pub const SOLICIT: u8 = 1;
    /// The type of a Renew.
    pub const RENEW: u8 = 5;
    /// The type of a Rebind.
    pub const REBIND: u8 = 6;
    /// The type of a Release.
    pub const RELEASE: u8 = 8;
    /// The type of a Decline.
    pub const DECLINE: u8 = 9;
    /// The type of an Information-request.
    pub const INFORM: u8 = 11;

    /// Binds the client's port in the guest.
    pub fn new(guest: &Guest) -> Self {
        let (socket, link) = guest.netns().enter(|| {
            (
                crate::once_free(|| UdpSocket::bind("[::]:546")),
                nix::net::if_::if_nametoindex("eth0").unwrap(),
            )
        });
        socket.set_read_timeout(Some(SILENCE * 2)).unwrap();
        let servers = SocketAddrV6::new("ff02::1:2".parse().unwrap(), 547, 0, link);
        Self { socket, servers, duid: [&[0, 2, 0, 0, 0, 9], guest.mac().as_bytes()].concat() }
    }

    /// Takes another DUID, as a guest does that is installed anew.
    pub fn reinstall(&mut self) {
        self.duid.push(0);
    }

    /// Takes another client's DUID.
    pub fn pose_as(&mut self, other: &Self) {
        self.duid.clone_from(&other.duid);
    }

    /// Asks for options, and leaves the reply to be seen on the wire.
    pub fn provoke(&self) {
        let _ = self
            .socket
            .send_to(&[vec![Self::INFORM, 0, 0, 0], option6(1, &self.duid)].concat(), self.servers);
    }

    /// Repeats a message until it is answered.
    #[track_caller]
    pub fn ask(&self, kind: u8, address: Option<&str>, server: Option<&[u8]>) -> Options6 {
        let transaction = [fastrand::u8(..), fastrand::u8(..), fastrand::u8(..)];
        let mut message = [&[kind], &transaction[..], &option6(1, &self.duid)].concat();
        message.extend(option6(6, &[0, 23, 0, 24, 0, 59]));
        message.extend(server.map(|duid| option6(2, duid)).unwrap_or_default());
        if kind != Self::INFORM {
            let held = address.map(|address| option6(5, &[v4(address), vec![0; 8]].concat()));
            message.extend(option6(
                3,
                &[vec![0, 0, 0, 7], vec![0; 8], held.unwrap_or_default()].concat(),
            ));
        }
        eventually("a DHCPv6 reply", || {
            self.socket.send_to(&message, self.servers).ok()?;
            let mut reply = [0; 1500];
            loop {
                let length = self.socket.recv(&mut reply).ok()?;
                if reply[1..4] == transaction {
                    return Some(options6(&reply[4..length]));
                }
            }
        })
    }

    /// Goes on asking, because dnsmasq refuses a client whose MAC takes it over 0.4 s to learn.
    #[track_caller]
    pub fn lease(&self) -> Options6 {
        let (address, offer) = eventually("an IPv6 address", || {
            let offer = self.ask(Self::SOLICIT, None, None);
            Some((granted(&offer)?, offer))
        });
        self.ask(REQUEST, Some(&address), Some(&offer[&2]))
    }
}
