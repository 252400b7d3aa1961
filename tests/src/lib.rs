//! A real Neutron cloud in namespaces, and the tests that run in it.
//!
//! Everything here blocks, and panics with the cause when the lab itself fails. A test that
//! panics keeps its logs and prints where they are. `docs/maintainers/testing.md` is the guide.

mod cloud;
mod datapath;
pub mod dhcp;
mod flow_watch;
mod guest;
mod ini;
mod machine;
mod metadata;
mod namespace;
mod node;
mod offload;
mod packages;
mod paths;
mod probe;
mod proxy;
mod scratch;
mod stream;
mod switch;
mod systemd;
mod wait;
pub mod wire;

pub use cloud::{Agent, Cloud, Cluster, Controller, Host, Instance, Network, Nova, Vm, id};
pub use datapath::Datapath;
pub use flow_watch::{FlowWatch, is_learned};
pub use guest::{Guest, Lease};
pub use ini::Ini;
pub use machine::{is_emulated, run_on_kernel};
pub use metadata::MetadataService;
pub use namespace::{Netns, Shell, quote};
pub use nix::sys::signal::Signal;
pub use node::{Node, inside_node};
pub use offload::Offloads;
pub use packages::{guide_commands, packages};
pub use paths::{binary, venv};
pub use probe::{Connection, Probe};
pub use proxy::{Direction, Proxy};
pub use stream::{Stream, Tally};
pub use switch::Switch;
pub use systemd::NotifySocket;
pub use wait::{
    Outcome, PATIENCE, eventually, once_free, poll, settled, stretched, throughout, within,
};
