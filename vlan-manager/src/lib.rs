//! Host-local VLAN allocation for Neutron networks.
