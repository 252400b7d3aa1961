//! Many simulated hosts and one real one, against the real broker and server: idle, and then all
//! reconnecting after the broker has been killed.
//!
//! A host is in step again once it has its network's new MTU and its forwarding entries. The lab's
//! broker has one scheduler, and its server one RPC worker. At the default intervals, the idle
//! routines of a thousand hosts would fill that worker, so lengthen them for a run of that size.

mod agent;
mod board;
mod fleet;
mod site;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use clap::value_parser;
use neutron_lab::{Controller, Signal};

use crate::figure::{Figure, Target, Unit};
use crate::report::{Report, Sheet, Side, progress};
use crate::timing::when;
use agent::Behaviour;
use fleet::Fleet;
use site::{Cpu, Plug, Site};

/// The networks get this MTU while the broker is away, so that only a resync can tell the hosts.
const NEW_MTU: u32 = 1300;
const SAMPLES: usize = 5;
const STEP: Duration = Duration::from_secs(1);
/// The pause between the plugs and port changes that are timed during the resync.
const SPACING: Duration = Duration::from_secs(15);
/// A plug that takes longer than one call may counts as starved.
const STARVED: Target = Target::AtMost(60.0);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many hosts are simulated.
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u16).range(2..=5000))]
    size: u16,
    /// How many ports each has.
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..=200))]
    ports: u16,
    /// For how many seconds the idle cloud is watched. Its slowest routine, binding checks, takes 60.
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u16).range(1..))]
    idle: u16,
    /// Give up on the resync after this many seconds.
    #[arg(long, default_value_t = 1800)]
    patience: u16,
    /// The simulated hosts' `report_interval`, in seconds. The server waits 2.5 times as long.
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u16).range(1..))]
    report_interval: u16,
    /// Their `comparison_interval`, in seconds.
    #[arg(long, default_value_t = 540, value_parser = value_parser!(u16).range(75..))]
    comparison_interval: u16,
    /// Use VLAN networks, in place of VXLAN with l2population.
    #[arg(long)]
    vlan: bool,
    /// Have the simulated hosts resync at once, without taking turns.
    #[arg(long)]
    at_once: bool,
}

pub(crate) fn run(args: &Args, report: &mut Report) {
    let behaviour = Behaviour {
        has_tunnels: !args.vlan,
        takes_turns: !args.at_once,
        report_interval: Duration::from_secs(args.report_interval.into()),
        comparison_interval: Duration::from_secs(args.comparison_interval.into()),
    };
    let title = format!(
        "{} hosts on {}{}",
        args.size,
        if args.vlan { "VLANs" } else { "VXLAN" },
        if args.at_once { ", not taking turns" } else { "" }
    );
    report.measure(&title, Side::Ours, |sheet| {
        fleet::allow_sockets();
        let site = Site::boot(behaviour.report_interval.mul_f64(2.5));
        let (queues, memory) = (site.queues(), site.broker_memory());
        let fleet = Fleet::start(site.cloud(), args.size.into(), args.ports.into(), behaviour);
        sheet.record(Figure::new("The hosts' queues", Unit::Count, site.queues() - queues));
        sheet.record(Figure::new("Broker memory without them", Unit::Mebibytes, memory));
        idle(&site, &fleet, Duration::from_secs(args.idle.into()), sheet);
        restart(&site, &fleet, args, sheet);

        let log = fleet.log() + &site.agent_log();
        let timeouts = log.matches("no answer to ").count();
        sheet.record(Figure::violations("Calls that timed out", timeouts as u64));
    });
}

fn idle(site: &Site, fleet: &Fleet, period: Duration, sheet: &mut Sheet<'_>) {
    progress("  plugging, and changing a port");
    let plugs = Vec::from_iter((0..SAMPLES).map(|_| site.plug()));
    record_plugs("Idle", &plugs, sheet);
    let (start, before) = (Instant::now(), site.cpu());
    let changes = Vec::from_iter((0..2 * SAMPLES).map(|_| site.change_port(fleet)));
    let (time, busy) = (start.elapsed(), site.cpu().since(before));
    sheet.record(Figure::times("Idle: port change to the last host", &changes));

    progress("  idling");
    let before = site.cpu();
    sleep(period);
    let idling = site.cpu().since(before);
    for ((name, idling), (_, busy)) in idling.parts().zip(busy.parts()) {
        let share = idling.div_duration_f64(period);
        sheet.record(Figure::new(format!("Idle: {name}, of a core"), Unit::Percent, 100.0 * share));
        let cost = busy.saturating_sub(time.mul_f64(share)) / changes.len() as u32;
        sheet.record(Figure::time(format!("Idle: {name}, for a port change"), cost));
    }
    sheet.record(Figure::new("Idle: broker memory", Unit::Mebibytes, site.broker_memory()));
}

fn restart(site: &Site, fleet: &Fleet, args: &Args, sheet: &mut Sheet<'_>) {
    progress("  restarting the broker");
    let (controller, board) = (site.cloud().controller(), &fleet.board);
    let hosts = usize::from(args.size);
    controller.signal_group(Controller::BROKER, Signal::SIGKILL);
    controller.wait_exit(Controller::BROKER);
    when("the hosts to notice", STEP / 10, || board.subscribed() == 0);
    site.cloud().sql(&format!("update networks set mtu = {NEW_MTU}"));
    controller.start_again(Controller::BROKER);
    controller.wait_broker();

    let (start, cpu, deliveries) = (Instant::now(), site.cpu(), board.deliveries());
    board.take_slowest_call();
    let (mut subscribed, mut memory) = (None, 0.0f64);
    let is_over = AtomicBool::new(false);
    let (time, plugs, changes) = thread::scope(|scope| {
        let plugs = scope.spawn(|| repeat(&is_over, || site.plug()));
        let mut changes = None;
        for step in 0.. {
            let (listening, in_step) = (board.subscribed(), board.in_step(NEW_MTU));
            if listening == hosts && subscribed.is_none() {
                subscribed = Some(start.elapsed());
                changes = Some(scope.spawn(|| repeat(&is_over, || site.change_port(fleet))));
            }
            if step % 5 == 0 {
                memory = memory.max(site.broker_memory());
                progress(format_args!("    {listening} hosts listen, and {in_step} are in step"));
            }
            if in_step == hosts || start.elapsed().as_secs() >= args.patience.into() {
                break;
            }
            sleep(STEP);
        }
        let time = start.elapsed();
        is_over.store(true, SeqCst);
        record_resync(site.cpu().since(cpu), (hosts - board.in_step(NEW_MTU)) as u64, sheet);
        (time, plugs.join(), changes.map(|changes| changes.join()))
    });

    subscribed
        .into_iter()
        .for_each(|it| sheet.record(Figure::time("Restart: to all listening", it)));
    sheet.record(Figure::time("Restart: to all in step", time));
    sheet.record(Figure::time("Restart: slowest pull or report", board.take_slowest_call()));
    let deliveries = (board.deliveries() - deliveries) as f64;
    sheet.record(Figure::new("Restart: notifications delivered", Unit::Count, deliveries));
    sheet.record(Figure::new("Restart: most broker memory", Unit::Mebibytes, memory));
    record_plugs("Restart", &plugs.expect("every plug to work"), sheet);
    let changes = changes.expect("all hosts to listen").expect("every change to be heard");
    sheet.record(Figure::times("Restart: port change to the last host", &changes));
}

/// Takes a sample, and then more at intervals until `is_over`.
fn repeat<T>(is_over: &AtomicBool, take: impl Fn() -> T) -> Vec<T> {
    let mut samples = Vec::new();
    while samples.is_empty() || !is_over.load(SeqCst) {
        samples.push(take());
        neutron_lab::poll(SPACING, || is_over.load(SeqCst));
    }
    samples
}

fn record_resync(cpu: Cpu, stragglers: u64, sheet: &mut Sheet<'_>) {
    sheet.record(Figure::violations("Restart: hosts left out of step", stragglers));
    for (name, time) in cpu.parts() {
        sheet.record(Figure::time(format!("Restart: {name}"), time));
    }
}

fn record_plugs(phase: &str, plugs: &[Plug], sheet: &mut Sheet<'_>) {
    let forwarding = Vec::from_iter(plugs.iter().map(|plug| plug.forwarding));
    let active = Vec::from_iter(plugs.iter().map(|plug| plug.active));
    for (end, times) in [("first packet", forwarding), ("ACTIVE", active)] {
        sheet.record(Figure::times(format!("{phase}: plug to {end}"), &times));
        let slowest = times.into_iter().max().expect("a plug");
        sheet.record(
            Figure::time(format!("{phase}: slowest plug to {end}"), slowest).target(STARVED),
        );
    }
}
