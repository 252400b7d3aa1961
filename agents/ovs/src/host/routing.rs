//! Distributed routing: the hosts' DVR MACs, and the flows of each segment that has a local router.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use agent_pipeline::Owner;
use agent_pipeline::dvr::{self, Arrival, Uplink};
use agent_pipeline::firewall::FilteredPort;
use agent_pipeline::physical::ProviderSegment;
use agent_rpc::notify::DvrMac;
use agent_rpc::resources::Port;
use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{Flow, OfPort};

use super::Host;
use super::binding::Path;
use crate::backoff::Backoff;
use crate::config::BridgeId;
use crate::switch::Topology;

const ROUTER_INTERFACE: &str = "network:router_interface_distributed";

#[derive(Debug, Default)]
pub(super) struct Routers {
    /// This host's DVR MAC, once the server has given it.
    own: Option<MacAddr>,
    /// Every host's, ours included.
    all: Vec<MacAddr>,
    is_current: bool,
    is_fetching: bool,
    retry: Backoff,
    /// Whether the flows for those addresses must be written again.
    pub(super) is_changed: bool,
    /// The segments whose ports have changed.
    pub(super) dirty: BTreeSet<LocalVlan>,
}

impl Routers {
    pub(super) fn is_known(&self) -> bool {
        self.own.is_some()
    }

    pub(super) fn invalidate(&mut self) {
        self.is_current = false;
        self.retry.reset();
    }

    /// Takes the server's announcement. Two can overtake each other, so the list is also fetched again.
    pub(super) fn announce(&mut self, hosts: &[DvrMac]) {
        self.all.extend(hosts.iter().map(|host| host.mac_address));
        self.all.sort_unstable();
        self.all.dedup();
        self.is_changed = true;
        self.invalidate();
    }

    pub(super) fn start_fetch(&mut self, now: Instant) -> bool {
        let is_due = !self.is_current && !self.is_fetching && self.retry.is_ready(now);
        if is_due {
            (self.is_current, self.is_fetching) = (true, true);
        }
        is_due
    }

    pub(super) fn finish_fetch(&mut self, answer: Option<(MacAddr, Vec<MacAddr>)>, now: Instant) {
        self.is_fetching = false;
        let Some((own, mut all)) = answer else {
            self.is_current = false;
            return self.retry.failed(now);
        };
        // An announcement that came meanwhile may be newer. The next fetch settles it.
        if !self.is_current {
            all.append(&mut self.all);
        }
        all.sort_unstable();
        all.dedup();
        (self.own, self.all, self.is_changed) = (Some(own), all, true);
        self.retry.reset();
    }

    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        self.retry.pending(now)
    }
}

/// A wired port.
struct Wired<'a> {
    record: &'a Port,
    place: &'a FilteredPort,
    /// Its OpenFlow port, once its gate is open. Routed packets are output to it whatever its tag,
    /// so until then they would reach a guest that may have no filter.
    outlet: Option<OfPort>,
}

impl Host {
    /// Writes the flows for the hosts' DVR MACs, if they may have changed.
    pub(super) fn route_hosts(&mut self, topology: &Topology, links_changed: bool) {
        let Some(routers) = &mut self.routers else { return };
        let Some(own) = routers.own else { return };
        if !(std::mem::take(&mut routers.is_changed) || links_changed) {
            return;
        }
        let peers: Vec<_> = routers.all.iter().copied().filter(|&mac| mac != own).collect();
        let mut classifiers = Vec::new();
        for (id, bridge) in self.layout.bridges.iter() {
            let (Some(uplink), ends) = (bridge.role.uplink(), topology.links[id]) else { continue };
            let classify = |end| dvr::classify(uplink, end, own, &peers);
            classifiers.extend(ends.inner.into_iter().flat_map(classify));
            let bypass = |end| dvr::bypass_learning(uplink, end, &peers);
            self.ledgers[id].set(Owner::DvrHosts, ends.outer.into_iter().flat_map(bypass));
        }
        self.ledgers[BridgeId::INTEGRATION].set(Owner::DvrHosts, classifiers);
        routers.dirty.extend(self.vlans.iter().map(|mapping| mapping.vlan));
    }

    /// Writes the flows of the segments whose ports or gates have changed.
    pub(super) fn route_segments(&mut self) {
        let Some(routers) = &mut self.routers else { return };
        let Some(own) = routers.own else { return };
        for vlan in std::mem::take(&mut routers.dirty) {
            self.ledgers.iter_mut().for_each(|(_, ledger)| ledger.remove(Owner::Dvr(vlan)));
            let Some(mapping) = self.vlans.by_vlan(vlan) else { continue };
            let (bridge, uplink, provider_vlan) = match Path::of(&mapping.segment, &self.layout) {
                Ok(Path::Tunnel(bridge, ..)) => (bridge, Uplink::Tunnel, None),
                Ok(Path::Provider(bridge, tag)) => (bridge, Uplink::Physical, tag),
                _ => continue,
            };
            let wired = |&id| {
                let place = self.filter.policy().port(id)?;
                let outlet = self.ports.get(&id)?.is_open.then_some(place.ofport);
                Some(Wired { record: self.cache.port(id).found()?, place, outlet })
            };
            let (interfaces, others): (Vec<_>, Vec<_>) = mapping
                .vif_ports
                .iter()
                .filter_map(wired)
                .partition(|port| port.record.device_owner == ROUTER_INTERFACE);

            let conceal = |Wired { place, .. }: &Wired<'_>| {
                dvr::conceal(uplink, vlan, place.mac, &place.fixed_ips, own)
            };
            self.ledgers[bridge].set(Owner::Dvr(vlan), interfaces.iter().flat_map(conceal));
            let Some(link) = interfaces.first().and_then(|first| first.place.uplink) else {
                continue;
            };
            let arrival = match uplink {
                Uplink::Tunnel => Arrival::from_tunnel(link, vlan),
                Uplink::Physical => {
                    Arrival::from_physical(link, ProviderSegment::new(vlan, provider_vlan))
                }
            };
            self.ledgers[BridgeId::INTEGRATION]
                .set(Owner::Dvr(vlan), inbound(arrival, &interfaces, &others));
        }
    }
}

/// The flows for what other hosts send to a segment's router interfaces, and route to its other
/// ports.
fn inbound(arrival: Arrival, interfaces: &[Wired<'_>], others: &[Wired<'_>]) -> Vec<Flow> {
    let mut flows = Vec::new();
    for (index, Wired { place, .. }) in interfaces.iter().enumerate() {
        flows.extend(dvr::replies(arrival, place.ofport, place.mac, index == 0));
    }
    let mut owned = BTreeMap::<MacAddr, (MacAddr, Vec<OfPort>)>::new();
    let mut paired = owned.clone();
    for Wired { record, place, outlet } in others {
        let is_on = |subnet| record.fixed_ips.iter().any(|fixed| fixed.subnet_id == subnet);
        let serves = |interface: &&Wired<'_>| {
            interface.record.fixed_ips.iter().any(|fixed| is_on(fixed.subnet_id))
        };
        let Some(gateway) = interfaces.iter().find(serves).or(interfaces.first()) else { break };
        let gateway = gateway.place.mac;
        owned.insert(place.mac, (gateway, Vec::from_iter(*outlet)));
        let macs: BTreeSet<_> = place.address_pairs.iter().map(|pair| pair.mac()).collect();
        for mac in macs.into_iter().filter(|mac| !mac.is_multicast()) {
            paired.entry(mac).or_insert((gateway, Vec::new())).1.extend(*outlet);
        }
    }
    // A port's own address wins, so that another's address pair cannot draw its packets away.
    paired.append(&mut owned);
    for (&mac, (gateway, vifs)) in paired.iter().filter(|(_, (_, vifs))| !vifs.is_empty()) {
        flows.extend(dvr::deliver(arrival, *gateway, mac, vifs));
    }
    flows
}
