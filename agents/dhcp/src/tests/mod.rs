//! The whole agent, on a paused clock, between a fake server and a fake host.

mod convergence;
mod dhcp_ports;
mod events;
mod fakes;
mod operator;
mod outages;
mod pacing;
mod reports;
mod syncs;
