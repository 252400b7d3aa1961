//! The Ethernet, IP and transport headers around a guest's messages.

use std::net::{IpAddr, SocketAddr};

use neutron_types::MacAddr;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    EthernetFrame, EthernetProtocol, Icmpv6Packet, IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet,
    TcpPacket, UDP_HEADER_LEN, UdpPacket, UdpRepr,
};

/// Neighbour discovery accepts no other, and the other protocols do not mind.
const HOP_LIMIT: u8 = 255;

/// One end of an exchange. ICMP has port 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Endpoint {
    pub(crate) mac: MacAddr,
    pub(crate) address: SocketAddr,
}

/// The addresses of a frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Envelope {
    pub(crate) from: Endpoint,
    pub(crate) to: Endpoint,
}

/// What a frame carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    /// A datagram's payload.
    Udp(&'a [u8]),
    /// A segment, with its IP header.
    Tcp(&'a [u8]),
    /// A message that has passed no router, with its ICMPv6 header.
    Icmpv6(&'a [u8]),
}

/// Reads an untagged frame that is no fragment and has no IPv6 extension header.
///
/// Checksums are not verified: a guest may leave them to its device, and no wire lies between.
pub(crate) fn parse(frame: &[u8]) -> Option<(Envelope, Body<'_>)> {
    let ethernet = EthernetFrame::new_checked(frame).ok()?;
    let packet = ethernet.payload();
    let (src, dst, protocol, payload): (IpAddr, IpAddr, _, _) = match ethernet.ethertype() {
        EthernetProtocol::Ipv4 => {
            let ip = Ipv4Packet::new_checked(packet).ok()?;
            if ip.version() != 4 || ip.more_frags() || ip.frag_offset() != 0 {
                return None;
            }
            (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), ip.payload())
        }
        EthernetProtocol::Ipv6 => {
            let ip = Ipv6Packet::new_checked(packet).ok().filter(|ip| ip.version() == 6)?;
            (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), ip.payload())
        }
        _ => return None,
    };
    let (src_port, dst_port, body) = match protocol {
        IpProtocol::Udp => {
            let udp = UdpPacket::new_checked(payload).ok()?;
            (udp.src_port(), udp.dst_port(), Body::Udp(udp.payload()))
        }
        IpProtocol::Tcp => {
            let tcp = TcpPacket::new_checked(payload).ok()?;
            (tcp.src_port(), tcp.dst_port(), Body::Tcp(packet))
        }
        IpProtocol::Icmpv6
            if src.is_ipv6() && Ipv6Packet::new_unchecked(packet).hop_limit() == HOP_LIMIT =>
        {
            (0, 0, Body::Icmpv6(payload))
        }
        _ => return None,
    };
    let from = Endpoint::new(MacAddr::new(ethernet.src_addr().0), src, src_port);
    let to = Endpoint::new(MacAddr::new(ethernet.dst_addr().0), dst, dst_port);
    Some((Envelope { from, to }, body))
}

impl Endpoint {
    pub(crate) fn new(mac: MacAddr, ip: impl Into<IpAddr>, port: u16) -> Self {
        Self { mac, address: SocketAddr::new(ip.into(), port) }
    }

    pub(crate) fn ip(self) -> IpAddr {
        self.address.ip()
    }
}

impl Envelope {
    pub(crate) fn reversed(self) -> Self {
        Self { from: self.to, to: self.from }
    }

    /// The longest UDP payload that fits an MTU.
    pub(crate) fn room(self, mtu: u16) -> usize {
        usize::from(mtu).saturating_sub(self.header(IpProtocol::Udp, UDP_HEADER_LEN).buffer_len())
    }

    /// The frame of a UDP datagram.
    pub(crate) fn udp(self, payload: &[u8]) -> Vec<u8> {
        let udp = UdpRepr { src_port: self.from.address.port(), dst_port: self.to.address.port() };
        self.packet(IpProtocol::Udp, UDP_HEADER_LEN + payload.len(), |datagram| {
            udp.emit(
                &mut UdpPacket::new_unchecked(datagram),
                &self.from.ip().into(),
                &self.to.ip().into(),
                payload.len(),
                |room| room.copy_from_slice(payload),
                &ChecksumCapabilities::default(),
            )
        })
    }

    /// The frame of an ICMPv6 message, whose checksum it fills in.
    pub(crate) fn icmpv6(self, message: &[u8]) -> Vec<u8> {
        self.packet(IpProtocol::Icmpv6, message.len(), |room| {
            room.copy_from_slice(message);
            if let (IpAddr::V6(src), IpAddr::V6(dst)) = (self.from.ip(), self.to.ip()) {
                Icmpv6Packet::new_unchecked(room).fill_checksum(&src, &dst);
            }
        })
    }

    /// The frame of a whole IP packet.
    pub(crate) fn ethernet(self, packet: &[u8]) -> Vec<u8> {
        let kind =
            if self.to.ip().is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 };
        let (dst, src) = (self.to.mac.octets(), self.from.mac.octets());
        [&dst[..], &src, &u16::from(kind).to_be_bytes(), packet].concat()
    }

    fn packet(self, protocol: IpProtocol, length: usize, fill: impl FnOnce(&mut [u8])) -> Vec<u8> {
        let header = self.header(protocol, length);
        let mut packet = vec![0; header.buffer_len()];
        header.emit(&mut packet[..], &ChecksumCapabilities::default());
        fill(&mut packet[header.header_len()..]);
        self.ethernet(&packet)
    }

    fn header(self, protocol: IpProtocol, length: usize) -> IpRepr {
        IpRepr::new(self.from.ip().into(), self.to.ip().into(), protocol, length, HOP_LIMIT)
    }
}
