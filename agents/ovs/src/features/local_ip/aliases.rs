//! Addresses that stand for others in the tracker, and that a fragment can safely be given.
//!
//! When the userspace datapath sets an address, it adjusts the UDP checksum of every fragment. In all but the
//! first, those two bytes are payload. Its tracker translates the joined datagram, and makes no such
//! mistake. Nor does a change between two addresses that add the same to a checksum.
//!
//! ```text
//! local IP ◄─ set ─► its alias ◄─ the tracker ─► the fixed address's alias ◄─ set ─► fixed address
//! ```
//!
//! The aliases keep the tracker's records apart from the firewall's. So both can be in the segment's
//! own zone, and count towards its share of the tracker.

use std::net::Ipv4Addr;

/// The first 16 bits of 240.0.0.0/4, which is reserved.
const RESERVED: u16 = 0xf000;
/// The first byte of 127.0.0.0/8, which is on no link.
const LOOPBACK: u8 = 127;

/// Addresses that have the same checksums as a local IP and a fixed address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Aliases {
    pub(super) local: Ipv4Addr,
    pub(super) fixed: Ipv4Addr,
}

impl Aliases {
    pub(super) fn of(local: Ipv4Addr, fixed: Ipv4Addr) -> Self {
        // Both depend on both, so a port that takes a local IP over meets no record of the last.
        let high = RESERVED | (local.to_bits() ^ fixed.to_bits()) as u16;
        Self { local: alias(high, local), fixed: alias(high, fixed) }
    }
}

/// What stands for a server's address in the tracker's notes. It differs from any of [`Aliases`].
pub(super) fn in_notes(fixed: Ipv4Addr) -> Ipv4Addr {
    alias(u16::from_be_bytes([LOOPBACK, fixed.octets()[1]]), fixed)
}

/// The address that begins with `high`, and has the checksum of `address`.
fn alias(high: u16, address: Ipv4Addr) -> Ipv4Addr {
    // A checksum is a sum of 16-bit words, modulo 65,535.
    let low = (address.to_bits() % 0xffff + 0xffff - u32::from(high)) % 0xffff;
    Ipv4Addr::from_bits(u32::from(high) << 16 | low)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn checksum(address: Ipv4Addr) -> u32 {
        let sum = (address.to_bits() >> 16) + (address.to_bits() & 0xffff);
        (sum >> 16) + (sum & 0xffff)
    }

    proptest! {
        #[test]
        fn an_alias_is_reserved_and_has_the_same_checksum(local in 1u32.., fixed in 1u32..) {
            let (local, fixed) = (local.into(), fixed.into());
            let aliases = Aliases::of(local, fixed);
            for (address, alias) in [(local, aliases.local), (fixed, aliases.fixed)] {
                prop_assert!(alias.octets()[0] >= 240);
                prop_assert_eq!(checksum(alias), checksum(address));
            }
            prop_assert!(in_notes(fixed).is_loopback());
            prop_assert_eq!(checksum(in_notes(fixed)), checksum(fixed));
        }
    }

    #[test]
    fn the_next_server_has_other_aliases() {
        let [one, next] = [5, 6].map(|n| Aliases::of([10, 0, 0, 9].into(), [10, 0, 0, n].into()));
        assert!(one.local != next.local && one.fixed != next.fixed);
    }
}
