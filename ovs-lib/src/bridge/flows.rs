//! A bridge's flows.

use super::{Bridge, BridgeError};
use crate::flow::{Flow, FlowFilter, FlowMod};
use crate::openflow::{Connection, FlowDiff, Scope};

impl Bridge {
    /// The OpenFlow connection. It is opened on first use, and again after it has closed.
    pub async fn connection(&self) -> Result<Connection, BridgeError> {
        self.check_name()?;
        let mut slot = self.connection.lock().await;
        if let Some(open) = slot.as_ref().filter(|connection| !connection.is_closed()) {
            return Ok(open.clone());
        }
        let socket = self.run_dir.join(format!("{}.mgmt", self.name));
        Ok(slot.insert(Connection::connect_unix(&socket).await?).clone())
    }

    /// Adds flows: all of them, or none. Each replaces any flow with its table, priority and match.
    pub async fn add_flows(
        &self,
        flows: impl IntoIterator<Item = Flow>,
    ) -> Result<(), BridgeError> {
        Ok(self.connection().await?.commit(flows.into_iter().map(FlowMod::Add)).await?)
    }

    /// Deletes the flows that a filter chooses.
    pub async fn delete_flows(&self, filter: FlowFilter) -> Result<(), BridgeError> {
        Ok(self.connection().await?.commit([FlowMod::Delete(filter)]).await?)
    }

    /// The flows that a filter chooses.
    pub async fn dump_flows(&self, filter: &FlowFilter) -> Result<Vec<Flow>, BridgeError> {
        Ok(self.connection().await?.dump_flows(filter).await?)
    }

    /// Makes the flows within `scope` equal `flows`, as one atomic change. See
    /// [`Connection::sync_flows`].
    pub async fn sync_flows(
        &self,
        scope: &Scope,
        flows: impl IntoIterator<Item = Flow>,
    ) -> Result<FlowDiff, BridgeError> {
        Ok(self.connection().await?.sync_flows(scope, flows).await?)
    }
}
