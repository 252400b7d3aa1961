//! Neutron's Open vSwitch and DHCP agents.
