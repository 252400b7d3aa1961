//! The VIFs on the switch: which have come and gone, and the columns that each should have.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::{Batch, BridgeRow, Replica, RowId, Vif, Vlan};
use ovs_polling::{PortTracker, Scan};
use tracing::info;
use vlan_manager::LocalVlanMapping;

use super::Host;
use super::bystanders::foreign_ports;
use super::port::{LocalPort, Told, access_vlan};
use crate::config::BridgeId;
use crate::switch::{ancillary_bridges, bridge_row, shaping};

/// The keys of a Port's `other_config` from which either agent restores its local VLANs.
pub(super) const NETWORK_KEY: &str = "net_uuid";
pub(super) const SEGMENTATION_KEY: &str = "segmentation_id";
const STEERING_HINT: &str = "tx-steering";

#[derive(Debug, Default)]
pub(super) struct Vifs {
    tracker: PortTracker,
    integration_bridge: Option<RowId<BridgeRow>>,
    /// What the tracker's scan was made from.
    scanned: Replica,
    /// The ports that have a VIF, even one whose device does not exist yet.
    plugged: BTreeSet<PortId>,
    /// The members of trunks.
    in_trunks: Vec<PortId>,
    /// The ports that the cache follows for us: those two kinds.
    watched: BTreeSet<PortId>,
    /// The VIFs that are ready, but whose id is no port's.
    misnamed: Vec<Vif>,
    /// The ports of the integration bridge that are no VIFs, and the VLAN of each access port.
    pub(super) foreign: Vec<(OfPort, Option<LocalVlan>)>,
    /// The ports whose tagged frames the flows pass, once those have been written.
    pub(super) trunks: Option<BTreeSet<OfPort>>,
    /// The ports whose columns have not been seen to be right since they or the database changed.
    pub(super) unverified: BTreeSet<PortId>,
}

impl Vifs {
    /// Every VIF on the integration bridge.
    pub(super) fn all(&self) -> impl Iterator<Item = &Vif> {
        let scan = self.tracker.scan();
        let vifs = scan.ready.values().chain(scan.not_ready.values()).chain(&scan.duplicates);
        vifs.filter(|vif| self.is_ours(vif))
    }

    /// Those that can never be wired: a second VIF for one port, or one whose id is no port's.
    pub(super) fn strangers(&self) -> impl Iterator<Item = &Vif> {
        self.misnamed.iter().chain(&self.tracker.scan().duplicates).filter(|vif| self.is_ours(vif))
    }

    /// Those that are no port's VIF at present, each with its state and the reason.
    pub(super) fn unwired(&self) -> impl Iterator<Item = (&Vif, &'static str, &'static str)> {
        let why = |vif| {
            if port_id(vif).is_some() {
                "another VIF has its iface-id"
            } else {
                "its iface-id is not a port's id"
            }
        };
        let waiting = self
            .tracker
            .scan()
            .not_ready
            .values()
            .map(|vif| (vif, "waiting", "the switch has no device for it"));
        self.strangers().map(move |vif| (vif, "dead", why(vif))).chain(waiting)
    }

    /// The ports whose VIF has no device.
    pub(super) fn deviceless(&self) -> impl Iterator<Item = (PortId, &Vif)> {
        self.without_device(&self.scanned).filter_map(|vif| Some((port_id(vif)?, vif)))
    }

    /// Whether a port is a trunk's parent or subport, for which the agent itself makes a VIF.
    pub(super) fn is_in_trunk(&self, port: PortId) -> bool {
        self.in_trunks.contains(&port)
    }

    /// Those whose device the switch could not open, as a rule because it does not exist yet.
    fn without_device<'a>(&'a self, replica: &'a Replica) -> impl Iterator<Item = &'a Vif> {
        // One that has neither an OpenFlow port nor an error is about to get one or the other.
        let has_failed =
            |vif: &Vif| replica.interface(vif.interface).is_some_and(|row| row.error.is_some());
        self.tracker
            .scan()
            .not_ready
            .values()
            .filter(move |vif| self.is_ours(vif) && has_failed(vif))
    }

    fn is_ours(&self, vif: &Vif) -> bool {
        Some(vif.bridge) == self.integration_bridge
    }
}

impl Host {
    /// Takes in the switch's VIFs.
    pub(crate) fn observe(&mut self, replica: &Replica, now: Instant) {
        let in_trunks = self.observe_trunks(replica, now);
        if !replica.shares_ports_with(&self.vifs.scanned) {
            self.rescan(replica, now);
        } else if in_trunks == self.vifs.in_trunks {
            return;
        }
        let mut present = self.vifs.plugged.clone();
        present.extend(&in_trunks);
        self.vifs.in_trunks = in_trunks;
        present.difference(&self.vifs.watched).for_each(|&id| self.cache.watch_port(id));
        self.vifs.watched.difference(&present).for_each(|&id| self.cache.unwatch_port(id));
        self.vifs.watched = present;
    }

    fn rescan(&mut self, replica: &Replica, now: Instant) {
        self.vifs.scanned = replica.clone();
        let bridges =
            ancillary_bridges(replica, &self.layout).chain([self.layout.integration_bridge()]);
        let scan = Scan::of(replica, bridges);
        let bridge = bridge_row(replica, &self.layout, BridgeId::INTEGRATION);
        self.vifs.integration_bridge = bridge.map(|row| row.id);
        self.vifs.foreign = bridge.map(|row| foreign_ports(replica, row)).unwrap_or_default();

        self.vifs.misnamed.clear();
        let mut plugged = Vec::new();
        for vif in scan.ready.values().chain(scan.not_ready.values()) {
            match port_id(vif) {
                Some(id) => plugged.push(id),
                None => self.vifs.misnamed.extend(vif.ofport.map(|_| vif.clone())),
            }
        }
        self.vifs.plugged = plugged.into_iter().collect();
        self.vifs.unverified.clone_from(&self.vifs.plugged);
        let diff = self.vifs.tracker.begin(scan);
        // From here on the changes live in the host's state, which a failed pass does not roll back.
        self.vifs.tracker.complete();

        for id in diff.removed.values().filter_map(port_id) {
            self.unplugged(id);
        }
        for vif in diff.changed() {
            match port_id(vif) {
                Some(id) => self.plugged(id, vif, now),
                None if diff.added.contains_key(&vif.id) => {
                    info!("{:?} is dead: its iface-id is not a port's id", vif.name);
                }
                None => {}
            }
        }
        self.tally.added.extend(diff.added.into_keys());
        self.tally.updated.extend(diff.updated.into_keys().chain(diff.re_added.into_keys()));
        self.tally.removed.extend(diff.removed.into_keys());
    }

    fn plugged(&mut self, id: PortId, vif: &Vif, now: Instant) {
        let mut fresh = LocalPort::new(vif.clone(), !self.vifs.is_ours(vif));
        fresh.plugged_at = self.is_synced.then_some(now);
        match self.ports.get_mut(&id) {
            Some(port) if (port.vif.interface, port.vif.bridge) == (vif.interface, vif.bridge) => {
                port.vif = fresh.vif;
            }
            // It keeps its VLAN and its groups, so that its connections survive a reboot's plug.
            Some(port) => {
                let told = Told::Down { revision: None };
                *port = LocalPort { state: port.state.clone(), told, ..fresh };
                self.patience.remove(&id);
                self.status.down(id);
            }
            None => {
                self.ports.insert(id, fresh);
            }
        }
        self.dirty.insert(id);
    }

    fn unplugged(&mut self, id: PortId) {
        self.unwire(id, false);
        self.dirty.remove(&id);
        if let Some(port) = self.ports.remove(&id) {
            info!("port {id} ({}) has left the switch", port.vif.name);
            self.status.down(id);
        }
    }

    /// Before the first sync, the one safe edit: an untagged VIF is a trunk for every local VLAN.
    pub(crate) fn park_untagged(&self, batch: &mut Batch) {
        self.vifs.all().filter(|vif| vif.vlan.tag.is_none()).for_each(|vif| park(batch, vif));
    }

    /// Adds the edits that put each VIF on its local VLAN, or else on the dead one. Returns the
    /// ports that thereby cease to be trunks.
    pub(crate) fn plan_vifs(&mut self, batch: &mut Batch, replica: &Replica) -> BTreeSet<OfPort> {
        // A VIF that kept its tag would be on that VLAN, unfiltered, the moment its device came.
        self.vifs
            .strangers()
            .chain(self.vifs.without_device(replica))
            .for_each(|vif| park(batch, vif));
        let (mut records, mut untrunked) = (BTreeMap::new(), BTreeSet::new());
        let unverified = self.vifs.unverified.iter().filter_map(|id| self.ports.get_key_value(id));
        for (&id, port) in unverified.filter(|(_, port)| !port.is_ancillary) {
            match self.vlans.by_port(id) {
                _ if port.is_evicted => {
                    info!("removing {}: port {id} is now active on another host", port.vif.name);
                    batch.delete_port(port.vif.port);
                }
                Some(mapping) if port.is_protected => {
                    let record = records.entry(mapping.vlan).or_insert_with(|| record(mapping));
                    tag(batch, &port.vif, mapping.vlan, record);
                    let is_trunk =
                        access_vlan(&port.vif).is_none() && !port.vif.vlan.trunks.is_empty();
                    untrunked.extend(port.vif.ofport.filter(|_| is_trunk));
                    let hints = self.cache.port(id).found().map(|record| &record.other_config);
                    steer(
                        batch,
                        replica,
                        &port.vif,
                        hints.and_then(|hints| hints.get(STEERING_HINT)),
                    );
                }
                _ => park(batch, &port.vif),
            }
        }
        if batch.is_empty() {
            self.vifs.unverified.clear();
        }
        untrunked
    }

    /// The OpenFlow ports of every VIF.
    pub(crate) fn vif_ports(&self) -> BTreeSet<OfPort> {
        self.vifs.all().filter_map(|vif| vif.ofport).collect()
    }

    /// Adds the edits that give each VIF its rates, if an extension enforces QoS.
    pub(crate) fn plan_shaping(&self, batch: &mut Batch, replica: &Replica) {
        if self.extensions.enforce_qos() {
            let ports =
                self.ports.iter().filter(|(_, port)| !port.is_ancillary).map(|(&id, port)| {
                    (
                        &port.vif,
                        self.extensions.shaping(id),
                        port.wiring().and_then(|wiring| wiring.path.bridge()),
                    )
                });
            shaping::plan(batch, replica, &self.layout, ports);
        }
    }
}

fn port_id(vif: &Vif) -> Option<PortId> {
    // Ids are compared as text elsewhere, so another spelling must not pass for the same port.
    vif.id.parse().ok().filter(|_| !vif.id.bytes().any(|byte| byte.is_ascii_uppercase()))
}

/// As a trunk for the dead VLAN alone, a VIF can neither send nor receive, even with no flow to stop it.
fn park(batch: &mut Batch, vif: &Vif) {
    let dead = Vlan::trunk_only(LocalVlan::DEAD_TAG);
    if vif.vlan != dead {
        batch.edit(vif.port).vlan(dead);
    }
}

fn tag(batch: &mut Batch, vif: &Vif, vlan: LocalVlan, record: &Record) {
    if access_vlan(vif) != Some(vlan) {
        batch.edit(vif.port).vlan(Vlan::access(vlan.get()));
    }
    if record.iter().any(|(key, value)| vif.other_config.get(key) != value.as_deref()) {
        let absent = record.iter().filter(|(_, value)| value.is_none()).map(|(key, _)| key);
        let present = record.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        batch.edit(vif.port).remove_other_config(absent).other_config(present);
    }
}

/// What a VIF's `other_config` says of its segment.
type Record = [(&'static str, Option<String>); 5];

pub(super) fn record(mapping: &LocalVlanMapping) -> Record {
    let segment = &mapping.segment;
    [
        (NETWORK_KEY, Some(segment.network.to_string())),
        ("network_type", Some(segment.network_type.to_string())),
        // Neutron's agent writes Python's word for no value here.
        ("physical_network", Some(segment.physical_network.as_deref().unwrap_or("None").into())),
        (SEGMENTATION_KEY, segment.segmentation_id.map(|id| id.to_string())),
        ("tag", Some(mapping.vlan.to_string())),
    ]
}

/// The one port hint that the switch understands. Its value is a user's, so only known ones pass.
fn steer(batch: &mut Batch, replica: &Replica, vif: &Vif, hint: Option<&String>) {
    let wanted = hint.map(String::as_str).filter(|mode| ["hash", "thread"].contains(mode));
    if replica
        .interface(vif.interface)
        .is_some_and(|row| row.other_config.get(STEERING_HINT) != wanted)
    {
        let edit = batch.edit(vif.interface).remove_other_config([STEERING_HINT]);
        edit.other_config(wanted.map(|mode| (STEERING_HINT, mode)));
    }
}
