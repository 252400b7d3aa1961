//! Trunks: what the server says of each, and what it has yet to be told.
//!
//! A trunk's VIF is plugged into a bridge of its own, which sorts its frames by tag onto patch ports.
//! On the integration bridge those are ordinary VIFs, so wiring and filtering know nothing of trunks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use agent_rpc::cache::Lookup;
use agent_rpc::resources::{Push, Resource, ResourceId, SubPort, Trunk, TrunkStatus};
use neutron_types::{LocalVlan, PortId, TrunkId};
use ovs_lib::ovsdb::{Batch, BridgeRow, Replica, RowId, Vif};
use tracing::{info, warn};

use super::Host;
use super::binding::{Dead, is_bound_to};
use crate::backoff::Backoff;
use crate::switch::trunk::{self, Member, Wanted};

/// The plugger makes a trunk's bridge and then adds its VIF, so an empty one may not be abandoned.
const EMPTY_BRIDGE_GRACE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) enum TrunkCall {
    Fetch,
    Bind(Vec<SubPort>),
    SetStatus(TrunkId, TrunkStatus),
}

#[derive(Debug, Default)]
pub(super) struct Trunks {
    /// Whether subports could be filtered. iptables sees only the parent's device.
    can_filter: bool,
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
    /// The subports that the server has been asked to bind, since the parent was last headed elsewhere.
    bound: BTreeSet<PortId>,
    destination: Option<String>,
}

impl Trunks {
    pub(super) fn new(can_filter: bool) -> Self {
        Self {
            can_filter,
            ..Self::default()
        }
    }

    pub(super) fn observe(&mut self, replica: &Replica, now: Instant) {
        let (mut before, was_empty) = (
            std::mem::take(&mut self.by_parent),
            std::mem::take(&mut self.empty),
        );
        for bridge in trunk::bridges(replica) {
            let Some((id, vif)) = trunk::parent(replica, bridge) else {
                self.empty.insert(
                    bridge.id,
                    was_empty
                        .get(&bridge.id)
                        .copied()
                        .unwrap_or(now + EMPTY_BRIDGE_GRACE),
                );
                continue;
            };
            let local = match before.remove(&id) {
                Some(known) if known.vif.interface == vif.interface => LocalTrunk { vif, ..known },
                _ => {
                    if !self.can_filter {
                        warn!(
                            "the trunk of port {id} stays dead: iptables_hybrid cannot filter trunks"
                        );
                    }
                    LocalTrunk::new(vif, &bridge.name)
                }
            };
            self.by_parent.insert(id, local);
        }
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
    pub(super) fn ports(&self) -> impl Iterator<Item = PortId> {
        let subports = self
            .by_parent
            .values()
            .flat_map(LocalTrunk::subports)
            .map(|subport| subport.port_id);
        self.by_parent.keys().copied().chain(subports)
    }

    /// Whether the switch may need an edit, given the ports whose records have changed.
    pub(super) fn take_changed(&mut self, ports: &BTreeSet<PortId>, now: Instant) -> bool {
        std::mem::take(&mut self.is_changed)
            || self.empty.values().any(|&deadline| deadline <= now)
            || self.ports().any(|id| ports.contains(&id))
    }

    pub(super) fn deadlines(&self, now: Instant) -> impl Iterator<Item = Instant> {
        self.empty.values().copied().chain(
            self.by_parent
                .values()
                .filter_map(move |local| local.retry.pending(now)),
        )
    }

    /// Ends a call. A fetch that succeeded has a trunk, unless the port is no trunk's parent.
    pub(super) fn finish(
        &mut self,
        parent: PortId,
        call: TrunkCall,
        answer: Result<Option<Trunk>, ()>,
        now: Instant,
    ) {
        let Some(local) = self.by_parent.get_mut(&parent) else {
            return;
        };
        local.is_calling = false;
        let Ok(fetched) = answer else {
            local.is_current = false;
            return local.retry.failed(now);
        };
        self.is_changed = true;
        match call {
            TrunkCall::Fetch => local.record = fetched.map_or(Lookup::Absent, Lookup::Found),
            // Binding changes the trunk's status, and so may have anything else meanwhile.
            TrunkCall::Bind(subports) => {
                local
                    .bound
                    .extend(subports.iter().map(|subport| subport.port_id));
                local.is_current = false;
                local.retry.reset();
            }
            TrunkCall::SetStatus(id, status) => {
                info!("trunk {id} is {status:?}");
                if let Lookup::Found(record) = &mut local.record {
                    record.status = status;
                }
                local.retry.reset();
            }
        }
        let present: BTreeSet<_> = local
            .subports()
            .iter()
            .map(|subport| subport.port_id)
            .collect();
        local.bound.retain(|port| present.contains(port));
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
            bound: BTreeSet::new(),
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
                Lookup::Found(record) if trunks.can_filter => {
                    let parent = Member {
                        port: parent,
                        mac: local.vif.mac.or(mac(parent)),
                        tag: Some(0),
                    };
                    Wanted::Trunk {
                        id: record.id,
                        parent,
                        subports: record.sub_ports.iter().map(member).collect(),
                    }
                }
                _ => Wanted::Nothing,
            };
            (&local.vif, wanted)
        });
        trunk::plan(batch, replica, &self.layout, wanted);
        for (&bridge, _) in trunks
            .empty
            .iter()
            .filter(|(_, deadline)| **deadline <= now)
        {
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
            let call = self.next_trunk_call(parent, local, trunks.can_filter)?;
            local.is_calling = true;
            Some((parent, call))
        });
        let calls = calls.collect();
        self.trunks = Some(trunks);
        calls
    }

    fn next_trunk_call(
        &self,
        parent: PortId,
        local: &mut LocalTrunk,
        can_filter: bool,
    ) -> Option<TrunkCall> {
        if !std::mem::replace(&mut local.is_current, true) {
            return Some(TrunkCall::Fetch);
        }
        let Lookup::Found(record) = &local.record else {
            return None;
        };
        let set_status =
            |status| (record.status != status).then_some(TrunkCall::SetStatus(record.id, status));
        if !can_filter {
            return set_status(TrunkStatus::Error);
        }

        // The server binds subports to wherever the parent is, or is migrating to.
        let binding = self.cache.port(parent).found()?.active_binding()?;
        let destination = binding.migrating_to.as_ref().unwrap_or(&binding.host);
        if local.destination.as_ref() != Some(destination) {
            local.destination = Some(destination.clone());
            local.bound.clear();
        }
        if *destination != self.name {
            return None;
        }
        let mut unbound = Vec::new();
        for subport in record
            .sub_ports
            .iter()
            .filter(|subport| !local.bound.contains(&subport.port_id))
        {
            if !is_bound_to(self.cache.port(subport.port_id).found()?, &self.name) {
                unbound.push(subport.clone());
            }
        }
        if !unbound.is_empty() {
            return Some(TrunkCall::Bind(unbound));
        }

        let mut status = TrunkStatus::Active;
        for id in record
            .sub_ports
            .iter()
            .map(|subport| subport.port_id)
            .chain([parent])
        {
            let port = self.ports.get(&id)?;
            match &port.state {
                Ok(_) if port.is_open => {}
                Ok(_) | Err(Dead::Waiting) => return None,
                Err(Dead::AdminDown) => {}
                Err(_) if id == parent => status = TrunkStatus::Error,
                Err(_) => status = TrunkStatus::Degraded,
            }
        }
        set_status(status)
    }
}
