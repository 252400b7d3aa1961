//! Makes the switch and iptables equal to what the host's state calls for.
//!
//! [`Reconciler::round`] is the one place that orders the steps, for the daemon, `check` and the
//! tests alike. That order is what keeps a port from ever being unfiltered: iptables, then flows
//! with the port's gate shut, then its tag. The next round finds the tag confirmed, opens the gate,
//! and only then has the port reported up. Where flows switch everything, the gate need not wait
//! for the tag, but the report still does.

mod dataplane;
mod event_loop;
mod keeper;

use std::collections::BTreeSet;
use std::time::Instant;

use agent_pipeline::firewall::Driver;
use agent_runtime::Causes;
use ovs_lib::WriteError;
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::{Batch, Replica};
use tracing::{info, warn};

pub(crate) use self::dataplane::{Dataplane, DataplaneEvent, FlowError, LiveDataplane};
pub(crate) use self::event_loop::EventLoop;
pub(crate) use self::keeper::Keeper;
use crate::Error;
use crate::config::{BridgeId, Layout, Settings};
use crate::database::{LinkPorts, Topology, bridge_row};
use crate::host::Host;
use crate::tools::metrics::Instruments;

/// A cold start takes the most: add the links, join them and tag, then open the gates. Ports that
/// keep coming wait for the next pass, so that notifications are heard meanwhile.
const MAX_ROUNDS: usize = 4;

pub(crate) struct Reconciler<D> {
    layout: Layout,
    pub(crate) dataplane: D,
    pub(crate) host: Host,
    pub(crate) link_ports: LinkPorts,
    /// Whether no driver is named, and the host has yet to be found free of filtered ports.
    may_unfilter: bool,
    /// Whether iptables has been written since the start.
    is_iptables_adopted: bool,
    /// Whether what the bridge learned on VLANs that an earlier agent freed has been forgotten.
    has_forgotten: bool,
    /// Whether a pass that was cut short, perhaps an earlier process's, may have left a VIF muted.
    may_be_muted: bool,
    /// Whether this pass has changed anything.
    did_work: bool,
    passes: u64,
    instruments: Instruments,
}

/// Whether a round or a pass left the switch as it should be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// It did, or it waits for something that will wake the loop.
    Done,
    More,
}

/// The time, by tokio's clock, which the tests control.
pub(crate) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

impl<D: Dataplane> Reconciler<D> {
    pub(crate) fn new(
        settings: &Settings,
        dataplane: D,
        host: Host,
        instruments: Instruments,
    ) -> Self {
        Self {
            layout: settings.layout.clone(),
            dataplane,
            host,
            link_ports: LinkPorts::default(),
            may_unfilter: settings.is_unfiltered_by_default,
            is_iptables_adopted: false,
            has_forgotten: false,
            may_be_muted: true,
            did_work: false,
            passes: 0,
            instruments,
        }
    }

    /// Runs rounds until one changes nothing in the database. `has_heard` says whether the server
    /// has answered this process at all.
    pub(crate) async fn pass(&mut self, has_heard: bool) -> Result<Progress, Error> {
        let start = now();
        let mut outcome = Ok(Progress::More);
        for _ in 0..MAX_ROUNDS {
            outcome = self.round(has_heard).await;
            if !matches!(outcome, Ok(Progress::More)) {
                self.host.postpone();
                break;
            }
        }
        if self.host.is_synced() {
            self.summarize(start);
        }
        outcome
    }

    pub(crate) async fn round(&mut self, has_heard: bool) -> Result<Progress, Error> {
        let Some((replica, datapath)) = self.dataplane.survey().await? else {
            return Ok(Progress::Done);
        };
        let topology = self.host.observe(&replica, now());
        if !self.host.is_synced() {
            self.first_sync(&replica, &topology, has_heard).await?;
        }
        if !self.host.is_synced() || self.host.is_held() {
            let mut batch = Batch::new();
            self.host.park_untagged(&mut batch);
            if !batch.is_empty() {
                self.dataplane.apply(batch).await?;
            }
            return Ok(Progress::Done);
        }
        self.unmute().await?;

        let changes = self.host.plan(datapath);
        self.did_work |= !changes.is_empty();
        let iptables = self.dataplane.write_iptables(self.host.policy(), &changes).await;
        self.is_iptables_adopted |= iptables.is_ok();
        if !self.is_iptables_adopted {
            // No port counts as protected yet, so going on would shut out those that are.
            return iptables.map(|()| Progress::More);
        }
        self.host.advance(|port| self.dataplane.protection(port));
        if self.dataplane.is_adding_ports().await {
            // The time that a write would spend waiting goes to planning the next ports.
            return Ok(Progress::More);
        }
        let other_bridges = self.write_flows().await?;
        if self.host.release_chains() {
            return Ok(Progress::More);
        }
        self.clear_fresh_vlans().await?;
        self.dataplane.set_zones(self.host.zones());

        let veths = self.dataplane.tend_veths(&replica, &topology).await;
        if matches!(veths, Ok(true)) {
            return Ok(Progress::More);
        }
        let (mut batch, peers) = (Batch::new(), self.host.wanted_tunnels());
        let is_guarded = |bridge| self.dataplane.is_guarded(bridge);
        if veths.is_ok() {
            self.link_ports.plan(&mut batch, &replica, &self.layout, &topology, &peers, is_guarded);
        }
        let is_built = veths.is_ok() && batch.is_empty();
        self.host.report(|it| is_built && is_guarded(it) && topology.links[it].is_joined);
        let untrunked = self.host.edit(&mut batch, &replica, now());
        if !batch.is_empty() {
            self.did_work = true;
            self.mute(&untrunked).await?;
            self.dataplane.apply(batch).await?;
            self.unmute().await?;
            return Ok(Progress::More);
        }

        self.tidy(&replica).await?;
        self.recompute().await?;
        match self.host.absorb(now()) {
            // A lasting error comes again in the last round, and must not slow those before it.
            true => Ok(Progress::More),
            false => iptables.and(other_bridges).and(veths).map(|_| Progress::Done),
        }
    }

    /// Undoes what only this agent would ever undo, since Neutron's may be the next to start.
    pub(crate) async fn stop(&mut self) {
        if self.may_be_muted && self.host.is_synced() {
            let settled = self.dataplane.apply(Batch::new()).await;
            if let Err(error) = settled.and(self.unmute().await) {
                warn!("a VIF may be left with no-forward set: {}", Causes(&error));
            }
        }
    }

    fn stalls_every_port(&self, error: &Error) -> bool {
        match error {
            Error::Flows { bridge, .. } => bridge == self.layout.integration_bridge(),
            Error::Iptables(_) => self.host.policy().settings().driver == Driver::Hybrid,
            Error::Veth { .. } => false,
            _ => true,
        }
    }

    /// Adopts the switch if the server, or saved state, has said enough. Until then, only does what cannot disturb
    /// traffic.
    async fn first_sync(
        &mut self,
        replica: &Replica,
        topology: &Topology,
        has_heard: bool,
    ) -> Result<(), Error> {
        if self.may_unfilter {
            let installed = self.dataplane.installed_filters(self.host.policy()).await?;
            self.host.refuse_to_unfilter(&installed)?;
            self.may_unfilter = false;
        }
        let can_read_tunnels = self.dataplane.prepare(topology).await?;
        if !((has_heard || self.host.is_provisional()) && can_read_tunnels && self.host.can_sync())
        {
            return Ok(());
        }
        let tunnel_flows = match &self.layout.overlay {
            Some(overlay) => self.dataplane.dump(overlay.bridge).await?,
            None => Vec::new(),
        };
        let installed = self.dataplane.installed_filters(self.host.policy()).await?;
        self.host.adopt(replica, &installed, &tunnel_flows);
        Ok(())
    }

    /// Writes every bridge that can be reached. The outer error is the integration bridge's, without
    /// which nothing can go on. The inner is another's, which holds up only that bridge's ports.
    async fn write_flows(&mut self) -> Result<Result<(), Error>, Error> {
        let mut others = Ok(());
        // These go first, so that a gate opens only after the way beyond it has.
        for id in self.layout.links().map(|(id, _)| id).collect::<Vec<_>>() {
            match self.write_bridge(id).await {
                // Its reconciler has logged that, and wakes the loop when the bridge is back.
                Err(Error::Flows { source, .. }) if source.is_disconnect() => {}
                Err(error) => others = Err(error),
                Ok(()) => {}
            }
        }
        self.write_bridge(BridgeId::INTEGRATION).await.map(|()| others)
    }

    /// What the switch refuses is left out if it is an extension's.
    async fn write_bridge(&mut self, id: BridgeId) -> Result<(), Error> {
        loop {
            let unlearning = self.host.unlearning(id);
            let is_tunnel_bridge = unlearning.is_some();
            match self.dataplane.write_flows(id, self.host.ledger_mut(id), unlearning).await {
                Ok(count) => {
                    self.did_work |= count > 0;
                    if is_tunnel_bridge {
                        self.host.confirm_unlearned();
                    }
                    return Ok(());
                }
                Err(FlowError::Write(WriteError { source, culprit: Some(culprit), .. }))
                    if self.host.withdraw(&culprit, &source.to_string()) => {}
                Err(FlowError::Write(error)) => {
                    return Err(Error::flows(&self.layout, id)(error.source));
                }
                Err(FlowError::Database(error)) => return Err(error.into()),
            }
        }
    }

    /// Stops all output to ports whose `trunks` are about to go. `ovs-vswitchd` frees their old set
    /// of VLANs before it stops reading it, and meanwhile floods other networks' frames to them.
    async fn mute(&mut self, ports: &BTreeSet<OfPort>) -> Result<(), Error> {
        if !ports.is_empty() {
            self.may_be_muted = true;
            self.dataplane.set_forwarding(ports, false).await?;
        }
        Ok(())
    }

    /// Call it only when the switch has applied all that its database says.
    async fn unmute(&mut self) -> Result<(), Error> {
        if self.may_be_muted {
            self.dataplane.set_forwarding(&self.host.vif_ports(), true).await?;
            self.may_be_muted = false;
        }
        Ok(())
    }

    /// Keeps a VLAN's new segment from inheriting anything, before any port is tagged with it.
    ///
    /// Forgetting addresses means reading all of them. So that is done at the start and when a VLAN
    /// is freed, and not while a port waits for a new one.
    async fn clear_fresh_vlans(&mut self) -> Result<(), Error> {
        let fresh = self.host.fresh_vlans();
        if !std::mem::replace(&mut self.has_forgotten, true) {
            let is_doomed = |vlan| fresh.contains(&vlan) || self.host.network_on(vlan).is_none();
            self.dataplane.forget_addresses(is_doomed).await;
        }
        for vlan in fresh {
            self.dataplane.purge(vlan).await?;
            self.host.confirm_cleared(vlan);
        }
        Ok(())
    }

    /// Removes what no port uses any more. Every tag is right by now, so none still leads to it.
    async fn tidy(&mut self, replica: &Replica) -> Result<(), Error> {
        let is_clean =
            |id| self.dataplane.is_in_step(id) || bridge_row(replica, &self.layout, id).is_none();
        let freed = self.host.freed_vlans();
        if !freed.is_empty() && self.layout.bridges.iter().all(|(id, _)| is_clean(id)) {
            self.dataplane.forget_addresses(|vlan| freed.contains(&vlan)).await;
            for vlan in freed {
                self.dataplane.purge(vlan).await?;
                self.host.confirm_purged(vlan);
            }
        }
        self.dataplane.sweep_iptables(self.host.policy()).await
    }

    /// After a resync, holds the incremental result against a full recompute. The next round
    /// applies any difference.
    async fn recompute(&mut self) -> Result<(), Error> {
        let Some(recomputed) = self.host.recompute_if_due() else { return Ok(()) };
        if recomputed.differences.is_empty() {
            info!("a full recompute agrees with the incremental result");
            return Ok(());
        }
        for difference in &recomputed.differences {
            self.instruments.recompute_differences.add("", 1);
            warn!("a full recompute has corrected {difference}; this is a fault in the agent");
        }
        let written = self.dataplane.write_iptables(self.host.policy(), &recomputed.policy).await;
        self.dataplane.doubt(self.host.policy()).await;
        written
    }

    fn summarize(&mut self, start: Instant) {
        let (summary, now) = (self.host.take_summary(), now());
        summary
            .first_seen
            .iter()
            .for_each(|&seen| self.instruments.plug_time.observe("", now - seen));
        self.instruments.repairs.add("tag", summary.repaired_tags);
        self.instruments.repairs.add("port", std::mem::take(&mut self.link_ports.repairs));
        let [added, updated, removed] =
            [summary.added, summary.updated, summary.removed].map(|ids| ids.len());
        if std::mem::take(&mut self.did_work) || added + updated + removed > 0 {
            self.passes += 1;
            self.instruments.pass_time.observe("", now - start);
            let (number, ms) = (self.passes, (now - start).as_millis());
            info!("pass {number}: added {added}, updated {updated}, removed {removed} in {ms} ms");
        }
    }
}
