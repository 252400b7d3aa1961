//! What the hybrid driver does on a VIF's Linux bridge, beyond its iptables rules.

use std::collections::BTreeSet;

use agent_pipeline::firewall::{Driver, Group, Payload, Policy, Settings, Transport};
use neutron_lab::wire::{Wire, contains, tagged};
use neutron_lab::{PATIENCE, eventually};
use neutron_ovs_agent::hybrid::{Findings, Hybrid};
use neutron_types::{LocalVlan, MacAddr, PortId};

use crate::bench::{Bench, rule};
use crate::cases::{STRANGER, Trial, UPLINK, group_id, mac, plain_port, port_id};
use crate::frames::{encode, first_fragment, packet, summed, udp, udp_reply};

const CAPACITY: u64 = 90;

fn tend(bench: &mut Bench) -> Findings {
    bench.drive(async |hybrid, _| hybrid.tend().await).unwrap()
}

fn tracked(bench: &Bench) -> u64 {
    bench.switch.sh("conntrack -C").trim().parse().unwrap()
}

/// Puts frames on a port's bridge as its guest would, and takes them off before the switch.
struct Bridge {
    guest: Wire,
    switch: Wire,
}

impl Bridge {
    fn of(bench: &Bench, end: u8) -> Self {
        let qvo = format!("qvo{}", port_id(end).prefix(11));
        Self { guest: bench.guest(end).wire(), switch: Wire::open(bench.switch.netns(), &qvo) }
    }

    /// Whether the last frame brings `token` across. ARP, which nothing stops, follows them.
    fn passes(&self, frames: &[Vec<u8>], token: [u8; 8]) -> bool {
        let marker = fastrand::u64(..).to_be_bytes();
        let mut arp = udp(1, UPLINK, 1);
        arp.frame.payload = Payload::Arp([0; 4].into());
        frames.iter().chain([&encode(&arp, marker)]).for_each(|frame| self.guest.send(frame));
        let either = |frame: &[u8]| contains(frame, &token) || contains(frame, &marker);
        contains(&self.switch.receive(PATIENCE, either).expect("the marker"), &token)
    }

    fn sends(&self, trial: Trial) -> bool {
        let token = fastrand::u64(..).to_be_bytes();
        self.passes(&[encode(&trial, token)], token)
    }
}

/// Only the ports that a test opens are tracked: no other port is live to get flooded copies.
fn small_tracker() -> Bench {
    let mut bench = Bench::new(Driver::Hybrid);
    bench.hybrid = Hybrid::new().tracking_at_most(CAPACITY);
    bench.group(2, vec![rule("egress", "IPv4"), rule("egress", "IPv6")]);
    for end in [2, STRANGER] {
        bench.port(end, |port| port.groups = [group_id(2)].into());
    }
    bench.port(4, |port| port.port_security = false);
    bench.sync();
    bench
}

#[test]
fn no_network_can_take_the_whole_tracker() {
    let mut bench = small_tracker();
    let [greedy, other] = [2, STRANGER].map(|end| Bridge::of(&bench, end));
    let open =
        |port: u16| packet(2, UPLINK, port.is_multiple_of(2), 17, Transport::Ports(40_000, port));
    let admitted = (1..=200).take_while(|&port| greedy.sends(open(port))).count() as u64;
    assert!((75..CAPACITY).contains(&admitted), "{admitted}");
    assert!(tend(&mut bench).refused[&LocalVlan::MIN] >= 1);

    assert!(!greedy.sends(open(201)));
    assert!(!greedy.sends(open(202).with_macs(mac(2), MacAddr::BROADCAST)));
    assert!(other.sends(udp(STRANGER, UPLINK, 53)), "another network");
    assert!(greedy.sends(open(1)) && bench.delivers(udp_reply(UPLINK, 2, 1)), "an old connection");
    assert_eq!(Vec::from_iter(tend(&mut bench).refused.into_keys()), [LocalVlan::MIN]);

    bench.switch.sh("conntrack -F");
    tend(&mut bench);
    assert!((301..350).all(|port| greedy.sends(open(port))), "once its connections have ended");
}

#[test]
fn refused_and_unfiltered_packets_take_no_room_in_the_tracker() {
    let mut bench = small_tracker();
    let [filtered, free] = [2, 4].map(|end| Bridge::of(&bench, end));
    for port in 1..=200 {
        assert!(free.sends(udp(4, UPLINK, port)));
        assert!(!filtered.sends(udp(3, UPLINK, port)));
    }
    assert!(tracked(&bench) < 10);
    assert!(filtered.sends(udp(2, UPLINK, 53)));
    assert_eq!(tend(&mut bench).refused, [].into());
}

/// The two fragments of a packet, of which the second ends with `token`.
fn fragments(trial: &Trial, id: u8, token: [u8; 8]) -> [Vec<u8>; 2] {
    let first = first_fragment(encode(trial, [0; 8]));
    let mut both = [first.clone(), first];
    for (offset, frame) in [1, 32].into_iter().zip(&mut both) {
        if frame[14] >> 4 == 6 {
            (frame[57], frame[61]) = (offset, id);
        } else {
            let (flags, offset) = if offset == 1 { (0x20, 0) } else { (0, offset / 8) };
            (frame[19], frame[20], frame[21], frame[24], frame[25]) = (id, flags, offset, 0, 0);
            let header = summed(frame[14..34].to_vec(), 10, &[]);
            frame[14..34].copy_from_slice(&header);
        }
    }
    both[1].splice(both[1].len() - 8.., token);
    both
}

#[test]
fn fragments_from_different_networks_are_never_joined() {
    let mut bench = small_tracker();
    bench.port(STRANGER, |port| port.fixed_ips = plain_port(2).fixed_ips);
    let [own, stranger, free] = [2, STRANGER, 4].map(|end| Bridge::of(&bench, end));
    for (id, stateful, v6) in
        [(1, true, false), (2, true, true), (3, false, false), (4, false, true)]
    {
        let anything = vec![rule("egress", "IPv4"), rule("egress", "IPv6")];
        bench.policy.set_group(group_id(2), Some(Group::new(stateful, anything)));
        bench.sync();
        let trial = packet(2, UPLINK, v6, 253, Transport::Opaque);
        let [theirs, ours] = [(); 2].map(|()| fastrand::u64(..).to_be_bytes());
        let [_, foreign] = fragments(&trial.with_macs(mac(STRANGER), mac(UPLINK)), id, theirs);
        let [first, last] = fragments(&trial, id, ours);
        assert!(!stranger.passes(&[foreign], theirs));
        let [_, alone] = fragments(&trial, id + 100, [id; 8]);
        assert!(free.passes(&[alone], [id; 8]), "an unfiltered port's are not held back");
        assert!(!own.passes(&[first], theirs), "stateful: {stateful}, IPv6: {v6}");
        assert!(own.passes(&[last], ours), "stateful: {stateful}, IPv6: {v6}");
    }
}

#[test]
fn zones_and_shares_outlast_the_agent_but_not_its_iptables_rules() {
    let mut bench = small_tracker();
    bench.hybrid = Hybrid::new().tracking_at_most(320);
    bench.port(STRANGER, |port| port.fixed_ips = plain_port(2).fixed_ips);
    bench.sync();
    let [own, stranger, free] = [2, STRANGER, 4].map(|end| Bridge::of(&bench, end));
    // This is all that would expire without the agent.
    bench.switch.sh("nft flush set inet neutron-ovs-agent leased");
    assert!(!bench.switch.sh("nft list table inet neutron-ovs-agent").contains("expires"));

    let joins = |id| {
        let trial = packet(2, UPLINK, false, 253 + id % 2, Transport::Opaque);
        let token = fastrand::u64(..).to_be_bytes();
        let [_, foreign] = fragments(&trial.with_macs(mac(STRANGER), mac(UPLINK)), id, token);
        let [first, _] = fragments(&trial, id, token);
        !stranger.passes(&[foreign], token) && own.passes(&[first], token)
    };
    assert!(!joins(1));
    assert!((1..=50).all(|port| free.sends(udp(4, UPLINK, port))) && tracked(&bench) < 10);
    let admitted = (1..=300).take_while(|&port| own.sends(udp(2, UPLINK, port))).count();
    assert!((10..200).contains(&admitted), "{admitted}");
    assert!(stranger.sends(udp(2, UPLINK, 53).with_macs(mac(STRANGER), mac(UPLINK))));

    // Neutron's agent deletes the rules that it does not know from its chains.
    bench.switch.sh("iptables-save | grep -v -- '-j MARK' | iptables-restore");
    assert!((1001..=1300).all(|port| own.sends(udp(2, UPLINK, port))));
    assert!(stranger.sends(udp(2, UPLINK, 53).with_macs(mac(STRANGER), mac(UPLINK))));
    assert!(joins(2), "the zones are left to iptables");
}

#[test]
fn flows_stop_switching_a_segment_when_upstreams_agent_starts_unless_they_filter_a_port() {
    let mut bench = Bench::populated(Driver::Hybrid);
    assert_eq!(bench.heard(&udp(UPLINK, 2, 53)), [2].into());
    for flow in ["table=59,priority=0,actions=goto_table:60", "table=60,priority=1,actions=normal"]
    {
        bench.switch.ofctl(&format!("add-flow br-int {flow}"));
    }
    bench.switch.appctl("revalidator/wait");
    bench.switch.appctl("revalidator/purge");
    assert_eq!(bench.heard(&udp(UPLINK, 2, 53)), [2, 3, 4].into());
    assert_eq!(bench.heard(&udp(3, 2, 53)), [2, 4, UPLINK].into());

    bench.port(1, |port| port.driver = Some(Driver::OpenFlow));
    bench.sync();
    assert_eq!(bench.heard(&udp(UPLINK, 2, 53)), [2].into());
}

#[test]
fn a_tagged_frame_reaches_no_filtered_guest() {
    let bench = Bench::populated(Driver::Hybrid);
    let flooded = udp(UPLINK, 1, 53).with_macs(mac(UPLINK), mac(77));
    assert_eq!(bench.heard(&flooded), [2, 3, 4].into());
    // The switch takes off the outer tag.
    let hearers = |inner| {
        let twice = |frame: Vec<u8>| tagged(&tagged(&frame, inner), 0);
        bench.heard_altered(&flooded, twice)
    };
    assert_eq!([0, 7].map(hearers), [[].into(), [].into()]);
    // The Linux bridges have a guard of their own.
    bench.switch.ofctl("add-flow br-int priority=65535,actions=normal");
    bench.switch.appctl("revalidator/wait");
    bench.switch.appctl("revalidator/purge");
    assert_eq!([0, 7].map(hearers), [[4].into(), [4].into()]);
}

#[test]
fn a_protocol_that_iptables_cannot_see_passes_only_if_it_is_permitted() {
    let mut bench = Bench::new(Driver::Hybrid);
    let mut settings = Settings::new(Driver::Hybrid);
    settings.permitted_ethertypes = [0x88b5].into();
    let mut policy = Policy::new(settings);
    for end in [1, 4] {
        let mut port = plain_port(end);
        port.port_security = end == 1;
        policy.set_port(port_id(end), Some(port));
    }
    bench.restart(policy);
    let passing = |from, to| {
        [0x88b5, 0x88b6, 0x8035].map(|kind| {
            let mut trial = udp(from, to, 53);
            trial.frame.payload = Payload::Other(kind);
            bench.delivers(trial)
        })
    };
    assert_eq!(passing(UPLINK, 1), [true, false, false]);
    assert_eq!(passing(1, UPLINK), [true, false, true]);
    assert_eq!(passing(UPLINK, 4), [true; 3]);
}

#[test]
fn another_programs_change_is_noticed_and_the_agents_own_is_not() {
    let mut bench = Bench::populated(Driver::Hybrid);
    assert!(!tend(&mut bench).needs_recheck);
    bench.port(1, |port| port.port_security = false);
    bench.policy.set_port(port_id(STRANGER), None);
    bench.sync();
    assert!(!tend(&mut bench).needs_recheck);

    let rules = |bench: &Bench| {
        let listing = bench.switch.sh("nft list table bridge neutron-ovs-agent");
        BTreeSet::from_iter(listing.split([' ', ',', '\t', '\n']).map(String::from))
    };
    let before = rules(&bench);
    for _ in 0..2 {
        bench.switch.sh("nft flush ruleset");
        eventually("the change to be noticed", || tend(&mut bench).needs_recheck);
        assert_eq!(rules(&bench), before);
        assert!(bench.drive(async |hybrid, policy| hybrid.recheck(policy).await).unwrap());
    }

    for end in 1..=4 {
        bench.policy.set_port(port_id(end), None);
    }
    bench.sync();
    assert!(!bench.switch.sh("nft list tables").contains("neutron"));
}

/// Some kernels record a broadcast as the bridge takes its own copy, whatever the filter said.
#[test]
fn a_listing_shows_altered_rules_unless_the_driver_has_written_since() {
    let mut bench = small_tracker();
    let list = |bench: &mut Bench| {
        bench.drive(async |hybrid, policy| hybrid.listing(policy).unwrap().await.unwrap())
    };
    let [current, overtaken] = [(); 2].map(|()| list(&mut bench));
    assert_eq!(bench.hybrid.differs(&bench.policy, current), Some(false));
    bench.group(2, vec![rule("egress", "IPv4")]);
    bench.sync();
    assert_eq!(bench.hybrid.differs(&bench.policy, overtaken), None);
    bench.switch.sh("iptables -F neutron-openvswi-FORWARD");
    let altered = list(&mut bench);
    assert_eq!(bench.hybrid.differs(&bench.policy, altered), Some(true));
}

#[test]
fn a_refused_broadcast_opens_no_connection() {
    let bench = Bench::populated(Driver::Hybrid);
    for (end, passes) in [(1, false), (2, true)] {
        for (from, to, port) in [(end, UPLINK, 53), (UPLINK, end, 54)] {
            let broadcast = udp(from, to, port).with_macs(mac(from), MacAddr::BROADCAST);
            assert_eq!(bench.heard(&broadcast).contains(&to), passes);
            assert_eq!(bench.delivers(udp_reply(to, from, port)), passes, "{from} to {to}");
        }
    }
}

/// Their rules are more than a netlink socket takes by default.
#[test]
fn a_thousand_ports_are_written_at_once() {
    let mut bench = Bench::new(Driver::Hybrid);
    // Emulated, the kernel needs longer for a thousand than the agent allows.
    let count = if neutron_lab::is_emulated() { 300 } else { 1000 };
    for number in 1..=count {
        let mut port = plain_port(1);
        port.vlan = LocalVlan::new(number).unwrap();
        bench.policy.set_port(PortId::from_u128(u128::from(number) << 100), Some(port));
    }
    let changes = bench.policy.take_changes();
    bench.drive(async |hybrid, policy| hybrid.apply(policy, &changes).await).unwrap();
    tend(&mut bench);
    let listing = bench.switch.sh("nft list chain inet neutron-ovs-agent charge");
    assert_eq!(listing.matches("goto credit-").count(), usize::from(count));
}
