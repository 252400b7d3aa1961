//! The rules that keep a guest from posing as another to the DHCP server.
//!
//! Port security vouches for a frame's source. A server, though, knows its client by a MAC address
//! inside the message, and would let one guest decline, release or take another's lease. So a guest
//! may name only its frame's own source. Relays and routers speak for others, and are told from
//! guests by having an address outside the allocation pools.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use crate::IpVersion;

/// Neutron's agent leaves a chain of this name alone.
const CHAIN: &str = "dhcp-guests";

// From linux/bpf_common.h and linux/filter.h.
const LOAD_WORD: u16 = 0x20;
const LOAD_HALF_WORD: u16 = 0x28;
const LOAD_BYTE: u16 = 0x30;
/// Turns one of those loads into a load past the offset in X.
const AFTER_X: u16 = 0x20;
const LOAD_HEADER_LENGTH_TO_X: u16 = 0xb1;
const LOAD_MEMORY_TO_X: u16 = 0x61;
const STORE: u16 = 0x02;
const COPY_TO_X: u16 = 0x07;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_X: u16 = 0x1d;
const RETURN: u16 = 0x06;
const FRAME_SOURCE: u32 = 0xffe0_0000 + 6;

const IPV6_PAYLOAD_LENGTH: u32 = 4;
const IPV6_NEXT_HEADER: u32 = 6;
const IPV6_HEADER: u32 = 40;
const UDP_HEADER: u32 = 8;

/// The lines for one family's `mangle` table.
pub(super) fn rules(version: IpVersion, pools: &[RangeInclusive<IpAddr>]) -> String {
    let is_ipv6 = version == IpVersion::V6;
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
        pools.iter().filter(|it| [it.start(), it.end()].map(IpAddr::is_ipv6) == [is_ipv6; 2]);
    let pools = pools.map(|it| format!("-m iprange --src-range {}-{}", it.start(), it.end()));

    let mut lines = format!(":{CHAIN} - [0:0]\n");
    for guests in [format!("-s {unaddressed}")].into_iter().chain(pools) {
        // The driver itself speaks for guests, over the loopback device.
        lines += &format!("-A INPUT ! -i lo {guests} -j {CHAIN}\n");
    }
    for (protocol, program) in forgeries {
        let program = assemble(&program);
        lines += &format!("-A {CHAIN} -p {protocol} -m bpf --bytecode \"{program}\" -j DROP\n");
    }
    lines
}

/// A DHCP message whose `chaddr` is another's. One of another length matches no port.
fn boot_request() -> Vec<Instruction> {
    const HLEN: u32 = UDP_HEADER + 2;
    const CHADDR: u32 = UDP_HEADER + 28;
    let mut program = vec![
        step(LOAD_HEADER_LENGTH_TO_X, 0),
        step(LOAD_BYTE + AFTER_X, HLEN),
        is(6, Next, Honest),
    ];
    program.extend(is_the_senders(AFTER_X, CHADDR));
    program
}

/// A relay's DHCPv6 message, which names its client's MAC address. An extension header could hide one.
fn relay_forward() -> Vec<Instruction> {
    const UDP: u32 = 17;
    const RELAY_FORW: u32 = 12;
    vec![
        step(LOAD_BYTE, IPV6_NEXT_HEADER),
        is(UDP, Next, Forged),
        step(LOAD_BYTE, IPV6_HEADER + UDP_HEADER),
        is(RELAY_FORW, Forged, Honest),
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
        step(LOAD_BYTE, IPV6_NEXT_HEADER),
        is(ICMPV6, Next, Forged),
        step(LOAD_HALF_WORD, IPV6_PAYLOAD_LENGTH),
        is(WITHOUT_OPTIONS, Honest, Next),
        step(LOAD_BYTE, OPTIONS),
        is(option, Next, Forged),
        step(LOAD_WORD, OPTIONS + 2),
        is(VRRP_ADDRESSES, Honest, Next),
    ];
    program.extend(is_the_senders(0, OPTIONS + 2));
    program
}

/// Ends a program by comparing the MAC address at an offset with the frame's source.
fn is_the_senders(mode: u16, offset: u32) -> [Instruction; 9] {
    [
        step(LOAD_WORD + mode, offset),
        step(STORE, 0),
        step(LOAD_HALF_WORD + mode, offset + 4),
        step(COPY_TO_X, 0),
        step(LOAD_HALF_WORD, FRAME_SOURCE + 4),
        (JUMP_IF_X, Next, Forged, 0),
        step(LOAD_MEMORY_TO_X, 0),
        step(LOAD_WORD, FRAME_SOURCE),
        (JUMP_IF_X, Honest, Forged, 0),
    ]
}

/// A classic BPF operation, where it goes on if true and if false, and its operand.
type Instruction = (u16, Jump, Jump, u32);

#[derive(Clone, Copy)]
enum Jump {
    Next,
    Honest,
    Forged,
}

use Jump::{Forged, Honest, Next};

fn step(operation: u16, operand: u32) -> Instruction {
    (operation, Next, Next, operand)
}

fn is(value: u32, then: Jump, otherwise: Jump) -> Instruction {
    (JUMP_IF_EQUAL, then, otherwise, value)
}

/// The program as iptables reads it. It matches what is forged.
fn assemble(program: &[Instruction]) -> String {
    let mut text = (program.len() + 2).to_string();
    for (&(operation, then, otherwise, operand), rest) in
        program.iter().zip((0..program.len()).rev())
    {
        let [then, otherwise] = [then, otherwise].map(|jump| match jump {
            Next => 0,
            Honest => rest,
            Forged => rest + 1,
        });
        text += &format!(",{operation} {then} {otherwise} {operand}");
    }
    format!("{text},{RETURN} 0 0 0,{RETURN} 0 0 1")
}
