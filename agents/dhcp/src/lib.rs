//! The Neutron DHCP agent, as a library.
