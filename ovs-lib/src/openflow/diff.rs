//! The changes that turn one set of flows into another.

use std::borrow::Borrow;

use crate::flow::{Flow, FlowKey, FlowMod};

/// The fewest changes that turn the `installed` flows into the `desired` ones.
///
/// Of several desired flows with one key, the last counts. Cookies and timeouts are compared too.
///
/// ```
/// use ovs_lib::flow::Flow;
/// use ovs_lib::openflow::diff;
///
/// let installed: Flow = "priority=1 actions=set_tunnel:5,output:1".parse()?;
/// let desired: Flow = "priority=1 actions=load:0x5->NXM_NX_TUN_ID[],output:1".parse()?;
/// assert!(diff([installed], [desired]).is_empty());
/// # Ok::<(), ovs_lib::flow::ParseFlowError>(())
/// ```
pub fn diff(
    installed: impl IntoIterator<Item: Borrow<Flow>>,
    desired: impl IntoIterator<Item = Flow>,
) -> Vec<FlowMod> {
    FlowDiff::between(installed, desired).into_mods()
}

/// How one set of flows differs from the desired one. It prints as three counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, derive_more::Display)]
#[display("{} added, {} changed, {} deleted", added.len(), changed.len(), deleted.len())]
#[non_exhaustive]
pub struct FlowDiff {
    /// Desired flows whose key was missing.
    pub added: Vec<Flow>,
    /// Desired flows whose key was there with something else.
    pub changed: Vec<Flow>,
    /// Keys that were not desired.
    pub deleted: Vec<FlowKey>,
}

impl FlowDiff {
    /// Compares as [`diff`] does.
    pub fn between(
        installed: impl IntoIterator<Item: Borrow<Flow>>,
        desired: impl IntoIterator<Item = Flow>,
    ) -> Self {
        let mut comparison = Comparison::new(desired.into_iter().collect());
        installed.into_iter().for_each(|flow| comparison.see(flow.borrow(), true));
        comparison.finish()
    }

    /// Whether the sets were equal.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of flows that differ.
    pub fn len(&self) -> usize {
        self.added.len() + self.changed.len() + self.deleted.len()
    }

    /// The changes. Deletions come last, so that a `learn(delete_learned)` that moves to another
    /// flow keeps what it has learned.
    pub fn into_mods(self) -> Vec<FlowMod> {
        let adds = self.added.into_iter().chain(self.changed).map(FlowMod::Add);
        adds.chain(self.deleted.into_iter().map(FlowMod::DeleteStrict)).collect()
    }
}

/// A diff that takes the installed flows one at a time, so that a dump need not be kept.
pub(super) struct Comparison {
    /// In order of key, without repeats.
    desired: Vec<Flow>,
    found: Vec<Found>,
    unwanted: Vec<FlowKey>,
}

#[derive(Clone, Copy, PartialEq)]
enum Found {
    Nothing,
    Equal,
    Different,
}

impl Comparison {
    pub(super) fn new(mut desired: Vec<Flow>) -> Self {
        desired.reverse();
        desired.sort_by(|a, b| a.key.cmp(&b.key));
        desired.dedup_by(|a, b| a.key == b.key);
        Self { found: vec![Found::Nothing; desired.len()], desired, unwanted: Vec::new() }
    }

    /// Takes note of an installed flow, which is to be deleted if it is `ours` and not desired.
    pub(super) fn see(&mut self, flow: &Flow, ours: bool) {
        match self.desired.binary_search_by(|desired| desired.key.cmp(&flow.key)) {
            Ok(index) => {
                // A key that is seen twice is an untagged match and its OpenFlow 1.0 twin.
                // Adding the flow again leaves one.
                let equal = self.found[index] == Found::Nothing && self.desired[index] == *flow;
                self.found[index] = if equal { Found::Equal } else { Found::Different };
            }
            Err(_) if ours => self.unwanted.push(flow.key.clone()),
            Err(_) => {}
        }
    }

    pub(super) fn finish(self) -> FlowDiff {
        let mut diff = FlowDiff { deleted: self.unwanted, ..FlowDiff::default() };
        diff.deleted.sort_unstable();
        diff.deleted.dedup();
        for (flow, found) in self.desired.into_iter().zip(self.found) {
            match found {
                Found::Nothing => diff.added.push(flow),
                Found::Different => diff.changed.push(flow),
                Found::Equal => {}
            }
        }
        diff
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::flow::tests::{arbitrary, flow};

    fn flows() -> impl Strategy<Value = Vec<Flow>> {
        let one =
            (0..2, 0..2, 0..3, 0..2, 1..3).prop_map(|(table, priority, reg, cookie, port)| {
                flow(&format!(
                    "table={table},priority={priority},reg0={reg},cookie={cookie} actions={port}"
                ))
            });
        vec(one, 0..12)
    }

    fn table(flows: Vec<Flow>) -> BTreeMap<FlowKey, Flow> {
        let mut table = BTreeMap::new();
        table.extend(flows.into_iter().map(|flow| (flow.key.clone(), flow)));
        table
    }

    proptest! {
        #![proptest_config(arbitrary::seeded())]

        #[test]
        fn every_change_is_needed_and_together_they_suffice(old in flows(), new in flows()) {
            let mut switch = table(old);
            for change in diff(switch.values(), new.clone()) {
                let needed = match change {
                    FlowMod::Add(flow) => switch.insert(flow.key.clone(), flow.clone()) != Some(flow),
                    FlowMod::DeleteStrict(key) => switch.remove(&key).is_some(),
                    _ => false,
                };
                prop_assert!(needed);
            }
            prop_assert_eq!(switch, table(new));
        }
    }
}
