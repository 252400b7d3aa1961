//! One bridge's desired flows, groups and meters, and who wants each.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;

use derive_where::derive_where;
use net_support::MacAddr;

use super::claim::{Claim, Claims};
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
    claims: HashSet<Claims<O>>,
    /// For each key, the claim that has its way.
    winners: HashSet<Claim<O>>,
    /// The other claims, for the few keys that have several.
    rivals: HashMap<FlowKey, Vec<Claim<O>>>,
    /// For each key touched since the last `take_changes`, the claim that had its way then.
    journal: BTreeMap<FlowKey, Option<Claim<O>>>,
    /// How many claimed `learn` actions write to each table and priority.
    learn_targets: BTreeMap<(TableId, u16), usize>,
    meters: BTreeMap<O, Box<[Meter]>>,
    groups: BTreeMap<O, Box<[Group]>>,
    /// Whether meters or groups have changed since a reconciler last asked.
    pub(crate) has_other_changes: bool,
}

impl<O: FlowOwner> Ledger<O> {
    /// Replaces the flows that `owner` wants. It costs work for that owner only.
    pub fn set(&mut self, owner: O, flows: impl IntoIterator<Item = Flow>) {
        let flows = Vec::from_iter(flows);
        if !self.claims.get(&owner).is_some_and(|old| old.are_for(&flows)) {
            self.replace_flows(owner, flows);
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
        self.replace_flows(owner, Vec::new());
        self.set_meters(owner, []);
        self.set_groups(owner, []);
    }

    /// The flow changes to send a switch that was up to date at the last call, in key order.
    pub fn take_changes(&mut self) -> Vec<FlowMod> {
        // The room that a very large group took is given back once the group has gone.
        if self.winners.len() < self.winners.capacity() / 8 {
            self.claims.shrink_to_fit();
            self.winners.shrink_to_fit();
            self.rivals.shrink_to_fit();
        }
        let journal = std::mem::take(&mut self.journal).into_iter();
        let change = |(key, before): (FlowKey, Option<Claim<O>>)| match self.winners.get(&key) {
            now if now.map(Claim::actions) == before.as_ref().map(Claim::actions) => None,
            Some(claim) => Some(FlowMod::Add(flow(key, claim))),
            None => Some(FlowMod::DeleteStrict(key)),
        };
        journal.filter_map(change).collect()
    }

    /// The keys that the next [`take_changes`](Self::take_changes) adds, and does not just change.
    #[cfg(feature = "client")]
    pub(crate) fn created(&self) -> impl Iterator<Item = &FlowKey> {
        let absent = self.journal.iter().filter(|(_, before)| before.is_none());
        absent.map(|(key, _)| key).filter(|&key| self.winners.contains(key))
    }

    /// Every desired flow, in key order.
    pub fn flows(&self) -> Vec<Flow> {
        in_key_order(self.winners.iter().collect())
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
        in_key_order(self.winners.iter().filter(|it| any(it.actions(), &is_wanted)).collect())
    }

    /// The keys of the desired flows, in no particular order.
    pub fn keys(&self) -> impl Iterator<Item = &FlowKey> {
        self.winners.iter().map(Claim::key)
    }

    /// The tables and priorities that the owners' `learn` actions write to.
    pub fn learn_targets(&self) -> impl Iterator<Item = (TableId, u16)> {
        self.learn_targets.keys().copied()
    }

    /// The owners that want a flow with this key.
    pub fn owners(&self, key: &FlowKey) -> impl Iterator<Item = O> {
        let rivals = self.rivals.get(key).into_iter().flatten();
        self.winners.get(key).into_iter().chain(rivals).map(Claim::owner)
    }

    /// Each owner that does not have its way with a flow, with the owner that does, and the key.
    pub fn overruled(&self) -> impl Iterator<Item = (O, O, &FlowKey)> {
        self.rivals.values().flatten().filter_map(|rival| {
            let winner = self.winners.get(rival).filter(|it| it.actions() != rival.actions())?;
            Some((rival.owner(), winner.owner(), rival.key()))
        })
    }

    /// How many flows are desired.
    pub fn len(&self) -> usize {
        self.winners.len()
    }

    /// Whether no flow is desired.
    pub fn is_empty(&self) -> bool {
        self.winners.is_empty()
    }

    fn replace_flows(&mut self, owner: O, flows: Vec<Flow>) {
        if let Some(old) = self.claims.take(&owner) {
            old.iter().for_each(|claim| self.withdraw(&claim));
        }
        if !flows.is_empty() {
            let new = Claims::new(owner, flows);
            new.iter().for_each(|claim| self.admit(claim));
            self.claims.insert(new);
        }
    }

    fn admit(&mut self, claim: Claim<O>) {
        Action::each_learn(claim.actions(), &mut |learn| {
            *self.learn_targets.entry((learn.table, learn.priority)).or_default() += 1;
        });
        let loser = match self.winners.get(&claim) {
            Some(winner) if winner.rank() < claim.rank() => Some(claim),
            _ => {
                let key = claim.key().clone();
                let displaced = self.winners.replace(claim);
                self.journal.entry(key).or_insert_with(|| displaced.clone());
                displaced
            }
        };
        if let Some(loser) = loser {
            self.rivals.entry(loser.key().clone()).or_default().push(loser);
        }
    }

    fn withdraw(&mut self, claim: &Claim<O>) {
        Action::each_learn(claim.actions(), &mut |learn| {
            let target = (learn.table, learn.priority);
            if let Some(count @ 2..) = self.learn_targets.remove(&target) {
                self.learn_targets.insert(target, count - 1);
            }
        });
        let (key, mut rivals) = (self.rivals.remove_entry(claim.key()))
            .unwrap_or_else(|| (claim.key().clone(), Vec::new()));
        if let Some(index) = rivals.iter().position(|rival| rival.rank() == claim.rank()) {
            rivals.swap_remove(index);
        } else {
            self.journal.entry(key.clone()).or_insert(self.winners.take(claim));
            let heir = (0..rivals.len()).min_by_key(|&index| rivals[index].rank());
            self.winners.extend(heir.map(|index| rivals.swap_remove(index)));
        }
        if !rivals.is_empty() {
            self.rivals.insert(key, rivals);
        }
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

fn flow<O: FlowOwner>(key: FlowKey, claim: &Claim<O>) -> Flow {
    Flow::from_key(key, claim.actions().to_vec()).with_cookie(O::COOKIE)
}

fn in_key_order<O: FlowOwner>(mut claims: Vec<&Claim<O>>) -> Vec<Flow> {
    claims.sort_unstable_by_key(|claim| claim.key());
    claims.into_iter().map(|claim| flow(claim.key().clone(), claim)).collect()
}

#[cfg(test)]
mod tests {
    use std::iter::repeat;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::flow::Match;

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

    proptest! {
        #![proptest_config(crate::flow::tests::arbitrary::seeded())]

        /// Few owners, keys and actions, so that most claims meet others, even in one owner's list.
        #[test]
        fn an_edited_ledger_equals_what_its_owners_want(
            edits in vec((0..4_u8, vec((0..4_u16, 1..4_u32), 0..4), any::<bool>()), 0..24),
        ) {
            let flow = |(priority, port)| {
                Flow::new(TableId(0), priority, Match::new(), [Action::output(OfPort::new(port))])
            };
            let (mut ledger, mut wanted) = (Ledger::default(), BTreeMap::new());
            let mut switch = BTreeMap::new();
            for (owner, list, is_written) in edits {
                let list = Vec::from_iter(list.into_iter().map(flow));
                ledger.set(owner, list.clone());
                wanted.insert(owner, list);

                let (mut expected, mut overruled) = (BTreeMap::new(), Vec::new());
                for (&owner, flow) in wanted.iter().flat_map(|(it, all)| repeat(it).zip(all)) {
                    let &mut (winner, won) = expected.entry(&flow.key).or_insert((owner, flow));
                    overruled.extend((won != flow).then_some((owner, winner, &flow.key)));
                }
                let expected = Vec::from_iter(expected.into_values().map(|it| it.1.clone()));
                prop_assert_eq!(&ledger.flows(), &expected);
                let mut reported = Vec::from_iter(ledger.overruled());
                reported.sort();
                overruled.sort();
                prop_assert_eq!(reported, overruled);

                if is_written {
                    for change in ledger.take_changes() {
                        let is_needed = match change {
                            FlowMod::Add(it) => switch.insert(it.key.clone(), it.clone()) != Some(it),
                            other => switch.remove(other.key().unwrap()).is_some(),
                        };
                        prop_assert!(is_needed);
                    }
                    prop_assert!(switch.values().eq(&expected));
                }
            }
        }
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
