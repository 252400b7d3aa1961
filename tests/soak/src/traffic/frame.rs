//! The frames that guests send. Each probe ends with its serial number, so it can be judged
//! wherever it turns up.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{EtherType, NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use neutron_lab::wire::{arp_reply, arp_request};

use crate::model::{Family, Guest, GuestId, NetworkId, Protocol};

/// A MAC address is this, a network's number and a guest's.
const MAC_PREFIX: [u8; 2] = [0xfa, 0x50];
/// The numbers in the MAC addresses that are no guest's own.
const GATEWAY: GuestId = GuestId(0xff01);
const SHARED: GuestId = GuestId(0xff02);
const SOURCE_PORT: u16 = 40000;
pub(super) const HOP_LIMIT: u8 = 64;
const ARP_FRAME: usize = 42;
/// With a serial number, these make an ARP frame long enough to need no padding.
const QUESTION: [u8; 10] = *b"soak probe";
const ANSWER: [u8; 10] = *b"soak reply";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mac(pub(super) [u8; 6]);

impl Mac {
    pub(crate) fn of(network: NetworkId, guest: GuestId) -> Self {
        let ([a, b], [c, d], [e, f]) = (MAC_PREFIX, network.0.to_be_bytes(), guest.0.to_be_bytes());
        Self([a, b, c, d, e, f])
    }

    pub(crate) fn gateway(network: NetworkId) -> Self {
        Self::of(network, GATEWAY)
    }

    pub(crate) fn shared(network: NetworkId) -> Self {
        Self::of(network, SHARED)
    }

    /// Whose it is, if the run chose it.
    pub(super) fn owner(self) -> Option<(NetworkId, GuestId)> {
        let [a, b, c, d, e, f] = self.0;
        let numbers = (NetworkId(u16::from_be_bytes([c, d])), GuestId(u16::from_be_bytes([e, f])));
        ([a, b] == MAC_PREFIX).then_some(numbers)
    }

    pub(crate) fn text(self) -> String {
        self.0.map(|byte| format!("{byte:02x}")).join(":")
    }
}

/// One end of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct End {
    pub(super) mac: Mac,
    pub(super) ip: Ipv4Addr,
}

impl End {
    pub(super) const EVERYONE: Self = Self { mac: Mac([0xff; 6]), ip: Ipv4Addr::BROADCAST };

    pub(super) fn of(id: GuestId, guest: &Guest) -> Self {
        Self { mac: Mac::of(guest.network, id), ip: guest.ip }
    }

    pub(super) fn shared(guest: &Guest) -> Self {
        Self { mac: Mac::shared(guest.network), ip: guest.shared_ip() }
    }

    fn in_family(self, family: Family) -> ([u8; 6], IpAddr) {
        const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
        match family {
            Family::V6 if self == Self::EVERYONE => ([0x33, 0x33, 0, 0, 0, 1], ALL_NODES.into()),
            _ => (self.mac.0, family.address(self.ip)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    pub(super) serial: u64,
    pub(super) is_answer: bool,
}

impl Stamp {
    fn bytes(self) -> Vec<u8> {
        [&if self.is_answer { ANSWER } else { QUESTION }[..], &self.serial.to_be_bytes()].concat()
    }

    fn read(frame: &[u8]) -> Option<Self> {
        let (rest, serial) = frame.split_last_chunk()?;
        let marker = rest.last_chunk().filter(|marker| [QUESTION, ANSWER].contains(marker))?;
        Some(Self { serial: u64::from_be_bytes(*serial), is_answer: *marker == ANSWER })
    }
}

/// An ARP request that nothing answers.
pub(super) fn announcement(from: End, stamp: Stamp) -> Vec<u8> {
    [&who_has(from, Ipv4Addr::new(192, 0, 2, 1))[..ARP_FRAME], &stamp.bytes()].concat()
}

pub(super) fn who_has(from: End, wanted: Ipv4Addr) -> Vec<u8> {
    arp_request((&from.mac.text(), from.ip.into()), wanted.into())
}

pub(super) fn is_at(from: End, to: End) -> Vec<u8> {
    arp_reply((&from.mac.text(), from.ip.into()), (&to.mac.text(), to.ip.into()))
}

/// A datagram or a SYN to `port`. An answer comes from that port, and for TCP is a SYN-ACK.
pub(super) fn packet(
    ends: [End; 2],
    (family, protocol, port): (Family, Protocol, u16),
    stamp: Stamp,
) -> Vec<u8> {
    const FIRST_SEQUENCE: u32 = 1000;
    let [(from_mac, from), (to_mac, to)] = ends.map(|end| end.in_family(family));
    let link = PacketBuilder::ethernet2(from_mac, to_mac);
    let ip = match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), HOP_LIMIT),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), HOP_LIMIT),
        _ => unreachable!("both ends are of one family"),
    };
    let (source, destination) =
        if stamp.is_answer { (port, SOURCE_PORT) } else { (SOURCE_PORT, port) };
    let (mut frame, payload) = (Vec::new(), stamp.bytes());
    let written = match protocol {
        Protocol::Udp => ip.udp(source, destination).write_to_vec(&mut frame, &payload),
        Protocol::Tcp => {
            let syn = ip.tcp(source, destination, FIRST_SEQUENCE, u16::MAX).syn();
            let segment = if stamp.is_answer { syn.ack(FIRST_SEQUENCE + 1) } else { syn };
            segment.write_to_vec(&mut frame, &payload)
        }
    };
    written.expect("a small packet");
    frame
}

/// What the judges need of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Heard {
    pub(super) source: Mac,
    pub(super) destination: Mac,
    /// Absent from what kernels, routers and DHCP send.
    pub(super) stamp: Option<Stamp>,
    pub(super) mark: u8,
    /// An ARP packet's sender, and the address that it asks for if it is a request.
    pub(super) arp: Option<(End, Option<Ipv4Addr>)>,
}

impl Heard {
    pub(super) fn read(frame: &[u8]) -> Option<Self> {
        const REQUEST: u8 = 1;
        let mac = |at: usize| Some(Mac(*frame.get(at..)?.first_chunk()?));
        let ip = |at: usize| Some(Ipv4Addr::from(*frame.get(at..)?.first_chunk::<4>()?));
        let (destination, source) = (mac(0)?, mac(6)?);
        let mut heard = Self { source, destination, stamp: None, mark: 0, arp: None };
        if frame.get(12..14)? == EtherType::ARP.0.to_be_bytes() {
            let (sender, wanted) = (End { mac: mac(22)?, ip: ip(28)? }, ip(38)?);
            heard.arp = Some((sender, (frame[21] == REQUEST).then_some(wanted)));
            heard.stamp = Stamp::read(frame);
        } else if let Ok(packet) = SlicedPacket::from_ethernet(frame)
            // An ICMP error ends with the stamp of the probe that it quotes.
            && let Some(TransportSlice::Udp(_) | TransportSlice::Tcp(_)) = packet.transport
        {
            heard.stamp = Stamp::read(frame);
            heard.mark = match packet.net? {
                NetSlice::Ipv4(ip) => ip.header().dcp().value(),
                NetSlice::Ipv6(ip) => ip.header().traffic_class() >> 2,
                NetSlice::Arp(_) => 0,
            };
        }
        Some(heard)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::address;

    #[test]
    fn a_frame_is_read_as_it_was_written() {
        let end =
            |n: u16| End { mac: Mac::of(NetworkId(400), GuestId(300 + n)), ip: address(n as u8) };
        let (a, b) = (end(1), end(2));
        assert_eq!(a.mac.owner(), Some((NetworkId(400), GuestId(301))));
        for (is_answer, family, protocol) in
            [(false, Family::V4, Protocol::Tcp), (true, Family::V6, Protocol::Udp)]
        {
            let stamp = Stamp { serial: 1 << 40, is_answer };
            let heard = Heard::read(&packet([a, b], (family, protocol, 53), stamp)).unwrap();
            assert_eq!((heard.source, heard.destination, heard.stamp), (a.mac, b.mac, Some(stamp)));
            assert_eq!(Heard::read(&announcement(a, stamp)).unwrap().stamp, Some(stamp));
        }
        assert_eq!(Heard::read(&who_has(a, b.ip)).unwrap().arp, Some((a, Some(b.ip))));
        assert_eq!(Heard::read(&is_at(b, a)).unwrap().arp, Some((b, None)));
        assert_eq!(Heard::read(&[0; 60]).unwrap().source.owner(), None);
    }
}
