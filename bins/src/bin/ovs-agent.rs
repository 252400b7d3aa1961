//! Neutron's Open vSwitch agent.

use std::process::ExitCode;

use clap::Parser;
use neutron_agents::cli::OvsAgent;
use neutron_ovs_agent::{PROGRAM, Settings};

fn main() -> ExitCode {
    let OvsAgent { args, tools } = OvsAgent::parse();
    tools.run(&PROGRAM, &args, Settings::read)
}
