//! The OVS agent with its OpenFlow firewall: on an empty host, then filling it, then restarts.

pub(crate) mod crowd;
pub(crate) mod extensions;
mod latency;
mod watch;

use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::value_parser;
use neutron_lab::{Signal, Switch, Vm};
use serde_json::json;

use crate::figure::{Figure, Target, Unit};
use crate::report::{Report, Sheet, progress};
use crate::subject::{Comparison, SETTLED, Subject};
use crate::timing::{first_datagram, timed};
use crowd::Crowd;
use watch::Watch;

/// How many ports the burst has, unless the user says.
pub(crate) const PORTS: u16 = 200;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many ports are plugged at once.
    #[arg(long, default_value_t = PORTS, value_parser = value_parser!(u16).range(1..=4000))]
    pub(crate) size: u16,
    #[command(flatten)]
    pub(crate) comparison: Comparison,
}

pub(crate) fn run(args: &Args, report: &mut Report) {
    let title = format!("OVS agent, {} ports", args.size);
    for side in args.comparison.sides.all() {
        report.measure(&title, side, |sheet| measure(args, sheet));
    }
}

fn measure(args: &Args, sheet: &mut Sheet<'_>) {
    let subject = Subject::boot_firewall(sheet);
    let (host, samples) = (&subject.host, args.comparison.samples);
    let network = subject.cloud().network(subject.overlay, &crowd::cidr(0));
    let peer = host.boot_vm(&network, json!({}));

    progress("  single changes on an empty host");
    let plug = latency::plug("Plug to first packet, empty host", host, &network, &peer, samples);
    sheet.record(plug.target(Target::OverFloor(0.004)).lead_on_ovn(1.0));
    let rule = latency::rule("Rule request to first packet", host, &network, &peer, samples);
    sheet.record(rule.target(Target::OverFloor(0.005)));

    progress(format_args!("  creating {} ports", args.size));
    // It is made now because a new member of the group keeps upstream's agent busy on a full host.
    let latecomer = host.vm(&network, json!({}));
    let crowd = Crowd::create(host, &network, &peer, args.size.into());
    subject.settle(SETTLED);

    progress("  plugging them at once");
    burst(&subject, &crowd, sheet);
    let flows = Figure::new("Flows on br-int", Unit::Count, flow_count(host));
    sheet.record(flows.target(Target::Ratio(10.0)).lead_on_ovn(3.0));
    let memory = Figure::new("Memory", Unit::Mebibytes, subject.memory());
    sheet.record(memory.target(Target::Ratio(20.0)).lead_on_ovn(2.0));

    progress("  plugging one more");
    let plug = latency::plug("Plug to first packet, full host", host, &network, &peer, samples);
    sheet.record(plug.target(Target::OverFloor(0.01)));

    progress("  restarting the agent");
    restart(&subject, &crowd, &latecomer, sheet);
    progress("  restarting the switch");
    restart_switch(&subject, &crowd, sheet);
}

fn burst(subject: &Subject, crowd: &Crowd, sheet: &mut Sheet<'_>) {
    let watch = Watch::start(crowd, 7010);
    let (agent_cpu, server_cpu) = (subject.cpu(), subject.server_cpu());
    let start = Instant::now();
    let switch_time = timed(|| crowd.plug(&subject.host));
    let active = Figure::time("Burst to all ACTIVE", crowd.wait_active(subject.cloud()) - start);
    let server_time = subject.server_cpu() - server_cpu;
    subject.settle(SETTLED);
    let agent_cpu = Figure::time("Burst agent CPU", subject.cpu() - agent_cpu);
    watch.wait_enforced();
    let (time, leaks) = watch.finish(start);

    let filtered = Figure::time("Burst to forwarding and filtered", time);
    sheet.record(filtered.floor(switch_time).target(Target::Ratio(25.0)).lead_on_ovn(4.0));
    sheet.record(active.floor(server_time).target(Target::Ratio(1.7)));
    sheet.record(agent_cpu.target(Target::Ratio(40.0)));
    sheet.record(Figure::violations("Burst datagrams let past policy", leaks));
}

/// Kills the agent, plugs `latecomer` while it is down, and starts it again.
fn restart(subject: &Subject, crowd: &Crowd, latecomer: &Vm, sheet: &mut Sheet<'_>) {
    const INTERVAL: Duration = Duration::from_millis(10);
    let (tenant, guest) = crowd.first();
    let allowed = tenant.insider.probe(guest).port(7001).stream_every(INTERVAL);
    let denied = tenant.outsider.probe(guest).port(7002).stream_every(INTERVAL);
    let new = tenant.insider.probe(latecomer).stream_every(INTERVAL);
    allowed.wait_flowing();

    subject.kill();
    latecomer.plug();
    subject.settle_server();
    let server_cpu = subject.server_cpu();
    let time = first_datagram(&new, subject.start());
    let floor = subject.server_cpu() - server_cpu;
    let forwarding = Figure::time("Restart to new port forwarding", time);
    sheet.record(forwarding.floor(floor).target(Target::Ratio(15.0)).lead_on_ovn(4.0));
    drop(new);

    latency::wait_active(&subject.host, latecomer);
    subject.settle(SETTLED);
    let server_cpu = Figure::time("Restart server CPU", subject.server_cpu() - server_cpu);
    sheet.record(server_cpu.target(Target::Ratio(20.0)));
    sheet.record(Figure::violations("Restart datagrams lost", allowed.finish().lost));
    tenant.check_outsider_is_wired(guest);
    sheet.record(Figure::violations("Restart datagrams let past policy", denied.received()));
}

/// Kills `ovs-vswitchd`, and with it every flow.
fn restart_switch(subject: &Subject, crowd: &Crowd, sheet: &mut Sheet<'_>) {
    /// systemd's default. It also lets the last datagrams of the old switch arrive.
    const RESTART_DELAY: Duration = Duration::from_millis(100);
    let (host, watch) = (&subject.host, Watch::start(crowd, 7020));
    host.stop(Switch::VSWITCHD, Signal::SIGKILL);
    sleep(RESTART_DELAY);
    let start = Instant::now();
    host.start_again(Switch::VSWITCHD);
    host.wait_configured();
    let floor = start.elapsed();
    watch.wait_forwarding(start);
    subject.settle_agent();
    watch.wait_enforced();
    let (time, leaks) = watch.finish(start);

    let filtered = Figure::time("Switch restart to forwarding and filtered", time);
    sheet.record(filtered.floor(floor).target(Target::Ratio(30.0)).lead_on_ovn(5.0));
    sheet.record(Figure::violations("Switch restart datagrams let past policy", leaks));
}

fn flow_count(switch: &Switch) -> f64 {
    let totals = switch.ofctl("dump-aggregate br-int");
    let count = totals.rsplit_once("flow_count=").and_then(|(_, count)| count.parse().ok());
    count.unwrap_or_else(|| panic!("no count of flows in {totals:?}"))
}
