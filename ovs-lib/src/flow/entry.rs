//! Flows, and changes to a table of them.

use derive_more::From;

use super::{Action, Cookie, Group, GroupId, InvalidFlow, Match, TableId, wire};

/// What identifies a flow: a switch holds at most one flow for each key.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowKey {
    /// The table.
    pub table: TableId,
    /// The highest priority wins among the flows that match a packet.
    pub priority: u16,
    /// The packets that the flow applies to.
    pub matches: Match,
}

impl FlowKey {
    /// The key with these parts.
    pub fn new(table: TableId, priority: u16, matches: Match) -> Self {
        Self { table, priority, matches }
    }
}

/// An entry of a flow table. It equals what the switch reports after it has been added.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Flow {
    /// Where the flow is and what it matches.
    pub key: FlowKey,
    /// What it does; nothing means drop.
    pub actions: Vec<Action>,
    /// Its label.
    pub cookie: Cookie,
    /// Seconds without a packet after which it is removed, or 0.
    pub idle_timeout: u16,
    /// Seconds after which it is removed, or 0.
    pub hard_timeout: u16,
}

impl Flow {
    /// The most bytes that a flow's match and actions may take on the wire, which leaves room in a
    /// message for any header. An output or a conjunction takes 16.
    pub const MAX_SIZE: usize = 65_000;

    /// A permanent flow with cookie 0.
    pub fn new(
        table: TableId,
        priority: u16,
        matches: Match,
        actions: impl IntoIterator<Item = Action>,
    ) -> Self {
        Self::from_key(FlowKey { table, priority, matches }, actions)
    }

    /// A permanent flow with cookie 0.
    pub fn from_key(key: FlowKey, actions: impl IntoIterator<Item = Action>) -> Self {
        let mut actions = Vec::from_iter(actions);
        actions.shrink_to_fit();
        Self { key, actions, cookie: Cookie(0), idle_timeout: 0, hard_timeout: 0 }
    }

    /// The same flow with another cookie.
    #[must_use]
    pub fn with_cookie(self, cookie: Cookie) -> Self {
        Self { cookie, ..self }
    }

    /// Checks that the flow can be sent and read back unchanged, as every commit does. The switch
    /// may still refuse it, for a missing prerequisite say.
    pub fn check(&self) -> Result<(), InvalidFlow> {
        wire::put_flow(&mut Vec::new(), self)
    }
}

/// A choice of flows to dump or delete, of any priority.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FlowFilter {
    /// Only flows in this table.
    pub table: Option<TableId>,
    /// Only flows whose match has these conditions, or stricter ones.
    pub matches: Match,
    /// Only flows whose cookie agrees with this one in the bits of `cookie_mask`.
    pub cookie: Cookie,
    /// The bits of `cookie` that count.
    pub cookie_mask: u64,
}

impl FlowFilter {
    /// Every flow.
    pub fn all() -> Self {
        Self::default()
    }

    /// Only flows in a table.
    #[must_use]
    pub fn table(self, table: TableId) -> Self {
        Self { table: Some(table), ..self }
    }

    /// Only flows whose match has these conditions, or stricter ones.
    #[must_use]
    pub fn matching(self, matches: Match) -> Self {
        Self { matches, ..self }
    }

    /// Only flows with a cookie.
    #[must_use]
    pub fn cookie(self, cookie: Cookie) -> Self {
        Self { cookie, cookie_mask: u64::MAX, ..self }
    }
}

/// A change to a bridge's flows or groups.
#[derive(Clone, Debug, PartialEq, Eq, From)]
#[non_exhaustive]
pub enum FlowMod {
    /// Adds a flow, or replaces the one with its key and keeps that one's counters.
    #[from]
    Add(Flow),
    /// Deletes the flow with this key, if there is one.
    DeleteStrict(FlowKey),
    /// Deletes every flow that a filter chooses.
    Delete(FlowFilter),
    /// Adds a group, or replaces the one with its id. It must come before the flows that use it.
    SetGroup(Group),
    /// Deletes a group, if it exists, **and every flow that uses it**.
    ///
    /// Such deletions must end their bundle. Open vSwitch 3.1 aborts if it has to undo one, as it
    /// would if a later change failed.
    DeleteGroup(GroupId),
}

impl FlowMod {
    /// The key of the one flow that changes, if the change names one.
    pub fn key(&self) -> Option<&FlowKey> {
        match self {
            Self::Add(Flow { key, .. }) | Self::DeleteStrict(key) => Some(key),
            Self::Delete(_) | Self::SetGroup(_) | Self::DeleteGroup(_) => None,
        }
    }
}
