//! Trunks: what the server says of each, and what it has yet to be told.
//!
//! A trunk's VIF is plugged into a bridge of its own, which sorts its frames by tag onto patch ports.
//! On the integration bridge those are ordinary VIFs, so wiring and filtering know nothing of trunks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use agent_rpc::cache::Lookup;
use agent_rpc::resources::{Port, Push, Resource, ResourceId, SubPort, Trunk, TrunkStatus};
use neutron_types::{LocalVlan, PortId, TrunkId};
use ovs_lib::ovsdb::{Batch, BridgeRow, Replica, RowId, Vif};
use tracing::{info, warn};

use super::Host;
use super::binding::{Dead, is_bound_to};
use super::port::Told;
use crate::backoff::Backoff;
use crate::switch::trunk::{self, Member, Wanted};

/// The plugger makes a trunk's bridge and then adds its VIF, so an empty one may not be abandoned.
const EMPTY_BRIDGE_GRACE: Duration = Duration::from_secs(60);
const SUBPORT_OWNER: &str = "trunk:subport";

#[derive(Debug)]
pub(crate) enum TrunkCall {
    Fetch,
    /// One at a time, since the server gives up on the rest of a call when one cannot be bound.
    Bind(SubPort),
    SetStatus(TrunkId, TrunkStatus),
}

#[derive(Debug)]
pub(crate) enum TrunkReply {
    /// The trunk, unless the port is no trunk's parent.
    Fetched(Option<Trunk>),
    /// A subport, and whether the server could bind it.
    Bound(PortId, bool),
    StatusSet(TrunkStatus),
}

#[derive(Debug, Default)]
pub(super) struct Trunks {
    by_parent: BTreeMap<PortId, LocalTrunk>,
    /// Trunk bridges that have no VIF, and when each is to be deleted.
    empty: BTreeMap<RowId<BridgeRow>, Instant>,
    is_changed: bool,
}

#[derive(Debug)]
struct LocalTrunk {
    vif: Vif,
    bridge: String,
    record: Lookup<Trunk>,
    is_current: bool,
    /// One call at a time keeps a fetched status from being older than one that we set.
    is_calling: bool,
    retry: Backoff,
    /// The subports that the server has been asked to bind since the parent was last headed
    /// elsewhere, and whether it could.
    bound: BTreeMap<PortId, bool>,
    destination: Option<String>,
}

impl Trunks {
    /// Takes in the trunk bridges. Returns the parents whose VIF has been replaced.
    fn observe(&mut self, replica: &Replica, now: Instant) -> Vec<PortId> {
        let was_empty = std::mem::take(&mut self.empty);
        let mut plugged = Vec::new();
        for bridge in trunk::bridges(replica) {
            plugged.extend(trunk::parent(replica, bridge).map(|parent| (parent, &bridge.name)));
            if trunk::is_empty(replica, bridge) {
                let deadline = was_empty.get(&bridge.id).copied();
                self.empty.insert(bridge.id, deadline.unwrap_or(now + EMPTY_BRIDGE_GRACE));
            }
        }
        // Of two VIFs that name one parent, the better comes last and so counts.
        plugged.sort_by_key(|((_, vif), _)| vif.precedence());
        let plugged: BTreeMap<_, _> =
            plugged.into_iter().map(|((id, vif), bridge)| (id, (vif, bridge))).collect();

        let mut before = std::mem::take(&mut self.by_parent);
        let mut replugged = Vec::new();
        for (id, (vif, bridge)) in plugged {
            let local = match before.remove(&id) {
                Some(known) if known.vif.interface == vif.interface => LocalTrunk { vif, ..known },
                known => {
                    replugged.extend(known.map(|_| id));
                    LocalTrunk::new(vif, bridge)
                }
            };
            self.by_parent.insert(id, local);
        }
        replugged
    }

    /// The instance's own VIF, if this port is a trunk's parent.
    pub(super) fn instance_vif(&self, port: PortId) -> Option<&Vif> {
        self.by_parent.get(&port).map(|local| &local.vif)
    }

    /// A push says only that some subport came or went. The trunk is fetched again, whole.
    pub(super) fn notice(&mut self, push: &Push) {
        let id = match push {
            Push::Updated(Resource::SubPort(subport)) => subport.trunk_id,
            Push::Deleted(ResourceId::SubPort(id, _))
            | Push::Unreadable(ResourceId::SubPort(id, _)) => *id,
            _ => return,
        };
        let name = trunk::bridge_name(id);
        self.by_parent
            .values_mut()
            .filter(|local| local.bridge == name)
            .for_each(|local| local.is_current = false);
    }

    pub(super) fn invalidate(&mut self) {
        for local in self.by_parent.values_mut() {
            local.is_current = false;
            local.retry.reset();
        }
    }

    /// The parents and subports, whose records are needed before they have a VIF.
    fn ports(&self) -> impl Iterator<Item = PortId> {
        let subports =
            self.by_parent.values().flat_map(LocalTrunk::subports).map(|subport| subport.port_id);
        self.by_parent.keys().copied().chain(subports)
    }

    /// Whether the switch may need an edit, given the ports whose records have changed.
    pub(super) fn take_changed(&mut self, ports: &BTreeSet<PortId>, now: Instant) -> bool {
        std::mem::take(&mut self.is_changed)
            || self.empty.values().any(|&deadline| deadline <= now)
            || self.ports().any(|id| ports.contains(&id))
    }

    pub(super) fn deadlines(&self, now: Instant) -> impl Iterator<Item = Instant> {
        self.empty
            .values()
            .copied()
            .chain(self.by_parent.values().filter_map(move |local| local.retry.pending(now)))
    }

    /// Ends a call. One that failed has no reply.
    pub(super) fn finish(&mut self, parent: PortId, reply: Option<TrunkReply>, now: Instant) {
        let Some(local) = self.by_parent.get_mut(&parent) else { return };
        local.is_calling = false;
        let Some(reply) = reply else {
            local.is_current = false;
            return local.retry.failed(now);
        };
        self.is_changed = true;
        match reply {
            TrunkReply::Fetched(record) => {
                local.record = record.map_or(Lookup::Absent, Lookup::Found);
                let present: BTreeSet<_> = local.subports().iter().map(|sub| sub.port_id).collect();
                local.bound.retain(|port, _| present.contains(port));
            }
            TrunkReply::Bound(subport, is_bound) => {
                if !is_bound {
                    warn!("the server cannot bind subport {subport} to this host");
                }
                local.bound.insert(subport, is_bound);
                // Binding changes the trunk's status.
                local.is_current = false;
                local.retry.reset();
            }
            TrunkReply::StatusSet(status) => {
                if let Lookup::Found(record) = &mut local.record {
                    info!("trunk {} is {status:?}", record.id);
                    record.status = status;
                }
                local.retry.reset();
            }
        }
    }
}

impl LocalTrunk {
    fn new(vif: Vif, bridge: &str) -> Self {
        Self {
            vif,
            bridge: bridge.into(),
            record: Lookup::Unknown,
            is_current: false,
            is_calling: false,
            retry: Backoff::default(),
            bound: BTreeMap::new(),
            destination: None,
        }
    }

    fn subports(&self) -> &[SubPort] {
        match &self.record {
            Lookup::Found(record) => &record.sub_ports,
            _ => &[],
        }
    }
}

impl Host {
    /// Takes in the trunk bridges. Returns the ports whose records they need.
    pub(super) fn observe_trunks(&mut self, replica: &Replica, now: Instant) -> Vec<PortId> {
        let Some(trunks) = &mut self.trunks else { return Vec::new() };
        // The parent's patch stayed as it was, but Nova waits to hear of each plug.
        for id in trunks.observe(replica, now) {
            if let Some(port) = self.ports.get_mut(&id) {
                port.told = Told::Down { revision: None };
                self.unsettled.insert(id);
                self.dirty.insert(id);
                self.status.down(id);
            }
        }
        trunks.ports().collect()
    }

    /// Adds the edits that give each trunk its patch ports, and remove those of any other.
    pub(crate) fn plan_trunks(&self, batch: &mut Batch, replica: &Replica, now: Instant) {
        let Some(trunks) = &self.trunks else { return };
        let wanted = trunks.by_parent.iter().map(|(&parent, local)| {
            let mac = |id| self.cache.port(id).found().map(|record| record.mac);
            let member = |subport: &SubPort| Member {
                port: subport.port_id,
                mac: mac(subport.port_id),
                tag: subport
                    .segmentation_id
                    .0
                    .try_into()
                    .ok()
                    .and_then(LocalVlan::new)
                    .map(LocalVlan::get),
            };
            let wanted = match &local.record {
                Lookup::Unknown => Wanted::Unchanged,
                Lookup::Found(record) => {
                    let parent =
                        Member { port: parent, mac: local.vif.mac.or(mac(parent)), tag: Some(0) };
                    Wanted::Trunk {
                        id: record.id,
                        parent,
                        subports: record.sub_ports.iter().map(member).collect(),
                    }
                }
                Lookup::Absent => Wanted::Nothing,
            };
            (&local.vif, wanted)
        });
        trunk::plan(batch, replica, &self.layout, wanted);
        for (&bridge, _) in trunks.empty.iter().filter(|(_, deadline)| **deadline <= now) {
            batch.delete_bridge(bridge);
        }
    }

    /// The next call for each trunk that needs one.
    pub(super) fn start_trunk_calls(&mut self, now: Instant) -> Vec<(PortId, TrunkCall)> {
        let Some(mut trunks) = self.trunks.take() else {
            return Vec::new();
        };
        let idle = trunks
            .by_parent
            .iter_mut()
            .filter(|(_, local)| !local.is_calling && local.retry.is_ready(now));
        let calls = idle.filter_map(|(&parent, local)| {
            let call = self.next_trunk_call(parent, local)?;
            local.is_calling = true;
            Some((parent, call))
        });
        let calls = calls.collect();
        self.trunks = Some(trunks);
        calls
    }

    fn next_trunk_call(&self, parent: PortId, local: &mut LocalTrunk) -> Option<TrunkCall> {
        // The server binds subports to wherever the parent is, or is migrating to. It also resets
        // the status when the parent is unbound, and sends no word of that.
        let binding = self.cache.port(parent).found().and_then(Port::active_binding);
        let destination = binding.map(|it| it.migrating_to.as_ref().unwrap_or(&it.host));
        if local.destination.as_ref() != destination {
            (local.destination, local.is_current) = (destination.cloned(), false);
            local.bound.clear();
        }
        if !std::mem::replace(&mut local.is_current, true) {
            return Some(TrunkCall::Fetch);
        }
        let Lookup::Found(record) = &local.record else { return None };
        if destination != Some(&self.name) {
            return None;
        }
        let set_status =
            |status| (record.status != status).then_some(TrunkCall::SetStatus(record.id, status));

        let mut status = TrunkStatus::Active;
        let mut is_pending = false;
        for subport in &record.sub_ports {
            let port = self.cache.port(subport.port_id).found()?;
            let is_here = is_bound_to(port, &self.name) && port.device_owner == SUBPORT_OWNER;
            let health = match local.bound.get(&port.id) {
                _ if is_here => self.is_as_wanted(port.id),
                None => return Some(TrunkCall::Bind(subport.clone())),
                // The push of its binding is on its way.
                Some(true) => None,
                Some(false) => Some(false),
            };
            is_pending |= health.is_none();
            if health == Some(false) {
                status = TrunkStatus::Degraded;
            }
        }
        match self.is_as_wanted(parent)? {
            false => set_status(TrunkStatus::Error),
            true if is_pending => None,
            true => set_status(status),
        }
    }

    /// Whether a member works or is meant not to, once that is known.
    fn is_as_wanted(&self, member: PortId) -> Option<bool> {
        let port = self.ports.get(&member)?;
        match &port.state {
            Ok(_) => port.is_open.then_some(true),
            Err(Dead::Waiting) => None,
            Err(dead) => Some(*dead == Dead::AdminDown),
        }
    }
}
