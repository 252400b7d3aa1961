//! The state that all networks share.

use std::time::Duration;

use net_support::Backoff;

use super::cache::{Stamp, Tombstones};
use super::dhcp_port::HostIdentity;
use super::ready::{LONGEST_RETRY, ReadyQueue};

pub(super) struct Shared {
    pub(super) identity: HostIdentity,
    pub(super) resync_interval: Duration,
    pub(super) clock: Stamp,
    pub(super) deleted: Tombstones,
    pub(super) ready: ReadyQueue,
    pub(super) sync_needed: bool,
    /// Whether something may have changed that belongs in the saved state.
    pub(super) is_unsaved: bool,
}

impl Shared {
    pub(super) fn new(identity: HostIdentity, resync_interval: Duration) -> Self {
        let (clock, deleted, ready) = Default::default();
        Self {
            identity,
            resync_interval,
            clock,
            deleted,
            ready,
            sync_needed: false,
            is_unsaved: false,
        }
    }

    /// A fresh back-off, for a sync or for a network's calls.
    pub(super) fn backoff(&self) -> Backoff {
        Backoff::new(self.resync_interval, LONGEST_RETRY)
    }
}
