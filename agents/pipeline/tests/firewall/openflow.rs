//! The `openvswitch` driver's flows, through the model of the switch.

use agent_pipeline::Ledger;
use agent_pipeline::firewall::Direction::{Egress, Ingress};
use agent_pipeline::firewall::{
    AddressPair, AntiSpoofing, Datagram, Driver, Frame, Group, Member, OpenFlowFirewall, Payload,
    Policy, RawRule, Settings, Transport,
};
use agent_pipeline::tables::int;
use neutron_types::{MacAddr, PortId, RuleId};
use ovs_lib::flow::{Action, Field, Flow, OfPort};

use crate::bridge;
use crate::cases::{Coverage, UPLINK, World, group_id, ip, mac, plain_port, port_id};
use crate::switch::Switch;

pub(crate) struct Host {
    pub(crate) policy: Policy,
    firewall: OpenFlowFirewall,
    ledger: Ledger,
}

impl Host {
    pub(crate) fn new(policy: Policy) -> Self {
        Self { ledger: bridge(&policy), policy, firewall: OpenFlowFirewall::default() }
    }

    /// Returns how many flows changed.
    fn update(&mut self) -> usize {
        let changes = self.policy.take_changes();
        self.firewall.update(&self.policy, &changes, &mut self.ledger);
        AntiSpoofing::default().update(&self.policy, &changes, &mut self.ledger);
        self.ledger.take_changes().len()
    }

    pub(crate) fn flows(&mut self) -> Vec<Flow> {
        self.update();
        self.ledger.flows()
    }
}

#[test]
fn flows_give_the_reference_verdicts_before_and_after_an_edit() {
    let mut coverage = Coverage::default();
    for seed in 0..64 {
        let mut world = World::new(Driver::OpenFlow, seed);
        let (mut host, mut switch) = (Host::new(world.policy()), Switch::default());
        switch.install(host.flows());
        let mut open = Vec::new();
        for _ in 0..150 {
            let trial = world.trial();
            let heard = switch.send(trial.from, &trial.frame);
            coverage.add(&trial, trial.check(&host.policy, &heard));
            if let Some(reply) = trial.reply(&host.policy, &heard) {
                coverage
                    .add(&reply, reply.check(&host.policy, &switch.send(reply.from, &reply.frame)));
                open.push((trial, reply, switch.tracker.clone()));
            }
            switch.tracker.0.clear();
            switch.learned.clear();
        }

        world.edit();
        world.apply(&mut host.policy);
        switch.install(host.flows());
        for (trial, reply, tracker) in open {
            switch.tracker = tracker;
            for packet in [reply, trial] {
                switch.learned.clear();
                let heard = switch.send(packet.from, &packet.frame);
                coverage.add(&packet, packet.check(&host.policy, &heard));
            }
        }
    }
    coverage.assert_at_least(100);
}

#[test]
fn reassembly_lets_out_nothing_that_a_guest_may_not_send() {
    let naming = |kind| {
        let mut rule = RawRule::new(RuleId::from_u128(1), "egress", "IPv6");
        (rule.protocol, rule.port_range_min) = (Some("icmp"), kind);
        rule
    };
    let forged = Transport::Advertisement("fd00::2".parse().unwrap());
    for stateful in [true, false] {
        let mut host = Host::new(Policy::new(Settings::new(Driver::OpenFlow)));
        let rules = [None, Some(134), Some(136), Some(200)].map(naming);
        host.policy.set_group(group_id(1), Some(Group::new(stateful, rules.into())));
        let mut port = plain_port(1);
        port.groups.insert(group_id(1));
        host.policy.set_port(port_id(1), Some(port));
        let mut switch = Switch::default();
        switch.install(host.flows());

        for (transport, passes) in
            [(Transport::Icmp(200, 0), true), (Transport::Icmp(134, 0), false), (forged, false)]
        {
            let packet = Datagram::new(ip(true, 1), ip(true, UPLINK), 58, transport);
            let frame = Frame::new(mac(1), mac(UPLINK), Payload::Ip(packet));
            let heard = switch.send_as_fragment(1, &frame);
            assert_eq!(heard.contains(&UPLINK), passes, "{transport:?}, stateful: {stateful}");
        }
    }
}

/// The kernel's tracker makes one packet of a set of fragments, however often it is shown them.
#[test]
fn fragments_for_a_shared_address_reach_each_holder_through_its_own_rules() {
    let udp = |port| {
        let mut rule = RawRule::new(RuleId::from_u128(1), "ingress", "IPv4");
        (rule.protocol, rule.port_range_min, rule.port_range_max) = (Some("udp"), Some(53), port);
        rule
    };
    for stateful in [true, false] {
        let mut host = Host::new(Policy::new(Settings::new(Driver::OpenFlow)));
        for (end, last) in [(1, 53), (2, 54), (3, 53)] {
            let group = Group::new(stateful, vec![udp(Some(last))]);
            host.policy.set_group(group_id(end), Some(group));
            let mut port = plain_port(end);
            port.groups.insert(group_id(end));
            port.address_pairs.push(AddressPair::new(mac(7), ip(false, 7)));
            host.policy.set_port(port_id(end), Some(port));
        }
        let mut open = plain_port(4);
        open.port_security = false;
        host.policy.set_port(port_id(4), Some(open));
        let mut switch = Switch::default();
        switch.install(host.flows());

        for from in [4, UPLINK] {
            for (port, expected) in [(53, &[1, 2, 3][..]), (54, &[2]), (55, &[])] {
                let ports = Transport::Ports(40_000, port);
                let packet = Datagram::new(ip(false, from), ip(false, 7), 17, ports);
                let frame = Frame::new(mac(from), mac(7), Payload::Ip(packet));
                let heard = switch.send_as_fragment(from, &frame);
                let holders: Vec<_> = heard.into_iter().filter(|end| *end < 4).collect();
                assert_eq!(holders, expected, "from {from} to port {port}, stateful: {stateful}");
            }
        }
    }
}

#[test]
fn updating_equals_compiling_afresh() {
    for seed in 0..40 {
        let mut world = World::new(Driver::OpenFlow, seed);
        let mut host = Host::new(world.policy());
        for _ in 0..12 {
            world.change();
            world.apply(&mut host.policy);
            assert_eq!(host.flows(), Host::new(world.policy()).flows(), "seed {seed}");
            world.apply(&mut host.policy);
            assert!(host.policy.take_changes().is_empty(), "an equal value is a change");
        }
    }
}

/// Whether the flow lies below those of Neutron's agent, which decide every tracked packet of its
/// ports at priority 40 or more, and can only hand a packet to our rules in the same table.
fn only_resumes_our_rules(flow: &Flow) -> bool {
    let table = flow.key.table;
    [int::EGRESS_RULES, int::INGRESS_RULES].contains(&table)
        && flow.key.priority < 40
        && matches!(&flow.actions[..], [Action::SetField(_), next] if *next == Action::resubmit(table))
}

/// Neutron's agent overwrites the flows that have its own keys, and sweeps all tables but one.
#[test]
fn every_flow_is_overwritten_swept_or_inert_after_a_hand_back() {
    for seed in 0..12 {
        let policy = World::new(Driver::OpenFlow, seed).policy();
        let (base, flows) = (bridge(&policy).flows(), Host::new(policy).flows());
        for flow in flows.iter().filter(|flow| !base.contains(flow)) {
            let (table, priority) = (flow.key.table, flow.key.priority);
            let staged =
                flow.key.matches.get_masked(Field::reg(0)).is_some_and(|(stage, _)| stage != 0);
            let theirs = match table {
                int::DISPATCH => [2, 89, 100].contains(&priority),
                int::EGRESS_ACCEPTED if priority == 100 => true,
                int::EGRESS_OUTPUT => [1, 12].contains(&priority),
                _ => priority <= 1 && flow.key.matches.is_empty(),
            };
            let is_inert = (staged && table != int::EGRESS_OUTPUT) || only_resumes_our_rules(flow);
            assert!(theirs || is_inert, "{flow}");
        }
    }
}

#[test]
fn under_another_driver_the_table_that_is_never_swept_stays_empty() {
    // These seeds have no snooping, so flows switch.
    for seed in 3..7 {
        let flows = Host::new(World::new(Driver::Hybrid, seed).policy()).flows();
        assert!(flows.iter().any(|flow| flow.key.table == int::EGRESS_HOOK), "seed {seed}");
        assert_eq!(flows.iter().find(|flow| flow.key.table == int::EGRESS_OUTPUT), None);
    }
}

/// tc refuses a flow that matches any of these, and the classifier has no trie to keep them wide.
#[test]
fn no_whole_packet_is_compared_with_its_connections_record() {
    let record = [
        Field::CT_NW_PROTO,
        Field::CT_NW_SRC,
        Field::CT_NW_DST,
        Field::CT_IPV6_SRC,
        Field::CT_IPV6_DST,
        Field::CT_TP_SRC,
        Field::CT_TP_DST,
    ];
    let mut replies = 0;
    for seed in 0..16 {
        let mut world = World::new(Driver::OpenFlow, seed);
        let (mut host, mut switch) = (Host::new(world.policy()), Switch::default());
        switch.install(host.flows());
        for _ in 0..100 {
            let mut next = Some(world.trial());
            while let Some(trial) = next {
                let heard = switch.send(trial.from, &trial.frame);
                assert!(record.iter().all(|field| !switch.compared.contains(field)), "{trial:?}");
                assert!(switch.recirculations <= 1, "{trial:?}");
                next = trial.reply(&host.policy, &heard).filter(|_| trial.answers.is_none());
                replies += usize::from(next.is_some());
            }
        }
    }
    assert!(replies > 50, "{replies}");
}

/// The error comes from a router on the way, so its own source says nothing about the peer.
#[test]
fn an_icmp_error_passes_for_as_long_as_its_connection_is_allowed() {
    let mut passed = [0, 0];
    for seed in 0..80 {
        let world = World::new(Driver::OpenFlow, seed);
        let (mut host, mut switch) = (Host::new(world.policy()), Switch::default());
        let Some(port) = host.policy.port(port_id(1)).filter(|port| host.policy.filters(port))
        else {
            continue;
        };
        if host.policy.is_stateless(port) {
            continue;
        }
        switch.install(host.flows());
        for (v6, peer, opened) in
            [(false, 2, Ingress), (true, 3, Ingress), (false, 3, Egress), (true, 2, Egress)]
        {
            let (own, far) = (ip(v6, 1), ip(v6, peer));
            let ((src, dst), macs) = match opened {
                Ingress => ((far, own), (mac(UPLINK), mac(1))),
                Egress => ((own, far), (mac(1), mac(UPLINK))),
            };
            let request = Datagram::new(src, dst, 6, Transport::Ports(40_000, 1023));
            let opener = Frame::new(macs.0, macs.1, Payload::Ip(request));
            let is_allowed = host.policy.judge(port_id(1), opened, &opener).allows();
            let (protocol, kind) = if v6 { (58, 2) } else { (1, 3) };
            let error = Datagram::new(ip(v6, 200), own, protocol, Transport::Icmp(kind, 4));
            let error = Frame::new(mac(UPLINK), mac(1), Payload::Ip(error));
            let heard = switch.send_error(UPLINK, &error, request, opened == Ingress);
            assert_eq!(heard.contains(&1), is_allowed, "seed {seed}: {request:?}");
            passed[usize::from(is_allowed)] += 1;
        }
    }
    assert!(passed.iter().all(|&count| count > 20), "{passed:?}");
}

/// Every port has a group of its own besides the common one, so no two have the same set.
fn crowded(ports: u16, rules: u16, members: u16) -> Host {
    let mut policy = Policy::new(Settings::new(Driver::OpenFlow));
    policy.set_group(group_id(1), Some(from_members(rules)));
    for number in 1..=ports {
        let (mut port, [high, low]) = (plain_port(1), number.to_be_bytes());
        (port.ofport, port.mac) =
            (OfPort::new(number.into()), MacAddr::new([2, 0, 0, 0, high, low]));
        port.fixed_ips = vec![[10, 1, high, low].into()];
        port.groups =
            [group_id(1), neutron_types::SecurityGroupId::from_u128(number.into())].into();
        policy.set_port(PortId::from_u128(number.into()), Some(port));
    }
    (0..members).for_each(|number| add_member(&mut policy, number));
    let mut host = Host::new(policy);
    host.update();
    host
}

fn from_members(rules: u16) -> Group<'static> {
    let rule = |port: u16| {
        let mut rule = RawRule::new(RuleId::from_u128(port.into()), "ingress", "IPv4");
        (rule.protocol, rule.remote_group) = (Some("tcp"), Some(group_id(2)));
        (rule.port_range_min, rule.port_range_max) = (Some(port.into()), Some(port.into()));
        rule
    };
    Group::new(true, (1..=rules).map(rule).collect())
}

fn add_member(policy: &mut Policy, number: u16) {
    let [high, low] = number.to_be_bytes();
    let member = Member::new([[10, 2, high, low].into()], []);
    policy.set_member(group_id(2), PortId::from_u128(number.into()), Some(member));
}

#[test]
fn flows_grow_as_ports_plus_rules_plus_members() {
    let (small, large) = (crowded(1, 1, 1), crowded(101, 201, 301));
    assert_eq!(large.ledger.len() - small.ledger.len(), 100 * 10 + 200 * 3 + 300 * 2);
}

#[test]
fn one_member_is_two_flows_and_one_rule_is_three() {
    let mut host = crowded(20, 100, 1000);
    add_member(&mut host.policy, 1000);
    assert_eq!(host.update(), 2);
    host.policy.set_member(group_id(2), PortId::from_u128(0), None);
    assert_eq!(host.update(), 2);
    host.policy.set_group(group_id(1), Some(from_members(101)));
    assert_eq!(host.update(), 3);

    // Nor are the other members compiled again: an empty ledger is told of just the one.
    host.ledger = Ledger::default();
    add_member(&mut host.policy, 1001);
    assert_eq!(host.update(), 2);
}
