//! Networks and their segments.

use neutron_types::{NetworkId, NetworkType, QosPolicyId, SegmentId, SegmentationId};
use serde::{Deserialize, Serialize};

use super::children;

/// A network.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Network {
    /// Its id.
    pub id: NetworkId,
    /// A number that grows as it changes.
    pub revision: u64,
    /// Its MTU.
    pub mtu: Option<u32>,
    /// The DNS domain of its ports, or nothing.
    pub dns_domain: String,
    /// Its segments, sorted by id.
    pub segments: Vec<Segment>,
    /// The QoS policy of those of its ports that have none of their own.
    pub qos_policy_id: Option<QosPolicyId>,
}

impl Network {
    /// A network with no segments.
    pub fn new(id: NetworkId) -> Self {
        Self {
            id,
            revision: 0,
            mtu: None,
            dns_domain: String::new(),
            segments: Vec::new(),
            qos_policy_id: None,
        }
    }
}

/// One way in which a network is carried between hosts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Segment {
    /// Its id.
    pub id: SegmentId,
    /// Its type.
    pub network_type: NetworkType,
    /// For a flat or VLAN segment, the physical network.
    pub physical_network: Option<String>,
    /// Its VLAN, VNI or GRE key.
    pub segmentation_id: Option<SegmentationId>,
}

impl Segment {
    /// A segment with neither a physical network nor a segmentation id.
    pub fn new(id: SegmentId, network_type: NetworkType) -> Self {
        Self { id, network_type, physical_network: None, segmentation_id: None }
    }
}

#[derive(Deserialize)]
pub(super) struct NetworkFields {
    id: NetworkId,
    revision_number: Option<u64>,
    mtu: Option<u32>,
    dns_domain: Option<String>,
    #[serde(default, deserialize_with = "children")]
    segments: Vec<Segment>,
    qos_policy_id: Option<QosPolicyId>,
}

impl From<NetworkFields> for Network {
    fn from(mut fields: NetworkFields) -> Self {
        fields.segments.sort_unstable_by_key(|segment| segment.id);
        Self {
            id: fields.id,
            revision: fields.revision_number.unwrap_or_default(),
            mtu: fields.mtu,
            dns_domain: fields.dns_domain.unwrap_or_default(),
            segments: fields.segments,
            qos_policy_id: fields.qos_policy_id,
        }
    }
}
