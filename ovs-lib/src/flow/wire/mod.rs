//! Matches and actions as OpenFlow 1.4 bytes, with Open vSwitch's extensions.

mod arguments;
mod decode;
mod encode;
mod group;
mod reader;

pub(crate) use decode::{entries, instructions, matches};
pub(crate) use encode::{put_actions, put_flow, put_match, table_number};
pub(crate) use group::{group, group_number, put_group};
pub use reader::DecodeError;
pub(crate) use reader::Reader;

/// How deep `clone` and `ct` may be nested.
pub(crate) const MAX_DEPTH: usize = 16;

/// The type of a match that is a list of OXM entries, the only type there is.
const MATCH_OXM: u16 = 1;
/// The experimenter id of Open vSwitch's extensions.
pub(crate) const NICIRA: u32 = 0x2320;
/// The table number that means "none", "this one" or "all", by context.
pub(crate) const NO_TABLE: u8 = 0xff;

mod instruction {
    pub(super) const GOTO_TABLE: u16 = 1;
    pub(super) const WRITE_METADATA: u16 = 2;
    pub(super) const WRITE_ACTIONS: u16 = 3;
    pub(super) const APPLY_ACTIONS: u16 = 4;
    pub(super) const CLEAR_ACTIONS: u16 = 5;
    pub(super) const METER: u16 = 6;
}

mod action {
    pub(super) const OUTPUT: u16 = 0;
    pub(super) const SET_MPLS_TTL: u16 = 15;
    pub(super) const DEC_MPLS_TTL: u16 = 16;
    pub(super) const PUSH_VLAN: u16 = 17;
    pub(super) const POP_VLAN: u16 = 18;
    pub(super) const PUSH_MPLS: u16 = 19;
    pub(super) const POP_MPLS: u16 = 20;
    pub(super) const SET_QUEUE: u16 = 21;
    pub(super) const GROUP: u16 = 22;
    pub(super) const SET_TTL: u16 = 23;
    pub(super) const DEC_TTL: u16 = 24;
    pub(super) const SET_FIELD: u16 = 25;
    pub(super) const EXPERIMENTER: u16 = 0xffff;
}

/// Subtypes of Nicira actions.
mod nx {
    pub(super) const RESUBMIT: u16 = 1;
    pub(super) const POP_QUEUE: u16 = 5;
    pub(super) const MOVE: u16 = 6;
    pub(super) const LOAD: u16 = 7;
    pub(super) const NOTE: u16 = 8;
    pub(super) const MULTIPATH: u16 = 10;
    pub(super) const BUNDLE: u16 = 12;
    pub(super) const BUNDLE_LOAD: u16 = 13;
    pub(super) const RESUBMIT_TABLE: u16 = 14;
    pub(super) const OUTPUT_FROM: u16 = 15;
    pub(super) const LEARN: u16 = 16;
    pub(super) const EXIT: u16 = 17;
    pub(super) const FIN_TIMEOUT: u16 = 19;
    pub(super) const CONTROLLER: u16 = 20;
    pub(super) const DEC_TTL_TELLING: u16 = 21;
    pub(super) const PUSH: u16 = 27;
    pub(super) const POP: u16 = 28;
    pub(super) const SAMPLE: u16 = 29;
    pub(super) const OUTPUT_FROM_LONG: u16 = 32;
    pub(super) const LOAD_MASKED: u16 = 33;
    pub(super) const CONJUNCTION: u16 = 34;
    pub(super) const CT: u16 = 35;
    pub(super) const NAT: u16 = 36;
    pub(super) const CONTROLLER_PROPERTIES: u16 = 37;
    pub(super) const SAMPLE_WITH_PORT: u16 = 38;
    pub(super) const OUTPUT_TRUNCATED: u16 = 39;
    pub(super) const SAMPLE_WITH_DIRECTION: u16 = 41;
    pub(super) const CLONE: u16 = 42;
    pub(super) const CT_CLEAR: u16 = 43;
    pub(super) const RESUBMIT_ORIGINAL: u16 = 44;
    pub(super) const LEARN_LIMITED: u16 = 45;
    pub(super) const ENCAP: u16 = 46;
    pub(super) const DECAP: u16 = 47;
    pub(super) const DEC_NSH_TTL: u16 = 48;
    pub(super) const CHECK_LARGER: u16 = 49;
    pub(super) const DELETE_FIELD: u16 = 50;
}

/// Types of the properties of a `controller` action.
mod controller {
    pub(super) const MAX_LEN: u16 = 0;
    pub(super) const ID: u16 = 1;
    pub(super) const REASON: u16 = 2;
    pub(super) const USERDATA: u16 = 3;
    pub(super) const PAUSE: u16 = 4;
    pub(super) const METER: u16 = 5;
}

/// The word before each part of a `learn`: its width, and these flags.
mod spec {
    pub(super) const WIDTH: u16 = 0x3ff;
    pub(super) const MATCH: u16 = 0 << 11;
    pub(super) const LOAD: u16 = 1 << 11;
    pub(super) const OUTPUT: u16 = 2 << 11;
    pub(super) const CONSTANT: u16 = 1 << 13;
}

/// A word of flags, given from bit 0 up.
pub(crate) fn pack_flags<const N: usize>(flags: [bool; N]) -> u16 {
    flags.iter().rev().fold(0, |word, &flag| word << 1 | u16::from(flag))
}

/// The low flags of a word, unless a higher one is set.
fn unpack_flags<const N: usize>(word: u16) -> Option<[bool; N]> {
    (word >> N == 0).then(|| std::array::from_fn(|bit| word >> bit & 1 == 1))
}
