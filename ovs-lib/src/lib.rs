//! Native OVSDB and OpenFlow clients for Open vSwitch.

pub mod flow;
pub mod openflow;
