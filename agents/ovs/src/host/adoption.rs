//! The first sync: takes over what an earlier agent, ours or Neutron's, left on the switch.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use agent_pipeline::firewall::iptables::Filters;
use agent_pipeline::firewall::{Driver, OpenFlowFirewall};
use agent_pipeline::tunnel;
use agent_rpc::cache::Lookup;
use net_support::Gather;
use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::Flow;
use ovs_lib::ovsdb::{Replica, Vif};
use tracing::{info, warn};

use super::Host;
use super::port::{NETWORK_KEY, SEGMENTATION_KEY, has_linux_bridge, presence_of};
use super::reports::Reported;
use super::vifs::access_vlan;
use crate::Error;
use crate::database::tunnel_ports;
use crate::extension::Attachment;

/// How long a pull may go on failing, while the server answers others, before it stops holding up the
/// first sync. The ports that need it then stay dead, so that one tenant does not stall the host.
const STALL_LIMIT: Duration = Duration::from_secs(300);

/// Tells one pull that keeps failing from a server that is away, which is waited for without limit.
#[derive(Debug, Default)]
pub(super) struct PullFailures {
    first: Option<Instant>,
    others_succeed: bool,
    is_overdue: bool,
}

impl PullFailures {
    pub(super) fn is_overdue(&self) -> bool {
        self.is_overdue
    }

    pub(super) fn note(&mut self, succeeded: bool, now: Instant) {
        match self.first {
            None => self.first = (!succeeded).then_some(now),
            Some(since) if now - since < STALL_LIMIT => {}
            Some(_) if succeeded => self.others_succeed = true,
            Some(_) => self.is_overdue |= self.others_succeed,
        }
    }
}

/// The flows and chains that lead ports into their filters, whichever agent wrote them.
#[derive(Debug, Clone, Default)]
pub(crate) struct Installed {
    /// The integration bridge's dispatch table.
    pub(crate) flows: Vec<Flow>,
    pub(crate) chains: Filters,
}

impl Host {
    /// Whether the server has told all about every port that may be carrying traffic. One that
    /// sealed state does not know was not wired by this agent.
    pub(crate) fn can_sync(&self) -> bool {
        let plugs = self.view.vifs.plugs().iter();
        let mut tagged = plugs.filter(|(_, plug)| access_vlan(&plug.vif.vlan).is_some());
        let is_restored = |name| self.restoration.as_ref().is_some_and(|it| it.covers(name));
        !self.is_held()
            && self.features.named().all(|(name, feature)| feature.is_ready() || is_restored(name))
            && tagged.all(|(&id, _)| {
                self.is_provisional()
                    || self.view.world.is_complete(id)
                    || self.pull_failures.is_overdue && self.view.record(id) != Lookup::Unknown
            })
    }

    /// Fails if a VIF is filtered now. One behind a Linux bridge counts, as iptables may be unreadable.
    pub(crate) fn refuse_to_unfilter(&self, installed: &Installed) -> Result<(), Error> {
        let filters = self.present_filters(installed);
        match filters
            .filter(|&(_, vif, (flows, chains))| flows || chains || has_linux_bridge(vif))
            .count()
        {
            0 => Ok(()),
            ports => Err(Error::WouldUnfilter { ports }),
        }
    }

    /// Keeps the drivers, the local VLANs and the forwarding entries that the switch has, so that
    /// the first plan differs from the switch only where the cloud has changed.
    pub(crate) fn adopt(
        &mut self,
        replica: &Replica,
        installed: &Installed,
        tunnel_flows: &[Flow],
    ) {
        if self.pull_failures.is_overdue {
            warn!("some pulls keep failing; the ports that need them stay dead until they succeed");
        }
        self.keep_drivers(installed);
        self.restore_vlans(installed);
        self.recover_peers(replica, tunnel_flows);
        self.switching.stale.inherit(&self.view, tunnel_flows);
        self.is_synced = true;
        if !self.is_provisional() {
            info!("the first sync is complete, with {} ports", self.port_count());
        }
    }

    /// After the first plan, frees the VLANs that no port took up.
    pub(super) fn end_adoption(&mut self) {
        let vlans = &mut self.view.vlans.manager;
        for vlan in vlans.reserved().collect::<Vec<_>>() {
            vlans.unreserve(vlan);
        }
        vlans.release_unused();
        self.view.world.peers.end_recovery();
    }

    /// Lets go of the chains that Neutron's agent gave trunks' parents. Call it once the flows are
    /// in. Returns whether there were any, in which case their ports must be planned again.
    pub(crate) fn release_chains(&mut self) -> bool {
        let has_chains = !self.placer.leaving_iptables.get().is_empty();
        self.placer.leaving_iptables.set(Default::default());
        has_chains
    }

    /// Each port and its VIF, with whether flows and whether chains are filtering it.
    fn present_filters<'a>(
        &'a self,
        installed: &'a Installed,
    ) -> impl Iterator<Item = (PortId, &'a Vif, (bool, bool))> {
        let with_flows = OpenFlowFirewall::ports_filtered_by(&installed.flows);
        self.view.vifs.plugs().iter().map(move |(&id, plug)| {
            let has_flows = plug.vif.ofport.is_some_and(|ofport| with_flows.contains(&ofport));
            (id, &plug.vif, (has_flows, installed.chains.contains(id)))
        })
    }

    /// Finds the VIFs that only the other driver is filtering.
    fn keep_drivers(&mut self, installed: &Installed) {
        let mut kept = Vec::new();
        for (id, vif, filters) in
            self.present_filters(installed).filter(|it| has_linux_bridge(it.1))
        {
            let (driver, means) = match filters {
                (true, false) if self.firewall.uses(Driver::Hybrid) => (Driver::OpenFlow, "flows"),
                (false, true) if self.firewall.uses(Driver::OpenFlow) => {
                    (Driver::Hybrid, "iptables")
                }
                _ => continue,
            };
            info!("port {id} ({}) stays filtered by {means} until it is plugged again", vif.name);
            kept.push((id, vif.interface, driver));
        }
        kept.into_iter().for_each(|(id, row, driver)| self.placer.keep_driver(id, row, driver));
        let is_parent =
            |id| self.placer.attachments.get(id).and_then(Attachment::instance).is_some();
        let ports = self.view.vifs.plugs().keys().copied();
        let parents = ports.filter(|&id| is_parent(id) && installed.chains.contains(id)).gather();
        self.placer.leaving_iptables.set(parents);
    }

    fn restore_vlans(&mut self, installed: &Installed) {
        let (view, mut claims) = (&mut self.view, Vec::new());
        for (&id, plug) in view.vifs.plugs() {
            let recorded = |key| plug.vif.other_config.get(key);
            if plug.is_ancillary {
                self.reports.reported.set(id, Some(Reported::Adopted));
            } else if let (Some(vlan), Some(segment)) =
                (access_vlan(&plug.vif.vlan), view.world.segment(id))
                && view.record(id).found().is_some_and(|it| presence_of(it, &view.host).is_ok())
                && recorded(NETWORK_KEY) == Some(&segment.network.to_string())
            {
                let number = |key| recorded(key).and_then(|text| text.parse::<u32>().ok());
                let is_renumbered =
                    number(SEGMENTATION_KEY) != segment.segmentation_id.map(|id| id.0);
                let is_retagged = number("tag") != Some(vlan.get().into());
                claims.push(((is_retagged, is_renumbered), id, vlan, segment));
            }
        }
        // Where claims conflict, the first stands: so those whose record still holds go first.
        claims.sort_by_key(|&(doubts, ..)| doubts);
        let vlans = &mut view.vlans.manager;
        for (doubts, id, vlan, segment) in claims {
            match vlans.restore(&segment, vlan) {
                Ok(()) if doubts == (false, false) => {
                    self.reports.reported.set(id, Some(Reported::Adopted));
                }
                Ok(()) => {}
                Err(conflict) => warn!("port {id} cannot keep local VLAN {vlan}: {conflict}"),
            }
        }
        let tags = view.vifs.all().filter_map(|vif| access_vlan(&vif.vlan));
        for vlan in tags.chain(OpenFlowFirewall::vlans_used_by(&installed.flows)) {
            if vlans.by_vlan(vlan).is_none() {
                vlans.reserve(vlan);
            }
        }
    }

    fn recover_peers(&mut self, replica: &Replica, tunnel_flows: &[Flow]) {
        let view = &mut self.view;
        let Some(overlay) = &view.layout.overlay else { return };
        let mut by_vlan = BTreeMap::<LocalVlan, Vec<&Flow>>::new();
        for flow in tunnel_flows {
            if let Some(vlan) = flow.key.matches.get_vlan().and_then(LocalVlan::new) {
                by_vlan.entry(vlan).or_default().push(flow);
            }
        }
        by_vlan.retain(|&vlan, _| view.vlans.manager.by_vlan(vlan).is_some());
        let tunnels = view.tunnels.all();
        let endpoints: BTreeMap<_, _> = tunnels.iter().map(|(&(_, ip), &port)| (port, ip)).gather();
        let recover =
            |(vlan, flows)| (vlan, tunnel::recover(flows, |port| endpoints.get(&port).copied()));
        let mut fdbs: BTreeMap<_, _> = by_vlan.into_iter().map(recover).gather();
        fdbs.retain(|_, fdb| !fdb.endpoints().is_empty());

        let has_moved = tunnel_ports(replica, &view.layout).any(|tunnel| {
            let local_ip = tunnel.interface.options.get("local_ip");
            local_ip.and_then(|ip| ip.parse().ok()) != Some(overlay.local_ip)
        });
        // Only l2population makes flows for remote ports.
        let was_populated = fdbs.values().any(|fdb| fdb.has_ports());
        if has_moved || !fdbs.is_empty() && was_populated != overlay.l2_population {
            info!("local_ip or l2_population may have changed, so every port is reported again");
            self.reports.reported.set_all(BTreeMap::new());
        }
        view.world.peers.recover(tunnels.keys().copied(), fdbs);
    }
}
