//! OpenFlow messages, and flows as text.

use ovs_lib::flow::Flow;
use ovs_lib::flow::fuzzing::read_back;
use ovs_lib::openflow::codec::{Reply, message_length};

/// Reads the input as a message. Few mutations keep three nested lengths right, so it is also
/// framed as the match, and as the actions, of a dumped flow.
pub(crate) fn bytes(input: &[u8]) -> bool {
    let whole_actions = &input[..input.len() / 8 * 8];
    [message(input), message(&dump(input, &[])), message(&dump(&[], whole_actions))].contains(&true)
}

fn message(bytes: &[u8]) -> bool {
    let Ok(decoded) = Reply::decode(bytes) else { return false };
    let length = message_length(bytes).unwrap().unwrap();
    assert_eq!(Reply::decode(&bytes[..length]).as_ref(), Ok(&decoded), "what follows counted");
    assert!(Reply::decode(&bytes[..length - 1]).is_err(), "part of a message was read");
    match decoded.1 {
        Reply::Flows(flows) => flows.iter().for_each(|dumped| round_trips(&dumped.flow, true)),
        Reply::Error(error) => crate::assert_one_line(error),
        other => crate::assert_one_line(format!("{other:?}")),
    }
    true
}

/// A reply with one flow. A length that overflows makes one more malformed message.
fn dump(entries: &[u8], actions: &[u8]) -> Vec<u8> {
    let record = |before: &[u8], body: &[u8]| {
        let length = (before.len() + 2 + body.len()) as u16;
        let mut record = [before, &length.to_be_bytes(), body].concat();
        record.resize(record.len().next_multiple_of(8), 0);
        record
    };
    let (matches, applied) =
        (record(&[0, 1], entries), record(&[0, 4], &[&[0; 4], actions].concat()));
    let flow = record(&[], &[&[0; 46][..], &matches, &applied].concat());
    record(&[5, 19], &[&[0, 0, 0, 7, 0, 1, 0, 0, 0, 0, 0, 0][..], &flow].concat())
}

pub(crate) fn text(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    // Raw hex may spell something that has a name, and comes back from the wire under that name.
    let is_named = !text.to_ascii_lowercase().contains("unknown_");
    text.parse::<Flow>().map(|flow| round_trips(&flow, is_named)).is_ok()
}

/// Any flow can be printed. One that can be sent comes back unchanged, from bytes and from text.
fn round_trips(flow: &Flow, is_canonical: bool) {
    let printed = flow.to_string();
    crate::assert_one_line(&printed);
    let Some(from_wire) = read_back(flow) else { return };
    assert!(!is_canonical || from_wire == *flow, "{flow} came back as {from_wire}");
    assert_eq!(printed.parse::<Flow>().as_ref(), Ok(flow));
}
