//! The host's state, and every decision that follows from it. Pure: it does no I/O, and is told the time.
//!
//! The server and the switch feed the [`View`]. Each step of a round reads the view and writes a
//! part of what is desired: flows, database edits or reports. The [tracker] records those reads, so
//! a step redoes only what a change concerns. The [reconciler](crate::reconciler) orders the steps.

mod adoption;
mod comparison;
mod features;
mod firewall;
mod foreign;
mod input;
mod inspect;
mod port;
mod recompute;
mod reports;
mod requests;
mod resync;
mod saved;
mod switching;
mod tracker;
mod view;
mod vifs;
mod vlans;
mod world;

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use agent_pipeline::firewall::{Changes, Policy};
use agent_pipeline::{Ledger, Subject};
use net_support::Gather;
use neutron_types::{LocalVlan, NetworkId, PortId};
use ovs_lib::Culprit;
use ovs_lib::flow::OfPort;
use ovs_lib::openflow::PacketIn;
use ovs_lib::ovsdb::{Batch, Replica};
use tracing::warn;

pub(crate) use self::adoption::Installed;
use self::adoption::PullFailures;
pub(crate) use self::comparison::Missed;
use self::features::Features;
use self::firewall::Firewall;
pub(crate) use self::firewall::{DatapathState, Zones, address_pair, raw_rule};
pub use self::input::Input;
use self::input::Inputs;
pub(crate) use self::port::{
    Dead, Path, PortState, Protection, Wiring, filtered_port, has_linux_bridge, is_bound_to,
};
use self::port::{Placer, Tagger};
pub(crate) use self::reports::Status;
use self::reports::{Absentees, Reports};
pub(crate) use self::requests::{Answer, Request};
use self::resync::Resync;
use self::saved::Restoration;
pub(crate) use self::saved::SavedState;
use self::switching::Switching;
pub(crate) use self::switching::Unlearning;
use self::tracker::{Step, Tracker};
pub use self::view::View;
use self::vifs::{access_vlan, port_id};
use crate::config::{BridgeId, PerBridge, Settings};
use crate::database::{Peer, Topology, shaping};
use crate::extension::{Attachment, PacketOut};

pub(crate) struct Host {
    view: View,
    protections: Inputs<PortId, Protection>,
    datapath: DatapathState,

    placer: Placer,
    tagger: Tagger,
    firewall: Firewall,
    switching: Switching,
    features: Features,
    reports: Reports,
    absentees: Absentees,
    ledgers: PerBridge<Ledger>,

    /// Whether the first complete sync has happened. Nothing is deleted before it.
    is_synced: bool,
    restoration: Option<Restoration>,
    resync: Resync,
    is_unsaved: bool,
    pull_failures: PullFailures,
    is_recompute_due: bool,
    /// Whether an earlier agent may have left QoS records, which this one has no extension to keep.
    may_be_shaped: bool,
    /// Ports that the forwarding entries disagreed with, until they are asked about again.
    suspects: Vec<agent_rpc::api::Port>,
    missed: Vec<Missed>,
    summary: PassSummary,
}

/// The ports that a pass dealt with.
#[derive(Debug, Default)]
pub(crate) struct PassSummary {
    pub(crate) added: BTreeSet<String>,
    pub(crate) updated: BTreeSet<String>,
    pub(crate) removed: BTreeSet<String>,
    /// When each VIF that now forwards for the first time was first seen.
    pub(crate) first_seen: Vec<Instant>,
    pub(crate) repaired_tags: u64,
}

impl Host {
    pub(crate) fn new(settings: &Settings, now: Instant) -> Self {
        let tracker = Tracker::new(now);
        let view = View::new(settings, &tracker);
        let features = Features::start(settings, &view);
        tracker.schedule_all(Subject::Host);
        Self {
            view,
            protections: Inputs::new(tracker.source("iptables rules")),
            datapath: DatapathState::default(),
            placer: Placer::new(&tracker),
            tagger: Tagger::default(),
            firewall: Firewall::new(settings.firewall.clone()),
            switching: Switching::default(),
            features,
            reports: Reports::new(&tracker),
            absentees: Absentees::default(),
            ledgers: settings.layout.bridges.map(|_| Ledger::default()),
            is_synced: false,
            restoration: None,
            resync: Resync::default(),
            is_unsaved: true,
            pull_failures: PullFailures::default(),
            is_recompute_due: false,
            may_be_shaped: true,
            suspects: Vec::new(),
            missed: Vec::new(),
            summary: PassSummary::default(),
        }
    }

    /// Digests what the server has said, and what time has done. Returns whether a round is due.
    pub(crate) fn absorb(&mut self, now: Instant) -> bool {
        self.view.tracker.set_time(now);
        self.features.each(|feature| feature.audit(&self.view, self.firewall.policy()));
        self.review_restoration();
        self.review_resync();
        if !self.is_held() {
            let changes = self.view.world.take_changes();
            self.firewall.absorb(&self.view.world.cache, &changes, now);
        }
        self.view.world.peers.expire(now);
        self.reports.follow_up(&self.view);
        self.reports.announce_again(&self.view);
        self.is_unsaved |= !self.view.tracker.take(Step::Save).is_empty();
        if !self.is_synced || self.is_held() {
            return true;
        }
        self.reports.announce_arrivals(&self.view);
        self.view.tracker.has_stale() || self.firewall.is_behind() || self.can_recompute()
    }

    /// Leaves what a pass could not do to the next one, which something else must start.
    pub(crate) fn postpone(&self) {
        self.view.tracker.defer_all();
    }

    /// When something is next due without any input.
    pub(crate) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let deadlines = [
            self.view.tracker.next_timer(),
            self.view.world.peers.next_deadline(now),
            self.reports.next_deadline(now),
            self.features.next_deadline(now),
            self.firewall.next_deadline().filter(|_| !self.is_held()),
            self.next_review(now),
            self.resync.held_until(),
        ];
        deadlines.into_iter().flatten().min()
    }
}

/// The steps of a round.
impl Host {
    /// Takes in the switch's database.
    pub(crate) fn observe(&mut self, replica: &Replica, now: Instant) -> Topology {
        self.view.tracker.set_time(now);
        let topology = Topology::of(replica, &self.view.layout);
        self.view.set_topology(&topology);
        let diff = self.view.vifs.scan(replica, &self.view.layout, self.is_synced.then_some(now));
        let attachments = self.features.observe(&self.view, replica);

        if diff.is_some() || attachments != *self.placer.attachments.all() {
            let mut ports = self.view.vifs.ports();
            ports.extend(attachments.keys());
            self.view.world.watch(ports);
        }
        // The VIF that a feature made stays as it was, but Nova waits to hear of each plug.
        for (&id, attachment) in &attachments {
            let old = self.placer.attachments.get(id).and_then(Attachment::instance);
            let is_replaced =
                old.zip(attachment.instance()).is_some_and(|(a, b)| a.interface != b.interface);
            if is_replaced && self.view.vifs.plug(id).is_some() {
                self.reports.unplugged(id);
            }
        }
        self.placer.attachments.set_all(attachments);
        if let Some(diff) = diff {
            self.summary.added.extend(diff.added.into_keys());
            self.summary.updated.extend(diff.updated.into_keys().chain(diff.re_added.into_keys()));
            self.summary.removed.extend(diff.removed.into_keys());
        }
        topology
    }

    /// While no port can be decided on, the one safe edit: an untagged VIF is a trunk for every local VLAN.
    pub(crate) fn park_untagged(&self, batch: &mut Batch) {
        let is_open =
            |vif| port_id(vif).and_then(|id| self.view.state(id)).is_some_and(PortState::is_open);
        let untagged = self.view.vifs.all().filter(|vif| vif.vlan.tag.is_none() && !is_open(vif));
        untagged.for_each(|vif| port::park(batch, vif));
    }

    /// Places the ports, and writes the flows of the segments and the firewall. Returns what
    /// changed in the firewall's policy.
    pub(crate) fn plan(&mut self, datapath: DatapathState) -> Changes {
        self.absorb(self.view.now());
        self.datapath = datapath;
        let logged = |view: &View, port| self.features.logged(view, port);
        self.placer.place_ports(&mut self.view, &mut self.firewall, &logged);
        self.switching.write(&mut self.view, &mut self.ledgers);
        self.end_adoption();
        self.firewall.compile(&self.view, &self.datapath, &mut self.ledgers[BridgeId::INTEGRATION])
    }

    /// Gives each port its state, and then has the features write their flows.
    ///
    /// Call it only when the switch has applied all that its database says.
    pub(crate) fn advance(&mut self, protection: impl Fn(PortId) -> Protection) {
        // iptables can fail, or be repaired, for a port that has not changed.
        let wired = self.placer.placed.all().iter().filter(|(_, state)| state.wiring().is_some());
        self.protections.set_all(wired.map(|(&id, _)| (id, protection(id))).gather());

        let tracker = self.view.tracker.clone();
        for id in tracker.take_ports(Step::Advance) {
            let task = (Step::Advance, Subject::Port(id));
            let state = tracker.run(task, || {
                let tag = self.view.vif(id).and_then(|vif| access_vlan(&vif.vlan));
                let protection = self.protections.get(id).copied().unwrap_or(Protection::Missing);
                Some(port::advance(&self.view, self.placer.placed.get(id)?, tag, protection))
            });
            match &state {
                Some(state) => self.note_transition(id, state),
                None => tracker.forget(task),
            }
            self.view.ports.set(id, state);
        }
        let states = self.view.ports.all().iter();
        let unprotected = states.filter(|(_, state)| matches!(state, PortState::Unprotected(_)));
        let unprotected = unprotected.map(|(&id, _)| id).gather();
        self.firewall.shut_out(unprotected, &mut self.ledgers[BridgeId::INTEGRATION]);
        self.features.plan(&self.view, &mut self.ledgers);
    }

    fn note_transition(&mut self, id: PortId, state: &PortState) {
        let before = self.view.state(id);
        if let (Some(PortState::Open(old)), Some(new), Some(vif)) =
            (before, state.wiring(), self.view.vif(id))
            && (old.vlan, old.interface) == (new.vlan, new.interface)
            && access_vlan(&vif.vlan) != Some(new.vlan)
        {
            self.summary.repaired_tags += 1;
            warn!("repaired the VLAN of port {id} ({}), which was altered", vif.name);
        }
        if before != Some(state) {
            self.summary.updated.insert(id.to_string());
        }
    }

    /// Stops wanting something that the switch refused, if the ports can do without it. Returns
    /// whether they can.
    pub(crate) fn withdraw(&mut self, culprit: &Culprit, reason: &str) -> bool {
        self.features.withdraw(&self.view, culprit, reason, &mut self.ledgers)
    }

    /// Queues the status reports that are now true.
    ///
    /// Call it when the integration bridge has confirmed its flows. `is_usable` says whether
    /// another bridge has too, and has its link and its tunnels.
    pub(crate) fn report(&mut self, is_usable: impl Fn(BridgeId) -> bool) {
        let first_seen = self.reports.update(&mut self.view, &self.protections, is_usable);
        self.summary.first_seen.extend(first_seen);
    }

    /// Adds the edits for the VIFs and the features. Returns the ports that must be muted while they
    /// leave the dead VLAN.
    pub(crate) fn edit(
        &mut self,
        batch: &mut Batch,
        replica: &Replica,
        now: Instant,
    ) -> BTreeSet<OfPort> {
        self.view.tracker.set_time(now);
        let (view, untrunked) = (&self.view, self.tagger.tag_ports(&self.view, batch));
        view.tracker.take(Step::Edit);
        view.tracker.run((Step::Edit, Subject::Host), || self.features.edit(view, replica, batch));
        if let Some(shaping_of) = self.features.shaping() {
            let ports = view.ports.all().iter().filter_map(|(&id, state)| {
                Some((
                    view.vif(id)?,
                    shaping_of(id),
                    state.wiring().and_then(|it| it.path.bridge()),
                ))
            });
            shaping::plan(batch, replica, &view.layout, ports);
        } else if self.may_be_shaped {
            shaping::clear(batch, replica);
            self.may_be_shaped = !batch.is_empty();
        }
        untrunked
    }

    #[cfg(test)]
    pub(crate) fn feature_names(&self) -> impl Iterator<Item = &'static str> {
        self.features.named().map(|(name, _)| name)
    }

    /// Gives a packet to the feature whose flow sent it, and returns the answers.
    pub(crate) fn receive(&mut self, packet: PacketIn, now: Instant) -> Vec<PacketOut> {
        self.view.tracker.set_time(now);
        self.features.receive(&self.view, packet)
    }

    /// Drives the features' background work. It is ready when any has ended, with the frames to send.
    pub(crate) fn poll(&mut self, context: &mut Context<'_>, now: Instant) -> Poll<Vec<PacketOut>> {
        self.view.tracker.set_time(now);
        self.features.poll(&self.view, context)
    }
}

/// What the steps have decided.
impl Host {
    pub(crate) fn is_synced(&self) -> bool {
        self.is_synced
    }

    /// When the ports that carry traffic without their tags will get them, if there are any.
    pub(crate) fn tags_due(&self) -> Option<Instant> {
        self.tagger.due()
    }

    /// Whether Nova may be waiting for a port that has yet to be wired, or to be reported.
    pub(crate) fn has_new_port(&self, now: Instant) -> bool {
        /// Nova's default `vif_plugging_timeout`.
        const PATIENCE: Duration = Duration::from_secs(300);

        self.reports.has_waiting()
            || self.view.vifs.first_seen.values().any(|&seen| now < seen + PATIENCE)
    }

    pub(crate) fn policy(&self) -> &Policy {
        self.firewall.policy()
    }

    pub(crate) fn zones(&self) -> &Zones {
        self.firewall.zones()
    }

    pub(crate) fn ledger_mut(&mut self, bridge: BridgeId) -> &mut Ledger {
        &mut self.ledgers[bridge]
    }

    pub(crate) fn wanted_tunnels(&self) -> BTreeSet<Peer> {
        let tracker = &self.view.tracker;
        tracker.take(Step::Tunnels);
        tracker.run((Step::Tunnels, Subject::Host), || self.switching.wanted_tunnels(&self.view))
    }

    /// What the next write to a bridge must do besides, if that is the tunnel bridge.
    pub(crate) fn unlearning(&self, bridge: BridgeId) -> Option<Unlearning> {
        let overlay = self.view.layout.overlay.as_ref().filter(|it| it.bridge == bridge);
        overlay.map(|_| self.switching.unlearning(&self.ledgers[bridge]))
    }

    pub(crate) fn confirm_unlearned(&mut self) {
        self.switching.stale.clear();
    }

    pub(crate) fn unicast_flow_count(&self) -> u32 {
        self.switching.unicast_flow_count()
    }

    /// The VLANs that were just allocated, and must be purged before any port is tagged with them.
    pub(crate) fn fresh_vlans(&self) -> BTreeSet<LocalVlan> {
        self.view.vlans.fresh.get().clone()
    }

    /// The VLANs that were reclaimed, and must be purged before they are used again.
    pub(crate) fn freed_vlans(&self) -> Vec<LocalVlan> {
        self.view.vlans.manager.unpurged().collect()
    }

    pub(crate) fn confirm_cleared(&mut self, fresh: LocalVlan) {
        self.view.vlans.fresh.update(|all| _ = all.remove(&fresh));
    }

    pub(crate) fn confirm_purged(&mut self, freed: LocalVlan) {
        self.view.vlans.confirm_purged(freed);
    }

    pub(crate) fn network_on(&self, vlan: LocalVlan) -> Option<NetworkId> {
        self.view.vlans.segment(vlan).map(|segment| segment.network)
    }

    /// The OpenFlow ports of every VIF.
    pub(crate) fn vif_ports(&self) -> BTreeSet<OfPort> {
        self.view.vifs.all().filter_map(|vif| vif.ofport).gather()
    }

    pub(crate) fn port_states(&self) -> &BTreeMap<PortId, PortState> {
        self.view.ports.all()
    }

    pub(crate) fn port_count(&self) -> usize {
        self.view.vifs.plugs().len()
    }

    pub(crate) fn wants_packets(&self) -> bool {
        self.features.wants_packets()
    }

    pub(crate) fn take_summary(&mut self) -> PassSummary {
        let mut summary = std::mem::take(&mut self.summary);
        summary.updated.retain(|id| !summary.added.contains(id) && !summary.removed.contains(id));
        summary
    }
}
