//! One bridge's desired flows, groups and meters, and who wants each.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use derive_where::derive_where;
use net_support::MacAddr;

use super::{Action, Cookie, Flow, FlowKey, FlowMod, Group, GroupId, MeterId, OfPort, TableId};
use crate::openflow::Meter;

/// What a program groups its flows by in a [`Ledger`], such as a feature or a port.
pub trait FlowOwner: Copy + Ord + Hash {
    /// The cookie of every flow in the ledger.
    const COOKIE: Cookie = Cookie(0);
}

macro_rules! plain_owners {
    ($($type:ty),+) => {$(impl FlowOwner for $type {})+};
}

plain_owners!((), &'static str, u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
plain_owners!(MacAddr, OfPort, TableId);

/// `None`, the least owner, suits the flows that belong to no object.
impl<O: FlowOwner> FlowOwner for Option<O> {
    const COOKIE: Cookie = O::COOKIE;
}

/// One bridge's desired flows, groups and meters, by owner.
///
/// Several owners may want a flow with one key, and it stays until the last lets go. If they differ
/// on its actions, the least owner has its way. The result never depends on the order of calls, so
/// a ledger that was edited equals one built afresh.
///
/// The ledger gives every flow the owners' [cookie](FlowOwner::COOKIE), and no timeouts.
#[derive_where(Default)]
#[derive(Debug)]
pub struct Ledger<O> {
    keys: HashMap<O, Box<[Arc<FlowKey>]>>,
    claims: HashMap<Arc<FlowKey>, Vec<Claim<O>>>,
    /// For each key touched since the last `take_changes`, the actions that it had then.
    journal: BTreeMap<Arc<FlowKey>, Option<Vec<Action>>>,
    /// The keys whose owners differ on the actions.
    contested: HashSet<Arc<FlowKey>>,
    /// How many claimed `learn` actions write to each table and priority.
    learn_targets: BTreeMap<(TableId, u16), usize>,
    meters: BTreeMap<O, Box<[Meter]>>,
    groups: BTreeMap<O, Box<[Group]>>,
    /// Whether meters or groups have changed since a reconciler last asked.
    pub(crate) has_other_changes: bool,
}

#[derive(Debug)]
struct Claim<O> {
    owner: O,
    actions: Box<[Action]>,
}

impl<O: FlowOwner> Ledger<O> {
    /// Replaces the flows that `owner` wants. It costs work for that owner only.
    pub fn set(&mut self, owner: O, flows: impl IntoIterator<Item = Flow>) {
        self.remove_flows(owner);
        let keys: Box<[_]> = flows.into_iter().map(|flow| self.claim(owner, flow)).collect();
        if !keys.is_empty() {
            self.keys.insert(owner, keys);
        }
    }

    /// Replaces the meters that `owner` wants.
    pub fn set_meters(&mut self, owner: O, meters: impl IntoIterator<Item = Meter>) {
        self.has_other_changes |= replace(&mut self.meters, owner, meters);
    }

    /// Replaces the groups that `owner` wants.
    pub fn set_groups(&mut self, owner: O, groups: impl IntoIterator<Item = Group>) {
        self.has_other_changes |= replace(&mut self.groups, owner, groups);
    }

    /// Withdraws all that `owner` wants.
    pub fn remove(&mut self, owner: O) {
        self.remove_flows(owner);
        self.set_meters(owner, []);
        self.set_groups(owner, []);
    }

    /// The flow changes to send a switch that was up to date at the last call, in key order.
    pub fn take_changes(&mut self) -> Vec<FlowMod> {
        // The room that a very large group took is given back once the group has gone.
        if self.claims.len() < self.claims.capacity() / 8 {
            self.claims.shrink_to_fit();
            self.keys.shrink_to_fit();
        }
        let journal = std::mem::take(&mut self.journal).into_iter();
        let change = |(key, before): (Arc<FlowKey>, _)| match self.actions(&key) {
            now if now == before => None,
            Some(actions) => Some(FlowMod::Add(flow::<O>(&key, actions))),
            None => Some(FlowMod::DeleteStrict(Arc::unwrap_or_clone(key))),
        };
        journal.filter_map(change).collect()
    }

    /// Every desired flow, in key order.
    pub fn flows(&self) -> Vec<Flow> {
        let mut flows: Vec<_> =
            self.claims.iter().map(|(key, claims)| flow::<O>(key, winner(claims).into())).collect();
        flows.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        flows
    }

    /// Every desired meter. If owners differ on a meter, the least has its way.
    pub fn meters(&self) -> BTreeMap<MeterId, Meter> {
        winners(&self.meters, |meter| meter.id)
    }

    /// Every desired group. If owners differ on a group, the least has its way.
    pub fn groups(&self) -> BTreeMap<GroupId, Group> {
        winners(&self.groups, |group| group.id)
    }

    /// The desired flows that have an action, nested or not, for which `is_wanted` holds.
    pub fn flows_with(&self, is_wanted: impl Fn(&Action) -> bool) -> Vec<Flow> {
        fn any(actions: &[Action], is_wanted: &impl Fn(&Action) -> bool) -> bool {
            actions.iter().any(|action| is_wanted(action) || any(action.nested(), is_wanted))
        }
        let found = self.claims.iter().filter(|(_, claims)| any(winner(claims), &is_wanted));
        let mut flows =
            Vec::from_iter(found.map(|(key, claims)| flow::<O>(key, winner(claims).into())));
        flows.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        flows
    }

    /// The keys of the desired flows, in no particular order.
    pub fn keys(&self) -> impl Iterator<Item = &FlowKey> {
        self.claims.keys().map(|key| &**key)
    }

    /// The tables and priorities that the owners' `learn` actions write to.
    pub fn learn_targets(&self) -> impl Iterator<Item = (TableId, u16)> {
        self.learn_targets.keys().copied()
    }

    /// The owners that want a flow with this key.
    pub fn owners(&self, key: &FlowKey) -> impl Iterator<Item = O> {
        self.claims.get(key).into_iter().flatten().map(|claim| claim.owner)
    }

    /// Each owner that does not have its way with a flow, with the owner that does, and the key.
    pub fn overruled(&self) -> impl Iterator<Item = (O, O, &FlowKey)> {
        self.contested.iter().flat_map(|key| {
            let claims = &self.claims[key];
            let first = claims.iter().min_by_key(|claim| claim.owner);
            claims.iter().filter_map(move |claim| {
                let first = first.filter(|first| first.actions != claim.actions)?;
                Some((claim.owner, first.owner, &**key))
            })
        })
    }

    /// How many flows are desired.
    pub fn len(&self) -> usize {
        self.claims.len()
    }

    /// Whether no flow is desired.
    pub fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    fn remove_flows(&mut self, owner: O) {
        for key in self.keys.remove(&owner).unwrap_or_default() {
            self.touch(&key);
            let Entry::Occupied(mut claims) = self.claims.entry(key) else { continue };
            for claim in claims.get_mut().extract_if(.., |claim| claim.owner == owner) {
                Action::each_learn(&claim.actions, &mut |learn| {
                    let target = (learn.table, learn.priority);
                    if let Some(count @ 2..) = self.learn_targets.remove(&target) {
                        self.learn_targets.insert(target, count - 1);
                    }
                });
            }
            let left = claims.get();
            if left.iter().all(|claim| claim.actions == left[0].actions) {
                self.contested.remove(claims.key());
            }
            if left.is_empty() {
                claims.remove();
            }
        }
    }

    fn claim(&mut self, owner: O, flow: Flow) -> Arc<FlowKey> {
        let shared = self.claims.get_key_value(&flow.key).map(|(key, _)| Arc::clone(key));
        let key = shared.unwrap_or_else(|| Arc::new(flow.key));
        self.touch(&key);
        Action::each_learn(&flow.actions, &mut |learn| {
            *self.learn_targets.entry((learn.table, learn.priority)).or_default() += 1;
        });
        // Nearly every flow has one owner, and a `Vec` would start with room for four.
        let claims = self.claims.entry(Arc::clone(&key)).or_insert_with(|| Vec::with_capacity(1));
        if claims.first().is_some_and(|first| *first.actions != flow.actions) {
            self.contested.insert(Arc::clone(&key));
        }
        claims.push(Claim { owner, actions: flow.actions.into() });
        key
    }

    fn touch(&mut self, key: &Arc<FlowKey>) {
        if !self.journal.contains_key(key) {
            self.journal.insert(Arc::clone(key), self.actions(key));
        }
    }

    fn actions(&self, key: &FlowKey) -> Option<Vec<Action>> {
        self.claims.get(key).map(|claims| winner(claims).into())
    }
}

/// Returns whether that is a change.
fn replace<O: Ord, T: PartialEq>(
    wanted: &mut BTreeMap<O, Box<[T]>>,
    owner: O,
    items: impl IntoIterator<Item = T>,
) -> bool {
    let items: Box<[T]> = items.into_iter().collect();
    if items.is_empty() {
        return wanted.remove(&owner).is_some();
    }
    let is_change = wanted.get(&owner) != Some(&items);
    wanted.insert(owner, items);
    is_change
}

/// For each id, the first item of the least owner that wants it.
fn winners<O, T: Clone, K: Ord>(
    wanted: &BTreeMap<O, Box<[T]>>,
    id: impl Fn(&T) -> K,
) -> BTreeMap<K, T> {
    let mut winners = BTreeMap::new();
    for item in wanted.values().flatten() {
        winners.entry(id(item)).or_insert_with(|| item.clone());
    }
    winners
}

fn flow<O: FlowOwner>(key: &FlowKey, actions: Vec<Action>) -> Flow {
    Flow::from_key(key.clone(), actions).with_cookie(O::COOKIE)
}

fn winner<O: FlowOwner>(claims: &[Claim<O>]) -> &[Action] {
    claims.iter().min_by_key(|claim| claim.owner).map(|claim| &*claim.actions).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
    enum Owner {
        Base,
        Links,
    }

    const COOKIE: Cookie = Cookie(7);

    impl FlowOwner for Owner {
        const COOKIE: Cookie = COOKIE;
    }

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
    fn meters_outlast_a_change_of_flows_and_leave_with_their_owner() {
        let meter = |rate| Meter::new(MeterId(1), crate::openflow::MeterUnit::Packets, rate);
        let mut ledger = Ledger::default();
        ledger.set_meters(Owner::Base, [meter(1)]);
        ledger.set_meters(Owner::Links, [meter(2)]);
        ledger.set(Owner::Base, []);
        assert_eq!(ledger.meters(), [(MeterId(1), meter(1))].into());
        ledger.remove(Owner::Base);
        assert_eq!(ledger.meters(), [(MeterId(1), meter(2))].into());
    }

    #[test]
    fn a_learn_target_stays_until_its_last_flow_goes() {
        let learner = flows(&["actions=clone(learn(table=2,priority=3))"]);
        let mut ledger = Ledger::default();
        ledger.set(Owner::Base, learner.clone());
        ledger.set(Owner::Links, learner);
        ledger.remove(Owner::Base);
        assert!(ledger.learn_targets().eq([(TableId(2), 3)]));
        ledger.set(Owner::Links, []);
        assert_eq!(ledger.learn_targets().count(), 0);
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
