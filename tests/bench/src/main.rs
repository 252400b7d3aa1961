//! Measures our agents beside upstream's and beside ML2/OVN, in the lab.

mod chart;
mod client;
mod comparisons;
mod datapath;
mod dhcp;
mod figure;
mod growth;
mod hosts;
mod ovn;
mod ovs;
mod report;
mod subject;
mod tenant;
mod throughput;
mod timing;
mod usage;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, FromArgMatches, Parser, Subcommand};

use chart::Chart;
use report::Report;
use subject::Comparison;

/// Measures our agents beside upstream's and ML2/OVN, each on a cloud of its own. It needs root, and
/// `scripts/setup`.
///
/// It fails if a measurement does not finish, or if one of our agents loses a datagram in a
/// restart, lets one past policy, leaves a guest unanswered, or replaces a dnsmasq. `growth`,
/// `datapath`, `throughput`, `comparisons` and `hosts` also fail if they miss any other target.
#[derive(Parser)]
#[command(name = "bench")]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Save the figures here, each as it is measured.
    #[arg(long, global = true, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the other sides' figures against ours here, as SVG.
    #[arg(long, global = true, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Run every benchmark but `hosts`. This is the default.
    All(Comparison),
    /// Compare the OVS agents and OVN.
    Ovs(ovs::Args),
    /// Compare their `dhcp`, `dns_forwarder` and `log` extensions.
    Extensions(ovs::Args),
    /// Compare what their firewalls cost the kernel datapath.
    Datapath(datapath::Args),
    /// Compare the connections and exchanges a second that pass their firewalls and OVN's.
    Throughput(Comparison),
    /// Compare the DHCP agents.
    Dhcp(dhcp::Args),
    /// Measure our agents at sizes that the real server is too slow to drive.
    Growth(growth::Args),
    /// Measure what idle OVS agents cost the server by comparing their state with its.
    Comparisons,
    /// Simulate many hosts against the real broker and server, and restart the broker.
    Hosts(hosts::Args),
    /// Measure nothing, and show saved runs as one. With `--chart`, draw them.
    #[command(visible_alias = "chart")]
    Show {
        /// Files that `--json` wrote. A later figure replaces an earlier one of the same name.
        #[arg(required = true)]
        runs: Vec<PathBuf>,
    },
}

fn main() -> ExitCode {
    let faults = run(Cli::parse()).unwrap_or_else(|error| vec![error]);
    for fault in &faults {
        eprintln!("bench: {fault}");
    }
    if faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns the faults that it found in the agents, or fails with one of its own.
fn run(cli: Cli) -> Result<Vec<String>, String> {
    let command = cli.command.unwrap_or_else(|| Command::All(defaults()));
    let is_strict = matches!(
        command,
        Command::Growth(_)
            | Command::Datapath(_)
            | Command::Throughput(_)
            | Command::Comparisons
            | Command::Hosts(_)
    );
    let mut report = Report::default();
    if let Command::Show { runs } = &command {
        for file in runs {
            report.load(file).map_err(cannot("read", file))?;
        }
    }
    if let Some(file) = &cli.json {
        report.save_to(file).map_err(cannot("write", file))?;
    }
    match command {
        Command::All(comparison) => {
            let host = ovs::Args { size: ovs::PORTS, comparison: comparison.clone() };
            ovs::run(&host, &mut report);
            ovs::extensions::run(&host, &mut report);
            datapath::run(&datapath::Args { sides: comparison.sides.clone() }, &mut report)?;
            throughput::run(&comparison, &mut report);
            dhcp::run(&dhcp::Args { size: dhcp::NETWORKS, comparison }, &mut report);
            growth::run(&defaults(), &mut report);
            comparisons::run(&mut report);
        }
        Command::Ovs(args) => ovs::run(&args, &mut report),
        Command::Extensions(args) => ovs::extensions::run(&args, &mut report),
        Command::Datapath(args) => datapath::run(&args, &mut report)?,
        Command::Throughput(args) => throughput::run(&args, &mut report),
        Command::Dhcp(args) => dhcp::run(&args, &mut report),
        Command::Growth(args) => growth::run(&args, &mut report),
        Command::Comparisons => comparisons::run(&mut report),
        Command::Hosts(args) => hosts::run(&args, &mut report),
        Command::Show { .. } => {}
    }
    if report.is_empty() {
        return Err("there are no figures; only `ovs` and `throughput` have the side `ovn`".into());
    }
    print!("{report}");
    if let Some(file) = &cli.chart {
        let chart =
            Chart::of(&report).ok_or("a chart needs figures of ours and of another side")?;
        fs::write(file, chart.to_string()).map_err(cannot("write", file))?;
    }
    Ok(report.faults(is_strict))
}

fn cannot(verb: &str, file: &Path) -> impl Fn(std::io::Error) -> String {
    move |error| format!("cannot {verb} {}: {error}", file.display())
}

/// The arguments of an empty command line.
fn defaults<T: Args + FromArgMatches>() -> T {
    let matches = T::augment_args(clap::Command::new("bench")).get_matches_from(["bench"]);
    T::from_arg_matches(&matches).expect("a default for every argument")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_command_line_is_consistent_and_has_defaults() {
        Cli::command().debug_assert();
        assert_eq!(defaults::<ovs::Args>().size, ovs::PORTS);
        defaults::<growth::Args>();
    }
}
