//! Entry points for the targets in `fuzz/`.

use super::Flow;
use super::wire::{self, Reader};

/// The flow after a trip through its wire form, or `None` if it cannot be sent.
pub fn read_back(flow: &Flow) -> Option<Flow> {
    let (mut bytes, mut flow) = (Vec::new(), flow.clone());
    wire::put_flow(&mut bytes, &flow).ok()?;
    let mut input = Reader(&bytes);
    flow.key.matches = wire::matches(&mut input).expect("our own match is well framed");
    flow.actions = wire::instructions(input).expect("our own actions are well framed");
    Some(flow)
}
