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

/// A wired port: Neutron's record, and its place on the switch.
type Wired<'a> = (&'a Port, &'a FilteredPort);

impl Host {
    /// Writes the flows of distributed routing, where they may have changed.
    pub(super) fn route(&mut self, topology: &Topology, links_changed: bool) {
        let Some(routers) = &mut self.routers else {
            return;
        };
        let Some(own) = routers.own else { return };
        let mut dirty = std::mem::take(&mut routers.dirty);
        if std::mem::take(&mut routers.is_changed) || links_changed {
            let peers: Vec<_> = routers
                .all
                .iter()
                .copied()
                .filter(|&mac| mac != own)
                .collect();
            let mut classifiers = Vec::new();
            for (id, bridge) in self.layout.bridges.iter() {
                let (Some(uplink), ends) = (bridge.role.uplink(), topology.links[id]) else {
                    continue;
                };
                classifiers.extend(
                    ends.inner
                        .into_iter()
                        .flat_map(|end| dvr::classify(uplink, end, own, &peers)),
                );
                let bypasses = ends
                    .outer
                    .into_iter()
                    .flat_map(|end| dvr::bypass_learning(uplink, end, &peers));
                self.ledgers[id].set(Owner::DvrHosts, bypasses);
            }
            self.ledgers[BridgeId::INTEGRATION].set(Owner::DvrHosts, classifiers);
            dirty.extend(self.vlans.iter().map(|mapping| mapping.vlan));
        }

        for vlan in dirty {
            self.ledgers
                .iter_mut()
                .for_each(|(_, ledger)| ledger.remove(Owner::Dvr(vlan)));
            let Some(mapping) = self.vlans.by_vlan(vlan) else {
                continue;
            };
            let (bridge, uplink, provider_vlan) = match Path::of(&mapping.segment, &self.layout) {
                Ok(Path::Tunnel(bridge, ..)) => (bridge, Uplink::Tunnel, None),
                Ok(Path::Provider(bridge, tag)) => (bridge, Uplink::Physical, tag),
                _ => continue,
            };
            let wired = |&id| Some((self.cache.port(id).found()?, self.filter.policy().port(id)?));
            let (interfaces, others): (Vec<Wired<'_>>, Vec<_>) = mapping
                .vif_ports
                .iter()
                .filter_map(wired)
                .partition(|(record, _)| record.device_owner == ROUTER_INTERFACE);

            let conceal = |(_, interface): &Wired<'_>| {
                dvr::conceal(uplink, vlan, interface.mac, &interface.fixed_ips, own)
            };
            self.ledgers[bridge].set(Owner::Dvr(vlan), interfaces.iter().flat_map(conceal));
            let Some(link) = topology.links[bridge].inner else {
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

/// The flows for what other hosts send to a segment's router interfaces, and route to its other ports.
fn inbound(arrival: Arrival, interfaces: &[Wired<'_>], others: &[Wired<'_>]) -> Vec<Flow> {
    let mut flows = Vec::new();
    for (index, (_, interface)) in interfaces.iter().enumerate() {
        flows.extend(dvr::replies(
            arrival,
            interface.ofport,
            interface.mac,
            index == 0,
        ));
    }
    // A port's own address comes first, so that another's address pair cannot draw its packets away.
    let mut owned = BTreeMap::<MacAddr, (MacAddr, Vec<OfPort>)>::new();
    let mut paired = owned.clone();
    for (record, port) in others {
        let is_on = |subnet| {
            record
                .fixed_ips
                .iter()
                .any(|fixed| fixed.subnet_id == subnet)
        };
        let serves = |(interface, _): &&Wired<'_>| {
            interface
                .fixed_ips
                .iter()
                .any(|fixed| is_on(fixed.subnet_id))
        };
        let Some((_, gateway)) = interfaces.iter().find(serves).or(interfaces.first()) else {
            break;
        };
        owned.insert(port.mac, (gateway.mac, vec![port.ofport]));
        let macs: BTreeSet<_> = port.address_pairs.iter().map(|pair| pair.mac()).collect();
        for mac in macs.into_iter().filter(|mac| !mac.is_multicast()) {
            paired
                .entry(mac)
                .or_insert((gateway.mac, Vec::new()))
                .1
                .push(port.ofport);
        }
    }
    paired.append(&mut owned);
    flows.extend(
        paired
            .iter()
            .flat_map(|(&mac, (gateway, vifs))| dvr::deliver(arrival, *gateway, mac, vifs)),
    );
    flows
}
