//! The operator's subcommands.

mod check;

use std::process::ExitCode;

use agent_runtime::{Args, Config, admin};

use crate::operator::Query;
use crate::{Driver, PROGRAM, Settings};

/// The subcommands and their flags. Flatten this into a program's `clap` parser.
#[derive(Debug, clap::Args)]
pub struct Tools {
    #[command(flatten)]
    subcommands: admin::Subcommands<Query>,
}

impl Tools {
    /// Runs the subcommand that was given, or else the agent itself.
    pub fn run(self, args: &Args) -> ExitCode {
        self.run_with_drivers(args, &[])
    }

    /// As [`run`](Self::run), with more drivers for the `dhcp_driver` option to choose from.
    pub fn run_with_drivers(self, args: &Args, drivers: &[Driver]) -> ExitCode {
        let settings = |config: &Config| Settings::read_with_drivers(config, drivers);
        self.subcommands.run(&PROGRAM, args, settings, crate::serve, check::check)
    }
}
