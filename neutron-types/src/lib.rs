#![doc = include_str!("../README.md")]

mod id;
mod segment;

pub use id::{
    AddressGroupId, LocalIpId, LogId, NetworkId, PortId, QosPolicyId, RouterId, RuleId,
    SecurityGroupId, SegmentId, SubnetId, TrunkId,
};
pub use net_support::{MacAddr, ParseError, TunnelType};
pub use segment::{LocalVlan, NetworkType, SegmentationId};
