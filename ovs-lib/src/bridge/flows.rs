//! A bridge's flows.

use std::io;

use super::{Bridge, BridgeError};
use crate::flow::{Flow, FlowFilter, FlowMod};
use crate::openflow::{Connection, Error, FlowDiff, Scope};

impl Bridge {
    /// The OpenFlow connection. It is opened on first use, and again after it has closed.
    pub async fn connection(&self) -> Result<Connection, BridgeError> {
        self.check_name()?;
        let mut slot = self.connection.lock().await;
        if let Some(open) = slot.as_ref().filter(|connection| !connection.is_closed()) {
            return Ok(open.clone());
        }
        Ok(slot.insert(self.dial().await?).clone())
    }

    /// Makes one attempt to connect. It prefers the management socket: a controller connection
    /// comes only when the switch's own back-off ends, and anyone on the host could make one.
    pub(crate) async fn dial(&self) -> Result<Connection, Error> {
        if let Err(error) = self.check_name() {
            let cause = io::Error::new(io::ErrorKind::InvalidInput, error.to_string());
            return Err(Error::Io { address: self.name.as_str().into(), cause: cause.into() });
        }
        self.dial_socket().await.or_else(|error| {
            let Some(connection) = self.controller_connection() else { return Err(error) };
            tracing::debug!("using the controller connection of {}: {error}", self.name);
            Ok(connection)
        })
    }

    /// Opens one more connection to the management socket.
    pub(crate) async fn dial_socket(&self) -> Result<Connection, Error> {
        self.options.connect_unix(self.run_dir.join(format!("{}.mgmt", self.name))).await
    }

    fn controller_connection(&self) -> Option<Connection> {
        let (port, replica) = (self.controller_port.as_ref()?, self.client.replica());
        let id = replica.bridge_named(&self.name)?.datapath_id.as_deref()?;
        port.connection(u64::from_str_radix(id, 16).ok()?)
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
