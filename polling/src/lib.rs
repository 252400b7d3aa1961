#![doc = include_str!("../README.md")]

mod diff;
mod manager;
mod scan;

pub use diff::{Change, PortDiff, PortTracker};
pub use manager::{AlwaysPoll, MonitorPolling, PollingManager, Reason};
pub use ovs_lib::ovsdb::{self, Vif};
pub use scan::Scan;
