//! DHCP and DNS clients on hundreds of networks at once, as tagged frames on one trunk.

use std::time::Duration;

use neutron_lab::wire::{BROADCAST, Wire, arp_request, ethernet, mac_bytes, tagged};

use super::model::Port;

/// How long an answer may take before its question counts as lost.
const PATIENCE: Duration = Duration::from_secs(1);
/// More answers than this at once could overflow a socket on the way.
const WINDOW: usize = 32;
/// Where a UDP payload begins in an untagged frame.
const PAYLOAD: usize = 42;

/// One question from a port's guest, and how to know the right answer.
pub(super) struct Question {
    frames: Vec<Vec<u8>>,
    /// The offset and value of the transaction id, and of the port's address.
    expected: [(usize, Vec<u8>); 2],
}

impl Question {
    /// A DHCPDISCOVER, which must be offered the port's address.
    pub(super) fn discover(port: &Port, vlan: u16) -> Self {
        let id = fastrand::u32(..).to_be_bytes();
        let mut message = [&[1, 1, 6, 0], &id[..], &[0; 20], &mac_bytes(&port.mac())].concat();
        message.resize(236, 0);
        message.extend([99, 130, 83, 99, 53, 1, 1, 255]);
        let packet = udp(([0; 4], 68), ([255; 4], 67), &message);
        Self {
            frames: vec![tagged(&ethernet(&port.mac(), BROADCAST, 0x0800, &packet), vlan)],
            expected: [(PAYLOAD + 4, id.into()), (PAYLOAD + 16, port.ip().octets().into())],
        }
    }

    /// A query to `server` for the port's own name.
    pub(super) fn resolve(port: &Port, server: &Port, vlan: u16) -> Self {
        let id = fastrand::u16(..).to_be_bytes();
        let mut query = [&id[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0]].concat();
        for label in [&port.hostname(), "cloud", "test", ""] {
            query.push(label.len() as u8);
            query.extend(label.bytes());
        }
        query.extend([0, 1, 0, 1]);
        let packet = udp((port.ip().octets(), 5300), (server.ip().octets(), 53), &query);
        // No guest is there to answer the server's ARP, so a request tells it the address.
        let frames = [
            arp_request((&port.mac(), port.ip().into()), server.ip().into()),
            ethernet(&port.mac(), &server.mac(), 0x0800, &packet),
        ];
        let address = (PAYLOAD + query.len() + 12, port.ip().octets().into());
        Self {
            frames: frames.iter().map(|frame| tagged(frame, vlan)).collect(),
            expected: [(PAYLOAD, id.into()), address],
        }
    }

    fn is_answered_by(&self, frame: &[u8]) -> bool {
        self.expected.iter().all(|(at, value)| frame.get(*at..at + value.len()) == Some(value))
    }
}

/// Asks each question once, and counts those that get no right answer.
pub(super) fn unanswered(trunk: &Wire, questions: &[Question]) -> u64 {
    let ask = |window: &[Question]| {
        window.iter().flat_map(|question| &question.frames).for_each(|frame| trunk.send(frame));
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
