//! A copy of all the objects of one type on the networks of this host's guests.
//!
//! The agent's cache follows only what its own ports refer to. Routes and names also depend on a
//! network's other subnets and ports.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Debug;
use std::marker::PhantomData;
use std::time::Instant;

use agent_rpc::PluginClient;
use agent_rpc::cache::Lookup;
use agent_rpc::notify::Notification;
use agent_rpc::plugin::Filter;
use agent_rpc::resources::{Push, Resource, ResourceId};
use net_support::Gather;
use neutron_types::NetworkId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::extension::{Call, Failure, Fetch, Input, Reply, Rpc, Saved, View};

/// How many deletions are remembered, against a push or an answer that one has overtaken.
const TOMBSTONES: usize = 1024;
/// After so many failed fetches, a network no longer holds up the first sync.
const PATIENCE: u32 = 3;

/// What is kept of one object.
pub(crate) trait Mirrored:
    Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
    type Id: Debug + Copy + Ord + Serialize + DeserializeOwned + Send + Sync;

    /// The objects' name, for the metrics and the log.
    const KIND: &str;
    /// How many networks one call asks about.
    const BATCH: usize;

    fn filter(networks: Vec<NetworkId>) -> Filter;
    fn read(resource: &Resource) -> Option<Version<Self>>;
    fn id(id: ResourceId) -> Option<Self::Id>;
}

/// An object at one revision.
#[derive(Debug, Serialize, Deserialize)]
#[serde(bound = "")]
pub(crate) struct Version<T: Mirrored> {
    pub(crate) id: T::Id,
    pub(crate) network: NetworkId,
    /// It is not saved, so that any answer replaces what was restored.
    #[serde(skip)]
    pub(crate) revision: u64,
    pub(crate) value: T,
}

#[derive(Debug)]
pub(crate) struct Mirror<T: Mirrored> {
    networks: BTreeMap<NetworkId, Holding<T>>,
    tombstones: VecDeque<T::Id>,
    /// Whether a port's record, and so its network, has yet to come.
    awaits_records: bool,
    /// Counts the changes, for the plans that read any of this.
    generation: Input<u64>,
}

/// One network's objects.
#[derive(Debug)]
struct Holding<T: Mirrored> {
    objects: BTreeMap<T::Id, Version<T>>,
    /// Those that were pushed since the last fetch started, and that its answer may lack.
    pushed: BTreeSet<T::Id>,
    is_complete: bool,
    failures: u32,
    network_revision: Option<u64>,
    fetch: Fetch,
}

impl<T: Mirrored> Mirror<T> {
    pub(crate) fn new(view: &View) -> Self {
        Self {
            networks: BTreeMap::new(),
            tombstones: VecDeque::new(),
            awaits_records: false,
            generation: view.input(T::KIND, 0),
        }
    }

    /// A network's objects, in the order of their ids, once they are all known.
    pub(crate) fn get(&self, network: NetworkId) -> Option<impl Iterator<Item = &T> + Clone> {
        self.generation.get();
        let holding = self.networks.get(&network).filter(|holding| holding.is_complete)?;
        Some(holding.objects.values().map(|version| &version.value))
    }

    /// Follows the networks that guests are plugged into. One is kept for as long as a port of it is
    /// bound here, since that guest may come back while the server is away.
    pub(crate) fn follow(&mut self, view: &View) {
        let records = Vec::from_iter(view.vifs().map(|(id, _)| view.record(id)));
        self.awaits_records = records.iter().any(|record| matches!(record, Lookup::Unknown));
        let guests = records.into_iter().filter_map(Lookup::found).filter(|it| super::is_guest(it));
        let wanted = guests.map(|record| record.network_id).gather::<BTreeSet<_>>();
        self.networks.retain(|&id, _| wanted.contains(&id) || view.network(id).found().is_some());
        for network in wanted {
            let holding = self.networks.entry(network).or_insert_with(Holding::new);
            // A change to a subnet raises its network's revision, which the agent compares with
            // the server's. So this finds out a lost push.
            if let Some(revision) = view.network(network).found().map(|it| it.revision)
                && holding.network_revision.replace(revision).is_some_and(|old| old != revision)
            {
                holding.fetch.outdate();
            }
        }
    }

    pub(crate) fn save(&self) -> Option<Saved> {
        self.generation.get();
        let complete = self.networks.iter().filter(|(_, holding)| holding.is_complete);
        let lists = complete.map(|(id, holding)| (id, Vec::from_iter(holding.objects.values())));
        Saved::new(&lists.gather::<BTreeMap<_, _>>())
    }

    pub(crate) fn restore(&mut self, saved: &Saved) -> Result<(), Failure> {
        for (network, versions) in saved.read::<BTreeMap<NetworkId, Vec<Version<T>>>>()? {
            let objects = versions.into_iter().map(|version| (version.id, version)).gather();
            self.networks.insert(network, Holding { objects, is_complete: true, ..Holding::new() });
        }
        Ok(())
    }

    pub(crate) fn notify(&mut self, notification: &Notification) {
        let Notification::Pushes(pushes) = notification else { return };
        for push in pushes {
            match push {
                Push::Updated(resource) => {
                    T::read(resource).into_iter().for_each(|it| self.put(it))
                }
                Push::Deleted(id) => T::id(*id).into_iter().for_each(|id| self.delete(id)),
                Push::Unreadable(id) => T::id(*id).into_iter().for_each(|id| self.doubt(id)),
            }
        }
    }

    pub(crate) fn refresh(&mut self) {
        self.networks.values_mut().for_each(|holding| holding.fetch.restart());
    }

    pub(crate) fn calls(&mut self, view: &View) -> Vec<Call> {
        if self.awaits_records {
            self.follow(view);
        }
        let batches = self.start_fetches(view.now());
        batches.chunks(T::BATCH).map(|it| Call::new(Pull::<T>(it.into(), PhantomData))).collect()
    }

    pub(crate) fn answer(&mut self, view: &View, reply: Reply) {
        if let Ok((Pull::<T>(networks, _), versions)) = reply.of() {
            self.finish_fetches(&networks, versions, view.now());
        }
    }

    pub(crate) fn next_call(&self, now: Instant) -> Option<Instant> {
        self.networks.values().filter_map(|holding| holding.fetch.retry_at(now)).min()
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.networks.values().all(|holding| holding.is_complete || holding.failures >= PATIENCE)
    }

    /// The networks whose objects the server has so far failed to give.
    pub(crate) fn failing(&self) -> impl Iterator<Item = (String, String)> {
        let failing = self.networks.iter().filter(|(_, it)| !it.is_complete && it.failures > 0);
        failing.map(|(id, _)| (format!("network {id}"), format!("no {} can be fetched", T::KIND)))
    }

    fn start_fetches(&mut self, now: Instant) -> Vec<NetworkId> {
        let due = self.networks.iter_mut().filter_map(|(&network, holding)| {
            holding.fetch.start(now).then(|| holding.pushed.clear()).map(|()| network)
        });
        due.collect()
    }

    fn finish_fetches(
        &mut self,
        asked: &[NetworkId],
        found: Option<Vec<Version<T>>>,
        now: Instant,
    ) {
        let listed = found.iter().flatten().map(|version| version.id).gather::<BTreeSet<_>>();
        for network in asked {
            let Some(holding) = self.networks.get_mut(network) else { continue };
            if found.is_none() {
                holding.failures = holding.failures.saturating_add(1);
                holding.fetch.failed(now);
                continue;
            }
            holding.objects.retain(|id, _| listed.contains(id) || holding.pushed.contains(id));
            holding.is_complete = true;
            holding.fetch.succeeded();
            self.generation.update(|generation| *generation += 1);
        }
        found.into_iter().flatten().for_each(|version| self.put(version));
    }

    fn put(&mut self, version: Version<T>) {
        let Some(holding) = self.networks.get_mut(&version.network) else { return };
        let is_outdated = match holding.objects.get(&version.id) {
            Some(held) => held.revision > version.revision,
            None => self.tombstones.contains(&version.id),
        };
        if !is_outdated {
            holding.pushed.insert(version.id);
            holding.objects.insert(version.id, version);
            self.generation.update(|generation| *generation += 1);
        }
    }

    fn delete(&mut self, id: T::Id) {
        if self.tombstones.len() == TOMBSTONES {
            self.tombstones.pop_front();
        }
        self.tombstones.push_back(id);
        for holding in self.networks.values_mut() {
            holding.pushed.remove(&id);
            if holding.objects.remove(&id).is_some() {
                self.generation.update(|generation| *generation += 1);
            }
        }
    }

    fn doubt(&mut self, id: T::Id) {
        let holders = self.networks.values_mut().filter(|it| it.objects.contains_key(&id));
        holders.for_each(|holding| holding.fetch.outdate());
    }
}

impl<T: Mirrored> Holding<T> {
    fn new() -> Self {
        Self {
            objects: BTreeMap::new(),
            pushed: BTreeSet::new(),
            is_complete: false,
            failures: 0,
            network_revision: None,
            fetch: Fetch::default(),
        }
    }
}

/// Asks for all the objects of these networks.
#[derive(Debug)]
struct Pull<T>(Vec<NetworkId>, PhantomData<T>);

impl<T: Mirrored> Rpc for Pull<T> {
    type Output = Vec<Version<T>>;

    const KIND: &str = T::KIND;

    fn purpose(&self) -> String {
        format!("fetch the {} of {} networks", T::KIND, self.0.len())
    }

    async fn call(&self, server: &PluginClient) -> Result<Self::Output, agent_rpc::Error> {
        let listing = server.bulk_pull(&T::filter(self.0.clone())).await?;
        if let Some(first) = listing.malformed.first() {
            warn!("left out {} unreadable {}: {first}", listing.malformed.len(), T::KIND);
        }
        Ok(listing.items.iter().filter_map(T::read).collect())
    }

    async fn dry_run(
        &self,
        server: &PluginClient,
        _host: &str,
    ) -> Result<Option<Self::Output>, agent_rpc::Error> {
        self.call(server).await.map(Some)
    }
}
