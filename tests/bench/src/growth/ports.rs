//! The OVS agent with many ports.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use neutron_lab::{Agent, Ini, Signal, Vm};

use super::compute::{AGENT, Compute, PLUG_MARGIN, Witness};
use super::server::numbers;
use super::{Rig, tenfold};
use crate::figure::{Figure, Target, Unit};
use crate::report::Sheet;
use crate::timing::first_datagram;
use crate::usage::{cpu, memory};

pub(super) fn tenfold(rig: &Rig, sheet: &mut Sheet<'_>) {
    tenfold::compare(sheet, (200, "ports"), |scale| {
        let host = Compute::boot(rig, &Ini::new());
        let ports = host.tenants_ports(scale.size);
        let before = cpu(&host, AGENT);
        host.bind(&ports);
        let start = Instant::now();
        host.plug_dummies(&ports);
        let (transaction, busy) = (start.elapsed(), host.switch_time());
        let burst = rig.server.wait_reported(&ports) - start;
        let floor = transaction + (host.switch_time() - busy);
        host.settle();
        scale.record_growing(Figure::time("Burst to all reported up", burst).floor(floor));
        scale.record_growing(Figure::time("Burst agent CPU", cpu(&host, AGENT) - before));
        scale.record_growing(Figure::new("Memory", Unit::Mebibytes, memory(&host, AGENT)));
        scale.record_growing(Figure::new("Flows on br-int", Unit::Count, host.flow_count() as f64));

        let witness = host.witness(ports[0].network);
        let plug = Figure::times("One more plug to first packet", &host.time_plugs(&witness));
        let [added, prepared] = host.plug_floors(&witness);
        scale.record(Figure::time("add-port alone", added));
        scale.record(plug.floor(prepared).target(Target::OverFloor(PLUG_MARGIN)));

        host.stop(AGENT, Signal::SIGTERM);
        let newcomer = host.bound_guest(&host.new_port(witness.network));
        newcomer.plug();
        host.settle_switch();
        let stream = witness.listen_for(&newcomer);
        let (busy, start) = (host.switch_time(), Instant::now());
        host.start_again(AGENT);
        let restart = first_datagram(&stream, start);
        let floor = host.switch_time() - busy;
        drop(stream);
        host.settle();
        scale.record_growing(Figure::time("Restart to new port forwarding", restart).floor(floor));
        scale.record_growing(Figure::time("Restart agent CPU", cpu(&host, AGENT)));
        let restarted = memory(&host, AGENT);
        scale.record_growing(Figure::new("Memory after a restart", Unit::Mebibytes, restarted));

        let offline = start_offline(&host, &witness, &newcomer);
        let twice_the_floor = Target::OverFloor(offline.floor.unwrap_or_default());
        scale.record(offline.target(twice_the_floor));
    });
}

/// Starts the agent on a switch that has lost its flows, with no broker. A bridge gets its flows in
/// one bundle, so every port forwards and is filtered when one does.
fn start_offline(host: &Compute<'_>, witness: &Witness, guest: &Vm) -> Figure {
    host.stop(AGENT, Signal::SIGTERM);
    let flows = host.flow_count();
    host.restart_vswitchd(Signal::SIGKILL);
    host.settle_switch();
    let options = Ini::new().set("securitygroup", "firewall_driver", "openvswitch").set(
        "DEFAULT",
        "transport_url",
        "rabbit://127.0.0.1:1/",
    );
    host.configure(Agent::Ovs, &options);
    let stream = witness.listen_for(guest);
    let (busy, start) = (host.switch_time(), Instant::now());
    host.start_again(AGENT);
    let time = first_datagram(&stream, start);
    let floor = host.switch_time() - busy;
    // The switch has learned a few more, or has yet to.
    assert!(host.flow_count().abs_diff(flows) < 20, "the flows did not all come back");
    Figure::time("Start with no broker to all forwarding", time).floor(floor)
}

/// The server takes 5 ms over each port, and never answers the tenth report.
pub(super) fn reports(rig: &Rig, sheet: &mut Sheet<'_>) {
    const LOST: usize = 9;
    const STEP: usize = 20;
    // A request for l2population's entries is also a report, and would count as a repeat.
    let options = Ini::new()
        .set("agent", "l2_population", false)
        .set("agent", "arp_responder", false)
        .set("DEFAULT", "rpc_resources_processing_step", STEP)
        .set("DEFAULT", "rpc_response_timeout", 2);
    let host = Compute::boot(rig, &options);
    // The agent pulls its first port as a sample, to learn the server's versions.
    host.populate(&host.tenants_ports(1));
    let ports = host.tenants_ports(1000);
    host.bind(&ports);
    let pulls = {
        let mut world = rig.server.world();
        world.faults.per_port = Duration::from_millis(5);
        world.faults.lost_report = Some(LOST);
        world.calls("bulk_pull").len()
    };
    let start = Instant::now();
    host.plug_dummies(&ports);
    sheet
        .record(Figure::time("Burst to all reported up", rig.server.wait_reported(&ports) - start));
    // Anything else that the timeout sets off has time to show.
    std::thread::sleep(Duration::from_secs(1));

    let world = rig.server.world();
    let reports = world.calls("update_device_list").iter();
    let mut calls = Vec::from_iter(reports.map(|args| numbers(&args["devices_up"])));
    let largest = calls.iter().map(Vec::len).max().expect("a report") as f64;
    let bound = Target::AtMost(STEP as f64);
    sheet.record(Figure::new("Most ports in one report", Unit::Count, largest).target(bound));
    assert!(!calls.remove(LOST).is_empty(), "the lost report named no port");
    let mut seen = HashSet::new();
    let repeats = calls.concat().into_iter().filter(|&port| !seen.insert(port)).count();
    sheet.record(Figure::violations("Ports repeated outside the lost report", repeats as u64));
    let again = world.calls("bulk_pull").len() - pulls;
    sheet.record(Figure::violations("Pulls made again", again as u64));
}
