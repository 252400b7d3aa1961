//! However events are ordered, repeated or lost, and whatever fails, the host ends where a fresh
//! start would.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use agent_rpc::notify::Notification;
use agent_rpc::resources::{AddressPair, PortStatus};
use neutron_types::LocalVlan;
use ovs_lib::ovsdb::{PortSpec, Vlan};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::cloud::{GROUPS, NETWORKS, PARENT, POLICY, SUBPORTS, group_id, host_of, mac, port_id};
use super::{A_WHILE, FOR_GOOD, SABOTAGED, Simulation};
use crate::config::BridgeId;
use crate::server::News;

/// The instances' own ports, of which the last is the trunk's parent.
const PORTS: u8 = PARENT + 1;

#[derive(Debug, Clone)]
pub(super) enum Step {
    Boot(u8),
    Bind(u8, Option<u8>),
    SetGroups(u8, u8),
    SetAdminState(u8, bool),
    SetPair(u8, Option<u8>),
    SetHint(u8),
    DeletePort(u8),
    AddRule(u8, u16, Option<u8>),
    DeleteRule(u8),
    SetAddress(u8),
    SetQosRules(u8),
    SetPolicy(u8, bool),
    SetNetworkPolicy(u8, bool),
    SetIsRouter(u8, bool),
    Renumber(u32),
    ToggleSubport(usize),
    AddHost(u8),

    Plug(u8),
    Unplug(u8),
    AlterTag(u8),
    AlterHint(u8),
    /// Adds a VIF whose id is no port's, or a port that is no VIF.
    AddStranger(bool, Option<u16>),
    DeleteLink(&'static str),
    LoseFlows(usize),
    SetReachable(usize, bool),
    RestartSwitch,
    FailAfter(u8),
    BreakIptables(bool),
    LoseChains,
    Crowd(u16),

    /// Delivers one push out of turn, and perhaps keeps it to deliver again.
    Push(usize, bool),
    Announcement,
    Dump,
    Serve(usize, bool),
    Answer(usize),
    /// Lets the agent run for so many milliseconds.
    Run(u64),
    /// Ends every fault, and checks the host once it is at rest.
    Settle,
    LoseNotifications,
    /// Starts another agent, without or with the saved state.
    Restart,
    Kill,
}

pub(super) fn step() -> impl Strategy<Value = Step> {
    let (port, group, flag) = (|| 0..PORTS, || 0..GROUPS, any::<bool>);
    let maybe = |below: u8| proptest::option::weighted(0.8, 0..below);
    let links = proptest::sample::select(&["patch-tun", "patch-int", "int-br-phys", "phy-br-phys"]);
    prop_oneof![
        6 => port().prop_map(Step::Boot),
        4 => (port(), maybe(3)).prop_map(|(n, host)| Step::Bind(n, host)),
        4 => (port(), 0..8u8).prop_map(|(n, groups)| Step::SetGroups(n, groups)),
        1 => (port(), flag()).prop_map(|(n, up)| Step::SetAdminState(n, up)),
        1 => (port(), maybe(3)).prop_map(|(n, pair)| Step::SetPair(n, pair)),
        1 => port().prop_map(Step::SetHint),
        1 => (0..PARENT).prop_map(Step::DeletePort),
        4 => (group(), 1..4u16, maybe(GROUPS + 1)).prop_map(|(n, port, remote)| Step::AddRule(n, port, remote)),
        2 => group().prop_map(Step::DeleteRule),
        1 => (0..3u8).prop_map(Step::SetAddress),
        2 => (0..3u8).prop_map(Step::SetQosRules),
        1 => (port(), flag()).prop_map(|(n, has)| Step::SetPolicy(n, has)),
        1 => (0..NETWORKS, flag()).prop_map(|(n, has)| Step::SetNetworkPolicy(n, has)),
        2 => (0..PARENT, flag()).prop_map(|(n, is)| Step::SetIsRouter(n, is)),
        1 => (100..103u32).prop_map(Step::Renumber),
        2 => (0..SUBPORTS.len()).prop_map(Step::ToggleSubport),
        1 => (3..6u8).prop_map(Step::AddHost),

        2 => port().prop_map(Step::Plug),
        1 => port().prop_map(Step::Unplug),
        1 => port().prop_map(Step::AlterTag),
        1 => port().prop_map(Step::AlterHint),
        1 => (flag(), proptest::option::of(1..3u16)).prop_map(|(is_vif, tag)| Step::AddStranger(is_vif, tag)),
        1 => links.prop_map(Step::DeleteLink),
        1 => prop_oneof![(0..3usize).prop_map(Step::LoseFlows), Just(Step::RestartSwitch)],
        1 => (0..3usize, flag()).prop_map(|(bridge, is)| Step::SetReachable(bridge, is)),
        2 => (0..12u8).prop_map(Step::FailAfter),
        1 => flag().prop_map(Step::BreakIptables),
        1 => Just(Step::LoseChains),
        1 => (1..3u16).prop_map(Step::Crowd),

        8 => (0..8usize, flag()).prop_map(|(index, again)| Step::Push(index, again)),
        3 => Just(Step::Announcement),
        1 => Just(Step::Dump),
        5 => (0..4usize, proptest::bool::weighted(0.2)).prop_map(|(index, fails)| Step::Serve(index, fails)),
        5 => (0..4usize).prop_map(Step::Answer),
        10 => proptest::sample::select(&[1, 1, 300, 12_000]).prop_map(Step::Run),
        6 => Just(Step::Settle),
        1 => prop_oneof![Just(Step::LoseNotifications), Just(Step::Restart), Just(Step::Kill)],
    ]
}

fn take<T>(items: &mut Vec<T>, index: usize) -> Option<T> {
    (!items.is_empty()).then(|| items.remove(index % items.len()))
}

pub(super) fn apply(sim: &mut Simulation, step: Step) {
    match step {
        Step::Run(milliseconds) => return sim.run(Duration::from_millis(milliseconds)),
        Step::Settle => return settle_and_check(sim, A_WHILE),
        Step::Restart => return sim.restart(),
        Step::Kill => return sim.kill(),
        _ => {}
    }
    let (cloud, switch) = (&mut *sim.cloud(), &mut *sim.switch());
    let bridge = |index| sim.settings.layout.bridges.ids().nth(index).unwrap();
    match step {
        Step::Boot(n) => {
            cloud.bind(n, Some(0));
            switch.plug(n);
        }
        Step::Bind(n, to) => cloud.bind(n, to),
        Step::SetGroups(n, bits) => cloud.change_port(n, |port| {
            port.security_groups =
                (0..GROUPS).filter(|group| bits >> group & 1 == 1).map(group_id).collect();
        }),
        Step::SetAdminState(n, up) => cloud.change_port(n, |port| port.admin_state_up = up),
        Step::SetPair(n, pair) => cloud.change_port(n, |port| {
            let prefix = |m| format!("10.2.{m}.0/24").parse().unwrap();
            port.address_pairs =
                Vec::from_iter(pair.map(|m| AddressPair { mac: mac(200 + m), prefix: prefix(m) }));
        }),
        Step::SetHint(n) => cloud.change_port(n, |port| {
            _ = port.other_config.insert("tx-steering".into(), "hash".into())
        }),
        Step::DeletePort(n) => cloud.delete_port(n),
        Step::AddRule(group, port, remote) => cloud.add_rule(group, port, remote),
        Step::DeleteRule(group) => cloud.delete_oldest_rule(group),
        Step::SetAddress(n) => cloud.set_address(n),
        Step::SetQosRules(mark) => cloud.set_qos_rules(mark),
        Step::SetPolicy(n, has) => {
            cloud.change_port(n, |port| port.qos_policy_id = has.then_some(POLICY))
        }
        Step::SetNetworkPolicy(n, has) => cloud.set_network_policy(n, has.then_some(POLICY)),
        Step::SetIsRouter(n, is) => cloud.change_port(n, |port| {
            port.device_owner =
                if is { "network:router_interface_distributed" } else { "compute:nova" }.into();
        }),
        Step::Renumber(tag) => cloud.renumber_vlan(tag),
        Step::ToggleSubport(index) => cloud.toggle_subport(SUBPORTS[index]),
        Step::AddHost(n) => cloud.add_host(n),

        Step::Plug(n) => switch.plug(n),
        Step::Unplug(n) => switch.delete_port(&switch.device(n)),
        Step::AlterTag(n) | Step::AlterHint(n) => {
            let Some(vif) = switch.vifs().into_iter().find(|it| it.mac == Some(mac(n))) else {
                return;
            };
            switch.edit(|batch, _| match step {
                Step::AlterTag(_) => _ = batch.edit(vif.port).vlan(Vlan::access(1)),
                _ => _ = batch.edit(vif.interface).other_config([("tx-steering", "thread")]),
            });
        }
        Step::AddStranger(is_vif, tag) => {
            let spec = PortSpec::system(format!("stranger-{is_vif}"))
                .vlan(tag.map(Vlan::access).unwrap_or_default());
            switch.add_port("br-int", if is_vif { spec.vif("nobody", mac(99)) } else { spec });
        }
        Step::DeleteLink(name) => switch.delete_port(name),
        Step::LoseFlows(index) => switch.lose_flows(bridge(index)),
        Step::SetReachable(index, is) => switch.set_reachable(bridge(index), is),
        Step::RestartSwitch => switch.restart(),
        Step::FailAfter(writes) => switch.fails_after = Some(writes),
        Step::BreakIptables(is) => switch.is_iptables_broken = is,
        Step::LoseChains => switch.lose_chains(),
        Step::Crowd(zone) => {
            switch.datapath.crowded_zones = LocalVlan::new(zone).into_iter().collect();
            switch.wake("the datapath");
        }

        Step::Push(index, again) => {
            let push = take(&mut cloud.pushes, index);
            cloud.pushes.extend(push.clone().filter(|_| again));
            cloud
                .transit
                .inbox
                .extend(push.map(|it| News::Notification(Notification::Pushes(vec![it]))));
        }
        Step::Announcement => cloud
            .transit
            .inbox
            .extend(take(&mut cloud.transit.announcements, 0).map(News::Notification)),
        Step::Dump => {
            cloud.transit.inbox.extend(take(&mut cloud.transit.dumps, 0).map(News::Notification))
        }
        Step::Serve(index, fails) => take(&mut cloud.transit.requests, index)
            .into_iter()
            .for_each(|it| cloud.serve(it, fails)),
        Step::Answer(index) => {
            cloud.transit.inbox.extend(take(&mut cloud.transit.answers, index).map(News::Answer))
        }
        Step::LoseNotifications => cloud.lose_notifications(),
        Step::Run(_) | Step::Settle | Step::Restart | Step::Kill => unreachable!(),
    }
}

pub(super) fn end_faults(sim: &Simulation) {
    for bridge in sim.settings.layout.bridges.ids() {
        if !sim.switch().is_reachable[bridge] {
            sim.switch().set_reachable(bridge, true);
        }
    }
    sim.switch().fails_after = None;
    sim.switch().is_iptables_broken = false;
}

fn settle_and_check(sim: &mut Simulation, time: Duration) {
    end_faults(sim);
    sim.settle_for(time);
    check_ports(sim);

    let before = sim.switch().activity();
    sim.round();
    assert_eq!(sim.switch().activity(), before, "a round had work to do that woke nothing");
    assert!(!sim.switch().has_corrected_a_recompute, "a full recompute differed");
}

/// Judges the switch and the server's records by what the cloud wants.
fn check_ports(sim: &Simulation) {
    let (cloud, switch) = (sim.cloud(), sim.switch());
    let is_plugged = |n| switch.replica.port_named(&switch.device(n)).is_some();
    let mut networks = std::collections::BTreeMap::new();
    for n in (0..PORTS).chain(SUBPORTS) {
        let port = cloud.ports.get(&port_id(n));
        let has_vif = match SUBPORTS.contains(&n) {
            true => {
                is_plugged(PARENT)
                    && cloud.trunk.sub_ports.iter().any(|it| it.port_id == port_id(n))
            }
            false => is_plugged(n),
        };
        let is_here = port.is_some_and(|port| host_of(port) == Some(0));
        let is_visitor = port.is_some_and(|port| !port.is_compute() && host_of(port).is_some());
        let should_work = has_vif && (is_here || is_visitor) && port.unwrap().admin_state_up;
        let vlan = switch.open_vlan(n);
        assert_eq!(vlan.is_some(), should_work, "port {n}");
        if let Some(vlan) = vlan {
            assert_eq!(*networks.entry(vlan).or_insert(n % NETWORKS), n % NETWORKS, "port {n}");
            assert!(
                !is_here || port.unwrap().status == PortStatus::Active,
                "port {n} is not reported"
            );
        }
    }
}

/// Between them, they turn every feature on.
pub(super) const MODES: [&str; 5] = [
    "l2_population = true\nenable_distributed_routing = true\nextensions = qos\nexplicitly_egress_direct = true\n\
     [securitygroup]\nfirewall_driver = iptables_hybrid",
    "l2_population = true\nenable_distributed_routing = true\nextensions = qos\n\
     [securitygroup]\nfirewall_driver = openvswitch",
    "l2_population = false\n[securitygroup]\nfirewall_driver = openvswitch",
    "l2_population = false\nextensions = qos\n[securitygroup]\nfirewall_driver = iptables_hybrid",
    "l2_population = true\nexplicitly_egress_direct = true",
];

/// A host at rest that has some of everything.
pub(super) fn busy_host() -> Vec<Step> {
    use Step::*;
    let mut steps =
        vec![AddRule(0, 1, Some(0)), SetQosRules(1), ToggleSubport(0), Bind(7, Some(1))];
    steps.extend([SetGroups(0, 1), SetPolicy(0, true), SetIsRouter(4, true)]);
    steps.extend([0, 2, 4, PARENT].map(Boot));
    steps.push(Settle);
    steps
}

/// In a long history, some other event usually wakes the loop in time. So half of them are short.
fn history() -> impl Strategy<Value = (usize, Vec<Step>)> {
    let steps = |most| proptest::collection::vec(step(), 0..most);
    let alone = steps(12).prop_map(|steps| {
        busy_host()
            .into_iter()
            .chain(steps.into_iter().flat_map(|step| [step, Step::Settle]))
            .collect()
    });
    (0..MODES.len(), prop_oneof![steps(120), alone])
}

/// Runs a history, and checks the host that it leaves.
pub(super) fn live_through((mode, steps): (usize, Vec<Step>)) -> Simulation {
    let mut sim = Simulation::new(MODES[mode]);
    steps.into_iter().for_each(|step| apply(&mut sim, step));
    settle_and_check(&mut sim, A_WHILE);
    sim
}

pub(super) fn assert_equal_to_a_fresh_start(mut sim: Simulation) {
    settle_and_check(&mut sim, FOR_GOOD);
    let flows = sim.switch().flows.clone();
    let contents = sim.switch().contents();
    let meters = sim.switch().meters.clone();

    sim.cloud().lose_notifications();
    assert_eq!(sim.settle_for(FOR_GOOD), 0, "a resync changed flows");
    assert!(!sim.switch().has_corrected_a_recompute, "a full recompute differed");
    sim.restart();
    assert_eq!(sim.settle_for(FOR_GOOD), 0, "a restart changed flows");
    sim.kill();
    assert!(sim.host().is_provisional(), "the saved state is not used");
    assert_eq!(sim.settle_for(A_WHILE), 0, "a restart from saved state changed flows");

    // With nothing but the database to start from, everything is computed from the server's state.
    sim.settings.layout.bridges.ids().for_each(|bridge| sim.switch().lose_flows(bridge));
    sim.restart();
    sim.settle_for(FOR_GOOD);
    let switch = sim.switch();
    assert_eq!((switch.contents(), &switch.meters), (contents, &meters));
    for (id, recomputed) in switch.flows.iter() {
        let difference = ovs_lib::openflow::diff(flows[id].values(), recomputed.values().cloned());
        assert!(difference.is_empty(), "{difference:#?}");
    }
    assert!(!flows[BridgeId::INTEGRATION].is_empty());
}

proptest! {
    #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(4094), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_history_ends_equal_to_a_full_recompute(history in history()) {
        assert_equal_to_a_fresh_start(live_through(history));
    }
}

/// Each row names a signal that wakes the loop or an input of the decisions, a mode, and what happens
/// to a busy host. The property above must hold, and must fail without that signal or input.
#[test]
fn a_history_fails_when_a_wake_up_or_an_invalidation_is_removed() {
    use Step::*;
    let witnesses: [(&str, usize, &[Step]); 24] = [
        ("the database", 1, &[Plug(0)]),
        ("a bridge", 1, &[LoseFlows(0)]),
        ("the datapath", 1, &[Crowd(1)]),
        ("iptables", 0, &[LoseChains]),
        ("ports", 1, &[SetAdminState(0, false)]),
        ("networks", 1, &[Renumber(102)]),
        ("security groups", 1, &[DeleteRule(0)]),
        ("QoS policies", 1, &[SetQosRules(2)]),
        ("tunnel endpoints", 2, &[AddHost(3)]),
        ("tunnel registrations", 4, &[Bind(0, Some(0)), Restart]),
        ("forwarding entries", 1, &[Bind(4, Some(2))]),
        ("DVR MACs", 1, &[AddHost(3)]),
        ("trunks", 1, &[ToggleSubport(1)]),
        ("VIFs", 1, &[AlterTag(2)]),
        ("steering hints", 1, &[AlterHint(0)]),
        ("unusable VIFs", 1, &[AddStranger(true, None)]),
        ("foreign ports", 1, &[AddStranger(false, None)]),
        ("links", 1, &[DeleteLink("int-br-phys")]),
        ("tunnels", 2, &[AddHost(3)]),
        ("iptables rules", 0, &[BreakIptables(true), LoseChains, Run(1)]),
        ("placements", 1, &[SetQosRules(2)]),
        ("port states", 1, &[SetQosRules(2)]),
        ("segments", 1, &[Renumber(102)]),
        ("segments' ports", 1, &[Unplug(0), Settle, Boot(0)]),
    ];
    let holds = |sabotage, mode, steps: &[Step]| {
        let mut sim = live_through((mode, busy_host()));
        SABOTAGED.set(sabotage);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            steps.iter().for_each(|step| apply(&mut sim, step.clone()));
            settle_and_check(&mut sim, A_WHILE);
            assert_equal_to_a_fresh_start(sim);
        }));
        SABOTAGED.set(None);
        outcome.is_ok()
    };
    let unnoticed = witnesses.iter().filter(|&&(name, mode, steps)| {
        !holds(None, mode, steps) || holds(Some(name), mode, steps)
    });
    assert_eq!(Vec::from_iter(unnoticed.map(|(name, ..)| *name)), [""; 0]);
}
