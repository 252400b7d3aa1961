//! DHCP and DNS clients as bare frames, so that one thread can be hundreds of guests.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::time::Duration;

use neutron_lab::wire::{BROADCAST, Wire, arp_request, ethernet, mac_bytes, tagged};

/// How long an answer may take before its question counts as lost.
const PATIENCE: Duration = Duration::from_secs(1);
/// More answers than this at once could overflow a socket on the way.
const WINDOW: usize = 32;
/// Where a UDP payload begins in an untagged frame.
const PAYLOAD: usize = 42;

/// A MAC address and an IP address.
pub(crate) type Station<'a> = (&'a str, Ipv4Addr);

/// One question from a guest, and how to know the right answer.
pub(crate) struct Question {
    frames: Vec<Vec<u8>>,
    /// The offset and value of the transaction id, and of the address that the answer must give.
    expected: [(usize, Vec<u8>); 2],
}

impl Question {
    /// A DHCPDISCOVER, which must be offered the guest's address.
    pub(crate) fn discover(guest: Station<'_>) -> Self {
        Self::dhcp(guest, &[53, 1, 1])
    }

    /// A DHCPREQUEST for the guest's address, which must be granted.
    pub(crate) fn request(guest: Station<'_>) -> Self {
        Self::dhcp(guest, &[[53, 1, 3, 50, 4].as_slice(), &guest.1.octets()].concat())
    }

    fn dhcp((mac, ip): Station<'_>, options: &[u8]) -> Self {
        let id = fastrand::u32(..).to_be_bytes();
        let mut message = [&[1, 1, 6, 0], &id[..], &[0; 20], &mac_bytes(mac)].concat();
        message.resize(236, 0);
        message.extend([&[99, 130, 83, 99], options, &[255]].concat());
        let packet = udp(([0; 4], 68), ([255; 4], 67), &message);
        Self {
            frames: vec![ethernet(mac, BROADCAST, 0x0800, &packet)],
            expected: [(PAYLOAD + 4, id.into()), (PAYLOAD + 16, ip.octets().into())],
        }
    }

    /// A query for a name, which ends in a dot, and whose one address must be `address`.
    pub(crate) fn resolve(
        guest: Station<'_>,
        server: Station<'_>,
        name: &str,
        address: Ipv4Addr,
    ) -> Self {
        let id = fastrand::u16(..).to_be_bytes();
        let mut query = [&id[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0]].concat();
        for label in name.split('.') {
            query.push(label.len() as u8);
            query.extend(label.bytes());
        }
        query.extend([0, 1, 0, 1]);
        let packet = udp((guest.1.octets(), 5300), (server.1.octets(), 53), &query);
        Self {
            frames: vec![ethernet(guest.0, server.0, 0x0800, &packet)],
            expected: [(PAYLOAD, id.into()), (PAYLOAD + query.len() + 12, address.octets().into())],
        }
    }

    /// Asks for the server's MAC address first, which tells the server the guest's.
    pub(crate) fn after_arp(mut self, (mac, ip): Station<'_>, server: Ipv4Addr) -> Self {
        self.frames.insert(0, arp_request((mac, ip.into()), server.into()));
        self
    }

    /// The same question, for a trunk.
    pub(crate) fn on_vlan(self, vlan: u16) -> Self {
        Self { frames: self.frames.iter().map(|frame| tagged(frame, vlan)).collect(), ..self }
    }

    pub(crate) fn send(&self, wire: &Wire) {
        self.frames.iter().for_each(|frame| wire.send(frame));
    }

    /// Whether the right answer comes within `limit`.
    pub(crate) fn is_answered(&self, wire: &Wire, limit: Duration) -> bool {
        wire.receive(limit, |frame| self.is_answered_by(frame)).is_some()
    }

    fn is_answered_by(&self, frame: &[u8]) -> bool {
        self.expected.iter().all(|(at, value)| frame.get(*at..at + value.len()) == Some(value))
    }
}

/// Asks each question once on one trunk, and counts those that get no right answer.
pub(crate) fn unanswered(trunk: &Wire, questions: &[Question]) -> u64 {
    let ask = |window: &[Question]| {
        window.iter().for_each(|question| question.send(trunk));
        let mut open = Vec::from_iter(window);
        while !open.is_empty() {
            let is_answer = |frame: &[u8]| open.iter().any(|it| it.is_answered_by(frame));
            let Some(answer) = trunk.receive(PATIENCE, is_answer) else { break };
            open.retain(|question| !question.is_answered_by(&answer));
        }
        open.len() as u64
    };
    questions.chunks(WINDOW).map(ask).sum()
}

/// Asks each question once on its guest's own wire, and counts those that get no right answer.
/// The guests take turns, and none has two questions open.
pub(crate) fn unanswered_in_turn(questions: &[(&Wire, Question)], guests: usize) -> u64 {
    let (mut open, mut lost) = (VecDeque::new(), 0);
    let mut collect = |(wire, question): &(&Wire, Question)| {
        lost += u64::from(!question.is_answered(wire, PATIENCE));
    };
    for next @ (wire, question) in questions {
        if open.len() == WINDOW.min(guests) {
            collect(open.pop_front().expect("an open question"));
        }
        question.send(wire);
        open.push_back(next);
    }
    open.into_iter().for_each(collect);
    lost
}

/// An IPv4 packet between two addresses and ports. UDP's own checksum is optional.
fn udp(from: ([u8; 4], u16), to: ([u8; 4], u16), payload: &[u8]) -> Vec<u8> {
    let words = |ip: [u8; 4]| [[ip[0], ip[1]], [ip[2], ip[3]]].map(u16::from_be_bytes);
    let length = 8 + payload.len() as u16;
    let mut header =
        [&[0x4500, 20 + length, 0, 0, 0x4011, 0][..], &words(from.0), &words(to.0)].concat();
    header[5] = !((header.iter().copied().map(u32::from).sum::<u32>() % 0xffff) as u16);
    header.extend([from.1, to.1, length, 0]);
    header.into_iter().flat_map(u16::to_be_bytes).chain(payload.iter().copied()).collect()
}
