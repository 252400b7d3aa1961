//! Neutron's Open vSwitch agent.

use std::process::ExitCode;

use clap::Parser;
use neutron_agents::cli::OvsAgent;
use neutron_ovs_agent::{PROGRAM, Settings};

fn main() -> ExitCode {
    agent_runtime::run(&PROGRAM, &OvsAgent::parse().args, Settings::read, neutron_ovs_agent::run)
}
