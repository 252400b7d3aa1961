//! Containers that tell the [tracker](super::tracker) of every read and every change.

use std::collections::BTreeMap;
use std::hash::Hash;

use super::tracker::Source;

/// A value that plans depend on. A plan that has read it is made again when it changes.
///
/// A feature keeps in these whatever its plans read of its own state. See [`View::input`].
///
/// [`View::input`]: crate::extension::View::input
#[derive(Debug)]
pub struct Input<T> {
    source: Source,
    value: T,
}

impl<T: PartialEq> Input<T> {
    pub(super) fn new(source: Source, value: T) -> Self {
        Self { source, value }
    }

    /// The value.
    pub fn get(&self) -> &T {
        self.source.read_all();
        &self.value
    }

    /// Replaces the value. An equal one changes nothing.
    pub fn set(&mut self, value: T) {
        if self.value != value {
            self.value = value;
            self.source.changed(());
        }
    }

    /// Edits a copy of the value, and [sets](Self::set) that.
    pub fn update(&mut self, edit: impl FnOnce(&mut T))
    where
        T: Clone,
    {
        let mut value = self.value.clone();
        edit(&mut value);
        self.set(value);
    }
}

/// A map whose entries are tracked one by one.
#[derive(Debug)]
pub(crate) struct Inputs<K, V> {
    source: Source,
    entries: BTreeMap<K, V>,
}

impl<K: Copy + Ord + Hash, V: PartialEq> Inputs<K, V> {
    pub(super) fn new(source: Source) -> Self {
        Self { source, entries: BTreeMap::new() }
    }

    pub(crate) fn get(&self, key: K) -> Option<&V> {
        self.source.read(key);
        self.entries.get(&key)
    }

    pub(crate) fn contains(&self, key: K) -> bool {
        self.get(key).is_some()
    }

    pub(crate) fn all(&self) -> &BTreeMap<K, V> {
        self.source.read_all();
        &self.entries
    }

    /// Sets or removes an entry, and returns the old one.
    pub(super) fn set(&mut self, key: K, value: Option<V>) -> Option<V> {
        if self.entries.get(&key) != value.as_ref() {
            self.source.changed(key);
        }
        match value {
            Some(value) => self.entries.insert(key, value),
            None => self.entries.remove(&key),
        }
    }

    pub(super) fn set_all(&mut self, entries: BTreeMap<K, V>) {
        let old = std::mem::replace(&mut self.entries, entries);
        let differs = |key: &&K| old.get(key) != self.entries.get(key);
        if old != self.entries {
            let keys = old.keys().chain(self.entries.keys());
            keys.filter(differs).for_each(|key| self.source.changed(key));
        }
    }

    /// Edits an entry that is too large to compare, so that it counts as changed in any case.
    pub(super) fn edit(&mut self, key: K, edit: impl FnOnce(&mut V)) {
        self.edit_if(key, |value| {
            edit(value);
            true
        });
    }

    /// As [`edit`](Self::edit), for an edit that says whether any reader could tell.
    pub(super) fn edit_if(&mut self, key: K, edit: impl FnOnce(&mut V) -> bool) {
        if self.entries.get_mut(&key).is_some_and(edit) {
            self.source.changed(key);
        }
    }
}
