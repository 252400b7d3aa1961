//! The parts of the host that a server stands on: files, a namespace and its devices.

mod checksum;
pub(crate) mod files;
mod layout;
mod netns;
mod switch;
mod wiring;

pub(crate) use layout::{Device, Layout};
pub(crate) use netns::{Namespace, NamespaceId, aside};
pub(crate) use switch::Switch;
pub(crate) use wiring::{Survey, Wiring, set_sysctls};
