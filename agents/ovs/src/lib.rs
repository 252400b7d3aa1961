//! The Neutron Open vSwitch agent, as a library.
//!
//! A daemon is this crate's [`PROGRAM`], [`Settings`] and [`run`], put together by
//! [`agent_runtime::run`]:
//!
//! ```no_run
//! use neutron_ovs_agent::{PROGRAM, Settings};
//!
//! let args = agent_runtime::Args::default().config_file("/etc/neutron/neutron.conf");
//! let exit_code = agent_runtime::run(&PROGRAM, &args, Settings::read, neutron_ovs_agent::run);
//! ```

mod agent;
pub mod cleanup;
mod config;
mod database;
mod error;
mod explain;
pub mod extension;
mod features;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod host;
// For the lab's tests of the driver.
#[doc(hidden)]
pub mod hybrid;
mod operator;
mod reconciler;
mod refusals;
mod server;
mod shares;
#[cfg(test)]
mod simulation;
mod switch;
mod tools;
mod uplinks;

pub use agent::run;
pub use config::{OPTIONS, PROGRAM, Settings};
pub use error::Error;
pub use tools::Tools;

/// The project's README, so that its example is compiled.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
