//! Decides each port's fate, opens its gate, and reports it.

use std::time::{Duration, Instant};

use agent_pipeline::firewall::{Driver, FilteredPort};
use agent_pipeline::{Owner, direct, integration};
use agent_rpc::cache::Lookup;
use agent_rpc::resources::{Port, PortStatus};
use neutron_types::PortId;
use ovs_lib::flow::Flow;
use tracing::{debug, info, warn};
use vlan_manager::Segment;

use super::Host;
use super::binding::{
    Dead, Path, Presence, is_bound_to, moves_with_its_router, presence_of, segment_of,
};
use super::drivers::{driver_of, has_linux_bridge};
use super::filter::address_pair;
use super::port::{Live, Told, Wiring, access_vlan};
use super::status::Status;
use crate::config::BridgeId;
use crate::extension::WiredPort;
use crate::hybrid::Protection;
use crate::switch::{Topology, trunk};

/// How long a wired port keeps its old groups while a new one is fetched. After that it is filtered
/// by what is known, so that a server that does not answer cannot put off a revocation for good.
const PATIENCE: Duration = Duration::from_secs(10);

impl Host {
    pub(super) fn reconsider(&mut self, id: PortId, topology: &Topology, now: Instant) {
        self.vifs.unverified.insert(id);
        self.unsettled.insert(id);
        self.touch_segment(id);
        let state = self.decide(id, topology, now);
        self.touch_segment(id);
        if !state.as_ref().is_ok_and(|live| live.wiring.is_some()) {
            self.unwire(id, state.as_ref().is_err_and(|dead| matches!(dead, Dead::Policy(_))));
        }
        let Some(port) = self.ports.get_mut(&id) else {
            return;
        };
        if let Some(record) = self.cache.port(id).found() {
            let is_inactive_here =
                record.bindings.iter().any(|binding| binding.host == self.name && !binding.active);
            port.is_evicted = port.was_bound && is_inactive_here && state == Err(Dead::Elsewhere);
            port.was_bound |= is_bound_to(record, &self.name);
        }
        if port.state == state {
            return;
        }
        let name = &port.vif.name;
        match &state {
            Ok(Live { wiring: Some(wiring), .. }) => {
                info!("port {id} ({name}) is on local VLAN {}", wiring.vlan)
            }
            Ok(_) => info!("port {id} ({name}) is on an ancillary bridge"),
            Err(Dead::Waiting) => debug!("port {id} ({name}) waits for its details"),
            Err(dead) if dead.is_failure() => warn!("port {id} ({name}) stays dead: {dead}"),
            Err(dead) => info!("port {id} ({name}) is dead: {dead}"),
        }
        if port.wiring().map(|old| old.vlan)
            != state.as_ref().ok().and_then(|new| Some(new.wiring?.vlan))
        {
            port.is_open = false;
        }
        port.state = state;
        self.tally.updated.insert(port.vif.id.clone());
    }

    /// Gives up all that a port holds. One that is past a limit keeps its groups, to be checked again.
    pub(super) fn unwire(&mut self, id: PortId, keep_groups: bool) {
        self.touch_segment(id);
        self.vlans.detach(id);
        self.extensions.remove_port(id, &mut self.ledgers[BridgeId::INTEGRATION]);
        self.ledgers[BridgeId::INTEGRATION].remove(Owner::Direct(id));
        if !keep_groups {
            self.filter.remove_port(id);
        }
        self.patience.remove(&id);
        self.ports.entry(id).and_modify(|port| port.is_partial = false);
    }

    /// A segment's routing depends on all its ports.
    fn touch_segment(&mut self, id: PortId) {
        if let (Some(routers), Some(mapping)) = (&mut self.routers, self.vlans.by_port(id)) {
            routers.dirty.insert(mapping.vlan);
        }
    }

    fn decide(&mut self, id: PortId, topology: &Topology, now: Instant) -> Result<Live, Dead> {
        let local = self.ports.get(&id).ok_or(Dead::Unknown)?;
        let is_failing_over =
            |record: &Port| moves_with_its_router(record) && record.admin_state_up;
        let presence = match presence_of(&self.cache, id, &self.name) {
            // The server unbinds a router's ports on their way to its new host, where they are in use.
            Err(Dead::Unbound)
                if local.wiring().is_some()
                    && self.cache.port(id).found().is_some_and(is_failing_over) =>
            {
                return local.state.clone();
            }
            presence => presence?,
        };
        if local.is_ancillary {
            return Ok(Live { presence, wiring: None });
        }
        let segment = segment_of(&self.cache, id).ok_or(Dead::Unbound)?;
        let path = Path::of(&segment, &self.layout)?;
        let is_complete = self.cache.is_complete(id);
        if !is_complete && (local.wiring().is_none() || local.is_partial) {
            return Err(Dead::Waiting);
        }

        self.follow_segmentation_id(id, &segment);
        let attached = self.vlans.attach(id, &segment)?;
        self.leftovers.zones.extend(attached.is_new.then_some(attached.vlan));

        let (Some(local), Some(record)) = (self.ports.get_mut(&id), self.cache.port(id).found())
        else {
            return Err(Dead::Unknown);
        };
        let ofport = local.vif.ofport.ok_or(Dead::Waiting)?;
        let mut filtered =
            FilteredPort::new(ofport, attached.vlan, local.vif.mac.unwrap_or(record.mac));
        filtered.uplink = path.bridge().and_then(|bridge| topology.links[bridge].inner);
        describe(&mut filtered, record, presence);
        let instance_vif =
            self.trunks.as_ref().and_then(|it| it.instance_vif(id)).unwrap_or(&local.vif);
        filtered.has_linux_bridge =
            has_linux_bridge(instance_vif) && !self.leaving_iptables.contains(&id);
        filtered.driver = driver_of(&self.filter, &local.vif, local.kept_driver);
        local.was_unfiltered = !self.filter.policy().filters(&filtered);
        local.is_direct_stale = true;

        let network = self.cache.network(record.network_id).found();
        let qos_policy = record.qos_policy_id.or(network.and_then(|network| network.qos_policy_id));
        let qos_policy = qos_policy.map_or(Lookup::Absent, |policy| self.cache.qos_policy(policy));
        // While a new policy is fetched, the old one's limits hold.
        if qos_policy != Lookup::Unknown || !self.extensions.enforce_qos() {
            let wired = WiredPort {
                record,
                network,
                qos_policy: qos_policy.found(),
                ofport,
                mac: filtered.mac,
                vlan: filtered.vlan,
                uplink: filtered.uplink,
                is_on_physical_network: matches!(path, Path::Provider(..)),
                is_trunk_member: trunk::is_patch_name(&local.vif.name),
            };
            self.extensions.set_port(&wired, &mut self.ledgers[BridgeId::INTEGRATION]);
        }

        let is_partial = local.is_untagged() && self.filter.ration_pairs(id, &mut filtered);
        let deadline = self.patience.remove(&id).unwrap_or(now + PATIENCE);
        if !is_complete && now < deadline {
            self.patience.insert(id, deadline);
            self.filter.set_port_with_old_groups(id, filtered)?;
        } else {
            self.filter.set_port(&self.cache, id, filtered)?;
        }
        self.dirty.extend(is_partial.then_some(id));
        local.is_partial = is_partial;
        Ok(Live { presence, wiring: Some(Wiring { vlan: attached.vlan, path }) })
    }

    /// When all of a segment's ports get another segmentation id, they keep their local VLAN, and
    /// with it their connections.
    fn follow_segmentation_id(&mut self, id: PortId, wanted: &Segment) {
        let Some(mapping) = self.vlans.by_port(id) else {
            return;
        };
        let mut renumbered = mapping.segment.clone();
        renumbered.segmentation_id = wanted.segmentation_id;
        let all_move = || {
            mapping
                .vif_ports
                .iter()
                .all(|&port| segment_of(&self.cache, port).as_ref() == Some(wanted))
        };
        if mapping.segment != *wanted && renumbered == *wanted && all_move() {
            // If the new id already has a VLAN, the ports move to that one instead.
            let _ =
                self.vlans.change_segmentation_id(mapping.segment.key(), wanted.segmentation_id);
        }
    }

    /// Shuts out every VIF but those whose tag is right and whose filter is in place.
    ///
    /// Call it only when the switch has applied all that its database says.
    pub(crate) fn gate<'a>(&mut self, protection: impl Fn(PortId) -> Protection<'a>) {
        // iptables can fail, or be repaired, for a port that has not changed.
        if self.filter.uses(Driver::Hybrid) || self.has_kept_iptables {
            self.unsettled = self.ports.keys().copied().collect();
        }
        let mut shut: Vec<_> = self.vifs.strangers().filter_map(|vif| vif.ofport).collect();
        for &id in &self.unsettled {
            let Some(port) = self.ports.get_mut(&id).filter(|port| !port.is_ancillary) else {
                continue;
            };
            let vlan = port.wiring().map(|wiring| wiring.vlan);
            let is_tagged = vlan.is_some() && access_vlan(&port.vif) == vlan;
            if port.is_open && !is_tagged {
                self.tally.repaired_tags += 1;
                warn!("repaired the VLAN of port {id} ({}), which was altered", port.vif.name);
            }
            let is_protected = protection(id).is_safe() && !port.is_partial;
            let was_protected = std::mem::replace(&mut port.is_protected, is_protected);
            self.vifs.unverified.extend((was_protected != port.is_protected).then_some(id));
            let was_open = std::mem::replace(&mut port.is_open, is_tagged && port.is_protected);
            if let Some(routers) = self.routers.as_mut().filter(|_| was_open != port.is_open) {
                routers.dirty.extend(vlan);
            }
            // Direct delivery ignores tags, so it must not lead to a VIF that is shut out.
            if self.is_direct
                && (std::mem::take(&mut port.is_direct_stale) || was_open != port.is_open)
            {
                let filtered = self.filter.policy().port(id).filter(|_| port.is_open);
                self.ledgers[BridgeId::INTEGRATION]
                    .set(Owner::Direct(id), filtered.into_iter().flat_map(direct_flows));
            }
            shut.extend(port.vif.ofport.filter(|_| !port.is_open));
        }
        self.ledgers[BridgeId::INTEGRATION]
            .set(Owner::Gate, shut.into_iter().map(integration::gate));
        self.route_segments();
    }

    /// Queues the status reports that are now true.
    ///
    /// Call it when the integration bridge has confirmed its flows. `is_usable` says whether
    /// another bridge has too, and has its link and its tunnels.
    pub(crate) fn settle<'a>(
        &mut self,
        protection: impl Fn(PortId) -> Protection<'a>,
        is_usable: impl Fn(BridgeId) -> bool,
    ) {
        self.unsettled.retain(|&id| {
            let Some(port) = self.ports.get_mut(&id) else { return false };
            let can_forward = |wiring: Wiring| {
                let is_registered = match wiring.path {
                    Path::Tunnel(_, kind, _) => self.peers.is_registered(kind),
                    _ => true,
                };
                is_registered && wiring.path.bridge().is_none_or(&is_usable)
            };
            let is_working = |wiring| {
                port.is_open && protection(id) == Protection::Current && can_forward(wiring)
            };
            let works = port.wiring().is_none_or(is_working);
            self.tally.plugged_at.extend(port.plugged_at.take_if(|_| works && port.is_open));
            let is_broken = match &port.state {
                Ok(_) => matches!(protection(id), Protection::Refused(_)),
                Err(dead) => dead.is_failure() || *dead == Dead::AdminDown,
            };
            let report = match (self.cache.port(id).found(), port.state.as_ref()) {
                (Some(record), _) if is_broken => port.report_broken(record, &self.name),
                (Some(record), Ok(&live)) if works => port.report_working(live, record),
                (Some(_), Ok(_)) => None,
                _ => {
                    self.status.withdraw(id);
                    port.told = Told::Nothing;
                    None
                }
            };
            match report {
                Some(Status::Down) => self.status.down(id),
                Some(_) => {
                    self.status.up(id);
                    port.wiring().inspect(|wiring| self.peers.port_came_up(wiring.vlan));
                }
                None => {}
            }
            // A new revision alone marks no port, but may mean that the server undid a report.
            let is_active = |record: &Port| record.status == PortStatus::Active;
            let is_told = self.status.has(id) || self.cache.port(id).found().is_some_and(is_active);
            !(works && port.state.is_ok() && is_told)
        });
    }
}

fn describe(filtered: &mut FilteredPort, record: &Port, presence: Presence) {
    filtered.fixed_ips = record.fixed_ips.iter().map(|fixed| fixed.ip).collect();
    filtered.address_pairs = record.address_pairs.iter().map(address_pair).collect();
    filtered.groups = record.security_groups.iter().copied().collect();
    filtered.port_security = record.port_security;
    filtered.trusted = record.device_owner.starts_with("network:");
    filtered.replicated =
        matches!(presence, Presence::Arriving | Presence::Leaving | Presence::Visiting)
            || moves_with_its_router(record);
}

fn direct_flows(port: &FilteredPort) -> Vec<Flow> {
    let pairs = port.address_pairs.iter().map(|pair| pair.mac()).filter(|&mac| mac != port.mac);
    let shared = pairs.chain(port.replicated.then_some(port.mac));
    let mut flows: Vec<_> = shared.map(|mac| direct::shared_address(mac, port.vlan)).collect();
    if !port.replicated {
        flows.extend(direct::port(port.ofport, port.mac, port.vlan, port.uplink));
    }
    flows
}
