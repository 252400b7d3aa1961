//! OpenFlow messages, and flows, dumps and groups as text.

use ovs_lib::flow::fuzzing::{read_back, read_back_group};
use ovs_lib::flow::{Flow, Group, Names, OfPort};
use ovs_lib::openflow::FlowDump;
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
        Reply::Groups(groups) => groups.iter().for_each(|group| group_round_trips(group, true)),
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

pub(crate) fn group_text(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let is_named = !text.to_ascii_lowercase().contains("unknown_");
    text.parse::<Group>().map(|group| group_round_trips(&group, is_named)).is_ok()
}

fn group_round_trips(group: &Group, is_canonical: bool) {
    let printed = group.to_string();
    crate::assert_one_line(&printed);
    let mut sendable = group.clone();
    sendable.selection = None;
    let Some(from_wire) = read_back_group(&sendable) else { return };
    assert!(!is_canonical || from_wire == sendable, "{group} came back as {from_wire}");
    assert_eq!(printed.parse::<Group>().as_ref(), Ok(group));
}

/// A dump prints a line for each flow. Unless a flow is unsound, it reads back alike.
pub(crate) fn dump_text(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Ok(dump) = text.parse::<FlowDump>() else { return false };
    let printed = dump.to_string();
    assert_eq!(printed.lines().count(), dump.flows.len());
    printed.lines().for_each(crate::assert_one_line);
    // With real numbers for its names, a flow's other faults show.
    let mut names = Names::new();
    for number in 1..100 {
        let name = dump.names.port_name(OfPort::new(0xffff + number));
        names.add_port(name.unwrap_or_default(), OfPort::new(number));
    }
    if let Ok(real) = FlowDump::parse_with(&text, &names)
        && real.flows.iter().all(|stats| stats.flow.check().is_ok())
    {
        for printed in [printed, real.to_string()] {
            assert_eq!(FlowDump::parse_with(&printed, &names).as_ref(), Ok(&real), "{printed}");
        }
    }
    true
}
