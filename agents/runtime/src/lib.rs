#![doc = include_str!("../README.md")]

mod args;
mod broker;
mod capability;
mod config;
mod daemon;
mod logging;
mod ovsdb;
mod shared;

pub use args::Args;
pub use broker::broker_settings;
pub use capability::{Capability, CapabilityError};
#[doc(hidden)]
pub use config::ViaFromStr;
pub use config::{Config, ConfigError, Declaration, Options, Program, Secret, Unsupported, Value};
pub use daemon::{Causes, Daemon, Watchdog, run};
pub use ovsdb::{OvsdbOptions, ovsdb_settings};
pub use shared::{CommonOptions, Hostname};
