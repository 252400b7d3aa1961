//! What the OpenFlow firewall costs the kernel datapath. These are counts, which emulation does not
//! change.

mod traffic;

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use neutron_lab::{Agent, Cloud, Connection, Datapath, Host, Ini, Signal};

use crate::figure::{Figure, Target, Unit};
use crate::report::{Report, Sheet, progress};
use crate::subject::Sides;
use traffic::Site;

const TITLE: &str = "Kernel datapath";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(crate) sides: Sides,
}

/// Runs this program again on the kernel datapath, perhaps in an emulated machine, whose only way
/// to hand back its figures is as a line of its output.
pub(crate) fn run(args: &Args, report: &mut Report) -> Result<(), String> {
    if Datapath::current() == Datapath::Kernel {
        let mut inner = Report::default();
        for (side, agent) in args.sides.agents(Agent::Ovs, Agent::UpstreamOvs) {
            inner.measure(TITLE, side, |sheet| measure(agent, sheet));
        }
        println!("{}", serde_json::to_string(&inner).map_err(|error| error.to_string())?);
        return Ok(());
    }
    let this = env::current_exe().map_err(|error| error.to_string())?;
    let mut command = Command::new(this.with_file_name("lab"));
    command.args(["kernel", "--"]).arg(&this).arg("datapath").stdout(Stdio::piped());
    command.arg(args.sides.flag());
    let mut child = command.spawn().map_err(|error| format!("cannot run the lab: {error}"))?;
    let output = BufReader::new(child.stdout.take().expect("a piped output"));
    for line in output.lines().map_while(Result::ok) {
        match serde_json::from_str(&line) {
            Ok(figures) => report.merge(figures),
            Err(_) => eprintln!("{line}"),
        }
    }
    let status = child.wait().map_err(|error| error.to_string())?;
    status.success().then_some(()).ok_or(format!("the kernel lab ended with {status}"))
}

fn measure(agent: Agent, sheet: &mut Sheet<'_>) {
    progress("  starting a controller and a host");
    let host = Cloud::private(&Ini::new(), &Ini::new()).host();
    host.vsctl("set Open_vSwitch . other_config:max-idle=600000");
    let options = Ini::new().set("securitygroup", "firewall_driver", "openvswitch");
    host.start_agent(agent, &options);
    host.wait_registered(agent);
    let site = Site::build(&host);
    // Upstream's agent polls, which under emulation would slow all that follows.
    host.signal_group(agent.name(), Signal::SIGSTOP);

    for (name, send) in traffic::CASES {
        for (v6, family) in [(false, "IPv4"), (true, "IPv6")] {
            host.appctl("revalidator/purge");
            host.appctl("dpctl/flush-conntrack");
            let (before, sent_before) = (Counters::read(&host), site.packets_sent());
            send(&site, v6);
            let (after, packets) = (Counters::read(&host), site.packets_sent() - sent_before);
            let upcalls = after.missed - before.missed;
            let figure = Figure::new(format!("{name}, {family}: upcalls"), Unit::Count, upcalls);
            sheet.record(figure.target(Target::Near { times: 2.0, plus: 10.0 }));
            // The guests' own control traffic takes fewer, and would show in a second decimal.
            let look_ups = ((after.hit - before.hit + upcalls) / packets * 10.0).round() / 10.0;
            let figure = Figure::new(format!("{name}, {family}: look-ups"), Unit::Times, look_ups);
            sheet.record(figure.target(Target::Near { times: 1.0, plus: 0.0 }));
        }
    }

    host.signal_group(agent.name(), Signal::SIGKILL);
    host.wait_exit(agent.name());
    host.enable_offload();
    host.start_again(agent.name());
    let connections = site.converse();
    let offloads = host.offloads_of(|| assert!(connections.iter().all(Connection::is_alive)));
    assert!(offloads.taken + offloads.eligible + offloads.refused > 0, "offload is not on");
    sheet.record(Figure::violations(
        "Established flows that tc cannot express",
        offloads.refused as u64,
    ));
}

/// The datapath's look-ups: those that found a cached flow, and those that became upcalls.
struct Counters {
    hit: f64,
    missed: f64,
}

impl Counters {
    fn read(host: &Host) -> Self {
        let shown = host.appctl("dpctl/show");
        let line = shown.lines().find(|line| line.contains("lookups:")).expect("a datapath");
        let count = |name| {
            let mut values = line.split_whitespace().filter_map(|word| word.strip_prefix(name));
            values.next().and_then(|value| value.parse().ok()).expect("a count of look-ups")
        };
        Self { hit: count("hit:"), missed: count("missed:") }
    }
}
