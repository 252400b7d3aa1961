//! How soon one change takes effect.

use std::thread::sleep;
use std::time::{Duration, Instant};

use neutron_lab::{Host, Network, Stream, Vm, id};
use serde_json::json;

use crate::figure::{Figure, median};
use crate::subject::POLLING_INTERVAL;
use crate::timing::{first_datagram, timed, when};

/// The pause between datagrams, and so the resolution.
const INTERVAL: Duration = Duration::from_millis(2);
/// The least time between creating a port and plugging it. Nova takes longer.
const LEAD: Duration = Duration::from_millis(500);
/// A sample that keeps the agent busy for this long is the last.
const SLOW: Duration = Duration::from_secs(15);

/// From `ovs-vsctl add-port` to a new guest's first datagram at `peer`.
pub(super) fn plug(name: &str, host: &Host, network: &Network, peer: &Vm, samples: u16) -> Figure {
    sample(name, samples, |pause| {
        let vm = host.vm(network, json!({}));
        let sample = unblock(&vm.probe(peer).stream_every(INTERVAL), pause, || vm.plug());
        wait_active(host, &vm);
        sample
    })
}

/// From the request for a rule to the first datagram of `peer` that it admits.
pub(super) fn rule(name: &str, host: &Host, network: &Network, peer: &Vm, samples: u16) -> Figure {
    let cloud = host.cloud();
    let group = cloud.create("security_group", json!({"name": "closed"}));
    let target = host.boot_vm(network, json!({"security_groups": [id(&group)]}));
    let mut port = 7100;
    sample(name, samples, |pause| {
        port += 1;
        let rule = json!({
            "security_group_id": id(&group), "direction": "ingress", "protocol": "udp",
            "port_range_min": port, "port_range_max": port,
        });
        let stream = peer.probe(&target).port(port).stream_every(INTERVAL);
        unblock(&stream, pause, || drop(cloud.create("security_group_rule", rule)))
    })
}

pub(super) fn wait_active(host: &Host, vm: &Vm) {
    let is_active = || host.cloud().status(vm.id()) == "ACTIVE";
    when("a port to be ACTIVE", Duration::from_millis(200), is_active);
}

pub(super) struct Sample {
    /// How long the request itself took.
    pub(super) floor: Duration,
    pub(super) time: Duration,
}

/// Gives `take` pauses that spread its samples evenly over upstream's polling interval. The
/// longest is first, so that a lone sample comes after the agent has heard of its port.
pub(super) fn sample(name: &str, count: u16, mut take: impl FnMut(Duration) -> Sample) -> Figure {
    let (mut floors, mut times) = (Vec::new(), Vec::new());
    let count = u32::from(count);
    for index in (1..=count).rev() {
        let start = Instant::now();
        let Sample { floor, time } = take(LEAD + POLLING_INTERVAL * index / count);
        floors.push(floor);
        times.push(time);
        if start.elapsed() > SLOW {
            break;
        }
    }
    Figure::times(name, &times).floor(median(&floors))
}

/// Shows that `stream` is blocked for `pause`, and then times the `request` that lets it through.
fn unblock(stream: &Stream, pause: Duration, request: impl FnOnce()) -> Sample {
    sleep(pause);
    assert_eq!(stream.received(), 0, "datagrams arrived before the change that admits them");
    let start = Instant::now();
    Sample { floor: timed(request), time: first_datagram(stream, start) }
}
