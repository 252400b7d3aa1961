//! The DHCP driver against real Open vSwitch, dnsmasq and haproxy, with no Neutron.

mod adoption;
mod client;
mod devices;
mod fixture;
mod impostors;
mod leases;
mod metadata;
mod repair;
mod serving;
mod supervision;
mod tenants;
