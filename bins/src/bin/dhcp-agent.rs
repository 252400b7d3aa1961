//! Neutron's DHCP agent.

use std::process::ExitCode;

use clap::Parser;
use neutron_dhcp_agent::{PROGRAM, Settings, serve};

/// Serves DHCP, DNS and metadata for the Neutron networks that are scheduled to this host.
#[derive(Parser)]
#[command(name = "dhcp-agent", version)]
struct Cli {
    #[command(flatten)]
    args: agent_runtime::Args,
}

fn main() -> ExitCode {
    agent_runtime::run(&PROGRAM, &Cli::parse().args, Settings::read, serve)
}
