//! What a guest may claim to be.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use agent_pipeline::firewall::{AddressPair, Driver, Group, Payload, Transport};
use neutron_lab::wire::tagged;
use neutron_lab::{Datapath, PATIENCE};
use neutron_types::MacAddr;

use crate::bench::{Bench, rule};
use crate::cases::{Trial, UPLINK, group_id, ip, mac};
use crate::frames::{first_fragment, packet, two_fragments, udp};

with_each_driver!(
    only_own_addresses_can_be_claimed,
    control_traffic_needs_no_rule_but_an_honest_source,
    no_rule_makes_a_guest_a_dhcp_server_or_a_router,
    a_vlan_tag_gets_nothing_past_the_filter,
    trusted_ports_and_those_without_port_security_are_free,
);

#[test]
fn under_noop_only_own_addresses_can_be_claimed() {
    only_own_addresses_can_be_claimed(Driver::Noop);
}

#[test]
fn an_advertisement_with_another_code_is_dropped() {
    for driver in [Driver::Noop, Driver::Hybrid] {
        let bench = Bench::populated(driver);
        assert!(bench.delivers(advertisement(2, ip(true, 2))));
        for (from, passes) in [(2, false), (4, true)] {
            let trial = packet(from, UPLINK, true, 58, Transport::Icmp(136, 1));
            let heard = bench.heard(&trial);
            trial.check(&bench.policy, &heard);
            assert_eq!(heard.contains(&UPLINK), passes);
        }
    }
}

/// The userspace tracker does not reassemble small fragments, and a stateless port needs no tracker.
#[test]
fn a_small_fragment_hides_no_dhcp_server_or_router() {
    let mut bench = Bench::populated(Driver::OpenFlow);
    let anything = Group::new(false, vec![rule("egress", "IPv4"), rule("egress", "IPv6")]);
    bench.policy.set_group(group_id(2), Some(anything));
    bench.sync();
    for (v6, protocol, transport, passes) in [
        (false, 253, Transport::Opaque, true),
        (true, 253, Transport::Opaque, true),
        (false, 17, Transport::Ports(67, 68), false),
        (true, 17, Transport::Ports(547, 546), false),
        (true, 58, Transport::Icmp(134, 0), false),
    ] {
        let trial = packet(2, UPLINK, v6, protocol, transport);
        let heard = match Datapath::current() {
            Datapath::Userspace => bench.heard_altered(&trial, first_fragment),
            // The kernel holds any fragment until it has the whole packet.
            Datapath::Kernel => bench.heard_altered(&trial, |frame| {
                let [first, last] = two_fragments(frame);
                bench.send_frame(trial.from, &last);
                first
            }),
        };
        assert_eq!(heard.contains(&UPLINK), passes, "{transport:?}, IPv6: {v6}");
    }
}

fn arp(from: u8, sender: Ipv4Addr) -> Trial {
    let mut trial = udp(from, UPLINK, 1);
    trial.frame.payload = Payload::Arp(sender);
    trial
}

fn advertisement(from: u8, target: IpAddr) -> Trial {
    let IpAddr::V6(target) = target else { panic!("{target} is not IPv6") };
    packet(from, UPLINK, true, 58, Transport::Advertisement(target))
}

fn only_own_addresses_can_be_claimed(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let claims = |end| {
        let packets = [arp(2, [10, 0, 0, end].into()), advertisement(2, ip(true, end))];
        let from_it = udp(2, UPLINK, 53).with_source(ip(false, end));
        packets.into_iter().chain((driver != Driver::Noop).then_some(from_it))
    };
    let as_seven = |claim: Trial| claim.with_macs(mac(7), mac(UPLINK));
    assert!(claims(2).all(|claim| bench.delivers(claim) && !bench.delivers(as_seven(claim))));
    assert!(claims(7).all(|claim| !bench.delivers(claim) && !bench.delivers(as_seven(claim))));
    assert!(bench.delivers(arp(2, Ipv4Addr::UNSPECIFIED)), "a probe for a duplicate address");
    // Linux accepts this hardware type as well. The switch reads such a packet's fields as zero.
    let ieee_802 = |mut frame: Vec<u8>| {
        frame[15] = 6;
        frame
    };
    let is_heard = |from| bench.heard_altered(&arp(from, [10, 0, 0, 7].into()), ieee_802);
    assert_eq!([2, 4].map(|from| is_heard(from).contains(&UPLINK)), [false, true]);

    let pairs = [false, true].map(|v6| AddressPair::new(mac(7), ip(v6, 7)));
    bench.port(2, |port| port.address_pairs = pairs.into());
    bench.sync();
    let honest = |claim: Trial| match claim.frame.payload {
        Payload::Ip(packet) => as_seven(claim).with_source(ip(packet.src.is_ipv6(), 7)),
        _ => as_seven(claim),
    };
    assert!(claims(7).all(|claim| bench.delivers(honest(claim))));
    assert!(claims(3).all(|claim| !bench.delivers(claim)));
    assert!(!bench.delivers(arp(2, [10, 0, 0, 7].into())), "a pair's address under another MAC");
}

/// Port 1 has no rules at all.
fn control_traffic_needs_no_rule_but_an_honest_source(driver: Driver) {
    let bench = Bench::populated(driver);
    let sent = |v6, protocol, transport| packet(1, UPLINK, v6, protocol, transport);
    let (discover, solicit) =
        (sent(false, 17, Transport::Ports(68, 67)), sent(true, 17, Transport::Ports(546, 547)));
    let (neighbour, link_local) =
        (sent(true, 58, Transport::Icmp(135, 0)), mac(1).link_local().into());
    let (nowhere, nowhere6) = (Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into());
    for honest in [
        discover,
        discover.with_source(nowhere),
        solicit.with_source(link_local),
        neighbour,
        neighbour.with_source(nowhere6),
        sent(true, 58, Transport::Icmp(143, 0)).with_source(nowhere6),
        sent(true, 58, Transport::Icmp(133, 0)).with_source(link_local),
        advertisement(1, ip(true, 1)),
        advertisement(1, link_local),
    ] {
        let Payload::Ip(packet) = honest.frame.payload else { unreachable!() };
        assert!(bench.delivers(honest), "{honest:?}");
        assert!(!bench.delivers(honest.with_source(ip(packet.src.is_ipv6(), 2))), "{honest:?}");
        assert!(!bench.delivers(honest.with_macs(mac(2), mac(UPLINK))), "{honest:?}");
    }
    assert!(!bench.delivers(advertisement(1, ip(true, 2))));
    assert!(!bench.delivers(udp(1, UPLINK, 67).with_source(nowhere)));
}

fn no_rule_makes_a_guest_a_dhcp_server_or_a_router(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let services = [
        (false, 17, Transport::Ports(67, 68)),
        (true, 17, Transport::Ports(547, 546)),
        (true, 58, Transport::Icmp(134, 0)),
    ];
    for (v6, protocol, transport) in services {
        assert!(bench.delivers(packet(UPLINK, 1, v6, protocol, transport)));
        let rogue = packet(2, 1, v6, protocol, transport);
        assert_eq!(bench.heard(&rogue), [].into());
        assert_eq!(bench.heard(&rogue.with_macs(mac(2), MacAddr::BROADCAST)), [].into());
    }

    // An offer in fragments hides its ports from a filter that does not reassemble.
    for stateful in [true, false] {
        let anything = Group::new(stateful, vec![rule("egress", "IPv4")]);
        bench.policy.set_group(group_id(2), Some(anything));
        bench.sync();
        let (rogue, victim) = (bench.guest(2), bench.guest(4));
        let wire = victim.wire();
        let socket = rogue.netns().enter(|| UdpSocket::bind((rogue.ip(), 67)).unwrap());
        for port in [68, 69] {
            socket.send_to(&[0x55; 4000], (victim.ip(), port)).unwrap();
        }
        let first = wire.receive(PATIENCE, |frame| frame.len() > 1000 && frame[34..36] == [0, 67]);
        assert_eq!(first.expect("a fragment")[36..38], [0, 69], "stateful: {stateful}");
    }
}

fn a_vlan_tag_gets_nothing_past_the_filter(driver: Driver) {
    let bench = Bench::populated(driver);
    let spoofed = udp(2, UPLINK, 53).with_source(ip(false, 3));
    for tags in [&[0][..], &[1], &[2], &[0, 0], &[0, 2]] {
        let tag = |frame: Vec<u8>| tags.iter().fold(frame, |frame, &vlan| tagged(&frame, vlan));
        for refused in [spoofed, udp(1, UPLINK, 53), udp(2, 1, 53)] {
            assert_eq!(bench.heard_altered(&refused, tag), [].into(), "{tags:?} {refused:?}");
        }
    }
    assert!(bench.delivers(udp(2, UPLINK, 53)));
}

fn trusted_ports_and_those_without_port_security_are_free(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let forged = udp(1, UPLINK, 53).with_source(ip(false, 7)).with_macs(mac(7), mac(UPLINK));
    for (trusted, port_security) in [(true, true), (false, true), (false, false), (false, true)] {
        bench.port(1, |port| (port.trusted, port.port_security) = (trusted, port_security));
        bench.sync();
        let free = trusted || !port_security;
        for packet in [forged, udp(2, 1, 53), udp(UPLINK, 1, 53), arp(1, [10, 0, 0, 7].into())] {
            assert_eq!(bench.delivers(packet), free, "{packet:?}");
        }
    }
}
