//! What a write takes besides the ledger, and how it ends.

use crate::flow::{Flow, FlowFilter, GroupId, MeterId};
use crate::openflow::Error;

/// Flows that are not in the ledger, such as learned ones, to delete along with a write.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Purge {
    /// The flows to delete.
    pub filters: Vec<FlowFilter>,
    /// The desired flows that the filters choose too. The same bundle adds them again.
    pub spared: Vec<Flow>,
}

/// The outcome of a write that the bridge confirmed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Written {
    /// How many changes of flows and groups were sent.
    pub changes: usize,
    /// Whether the bridge had been in step, and was found to differ after drift or a reconnection.
    pub is_repair: bool,
}

/// A write that failed. Its bundle was applied either all or not at all, and the next
/// write compares the whole ledger with the bridge.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot write to the bridge: {source}")]
#[non_exhaustive]
pub struct WriteError {
    /// What went wrong.
    pub source: Error,
    /// What the switch would not take. Every write fails until it leaves the ledger.
    pub culprit: Option<Culprit>,
}

/// Something in a ledger that the switch will not take.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Culprit {
    /// A flow.
    Flow(Flow),
    /// A meter.
    Meter(MeterId),
    /// A group.
    Group(GroupId),
}

impl WriteError {
    /// The error with these parts.
    pub fn new(source: Error, culprit: Option<Culprit>) -> Self {
        Self { source, culprit }
    }

    /// Whether the bridge is merely away. The reconciler will say when it is back.
    pub fn is_disconnect(&self) -> bool {
        self.source.is_disconnect()
    }

    /// If `source` is a refusal, `blame` is given the refused change's place in its bundle.
    pub(super) fn blaming(
        source: Error,
        blame: impl FnOnce(Option<usize>) -> Option<Culprit>,
    ) -> Self {
        let culprit = match source {
            Error::Refused { index, .. } | Error::Invalid { index, .. } => blame(index),
            _ => None,
        };
        Self { source, culprit }
    }
}

impl From<Error> for WriteError {
    fn from(source: Error) -> Self {
        Self::new(source, None)
    }
}
