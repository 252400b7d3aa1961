//! A client for the control socket of `ovs-vswitchd`, which `ovs-appctl` uses.
//!
//! ```no_run
//! use ovs_lib::control::Control;
//!
//! # async fn example() -> Result<(), ovs_lib::control::Error> {
//! let control = Control::new("/run/openvswitch");
//! println!("{}", control.call("version", &[]).await?);
//! for entry in control.multicast_entries("br-int").await? {
//!     println!("port {} on VLAN {}: {:?}", entry.port, entry.vlan, entry.interest);
//! }
//! # Ok(())
//! # }
//! ```

mod client;
mod conntrack;
mod error;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod learning;
mod multicast;
mod trace;

pub use client::Control;
pub use conntrack::{Conntrack, ZoneLimit, ZoneLimits};
pub use error::Error;
pub use learning::MacEntry;
pub use multicast::{Interest, MulticastEntry};
pub use trace::{Trace, TracePass, TraceStep};
