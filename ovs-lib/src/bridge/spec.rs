//! The settings that a bridge should have.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::ovsdb::{self, Batch, BridgeRow, FailMode, Replica};

/// The version that a connection speaks.
const PROTOCOL: &str = "OpenFlow14";

/// What [`Bridge::create`](crate::Bridge::create) makes sure of. Whatever is not set here is left as it is.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct BridgeSpec {
    datapath_type: Option<String>,
    fail_mode: Option<FailMode>,
    controller: Option<(String, Duration)>,
    other_config: BTreeMap<String, String>,
    protocols: BTreeSet<String>,
    mcast_snooping: Option<bool>,
}

impl BridgeSpec {
    /// Sets the datapath type: `system` or `netdev`.
    pub fn datapath_type(self, kind: impl Into<String>) -> Self {
        Self { datapath_type: Some(kind.into()), ..self }
    }

    /// Sets the fail mode.
    pub fn fail_mode(self, mode: FailMode) -> Self {
        Self { fail_mode: Some(mode), ..self }
    }

    /// Sets the only controller, and the silence after which the switch probes it.
    pub fn controller(self, target: impl Into<String>, inactivity_probe: Duration) -> Self {
        Self { controller: Some((target.into(), inactivity_probe)), ..self }
    }

    /// Sets one key of `other_config`.
    pub fn other_config(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.other_config.insert(key.into(), value.into());
        self
    }

    /// Lists OpenFlow versions, such as `OpenFlow13`, beside those that the bridge lists already.
    /// `OpenFlow14` is always allowed. A change of the list cuts the bridge's connections.
    pub fn protocols(mut self, protocols: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.protocols.extend(protocols.into_iter().map(Into::into));
        self
    }

    /// Turns IGMP and MLD snooping on or off.
    pub fn mcast_snooping(self, enable: bool) -> Self {
        Self { mcast_snooping: Some(enable), ..self }
    }

    /// Whether a bridge that fits this spec can be stuck in fail-open mode.
    pub(super) fn is_secure_with_controller(&self) -> bool {
        self.fail_mode == Some(FailMode::Secure) && self.controller.is_some()
    }

    /// Adds to `batch` the changes, if any, that make the bridge `name` exist and fit this spec.
    ///
    /// A probe interval below a second takes two calls, with the first batch applied in between.
    /// See [`Batch::ensure_controller`].
    pub fn ensure(
        &self,
        batch: &mut Batch,
        replica: &Replica,
        name: &str,
    ) -> ovsdb::RowId<BridgeRow> {
        let row = replica.bridge_named(name);
        let id = row.map_or_else(|| batch.create_bridge(name), |row| row.id);
        if let Some(kind) = &self.datapath_type
            && row.is_none_or(|row| !ovsdb::same_type(&row.datapath_type, kind))
        {
            batch.edit(id).datapath_type(kind);
        }
        if let Some(mode) = self.fail_mode
            && row.is_none_or(|row| row.fail_mode != Some(mode))
        {
            batch.edit(id).fail_mode(mode);
        }
        if let Some((target, probe)) = &self.controller {
            batch.ensure_controller(replica, id, target, *probe);
        }
        if let Some(enable) = self.mcast_snooping
            && row.is_none_or(|row| row.mcast_snooping_enable != enable)
        {
            batch.edit(id).mcast_snooping(enable);
        }
        batch.edit(id).other_config(self.other_config.iter().filter(|&(key, value)| {
            row.is_none_or(|row| row.other_config.get(key) != Some(value))
        }));
        // An empty list allows every version.
        if !self.protocols.is_empty() || row.is_some_and(|row| !row.protocols.is_empty()) {
            let wanted = self.protocols.iter().map(String::as_str).chain([PROTOCOL]);
            let is_missing = |name: &&str| row.is_none_or(|row| !row.protocols.contains(*name));
            batch.edit(id).add_protocols(wanted.filter(is_missing));
        }
        id
    }
}
