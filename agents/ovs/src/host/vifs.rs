//! The VIFs on the switch, and which have come and gone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use agent_pipeline::Subject;
use net_support::Gather;
use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::{BridgeRow, Replica, RowId, Vif, Vlan, VlanMode};
use ovs_polling::{PortDiff, PortTracker, Scan};
use tracing::info;

use super::foreign;
use super::input::{Input, Inputs};
use super::tracker::Tracker;
use crate::config::{BridgeId, Layout};
use crate::database::{ancillary_bridges, bridge_row};

/// The key of an Interface's `other_config` for the one port hint that the switch understands.
pub(super) const STEERING_HINT: &str = "tx-steering";

/// A port's VIF, once the switch has opened it.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Plug {
    pub(super) vif: Vif,
    /// Whether it is on a bridge that something else switches.
    pub(super) is_ancillary: bool,
}

#[derive(Debug)]
pub(super) struct Vifs {
    tracker: Tracker,
    scans: PortTracker,
    /// What the latest scan was made from.
    scanned: Replica,
    integration_bridge: Option<RowId<BridgeRow>>,
    plugs: Inputs<PortId, Plug>,
    steering: Inputs<PortId, String>,
    /// A second VIF for one port, or one whose id is no port's.
    unusable: Input<Vec<Vif>>,
    /// The ports of the integration bridge that are no VIFs, and the VLAN of each access port.
    foreign: Input<Vec<(OfPort, Option<LocalVlan>)>>,
    /// The trunks among them, each with its list of VLANs. An empty list stands for all.
    trunks: Input<Vec<(OfPort, BTreeSet<u16>)>>,
    /// Whether a bond can be one of them.
    has_bonds: bool,
    /// The ports whose VIF was removed or replaced. The scans repeat them until they are taken.
    unplugged: Vec<PortId>,
    /// When each VIF was first seen, until it forwards. One that was there at the start has no entry.
    pub(super) first_seen: BTreeMap<PortId, Instant>,
}

impl Vifs {
    pub(super) fn new(tracker: &Tracker, has_bonds: bool) -> Self {
        Self {
            tracker: tracker.clone(),
            scans: PortTracker::new(),
            scanned: Replica::default(),
            integration_bridge: None,
            plugs: Inputs::new(tracker.source("VIFs")),
            steering: Inputs::new(tracker.source("steering hints")),
            unusable: Input::new(tracker.source("unusable VIFs"), Vec::new()),
            foreign: Input::new(tracker.source("foreign ports"), Vec::new()),
            trunks: Input::new(tracker.source("foreign trunks"), Vec::new()),
            has_bonds,
            unplugged: Vec::new(),
            first_seen: BTreeMap::new(),
        }
    }

    /// Takes in the switch's VIFs, and returns what changed unless no port did. New ones are timed
    /// from `seen_at`, if that is given.
    pub(super) fn scan(
        &mut self,
        replica: &Replica,
        layout: &Layout,
        seen_at: Option<Instant>,
    ) -> Option<PortDiff> {
        if replica.shares_ports_with(&self.scanned) {
            return None;
        }
        self.scanned = replica.clone();
        let bridge = bridge_row(replica, layout, BridgeId::INTEGRATION);
        self.integration_bridge = bridge.map(|row| row.id);
        let ports = bridge.map(|row| foreign::ports(replica, row, self.has_bonds));
        self.foreign.set(ports.unwrap_or_default());
        self.trunks.set(bridge.map(|row| foreign::trunks(replica, row)).unwrap_or_default());
        let bridges = ancillary_bridges(replica, layout).chain([layout.integration_bridge()]);
        let diff = self.scans.begin(Scan::of(replica, bridges));

        for id in diff.removed.values().filter_map(port_id) {
            self.first_seen.remove(&id);
            if let Some(Plug { vif, .. }) = self.plugs.set(id, None) {
                info!("port {id} ({}) has left the switch", vif.name);
                self.tracker.schedule_all(Subject::Port(id));
            }
        }
        for vif in diff.changed() {
            let is_new = !diff.updated.contains_key(&vif.id);
            let Some(id) = port_id(vif) else {
                is_new.then(|| info!("{:?} is dead: its iface-id is not a port's id", vif.name));
                continue;
            };
            if let Some(time) = seen_at.filter(|_| is_new) {
                self.first_seen.entry(id).or_insert(time);
            }
            let plug = Plug { vif: vif.clone(), is_ancillary: !self.is_ours(vif) };
            if self.plugs.set(id, Some(plug)).is_none() {
                self.tracker.schedule_all(Subject::Port(id));
            }
        }
        let replaced = diff.re_added.values().map(|change| &change.new);
        self.unplugged = diff.removed.values().chain(replaced).filter_map(port_id).collect();
        self.scans
            .complete_except(|id| diff.removed.contains_key(id) || diff.re_added.contains_key(id));

        let scan = self.scans.scan();
        let misnamed = scan.ready.values().filter(|vif| port_id(vif).is_none());
        let unusable = misnamed.chain(&scan.duplicates).filter(|vif| self.is_ours(vif));
        self.unusable.set(unusable.cloned().collect());
        let hint = |(&id, plug): (&PortId, &Plug)| {
            let interface = replica.interface(plug.vif.interface)?;
            Some((id, interface.other_config.get(STEERING_HINT)?.to_owned()))
        };
        self.steering.set_all(self.plugs.all().iter().filter_map(hint).gather());
        Some(diff)
    }

    /// The ports whose VIF has gone, or been replaced, since the last call.
    pub(super) fn take_unplugged(&mut self) -> Vec<PortId> {
        self.scans.complete();
        std::mem::take(&mut self.unplugged)
    }

    pub(super) fn plug(&self, port: PortId) -> Option<&Plug> {
        self.plugs.get(port)
    }

    pub(super) fn plugs(&self) -> &BTreeMap<PortId, Plug> {
        self.plugs.all()
    }

    pub(super) fn steering(&self, port: PortId) -> Option<&str> {
        self.steering.get(port).map(String::as_str)
    }

    pub(super) fn unusable(&self) -> &[Vif] {
        self.unusable.get()
    }

    pub(super) fn foreign(&self) -> &[(OfPort, Option<LocalVlan>)] {
        self.foreign.get()
    }

    pub(super) fn trunks(&self) -> &[(OfPort, BTreeSet<u16>)] {
        self.trunks.get()
    }

    /// The ports that have a VIF, even one whose device does not exist yet.
    pub(super) fn ports(&self) -> BTreeSet<PortId> {
        let waiting = self.scans.scan().not_ready.values().filter_map(port_id);
        self.plugs().keys().copied().chain(waiting).gather()
    }

    /// Every VIF on the integration bridge.
    pub(super) fn all(&self) -> impl Iterator<Item = &Vif> {
        let scan = self.scans.scan();
        let vifs = scan.ready.values().chain(scan.not_ready.values()).chain(&scan.duplicates);
        vifs.filter(|vif| self.is_ours(vif))
    }

    /// The VIFs that are no port's at present, each with its state and the reason.
    pub(super) fn unwired(&self) -> impl Iterator<Item = (&Vif, &'static str, &'static str)> {
        let why = |vif| match port_id(vif) {
            Some(_) => "another VIF has its iface-id",
            None => "its iface-id is not a port's id",
        };
        let waiting = self.scans.scan().not_ready.values();
        let waiting = waiting.map(|vif| (vif, "waiting", "the switch has no device for it"));
        self.unusable().iter().map(move |vif| (vif, "dead", why(vif))).chain(waiting)
    }

    /// The VIFs whose device the switch could not open, as a rule because it does not exist yet.
    pub(super) fn without_device(&self) -> impl Iterator<Item = &Vif> {
        // One that has neither an OpenFlow port nor an error is about to get one or the other.
        let has_failed =
            |vif: &Vif| self.scanned.interface(vif.interface).is_some_and(|it| it.error.is_some());
        self.scans.scan().not_ready.values().filter(move |vif| self.is_ours(vif) && has_failed(vif))
    }

    fn is_ours(&self, vif: &Vif) -> bool {
        Some(vif.bridge) == self.integration_bridge
    }
}

pub(super) fn port_id(vif: &Vif) -> Option<PortId> {
    // Ids are compared as text elsewhere, so another spelling must not pass for the same port.
    vif.id.parse().ok().filter(|_| !vif.id.bytes().any(|byte| byte.is_ascii_uppercase()))
}

/// The local VLAN that a port with these columns is an access port of.
pub(super) fn access_vlan(port: &Vlan) -> Option<LocalVlan> {
    let is_access = matches!(port.mode, None | Some(VlanMode::Access));
    LocalVlan::new(port.tag.filter(|_| is_access)?)
}
