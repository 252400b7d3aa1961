#![doc = include_str!("../README.md")]

mod agent;
mod devices;
mod neutron;
mod rpc;
mod serve;
mod settings;
mod state;
#[cfg(test)]
mod tests;

pub use serve::{Error, serve};
pub use settings::{PROGRAM, Settings};
