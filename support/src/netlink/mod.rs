//! Linux's netlink: links, addresses and routes, and the reading of any reply.

mod reply;
mod route;

pub use reply::{DUMP_ATTEMPTS, Reply};
pub use route::{
    Address, Error, FdbEntry, Link, Neighbour, Netlink, Route, conntrack_size, set_sysctl,
};
