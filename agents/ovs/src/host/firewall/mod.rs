//! Keeps the firewall's policy equal to what the cache holds for the wired ports.
//!
//! The cache forgets a group the moment that no port names it, and learns a new one only after a
//! round trip. The policy must not have that gap, so it takes a port's groups over all at once
//! and keeps the old ones for as long as any port is still filtered by them.

mod bystanders;
mod change_log;
mod zones;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use agent_pipeline::Ledger;
use agent_pipeline::firewall::{
    self, AddressPair, AntiSpoofing, Driver, FilteredPort, Group, Member, OpenFlowFirewall,
    OverLimit, Policy, RawRule, Remote, Snooping,
};
use agent_rpc::cache::{Changes, Lookup, ResourceCache};
use agent_rpc::resources::{self, Direction, EtherType, Rule, SecurityGroup};
use net_support::Gather;
use neutron_types::{AddressGroupId, LocalVlan, PortId, SecurityGroupId};
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::Vif;
use tracing::warn;

use self::change_log::{ChangeLog, Revision, Topic};
use self::zones::ZoneFlows;
pub(crate) use self::zones::Zones;
use super::View;
use super::port::has_linux_bridge;
use super::world::World;

// The switch does nothing else while it commits a bundle, so one with thousands of addresses holds
// up every other port. Those that only shut ports need are therefore rationed, at about 5 ms of
// the switch's time a round.
const PAIRS_PER_ROUND: usize = 128;
const MEMBER_ADDRESSES_PER_ROUND: usize = 256;
/// Waiting costs a port a second change of its tag, which a smaller group would not repay.
const LARGE_GROUP: usize = 1024;

#[derive(Debug)]
pub(crate) struct Firewall {
    policy: Policy,
    flows: OpenFlowFirewall,
    anti_spoofing: AntiSpoofing,
    /// The groups that each port needs, even one that is dead for needing too much.
    users: BTreeMap<PortId, BTreeSet<SecurityGroupId>>,
    groups: BTreeMap<SecurityGroupId, GroupCopy>,
    memberships: BTreeMap<SecurityGroupId, MembersCopy>,
    address_groups: BTreeSet<AddressGroupId>,
    may_have_unused: bool,
    /// Whether members or address groups have changed since the last compilation.
    is_behind: bool,
    /// The VIFs that flows filter and that are on a VLAN where they do not belong.
    misplaced: BTreeMap<PortId, (LocalVlan, OfPort)>,
    zones: ZoneFlows,
    log: ChangeLog,
}

/// What the switch's datapath has learned, which the firewall's flows follow.
#[derive(Debug, Clone, Default)]
pub(crate) struct DatapathState {
    /// The integration bridge's multicast listeners, if it snoops.
    pub(crate) snooping: Option<Snooping>,
    /// The conntrack zones that are near their limits.
    pub(crate) crowded_zones: BTreeSet<LocalVlan>,
}

#[derive(Debug)]
struct GroupCopy {
    remotes: BTreeSet<Remote>,
    revision: Option<u64>,
    is_current: bool,
}

#[derive(Debug, Default)]
struct MembersCopy {
    ports: BTreeSet<PortId>,
    is_current: bool,
    /// Whether it has ever been complete, so that what differs now is a change.
    is_known: bool,
    /// How many addresses have been rationed out so far.
    rationed: usize,
}

impl Firewall {
    pub(super) fn new(settings: firewall::Settings) -> Self {
        Self {
            policy: Policy::new(settings),
            flows: OpenFlowFirewall::default(),
            anti_spoofing: AntiSpoofing::default(),
            users: BTreeMap::new(),
            groups: BTreeMap::new(),
            memberships: BTreeMap::new(),
            address_groups: BTreeSet::new(),
            may_have_unused: false,
            is_behind: false,
            misplaced: BTreeMap::new(),
            zones: ZoneFlows::default(),
            log: ChangeLog::default(),
        }
    }

    pub(super) fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Whether this is the host's driver, and security groups are on.
    pub(super) fn uses(&self, driver: Driver) -> bool {
        let settings = self.policy.settings();
        settings.driver == driver && settings.enable_security_group
    }

    /// A VIF's driver, if that is not the host's. `kept` is the one that an earlier agent gave it.
    pub(super) fn driver_of(&self, vif: &Vif, kept: Option<Driver>) -> Option<Driver> {
        let is_unseen = self.uses(Driver::Hybrid) && !has_linux_bridge(vif);
        kept.or(is_unseen.then_some(Driver::OpenFlow))
    }

    pub(super) fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// The zones of the ports that flows filter, as of the last compilation.
    pub(super) fn zones(&self) -> &Zones {
        &self.zones.zones
    }

    /// The ports, on any host, that are in a group that rules name.
    pub(super) fn member_ports(&self) -> impl Iterator<Item = PortId> {
        self.memberships.values().flat_map(|copy| copy.ports.iter().copied())
    }

    /// Takes in changed members and addresses. Changed rules wait for [`set_port`](Self::set_port).
    pub(super) fn absorb(&mut self, cache: &ResourceCache, changes: &Changes, now: Instant) {
        self.log.set_time(now);
        self.is_behind |= !(changes.members.is_empty() && changes.address_groups.is_empty());
        for id in &changes.security_groups {
            self.groups.entry(*id).and_modify(|copy| copy.is_current = false);
        }
        for &id in changes.address_groups.intersection(&self.address_groups) {
            let old = self.policy.prefixes(id).gather();
            copy_addresses(&mut self.policy, cache, id);
            let revision = cache.address_group(id).found().map(|group| group.revision);
            let new = self.policy.prefixes(id).gather();
            self.log.prefixes(Remote::Addresses(id), [old, new], revision.into());
        }
        for &(group, port) in &changes.members {
            let Some(copy) = self.memberships.get_mut(&group) else { continue };
            copy.is_current &= cache.has_members(group);
            if copy.is_current {
                copy.update((&mut self.policy, &mut self.log), cache, group, port);
            }
        }
        self.write_log(now);
    }

    /// When the log of changes next has something to say.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.log.next_deadline()
    }

    /// Logs how a live port's filter differs from the `old` one.
    pub(super) fn log_port(&mut self, id: PortId, old: &FilteredPort, revision: Option<u64>) {
        if let Some(new) = self.policy.port(id) {
            self.log.port(id, old, new, revision.into());
        }
    }

    fn write_log(&mut self, now: Instant) {
        let concerns = |topic, own: &SecurityGroupId| match topic {
            Topic::Rules(group) => *own == group,
            Topic::Members(remote) => {
                self.groups.get(own).is_some_and(|own| own.remotes.contains(&remote))
            }
            Topic::Port(_) => false,
        };
        self.log.write(now, |topic| {
            let users = self.users.iter();
            let users = users.filter(|(_, groups)| groups.iter().any(|own| concerns(topic, own)));
            users.map(|(&id, _)| id).collect()
        });
    }

    /// Cuts a port's address pairs down to a few more than it has now. Returns whether any were cut.
    /// This is only for a port that is shut out until it has them all.
    pub(super) fn ration_pairs(&self, id: PortId, port: &mut FilteredPort) -> bool {
        let held = self.policy.port(id).map_or(0, |held| held.address_pairs.len());
        let is_cut = self.policy.filters_with(port, Driver::OpenFlow)
            && port.address_pairs.len() > held + PAIRS_PER_ROUND
            && self.policy.check(port).is_ok();
        if is_cut {
            port.address_pairs.truncate(held + PAIRS_PER_ROUND);
        }
        is_cut
    }

    /// Filters a port by its groups as the cache has them now.
    pub(super) fn set_port(
        &mut self,
        world: &World,
        id: PortId,
        port: FilteredPort,
    ) -> Result<(), OverLimit> {
        let needed = if self.policy.filters(&port) { port.groups.clone() } else { BTreeSet::new() };
        for &group in &needed {
            let record = world.security_group(group).found();
            if !self.groups.get(&group).is_some_and(|copy| copy.is_current) {
                self.copy_group(&world.cache, group, record);
            }
        }
        let before = self.users.insert(id, needed);
        self.may_have_unused |= before.is_some_and(|before| before != self.users[&id]);
        self.admit(id, port)
    }

    /// Filters a port by the groups that it had, while its new ones are on their way.
    pub(super) fn set_port_with_old_groups(
        &mut self,
        id: PortId,
        mut port: FilteredPort,
    ) -> Result<(), OverLimit> {
        port.groups = self.users.get(&id).cloned().unwrap_or_default();
        // A port that was open had no groups, and filtering by none would drop everything.
        if let Some(old) = self.policy.port(id).filter(|old| !self.policy.filters(old)) {
            (port.port_security, port.trusted) = (old.port_security, old.trusted);
        }
        self.admit(id, port)
    }

    pub(super) fn remove_port(&mut self, id: PortId) {
        self.may_have_unused |= self.users.remove(&id).is_some();
        self.policy.set_port(id, None);
    }

    /// Takes in the members of groups that have just become needed. Returns the ports that must
    /// stay shut until a later call has taken in the rest, all of which `is_shut` allowed to.
    pub(super) fn copy_members(
        &mut self,
        cache: &ResourceCache,
        is_shut: impl Fn(PortId) -> bool,
    ) -> BTreeSet<PortId> {
        if std::mem::take(&mut self.may_have_unused) {
            self.drop_unused();
        }
        let (may_ration, mut waiting) = (self.uses(Driver::OpenFlow), BTreeSet::new());
        for (&group, copy) in &mut self.memberships {
            if copy.is_current || !cache.has_members(group) {
                continue;
            }
            let names_it = |own| {
                self.groups.get(own).is_some_and(|own| own.remotes.contains(&Remote::Group(group)))
            };
            let users = self.users.iter().filter(|(_, own)| own.iter().any(names_it));
            let users = users.map(|(&id, _)| id);
            let size: usize = cache.members(group).map(|(_, member)| address_count(member)).sum();
            let is_large = size > LARGE_GROUP.max(copy.rationed + MEMBER_ADDRESSES_PER_ROUND);
            if may_ration && is_large && users.clone().all(&is_shut) {
                copy.ration(&mut self.policy, cache, group);
                waiting.extend(users);
            } else {
                copy.complete((&mut self.policy, &mut self.log), cache, group);
            }
        }
        waiting
    }

    /// Writes the flows for all that changed, and returns it for a driver outside the switch.
    pub(super) fn compile(
        &mut self,
        view: &View,
        datapath: &DatapathState,
        ledger: &mut Ledger,
    ) -> firewall::Changes {
        self.is_behind = false;
        self.write_log(view.now());
        self.policy.set_bystanders(self.bystanders(view));
        self.policy.set_snooping(datapath.snooping.clone());
        let changes = self.policy.take_changes();
        self.flows.update(&self.policy, &changes, ledger);
        self.anti_spoofing.update(&self.policy, &changes, ledger);
        self.zones.update(view, &self.policy, &changes, &datapath.crowded_zones, ledger);
        changes
    }

    /// Keeps flows from delivering to the ports whose iptables rules are not in place.
    pub(super) fn shut_out(&mut self, unprotected: BTreeSet<PortId>, ledger: &mut Ledger) {
        self.policy.set_unprotected(unprotected);
        let changes = self.policy.take_changes();
        self.flows.update(&self.policy, &changes, ledger);
    }

    fn admit(&mut self, id: PortId, port: FilteredPort) -> Result<(), OverLimit> {
        let verdict = self.policy.check(&port);
        self.policy.set_port(id, verdict.is_ok().then_some(port));
        verdict
    }

    fn copy_group(
        &mut self,
        cache: &ResourceCache,
        id: SecurityGroupId,
        found: Option<&SecurityGroup>,
    ) {
        let group = found
            .map(|group| Group::new(group.stateful, group.rules.iter().map(raw_rule).collect()));
        let (old, was_stateful) = (self.policy.rules(id).to_vec(), self.policy.is_stateful(id));
        for rejected in self.policy.set_group(id, group) {
            warn!(
                "rule {} of security group {id} grants nothing: {}",
                rejected.id, rejected.reason
            );
        }
        let revision = found.map(|group| group.revision);
        if let Some(before) = self.groups.get(&id) {
            let unchanged = revision.filter(|_| revision == before.revision);
            let at = unchanged.map_or(revision.into(), Revision::After);
            self.log.rules(id, &old, self.policy.rules(id), at);
            if was_stateful != self.policy.is_stateful(id) {
                self.log.statefulness(id, self.policy.is_stateful(id), at);
            }
        }
        let mut remotes = BTreeSet::new();
        for rule in found.iter().flat_map(|group| &group.rules) {
            if let Some(remote) = rule.remote_group {
                remotes.insert(Remote::Group(remote));
                self.memberships.entry(remote).or_default();
            }
            if let Some(remote) = rule.remote_address_group {
                remotes.insert(Remote::Addresses(remote));
                if self.address_groups.insert(remote) {
                    copy_addresses(&mut self.policy, cache, remote);
                }
            }
        }
        self.may_have_unused |=
            self.groups.insert(id, GroupCopy { remotes, revision, is_current: true }).is_some();
    }

    fn drop_unused(&mut self) {
        let used: BTreeSet<_> = self.users.values().flatten().gather();
        for (id, _) in self.groups.extract_if(.., |id, _| !used.contains(id)) {
            self.policy.set_group(id, None);
        }
        let named: BTreeSet<_> = self.groups.values().flat_map(|copy| &copy.remotes).gather();
        for (group, copy) in
            self.memberships.extract_if(.., |&id, _| !named.contains(&Remote::Group(id)))
        {
            copy.ports.into_iter().for_each(|port| self.policy.set_member(group, port, None));
        }
        for id in self.address_groups.extract_if(.., |&id| !named.contains(&Remote::Addresses(id)))
        {
            self.policy.set_address_group(id, None);
        }
    }
}

impl MembersCopy {
    /// Copies the next few addresses. Members may change meanwhile: `complete` makes all right.
    fn ration(&mut self, policy: &mut Policy, cache: &ResourceCache, group: SecurityGroupId) {
        let (done, mut position) = (self.rationed, 0);
        self.rationed += MEMBER_ADDRESSES_PER_ROUND;
        for (port, member) in cache.members(group) {
            let Some(room @ 1..) = self.rationed.checked_sub(position) else { break };
            position += address_count(member);
            if position > done {
                let pairs = member.pairs.iter().take(room).map(address_pair);
                let part = Member::new(member.addresses.iter().copied(), pairs);
                policy.set_member(group, port, Some(part));
                self.ports.insert(port);
            }
        }
    }

    fn complete(
        &mut self,
        (policy, log): (&mut Policy, &mut ChangeLog),
        cache: &ResourceCache,
        group: SecurityGroupId,
    ) {
        let mut ports = self.ports.clone();
        ports.extend(cache.members(group).map(|(port, _)| port));
        ports.into_iter().for_each(|port| self.update((policy, log), cache, group, port));
        (self.is_current, self.is_known, self.rationed) = (true, true, 0);
    }

    fn update(
        &mut self,
        (policy, log): (&mut Policy, &mut ChangeLog),
        cache: &ResourceCache,
        group: SecurityGroupId,
        port: PortId,
    ) {
        let member = cache.member(group, port).map(|member| {
            Member::new(member.addresses.iter().copied(), member.pairs.iter().map(address_pair))
        });
        match member {
            Some(_) => self.ports.insert(port),
            None => self.ports.remove(&port),
        };
        if self.is_known {
            let at = cache.member_revision(port).into();
            log.member((group, port), [policy.member(group, port), member.as_ref()], at);
        }
        policy.set_member(group, port, member);
    }
}

fn address_count(member: &resources::Member) -> usize {
    member.addresses.len() + member.pairs.len()
}

fn copy_addresses(policy: &mut Policy, cache: &ResourceCache, id: AddressGroupId) {
    match cache.address_group(id) {
        Lookup::Found(group) => policy.set_address_group(id, Some(group.addresses.clone())),
        Lookup::Absent => policy.set_address_group(id, None),
        Lookup::Unknown => {}
    }
}

pub(crate) fn address_pair(pair: &resources::AddressPair) -> AddressPair {
    AddressPair::new(pair.mac, pair.prefix)
}

pub(crate) fn raw_rule(rule: &Rule) -> RawRule<'_> {
    let direction = match rule.direction {
        Direction::Ingress => "ingress",
        Direction::Egress => "egress",
    };
    let ethertype = match rule.ethertype {
        EtherType::Ipv4 => "IPv4",
        EtherType::Ipv6 => "IPv6",
    };
    let mut raw = RawRule::new(rule.id, direction, ethertype);
    raw.protocol = rule.protocol.as_deref();
    raw.port_range_min = rule.port_range_min.map(Into::into);
    raw.port_range_max = rule.port_range_max.map(Into::into);
    raw.remote_ip_prefix = rule.remote_prefix.as_deref();
    raw.remote_group = rule.remote_group;
    raw.remote_address_group = rule.remote_address_group;
    raw
}
