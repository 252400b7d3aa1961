//! Under the OpenFlow driver, a frame goes only where its address is, and never past a port's rules.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use agent_pipeline::firewall::{
    AddressPair, Datagram, Driver, Frame, Group, Payload, Policy, Settings, Transport,
};
use neutron_lab::PATIENCE;
use neutron_lab::wire::Wire;
use neutron_types::{MacAddr, PortId, SecurityGroupId};
use ovs_lib::flow::OfPort;

use crate::bench::{Bench, allow_udp, rule};
use crate::cases::{Trial, UPLINK, group_id, ip, mac, plain_port, port_id};
use crate::frames::{udp, udp_reply};

#[test]
fn a_filtered_ports_unicast_is_never_flooded_to_another() {
    let mut bench = Bench::populated(Driver::OpenFlow);
    for _ in 0..2 {
        // Port 4 has no port security, so an unknown address may be behind it.
        assert_eq!(bench.heard(&udp(2, 1, 53).with_macs(mac(2), mac(9))), [4, UPLINK].into());
        assert_eq!(bench.heard(&udp(2, 4, 53)), [4].into());
        assert_eq!(bench.heard(&udp(2, 3, 53)), [3].into());
        assert_eq!(bench.heard(&udp_reply(3, 2, 53)), [2].into());
        assert_eq!(bench.heard(&udp(2, 1, 53)), [].into());
        bench.restart_switch();
    }
}

#[test]
fn a_frame_for_an_address_that_has_been_heard_goes_only_there() {
    let bench = Bench::populated(Driver::OpenFlow);
    for place in [UPLINK, 4, UPLINK] {
        announce(&bench, place, 9);
        for from in [2, 4, UPLINK].into_iter().filter(|&from| from != place) {
            assert_eq!(bench.heard(&udp(from, 9, 53)), [place].into(), "from {from}");
        }
    }
}

#[test]
fn floods_reach_a_port_only_through_its_rules() {
    let mut bench = Bench::populated(Driver::OpenFlow);
    let mut six = allow_udp(53, 53, None);
    six.ethertype = "IPv6";
    bench.group(1, vec![allow_udp(53, 53, None), six]);
    bench.sync();
    let floods: [(&str, IpAddr); 6] = [
        ("ff:ff:ff:ff:ff:ff", [10, 0, 0, 255].into()),
        ("ff:ff:ff:ff:ff:ff", ip(false, 1)),
        ("01:00:5e:00:00:fb", [224, 0, 0, 251].into()),
        ("03:bf:0a:00:00:01", ip(false, 1)),
        ("33:33:00:00:00:01", "ff02::1".parse().unwrap()),
        ("02:00:00:00:00:99", ip(false, 1)),
    ];
    for (dst_mac, dst) in floods.map(|(mac, ip)| (mac.parse::<MacAddr>().unwrap(), ip)) {
        // A filtered port's unicast is not flooded at all.
        for from in [2, 4, UPLINK].into_iter().filter(|&from| from != 2 || dst_mac.is_multicast()) {
            for (port, hearers) in [(53, &[1, 2, 3, 4, UPLINK][..]), (54, &[2, 3, 4, UPLINK])] {
                let packet =
                    Datagram::new(ip(dst.is_ipv6(), from), dst, 17, Transport::Ports(40_000, port));
                let frame = Frame::new(mac(from), dst_mac, Payload::Ip(packet));
                let expected = hearers.iter().copied().filter(|&end| end != from).collect();
                assert_eq!(
                    bench.heard(&Trial { from, frame, answers: None }),
                    expected,
                    "{frame:?}"
                );
            }
        }
    }
}

/// No two ports have the same groups, so their searches take several of the switch's allowances.
/// Only the first four have devices.
#[test]
fn a_broadcast_passes_the_rules_of_a_thousand_ports() {
    let mut bench = Bench::populated(Driver::OpenFlow);
    bench.group(1, vec![allow_udp(53, 53, None)]);
    bench.group(3, vec![allow_udp(54, 54, None)]);
    bench.port(3, |port| port.groups = [group_id(3)].into());
    for number in 100..1100_u16 {
        // These come before, between and after the real ports' groups.
        let group = SecurityGroupId::from_u128(u128::from(number) << 112);
        bench.policy.set_group(group, Some(Group::new(true, vec![allow_udp(53, 53, Some(9))])));
        let (mut port, [high, low]) = (plain_port(1), number.to_be_bytes());
        (port.ofport, port.mac) =
            (OfPort::new(number.into()), MacAddr::new([2, 0, 0, 0, high, low]));
        port.groups = [group].into();
        bench.policy.set_port(PortId::from_u128(number.into()), Some(port));
    }
    bench.member(9, 2, true);
    bench.sync();
    for (from, also) in [(2, UPLINK), (UPLINK, 2)] {
        for (port, end) in [(53, 1), (54, 3)] {
            let broadcast = udp(from, 255, port).with_macs(mac(from), MacAddr::BROADCAST);
            // Until the kernel has cached each slow step, whatever follows a packet overtakes it.
            neutron_lab::eventually("the broadcast", || bench.heard(&broadcast).contains(&end));
            assert_eq!(bench.heard(&broadcast), [end, 4, also].into());
        }
    }
}

/// Has `end` send from the addresses of `holder`, and waits until the switch has learned that.
fn announce(bench: &Bench, end: u8, holder: u8) {
    let frame =
        Frame::new(mac(holder), MacAddr::BROADCAST, Payload::Arp([10, 0, 0, holder].into()));
    assert!(bench.heard(&Trial { from: end, frame, answers: None }).contains(&2));
    bench.switch.appctl("revalidator/purge");
}

#[test]
fn a_shared_address_is_reached_where_it_is_and_through_that_ports_rules() {
    let mut bench = Bench::populated(Driver::OpenFlow);
    bench.group(1, vec![allow_udp(53, 53, None)]);
    let pairs = [7, 2].map(|end| AddressPair::new(mac(end), ip(false, end)));
    for end in [1, 3] {
        bench.port(end, |port| port.address_pairs = pairs.into());
    }
    bench.sync();
    let heard = |from| [53, 54].map(|port| Vec::from_iter(bench.heard(&udp(from, 7, port))));
    assert_eq!(heard(2), [vec![1, 3, 4, UPLINK], vec![3, 4, UPLINK]]);
    assert_eq!(heard(UPLINK), [vec![1, 3, 4], vec![3, 4]]);
    assert!(bench.delivers(Trial { from: 1, ..udp_reply(7, 2, 53) }));
    for place in [3, UPLINK, 1, 4] {
        announce(&bench, place, 7);
        assert_eq!(heard(2), [vec![place], Vec::from_iter((place != 1).then_some(place))]);
    }
    let thief = Frame::new(mac(2), MacAddr::BROADCAST, Payload::Arp([10, 0, 0, 2].into()));
    bench.heard(&Trial { from: 1, frame: thief, answers: None });
    assert_eq!(
        bench.heard(&udp(UPLINK, 2, 53)),
        [2].into(),
        "a pair drew off a port's own traffic"
    );
    bench.assert_settled();
}

#[test]
fn a_stateless_holder_of_a_shared_address_gets_fragments_by_its_own_rules() {
    let mut bench = Bench::populated(Driver::OpenFlow);
    for end in [1, 3] {
        bench.port(end, |port| port.address_pairs = vec![AddressPair::new(mac(7), ip(false, 7))]);
    }
    bench.policy.set_port(port_id(4), None);
    let both = ["ingress", "egress"].map(|way| rule(way, "IPv4"));
    bench.policy.set_group(group_id(2), Some(Group::new(false, both.to_vec())));
    for (rules, expected) in [(vec![], &[3][..]), (both.to_vec(), &[1, 3])] {
        bench.policy.set_group(group_id(1), Some(Group::new(false, rules)));
        bench.sync();
        let (guest, shared) = (bench.guest(UPLINK), ip(false, 7));
        guest.sh(&format!("ip neigh replace {shared} lladdr {} dev eth0", mac(7)));
        let wires = [1, 3].map(|end| (end, bench.guest(end).wire()));
        let socket = guest.netns().enter(|| UdpSocket::bind((guest.ip(), 0)).unwrap());
        socket.send_to(&[0x55; 4000], (shared, 53)).unwrap();
        let is_fragment = |frame: &[u8]| frame.len() > 1000;
        wires[1].1.receive(PATIENCE, is_fragment).expect("a fragment at port 3");
        let narrow = wires[0].1.receive(Duration::from_millis(500), is_fragment);
        assert_eq!(narrow.is_some(), expected.contains(&1));
    }
}

/// Only the first fragment has ports, so it is the one that a rule can stop.
#[test]
fn no_holder_of_a_shared_address_gets_a_first_fragment_by_anothers_rules() {
    let mut bench = Bench::populated(Driver::OpenFlow);
    bench.group(1, vec![allow_udp(53, 53, None)]);
    for end in [1, 3] {
        bench.port(end, |port| port.address_pairs = vec![AddressPair::new(mac(7), ip(false, 7))]);
    }
    bench.sync();
    for from in [2, UPLINK] {
        let (guest, shared) = (bench.guest(from), ip(false, 7));
        guest.sh(&format!("ip neigh add {shared} lladdr {} dev eth0", mac(7)));
        let [narrow, wide] = [1, 3].map(|end| bench.guest(end).wire());
        let socket = guest.netns().enter(|| UdpSocket::bind((guest.ip(), 0)).unwrap());
        let next_port = |wire: &Wire| {
            let is_first = |frame: &[u8]| frame.len() > 1000 && frame[20..22] == [0x20, 0];
            wire.receive(PATIENCE, is_first).expect("a first fragment")[37]
        };
        for port in [54, 53] {
            socket.send_to(&[0x55; 4000], (shared, port.into())).unwrap();
            assert_eq!(next_port(&wide), port, "from {from}");
        }
        assert_eq!(next_port(&narrow), 53, "from {from}");
    }
}

#[test]
fn options_permit_ethertypes_or_floods_keep_egress_direct_or_turn_filtering_off() {
    let mut bench = Bench::new(Driver::OpenFlow);
    let mut start = |edit: fn(&mut Settings), packets: &[_]| {
        let mut settings = Settings::new(Driver::OpenFlow);
        edit(&mut settings);
        let mut policy = Policy::new(settings);
        for end in 1..=4 {
            let mut port = plain_port(end);
            port.port_security = end < 3;
            policy.set_port(port_id(end), Some(port));
        }
        bench.restart(policy);
        packets.iter().map(|packet| Vec::from_iter(bench.heard(packet))).collect::<Vec<_>>()
    };
    let other = [0x88b5, 0x88b6].map(|kind| {
        let mut trial = udp(1, 2, 53);
        trial.frame.payload = Payload::Other(kind);
        trial
    });
    let permit = |settings: &mut Settings| settings.permitted_ethertypes = [0x88b5].into();
    assert_eq!(start(permit, &other), [vec![2], vec![]]);
    let unicast = [udp(3, UPLINK, 53), udp(3, 4, 53), udp(UPLINK, 3, 53)];
    assert_eq!(
        start(|settings| settings.explicitly_egress_direct = true, &unicast),
        [[UPLINK], [4], [3]]
    );
    assert_eq!(start(|_| {}, &[udp(1, 2, 53)]), [[0; 0]]);
    let floods =
        [MacAddr::BROADCAST, mac(9)].map(|dst| udp(UPLINK, 2, 53).with_macs(mac(UPLINK), dst));
    assert_eq!(start(|_| {}, &floods), [[3, 4]; 2]);
    assert_eq!(
        start(|settings| settings.filter_flooded_traffic = false, &floods),
        [[1, 2, 3, 4]; 2]
    );
    assert!(
        start(|settings| settings.enable_security_group = false, &[udp(1, 2, 53)])[0].contains(&2)
    );
}
