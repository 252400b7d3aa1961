//! A flow is one value, whoever added it and however it is read back.

use ovs_lib::flow::{
    Action, CtState, Field, Flow, FlowKey, FlowMod, Match, MeterId, Subfield, TableId, eth_type,
    ip_proto,
};
use ovs_lib::openflow::{Meter, MeterUnit, Scope};

use crate::bench::{Bench, adds, assert_same, flow, flows};
use crate::corpus;

async fn bench_with_meter() -> Bench {
    let bench = Bench::new().await;
    bench.bridge.add_meter(&Meter::new(MeterId(1), MeterUnit::Packets, 10)).await.unwrap();
    bench
}

#[tokio::test]
async fn what_ovs_ofctl_adds_is_dumped_as_we_parse_it_and_deleted_by_key() {
    let bench = bench_with_meter().await;
    for (options, lines) in [
        ("-O OpenFlow10", corpus::portable()),
        ("-O OpenFlow13", corpus::all()),
        ("-O OpenFlow14 --bundle", corpus::all()),
        ("-O OpenFlow15", corpus::all()),
    ] {
        bench.ofctl_add(options, &lines);
        assert_same(&bench.dump().await, &flows(lines.iter().map(String::as_str)), options);
        bench.clear().await;
    }
}

#[tokio::test]
async fn what_we_add_reads_back_the_same_in_every_form() {
    let bench = bench_with_meter().await;
    check_every_way(&bench, flows(corpus::all().iter().map(String::as_str)), "-O OpenFlow14").await;

    let portable = flows(corpus::portable().iter().map(String::as_str));
    bench.ofctl_add("-O OpenFlow10", corpus::portable());
    assert_same(&bench.ofctl_dump("-O OpenFlow10"), &portable, "OpenFlow 1.0 text");
}

/// Adds flows as bytes and as text, and reads them back as bytes and as text. `ovs-ofctl` speaks
/// the given version.
async fn check_every_way(bench: &Bench, expected: Vec<Flow>, version: &str) {
    bench.bridge.commit(adds(expected.clone())).await.unwrap();
    assert_same(&bench.dump().await, &expected, "our bytes, our dump");
    assert_same(&bench.ofctl_dump(version), &expected, "our bytes, their text");
    bench.clear().await;

    bench.ofctl_add(version, &expected);
    assert_same(&bench.ofctl_dump(version), &expected, "our text, their text");
    bench.clear().await;
}

/// What the switch needs to see matched before it accepts a field.
fn prerequisites(field: Field) -> Match {
    let ip = Match::new().eth_type(eth_type::IPV4);
    let ipv6 = Match::new().eth_type(eth_type::IPV6);
    let icmpv6 = ipv6.clone().ip_proto(ip_proto::ICMPV6);
    let tracked = |matches: Match| matches.ct_state(CtState::TRACKED | CtState::NEW, CtState::NONE);
    match field.name().split('_').collect::<Vec<_>>()[..] {
        ["vlan", "vid" | "pcp"] => Match::new().tagged(),
        ["ip" | "nw", _] => ip,
        ["ipv6", _] => ipv6,
        ["arp", _] => Match::new().eth_type(eth_type::ARP),
        ["tcp", _] => ip.ip_proto(ip_proto::TCP),
        ["udp", _] => ipv6.ip_proto(ip_proto::UDP),
        ["sctp", _] => ip.ip_proto(ip_proto::SCTP),
        ["icmp", _] => ip.ip_proto(ip_proto::ICMP),
        ["icmpv6", _] => icmpv6,
        ["nd", "tll"] => icmpv6.with(Field::ICMPV6_TYPE, 136),
        ["nd", _] => icmpv6.with(Field::ICMPV6_TYPE, 135),
        ["ct", "nw", _] => tracked(ip),
        ["ct", "ipv6", _] => tracked(ipv6),
        ["ct", "tp", _] => tracked(ip).with(Field::CT_NW_PROTO, ip_proto::UDP),
        _ => Match::new(),
    }
}

/// Bits of a field that the switch accepts in any combination, and some that it needs set.
fn free_and_fixed_bits(field: Field) -> (u128, u128) {
    match field {
        Field::PACKET_TYPE => (0, 0x1_0800),
        Field::IN_PORT | Field::IN_PORT_OXM => (0x7fff, 0),
        Field::CT_STATE | Field::ARP_OP => (0xff, 0),
        Field::VLAN_TCI | Field::VLAN_VID => (0xfff, 0x1000),
        Field::IP_TOS => (0xfc, 0),
        Field::IP_FRAG => (2, 1),
        Field::CT_NW_PROTO => (0xff, 1),
        _ => (u128::MAX >> (128 - field.width()), 0),
    }
}

#[tokio::test]
async fn every_field_is_matched_read_and_written_with_random_values() {
    const UNMASKABLE: &str = "packet_type conj_id in_port in_port_oxm ct_zone eth_type vlan_pcp \
        nw_proto nw_tos ip_dscp nw_ecn nw_ttl ip_frag arp_op icmp_type icmp_code icmpv6_type \
        icmpv6_code ct_nw_proto";
    const READ_ONLY: &str = "packet_type conj_id eth_type nw_proto ip_frag tcp_flags";

    let mut random = fastrand::Rng::with_seed(6653);
    let (mut plain, mut scattered) = (Vec::new(), Vec::new());
    for (field, round) in Field::known().flat_map(|field| (0..8).map(move |round| (field, round))) {
        let listed = |list: &str| list.split(' ').any(|name| name == field.name());
        let priority = plain.len() as u16;
        let (free, fixed) = free_and_fixed_bits(field);
        let value = random.u128(..) & free | fixed;
        let exact = round % 2 == 0 || listed(UNMASKABLE);
        // `ovs-ofctl` takes an IPv6 mask that starts with a digit for a prefix length.
        let letter = 0xf << 124;
        let mask = if exact { u128::MAX } else { (random.u128(..) | letter) & free | fixed | 1 };

        let width = random.u8(1..=field.width().min(64));
        let bits = Subfield::new(field, random.u8(0..=field.width() - width), width);
        let part = value >> bits.offset() & u128::MAX >> (128 - width);
        let mut actions = vec![Action::copy(bits, Subfield::new(Field::xxreg(1), 3, width))];
        let key =
            FlowKey::new(TableId(3), priority, prerequisites(field).masked(field, value, mask));
        if !listed(READ_ONLY) && !field.name().starts_with("ct_") {
            actions.extend([Action::set(field, value), Action::load(bits, part)]);
            if !exact && field != Field::VLAN_VID {
                scattered
                    .push(Flow::from_key(key.clone(), [Action::set_masked(field, value, mask)]));
            }
        }
        plain.push(Flow::from_key(key, actions));
    }
    let bench = Bench::new().await;
    check_every_way(&bench, plain, "-O OpenFlow14").await;
    // Before OpenFlow 1.5, `ovs-ofctl` sends a write of scattered bits as several loads.
    check_every_way(&bench, scattered, "-O OpenFlow15").await;
}

#[tokio::test]
async fn matches_that_the_switch_holds_apart_have_different_keys() {
    let bench = Bench::new().await;
    let lines = [
        "vlan_tci=0x1000/0x1000",
        "vlan_tci=0x0000/0x1fff",
        "vlan_tci=0/0x1000",
        "vlan_tci=0/0xfff",
        "vlan_tci=0x1005",
        "vlan_tci=5/0xfff",
        "vlan_tci=0x2005/0xefff",
        "dl_vlan=0",
        "dl_vlan=5",
        "dl_vlan_pcp=0",
        "ip,ip_frag=no",
        "ip,ip_frag[0]=0",
        "tcp,tcp_flags=2",
        "tcp,tcp_flags=2/0xfff",
    ];
    bench.ofctl_add("-O OpenFlow10", lines.map(|line| format!("{line} actions=drop")));
    for (gone, line) in lines.into_iter().enumerate() {
        bench.bridge.commit([FlowMod::DeleteStrict(line.parse().unwrap())]).await.unwrap();
        let left = Vec::from_iter(lines[gone + 1..].iter().map(|line| format!("{line} actions=")));
        assert_same(&bench.dump().await, &flows(left.iter().map(String::as_str)), line);
    }
}

#[tokio::test]
async fn the_openflow_1_0_twin_of_an_untagged_match_is_replaced_and_not_joined() {
    let bench = Bench::new().await;
    let desired = [flow("vlan_tci=0/0x1fff actions=output:1")];
    for twins in [
        &["dl_vlan=0xffff actions=output:2"][..],
        &["dl_vlan=0xffff actions=output:1", "vlan_tci=0/0x1fff actions=output:1"],
    ] {
        bench.ofctl_add("-O OpenFlow10", twins);
        assert_eq!(bench.switch.flows("br0", "").len(), twins.len());
        let diff = bench.bridge.sync_flows(&Scope::all(), desired.clone()).await.unwrap();
        assert_eq!(diff.changed, desired);
        assert_eq!(bench.dump().await, desired);
        bench.clear().await;
    }
}

#[tokio::test]
async fn what_has_no_name_here_is_put_back_unchanged() {
    let bench = Bench::new().await;
    bench.ofctl_add(
        "-O OpenFlow14",
        [
            "mpls,mpls_label=5,reg0=1,tun_gbp_id=7 actions=dec_mpls_ttl,pop_mpls:0x800,output:1",
            "dl_type=0x894f,nsh_spi=9 actions=set_field:3->nsh_si,move:nsh_c1->reg0",
            "tcp actions=clone(push:reg0,pop:reg1),controller(reason=no_match,id=3,userdata=01)",
            "udp actions=learn(tun_gbp_id),clear_actions,write_actions(output:2),goto_table:4",
        ],
    );
    let (text, dumped) = (bench.switch.flows("br0", ""), bench.dump().await);
    let printed = Vec::from_iter(dumped.iter().map(Flow::to_string));
    for kind in ["unknown_field(", "unknown_action(", "unknown_instruction("] {
        assert!(printed.concat().contains(kind), "{printed:#?}");
    }
    assert_eq!(flows(printed.iter().map(String::as_str)), dumped);

    bench.clear().await;
    bench.bridge.commit(adds(dumped.clone())).await.unwrap();
    assert_eq!(bench.switch.flows("br0", ""), text);
    assert_eq!(bench.dump().await, dumped);
}
