//! The frames that guests send. Each tells who sent it, from where and when, so it can be judged
//! wherever it turns up.

use std::net::Ipv4Addr;

use neutron_lab::wire::{BROADCAST, arp_request, ethernet};

use crate::clock::Moment;
use crate::model::{Guest, GuestId, HostId, NetworkId};
use crate::oracle::Service;

/// A guest's MAC address is this, its network's number and its own.
const MAC_PREFIX: [u8; 2] = [0xfa, 0x50];
const SOURCE_PORT: u16 = 40000;
/// Where a stamp begins: after an ARP packet, or after IPv4 and UDP headers, which are as long.
const STAMP_AT: usize = 42;
const QUESTION: [u8; 6] = *b"soak ?";
const ANSWER: [u8; 6] = *b"soak !";
const IPV4: u16 = 0x0800;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub(crate) guest: GuestId,
    pub(crate) network: NetworkId,
    ip: Ipv4Addr,
}

impl Endpoint {
    pub(crate) fn of(id: GuestId, guest: &Guest) -> Self {
        Self { guest: id, network: guest.network, ip: guest.ip }
    }

    pub(crate) fn mac_text(self) -> String {
        let bytes = [MAC_PREFIX, self.network.0.to_be_bytes(), self.guest.0.to_be_bytes()];
        Vec::from_iter(bytes.as_flattened().iter().map(|byte| format!("{byte:02x}"))).join(":")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) host: HostId,
    pub(crate) sent: Moment,
}

impl Stamp {
    fn bytes(self) -> Vec<u8> {
        [&QUESTION[..], &self.host.0.to_be_bytes(), &self.sent.0.to_be_bytes()].concat()
    }
}

pub(super) fn broadcast(from: Endpoint, stamp: Stamp) -> Vec<u8> {
    let request = arp_request((&from.mac_text(), from.ip.into()), [192, 0, 2, 1].into());
    [&request[..STAMP_AT], &stamp.bytes()].concat()
}

pub(super) fn datagram(from: Endpoint, to: Endpoint, port: u16, stamp: Stamp) -> Vec<u8> {
    const VERSION_AND_LENGTH: u16 = 0x4500;
    const TTL_AND_PROTOCOL: u16 = 0x4011;
    let payload = stamp.bytes();
    let length = 8 + payload.len() as u16;
    let mut header = vec![VERSION_AND_LENGTH, 20 + length, 0, 0, TTL_AND_PROTOCOL, 0];
    for ip in [from.ip, to.ip].map(Ipv4Addr::to_bits) {
        header.extend([(ip >> 16) as u16, ip as u16]);
    }
    header[5] = !header.iter().fold(0, |sum: u16, &word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    header.extend([SOURCE_PORT, port, length, 0]);
    let packet = Vec::from_iter(header.into_iter().flat_map(u16::to_be_bytes).chain(payload));
    ethernet(&from.mac_text(), &to.mac_text(), IPV4, &packet)
}

/// The reply to a datagram, which makes its connection an established one.
pub(super) fn answer(datagram: &[u8]) -> Vec<u8> {
    let mut frame = datagram.to_vec();
    // The MAC addresses, the IP addresses and the ports.
    for (start, width) in [(0, 6), (26, 4), (34, 2)] {
        frame[start..start + 2 * width].rotate_left(width);
    }
    frame[STAMP_AT..][..ANSWER.len()].copy_from_slice(&ANSWER);
    frame
}

/// A frame from one of the run's guests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Heard {
    pub(crate) from: GuestId,
    pub(crate) network: NetworkId,
    /// Absent from answers, and from what a guest's kernel or DHCP client sends.
    pub(crate) stamp: Option<Stamp>,
    /// Absent too from unicast that a switch flooded, which is for another guest.
    pub(crate) service: Option<Service>,
}

impl Heard {
    pub(super) fn read(frame: &[u8], at: Endpoint) -> Option<Self> {
        let word = |index: usize| Some(u16::from_be_bytes(*frame.get(index..)?.first_chunk()?));
        frame.get(6..8).filter(|prefix| *prefix == MAC_PREFIX)?;
        let stamp = frame.get(STAMP_AT..).and_then(|rest| {
            let (host, sent) = rest.strip_prefix(&QUESTION)?.split_first_chunk()?;
            let sent = Moment(u64::from_be_bytes(*sent.first_chunk()?));
            Some(Stamp { host: HostId(u16::from_be_bytes(*host)), sent })
        });
        let is_for = |mac: &str| frame[..6] == neutron_lab::wire::mac_bytes(mac);
        let service = match stamp {
            Some(_) if is_for(BROADCAST) => Some(Service::Broadcast),
            Some(_) if is_for(&at.mac_text()) => Some(Service::Udp(word(36)?)),
            _ => None,
        };
        Some(Self { from: GuestId(word(10)?), network: NetworkId(word(8)?), stamp, service })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::address;

    #[test]
    fn a_frame_is_read_as_it_was_written() {
        let [a, b, c] = [1, 2, 3].map(|n| Endpoint {
            guest: GuestId(300 + n),
            network: NetworkId(400),
            ip: address(n as u8),
        });
        let stamp = Stamp { host: HostId(2), sent: Moment(1 << 40) };
        let heard = |from: Endpoint, stamp, service| {
            Some(Heard { from: from.guest, network: from.network, stamp, service })
        };
        let (to_all, to_b) = (broadcast(a, stamp), datagram(a, b, 53, stamp));
        assert_eq!(Heard::read(&to_all, b), heard(a, Some(stamp), Some(Service::Broadcast)));
        assert_eq!(Heard::read(&to_b, b), heard(a, Some(stamp), Some(Service::Udp(53))));
        assert_eq!(Heard::read(&to_b, c), heard(a, Some(stamp), None));
        assert_eq!(Heard::read(&answer(&to_b), a), heard(b, None, None));
        assert_eq!(Heard::read(&[0; 60], a), None);
    }
}
