//! How many new TCP connections and UDP exchanges a second pass each side's firewall.

mod frame;
mod generator;
mod site;

use std::time::Duration;

use crate::figure::{Figure, Target, Unit};
use crate::report::{Report, Side, progress};
use crate::subject::{Comparison, Subject};
use frame::Protocol;
use site::{Origin, Run, Site};

const TITLE: &str = "Through the firewall";
const COSTS: &str = "The switch's work for that";
const SAMPLE: Duration = Duration::from_secs(1);
/// This share of a rival's median counts as level with it.
const LEVEL: f64 = 0.95;
/// The most of the generator's own rate that a sample may reach.
const HEADROOM: f64 = 75.0;

const CASES: [(&str, Origin, Protocol); 4] = [
    ("TCP connections from outside", Origin::Outside, Protocol::Tcp),
    ("UDP exchanges from outside", Origin::Outside, Protocol::Udp),
    ("TCP connections from a member", Origin::Member, Protocol::Tcp),
    ("UDP exchanges from a member", Origin::Member, Protocol::Udp),
];

/// The sides' clouds are all up at once and take turns, so that the machine's drift falls on each alike.
pub(crate) fn run(args: &Comparison, report: &mut Report) {
    let mut sites: Vec<(Side, Site)> = Vec::new();
    for side in args.sides.all() {
        report.measure(TITLE, side, |sheet| {
            sites.push((side, Site::build(Subject::boot_firewall(sheet))));
        });
    }
    let Some((_, any)) = sites.first() else { return };
    let bare = any.bare_link();
    for (name, origin, protocol) in CASES {
        progress(format_args!("  {name}"));
        let mut runs = Vec::from_iter(sites.iter().map(|_| Vec::new()));
        for _ in 0..args.samples {
            for ((_, site), runs) in sites.iter().zip(&mut runs) {
                runs.push(site.run(origin, protocol, SAMPLE));
            }
        }
        let ceiling = bare.run(protocol, site::OPEN_PORT, SAMPLE).rate();
        for (&(side, _), runs) in sites.iter().zip(&runs) {
            record(report, side, name, runs, ceiling);
        }
    }
}

/// `ceiling` is the generator's rate with no switch in its way.
fn record(report: &mut Report, side: Side, name: &str, runs: &[Run], ceiling: f64) {
    let median = |suffix: &str, unit, of: &dyn Fn(&Run) -> f64| {
        Figure::median(format!("{name}{suffix}"), unit, runs.iter().map(of).collect())
    };
    report.measure(TITLE, side, |sheet| {
        let rate = median("", Unit::PerSecond, &|run| run.tally.rate());
        sheet.record(rate.target(Target::Ratio(LEVEL)).lead_on_ovn(LEVEL));
    });
    report.measure(COSTS, side, |sheet| {
        sheet.record(median(": passes a packet", Unit::Times, &|run| run.passes));
        sheet.record(median(": cached flows", Unit::Count, &|run| run.flows));
        sheet.record(median(": upcalls", Unit::Count, &|run| run.upcalls));
        sheet.record(median(": lost", Unit::Count, &|run| run.tally.lost.into()));
        sheet.record(median(": switch busy", Unit::Percent, &|run| 100.0 * run.load));
        let load = |run: &Run| 100.0 * run.tally.rate() / ceiling;
        let load = median(": of the generator's rate", Unit::Percent, &load);
        sheet.record(load.target(Target::AtMost(HEADROOM)));
    });
}
