//! Trunks, which carry several ports over one interface.

use neutron_types::{PortId, SegmentationId, TrunkId};
use serde::{Deserialize, Serialize};

use super::children;

/// A trunk.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trunk {
    /// Its id.
    pub id: TrunkId,
    /// Its parent port, whose traffic is untagged.
    pub port_id: PortId,
    /// Its status.
    pub status: TrunkStatus,
    /// Its tagged ports.
    pub sub_ports: Vec<SubPort>,
}

/// What the server believes of a trunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum TrunkStatus {
    /// All of its ports are wired.
    Active,
    /// It is being wired.
    Build,
    /// Some subports could not be wired.
    Degraded,
    /// It is not wired.
    Down,
    /// It could not be wired.
    Error,
}

/// A port that a trunk carries under a tag.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SubPort {
    /// The port.
    pub port_id: PortId,
    /// The trunk.
    pub trunk_id: TrunkId,
    /// The kind of tag: `vlan`.
    pub segmentation_type: String,
    /// The tag that the guest uses.
    pub segmentation_id: SegmentationId,
}

#[derive(Deserialize)]
pub(super) struct TrunkFields {
    id: TrunkId,
    port_id: PortId,
    status: TrunkStatus,
    #[serde(default, deserialize_with = "children")]
    sub_ports: Vec<SubPort>,
}

impl From<TrunkFields> for Trunk {
    fn from(TrunkFields { id, port_id, status, sub_ports }: TrunkFields) -> Self {
        Self { id, port_id, status, sub_ports }
    }
}
