//! The associations of this host's ports, as the server last gave them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use agent_rpc::PluginClient;
use agent_rpc::plugin::Filter;
use agent_rpc::resources::{LocalIp, LocalIpAssociation, Push, Resource, ResourceId};
use net_support::Gather;
use neutron_types::{MacAddr, PortId};

use crate::extension::{Failure, Fetch, Input, Rpc, Saved, View};

/// After so many failed pulls the first sync goes ahead, since wiring matters more than local IPs.
const ATTEMPTS_AT_START: u32 = 5;

/// The MAC addresses of the ports that own the local IPs.
type Owners = BTreeMap<PortId, MacAddr>;
type Pulled = (Vec<LocalIpAssociation>, Owners);

#[derive(Debug)]
pub(super) struct Associations {
    by_port: Input<BTreeMap<PortId, Vec<LocalIpAssociation>>>,
    owners: Input<Owners>,
    /// The ports that have a VIF, and those with an association whose guest may come back while the
    /// server is away.
    ports: BTreeSet<PortId>,
    fetch: Fetch,
    attempts_left: u32,
}

/// Pulls the associations of these ports.
#[derive(Debug)]
pub(super) struct Pull(Vec<PortId>);

impl Associations {
    pub(super) fn new(view: &View) -> Self {
        Self {
            by_port: view.input("local IPs", BTreeMap::new()),
            owners: view.input("local IPs' owners", Owners::new()),
            ports: BTreeSet::new(),
            fetch: Fetch::default(),
            attempts_left: ATTEMPTS_AT_START,
        }
    }

    pub(super) fn of(&self, port: PortId) -> &[LocalIpAssociation] {
        self.by_port.get().get(&port).map_or(&[], Vec::as_slice)
    }

    /// The MAC address of the port that really has a local IP.
    pub(super) fn owner(&self, local_ip: &LocalIp) -> Option<MacAddr> {
        self.owners.get().get(&local_ip.local_port_id).copied()
    }

    pub(super) fn save(&self) -> Option<Saved> {
        Saved::new(&(self.by_port.get(), self.owners.get()))
    }

    pub(super) fn restore(&mut self, saved: &Saved) -> Result<(), Failure> {
        let (by_port, owners) = saved.read()?;
        self.by_port.set(by_port);
        self.owners.set(owners);
        Ok(())
    }

    pub(super) fn follow(&mut self, view: &View) {
        let associated = self.by_port.get().keys().copied();
        let bound = associated.filter(|&id| view.record(id).found().is_some());
        let ports: BTreeSet<_> = view.vifs().map(|(id, _)| id).chain(bound).gather();
        if !ports.is_subset(&self.ports) {
            self.fetch.outdate();
        }
        self.ports = ports;
    }

    /// Pushes carry no revision and can overtake each other, so one only says to pull again.
    pub(super) fn notify(&mut self, push: &Push) {
        let port = match push {
            Push::Updated(Resource::LocalIpAssociation(it)) => it.fixed_port_id,
            Push::Deleted(ResourceId::LocalIpAssociation(_, port))
            | Push::Unreadable(ResourceId::LocalIpAssociation(_, port)) => *port,
            Push::Updated(Resource::Port(port)) => {
                if self.owners.get().get(&port.id).is_some_and(|&mac| mac != port.mac) {
                    self.fetch.outdate();
                }
                return;
            }
            _ => return,
        };
        if self.ports.contains(&port) {
            self.fetch.outdate();
        }
    }

    pub(super) fn refresh(&mut self) {
        self.fetch.restart();
    }

    pub(super) fn next_pull(&mut self, now: Instant) -> Option<Pull> {
        let is_due = !self.ports.is_empty() && self.fetch.start(now);
        is_due.then(|| Pull(self.ports.iter().copied().collect()))
    }

    pub(super) fn finish(&mut self, pulled: Option<Pulled>, now: Instant) {
        let Some((mut pulled, owners)) = pulled else {
            self.attempts_left = self.attempts_left.saturating_sub(1);
            return self.fetch.failed(now);
        };
        self.attempts_left = 0;
        self.fetch.succeeded();
        pulled.sort_by_key(|it| it.local_ip.id);
        let mut by_port = BTreeMap::<_, Vec<_>>::new();
        pulled.into_iter().for_each(|it| by_port.entry(it.fixed_port_id).or_default().push(it));
        self.by_port.set(by_port);
        self.owners.set(owners);
    }

    pub(super) fn retry_at(&self, now: Instant) -> Option<Instant> {
        self.fetch.retry_at(now)
    }

    pub(super) fn is_ready(&self) -> bool {
        self.ports.is_empty() || self.attempts_left == 0
    }
}

impl Rpc for Pull {
    type Output = Pulled;

    const KIND: &'static str = "local_ip";

    fn purpose(&self) -> String {
        "pull the associations of local IPs".into()
    }

    async fn call(&self, server: &PluginClient) -> Result<Self::Output, agent_rpc::Error> {
        let pulled = server.bulk_pull(&Filter::LocalIpAssociations(self.0.clone())).await?;
        let association = |resource| match resource {
            Resource::LocalIpAssociation(it) => Some(*it),
            _ => None,
        };
        let associations = Vec::from_iter(pulled.items.into_iter().filter_map(association));
        if associations.is_empty() {
            return Ok(Pulled::default());
        }
        let owners =
            associations.iter().map(|it| it.local_ip.local_port_id).gather::<BTreeSet<_>>();
        let owners = server.bulk_pull(&Filter::Ports(owners.into_iter().collect())).await?;
        let owner = |resource| match resource {
            Resource::Port(it) => Some((it.id, it.mac)),
            _ => None,
        };
        Ok((associations, owners.items.into_iter().filter_map(owner).gather()))
    }

    async fn dry_run(
        &self,
        server: &PluginClient,
        _: &str,
    ) -> Result<Option<Self::Output>, agent_rpc::Error> {
        self.call(server).await.map(Some)
    }
}
