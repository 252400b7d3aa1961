//! The cases that a real switch does not produce.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::flow::tests::{arbitrary, flow};
use crate::flow::{Flow, FlowMod, wire};

fn multipart_reply(kind: u16, fixed: &[u8], flow: &Flow) -> Vec<u8> {
    let mut record = fixed.to_vec();
    wire::put_flow(&mut record, flow).unwrap();
    let length = |extra: usize| ((record.len() + extra) as u16).to_be_bytes();
    let header = [VERSION, kind::MULTIPART_REPLY];
    [&header[..], &length(18), &[0; 4], &kind.to_be_bytes(), &[0; 6], &length(2), &record].concat()
}

proptest! {
    #![proptest_config(arbitrary::seeded())]

    #[test]
    fn a_message_is_read_only_when_it_is_whole(kind in 0..36u8, body in vec(any::<u8>(), 0..64)) {
        let bytes = [&[VERSION, kind, 0, 8 + body.len() as u8, 0, 0, 0, 9], &body[..]].concat();
        prop_assert!(Reply::decode(&bytes).ok().is_none_or(|(xid, _)| xid == 9));
        prop_assert_eq!(Reply::decode(&bytes[..bytes.len() - 1]), Err(DecodeError::Truncated));
    }

    #[test]
    fn a_damaged_dump_or_event_does_not_panic(flow in arbitrary::flow(), damage in arbitrary::damage()) {
        let dump = multipart_reply(multipart::FLOWS, &[0; 46], &flow);
        let Ok((_, Reply::Flows(flows))) = Reply::decode(&dump) else { panic!("{flow}") };
        prop_assert_eq!(&flows[0].flow.actions, &flow.actions);
        let event = multipart_reply(multipart::FLOW_MONITOR, &[0; 22], &flow);
        let Ok((_, Reply::FlowEvents(events))) = Reply::decode(&event) else { panic!("{flow}") };
        prop_assert_eq!(&events[0].key().unwrap().matches, &flow.key.matches);

        for bytes in [dump, event, multipart_reply(multipart::METERS, &[0; 6], &flow)] {
            _ = Reply::decode(&damage.apply(bytes));
        }
    }
}

#[test]
fn a_length_that_would_make_no_progress_is_refused() {
    let error = message_length(&[VERSION, 0, 0, 7, 0, 0, 0, 0]).unwrap_err();
    assert_eq!(error.to_string(), "its length is 7");
    let mut dump = multipart_reply(multipart::FLOWS, &[0; 46], &flow("actions="));
    dump[16..18].fill(0);
    assert_eq!(Reply::decode(&dump).unwrap_err().to_string(), "its record length is 0");
}

#[test]
fn a_hello_offers_what_its_bitmap_says_or_else_every_older_version() {
    let offers = |version, elements: &[u8]| {
        let bytes = [&[version, 0, 0, 8 + elements.len() as u8, 0, 0, 0, 0], elements].concat();
        Reply::decode(&bytes).unwrap().1 == Reply::Hello { compatible: true }
    };
    assert!(offers(6, &[]) && !offers(4, &[]));
    assert!(!offers(6, &[0, 1, 0, 8, 0, 0, 0, 0x52]));
    assert!(offers(6, &[0, 9, 0, 5, 1, 0, 0, 0, 0, 1, 0, 8, 0, 0, 0, 0x20]));
}

#[test]
fn a_request_that_cannot_be_encoded_leaves_the_buffer_alone() {
    let change = FlowMod::Add(flow("vlan_tci=0 actions=goto_table:1,NORMAL"));
    let mut out = vec![1, 2, 3];
    assert!(Request::BundleAdd(1, &change).encode(1, &mut out).is_err());
    assert!(Request::Echo(&[0; 65528]).encode(1, &mut out).is_err());
    assert_eq!(out, [1, 2, 3]);
}

#[test]
fn a_match_of_more_fields_than_any_switch_knows_is_refused() {
    let decode = |count: u16| {
        let header = [[0, 1], (4 + 4 * count).to_be_bytes()].concat();
        let bytes = [header, [0x12, 0x34, 0, 0].repeat(count.into()), vec![0; 4]].concat();
        wire::matches(&mut wire::Reader(&bytes)).map(drop)
    };
    assert_eq!([256, 257].map(decode), [Ok(()), Err(DecodeError::TooManyFields)]);
}
