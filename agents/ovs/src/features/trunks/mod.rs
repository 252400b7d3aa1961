//! Trunks.
//!
//! A trunk's VIF is plugged into a bridge of its own, which sorts its frames by tag onto patch ports.
//! On the integration bridge those are ordinary VIFs, so wiring and filtering know nothing of trunks.

mod calls;
mod patches;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use agent_rpc::cache::Lookup;
use agent_rpc::notify::Notification;
use agent_rpc::resources::{Push, Resource, ResourceId, ResourceType, SubPort, Trunk};
use agent_runtime::admin::Findings;
use net_support::Gather;
use neutron_types::{LocalVlan, PortId};
use ovs_lib::ovsdb::{Batch, BridgeRow, Replica, RowId, Vif};

use self::calls::Dialogue;
#[cfg(test)]
pub(crate) use self::calls::{Step, TrunkCall, TrunkReply};
use self::patches::{Member, Wanted};
use crate::config::Settings;
use crate::extension::{Attachment, Call, Failure, Feature, Input, Reply, Saved, View};

/// The plugger makes a trunk's bridge and then adds its VIF, so an empty one may not be abandoned.
const EMPTY_BRIDGE_GRACE: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Trunks {
    by_parent: BTreeMap<PortId, LocalTrunk>,
    /// The last record of each parent's trunk. It outlasts the VIF, whose guest may come back while
    /// the server is away.
    known: Input<BTreeMap<PortId, Trunk>>,
    /// Whether a push may have been lost for a known trunk that has no VIF, and so is not fetched.
    is_doubted: bool,
    /// Trunk bridges that have no VIF, and when each is to be deleted.
    empty: BTreeMap<RowId<BridgeRow>, Instant>,
}

#[derive(Debug)]
struct LocalTrunk {
    vif: Vif,
    bridge: String,
    record: Input<Lookup<Trunk>>,
    dialogue: Dialogue,
}

pub(super) fn start(settings: &Settings, view: &View) -> Option<Box<dyn Feature>> {
    let known = view.input("known trunks", BTreeMap::new());
    let trunks =
        Trunks { by_parent: BTreeMap::new(), known, is_doubted: false, empty: BTreeMap::new() };
    settings.trunk_enabled.then(|| Box::new(trunks) as _)
}

impl Feature for Trunks {
    fn observe(&mut self, view: &View, replica: &Replica) {
        let was_empty = std::mem::take(&mut self.empty);
        let mut plugged = Vec::new();
        for bridge in patches::bridges(replica) {
            plugged.extend(patches::parent(replica, bridge).map(|parent| (parent, &bridge.name)));
            if patches::is_empty(replica, bridge) {
                let deadline = was_empty.get(&bridge.id).copied();
                self.empty.insert(bridge.id, deadline.unwrap_or(view.now() + EMPTY_BRIDGE_GRACE));
            }
        }
        // Of two VIFs that name one parent, the better comes last and so counts.
        plugged.sort_by_key(|((_, vif), _)| vif.precedence());
        let plugged: BTreeMap<_, _> =
            plugged.into_iter().map(|((id, vif), bridge)| (id, (vif, bridge))).gather();

        let is_doubted = !view.is_provisional() && std::mem::take(&mut self.is_doubted);
        self.forget(|parent, _| is_doubted || view.record(parent).found().is_none());
        let mut before = std::mem::take(&mut self.by_parent);
        for (id, (vif, bridge)) in plugged {
            let local = match before.remove(&id).filter(|it| it.vif.interface == vif.interface) {
                Some(known) => LocalTrunk { vif, ..known },
                None => {
                    let is_on_bridge = |it: &&Trunk| patches::bridge_name(it.id) == *bridge;
                    let known = self.known.get().get(&id).filter(is_on_bridge).cloned();
                    LocalTrunk {
                        vif,
                        bridge: bridge.clone(),
                        record: view.input("trunks", known.map_or(Lookup::Unknown, Lookup::Found)),
                        dialogue: Dialogue::default(),
                    }
                }
            };
            self.by_parent.insert(id, local);
        }
    }

    fn attachments(&self) -> Vec<(PortId, Attachment)> {
        let trunks = || self.by_parent.iter();
        let subports = trunks().flat_map(|(&parent, local)| {
            local.subports().iter().map(move |it| (it.port_id, Attachment::Parent(parent)))
        });
        let parents = trunks().map(|(&id, local)| (id, Attachment::Instance(local.vif.clone())));
        subports.chain(parents).collect()
    }

    /// Gives each trunk its patch ports, and removes those of any other.
    fn edit(&self, view: &View, replica: &Replica, batch: &mut Batch) {
        let wanted = self.by_parent.iter().map(|(&id, local)| (&local.vif, local.wanted(view, id)));
        patches::plan(batch, replica, view.layout(), wanted);
        for (&bridge, _) in self.empty.iter().filter(|&(_, &deadline)| view.has_passed(deadline)) {
            batch.delete_bridge(bridge);
        }
    }

    fn resource_types(&self) -> &[ResourceType] {
        &[ResourceType::SubPort]
    }

    /// A push says only that some subport came or went. The trunk is fetched again, whole.
    fn notify(&mut self, notification: &Notification) {
        let Notification::Pushes(pushes) = notification else { return };
        for push in pushes {
            let name = patches::bridge_name(match push {
                Push::Updated(Resource::SubPort(subport)) => subport.trunk_id,
                Push::Deleted(ResourceId::SubPort(id, _))
                | Push::Unreadable(ResourceId::SubPort(id, _)) => *id,
                _ => continue,
            });
            let named = self.by_parent.values_mut().filter(|local| local.bridge == name);
            named.for_each(|local| local.dialogue.fetch.outdate());
            self.forget(|_, trunk| patches::bridge_name(trunk.id) == name);
        }
    }

    fn refresh(&mut self) {
        self.is_doubted = true;
        self.by_parent.values_mut().for_each(|local| local.dialogue.restart());
    }

    fn calls(&mut self, view: &View) -> Vec<Call> {
        let trunks = self.by_parent.iter_mut();
        let calls = trunks.filter_map(|(&id, it)| it.dialogue.next(view, id, it.record.get()));
        calls.map(Call::new).collect()
    }

    fn answer(&mut self, view: &View, reply: Reply) {
        if let Ok((call, reply)) = reply.of::<calls::TrunkCall>()
            && let Some(local) = self.by_parent.get_mut(&call.parent)
        {
            local.dialogue.finish(&mut local.record, reply, view.now());
            self.known.update(|known| match local.record.get() {
                Lookup::Found(trunk) => _ = known.insert(call.parent, trunk.clone()),
                _ => _ = known.remove(&call.parent),
            });
        }
    }

    fn next_call(&self, now: Instant) -> Option<Instant> {
        self.by_parent.values().filter_map(|local| local.dialogue.wakes_at(now)).min()
    }

    fn save(&self) -> Option<Saved> {
        Saved::new(self.known.get())
    }

    fn restore(&mut self, _: &View, saved: &Saved) -> Result<(), Failure> {
        saved.read().map(|known| self.known.set(known))
    }

    fn preview(&self, findings: &mut Findings) {
        if !(self.by_parent.is_empty() && self.empty.is_empty()) {
            findings.unpredictable.push("trunks' patch ports".into());
        }
    }
}

impl Trunks {
    /// Forgets known trunks that have no VIF.
    fn forget(&mut self, is_stale: impl Fn(PortId, &Trunk) -> bool) {
        let goes =
            |id: &PortId, trunk: &Trunk| !self.by_parent.contains_key(id) && is_stale(*id, trunk);
        if self.known.get().iter().any(|(id, trunk)| goes(id, trunk)) {
            self.known.update(|known| known.retain(|id, trunk| !goes(id, trunk)));
        }
    }
}

impl LocalTrunk {
    fn subports(&self) -> &[SubPort] {
        match self.record.get() {
            Lookup::Found(record) => &record.sub_ports,
            _ => &[],
        }
    }

    fn wanted(&self, view: &View, parent: PortId) -> Wanted {
        let mac = |id| view.record(id).found().map(|record| record.mac);
        let member = |subport: &SubPort| {
            let tag = subport.segmentation_id.0.try_into().ok().and_then(LocalVlan::new);
            Member {
                port: subport.port_id,
                mac: mac(subport.port_id),
                tag: tag.map(LocalVlan::get),
            }
        };
        match self.record.get() {
            Lookup::Unknown => Wanted::Unchanged,
            Lookup::Absent => Wanted::Nothing,
            Lookup::Found(record) => Wanted::Trunk {
                id: record.id,
                parent: Member { port: parent, mac: self.vif.mac.or(mac(parent)), tag: Some(0) },
                subports: record.sub_ports.iter().map(member).collect(),
            },
        }
    }
}
