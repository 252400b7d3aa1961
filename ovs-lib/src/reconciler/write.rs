//! One write of a ledger to a bridge.

use std::collections::{BTreeMap, BTreeSet};

use net_support::Gather;
use tracing::{debug, info, warn};

use super::forms::Forms;
use super::preload::tally;
use super::task::Learned;
use super::{Culprit, Purge, Reconciler, WriteError, Written};
use crate::flow::{
    Action, Flow, FlowMod, FlowOwner, Group, GroupId, InvalidFlow, Ledger, MeterId, TableId,
};
use crate::openflow::{Connection, Error, FlowDiff, Meter};

impl Reconciler {
    /// [Refreshes](Self::refresh), and makes the bridge equal to the ledger.
    ///
    /// Flows and groups change as one atomic bundle. New meters go before it and old ones after
    /// it, since deleting a meter deletes its flows. Without a connection this fails at once with
    /// [`Error::Closed`], and [`changed`](Self::changed) returns when
    /// there is one. If it is cancelled, the next write makes up for it.
    pub async fn write<O: FlowOwner>(
        &mut self,
        ledger: &mut Ledger<O>,
    ) -> Result<Written, WriteError> {
        self.refresh();
        self.write_with(ledger, Purge::default()).await
    }

    /// As [`write`](Self::write), with a purge in the same bundle, and without the refresh. A
    /// ledger that was planned for one connection's port numbers is thus never sent over the next.
    pub async fn write_with<O: FlowOwner>(
        &mut self,
        ledger: &mut Ledger<O>,
        purge: Purge,
    ) -> Result<Written, WriteError> {
        let port_of = self.port_of.unwrap_or(|_| None);
        let mut created = tally(port_of, ledger.created());
        let mut changes = ledger.take_changes();
        let (now, before) = (self.state.revision, self.in_step.take());
        let connection = self.connection()?.clone();
        let sinks = self.sinks.borrow().clone();
        // A refusal, which the task logs, must not hold up the flows.
        _ = connection.forward_packets(&sinks).await;

        let targets: BTreeSet<_> =
            ledger.learn_targets().filter(|&target| self.scope.has_priority(target)).gather();
        // What a withdrawn `learn` has written is now stray, and only a dump shows it.
        let has_strays = !self.learned.borrow().targets.is_subset(&targets);
        let is_full = before != Some(now) || has_strays;
        let has_changes = std::mem::take(&mut ledger.has_other_changes)
            || !(changes.is_empty() && purge.filters.is_empty() && purge.spared.is_empty());
        if !(is_full || has_changes) && self.learned.borrow().targets == targets {
            self.in_step = Some(now);
            return Ok(Written { changes: 0, is_repair: false });
        }
        let (meters, groups) = (ledger.meters(), ledger.groups());
        let mut is_repair = false;
        if is_full {
            let diff = connection.diff_flows(&self.scope, ledger.flows()).await?;
            match before {
                _ if diff.is_empty() => {}
                Some(before) if before == now || is_explained(&diff, &changes) => {}
                Some(_) => {
                    warn!("repaired the flows of {}: {diff}", self.bridge.name());
                    is_repair = true;
                }
                None => info!("syncing the flows of {}: {diff}", self.bridge.name()),
            }
            created = tally(port_of, diff.added.iter().map(|flow| &flow.key));
            changes = self.changes_for(diff);
        }
        if self.meters.is_stale(&meters, is_full) {
            self.meters.load(connection.dump_meters().await?, |meter| meter.id, &meters);
        }
        if self.groups.is_stale(&groups, is_full) {
            self.groups.load(connection.dump_groups().await?, |group| group.id, &groups);
        }

        let is_learned = |change: &FlowMod| {
            change.key().is_some_and(|key| targets.contains(&(key.table, key.priority)))
        };
        if is_full || self.learned.borrow().targets != targets || changes.iter().any(is_learned) {
            self.expect_learned(ledger, targets);
        }
        if let Some(flow) = self.dangling_flow(ledger, &meters, &groups) {
            let request = format!("\"{}\"", flow.key);
            let source = Error::Invalid { request, index: None, reason: InvalidFlow::Dangling };
            return Err(WriteError::new(source, Some(Culprit::Flow(flow))));
        }
        if is_full {
            self.rebind(ledger, &meters, &mut changes);
        }
        let bundle = self.bundle(changes, purge, &groups);
        if !bundle.is_empty() {
            debug!("sending {} flow changes to {}", bundle.len(), self.bridge.name());
        }
        // After a failure or a reconnection, nothing is taken for granted.
        self.forms.iter_mut().filter(|_| before != Some(now)).for_each(Forms::forget);
        let split = self.split(ledger, &bundle, &created, is_full).await?;
        if split.is_none() && self.is_routine(&bundle, &meters) {
            self.commit_routine(&connection, &meters, &bundle).await?;
        } else {
            let is_done = match split {
                Some(split) => Box::pin(self.commit_split(&meters, split)).await?,
                None => false,
            };
            if !is_done {
                self.put_meters(&connection, &meters).await?;
                connection.commit(bundle.iter().cloned()).await.map_err(blame(&bundle))?;
            }
            self.forms.iter_mut().for_each(|forms| forms.learn(&bundle));
        }
        self.groups.confirm(groups);
        let unwanted = self.meters.unwanted(&meters);
        if !unwanted.is_empty() {
            connection.delete_meters(&unwanted).await?;
        }
        self.meters.confirm(meters);
        self.in_step = Some(now);
        Ok(Written { changes: bundle.len(), is_repair })
    }

    /// A dump of a crowded, narrowed table does not show a default flow that another program left
    /// there. So that flow is deleted whenever the narrowed default that replaces it is added.
    fn changes_for(&self, diff: FlowDiff) -> Vec<FlowMod> {
        let superseded = diff.added.iter().filter_map(|flow| self.scope.superseded_by(&flow.key));
        let superseded: Vec<_> = superseded.map(FlowMod::DeleteStrict).collect();
        let mut changes = diff.into_mods();
        changes.extend(superseded);
        changes
    }

    fn expect_learned<O: FlowOwner>(&self, ledger: &Ledger<O>, targets: BTreeSet<(TableId, u16)>) {
        let desired = ledger.keys().filter(|key| targets.contains(&(key.table, key.priority)));
        let desired = desired.cloned().collect();
        self.learned.send_replace(Learned { targets, desired });
    }

    /// Puts the flow changes in order, between the groups that they need and those that go.
    fn bundle(
        &self,
        mut changes: Vec<FlowMod>,
        purge: Purge,
        groups: &BTreeMap<GroupId, Group>,
    ) -> Vec<FlowMod> {
        // Deletions make room in a table that has a limit.
        changes.sort_by_key(
            |change| !matches!(change, FlowMod::DeleteStrict(key) if self.scope.narrows(key.table)),
        );
        let due = groups.values().filter(|&group| self.groups.get(group.id) != Some(group));
        let first = due.cloned().map(FlowMod::SetGroup);
        changes.splice(..0, first.chain(purge.filters.into_iter().map(FlowMod::Delete)));
        changes.extend(purge.spared.into_iter().map(FlowMod::Add));
        changes.extend(self.groups.unwanted(groups).into_iter().map(FlowMod::DeleteGroup));
        changes
    }

    /// Adds again the flows whose `controller` action names a meter that is missing. The switch keeps
    /// such a flow, unlimited, and looks the meter up only when the flow is added.
    fn rebind<O: FlowOwner>(
        &self,
        ledger: &Ledger<O>,
        meters: &BTreeMap<MeterId, Meter>,
        changes: &mut Vec<FlowMod>,
    ) {
        let is_missing = |id| meters.contains_key(&id) && self.meters.get(id).is_none();
        let mut unbound = ledger.flows_with(
            |action| matches!(action, Action::ToController(it) if it.meter.is_some_and(is_missing)),
        );
        let due: BTreeSet<_> = changes.iter().filter_map(FlowMod::key).gather();
        unbound.retain(|flow| !due.contains(&flow.key));
        changes.extend(unbound.into_iter().map(FlowMod::Add));
    }

    /// Whether the bridge has taken such flows before, and meters if there are new ones.
    fn is_routine(&self, bundle: &[FlowMod], meters: &BTreeMap<MeterId, Meter>) -> bool {
        let installed = || meters.values().filter_map(|it| Some((it, self.meters.get(it.id)?)));
        !bundle.is_empty()
            && self.forms.as_ref().is_some_and(|forms| forms.are_familiar(bundle))
            && installed().all(|(desired, installed)| desired == installed)
            && (meters.is_empty() || installed().next().is_some())
    }

    /// Sends the new meters and the bundle together.
    async fn commit_routine(
        &mut self,
        connection: &Connection,
        meters: &BTreeMap<MeterId, Meter>,
        bundle: &[FlowMod],
    ) -> Result<(), WriteError> {
        let new = Vec::from_iter(meters.values().filter(|it| self.meters.get(it.id).is_none()));
        let add = async { if new.is_empty() { Ok(()) } else { connection.add_meters(&new).await } };
        let (added, committed) =
            tokio::join!(biased; add, connection.commit_unchecked(bundle.to_vec()));
        if added.is_err() {
            // The long way names the meter at fault, or else binds the flows that lacked one.
            self.meters.load(connection.dump_meters().await?, |it| it.id, meters);
            self.put_meters(connection, meters).await?;
            return connection.commit(bundle.iter().cloned()).await.map_err(blame(bundle));
        }
        new.into_iter().for_each(|it| self.meters.insert(it.id, it.clone()));
        committed.map_err(blame(bundle))
    }

    pub(super) async fn put_meters(
        &mut self,
        connection: &Connection,
        desired: &BTreeMap<MeterId, Meter>,
    ) -> Result<(), WriteError> {
        let new = Vec::from_iter(desired.values().filter(|it| self.meters.get(it.id).is_none()));
        if new.len() > 1 {
            match connection.add_meters(&new).await {
                Ok(()) => new.into_iter().for_each(|it| self.meters.insert(it.id, it.clone())),
                // Adding the rest one by one finds the culprit.
                Err(_) => self.meters.load(connection.dump_meters().await?, |it| it.id, desired),
            }
        }
        for (&id, meter) in desired {
            let outcome = match self.meters.get(id) {
                Some(installed) if installed == meter => continue,
                Some(_) => connection.modify_meter(meter).await,
                None => connection.add_meter(meter).await,
            };
            outcome.map_err(|source| WriteError::blaming(source, |_| Some(Culprit::Meter(id))))?;
            self.meters.insert(id, meter.clone());
        }
        Ok(())
    }

    /// A desired flow whose meter or group is to be deleted. The switch would delete the flow too,
    /// and would not say so.
    fn dangling_flow<O: FlowOwner>(
        &self,
        ledger: &Ledger<O>,
        meters: &BTreeMap<MeterId, Meter>,
        groups: &BTreeMap<GroupId, Group>,
    ) -> Option<Flow> {
        let (meters, groups) = (self.meters.unwanted(meters), self.groups.unwanted(groups));
        if meters.is_empty() && groups.is_empty() {
            return None;
        }
        let is_dangling = |action: &Action| match action {
            Action::Meter(id) => meters.binary_search(id).is_ok(),
            Action::Group(id) => groups.binary_search(id).is_ok(),
            _ => false,
        };
        ledger.flows_with(is_dangling).into_iter().next()
    }
}

/// Whether a bridge differs from the ledger only where that has changed. `changes` is in key order.
fn is_explained(diff: &FlowDiff, changes: &[FlowMod]) -> bool {
    let keys = diff.added.iter().chain(&diff.changed).map(|flow| &flow.key);
    keys.chain(&diff.deleted)
        .all(|key| changes.binary_search_by_key(&Some(key), FlowMod::key).is_ok())
}

fn blame(changes: &[FlowMod]) -> impl FnOnce(Error) -> WriteError {
    let culprit = |index: Option<usize>| match changes.get(index?)? {
        FlowMod::Add(flow) => Some(Culprit::Flow(flow.clone())),
        FlowMod::SetGroup(group) => Some(Culprit::Group(group.id)),
        _ => None,
    };
    move |source| WriteError::blaming(source, culprit)
}
