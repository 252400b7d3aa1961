//! Every change in a cloud is pushed to every agent.
//!
//! The agent is stopped while the pushes are published, so it faces all of them as one backlog
//! however fast or slow the publisher is.

use std::time::{Duration, Instant};

use neutron_lab::{Ini, Signal};

use super::Rig;
use super::compute::{AGENT, Compute, PLUG_MARGIN};
use super::model::{ELSEWHERE, Kind, Port, Rule, fresh};
use super::server::{Message, Server, Type, World, numbers, shapes};
use crate::figure::{Figure, Target, Unit, median};
use crate::report::Sheet;
use crate::usage::{cpu, memory};

const PUSHES: usize = 100_000;
const PLUGS: usize = 3;

pub(super) fn run(rig: &Rig, sheet: &mut Sheet<'_>) {
    let (server, host) = (&rig.server, Compute::boot(rig, &Ini::new()));
    let residents = host.tenants_ports(200);
    host.populate(&residents);
    let witness = host.witness(residents[0].network);
    let new_ports = || [(); PLUGS].map(|()| host.new_port(witness.network));
    let early = new_ports().map(|port| host.bound_guest(&port));
    let buried_ports = new_ports();
    let buried = buried_ports.each_ref().map(|port| host.guest(port));
    let bystanders = [(); PLUGS].map(|()| host.bystander());
    host.settle_switch();
    let (memory_before, cpu_before) = (memory(&host, AGENT), cpu(&host, AGENT));

    host.signal(AGENT, Signal::SIGSTOP);
    push_foreign(server, PUSHES / 2);
    for port in &buried_ports {
        server.publish(Message::port(&Port { host: String::new(), revision: 1, ..port.clone() }));
        server.create(port);
    }
    push_foreign(server, PUSHES / 2);
    // The agent shows that it has reached this last push by pulling the port's network.
    let last = host.new_port(fresh());
    server.create(&last);
    server.flush();
    let is_drained = |world: &World| {
        let mut pulls = world.calls("bulk_pull").iter();
        pulls.any(|args| numbers(&args["filter_kwargs"]["id"]) == [last.network])
    };
    let start = Instant::now();
    host.signal(AGENT, Signal::SIGCONT);

    let floor = median(&bystanders.each_ref().map(|guest| host.add_port_time(guest)));
    let early = early.each_ref().map(|vm| witness.time_plug(vm));
    let buried = buried.each_ref().map(|vm| witness.time_plug(vm));
    let plugged = start.elapsed();
    let drained = server.when("the backlog to drain", is_drained) - start;
    host.settle();

    // Only the first plug behind a backlog waits for it, so a median would hide that.
    let slowest = |name, times: [Duration; PLUGS], margin| {
        let time = times.into_iter().max().expect("a plug");
        Figure::time(name, time).floor(floor).target(Target::OverFloor(margin))
    };
    sheet.record(slowest("Slowest plug, bound before the flood", early, PLUG_MARGIN));
    // This one needs a call too, through a broker that is saturated.
    sheet.record(slowest("Slowest plug, bound in its middle", buried, 2.0 * PLUG_MARGIN));
    let share = 100.0 * plugged.div_duration_f64(drained);
    let share =
        Figure::new("Share of the backlog's time gone by the last plug", Unit::Percent, share);
    sheet.record(share.target(Target::AtMost(50.0)));
    let size = Message::port(&last).size() as f64;
    sheet.record(Figure::new("Bytes in a bound port's push", Unit::Count, size));
    sheet.record(Figure::time("Backlog drained", drained));
    sheet.record(Figure::time("Agent CPU", cpu(&host, AGENT) - cpu_before));
    sheet.record(Figure::new("Memory before", Unit::Mebibytes, memory_before));
    let after = Figure::new("Memory after", Unit::Mebibytes, memory(&host, AGENT));
    sheet.record(after.target(Target::AtMost(1.2 * memory_before)));
}

fn push_foreign(server: &Server, count: usize) {
    let pushes = std::iter::repeat_with(foreign_tenant).flatten();
    pushes.take(count).for_each(|push| server.publish(push));
}

/// A tenant on another host comes and goes: a network, a group, a rule and six ports.
fn foreign_tenant() -> Vec<Message> {
    let tenant = fresh();
    let rule = Rule::ingress("tcp", [443, 443], Some(tenant));
    let mut pushes = vec![
        Message::updated(Type::Network, &shapes::network(tenant)),
        Message::updated(Type::SecurityGroup, &shapes::group(tenant, &Rule::usual(tenant))),
        Message::updated(Type::SecurityGroupRule, &shapes::rule(tenant, &rule)),
    ];
    for _ in 0..6 {
        let bound = Port::new(tenant, ELSEWHERE);
        let created = Port { host: String::new(), revision: bound.revision - 1, ..bound.clone() };
        let active = Port { is_active: true, revision: bound.revision + 1, ..bound.clone() };
        pushes.extend([&created, &bound, &active].map(Message::port));
        pushes.push(Message::deleted(Type::Port, &bound.id()));
    }
    pushes.extend([
        Message::deleted(Type::SecurityGroupRule, &Kind::Rule.id(rule.number)),
        Message::deleted(Type::SecurityGroup, &Kind::Group.id(tenant)),
        Message::deleted(Type::Network, &Kind::Network.id(tenant)),
    ]);
    pushes
}
