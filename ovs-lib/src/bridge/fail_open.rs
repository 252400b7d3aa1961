//! The switch's hidden fail-open flow, which switches every packet normally.
//!
//! A standalone bridge gets it when its flows are flushed while no controller is probed at an
//! interval of a second or more. A first controller causes such a flush, and the switch applies
//! controllers before the fail mode. Making the bridge secure then leaves the flow where it is.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Bridge, BridgeError, BridgeSpec};
use crate::flow::{Flow, FlowFilter, FlowMod, Group, TableId};
use crate::openflow::{Connection, Error, Meter};
use crate::ovsdb::Batch;

const FIRST: TableId = TableId(0);

impl Bridge {
    /// Rids the bridge of the hidden fail-open flow, and says whether it [had
    /// that](Connection::is_stuck_open).
    ///
    /// The repair removes the bridge's controllers, which flushes it, and then makes it fit `spec`,
    /// which should name a controller. Its permanent flows are put back at once.
    pub async fn repair_fail_open(&self, spec: &BridgeSpec) -> Result<bool, BridgeError> {
        const RETRY: Duration = Duration::from_millis(20);

        let connection = self.connection().await?;
        if !connection.is_stuck_open().await? {
            return Ok(false);
        }
        let snapshot = connection.snapshot().await?;
        let mut batch = Batch::new();
        batch.edit(self.row(&self.client.refresh().await?)?.id).remove_controllers();
        self.client.apply(batch).await?;
        self.fit(spec).await?;
        // A controller connection went with its controller, and the switch must dial again.
        let deadline = Instant::now() + self.client.timeout();
        loop {
            let restore = async { Ok(self.connection().await?.restore(snapshot.clone()).await?) };
            match restore.await {
                Ok(()) => break,
                Err(BridgeError::OpenFlow(error))
                    if error.is_disconnect() && Instant::now() < deadline =>
                {
                    sleep(RETRY).await
                }
                Err(error) => return Err(error),
            }
        }
        tracing::warn!(
            "repaired bridge {}, whose hidden fail-open flow took every packet",
            self.name
        );
        Ok(true)
    }
}

impl Connection {
    /// Whether a secure bridge has the hidden fail-open flow, which no dump shows and no deletion
    /// reaches. Only removing the bridge's controllers, and so all its flows, gets rid of it.
    ///
    /// The switch counts that flow among those of table 0, and leaves out the hidden flows that it
    /// still knows of.
    pub async fn is_stuck_open(&self) -> Result<bool, Error> {
        // Another client's change between a count and a dump would not happen every time.
        const WITNESSES: usize = 3;

        let count = async || Ok(self.count_flows().await?.get(&FIRST).copied().unwrap_or(0));
        let counted = count().await?;
        for _ in 0..WITNESSES {
            let shown = self.dump_flows(&FlowFilter::all().table(FIRST)).await?.len();
            if counted as usize <= shown || count().await? != counted {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The meters, the groups and the permanent flows, to [restore](Self::restore) after a flush.
    pub async fn snapshot(&self) -> Result<Snapshot, Error> {
        let mut flows = self.dump_flows(&FlowFilter::all()).await?;
        flows.retain(|flow| (flow.hard_timeout, flow.idle_timeout) == (0, 0));
        Ok(Snapshot { meters: self.dump_meters().await?, groups: self.dump_groups().await?, flows })
    }

    /// Gives a bridge that has been flushed what it had.
    pub async fn restore(&self, snapshot: Snapshot) -> Result<(), Error> {
        let present = self.dump_meters().await?;
        for meter in snapshot.meters.iter().filter(|meter| !present.contains(meter)) {
            self.add_meter(meter).await?;
        }
        let groups = snapshot.groups.into_iter().map(FlowMod::SetGroup);
        let mut changes: Vec<_> =
            groups.chain(snapshot.flows.into_iter().map(FlowMod::Add)).collect();
        loop {
            match self.commit(changes.iter().cloned()).await {
                // Another program added it, in a form that OpenFlow 1.4 cannot carry.
                Err(
                    Error::Refused { index: Some(index), request, .. }
                    | Error::Invalid { index: Some(index), request, .. },
                ) if index < changes.len() => {
                    tracing::warn!("cannot restore {request}");
                    changes.remove(index);
                }
                outcome => return outcome,
            }
        }
    }
}

/// See [`Connection::snapshot`].
#[derive(Debug, Clone)]
pub struct Snapshot {
    meters: Vec<Meter>,
    groups: Vec<Group>,
    flows: Vec<Flow>,
}
