//! The `iptables_hybrid` and `noop` drivers, through the models of the kernel and the switch.

use std::collections::BTreeSet;
use std::net::IpAddr;

use agent_pipeline::firewall::iptables::{
    MARK_REVOKED, MAX_SET_ENTRIES, Netfilter, Plan, Refusal, Step, filters, keeps,
};
use agent_pipeline::firewall::{
    AntiSpoofing, Datagram, Direction, Driver, FilteredPort, Frame, Group, OpenFlowFirewall,
    Payload, Policy, RawRule, Settings, Transport,
};
use agent_pipeline::tables::int;
use ipnet::IpNet;
use neutron_types::{PortId, RuleId};

use crate::bridge;
use crate::cases::{
    Coverage, PORTS, Trial, UPLINK, World, address_group_id, group_id, ip, mac, plain_port, port_id,
};
use crate::kernel::Kernel;
use crate::switch::Switch;

struct Host {
    policy: Policy,
    ledger: agent_pipeline::Ledger,
    switching: OpenFlowFirewall,
    switch: Switch,
    netfilter: Netfilter,
    kernel: Kernel,
}

impl Host {
    fn new(policy: Policy) -> Self {
        let (kernel, switch) = (Kernel::new(), Switch::default());
        let (ledger, switching) = (bridge(&policy), OpenFlowFirewall::default());
        let mut host = Self { policy, ledger, switching, switch, netfilter: kernel.read(), kernel };
        host.update(|_| {});
        host
    }

    /// One pass of the agent.
    fn update(&mut self, mut after_commit: impl FnMut(&Kernel)) -> Plan {
        let (changes, policy) = (self.policy.take_changes(), &self.policy);
        AntiSpoofing::default().update(policy, &changes, &mut self.ledger);
        self.switching.update(policy, &changes, &mut self.ledger);
        self.switch.install(self.ledger.flows());
        let plan = self.netfilter.plan(policy, &self.netfilter.touched(policy, &changes), &changes);
        assert!(plan.steps.len() <= 7);
        for step in plan.steps.iter().chain(&self.netfilter.sweep(policy).steps) {
            self.kernel.run(step, &mut after_commit);
        }
        for &id in &plan.narrowed {
            let zone = self.netfilter.zone(id);
            for entry in self.kernel.tracker.0.iter_mut().filter(|entry| Some(entry.zone) == zone) {
                if !keeps(policy, policy.port(id).unwrap(), entry.mark, &entry.request) {
                    entry.mark |= MARK_REVOKED;
                }
            }
        }
        plan
    }

    fn send(&mut self, Trial { from, frame, .. }: &Trial) -> BTreeSet<u8> {
        let mut passes = |end, direction| {
            end == UPLINK
                || bridge_passes(&self.policy, end, direction, frame)
                    && self.kernel.passes(end, direction, frame)
        };
        if !passes(*from, Direction::Egress) {
            return BTreeSet::new();
        }
        self.switch.learned.clear();
        let switched = self.switch.send(*from, frame).into_iter();
        switched.filter(|&end| passes(end, Direction::Ingress)).collect()
    }

    /// All that the kernel holds, but for the numbers of zones and the order of ports.
    fn contents(&self) -> impl PartialEq + std::fmt::Debug + use<> {
        let mut chains = self.kernel.chains.clone();
        for ((_, _, chain), rules) in &mut chains {
            rules
                .iter_mut()
                .for_each(|rule| rule.truncate(rule.find("--zone").unwrap_or(rule.len())));
            if !chain.contains("000abc") {
                rules.sort();
            }
        }
        (chains, self.kernel.sets.clone(), self.ledger.flows())
    }
}

/// The agent's nftables table for Linux bridges, which stops the protocols that iptables is not shown.
fn bridge_passes(policy: &Policy, end: u8, direction: Direction, frame: &Frame) -> bool {
    let Payload::Other(kind) = frame.payload else { return true };
    !policy.port(port_id(end)).is_some_and(|port| filters(policy, port))
        || policy.settings().permitted_ethertypes.contains(&kind)
        || (kind, direction) == (ovs_lib::flow::eth_type::RARP, Direction::Egress)
}

#[test]
fn rules_give_the_reference_verdicts_before_and_after_an_edit() {
    let (mut coverage, mut by_mac) = (Coverage::default(), 0);
    for seed in 0..64 {
        let mut world = World::new(Driver::Hybrid, seed);
        let mut host = Host::new(world.policy());
        let (mut open, mut kept, mut peers) = (Vec::new(), Vec::new(), BTreeSet::new());
        for _ in 0..100 {
            let trial = world.trial();
            let heard = host.send(&trial);
            coverage.add(&trial, trial.check(&host.policy, &heard));
            if let Some(reply) = trial.reply(&host.policy, &heard) {
                let heard = host.send(&reply);
                coverage.add(&reply, reply.check(&host.policy, &heard));
                // One connection for each pair of addresses, as all share a tracker from here on.
                if peers.insert(addresses(&reply)) {
                    open.push(reply);
                    kept.append(&mut host.kernel.tracker.0);
                }
            }
            host.kernel.tracker.0.clear();
        }

        host.kernel.tracker.0 = kept;
        world.edit();
        world.apply(&mut host.policy);
        host.update(|_| {});
        let edited = world.policy();
        for reply in open {
            by_mac += usize::from(!reply.is_settled_by_a_tracker(&edited));
            let heard = host.send(&reply);
            coverage.add(&reply, reply.check(&host.policy, &heard));
        }
    }
    coverage.assert_at_least(30);
    assert!(by_mac > 0, "no connection was cut for its peer's MAC address");
}

fn addresses(reply: &Trial) -> BTreeSet<IpAddr> {
    reply.answers.iter().flat_map(|(_, request)| [request.src, request.dst]).collect()
}

#[test]
fn noop_checks_only_what_a_port_claims_to_be() {
    let mut spoofed = 0;
    for seed in 0..32 {
        let mut world = World::new(Driver::Noop, seed);
        let mut host = Host::new(world.policy());
        for trial in (0..100).map(|_| world.trial()) {
            host.switch.learned.clear();
            let verdicts = trial.check(&host.policy, &host.switch.send(trial.from, &trial.frame));
            spoofed += usize::from(!verdicts[0].allows());
        }
    }
    assert!((100..1000).contains(&spoofed), "{spoofed}");
}

#[test]
fn updating_equals_compiling_afresh_and_a_restart_changes_nothing() {
    for seed in 0..24 {
        let mut world = World::new(Driver::Hybrid, seed);
        let mut host = Host::new(world.policy());
        for round in 0..8 {
            world.change();
            world.apply(&mut host.policy);
            host.update(|_| {});
            assert_eq!(host.contents(), Host::new(world.policy()).contents(), "seed {seed}");
            if round % 3 == 2 {
                (host.policy, host.netfilter) = (world.policy(), host.kernel.read());
                host.update(|_| panic!("a restart changed the kernel, seed {seed}"));
            }
        }
    }
}

#[test]
fn between_commits_a_packet_is_treated_as_both_policies_would() {
    let (mut checked, mut staged) = (0, 0);
    for seed in 0..24 {
        let mut world = World::new(Driver::Hybrid, seed);
        let mut host = Host::new(world.policy());
        let mut before = host.kernel.clone();
        world.edit();
        let mut after = Host::new(world.policy()).kernel;
        let mut agreed = Vec::new();
        for trial in (0..40).map(|_| world.trial()) {
            for (end, direction) in PORTS
                .into_iter()
                .map(|end| (end, Direction::Ingress))
                .chain([(trial.from, Direction::Egress)])
            {
                let [old, new] =
                    [&mut before, &mut after].map(|kernel| afresh(kernel, end, direction, &trial));
                agreed.extend((old == new).then_some((end, direction, trial, old)));
            }
        }
        world.apply(&mut host.policy);
        if seed % 2 == 0 {
            // The edit was made while the agent was down.
            (host.policy, host.netfilter) = (world.policy(), host.kernel.read());
        }
        host.update(|kernel| {
            staged += usize::from(kernel.sets.keys().any(|name| name.ends_with("-n")));
            let mut kernel = kernel.clone();
            for (end, direction, trial, expected) in &agreed {
                assert_eq!(
                    afresh(&mut kernel, *end, *direction, trial),
                    *expected,
                    "seed {seed}: {trial:?}"
                );
                checked += 1;
            }
        });
    }
    assert!(checked > 10_000 && staged > 10, "{checked} packets, {staged} states with stand-ins");
}

fn afresh(kernel: &mut Kernel, end: u8, direction: Direction, trial: &Trial) -> bool {
    kernel.tracker.0.clear();
    kernel.passes(end, direction, &trial.frame)
}

fn listed_peers(count: u32) -> Option<Vec<IpNet>> {
    Some((1..=count).map(|number| IpNet::from(IpAddr::from(number.to_be_bytes()))).collect())
}

/// Ports 1 and 2, each with a group of its own. The first allows an address group.
fn two_ports() -> Host {
    let mut policy = Policy::new(Settings::new(Driver::Hybrid));
    let mut rule = RawRule::new(RuleId::from_u128(1), "ingress", "IPv4");
    rule.remote_address_group = Some(address_group_id(1));
    policy.set_group(group_id(1), Some(Group::new(true, vec![rule])));
    policy.set_address_group(address_group_id(1), listed_peers(100));
    for end in [1, 2] {
        let mut port = plain_port(end);
        port.groups.insert(group_id(end));
        policy.set_port(port_id(end), Some(port));
    }
    Host::new(policy)
}

#[test]
fn a_change_touches_only_its_own_set_entry_or_chain() {
    let mut host = two_ports();
    host.policy.set_address_group(address_group_id(1), listed_peers(101));
    let plan = host.update(|_| {});
    assert_eq!(plan.steps, [Step::Sets("add NIPv400010000-0000-0000-0000- 0.0.0.101/32\n".into())]);
    assert!(plan.narrowed.is_empty() && plan.widened == [port_id(1)].into());

    let rule = RawRule::new(RuleId::from_u128(2), "egress", "IPv6");
    host.policy.set_group(group_id(2), Some(Group::new(true, vec![rule])));
    let [Step::Rules(_, script)] = &host.update(|_| {}).steps[..] else {
        panic!("more than one run")
    };
    let mut lines = script.lines().filter(|line| !["*filter", "COMMIT"].contains(line));
    assert!(lines.all(|line| line.contains("neutron-openvswi-o02000abc-0 ")), "{script}");
}

fn edit_port(host: &mut Host, end: u8, edit: impl FnOnce(&mut FilteredPort)) {
    let mut port = host.policy.port(port_id(end)).cloned().unwrap_or_else(|| plain_port(end));
    edit(&mut port);
    host.policy.set_port(port_id(end), Some(port));
    host.update(|_| {});
}

/// The targets of the rules that name a port.
fn targets(host: &Host, end: u8) -> BTreeSet<&str> {
    let rules = host.kernel.chains.values().flatten();
    let own = rules.filter(|rule| rule.contains(&port_id(end).prefix(10)));
    own.map(|rule| rule.split_once("-j ").unwrap().1).collect()
}

#[test]
fn each_port_gets_what_its_own_driver_needs() {
    for driver in [Driver::Hybrid, Driver::OpenFlow] {
        let mut host = Host::new(Policy::new(Settings::new(driver)));
        let checks_claims = |host: &Host| {
            let flows = host.ledger.flows().into_iter();
            flows.filter(|it| it.key.table == int::ARP_SPOOF).count() > 1
        };
        edit_port(&mut host, 1, |port| port.driver = Some(Driver::Hybrid));
        let found = host.kernel.read().filters();
        assert!(found.contains(port_id(1)) && !found.contains(port_id(2)));
        assert!(host.netfilter.zone(port_id(1)).is_some() && checks_claims(&host));

        edit_port(&mut host, 1, |port| port.driver = Some(Driver::OpenFlow));
        assert_eq!(targets(&host, 1), ["ACCEPT"].into());
        assert!(!host.kernel.read().filters().contains(port_id(1)));
        assert!(host.netfilter.zone(port_id(1)).is_none() && !checks_claims(&host));

        edit_port(&mut host, 1, |port| port.has_linux_bridge = false);
        assert_eq!(targets(&host, 1), [].into());
    }
}

#[test]
fn flows_alone_need_no_chain() {
    let mut host = Host::new(Policy::new(Settings::new(Driver::OpenFlow)));
    edit_port(&mut host, 1, |port| port.has_linux_bridge = false);
    assert_eq!(host.kernel.chains, Kernel::new().chains);
    edit_port(&mut host, 2, |_| {});
    assert_eq!(targets(&host, 2), ["ACCEPT"].into());
}

#[test]
fn without_security_groups_every_driver_still_stops_spoofing() {
    for (driver, own) in [(Driver::Hybrid, Driver::OpenFlow), (Driver::OpenFlow, Driver::Hybrid)] {
        let mut settings = Settings::new(driver);
        settings.enable_security_group = false;
        let mut host = Host::new(Policy::new(settings));
        edit_port(&mut host, 1, |port| port.driver = Some(own));
        let forged = Frame::new(mac(9), mac(2), Payload::Other(0x88b5));
        for (frame, passes) in
            [(Frame::new(mac(1), forged.dst, forged.payload), true), (forged, false)]
        {
            assert_eq!(host.policy.judge(port_id(1), Direction::Egress, &frame).allows(), passes);
            assert_eq!(host.switch.send(1, &frame).contains(&UPLINK), passes);
        }
    }
}

#[test]
fn a_port_is_judged_as_its_own_driver_filters() {
    let mut host = two_ports();
    let mut dccp = RawRule::new(RuleId::from_u128(2), "ingress", "IPv4");
    (dccp.protocol, dccp.port_range_min, dccp.port_range_max) = (Some("dccp"), Some(9), Some(9));
    host.policy.set_group(group_id(2), Some(Group::new(true, vec![dccp])));
    let packet = Datagram::new(ip(false, 1), ip(false, 2), 33, Transport::Ports(1, 9));
    for driver in [Driver::Hybrid, Driver::OpenFlow] {
        edit_port(&mut host, 2, |port| port.driver = Some(driver));
        let frame = Frame::new(mac(1), mac(2), Payload::Ip(packet));
        let verdict = host.policy.judge(port_id(2), Direction::Ingress, &frame);
        assert_eq!(verdict.allows(), driver == Driver::Hybrid);
    }
}

#[test]
fn a_zone_is_flushed_before_it_gets_a_new_owner() {
    let mut host = two_ports();
    assert_eq!([1, 2].map(|end| host.netfilter.zone(port_id(end))), [Some(4097), Some(4098)]);
    host.policy.set_port(port_id(2), None);
    host.update(|_| {});
    host.policy.set_port(port_id(3), Some(plain_port(3)));
    assert_eq!(host.update(|_| {}).steps[0], Step::FlushZones([4098].into()));
    assert_eq!(host.netfilter.zone(port_id(3)), Some(4098));
}

/// Until the commit, the last owner's packets would fill the zone again behind the flush.
#[test]
fn a_zone_gets_no_new_owner_while_a_rule_still_leads_to_it() {
    let mut host = two_ports();
    host.policy.set_group(group_id(2), Some(Group::new(false, vec![])));
    host.policy.set_port(port_id(3), Some(plain_port(3)));
    assert_eq!(host.update(|_| {}).steps[0], Step::FlushZones([4099].into()));
    assert_eq!([2, 3].map(|end| host.netfilter.zone(port_id(end))), [None, Some(4099)]);
}

#[test]
fn a_port_cannot_take_over_the_chains_of_another() {
    let mut host = two_ports();
    let twin = PortId::from_u128(port_id(1).as_u128() + 1);
    host.policy.set_port(twin, Some(plain_port(3)));
    let plan = host.update(|_| {});
    assert_eq!((plan.steps, plan.refused), (vec![], vec![(twin, Refusal::NameTaken(port_id(1)))]));
}

#[test]
fn a_remote_that_outgrows_its_set_moves_to_a_large_one() {
    let mut host = two_ports();
    let admits = |kernel: &Kernel, number: u32| {
        let packet =
            Datagram::new(number.to_be_bytes().into(), ip(false, 1), 253, Transport::Opaque);
        let frame = Frame::new(mac(UPLINK), mac(1), Payload::Ip(packet));
        kernel.clone().passes(1, Direction::Ingress, &frame)
    };
    let size = MAX_SET_ENTRIES as u32;
    for (count, is_large) in [(size, false), (size + 1, true), (size + 2, true), (5, true)] {
        host.policy.set_address_group(address_group_id(1), listed_peers(count));
        assert!(host.update(|_| {}).overflowing.is_empty());
        assert!(admits(&host.kernel, count) && !admits(&host.kernel, count + 1));
        let sets: Vec<_> = host.kernel.sets.keys().map(|name| name.ends_with("-l")).collect();
        assert_eq!(sets, [is_large]);
        let again = host.kernel.read().plan(&host.policy, &[port_id(1)], &Default::default());
        assert_eq!(again.steps, [], "a restart");
    }
}
