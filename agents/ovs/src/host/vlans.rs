//! The local VLANs, with their changes made known to the tracker.

use std::collections::BTreeSet;

use agent_pipeline::Subject;
use neutron_types::{LocalVlan, PortId};
use vlan_manager::{Error, Segment, TunnelPort, VlanManager};

use super::input::{Input, Inputs};
use super::tracker::{Source, Tracker};

#[derive(Debug)]
pub(super) struct Vlans {
    /// Adoption restores tags in it directly. They count as in use once a port is attached.
    pub(super) manager: VlanManager,
    /// Newly allocated VLANs. Their connections and learned flows are deleted before any port joins
    /// them, because a crash, or Neutron's agent, frees a VLAN without doing so.
    pub(super) fresh: Input<BTreeSet<LocalVlan>>,
    segments: Inputs<LocalVlan, Segment>,
    /// Which ports each VLAN has, and whether one without any is free.
    members: Source,
    tracker: Tracker,
}

impl Vlans {
    pub(super) fn new(tracker: &Tracker) -> Self {
        Self {
            manager: VlanManager::new(),
            fresh: Input::new(tracker.source("new VLANs"), BTreeSet::new()),
            segments: Inputs::new(tracker.source("segments")),
            members: tracker.source("segments' ports"),
            tracker: tracker.clone(),
        }
    }

    pub(super) fn segment(&self, vlan: LocalVlan) -> Option<&Segment> {
        self.segments.get(vlan)
    }

    pub(super) fn ports_on(&self, vlan: LocalVlan) -> impl Iterator<Item = PortId> {
        self.members.read(vlan);
        self.manager.by_vlan(vlan).into_iter().flat_map(|mapping| &mapping.vif_ports).copied()
    }

    /// Puts a port on a segment's VLAN. If `keeps_vlan`, the port's present VLAN follows it to the
    /// new segmentation id, unless that id already has one.
    pub(super) fn attach(
        &mut self,
        port: PortId,
        segment: &Segment,
        keeps_vlan: bool,
    ) -> Result<LocalVlan, Error> {
        let before = self.manager.by_port(port).map(|old| (old.vlan, old.segment.key()));
        if let Some((_, key)) = before.filter(|_| keeps_vlan) {
            let _ = self.manager.change_segmentation_id(key, segment.segmentation_id);
        }
        // Any other port's move may end the failure.
        let attached =
            self.manager.attach(port, segment).inspect_err(|_| self.members.read_all())?;
        if attached.is_new {
            self.fresh.update(|fresh| _ = fresh.insert(attached.vlan));
        }
        let before = before.map(|(vlan, _)| vlan);
        for vlan in before.into_iter().chain([attached.vlan]) {
            self.publish(vlan, before != Some(attached.vlan));
        }
        Ok(attached.vlan)
    }

    pub(super) fn detach(&mut self, port: PortId) {
        if let Some(vlan) = self.manager.by_port(port).map(|mapping| mapping.vlan) {
            self.manager.detach(port);
            self.publish(vlan, true);
        }
    }

    pub(super) fn confirm_purged(&mut self, vlan: LocalVlan) {
        self.manager.confirm_purged(vlan);
        self.members.changed(vlan);
    }

    pub(super) fn set_tunnel_ports(&mut self, vlan: LocalVlan, ports: BTreeSet<TunnelPort>) {
        let key = self.manager.by_vlan(vlan).map(|mapping| mapping.segment.key());
        if let Some(held) = key.and_then(|key| self.manager.tunnel_ports_mut(key)) {
            *held = ports;
        }
    }

    fn publish(&mut self, vlan: LocalVlan, has_other_ports: bool) {
        let segment = self.manager.by_vlan(vlan).map(|mapping| mapping.segment.clone());
        if segment.is_some() != self.segments.set(vlan, segment).is_some() {
            self.tracker.schedule_all(Subject::Segment(vlan));
        }
        if has_other_ports {
            self.members.changed(vlan);
        }
    }
}

#[cfg(test)]
impl super::Host {
    /// Gives every free VLAN to a port that the simulation does not have.
    pub(crate) fn exhaust_vlans(&mut self) {
        let manager = &mut self.view.vlans.manager;
        for id in (1..=manager.available()).map(|n| (n as u128) << 32) {
            let network = neutron_types::NetworkId::from_u128(id);
            let segment = Segment::new(network, neutron_types::NetworkType::Local, None, None);
            manager.attach(PortId::from_u128(id), &segment).unwrap();
        }
    }
}
