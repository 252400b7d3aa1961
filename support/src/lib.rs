#![doc = include_str!("../README.md")]

mod backoff;
mod mac;
mod parse;
#[cfg(feature = "tls")]
pub mod tls;
mod tunnel;

pub use backoff::Backoff;
pub use mac::MacAddr;
pub use parse::ParseError;
pub use tunnel::TunnelType;
