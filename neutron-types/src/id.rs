//! One type for each kind of Neutron id, so that they cannot be mixed up.

use std::str::FromStr;

use uuid::Uuid;

use crate::ParseError;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(derive_more::Debug, derive_more::Display, serde::Serialize, serde::Deserialize)]
        #[debug("{_0}")]
        #[serde(transparent)]
        pub struct $name(Uuid);

        impl $name {
            /// The id with these 128 bits.
            pub const fn from_u128(bits: u128) -> Self {
                Self(Uuid::from_u128(bits))
            }

            /// The id's 128 bits.
            pub const fn as_u128(self) -> u128 {
                self.0.as_u128()
            }

            /// The first `len` characters of the id, as used in device and chain names.
            pub fn prefix(self, len: usize) -> String {
                let mut text = self.to_string();
                text.truncate(len);
                text
            }
        }

        impl FromStr for $name {
            type Err = ParseError;

            fn from_str(text: &str) -> Result<Self, ParseError> {
                parse_hyphenated(text).map(Self)
            }
        }
    )*};
}

ids! {
    /// The id of a port.
    PortId,
    /// The id of a network.
    NetworkId,
    /// The id of a subnet.
    SubnetId,
    /// The id of a network segment. Its VLAN or tunnel key is a [`SegmentationId`](crate::SegmentationId).
    SegmentId,
    /// The id of a router.
    RouterId,
    /// The id of a security group.
    SecurityGroupId,
    /// The id of a security group rule.
    RuleId,
    /// The id of an address group.
    AddressGroupId,
    /// The id of a QoS policy.
    QosPolicyId,
    /// The id of a trunk.
    TrunkId,
    /// The id of a packet log.
    LogId,
    /// The id of a local IP.
    LocalIpId,
}

/// Neutron writes ids with hyphens. Other spellings of a UUID name nothing there.
fn parse_hyphenated(text: &str) -> Result<Uuid, ParseError> {
    text.parse::<uuid::fmt::Hyphenated>()
        .map(Uuid::from)
        .map_err(|_| ParseError::new(text, "a UUID"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hyphenated_form_is_an_id() {
        let text = "5c1e8a52-7f0b-4d7e-9a55-0c6f3f1f2a10";
        assert_eq!(text.parse::<PortId>().unwrap().to_string(), text);
        for other in [&text.replace('-', ""), &format!("{{{text}}}"), "", "../x"] {
            assert!(other.parse::<PortId>().is_err(), "{other}");
        }
    }
}
