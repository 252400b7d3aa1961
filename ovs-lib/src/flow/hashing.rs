//! The actions that choose a link or a port by a hash of the packet.

use strum::{Display, EnumString, FromRepr};

use super::{OfPort, Subfield};

/// The fields that a hash reads.
///
/// It prints and parses as its name in `ovs-ofctl`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, FromRepr,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum HashFields {
    /// The Ethernet source.
    EthSrc = 0,
    /// The Ethernet and IP addresses and the TCP or SCTP ports, alike in both directions.
    SymmetricL4 = 1,
    /// The IP addresses and the TCP or SCTP ports, alike in both directions.
    #[strum(serialize = "symmetric_l3l4")]
    SymmetricL3L4 = 2,
    /// The same, with UDP ports too.
    #[strum(serialize = "symmetric_l3l4+udp")]
    SymmetricL3L4Udp = 3,
    /// The IP source.
    #[strum(serialize = "nw_src")]
    IpSrc = 4,
    /// The IP destination.
    #[strum(serialize = "nw_dst")]
    IpDst = 5,
    /// The IP addresses, alike in both directions.
    SymmetricL3 = 6,
}

/// How a [`Multipath`] turns a hash into a link.
///
/// It prints and parses as its name in `ovs-ofctl`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, FromRepr,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum MultipathAlgorithm {
    /// The remainder of a division.
    #[strum(serialize = "modulo_n")]
    Modulo = 0,
    /// Equal ranges of hashes.
    HashThreshold = 1,
    /// The highest random weight.
    #[strum(serialize = "hrw")]
    HighestRandomWeight = 2,
    /// Hashing again until the result is a link.
    #[strum(serialize = "iter_hash")]
    IterativeHash = 3,
}

/// How a [`Bundle`] chooses among its live ports.
///
/// It prints and parses as its name in `ovs-ofctl`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, FromRepr,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum BundleAlgorithm {
    /// The first.
    ActiveBackup = 0,
    /// The highest random weight.
    #[strum(serialize = "hrw")]
    HighestRandomWeight = 1,
}

/// The arguments of `multipath(...)`, which writes the number of a link to some bits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Multipath {
    /// What is hashed.
    pub fields: HashFields,
    /// The hash's seed.
    pub basis: u16,
    /// How the hash becomes a link.
    pub algorithm: MultipathAlgorithm,
    /// The highest link. Links are counted from 0.
    pub max_link: u16,
    /// The algorithm's argument.
    pub argument: u32,
    /// Where the link is written.
    pub dst: Subfield,
}

/// The arguments of `bundle(...)` and `bundle_load(...)`, which choose one of some live ports.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bundle {
    /// What is hashed.
    pub fields: HashFields,
    /// The hash's seed.
    pub basis: u16,
    /// How a port is chosen.
    pub algorithm: BundleAlgorithm,
    /// Where the port is written, or `None` to output to it.
    pub dst: Option<Subfield>,
    /// The ports.
    pub members: Vec<OfPort>,
}
