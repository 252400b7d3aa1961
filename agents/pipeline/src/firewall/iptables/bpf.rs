//! Matches that iptables has no module for, as classic BPF programs.

use neutron_types::MacAddr;

// From linux/bpf_common.h and linux/filter.h.
const LOAD_WORD: u16 = 0x20;
const LOAD_HALF_WORD: u16 = 0x28;
const LOAD_BYTE: u16 = 0x30;
const LOAD_BYTE_AFTER_X: u16 = 0x50;
const LOAD_HEADER_LENGTH_TO_X: u16 = 0xb1;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_SET: u16 = 0x45;
const RETURN: u16 = 0x06;
/// Offsets from here on are into the link layer's header.
const LINK_LAYER: u32 = 0xffe0_0000;

/// A frame's destination. Not every kernel has the `hash:mac` sets that could match it too.
pub(super) fn destination(mac: MacAddr) -> String {
    let [a, b, c, d, e, f] = mac.octets();
    let last = (LOAD_WORD, LINK_LAYER + 2, u32::from_be_bytes([c, d, e, f]));
    all_of(None, &[last, (LOAD_HALF_WORD, LINK_LAYER, u16::from_be_bytes([a, b]).into())])
}

/// A broadcast or multicast frame. The `pkttype` match would need one more module.
pub(super) fn to_group() -> String {
    let test = format!("{LOAD_BYTE} 0 0 {LINK_LAYER},{JUMP_IF_SET} 0 1 1");
    format!("-m bpf --bytecode \"4,{test},{RETURN} 0 0 1,{RETURN} 0 0 0\" ")
}

/// An IPv4 ICMP type and code. The `icmp` match takes type 255 for every type.
pub(super) fn icmp(kind: u8, code: Option<u8>) -> String {
    let bytes = (0..).zip([kind].into_iter().chain(code));
    let tests: Vec<_> = bytes.map(|(at, byte)| (LOAD_BYTE_AFTER_X, at, byte.into())).collect();
    all_of(Some(LOAD_HEADER_LENGTH_TO_X), &tests)
}

/// The match that holds if each load, from its offset, gives its value. It ends with a space.
fn all_of(first: Option<u16>, tests: &[(u16, u32, u32)]) -> String {
    let mut program = Vec::from_iter(first.map(|operation| format!("{operation} 0 0 0")));
    for (index, (load, offset, value)) in tests.iter().enumerate() {
        let to_failure = 2 * (tests.len() - index) - 1;
        program.push(format!("{load} 0 0 {offset}"));
        program.push(format!("{JUMP_IF_EQUAL} 0 {to_failure} {value}"));
    }
    program.extend([1, 0].map(|verdict| format!("{RETURN} 0 0 {verdict}")));
    format!("-m bpf --bytecode \"{},{}\" ", program.len(), program.join(","))
}
