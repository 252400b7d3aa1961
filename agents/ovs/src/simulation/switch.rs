//! A simulated switch and iptables, which check that no VIF is ever let through too early.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use agent_pipeline::Ledger;
use agent_pipeline::firewall::iptables::filters;
use agent_pipeline::firewall::{Changes, Policy};
use agent_pipeline::integration::gate;
use agent_pipeline::tables::{REG_PORT, REG_VLAN, int};
use agent_runtime::saved::Seal;
use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::{Action, Field, Flow, FlowKey, FlowMod, MeterId, OfPort};
use ovs_lib::openflow::{self, Meter, PacketIn};
use ovs_lib::ovsdb::{self, Batch, Datum, PortSpec, Replica, Vif};
use ovs_lib::{Culprit, WriteError};
use serde_json::json;

use super::cloud::{PARENT, TRUNK, mac, port_id};
use super::database::{Columns, Database};
use super::is_sabotaged;
use crate::Error;
use crate::config::{BridgeId, Layout, PerBridge, Settings};
use crate::database::{Topology, bridges};
use crate::extension::PacketOut;
use crate::host::{DatapathState, Host, Installed, Protection, Unlearning, Zones};
use crate::reconciler::{Dataplane, DataplaneEvent, FlowError, LiveDataplane};

pub(super) type Tables = PerBridge<BTreeMap<FlowKey, Flow>>;

/// What outlives an agent.
pub(super) struct Switch {
    layout: Layout,
    is_hybrid: bool,
    flows_switch_everything: bool,
    database: Database,
    pub(super) replica: Replica,
    /// Each interface's OpenFlow port. A name keeps its number until it is unplugged.
    numbers: BTreeMap<String, u32>,
    last_number: u32,
    pub(super) flows: Tables,
    /// All but those for samples of drops, which every port has.
    pub(super) meters: BTreeMap<MeterId, Meter>,
    /// The ports whose iptables rules are in place.
    chains: BTreeSet<PortId>,
    is_in_step: PerBridge<bool>,
    purged: BTreeSet<LocalVlan>,
    pub(super) datapath: DatapathState,
    pub(super) seal: Option<String>,
    /// The seal that a kill during the last change of flows would have left.
    pub(super) seal_at_last_write: Option<String>,
    /// Those that could not be withdrawn, so that the agent deleted their files instead.
    pub(super) stuck_seals: BTreeSet<String>,
    events: VecDeque<DataplaneEvent>,

    pub(super) is_reachable: PerBridge<bool>,
    /// How many more of the agent's writes succeed before one fails.
    pub(super) fails_after: Option<u8>,
    pub(super) is_iptables_broken: bool,
    /// Flows that it does not take.
    pub(super) refuses: fn(&Flow) -> bool,

    pub(super) flow_changes: usize,
    transactions: usize,
    pub(super) has_corrected_a_recompute: bool,
    pub(super) sent: Vec<PacketOut>,
}

impl Switch {
    pub(super) fn new(settings: &Settings) -> Self {
        let layout = settings.layout.clone();
        let mut switch = Self {
            is_hybrid: settings.uses_iptables(),
            flows_switch_everything: settings.firewall.flows_switch_everything(),
            database: Database::new(),
            replica: Replica::default(),
            numbers: BTreeMap::new(),
            last_number: 0,
            flows: layout.bridges.map(|_| BTreeMap::new()),
            meters: BTreeMap::new(),
            chains: BTreeSet::new(),
            is_in_step: layout.bridges.map(|_| false),
            purged: BTreeSet::new(),
            datapath: DatapathState::default(),
            seal: None,
            seal_at_last_write: None,
            stuck_seals: BTreeSet::new(),
            events: VecDeque::new(),
            is_reachable: layout.bridges.map(|_| true),
            fails_after: None,
            is_iptables_broken: false,
            refuses: |_| false,
            flow_changes: 0,
            transactions: 0,
            has_corrected_a_recompute: false,
            sent: Vec::new(),
            layout,
        };
        switch.edit(|batch, _| _ = ["br-int", "br-phys"].map(|name| batch.create_bridge(name)));
        switch
    }

    /// Commits a transaction, as any program may, and applies it as `ovs-vswitchd` does.
    pub(super) fn edit(&mut self, edit: impl FnOnce(&mut Batch, &Replica)) {
        let mut batch = Batch::new();
        edit(&mut batch, &self.replica);
        self.database.commit(batch);
        let interfaces = self.database.rows.values_mut().filter(|(table, _)| table == "Interface");
        let name = |columns: &Columns| json!(columns["name"]).as_str().unwrap().to_owned();
        // Row ids are random, so names give the order.
        for (name, columns) in BTreeMap::from_iter(interfaces.map(|(_, it)| (name(it), it))) {
            let is_own_port = name == self.layout.integration_bridge();
            let number = *self.numbers.entry(name).or_insert_with(|| {
                if is_own_port {
                    return 0xfffe;
                }
                self.last_number += 1;
                self.last_number
            });
            columns.insert("ofport".into(), Datum::from(number));
        }
        self.replica = self.database.replica();
        self.wake("the database");
    }

    /// Adds a port in the place of any with its name.
    pub(super) fn add_port(&mut self, bridge: &str, spec: PortSpec) {
        self.numbers.remove(spec.name());
        self.edit(|batch, replica| {
            replica.port_named(spec.name()).inspect(|old| batch.delete_port(old.id));
            let bridge = replica
                .bridge_named(bridge)
                .map(|row| row.id)
                .unwrap_or_else(|| batch.create_bridge(bridge));
            batch.add_port(bridge, spec);
        });
    }

    pub(super) fn delete_port(&mut self, name: &str) {
        self.numbers.remove(name);
        self.edit(|batch, replica| {
            _ = replica.port_named(name).inspect(|it| batch.delete_port(it.id))
        });
    }

    /// Plugs an instance's VIF, as Nova does.
    pub(super) fn plug(&mut self, n: u8) {
        let trunk_bridge = format!("tbr-{}", TRUNK.prefix(10));
        let bridge = if n == PARENT { &trunk_bridge } else { "br-int" };
        self.add_port(bridge, PortSpec::system(self.device(n)).vif(port_id(n), mac(n)));
    }

    pub(super) fn device(&self, n: u8) -> String {
        format!("{}{n}", if self.is_hybrid && n % 3 != 2 { "qvo" } else { "tap" })
    }

    /// Gives every port another number, and loses every flow.
    pub(super) fn restart(&mut self) {
        self.numbers.clear();
        self.layout.bridges.ids().for_each(|bridge| self.lose_flows(bridge));
        self.edit(|_, _| {});
    }

    pub(super) fn lose_flows(&mut self, bridge: BridgeId) {
        self.flows[bridge].clear();
        self.is_in_step[bridge] = false;
        self.wake("a bridge");
    }

    pub(super) fn set_reachable(&mut self, bridge: BridgeId, is_reachable: bool) {
        (self.is_reachable[bridge], self.is_in_step[bridge]) = (is_reachable, false);
        self.wake("a bridge");
    }

    /// Another program deletes the iptables rules.
    pub(super) fn lose_chains(&mut self) {
        self.chains.clear();
        self.events.push_back(DataplaneEvent::MaintenanceDue);
    }

    pub(super) fn send_to_agent(&mut self, packet: PacketIn) {
        self.events.push_back(DataplaneEvent::Packets(vec![packet]));
    }

    pub(super) fn wake(&mut self, source: &str) {
        let is_pending = self.events.iter().any(|event| matches!(event, DataplaneEvent::Changed));
        if !is_pending && !is_sabotaged(source) {
            self.events.push_back(DataplaneEvent::Changed);
        }
    }

    pub(super) fn vifs(&self) -> Vec<Vif> {
        self.replica.vifs(self.replica.bridge_named("br-int").unwrap()).collect()
    }

    /// The VLAN on which a port carries traffic.
    pub(super) fn open_vlan(&self, n: u8) -> Option<LocalVlan> {
        let mut own = self.vifs().into_iter().filter(|vif| vif.id == port_id(n).to_string());
        own.find_map(|vif| {
            let tag = vif.vlan.tag.and_then(LocalVlan::new);
            tag.or_else(|| self.vlan_by_flows(&vif)).filter(|_| !self.is_gated(&vif))
        })
    }

    pub(super) fn is_gated(&self, vif: &Vif) -> bool {
        self.flows[BridgeId::INTEGRATION].contains_key(&gate(vif.ofport.unwrap()).key)
    }

    /// The VLAN that flows put a VIF on whatever its tag, if that VLAN has been rid of any earlier
    /// segment's connections.
    fn vlan_by_flows(&self, vif: &Vif) -> Option<LocalVlan> {
        let own = (int::DISPATCH, Some(vif.ofport?.get().into()));
        let flows = self.flows[BridgeId::INTEGRATION].values();
        let mut entries = flows.filter(|flow| flow.key.priority == 100);
        let entry = entries.find(|it| (it.key.table, it.key.matches.get(Field::IN_PORT)) == own)?;
        let mut clean = self.purged.iter().copied().filter(|_| self.flows_switch_everything);
        clean.find(|&vlan| entry.actions.contains(&Action::set(REG_VLAN, vlan)))
    }

    /// The database's rows without their ids, which differ from run to run.
    pub(super) fn contents(&self) -> BTreeSet<String> {
        let replica = &self.replica;
        let describe = |port: &ovsdb::PortRow| {
            let end = replica.interfaces_of(port).next().unwrap();
            let qos = port.qos.and_then(|id| replica.qos(id)).map(|qos| {
                Vec::from_iter(
                    qos.queues.values().map(|&id| &replica.queue(id).unwrap().other_config),
                )
            });
            let interface =
                (&end.options, &end.other_config, &end.external_ids, end.ingress_policing_rate);
            format!("{} {:?}", port.name, (port.vlan(), &port.other_config, interface, qos))
        };
        replica.ports().map(describe).collect()
    }

    /// What the agent has changed so far.
    pub(super) fn activity(&self) -> (usize, usize, BTreeSet<PortId>) {
        (self.flow_changes, self.transactions, self.chains.clone())
    }

    fn is_failing(&mut self) -> bool {
        let is_due = self.fails_after == Some(0);
        self.fails_after = self.fails_after.and_then(|left| left.checked_sub(1));
        is_due
    }
}

/// One agent's hold on the [`Switch`].
pub(super) struct SimulatedSwitch {
    switch: Rc<RefCell<Switch>>,
    /// The ports that wait for iptables, as of the last write.
    bridged: BTreeSet<PortId>,
    has_iptables_failed: bool,
}

impl SimulatedSwitch {
    pub(super) fn connect(switch: &Rc<RefCell<Switch>>) -> Self {
        let mut shared = switch.borrow_mut();
        shared.is_in_step = shared.is_in_step.map(|_| false);
        Self { switch: switch.clone(), bridged: BTreeSet::new(), has_iptables_failed: false }
    }

    fn lacks_rules(&self, vif: &Vif, switch: &Switch) -> bool {
        vif.id.parse().is_ok_and(|id| self.bridged.contains(&id) && !switch.chains.contains(&id))
    }
}

impl Dataplane for SimulatedSwitch {
    async fn survey(&mut self) -> Result<Option<(Replica, DatapathState)>, Error> {
        let switch = &mut *self.switch.borrow_mut();
        let setup = bridges::configure(&switch.replica, &switch.layout, None);
        if !setup.is_empty() {
            switch.edit(|batch, _| *batch = setup);
        }
        let view = (switch.replica.clone(), switch.datapath.clone());
        Ok(switch.is_reachable[BridgeId::INTEGRATION].then_some(view))
    }

    async fn prepare(&mut self, _: &Topology) -> Result<bool, Error> {
        let switch = self.switch.borrow();
        Ok(switch.layout.overlay.iter().all(|overlay| switch.is_reachable[overlay.bridge]))
    }

    async fn installed_filters(&mut self, _: &Policy) -> Result<Installed, Error> {
        let mut flows = self.dump(BridgeId::INTEGRATION).await?;
        flows.retain(|flow| flow.key.table == int::DISPATCH);
        Ok(Installed { flows, ..Installed::default() })
    }

    async fn dump(&self, bridge: BridgeId) -> Result<Vec<Flow>, Error> {
        Ok(self.switch.borrow().flows[bridge].values().cloned().collect())
    }

    async fn write_iptables(&mut self, policy: &Policy, _: &Changes) -> Result<(), Error> {
        let switch = &mut *self.switch.borrow_mut();
        let bridged = policy.ports().filter(|(_, port)| filters(policy, port));
        self.bridged = bridged.map(|(id, _)| id).collect();
        self.has_iptables_failed = switch.is_hybrid && switch.is_iptables_broken;
        if self.has_iptables_failed {
            return Err(Error::Iptables("simulated".into()));
        }
        switch.chains.extend(&self.bridged);
        Ok(())
    }

    fn protection(&self, port: PortId) -> Protection {
        match self.switch.borrow().chains.contains(&port) {
            _ if !self.bridged.contains(&port) => Protection::Current,
            false => Protection::Missing,
            true if self.has_iptables_failed => Protection::Outdated,
            true => Protection::Current,
        }
    }

    async fn write_flows(
        &mut self,
        bridge: BridgeId,
        ledger: &mut Ledger,
        _: Option<Unlearning>,
    ) -> Result<usize, FlowError> {
        let switch = &mut *self.switch.borrow_mut();
        let mut changes = ledger.take_changes();
        if !std::mem::take(&mut switch.is_in_step[bridge]) {
            changes = openflow::diff(switch.flows[bridge].values(), ledger.flows());
        } else if bridge == BridgeId::INTEGRATION {
            assert_may_preload(switch.flows[bridge].values());
        }
        let refused = changes.iter().find_map(|change| match change {
            FlowMod::Add(flow) if (switch.refuses)(flow) => Some(Culprit::Flow(flow.clone())),
            _ => None,
        });
        if !switch.is_reachable[bridge] {
            return Err(FlowError::Write(WriteError::new(openflow::Error::Closed, None)));
        } else if refused.is_some() || switch.is_failing() {
            let error = openflow::Error::OutOfScope("simulated".into());
            return Err(FlowError::Write(WriteError::new(error, refused)));
        }
        switch.is_in_step[bridge] = true;
        switch.flow_changes += changes.len();
        if !changes.is_empty() {
            switch.seal_at_last_write = switch.seal.clone();
        }
        for change in &changes {
            match change {
                FlowMod::Add(flow) => {
                    _ = switch.flows[bridge].insert(flow.key.clone(), flow.clone())
                }
                FlowMod::DeleteStrict(key) => assert!(switch.flows[bridge].remove(key).is_some()),
                other => panic!("{other:?}"),
            }
        }
        if bridge == BridgeId::INTEGRATION {
            switch.meters = ledger.meters();
            switch.meters.retain(|id, _| !crate::features::drops::METERS.contains(id));
            for vif in switch.vifs().iter().filter(|vif| self.lacks_rules(vif, switch)) {
                let output = Action::output(vif.ofport.unwrap());
                let is_reached =
                    switch.flows[bridge].values().any(|it| it.actions.contains(&output));
                assert!(!is_reached, "{} is sent frames while it has no filter", vif.name);
            }
            for vif in switch.vifs().iter().filter(|vif| !switch.is_gated(vif)) {
                let is_tagged = vif.vlan.tag.and_then(LocalVlan::new).is_some();
                let is_placed = is_tagged || switch.vlan_by_flows(vif).is_some();
                assert!(is_placed && !self.lacks_rules(vif, switch), "{} is let through", vif.name);
            }
        }
        Ok(changes.len())
    }

    fn is_in_step(&self, bridge: BridgeId) -> bool {
        self.switch.borrow().is_in_step[bridge]
    }

    async fn doubt(&mut self, _: &Policy) {
        let switch = &mut *self.switch.borrow_mut();
        switch.is_in_step = switch.is_in_step.map(|_| false);
        switch.has_corrected_a_recompute = true;
    }

    async fn apply(&mut self, edits: Batch) -> Result<(), Error> {
        let switch = &mut *self.switch.borrow_mut();
        if switch.is_failing() {
            return Err(ovsdb::Error::Disconnected.into());
        }
        let before = switch.vifs();
        switch.transactions += 1;
        switch.edit(|batch, _| *batch = edits);
        for vif in
            switch.vifs().iter().filter(|vif| vif.vlan.tag.and_then(LocalVlan::new).is_some())
        {
            let is_moved = before.iter().all(|old| (old.port, &old.vlan) != (vif.port, &vif.vlan));
            let is_safe = (switch.is_gated(vif) || switch.vlan_by_flows(vif).is_some())
                && !self.lacks_rules(vif, switch);
            assert!(!is_moved || is_safe, "{} is tagged too early", vif.name);
        }
        Ok(())
    }

    async fn set_forwarding(&mut self, _: &BTreeSet<OfPort>, _: bool) -> Result<(), Error> {
        Ok(())
    }

    async fn tend_veths(&mut self, _: &Replica, _: &Topology) -> Result<bool, Error> {
        Ok(false)
    }

    fn set_zones(&mut self, _: &Zones) {}

    async fn purge(&mut self, vlan: LocalVlan) -> Result<(), Error> {
        let switch = &mut *self.switch.borrow_mut();
        if switch.is_failing() {
            return Err(ovsdb::Error::Disconnected.into());
        }
        switch.purged.insert(vlan);
        Ok(())
    }

    async fn forget_addresses(&mut self, _: impl Fn(LocalVlan) -> bool) {}

    async fn sweep_iptables(&mut self, _: &Policy) -> Result<(), Error> {
        self.switch.borrow_mut().chains.retain(|port| self.bridged.contains(port));
        Ok(())
    }
}

impl LiveDataplane for SimulatedSwitch {
    fn replica(&self) -> Replica {
        self.switch.borrow().replica.clone()
    }

    fn is_up(&self) -> bool {
        self.switch.borrow().is_reachable[BridgeId::INTEGRATION]
    }

    /// Nothing adds an event while the loop waits, so there is no waker to keep.
    async fn next_event(&mut self) -> DataplaneEvent {
        let event = self.switch.borrow_mut().events.pop_front();
        match event {
            Some(event) => event,
            None => std::future::pending().await,
        }
    }

    async fn maintain(&mut self, _: &Host) -> bool {
        !is_sabotaged("iptables")
    }

    async fn set_seal(&mut self, seal: Option<&Seal>, _: bool) -> Result<(), Error> {
        let switch = &mut *self.switch.borrow_mut();
        if switch.is_failing() {
            switch.stuck_seals.extend(switch.seal.clone());
            return Err(ovsdb::Error::Disconnected.into());
        }
        switch.seal = seal.map(Seal::to_string);
        Ok(())
    }

    fn has_lost_seal(&self) -> bool {
        self.switch.borrow().seal.is_none()
    }

    async fn send(&mut self, packets: Vec<PacketOut>) {
        self.switch.borrow_mut().sent.extend(packets);
    }
}

/// No flow may lead into the filter of a port that has no private flows, since those could then go
/// ahead of the next write.
fn assert_may_preload<'a>(flows: impl Iterator<Item = &'a Flow> + Clone) {
    let private = flows.clone().filter_map(|flow| int::private_to(&flow.key));
    let loads = Vec::from_iter(private.map(|port| Action::set(REG_PORT, port)));
    let filters = [int::EGRESS_BASE, int::INGRESS_BASE].map(Action::resubmit);
    for flow in flows.filter(|flow| [int::DISPATCH, int::EGRESS_ACCEPTED].contains(&flow.key.table))
    {
        let is_port = |it: &&Action| matches!(it, Action::SetField(it) if it.field() == REG_PORT);
        if let Some(load) = flow.actions.iter().find(is_port)
            && filters.iter().any(|filter| flow.actions.contains(filter))
        {
            assert!(loads.contains(load), "{flow} leads to a port with no private flows");
        }
    }
}
