//! Neutron's DHCP agent.

use std::process::ExitCode;

use clap::Parser;
use neutron_agents::cli::DhcpAgent;

fn main() -> ExitCode {
    let DhcpAgent { args, tools } = DhcpAgent::parse();
    tools.run(&args)
}
