//! The uplinks that each bridge last had. Nothing else tells a lost uplink from none at all.
//!
//! They are kept in the integration bridge's `external_ids`. There they outlast the agent, its state
//! file and the bridge that they are about, and an operator can strike them out.

use std::collections::{BTreeMap, BTreeSet};

use ovs_lib::ovsdb::{Batch, Replica};

use super::carrier::Survey;
use crate::config::{Layout, Role, Settings};
use crate::extension::{Feature, View};

/// A key is this and a bridge's name. Its value has the uplinks' names, between commas.
const PREFIX: &str = "neutron-uplinks-";

#[derive(Debug)]
struct Recorder;

pub(crate) fn start(_: &Settings, _: &View) -> Option<Box<dyn Feature>> {
    Some(Box::new(Recorder))
}

impl Feature for Recorder {
    fn edit(&self, view: &View, replica: &Replica, batch: &mut Batch) {
        let Some(row) = replica.bridge_named(view.layout().integration_bridge()) else { return };
        for (key, names) in changes(view.layout(), replica) {
            match names {
                Some(names) => batch.edit(row.id).external_ids([(key, names)]),
                None => batch.edit(row.id).remove_keys("external_ids", [key]),
            };
        }
    }
}

/// The keys that are out of date, and their new values. A bridge that has no uplink keeps its key.
pub(super) fn changes(layout: &Layout, replica: &Replica) -> BTreeMap<String, Option<String>> {
    let survey = Survey { replica, integration: layout.integration_bridge() };
    let Some(record) = replica.bridge_named(survey.integration).map(|it| &it.external_ids) else {
        return BTreeMap::new();
    };
    let role =
        |name: &str| layout.bridges.iter().find(|(_, it)| it.name == name).map(|it| &it.1.role);
    let is_mapped = |name: &str| matches!(role(name), Some(Role::Physical(_)));

    let mut changes = BTreeMap::new();
    for bridge in replica.bridges() {
        let may_be_underlay = || {
            layout.overlay.is_some() && role(&bridge.name).is_none() && survey.serves_host(bridge)
        };
        if is_mapped(&bridge.name) || may_be_underlay() {
            let uplinks = survey.uplinks(bridge, &mut BTreeSet::new());
            let names = Vec::from_iter(uplinks.iter().map(|it| it.name.as_str())).join(",");
            let key = format!("{PREFIX}{}", bridge.name);
            if !names.is_empty() && record.get(&key) != Some(&names) {
                changes.insert(key, Some(names));
            }
        }
    }
    let is_forgotten = |name: &str| !is_mapped(name) && replica.bridge_named(name).is_none();
    let keys = record.iter().map(|(key, _)| key);
    let stale = keys.filter(|key| key.strip_prefix(PREFIX).is_some_and(is_forgotten));
    changes.extend(stale.map(|key| (key.to_owned(), None)));
    changes
}

impl<'a> Survey<'a> {
    pub(super) fn former_uplinks(&self, bridge: &str) -> Option<impl Iterator<Item = &'a str>> {
        let record = &self.replica.bridge_named(self.integration)?.external_ids;
        Some(record.get(&format!("{PREFIX}{bridge}"))?.split(','))
    }

    /// How an operator says that a bridge is meant to have no uplink.
    pub(super) fn how_to_forget(&self, bridge: &str) -> String {
        let command = format!("remove Bridge {} external_ids {PREFIX}{bridge}", self.integration);
        format!("if that was meant, run `ovs-vsctl {command}`")
    }
}
