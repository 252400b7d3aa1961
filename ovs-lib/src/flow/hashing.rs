//! The actions that choose a link or a port by a hash of the packet.

use super::{OfPort, Subfield};

/// The fields that a hash reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum HashFields {
    /// The Ethernet source.
    EthSrc = 0,
    /// The Ethernet and IP addresses and the TCP or SCTP ports, alike in both directions.
    SymmetricL4 = 1,
    /// The IP addresses and the TCP or SCTP ports, alike in both directions.
    SymmetricL3L4 = 2,
    /// The same, with UDP ports too.
    SymmetricL3L4Udp = 3,
    /// The IP source.
    IpSrc = 4,
    /// The IP destination.
    IpDst = 5,
    /// The IP addresses, alike in both directions.
    SymmetricL3 = 6,
}

/// How a [`Multipath`] turns a hash into a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum MultipathAlgorithm {
    /// The remainder of a division.
    Modulo = 0,
    /// Equal ranges of hashes.
    HashThreshold = 1,
    /// The highest random weight.
    HighestRandomWeight = 2,
    /// Hashing again until the result is a link.
    IterativeHash = 3,
}

/// How a [`Bundle`] chooses among its live ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum BundleAlgorithm {
    /// The first.
    ActiveBackup = 0,
    /// The highest random weight.
    HighestRandomWeight = 1,
}

// Each table has every value with its name in `ovs-ofctl`, in the order of their numbers.

impl HashFields {
    pub(crate) const NAMES: [(Self, &str); 7] = [
        (Self::EthSrc, "eth_src"),
        (Self::SymmetricL4, "symmetric_l4"),
        (Self::SymmetricL3L4, "symmetric_l3l4"),
        (Self::SymmetricL3L4Udp, "symmetric_l3l4+udp"),
        (Self::IpSrc, "nw_src"),
        (Self::IpDst, "nw_dst"),
        (Self::SymmetricL3, "symmetric_l3"),
    ];
}

impl MultipathAlgorithm {
    pub(crate) const NAMES: [(Self, &str); 4] = [
        (Self::Modulo, "modulo_n"),
        (Self::HashThreshold, "hash_threshold"),
        (Self::HighestRandomWeight, "hrw"),
        (Self::IterativeHash, "iter_hash"),
    ];
}

impl BundleAlgorithm {
    pub(crate) const NAMES: [(Self, &str); 2] =
        [(Self::ActiveBackup, "active_backup"), (Self::HighestRandomWeight, "hrw")];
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
