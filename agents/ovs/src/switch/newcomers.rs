//! New VIFs, from the moment that the switch announces them.
//!
//! `ovs-vswitchd` announces a port over OpenFlow as it adds it. It then goes over every other port,
//! takes the messages that have come, and only after that records the new one's number. Flows that
//! are sent on the announcement are thus in place before the port's first packet is read.

use std::time::Duration;

use ovs_lib::openflow::{AnnouncedPorts, Connection};
use ovs_lib::ovsdb::{BridgeRow, Replica};
use tokio::sync::watch;
use tokio::time::sleep;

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

    /// Waits for an announcement that [`complete`](Self::complete) has not seen. It is cancel safe.
    pub(super) async fn next(&mut self) -> Option<()> {
        self.announced.as_mut()?.changed().await.ok()
    }

    /// A copy of the replica, with the numbers that the switch has announced but not yet recorded.
    pub(super) fn complete(&mut self, replica: &Replica, bridge: Option<&BridgeRow>) -> Replica {
        let mut completed = replica.clone();
        self.is_partway = false;
        let (Some(announced), Some(bridge)) = (&mut self.announced, bridge) else {
            return completed;
        };
        let announced = announced.borrow_and_update();
        let is_here = |id| {
            let owner = replica.port_of(id).and_then(|port| replica.bridge_of(port.id));
            owner.is_some_and(|owner| owner.id == bridge.id)
        };
        let (mut has_begun, mut has_more) = (false, false);
        let unopened = replica.interfaces().filter(|it| it.ofport.is_none() && it.error.is_none());
        for interface in unopened.filter(|it| is_here(it.id)) {
            match announced.get(&interface.name) {
                Some(ofport) => {
                    completed.assume_ofport(interface.id, ofport);
                    has_begun = true;
                }
                None => has_more = true,
            }
        }
        self.is_partway = has_begun && has_more;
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
