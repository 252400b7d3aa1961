//! One write of a ledger to a bridge.

use std::collections::{BTreeMap, BTreeSet};

use tracing::{debug, info, warn};

use super::task::Learned;
use super::{Culprit, Purge, Reconciler, WriteError, Written};
use crate::flow::{FlowMod, FlowOwner, Ledger, MeterId, TableId};
use crate::openflow::{Connection, Error, FlowDiff, Meter};

impl Reconciler {
    /// [Refreshes](Self::refresh), and makes the bridge equal to the ledger.
    ///
    /// The flows change as one atomic bundle. New meters go before the bundle and old ones after
    /// it, since deleting a meter deletes its flows. Without a connection this fails at once with
    /// [`Error::Closed`], and [`changed`](Self::changed) returns when there is one. If it is
    /// cancelled, the next write makes up for it.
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
        let mut changes = ledger.take_changes();
        let (now, before) = (self.state.revision, self.in_step.take());
        let connection = self.connection()?.clone();
        let sinks = self.sinks.borrow().clone();
        connection.forward_packets(&sinks).await?;

        let meters = ledger.meters();
        let targets: BTreeSet<_> =
            ledger.learn_targets().filter(|&target| self.scope.has_priority(target)).collect();
        // What a withdrawn `learn` has written is now stray, and only a dump shows it.
        let has_strays = !self.learned.borrow().targets.is_subset(&targets);
        let is_full = before != Some(now) || has_strays;
        let mut is_repair = false;
        if is_full {
            changes.clear();
            let diff = connection.diff_flows(&self.scope, ledger.flows()).await?;
            match before {
                _ if diff.is_empty() => {}
                Some(before) if before == now => {}
                Some(_) => {
                    warn!("repaired the flows of {}: {diff}", self.bridge);
                    is_repair = true;
                }
                None => info!("syncing the flows of {}: {diff}", self.bridge),
            }
            changes = self.changes_for(diff);
        }
        let has_unseen = !self.scope.has_meters() && !is_subset(&meters, &self.meters);
        if is_full || has_unseen {
            self.read_meters(&connection, &meters).await?;
        }

        self.put_meters(&connection, &meters).await?;
        let is_learned = |change: &FlowMod| {
            change.key().is_some_and(|key| targets.contains(&(key.table, key.priority)))
        };
        if is_full || self.learned.borrow().targets != targets || changes.iter().any(is_learned) {
            self.expect_learned(ledger, targets);
        }
        let changes = self.commit(&connection, changes, purge).await?;
        self.delete_meters(&connection, &meters).await?;
        self.in_step = Some(now);
        Ok(Written { changes, is_repair })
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

    /// Returns the size of the bundle.
    async fn commit(
        &self,
        connection: &Connection,
        mut changes: Vec<FlowMod>,
        purge: Purge,
    ) -> Result<usize, WriteError> {
        // Deletions make room in a table that has a limit.
        changes.sort_by_key(
            |change| !matches!(change, FlowMod::DeleteStrict(key) if self.scope.narrows(key.table)),
        );
        changes.splice(..0, purge.filters.into_iter().map(FlowMod::Delete));
        changes.extend(purge.spared.into_iter().map(FlowMod::Add));
        if !changes.is_empty() {
            debug!("sending {} flow changes to {}", changes.len(), self.bridge);
        }
        let blame = |index: Option<usize>| match changes.get(index?)? {
            FlowMod::Add(flow) => Some(Culprit::Flow(flow.clone())),
            _ => None,
        };
        let outcome = connection.commit(changes.iter().cloned()).await;
        outcome.map(|()| changes.len()).map_err(|source| WriteError::blaming(source, blame))
    }

    async fn read_meters(
        &mut self,
        connection: &Connection,
        desired: &Meters,
    ) -> Result<(), Error> {
        let owns_all = self.scope.has_meters();
        if owns_all || !desired.is_empty() || !self.meters.is_empty() {
            let is_ours =
                |id| owns_all || desired.contains_key(&id) || self.meters.contains_key(&id);
            let found = connection.dump_meters().await?.into_iter();
            self.meters = found.filter(|meter| is_ours(meter.id)).map(|m| (m.id, m)).collect();
        }
        Ok(())
    }

    async fn put_meters(
        &mut self,
        connection: &Connection,
        desired: &Meters,
    ) -> Result<(), WriteError> {
        for (&id, meter) in desired {
            let outcome = match self.meters.get(&id) {
                Some(installed) if installed == meter => continue,
                Some(_) => connection.modify_meter(meter).await,
                None => connection.add_meter(meter).await,
            };
            outcome.map_err(|source| WriteError::blaming(source, |_| Some(Culprit::Meter(id))))?;
            self.meters.insert(id, meter.clone());
        }
        Ok(())
    }

    async fn delete_meters(
        &mut self,
        connection: &Connection,
        desired: &Meters,
    ) -> Result<(), Error> {
        for &id in self.meters.keys().filter(|id| !desired.contains_key(id)) {
            connection.delete_meter(id).await?;
        }
        self.meters.retain(|id, _| desired.contains_key(id));
        Ok(())
    }
}

type Meters = BTreeMap<MeterId, Meter>;

fn is_subset<K: Ord, V>(some: &BTreeMap<K, V>, all: &BTreeMap<K, V>) -> bool {
    some.keys().all(|key| all.contains_key(key))
}
