//! The trunk plugin's calls.

use std::collections::HashMap;

use neutron_types::{PortId, TrunkId};
use serde_json::json;

use super::{PluginClient, target};
use crate::resources::{Primitive, Resource, ResourceType, SubPort, Trunk, TrunkStatus};
use crate::{Error, Listing, Target, api};

fn trunk_target() -> Target {
    Target::new("trunk").namespace("trunk")
}

impl PluginClient {
    /// The trunk that has this parent port. A server without the trunk plugin raises
    /// `CallbackNotFound`.
    pub async fn trunk_of(&self, parent: PortId) -> Result<Option<Trunk>, Error> {
        let args =
            json!({"resource_type": ResourceType::Trunk, "version": null, "resource_id": parent});
        let reply = self.transport.call_raw(&target(1), "pull", &args).await?;
        let object: Option<Primitive<'_>> =
            reply.parse().map_err(|error| Error::invalid("reply to pull", error))?;
        let Some(object) = object else { return Ok(None) };
        object.note_versions(&self.versions);
        match object.read().map_err(|error| Error::invalid("trunk", error))? {
            Resource::Trunk(trunk) => Ok(Some(trunk)),
            _ => Err(Error::invalid("reply to pull", "not a trunk")),
        }
    }

    /// Binds subports to their parent's host, and returns the ports so bound. Each trunk goes
    /// to `BUILD`, or to `DEGRADED` or `ERROR` if a port cannot be bound.
    pub async fn update_subport_bindings(
        &self,
        subports: &[SubPort],
    ) -> Result<HashMap<TrunkId, Listing<api::Port>>, Error> {
        let args = json!({"subports": subports});
        self.transport.call(&trunk_target(), "update_subport_bindings", &args).await
    }

    /// Sets a trunk's status.
    pub async fn update_trunk_status(
        &self,
        trunk: TrunkId,
        status: TrunkStatus,
    ) -> Result<(), Error> {
        let args = json!({"trunk_id": trunk, "status": status});
        self.transport.call(&trunk_target(), "update_trunk_status", &args).await
    }
}
