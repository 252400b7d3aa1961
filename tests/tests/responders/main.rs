//! The `dhcp` and `dns_forwarder` extensions, with stock clients and no DHCP agent.

mod dhclient;
mod dnsmasq;
mod fixture;
mod guests;
mod leases;
mod metadata;
mod names;
mod resolver;
mod upstream;
