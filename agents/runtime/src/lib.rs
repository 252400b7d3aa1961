//! Configuration, logging and signals for Neutron agents.
