//! The rules that keep a guest from posing as another to the DHCP server.
//!
//! Port security vouches for a frame's source. A server, though, knows its client by a MAC address
//! inside the message, and would let one guest decline, release or take another's lease. So a guest
//! may name only its frame's own source. Relays and routers speak for others, and are told from
//! guests by having an address outside the allocation pools.

use std::net::IpAddr;

use net_support::bpf::Instruction::{self, *};
use net_support::bpf::Jump::{self, Next};
use net_support::bpf::Width::{self, Byte, HalfWord, Word};
use net_support::bpf::{LINK_LAYER, Program};

use super::NamespaceSpec;
use crate::IpVersion;

/// Neutron's agent leaves a chain of this name alone.
const CHAIN: &str = "dhcp-guests";

/// The programs match what is forged.
const FORGED: Jump = Jump::Match;
const HONEST: Jump = Jump::Miss;

const FRAME_SOURCE: u32 = LINK_LAYER + 6;
const IPV6_PAYLOAD_LENGTH: u32 = 4;
const IPV6_NEXT_HEADER: u32 = 6;
const IPV6_HEADER: u32 = 40;
const UDP_HEADER: u32 = 8;

/// The lines for one family's `mangle` table.
pub(super) fn rules(version: IpVersion, spec: &NamespaceSpec) -> String {
    let is_ipv6 = version == IpVersion::V6;
    // Nothing answers DHCPv6 there, and the kernel would compile three programs for each namespace.
    if is_ipv6 && !spec.has_ipv6_subnet {
        return String::new();
    }
    let (unaddressed, forgeries) = if is_ipv6 {
        let forgeries = vec![
            ("udp -m udp --dport 547", relay_forward()),
            ("ipv6-icmp -m icmp6 --icmpv6-type 135", neighbour_discovery(1)),
            ("ipv6-icmp -m icmp6 --icmpv6-type 136", neighbour_discovery(2)),
        ];
        ("fe80::/10", forgeries)
    } else {
        ("0.0.0.0/32", vec![("udp -m udp --dport 67", boot_request())])
    };
    let pools =
        spec.pools.iter().filter(|it| [it.start(), it.end()].map(IpAddr::is_ipv6) == [is_ipv6; 2]);
    let pools = pools.map(|it| format!("-m iprange --src-range {}-{}", it.start(), it.end()));

    let mut lines = format!(":{CHAIN} - [0:0]\n");
    for guests in [format!("-s {unaddressed}")].into_iter().chain(pools) {
        // The driver itself speaks for guests, over the loopback device.
        lines += &format!("-A INPUT ! -i lo {guests} -j {CHAIN}\n");
    }
    for (protocol, program) in forgeries {
        let program = Program(&program);
        lines += &format!("-A {CHAIN} -p {protocol} -m bpf --bytecode \"{program}\" -j DROP\n");
    }
    lines
}

/// A DHCP message whose `chaddr` is another's. One of another length matches no port.
fn boot_request() -> Vec<Instruction> {
    const HLEN: u32 = UDP_HEADER + 2;
    const CHADDR: u32 = UDP_HEADER + 28;
    let mut program = vec![HeaderLengthToX, LoadAfterX(Byte, HLEN), IfEqual(6, Next, HONEST)];
    program.extend(is_the_senders(LoadAfterX, CHADDR));
    program
}

/// A relay's DHCPv6 message, which names its client's MAC address. An extension header could hide one.
fn relay_forward() -> Vec<Instruction> {
    const UDP: u32 = 17;
    const RELAY_FORW: u32 = 12;
    vec![
        Load(Byte, IPV6_NEXT_HEADER),
        IfEqual(UDP, Next, FORGED),
        Load(Byte, IPV6_HEADER + UDP_HEADER),
        IfEqual(RELAY_FORW, FORGED, HONEST),
    ]
}

/// A message that would put another's MAC address in the neighbour table, which is where dnsmasq
/// finds that of a DHCPv6 client. The kernel heeds the first link-layer address `option`.
fn neighbour_discovery(option: u32) -> Vec<Instruction> {
    const ICMPV6: u32 = 58;
    const WITHOUT_OPTIONS: u32 = 24;
    const OPTIONS: u32 = IPV6_HEADER + WITHOUT_OPTIONS;
    /// A router may announce one of these from its own address (RFC 5798).
    const VRRP_ADDRESSES: u32 = 0x0000_5e00;
    let mut program = vec![
        Load(Byte, IPV6_NEXT_HEADER),
        IfEqual(ICMPV6, Next, FORGED),
        Load(HalfWord, IPV6_PAYLOAD_LENGTH),
        IfEqual(WITHOUT_OPTIONS, HONEST, Next),
        Load(Byte, OPTIONS),
        IfEqual(option, Next, FORGED),
        Load(Word, OPTIONS + 2),
        IfEqual(VRRP_ADDRESSES, HONEST, Next),
    ];
    program.extend(is_the_senders(Load, OPTIONS + 2));
    program
}

/// Ends a program by comparing the MAC address at an offset with the frame's source.
fn is_the_senders(load: fn(Width, u32) -> Instruction, offset: u32) -> [Instruction; 9] {
    [
        load(Word, offset),
        Store,
        load(HalfWord, offset + 4),
        CopyToX,
        Load(HalfWord, FRAME_SOURCE + 4),
        IfX(Next, FORGED),
        RecallToX,
        Load(Word, FRAME_SOURCE),
        IfX(HONEST, FORGED),
    ]
}
