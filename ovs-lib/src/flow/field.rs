//! The fields of a packet and of its pipeline state.

use std::fmt;

use super::value::ones;

/// Something that a flow can match on, read or write.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
#[display("{}", self.name())]
pub struct Field(u8);

/// How a field's values are written as text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    Decimal,
    Hex,
    Port,
    Mac,
    Ipv4,
    Ipv6,
    CtState,
    TcpFlags,
    TunnelFlags,
    Fragment,
}

/// One of the wire names of a field. Many have both a Nicira and a standard one.
#[derive(Clone, Copy)]
struct Header {
    class: Class,
    number: u8,
    /// As in `NXM_OF_ETH_SRC`.
    name: &'static str,
}

struct Spec {
    bits: u8,
    style: Style,
    /// The first is the one that is printed.
    names: &'static [&'static str],
    /// The first is the one that is sent.
    headers: &'static [Header],
}

/// A class of wire names, and its experimenter id or 0. That id follows the header.
type Class = (u16, u32);

const EXPERIMENTER: u16 = 0xffff;
const NXM_OF: Class = (0x0000, 0);
const NXM_NX: Class = (0x0001, 0);
const OXM_OF: Class = (0x8000, 0);
const OXM_OF_PKT: Class = (0x8001, 0);
const ERICOXM_OF: Class = (0x1000, 0);
const ONFOXM_ET: Class = (EXPERIMENTER, 0x4f4e_4600);
const NXOXM_ET: Class = (EXPERIMENTER, 0x0000_2320);
const NXOXM_NSH: Class = (EXPERIMENTER, 0x005a_d650);

macro_rules! fields {
    (
        $($(#[$doc:meta])+ $id:ident: $bits:literal, $style:ident, $names:expr,
            [$($class:ident $number:literal $name:literal),+];)+
        $(registers $reg_bits:literal, $prefix:literal,
            $reg_class:ident $base:literal $wire:literal, [$($n:literal)+];)+
    ) => {
        #[expect(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Index { $($id,)+ REGISTERS }

        impl Field {
            $($(#[$doc])+ pub const $id: Self = Self(Index::$id as u8);)+
        }

        const SPECS: &[Spec] = &[
            $(Spec {
                bits: $bits,
                style: Style::$style,
                names: &$names,
                headers: &[$(Header {
                    class: $class,
                    number: $number,
                    name: concat!(stringify!($class), "_", $name),
                }),+],
            },)+
            $($(Spec {
                bits: $reg_bits,
                style: Style::Hex,
                names: &[concat!($prefix, $n)],
                headers: &[Header {
                    class: $reg_class,
                    number: $base + $n,
                    name: concat!(stringify!($reg_class), "_", $wire, $n),
                }],
            },)+)+
        ];
    };
}

// A match is sent in this order, so a field must come after those that it depends on.
fields! {
    /// The kind of packet; 0 is Ethernet.
    PACKET_TYPE: 32, Hex, ["packet_type"], [OXM_OF 44 "PACKET_TYPE"];
    /// The conjunction that the packet satisfied.
    CONJ_ID: 32, Decimal, ["conj_id"], [NXM_NX 37 "CONJ_ID"];
    /// The datapath's hash of the packet.
    DP_HASH: 32, Hex, ["dp_hash"], [NXM_NX 35 "DP_HASH", NXOXM_ET 0 "DP_HASH"];
    /// The switch's own mark of a packet that passes through the datapath again.
    RECIRC_ID: 32, Hex, ["recirc_id"], [NXM_NX 36 "RECIRC_ID"];
    /// The input port, in 16 bits.
    IN_PORT: 16, Port, ["in_port"], [NXM_OF 0 "IN_PORT"];
    /// The input port, in 32 bits. A match holds it as [`IN_PORT`](Self::IN_PORT).
    IN_PORT_OXM: 32, Port, ["in_port_oxm"], [OXM_OF 0 "IN_PORT"];
    /// The port that the action set outputs to.
    ACTSET_OUTPUT: 32, Port, ["actset_output"],
        [ONFOXM_ET 43 "ACTSET_OUTPUT", OXM_OF 43 "ACTSET_OUTPUT"];
    /// OpenFlow's own 64-bit register.
    METADATA: 64, Hex, ["metadata"], [OXM_OF 2 "METADATA"];
    /// The kernel's packet mark.
    PKT_MARK: 32, Hex, ["pkt_mark"], [NXM_NX 33 "PKT_MARK"];
    /// The tunnel key or VNI.
    TUN_ID: 64, Hex, ["tun_id", "tunnel_id"], [NXM_NX 16 "TUN_ID", OXM_OF 38 "TUNNEL_ID"];
    /// The outer IPv4 source.
    TUN_SRC: 32, Ipv4, ["tun_src"], [NXM_NX 31 "TUN_IPV4_SRC"];
    /// The outer IPv4 destination.
    TUN_DST: 32, Ipv4, ["tun_dst"], [NXM_NX 32 "TUN_IPV4_DST"];
    /// The outer IPv6 source.
    TUN_IPV6_SRC: 128, Ipv6, ["tun_ipv6_src"], [NXM_NX 109 "TUN_IPV6_SRC"];
    /// The outer IPv6 destination.
    TUN_IPV6_DST: 128, Ipv6, ["tun_ipv6_dst"], [NXM_NX 110 "TUN_IPV6_DST"];
    /// Bit 0: the tunnel marks the packet as one for operations and maintenance.
    TUN_FLAGS: 1, TunnelFlags, ["tun_flags"], [NXM_NX 104 "TUN_FLAGS"];
    /// The VXLAN group policy id.
    TUN_GBP_ID: 16, Decimal, ["tun_gbp_id"], [NXM_NX 38 "TUN_GBP_ID"];
    /// The VXLAN group policy flags.
    TUN_GBP_FLAGS: 8, Hex, ["tun_gbp_flags"], [NXM_NX 39 "TUN_GBP_FLAGS"];
    /// The ERSPAN version.
    TUN_ERSPAN_VER: 4, Decimal, ["tun_erspan_ver"], [NXOXM_ET 12 "ERSPAN_VER"];
    /// The ERSPAN index.
    TUN_ERSPAN_IDX: 20, Hex, ["tun_erspan_idx"], [NXOXM_ET 11 "ERSPAN_IDX"];
    /// The ERSPAN direction.
    TUN_ERSPAN_DIR: 1, Decimal, ["tun_erspan_dir"], [NXOXM_ET 13 "ERSPAN_DIR"];
    /// The ERSPAN hardware id.
    TUN_ERSPAN_HWID: 6, Hex, ["tun_erspan_hwid"], [NXOXM_ET 14 "ERSPAN_HWID"];
    /// The GTP-U flags.
    TUN_GTPU_FLAGS: 8, Hex, ["tun_gtpu_flags", "gtpu_flags"], [NXOXM_ET 15 "GTPU_FLAGS"];
    /// The GTP-U message type.
    TUN_GTPU_MSGTYPE: 8, Decimal, ["tun_gtpu_msgtype", "gtpu_msgtype"], [NXOXM_ET 16 "GTPU_MSGTYPE"];
    /// The [`CtState`](super::CtState) flags.
    CT_STATE: 32, CtState, ["ct_state"], [NXM_NX 105 "CT_STATE"];
    /// The zone in which the packet was tracked.
    CT_ZONE: 16, Decimal, ["ct_zone"], [NXM_NX 106 "CT_ZONE"];
    /// The connection's mark.
    CT_MARK: 32, Hex, ["ct_mark"], [NXM_NX 107 "CT_MARK"];
    /// The connection's label.
    CT_LABEL: 128, Hex, ["ct_label"], [NXM_NX 108 "CT_LABEL"];
    /// The Ethernet source.
    ETH_SRC: 48, Mac, ["eth_src", "dl_src"], [NXM_OF 2 "ETH_SRC", OXM_OF 4 "ETH_SRC"];
    /// The Ethernet destination.
    ETH_DST: 48, Mac, ["eth_dst", "dl_dst"], [NXM_OF 1 "ETH_DST", OXM_OF 3 "ETH_DST"];
    /// The Ethernet type, after any VLAN tag.
    ETH_TYPE: 16, Hex, ["eth_type", "dl_type"], [NXM_OF 3 "ETH_TYPE", OXM_OF 5 "ETH_TYPE"];
    /// The VLAN tag: priority, `0x1000` if there is a tag, and id.
    VLAN_TCI: 16, Hex, ["vlan_tci"], [NXM_OF 4 "VLAN_TCI"];
    /// The VLAN id. A match holds it, with the `0x1000` bit, in [`VLAN_TCI`](Self::VLAN_TCI).
    VLAN_VID: 12, Decimal, ["vlan_vid"], [OXM_OF 6 "VLAN_VID"];
    /// The VLAN priority. A match holds it in [`VLAN_TCI`](Self::VLAN_TCI).
    VLAN_PCP: 3, Decimal, ["vlan_pcp"], [OXM_OF 7 "VLAN_PCP"];
    /// The outer MPLS label.
    MPLS_LABEL: 20, Decimal, ["mpls_label"], [OXM_OF 34 "MPLS_LABEL"];
    /// Its traffic class.
    MPLS_TC: 3, Decimal, ["mpls_tc"], [OXM_OF 35 "MPLS_TC"];
    /// Whether it is the last label.
    MPLS_BOS: 1, Decimal, ["mpls_bos"], [OXM_OF 36 "MPLS_BOS"];
    /// Its TTL.
    MPLS_TTL: 8, Decimal, ["mpls_ttl"], [NXM_NX 30 "MPLS_TTL"];
    /// The flags of a network service header.
    NSH_FLAGS: 8, Decimal, ["nsh_flags"], [NXOXM_NSH 1 "FLAGS"];
    /// Its TTL.
    NSH_TTL: 8, Decimal, ["nsh_ttl"], [NXOXM_NSH 10 "TTL"];
    /// Its metadata type.
    NSH_MDTYPE: 8, Decimal, ["nsh_mdtype"], [NXOXM_NSH 2 "MDTYPE"];
    /// Its next protocol.
    NSH_NP: 8, Decimal, ["nsh_np"], [NXOXM_NSH 3 "NP"];
    /// Its service path.
    NSH_SPI: 24, Hex, ["nsh_spi", "nsp"], [NXOXM_NSH 4 "SPI"];
    /// Its service index.
    NSH_SI: 8, Decimal, ["nsh_si", "nsi"], [NXOXM_NSH 5 "SI"];
    /// Its first context word.
    NSH_C1: 32, Hex, ["nsh_c1", "nshc1"], [NXOXM_NSH 6 "C1"];
    /// Its second context word.
    NSH_C2: 32, Hex, ["nsh_c2", "nshc2"], [NXOXM_NSH 7 "C2"];
    /// Its third context word.
    NSH_C3: 32, Hex, ["nsh_c3", "nshc3"], [NXOXM_NSH 8 "C3"];
    /// Its fourth context word.
    NSH_C4: 32, Hex, ["nsh_c4", "nshc4"], [NXOXM_NSH 9 "C4"];
    /// The IPv4 source.
    IPV4_SRC: 32, Ipv4, ["ip_src", "nw_src"], [NXM_OF 7 "IP_SRC", OXM_OF 11 "IPV4_SRC"];
    /// The IPv4 destination.
    IPV4_DST: 32, Ipv4, ["ip_dst", "nw_dst"], [NXM_OF 8 "IP_DST", OXM_OF 12 "IPV4_DST"];
    /// The IPv6 source.
    IPV6_SRC: 128, Ipv6, ["ipv6_src"], [NXM_NX 19 "IPV6_SRC", OXM_OF 26 "IPV6_SRC"];
    /// The IPv6 destination.
    IPV6_DST: 128, Ipv6, ["ipv6_dst"], [NXM_NX 20 "IPV6_DST", OXM_OF 27 "IPV6_DST"];
    /// The IPv6 flow label.
    IPV6_LABEL: 20, Hex, ["ipv6_label"], [NXM_NX 27 "IPV6_LABEL", OXM_OF 28 "IPV6_FLABEL"];
    /// The IP protocol.
    IP_PROTO: 8, Decimal, ["nw_proto", "ip_proto"], [NXM_OF 6 "IP_PROTO", OXM_OF 10 "IP_PROTO"];
    /// The DSCP times four. A match holds it as [`IP_DSCP`](Self::IP_DSCP).
    IP_TOS: 8, Decimal, ["nw_tos"], [NXM_OF 5 "IP_TOS"];
    /// The DSCP.
    IP_DSCP: 6, Decimal, ["ip_dscp"], [OXM_OF 8 "IP_DSCP"];
    /// The congestion bits.
    IP_ECN: 2, Decimal, ["nw_ecn", "ip_ecn"], [NXM_NX 28 "IP_ECN", OXM_OF 9 "IP_ECN"];
    /// The TTL or hop limit.
    IP_TTL: 8, Decimal, ["nw_ttl"], [NXM_NX 29 "IP_TTL"];
    /// Bit 0: a fragment. Bit 1: not the first one.
    IP_FRAG: 2, Fragment, ["ip_frag", "nw_frag"], [NXM_NX 26 "IP_FRAG"];
    /// The ARP operation.
    ARP_OP: 16, Decimal, ["arp_op"], [NXM_OF 15 "ARP_OP", OXM_OF 21 "ARP_OP"];
    /// The ARP sender's IPv4 address.
    ARP_SPA: 32, Ipv4, ["arp_spa"], [NXM_OF 16 "ARP_SPA", OXM_OF 22 "ARP_SPA"];
    /// The ARP target's IPv4 address.
    ARP_TPA: 32, Ipv4, ["arp_tpa"], [NXM_OF 17 "ARP_TPA", OXM_OF 23 "ARP_TPA"];
    /// The ARP sender's Ethernet address.
    ARP_SHA: 48, Mac, ["arp_sha"], [NXM_NX 17 "ARP_SHA", OXM_OF 24 "ARP_SHA"];
    /// The ARP target's Ethernet address.
    ARP_THA: 48, Mac, ["arp_tha"], [NXM_NX 18 "ARP_THA", OXM_OF 25 "ARP_THA"];
    /// The TCP source port.
    TCP_SRC: 16, Decimal, ["tcp_src", "tp_src"], [NXM_OF 9 "TCP_SRC", OXM_OF 13 "TCP_SRC"];
    /// The TCP destination port.
    TCP_DST: 16, Decimal, ["tcp_dst", "tp_dst"], [NXM_OF 10 "TCP_DST", OXM_OF 14 "TCP_DST"];
    /// The TCP flags.
    TCP_FLAGS: 12, TcpFlags, ["tcp_flags"], [NXM_NX 34 "TCP_FLAGS", ONFOXM_ET 42 "TCP_FLAGS"];
    /// The UDP source port.
    UDP_SRC: 16, Decimal, ["udp_src"], [NXM_OF 11 "UDP_SRC", OXM_OF 15 "UDP_SRC"];
    /// The UDP destination port.
    UDP_DST: 16, Decimal, ["udp_dst"], [NXM_OF 12 "UDP_DST", OXM_OF 16 "UDP_DST"];
    /// The SCTP source port.
    SCTP_SRC: 16, Decimal, ["sctp_src"], [OXM_OF 17 "SCTP_SRC"];
    /// The SCTP destination port.
    SCTP_DST: 16, Decimal, ["sctp_dst"], [OXM_OF 18 "SCTP_DST"];
    /// The ICMPv4 type.
    ICMP_TYPE: 8, Decimal, ["icmp_type"], [NXM_OF 13 "ICMP_TYPE", OXM_OF 19 "ICMPV4_TYPE"];
    /// The ICMPv4 code.
    ICMP_CODE: 8, Decimal, ["icmp_code"], [NXM_OF 14 "ICMP_CODE", OXM_OF 20 "ICMPV4_CODE"];
    /// The ICMPv6 type.
    ICMPV6_TYPE: 8, Decimal, ["icmpv6_type"], [NXM_NX 21 "ICMPV6_TYPE", OXM_OF 29 "ICMPV6_TYPE"];
    /// The ICMPv6 code.
    ICMPV6_CODE: 8, Decimal, ["icmpv6_code"], [NXM_NX 22 "ICMPV6_CODE", OXM_OF 30 "ICMPV6_CODE"];
    /// The target of a neighbour solicitation or advertisement.
    ND_TARGET: 128, Ipv6, ["nd_target"], [NXM_NX 23 "ND_TARGET", OXM_OF 31 "IPV6_ND_TARGET"];
    /// The source link-layer address of a neighbour solicitation.
    ND_SLL: 48, Mac, ["nd_sll"], [NXM_NX 24 "ND_SLL", OXM_OF 32 "IPV6_ND_SLL"];
    /// The target link-layer address of a neighbour advertisement.
    ND_TLL: 48, Mac, ["nd_tll"], [NXM_NX 25 "ND_TLL", OXM_OF 33 "IPV6_ND_TLL"];
    /// The word of a neighbour solicitation or advertisement that holds its flags.
    ND_RESERVED: 32, Decimal, ["nd_reserved"], [ERICOXM_OF 1 "ICMPV6_ND_RESERVED"];
    /// The type of its first option.
    ND_OPTIONS_TYPE: 8, Decimal, ["nd_options_type"], [ERICOXM_OF 2 "ICMPV6_ND_OPTIONS_TYPE"];
    /// The IPv4 source of the packet that began the connection.
    CT_NW_SRC: 32, Ipv4, ["ct_nw_src"], [NXM_NX 120 "CT_NW_SRC"];
    /// The IPv4 destination of the packet that began the connection.
    CT_NW_DST: 32, Ipv4, ["ct_nw_dst"], [NXM_NX 121 "CT_NW_DST"];
    /// The IPv6 source of the packet that began the connection.
    CT_IPV6_SRC: 128, Ipv6, ["ct_ipv6_src"], [NXM_NX 122 "CT_IPV6_SRC"];
    /// The IPv6 destination of the packet that began the connection.
    CT_IPV6_DST: 128, Ipv6, ["ct_ipv6_dst"], [NXM_NX 123 "CT_IPV6_DST"];
    /// The IP protocol of the packet that began the connection.
    CT_NW_PROTO: 8, Decimal, ["ct_nw_proto"], [NXM_NX 119 "CT_NW_PROTO"];
    /// The source port, or ICMP type, of the packet that began the connection.
    CT_TP_SRC: 16, Decimal, ["ct_tp_src"], [NXM_NX 124 "CT_TP_SRC"];
    /// The destination port, or ICMP code, of the packet that began the connection.
    CT_TP_DST: 16, Decimal, ["ct_tp_dst"], [NXM_NX 125 "CT_TP_DST"];
    registers 32, "reg", NXM_NX 0 "REG", [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15];
    registers 64, "xreg", OXM_OF_PKT 0 "REG", [0 1 2 3 4 5 6 7];
    registers 128, "xxreg", NXM_NX 111 "XXREG", [0 1 2 3];
    registers 128, "tun_metadata", NXM_NX 40 "TUN_METADATA", [
        0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
        33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
    ];
}

const REG0: u8 = Index::REGISTERS as u8;
const XREG0: u8 = REG0 + 16;
const XXREG0: u8 = XREG0 + 8;
const TUN_METADATA0: u8 = XXREG0 + 4;

/// Where a header is in [`BY_HEADER`].
const fn slot(class: Class, number: u8) -> Option<usize> {
    let row = match class {
        NXM_OF => 0,
        NXM_NX => 1,
        OXM_OF => 2,
        OXM_OF_PKT => 3,
        ERICOXM_OF => 4,
        ONFOXM_ET => 5,
        NXOXM_ET => 6,
        NXOXM_NSH => 7,
        _ => return None,
    };
    Some(row * 128 + number as usize)
}

static BY_HEADER: [Option<Field>; 8 * 128] = {
    let mut table = [None; 8 * 128];
    let mut index = 0;
    while index < SPECS.len() {
        let mut headers = SPECS[index].headers;
        while let [header, rest @ ..] = headers {
            table[slot(header.class, header.number).unwrap()] = Some(Field(index as u8));
            headers = rest;
        }
        index += 1;
    }
    table
};

impl Field {
    /// One of the sixteen 32-bit registers.
    ///
    /// # Panics
    /// If there is no such register.
    pub const fn reg(number: u8) -> Self {
        assert!(number < 16, "the registers are reg0 to reg15");
        Self(REG0 + number)
    }

    /// Two registers as one: `xreg0` is `reg0` (high) and `reg1`. A match holds them apart.
    ///
    /// # Panics
    /// If there is no such register.
    pub const fn xreg(number: u8) -> Self {
        assert!(number < 8, "the 64-bit registers are xreg0 to xreg7");
        Self(XREG0 + number)
    }

    /// Four registers as one: `xxreg0` is `reg0` (high) to `reg3`. A match holds them apart.
    ///
    /// # Panics
    /// If there is no such register.
    pub const fn xxreg(number: u8) -> Self {
        assert!(number < 4, "the 128-bit registers are xxreg0 to xxreg3");
        Self(XXREG0 + number)
    }

    /// One of the 64 Geneve options that `ovs-ofctl add-tlv-map` can map, or its last 128 bits.
    ///
    /// The switch reports a mask that covers the whole of the mapped option as no mask, so give
    /// none in that case.
    ///
    /// # Panics
    /// If there is no such field.
    pub const fn tun_metadata(number: u8) -> Self {
        assert!(number < 64, "the tunnel options are tun_metadata0 to tun_metadata63");
        Self(TUN_METADATA0 + number)
    }

    /// Every field that this library knows by name.
    pub fn known() -> impl Iterator<Item = Self> {
        (0..SPECS.len() as u8).map(Self)
    }

    /// The field's name in `ovs-ofctl`.
    pub const fn name(self) -> &'static str {
        self.spec().names[0]
    }

    /// The field's width in bits.
    pub const fn width(self) -> u8 {
        self.spec().bits
    }

    /// The whole field, as a subfield.
    pub const fn whole(self) -> Subfield {
        Subfield::new(self, 0, self.width())
    }

    const fn spec(self) -> &'static Spec {
        &SPECS[self.0 as usize]
    }

    pub(crate) const fn style(self) -> Style {
        self.spec().style
    }

    /// The size of a value on the wire.
    pub(crate) const fn size(self) -> usize {
        match self {
            Self::IPV6_LABEL | Self::MPLS_LABEL | Self::NSH_SPI | Self::TUN_ERSPAN_IDX => 4,
            Self::TUN_FLAGS => 2,
            _ => self.width().div_ceil(8) as usize,
        }
    }

    /// The size on the wire of a value or a mask that has these bits. The switch misreads a tunnel
    /// option that is sent in more bytes than it is mapped to.
    pub(crate) fn size_of(self, bits: u128) -> usize {
        if self.is_tunnel_option() { (bits | 1).ilog2() as usize / 8 + 1 } else { self.size() }
    }

    pub(crate) const fn is_tunnel_option(self) -> bool {
        self.0 >= TUN_METADATA0
    }

    /// The mask that the switch keeps for an exact match.
    pub(crate) const fn exact_mask(self) -> u128 {
        ones(match self {
            Self::CT_STATE => 8,
            Self::VLAN_VID => 13,
            Self::TCP_FLAGS => 16,
            _ => self.width(),
        })
    }

    /// The 32-bit registers that a wider one is made of, least significant first.
    pub(crate) fn parts(self) -> Option<impl Iterator<Item = Self>> {
        let (first, count) = match self.0 {
            ..XREG0 | TUN_METADATA0.. => return None,
            XREG0..XXREG0 => ((self.0 - XREG0) * 2, 2),
            XXREG0..TUN_METADATA0 => ((self.0 - XXREG0) * 4, 4),
        };
        Some((first..first + count).rev().map(Self::reg))
    }

    /// Whether its header takes eight bytes, for which some actions have no room.
    pub(crate) const fn has_long_header(self) -> bool {
        self.spec().headers[0].class.0 == EXPERIMENTER
    }

    /// The wire header for `length` bytes of payload.
    pub(crate) fn header(self, masked: bool, length: usize) -> WireHeader {
        let Header { class: (class, experimenter), number, .. } = self.spec().headers[0];
        let extra = if self.has_long_header() { 4 } else { 0 };
        let word = u32::from(class) << 16 | u32::from(number) << 9 | u32::from(masked) << 8;
        let words = u64::from(word | (length + extra) as u32) << 32 | u64::from(experimenter);
        WireHeader { bytes: words.to_be_bytes(), size: 4 + extra }
    }

    /// The field that a header of four bytes names, whatever its mask bit and length.
    pub(crate) fn from_header(header: u32) -> Option<Self> {
        Self::split_header(&header.to_be_bytes()).map(|(field, _)| field)
    }

    /// The field that the header at the start of `bytes` names, and what follows that header.
    pub(crate) fn split_header(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (&[high, low, number, _], rest) = bytes.split_first_chunk()?;
        let class = u16::from_be_bytes([high, low]);
        let (experimenter, rest) =
            if class == EXPERIMENTER { rest.split_first_chunk()? } else { (&[0; 4], rest) };
        Some((BY_HEADER[slot((class, u32::from_be_bytes(*experimenter)), number >> 1)?]?, rest))
    }

    /// The field with this short name or header name.
    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::known().find(|field| {
            let spec = field.spec();
            spec.names.contains(&name) || spec.headers.iter().any(|header| header.name == name)
        })
    }
}

/// The four or eight bytes that name a field on the wire.
pub(crate) struct WireHeader {
    bytes: [u8; 8],
    size: usize,
}

impl std::ops::Deref for WireHeader {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.size]
    }
}

/// A run of bits in a field. Bit 0 is the least significant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Subfield {
    field: Field,
    offset: u8,
    width: u8,
}

impl Subfield {
    /// `width` bits of a field, from bit `offset` up: `reg6[0..15]` is `new(reg6, 0, 16)`.
    ///
    /// # Panics
    /// If the run is empty or leaves the field. [`try_new`](Self::try_new) does not.
    pub const fn new(field: Field, offset: u8, width: u8) -> Self {
        Self::try_new(field, offset as u16, width as u16).expect("the bits lie outside the field")
    }

    /// As [`new`](Self::new), or `None` if the run is empty or leaves the field.
    pub const fn try_new(field: Field, offset: u16, width: u16) -> Option<Self> {
        if width == 0 || offset.saturating_add(width) > field.width() as u16 {
            return None;
        }
        Some(Self { field, offset: offset as u8, width: width as u8 })
    }

    /// The field that the bits belong to.
    pub const fn field(self) -> Field {
        self.field
    }

    /// The lowest bit.
    pub const fn offset(self) -> u8 {
        self.offset
    }

    /// The number of bits.
    pub const fn width(self) -> u8 {
        self.width
    }

    /// The value and the mask, over the whole field, that put `value` in these bits, if it fits.
    pub(crate) fn place(self, value: u128) -> Option<(u128, u128)> {
        let mask = ones(self.width);
        (value <= mask).then(|| (value << self.offset, mask << self.offset))
    }
}

impl From<Field> for Subfield {
    fn from(field: Field) -> Self {
        field.whole()
    }
}

impl fmt::Display for Subfield {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.field.spec().headers[0].name;
        match self.width {
            width if width == self.field.width() && !self.field.is_tunnel_option() => {
                write!(out, "{name}[]")
            }
            1 => write!(out, "{name}[{}]", self.offset),
            width => write!(out, "{name}[{}..{}]", self.offset, self.offset + (width - 1)),
        }
    }
}

debug_as_display!(Field, Subfield);
