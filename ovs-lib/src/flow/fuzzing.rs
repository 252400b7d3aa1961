//! Entry points for the targets in `fuzz/`.

use super::wire::{self, Reader};
use super::{Flow, Group};

/// The flow after a trip through its wire form, or `None` if it cannot be sent.
pub fn read_back(flow: &Flow) -> Option<Flow> {
    let (mut bytes, mut flow) = (Vec::new(), flow.clone());
    wire::put_flow(&mut bytes, &flow).ok()?;
    let mut input = Reader(&bytes);
    flow.key.matches = wire::matches(&mut input).expect("our own match is well framed");
    flow.actions = wire::instructions(input).expect("our own actions are well framed");
    Some(flow)
}

/// The group after a trip through its wire form, or `None` if it cannot be sent.
pub fn read_back_group(group: &Group) -> Option<Group> {
    let mut bytes = Vec::new();
    wire::put_group(&mut bytes, group).ok()?;
    Some(wire::group(Reader(&bytes)).expect("our own group is well framed"))
}
