//! What the server has said: its resources, and the tunnel peers.

mod peers;

use std::collections::BTreeSet;

use agent_pipeline::firewall::Driver;
use agent_rpc::cache::{Changes, Lookup, ResourceCache, Snapshot};
use agent_rpc::notify::Notification;
use agent_rpc::resources::{Network, Port, QosPolicy, SecurityGroup};
use net_support::Gather;
use neutron_types::{NetworkId, PortId, QosPolicyId, SecurityGroupId};
use vlan_manager::Segment;

pub(crate) use self::peers::{Neighbour, Remote, Whereabouts};
pub(super) use self::peers::{Peers, SavedPeers, TunnelNetwork};
use super::tracker::{Source, Tracker};
use crate::config::Settings;

#[derive(Debug)]
pub(super) struct World {
    /// Reading it directly is not tracked, so decisions use the methods below.
    pub(super) cache: ResourceCache,
    pub(super) peers: Peers,
    /// Whether a port's status has changed. That outdates no snapshot, but costs its reader a pull.
    pub(super) has_new_statuses: bool,
    watched: BTreeSet<PortId>,
    resources: Source,
    ports: Source,
    networks: Source,
    security_groups: Source,
    qos_policies: Source,
}

impl World {
    pub(super) fn new(settings: &Settings, tracker: &Tracker) -> Self {
        let mut cache = ResourceCache::new(&settings.host);
        if settings.extensions.iter().any(|extension| extension.enforces_qos()) {
            cache = cache.with_qos();
        }
        let needs_details = settings.extensions.iter().any(|it| it.needs_port_details());
        if needs_details || settings.baremetal_smartnic {
            cache = cache.with_port_details();
        }
        if settings.firewall.driver == Driver::Noop || !settings.firewall.enable_security_group {
            cache = cache.without_security_groups();
        }
        Self {
            cache,
            peers: Peers::new(settings.layout.overlay.clone(), tracker),
            has_new_statuses: false,
            watched: BTreeSet::new(),
            resources: tracker.source("resources"),
            ports: tracker.source("ports"),
            networks: tracker.source("networks"),
            security_groups: tracker.source("security groups"),
            qos_policies: tracker.source("QoS policies"),
        }
    }

    pub(super) fn notify(&mut self, notification: Notification) {
        match notification {
            Notification::Pushes(pushes) => {
                pushes.into_iter().for_each(|push| self.cache.apply_push(push))
            }
            Notification::TunnelUpdate(tunnel) => self.peers.add_host((tunnel.kind, tunnel.ip)),
            Notification::TunnelDelete(tunnel) => self.peers.remove_host((tunnel.kind, tunnel.ip)),
            Notification::FdbAdd(entries) => self.peers.add_entries(&entries),
            Notification::FdbRemove(entries) => self.peers.remove_entries(&entries),
            Notification::FdbUpdate(changes) => {
                changes.iter().for_each(|change| self.peers.change_addresses(change));
            }
            _ => {}
        }
    }

    /// Has the cache follow these ports, wherever they are bound.
    pub(super) fn watch(&mut self, ports: BTreeSet<PortId>) {
        ports.difference(&self.watched).for_each(|&id| self.cache.watch_port(id));
        self.watched.difference(&ports).for_each(|&id| self.cache.unwatch_port(id));
        self.watched = ports;
    }

    /// Tells the tracker which resources have changed, and returns them.
    pub(super) fn take_changes(&mut self) -> Changes {
        let changes = self.cache.take_changes();
        changes.ports.iter().for_each(|id| self.ports.changed(id));
        changes.networks.iter().for_each(|id| self.networks.changed(id));
        changes.security_groups.iter().for_each(|id| self.security_groups.changed(id));
        changes.qos_policies.iter().for_each(|id| self.qos_policies.changed(id));
        if changes.is_only_status() {
            self.has_new_statuses |= !changes.is_empty();
        } else {
            self.resources.changed(());
        }
        self.peers.forget_unless(|id| self.cache.network(id) != Lookup::Unknown);
        changes
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        self.resources.read_all();
        self.cache.snapshot()
    }

    pub(super) fn restore(&mut self, snapshot: Snapshot) {
        self.watched = snapshot.ports().gather();
        self.cache.restore(snapshot);
    }

    pub(super) fn port(&self, id: PortId) -> Lookup<&Port> {
        self.ports.read(id);
        self.cache.port(id)
    }

    /// Whether the server has answered for a port and for all that it refers to.
    pub(super) fn is_complete(&self, id: PortId) -> bool {
        self.ports.read(id);
        self.cache.is_complete(id)
    }

    /// The segment that a port is bound to, with its present segmentation id.
    pub(super) fn segment(&self, id: PortId) -> Option<Segment> {
        let network = self.port(id).found()?.network_id;
        self.networks.read(network);
        let bound = self.cache.segment(id)?;
        let (kind, physical) = (bound.network_type.clone(), bound.physical_network.clone());
        Some(Segment::new(network, kind, physical, bound.segmentation_id))
    }

    pub(super) fn network(&self, id: NetworkId) -> Lookup<&Network> {
        self.networks.read(id);
        self.cache.network(id)
    }

    pub(super) fn security_group(&self, id: SecurityGroupId) -> Lookup<&SecurityGroup> {
        self.security_groups.read(id);
        self.cache.security_group(id)
    }

    pub(super) fn qos_policy(&self, id: QosPolicyId) -> Lookup<&QosPolicy> {
        self.qos_policies.read(id);
        self.cache.qos_policy(id)
    }
}
