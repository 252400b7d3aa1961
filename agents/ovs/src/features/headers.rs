//! A frame's headers, for `log` under the names that upstream gives them, and in brief for `drops`.
//!
//! Only numbers and addresses are taken. Options and payloads are left out, as a guest may put any
//! text there.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use agent_pipeline::firewall::{Datagram, Frame, Payload, Transport};
use etherparse::{
    ArpPacketSlice, EtherType, Ethernet2Slice, Icmpv6Slice, IpNumber, Ipv6ExtensionSlice,
    LaxIpv4Slice, LaxIpv6Slice, SingleVlanSlice, TcpHeaderSlice, UdpHeaderSlice,
};
use neutron_types::MacAddr;
use serde_json::{Map, Value as Json};

/// How much of a frame is read. It leaves room for IPv6's extension headers.
pub(super) const LENGTH: usize = 512;

const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

#[derive(Debug)]
pub(super) struct Headers {
    layers: Vec<Layer>,
    /// What the policy can judge, unless the frame has a VLAN tag or its headers are cut short.
    pub(super) frame: Option<Frame>,
    pub(super) summary: Summary,
}

/// What tells one conversation from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Summary {
    /// The source, and the destination.
    pub(super) macs: [MacAddr; 2],
    pub(super) vlan: Option<u16>,
    /// The type behind any tag.
    pub(super) ethertype: u16,
    /// IP's source and destination, or ARP's sender and target.
    pub(super) addresses: Option<[IpAddr; 2]>,
    /// The IP protocol, and its header.
    pub(super) transport: Option<(u8, Transport)>,
    pub(super) tcp_flags: Option<u8>,
}

#[derive(Debug)]
struct Layer(&'static str, Vec<(&'static str, Value)>);

#[derive(Debug)]
enum Value {
    Number(u32),
    Address(String),
    Nested(Layer),
    /// An optional part that is absent, or left out.
    None,
    /// A list that is empty, or left out.
    Empty,
}

fn number(value: impl Into<u32>) -> Value {
    Value::Number(value.into())
}

fn address(value: impl Display) -> Value {
    Value::Address(value.to_string())
}

impl Headers {
    /// Reads as many layers as are whole.
    pub(super) fn read(frame: &[u8]) -> Option<Self> {
        let ethernet = Ethernet2Slice::from_slice_without_fcs(frame).ok()?;
        let (src, dst) = (MacAddr::new(ethernet.source()), MacAddr::new(ethernet.destination()));
        let kind = ethernet.ether_type();
        let fields = [("dst", address(dst)), ("ethertype", number(kind.0)), ("src", address(src))];
        let summary = Summary {
            macs: [src, dst],
            vlan: None,
            ethertype: kind.0,
            addresses: None,
            transport: None,
            tcp_flags: None,
        };
        let layers = vec![Layer("ethernet", fields.into())];
        let mut headers = Self { layers, frame: None, summary };
        let payload = match kind {
            EtherType::VLAN_TAGGED_FRAME => headers.vlan(ethernet.payload_slice()).and(None),
            _ => headers.network(kind, ethernet.payload_slice()),
        };
        headers.frame = payload.map(|payload| Frame::new(src, dst, payload));
        Some(headers)
    }

    pub(super) fn json(&self) -> Json {
        let layers = self.layers.iter().map(|layer| (layer.0.to_owned(), layer.json()));
        layers.collect::<Map<_, _>>().into()
    }

    fn add<const N: usize>(&mut self, name: &'static str, fields: [(&'static str, Value); N]) {
        self.layers.push(Layer(name, fields.into()));
    }

    fn vlan(&mut self, bytes: &[u8]) -> Option<Payload> {
        let tag = SingleVlanSlice::from_slice(bytes).ok()?;
        let fields = [
            ("cfi", number(tag.drop_eligible_indicator())),
            ("ethertype", number(tag.ether_type().0)),
            ("pcp", number(tag.priority_code_point().value())),
            ("vid", number(tag.vlan_identifier().value())),
        ];
        self.add("vlan", fields);
        self.summary.vlan = Some(tag.vlan_identifier().value());
        self.summary.ethertype = tag.ether_type().0;
        self.network(tag.ether_type(), tag.payload_slice())
    }

    fn network(&mut self, kind: EtherType, bytes: &[u8]) -> Option<Payload> {
        match kind {
            EtherType::IPV4 => self.ipv4(bytes).map(Payload::Ip),
            EtherType::IPV6 => self.ipv6(bytes).map(Payload::Ip),
            EtherType::ARP => self.arp(bytes).map(Payload::Arp),
            other => Some(Payload::Other(other.0)),
        }
    }

    fn arp(&mut self, bytes: &[u8]) -> Option<Ipv4Addr> {
        let arp = ArpPacketSlice::from_slice(bytes).ok()?;
        let ip = |bytes: &[u8]| <[u8; 4]>::try_from(bytes).ok().map(Ipv4Addr::from);
        let mac = |bytes: &[u8]| bytes.try_into().ok().map(MacAddr::new);
        let (sender, target) = (ip(arp.sender_protocol_addr())?, ip(arp.target_protocol_addr())?);
        let fields = [
            ("dst_ip", address(target)),
            ("dst_mac", address(mac(arp.target_hw_addr())?)),
            ("hlen", number(arp.hw_addr_size())),
            ("hwtype", number(arp.hw_addr_type().0)),
            ("opcode", number(arp.operation().0)),
            ("plen", number(arp.proto_addr_size())),
            ("proto", number(arp.proto_addr_type().0)),
            ("src_ip", address(sender)),
            ("src_mac", address(mac(arp.sender_hw_addr())?)),
        ];
        self.add("arp", fields);
        self.summary.addresses = Some([sender.into(), target.into()]);
        Some(sender)
    }

    fn ipv4(&mut self, bytes: &[u8]) -> Option<Datagram> {
        let (packet, _) = LaxIpv4Slice::from_slice(bytes).ok()?;
        let header = packet.header();
        let flags = u8::from(header.dont_fragment()) << 1 | u8::from(header.more_fragments());
        let (protocol, offset) = (header.protocol(), header.fragments_offset().value());
        let fields = [
            ("csum", number(header.header_checksum())),
            ("dst", address(header.destination_addr())),
            ("flags", number(flags)),
            ("header_length", number(header.ihl())),
            ("identification", number(header.identification())),
            ("offset", number(offset)),
            ("option", Value::None),
            ("proto", number(protocol.0)),
            ("src", address(header.source_addr())),
            ("tos", number(header.dcp().value() << 2 | header.ecn().value())),
            ("total_length", number(header.total_len())),
            ("ttl", number(header.ttl())),
            ("version", number(header.version())),
        ];
        self.add("ipv4", fields);
        let ends = [header.source_addr(), header.destination_addr()].map(IpAddr::from);
        Some(self.datagram(ends, protocol, (offset == 0).then_some(packet.payload().payload)))
    }

    fn ipv6(&mut self, bytes: &[u8]) -> Option<Datagram> {
        let (packet, _) = LaxIpv6Slice::from_slice(bytes).ok()?;
        let header = packet.header();
        let fields = [
            ("dst", address(header.destination_addr())),
            ("ext_hdrs", Value::Empty),
            ("flow_label", number(header.flow_label().value())),
            ("hop_limit", number(header.hop_limit())),
            ("nxt", number(header.next_header().0)),
            ("payload_length", number(header.payload_length())),
            ("src", address(header.source_addr())),
            ("traffic_class", number(header.traffic_class())),
            ("version", number(header.version())),
        ];
        self.add("ipv6", fields);
        let later_fragment = packet.extensions().clone().into_iter().find_map(|it| match it {
            Ipv6ExtensionSlice::Fragment(it) if it.fragment_offset().value() > 0 => Some(it),
            _ => None,
        });
        let ends = [header.source_addr(), header.destination_addr()].map(IpAddr::from);
        Some(match later_fragment {
            Some(fragment) => self.datagram(ends, fragment.next_header(), None),
            None => self.datagram(ends, packet.payload().ip_number, Some(packet.payload().payload)),
        })
    }

    /// A later fragment has no `header`: what stands in its place is payload.
    fn datagram(
        &mut self,
        ends: [IpAddr; 2],
        protocol: IpNumber,
        header: Option<&[u8]>,
    ) -> Datagram {
        let transport = header.and_then(|bytes| match protocol {
            IpNumber::TCP => self.tcp(bytes),
            IpNumber::UDP => self.udp(bytes),
            IpNumber::SCTP => self.sctp(bytes),
            IpNumber::ICMP if ends[0].is_ipv4() => self.icmp(("icmp", "type"), [0, 8], bytes),
            IpNumber::IPV6_ICMP if ends[0].is_ipv6() => {
                let kind = self.icmp(("icmpv6", "type_"), [128, 129], bytes);
                advertised(bytes).map(Transport::Advertisement).or(kind)
            }
            _ => None,
        });
        let transport = transport.unwrap_or(Transport::Opaque);
        (self.summary.addresses, self.summary.transport) =
            (Some(ends), Some((protocol.0, transport)));
        Datagram::new(ends[0], ends[1], protocol.0, transport)
    }

    fn tcp(&mut self, bytes: &[u8]) -> Option<Transport> {
        let tcp = TcpHeaderSlice::from_slice(bytes).ok()?;
        let flags = [tcp.urg(), tcp.ack(), tcp.psh(), tcp.rst(), tcp.syn(), tcp.fin()];
        let flags = flags.into_iter().fold(0, |bits, flag| bits << 1 | u8::from(flag));
        self.summary.tcp_flags = Some(flags);
        let fields = [
            ("ack", number(tcp.acknowledgment_number())),
            ("bits", number(flags)),
            ("csum", number(tcp.checksum())),
            ("dst_port", number(tcp.destination_port())),
            ("offset", number(tcp.data_offset())),
            ("option", Value::None),
            ("seq", number(tcp.sequence_number())),
            ("src_port", number(tcp.source_port())),
            ("urgent", number(tcp.urgent_pointer())),
            ("window_size", number(tcp.window_size())),
        ];
        self.add("tcp", fields);
        Some(Transport::Ports(tcp.source_port(), tcp.destination_port()))
    }

    fn udp(&mut self, bytes: &[u8]) -> Option<Transport> {
        let udp = UdpHeaderSlice::from_slice(bytes).ok()?;
        let fields = [
            ("csum", number(udp.checksum())),
            ("dst_port", number(udp.destination_port())),
            ("src_port", number(udp.source_port())),
            ("total_length", number(udp.length())),
        ];
        self.add("udp", fields);
        Some(Transport::Ports(udp.source_port(), udp.destination_port()))
    }

    fn sctp(&mut self, bytes: &[u8]) -> Option<Transport> {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let (src, dst) = (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]));
        self.add("sctp", [("dst_port", number(dst)), ("src_port", number(src))]);
        Some(Transport::Ports(src, dst))
    }

    /// Both versions begin alike, and differ in their names and in the types of their `echoes`.
    fn icmp(
        &mut self,
        (name, type_name): (&'static str, &'static str),
        echoes: [u8; 2],
        bytes: &[u8],
    ) -> Option<Transport> {
        let icmp = Icmpv6Slice::from_slice(bytes).ok()?;
        let (kind, code, [a, b, c, d]) = (icmp.type_u8(), icmp.code_u8(), icmp.bytes5to8());
        let [id, seq] = [[a, b], [c, d]].map(u16::from_be_bytes).map(number);
        let echo = Layer("echo", vec![("data", Value::None), ("id", id), ("seq", seq)]);
        let fields = [
            ("code", number(code)),
            ("csum", number(icmp.checksum())),
            ("data", if echoes.contains(&kind) { Value::Nested(echo) } else { Value::None }),
            (type_name, number(kind)),
        ];
        self.add(name, fields);
        Some(Transport::Icmp(kind, code))
    }
}

/// The target of a neighbour advertisement.
fn advertised(bytes: &[u8]) -> Option<Ipv6Addr> {
    let icmp = Icmpv6Slice::from_slice(bytes).ok()?;
    let is_one = (icmp.type_u8(), icmp.code_u8()) == (NEIGHBOUR_ADVERTISEMENT, 0);
    icmp.payload().first_chunk::<16>().filter(|_| is_one).map(|&target| target.into())
}

impl Layer {
    fn json(&self) -> Json {
        let fields = self.1.iter().filter_map(|(name, value)| {
            let value = match value {
                Value::Number(number) => Json::from(*number),
                Value::Address(text) => text.as_str().into(),
                Value::Nested(layer) => layer.json(),
                Value::None | Value::Empty => return None,
            };
            Some((name.trim_end_matches('_').to_owned(), value))
        });
        fields.collect::<Map<_, _>>().into()
    }
}

impl Display for Headers {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut layers = self.layers.iter().enumerate();
        layers.try_for_each(|(n, layer)| write!(out, "{}{layer}", if n > 0 { ", " } else { "" }))
    }
}

impl Display for Layer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}(", self.0)?;
        for (n, (name, value)) in self.1.iter().enumerate() {
            write!(out, "{}{name}=", if n > 0 { "," } else { "" })?;
            match value {
                Value::Number(number) => write!(out, "{number}"),
                Value::Address(text) => write!(out, "'{text}'"),
                Value::Nested(layer) => write!(out, "{layer}"),
                Value::None => out.write_str("None"),
                Value::Empty => out.write_str("[]"),
            }?;
        }
        out.write_str(")")
    }
}

/// A frame's headers as a line has them.
#[cfg(any(test, fuzzing))]
pub(crate) fn describe(frame: &[u8]) -> Option<String> {
    Headers::read(frame).inspect(|headers| drop(headers.json())).map(|it| it.to_string())
}

#[cfg(test)]
mod tests {
    use etherparse::{PacketBuilder, PacketBuilderStep};
    use proptest::prelude::*;

    use super::*;

    const ETHERNET: &str =
        "ethernet(dst='fa:16:3e:00:00:02',ethertype=2048,src='fa:16:3e:00:00:01')";

    fn link() -> PacketBuilderStep<etherparse::Ethernet2Header> {
        PacketBuilder::ethernet2([0xfa, 0x16, 0x3e, 0, 0, 1], [0xfa, 0x16, 0x3e, 0, 0, 2])
    }

    fn samples() -> [Vec<u8>; 4] {
        let v4 = || link().ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
        let v6 = link().ipv6(Ipv6Addr::LOCALHOST.octets(), Ipv6Addr::LOCALHOST.octets(), 64);
        let mut frames: [Vec<u8>; 4] = Default::default();
        v4().tcp(4000, 22, 7, 512).syn().write(&mut frames[0], b"secret").unwrap();
        v4().udp(4000, 53).write(&mut frames[1], b"secret").unwrap();
        v4().icmpv4_echo_request(5, 6).write(&mut frames[2], b"secret").unwrap();
        v6.icmpv6_echo_request(5, 6).write(&mut frames[3], b"secret").unwrap();
        frames
    }

    #[test]
    fn layers_have_upstreams_form_and_no_payload() {
        let [tcp, udp, icmp, icmpv6] = samples().map(|frame| describe(&frame).unwrap());
        let ipv4 = "ipv4(csum=9928,dst='10.0.0.2',flags=2,header_length=5,identification=0,\
            offset=0,option=None,proto=6,src='10.0.0.1',tos=0,total_length=46,ttl=64,version=4)";
        assert!(tcp.starts_with(&format!("{ETHERNET}, {ipv4}, tcp(ack=0,bits=2,csum=")), "{tcp}");
        for (line, end) in [
            (tcp, "dst_port=22,offset=5,option=None,seq=7,src_port=4000,urgent=0,window_size=512)"),
            (udp, "dst_port=53,src_port=4000,total_length=14)"),
            (icmp, "data=echo(data=None,id=5,seq=6),type=8)"),
            (icmpv6, "data=echo(data=None,id=5,seq=6),type_=128)"),
        ] {
            assert!(line.ends_with(end), "{line}");
        }
    }

    #[test]
    fn a_later_fragments_payload_is_not_taken_for_a_header() {
        let [_, mut v4, _, mut v6] = samples();
        v4[20..22].copy_from_slice(&[0, 1]);
        assert!(describe(&v4).unwrap().ends_with("version=4)"));
        v6[20] = IpNumber::IPV6_FRAGMENTATION_HEADER.0;
        v6.splice(54..54, [IpNumber::IPV6_ICMP.0, 0, 0, 8, 0, 0, 0, 1]);
        v6[19] += 8;
        assert!(describe(&v6).unwrap().ends_with("version=6)"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(0),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_damaged_frame_gives_only_numbers_and_addresses(
            sample in 0..4usize,
            damage in proptest::collection::vec((12..48usize, any::<u8>()), 0..4),
            length in 14..80usize,
        ) {
            let mut frame = samples()[sample].clone();
            damage.into_iter().for_each(|(at, byte)| frame[at] = byte);
            frame.truncate(length);
            let line = describe(&frame).unwrap();
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "()[]=,.:'_ ".contains(c);
            prop_assert!(line.chars().all(is_plain) && !line.contains("secret"));
        }
    }
}
