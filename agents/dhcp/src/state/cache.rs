//! One network's data, merged from fetches and events that arrive in any order.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem;
use std::net::IpAddr;

use dhcp_driver::{Network, Port, Server};
use net_support::Gather;
use neutron_types::{PortId, SubnetId};

use super::ready::{Lane, ReadyQueue};
use super::view::Reported;
use crate::neutron::{NetworkInfo, PortRecord, Snapshot};

/// A reading of the logical clock that orders fetches and events.
///
/// A fetch is stamped when it starts, and an event when it arrives. So a fetch includes the changes
/// of all events with lower stamps, and may or may not include later ones.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp(u64);

impl Stamp {
    pub(super) fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

/// Recently deleted ports, which no late event or fetch may bring back.
#[derive(Default)]
pub(super) struct Tombstones {
    newer: HashSet<PortId>,
    older: HashSet<PortId>,
}

impl Tombstones {
    /// At least this many deletions are remembered, and at most twice as many.
    const GENERATION: usize = 14_000;

    pub(super) fn insert(&mut self, port: PortId) {
        if self.newer.len() >= Self::GENERATION {
            self.older = mem::take(&mut self.newer);
        }
        self.newer.insert(port);
    }

    pub(super) fn contains(&self, port: PortId) -> bool {
        self.newer.contains(&port) || self.older.contains(&port)
    }
}

struct CachedPort {
    record: PortRecord,
    /// When we learned this version.
    seen: Stamp,
    /// The lane of the ready report that is still to be queued.
    pending_report: Option<Lane>,
    /// Whether the last view serves this version in full.
    in_view: bool,
}

#[derive(Default)]
pub(super) struct Cache {
    /// `None` until the first fetch.
    info: Option<NetworkInfo>,
    /// When the newest merged fetch started.
    as_of: Stamp,
    ports: BTreeMap<PortId, Box<CachedPort>>,
}

impl Cache {
    pub(super) fn info(&self) -> Option<&NetworkInfo> {
        self.info.as_ref()
    }

    pub(super) fn port(&self, id: PortId) -> Option<&Port> {
        self.ports.get(&id).map(|cached| &cached.record.port)
    }

    pub(super) fn ports(&self) -> impl ExactSizeIterator<Item = &Port> + Clone {
        self.ports.values().map(|cached| &cached.record.port)
    }

    pub(super) fn is_unbound(&self, id: PortId) -> bool {
        self.ports.get(&id).is_some_and(|cached| cached.record.unbound)
    }

    pub(super) fn is_outdated(&self, record: &PortRecord) -> bool {
        self.ports.get(&record.port.id).is_some_and(|old| old.record.revision > record.revision)
    }

    /// Stores a port from an event or a reply. Even an outdated or repeated version gets a prompt
    /// ready report, since the server waits for one.
    pub(super) fn put(&mut self, record: PortRecord, seen: Stamp) {
        let pending_report = Lane::of(&record, true);
        let outdated = self.is_outdated(&record);
        match self.ports.get_mut(&record.port.id) {
            Some(newer) if outdated => newer.pending_report = Lane::of(&newer.record, true),
            _ => {
                let cached = CachedPort { record, seen, pending_report, in_view: false };
                self.ports.insert(cached.record.port.id, Box::new(cached));
            }
        }
    }

    pub(super) fn remove(&mut self, port: PortId) {
        self.ports.remove(&port);
    }

    pub(super) fn remove_device(&mut self, device_id: &str) {
        self.ports.retain(|_, cached| cached.record.port.device_id != device_id);
    }

    /// Takes in a fetch that began at `started`, keeping what has been learned since.
    pub(super) fn merge(&mut self, snapshot: Snapshot, started: Stamp, deleted: &Tombstones) {
        if started < self.as_of {
            return;
        }
        self.as_of = started;
        self.info = Some(snapshot.info);

        let mut before = mem::take(&mut self.ports);
        for record in snapshot.ports.into_iter().filter(|r| !deleted.contains(r.port.id)) {
            let id = record.port.id;
            let cached = match before.remove(&id) {
                Some(old) if old.seen > started && old.record.revision >= record.revision => old,
                Some(mut same) if same.record == record => {
                    same.seen = started;
                    same
                }
                old => {
                    let is_alike =
                        |old: &CachedPort| is_served_alike(&old.record.port, &record.port);
                    let is_settled = record.active && old.as_deref().is_some_and(is_alike);
                    let lane = Lane::of(&record, false).filter(|_| !is_settled);
                    let lanes = [old.and_then(|old| old.pending_report), lane];
                    let pending_report = lanes.into_iter().flatten().min();
                    Box::new(CachedPort { record, seen: started, pending_report, in_view: false })
                }
            };
            self.ports.insert(id, cached);
        }
        self.ports.extend(before.into_iter().filter(|(_, old)| old.seen > started));
    }

    /// Whether a fetch that began at `started` shows a change that no event has told of.
    pub(super) fn is_behind(
        &self,
        fetched: &Snapshot,
        started: Stamp,
        deleted: &Tombstones,
    ) -> bool {
        if started < self.as_of {
            return false;
        }
        // Not all of Neutron's own ports are announced.
        let is_tenants = |record: &PortRecord| !record.port.device_owner.starts_with("network:");
        let is_unseen = |new: &PortRecord| match self.ports.get(&new.port.id) {
            Some(old) => {
                old.record.revision < new.revision && !is_served_alike(&old.record.port, &new.port)
            }
            None => !deleted.contains(new.port.id),
        };
        let listed: HashSet<PortId> = fetched.ports.iter().map(|record| record.port.id).collect();
        let is_gone =
            |old: &CachedPort| old.seen < started && !listed.contains(&old.record.port.id);
        self.info.as_ref().is_none_or(|info| info.network != fetched.info.network)
            || fetched.ports.iter().any(|new| is_tenants(new) && is_unseen(new))
            || self.ports.values().any(|old| is_tenants(&old.record) && is_gone(old))
    }

    /// Whether the cache shows that an event was missed: a port in an unknown subnet, or two ports
    /// with one address. Only data from events counts, so a fetch always clears the gap.
    pub(super) fn has_gaps(&self) -> bool {
        let Some(NetworkInfo { network, .. }) = &self.info else { return false };
        let known: HashSet<SubnetId> = network.all_subnets().map(|s| s.id).collect();
        let owners = self.owners();
        self.ports.values().any(|cached| {
            let Port { id, fixed_ips, .. } = &cached.record.port;
            fixed_ips.iter().any(|ip| {
                let (seen, owner) = owners[&ip.ip_address];
                seen > self.as_of && (owner != *id || !known.contains(&ip.subnet_id))
            })
        })
    }

    /// Each address belongs to the port that we last saw with it.
    fn owners(&self) -> HashMap<IpAddr, (Stamp, PortId)> {
        let mut owners = HashMap::with_capacity(self.ports.len());
        for (&id, cached) in &self.ports {
            for ip in &cached.record.port.fixed_ips {
                let owner = owners.entry(ip.ip_address).or_insert((cached.seen, id));
                *owner = (cached.seen, id).max(*owner);
            }
        }
        owners
    }

    /// The network for the driver, with DHCP on for the `covered` subnets only. Notes which
    /// ports it serves in full, for [`take_reports`](Self::take_reports).
    pub(super) fn view(&mut self, servers: Vec<Server>, covered: &[SubnetId]) -> Option<Network> {
        let mut network = self.info.as_ref()?.network.clone();
        // A port on a segment with its own DHCP port is reported by that segment's agent. Any other
        // segment reaches this host through a relay.
        let dhcp_ports = Vec::from_iter(self.ports().filter(|it| it.is_dhcp()));
        let is_relayed = |id| !dhcp_ports.iter().any(|port| is_in(port, id));
        let local = network.subnets.iter().filter(|s| !s.enable_dhcp || covered.contains(&s.id));
        let others =
            network.non_local_subnets.iter().filter(|s| !s.enable_dhcp || is_relayed(s.id));
        let satisfied: HashSet<SubnetId> = local.chain(others).map(|s| s.id).collect();
        for subnet in &mut network.subnets {
            subnet.enable_dhcp &= covered.contains(&subnet.id);
        }

        let owners = self.owners();
        network.servers = servers;
        network.ports.reserve_exact(self.ports.len());
        for cached in self.ports.values_mut() {
            let mut port = cached.record.port.clone();
            port.fixed_ips.retain(|ip| owners[&ip.ip_address].1 == port.id);
            let served = port.fixed_ips.iter().filter(|ip| satisfied.contains(&ip.subnet_id));
            cached.in_view = served.count() == cached.record.port.fixed_ips.len();
            network.ports.push(port);
        }
        Some(network)
    }

    /// The ACTIVE ports that need no report.
    pub(super) fn reported(&self, queue: &ReadyQueue) -> Reported {
        let is_reported = |id: PortId, cached: &CachedPort| {
            let record = &cached.record;
            let has_no_report = cached.pending_report.is_none() && !queue.contains(id);
            record.active && Lane::of(record, false).is_some() && has_no_report
        };
        let reported = self.ports.iter().filter(|(id, cached)| is_reported(**id, cached));
        reported.map(|(&id, cached)| (id, cached.record.revision)).gather()
    }

    /// Drops the reports of ACTIVE ports that have not changed since an earlier run reported them.
    pub(super) fn spare_reports(&mut self, reported: Reported) {
        for (id, revision) in reported {
            if let Some(cached) =
                self.ports.get_mut(&id).filter(|it| it.record.revision == revision)
            {
                cached.pending_report.take_if(|lane| *lane == Lane::Active);
            }
        }
    }

    /// Takes the pending reports of the ports that the last view serves, except ports in
    /// `unserved`.
    pub(super) fn take_reports(&mut self, unserved: &BTreeSet<SubnetId>) -> Vec<(PortId, Lane)> {
        let is_served = |port: &Port| !unserved.iter().any(|&subnet| is_in(port, subnet));
        let served =
            self.ports.iter_mut().filter(|(_, it)| it.in_view && is_served(&it.record.port));
        served.filter_map(|(&id, cached)| Some((id, cached.pending_report.take()?))).collect()
    }
}

/// Whether DHCP and DNS answer the same for both versions of a port. The server sends no event for
/// a change of status or binding, and keeps its lists in no order.
fn is_served_alike(one: &Port, other: &Port) -> bool {
    fn same_items<T: PartialEq>(one: &[T], other: &[T]) -> bool {
        one.len() == other.len() && one.iter().all(|item| other.contains(item))
    }
    one.mac_address == other.mac_address
        && same_items(&one.fixed_ips, &other.fixed_ips)
        && same_items(&one.extra_dhcp_opts, &other.extra_dhcp_opts)
        && same_items(&one.dns_assignment, &other.dns_assignment)
}

pub(super) fn is_in(port: &Port, subnet: SubnetId) -> bool {
    port.addresses_in(subnet).next().is_some()
}
