//! A segment, and what it has on this host.

use std::collections::BTreeSet;
use std::fmt;

use neutron_types::{LocalVlan, NetworkId, NetworkType, PortId, SegmentationId};

/// What a local VLAN stands for. A network with several segments on a host has a VLAN for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentKey {
    /// The network.
    pub network: NetworkId,
    /// The provider VLAN or tunnel key. Flat and local segments have none.
    pub segmentation_id: Option<SegmentationId>,
}

impl fmt::Display for SegmentKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "network {}", self.network)?;
        self.segmentation_id.map_or(Ok(()), |id| write!(f, " (segmentation id {id})"))
    }
}

/// One segment of a network.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// The network.
    pub network: NetworkId,
    /// How the segment is carried between hosts.
    pub network_type: NetworkType,
    /// The physical network of a flat or VLAN segment.
    pub physical_network: Option<String>,
    /// The provider VLAN or tunnel key.
    pub segmentation_id: Option<SegmentationId>,
}

impl Segment {
    /// The segment with these attributes.
    pub fn new(
        network: NetworkId,
        network_type: NetworkType,
        physical_network: Option<String>,
        segmentation_id: Option<SegmentationId>,
    ) -> Self {
        Self { network, network_type, physical_network, segmentation_id }
    }

    /// The key of its mapping.
    pub fn key(&self) -> SegmentKey {
        SegmentKey { network: self.network, segmentation_id: self.segmentation_id }
    }
}

/// The OpenFlow port number of a tunnel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TunnelPort(pub u32);

/// A segment's local VLAN, and the ports that use it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LocalVlanMapping {
    /// The tag on the integration bridge.
    pub vlan: LocalVlan,
    /// The network, its type, its physical network and its segmentation id.
    pub segment: Segment,
    /// The segment's ports on this host.
    pub vif_ports: BTreeSet<PortId>,
    /// The tunnels to other hosts that have the segment.
    pub tunnel_ports: BTreeSet<TunnelPort>,
}
