//! Classic BPF programs that say whether a packet matches, as iptables' `bpf` match takes them.

use std::fmt;

/// Offsets from here on are into the link layer's header. Lower ones are into the network layer's.
pub const LINK_LAYER: u32 = 0xffe0_0000;

/// How many bytes a load reads. The values are those of `linux/bpf_common.h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Width {
    /// Four.
    Word = 0x00,
    /// Two.
    HalfWord = 0x08,
    /// One.
    Byte = 0x10,
}

/// Where a program goes after a test.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Jump {
    /// On to the next instruction. After the last one, the packet matches.
    Next,
    /// The packet matches.
    Match,
    /// The packet does not match.
    Miss,
}

/// One step, on the accumulator A, the register X and one word of memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Instruction {
    /// Loads A from this offset.
    Load(Width, u32),
    /// Loads A from this offset past X.
    LoadAfterX(Width, u32),
    /// Loads X with the length of the IPv4 header.
    HeaderLengthToX,
    /// Copies A to X.
    CopyToX,
    /// Copies A to memory.
    Store,
    /// Copies memory to X.
    RecallToX,
    /// Takes the first jump if A has this value, and otherwise the second.
    IfEqual(u32, Jump, Jump),
    /// The same, if A equals X.
    IfX(Jump, Jump),
    /// The same, if A has any of these bits.
    IfSet(u32, Jump, Jump),
}

/// A program of at most 62 instructions, which is the limit of iptables. It displays as the
/// argument of `--bytecode`.
///
/// ```
/// use net_support::bpf::{Instruction::*, Jump::*, Program, Width};
///
/// let is_udp = Program(&[Load(Width::Byte, 9), IfEqual(17, Match, Miss)]);
/// assert_eq!(is_udp.to_string(), "4,48 0 0 9,21 0 1 17,6 0 0 1,6 0 0 0");
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Program<'a>(pub &'a [Instruction]);

impl fmt::Display for Program<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Instruction::*;
        use Jump::*;
        const RETURN: u8 = 0x06;

        write!(f, "{}", self.0.len() + 2)?;
        for (&instruction, rest) in self.0.iter().zip((0..self.0.len()).rev()) {
            let (code, operand, jumps) = match instruction {
                Load(width, offset) => (0x20 | width as u8, offset, [Next; 2]),
                LoadAfterX(width, offset) => (0x40 | width as u8, offset, [Next; 2]),
                HeaderLengthToX => (0xb1, 0, [Next; 2]),
                CopyToX => (0x07, 0, [Next; 2]),
                Store => (0x02, 0, [Next; 2]),
                RecallToX => (0x61, 0, [Next; 2]),
                IfEqual(value, then, otherwise) => (0x15, value, [then, otherwise]),
                IfX(then, otherwise) => (0x1d, 0, [then, otherwise]),
                IfSet(bits, then, otherwise) => (0x45, bits, [then, otherwise]),
            };
            let [then, otherwise] = jumps.map(|jump| match jump {
                Next => 0,
                Match => rest,
                Miss => rest + 1,
            });
            write!(f, ",{code} {then} {otherwise} {operand}")?;
        }
        write!(f, ",{RETURN} 0 0 1,{RETURN} 0 0 0")
    }
}
