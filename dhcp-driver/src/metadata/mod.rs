//! The metadata proxy: a haproxy that tells the metadata agent who is asking.

pub(crate) mod config;
mod proxy;
mod spec;

pub(crate) use proxy::{Proxies, Running};
pub(crate) use spec::Proxy;
