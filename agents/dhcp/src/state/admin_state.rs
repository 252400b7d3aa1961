//! Whether an administrator has disabled this agent.
//!
//! The server lists no networks for a disabled agent and says no more, so it is asked with each sync.
//! An older server tells only by a notification, so there a starting agent does not learn it.

use tracing::{info, warn};

use super::cache::Stamp;

#[derive(Default)]
pub(super) struct AdminState {
    pub(super) is_disabled: bool,
    pub(super) is_due: bool,
    /// When the last event came, or the last question that was answered was asked.
    as_of: Stamp,
}

impl AdminState {
    pub(super) fn learn(&mut self, is_enabled: bool, as_of: Stamp) {
        if as_of < self.as_of {
            return;
        }
        match (self.is_disabled, is_enabled) {
            (false, false) => warn!("this agent is disabled: its admin_state_up is false"),
            (true, true) => info!("this agent is enabled again"),
            _ => {}
        }
        (self.is_disabled, self.as_of) = (!is_enabled, as_of);
    }
}
