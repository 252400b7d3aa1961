//! Which hosts each tunnel segment reaches: all of them in a full mesh, or those that
//! l2population names.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use agent_pipeline::fdb::{Entry, Fdb};
use agent_rpc::notify::{self, FdbChange, FdbNetwork};
use neutron_types::{LocalVlan, MacAddr, NetworkId, NetworkType, SegmentationId, TunnelType};

use crate::backoff::Backoff;
use crate::config::Overlay;
use crate::switch::Peer;

/// The server sends no dump for a network that has no peers, so only silence can say so. Waiting
/// too long costs a little needless flooding; giving up on a slow dump would cut tenants off.
const DUMP_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub(super) struct Peers {
    overlay: Option<Overlay>,
    meshes: BTreeMap<TunnelType, Mesh>,
    segments: BTreeMap<LocalVlan, Joined>,
    /// Entries read back from the switch, until their segment joins.
    recovered: BTreeMap<LocalVlan, Fdb>,
    is_mesh_changed: bool,
}

/// The hosts that have registered an endpoint for one tunnel type.
#[derive(Debug, Default)]
struct Mesh {
    endpoints: Fdb,
    /// Their names, as of the last sync. `None` is a host that was asked about, and has no endpoint.
    hosts: BTreeMap<String, Option<IpAddr>>,
    /// Whether the server has confirmed our own endpoint, and listed the others.
    is_registered: bool,
    is_current: bool,
    is_syncing: bool,
    retry: Backoff,
}

#[derive(Debug)]
struct Joined {
    network: NetworkId,
    kind: TunnelType,
    key: SegmentationId,
    fdb: Fdb,
    is_changed: bool,
    needs_dump: bool,
    dump_deadline: Option<Instant>,
    /// Whether the last request went unanswered. So does one through a port that has just gone,
    /// which is why it takes a second silence to mean that there are no peers.
    was_silent: bool,
}

impl Peers {
    pub(super) fn new(overlay: Option<Overlay>) -> Self {
        let types = overlay.iter().flat_map(|overlay| &overlay.types);
        let meshes = types.map(|&kind| (kind, Mesh::default())).collect();
        Self {
            overlay,
            meshes,
            segments: BTreeMap::new(),
            recovered: BTreeMap::new(),
            is_mesh_changed: false,
        }
    }

    /// Starts from what the switch forwards by, which serves until the server says otherwise.
    pub(super) fn recover(
        &mut self,
        tunnels: impl Iterator<Item = Peer>,
        fdbs: BTreeMap<LocalVlan, Fdb>,
    ) {
        for (kind, endpoint) in tunnels {
            if let Some(mesh) = self.meshes.get_mut(&kind).filter(|mesh| !mesh.is_registered) {
                mesh.endpoints.presume(endpoint, Entry::Flood);
            }
        }
        self.recovered = fdbs;
    }

    pub(super) fn join(
        &mut self,
        vlan: LocalVlan,
        network: NetworkId,
        kind: TunnelType,
        key: SegmentationId,
    ) {
        let fdb = self.recovered.remove(&vlan).unwrap_or_default();
        let needs_dump = self.is_populated();
        let joined = Joined {
            network,
            kind,
            key,
            fdb,
            is_changed: true,
            needs_dump,
            dump_deadline: None,
            was_silent: false,
        };
        self.segments.insert(vlan, joined);
    }

    pub(super) fn leave(&mut self, vlan: LocalVlan) {
        self.segments.remove(&vlan);
    }

    /// Ends a plan. What was recovered for a segment that did not join must not pass to its heir.
    pub(super) fn planned(&mut self) {
        self.is_mesh_changed = false;
        self.recovered.clear();
    }

    pub(super) fn fdb(&self, vlan: LocalVlan) -> Option<&Fdb> {
        let joined = self.segments.get(&vlan)?;
        match self.is_populated() {
            true => Some(&joined.fdb),
            false => Some(&self.meshes.get(&joined.kind)?.endpoints),
        }
    }

    pub(super) fn take_changed(&mut self, vlan: LocalVlan) -> bool {
        self.segments.get_mut(&vlan).is_some_and(|joined| std::mem::take(&mut joined.is_changed))
    }

    pub(super) fn has_changes(&self) -> bool {
        self.is_mesh_changed || self.segments.values().any(|joined| joined.is_changed)
    }

    /// The peers of `fdb` that there can be a tunnel to.
    pub(super) fn reachable(&self, kind: TunnelType, fdb: &Fdb) -> impl Iterator<Item = Peer> {
        let reaches = |&endpoint: &IpAddr| {
            self.overlay.as_ref().is_some_and(|overlay| overlay.reaches(endpoint))
        };
        fdb.endpoints().into_iter().filter(reaches).map(move |endpoint| (kind, endpoint))
    }

    /// The peers that get a tunnel whether or not a segment uses it.
    pub(super) fn full_mesh(&self) -> impl Iterator<Item = Peer> {
        let meshes = self.meshes.iter().filter(|_| !self.is_populated());
        meshes.flat_map(|(&kind, mesh)| self.reachable(kind, &mesh.endpoints))
    }

    /// Asks for everything again, because a notification may have been lost.
    pub(super) fn invalidate(&mut self) {
        let needs_dump = self.is_populated();
        for mesh in self.meshes.values_mut() {
            mesh.is_current = false;
            mesh.retry.reset();
        }
        for joined in self.segments.values_mut() {
            (joined.needs_dump, joined.dump_deadline, joined.was_silent) =
                (needs_dump, None, false);
        }
    }

    /// Asks again for dumps that are overdue, or gives up on them.
    pub(super) fn expire(&mut self, now: Instant) {
        for joined in self.segments.values_mut() {
            if joined.dump_deadline.take_if(|deadline| *deadline <= now).is_none() {
                continue;
            }
            if std::mem::take(&mut joined.was_silent) || joined.fdb.endpoints().is_empty() {
                joined.fdb.apply_dump([]);
                joined.is_changed = true;
            } else {
                (joined.needs_dump, joined.was_silent) = (true, true);
            }
        }
    }

    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let retries = self.meshes.values().filter_map(|mesh| mesh.retry.pending(now));
        retries.chain(self.segments.values().filter_map(|joined| joined.dump_deadline)).min()
    }

    fn is_populated(&self) -> bool {
        self.overlay.as_ref().is_some_and(|overlay| overlay.l2_population)
    }
}

/// The full mesh.
impl Peers {
    pub(super) fn is_registered(&self, kind: TunnelType) -> bool {
        self.meshes.get(&kind).is_some_and(|mesh| mesh.is_registered)
    }

    /// Starts a `tunnel_sync` that is due.
    pub(super) fn start_sync(&mut self, now: Instant) -> Option<Peer> {
        let is_due = |mesh: &Mesh| !mesh.is_current && !mesh.is_syncing && mesh.retry.is_ready(now);
        let (&kind, mesh) = self.meshes.iter_mut().find(|(_, mesh)| is_due(mesh))?;
        (mesh.is_current, mesh.is_syncing) = (true, true);
        mesh.endpoints.begin_refresh();
        Some((kind, self.overlay.as_ref()?.local_ip))
    }

    /// Ends a `tunnel_sync`, with the server's list unless it failed.
    pub(super) fn finish_sync(
        &mut self,
        kind: TunnelType,
        endpoints: Option<Vec<(IpAddr, Option<String>)>>,
        now: Instant,
    ) {
        self.edit_mesh(kind, |mesh| {
            mesh.is_syncing = false;
            let Some(endpoints) = endpoints else {
                mesh.is_current = false;
                return mesh.retry.failed(now);
            };
            mesh.endpoints.apply_dump(endpoints.iter().map(|&(ip, _)| (ip, Entry::Flood)));
            mesh.hosts.retain(|_, endpoint| endpoint.is_none());
            mesh.hosts
                .extend(endpoints.into_iter().filter_map(|(ip, host)| Some((host?, Some(ip)))));
            mesh.is_registered = true;
            mesh.retry.reset();
        });
    }

    pub(super) fn add_host(&mut self, (kind, endpoint): Peer) {
        self.edit_mesh(kind, |mesh| mesh.endpoints.add(endpoint, Entry::Flood));
    }

    /// A host has gone, or has another endpoint now. l2population does not say so itself.
    pub(super) fn remove_host(&mut self, (kind, endpoint): Peer) {
        self.edit_mesh(kind, |mesh| {
            mesh.endpoints.remove(endpoint, Entry::Flood);
            mesh.hosts.retain(|_, at| *at != Some(endpoint));
        });
        for joined in self.segments.values_mut().filter(|joined| joined.kind == kind) {
            joined.is_changed |= joined.fdb.remove_endpoint(endpoint);
        }
    }

    fn edit_mesh(&mut self, kind: TunnelType, edit: impl FnOnce(&mut Mesh)) {
        self.meshes.get_mut(&kind).map(edit);
        let is_in_use = !self.is_populated();
        self.is_mesh_changed |= is_in_use;
        for joined in self.segments.values_mut().filter(|joined| joined.kind == kind) {
            joined.is_changed |= is_in_use;
        }
    }
}

/// l2population.
impl Peers {
    pub(super) fn add_entries(&mut self, message: &notify::Fdb) {
        for network in &message.networks {
            let Some(joined) = self.addressee(network) else { continue };
            if message.direct {
                joined.fdb.apply_dump(entries(network));
                (joined.dump_deadline, joined.was_silent) = (None, false);
            } else {
                entries(network).for_each(|(endpoint, entry)| joined.fdb.add(endpoint, entry));
            }
        }
    }

    pub(super) fn remove_entries(&mut self, message: &notify::Fdb) {
        for network in &message.networks {
            if let Some(joined) = self.addressee(network) {
                entries(network).for_each(|(endpoint, entry)| joined.fdb.remove(endpoint, entry));
            }
        }
    }

    pub(super) fn change_addresses(&mut self, change: &FdbChange) {
        for joined in self.segments.values_mut().filter(|joined| joined.network == change.network) {
            for old in &change.before {
                joined.fdb.remove_address(change.endpoint, old.mac, old.ip);
            }
            for new in &change.after {
                joined.fdb.add(change.endpoint, Entry::Port(new.mac, new.ip));
            }
            joined.is_changed = true;
        }
    }

    /// A port has come up on a segment. If that knows no peer, a dump may have been missed.
    pub(super) fn port_came_up(&mut self, vlan: LocalVlan) {
        let is_lonely = self.is_populated()
            && self
                .segments
                .get(&vlan)
                .is_some_and(|joined| self.reachable(joined.kind, &joined.fdb).next().is_none());
        if let Some(joined) = self.segments.get_mut(&vlan) {
            joined.needs_dump |= is_lonely;
        }
    }

    pub(super) fn needing_dumps(&self) -> impl Iterator<Item = LocalVlan> {
        self.segments.iter().filter(|(_, joined)| joined.needs_dump).map(|(&vlan, _)| vlan)
    }

    pub(super) fn start_dump(&mut self, vlan: LocalVlan) {
        if let Some(joined) = self.segments.get_mut(&vlan) {
            (joined.needs_dump, joined.dump_deadline) = (false, None);
            joined.fdb.begin_refresh();
        }
    }

    /// The server has answered the request for a dump, which may itself come before or after.
    pub(super) fn dump_requested(&mut self, vlan: LocalVlan, succeeded: bool, now: Instant) {
        if let Some(joined) =
            self.segments.get_mut(&vlan).filter(|joined| joined.fdb.is_refreshing())
        {
            joined.needs_dump |= !succeeded;
            joined.dump_deadline = (!joined.needs_dump).then(|| now + DUMP_PATIENCE);
        }
    }

    /// The segment that a message is about, if this host carries it.
    fn addressee(&mut self, about: &FdbNetwork) -> Option<&mut Joined> {
        let joined = self.segments.values_mut().find(|joined| {
            joined.network == about.id
                && Some(joined.key) == about.segmentation_id
                && NetworkType::Tunnel(joined.kind) == about.network_type
        })?;
        joined.is_changed = true;
        Some(joined)
    }
}

/// Comparisons with the server.
impl Peers {
    pub(super) fn networks(&self) -> Vec<NetworkId> {
        Vec::from_iter(BTreeSet::from_iter(self.segments.values().map(|joined| joined.network)))
    }

    /// Checks the way to another host's port, which is active on `host` if that is given. Returns
    /// whether it is wrong, in which case the server is asked for it again.
    pub(super) fn doubts(
        &mut self,
        network: NetworkId,
        mac: MacAddr,
        addresses: &[IpAddr],
        host: Option<&str>,
    ) -> bool {
        let is_populated = self.is_populated();
        let joined = self.segments.values_mut().find(|joined| joined.network == network);
        let Some((mesh, joined)) = joined.and_then(|it| Some((self.meshes.get_mut(&it.kind)?, it)))
        else {
            return false;
        };
        if !is_populated {
            return host.is_some_and(|host| mesh.doubts(host));
        }
        let found = joined.fdb.endpoint_of(mac);
        let is_wrong = match host.map(|host| mesh.hosts.get(host).copied().flatten()) {
            None => found.is_some(),
            Some(endpoint) => {
                let has_moved = endpoint.zip(found).is_some_and(|(right, found)| right != found);
                has_moved || !addresses.iter().all(|&address| joined.fdb.has(mac, address))
            }
        };
        let is_news = is_wrong && !joined.needs_dump;
        joined.needs_dump |= is_wrong;
        is_news
    }
}

impl Mesh {
    /// Syncs again, once, for a host that the last sync did not list. Returns whether its
    /// announcement was surely lost: those name no host, so any since then may have been its.
    fn doubts(&mut self, host: &str) -> bool {
        if self.hosts.contains_key(host) {
            return false;
        }
        self.hosts.insert(host.into(), None);
        self.is_current = false;
        self.endpoints.endpoints().len() <= self.hosts.values().flatten().count()
    }
}

fn entries(network: &FdbNetwork) -> impl Iterator<Item = (IpAddr, Entry)> {
    network.peers.iter().flat_map(|peer| {
        let ports = peer.entries.iter().map(|entry| Entry::Port(entry.mac, entry.ip));
        peer.flood
            .then_some(Entry::Flood)
            .into_iter()
            .chain(ports)
            .map(|entry| (peer.endpoint, entry))
    })
}
