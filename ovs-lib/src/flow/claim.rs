//! How a [`Ledger`](super::Ledger) stores flows: each once, in a list that its owner's flows share.

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use derive_where::derive_where;

use super::{Action, Flow, FlowKey};

/// The flows that one owner wants. In a set it stands for its owner.
#[derive_where(Clone)]
#[derive(Debug)]
pub(super) struct Claims<O>(Arc<List<O>>);

#[derive(Debug)]
struct List<O> {
    owner: O,
    flows: Box<[(FlowKey, Box<[Action]>)]>,
}

impl<O: Copy> Claims<O> {
    pub(super) fn new(owner: O, flows: Vec<Flow>) -> Self {
        let mut exact = Vec::with_capacity(flows.len());
        exact.extend(flows.into_iter().map(|flow| (flow.key, flow.actions.into())));
        Self(Arc::new(List { owner, flows: exact.into() }))
    }

    pub(super) fn are_for(&self, flows: &[Flow]) -> bool {
        let own = self.0.flows.iter().map(|(key, actions)| (key, &**actions));
        own.eq(flows.iter().map(|flow| (&flow.key, &*flow.actions)))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Claim<O>> {
        (0..self.0.flows.len()).map(|index| Claim { list: Arc::clone(&self.0), index })
    }
}

/// One flow that one owner wants. In a set it stands for its key.
#[derive_where(Clone)]
#[derive(derive_more::Debug)]
#[debug(bound(O: std::fmt::Debug))]
#[debug("{:?}", (&list.owner, &list.flows[*index]))]
pub(super) struct Claim<O> {
    list: Arc<List<O>>,
    index: usize,
}

impl<O> Claim<O> {
    pub(super) fn key(&self) -> &FlowKey {
        &self.list.flows[self.index].0
    }

    pub(super) fn actions(&self) -> &[Action] {
        &self.list.flows[self.index].1
    }
}

impl<O: Copy> Claim<O> {
    pub(super) fn owner(&self) -> O {
        self.list.owner
    }

    /// Of the claims to one key, the least by this has its way.
    pub(super) fn rank(&self) -> (O, usize) {
        (self.owner(), self.index)
    }
}

/// Has a set find a value by one of its parts.
macro_rules! stands_for {
    ($type:ident, $part:ty, |$it:ident| $get:expr) => {
        impl<O> Borrow<$part> for $type<O> {
            fn borrow(&self) -> &$part {
                let $it = self;
                $get
            }
        }

        impl<O: Eq> PartialEq for $type<O> {
            fn eq(&self, other: &Self) -> bool {
                Borrow::<$part>::borrow(self) == Borrow::<$part>::borrow(other)
            }
        }

        impl<O: Eq> Eq for $type<O> {}

        impl<O: Hash> Hash for $type<O> {
            fn hash<H: Hasher>(&self, state: &mut H) {
                Borrow::<$part>::borrow(self).hash(state);
            }
        }
    };
}

stands_for!(Claims, O, |claims| &claims.0.owner);
stands_for!(Claim, FlowKey, |claim| claim.key());
