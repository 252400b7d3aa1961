//! Which flows of a large write can be loaded ahead of the rest, and over how many connections.
//!
//! `ovs-vswitchd` reads 50 messages from each connection each time round its main loop, and a turn
//! takes longer the more ports there are. Several connections thus load flows several times as
//! fast, but a bundle cannot span them. So they carry only *dormant* flows, which decide no
//! packet's fate until the rest of the write is committed.

use std::collections::{BTreeMap, BTreeSet};

use crate::flow::{Action, Flow, FlowKey, FlowMod, OfPort, TableId};

/// The table where every packet starts.
pub(super) const FIRST_TABLE: TableId = TableId(0);

const MESSAGES_PER_TURN: usize = 50;
/// Fewer dormant flows than this do not repay the handshakes.
pub(super) const MIN_FLOWS: usize = 10 * MESSAGES_PER_TURN;
const MAX_LANES: usize = 16;

/// Names the port that a flow is private to. See [`Reconciler::preloading`](super::Reconciler).
pub(super) type PortOf = fn(&FlowKey) -> Option<OfPort>;

/// The flows that are dormant while they are added.
#[derive(Debug)]
pub(super) enum Dormant {
    /// The first table is empty, so no packet gets to any other.
    LaterTables,
    /// The bridge has no flow that is private to one of these ports, so none leads to such a flow.
    Ports(PortOf, BTreeSet<OfPort>),
}

/// A write's changes, by the connection that carries them.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Split {
    /// Additions of dormant flows, for one connection each.
    pub(super) lanes: Vec<Vec<FlowMod>>,
    /// The other changes, in their order.
    pub(super) rest: Vec<FlowMod>,
}

/// How many of these flows are private to each port.
pub(super) fn tally<'a>(
    port_of: PortOf,
    keys: impl Iterator<Item = &'a FlowKey>,
) -> BTreeMap<OfPort, usize> {
    let mut counts = BTreeMap::new();
    keys.filter_map(port_of).for_each(|port| *counts.entry(port).or_default() += 1);
    counts
}

impl Dormant {
    /// The ports whose desired flows are all among the `created`, and that lose none.
    pub(super) fn new_ports<'a>(
        port_of: PortOf,
        created: &BTreeMap<OfPort, usize>,
        desired: impl Iterator<Item = &'a FlowKey>,
        changes: &[FlowMod],
    ) -> Self {
        let mut new = BTreeSet::new();
        let desired = tally(port_of, desired).into_iter();
        new.extend(desired.filter(|(port, count)| created.get(port) == Some(count)).map(|it| it.0));
        for change in changes {
            if let FlowMod::DeleteStrict(key) = change
                && let Some(port) = port_of(key)
            {
                new.remove(&port);
            }
        }
        Self::Ports(port_of, new)
    }

    /// Shares out the dormant flows, if that is safe and worth the while.
    pub(super) fn split(&self, changes: &[FlowMod]) -> Option<Split> {
        // A deletion by filter could take a flow that was meant to be added after it.
        if changes.iter().any(|change| matches!(change, FlowMod::Delete(_))) {
            return None;
        }
        let dormant = changes.iter().filter(|change| self.holds(change)).count();
        if dormant < MIN_FLOWS {
            return None;
        }
        // The switch also accepts only one connection a turn. This makes the two waits equal.
        let count = (dormant / MESSAGES_PER_TURN).isqrt().min(MAX_LANES);
        let mut split = Split { lanes: vec![Vec::new(); count], rest: Vec::new() };
        for (index, change) in changes.iter().enumerate() {
            match self.holds(change) {
                true => split.lanes[index % count].push(change.clone()),
                false => split.rest.push(change.clone()),
            }
        }
        Some(split)
    }

    fn holds(&self, change: &FlowMod) -> bool {
        let FlowMod::Add(Flow { key, actions, .. }) = change else { return false };
        let is_dormant = match self {
            Self::LaterTables => key.table != FIRST_TABLE,
            Self::Ports(port_of, new) => port_of(key).is_some_and(|port| new.contains(&port)),
        };
        // Groups come with the rest.
        is_dormant && !names_a_group(actions)
    }
}

fn names_a_group(actions: &[Action]) -> bool {
    actions.iter().any(|it| matches!(it, Action::Group(_)) || names_a_group(it.nested()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::FlowFilter;

    fn port_of(key: &FlowKey) -> Option<OfPort> {
        key.matches.get_in_port().filter(|_| key.table != FIRST_TABLE)
    }

    fn flow(text: &str) -> Flow {
        text.parse().unwrap()
    }

    fn private(port: u32, count: usize) -> Vec<Flow> {
        (0..count).map(|n| flow(&format!("table=1,in_port={port},reg0={n},actions=drop"))).collect()
    }

    fn adds<'a>(flows: impl IntoIterator<Item = &'a Flow>) -> Vec<FlowMod> {
        flows.into_iter().cloned().map(FlowMod::Add).collect()
    }

    #[test]
    fn each_change_goes_once_and_the_rest_keep_their_order() {
        let rest = adds(&[flow("table=1,actions=clone(group:1)"), flow("actions=resubmit(,1)")]);
        let rest = [vec![FlowMod::DeleteStrict(flow("table=2,actions=drop").key)], rest].concat();
        let dormant = adds(&private(1, 2 * MIN_FLOWS));
        let changes = [&rest[..2], &dormant, &rest[2..]].concat();

        let split = Dormant::LaterTables.split(&changes).unwrap();
        assert_eq!(split.rest, rest);
        assert_eq!(Vec::from_iter(split.lanes.iter().map(Vec::len)), [250; 4]);
        assert!(dormant.iter().all(|change| split.lanes.iter().any(|it| it.contains(change))));
    }

    #[test]
    fn a_small_write_or_a_purge_stays_whole() {
        let changes = adds(&private(1, MIN_FLOWS));
        assert!(Dormant::LaterTables.split(&changes).is_some());
        assert_eq!(Dormant::LaterTables.split(&changes[1..]), None);
        let purge = [vec![FlowMod::Delete(FlowFilter::all())], changes].concat();
        assert_eq!(Dormant::LaterTables.split(&purge), None);
    }

    #[test]
    fn a_port_that_had_any_flow_is_not_new() {
        let [new, growing, replaced] = [1, 2, 3].map(|port| private(port, MIN_FLOWS));
        let entry = [flow("in_port=1,actions=resubmit(,1)")];
        let desired = [&entry[..], &new, &growing, &replaced[1..]].concat();
        let created = [&entry[..], &new, &growing[1..], &replaced[1..]].concat();
        let mut changes = adds(&created);
        changes.push(FlowMod::DeleteStrict(replaced[0].key.clone()));

        let created = tally(port_of, created.iter().map(|flow| &flow.key));
        let desired = desired.iter().map(|flow| &flow.key);
        let split = Dormant::new_ports(port_of, &created, desired, &changes).split(&changes);
        let ahead = split.unwrap().lanes.concat();
        assert_eq!(ahead.len(), new.len());
        assert!(adds(&new).iter().all(|change| ahead.contains(change)));
    }
}
