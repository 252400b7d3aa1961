#![doc = include_str!("../README.md")]

mod backoff;
pub mod bpf;
#[cfg(feature = "process")]
pub mod daemon;
mod gather;
mod mac;
#[cfg(feature = "netlink")]
pub mod netlink;
mod parse;
#[cfg(feature = "process")]
pub mod process;
#[cfg(feature = "tls")]
pub mod tls;
mod tunnel;

pub use backoff::Backoff;
pub use gather::Gather;
pub use mac::MacAddr;
pub use parse::ParseError;
pub use tunnel::TunnelType;
