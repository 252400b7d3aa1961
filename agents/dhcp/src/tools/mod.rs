//! The operator's subcommands.

mod check;
pub(crate) mod metrics;

use std::process::ExitCode;

use agent_runtime::{Args, admin};
use serde::{Deserialize, Serialize};

use crate::{PROGRAM, Settings};

/// The subcommands and their flags. Flatten this into a program's `clap` parser.
#[derive(Debug, clap::Args)]
pub struct Tools {
    #[command(flatten)]
    subcommands: admin::Subcommands<Query>,
}

/// A question for the running agent.
#[derive(Debug, clap::Subcommand, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Query {
    /// List the networks on this host, what runs for each, and why any is failing
    Networks,
}

impl Tools {
    /// Runs the subcommand that was given, or else the agent itself.
    pub fn run(self, args: &Args) -> ExitCode {
        self.subcommands.run(&PROGRAM, args, Settings::read, crate::serve, check::check)
    }
}
