//! Finding changes that no push reported, for far less than the cost of pulling everything again.
//!
//! The server is asked only for revisions, and for the addresses that rules name. An object that
//! differs is pulled as usual. A change counts as missed only if that pull alters the cache,
//! since not every new revision is pushed, or matters.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::time::Duration;

use ipnet::IpNet;
use net_support::Gather;
use neutron_types::{PortId, SecurityGroupId};

use super::table::{Revised, Table};
use super::{Changes, Lookup, ResourceCache};
use crate::plugin::Filter;
use crate::resources::{EtherType, ResourceId, Rule};

/// How much a comparison covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// The ports, security groups and address groups that changed in the last five minutes. Its cost
    /// hardly depends on the host's size. It relies on the clocks, and sees no deleted object.
    Recent,
    /// Everything in the cache. Subnets are pulled again, as their revisions miss some changes.
    Whole,
}

/// A question for the server, to be put by [`PluginClient::compare`](crate::PluginClient::compare).
#[derive(Debug)]
pub struct Comparison {
    pub(crate) depth: Depth,
    /// How much further back than usual [`Depth::Recent`] looks.
    pub(crate) gap: Duration,
    /// The objects whose revisions are wanted.
    pub(crate) filters: Vec<Filter>,
    /// Ports whose groups, together, name every remote that the cache follows.
    pub(crate) sample_ports: Vec<PortId>,
    /// Each remote's addresses, when the question was made.
    remotes: HashMap<Subject, BTreeSet<IpNet>>,
    /// Whether it is about a time when nothing was listening, so that no push was missed or is on its way.
    pub(crate) is_revalidation: bool,
}

impl Comparison {
    /// Has [`Depth::Recent`] cover this much more time, such as that of an outage.
    pub fn further_back(self, gap: Duration) -> Self {
        Self { gap, ..self }
    }

    /// Whether it asks about nothing, and so takes no call.
    pub fn is_empty(&self) -> bool {
        self.filters.iter().all(|filter| subjects(filter).is_empty())
    }
}

/// The server's answer to a [`Comparison`]. Objects of all types are told apart by their ids.
#[derive(Debug, Default)]
pub struct Summary {
    pub(crate) revisions: HashMap<u128, u64>,
    /// Each remote's addresses, for the IP versions that some rule asks for.
    pub(crate) addresses: HashMap<u128, BTreeMap<EtherType, BTreeSet<IpNet>>>,
}

/// Something that a comparison can find out of date.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Subject {
    /// An object. A group's rules count as the group.
    Object(ResourceId),
    /// A remote group's members.
    Members(SecurityGroupId),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Object(ResourceId::Port(id)) => write!(f, "port {id}"),
            Self::Object(ResourceId::Network(id)) => write!(f, "network {id}"),
            Self::Object(ResourceId::SecurityGroup(id)) => write!(f, "security group {id}"),
            Self::Object(ResourceId::AddressGroup(id)) => write!(f, "address group {id}"),
            Self::Object(ResourceId::QosPolicy(id)) => write!(f, "QoS policy {id}"),
            Self::Object(ResourceId::Subnet(id)) => write!(f, "subnet {id}"),
            Self::Object(other) => write!(f, "{other:?}"),
            Self::Members(id) => write!(f, "the members of security group {id}"),
        }
    }
}

/// The subjects that differed in the last comparison, and those that a pull has then changed.
#[derive(Debug, Default)]
pub(super) struct ComparisonState {
    mismatches: HashSet<Subject>,
    missed: Vec<Subject>,
    pub(super) is_revalidating: bool,
}

impl ResourceCache {
    /// A question about all that the server has answered for so far.
    pub fn comparison(&self, depth: Depth) -> Comparison {
        let mut filters = vec![
            Filter::Ports(self.ports.known()),
            Filter::SecurityGroups(self.groups.known()),
            Filter::AddressGroups(self.address_groups.known()),
        ];
        let (mut sample_ports, mut remotes) = (Vec::new(), HashMap::new());
        if depth == Depth::Whole {
            filters.push(Filter::Networks(self.networks.known()));
            filters.push(Filter::QosPolicies(self.qos_policies.known()));
            let mut seen = HashSet::new();
            for port in self.ports.values() {
                let groups = port.security_groups.iter().filter(|&&id| seen.insert(id));
                let rules = groups.filter_map(|&id| self.groups.get(id)).flat_map(|it| &it.rules);
                let before = remotes.len();
                for remote in rules.filter_map(remote_of) {
                    remotes.entry(remote).or_insert_with(|| self.addresses_of(remote));
                }
                sample_ports.extend((remotes.len() > before).then_some(port.id));
            }
        }
        let gap = Duration::ZERO;
        Comparison { depth, gap, filters, sample_ports, remotes, is_revalidation: false }
    }

    /// A cheaper [`invalidate`](Self::invalidate) for a cache that was [restored](Self::restore).
    /// Of the ports, which cost the server most, it pulls only those that the comparison shows to
    /// have changed. If the comparison fails, call `invalidate`.
    ///
    /// The members of a remote group are pulled whole, since their revisions cost the server as much.
    pub fn revalidate(&mut self) -> Comparison {
        self.invalidate_all_but_ports();
        self.compared.is_revalidating = true;
        Comparison {
            depth: Depth::Whole,
            gap: Duration::ZERO,
            filters: vec![Filter::Ports(self.ports.known())],
            sample_ports: Vec::new(),
            remotes: HashMap::new(),
            is_revalidation: true,
        }
    }

    /// Has whatever differs pulled again.
    pub fn apply_comparison(&mut self, comparison: &Comparison, summary: &Summary) {
        if comparison.is_revalidation && std::mem::take(&mut self.has_restored_revisions) {
            let revision = |id: PortId| summary.revisions.get(&id.as_u128());
            self.ports.forget_revisions(|port| revision(port.id) != Some(&port.revision));
        }
        let subjects = comparison.filters.iter().flat_map(subjects);
        let outdated = subjects.filter(|&subject| match self.revision_of(subject) {
            (_, Lookup::Unknown) => false,
            (id, Lookup::Absent) => summary.revisions.contains_key(&id),
            (id, Lookup::Found(held)) => match summary.revisions.get(&id) {
                Some(&revision) => revision > held,
                None => comparison.depth == Depth::Whole,
            },
        });
        let remotes = comparison.remotes.iter().filter(|&(&remote, before)| {
            let theirs = summary.addresses.get(&self.revision_of(remote).0);
            differs(before, &self.addresses_of(remote), theirs)
        });
        self.compared.mismatches = outdated.chain(remotes.map(|(&remote, _)| remote)).collect();
        if comparison.depth == Depth::Whole && !comparison.is_revalidation {
            // New name servers or routes do not raise a subnet's revision, so only a pull shows them.
            let subnets = self.subnets.known().into_iter().map(ResourceId::Subnet);
            self.compared.mismatches.extend(subnets.map(Subject::Object));
        }

        let now = self.clock.tick();
        for subject in self.compared.mismatches.clone() {
            match subject {
                Subject::Object(id) => self.mark_stale(id),
                Subject::Members(id) => self.members.tracker.mark_stale(id, now),
            }
        }
        if comparison.is_revalidation {
            self.compared = ComparisonState::default();
        }
    }

    /// What comparisons have shown to have changed with no push, since the last time.
    pub fn take_missed(&mut self) -> Vec<Subject> {
        std::mem::take(&mut self.compared.missed)
    }

    /// Notes which mismatches are changed by `apply`, which takes in the answer to a pull.
    pub(super) fn noting_missed(&mut self, filter: &Filter, apply: impl FnOnce(&mut Self)) {
        let mut mismatches = subjects(filter);
        mismatches.retain(|subject| self.compared.mismatches.remove(subject));
        if mismatches.is_empty() {
            return apply(self);
        }
        let earlier = self.take_dirty();
        apply(self);
        let caused = self.take_dirty();
        self.compared.missed.extend(mismatches.into_iter().filter(|&it| is_among(it, &caused)));
        for changes in [earlier, caused] {
            self.ports.dirty.extend(changes.ports);
            self.networks.dirty.extend(changes.networks);
            self.groups.dirty.extend(changes.security_groups);
            self.address_groups.dirty.extend(changes.address_groups);
            self.qos_policies.dirty.extend(changes.qos_policies);
            self.subnets.dirty.extend(changes.subnets);
            self.members.dirty.extend(changes.members);
        }
    }

    /// A subject's id, and the revision that is held of it.
    fn revision_of(&self, subject: Subject) -> (u128, Lookup<u64>) {
        fn of<V: Revised>(table: &Table<V>, id: V::Id) -> (u128, Lookup<u64>) {
            let held = match table.lookup(id) {
                Lookup::Unknown => Lookup::Unknown,
                Lookup::Absent => Lookup::Absent,
                Lookup::Found(value) => Lookup::Found(value.revision()),
            };
            (V::bits(id), held)
        }
        match subject {
            Subject::Object(ResourceId::Port(id)) => of(&self.ports, id),
            Subject::Object(ResourceId::Network(id)) => of(&self.networks, id),
            Subject::Object(ResourceId::AddressGroup(id)) => of(&self.address_groups, id),
            Subject::Object(ResourceId::QosPolicy(id)) => of(&self.qos_policies, id),
            Subject::Object(ResourceId::SecurityGroup(id)) | Subject::Members(id) => {
                of(&self.groups, id)
            }
            Subject::Object(_) => (0, Lookup::Unknown),
        }
    }

    fn addresses_of(&self, remote: Subject) -> BTreeSet<IpNet> {
        match remote {
            Subject::Members(group) => {
                // The server lists no pair of a port that has no address.
                let members = self.members.of(group).filter(|(_, it)| !it.addresses.is_empty());
                let addresses = members.flat_map(|(_, member)| {
                    let fixed = member.addresses.iter().map(|&address| address.into());
                    fixed.chain(member.pairs.iter().map(|pair| pair.prefix.trunc()))
                });
                addresses.gather()
            }
            Subject::Object(ResourceId::AddressGroup(id)) => {
                let group = self.address_groups.get(id);
                group.into_iter().flat_map(|it| &it.addresses).map(IpNet::trunc).gather()
            }
            Subject::Object(_) => BTreeSet::new(),
        }
    }
}

fn remote_of(rule: &Rule) -> Option<Subject> {
    let addresses = rule.remote_address_group.map(ResourceId::AddressGroup);
    rule.remote_group.map(Subject::Members).or(addresses.map(Subject::Object))
}

fn subjects(filter: &Filter) -> Vec<Subject> {
    fn objects<T: Copy>(ids: &[T], kind: fn(T) -> ResourceId) -> Vec<Subject> {
        ids.iter().map(|&id| Subject::Object(kind(id))).collect()
    }
    match filter {
        Filter::Ports(ids) => objects(ids, ResourceId::Port),
        Filter::Networks(ids) => objects(ids, ResourceId::Network),
        Filter::SecurityGroups(ids) => objects(ids, ResourceId::SecurityGroup),
        Filter::AddressGroups(ids) => objects(ids, ResourceId::AddressGroup),
        Filter::QosPolicies(ids) => objects(ids, ResourceId::QosPolicy),
        Filter::Members(ids) => ids.iter().copied().map(Subject::Members).collect(),
        Filter::Subnets(ids) => objects(ids, ResourceId::Subnet),
        // The cache never asks with another filter.
        _ => Vec::new(),
    }
}

fn is_among(subject: Subject, changes: &Changes) -> bool {
    match subject {
        Subject::Object(ResourceId::Port(id)) => changes.ports.contains(&id),
        Subject::Object(ResourceId::Network(id)) => changes.networks.contains(&id),
        Subject::Object(ResourceId::SecurityGroup(id)) => changes.security_groups.contains(&id),
        Subject::Object(ResourceId::AddressGroup(id)) => changes.address_groups.contains(&id),
        Subject::Object(ResourceId::QosPolicy(id)) => changes.qos_policies.contains(&id),
        Subject::Object(ResourceId::Subnet(id)) => changes.subnets.contains(&id),
        Subject::Object(_) => false,
        Subject::Members(id) => changes.members.iter().any(|&(group, _)| group == id),
    }
}

/// The server answered at some time between `before` and `after`, so an address that came or went
/// meanwhile proves nothing. A large group always has some.
fn differs(
    before: &BTreeSet<IpNet>,
    after: &BTreeSet<IpNet>,
    theirs: Option<&BTreeMap<EtherType, BTreeSet<IpNet>>>,
) -> bool {
    let mut kept = before.intersection(after);
    let Some(theirs) = theirs else { return kept.next().is_some() };
    let is_gone = |address: &IpNet| {
        let version = if address.addr().is_ipv4() { EtherType::Ipv4 } else { EtherType::Ipv6 };
        theirs.get(&version).is_some_and(|listed| !listed.contains(address))
    };
    let is_new = |address| !before.contains(address) && !after.contains(address);
    kept.any(is_gone) || theirs.values().flatten().any(is_new)
}
