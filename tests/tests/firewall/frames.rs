//! Packets: shorthands for describing them, and their bytes.

use std::net::{IpAddr, Ipv6Addr};

use agent_pipeline::firewall::{Datagram, Direction, Frame, Payload, Policy, Transport};
use neutron_lab::wire::{ethernet, ip_bytes};
use neutron_types::MacAddr;

use crate::cases::{PORTS, Trial, UPLINK, ip, mac};

/// A packet between two ends' own addresses.
pub(crate) fn packet(from: u8, to: u8, v6: bool, protocol: u8, transport: Transport) -> Trial {
    let payload = Payload::Ip(Datagram::new(ip(v6, from), ip(v6, to), protocol, transport));
    Trial { from, frame: Frame::new(mac(from), mac(to), payload), answers: None }
}

pub(crate) fn udp(from: u8, to: u8, port: u16) -> Trial {
    packet(from, to, false, 17, Transport::Ports(40_000, port))
}

/// What comes back for `udp(to, from, port)`.
pub(crate) fn udp_reply(from: u8, to: u8, port: u16) -> Trial {
    packet(from, to, false, 17, Transport::Ports(port, 40_000))
}

impl Trial {
    pub(crate) fn with_source(mut self, src: IpAddr) -> Self {
        if let Payload::Ip(packet) = &mut self.frame.payload {
            packet.src = src;
        }
        self
    }

    /// What the end that a TCP or UDP packet is addressed to sends back.
    pub(crate) fn answer(&self) -> Self {
        let Payload::Ip(request @ Datagram { transport: Transport::Ports(src, dst), .. }) =
            self.frame.payload
        else {
            panic!("{self:?} has no ports")
        };
        let answer =
            Datagram::new(request.dst, request.src, request.protocol, Transport::Ports(dst, src));
        let frame = Frame::new(self.frame.dst, self.frame.src, Payload::Ip(answer));
        Self { from: self.frame.dst.octets()[5], frame, answers: Some((self.from, request)) }
    }

    /// The ends that the packet is addressed to, and that the policy lets it reach.
    pub(crate) fn reached(&self, policy: &Policy) -> Vec<u8> {
        let allows = |end, direction| self.verdict(policy, end, direction).allows();
        let is_for = |end| self.frame.dst.is_multicast() || self.frame.dst == mac(end);
        let ends = PORTS.into_iter().chain([UPLINK]).filter(|&end| is_for(end));
        ends.filter(|&end| allows(self.from, Direction::Egress) && allows(end, Direction::Ingress))
            .collect()
    }

    pub(crate) fn with_macs(mut self, src: MacAddr, dst: MacAddr) -> Self {
        (self.frame.src, self.frame.dst) = (src, dst);
        self
    }
}

/// A well-formed frame that holds `token`.
pub(crate) fn encode(trial: &Trial, token: [u8; 8]) -> Vec<u8> {
    let frame = &trial.frame;
    let (kind, payload) = match frame.payload {
        Payload::Arp(sender) => {
            let request = [0, 1, 8, 0, 6, 4, 0, 1];
            (
                0x0806,
                [&request[..], &frame.src.octets(), &sender.octets(), &[0; 10], &token].concat(),
            )
        }
        Payload::Other(kind) => (kind, [&[0; 40][..], &token].concat()),
        Payload::Ip(packet) => {
            let body = transport(&packet, trial.answers.is_some(), token);
            (
                if packet.src.is_ipv4() { 0x0800 } else { 0x86dd },
                [ip_header(&packet, body.len()), body].concat(),
            )
        }
        other => panic!("cannot encode {other:?}"),
    };
    ethernet(&frame.src.to_string(), &frame.dst.to_string(), kind, &payload)
}

/// Makes an encoded IP packet the first of several fragments.
pub(crate) fn first_fragment(mut frame: Vec<u8>) -> Vec<u8> {
    let mut packet = frame.split_off(14);
    if packet[0] >> 4 == 6 {
        let next = std::mem::replace(&mut packet[6], 44);
        packet[5] += 8;
        return [&frame[..], &packet[..40], &[next, 0, 0, 1, 0, 0, 0, 7], &packet[40..]].concat();
    }
    let body = packet.split_off(20);
    (packet[6], packet[10], packet[11]) = (0x20, 0, 0);
    [frame, summed(packet, 10, &[]), body].concat()
}

/// The same, padded to the length that fragments need, and with a last one of eight zeros.
pub(crate) fn two_fragments(mut frame: Vec<u8>) -> [Vec<u8>; 2] {
    let is_ipv6 = frame[14] >> 4 == 6;
    let (header, length) = if is_ipv6 { (54, 19) } else { (34, 17) };
    let blocks = (frame.len() - header).div_ceil(8) as u8;
    let resized = |frame: &mut Vec<u8>, blocks: u8| {
        frame.resize(header + 8 * usize::from(blocks), 0);
        frame[length] = 8 * blocks + if is_ipv6 { 0 } else { 20 };
        first_fragment(frame.clone())
    };
    let first = resized(&mut frame, blocks);
    frame.truncate(header);
    let mut last = resized(&mut frame, 1);
    if is_ipv6 {
        last[56..58].copy_from_slice(&(u16::from(blocks) << 3).to_be_bytes());
    } else {
        let fields = [&last[14..20], &[0, blocks], &last[22..24], &[0, 0], &last[26..34]].concat();
        last[14..34].copy_from_slice(&summed(fields, 10, &[]));
    }
    [first, last]
}

fn ip_header(packet: &Datagram, length: usize) -> Vec<u8> {
    let addresses = [ip_bytes(packet.src), ip_bytes(packet.dst)].concat();
    if packet.src.is_ipv6() {
        return [&[0x60, 0, 0, 0, 0, length as u8, packet.protocol, 255][..], &addresses].concat();
    }
    let fixed = [0x45, 0, 0, 20 + length as u8, 0, 0, 0, 0, 255, packet.protocol, 0, 0];
    summed([&fixed[..], &addresses].concat(), 10, &[])
}

fn transport(packet: &Datagram, is_reply: bool, token: [u8; 8]) -> Vec<u8> {
    let icmp = |kind, code, target: Ipv6Addr| {
        // The token is a nonce option, so that neighbour discovery stays valid.
        (
            2,
            [&[kind, code, 0, 0, 0, 1, 0, 1][..], &target.octets(), &[14, 2], &token, &[0; 6]]
                .concat(),
        )
    };
    let (checksum, body) = match packet.transport {
        Transport::Icmp(kind, code) => icmp(kind, code, Ipv6Addr::UNSPECIFIED),
        Transport::Advertisement(target) => icmp(136, 0, target),
        Transport::Ports(src, dst) => {
            let (acknowledged, flags) = if is_reply { (2, 0x12) } else { (0, 0x02) };
            let syn = [0, 0, 0, 1, 0, 0, 0, acknowledged, 0x50, flags, 0xff, 0xff, 0, 0, 0, 0];
            let (checksum, rest): (_, &[u8]) = match packet.protocol {
                6 => (16, &syn),
                17 | 136 => (6, &[0, 16, 0, 0]),
                _ => (8, &[0; 12]),
            };
            (checksum, [&src.to_be_bytes()[..], &dst.to_be_bytes(), rest, &token].concat())
        }
        _ => return [&[0; 24][..], &token].concat(),
    };
    let sizes = [0, packet.protocol, 0, body.len() as u8];
    let pseudo_header = [&ip_bytes(packet.src)[..], &ip_bytes(packet.dst), &sizes].concat();
    summed(body, checksum, if packet.protocol == 1 { &[] } else { &pseudo_header })
}

/// Writes the Internet checksum of `also` and `bytes` at `offset`.
pub(crate) fn summed(mut bytes: Vec<u8>, offset: usize, also: &[u8]) -> Vec<u8> {
    let words = also.chunks(2).chain(bytes.chunks(2));
    let sum: u32 = words.map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
    let checksum = 0xffff - (sum % 0xffff) as u16;
    bytes[offset..offset + 2].copy_from_slice(&checksum.to_be_bytes());
    bytes
}
