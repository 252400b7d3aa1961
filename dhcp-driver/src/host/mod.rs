//! What a server stands on: a namespace's devices, and their ports on the switch.

mod checksum;
mod guard;
mod manager;
mod netfilter;
mod spec;
mod switch;
mod wiring;

pub use manager::DeviceManager;
pub(crate) use spec::{Device, METADATA_V4, METADATA_V6, NamespaceSpec};
pub(crate) use switch::Switch;
pub(crate) use wiring::{FoundDevices, Wiring, has_ipv6, set_sysctls};
