//! Applies the differences of an `update2` notification to typed columns.
//!
//! A column of at most one value is sent whole. For a larger set the server sends the members
//! that came or went; for a map, those pairs and the new value of each key that changed. A new
//! row is a difference from the default row, so it needs no code of its own.

use std::collections::{BTreeMap, BTreeSet};

use net_support::Gather;

use super::{Atom, Datum, RowId, StringMap, Uuid};
use crate::flow::OfPort;

/// A Rust type for one kind of atom.
pub(super) trait FromAtom: Sized {
    fn from_atom(atom: Atom) -> Option<Self>;
}

/// A Rust type for a column.
pub(super) trait Column {
    /// Returns `None` if the difference is of another type.
    fn apply(&mut self, difference: Datum) -> Option<()>;
}

macro_rules! scalars {
    ($($type:ty: $variant:ident,)*) => {$(
        impl FromAtom for $type {
            fn from_atom(atom: Atom) -> Option<Self> {
                let Atom::$variant(value) = atom else { return None };
                value.try_into().ok()
            }
        }

        impl Column for $type {
            fn apply(&mut self, difference: Datum) -> Option<()> {
                *self = optional(difference)??;
                Some(())
            }
        }
    )*};
}

scalars! {
    String: String,
    bool: Boolean,
    i64: Integer,
    u32: Integer,
    u16: Integer,
    Uuid: Uuid,
}

impl<T> FromAtom for RowId<T> {
    fn from_atom(atom: Atom) -> Option<Self> {
        Uuid::from_atom(atom).map(Self::from)
    }
}

pub(super) fn members<T: FromAtom>(datum: Datum) -> Option<Vec<T>> {
    let Datum::Set(atoms) = datum else { return None };
    atoms.into_iter().map(T::from_atom).collect()
}

fn optional<T: FromAtom>(datum: Datum) -> Option<Option<T>> {
    let mut members = members(datum)?;
    (members.len() <= 1).then(|| members.pop())
}

impl<T: FromAtom> Column for Option<T> {
    fn apply(&mut self, difference: Datum) -> Option<()> {
        *self = optional(difference)?;
        Some(())
    }
}

/// The switch writes -1 for an interface that it could not open, and 16-bit numbers otherwise.
impl Column for Option<OfPort> {
    fn apply(&mut self, difference: Datum) -> Option<()> {
        *self = optional::<i64>(difference)?.and_then(|number| match number {
            1..0xff00 => Some(OfPort::new(number as u32)),
            0xfffe => Some(OfPort::LOCAL),
            _ => None,
        });
        Some(())
    }
}

impl<T: FromAtom + Ord> Column for BTreeSet<T> {
    fn apply(&mut self, difference: Datum) -> Option<()> {
        for member in members(difference)? {
            if !self.remove(&member) {
                self.insert(member);
            }
        }
        Some(())
    }
}

impl<K: FromAtom + Ord, V: FromAtom + PartialEq> Column for BTreeMap<K, V> {
    fn apply(&mut self, difference: Datum) -> Option<()> {
        let Datum::Map(pairs) = difference else { return None };
        for (key, value) in pairs {
            let (key, value) = (K::from_atom(key)?, V::from_atom(value)?);
            if self.get(&key) == Some(&value) {
                self.remove(&key);
            } else {
                self.insert(key, value);
            }
        }
        Some(())
    }
}

impl Column for StringMap {
    fn apply(&mut self, difference: Datum) -> Option<()> {
        let mut map: BTreeMap<String, String> =
            self.iter().map(|(key, value)| (key.into(), value.into())).gather();
        map.apply(difference)?;
        *self = map.into_iter().collect();
        Some(())
    }
}
