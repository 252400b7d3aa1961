//! What becomes of live connections when the policy changes.

use std::io::ErrorKind;
use std::net::UdpSocket;

use agent_pipeline::firewall::{AddressPair, Driver, Group, Payload};
use neutron_lab::{Guest, PATIENCE, once_free};

use crate::bench::{Bench, allow_udp, rule};
use crate::cases::{UPLINK, address_group_id, group_id, ip, mac};
use crate::frames::{udp, udp_reply};

with_each_driver!(
    a_removal_cuts_both_ways_what_only_it_allowed,
    removing_an_egress_rule_cuts_the_replies_too,
    a_hundred_edits_lose_nothing_and_leak_nothing,
    a_stateless_port_needs_a_rule_for_each_direction,
    real_stacks_talk_through_a_narrow_policy,
);

/// Port 1 may send anything, so a reply could pass for a new connection. It goes first, so that no
/// request has told the filter anything.
fn a_removal_cuts_both_ways_what_only_it_allowed(driver: Driver) {
    let mut listed = allow_udp(2000, 2000, None);
    listed.remote_address_group = Some(address_group_id(1));
    let grants = || vec![allow_udp(1000, 1000, Some(9)), listed.clone()];
    type Removal<'a> = &'a dyn Fn(&mut Bench, u8);
    let removals: [(u16, Removal<'_>); 5] = [
        (1000, &|bench, _| bench.group(3, vec![listed.clone()])),
        (1000, &|bench, peer| bench.member(9, peer, false)),
        (2000, &|bench, _| bench.policy.set_address_group(address_group_id(1), Some(vec![]))),
        (1000, &|bench, _| bench.port(1, |port| port.groups = [group_id(1)].into())),
        (2000, &|bench, _| drop(bench.policy.set_group(group_id(3), None))),
    ];
    let mut bench = Bench::populated(driver);
    bench.group(1, vec![rule("egress", "IPv4"), allow_udp(3000, 3000, None)]);
    for peer in [2, UPLINK] {
        let allow = |bench: &mut Bench| {
            bench.group(3, grants());
            bench.member(9, peer, true);
            bench.policy.set_address_group(address_group_id(1), Some(vec![ip(false, peer).into()]));
            bench.port(1, |port| port.groups = [1, 3].map(group_id).into());
            bench.sync();
        };
        let both_ways = |bench: &Bench, port| {
            [udp_reply(1, peer, port), udp(peer, 1, port)].map(|packet| bench.delivers(packet))
        };
        allow(&mut bench);
        assert!([1000, 2000, 3000].into_iter().all(|port| bench.delivers(udp(peer, 1, port))));
        for (index, (port, remove)) in removals.iter().enumerate() {
            assert_eq!(both_ways(&bench, *port), [true; 2], "before removal {index}, from {peer}");
            remove(&mut bench, peer);
            bench.sync();
            assert_eq!(both_ways(&bench, *port), [false; 2], "after removal {index}, from {peer}");
            assert_eq!(both_ways(&bench, 3000), [true; 2], "beside removal {index}, from {peer}");
            allow(&mut bench);
        }
        assert_eq!(both_ways(&bench, 2000), [true; 2]);
    }
}

fn removing_an_egress_rule_cuts_the_replies_too(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let exchange =
        |bench: &Bench| [udp_reply(UPLINK, 2, 53), udp(2, UPLINK, 53)].map(|it| bench.delivers(it));
    assert!(bench.delivers(udp(2, UPLINK, 53)));
    assert_eq!(exchange(&bench), [true; 2]);
    bench.group(2, vec![rule("ingress", "IPv4")]);
    bench.sync();
    assert_eq!(exchange(&bench), [false; 2]);
}

/// Flooding brings a migrating guest's packets to its new port, and a shared address's packets to
/// its next holder. Either port has then recorded a request as coming in, which it goes on to send.
#[test]
fn a_request_that_came_in_first_is_still_cut_with_its_egress_rule() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let shared = ip(false, 99);
    bench.port(1, |port| port.address_pairs = vec![AddressPair::new(mac(1), shared)]);
    let sources = [ip(false, 1), shared];
    let request = |from, source| udp(from, 2, 53).with_source(source);
    bench.group(1, vec![rule("ingress", "IPv4"), rule("egress", "IPv4")]);
    bench.sync();
    for source in sources {
        let flooded = request(UPLINK, source).with_macs(mac(UPLINK), mac(77));
        assert!(bench.heard(&flooded).contains(&1));
    }
    for source in sources {
        assert!(bench.delivers(request(1, source)));
    }
    for source in sources {
        let mut reply = udp_reply(2, 1, 53);
        let Payload::Ip(packet) = &mut reply.frame.payload else { unreachable!() };
        packet.dst = source;
        assert!(bench.delivers(reply));
    }
    bench.group(1, vec![rule("ingress", "IPv4")]);
    bench.sync();
    assert_eq!(sources.map(|source| bench.delivers(request(1, source))), [false; 2]);
}

/// Each edit swaps both the rules and the members. Old rules over new members, or new over old,
/// would let in the wrong stream and shut out the right one.
fn a_hundred_edits_lose_nothing_and_leak_nothing(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let edit = |bench: &mut Bench, round: u8| {
        let (good, bad) = (8 + round % 2, 9 - round % 2);
        bench.group(1, vec![allow_udp(1000, 1001, Some(good)), allow_udp(2000, 2000, Some(bad))]);
        for (end, inside, outside) in [(2, good, bad), (3, bad, good)] {
            bench.member(inside, end, true);
            bench.member(outside, end, false);
        }
        bench.sync();
    };
    edit(&mut bench, 0);
    let allowed = bench.guest(2).probe(bench.guest(1)).port(1000).stream();
    let denied = bench.guest(3).probe(bench.guest(1)).port(1001).stream();
    allowed.wait_flowing();
    (1..=100).for_each(|round| edit(&mut bench, round));
    assert_eq!((allowed.finish().lost, denied.finish().received), (0, 0));
}

fn a_stateless_port_needs_a_rule_for_each_direction(driver: Driver) {
    let mut bench = Bench::populated(driver);
    // Port 2 takes nothing but replies, so its side must be tracked though port 1's is not.
    bench.group(2, vec![rule("egress", "IPv4")]);
    for may_send in [false, true] {
        let rules =
            [allow_udp(53, 53, None)].into_iter().chain(may_send.then(|| rule("egress", "IPv4")));
        bench.policy.set_group(group_id(1), Some(Group::new(false, rules.collect())));
        bench.sync();
        for peer in [2, UPLINK] {
            assert!(bench.delivers(udp(peer, 1, 53)) && !bench.delivers(udp(peer, 1, 54)));
            assert_eq!(bench.delivers(udp_reply(1, peer, 53)), may_send);
        }
    }
    assert!(bench.delivers(udp(1, UPLINK, 80)) && !bench.delivers(udp_reply(UPLINK, 1, 80)));
}

fn real_stacks_talk_through_a_narrow_policy(driver: Driver) {
    let mut bench = Bench::populated(driver);
    let (mut web, mut ping, mut dns) =
        (allow_udp(80, 80, None), rule("ingress", "IPv6"), allow_udp(53, 54, None));
    (web.protocol, ping.protocol, ping.port_range_min) = (Some("tcp"), Some("icmpv6"), Some(128));
    let dns4 = dns.clone();
    dns.ethertype = "IPv6";
    bench.group(1, vec![web, ping, dns, dns4]);
    bench.sync();
    let (server, client) = (bench.guest(1), bench.guest(2));
    // Neither has been told the other's MAC address yet.
    assert!(
        client.pings(server.ip6()) && !client.pings(server.ip()) && !server.pings(client.ip6())
    );
    let connection = client.probe(server).port(80).tcp().expect("a connection");
    assert!(connection.is_alive());

    for address in [server.ip(), server.ip6()] {
        let bind =
            |guest: &Guest, address| guest.netns().enter(|| once_free(|| UdpSocket::bind(address)));
        let own = if address.is_ipv4() { client.ip() } else { client.ip6() };
        let (near, far) = (bind(client, (own, 0)), bind(server, (address, 53)));
        let mut fragmented = [7; 4000];
        for socket in [&near, &far] {
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
        }
        near.send_to(&fragmented, (address, 53)).unwrap();
        let (length, asker) = far.recv_from(&mut fragmented).unwrap();
        far.send_to(&fragmented[..length], asker).unwrap();
        assert_eq!(near.recv(&mut fragmented).ok(), Some(4000), "from {address}");

        // The server may send nothing of its own, but an error belongs to the client's connection.
        near.connect((address, 54)).unwrap();
        near.send(b"?").unwrap();
        assert_eq!(near.recv(&mut fragmented).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }

    bench.group(1, vec![rule("egress", "IPv4")]);
    bench.sync();
    assert!(!connection.is_alive());
}

/// Each Linux bridge joins the fragments, and splits them again.
#[test]
fn a_fragmented_multicast_reaches_every_port_under_hybrid() {
    let bench = Bench::populated(Driver::Hybrid);
    let sockets = [2, 3, 4].map(|end| {
        let socket = bench.guest(end).netns().enter(|| once_free(|| UdpSocket::bind("[::]:53")));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    });
    let [listeners @ .., sender] = &sockets;
    let everyone: std::net::Ipv6Addr = "ff05::1".parse().unwrap();
    listeners.iter().for_each(|socket| socket.join_multicast_v6(&everyone, 0).unwrap());
    let mut datagram = [7; 4000];
    sender.send_to(&datagram, (everyone, 53)).unwrap();
    for listener in listeners {
        assert_eq!(listener.recv(&mut datagram).ok(), Some(4000));
    }
}

/// These flows play the part of the cached ones that Neutron's agent leaves for a moment.
#[test]
fn a_packet_that_upstreams_flows_sent_to_the_tracker_is_judged_by_our_rules() {
    let bench = Bench::populated(Driver::OpenFlow);
    // Port 1's group allows nothing.
    let trips = [(2, 3), (2, UPLINK), (UPLINK, 2), (2, 1), (1, 3), (1, UPLINK), (UPLINK, 1)];
    let heard = |port| {
        trips.map(|(from, to)| {
            bench.forget_places();
            bench.heard(&udp(from, to, port))
        })
    };
    let usually = heard(1000);
    let passes =
        Vec::from_iter(trips.iter().zip(&usually).map(|((_, to), ends)| ends.contains(to)));
    assert_eq!(passes, [true, true, true, false, false, false, false]);

    let tracks = |packets: &str, prelude: &str, port: u8, table: u8| {
        let registers = format!("set_field:{port}->reg5,set_field:1->reg6");
        let actions = format!("{prelude}{registers},ct(table={table},zone=1)");
        bench
            .switch
            .ofctl(&format!("add-flow br-int 'priority=999,udp,{packets},actions={actions}'"));
    };
    for port in [1, 2] {
        tracks(&format!("in_port={port}"), "", port, 72);
        tracks(&format!("in_port={UPLINK},dl_vlan=1,dl_dst={}", mac(port)), "pop_vlan,", port, 82);
    }
    assert_eq!(heard(2000), usually);
}
