//! Neutron's Open vSwitch agent.

use std::process::ExitCode;

use clap::Parser;
use neutron_ovs_agent::{PROGRAM, Settings};

/// Wires Neutron's ports on this host's Open vSwitch.
#[derive(Parser)]
#[command(name = "ovs-agent", version)]
struct Cli {
    #[command(flatten)]
    args: agent_runtime::Args,
}

fn main() -> ExitCode {
    agent_runtime::run(&PROGRAM, &Cli::parse().args, Settings::read, neutron_ovs_agent::run)
}
