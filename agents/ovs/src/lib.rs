//! The Neutron Open vSwitch agent, as a library.
