//! A real Neutron cloud in namespaces, and the tests that run in it.
