//! Matches that iptables has no module for, as classic BPF programs. Each ends with a space.

use net_support::bpf::Instruction::{self, HeaderLengthToX, IfEqual, IfSet, Load, LoadAfterX};
use net_support::bpf::Jump::{Miss, Next};
use net_support::bpf::{LINK_LAYER, Program, Width};
use neutron_types::MacAddr;

/// A frame's destination. Not every kernel has the `hash:mac` sets that could match it too.
pub(super) fn destination(mac: MacAddr) -> String {
    let [a, b, c, d, e, f] = mac.octets();
    matching(&[
        Load(Width::Word, LINK_LAYER + 2),
        require(u32::from_be_bytes([c, d, e, f])),
        Load(Width::HalfWord, LINK_LAYER),
        require(u16::from_be_bytes([a, b]).into()),
    ])
}

/// A broadcast or multicast frame. The `pkttype` match would need one more module.
pub(super) fn to_group() -> String {
    matching(&[Load(Width::Byte, LINK_LAYER), IfSet(1, Next, Miss)])
}

/// An IPv4 ICMP type and code. The `icmp` match takes type 255 for every type.
pub(super) fn icmp(kind: u8, code: Option<u8>) -> String {
    let mut program = vec![HeaderLengthToX];
    for (offset, byte) in (0..).zip([kind].into_iter().chain(code)) {
        program.extend([LoadAfterX(Width::Byte, offset), require(byte.into())]);
    }
    matching(&program)
}

fn require(value: u32) -> Instruction {
    IfEqual(value, Next, Miss)
}

fn matching(program: &[Instruction]) -> String {
    format!("-m bpf --bytecode \"{}\" ", Program(program))
}
