//! The wanted objects of one type, and the choice between a push and a pull of the same one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use net_support::Gather;
use neutron_types::{AddressGroupId, NetworkId, PortId, QosPolicyId, SecurityGroupId, SubnetId};

use super::Lookup;
use super::clock::{Clock, DELETED, Tick};
use super::tracker::Tracker;
use crate::resources::{AddressGroup, Network, Port, QosPolicy, SecurityGroup, Subnet};

/// An object with an id and a revision.
pub(super) trait Revised: PartialEq {
    type Id: Copy + Ord + Hash + std::fmt::Debug;

    fn id(&self) -> Self::Id;
    fn bits(id: Self::Id) -> u128;
    fn revision(&self) -> u64;
    fn set_revision(&mut self, revision: u64);

    /// Whether `newer`, which has the same revision, is this object with another status.
    fn differs_only_in_status(&self, _newer: &Self) -> bool {
        false
    }
}

macro_rules! revised {
    ($($type:ty: $id:ty $({ $more:item })?),*) => {$(
        impl Revised for $type {
            type Id = $id;

            fn id(&self) -> $id {
                self.id
            }

            fn bits(id: $id) -> u128 {
                id.as_u128()
            }

            fn revision(&self) -> u64 {
                self.revision
            }

            fn set_revision(&mut self, revision: u64) {
                self.revision = revision;
            }

            $($more)?
        }
    )*};
}

revised!(Network: NetworkId, SecurityGroup: SecurityGroupId, AddressGroup: AddressGroupId,
    QosPolicy: QosPolicyId, Subnet: SubnetId);
revised!(Port: PortId {
    fn differs_only_in_status(&self, newer: &Self) -> bool {
        self.status != newer.status && Self { status: newer.status, ..self.clone() } == *newer
    }
});

#[derive(Debug)]
struct Slot<V> {
    /// `None` is known to be absent.
    value: Option<V>,
    pushed: Tick,
}

/// A change of the value that a table holds for an id.
pub(super) struct Replaced<V: Revised> {
    pub(super) id: V::Id,
    pub(super) old: Option<V>,
}

#[derive(Debug)]
pub(super) struct Table<V: Revised> {
    pub(super) tracker: Tracker<V::Id>,
    pub(super) dirty: BTreeSet<V::Id>,
    /// The objects whose status has changed, which alone does not make them dirty.
    pub(super) restated: BTreeSet<V::Id>,
    slots: HashMap<V::Id, Slot<V>>,
}

impl<V: Revised> Table<V> {
    pub(super) fn new(batch_size: usize) -> Self {
        let (dirty, restated, slots) = Default::default();
        Self { tracker: Tracker::new(batch_size), dirty, restated, slots }
    }

    pub(super) fn lookup(&self, id: V::Id) -> Lookup<&V> {
        match self.slots.get(&id) {
            None => Lookup::Unknown,
            Some(slot) => slot.value.as_ref().map_or(Lookup::Absent, Lookup::Found),
        }
    }

    pub(super) fn get(&self, id: V::Id) -> Option<&V> {
        self.lookup(id).found()
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &V> {
        self.slots.values().filter_map(|slot| slot.value.as_ref())
    }

    /// The ids that the server has answered for, including the ids of absent objects.
    pub(super) fn known(&self) -> Vec<V::Id> {
        self.slots.keys().copied().collect()
    }

    /// Every object that the server has answered for, or its absence.
    pub(super) fn snapshot(&self) -> BTreeMap<V::Id, Option<V>>
    where
        V: Clone,
    {
        self.slots.iter().map(|(&id, slot)| (id, slot.value.clone())).gather()
    }

    /// Lets any answer replace these objects.
    pub(super) fn forget_revisions(&mut self, is_doubted: impl Fn(&V) -> bool) {
        let values = self.slots.values_mut().filter_map(|slot| slot.value.as_mut());
        values.filter(|value| is_doubted(value)).for_each(|value| value.set_revision(0));
    }

    /// Takes an object from a snapshot in the place of its first pull.
    pub(super) fn restore(&mut self, id: V::Id, value: Option<V>) -> Option<Replaced<V>> {
        self.tracker.restored(id);
        self.store(id, value.filter(|value| value.id() == id))
    }

    /// Removes a reason to want an object. If no reason is left, drops the object and returns it.
    pub(super) fn release(&mut self, id: V::Id) -> Option<V> {
        let slot = self.tracker.release(id).then(|| self.slots.remove(&id))??;
        self.dirty.insert(id);
        slot.value
    }

    /// Takes a push that the clock has admitted. `None` is a deletion.
    pub(super) fn push(&mut self, id: V::Id, value: Option<V>, now: Tick) -> Option<Replaced<V>> {
        let revision = value.as_ref().map_or(DELETED, V::revision);
        let held = self.get(id);
        if !self.tracker.wants(id) || held.is_some_and(|held| held.revision() > revision) {
            return None;
        }
        // Not every change raises the revision. Of two such pushes, only the server knows
        // which is the later.
        let tied = held.is_some_and(|held| held.revision() == revision);
        self.tracker.pushed(id);
        let replaced = self.store(id, value);
        self.slots.entry(id).and_modify(|slot| slot.pushed = now);
        if tied && replaced.is_some() {
            self.tracker.mark_stale(id, now);
        }
        replaced
    }

    /// Ends a request that was answered, and pairs each id that waited for the request with the
    /// pulled object, or with `None` if the server has no such object.
    pub(super) fn match_answer(
        &mut self,
        ids: &[V::Id],
        values: Vec<V>,
        asked: Tick,
        clock: &Clock,
    ) -> Vec<(V::Id, Option<V>)> {
        let mut values: HashMap<V::Id, V> = values.into_iter().map(|v| (v.id(), v)).collect();
        let counted = self.tracker.answered(ids, asked, clock.now());
        let pair = |id| {
            let value = values.remove(&id).filter(|_| !clock.is_deleted(V::bits(id)));
            if value.as_ref().is_some_and(|v| clock.shows_lag(V::bits(id), v.revision(), asked)) {
                self.tracker.reject_answer(id, clock.now());
            }
            (id, value)
        };
        counted.into_iter().map(pair).collect()
    }

    /// Stores a pulled object, or its absence, unless a newer revision is cached.
    pub(super) fn pull(&mut self, id: V::Id, value: Option<V>, asked: Tick) -> Option<Replaced<V>> {
        let overtaken = self.slots.get(&id).is_some_and(|slot| slot.pushed > asked);
        match (self.get(id), &value) {
            (Some(held), Some(pulled)) if held.revision() > pulled.revision() => None,
            (Some(held), Some(pulled)) if held.revision() < pulled.revision() => {
                self.store(id, value)
            }
            // A push came while the pull was under way, and revisions do not say which is the
            // later. If the two objects differ, the server is asked again.
            (held, pulled) if overtaken => {
                if held != pulled.as_ref() {
                    self.tracker.mark_stale(id, asked);
                }
                None
            }
            _ => self.store(id, value),
        }
    }

    /// Holds a value for a wanted id. A new revision alone is not a change.
    pub(super) fn store(&mut self, id: V::Id, value: Option<V>) -> Option<Replaced<V>> {
        if !self.tracker.wants(id) {
            return None;
        }
        let first = !self.slots.contains_key(&id);
        let slot = self.slots.entry(id).or_insert(Slot { value: None, pushed: Tick::default() });
        let mut old = std::mem::replace(&mut slot.value, value);
        if let (Some(old), Some(new)) = (&mut old, &slot.value) {
            old.set_revision(new.revision());
        }
        (first || old != slot.value).then(|| {
            match (&old, &slot.value) {
                (Some(old), Some(new)) if old.differs_only_in_status(new) => {
                    self.restated.insert(id)
                }
                _ => self.dirty.insert(id),
            };
            Replaced { id, old }
        })
    }
}
