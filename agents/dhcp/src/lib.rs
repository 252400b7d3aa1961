#![doc = include_str!("../README.md")]

mod agent;
mod devices;
mod driver;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod health;
mod metrics;
mod neutron;
mod operator;
mod ports;
mod rpc;
mod saved;
mod serve;
mod settings;
mod state;
mod switch;
#[cfg(test)]
mod tests;
mod tools;

pub use driver::Driver;
pub use serve::{Error, serve};
pub use settings::{PROGRAM, Settings};
pub use tools::Tools;
