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

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::panic;
use std::process::ExitCode;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use neutron_lab::{is_emulated, stretched};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::invariant::Violation;
use crate::model::Router;
use crate::plan::{Layout, Pace, Planner};
use crate::run::Length;
use crate::site::{Firewall, Setup};

/// Runs three lab hosts under seeded churn and faults. Exits with 1 if an invariant breaks, and
/// with 3 if the lab itself fails.
#[derive(Parser)]
struct Cli {
    /// The same seed and options give the same sequence of actions and faults.
    #[arg(long)]
    seed: u64,
    /// Go on for this long, and in any case until every kind of action and fault has occurred.
    #[arg(long, default_value_t = 0)]
    minutes: u32,
    /// Stop after this many rounds instead.
    #[arg(long, conflicts_with = "minutes")]
    rounds: Option<usize>,
    /// The firewall driver that every host starts with.
    #[arg(long, value_enum, default_value_t = Firewall::Openvswitch)]
    firewall: Firewall,
    /// Add a router of upstream's L3 agent, an external network and floating IPs.
    #[arg(long, value_enum)]
    router: Option<Router>,
    /// Use three RabbitMQ 4 nodes with kolla-ansible's queues.
    #[arg(long)]
    cluster: bool,
    /// Have each host give its own guests their leases, with the `dhcp` extension.
    #[arg(long)]
    host_dhcp: bool,
    /// Add the extensions `dns_forwarder`, `metadata_path` and `local_ip`.
    #[arg(long)]
    services: bool,
    /// Use the controller of `lab up`, and leave its broker and server alone.
    #[arg(long, conflicts_with_all = ["cluster", "router"])]
    shared: bool,
    /// Make only these kinds of change and fault. An unknown name lists them all.
    #[arg(long, value_delimiter = ',', value_name = "KINDS")]
    only: Vec<String>,
    /// Leave these kinds out.
    #[arg(long, value_delimiter = ',', value_name = "KINDS")]
    without: Vec<String>,
    /// Note a broken invariant and go on. The run still fails.
    #[arg(long)]
    keep_going: bool,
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

impl Cli {
    fn kinds(&self, layout: Layout) -> BTreeSet<String> {
        let mut kinds = layout.kinds();
        if let Some(name) = self.only.iter().chain(&self.without).find(|it| !kinds.contains(*it)) {
            let known = Vec::from_iter(kinds).join(", ");
            refuse(&format!("with these options there is no kind '{name}', only: {known}"));
        }
        kinds.retain(|it| {
            (self.only.is_empty() || self.only.contains(it)) && !self.without.contains(it)
        });
        kinds
    }
}

fn refuse(reason: &str) -> ! {
    Cli::command().error(ErrorKind::InvalidValue, reason).exit()
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    if cli.cluster && is_emulated() {
        refuse("the emulated machine cannot reach a cluster");
    }
    // The emulated machine's controller is outside it.
    let owns_controller = !cli.shared && !is_emulated();
    let layout = Layout {
        router: cli.router,
        has_cluster: cli.cluster,
        has_services: cli.services,
        owns_controller,
    };
    let pace = if cli.trial { Pace::TRIAL } else { Pace::SOAK };
    let planner = Planner::new(cli.seed, pace, layout, &cli.kinds(layout));
    let length = match cli.rounds {
        Some(rounds) if cli.plan => {
            // A reader such as `head` may stop early.
            let _ = planner.take(rounds + 1).try_for_each(|round| write!(io::stdout(), "{round}"));
            return ExitCode::SUCCESS;
        }
        Some(rounds) => Length::Rounds(rounds),
        None => Length::AtLeast(Duration::from_mins(cli.minutes.into())),
    };
    let setup = Setup {
        firewall: cli.firewall,
        router: cli.router,
        has_cluster: cli.cluster,
        has_host_dhcp: cli.host_dhcp,
        has_services: cli.services,
        is_shared: cli.shared,
        patience: stretched(Duration::from_secs(cli.patience.into())),
        keeps_going: cli.keep_going,
    };
    // Every guest and stream has sockets, and the usual limit of 1,024 is too few for a long run.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("reading a limit");
    setrlimit(Resource::RLIMIT_NOFILE, most.min(65_536), most).expect("raising a limit");
    let seed = cli.seed;
    match panic::catch_unwind(move || run::run(planner, length, setup)) {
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
