//! The database edits that put each VIF on its local VLAN, or else on the dead one.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use agent_pipeline::Subject;
use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::{Batch, Vif, Vlan};
use tracing::info;

use super::{Dead, PortState, Wiring};
use crate::host::View;
use crate::host::tracker::Step;
use crate::host::vifs::{STEERING_HINT, access_vlan};

/// The keys of a Port's `other_config` from which either agent restores its local VLANs.
pub(crate) const NETWORK_KEY: &str = "net_uuid";
pub(crate) const SEGMENTATION_KEY: &str = "segmentation_id";

/// A change to its database makes the switch go over every port, and its userspace datapath forwards
/// nothing meanwhile. So a port that works without its tag first gets a moment for its first packets,
/// and shares the change with the ports that come meanwhile. The moment grows with that cost.
const DELAY: Duration = Duration::from_millis(25);
const DELAY_PER_PORT: Duration = Duration::from_micros(250);
/// Such a port still needs its tag soon, because a restart and Neutron's agent read it.
const MAX_DELAY: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(crate) struct Tagger {
    /// When the untagged ports get their tags, if any is waiting.
    due: Option<Instant>,
}

impl Tagger {
    pub(crate) fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Adds the edits. Returns the ports that must be muted while they leave the dead VLAN.
    pub(crate) fn tag_ports(&mut self, view: &View, batch: &mut Batch) -> BTreeSet<OfPort> {
        // A VIF that kept its tag would be on that VLAN, unfiltered, the moment its device came.
        let unwired = view.vifs.unusable().iter().chain(view.vifs.without_device());
        unwired.for_each(|vif| park(batch, vif));
        let count = view.vifs.plugs().len().try_into().unwrap_or(u32::MAX);
        let next = view.now() + MAX_DELAY.min(DELAY + DELAY_PER_PORT * count);
        let mut untrunked = BTreeSet::new();
        for id in view.tracker.take_ports(Step::Tag) {
            let task = (Step::Tag, Subject::Port(id));
            if view.vifs.plug(id).is_none() {
                view.tracker.forget(task);
                continue;
            }
            let is_due = || view.has_passed(*self.due.get_or_insert(next));
            untrunked.extend(view.tracker.run(task, || tag_port(view, id, batch, is_due)));
            // The transaction may fail, or its work be undone before the next scan.
            if !batch.is_empty() {
                view.tracker.defer(task);
            }
        }
        self.due.take_if(|due| *due <= view.now());
        untrunked
    }
}

fn tag_port(
    view: &View,
    id: PortId,
    batch: &mut Batch,
    mut is_due: impl FnMut() -> bool,
) -> Option<OfPort> {
    let vif = view.vif(id)?;
    match view.state(id)? {
        PortState::Dead(Dead::Evicted) => {
            info!("removing {}: port {id} is now active on another host", vif.name);
            batch.delete_port(vif.port);
        }
        // The switch floods a foreign port's frames itself, and so to any VIF that has no tag.
        PortState::Untagged(_) if !view.has_foreign_ports() && !is_due() => {}
        PortState::Filtered(wiring) | PortState::Untagged(wiring) | PortState::Open(wiring) => {
            tag(batch, vif, wiring);
            steer(view, id, vif, batch);
            let is_trunk = access_vlan(&vif.vlan).is_none() && !vif.vlan.trunks.is_empty();
            // Only the switch's own forwarding reads a trunk's VLANs.
            return vif.ofport.filter(|_| is_trunk && !view.flows_switch_everything);
        }
        _ => park(batch, vif),
    }
    None
}

/// As a trunk for the dead VLAN alone, a VIF can neither send nor receive, even with no flow to stop it.
pub(crate) fn park(batch: &mut Batch, vif: &Vif) {
    let dead = Vlan::trunk_only(LocalVlan::DEAD_TAG);
    if vif.vlan != dead {
        batch.edit(vif.port).vlan(dead);
    }
}

fn tag(batch: &mut Batch, vif: &Vif, Wiring { vlan, segment, .. }: &Wiring) {
    if access_vlan(&vif.vlan) != Some(*vlan) {
        batch.edit(vif.port).vlan(Vlan::access(vlan.get()));
    }
    let record = [
        (NETWORK_KEY, Some(segment.network.to_string())),
        ("network_type", Some(segment.network_type.to_string())),
        // Neutron's agent writes Python's word for no value here.
        ("physical_network", Some(segment.physical_network.as_deref().unwrap_or("None").into())),
        (SEGMENTATION_KEY, segment.segmentation_id.map(|id| id.to_string())),
        ("tag", Some(vlan.to_string())),
    ];
    if record.iter().any(|(key, value)| vif.other_config.get(key) != value.as_deref()) {
        let absent = record.iter().filter(|(_, value)| value.is_none()).map(|(key, _)| key);
        let present = record.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        batch.edit(vif.port).remove_other_config(absent).other_config(present);
    }
}

/// The hint's value is a user's, so only known ones pass.
fn steer(view: &View, id: PortId, vif: &Vif, batch: &mut Batch) {
    let hint = view.record(id).found().and_then(|record| record.other_config.get(STEERING_HINT));
    let wanted = hint.map(String::as_str).filter(|mode| ["hash", "thread"].contains(mode));
    if view.vifs.steering(id) != wanted {
        let edit = batch.edit(vif.interface).remove_other_config([STEERING_HINT]);
        edit.other_config(wanted.map(|mode| (STEERING_HINT, mode)));
    }
}
