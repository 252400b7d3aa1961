//! Serves Neutron networks with dnsmasq in network namespaces.
