//! Large security groups, and a port with very many addresses.

use std::iter;
use std::time::{Duration, Instant};

use neutron_lab::Ini;

use super::Rig;
use super::compute::{AGENT, Compute, PLUG_MARGIN, PROBE_INTERVAL};
use super::model::{ELSEWHERE, PROBE_PORTS, Port, Rule, fresh};
use super::server::{Message, Type};
use crate::figure::{Figure, Target, Unit, median};
use crate::report::Sheet;
use crate::timing::{first_datagram, when};
use crate::usage::memory;

/// A new group with this many members, all on another host and another network.
fn remote_group(rig: &Rig, members: usize) -> u32 {
    let group = fresh();
    rig.server.world().insert(iter::repeat_with(|| Port::new(group, ELSEWHERE)).take(members));
    group
}

/// Every rule names the remote group. A new member's packets come from a local guest that has no
/// port security, so the time includes the switch's revalidation of its cached drop.
pub(super) fn members(rig: &Rig, sheet: &mut Sheet<'_>) {
    let host = Compute::boot(rig, &Ini::new());
    let (group, remote) = (fresh(), remote_group(rig, 10_000));
    let services = (1..1000).map(|n| ("tcp", [10_000 + 2 * n; 2])).chain([("udp", PROBE_PORTS)]);
    let rules = services.map(|(protocol, ports)| Rule::ingress(protocol, ports, Some(remote)));
    rig.server.world().rules.insert(group, rules.collect());
    let ports = Vec::from_iter(host.tenants_ports(400).into_iter().map(|it| it.in_group(group)));
    let target = host.wired_guest(&ports[0]);
    host.populate(&ports[1..]);
    let sender = host.wired_guest(&Port { group: None, ..host.new_port(ports[0].network) });
    sheet.record(Figure::new("Flows on br-int", Unit::Count, host.flow_count() as f64));
    sheet.record(Figure::new("Memory", Unit::Mebibytes, memory(&host, AGENT)));

    let from = |port: &Port| sender.probe(&target).source(port.ip().into()).port(PROBE_PORTS[0]);
    let stranger = Port::new(remote, ELSEWHERE);
    sheet.record(Figure::violations("Strangers let in", from(&stranger).udp().into()));
    let join = || {
        let member = Port::new(remote, ELSEWHERE);
        let (push, stream) = (Message::port(&member), from(&member).stream_every(PROBE_INTERVAL));
        host.settle();
        let start = Instant::now();
        rig.server.publish(push);
        first_datagram(&stream, start)
    };
    let times = Vec::from_iter(iter::repeat_with(join).take(9));
    let figure = Figure::times("One more member, from its push to its first packet", &times);
    sheet.record(figure.target(Target::AtMost(0.02)));
}

/// The removed port is the last to name the remote group, so all the members' flows go with it.
pub(super) fn removal(rig: &Rig, sheet: &mut Sheet<'_>) {
    const MEMBERS: usize = 2000;
    let host = Compute::boot(rig, &Ini::new());
    let (group, remote) = (fresh(), remote_group(rig, MEMBERS));
    rig.server.world().rules.insert(group, Rule::usual(remote));
    let leaver = host.new_port(fresh()).in_group(group);
    let leaving = host.wired_guest(&leaver);
    let newcomer = host.new_port(fresh());
    let arriving = host.guest(&newcomer);
    host.settle();
    let flows = host.flow_count();

    leaving.unplug();
    let start = Instant::now();
    rig.server.world().remove(&leaver);
    rig.server.publish(Message::deleted(Type::Port, &leaver.id()));
    rig.server.create(&newcomer);
    arriving.plug();
    let active = rig.server.wait_reported(&[newcomer]) - start;
    sheet.record(Figure::time("A new port to reported up", active).target(Target::AtMost(1.0)));
    let gone = when("the members' flows to go", Duration::from_millis(10), || {
        host.flow_count() + MEMBERS as u64 / 2 < flows
    });
    sheet.record(Figure::time("The members' flows gone", gone - start));
}

/// A port that names a very large group comes and goes.
pub(super) fn release(rig: &Rig, sheet: &mut Sheet<'_>) {
    const MEMBERS: usize = 50_000;
    let host = Compute::boot(rig, &Ini::new());
    host.populate(&host.tenants_ports(20));
    let at_rest = || {
        host.settle();
        // The agent trims its heap every two seconds.
        std::thread::sleep(Duration::from_secs(5));
        memory(&host, AGENT)
    };
    let (before, flows) = (at_rest(), host.flow_count());
    sheet.record(Figure::new("Memory before", Unit::Mebibytes, before));

    let (group, remote) = (fresh(), remote_group(rig, MEMBERS));
    rig.server.world().rules.insert(group, Rule::usual(remote));
    let port = host.new_port(fresh()).in_group(group);
    let guest = host.wired_guest(&port);
    sheet.record(Figure::new("Memory with the group", Unit::Mebibytes, at_rest()));

    guest.unplug();
    rig.server.world().remove(&port);
    rig.server.publish(Message::deleted(Type::Port, &port.id()));
    when("the members' flows to go", Duration::from_millis(100), || host.flow_count() < 2 * flows);
    let after = Figure::new("Memory after it", Unit::Mebibytes, at_rest());
    sheet.record(after.target(Target::AtMost(1.2 * before)));
}

/// The port is alone in its group, and is plugged just before an ordinary one.
pub(super) fn pairs(rig: &Rig, sheet: &mut Sheet<'_>) {
    const PAIRS: u32 = 10_000;
    let host = Compute::boot(rig, &Ini::new());
    let witness = host.witness(fresh());
    let before = host.time_plugs(&witness);
    sheet.record(Figure::times("An ordinary plug before it", &before));
    let as_before =
        |figure: Figure| figure.floor(median(&before)).target(Target::OverFloor(PLUG_MARGIN));

    let port = Port { pairs: PAIRS, ..host.new_port(witness.network).in_group(fresh()) };
    let large = host.guest(&port);
    let ordinary = host.bound_guest(&host.new_port(witness.network));
    rig.server.create(&port);
    // The agent looks idle while the push, and then its group's members, are on their way.
    std::thread::sleep(Duration::from_secs(2));
    host.settle_switch();

    let from = |nth| large.probe(&witness.vm).source(Port::pair(nth).into()).port(PROBE_PORTS[1]);
    let last_pair = from(PAIRS - 1).stream_every(PROBE_INTERVAL);
    let ordinary_stream = witness.listen_for(&ordinary);
    let start = Instant::now();
    host.vsctl(&format!("--no-wait {}", large.plug_commands("br-int")));
    let second = Instant::now();
    ordinary.plug();
    let behind = first_datagram(&ordinary_stream, second);
    sheet.record(as_before(Figure::time("An ordinary plug just behind it", behind)));
    sheet.record(Figure::time("Its own plug to first packet", first_datagram(&last_pair, start)));
    drop((last_pair, ordinary_stream));

    sheet.record(as_before(Figure::times("An ordinary plug after it", &host.time_plugs(&witness))));
    sheet.record(Figure::violations("Other addresses let out", from(PAIRS).udp().into()));
    sheet.record(Figure::new("Flows on br-int", Unit::Count, host.flow_count() as f64));
}
