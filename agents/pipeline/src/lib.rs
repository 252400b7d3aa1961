//! Pure functions from a host's state to its flows and iptables rules.
