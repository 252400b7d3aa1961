//! The `openvswitch` driver: the policy as flows on the integration bridge.
//!
//! ```text
//! filtered port ──► egress ──► verdict ─┐               ┌─► one port ──► verdict ──► guest
//! other port, or another bridge ────────┴─► switching ──┼─► multicast ─► copies ──► verdicts
//!                                                       └─► unfiltered ports, and the uplink
//! ```
//!
//! Each verdict comes from a `search` of the `rules`.

mod copies;
pub(super) mod drops;
mod egress;
mod index;
pub(super) mod log;
mod multicast;
mod outputs;
mod rules;
mod search;
mod state;
mod switching;
mod takeover;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};

use net_support::Gather;
use neutron_types::{LocalVlan, MacAddr, PortId, SecurityGroupId};
use ovs_lib::flow::{Action, Field, Flow, OfPort};

use self::egress::Source;
use self::index::Index;
use self::switching::{HandBack, Segment};
pub use self::verdict::{before_delivery, once_passed};
use super::policy::Outline;
use super::port::Address;
use super::{Changes, Driver, Family, FilteredPort, Policy, Remote, Settings};
use crate::common::{any, drop, normal};
use crate::tables::int;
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
    Address(LocalVlan, MacAddr),
    Rules(SecurityGroupId),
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
            Purpose::Segment(vlan) | Purpose::Address(vlan, _) => Subject::Segment(vlan),
            Purpose::Rules(group) => Subject::Rules(group),
            Purpose::Member(remote, _) => Subject::Members(remote),
        }
    }
}

/// Compiles a [`Policy`] into tables 60, 71-73, 81, 82 and 91-94 of the integration bridge. They
/// filter the ports whose driver is [`Driver::OpenFlow`], and switch those ports' segments or
/// [all of them](Settings::flows_switch_everything).
///
/// The flows depend on the policy alone, never on the order of events or on an earlier process.
/// All that is kept here is an index of what depends on what, so a change costs only its own work.
#[derive(Debug, Default)]
pub struct OpenFlowFirewall {
    has_base: bool,
    ports: BTreeMap<PortId, Links>,
    segments: Index<LocalVlan, PortId>,
    /// The segments that these flows switch. The others are left to the switch.
    switched: BTreeMap<LocalVlan, HandBack>,
    holders: Index<(LocalVlan, MacAddr), PortId>,
    users: Index<SecurityGroupId, PortId>,
    groups: BTreeMap<SecurityGroupId, Compiled>,
    searchers: Index<(Remote, Family), SecurityGroupId>,
}

/// The shared flows that a port has a part in.
#[derive(Debug)]
struct Links {
    ofport: OfPort,
    sources: Box<[Source]>,
    vlan: LocalVlan,
    macs: Vec<MacAddr>,
    groups: Vec<SecurityGroupId>,
}

/// What other flows know of a group whose rules are in use.
#[derive(Debug, Default)]
struct Compiled {
    outline: Outline,
    searched: BTreeSet<(Remote, Family)>,
}

/// The flows that may have to change.
#[derive(Default)]
struct Stale {
    ports: BTreeSet<PortId>,
    segments: BTreeSet<LocalVlan>,
    addresses: BTreeSet<(LocalVlan, MacAddr)>,
    groups: BTreeSet<SecurityGroupId>,
}

impl OpenFlowFirewall {
    /// Brings the integration bridge's `ledger` up to date with `changes`. Commit what one call
    /// changes as one bundle.
    pub fn update(&mut self, policy: &Policy, changes: &Changes, ledger: &mut Ledger) {
        let (ports, segments) = (changes.ports.clone(), changes.segments.clone());
        let mut stale = Stale { ports, segments, ..Stale::default() };
        for group in &changes.groups {
            if self.groups.get(group).is_some_and(|old| old.outline != policy.outline(*group)) {
                stale.ports.extend(self.users.get(group));
            }
        }
        for id in stale.ports.clone() {
            self.relink(policy, id, &mut stale, ledger);
        }
        self.update_switching(policy, &mut stale, ledger);
        for &id in &stale.ports {
            let flows =
                |port: &FilteredPort| Some(own(policy, port, *self.switched.get(&port.vlan)?));
            ledger.set(
                Purpose::Port(id).into(),
                policy.receiver(id).and_then(flows).unwrap_or_default(),
            );
        }

        stale.groups.retain(|group| self.users.has(group) != self.groups.contains_key(group));
        stale.groups.extend(&changes.groups);
        let searched_anew = self.update_rules(policy, stale.groups, ledger);
        let whole = searched_anew
            .into_iter()
            .flat_map(|remote| policy.addresses(remote).map(move |address| (remote, address)));
        for (remote, address) in whole.chain(changes.addresses.iter().copied()) {
            let is_searched = policy.has_address(remote, address)
                && self.searchers.has(&(remote, Family::of(address.network)));
            let flows = is_searched.then(|| search::member(remote, address));
            ledger.set(Purpose::Member(remote, address).into(), flows.into_iter().flatten());
        }

        let settings = policy.settings();
        let needs_base = settings.flows_switch_everything()
            || is_the_hosts_driver(settings)
            || !self.switched.is_empty();
        if std::mem::replace(&mut self.has_base, needs_base) != needs_base {
            let flows = needs_base.then(|| base(settings));
            ledger.set(Purpose::Base.into(), flows.unwrap_or_default());
        }
    }

    /// The ports that a bridge's `flows`, ours or those of Neutron's agent, lead into a filter.
    pub fn ports_filtered_by(flows: &[Flow]) -> BTreeSet<OfPort> {
        let filter = Action::resubmit(int::EGRESS_BASE);
        let entries = flows
            .iter()
            .filter(|flow| flow.key.table == int::DISPATCH && flow.actions.contains(&filter));
        let ports =
            entries.filter_map(|flow| flow.key.matches.get(Field::IN_PORT)?.try_into().ok());
        ports.map(OfPort::new).gather()
    }

    /// The local VLANs that a bridge's `flows` switch, which may be no port's tag yet.
    pub fn vlans_used_by(flows: &[Flow]) -> BTreeSet<LocalVlan> {
        let entries = flows.iter().filter(|flow| flow.key.table == int::DISPATCH);
        entries.filter_map(|flow| LocalVlan::new(flow.key.matches.get_vlan()?)).gather()
    }

    fn relink(&mut self, policy: &Policy, id: PortId, stale: &mut Stale, ledger: &mut Ledger) {
        let old = self.ports.remove(&id);
        let new = policy.port(id).map(|port| Links::of(policy, port));
        for (links, linked) in [(&old, false), (&new, true)] {
            let Some(Links { ofport, sources, vlan, macs, groups }) = links else {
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
            for &mac in macs {
                stale.addresses.insert(self.holders.set((*vlan, mac), id, linked));
            }
            for &group in groups {
                stale.groups.insert(self.users.set(group, id, linked));
            }
        }
        self.ports.extend(new.map(|links| (id, links)));
    }

    fn update_switching(&mut self, policy: &Policy, stale: &mut Stale, ledger: &mut Ledger) {
        let settings = policy.settings();
        let switches_all = settings.flows_switch_everything()
            || is_the_hosts_driver(settings) && settings.explicitly_egress_direct;
        for &vlan in &stale.segments {
            let ports: Vec<_> =
                self.segments.get(&vlan).filter_map(|id| policy.receiver(id)).collect();
            let is_switched = switches_all && !ports.is_empty();
            let has_filters =
                policy.has_shut_port(vlan) || ports.iter().any(|port| is_filtered(policy, port));
            let hand_back = if has_filters || is_switched && is_the_hosts_driver(settings) {
                Some(HandBack::PortByPort)
            } else {
                is_switched.then_some(HandBack::AtOnce)
            };
            let before = match hand_back {
                Some(now) => self.switched.insert(vlan, now),
                None => self.switched.remove(&vlan),
            };
            if before != hand_back {
                stale.ports.extend(self.segments.get(&vlan));
                let all = (vlan, MacAddr::ZERO)..=(vlan, MacAddr::BROADCAST);
                stale.addresses.extend(self.holders.keys(all));
            }
            let flows = hand_back.map(|it| Segment { policy, vlan, ports }.flows(it));
            ledger.set(Purpose::Segment(vlan).into(), flows.unwrap_or_default());
        }
        for key @ &(vlan, mac) in &stale.addresses {
            let holders = self.holders.get(key).filter_map(|id| policy.receiver(id)).collect();
            let is_needed = self.switched.contains_key(&vlan) && self.holders.has(key);
            let flows = is_needed.then(|| switching::address(policy, vlan, mac, holders));
            ledger.set(Purpose::Address(vlan, mac).into(), flows.unwrap_or_default());
        }
    }

    /// Returns the remotes that are now searched for more families, or fewer.
    fn update_rules(
        &mut self,
        policy: &Policy,
        groups: BTreeSet<SecurityGroupId>,
        ledger: &mut Ledger,
    ) -> BTreeSet<Remote> {
        let mut was_searched = BTreeMap::new();
        for group in groups {
            let is_used = self.users.has(&group);
            let (flows, searched) =
                if is_used { rules::compile(policy, group) } else { Default::default() };
            ledger.set(Purpose::Rules(group).into(), flows);
            let old = self.groups.remove(&group).unwrap_or_default();
            for &remote in old.searched.symmetric_difference(&searched) {
                was_searched.entry(remote).or_insert_with(|| self.searchers.has(&remote));
                self.searchers.set(remote, group, searched.contains(&remote));
            }
            if is_used {
                self.groups.insert(group, Compiled { outline: policy.outline(group), searched });
            }
        }
        was_searched.retain(|remote, was_searched| self.searchers.has(remote) != *was_searched);
        was_searched.into_keys().map(|(remote, _)| remote).gather()
    }
}

impl Links {
    fn of(policy: &Policy, port: &FilteredPort) -> Self {
        let is_filtered = is_filtered(policy, port);
        Self {
            ofport: port.ofport,
            sources: if is_filtered { Source::of(port) } else { Box::default() },
            vlan: port.vlan,
            macs: port.macs().into_iter().filter(|mac| !mac.is_multicast()).collect(),
            groups: port.groups.iter().copied().filter(|_| is_filtered).collect(),
        }
    }
}

/// Whether these flows filter a port. One that iptables filters counts here as having no filter.
fn is_filtered(policy: &Policy, port: &FilteredPort) -> bool {
    policy.filters_with(port, Driver::OpenFlow)
}

/// Whether any address may turn up behind a port.
fn is_open(port: &FilteredPort) -> bool {
    !port.port_security && !port.trusted
}

fn is_the_hosts_driver(settings: &Settings) -> bool {
    settings.driver == Driver::OpenFlow && settings.enable_security_group
}

/// The flows that a port of a switched segment has to itself, besides those of its sources.
fn own(policy: &Policy, port: &FilteredPort, hand_back: HandBack) -> Vec<Flow> {
    if !is_filtered(policy, port) {
        return switching::unfiltered_port(port.ofport, port.vlan, !is_open(port), hand_back)
            .into();
    }
    let mut flows = search::groups(policy, port);
    flows.push(egress::entry(policy, port));
    flows
}

/// The flows that all ports share.
fn base(settings: &Settings) -> Vec<Flow> {
    let stages = [
        egress::base(settings),
        verdict::base(settings),
        search::base(),
        switching::base(settings),
        multicast::base(settings),
        copies::base(),
        log::base(settings),
        takeover::base(),
    ];
    table_defaults(settings).into_iter().chain(stages.into_iter().flatten()).collect()
}

/// The same as Neutron's agent installs.
fn table_defaults(settings: &Settings) -> Vec<Flow> {
    let closed = [
        int::EGRESS_BASE,
        int::EGRESS_RULES,
        int::EGRESS_ACCEPTED,
        int::INGRESS_BASE,
        int::INGRESS_RULES,
        int::INGRESS_HOOK,
        int::DROP_HOOK,
    ];
    let mut flows = Vec::from(closed.map(|table| drop(table, 0, any())));
    // Neutron's agent never sweeps this table, and overwrites it only under the same driver.
    if is_the_hosts_driver(settings) {
        let output = || [Action::resubmit(int::EGRESS_OUTPUT)];
        flows.push(Flow::new(int::EGRESS_HOOK, 1, any(), output()));
        flows.push(normal(int::EGRESS_OUTPUT, 1, any()));
        if settings.explicitly_egress_direct && !settings.flows_switch_everything() {
            flows.push(Flow::new(int::DISPATCH, 2, any(), output()));
        }
    }
    flows
}
