//! The `openvswitch` driver: the policy as flows on the integration bridge.

mod base;
mod delivery;
mod port;
mod rules;
mod state;

use std::collections::{BTreeMap, BTreeSet};

use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::OfPort;

use self::delivery::Destination;
use self::port::Source;
use self::rules::{RuleSet, Search};
use super::port::Address;
use super::{Changes, FilteredPort, Policy, Remote};
use crate::{Ledger, Owner, Subject};

/// What a group of the firewall's flows is there for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Part(Purpose);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Purpose {
    Base,
    Port(PortId),
    Source(PortId, Source),
    Segment(LocalVlan),
    Destination(LocalVlan, Destination),
    Rules(RuleSet),
    Member(Remote, Address),
}

impl From<Purpose> for Owner {
    fn from(purpose: Purpose) -> Self {
        Self::Firewall(Part(purpose))
    }
}

impl Part {
    pub(crate) fn subject(self) -> Subject {
        match self.0 {
            Purpose::Base => Subject::Host,
            Purpose::Port(id) | Purpose::Source(id, _) => Subject::Port(id),
            Purpose::Segment(vlan) | Purpose::Destination(vlan, _) => Subject::Segment(vlan),
            Purpose::Rules(set) => Subject::Rules(set.group),
            Purpose::Member(remote, _) => Subject::Members(remote),
        }
    }
}

/// Compiles a [`Policy`] into tables 60, 71-73, 81, 82 and 91-94 of the integration bridge.
///
/// The flows depend on the policy alone, never on the order of events or on an earlier process.
/// All that is kept here is an index of what depends on what, so a change costs only its own work.
#[derive(Debug, Default)]
pub struct OpenFlowFirewall {
    started: bool,
    ports: BTreeMap<PortId, Links>,
    segments: Index<LocalVlan, PortId>,
    destinations: Index<(LocalVlan, Destination), PortId>,
    rule_set_users: Index<RuleSet, PortId>,
    /// The searches that each rule set in use makes, and the reverse.
    searches: BTreeMap<RuleSet, BTreeSet<Search>>,
    searchers: Index<Search, RuleSet>,
}

/// The flows that a port has a part in.
#[derive(Debug)]
struct Links {
    ofport: OfPort,
    sources: Box<[Source]>,
    vlan: LocalVlan,
    destinations: Vec<Destination>,
    rule_sets: Vec<RuleSet>,
}

/// The shared flows that may have to change.
#[derive(Default)]
struct Stale {
    segments: BTreeSet<LocalVlan>,
    destinations: BTreeSet<(LocalVlan, Destination)>,
    rule_sets: BTreeSet<RuleSet>,
}

impl OpenFlowFirewall {
    /// Brings the integration bridge's `ledger` up to date with `changes`. The first call also
    /// adds the flows that all ports share. Commit what one call changes as one bundle.
    pub fn update(&mut self, policy: &Policy, changes: &Changes, ledger: &mut Ledger) {
        if !std::mem::replace(&mut self.started, true) {
            ledger.set(Purpose::Base.into(), base::flows(policy.settings()));
        }
        let mut stale = Stale::default();
        for &id in &changes.ports {
            let flows = policy.port(id).map(|port| port::flows(policy, port));
            ledger.set(Purpose::Port(id).into(), flows.unwrap_or_default());
            self.relink(policy, id, &mut stale, ledger);
        }
        for vlan in stale.segments {
            let flow = delivery::segment(policy, vlan, &self.segments.ports(&vlan, policy));
            ledger.set(Purpose::Segment(vlan).into(), flow);
        }
        for key @ (vlan, destination) in stale.destinations {
            let ports = self.destinations.ports(&key, policy);
            let flows = delivery::destination(policy, vlan, destination, ports);
            ledger.set(Purpose::Destination(vlan, destination).into(), flows);
        }

        stale
            .rule_sets
            .retain(|set| self.rule_set_users.has(set) != self.searches.contains_key(set));
        for &group in &changes.groups {
            stale.rule_sets.extend([false, true].map(|stateless| RuleSet { group, stateless }));
        }
        let searched_anew = self.update_rules(policy, stale.rule_sets, ledger);
        let whole = searched_anew
            .into_iter()
            .flat_map(|remote| policy.addresses(remote).map(move |address| (remote, address)));
        for (remote, address) in whole.chain(changes.addresses.iter().copied()) {
            let present = policy.has_address(remote, address);
            let searches =
                Search::all(remote).filter(|search| present && self.searchers.has(search));
            let flows = searches.flat_map(|search| search.member(address));
            ledger.set(Purpose::Member(remote, address).into(), flows);
        }
    }

    fn relink(&mut self, policy: &Policy, id: PortId, stale: &mut Stale, ledger: &mut Ledger) {
        let old = self.ports.remove(&id);
        let new = policy.port(id).map(|port| Links::of(policy, port));
        for (links, linked) in [(&old, false), (&new, true)] {
            let Some(Links { ofport, sources, vlan, destinations, rule_sets }) = links else {
                continue;
            };
            // A port can have thousands, so those that stay are left alone.
            let other = if linked { &old } else { &new };
            let kept = other.as_ref().filter(|other| other.ofport == *ofport);
            let is_kept =
                |source| kept.is_some_and(|kept| kept.sources.binary_search(source).is_ok());
            for &source in sources.iter().filter(|source| !is_kept(*source)) {
                let flows = linked.then(|| source.flows(*ofport)).into_iter().flatten();
                ledger.set(Purpose::Source(id, source).into(), flows);
            }
            stale.segments.insert(self.segments.set(*vlan, id, linked));
            for &destination in destinations {
                stale.destinations.insert(self.destinations.set((*vlan, destination), id, linked));
            }
            for &set in rule_sets {
                stale.rule_sets.insert(self.rule_set_users.set(set, id, linked));
            }
        }
        self.ports.extend(new.map(|links| (id, links)));
    }

    /// Returns the remotes that are now searched in more ways, or fewer.
    fn update_rules(
        &mut self,
        policy: &Policy,
        sets: BTreeSet<RuleSet>,
        ledger: &mut Ledger,
    ) -> BTreeSet<Remote> {
        let mut was_made = BTreeMap::new();
        for set in sets {
            let used = self.rule_set_users.has(&set);
            let (flows, new) = if used { set.compile(policy) } else { Default::default() };
            ledger.set(Purpose::Rules(set).into(), flows);
            let old = self.searches.remove(&set).unwrap_or_default();
            for &search in old.symmetric_difference(&new) {
                was_made.entry(search).or_insert_with(|| self.searchers.has(&search));
                self.searchers.set(search, set, new.contains(&search));
            }
            if used {
                self.searches.insert(set, new);
            }
        }
        was_made.retain(|search, was_made| self.searchers.has(search) != *was_made);
        was_made.into_keys().map(|search| search.remote).collect()
    }
}

impl Links {
    fn of(policy: &Policy, port: &FilteredPort) -> Self {
        let stateless = policy.is_stateless(port);
        let groups = port.groups.iter().filter(|_| policy.filters(port));
        let rule_sets = groups.map(|&group| RuleSet { group, stateless }).collect();
        Self {
            ofport: port.ofport,
            sources: Source::of(policy, port),
            vlan: port.vlan,
            destinations: Destination::of(policy, port),
            rule_sets,
        }
    }
}

/// A set of values for each key, with no empty set kept.
#[derive(Debug)]
struct Index<K, V>(BTreeMap<K, BTreeSet<V>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Copy, V: Ord> Index<K, V> {
    /// Puts a value in a key's set, or takes it out. Returns the key.
    fn set(&mut self, key: K, value: V, present: bool) -> K {
        let values = self.0.entry(key).or_default();
        if present {
            values.insert(value);
        } else {
            values.remove(&value);
        }
        if values.is_empty() {
            self.0.remove(&key);
        }
        key
    }

    fn has(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }
}

impl<K: Ord> Index<K, PortId> {
    fn ports<'a>(&self, key: &K, policy: &'a Policy) -> Vec<&'a FilteredPort> {
        self.0.get(key).into_iter().flatten().filter_map(|&id| policy.port(id)).collect()
    }
}
