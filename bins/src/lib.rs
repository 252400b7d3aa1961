//! The programs' command lines, from which their manuals and shell completions are also made.
//!
//! This library serves the programs alone. To build on an agent, use `neutron-ovs-agent` or
//! `neutron-dhcp-agent`.

#[doc(hidden)]
pub mod cli;
