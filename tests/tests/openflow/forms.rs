//! A flow is one value, whoever added it and however it is read back.

use std::collections::BTreeSet;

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
    let nsh = Match::new().eth_type(0x894f);
    let icmpv6 = ipv6.clone().ip_proto(ip_proto::ICMPV6);
    let tracked = |matches: Match| matches.ct_state(CtState::TRACKED | CtState::NEW, CtState::NONE);
    match field.name().split('_').collect::<Vec<_>>()[..] {
        ["vlan", "vid" | "pcp"] => Match::new().tagged(),
        ["ip" | "nw", _] => ip,
        ["ipv6", _] => ipv6,
        ["mpls", _] => Match::new().eth_type(eth_type::MPLS),
        ["nsh", "c1" | "c2" | "c3" | "c4"] => nsh.with(Field::NSH_MDTYPE, 1),
        ["nsh", _] => nsh,
        ["arp", _] => Match::new().eth_type(eth_type::ARP),
        ["tcp", _] => ip.ip_proto(ip_proto::TCP),
        ["udp", _] => ipv6.ip_proto(ip_proto::UDP),
        ["sctp", _] => ip.ip_proto(ip_proto::SCTP),
        ["icmp", _] => ip.ip_proto(ip_proto::ICMP),
        ["icmpv6", _] => icmpv6,
        ["nd", "tll"] => icmpv6.with(Field::ICMPV6_TYPE, 136),
        ["nd", ..] => icmpv6.with(Field::ICMPV6_TYPE, 135),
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
        Field::IN_PORT | Field::IN_PORT_OXM | Field::ACTSET_OUTPUT => (0x7fff, 0),
        Field::CT_STATE | Field::ARP_OP => (0xff, 0),
        Field::VLAN_TCI | Field::VLAN_VID => (0xfff, 0x1000),
        Field::NSH_TTL => (0x3f, 0),
        Field::NSH_MDTYPE => (0, 1),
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
        icmpv6_code ct_nw_proto actset_output mpls_label mpls_tc mpls_bos mpls_ttl nsh_ttl \
        nsh_mdtype nsh_np nsh_spi nsh_si nd_reserved nd_options_type";
    const READ_ONLY: &str = "packet_type conj_id eth_type nw_proto ip_frag tcp_flags actset_output \
        mpls_bos nsh_mdtype nsh_np";

    let mut random = fastrand::Rng::with_seed(6653);
    let (mut plain, mut scattered) = (Vec::new(), Vec::new());
    let is_testable = |field: &Field| match field.name() {
        // The switch keeps these to itself.
        "dp_hash" | "recirc_id" => false,
        // Open vSwitch 3.1 matches only the bits of these that are set.
        "tun_erspan_ver" | "tun_erspan_dir" | "tun_erspan_hwid" => false,
        "tun_gtpu_flags" | "tun_gtpu_msgtype" => false,
        // It has room for only a few options.
        name => !name.starts_with("tun_metadata") || name.ends_with("a63"),
    };
    let fields = Field::known().filter(is_testable);
    for (field, round) in fields.flat_map(|field| (0..8).map(move |round| (field, round))) {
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
    bench.switch.ofctl("add-tlv-map br0 '{class=1,type=1,len=16}->tun_metadata63'");
    // `ovs-ofctl` prints these fields without their masks, or not at all.
    let is_misprinted = |flow: &mut Flow| {
        ["tun_erspan_idx", "tun_gbp_flags"].iter().any(|name| flow.key.to_string().contains(name))
    };
    let misprinted = Vec::from_iter(plain.extract_if(.., is_misprinted));
    scattered.retain_mut(|flow| !is_misprinted(flow));
    bench.bridge.commit(adds(misprinted.clone())).await.unwrap();
    assert_same(&bench.dump().await, &misprinted, "our bytes, our dump");
    bench.clear().await;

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

/// Flows with the fields and actions that few programs use, as `ovs-ofctl` takes them.
const RARE: &str = "\
mpls,mpls_label=5,mpls_tc=1,mpls_bos=1,mpls_ttl=9 actions=dec_mpls_ttl,pop_mpls:0x800,output:1
mplsm actions=set_mpls_label(7),set_mpls_tc(2),set_mpls_ttl(3),push_mpls:0x8848
tun_gbp_id=7,tun_gbp_flags=0x40,tun_flags=+oam actions=set_field:0->tun_flags,exit
reg0=6 actions=set_field:2->tun_erspan_ver,load:1->tun_erspan_hwid[2]
actset_output=2 actions=multipath(symmetric_l3l4+udp,5,iter_hash,4,6,reg0[0..7])
actset_output=UNSET actions=bundle(eth_src,0,hrw,ofport,members:1,2)
actset_output=LOCAL actions=bundle_load(nw_src,3,active_backup,ofport,reg1[0..15],members:1)
dl_type=0x894f,nsh_mdtype=1,nsh_np=3,nsh_spi=9,nsh_si=4,nsh_c2=1/1,nsh_flags=1,nsh_ttl=5 \
    actions=set_field:3->nsh_si,move:nsh_c1->reg0,load:5->nsh_c3[4..7],push:nsh_c4,output:nsh_c1[0..15]
packet_type=(1,0x894f) actions=dec_nsh_ttl,decap()
reg0=1 actions=encap(nsh(md_type=2,tlv(0x1000,10,0x12345678))),encap(ethernet)
reg0=2 actions=encap(mpls),encap(ethernet),decap(),decap(packet_type(ns=0,type=0))
icmp6,icmp_type=135,icmp_code=0,nd_reserved=5,nd_options_type=1 actions=set_field:2->nd_options_type
tcp,ct_state=+trk+est actions=resubmit(,5,ct),fin_timeout(idle_timeout=5),dec_ttl(1,2)
reg0=3 actions=check_pkt_larger(1500)->reg9[1],output(port=1,max_len=100),delete_field:tun_metadata0
reg0=4 actions=sample(probability=9,collector_set_id=1,obs_domain_id=2,obs_point_id=3)
reg0=5 actions=sample(probability=9,sampling_port=1),sample(probability=1,sampling_port=2,egress)
udp actions=learn(tun_gbp_id),clear_actions,write_actions(output:2,group:1),goto_table:4
tun_metadata0=0x105 actions=set_field:0x1234->tun_metadata0,move:tun_metadata0[16..30]->reg1[0..14]
tun_metadata0=0x100/0xf00 actions=load:3->tun_metadata0[16..30],set_field:0/0x101->tun_metadata0
tun_metadata1=0x102030405060708090a0b0c0d0e0f1011121314 actions=drop
tun_metadata1=0x1/0x8000000000000000000000000000000000000001 actions=drop
tun_metadata1 actions=drop";

async fn with_tunnel_options() -> Bench {
    let bench = Bench::new().await;
    let options = "{class=1,type=1,len=4}->tun_metadata0,{class=1,type=2,len=20}->tun_metadata1";
    bench.switch.ofctl(&format!("add-tlv-map br0 '{options}'"));
    bench
}

#[tokio::test]
async fn rare_fields_and_actions_mean_what_they_do_to_ovs_ofctl() {
    let bench = with_tunnel_options().await;
    bench.switch.ofctl("add-group br0 group_id=1,type=all");
    let expected = flows(RARE.lines());
    // OpenFlow 1.5 has one spelling for every write to a field, but for those to an MPLS TTL.
    let as_told = || {
        let text = bench.switch.sh("ovs-ofctl -O OpenFlow15 --no-stats dump-flows br0");
        let text = text.replace("reset_counts ", "");
        let text = text.replace("set_mpls_ttl(3)", "set_field:3->mpls_ttl");
        BTreeSet::from_iter(text.lines().map(|line| line.trim().to_owned()))
    };
    bench.ofctl_add("-O OpenFlow14", RARE.lines());
    let theirs = as_told();
    assert_same(&bench.dump().await, &expected, "as dumped");
    for version in ["-O OpenFlow14", "-O OpenFlow15"] {
        assert_same(&bench.ofctl_dump(version), &expected, version);
    }

    bench.clear().await;
    bench.bridge.commit(adds(expected.clone())).await.unwrap();
    assert_eq!(Vec::from_iter(as_told().symmetric_difference(&theirs)), [""; 0], "as sent");
    assert_same(&bench.dump().await, &expected, "as sent");

    bench.clear().await;
    bench.ofctl_add("-O OpenFlow14", &expected);
    assert_eq!(Vec::from_iter(as_told().symmetric_difference(&theirs)), [""; 0], "as printed");
}

#[tokio::test]
async fn what_has_no_name_here_is_put_back_unchanged() {
    let bench = with_tunnel_options().await;
    let wide = "actions=set_field:0x102030405060708090a0b0c0d0e0f1011121314->tun_metadata1";
    bench.ofctl_add("-O OpenFlow14", [wide]);
    let (text, dumped) = (bench.switch.flows("br0", ""), bench.dump().await);
    let printed = dumped[0].to_string();
    assert!(printed.contains("unknown_action("), "{printed}");
    assert_eq!(flows([printed.as_str()]), dumped);

    bench.clear().await;
    bench.bridge.commit(adds(dumped.clone())).await.unwrap();
    assert_eq!(bench.switch.flows("br0", ""), text);
    assert_eq!(bench.dump().await, dumped);
}
