//! One form for each thing, and a refusal for what has none.

use std::net::Ipv4Addr;

use proptest::prelude::*;

use super::{arbitrary, flow};
use crate::flow::wire::{self, Reader};
use crate::flow::*;

fn encode(flow: &Flow) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::put_flow(&mut bytes, flow).unwrap();
    bytes
}

fn decode(bytes: &[u8]) -> Result<(Match, Vec<Action>), wire::DecodeError> {
    let mut input = Reader(bytes);
    Ok((wire::matches(&mut input)?, wire::instructions(input)?))
}

fn complaint(matches: Match, actions: impl IntoIterator<Item = Action>) -> String {
    Flow::new(TableId(0), 1, matches, actions).check().unwrap_err().to_string()
}

proptest! {
    #![proptest_config(arbitrary::seeded())]

    #[test]
    fn a_flow_survives_the_wire(flow in arbitrary::flow()) {
        prop_assert_eq!(decode(&encode(&flow)), Ok((flow.key.matches, flow.actions)));
    }

    #[test]
    fn damaged_bytes_are_refused_or_read_as_something_stable(
        original in arbitrary::flow(),
        damage in arbitrary::damage(),
    ) {
        if let Ok((matches, actions)) = decode(&damage.apply(encode(&original))) {
            let flow = Flow::new(TableId(0), 1, matches, actions);
            prop_assert!(flow.to_string().contains(" actions="));
            if flow.check().is_ok() {
                prop_assert_eq!(decode(&encode(&flow)), Ok((flow.key.matches, flow.actions)));
            }
        }
    }
}

#[test]
fn the_order_and_spelling_of_conditions_do_not_matter() {
    let (reg0, reg1) = (Field::reg(0), Field::reg(1));
    let any = Match::new;
    let pairs = [
        (any().with(reg0, 1).with(reg1, 2), any().with(reg1, 2).with(reg0, 1)),
        (any().with(reg0, 1).with(reg1, 2), any().with(Field::xreg(0), 1u64 << 32 | 2)),
        (any().with(reg1, 2), any().bits(Subfield::new(Field::xxreg(0), 64, 32), 2)),
        (any().with(reg0, 7), any().masked(reg0, 7, !0)),
        (any().with(reg0, 0x10002), any().masked(reg0, 2, 0xffff).masked(reg0, 0x10000, !0xffff)),
        (any(), any().masked(reg0, 7, 0)),
        (any().masked(reg0, 0x10, 0xf0), any().masked(reg0, 0x1f, 0xf0)),
        (any().vlan(5), any().with(Field::VLAN_VID, 0x1005)),
        (any().vlan(5).with(Field::VLAN_PCP, 1), any().with(Field::VLAN_TCI, 0x3005)),
        (any().untagged(), any().with(Field::VLAN_VID, 0)),
        (any().with(Field::IP_DSCP, 10), any().with(Field::IP_TOS, 40)),
        (any().in_port(OfPort::new(65534)), any().with(Field::IN_PORT_OXM, 0xffff_fffe_u32)),
        (any().eth_type(eth_type::IPV4), any().ip_src("10.0.0.1/0".parse().unwrap())),
        (
            any().eth_type(eth_type::IPV4).with(Field::IPV4_DST, Ipv4Addr::LOCALHOST),
            any().ip_dst("127.0.0.1/32".parse().unwrap()),
        ),
    ];
    for (one, other) in pairs {
        assert_eq!(one, other);
    }
}

#[test]
fn a_match_can_be_read_back() {
    let matches = Match::new().in_port(OfPort::LOCAL).vlan(9).masked(Field::reg(2), 1, 3);
    assert_eq!(matches.get_in_port(), Some(OfPort::LOCAL));
    assert_eq!(matches.get_vlan(), Some(9));
    assert_eq!(matches.get(Field::reg(2)), None);
    assert_eq!(matches.get_masked(Field::reg(2)), Some((1, 3)));
    assert_eq!(Match::new().untagged().get_vlan(), None);
    assert_eq!(Match::new().tagged().get_vlan(), None);
}

#[test]
fn a_value_that_is_too_wide_is_never_cut_short() {
    let any = Match::new;
    assert_eq!(complaint(any().with(Field::TCP_DST, 65536), []), "0x10000 is too wide for tcp_dst");
    for matches in [
        any().vlan(4096),
        any().vlan(4096).tagged(),
        any().with(Field::reg(0), -1),
        any().with(Field::xreg(0), u128::MAX),
        any().in_port(OfPort::new(0x10001)),
    ] {
        assert!(complaint(matches, []).contains("too wide"));
    }
    for action in [
        Action::set(Field::IP_DSCP, 64),
        Action::set_vlan(0x1005),
        Action::load(Subfield::new(Field::reg(0), 4, 4), 16),
        Learn::new(TableId(1), 1).match_value(Field::IP_PROTO, 256).into(),
    ] {
        assert!(complaint(any(), [action]).contains("too wide"));
    }
}

#[test]
fn a_flow_that_would_not_read_back_is_refused() {
    for (text, cause) in [
        ("vlan_tci=0x3000/0x3000 actions=", "cannot report this condition on vlan_tci"),
        ("vlan_tci=0x2000/0xe000 actions=", "cannot report this condition on vlan_tci"),
        ("ip,ct_state=+est,ct_tp_dst=22 actions=", "cannot report this condition on ct_tp_dst"),
        ("table=255 actions=", "table 255 is reserved"),
        ("actions=ct(table=255)", "table 255 is reserved"),
        ("actions=goto_table:1,NORMAL", "goto_table:1 is out of order"),
        ("actions=NORMAL,meter:1", "meter:1 is out of order"),
        ("actions=clone(goto_table:1)", "goto_table:1 is out of order"),
        ("actions=move:reg0->eth_src", "differ in width"),
        ("actions=learn(reg0=eth_src)", "differ in width"),
        ("actions=conjunction(1,0/2)", "counted from 1"),
        ("actions=conjunction(1,1/1)", "2 to 64 clauses"),
        ("actions=ct(zone=reg6)", "zone of 16 bits"),
        ("actions=ct(nat(src=10.0.0.2-10.0.0.1))", "range of addresses"),
        ("actions=set_field:0/0->reg0", "writes no bits"),
    ] {
        let error = flow(text).check().expect_err(text).to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn size_and_nesting_are_bounded() {
    let outputs = |count| vec![Action::NORMAL; count];
    assert_eq!(Flow::new(TableId(0), 1, Match::new(), outputs(4000)).check(), Ok(()));
    assert_eq!(complaint(Match::new(), outputs(4100)), "it takes more than 65000 bytes");

    let nest = |depth| (0..depth).fold(Action::NORMAL, |inner, _| Action::Clone([inner].into()));
    let deepest = Flow::new(TableId(0), 1, Match::new(), [nest(wire::MAX_DEPTH)]);
    assert_eq!(decode(&encode(&deepest)).unwrap().1, deepest.actions);
    assert!(complaint(Match::new(), [nest(wire::MAX_DEPTH + 1)]).contains("nested"));
}

#[test]
fn nesting_on_the_wire_beyond_the_bound_is_kept_as_bytes() {
    let wrap = |head: [u8; 2], tail: &[u8], inner: Vec<u8>| {
        let length = (4 + tail.len() + inner.len()) as u16;
        [&head, &length.to_be_bytes(), tail, &inner].concat()
    };
    let clone = |inner, _| wrap([0xff, 0xff], &[0, 0, 0x23, 0x20, 0, 42, 0, 0, 0, 0, 0, 0], inner);
    let instruction = wrap([0, 4], &[0; 4], (0..4000).fold(Vec::new(), clone));
    let actions = wire::instructions(Reader(&instruction)).unwrap();
    assert_eq!(encode(&Flow::new(TableId(0), 1, Match::new(), actions))[8..], instruction);
}

#[test]
fn flows_are_small() {
    assert!(size_of::<Flow>() <= 64, "{}", size_of::<Flow>());
    assert!(size_of::<Action>() <= 24, "{}", size_of::<Action>());
    let rule = flow("ct_state=+new-est,tcp,reg5=3,nw_src=10.0.0.0/24,tp_dst=22 actions=");
    assert_eq!(rule.key.matches.as_bytes().len(), 49);
}
