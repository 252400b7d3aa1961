//! Where the `openvswitch` driver's flows send a frame, through the model of the switch.

use std::collections::BTreeSet;
use std::net::IpAddr;

use agent_pipeline::firewall::{
    Bystander, Datagram, Driver, Frame, Group, Limit, Member, Payload, Policy, RawRule, Settings,
    Snooping, Transport,
};
use neutron_types::{LocalVlan, MacAddr, PortId, RuleId, SecurityGroupId};
use ovs_lib::flow::OfPort;

use crate::cases::{UPLINK, group_id, ip, mac, plain_port, port_id};
use crate::openflow::Host;
use crate::switch::Switch;

fn allowing(port: i64) -> RawRule<'static> {
    let mut rule = RawRule::new(RuleId::from_u128(port as u128), "ingress", "IPv4");
    (rule.protocol, rule.port_range_min, rule.port_range_max) =
        (Some("udp"), Some(port), Some(port));
    rule
}

/// Ports 1 to 3 may send anything and receive on port 53. Port 4 has no port security.
fn network() -> Host {
    network_with(Settings::new(Driver::OpenFlow))
}

/// The same on a switch that snoops, and is therefore left some of the switching.
fn snooping_network() -> Host {
    let mut settings = Settings::new(Driver::OpenFlow);
    settings.igmp_snooping = true;
    network_with(settings)
}

fn network_with(settings: Settings) -> Host {
    let mut policy = Policy::new(settings);
    let rules = vec![allowing(53), RawRule::new(RuleId::from_u128(0), "egress", "IPv4")];
    policy.set_group(group_id(1), Some(Group::new(true, rules)));
    for end in 1..=4 {
        let mut port = plain_port(end);
        (port.groups, port.port_security) = ([group_id(1)].into(), end < 4);
        policy.set_port(port_id(end), Some(port));
    }
    Host::new(policy)
}

fn switch_of(host: &mut Host) -> Switch {
    let mut switch = Switch::default();
    switch.install(host.flows());
    switch
}

fn udp(from: u8, (dst_mac, dst): (MacAddr, IpAddr), port: u16) -> Frame {
    let packet = Datagram::new(ip(false, from), dst, 17, Transport::Ports(40_000, port));
    Frame::new(mac(from), dst_mac, Payload::Ip(packet))
}

fn heard(switch: &mut Switch, from: u8, to: (MacAddr, IpAddr), port: u16) -> Vec<u8> {
    switch.send(from, &udp(from, to, port)).into_iter().collect()
}

fn at(end: u8) -> (MacAddr, IpAddr) {
    (mac(end), ip(false, end))
}

#[test]
fn a_replicated_port_is_reached_wherever_it_was_last_heard() {
    for is_filtered in [true, false] {
        let mut host = network();
        let mut port = host.policy.port(port_id(1)).unwrap().clone();
        (port.replicated, port.trusted) = (true, !is_filtered);
        host.policy.set_port(port_id(1), Some(port));
        let mut switch = switch_of(&mut host);
        assert_eq!(heard(&mut switch, 2, at(1), 53), [1, 4, UPLINK]);
        for place in [UPLINK, 1, UPLINK] {
            switch.send(place, &udp(1, at(3), 53));
            assert_eq!(heard(&mut switch, 2, at(1), 53), [place]);
        }
    }
}

#[test]
fn a_leaving_port_keeps_its_frames_when_its_target_has_been_heard() {
    for is_filtered in [true, false] {
        let mut host = network();
        let mut port = host.policy.port(port_id(1)).unwrap().clone();
        (port.replicated, port.leaving, port.port_security) = (true, true, is_filtered);
        host.policy.set_port(port_id(1), Some(port));
        let mut switch = switch_of(&mut host);
        switch.send(UPLINK, &udp(1, at(3), 53));
        assert_eq!(heard(&mut switch, 2, at(1), 53), [1, UPLINK]);
        assert_eq!(heard(&mut switch, 2, at(1), 54).contains(&1), !is_filtered);
        assert_eq!(switch.send(UPLINK, &udp(9, at(1), 53)), [1].into());
        switch.send(1, &udp(1, at(3), 53));
        assert_eq!(heard(&mut switch, 2, at(1), 53), [1]);
    }
}

#[test]
fn no_one_can_draw_off_the_frames_of_a_port_that_stays() {
    let mut switch = switch_of(&mut network());
    for thief in [4, UPLINK] {
        switch.send(thief, &udp(1, at(3), 53));
        assert_eq!(heard(&mut switch, 2, at(1), 53), [1]);
    }
}

#[test]
fn a_vif_that_has_lost_the_last_filter_of_its_segment_is_sent_nothing() {
    let mut host = snooping_network();
    (1..=3).for_each(|end| host.policy.set_port(port_id(end), None));
    assert!(heard(&mut switch_of(&mut host), 4, at(1), 54).contains(&1), "the switch floods");
    host.policy.set_bystanders([(LocalVlan::MIN, Bystander::Shut, OfPort::new(1))].into());
    assert_eq!(heard(&mut switch_of(&mut host), 4, at(1), 54), [UPLINK]);
}

#[test]
fn a_port_that_lacks_its_iptables_rules_is_sent_nothing() {
    let mut host = network();
    let mut port = host.policy.port(port_id(2)).unwrap().clone();
    (port.driver, port.has_linux_bridge) = (Some(Driver::Hybrid), true);
    host.policy.set_port(port_id(2), Some(port));
    let everyone = (MacAddr::BROADCAST, [10, 0, 0, 255].into());
    for is_protected in [true, false, true] {
        host.policy.set_unprotected((!is_protected).then_some(port_id(2)).into_iter().collect());
        let mut switch = switch_of(&mut host);
        let hears = [at(2), everyone].map(|to| heard(&mut switch, UPLINK, to, 53).contains(&2));
        assert_eq!(hears, [is_protected; 2]);
    }
}

#[test]
fn a_port_that_is_not_neutrons_is_switched_like_an_open_one() {
    let mut host = network();
    host.policy.set_port(port_id(4), None);
    host.policy.set_bystanders([(LocalVlan::MIN, Bystander::Foreign, OfPort::new(4))].into());
    let mut switch = switch_of(&mut host);
    assert_eq!([53, 54].map(|port| heard(&mut switch, 4, at(1), port)), [vec![1], vec![]]);
    assert_eq!(heard(&mut switch, 1, at(4), 80), [4]);
}

#[test]
fn a_routers_frame_for_an_unknown_address_reaches_no_port_with_port_security() {
    let mut host = network();
    let mut router = host.policy.port(port_id(1)).unwrap().clone();
    router.trusted = true;
    host.policy.set_port(port_id(1), Some(router));
    let mut switch = switch_of(&mut host);
    assert_eq!(heard(&mut switch, 1, at(9), 53), [4, UPLINK]);
    assert_eq!(heard(&mut switch, 1, at(2), 53), [2]);
}

#[test]
fn snooped_multicast_reaches_listeners_and_routers_through_their_rules() {
    let group = |last| (MacAddr::new([1, 0, 0x5e, 0, 0, last]), IpAddr::from([239, 0, 0, last]));
    let local = (group(5).0, [224, 0, 0, 5].into());
    let (mut host, mut snooping) = (snooping_network(), Snooping::default());
    snooping.groups.insert((LocalVlan::MIN, group(1).1), [OfPort::new(2), OfPort::new(4)].into());
    snooping.routers.insert((LocalVlan::MIN, OfPort::new(3)));
    let mut send = |snooping: &Snooping, to, port| {
        host.policy.set_snooping(Some(snooping.clone()));
        heard(&mut switch_of(&mut host), 1, to, port)
    };
    assert_eq!(send(&snooping, group(1), 53), [2, 3, 4]);
    assert_eq!(send(&snooping, group(1), 54), [4]);
    assert_eq!(send(&snooping, group(2), 53), [3]);
    assert_eq!(send(&snooping, local, 53), [2, 3, 4, UPLINK]);
    snooping.floods_uplinks = true;
    assert_eq!(send(&snooping, group(2), 53), [3, UPLINK]);
    snooping.floods_unregistered = true;
    assert_eq!(send(&snooping, group(2), 53), [2, 3, 4, UPLINK]);
    snooping.groups.clear();
    assert_eq!(send(&snooping, group(1), 54), [4, UPLINK]);
}

/// No two ports have the same groups, so each needs a search of its own.
#[test]
fn a_broadcast_passes_the_rules_of_a_thousand_ports_within_the_switchs_allowance() {
    let mut host = network();
    let numbers = 300..1300_u16;
    for number in numbers.clone() {
        let group = SecurityGroupId::from_u128(number.into());
        let rules = vec![allowing(100 + i64::from(number % 2))];
        host.policy.set_group(group, Some(Group::new(true, rules)));
        let (mut port, [high, low]) = (plain_port(1), number.to_be_bytes());
        (port.ofport, port.mac) =
            (OfPort::new(number.into()), MacAddr::new([2, 0, 0, 0, high, low]));
        port.groups = [group].into();
        host.policy.set_port(PortId::from_u128(number.into()), Some(port));
    }
    let mut switch = switch_of(&mut host);
    switch.send(1, &udp(1, (MacAddr::BROADCAST, [10, 0, 0, 255].into()), 100));
    let allowed = numbers.step_by(2).map(u32::from).chain([4, UPLINK.into()]);
    assert_eq!(switch.outputs, allowed.collect::<BTreeSet<_>>());
}

#[test]
fn a_segment_may_have_more_ports_than_one_flow_has_room_for() {
    let mut host = network();
    let numbers = 300..5300_u16;
    for number in numbers.clone() {
        let (mut port, [high, low]) = (plain_port(1), number.to_be_bytes());
        (port.ofport, port.mac) =
            (OfPort::new(number.into()), MacAddr::new([2, 0, 0, 0, high, low]));
        port.port_security = false;
        host.policy.set_port(PortId::from_u128(number.into()), Some(port));
    }
    assert!(host.flows().iter().all(|flow| flow.actions.len() < 2000));
    let mut switch = switch_of(&mut host);
    let open = BTreeSet::from_iter(numbers.map(u32::from).chain([4, UPLINK.into()]));
    for to in [(MacAddr::BROADCAST, [10, 0, 0, 255].into()), at(99)] {
        switch.send(1, &udp(1, to, 54));
        assert_eq!(switch.outputs, open);
    }
    let offer = Datagram::new(ip(false, 4), [255; 4].into(), 17, Transport::Ports(67, 68));
    switch.send(UPLINK, &Frame::new(mac(9), MacAddr::BROADCAST, Payload::Ip(offer)));
    let all = open.iter().copied().filter(|&port| port != u32::from(UPLINK)).chain(1..=3);
    assert_eq!(switch.outputs, all.collect());
}

/// Each end finds the other in every remote, and only the last rule fits.
#[test]
fn two_ports_at_the_limit_of_groups_fit_the_switchs_allowance() {
    let (mut host, count) = (network(), Limit::Groups.max() as u128 - 1);
    let mut rules = Vec::new();
    for number in 1..=count {
        let remote = SecurityGroupId::from_u128(number << 96);
        let both = Member::new([1, 2].map(|end| ip(false, end)), []);
        host.policy.set_member(remote, port_id(1), Some(both));
        for direction in ["ingress", "egress"] {
            let mut rule = allowing(if number == count { 53 } else { 1 });
            (rule.direction, rule.remote_group) = (direction, Some(remote));
            rules.push(rule);
        }
    }
    host.policy.set_group(group_id(1), Some(Group::new(true, rules)));
    let mut switch = switch_of(&mut host);
    assert_eq!(heard(&mut switch, 1, at(2), 53), [2]);
    // An error costs the most, as the peer's address is put in place for each remote.
    let Payload::Ip(request) = udp(1, at(2), 53).payload else { unreachable!() };
    let error = Datagram::new(request.dst, request.src, 1, Transport::Icmp(3, 3));
    let error = Frame::new(mac(2), mac(1), Payload::Ip(error));
    assert_eq!(switch.send_error(2, &error, request, false), [1].into());
}
