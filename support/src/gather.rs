//! Collecting into B-trees, in less code.

/// [`Iterator::collect`] for a `BTreeMap` or a `BTreeSet`.
///
/// `collect` sorts first, and that sort is compiled anew for each call: some 7 KiB, which a daemon
/// then keeps in memory. This inserts the items one by one. Of two with one key, a map keeps the
/// later value.
///
/// ```
/// use std::collections::BTreeMap;
///
/// use net_support::Gather;
///
/// let ports: BTreeMap<_, _> = [(2, "old"), (1, "tap1"), (2, "tap2")].into_iter().gather();
/// assert_eq!(Vec::from_iter(ports), [(1, "tap1"), (2, "tap2")]);
/// ```
pub trait Gather: Iterator + Sized {
    /// A new collection with these items.
    fn gather<C: Default + Extend<Self::Item> + FromIterator<Self::Item>>(self) -> C {
        let mut collection = C::default();
        collection.extend(self);
        collection
    }
}

impl<I: Iterator> Gather for I {}
