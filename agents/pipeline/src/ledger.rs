//! One bridge's desired flows, and who wants each.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ovs_lib::flow::{Action, Flow, FlowKey, FlowMod};

use crate::Owner;
use crate::tables::COOKIE;

/// One bridge's desired flows, by owner.
///
/// Several owners may want a flow with one key, and it stays until the last lets go. If they differ
/// on its actions, the least owner has its way. The result never depends on the order of calls, so
/// a ledger that was edited equals one built afresh.
///
/// The ledger gives every flow its [`COOKIE`], and no timeouts.
#[derive(Debug, Default)]
pub struct Ledger {
    keys: HashMap<Owner, Box<[Arc<FlowKey>]>>,
    claims: HashMap<Arc<FlowKey>, Vec<Claim>>,
    /// For each key touched since the last `take_changes`, the actions that it had then.
    journal: BTreeMap<Arc<FlowKey>, Option<Vec<Action>>>,
}

#[derive(Debug)]
struct Claim {
    owner: Owner,
    actions: Box<[Action]>,
}

impl Ledger {
    /// Replaces all that `owner` wants with `flows`. It costs work for that owner only.
    pub fn set(&mut self, owner: Owner, flows: impl IntoIterator<Item = Flow>) {
        self.remove(owner);
        let keys: Box<[_]> = flows.into_iter().map(|flow| self.claim(owner, flow)).collect();
        if !keys.is_empty() {
            self.keys.insert(owner, keys);
        }
    }

    /// Withdraws all that `owner` wants.
    pub fn remove(&mut self, owner: Owner) {
        for key in self.keys.remove(&owner).unwrap_or_default() {
            self.touch(&key);
            if let Entry::Occupied(mut claims) = self.claims.entry(key) {
                claims.get_mut().retain(|claim| claim.owner != owner);
                if claims.get().is_empty() {
                    claims.remove();
                }
            }
        }
    }

    /// What to send a switch that was up to date at the last call, in key order.
    pub fn take_changes(&mut self) -> Vec<FlowMod> {
        let journal = std::mem::take(&mut self.journal).into_iter();
        let change = |(key, before): (Arc<FlowKey>, _)| match self.actions(&key) {
            now if now == before => None,
            Some(actions) => Some(FlowMod::Add(flow(&key, actions))),
            None => Some(FlowMod::DeleteStrict(Arc::unwrap_or_clone(key))),
        };
        journal.filter_map(change).collect()
    }

    /// Every desired flow, in key order.
    pub fn flows(&self) -> Vec<Flow> {
        let mut flows: Vec<_> =
            self.claims.iter().map(|(key, claims)| flow(key, winner(claims))).collect();
        flows.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        flows
    }

    /// The owners that want a flow with this key.
    pub fn owners(&self, key: &FlowKey) -> impl Iterator<Item = Owner> {
        self.claims.get(key).into_iter().flatten().map(|claim| claim.owner)
    }

    /// How many flows are desired.
    pub fn len(&self) -> usize {
        self.claims.len()
    }

    /// Whether no flow is desired.
    pub fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    fn claim(&mut self, owner: Owner, flow: Flow) -> Arc<FlowKey> {
        let shared = self.claims.get_key_value(&flow.key).map(|(key, _)| Arc::clone(key));
        let key = shared.unwrap_or_else(|| Arc::new(flow.key));
        self.touch(&key);
        // Nearly every flow has one owner, and a `Vec` would start with room for four.
        let claims = self.claims.entry(Arc::clone(&key)).or_insert_with(|| Vec::with_capacity(1));
        claims.push(Claim { owner, actions: flow.actions.into() });
        key
    }

    fn touch(&mut self, key: &Arc<FlowKey>) {
        if !self.journal.contains_key(key) {
            self.journal.insert(Arc::clone(key), self.actions(key));
        }
    }

    fn actions(&self, key: &FlowKey) -> Option<Vec<Action>> {
        self.claims.get(key).map(|claims| winner(claims))
    }
}

fn flow(key: &FlowKey, actions: Vec<Action>) -> Flow {
    Flow::from_key(key.clone(), actions).with_cookie(COOKIE)
}

fn winner(claims: &[Claim]) -> Vec<Action> {
    claims
        .iter()
        .min_by_key(|claim| claim.owner)
        .map(|claim| claim.actions.to_vec())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flows(text: &[&str]) -> Vec<Flow> {
        let parse = |line: &&str| format!("cookie={:#x},{line}", COOKIE.0).parse().unwrap();
        text.iter().map(parse).collect()
    }

    fn adds(text: &[&str]) -> Vec<FlowMod> {
        flows(text).into_iter().map(FlowMod::Add).collect()
    }

    #[test]
    fn only_what_differs_is_sent() {
        let mut ledger = Ledger::default();
        let (kept, old, new) =
            ("priority=1,actions=drop", "priority=2,actions=drop", "priority=3,actions=drop");
        ledger.set(Owner::Base, flows(&[kept, old]));
        assert_eq!(ledger.take_changes(), adds(&[kept, old]));

        ledger.set(Owner::Base, flows(&[kept, new]));
        let mut expected = vec![FlowMod::DeleteStrict(flows(&[old]).remove(0).key)];
        expected.extend(adds(&[new]));
        assert_eq!(ledger.take_changes(), expected);

        ledger.remove(Owner::Base);
        ledger.set(Owner::Links, flows(&[kept, new]));
        assert_eq!(ledger.take_changes(), []);
    }

    #[test]
    fn a_shared_flow_stays_until_its_last_owner_goes() {
        let shared = flows(&["ip,actions=drop"]);
        let mut ledger = Ledger::default();
        ledger.set(Owner::Base, shared.clone());
        ledger.set(Owner::Links, shared.clone());
        ledger.take_changes();

        ledger.remove(Owner::Base);
        assert_eq!(ledger.take_changes(), []);
        ledger.remove(Owner::Links);
        assert_eq!(ledger.take_changes(), [FlowMod::DeleteStrict(shared[0].key.clone())]);
    }

    #[test]
    fn a_conflict_has_one_winner_in_either_order() {
        let claims = [(Owner::Base, "actions=drop"), (Owner::Links, "actions=NORMAL")];
        for order in [[0, 1], [1, 0]] {
            let mut ledger = Ledger::default();
            for (owner, text) in order.map(|index| claims[index]) {
                ledger.set(owner, flows(&[text]));
            }
            assert_eq!(ledger.flows(), flows(&["actions=drop"]));
        }
    }
}
