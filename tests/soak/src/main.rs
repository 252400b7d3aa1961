//! Runs the agents on three lab hosts under seeded churn and faults, and judges them from outside.
//!
//! `plan` decides what happens and `oracle` what may pass, both from the `model` alone. `tenant`
//! and `fault` carry the plan out on a `site`, `traffic` keeps packets moving meanwhile, and each
//! module of `invariant` checks one promise. `run` puts them in order.

mod clock;
mod fault;
mod invariant;
mod journal;
mod model;
mod oracle;
mod plan;
mod run;
mod site;
mod tenant;
mod traffic;

use std::io::{self, Write};
use std::panic;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

use crate::invariant::Violation;
use crate::plan::{Pace, Planner};
use crate::run::Length;
use crate::site::Firewall;

/// Runs three lab hosts under seeded churn and faults. Exits with 1 if an invariant breaks, and
/// with 3 if the lab itself fails.
#[derive(Parser)]
struct Cli {
    /// The same seed gives the same sequence of actions and faults.
    #[arg(long)]
    seed: u64,
    /// Go on for this long, and in any case until every kind of action and fault has occurred.
    #[arg(long, default_value_t = 0)]
    minutes: u32,
    /// Stop after this many rounds instead.
    #[arg(long, conflicts_with = "minutes")]
    rounds: Option<usize>,
    /// The firewall driver of every host.
    #[arg(long, value_enum, default_value_t = Firewall::Openvswitch)]
    firewall: Firewall,
    /// Crowd brief faults into few rounds, to pass through every kind quickly.
    #[arg(long)]
    trial: bool,
    /// How many seconds the cloud may take to come right.
    #[arg(long, default_value_t = 180)]
    patience: u32,
    /// Print the rounds, and run nothing.
    #[arg(long, requires = "rounds")]
    plan: bool,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let planner = Planner::new(cli.seed, if cli.trial { Pace::TRIAL } else { Pace::SOAK });
    let length = match cli.rounds {
        Some(rounds) if cli.plan => {
            // A reader such as `head` may stop early.
            let _ = planner.take(rounds + 1).try_for_each(|round| write!(io::stdout(), "{round}"));
            return ExitCode::SUCCESS;
        }
        Some(rounds) => Length::Rounds(rounds),
        None => Length::AtLeast(Duration::from_mins(cli.minutes.into())),
    };
    let patience = Duration::from_secs(cli.patience.into());
    let seed = cli.seed;
    match panic::catch_unwind(move || run::run(planner, length, cli.firewall, patience)) {
        Ok(()) => {
            println!("seed {seed}: every invariant held");
            ExitCode::SUCCESS
        }
        Err(cause) => match cause.downcast::<Violation>() {
            Ok(violation) => {
                eprintln!("seed {seed}: the invariant \"{}\" broke", violation.invariant);
                ExitCode::FAILURE
            }
            Err(_) => {
                eprintln!("seed {seed}: the lab failed, so there is no verdict");
                ExitCode::from(3)
            }
        },
    }
}
