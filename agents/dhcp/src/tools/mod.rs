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
    #[command(subcommand)]
    command: Option<Command>,

    /// Print a subcommand's answer as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Say whether the running agent is ready. Exits 0 if so, 1 if not, and 3 if it is not running
    Status,
    /// List the networks on this host, what runs for each, and why any is failing
    Networks,
    /// Say what starting the agent would change, and change nothing. Exits 0 if it is safe to start
    Check,
}

/// A question for the running agent.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Query {
    Networks,
}

impl Tools {
    /// Runs the subcommand that was given, or else the agent itself.
    pub fn run(self, args: &Args) -> ExitCode {
        match self.command {
            None => agent_runtime::run(&PROGRAM, args, Settings::read, crate::serve),
            Some(Command::Status) => admin::status(&PROGRAM, args, self.json),
            Some(Command::Networks) => admin::ask(&PROGRAM, args, Query::Networks, self.json),
            Some(Command::Check) => {
                admin::dry_run(&PROGRAM, args, self.json, Settings::read, check::check)
            }
        }
    }
}
