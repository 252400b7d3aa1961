//! Kinds of flow that every bridge uses.

use ovs_lib::flow::{Action, Flow, Match, OfPort, TableId};

pub(crate) fn any() -> Match {
    Match::new()
}

pub(crate) fn from(port: OfPort) -> Match {
    Match::new().in_port(port)
}

pub(crate) fn goto(table: TableId, priority: u16, matches: Match, next: TableId) -> Flow {
    Flow::new(table, priority, matches, [Action::GotoTable(next)])
}

pub(crate) fn drop(table: TableId, priority: u16, matches: Match) -> Flow {
    Flow::new(table, priority, matches, [])
}

/// Switches as a learning bridge does.
pub(crate) fn normal(table: TableId, priority: u16, matches: Match) -> Flow {
    Flow::new(table, priority, matches, [Action::NORMAL])
}
