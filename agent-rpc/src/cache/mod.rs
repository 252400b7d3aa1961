//! One host's share of the server's objects, kept current by pushes and pulls.
//!
//! [`ResourceCache`] does no I/O and has no timer. Its owner feeds it pushes, runs the pulls
//! that it asks for, and reads what changed; `examples/watch_host.rs` is the whole loop.
//!
//! It keeps the ports that are watched or that concern its host, and whatever their wiring and
//! filtering need. Of any other push it keeps only the revision. The revisions of at least the last
//! 7,168 objects pushed are remembered, so that a push which arrives late is recognized as old.
//!
//! Packet logs and local IPs have no revisions, so the cache does not hold them. Subscribe to them
//! with [`Interest::resources`](crate::notify::Interest::resources), and pull them with
//! [`PluginClient::bulk_pull`](crate::PluginClient::bulk_pull) after each `Established`.

mod clock;
mod comparison;
mod groups;
mod interest;
mod members;
mod pulls;
mod snapshot;
mod table;
#[cfg(test)]
mod tests;
mod tracker;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::take;

use neutron_types::{AddressGroupId, NetworkId, PortId, QosPolicyId, SecurityGroupId, SubnetId};

use self::clock::{Clock, DELETED};
use self::comparison::ComparisonState;
pub use self::comparison::{Comparison, Depth, Subject, Summary};
use self::members::Members;
pub use self::pulls::{PullRequest, Pulled};
pub use self::snapshot::Snapshot;
use self::table::{Replaced, Revised, Table};
use crate::resources::{
    AddressGroup, Member, Network, Port, Push, QosPolicy, Resource, ResourceId, ResourceType, Rule,
    SecurityGroup, Segment, Subnet,
};

/// What the cache knows of an object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lookup<T> {
    /// Nothing: it is not wanted, or the server has not answered yet.
    Unknown,
    /// The server does not have it.
    Absent,
    /// The newest state that has been heard.
    Found(T),
}

impl<T> Lookup<T> {
    /// The object, if it was found.
    pub fn found(self) -> Option<T> {
        match self {
            Self::Found(value) => Some(value),
            Self::Unknown | Self::Absent => None,
        }
    }
}

/// The keys whose lookups have changed, which includes becoming known and ceasing to be wanted.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// Ports that changed, or whose [completeness](ResourceCache::is_complete) did.
    pub ports: BTreeSet<PortId>,
    /// Those of `ports` of which nothing but the status changed.
    pub statuses: BTreeSet<PortId>,
    /// Networks.
    pub networks: BTreeSet<NetworkId>,
    /// Groups whose rules or statefulness changed.
    pub security_groups: BTreeSet<SecurityGroupId>,
    /// Address groups.
    pub address_groups: BTreeSet<AddressGroupId>,
    /// QoS policies.
    pub qos_policies: BTreeSet<QosPolicyId>,
    /// Subnets.
    pub subnets: BTreeSet<SubnetId>,
    /// Ports that joined or left a remote group, or changed their addresses in it.
    pub members: BTreeSet<(SecurityGroupId, PortId)>,
}

impl Changes {
    /// Whether nothing changed.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether nothing changed but the status of ports, which has no bearing on their wiring.
    pub fn is_only_status(&self) -> bool {
        let ports = self.statuses.clone();
        *self == Self { statuses: ports.clone(), ports, ..Self::default() }
    }
}

/// The optional parts of a cache.
#[derive(Debug, Clone, Copy)]
struct Wants {
    groups: bool,
    qos: bool,
    subnets: bool,
    port_details: bool,
}

impl Wants {
    fn trim(self, port: Port) -> Port {
        Port { details: port.details.filter(|_| self.port_details), ..port }
    }
}

/// The objects that one host needs. See the [module](self).
#[derive(Debug)]
pub struct ResourceCache {
    host: String,
    wants: Wants,
    clock: Clock,
    watched: HashSet<PortId>,
    /// The ports that concern this host.
    local: HashSet<PortId>,
    ports: Table<Port>,
    networks: Table<Network>,
    groups: Table<SecurityGroup>,
    /// Rules pushed while a pull of their group was outstanding. The pull's answer may lack these rules.
    rules_during_pull: HashMap<SecurityGroupId, Vec<Rule>>,
    members: Members,
    address_groups: Table<AddressGroup>,
    qos_policies: Table<QosPolicy>,
    subnets: Table<Subnet>,
    /// The ports that were found but not complete when changes were last taken.
    incomplete: BTreeSet<PortId>,
    review_due: bool,
    /// Whether the ports' revisions are a snapshot's, which the server has yet to confirm.
    has_restored_revisions: bool,
    compared: ComparisonState,
}

impl ResourceCache {
    /// An empty cache for a host, which follows ports, networks and security groups.
    pub fn new(host: impl Into<String>) -> Self {
        Self {
            host: host.into(),
            wants: Wants { groups: true, qos: false, subnets: false, port_details: false },
            clock: Clock::default(),
            watched: HashSet::new(),
            local: HashSet::new(),
            ports: Table::new(200),
            networks: Table::new(200),
            groups: Table::new(50),
            rules_during_pull: HashMap::new(),
            members: Members::new(8),
            address_groups: Table::new(50),
            qos_policies: Table::new(50),
            subnets: Table::new(200),
            incomplete: BTreeSet::new(),
            review_due: false,
            has_restored_revisions: false,
            compared: ComparisonState::default(),
        }
    }

    /// An empty cache like this one that leaves security groups alone.
    pub fn without_security_groups(self) -> Self {
        Self { wants: Wants { groups: false, ..self.wants }, ..Self::new(self.host) }
    }

    /// An empty cache like this one that also follows the QoS policies of ports and networks.
    pub fn with_qos(self) -> Self {
        Self { wants: Wants { qos: true, ..self.wants }, ..Self::new(self.host) }
    }

    /// An empty cache like this one that also follows the subnets of its ports' addresses.
    pub fn with_subnets(self) -> Self {
        Self { wants: Wants { subnets: true, ..self.wants }, ..Self::new(self.host) }
    }

    /// An empty cache like this one that keeps each port's [`details`](Port::details). In any other
    /// cache they are `None`, and a change to them is not a change to the port.
    pub fn with_port_details(self) -> Self {
        Self { wants: Wants { port_details: true, ..self.wants }, ..Self::new(self.host) }
    }

    /// The types whose pushes it needs.
    pub fn resource_types(&self) -> Vec<ResourceType> {
        use ResourceType as Type;
        let groups = [Type::SecurityGroup, Type::SecurityGroupRule, Type::AddressGroup];
        let groups = groups.into_iter().filter(|_| self.wants.groups);
        let qos = self.wants.qos.then_some(Type::QosPolicy);
        let subnets = self.wants.subnets.then_some(Type::Subnet);
        [Type::Port, Type::Network].into_iter().chain(groups).chain(qos).chain(subnets).collect()
    }

    /// Wants a port, wherever it is bound. If it was pushed beforehand, it is there at once.
    pub fn watch_port(&mut self, id: PortId) {
        if self.watched.insert(id) {
            self.ports.tracker.hold(id, self.clock.tick());
            // A port is plugged after it is bound, so the push of the binding is late or lost.
            if self.port(id).found().is_some_and(|port| port.levels.is_empty()) {
                self.ports.tracker.mark_stale(id, self.clock.now());
            }
        }
    }

    /// Stops watching a port. A port that concerns this host is still kept.
    pub fn unwatch_port(&mut self, id: PortId) {
        if self.watched.remove(&id) {
            self.release_port(id);
        }
    }

    /// Has everything pulled again, as it must be when pushes may have been missed. Lookups
    /// give the old data until the answers come. Requests under way no longer count.
    pub fn invalidate(&mut self) {
        self.invalidate_all_but_ports();
        self.invalidate_ports();
    }

    fn invalidate_ports(&mut self) {
        if take(&mut self.has_restored_revisions) {
            self.ports.forget_revisions(|_| true);
        }
        self.ports.tracker.invalidate(self.clock.now());
    }

    fn invalidate_all_but_ports(&mut self) {
        let now = self.clock.tick();
        self.rules_during_pull.clear();
        self.compared = ComparisonState::default();
        self.networks.tracker.invalidate(now);
        self.groups.tracker.invalidate(now);
        self.members.tracker.invalidate(now);
        self.address_groups.tracker.invalidate(now);
        self.qos_policies.tracker.invalidate(now);
        self.subnets.tracker.invalidate(now);
    }

    /// Takes a push.
    pub fn apply_push(&mut self, push: Push) {
        self.clock.tick();
        match push {
            Push::Updated(resource) => self.updated(resource),
            Push::Deleted(id) => self.deleted(id),
            Push::Unreadable(id) => self.unreadable(id),
        }
    }

    fn updated(&mut self, resource: Resource) {
        let clock = &mut self.clock;
        match resource {
            Resource::Port(port) => {
                if clock.admit(port.id.as_u128(), port.revision) {
                    self.port_pushed(self.wants.trim(*port));
                }
            }
            Resource::Network(network) => {
                let replaced = pushed(&mut self.networks, clock, network.id, Some(network));
                self.network_replaced(replaced);
            }
            Resource::SecurityGroup(group) => {
                if clock.admit(group.id.as_u128(), group.revision) {
                    self.group_pushed(group);
                }
            }
            Resource::Rule(rule) => self.rules_pushed(rule.group, vec![rule]),
            Resource::AddressGroup(group) => {
                pushed(&mut self.address_groups, clock, group.id, Some(group));
            }
            Resource::QosPolicy(policy) => {
                pushed(&mut self.qos_policies, clock, policy.id, Some(policy));
            }
            Resource::Subnet(subnet) => {
                pushed(&mut self.subnets, clock, subnet.id, Some(*subnet));
            }
            Resource::Trunk(_)
            | Resource::SubPort(_)
            | Resource::Log(_)
            | Resource::LocalIpAssociation(_)
            | Resource::Membership(_) => {}
        }
    }

    fn port_pushed(&mut self, port: Port) {
        let now = self.clock.now();
        self.members.observe(&(&port).into(), now);
        if !self.ports.tracker.wants(port.id) {
            self.set_local(port.id, port.concerns(&self.host));
            self.ports.tracker.cancel_pull(port.id);
        }
        let replaced = self.ports.push(port.id, Some(port), now);
        self.port_replaced(replaced);
    }

    fn deleted(&mut self, id: ResourceId) {
        let clock = &mut self.clock;
        match id {
            ResourceId::Port(id) => {
                let replaced = pushed(&mut self.ports, clock, id, None);
                self.members.forget(id);
                self.port_replaced(replaced);
            }
            ResourceId::Network(id) => {
                let replaced = pushed(&mut self.networks, clock, id, None);
                self.network_replaced(replaced);
            }
            ResourceId::SecurityGroup(id) => {
                clock.admit(id.as_u128(), DELETED);
                self.group_deleted(id);
            }
            ResourceId::Rule(id) => {
                clock.admit(id.as_u128(), DELETED);
                self.rule_deleted(id);
            }
            ResourceId::AddressGroup(id) => _ = pushed(&mut self.address_groups, clock, id, None),
            ResourceId::QosPolicy(id) => _ = pushed(&mut self.qos_policies, clock, id, None),
            ResourceId::Subnet(id) => _ = pushed(&mut self.subnets, clock, id, None),
            ResourceId::Trunk(_)
            | ResourceId::SubPort(..)
            | ResourceId::Log(_)
            | ResourceId::LocalIpAssociation(..) => {}
        }
    }

    /// The cached object may be out of date, so the object is pulled again. A member or a rule that
    /// cannot be read allows no traffic.
    fn unreadable(&mut self, id: ResourceId) {
        if let ResourceId::Port(id) = id {
            self.members.forget(id);
        }
        self.mark_stale(id);
    }

    fn mark_stale(&mut self, id: ResourceId) {
        let now = self.clock.now();
        match id {
            ResourceId::Port(id) => self.ports.tracker.mark_stale(id, now),
            ResourceId::Network(id) => self.networks.tracker.mark_stale(id, now),
            ResourceId::SecurityGroup(id) => self.groups.tracker.mark_stale(id, now),
            ResourceId::AddressGroup(id) => self.address_groups.tracker.mark_stale(id, now),
            ResourceId::QosPolicy(id) => self.qos_policies.tracker.mark_stale(id, now),
            ResourceId::Subnet(id) => self.subnets.tracker.mark_stale(id, now),
            ResourceId::Rule(_)
            | ResourceId::Trunk(_)
            | ResourceId::SubPort(..)
            | ResourceId::Log(_)
            | ResourceId::LocalIpAssociation(..) => {}
        }
    }

    /// What has changed since the last time.
    pub fn take_changes(&mut self) -> Changes {
        let reshaped = !(self.networks.dirty.is_empty()
            && self.groups.dirty.is_empty()
            && self.address_groups.dirty.is_empty()
            && self.qos_policies.dirty.is_empty()
            && self.subnets.dirty.is_empty());
        if take(&mut self.review_due) || reshaped {
            self.review_completeness();
        } else {
            self.review_changed_ports();
        }
        self.take_dirty()
    }

    /// Whether [`take_changes`](Self::take_changes) would name a port, for more than its status, or
    /// anything that security groups are made of.
    pub fn has_filter_changes(&self) -> bool {
        !(self.ports.dirty.is_empty()
            && self.groups.dirty.is_empty()
            && self.address_groups.dirty.is_empty()
            && self.members.dirty.is_empty())
    }

    fn take_dirty(&mut self) -> Changes {
        let mut ports = take(&mut self.ports.dirty);
        let statuses = &take(&mut self.ports.restated) - &ports;
        ports.extend(&statuses);
        Changes {
            ports,
            statuses,
            networks: take(&mut self.networks.dirty),
            security_groups: take(&mut self.groups.dirty),
            address_groups: take(&mut self.address_groups.dirty),
            qos_policies: take(&mut self.qos_policies.dirty),
            subnets: take(&mut self.subnets.dirty),
            members: take(&mut self.members.dirty),
        }
    }

    /// Whether the server has answered, at least once, for a port, its network, its QoS policy,
    /// its subnets, its groups and all that their rules name. A port that is absent is complete.
    ///
    /// [`Self::invalidate`] leaves this true. A new group or rule makes it false again until
    /// the members and address groups that the new rules name have been pulled.
    pub fn is_complete(&self, port: PortId) -> bool {
        self.is_complete_given(port, |group| self.is_group_complete(group))
    }

    /// Whether no pull, and no [revalidation](Self::revalidate), is due or under way.
    pub fn is_settled(&self) -> bool {
        !self.compared.is_revalidating
            && self.ports.tracker.is_settled()
            && self.networks.tracker.is_settled()
            && self.groups.tracker.is_settled()
            && self.members.tracker.is_settled()
            && self.address_groups.tracker.is_settled()
            && self.qos_policies.tracker.is_settled()
            && self.subnets.tracker.is_settled()
    }

    /// Whether it is [settled](Self::is_settled) but for pulls that have failed before, none of which
    /// is for a port that it holds.
    pub fn awaits_only_retries(&self) -> bool {
        !self.compared.is_revalidating
            && self.ports().all(|port| !self.ports.tracker.is_outstanding(port.id))
            && self.ports.tracker.awaits_only_retries()
            && self.networks.tracker.awaits_only_retries()
            && self.groups.tracker.awaits_only_retries()
            && self.members.tracker.awaits_only_retries()
            && self.address_groups.tracker.awaits_only_retries()
            && self.qos_policies.tracker.awaits_only_retries()
            && self.subnets.tracker.awaits_only_retries()
    }

    /// A port that is watched or concerns this host.
    pub fn port(&self, id: PortId) -> Lookup<&Port> {
        self.ports.lookup(id)
    }

    /// All cached ports, in no order.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.values()
    }

    /// The network of a cached port.
    pub fn network(&self, id: NetworkId) -> Lookup<&Network> {
        self.networks.lookup(id)
    }

    /// The segment to wire a port to on this host. A changed segmentation id is pushed with the
    /// network and not with its ports, so the network's copy is preferred.
    pub fn segment(&self, port: PortId) -> Option<&Segment> {
        let port = self.ports.get(port)?;
        let bound = port.segment(&self.host)?;
        let mut current = self.networks.get(port.network_id).into_iter().flat_map(|n| &n.segments);
        Some(current.find(|segment| segment.id == bound.id).unwrap_or(bound))
    }

    /// A security group of a cached port, with its rules.
    pub fn security_group(&self, id: SecurityGroupId) -> Lookup<&SecurityGroup> {
        self.groups.lookup(id)
    }

    /// The members heard of so far, by id, of a group that a cached rule names.
    pub fn members(&self, group: SecurityGroupId) -> impl Iterator<Item = (PortId, &Member)> {
        self.members.of(group)
    }

    /// Whether a remote group's members have been pulled and are being followed.
    /// [`Self::invalidate`] leaves this true.
    pub fn has_members(&self, group: SecurityGroupId) -> bool {
        self.members.tracker.knows(group)
    }

    /// One of a group's members.
    pub fn member(&self, group: SecurityGroupId, port: PortId) -> Option<&Member> {
        self.members.get(group, port)
    }

    /// The revision of a port that is a member, or was pushed lately. A deleted port has none.
    pub fn member_revision(&self, port: PortId) -> Option<u64> {
        let pushed = || self.clock.last_push(port.as_u128()).map(|push| push.revision);
        self.members.revision(port).or_else(pushed).filter(|&revision| revision != DELETED)
    }

    /// An address group that a cached rule names.
    pub fn address_group(&self, id: AddressGroupId) -> Lookup<&AddressGroup> {
        self.address_groups.lookup(id)
    }

    /// The QoS policy of a cached port or network.
    pub fn qos_policy(&self, id: QosPolicyId) -> Lookup<&QosPolicy> {
        self.qos_policies.lookup(id)
    }

    /// The subnet of an address of a cached port, in a cache [with subnets](Self::with_subnets).
    pub fn subnet(&self, id: SubnetId) -> Lookup<&Subnet> {
        self.subnets.lookup(id)
    }
}

/// Offers a push to a table, unless a newer one has been heard. `None` is a deletion.
fn pushed<V: Revised>(
    table: &mut Table<V>,
    clock: &mut Clock,
    id: V::Id,
    value: Option<V>,
) -> Option<Replaced<V>> {
    let admitted = clock.admit(V::bits(id), value.as_ref().map_or(DELETED, V::revision));
    admitted.then(|| table.push(id, value, clock.now()))?
}
