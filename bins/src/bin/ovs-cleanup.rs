//! Neutron's clean-up of Open vSwitch.

use std::process::ExitCode;

use clap::Parser;
use neutron_ovs_agent::cleanup::{self, PROGRAM, Settings};

/// Removes Neutron's VIFs from the integration bridge, and deletes their veth devices.
///
/// A VIF with `skip_cleanup` in its `external_ids` stays.
#[derive(Parser)]
#[command(name = "ovs-cleanup", version)]
struct Cli {
    #[command(flatten)]
    args: agent_runtime::Args,

    /// Remove every port of every bridge, uplinks included
    #[arg(long = "ovs_all_ports", overrides_with = "only_vifs")]
    all_ports: bool,

    /// Remove only VIFs, whatever the files say
    #[arg(long = "noovs_all_ports")]
    only_vifs: bool,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    agent_runtime::run(&PROGRAM, &cli.args, Settings::read, async |mut settings, _| {
        settings.all_ports = cli.all_ports || settings.all_ports && !cli.only_vifs;
        cleanup::run(settings).await
    })
}
