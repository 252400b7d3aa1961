//! However events are ordered, repeated or lost, the host ends where a fresh start would.

use agent_rpc::notify::Notification;
use agent_rpc::resources::{AddressPair, PortStatus};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::World;
use super::cloud::{GROUPS, POLICY, group_id, host_of, mac, port_id};

const PORTS: u8 = 8;

#[derive(Debug, Clone)]
enum Step {
    Boot(u8),
    Bind(u8, Option<u8>),
    SetGroups(u8, u8),
    SetAdminState(u8, bool),
    SetPair(u8, Option<u8>),
    DeletePort(u8),
    AddRule(u8, u16, Option<u8>),
    DeleteRule(u8),
    SetAddress(u8),
    SetDscp(u8),
    SetPolicy(u8, bool),
    SetIsRouter(u8, bool),
    Renumber(u32),

    Plug(u8),
    Unplug(u8),
    AlterTag(u8),

    /// Delivers one push out of turn, and perhaps keeps it to deliver again.
    Push(usize, bool),
    FdbChange,
    Dump,
    Answer(usize),
    Serve,
    Round,
    Settle,
    /// Loses every notification that is on its way.
    Gap,
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    let (port, group) = (|| 0..PORTS, || 0..GROUPS);
    let maybe = |below: u8| proptest::option::weighted(0.8, 0..below);
    prop_oneof![
        4 => port().prop_map(Step::Boot),
        4 => (port(), maybe(3)).prop_map(|(n, host)| Step::Bind(n, host)),
        4 => (port(), 0..8u8).prop_map(|(n, groups)| Step::SetGroups(n, groups)),
        1 => (port(), any::<bool>()).prop_map(|(n, up)| Step::SetAdminState(n, up)),
        1 => (port(), maybe(3)).prop_map(|(n, pair)| Step::SetPair(n, pair)),
        1 => port().prop_map(Step::DeletePort),
        4 => (group(), 1..4u16, maybe(GROUPS + 1)).prop_map(|(n, port, remote)| Step::AddRule(n, port, remote)),
        2 => group().prop_map(Step::DeleteRule),
        1 => (0..3u8).prop_map(Step::SetAddress),
        1 => (0..3u8).prop_map(Step::SetDscp),
        1 => (port(), any::<bool>()).prop_map(|(n, has)| Step::SetPolicy(n, has)),
        1 => (port(), any::<bool>()).prop_map(|(n, is)| Step::SetIsRouter(n, is)),
        1 => (100..103u32).prop_map(Step::Renumber),
        2 => port().prop_map(Step::Plug),
        1 => port().prop_map(Step::Unplug),
        1 => port().prop_map(Step::AlterTag),
        10 => (0..8usize, any::<bool>()).prop_map(|(index, again)| Step::Push(index, again)),
        4 => Just(Step::FdbChange),
        1 => Just(Step::Dump),
        5 => (0..4usize).prop_map(Step::Answer),
        5 => Just(Step::Serve),
        6 => Just(Step::Round),
        2 => Just(Step::Settle),
        1 => prop_oneof![Just(Step::Gap), Just(Step::Restart)],
    ]
}

fn take<T>(items: &mut Vec<T>, index: usize) -> Option<T> {
    (!items.is_empty()).then(|| items.remove(index % items.len()))
}

fn apply(world: &mut World, step: Step) {
    let World { cloud, host, .. } = world;
    match step {
        Step::Boot(n) => {
            cloud.bind(n, Some(0));
            world.plug(n);
        }
        Step::Bind(n, to) => cloud.bind(n, to),
        Step::SetGroups(n, bits) => cloud.change_port(n, |port| {
            port.security_groups =
                (0..GROUPS).filter(|group| bits >> group & 1 == 1).map(group_id).collect();
        }),
        Step::SetAdminState(n, up) => cloud.change_port(n, |port| port.admin_state_up = up),
        Step::SetPair(n, pair) => cloud.change_port(n, |port| {
            let pair = pair.map(|m| AddressPair {
                mac: mac(200 + m),
                prefix: format!("10.2.{m}.0/24").parse().unwrap(),
            });
            port.address_pairs = pair.into_iter().collect();
        }),
        Step::DeletePort(n) => cloud.delete_port(n),
        Step::AddRule(group, port, remote) => cloud.add_rule(group, port, remote),
        Step::DeleteRule(group) => cloud.delete_oldest_rule(group),
        Step::SetAddress(n) => cloud.set_address(n),
        Step::SetDscp(mark) => cloud.set_dscp(mark),
        Step::SetPolicy(n, has) => {
            cloud.change_port(n, |port| port.qos_policy_id = has.then_some(POLICY))
        }
        Step::SetIsRouter(n, is) => cloud.change_port(n, |port| {
            port.device_owner =
                if is { "network:router_interface_distributed" } else { "compute:nova" }.into();
        }),
        Step::Renumber(tag) => cloud.renumber_vlan(tag),
        Step::Plug(n) => world.plug(n),
        Step::Unplug(n) => drop(world.vifs.remove(&n)),
        Step::AlterTag(n) => drop(world.vifs.entry(n).and_modify(|vif| vif.tag = Some(1))),
        Step::Push(index, again) => {
            let push = take(&mut cloud.pushes, index);
            cloud.pushes.extend(push.clone().filter(|_| again));
            host.notify(Notification::Pushes(push.into_iter().collect()));
        }
        Step::FdbChange => {
            take(&mut cloud.fdb_changes, 0).into_iter().for_each(|change| host.notify(change))
        }
        Step::Dump => take(&mut world.dumps, 0).into_iter().for_each(|dump| host.notify(dump)),
        Step::Answer(index) => take(&mut world.answers, index)
            .into_iter()
            .for_each(|answer| host.answer(answer, world.now)),
        Step::Serve => world.serve(),
        Step::Round => drop(world.round()),
        Step::Settle => drop(world.settle()),
        Step::Gap => {
            cloud.pushes.clear();
            cloud.fdb_changes.clear();
            world.dumps.clear();
            host.resync();
        }
        Step::Restart => world.restart(),
    }
}

const MODES: [&str; 4] = [
    "l2_population = true\nenable_distributed_routing = true\nextensions = qos",
    "l2_population = true\n[securitygroup]\nfirewall_driver = openvswitch",
    "l2_population = false\n[securitygroup]\nfirewall_driver = openvswitch",
    "l2_population = true\nexplicitly_egress_direct = true",
];

proptest! {
    #![proptest_config(Config { cases: 160, rng_seed: RngSeed::Fixed(4094), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_history_ends_equal_to_a_full_recompute(
        mode in 0..MODES.len(),
        steps in proptest::collection::vec(step(), 0..120),
    ) {
        let mut world = World::new(MODES[mode]);
        steps.into_iter().for_each(|step| apply(&mut world, step));
        world.settle_for_good();

        for n in 0..PORTS {
            let port = world.cloud.ports.get(&port_id(n));
            let is_here = port.is_some_and(|port| host_of(port) == Some(0));
            let is_router = port.is_some_and(|port| !port.is_compute() && host_of(port).is_some());
            let should_work =
                world.vifs.contains_key(&n) && (is_here || is_router) && port.unwrap().admin_state_up;
            prop_assert_eq!(world.is_open(port_id(n)), should_work, "port {}", n);
            if should_work && is_here {
                prop_assert_eq!(port.unwrap().status, PortStatus::Active, "port {}", n);
            }
        }
        let (flows, vifs, tunnels) = (world.flows.clone(), world.vifs.clone(), world.tunnels.clone());

        world.restart();
        prop_assert_eq!(world.settle_for_good(), 0, "a restart changed flows");

        // With nothing but the tags to start from, everything is computed from the server's state.
        world.restart();
        world.flows = world.flows.map(|_| Default::default());
        world.tunnels.clear();
        world.settle_for_good();
        prop_assert_eq!(world.vifs, vifs);
        prop_assert_eq!(world.tunnels, tunnels);
        for (id, recomputed) in world.flows.iter() {
            let difference = ovs_lib::openflow::diff(flows[id].values(), recomputed.values().cloned());
            prop_assert!(difference.is_empty(), "{:#?}", difference);
        }
    }
}
