#![doc = include_str!("../README.md")]

mod manager;
mod mapping;
mod pool;

pub use manager::{Attached, Error, VlanManager};
pub use mapping::{LocalVlanMapping, Segment, SegmentKey, TunnelPort};
pub use neutron_types::{LocalVlan, NetworkId, NetworkType, PortId, SegmentationId, TunnelType};
