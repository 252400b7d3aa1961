//! The steps of a round, on the real switch.

use std::collections::BTreeSet;

use agent_pipeline::dvr::Routing;
use agent_pipeline::firewall::{Changes, Policy};
use agent_pipeline::tables::{COOKIE, REG_VLAN, int, tun};
use agent_pipeline::{Ledger, physical, tunnel};
use agent_runtime::saved::Seal;
use futures_util::future::{join_all, select_all};
use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::{Flow, FlowFilter, FlowMod, Match, OfPort};
use ovs_lib::openflow;
use ovs_lib::ovsdb::{Batch, Replica};
use ovs_lib::{Purge, WriteError};
use tracing::{debug, info, warn};

use super::Switch;
use crate::Error;
use crate::config::{BridgeId, Role};
use crate::database::{Topology, seal};
use crate::extension::PacketOut;
use crate::host::{DatapathState, Host, Installed, Protection, Unlearning, Zones};
use crate::hybrid;
use crate::reconciler::{Dataplane, DataplaneEvent, FlowError, LiveDataplane};

impl Dataplane for Switch {
    /// While the database is away, the view is the last one known.
    async fn survey(&mut self) -> Result<Option<(Replica, DatapathState)>, Error> {
        self.count_reconnects();
        self.set_up().await?;
        if self.drops.take_lost_meters() {
            self.reconcilers[BridgeId::INTEGRATION].doubt();
        }
        // A switch that restarted may have given its ports other numbers.
        for (id, reconciler) in self.reconcilers.iter_mut() {
            self.is_reconnected[id] |= reconciler.refresh();
        }
        // Waiting for a switch that has gone would keep the heartbeat and the probes from saying so.
        let integration = self.reconcilers[BridgeId::INTEGRATION].connection().ok();
        let is_reachable = integration.is_some();
        if let Some(bridge) = integration {
            if self.is_reconnected[BridgeId::INTEGRATION] {
                self.newcomers.listen(bridge).await;
            }
            self.settle().await?;
        }
        self.repair_fail_open().await?;
        let datapath = DatapathState {
            snooping: self.snooping.borrow().clone(),
            crowded_zones: self.conntrack.crowded(),
        };
        let replica = self.newcomers.take(self.database.replica(), &self.layout);
        Ok(is_reachable.then_some((replica, datapath)))
    }

    async fn is_adding_ports(&self) -> bool {
        self.newcomers.are_more_coming().await
    }

    async fn prepare(&mut self, topology: &Topology) -> Result<bool, Error> {
        let mut can_read_tunnels = true;
        for (id, bridge) in self.layout.bridges.iter() {
            let Ok(connection) = self.reconcilers[id].connection() else {
                can_read_tunnels &= bridge.role != Role::Tunnel;
                continue;
            };
            if self.must_wipe[id] {
                connection
                    .commit([FlowMod::Delete(FlowFilter::all())])
                    .await
                    .map_err(self.failed(id))?;
                self.must_wipe[id] = false;
            }
            // The way to the server may lead through this very bridge. The link's drop comes in the
            // same bundle, so that a boot with no server never joins two uplinks.
            if matches!(bridge.role, Role::Physical(_)) && self.dump(id).await?.is_empty() {
                info!("{} is empty, so it gets its base flows now", bridge.name);
                let link =
                    topology.links[id].outer.map(|end| physical::link(end, Routing::Central));
                let flows = physical::base().into_iter().chain(link.into_iter().flatten());
                let additions = flows.map(|flow| FlowMod::Add(flow.with_cookie(COOKIE)));
                connection.commit(additions).await.map_err(self.failed(id))?;
            }
        }
        Ok(can_read_tunnels)
    }

    async fn installed_filters(&mut self, policy: &Policy) -> Result<Installed, Error> {
        let entries = FlowFilter::all().table(int::DISPATCH);
        let flows = self.request(async |bridge| bridge.dump_flows(&entries).await).await?;
        Ok(Installed { flows, chains: self.iptables.driver.look(policy.settings()).await? })
    }

    async fn dump(&self, bridge: BridgeId) -> Result<Vec<Flow>, Error> {
        self.reconcilers[bridge].dump().await.map_err(self.failed(bridge))
    }

    async fn write_iptables(&mut self, policy: &Policy, changes: &Changes) -> Result<(), Error> {
        let written = self.iptables.write(policy, changes).await;
        self.drops.follow(policy, changes, self.iptables.driver.is_silent());
        written
    }

    fn protection(&self, port: PortId) -> Protection {
        match self.iptables.driver.protection(port) {
            hybrid::Protection::Current => Protection::Current,
            hybrid::Protection::Outdated => Protection::Outdated,
            hybrid::Protection::Missing => Protection::Missing,
            hybrid::Protection::Refused(_) => Protection::Refused,
        }
    }

    async fn write_flows(
        &mut self,
        bridge: BridgeId,
        ledger: &mut Ledger,
        unlearning: Option<Unlearning>,
    ) -> Result<usize, FlowError> {
        let Some(Unlearning { ports, purge, own_flows }) = unlearning else {
            return self.write(bridge, ledger, Purge::default()).await;
        };
        // The table grows before the write and shrinks after it. If the database is away, the flows
        // may well fit in the room that there is.
        let room = self.set_room(bridge, own_flows.max(self.unicast_flows.unwrap_or(0))).await;
        if let Err(source) = self.unlearn(bridge, &ports, ledger).await {
            // The ledger's changes are dropped with the write, or they would pile up.
            ledger.take_changes();
            self.reconcilers[bridge].doubt();
            return Err(FlowError::Write(WriteError::new(source, None)));
        }
        let count = self.write(bridge, ledger, purge).await?;
        room.map_err(FlowError::Database)?;
        self.set_room(bridge, own_flows).await.map_err(FlowError::Database)?;
        Ok(count)
    }

    fn is_in_step(&self, bridge: BridgeId) -> bool {
        self.reconcilers[bridge].is_in_step()
    }

    async fn doubt(&mut self, policy: &Policy) {
        self.reconcilers.iter_mut().for_each(|(_, reconciler)| reconciler.doubt());
        self.iptables.recheck(policy).await;
    }

    async fn apply(&mut self, batch: Batch) -> Result<(), Error> {
        let outcome = self.commit(batch).await;
        self.forwarding_changed.notify_one();
        Ok(outcome?)
    }

    async fn set_forwarding(
        &mut self,
        ports: &BTreeSet<OfPort>,
        forwards: bool,
    ) -> Result<(), Error> {
        self.request(async |bridge| bridge.set_forwarding(ports, forwards).await).await
    }

    async fn tend_veths(&mut self, replica: &Replica, topology: &Topology) -> Result<bool, Error> {
        self.ensure_veths(replica, topology).await
    }

    fn set_zones(&mut self, zones: &Zones) {
        self.conntrack.set_zones(zones);
    }

    async fn purge(&mut self, vlan: LocalVlan) -> Result<(), Error> {
        let on_vlan = Match::new().with(REG_VLAN, vlan.get());
        let learned = FlowFilter::all().table(int::LEARNED).matching(on_vlan);
        self.request(async |bridge| {
            bridge.commit([FlowMod::Delete(learned)]).await?;
            bridge.flush_conntrack_zone(vlan.get()).await
        })
        .await
    }

    async fn forget_addresses(&mut self, is_doomed: impl Fn(LocalVlan) -> bool) {
        let is_on = |tag| LocalVlan::new(tag).is_some_and(&is_doomed);
        let bridge = self.layout.integration_bridge();
        if let Err(error) = self.control.forget_addresses(bridge, is_on).await {
            warn!("the addresses learned on unused local VLANs are left to expire: {error}");
        }
    }

    async fn sweep_iptables(&mut self, policy: &Policy) -> Result<(), Error> {
        Ok(self.iptables.driver.sweep(policy).await?)
    }
}

impl Switch {
    async fn write(
        &mut self,
        bridge: BridgeId,
        ledger: &mut Ledger,
        purge: Purge,
    ) -> Result<usize, FlowError> {
        let written =
            self.reconcilers[bridge].write_with(ledger, purge).await.map_err(FlowError::Write)?;
        self.instruments.repairs.add("flows", written.is_repair.into());
        if written.changes > 0 {
            self.forwarding_changed.notify_one();
        }
        Ok(written.changes)
    }

    /// Deletes what the tunnel bridge has learned towards these ports.
    async fn unlearn(
        &mut self,
        bridge: BridgeId,
        ports: &BTreeSet<OfPort>,
        ledger: &Ledger,
    ) -> Result<(), openflow::Error> {
        for &port in ports {
            self.reconcilers[bridge].connection()?.delete_flows_to(tun::UNICAST, port).await?;
            // Its number may have passed to another tunnel, whose flows that deletion has taken too.
            if tunnel::is_port(ledger, port) {
                self.reconcilers[bridge].doubt();
            }
        }
        Ok(())
    }
}

impl LiveDataplane for Switch {
    fn replica(&self) -> Replica {
        self.newcomers.complete(&self.database.replica(), &self.layout)
    }

    fn is_up(&self) -> bool {
        self.database.replica().is_connected() && self.is_connected(BridgeId::INTEGRATION)
    }

    async fn next_event(&mut self) -> DataplaneEvent {
        let bridges = self.reconcilers.iter_mut().map(|(_, it)| Box::pin(it.changed()));
        tokio::select! {
            biased;
            reason = self.polling.wait() => {
                debug!("a pass is due: {reason:?}");
                // The loop repeats a failed pass itself, with a back-off.
                self.polling.polling_completed();
            }
            _ = select_all(bridges) => {}
            Some(()) = self.newcomers.next() => {}
            () = self.datapath_changed.notified() => {}
            () = self.iptables.due() => return DataplaneEvent::MaintenanceDue,
            Some(turn) = async { self.packets.as_mut()?.next_turn().await } => {
                return DataplaneEvent::Packets(turn);
            }
        }
        DataplaneEvent::Changed
    }

    async fn maintain(&mut self, host: &Host) -> bool {
        self.iptables.maintain(host).await
    }

    async fn set_seal(&mut self, seal: Option<&Seal>, is_durable: bool) -> Result<(), Error> {
        Ok(self.write_seal(seal, is_durable).await?)
    }

    fn has_lost_seal(&self) -> bool {
        seal::is_broken(&self.database.replica(), &self.layout)
    }

    async fn send(&mut self, packets: Vec<PacketOut>) {
        let Ok(bridge) = self.reconcilers[BridgeId::INTEGRATION].connection() else { return };
        let sends =
            packets.iter().map(|it| bridge.packet_out(OfPort::CONTROLLER, &it.actions, &it.frame));
        for error in join_all(sends).await.into_iter().filter_map(Result::err) {
            debug!("cannot send a packet: {error}");
        }
    }
}
