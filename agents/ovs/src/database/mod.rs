//! What the switch's database says, and the edits that make it right. Pure.

pub(crate) mod bridges;
mod link_ports;
pub(crate) mod seal;
pub(crate) mod shaping;
mod tables;
mod topology;

pub(crate) use self::link_ports::LinkPorts;
pub(crate) use self::topology::{
    Ends, Peer, Topology, ancillary_bridges, bridge_row, release, tunnel_ports,
};
