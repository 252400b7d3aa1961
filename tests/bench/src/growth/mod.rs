//! Our agents at sizes that the real server is too slow to drive.
//!
//! A stand-in plays the server. The broker, the switch, dnsmasq and the daemons are real.

mod compute;
mod dhcp;
mod flood;
mod groups;
mod model;
mod network_node;
mod ports;
mod server;
mod tenfold;
mod waits;

use std::time::Duration;

use clap::ValueEnum;
use neutron_lab::Cloud;

use self::server::{Server, World};
use crate::report::{Report, Sheet, Side};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The cases to run. By default, all.
    #[arg(value_name = "CASE")]
    cases: Vec<Case>,
    /// How long the `waits` case waits.
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    wait: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    /// The OVS agent at 200 and 2,000 ports.
    Ports,
    /// The DHCP agent at 50 and 500 networks.
    Networks,
    /// 100,000 pushes that do not concern the host.
    Flood,
    /// 1,000 rules on 400 ports, with a remote group of 10,000 members.
    Members,
    /// Removing a port whose group names one of 2,000 members.
    Removal,
    /// Memory after a group of 50,000 members has come and gone.
    Release,
    /// A port with 10,000 allowed address pairs.
    Pairs,
    /// 1,000 ports reported to a slow server that loses a call.
    Reports,
    /// A DHCP agent that finds 10,000 ports to report to a slow server.
    Resync,
    /// The broker's queues over 20 restarts.
    Queues,
    /// A frozen agent, late forwarding entries and idle agents, side by side.
    Waits,
}

/// What the cases run on.
struct Rig {
    server: Server,
    cloud: Cloud,
}

impl Rig {
    fn start() -> Self {
        let cloud = Cloud::without_server();
        Self { server: Server::start(&cloud), cloud }
    }
}

type Measure<'a> = &'a dyn Fn(&Rig, &mut Sheet<'_>);

/// Runs the cases, each into a table of its own.
pub(crate) fn run(args: &Args, report: &mut Report) {
    let cases = if args.cases.is_empty() { Case::value_variants() } else { &args.cases };
    let wait = Duration::from_secs(args.wait);
    let mut sound = None;
    for case in cases {
        let (title, measure): (_, Measure<'_>) = match case {
            Case::Ports => ("Growth in ports", &ports::tenfold),
            Case::Networks => ("Growth in networks", &dhcp::tenfold),
            Case::Flood => ("100,000 pushes for other hosts", &flood::run),
            Case::Members => ("1,000 rules, 400 ports, 10,000 members", &groups::members),
            Case::Removal => ("Removing a port that names 2,000 members", &groups::removal),
            Case::Release => ("A group of 50,000 comes and goes", &groups::release),
            Case::Pairs => ("A port with 10,000 pairs", &groups::pairs),
            Case::Reports => ("1,000 ports and a slow server", &ports::reports),
            Case::Resync => ("10,000 DHCP ports and a slow server", &dhcp::resync),
            Case::Queues => ("20 clean restarts", &waits::queues),
            Case::Waits => ("Long waits", &|rig, sheet| waits::run(rig, sheet, wait)),
        };
        report.measure(title, Side::Ours, |sheet| {
            // A case that fails takes the rig with it, and so leaves no queues to the next.
            let rig = sound.take().unwrap_or_else(Rig::start);
            *rig.server.world() = World::default();
            measure(&rig, sheet);
            sound = Some(rig);
        });
    }
}
