//! What a switch says about its flows.

use std::time::Duration;

use crate::flow::{Flow, FlowKey};

/// A dumped flow, with its history.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FlowStats {
    /// The flow.
    pub flow: Flow,
    /// How many packets have matched it.
    pub packets: u64,
    /// How many bytes they had.
    pub bytes: u64,
    /// How long ago it was added.
    pub age: Duration,
    /// The `OFPFF_*` flags that it was added with. This library sets none.
    pub flags: u16,
    /// Its rank when flows are evicted. This library leaves it at 0.
    pub importance: u16,
}

/// A change that the switch itself, or another of its clients, made to a bridge's flows.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FlowEvent {
    /// A flow was added or learned, perhaps in the place of one with the same key.
    Added(FlowKey),
    /// A flow's actions or cookie changed.
    Modified(FlowKey),
    /// A flow was deleted or timed out.
    Deleted(FlowKey),
    /// Changes came faster than they were read, and any flow may have changed unreported.
    Lost,
}

impl FlowEvent {
    /// The flow that changed, if that is known.
    pub fn key(&self) -> Option<&FlowKey> {
        match self {
            Self::Added(key) | Self::Modified(key) | Self::Deleted(key) => Some(key),
            Self::Lost => None,
        }
    }
}
