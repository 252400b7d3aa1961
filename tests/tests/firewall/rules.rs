//! What rules allow, and what tenants can put in them.

use std::net::IpAddr;

use agent_pipeline::firewall::{AddressPair, Direction, Driver, Group, Limit, Member, Transport};
use ipnet::IpNet;
use neutron_types::{PortId, SecurityGroupId};

use crate::bench::{Bench, allow_udp, rule};
use crate::cases::{UPLINK, address_group_id, group_id, ip, mac, port_id};
use crate::frames::{packet, udp, udp_reply};

with_each_driver!(
    protocols_are_known_by_name_and_by_number,
    protocol_zero_does_not_pass_for_address_zero,
    a_fragment_does_not_pass_for_icmp_type_zero,
    overlapping_ranges_on_one_remote_allow_their_union,
    a_bad_rule_grants_nothing_and_harms_nothing,
    a_member_with_a_zero_prefix_makes_no_one_else_a_member,
    an_address_leaves_a_group_with_its_last_holder,
    ten_thousand_pairs_and_rules_on_one_port_are_wired,
    ports_at_the_limit_of_remote_groups_reach_each_other,
    a_large_remote_group_goes_with_its_last_user,
);

fn protocols_are_known_by_name_and_by_number(driver: Driver) {
    let named = [
        ("igmp", 2),
        ("ipip", 4),
        ("egp", 8),
        ("dccp", 33),
        ("rsvp", 46),
        ("gre", 47),
        ("esp", 50),
        ("ah", 51),
        ("ospf", 89),
        ("vrrp", 112),
        ("pgm", 113),
        ("sctp", 132),
        ("udplite", 136),
        ("103", 103),
        ("255", 255),
    ];
    let mut bench = Bench::populated(driver);
    for allowed in named.chunks(8) {
        let rules = allowed.iter().map(|&(name, _)| {
            let mut rule = rule("ingress", "IPv4");
            rule.protocol = Some(name);
            rule
        });
        bench.group(1, rules.collect());
        bench.sync();
        for protocol @ (name, number) in named {
            let arrives = bench.delivers(packet(2, 1, false, number, Transport::Opaque));
            assert_eq!(arrives, allowed.contains(&protocol), "{name}");
        }
        bench.assert_settled();
    }
}

fn protocol_zero_does_not_pass_for_address_zero(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let low_addresses = ["ingress", "egress"].map(|direction| {
        let mut rule = rule(direction, "IPv4");
        rule.remote_ip_prefix = Some("0.0.0.0/5");
        rule
    });
    bench.group(1, low_addresses.into());
    bench.sync();
    let opaque = |from, to, protocol| packet(from, to, false, protocol, Transport::Opaque);
    assert!(!bench.delivers(opaque(UPLINK, 1, 0)) && !bench.delivers(opaque(1, UPLINK, 0)));
    for protocol in [253, 0] {
        let inside = opaque(UPLINK, 1, protocol).with_source([1, 2, 3, 4].into());
        assert!(bench.delivers(inside), "{protocol}");
        assert!(inside.verdict(&bench.policy, 1, Direction::Ingress).allows());
    }
}

fn a_fragment_does_not_pass_for_icmp_type_zero(driver: Driver) {
    let mut bench = Bench::populated(driver);
    for (kind, expected) in [(Some(0), false), (None, true)] {
        let mut icmp = rule("ingress", "IPv4");
        (icmp.protocol, icmp.port_range_min) = (Some("icmp"), kind);
        let stateless = Group::new(false, vec![icmp, rule("egress", "IPv4")]);
        bench.policy.set_group(group_id(1), Some(stateless));
        bench.sync();
        let ping = format!("ping -n -c1 -i0.2 -w2 -s 2700 {}", bench.guest(1).ip());
        assert_eq!(bench.guest(UPLINK).succeeds(&ping), expected, "type {kind:?}");
    }
}

fn overlapping_ranges_on_one_remote_allow_their_union(driver: Driver) {
    let mut bench = Bench::populated(driver);
    bench.group(1, vec![allow_udp(1001, 1500, Some(9)), allow_udp(1500, 1500, Some(9))]);
    bench.group(3, vec![allow_udp(1024, 2047, Some(9)), allow_udp(2049, 65535, Some(9))]);
    bench.port(1, |port| port.groups = [1, 3].map(group_id).into());
    bench.member(9, 2, true);
    bench.sync();
    for port in [1000, 1001, 1023, 1024, 1500, 1501, 2047, 2048, 2049, 65535] {
        assert_eq!(bench.delivers(udp(2, 1, port)), ![1000, 2048].contains(&port), "{port}");
        assert!(!bench.delivers(udp(3, 1, port)));
    }
}

fn a_bad_rule_grants_nothing_and_harms_nothing(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let [mut bad_prefix, mut vrrp_port, mut script, mut everyone] =
        [1, 2, 3, 4].map(|port| allow_udp(port, port, None));
    bad_prefix.remote_ip_prefix = Some("10.0.0.0/33");
    vrrp_port.protocol = Some("vrrp");
    script.protocol = Some("udp -j ACCEPT\nCOMMIT");
    // A set cannot hold a /0 as it is.
    everyone.remote_address_group = Some(address_group_id(1));
    bench.policy.set_address_group(address_group_id(1), Some(vec![IpNet::default()]));
    let rules = vec![bad_prefix.clone(), vrrp_port.clone(), script.clone(), everyone];
    let rejected = bench.policy.set_group(group_id(1), Some(Group::new(true, rules)));
    assert!(rejected.iter().map(|rule| rule.id).eq([bad_prefix.id, vrrp_port.id, script.id]));
    bench.sync();
    assert_eq!(
        [1, 2, 3, 4].map(|port| bench.delivers(udp(2, 1, port))),
        [false, false, false, true]
    );
    assert!(!bench.delivers(packet(2, 1, false, 112, Transport::Opaque)));
    assert!(bench.delivers(udp(2, 3, 1)));

    bench.group(1, vec![allow_udp(1, 1, None)]);
    bench.sync();
    assert!(bench.delivers(udp(2, 1, 1)));
}

fn a_member_with_a_zero_prefix_makes_no_one_else_a_member(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let anywhere = AddressPair::new(mac(2), IpNet::default());
    bench.group(1, vec![allow_udp(53, 53, Some(9))]);
    bench.port(2, |port| port.address_pairs = vec![anywhere]);
    bench.policy.set_member(group_id(9), port_id(2), Some(Member::new([ip(false, 2)], [anywhere])));
    bench.member(9, 3, true);
    bench.sync();
    assert!(bench.delivers(udp(2, 1, 53).with_source([192, 0, 2, 7].into())));
    assert!(!bench.delivers(udp(4, 1, 53)) && !bench.delivers(udp(UPLINK, 1, 53)));

    assert!(bench.delivers(udp(3, 1, 53)) && bench.delivers(udp_reply(1, 3, 53)));
    bench.member(9, 3, false);
    bench.sync();
    assert!(!bench.delivers(udp(3, 1, 53)));
}

fn an_address_leaves_a_group_with_its_last_holder(driver: Driver) {
    let mut bench = Bench::populated(driver);
    bench.group(1, vec![allow_udp(53, 53, Some(9))]);
    bench.sync();
    let installed = |bench: &Bench| (bench.switch.all_flows(), bench.switch.sh("ipset save"));
    let before = installed(&bench);
    for (holder, holds, expected) in
        [(2, true, true), (7, true, true), (2, false, true), (7, false, false)]
    {
        let member = holds.then(|| Member::new([ip(false, 2)], []));
        bench.policy.set_member(group_id(9), port_id(holder), member);
        bench.sync();
        assert_eq!(bench.delivers(udp(2, 1, 53)), expected);
    }
    assert_eq!(installed(&bench), before);
}

fn nth_address(number: u16) -> IpAddr {
    let [high, low] = number.to_be_bytes();
    [172, 16, high, low].into()
}

fn ten_thousand_pairs_and_rules_on_one_port_are_wired(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let rules = (1..=10_000).map(|number| allow_udp(2 * number, 2 * number, None));
    bench.group(1, rules.chain([rule("egress", "IPv4")]).collect());
    let pairs = (1..=10_000).map(|number| AddressPair::new(mac(1), nth_address(number)));
    bench.port(1, |port| port.address_pairs = pairs.collect());
    bench.sync();
    assert!(bench.delivers(udp(2, 1, 20_000)) && !bench.delivers(udp(2, 1, 19_999)));
    let from = |number| bench.delivers(udp(1, 2, 53).with_source(nth_address(number)));
    assert!(from(10_000) && !from(10_001));
}

/// The costliest search: each end finds the other in every remote, and only the last rule fits.
fn ports_at_the_limit_of_remote_groups_reach_each_other(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let count = Limit::Groups.max() as u128 - 1;
    let mut rules = Vec::new();
    for number in 1..=count {
        let (remote, port) =
            (SecurityGroupId::from_u128(number << 96), if number == count { 53 } else { 1 });
        bench.policy.set_member(
            remote,
            port_id(2),
            Some(Member::new([2, 3].map(|end| ip(false, end)), [])),
        );
        for direction in ["ingress", "egress"] {
            let mut rule = allow_udp(port, port, None);
            (rule.direction, rule.remote_group) = (direction, Some(remote));
            rules.push(rule);
        }
    }
    bench.group(2, rules);
    bench.port(2, |_| {});
    bench.sync();
    // Until the kernel has cached each slow step, whatever follows a packet overtakes it.
    neutron_lab::eventually("a request and its reply", || {
        bench.delivers(udp(2, 3, 53)) && bench.delivers(udp_reply(3, 2, 53))
    });
    assert!(!bench.delivers(udp(2, 3, 54)));
    bench.assert_settled();
}

fn a_large_remote_group_goes_with_its_last_user(driver: Driver) {
    let mut bench = Bench::populated(driver);
    bench.group(1, vec![allow_udp(53, 53, Some(9))]);
    for number in 1..=2000 {
        let member = Member::new([nth_address(number)], []);
        bench.policy.set_member(group_id(9), PortId::from_u128(number.into()), Some(member));
    }
    bench.sync();
    let members = |bench: &Bench| {
        bench
            .switch
            .sh("ipset save; ovs-ofctl -O OpenFlow14 dump-flows br-int")
            .matches("172.16.")
            .count()
    };
    assert_eq!(members(&bench), if driver == Driver::Hybrid { 2000 } else { 4000 });

    // One pass does it all, so no other port waits for it.
    bench.policy.set_port(port_id(1), None);
    bench.port(4, |port| port.port_security = true);
    bench.sync();
    assert_eq!(members(&bench), 0);
    assert!(bench.delivers(udp(2, 3, 53)) && !bench.delivers(udp(2, 4, 53)));
}
