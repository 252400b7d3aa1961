//! The action that puts a new header in front of a packet.

/// The argument of `encap(...)`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Encap {
    /// An Ethernet header.
    Ethernet,
    /// A unicast MPLS label.
    Mpls,
    /// A multicast MPLS label.
    MplsMulticast,
    /// A network service header.
    Nsh(Vec<NshProperty>),
}

/// A setting of a new network service header.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum NshProperty {
    /// The metadata type: 1 or 2.
    MetadataType(u8),
    /// A context header, for metadata type 2.
    Context {
        /// Its class.
        class: u16,
        /// Its type.
        kind: u8,
        /// Its value, of 1 to 127 bytes.
        value: Vec<u8>,
    },
}
