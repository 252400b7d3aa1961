//! Keeps each network to its share of the connection tracker, and counts what is refused.
//!
//! The switch announces nothing about its tracker, so a task beside the loop looks once a second.

mod keeper;
mod limits;
mod tally;

use std::collections::BTreeSet;
use std::sync::Arc;

use neutron_types::LocalVlan;
use ovs_lib::openflow::Connection;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use self::keeper::Keeper;
use crate::config::Settings;
use crate::host::Zones;
use crate::refusals::Refusals;

pub(crate) struct Conntrack {
    /// `None` until the first sync.
    zones: watch::Sender<Option<Zones>>,
    crowded: watch::Receiver<BTreeSet<LocalVlan>>,
    task: JoinSet<()>,
}

impl Conntrack {
    /// `bridge` is the integration bridge's connection. `wake` is told when [`crowded`](Self::crowded) changes.
    pub(super) fn start(
        settings: &Settings,
        bridge: watch::Receiver<Option<Connection>>,
        wake: Arc<Notify>,
        refusals: Refusals,
    ) -> Self {
        let (zones, wanted) = watch::channel(None);
        let (announce, crowded) = watch::channel(BTreeSet::new());
        let mut task = JoinSet::new();
        task.spawn(Keeper::new(settings, announce, wake, refusals).run(wanted, bridge));
        Self { zones, crowded, task }
    }

    pub(crate) fn set_zones(&self, zones: &Zones) {
        if self.zones.borrow().as_ref() != Some(zones) {
            self.zones.send_replace(Some(zones.clone()));
        }
    }

    /// The zones that are near their limits.
    pub(crate) fn crowded(&self) -> BTreeSet<LocalVlan> {
        self.crowded.borrow().clone()
    }

    /// Lifts the limits, which nobody would adjust any more.
    pub(crate) async fn stop(mut self) {
        drop(self.zones);
        self.task.join_next().await;
    }
}
