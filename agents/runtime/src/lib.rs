#![doc = include_str!("../README.md")]

pub mod admin;
mod args;
mod broker;
mod capability;
mod common;
mod config;
mod daemon;
mod display;
mod heap;
mod logging;
mod ovsdb;
mod periodic;
mod process;
mod program;
pub mod saved;

pub use args::Args;
pub use broker::broker_settings;
pub use capability::{Capability, CapabilityError};
pub use common::{CommonOptions, ComparisonInterval, Hostname};
#[doc(hidden)]
pub use config::ViaFromStr;
pub use config::{Config, ConfigError, Declaration, Options, Program, Secret, Unsupported, Value};
pub use daemon::{Daemon, Shutdown, Watchdog, run};
pub use display::{Causes, OneLine};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use logging::fuzzing;
pub use logging::{SideLog, SideLogSettings};
pub use ovsdb::{OvsdbOptions, OvsdbSettings};
pub use periodic::Periodic;
