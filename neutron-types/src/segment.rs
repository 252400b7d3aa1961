//! How a network is carried between hosts, and inside one.

use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::TunnelType;

/// The VLAN that stands for one network segment inside one host: 1 to 4094.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
pub struct LocalVlan(u16);

impl LocalVlan {
    /// The lowest local VLAN.
    pub const MIN: Self = Self(1);
    /// The highest local VLAN.
    pub const MAX: Self = Self(4094);
    /// The tag of the dead VLAN, where ports that must carry nothing are parked.
    pub const DEAD_TAG: u16 = 4095;

    /// The local VLAN with this tag, if the tag is in range.
    pub const fn new(tag: u16) -> Option<Self> {
        if tag >= Self::MIN.0 && tag <= Self::MAX.0 { Some(Self(tag)) } else { None }
    }

    /// The 802.1Q tag.
    pub const fn get(self) -> u16 {
        self.0
    }
}

/// What tells a segment apart on the wire: its provider VLAN, VNI or GRE key.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[serde(transparent)]
pub struct SegmentationId(pub u32);

/// The type of a network segment.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
#[display("{}", self.as_str())]
#[non_exhaustive]
pub enum NetworkType {
    /// Never leaves the host.
    Local,
    /// Untagged on a physical network.
    Flat,
    /// Tagged on a physical network.
    Vlan,
    /// An overlay.
    Tunnel(TunnelType),
    /// A type of some other ML2 driver.
    Other(Box<str>),
}

impl NetworkType {
    /// Neutron's name for it.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Local => "local",
            Self::Flat => "flat",
            Self::Vlan => "vlan",
            Self::Tunnel(kind) => kind.as_str(),
            Self::Other(name) => name,
        }
    }
}

impl From<&str> for NetworkType {
    fn from(text: &str) -> Self {
        match text {
            "local" => Self::Local,
            "flat" => Self::Flat,
            "vlan" => Self::Vlan,
            _ => text.parse().map_or_else(|_| Self::Other(text.into()), Self::Tunnel),
        }
    }
}

impl FromStr for NetworkType {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(text.into())
    }
}

impl Serialize for NetworkType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for NetworkType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|text| text.as_str().into())
    }
}
