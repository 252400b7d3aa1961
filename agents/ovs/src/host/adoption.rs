//! The first sync: takes over what an earlier agent, ours or Neutron's, left on the switch.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use agent_pipeline::tunnel;
use agent_rpc::cache::Lookup;
use neutron_types::LocalVlan;
use ovs_lib::flow::Flow;
use ovs_lib::ovsdb::Replica;
use tracing::{info, warn};

use super::Host;
use super::binding::{presence_of, segment_of};
use super::port::{Told, access_vlan};
use super::vifs::{NETWORK_KEY, SEGMENTATION_KEY};
use crate::switch::{Topology, tunnel_ports};

/// How long a pull may go on failing, while the server answers others, before it stops holding up the
/// first sync. The ports that need it then stay dead, so that one tenant does not stall the host.
const STALL_LIMIT: Duration = Duration::from_secs(300);

/// Tells one pull that keeps failing from a server that is away, which is waited for without limit.
#[derive(Debug, Default)]
pub(super) struct Stall {
    first_failure: Option<Instant>,
    others_succeed: bool,
    is_overdue: bool,
}

impl Stall {
    pub(super) fn note_pull(&mut self, succeeded: bool, now: Instant) {
        match self.first_failure {
            None => self.first_failure = (!succeeded).then_some(now),
            Some(since) if now - since < STALL_LIMIT => {}
            Some(_) if succeeded => self.others_succeed = true,
            Some(_) => self.is_overdue |= self.others_succeed,
        }
    }
}

impl Host {
    /// Whether the server has told all about every port that may be carrying traffic.
    pub(crate) fn can_sync(&self) -> bool {
        if self.routers.is_some() && !self.is_distributed() {
            return false;
        }
        let mut tagged = self.ports.iter().filter(|(_, port)| access_vlan(&port.vif).is_some());
        tagged.all(|(&id, _)| {
            self.cache.is_complete(id)
                || self.stall.is_overdue && self.cache.port(id) != Lookup::Unknown
        })
    }

    /// Keeps the local VLANs and the forwarding entries that the switch has, so that the first plan
    /// differs from the switch only where the cloud has changed.
    pub(crate) fn adopt(&mut self, replica: &Replica, topology: &Topology, tunnel_flows: &[Flow]) {
        if self.stall.is_overdue {
            warn!("some pulls keep failing; the ports that need them stay dead until they succeed");
        }
        self.restore_vlans();

        let mut by_vlan = BTreeMap::<LocalVlan, Vec<&Flow>>::new();
        for flow in tunnel_flows {
            if let Some(vlan) = flow.key.matches.get_vlan().and_then(LocalVlan::new) {
                by_vlan.entry(vlan).or_default().push(flow);
            }
        }
        by_vlan.retain(|&vlan, _| self.vlans.by_vlan(vlan).is_some());
        let endpoints: BTreeMap<_, _> =
            topology.tunnels.iter().map(|(&(_, ip), &port)| (port, ip)).collect();
        let recover =
            |(vlan, flows)| (vlan, tunnel::recover(flows, |port| endpoints.get(&port).copied()));
        let mut fdbs: BTreeMap<_, _> = by_vlan.into_iter().map(recover).collect();
        fdbs.retain(|_, fdb| !fdb.endpoints().is_empty());

        if let Some(overlay) = &self.layout.overlay {
            let local_ip = Some(overlay.local_ip);
            let has_moved = tunnel_ports(replica, &self.layout).any(|tunnel| {
                tunnel.interface.options.get("local_ip").and_then(|ip| ip.parse().ok()) != local_ip
            });
            // Only l2population makes flows for remote ports.
            let was_populated = fdbs.values().any(|fdb| fdb.has_ports());
            if has_moved || !fdbs.is_empty() && was_populated != overlay.l2_population {
                info!(
                    "local_ip or l2_population may have changed, so every port is reported again"
                );
                self.ports.values_mut().for_each(|port| port.told = Told::Nothing);
            }
        }
        self.peers.recover(topology.tunnels.keys().copied(), fdbs);
        self.dirty.extend(self.ports.keys());
        self.is_synced = true;
    }

    /// After the first plan, frees the VLANs that no port took up.
    pub(super) fn end_adoption(&mut self) {
        for vlan in self.vlans.reserved().collect::<Vec<_>>() {
            self.vlans.unreserve(vlan);
        }
        self.vlans.release_unused();
    }

    fn restore_vlans(&mut self) {
        let mut claims = Vec::new();
        for (&id, port) in &mut self.ports {
            if port.is_ancillary {
                port.told = Told::Adopted;
            } else if let (Some(vlan), Some(segment)) =
                (access_vlan(&port.vif), segment_of(&self.cache, id))
                && presence_of(&self.cache, id, &self.name).is_ok()
                && port.vif.other_config.get(NETWORK_KEY) == Some(&segment.network.to_string())
            {
                let recorded =
                    |key| port.vif.other_config.get(key).and_then(|text| text.parse::<u32>().ok());
                let is_renumbered =
                    recorded(SEGMENTATION_KEY) != segment.segmentation_id.map(|id| id.0);
                let is_retagged = recorded("tag") != Some(vlan.get().into());
                claims.push(((is_retagged, is_renumbered), id, vlan, segment));
            }
        }
        // Where claims conflict, the first stands: so those whose record still holds go first.
        claims.sort_by_key(|&(doubts, ..)| doubts);
        for (doubts, id, vlan, segment) in claims {
            match (self.vlans.restore(&segment, vlan), self.ports.get_mut(&id)) {
                (Ok(()), Some(port)) if doubts == (false, false) => port.told = Told::Adopted,
                (Err(conflict), _) => warn!("port {id} cannot keep local VLAN {vlan}: {conflict}"),
                _ => {}
            }
        }
        let unclaimed = self
            .vifs
            .all()
            .filter_map(access_vlan)
            .filter(|&vlan| self.vlans.by_vlan(vlan).is_none());
        for vlan in unclaimed.collect::<Vec<_>>() {
            self.vlans.reserve(vlan);
        }
    }
}
