//! Neutron's clean-up of Open vSwitch.

use std::process::ExitCode;

use clap::Parser;
use neutron_agents::cli::OvsCleanup;
use neutron_ovs_agent::cleanup::{self, PROGRAM, Settings};

fn main() -> ExitCode {
    let cli = OvsCleanup::parse();
    agent_runtime::run(&PROGRAM, &cli.args, Settings::read, async |mut settings, _| {
        settings.all_ports = cli.all_ports || settings.all_ports && !cli.only_vifs;
        cleanup::run(settings).await
    })
}
