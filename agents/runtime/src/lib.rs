#![doc = include_str!("../README.md")]

pub mod admin;
mod args;
mod broker;
mod capability;
mod config;
mod daemon;
mod logging;
mod ovsdb;
mod periodic;
mod shared;

pub use args::Args;
pub use broker::broker_settings;
pub use capability::{Capability, CapabilityError};
#[doc(hidden)]
pub use config::ViaFromStr;
pub use config::{Config, ConfigError, Declaration, Options, Program, Secret, Unsupported, Value};
pub use daemon::{Causes, Daemon, Shutdown, Watchdog, run};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use logging::fuzzing;
pub use ovsdb::{OvsdbOptions, OvsdbSettings};
pub use periodic::Periodic;
pub use shared::{CommonOptions, ComparisonInterval, Hostname};
