//! Polling managers and port diffing for Open vSwitch agents.
