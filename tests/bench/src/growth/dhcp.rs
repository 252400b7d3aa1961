//! The DHCP agent with many networks, and with many ports.

use std::slice::from_ref;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use neutron_lab::{Guest, Host, Signal, Switch};

use super::model::{ELSEWHERE, Port};
use super::network_node::{AGENT, NetworkNode};
use super::server::{Message, numbers};
use super::{Rig, tenfold};
use crate::client::{Question, unanswered};
use crate::figure::{Figure, Target, Unit};
use crate::report::Sheet;
use crate::usage::{cpu, main_thread_cpu, memory};

/// A DHCP client's first retransmission, in seconds (RFC 2131, 4.1). A resolver's is at 5.
const CLIENT_RETRY: f64 = 4.0;

fn bare_host(rig: &Rig) -> Host {
    let host = rig.cloud.host();
    host.add_bridge("br-int");
    host
}

pub(super) fn tenfold(rig: &Rig, sheet: &mut Sheet<'_>) {
    tenfold::compare(sheet, (50, "networks"), |scale| {
        let host = bare_host(rig);
        let node = NetworkNode::new(&rig.server, &host, scale.size);
        let switch_time = || main_thread_cpu(&host, Switch::VSWITCHD);
        let (busy, start) = (switch_time(), Instant::now());
        let cold = Figure::time("Cold start to all ready", node.start() - start);
        scale.record_growing(cold.floor(switch_time() - busy));
        node.settle();
        scale.record_growing(Figure::time("Cold start agent CPU", cpu(&host, AGENT)));
        scale.record_growing(Figure::new("Memory", Unit::Mebibytes, memory(&host, AGENT)));

        let trunk = node.trunk();
        let (restart, lost) = while_asking(&trunk, &node.questions(scale.size / 5), || {
            host.stop(AGENT, Signal::SIGTERM);
            let start = Instant::now();
            host.start_again(AGENT);
            let restart = node.wait_in_sync() - start;
            node.settle();
            restart
        });
        scale.record_growing(Figure::time("Restart to in sync", restart));
        scale.record_growing(Figure::time("Restart agent CPU", cpu(&host, AGENT)));
        scale.record(Figure::violations("Questions unanswered during a restart", lost));

        // The gap ends, at the latest, when every network has been heard from.
        let (wire, everywhere) = (trunk.wire(), node.questions(1));
        let start = Instant::now();
        node.kill_container();
        host.start_again(AGENT);
        node.wait_in_sync();
        let silent = unanswered(&wire, &everywhere);
        let gap = Figure::time("DHCP and DNS gap when dnsmasq dies too", start.elapsed());
        scale.record(gap.target(Target::AtMost(CLIENT_RETRY)));
        scale.record(Figure::violations("Questions unanswered once in sync", silent));
        host.stop(AGENT, Signal::SIGTERM);
    });
}

/// Repeats the questions for as long as `work` takes, and counts those that go unanswered.
fn while_asking<T>(trunk: &Guest, questions: &[Question], work: impl FnOnce() -> T) -> (T, u64) {
    let wire = trunk.wire();
    assert_eq!(unanswered(&wire, questions), 0, "clients are not served to begin with");
    thread::scope(|scope| {
        let (working, done) = mpsc::channel::<()>();
        let asker = scope.spawn(move || {
            let mut lost = unanswered(&wire, questions);
            while done.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
                lost += unanswered(&wire, questions);
            }
            lost
        });
        let outcome = work();
        drop(working);
        (outcome, asker.join().expect("the clients' thread"))
    })
}

/// The agent restarts to find 10,000 ports waiting. The server takes 3 s to list them, and 2 ms
/// over each that is reported. Meanwhile five instances boot each second.
pub(super) fn resync(rig: &Rig, sheet: &mut Sheet<'_>) {
    const PORTS: usize = 10_000;
    let (server, host) = (&rig.server, bare_host(rig));
    let node = NetworkNode::new(server, &host, 50);
    node.start();
    let trunk = node.trunk();
    host.stop(AGENT, Signal::SIGTERM);

    let mut new_ports = node.networks.iter().cycle().map(|&it| Port::new(it, ELSEWHERE));
    let backlog = Vec::from_iter(new_ports.by_ref().take(PORTS));
    let syncs = {
        let mut world = server.world();
        world.insert(backlog.iter().cloned());
        world.faults.per_sync = Duration::from_secs(3);
        world.faults.per_port = Duration::from_millis(2);
        world.calls("get_active_networks_info").len()
    };
    let (wire, start) = (trunk.wire(), Instant::now());
    host.start_again(AGENT);
    server
        .when("the resync to begin", |world| world.calls("get_active_networks_info").len() > syncs);

    let (mut times, mut unserved) = (Vec::new(), 0);
    for port in new_ports {
        server.world().insert([port.clone()]);
        let created = Instant::now();
        server.publish(Message::port_created(host.name(), &port));
        server.wait_reported(from_ref(&port));
        unserved += unanswered(
            &wire,
            &[Question::discover((&port.mac(), port.ip())).on_vlan(node.vlan(port.network))],
        );
        times.push(created.elapsed());
        thread::sleep(Duration::from_millis(200));
        let world = server.world();
        if backlog.iter().all(|port| world.reported.contains_key(&port.number)) {
            break;
        }
        assert!(start.elapsed() < Duration::from_secs(300), "some ports are never reported");
    }

    sheet.record(Figure::time("Restart to all ready", server.wait_reported(&backlog) - start));
    let world = server.world();
    let sizes = world.calls("dhcp_ready_on_ports").iter().map(|it| numbers(&it["port_ids"]).len());
    let largest = sizes.max().expect("a report") as f64;
    let largest = Figure::new("Most ports in one report", Unit::Count, largest);
    sheet.record(largest.target(Target::AtMost(64.0)));
    sheet.record(Figure::times("A new port to reported and served", &times));
    let slowest = Figure::time("The slowest of those", *times.iter().max().expect("a new port"));
    sheet.record(slowest.target(Target::AtMost(1.0)));
    sheet.record(Figure::violations("New ports reported but not served", unserved));
}
