//! The `dhcp` and `dns_forwarder` extensions, with stock clients and no DHCP agent.

// The driver's tests use more of it.
#[allow(dead_code)]
#[path = "../dhcp_driver/client.rs"]
mod client;
mod dnsmasq;
mod fixture;
mod guests;
mod leases;
mod metadata;
mod names;
mod resolver;
mod upstream;
