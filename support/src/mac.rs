//! Ethernet addresses.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::parse::{ParseError, serde_as_text};

/// An Ethernet address. It prints in lower case, with colons.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MacAddr([u8; 6]);

impl MacAddr {
    /// `00:00:00:00:00:00`.
    pub const ZERO: Self = Self([0; 6]);
    /// `ff:ff:ff:ff:ff:ff`.
    pub const BROADCAST: Self = Self([0xff; 6]);
    /// The group bit alone, which is set in every broadcast and multicast address.
    pub const GROUP_BIT: Self = Self([1, 0, 0, 0, 0, 0]);

    /// The address with these bytes, in wire order.
    pub const fn new(octets: [u8; 6]) -> Self {
        Self(octets)
    }

    /// The address's bytes, in wire order.
    pub const fn octets(self) -> [u8; 6] {
        self.0
    }

    /// The address as a 48-bit number.
    pub const fn to_u64(self) -> u64 {
        let [a, b, c, d, e, f] = self.0;
        u64::from_be_bytes([0, 0, a, b, c, d, e, f])
    }

    /// Whether this is a broadcast or multicast address.
    pub const fn is_multicast(self) -> bool {
        self.0[0] & 1 == 1
    }

    /// The link-local address that an interface derives from this one (RFC 4291, appendix A).
    pub fn link_local(self) -> Ipv6Addr {
        let [a, b, c, d, e, f] = self.0;
        let interface = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
        Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(interface))
    }
}

/// Takes six, three or two groups of hex digits between `:`, `-` or `.`, or twelve bare digits.
impl FromStr for MacAddr {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let invalid = || ParseError::new(text, "a MAC address");
        let groups: Vec<&str> = text.splitn(7, [':', '-', '.']).collect();
        let (shortest, width) = match groups.len() {
            6 => (1, 2),
            3 => (1, 4),
            2 => (5, 6),
            1 => (12, 12),
            _ => return Err(invalid()),
        };
        let mut bits = 0u64;
        for group in groups {
            let hex = group.bytes().all(|byte| byte.is_ascii_hexdigit());
            if !hex || !(shortest..=width).contains(&group.len()) {
                return Err(invalid());
            }
            bits = bits << (4 * width) | u64::from_str_radix(group, 16).map_err(|_| invalid())?;
        }
        let [_, _, octets @ ..] = bits.to_be_bytes();
        Ok(Self(octets))
    }
}

impl fmt::Display for MacAddr {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl fmt::Debug for MacAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

serde_as_text!(MacAddr);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_one_address() {
        for text in [
            "FA:16:3E:00:0A:01",
            "fa-16-3e-0-a-1",
            "fa16.3e00.0a01",
            "fa163e:000a01",
            "fa163e000a01",
        ] {
            let mac: MacAddr = text.parse().unwrap();
            assert_eq!(serde_json::to_value(mac).unwrap(), "fa:16:3e:00:0a:01");
        }
    }

    #[test]
    fn malformed_text_is_refused() {
        for text in
            ["", "fa:16:3e:00:0a", "fa:16:3e:00:0a:+1", "fa:16:3e:00:0a:01\n", "1:2:3:4:5:6:7"]
        {
            assert!(text.parse::<MacAddr>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn link_local_flips_the_universal_bit() {
        let mac: MacAddr = "fa:16:3e:01:02:03".parse().unwrap();
        assert_eq!(mac.link_local().to_string(), "fe80::f816:3eff:fe01:203");
    }
}
