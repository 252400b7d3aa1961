//! Whatever happens, and however events are delayed, the host ends up serving what the
//! server has.

use neutron_types::NetworkId;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fakes::{Bench, RESERVED, address, device_id, pass};
use crate::neutron::Event;

#[derive(Debug, Clone, Copy)]
pub(super) enum Change {
    /// Creates a port on one of a few addresses, deleting the port that has it.
    Create(u16),
    Delete(u16),
    Move(u16, u16),
    AddSubnet,
    ToggleDhcp,
    ToggleScheduling,
    Resync,
    /// Makes one kind of call fail, or work again.
    ToggleFault(&'static str),
}

/// A change to one of two networks, the milliseconds that its port events are delayed by, and
/// those until the next change.
pub(super) type Step = (Change, usize, u16, u16);

pub(super) fn step() -> impl Strategy<Value = Step> {
    let host = || 1..5u16;
    let calls = ["sync", "fetch", "write", "release", "ready", "enable", "reload", "disable"];
    let change = prop_oneof![
        5 => host().prop_map(Change::Create),
        2 => host().prop_map(Change::Delete),
        3 => (host(), host()).prop_map(|(from, to)| Change::Move(from, to)),
        1 => Just(Change::AddSubnet),
        1 => Just(Change::ToggleDhcp),
        1 => Just(Change::ToggleScheduling),
        1 => Just(Change::Resync),
        1 => proptest::sample::select(calls.to_vec()).prop_map(Change::ToggleFault),
    ];
    (change, 0..2usize, 0..900u16, 0..400u16)
}

/// Changes the server, and returns the events that it would send.
fn apply(bench: &Bench, id: NetworkId, change: Change) -> Vec<Event> {
    let mut world = bench.world();
    let subnet = world.subnets(id).last().unwrap().id;
    let [holder, target] = match change {
        Change::Create(host) | Change::Delete(host) => [host, host],
        Change::Move(from, to) => [from, to],
        _ => [0, 0],
    }
    .map(|host| {
        let mut ports = world.network(id).ports.values();
        ports.find(|record| record.port.fixed_ips == [address(subnet, host)]).cloned()
    });

    let mut events = Vec::new();
    match change {
        Change::Create(_) | Change::Delete(_) => {
            if let Some(old) = holder {
                world.network(id).ports.remove(&old.port.id);
                events.push(Event::PortDeleted(id, old.port.id));
            }
            if let Change::Create(host) = change {
                events.push(Event::PortChanged(id, Box::new(world.add_port(id, host))));
            }
        }
        Change::Move(_, to) => {
            if let (Some(mut record), None) = (holder, target) {
                record.port.fixed_ips = vec![address(subnet, to)];
                events.push(Event::PortChanged(id, Box::new(world.store(id, record))));
            }
        }
        Change::AddSubnet => {
            world.add_subnet(id);
            events.push(Event::NetworkChanged(id));
        }
        Change::ToggleDhcp => {
            world.subnets(id)[0].enable_dhcp ^= true;
            events.push(Event::NetworkChanged(id));
        }
        Change::ToggleScheduling => {
            world.network(id).scheduled ^= true;
            if world.network(id).scheduled {
                return vec![Event::NetworkChanged(id)];
            }
            for mut record in world.network(id).ports.clone().into_values() {
                if record.port.device_id == device_id(id, None) {
                    record.port.device_id = RESERVED.into();
                    world.store(id, record);
                }
            }
            return vec![Event::NetworkRemoved(id)];
        }
        Change::Resync => return vec![Event::Connected],
        Change::ToggleFault(call) => {
            if !world.failing.remove(&(call, None)) {
                world.failing.insert((call, None));
            }
        }
    }
    if world.network(id).scheduled { events } else { Vec::new() }
}

async fn converges(steps: Vec<Step>) {
    let mut bench = Bench::default();
    let networks = [(); 2].map(|()| bench.world().add_network());
    let calls = [("sync", 0.7), ("fetch", 0.3), ("write", 0.2), ("enable", 0.1), ("reload", 0.1)];
    bench.world().delays.extend(calls);
    bench.start();

    for step in steps {
        take(&bench, networks, step).await;
    }
    assert_converges(&bench, networks).await;
}

pub(super) async fn take(bench: &Bench, networks: [NetworkId; 2], step: Step) {
    let (change, network, delay, pause) = step;
    if matches!(change, Change::ToggleScheduling) {
        // The server says nothing of an unscheduled network, so nothing could correct an
        // event that is later than this.
        pass(1.0).await;
    }
    for (index, event) in (1u8..).zip(apply(bench, networks[network], change)) {
        if matches!(event, Event::PortChanged(..) | Event::PortDeleted(..)) {
            let sender = bench.sender();
            tokio::spawn(async move {
                // A deletion's event is overtaken by that of the creation after it.
                pass(f64::from(delay) / 1000.0 / f64::from(index)).await;
                sender.send(event)
            });
        } else {
            bench.send(event);
        }
    }
    pass(f64::from(pause) / 1000.0).await;
}

/// Cures every fault, and checks what the agent then comes to.
pub(super) async fn assert_converges(bench: &Bench, networks: [NetworkId; 2]) {
    bench.world().failing.clear();
    pass(300.0).await;

    let calls = bench.world().calls.len();
    pass(3600.0).await;
    let mut world = bench.world();
    assert_eq!(world.calls.len(), calls, "the agent never comes to rest");
    let load = *world.load.borrow();
    assert_eq!(load.networks, world.served.len());
    assert_eq!(load.subnets, world.served.values().map(|it| it.subnets.len()).sum::<usize>());
    assert_eq!(load.ports, world.served.values().map(|it| it.ports.len()).sum::<usize>());
    for id in networks {
        let subnets = world.subnets(id).clone();
        let wanted = world.network(id).scheduled && subnets.iter().any(|s| s.enable_dhcp);
        let ours = world.dhcp_ports(id).into_iter().filter(|port| port.device_id != RESERVED);
        assert_eq!(ours.count(), usize::from(wanted));
        assert_eq!(world.served.contains_key(&id), wanted);
        if wanted {
            let ports: Vec<_> = world.network(id).ports.values().map(|r| r.port.clone()).collect();
            assert_eq!((&world.served[&id].ports, &world.served[&id].subnets), (&ports, &subnets));
            assert!(
                ports.iter().all(|port| !port.is_served() || world.reported.contains(&port.id))
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_host_ends_up_equal_to_the_server(steps in proptest::collection::vec(step(), 0..40)) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(converges(steps));
    }
}
