//! New VIFs, from the moment that the switch announces them.
//!
//! `ovs-vswitchd` announces a port over OpenFlow as it adds it. It then goes over every other port,
//! takes the messages that have come, and only after that records the new one's number. Flows that
//! are sent on the announcement are thus in place before the port's first packet is read.

use std::time::Duration;

use ovs_lib::openflow::{AnnouncedPorts, Connection};
use ovs_lib::ovsdb::{InterfaceRow, Replica};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::config::Layout;

/// While the switch adds many ports, they are planned in batches that are this far apart.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Newcomers {
    announced: Option<watch::Receiver<AnnouncedPorts>>,
    /// Whether the last replica caught the switch between the first and the last of several ports.
    is_partway: bool,
}

impl Newcomers {
    /// Call it for each new connection. If the switch refuses, the database alone tells of ports.
    pub(super) async fn listen(&mut self, bridge: &Connection) {
        self.announced = None;
        self.announced = bridge.announced_ports().await.ok();
    }

    /// Waits for an announcement that [`take`](Self::take) has not seen. It is cancel safe.
    pub(super) async fn next(&mut self) -> Option<()> {
        self.announced.as_mut()?.changed().await.ok()
    }

    /// As [`complete`](Self::complete), and counts the announcements so far as seen.
    pub(super) fn take(&mut self, replica: Replica, layout: &Layout) -> Replica {
        self.announced.iter_mut().for_each(watch::Receiver::mark_unchanged);
        let completed = self.complete(&replica, layout);
        self.is_partway =
            !completed.shares_ports_with(&replica) && unopened(&completed, layout).next().is_some();
        completed
    }

    /// A copy of the replica, with the numbers that the switch has announced but not yet recorded.
    pub(super) fn complete(&self, replica: &Replica, layout: &Layout) -> Replica {
        let mut completed = replica.clone();
        let Some(announced) = self.announced.as_ref().map(watch::Receiver::borrow) else {
            return completed;
        };
        for interface in unopened(replica, layout) {
            if let Some(ofport) = announced.get(&interface.name) {
                completed.assume_ofport(interface.id, ofport);
            }
        }
        completed
    }

    /// If the switch is busy adding ports, gives it a moment. Returns whether it has added more.
    pub(super) async fn are_more_coming(&self) -> bool {
        let Some(announced) = self.announced.as_ref().filter(|_| self.is_partway) else {
            return false;
        };
        sleep(BATCH_INTERVAL).await;
        announced.has_changed().unwrap_or(false)
    }
}

/// The interfaces of the integration bridge that the switch has yet to open, or to fail on.
fn unopened<'a>(
    replica: &'a Replica,
    layout: &'a Layout,
) -> impl Iterator<Item = &'a InterfaceRow> {
    let waiting = replica.interfaces().filter(|it| it.ofport.is_none() && it.error.is_none());
    waiting.filter(|interface| {
        let bridge = replica.port_of(interface.id).and_then(|port| replica.bridge_of(port.id));
        bridge.is_some_and(|bridge| bridge.name == layout.integration_bridge())
    })
}
