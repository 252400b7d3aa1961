//! Which hosts each tunnel segment reaches: all of them in a full mesh, or those that
//! l2population names.

mod comparison;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use agent_pipeline::fdb::{Entry, Fdb};
use agent_rpc::notify::{self, FdbChange, FdbNetwork};
use net_support::Gather;
use neutron_types::{LocalVlan, MacAddr, NetworkId, NetworkType, SegmentationId, TunnelType};
use serde::{Deserialize, Serialize};

pub(crate) use self::comparison::{Neighbour, Remote, Whereabouts};
use crate::config::Overlay;
use crate::database::Peer;
use crate::extension::Fetch;
use crate::host::input::Inputs;
use crate::host::tracker::Tracker;

/// The server sends no dump for a network that has no peers, so only silence can say so. Waiting
/// too long costs a little needless flooding; giving up on a slow dump would cut tenants off.
const DUMP_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub(crate) struct Peers {
    overlay: Option<Overlay>,
    meshes: BTreeMap<TunnelType, Mesh>,
    /// The hosts that have registered an endpoint for each tunnel type.
    endpoints: Inputs<TunnelType, Fdb>,
    /// The types for which the server has confirmed our own endpoint, and listed the others.
    registered: Inputs<TunnelType, ()>,
    segments: BTreeMap<LocalVlan, Joined>,
    /// What l2population has said of each segment. That outlasts the segment's last VIF, whose guest
    /// may come back while the server is away.
    fdbs: Inputs<TunnelNetwork, Fdb>,
    /// Entries read back from the switch, until their segment joins.
    recovered: BTreeMap<LocalVlan, Fdb>,
    is_restored: bool,
    has_started: bool,
    /// Where the last roll call ended.
    last_called: Option<Remote>,
}

/// The peers' part of the saved state.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SavedPeers {
    endpoints: BTreeMap<TunnelType, Vec<SavedEntry>>,
    segments: Vec<(TunnelNetwork, Vec<SavedEntry>)>,
}

/// An endpoint, and a port there. With no port, it stands for the endpoint's need of broadcasts.
type SavedEntry = (IpAddr, Option<(MacAddr, IpAddr)>);

/// The `tunnel_sync` of one tunnel type.
#[derive(Debug, Default)]
struct Mesh {
    sync: Fetch,
    /// The hosts that the last one listed. `None` is a host that was asked about, and has no endpoint.
    hosts: BTreeMap<String, Option<IpAddr>>,
}

/// How l2population's messages name a segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct TunnelNetwork {
    pub(crate) id: NetworkId,
    pub(crate) kind: TunnelType,
    pub(crate) key: SegmentationId,
}

#[derive(Debug)]
struct Joined {
    network: TunnelNetwork,
    needs_dump: bool,
    dump_deadline: Option<Instant>,
    /// Whether the last request went unanswered. So does a request through a port that has just
    /// gone, which is why it takes a second silence to mean that there are no peers.
    was_silent: bool,
    /// Whether the agent started with no entry for it, and the server has yet to answer a request.
    is_unknown: bool,
}

impl Peers {
    pub(super) fn new(overlay: Option<Overlay>, tracker: &Tracker) -> Self {
        let types = || overlay.iter().flat_map(|overlay| &overlay.types).copied();
        let mut endpoints = Inputs::new(tracker.source("tunnel endpoints"));
        endpoints.set_all(types().map(|kind| (kind, Fdb::default())).gather());
        Self {
            meshes: types().map(|kind| (kind, Mesh::default())).gather(),
            overlay,
            endpoints,
            registered: Inputs::new(tracker.source("tunnel registrations")),
            segments: BTreeMap::new(),
            fdbs: Inputs::new(tracker.source("forwarding entries")),
            recovered: BTreeMap::new(),
            is_restored: false,
            has_started: false,
            last_called: None,
        }
    }

    pub(crate) fn save(&self) -> SavedPeers {
        let entries = |fdb: &Fdb| {
            Vec::from_iter(fdb.entries().map(|(endpoint, entry)| match entry {
                Entry::Port(mac, address) => (endpoint, Some((mac, address))),
                _ => (endpoint, None),
            }))
        };
        SavedPeers {
            endpoints: self.endpoints.all().iter().map(|(&it, fdb)| (it, entries(fdb))).gather(),
            segments: self.fdbs.all().iter().map(|(&it, fdb)| (it, entries(fdb))).collect(),
        }
    }

    pub(crate) fn restore(&mut self, saved: SavedPeers) {
        let presume = |fdb: &mut Fdb, entries: Vec<SavedEntry>| {
            for (endpoint, port) in entries {
                fdb.presume(endpoint, port.map_or(Entry::Flood, |(mac, ip)| Entry::Port(mac, ip)));
            }
        };
        for (kind, entries) in saved.endpoints {
            self.endpoints.edit(kind, |fdb| presume(fdb, entries));
        }
        for (network, entries) in saved.segments {
            self.fdbs.set(network, Some(Fdb::default()));
            self.fdbs.edit(network, |fdb| presume(fdb, entries));
        }
        self.is_restored = true;
    }

    /// Starts from what the switch forwards by, which serves until the server says otherwise. Saved
    /// state is better, since the switch may have drifted.
    pub(crate) fn recover(
        &mut self,
        tunnels: impl Iterator<Item = Peer>,
        fdbs: BTreeMap<LocalVlan, Fdb>,
    ) {
        if self.is_restored {
            return;
        }
        for (kind, endpoint) in tunnels {
            if !self.is_registered(kind) {
                self.endpoints.edit(kind, |fdb| fdb.presume(endpoint, Entry::Flood));
            }
        }
        self.recovered = fdbs;
    }

    /// What was recovered for a segment that did not join must not pass to the VLAN's next segment.
    pub(crate) fn end_recovery(&mut self) {
        self.recovered.clear();
        // A network that comes later has no traffic to lose, and saved state has every entry.
        if std::mem::replace(&mut self.has_started, true) || self.is_restored {
            return;
        }
        for joined in self.segments.values_mut().filter(|it| it.needs_dump) {
            joined.is_unknown =
                self.fdbs.get(joined.network).is_none_or(|fdb| fdb.endpoints().is_empty());
        }
    }

    /// The segments that may have had peers before the agent started, but that it knows none for.
    pub(crate) fn unknown(&self) -> impl Iterator<Item = (LocalVlan, TunnelType)> {
        let unknown = self.segments.iter().filter(|(_, it)| it.is_unknown);
        unknown.map(|(&vlan, it)| (vlan, it.network.kind))
    }

    /// Says which tunnel network a VLAN stands for, if any. Returns the one that it stood for.
    pub(crate) fn join(
        &mut self,
        vlan: LocalVlan,
        network: Option<TunnelNetwork>,
    ) -> Option<TunnelNetwork> {
        let before = self.segments.get(&vlan).map(|joined| joined.network);
        if before != network {
            let (needs_dump, dump_deadline) = (self.is_populated(), None);
            let joined = |network| Joined {
                network,
                needs_dump,
                dump_deadline,
                was_silent: false,
                is_unknown: false,
            };
            self.segments.remove(&vlan);
            self.segments.extend(network.map(|network| (vlan, joined(network))));
            if let Some(network) = network.filter(|&network| !self.fdbs.contains(network)) {
                self.fdbs.set(network, Some(self.recovered.remove(&vlan).unwrap_or_default()));
            }
        }
        before
    }

    /// Forgets the entries of segments that have no VLAN, unless a port of theirs may come back.
    pub(super) fn forget_unless(&mut self, is_known: impl Fn(NetworkId) -> bool) {
        for network in self.networks_where(|network| !is_known(network.id)) {
            if self.segments.values().all(|joined| joined.network != network) {
                self.fdbs.set(network, None);
            }
        }
    }

    pub(crate) fn fdb(&self, vlan: LocalVlan) -> Option<&Fdb> {
        let network = self.segments.get(&vlan)?.network;
        if self.is_populated() { self.fdbs.get(network) } else { self.endpoints.get(network.kind) }
    }

    /// The VLANs of a network's tunnel segments.
    pub(crate) fn vlans_of(&self, network: NetworkId) -> impl Iterator<Item = LocalVlan> {
        self.segments.iter().filter(move |(_, it)| it.network.id == network).map(|(&vlan, _)| vlan)
    }

    /// The peers that a segment sends to.
    pub(crate) fn of(&self, vlan: LocalVlan) -> Vec<Peer> {
        let found = self.segments.get(&vlan).zip(self.fdb(vlan));
        found.map(|(joined, fdb)| self.reachable(joined.network.kind, fdb)).unwrap_or_default()
    }

    /// The peers that get a tunnel whether or not a segment uses it.
    pub(crate) fn full_mesh(&self) -> impl Iterator<Item = Peer> {
        let meshes = (!self.is_populated()).then(|| self.endpoints.all());
        meshes.into_iter().flatten().flat_map(|(&kind, fdb)| self.reachable(kind, fdb))
    }

    /// Asks for everything again, because a notification may have been lost.
    pub(crate) fn invalidate(&mut self) {
        let needs_dump = self.is_populated();
        // Each sync is announced to every host, and l2population's entries do not depend on it.
        let meshes = self.meshes.iter_mut();
        for (_, mesh) in
            meshes.filter(|(kind, _)| !(needs_dump && self.registered.contains(**kind)))
        {
            mesh.sync.restart();
        }
        for joined in self.segments.values_mut() {
            (joined.needs_dump, joined.dump_deadline, joined.was_silent) =
                (needs_dump, None, false);
        }
    }

    /// Asks again for dumps that are overdue, or gives up on them.
    pub(crate) fn expire(&mut self, now: Instant) {
        for joined in self.segments.values_mut() {
            if joined.dump_deadline.take_if(|deadline| *deadline <= now).is_none() {
                continue;
            }
            let is_empty =
                self.fdbs.get(joined.network).is_none_or(|fdb| fdb.endpoints().is_empty());
            if std::mem::take(&mut joined.was_silent) || is_empty {
                self.fdbs.edit(joined.network, |fdb| fdb.apply_dump([]));
            } else {
                (joined.needs_dump, joined.was_silent) = (true, true);
            }
        }
    }

    pub(crate) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let retries = self.meshes.values().filter_map(|mesh| mesh.sync.retry_at(now));
        retries.chain(self.segments.values().filter_map(|joined| joined.dump_deadline)).min()
    }

    /// The peers of `fdb` that there can be a tunnel to.
    fn reachable(&self, kind: TunnelType, fdb: &Fdb) -> Vec<Peer> {
        let reaches = |&ip: &IpAddr| self.overlay.as_ref().is_some_and(|it| it.reaches(ip));
        fdb.endpoints().into_iter().filter(reaches).map(|endpoint| (kind, endpoint)).collect()
    }

    /// Whether l2population names the peers.
    pub(crate) fn is_populated(&self) -> bool {
        self.overlay.as_ref().is_some_and(|overlay| overlay.l2_population)
    }

    fn networks_where(&self, is_wanted: impl Fn(TunnelNetwork) -> bool) -> Vec<TunnelNetwork> {
        self.fdbs.all().keys().copied().filter(|&network| is_wanted(network)).collect()
    }
}

/// The full mesh.
impl Peers {
    pub(crate) fn is_registered(&self, kind: TunnelType) -> bool {
        self.registered.contains(kind)
    }

    pub(crate) fn register_again(&mut self) {
        self.meshes.values_mut().for_each(|mesh| mesh.sync.restart());
    }

    /// Starts a `tunnel_sync` that is due.
    pub(crate) fn start_sync(&mut self, now: Instant) -> Option<Peer> {
        let mut meshes = self.meshes.iter_mut();
        let kind = meshes.find_map(|(&kind, mesh)| mesh.sync.start(now).then_some(kind))?;
        self.endpoints.edit(kind, Fdb::begin_refresh);
        Some((kind, self.overlay.as_ref()?.local_ip))
    }

    /// Ends a `tunnel_sync`, with the server's list unless it failed.
    pub(crate) fn finish_sync(
        &mut self,
        kind: TunnelType,
        endpoints: Option<Vec<(IpAddr, Option<String>)>>,
        now: Instant,
    ) {
        let Some(mesh) = self.meshes.get_mut(&kind) else { return };
        let Some(endpoints) = endpoints else { return mesh.sync.failed(now) };
        mesh.sync.succeeded();
        let dump = endpoints.iter().map(|&(ip, _)| (ip, Entry::Flood));
        self.endpoints.edit(kind, |fdb| fdb.apply_dump(dump));
        self.registered.set(kind, Some(()));
        mesh.hosts.retain(|_, endpoint| endpoint.is_none());
        mesh.hosts.extend(endpoints.into_iter().filter_map(|(ip, host)| Some((host?, Some(ip)))));
    }

    pub(super) fn add_host(&mut self, (kind, endpoint): Peer) {
        self.endpoints.edit(kind, |fdb| fdb.add(endpoint, Entry::Flood));
    }

    /// A host has gone, or has another endpoint now. l2population does not say so itself.
    pub(super) fn remove_host(&mut self, (kind, endpoint): Peer) {
        self.endpoints.edit(kind, |fdb| fdb.remove(endpoint, Entry::Flood));
        self.meshes.entry(kind).and_modify(|mesh| mesh.hosts.retain(|_, at| *at != Some(endpoint)));
        for network in self.networks_where(|network| network.kind == kind) {
            self.fdbs.edit(network, |fdb| _ = fdb.remove_endpoint(endpoint));
        }
    }
}

/// l2population.
impl Peers {
    pub(super) fn add_entries(&mut self, message: &notify::Fdb) {
        for network in &message.networks {
            let Some(addressee) = addressee(network) else { continue };
            // The server also announces this host's own ports, which matter only if they have moved here.
            let own = self.overlay.as_ref().map(|overlay| overlay.local_ip);
            if message.direct {
                self.take_dump(addressee, network, own);
                continue;
            }
            self.fdbs.edit_if(addressee, |fdb| {
                let has_news = entries(network).any(|(endpoint, entry)| {
                    Some(endpoint) != own || fdb.would_displace(endpoint, entry)
                });
                entries(network).for_each(|(endpoint, entry)| fdb.add(endpoint, entry));
                has_news
            });
        }
    }

    /// The server also dumps unasked, for a host's first two ports on a network. Such a dump may have
    /// been overtaken by a removal, so if it adds anything, one that can be trusted is asked for.
    fn take_dump(&mut self, addressee: TunnelNetwork, dump: &FdbNetwork, own: Option<IpAddr>) {
        let mut is_doubtful = false;
        self.fdbs.edit_if(addressee, |fdb| {
            let remote = |fdb: &Fdb| Vec::from_iter(fdb.entries().filter(|it| Some(it.0) != own));
            let (before, was_asked_for) = (remote(fdb), fdb.is_refreshing());
            fdb.apply_dump(entries(dump));
            let has_news = remote(fdb) != before;
            is_doubtful = has_news && !was_asked_for;
            has_news
        });
        for joined in self.segments.values_mut().filter(|it| it.network == addressee) {
            (joined.dump_deadline, joined.was_silent, joined.is_unknown) = (None, false, false);
            joined.needs_dump |= is_doubtful;
        }
    }

    pub(super) fn remove_entries(&mut self, message: &notify::Fdb) {
        for network in &message.networks {
            let Some(addressee) = addressee(network) else { continue };
            self.fdbs.edit(addressee, |fdb| {
                entries(network).for_each(|(endpoint, entry)| fdb.remove(endpoint, entry))
            });
        }
    }

    pub(super) fn change_addresses(&mut self, change: &FdbChange) {
        for network in self.networks_where(|network| network.id == change.network) {
            self.fdbs.edit(network, |fdb| {
                for old in &change.before {
                    fdb.remove_address(change.endpoint, old.mac, old.ip);
                }
                for new in &change.after {
                    fdb.add(change.endpoint, Entry::Port(new.mac, new.ip));
                }
            });
        }
    }

    /// A port has come up on a segment. If the segment knows no peer, a dump may have been missed.
    pub(crate) fn port_came_up(&mut self, vlan: LocalVlan) {
        let is_alone = self.is_populated() && self.of(vlan).is_empty();
        self.segments.entry(vlan).and_modify(|joined| joined.needs_dump |= is_alone);
    }

    pub(crate) fn needing_dumps(&self) -> BTreeSet<LocalVlan> {
        self.segments.iter().filter(|(_, it)| it.needs_dump).map(|(&vlan, _)| vlan).gather()
    }

    pub(crate) fn start_dump(&mut self, vlan: LocalVlan) {
        if let Some(joined) = self.segments.get_mut(&vlan) {
            (joined.needs_dump, joined.dump_deadline) = (false, None);
            self.fdbs.edit_if(joined.network, |fdb| {
                fdb.begin_refresh();
                false
            });
        }
    }

    /// The server has answered the request for a dump. The dump itself may come before or after.
    pub(crate) fn dump_requested(&mut self, vlan: LocalVlan, succeeded: bool, now: Instant) {
        self.segments.entry(vlan).and_modify(|joined| joined.is_unknown &= !succeeded);
        let is_awaited =
            |it: &&mut Joined| self.fdbs.get(it.network).is_some_and(Fdb::is_refreshing);
        if let Some(joined) = self.segments.get_mut(&vlan).filter(is_awaited) {
            joined.needs_dump |= !succeeded;
            joined.dump_deadline = (!joined.needs_dump).then(|| now + DUMP_TIMEOUT);
        }
    }
}

/// The segment that a message is about.
fn addressee(about: &FdbNetwork) -> Option<TunnelNetwork> {
    let NetworkType::Tunnel(kind) = about.network_type else { return None };
    Some(TunnelNetwork { id: about.id, kind, key: about.segmentation_id? })
}

fn entries(network: &FdbNetwork) -> impl Iterator<Item = (IpAddr, Entry)> {
    network.peers.iter().flat_map(|peer| {
        let ports = peer.entries.iter().map(|entry| Entry::Port(entry.mac, entry.ip));
        let flood = peer.flood.then_some(Entry::Flood);
        flood.into_iter().chain(ports).map(|entry| (peer.endpoint, entry))
    })
}
