//! Commits each port's decision: its local VLAN, and its place in the firewall's policy.
//!
//! iptables sees only a VIF behind a Linux bridge, so flows filter the others. The two drivers keep
//! connections in different zones, and a VIF that changed drivers would lose the connections that
//! only its peer was speaking on. So a VIF keeps its driver until it is plugged again.
//!
//! A trunk's parent may be behind a Linux bridge too. That bridge carries the subports' tagged
//! frames, so it gets rules that pass everything, and flows filter the parent like its subports.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use agent_pipeline::Subject;
use agent_pipeline::firewall::Driver;
use agent_pipeline::firewall::log::Events;
use neutron_types::PortId;
use ovs_lib::ovsdb::{InterfaceRow, RowId, Vif};
use tracing::{debug, info, warn};

use super::decide::{Decision, History, PortPlan, decide};
use super::{Dead, PortState, has_linux_bridge, is_bound_to};
use crate::extension::Attachment;
use crate::host::View;
use crate::host::firewall::Firewall;
use crate::host::input::{Input, Inputs};
use crate::host::tracker::{Step, Tracker};
use crate::host::vifs::{Plug, access_vlan};

/// The verdicts that the features want to hear of for a port.
type Logged<'a> = &'a dyn Fn(&View, PortId) -> Events;

#[derive(Debug)]
pub(crate) struct Placer {
    /// Each port's state, before its tag and its iptables rules are taken into account.
    pub(crate) placed: Inputs<PortId, PortState>,
    histories: BTreeMap<PortId, (RowId<InterfaceRow>, History)>,
    /// The ports whose VIF a feature makes.
    pub(crate) attachments: Inputs<PortId, Attachment>,
    /// The trunks' parents whose chains must stay until their flows have been written.
    pub(crate) leaving_iptables: Input<BTreeSet<PortId>>,
}

impl Placer {
    pub(crate) fn new(tracker: &Tracker) -> Self {
        Self {
            placed: Inputs::new(tracker.source("placements")),
            histories: BTreeMap::new(),
            attachments: Inputs::new(tracker.source("attachments")),
            leaving_iptables: Input::new(tracker.source("parents' chains"), BTreeSet::new()),
        }
    }

    /// Call it before the port is first placed.
    pub(crate) fn keep_driver(
        &mut self,
        id: PortId,
        interface: RowId<InterfaceRow>,
        driver: Driver,
    ) {
        let history = History { kept_driver: Some(driver), ..History::default() };
        self.histories.insert(id, (interface, history));
    }

    /// Whether any port is still filtered by groups that it no longer has.
    pub(crate) fn has_old_groups(&self) -> bool {
        self.histories.values().any(|(_, history)| history.grace_until.is_some())
    }

    /// Places every port whose last decision is stale.
    pub(crate) fn place_ports(
        &mut self,
        view: &mut View,
        firewall: &mut Firewall,
        logged: Logged<'_>,
    ) {
        let tracker = view.tracker.clone();
        // A port that has gone may leave a VLAN, or a segment's key, to one that is placed below.
        let (present, gone): (Vec<_>, Vec<_>) =
            tracker.take_ports(Step::Place).partition(|&id| view.vifs.plug(id).is_some());
        for id in gone {
            tracker.forget((Step::Place, Subject::Port(id)));
            view.vlans.detach(id);
            firewall.remove_port(id);
            firewall.set_misplaced(id, None);
            self.histories.remove(&id);
            self.placed.set(id, None);
        }
        for id in present {
            let before = self.placed.get(id).cloned();
            // Read outside the task, since opening a port is no reason to place it again.
            if let Some((_, history)) = self.histories.get_mut(&id) {
                history.was_open = view.state(id).is_some_and(PortState::is_open);
            }
            let state = tracker.run((Step::Place, Subject::Port(id)), || {
                let logged = logged(view, id);
                self.place(view, firewall, id, before, logged)
            });
            self.set_state(&tracker, id, state);
        }
        let is_shut = |id| {
            view.vif(id).is_some_and(|vif| access_vlan(&vif.vlan).is_none())
                && !view.state(id).is_some_and(PortState::is_open)
        };
        for id in firewall.copy_members(&view.world.cache, is_shut) {
            match self.placed.get(id).and_then(PortState::wiring).cloned() {
                Some(wiring) => self.set_state(&tracker, id, Some(PortState::Loading(wiring))),
                None => tracker.schedule((Step::Place, Subject::Port(id))),
            }
        }
    }

    fn set_state(&mut self, tracker: &Tracker, id: PortId, state: Option<PortState>) {
        if matches!(state, Some(PortState::Loading(_))) {
            tracker.schedule((Step::Place, Subject::Port(id)));
        }
        self.placed.set(id, state);
    }

    fn place(
        &mut self,
        view: &mut View,
        firewall: &mut Firewall,
        id: PortId,
        before: Option<PortState>,
        logged: Events,
    ) -> Option<PortState> {
        let plug = view.vifs.plug(id)?.clone();
        let vif = &plug.vif;
        // A VIF that is replaced keeps its VLAN and groups, so that its connections survive a reboot.
        let known = self.histories.remove(&id).filter(|&(interface, _)| interface == vif.interface);
        let mut history = known.map(|(_, history)| history).unwrap_or_default();

        let decision = decide(view, id, &plug, before.as_ref(), history);
        history.grace_until = None;
        history.was_bound |= view.record(id).found().is_some_and(|it| is_bound_to(it, &view.host));
        let state = decision.and_then(|decision| match decision {
            Decision::Wait => Ok(PortState::Waiting),
            Decision::Ancillary(presence) => Ok(PortState::Ancillary(presence)),
            Decision::Wire(plan) => {
                self.wire(view, firewall, (id, vif), plan, logged, &mut history)
            }
        });
        let state = state.unwrap_or_else(PortState::Dead);

        if state.wiring().is_none() {
            view.vlans.detach(id);
            // A port that is past a limit keeps its groups, to be checked again when they change.
            if !matches!(state, PortState::Dead(Dead::Policy(_))) {
                firewall.remove_port(id);
            }
        }
        let is_misplaced = state.vlan() != access_vlan(&vif.vlan) && !history.was_unfiltered;
        let misplaced = (is_misplaced && !plug.is_ancillary).then_some((vif, history.kept_driver));
        firewall.set_misplaced(id, misplaced);
        self.histories.insert(id, (vif.interface, history));
        log_change(id, &plug, before.as_ref(), &state);
        Some(state)
    }

    fn wire(
        &self,
        view: &mut View,
        firewall: &mut Firewall,
        (id, vif): (PortId, &Vif),
        plan: PortPlan,
        logged: Events,
        history: &mut History,
    ) -> Result<PortState, Dead> {
        let vlan = view.vlans.attach(id, &plan.segment, plan.keeps_vlan)?;
        let grace_until = plan.grace_until;
        let attachment = self.attachments.get(id);
        let (mut wiring, mut filtered) =
            plan.on(vlan, view, id, attachment).ok_or(Dead::Unknown)?;
        let instance_vif = attachment.and_then(Attachment::instance).unwrap_or(vif);
        filtered.has_linux_bridge =
            has_linux_bridge(instance_vif) && !self.leaving_iptables.get().contains(&id);
        filtered.driver = firewall.driver_of(vif, history.kept_driver);
        history.was_unfiltered = !firewall.policy().filters(&filtered);
        filtered.logged = logged;
        wiring.filter = (!history.was_unfiltered).then(|| firewall.policy().driver_of(&filtered));

        let is_live = access_vlan(&vif.vlan).is_some() || history.was_open;
        let is_loading = !is_live && firewall.ration_pairs(id, &mut filtered);
        // Any other port is still being given its first policy.
        let old = firewall.policy().port(id).filter(|_| is_live).cloned();
        match grace_until {
            Some(_) => firewall.set_port_with_old_groups(id, filtered)?,
            None => firewall.set_port(&view.world, id, filtered)?,
        }
        if let Some(old) = &old {
            firewall.log_port(id, old, view.record(id).found().map(|record| record.revision));
        }
        history.grace_until = grace_until;
        let state = if is_loading { PortState::Loading } else { PortState::Unprotected };
        Ok(state(Rc::new(wiring)))
    }
}

fn log_change(id: PortId, plug: &Plug, before: Option<&PortState>, state: &PortState) {
    let name = &plug.vif.name;
    match (state, state.vlan()) {
        (_, Some(vlan)) if before.and_then(PortState::vlan) != Some(vlan) => {
            info!("port {id} ({name}) is on local VLAN {vlan}")
        }
        _ if before == Some(state) => {}
        (PortState::Waiting, _) => debug!("port {id} ({name}) waits for its details"),
        (PortState::Ancillary(_), _) => info!("port {id} ({name}) is on an ancillary bridge"),
        (PortState::Dead(dead), _) if dead.is_failure() => {
            warn!("port {id} ({name}) stays dead: {dead}")
        }
        (PortState::Dead(dead), _) => info!("port {id} ({name}) is dead: {dead}"),
        _ => {}
    }
}
