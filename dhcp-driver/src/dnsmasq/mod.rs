//! One dnsmasq: its files, its command line and its leases.

mod arguments;
mod client;
mod config;
mod enrolment;
pub(crate) mod file;
#[cfg(fuzzing)]
pub mod fuzzing;
mod history;
mod hosts;
mod instance;
mod leases;
mod log;
mod offers;
mod options;
mod plan;
mod provenance;
mod seal;
mod succession;
mod tables;
#[cfg(test)]
mod tests;
mod text;

pub(crate) use enrolment::Enrolment;
pub(crate) use instance::{Instance, Running};
pub(crate) use offers::Offers;
pub(crate) use plan::DnsmasqPlan;
pub(crate) use seal::Seal;
