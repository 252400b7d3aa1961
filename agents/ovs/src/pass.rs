//! One pass: makes the switch and iptables equal to what the host's state calls for.
//!
//! The order within a round is what keeps a port from ever being unfiltered: iptables, then flows
//! with the port's gate shut, then its tag. The next round finds the tag confirmed, opens the gate,
//! and only then has the port reported up.

use std::collections::BTreeSet;
use std::time::Instant;

use agent_pipeline::dvr::Routing;
use agent_pipeline::firewall::{self, iptables::Filters};
use agent_pipeline::physical;
use agent_pipeline::tables::{COOKIE, REG_VLAN, int};
use agent_runtime::Causes;
use neutron_types::LocalVlan;
use ovs_lib::control::Control;
use ovs_lib::flow::{Flow, FlowFilter, FlowMod, Match, OfPort};
use ovs_lib::openflow;
use ovs_lib::ovsdb::{Batch, Replica};
use tracing::{info, warn};

use crate::Error;
use crate::config::{BridgeId, Layout, PerBridge, Role, Settings};
use crate::host::Host;
use crate::hybrid::Hybrid;
use crate::switch::{Fabric, Purge, Switch, Topology, WriteError, bridge_row};
use crate::tools::metrics::Instruments;

/// A cold start takes the most: add the links, join them and tag, then open the gates. Ports that
/// keep coming wait for the next pass, so that notifications are heard meanwhile.
const MAX_ROUNDS: usize = 4;

pub(crate) struct Reconciler {
    layout: Layout,
    pub(crate) switch: Switch,
    pub(crate) host: Host,
    fabric: Fabric,
    control: Control,
    /// Whether what the bridge learned on VLANs that an earlier agent freed has been forgotten.
    has_forgotten: bool,
    hybrid: Hybrid,
    /// Whether iptables has been written since the start.
    is_iptables_adopted: bool,
    /// Why it could not be tended last time, so that a lasting failure is logged once.
    tending_fault: Option<String>,
    must_wipe: PerBridge<bool>,
    /// Whether no driver is named, and the host has yet to be found free of filtered ports.
    may_unfilter: bool,
    /// Whether a pass that was cut short, perhaps an earlier process's, may have left a VIF muted.
    may_be_muted: bool,
    /// Whether this pass has changed anything.
    did_work: bool,
    passes: u64,
    /// The snapshot of the database that the last pass saw. Each connection brings a new one.
    generation: u64,
    instruments: Instruments,
}

/// Whether a pass left the switch as it should be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// It did, or it waits for something that will wake the loop.
    Done,
    More,
}

impl Reconciler {
    pub(crate) fn new(
        settings: &Settings,
        switch: Switch,
        host: Host,
        instruments: Instruments,
    ) -> Self {
        let layout = settings.layout.clone();
        Self {
            hybrid: Hybrid::new(),
            is_iptables_adopted: false,
            tending_fault: None,
            must_wipe: layout.bridges.map(|_| settings.drop_flows_on_start),
            may_unfilter: settings.is_unfiltered_by_default,
            may_be_muted: true,
            host,
            layout,
            generation: switch.database.replica().generation(),
            instruments,
            switch,
            fabric: Fabric::default(),
            control: settings.control(),
            has_forgotten: false,
            did_work: false,
            passes: 0,
        }
    }

    /// Runs rounds until one changes nothing in the database. `has_heard` says whether the server
    /// has answered this process at all.
    pub(crate) async fn pass(&mut self, has_heard: bool) -> Result<Progress, Error> {
        let start = Instant::now();
        let mut outcome = Ok(Progress::More);
        for _ in 0..MAX_ROUNDS {
            outcome = self.round(has_heard).await;
            if !matches!(outcome, Ok(Progress::More)) {
                break;
            }
        }
        let generation = self.switch.database.replica().generation();
        self.instruments
            .reconnects
            .add("database", generation - std::mem::replace(&mut self.generation, generation));
        if self.host.is_synced() {
            let tally = self.host.take_tally();
            tally
                .plugged_at
                .iter()
                .for_each(|seen| self.instruments.plug_time.observe("", seen.elapsed()));
            self.instruments.repairs.add("tag", tally.repaired_tags);
            self.instruments.repairs.add("port", std::mem::take(&mut self.fabric.repairs));
            let [added, updated, removed] =
                [tally.added, tally.updated, tally.removed].map(|ids| ids.len());
            if std::mem::take(&mut self.did_work) || added + updated + removed > 0 {
                self.passes += 1;
                self.instruments.pass_time.observe("", start.elapsed());
                let (number, ms) = (self.passes, start.elapsed().as_millis());
                info!(
                    "pass {number}: added {added}, updated {updated}, removed {removed} in {ms} ms"
                );
            }
        }
        outcome
    }

    /// Undoes what only this agent would ever undo, since Neutron's may be the next to start.
    pub(crate) async fn stop(mut self) {
        if self.may_be_muted && self.host.is_synced() {
            let settled = self.switch.apply(Batch::new()).await.map_err(Error::from);
            if let Err(error) = settled.and(self.unmute().await) {
                warn!("a VIF may be left with no-forward set: {}", Causes(&error));
            }
        }
        self.switch.conntrack.stop().await;
    }

    pub(crate) fn stalls_every_port(&self, error: &Error) -> bool {
        match error {
            Error::Flows { bridge, .. } => bridge == self.layout.integration_bridge(),
            Error::Iptables(_) => self.host.policy().settings().driver == firewall::Driver::Hybrid,
            Error::Veth { .. } => false,
            _ => true,
        }
    }

    /// Whether any VIF is behind a Linux bridge. A host with none need not wake to tend them.
    pub(crate) fn needs_tending(&self) -> bool {
        self.hybrid.has_bridges()
    }

    /// Renews the shares of the connection tracker for ports that iptables filters. Returns whether
    /// the rules have been checked again, as they are when another program has changed them.
    pub(crate) async fn tend_iptables(&mut self) -> bool {
        let outcome = self.hybrid.tend().await;
        let fault = outcome.as_ref().err().map(|error| Causes(error).to_string());
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.tending_fault) {
            warn!("{fault}");
        }
        self.tending_fault = fault;
        let findings = outcome.unwrap_or_default();
        for (vlan, count) in findings.refused {
            if let Some(network) = self.host.network_on(vlan) {
                self.instruments.refusals.record(network, count);
            }
        }
        findings.needs_recheck && self.recheck_iptables().await
    }

    /// Puts right what others have done to iptables. Returns whether it looked, in which case any
    /// port may have gained or lost its protection.
    pub(crate) async fn recheck_iptables(&mut self) -> bool {
        if !self.is_iptables_adopted {
            return false;
        }
        match self.hybrid.recheck(self.host.policy()).await {
            Ok(false) => {}
            Ok(true) => {
                self.instruments.repairs.add("iptables", 1);
                warn!("repaired iptables rules or ipsets that were deleted or altered");
            }
            Err(error) => warn!("cannot check iptables: {}", Causes(&error)),
        }
        true
    }

    /// How iptables differs from what the agent wants, if it does. Nothing is changed.
    pub(crate) async fn inspect_iptables(&self) -> Option<String> {
        match self.is_iptables_adopted.then_some(&self.hybrid)?.differs(self.host.policy()).await {
            Ok(differs) => {
                differs.then(|| "iptables rules or ipsets were deleted or altered".into())
            }
            Err(error) => Some(format!("cannot check iptables: {}", Causes(&error))),
        }
    }

    async fn round(&mut self, has_heard: bool) -> Result<Progress, Error> {
        let replica = self.switch.survey().await?;
        if self.switch.writers[BridgeId::INTEGRATION].connection().is_err() {
            return Ok(Progress::Done);
        }
        let topology = Topology::of(&replica, &self.layout);
        let now = Instant::now();
        self.host.observe(&replica, now);
        if !self.host.is_synced() && !self.first_sync(&replica, &topology, has_heard).await? {
            return Ok(Progress::Done);
        }

        self.unmute().await?;

        self.host.set_crowded(self.switch.conntrack.crowded());
        self.host.set_snooping(self.switch.snooping.borrow().clone());
        let changes = self.host.plan(&topology, now);
        let iptables = self.write_iptables(&changes).await;
        if !self.is_iptables_adopted {
            // No port counts as protected yet, so going on would shut out those that are.
            return iptables.map(|()| Progress::More);
        }
        self.host.gate(|port| self.hybrid.protection(port));
        let other_bridges = self.write_flows().await?;
        if self.host.release_chains() {
            return Ok(Progress::More);
        }
        self.clear_leftovers().await?;
        self.switch.conntrack.set_zones(self.host.zones());

        let veths = self.switch.tend_veths(&replica, &topology).await;
        if matches!(veths, Ok(true)) {
            return Ok(Progress::More);
        }
        let mut batch = Batch::new();
        if veths.is_ok() {
            let is_guarded = |bridge| self.switch.is_guarded(bridge);
            self.fabric.plan(
                &mut batch,
                &replica,
                &self.layout,
                &topology,
                &self.host.wanted_tunnels(),
                is_guarded,
            );
        }
        let is_built = veths.is_ok() && batch.is_empty();
        let is_usable =
            |bridge| is_built && self.switch.is_guarded(bridge) && topology.links[bridge].is_joined;
        self.host.settle(|port| self.hybrid.protection(port), is_usable);
        let untrunked = self.host.plan_vifs(&mut batch, &replica);
        self.host.plan_trunks(&mut batch, &replica, now);
        self.host.plan_shaping(&mut batch, &replica);

        if !batch.is_empty() {
            self.did_work = true;
            self.mute(&untrunked).await?;
            self.switch.apply(batch).await?;
            self.unmute().await?;
            return Ok(Progress::More);
        }
        match self.tidy().await? {
            // A lasting error comes again in the last round, and must not slow those before it.
            Progress::More => Ok(Progress::More),
            Progress::Done => iptables.and(other_bridges).and(veths).map(|_| Progress::Done),
        }
    }

    /// Adopts the switch if the server has said enough. Until then, only does what cannot disturb
    /// traffic.
    async fn first_sync(
        &mut self,
        replica: &Replica,
        topology: &Topology,
        has_heard: bool,
    ) -> Result<bool, Error> {
        if self.may_unfilter {
            let (flows, chains) = self.present_filters().await?;
            self.host.refuse_to_unfilter(&flows, |port| chains.contains(port))?;
            self.may_unfilter = false;
        }
        let mut can_read_tunnels = true;
        for (id, bridge) in self.layout.bridges.iter() {
            let writer = &self.switch.writers[id];
            if writer.connection().is_err() {
                can_read_tunnels &= bridge.role != Role::Tunnel;
                continue;
            }
            if self.must_wipe[id] {
                writer.wipe().await.map_err(self.failed(id))?;
                self.must_wipe[id] = false;
            }
            // The way to the server may lead through this very bridge.
            if matches!(bridge.role, Role::Physical(_)) {
                let guard = topology.links[id]
                    .outer
                    .into_iter()
                    .flat_map(|end| physical::link(end, Routing::Central));
                let flows = physical::base().into_iter().chain(guard);
                writer
                    .seed(flows.map(|flow| flow.with_cookie(COOKIE)).collect())
                    .await
                    .map_err(self.failed(id))?;
            }
        }
        if !(has_heard && can_read_tunnels && self.host.can_sync()) {
            let mut batch = Batch::new();
            self.host.park_untagged(&mut batch);
            if !batch.is_empty() {
                self.switch.apply(batch).await?;
            }
            return Ok(false);
        }
        let tunnel_flows = match self.tunnel_bridge() {
            Some(id) => self.switch.writers[id].dump().await.map_err(self.failed(id))?,
            None => Vec::new(),
        };
        self.host.inherit_learning(topology, &tunnel_flows);
        let (flows, chains) = self.present_filters().await?;
        self.host.keep_drivers(&flows, |port| chains.contains(port));
        self.host.adopt(replica, topology, &tunnel_flows);
        info!("the first sync is complete, with {} ports", self.host.port_count());
        Ok(true)
    }

    /// The flows and chains that lead ports into their filters, whichever agent wrote them.
    async fn present_filters(&mut self) -> Result<(Vec<Flow>, Filters), Error> {
        let (id, entries) = (BridgeId::INTEGRATION, FlowFilter::all().table(int::DISPATCH));
        let dump = async { self.switch.writers[id].connection()?.dump_flows(&entries).await };
        let flows = dump.await.map_err(self.failed(id))?;
        let chains = self.hybrid.look(self.host.policy().settings()).await;
        Ok((flows, chains.map_err(|error| Error::Iptables(error.into()))?))
    }

    async fn write_iptables(&mut self, changes: &firewall::Changes) -> Result<(), Error> {
        self.did_work |= !changes.is_empty();
        self.hybrid
            .apply(self.host.policy(), changes)
            .await
            .map_err(|error| Error::Iptables(error.into()))?;
        self.is_iptables_adopted = true;
        Ok(())
    }

    /// Writes every bridge that can be reached. The outer error is the integration bridge's, without
    /// which nothing can go on. The inner is another's, which holds up only that bridge's ports.
    async fn write_flows(&mut self) -> Result<Result<(), Error>, Error> {
        let mut others = Ok(());
        // These go first, so that a gate opens only after the way beyond it has.
        for id in self.layout.links().map(|(id, _)| id).collect::<Vec<_>>() {
            match self.write_uplink(id).await {
                Ok(count) => self.did_work |= count > 0,
                // Its channel has said so, and wakes the loop when it is back.
                Err(Error::Flows { source, .. }) if source.is_disconnect() => {}
                Err(error) => others = Err(error),
            }
        }
        let id = BridgeId::INTEGRATION;
        loop {
            let meters = self.host.meters();
            match self.switch.writers[id]
                .write(&mut self.host.ledgers_mut()[id], meters, Purge::default())
                .await
            {
                Ok(count) => {
                    self.did_work |= count > 0;
                    return Ok(others);
                }
                Err(WriteError { source, culprit: Some(culprit) })
                    if self.host.withdraw(&culprit, &source.to_string()) => {}
                Err(error) => return Err(self.failed(id)(error.source)),
            }
        }
    }

    async fn write_uplink(&mut self, id: BridgeId) -> Result<usize, Error> {
        let is_tunnel = self.tunnel_bridge() == Some(id);
        let (mut purge, mut room) = (Purge::default(), Ok(()));
        if is_tunnel {
            // Without the database, the flows may well fit in the room that there is.
            room = self.switch.make_room(self.host.unicast_flow_count()).await;
            purge = self.host.stale_learning();
        }
        let written =
            self.switch.writers[id].write(&mut self.host.ledgers_mut()[id], None, purge).await;
        let count = written.map_err(|error| self.failed(id)(error.source))?;
        if is_tunnel {
            self.host.confirm_unlearned();
            room?;
            self.switch.fit_room(self.host.unicast_flow_count()).await?;
        }
        Ok(count)
    }

    /// Stops all output to ports whose `trunks` are about to go. `ovs-vswitchd` frees their old set
    /// of VLANs before it stops reading it, and meanwhile floods other networks' frames to them.
    async fn mute(&mut self, ports: &BTreeSet<OfPort>) -> Result<(), Error> {
        if !ports.is_empty() {
            self.may_be_muted = true;
            self.set_forwarding(ports, false).await?;
        }
        Ok(())
    }

    /// Call it only when the switch has applied all that its database says.
    async fn unmute(&mut self) -> Result<(), Error> {
        if self.may_be_muted {
            self.set_forwarding(&self.host.vif_ports(), true).await?;
            self.may_be_muted = false;
        }
        Ok(())
    }

    async fn set_forwarding(&self, ports: &BTreeSet<OfPort>, forwards: bool) -> Result<(), Error> {
        let id = BridgeId::INTEGRATION;
        let set =
            async { self.switch.writers[id].connection()?.set_forwarding(ports, forwards).await };
        set.await.map_err(self.failed(id))
    }

    /// Keeps a VLAN's new segment from inheriting anything, before any port is tagged with it.
    async fn clear_leftovers(&mut self) -> Result<(), Error> {
        if !self.has_forgotten {
            let fresh = self.host.leftovers_mut().zones.clone();
            self.forget(|vlan| fresh.contains(&vlan) || self.host.network_on(vlan).is_none()).await;
            self.has_forgotten = true;
        }
        while let Some(&vlan) = self.host.leftovers_mut().zones.first() {
            self.purge(vlan).await?;
            self.host.leftovers_mut().zones.remove(&vlan);
        }
        Ok(())
    }

    /// Removes what no port uses any more. Every tag is right by now, so none still leads to it.
    async fn tidy(&mut self) -> Result<Progress, Error> {
        if self
            .layout
            .bridges
            .iter()
            .all(|(id, _)| self.switch.writers[id].is_in_step() || self.is_missing(id))
        {
            let freed = self.host.unpurged_vlans();
            if !freed.is_empty() {
                self.forget(|vlan| freed.contains(&vlan)).await;
            }
            for vlan in freed {
                self.purge(vlan).await?;
                self.host.confirm_purged(vlan);
            }
        }
        self.hybrid
            .sweep(self.host.policy())
            .await
            .map_err(|error| Error::Iptables(error.into()))?;
        Ok(if self.host.absorb(Instant::now()) { Progress::More } else { Progress::Done })
    }

    /// Deletes a VLAN's connections, and what the integration bridge has learned on it.
    async fn purge(&self, vlan: LocalVlan) -> Result<(), Error> {
        let purge = async {
            let connection = self.switch.writers[BridgeId::INTEGRATION].connection()?;
            let on_vlan = Match::new().with(REG_VLAN, vlan.get());
            let learned = FlowFilter::all().table(int::LEARNED).matching(on_vlan);
            connection.commit([FlowMod::Delete(learned)]).await?;
            connection.flush_conntrack_zone(vlan.get()).await
        };
        purge.await.map_err(self.failed(BridgeId::INTEGRATION))
    }

    /// Removes VLANs from the switch's own table of addresses. That means reading all of it, so it
    /// is done at the start and when a VLAN is freed, rather than while a port waits for a new one.
    async fn forget(&self, is_doomed: impl Fn(LocalVlan) -> bool) {
        let is_on = |tag| LocalVlan::new(tag).is_some_and(&is_doomed);
        let bridge = self.layout.integration_bridge();
        if let Err(error) = self.control.forget_addresses(bridge, is_on).await {
            warn!("the addresses learned on unused local VLANs are left to expire: {error}");
        }
    }

    fn is_missing(&self, bridge: BridgeId) -> bool {
        bridge_row(&self.switch.database.replica(), &self.layout, bridge).is_none()
    }

    fn tunnel_bridge(&self) -> Option<BridgeId> {
        self.layout.overlay.as_ref().map(|overlay| overlay.bridge)
    }

    fn failed(&self, bridge: BridgeId) -> impl FnOnce(openflow::Error) -> Error {
        self.switch.failed(bridge)
    }
}
