//! Neutron's DHCP agent.

use std::process::ExitCode;

use clap::Parser;
use neutron_agents::cli::DhcpAgent;
use neutron_dhcp_agent::{PROGRAM, Settings, serve};

fn main() -> ExitCode {
    agent_runtime::run(&PROGRAM, &DhcpAgent::parse().args, Settings::read, serve)
}
