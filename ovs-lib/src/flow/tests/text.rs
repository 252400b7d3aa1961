//! Reading and printing.

use proptest::prelude::*;

use super::{arbitrary, flow};
use crate::flow::*;

proptest! {
    #![proptest_config(arbitrary::seeded())]

    #[test]
    fn a_flow_survives_being_printed(flow in arbitrary::flow()) {
        prop_assert_eq!(flow.key.to_string().parse(), Ok(flow.key.clone()));
        prop_assert_eq!(flow.to_string().parse(), Ok(flow));
    }

    #[test]
    fn a_flow_survives_being_printed_with_names(flow in arbitrary::flow()) {
        let mut names = Names::new();
        for number in 0..=255 {
            names.add_table(&format!("t-{number}"), TableId(number));
        }
        for port in flow.to_string().split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<u16>) {
            names.add_port(&format!("p\"{port}"), OfPort::new(port.into()));
        }
        prop_assert_eq!(names.parse_flow(&names.display_flow(&flow).to_string()), Ok(flow.clone()));
    }

    #[test]
    fn a_group_survives_being_printed_and_being_encoded(group in arbitrary::group()) {
        let mut bytes = Vec::new();
        wire::put_group(&mut bytes, &group).unwrap();
        prop_assert_eq!(wire::group(wire::Reader(&bytes)), Ok(group.clone()));
        prop_assert_eq!(group.to_string().parse(), Ok(group));
    }

    #[test]
    fn damaged_text_is_refused_or_read_as_something_stable(
        original in arbitrary::flow(),
        damage in arbitrary::damage(),
    ) {
        let text = damage.apply(original.to_string().into_bytes());
        let parsed = String::from_utf8_lossy(&text).parse::<Flow>();
        if let Some(flow) = parsed.ok().filter(|flow| flow.check().is_ok()) {
            prop_assert_eq!(flow.to_string().parse(), Ok(flow));
        }
    }
}

#[test]
fn builders_print_as_people_write() {
    let rule = Flow::new(
        TableId(82),
        77,
        Match::new()
            .with(Field::TCP_DST, 22)
            .ip_proto(ip_proto::TCP)
            .ip_src("10.1.0.0/16".parse().unwrap())
            .ct_state(CtState::NEW | CtState::TRACKED, CtState::INVALID)
            .vlan(7),
        [
            Ct::new().commit().zone(Subfield::new(Field::reg(6), 0, 16)).into(),
            Action::PopVlan,
            Action::output_from(Field::reg(5)),
            Action::resubmit(TableId(92)),
        ],
    );
    assert_eq!(
        rule.with_cookie(Cookie(0xab)).to_string(),
        "cookie=0xab,table=82,priority=77,tcp,ct_state=+new-inv+trk,dl_vlan=7,ip_src=10.1.0.0/16,\
         tcp_dst=22 actions=ct(commit,zone=NXM_NX_REG6[0..15]),pop_vlan,output:NXM_NX_REG5[],\
         resubmit(,92)"
    );
}

#[test]
fn the_learn_builder_gives_what_the_text_does() {
    let vid = Subfield::new(Field::VLAN_TCI, 0, 12);
    let built = Learn::new(TableId(20), 1)
        .cookie(Cookie(9))
        .idle_timeout(5)
        .hard_timeout(300)
        .limit(100)
        .match_field(vid, vid)
        .match_value(Field::ETH_TYPE, eth_type::IPV4)
        .load_value(Field::VLAN_TCI, 0)
        .load_field(Field::TUN_ID, Field::TUN_ID)
        .output(Field::IN_PORT);
    let text = "learn(table=20,priority=1,cookie=9,idle_timeout=5,hard_timeout=300,limit=100,\
        vlan_tci[0..11],eth_type=0x800,load:0->vlan_tci,load:tun_id->tun_id,output:in_port)";
    assert_eq!(text.parse(), Ok(Action::from(built)));
}

#[test]
fn names_follow_a_protocol_that_is_written_after_them() {
    assert_eq!(flow("tp_dst=53,nw_proto=17,ip actions="), flow("udp,udp_dst=53 actions="));
    assert_eq!(
        flow("nw_proto=2 nw_src=10.0.0.1 arp actions="),
        flow("arp,arp_op=2,arp_spa=10.0.0.1 actions=")
    );
}

#[test]
fn a_field_without_its_prerequisite_is_kept() {
    assert_eq!("tp_dst=22".parse(), Ok(Match::new().with(Field::TCP_DST, 22)));
}

#[test]
fn bad_text_names_its_fault() {
    let deep = format!("actions={}{}", "clone(".repeat(10_000), ")".repeat(10_000));
    for (text, message) in [
        ("ip", "a flow needs \"actions=\""),
        ("colour=red actions=", "\"colour\" is not a known field"),
        ("actions=explode", "\"explode\" is not a known action"),
        ("tcp,tp_dst=65536 actions=", "\"65536\" is not valid for tp_dst"),
        ("dl_vlan=4096 actions=", "\"4096\" is not valid for dl_vlan"),
        ("nw_src=10.0.0.0/33 actions=", "\"10.0.0.0/33\" is not valid for nw_src"),
        ("ct_state=+new-new actions=", "\"+new-new\" is not valid for ct_state"),
        ("in_port=tap0 actions=", "\"tap0\" is not valid for in_port"),
        ("tcp=1 actions=", "\"1\" is not valid for tcp"),
        ("priority=65536 actions=", "\"65536\" is not valid for priority"),
        ("actions=load:2->reg0[0]", "\"2->reg0[0]\" is not valid for load"),
        ("actions=load:0->reg0[0..32]", "\"reg0[0..32]\" is not a known field"),
        ("actions=NORMAL,drop", "\"drop\" is not valid for a list with other actions"),
        ("actions=ct(commit", "parentheses do not balance"),
        ("actions=unknown_action(0016)", "\"0016\" is not valid for unknown_action"),
        (&deep, "actions are nested more than 16 deep"),
    ] {
        assert_eq!(text.parse::<Flow>().unwrap_err().to_string(), message);
    }
}

#[test]
fn text_is_bounded_and_so_is_its_quotation() {
    let padded = |length| " ".repeat(length).parse::<Match>();
    assert_eq!(padded(1 << 20), Ok(Match::new()));
    assert_eq!(padded((1 << 20) + 1), Err(ParseFlowError::TooLong));
    assert_eq!("1,".repeat(1 << 20).parse::<Action>(), Err(ParseFlowError::TooLong));

    let unknown = |count| "unknown_field(12340000),".repeat(count).parse::<Match>().map(drop);
    assert_eq!([256, 257].map(unknown), [Ok(()), Err(ParseFlowError::TooManyFields)]);

    for start in ["", "tp_dst=", "actions=", "actions=output:"] {
        let error = format!("{start}{} actions=", "x".repeat(9999)).parse::<Flow>().unwrap_err();
        assert!(error.to_string().len() < 200, "{error}");
    }
}

#[test]
fn a_bad_group_names_its_fault() {
    for (text, message) in [
        ("group_id=1", "a group needs \"group_id=\" and \"type=\""),
        ("group_id=1,type=some", "\"some\" is not valid for type"),
        ("group_id=1,type=all,output:1", "\"output\" is not valid for a group"),
        ("group_id=1,type=all,bucket=explode", "\"explode\" is not a known action"),
    ] {
        assert_eq!(text.parse::<Group>().unwrap_err().to_string(), message);
    }
    for (text, problem) in [
        ("group_id=0xfffffffc,type=all", "reserved number"),
        ("group_id=1,type=all,bucket=weight:2,output:1", "not a select group"),
        ("group_id=1,type=select,selection_method=dp_hash", "OpenFlow 1.5"),
        ("group_id=1,type=all,bucket=goto_table:2", "out of order"),
    ] {
        let error = text.parse::<Group>().unwrap().check().unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
}
