//! Under the OpenFlow driver, no way of addressing a frame gets it past a port's ingress rules.

use std::net::UdpSocket;

use agent_pipeline::firewall::{AddressPair, Driver, Group, Payload, Policy, Settings, Transport};
use neutron_lab::PATIENCE;
use neutron_lab::wire::Wire;
use neutron_types::MacAddr;

use crate::bench::{Bench, allow_udp, rule};
use crate::cases::{UPLINK, group_id, ip, mac, plain_port, port_id};
use crate::frames::{first_fragment, packet, udp, udp_reply};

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
fn a_broadcast_frame_does_not_carry_a_unicast_packet_past_the_rules() {
    let mut bench = Bench::populated(Driver::OpenFlow);
    bench.group(1, vec![allow_udp(53, 53, None)]);
    bench.sync();
    for from in [2, 4, UPLINK] {
        let heard =
            |port| bench.heard(&udp(from, 1, port).with_macs(mac(from), MacAddr::BROADCAST));
        assert_eq!([heard(53), heard(54)], [[1].into(), [].into()]);
    }
}

#[test]
fn a_shared_address_reaches_each_holder_through_its_own_rules() {
    let mut bench = Bench::populated(Driver::OpenFlow);
    bench.group(1, vec![allow_udp(53, 53, None)]);
    let pairs = [7, 2].map(|end| AddressPair::new(mac(end), ip(false, end)));
    for end in [1, 3] {
        bench.port(end, |port| port.address_pairs = pairs.into());
    }
    bench.sync();
    for from in [2, UPLINK] {
        assert_eq!(bench.heard(&udp(from, 7, 53)), [1, 3].into());
        assert_eq!(bench.heard(&udp(from, 7, 54)), [3].into());
    }
    let answer = udp_reply(7, 2, 53);
    assert!(bench.delivers(crate::cases::Trial { from: 1, ..answer }));
    assert_eq!(
        bench.heard(&udp(UPLINK, 2, 53)),
        [2].into(),
        "a pair drew off a port's own traffic"
    );

    // The userspace tracker passes a small fragment on at once, and a stateless port takes it.
    let both = ["ingress", "egress"].map(|way| rule(way, "IPv4"));
    bench.policy.set_group(group_id(2), Some(Group::new(false, both.to_vec())));
    for (rules, expected) in [(vec![], &[3][..]), (both.to_vec(), &[1, 3])] {
        bench.policy.set_group(group_id(1), Some(Group::new(false, rules)));
        bench.sync();
        let opaque = packet(UPLINK, 7, false, 253, Transport::Opaque);
        assert_eq!(Vec::from_iter(bench.heard_altered(&opaque, first_fragment)), expected);
    }
    bench.assert_settled();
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
fn options_permit_ethertypes_keep_egress_direct_or_turn_filtering_off() {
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
    assert!(
        start(|settings| settings.enable_security_group = false, &[udp(1, 2, 53)])[0].contains(&2)
    );
}
