//! The host's state, and what follows from it. Pure: no I/O, and time is an argument.
//!
//! Two inputs feed it: the server, through the resource cache and the tunnel notifications, and
//! the switch, through scans of its database. [`Host::plan`] turns them into desired flows,
//! [`Host::plan_vifs`] into database edits, and [`Host::settle`] into status reports. An input only
//! marks what it touches, so start-up, resync and repair are all the same few calls.

mod absentees;
mod adoption;
mod arrivals;
mod binding;
mod bystanders;
mod comparison;
mod drivers;
mod extensions;
mod filter;
mod inspect;
mod learned;
mod peers;
mod port;
mod requests;
mod routing;
mod segments;
mod status;
#[cfg(test)]
mod tests;
mod trunks;
mod vifs;
mod wiring;
mod zones;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use agent_pipeline::Ledger;
use agent_pipeline::dvr::Routing;
use agent_pipeline::firewall::{self, Driver, Policy, Snooping};
use agent_rpc::cache::ResourceCache;
use agent_rpc::notify::Notification;
use agent_rpc::resources::ResourceType;
use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::MeterId;
use ovs_lib::openflow::Meter;
use vlan_manager::VlanManager;

use self::adoption::Stall;
use self::arrivals::Announced;
pub(crate) use self::comparison::Missed;
use self::extensions::Extensions;
use self::filter::Filter;
pub(crate) use self::inspect::{Fetched, Unknowns};
use self::peers::Peers;
use self::port::LocalPort;
pub(crate) use self::requests::{Answer, Request};
use self::routing::Routers;
use self::segments::Segments;
pub(crate) use self::status::Status;
use self::status::StatusQueue;
use self::trunks::Trunks;
pub(crate) use self::trunks::{TrunkCall, TrunkReply};
use self::vifs::Vifs;
use self::zones::Tracked;
use crate::config::{BridgeId, Layout, PerBridge, Settings};
use crate::switch::{Culprit, Peer, Topology};

pub(crate) struct Host {
    name: String,
    layout: Layout,
    /// Whether `explicitly_egress_direct` is ours to do, not the firewall's.
    is_direct: bool,
    /// Whether iptables filters some port although it is not the host's driver.
    has_kept_iptables: bool,
    /// Whether the first complete sync has happened. Nothing is deleted before it.
    is_synced: bool,
    stall: Stall,

    cache: ResourceCache,
    vifs: Vifs,
    ports: BTreeMap<PortId, LocalPort>,
    /// The ports to decide on again.
    dirty: BTreeSet<PortId>,
    /// The trunks' parents whose chains must stay until their flows have been written.
    leaving_iptables: BTreeSet<PortId>,
    /// The ports to gate and report on: all but those that work, and have not changed since.
    unsettled: BTreeSet<PortId>,
    /// While a port's new groups are on their way, how long it may keep the old ones.
    patience: BTreeMap<PortId, Instant>,
    vlans: VlanManager,
    peers: Peers,
    routers: Option<Routers>,
    trunks: Option<Trunks>,

    filter: Filter,
    extensions: Extensions,
    segments: Segments,
    tracked: Tracked,
    ledgers: PerBridge<Ledger>,
    leftovers: Leftovers,
    status: StatusQueue,
    announced: Announced,
    is_roll_call_due: bool,
    has_roll_call_failed: bool,
    missed: Vec<Missed>,
    reports_in_flight: usize,
    /// The ports that have been reported up, by when the server should have them active.
    follow_ups: VecDeque<(Instant, PortId)>,
    tally: Tally,
}

/// What earlier users of the switch may have left in the way of new ones.
#[derive(Debug, Default)]
pub(crate) struct Leftovers {
    /// Newly allocated VLANs. Their connections and learned flows are deleted before any port joins them,
    /// because a crash, or Neutron's agent, frees a VLAN without doing so.
    pub(crate) zones: BTreeSet<LocalVlan>,
}

/// The ports that a pass dealt with.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub(crate) added: BTreeSet<String>,
    pub(crate) updated: BTreeSet<String>,
    pub(crate) removed: BTreeSet<String>,
    /// When each VIF that now forwards for the first time was first seen.
    pub(crate) plugged_at: Vec<Instant>,
    pub(crate) repaired_tags: u64,
}

impl Host {
    pub(crate) fn new(settings: &Settings) -> Self {
        let (layout, firewall) = (settings.layout.clone(), settings.firewall.clone());
        let extensions = Extensions::new(settings.extensions.clone());
        let mut cache = ResourceCache::new(&settings.host);
        if extensions.enforce_qos() {
            cache = cache.with_qos();
        }
        if firewall.driver == Driver::Noop || !firewall.enable_security_group {
            cache = cache.without_security_groups();
        }
        let wants_direct = firewall.explicitly_egress_direct;
        let filter = Filter::new(firewall);
        let is_direct = wants_direct && !filter.uses(Driver::OpenFlow);
        let mut ledgers = layout.bridges.map(|_| Ledger::default());
        segments::write_base(&mut ledgers, &layout, is_direct);
        Self {
            name: settings.host.clone(),
            routers: (layout.routing == Routing::Distributed).then(Routers::default),
            trunks: settings.trunk_enabled.then(Trunks::default),
            extensions,
            peers: Peers::new(layout.overlay.clone()),
            layout,
            is_direct,
            has_kept_iptables: false,
            is_synced: false,
            stall: Stall::default(),
            cache,
            vifs: Vifs::default(),
            ports: BTreeMap::new(),
            dirty: BTreeSet::new(),
            leaving_iptables: BTreeSet::new(),
            unsettled: BTreeSet::new(),
            patience: BTreeMap::new(),
            vlans: VlanManager::new(),
            filter,
            segments: Segments::default(),
            tracked: Tracked::default(),
            ledgers,
            leftovers: Leftovers::default(),
            status: StatusQueue::default(),
            announced: Announced::new(),
            is_roll_call_due: true,
            has_roll_call_failed: false,
            missed: Vec::new(),
            reports_in_flight: 0,
            follow_ups: VecDeque::new(),
            tally: Tally::default(),
        }
    }

    /// Takes in a notification from the server.
    pub(crate) fn notify(&mut self, notification: Notification) {
        match notification {
            Notification::Pushes(pushes) => {
                for push in pushes {
                    self.trunks.iter_mut().for_each(|trunks| trunks.notice(&push));
                    self.cache.apply_push(push);
                }
            }
            Notification::DvrMacs(hosts) => {
                self.routers.iter_mut().for_each(|routers| routers.announce(&hosts))
            }
            Notification::TunnelUpdate(tunnel) => self.peers.add_host((tunnel.kind, tunnel.ip)),
            Notification::TunnelDelete(tunnel) => self.peers.remove_host((tunnel.kind, tunnel.ip)),
            Notification::FdbAdd(entries) => self.peers.add_entries(&entries),
            Notification::FdbRemove(entries) => self.peers.remove_entries(&entries),
            Notification::FdbUpdate(changes) => {
                changes.iter().for_each(|change| self.peers.change_addresses(change));
            }
            _ => {}
        }
    }

    /// Asks the server for everything again. What is known stays in use until the answers come.
    pub(crate) fn resync(&mut self) {
        self.cache.invalidate();
        self.stall = Stall::default();
        self.peers.invalidate();
        self.routers.iter_mut().for_each(Routers::invalidate);
        self.trunks.iter_mut().for_each(Trunks::invalidate);
        self.status.retry_now();
        self.is_roll_call_due |= self.has_roll_call_failed;
        self.ports.values_mut().for_each(LocalPort::doubt_status);
        self.dirty.extend(self.ports.keys());
    }

    /// Digests what the server has said, and what time has done. Returns whether a pass is due.
    pub(crate) fn absorb(&mut self, now: Instant) -> bool {
        let changes = self.cache.take_changes();
        self.filter.absorb(&self.cache, &changes);
        self.peers.expire(now);
        self.follow_up(now);
        self.announce_arrivals();
        let is_shared = !(changes.networks.is_empty()
            && changes.security_groups.is_empty()
            && changes.qos_policies.is_empty());
        if is_shared {
            self.dirty.extend(self.ports.keys());
        }
        self.dirty.extend(self.patience.iter().filter(|(_, end)| **end <= now).map(|(id, _)| id));
        self.dirty.extend(changes.ports.iter().filter(|id| self.ports.contains_key(id)));
        let policy_changed = !(changes.members.is_empty() && changes.address_groups.is_empty());
        let routers_changed = self.routers.as_ref().is_some_and(|routers| routers.is_changed);
        let trunks_changed =
            self.trunks.as_mut().is_some_and(|trunks| trunks.take_changed(&changes.ports, now));
        policy_changed
            || routers_changed
            || trunks_changed
            || !self.dirty.is_empty()
            || self.peers.has_changes()
    }

    /// Brings the desired flows up to date. Returns what changed in the firewall's policy.
    pub(crate) fn plan(&mut self, topology: &Topology, now: Instant) -> firewall::Changes {
        self.absorb(now);
        let links_changed =
            self.segments.write_links(&mut self.ledgers, &self.layout, topology, self.is_direct);
        if links_changed {
            self.dirty.extend(self.ports.keys());
        }
        for id in std::mem::take(&mut self.dirty) {
            self.reconsider(id, topology, now);
        }
        self.segments.write(
            &mut self.ledgers,
            &self.layout,
            topology,
            &self.vlans,
            &mut self.peers,
        );
        self.segments.stale.vlans.extend(&self.leftovers.zones);
        self.admit_tagged_frames(topology);
        self.peers.planned();
        self.route_hosts(topology, links_changed);
        self.end_adoption();
        let is_shut = |id| self.ports.get(&id).is_some_and(LocalPort::is_untagged);
        for id in self.filter.copy_members(&self.cache, is_shut) {
            self.ports.entry(id).and_modify(|port| port.is_partial = true);
            self.dirty.insert(id);
        }
        self.filter.set_bystanders(self.bystanders());
        let changes = self.filter.compile(&mut self.ledgers[BridgeId::INTEGRATION]);
        self.write_zones(changes.ports().next().is_some());
        changes
    }

    /// Takes in what the integration bridge's snooping has learned.
    pub(crate) fn set_snooping(&mut self, snooping: Option<Snooping>) {
        self.filter.set_snooping(snooping);
    }

    /// When something is next due without any input.
    pub(crate) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let patience = self.patience.values().copied();
        let routers = self.routers.as_ref().and_then(|routers| routers.next_deadline(now));
        let trunks = self.trunks.iter().flat_map(|trunks| trunks.deadlines(now));
        let follow_up = self.follow_ups.front().map(|&(due, _)| due);
        let others =
            [self.peers.next_deadline(now), self.status.next_retry(now), routers, follow_up];
        let deadlines = patience.chain(trunks).chain(others.into_iter().flatten());
        deadlines.filter(|deadline| *deadline > now).min()
    }

    /// The peers that need a tunnel port.
    pub(crate) fn wanted_tunnels(&self) -> BTreeSet<Peer> {
        let mut peers = self.segments.peers();
        peers.extend(self.peers.full_mesh());
        peers
    }

    /// The meters that the integration bridge should have, unless they are not ours to keep.
    pub(crate) fn meters(&self) -> Option<BTreeMap<MeterId, Meter>> {
        self.extensions.meters()
    }

    /// Stops wanting something that the switch refused, if it is an extension's. Returns whether it was.
    pub(crate) fn withdraw(&mut self, culprit: &Culprit, reason: &str) -> bool {
        self.extensions.withdraw(culprit, reason, &mut self.ledgers[BridgeId::INTEGRATION])
    }

    /// VLANs that were reclaimed, and must be purged before they are used again.
    pub(crate) fn unpurged_vlans(&self) -> Vec<LocalVlan> {
        self.vlans.unpurged().collect()
    }

    pub(crate) fn confirm_purged(&mut self, vlan: LocalVlan) {
        self.vlans.confirm_purged(vlan);
        let starved =
            self.ports.iter().filter(|(_, port)| matches!(port.state, Err(binding::Dead::Vlan(_))));
        self.dirty.extend(starved.map(|(id, _)| id));
    }

    pub(crate) fn is_synced(&self) -> bool {
        self.is_synced
    }

    pub(crate) fn is_distributed(&self) -> bool {
        self.routers.as_ref().is_some_and(Routers::is_known)
    }

    /// The types whose pushes it needs.
    pub(crate) fn resource_types(&self) -> Vec<ResourceType> {
        let mut types = self.cache.resource_types();
        types.extend(self.trunks.is_some().then_some(ResourceType::SubPort));
        types
    }

    pub(crate) fn policy(&self) -> &Policy {
        self.filter.policy()
    }

    pub(crate) fn has_wired_port(&self) -> bool {
        self.ports.values().any(|port| port.state.is_ok())
    }

    pub(crate) fn port_count(&self) -> usize {
        self.ports.len()
    }

    pub(crate) fn ledgers_mut(&mut self) -> &mut PerBridge<Ledger> {
        &mut self.ledgers
    }

    pub(crate) fn leftovers_mut(&mut self) -> &mut Leftovers {
        &mut self.leftovers
    }

    pub(crate) fn take_tally(&mut self) -> Tally {
        let mut tally = std::mem::take(&mut self.tally);
        tally.updated.retain(|id| !tally.added.contains(id) && !tally.removed.contains(id));
        tally
    }
}
