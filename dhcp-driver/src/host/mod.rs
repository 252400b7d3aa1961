//! The parts of the host that a server stands on: files, a namespace and its devices.

mod checksum;
pub(crate) mod files;
mod manager;
mod netns;
mod spec;
mod switch;
mod wiring;

pub use manager::DeviceManager;
pub use netns::Namespace;
pub(crate) use netns::{NamespaceId, on_own_thread};
pub(crate) use spec::{Device, NamespaceSpec};
pub(crate) use switch::Switch;
pub(crate) use wiring::{FoundDevices, Wiring, has_ipv6, set_sysctls};
