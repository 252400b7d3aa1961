//! The policy: every input of the firewall, and a journal of what changed.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use net_support::Gather;
use neutron_types::{AddressGroupId, LocalVlan, PortId, RuleId, SecurityGroupId};
use ovs_lib::flow::{OfPort, eth_type};

use super::log::RateLimit;
use super::port::Address;
use super::rule::{Peer, Rule};
use super::{Bystander, Direction, FilteredPort, Group, Member, RejectedRule, Remote, Snooping};

/// Neutron's `firewall_driver`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Driver {
    /// `noop`: anti-spoofing of MAC addresses, ARP and neighbour advertisements, and no more.
    Noop,
    /// `openvswitch`.
    OpenFlow,
    /// `iptables_hybrid`.
    Hybrid,
}

/// The options that shape the firewall.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Which driver enforces the policy.
    pub driver: Driver,
    /// `enable_security_group`. Without it, [`AntiSpoofing`](super::AntiSpoofing) alone filters.
    pub enable_security_group: bool,
    /// `enable_ipset`, for the hybrid driver.
    pub enable_ipset: bool,
    /// `permitted_ethertypes`. Listing IP, ARP or 802.1Q has no effect.
    pub permitted_ethertypes: BTreeSet<u16>,
    /// `explicitly_egress_direct`.
    pub explicitly_egress_direct: bool,
    /// `filter_flooded_traffic`, for the OpenFlow driver. Without it, broadcast, multicast and
    /// unknown unicast reach a guest whatever its ingress rules say.
    pub filter_flooded_traffic: bool,
    /// `igmp_snooping_enable`. The switch snoops only what it forwards itself.
    pub igmp_snooping: bool,
    /// Whether verdicts can be [reported](super::log) at all, and how fast.
    pub logging: Option<RateLimit>,
    /// Whether the datapath gives the agent [samples](super::drops::SAMPLING) of what it drops.
    pub samples_drops: bool,
}

impl Settings {
    /// Neutron's defaults, with this driver.
    pub fn new(driver: Driver) -> Self {
        Self {
            driver,
            enable_security_group: true,
            enable_ipset: true,
            permitted_ethertypes: BTreeSet::new(),
            explicitly_egress_direct: false,
            filter_flooded_traffic: true,
            igmp_snooping: false,
            logging: None,
            samples_drops: true,
        }
    }

    /// Whether flows switch every frame of every segment, and leave none to the switch's own
    /// forwarding. A VIF's tag then has no say in what it sends or hears.
    pub fn flows_switch_everything(&self) -> bool {
        !self.igmp_snooping
    }
}

/// A bound on one port's policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
pub enum Limit {
    /// Its allowed address pairs.
    #[display("allowed address pairs")]
    AddressPairs,
    /// Its fixed IP addresses.
    #[display("fixed IP addresses")]
    FixedIps,
    /// The rules of all its groups.
    #[display("security group rules")]
    Rules,
    /// Its groups, plus the distinct remotes that each of them names in one direction.
    #[display("security groups and remote groups")]
    Groups,
}

impl Limit {
    /// The most that a port may have.
    pub const fn max(self) -> usize {
        match self {
            Self::AddressPairs | Self::FixedIps | Self::Rules => 16_384,
            // Each costs up to three table look-ups, and the switch allows a packet 4,096 at a time.
            // The flow that lists a group's remotes must also fit one message.
            Self::Groups => 800,
        }
    }
}

/// Why a port must stay dead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("it has {count} {limit}, and the limit is {}", limit.max())]
#[non_exhaustive]
pub struct OverLimit {
    /// The limit that it is past.
    pub limit: Limit,
    /// How many it has.
    pub count: usize,
}

/// What changed in a [`Policy`]. It names things; their present values are in the policy.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Changes {
    pub(super) ports: BTreeSet<PortId>,
    pub(super) groups: BTreeSet<SecurityGroupId>,
    pub(super) addresses: BTreeSet<(Remote, Address)>,
    /// Those whose bystanders or multicast listeners changed.
    pub(super) segments: BTreeSet<LocalVlan>,
}

impl Changes {
    /// The ports that came, went or changed.
    pub fn ports(&self) -> impl Iterator<Item = PortId> {
        self.ports.iter().copied()
    }

    /// Whether nothing changed.
    pub fn is_empty(&self) -> bool {
        self.ports.is_empty()
            && self.groups.is_empty()
            && self.addresses.is_empty()
            && self.segments.is_empty()
    }
}

#[derive(Debug, PartialEq, Eq)]
struct CheckedGroup {
    stateful: bool,
    rules: Box<[Rule]>,
    rejected: BTreeSet<RuleId>,
    outline: Outline,
}

/// The kinds of peer that a group's rules name.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Outline {
    pub(super) has_any_peer: bool,
    pub(super) has_prefix: bool,
    /// How many distinct remotes the ingress rules name, and the egress rules.
    remote_counts: [usize; 2],
}

impl Outline {
    fn of(rules: &[Rule]) -> Self {
        Self {
            has_any_peer: rules.iter().any(|rule| rule.peer == Peer::Any),
            has_prefix: rules.iter().any(|rule| matches!(rule.peer, Peer::Prefix(_))),
            remote_counts: Direction::BOTH.map(|direction| {
                let rules = rules.iter().filter(|rule| rule.direction == direction);
                rules.filter_map(Rule::remote).gather::<BTreeSet<_>>().len()
            }),
        }
    }

    pub(super) fn most_remotes(self) -> usize {
        self.remote_counts[0].max(self.remote_counts[1])
    }
}

/// Who may talk to whom on this host.
///
/// Inputs may come in any order, and what is missing grants nothing. Setting a value that is
/// already there changes nothing, and every call costs work only for what it is given.
#[derive(Debug, PartialEq, Eq)]
pub struct Policy {
    settings: Settings,
    ports: BTreeMap<PortId, FilteredPort>,
    groups: BTreeMap<SecurityGroupId, CheckedGroup>,
    /// The ports that each group's rules apply to.
    users: BTreeSet<(SecurityGroupId, PortId)>,
    members: BTreeMap<(SecurityGroupId, PortId), Member>,
    /// Each remote's addresses, and how many members have each.
    addresses: BTreeMap<Remote, BTreeMap<Address, u32>>,
    bystanders: BTreeSet<(LocalVlan, Bystander, OfPort)>,
    unprotected: BTreeSet<PortId>,
    snooping: Option<Snooping>,
    changes: Changes,
}

impl Policy {
    /// A policy with no ports.
    pub fn new(mut settings: Settings) -> Self {
        const FILTERED: [u16; 5] =
            [eth_type::IPV4, eth_type::IPV6, eth_type::ARP, eth_type::VLAN, eth_type::SERVICE_VLAN];
        settings.permitted_ethertypes.retain(|kind| !FILTERED.contains(kind));
        Self {
            settings,
            ports: BTreeMap::new(),
            groups: BTreeMap::new(),
            users: BTreeSet::new(),
            members: BTreeMap::new(),
            addresses: BTreeMap::new(),
            bystanders: BTreeSet::new(),
            unprotected: BTreeSet::new(),
            snooping: None,
            changes: Changes::default(),
        }
    }

    /// Adds, replaces or removes a live port. The caller drops the traffic of all others.
    pub fn set_port(&mut self, id: PortId, port: Option<FilteredPort>) {
        if self.ports.get(&id) == port.as_ref() {
            return;
        }
        for group in self.ports.remove(&id).into_iter().flat_map(|old| old.groups) {
            self.users.remove(&(group, id));
        }
        if let Some(port) = port {
            if self.filters(&port) {
                self.users.extend(port.groups.iter().map(|&group| (group, id)));
            }
            self.ports.insert(id, port);
        }
        self.changes.ports.insert(id);
    }

    /// Adds, replaces or removes a group's rules. Returns those that are newly found to be bad.
    ///
    /// More rules can take the group's ports past a limit: [`check`](Self::check) them again.
    pub fn set_group(
        &mut self,
        id: SecurityGroupId,
        group: Option<Group<'_>>,
    ) -> Vec<RejectedRule> {
        let mut rejected = Vec::new();
        let new = group.map(|group| self.check_group(&group, &mut rejected));
        let old = self.groups.remove(&id);
        rejected.retain(|rule| old.as_ref().is_none_or(|old| !old.rejected.contains(&rule.id)));
        if old != new {
            self.changes.groups.insert(id);
        }
        if old.map(|old| old.stateful) != new.as_ref().map(|new| new.stateful) {
            let users: Vec<_> = self.users(id).collect();
            self.changes.ports.extend(users);
        }
        self.groups.extend(new.map(|new| (id, new)));
        rejected
    }

    /// Adds, replaces or removes a member, on any host, of a group that rules name as a remote.
    pub fn set_member(&mut self, group: SecurityGroupId, port: PortId, member: Option<Member>) {
        let remote = Remote::Group(group);
        // Adding first keeps an address that stays from ever counting as gone.
        for &address in member.iter().flat_map(|member| &member.0) {
            self.add_address(remote, address);
        }
        let old = match member {
            Some(member) => self.members.insert((group, port), member),
            None => self.members.remove(&(group, port)),
        };
        for address in old.into_iter().flat_map(|old| old.0) {
            self.remove_address(remote, address);
        }
    }

    /// Adds, replaces or removes an address group.
    pub fn set_address_group(&mut self, id: AddressGroupId, prefixes: Option<Vec<IpNet>>) {
        let remote = Remote::Addresses(id);
        let old: Vec<_> = self.addresses(remote).collect();
        for address in prefixes.into_iter().flatten().map(Address::from).gather::<BTreeSet<_>>() {
            self.add_address(remote, address);
        }
        for address in old {
            self.remove_address(remote, address);
        }
    }

    /// Replaces the ports of the integration bridge that are not live ports.
    pub fn set_bystanders(&mut self, bystanders: BTreeSet<(LocalVlan, Bystander, OfPort)>) {
        let changed = self.bystanders.symmetric_difference(&bystanders);
        self.changes.segments.extend(changed.map(|&(vlan, ..)| vlan));
        self.bystanders = bystanders;
    }

    /// Says which ports lack their iptables rules. Flows that switch a segment send those nothing,
    /// since a tag would not stop them.
    pub fn set_unprotected(&mut self, ports: BTreeSet<PortId>) {
        self.changes.ports.extend(self.unprotected.symmetric_difference(&ports));
        self.unprotected = ports;
    }

    /// Replaces what snooping has learned. With `None`, multicast goes to every port that allows it.
    pub fn set_snooping(&mut self, snooping: Option<Snooping>) {
        let changed = match (&self.snooping, &snooping) {
            (None, None) => return,
            (Some(old), Some(new)) => old.differences(new),
            _ => None,
        };
        let all = || {
            let bystanders = self.bystanders.iter().map(|&(vlan, ..)| vlan);
            self.ports.values().map(|port| port.vlan).chain(bystanders).gather()
        };
        self.changes.segments.extend(changed.unwrap_or_else(all));
        self.snooping = snooping;
    }

    /// What changed since the last call. Every driver in use must be given it.
    pub fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    /// Whether a port, with its groups as they now are, is within every [`Limit`].
    pub fn check(&self, port: &FilteredPort) -> Result<(), OverLimit> {
        let groups = || self.groups_of(port).filter(|_| self.filters(port));
        let remotes =
            |side: usize| groups().map(|group| group.outline.remote_counts[side]).sum::<usize>();
        let own_groups = if self.filters(port) { port.groups.len() } else { 0 };
        let counts = [
            (Limit::AddressPairs, port.address_pairs.len()),
            (Limit::FixedIps, port.fixed_ips.len()),
            (Limit::Rules, groups().map(|group| group.rules.len()).sum()),
            (Limit::Groups, own_groups + remotes(0).max(remotes(1))),
        ];
        let over = counts.into_iter().find(|(limit, count)| *count > limit.max());
        over.map_or(Ok(()), |(limit, count)| Err(OverLimit { limit, count }))
    }

    /// The options.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// A live port.
    pub fn port(&self, id: PortId) -> Option<&FilteredPort> {
        self.ports.get(&id)
    }

    /// Every live port, in the order of their ids.
    pub fn ports(&self) -> impl Iterator<Item = (PortId, &FilteredPort)> {
        self.ports.iter().map(|(&id, port)| (id, port))
    }

    /// Whether security groups apply to a port.
    pub fn filters(&self, port: &FilteredPort) -> bool {
        let settings = &self.settings;
        port.is_secured() && settings.enable_security_group && settings.driver != Driver::Noop
    }

    /// The driver that is in charge of a port.
    pub fn driver_of(&self, port: &FilteredPort) -> Driver {
        port.driver.unwrap_or(self.settings.driver)
    }

    /// Whether security groups apply to a port, and `driver` enforces them.
    pub fn filters_with(&self, port: &FilteredPort, driver: Driver) -> bool {
        self.filters(port) && self.driver_of(port) == driver
    }

    /// Whether a port judges each packet alone. Neutron keeps stateful and stateless groups off one
    /// port. Should they meet, state wins.
    pub fn is_stateless(&self, port: &FilteredPort) -> bool {
        let mut groups = self.groups_of(port).peekable();
        groups.peek().is_some() && groups.all(|group| !group.stateful)
    }

    /// The groups of a port that have any of these rules.
    pub fn groups_with(&self, port: PortId, rules: &BTreeSet<RuleId>) -> BTreeSet<SecurityGroupId> {
        let groups = self.port(port).into_iter().flat_map(|port| &port.groups).copied();
        groups.filter(|&id| self.rules(id).iter().any(|rule| rules.contains(&rule.id))).gather()
    }

    /// Whether a group is stateful, if the policy has it.
    pub fn is_stateful(&self, group: SecurityGroupId) -> Option<bool> {
        self.groups.get(&group).map(|group| group.stateful)
    }

    /// A member of a group that rules name.
    pub fn member(&self, group: SecurityGroupId, port: PortId) -> Option<&Member> {
        self.members.get(&(group, port))
    }

    /// The prefixes of an address group, in ascending order.
    pub fn prefixes(&self, id: AddressGroupId) -> impl Iterator<Item = IpNet> {
        self.addresses(Remote::Addresses(id)).map(|address| address.network)
    }

    /// A group's valid rules, in ascending order.
    pub fn rules(&self, group: SecurityGroupId) -> &[Rule] {
        self.groups.get(&group).map_or(&[], |group| &group.rules)
    }

    pub(super) fn rejected(&self, group: SecurityGroupId) -> impl Iterator<Item = RuleId> {
        self.groups.get(&group).into_iter().flat_map(|group| group.rejected.iter().copied())
    }

    pub(super) fn outline(&self, group: SecurityGroupId) -> Outline {
        self.groups.get(&group).map(|group| group.outline).unwrap_or_default()
    }

    pub(super) fn snooping(&self) -> Option<&Snooping> {
        self.snooping.as_ref()
    }

    pub(super) fn foreign_ports(&self, vlan: LocalVlan) -> impl Iterator<Item = OfPort> {
        self.bystanders(vlan, Bystander::Foreign)
    }

    pub(super) fn trunks(&self, vlan: LocalVlan) -> impl Iterator<Item = OfPort> {
        self.bystanders(vlan, Bystander::Trunk)
    }

    /// A port that flows may deliver to.
    pub(super) fn receiver(&self, id: PortId) -> Option<&FilteredPort> {
        self.port(id).filter(|_| !self.unprotected.contains(&id))
    }

    pub(super) fn has_shut_port(&self, vlan: LocalVlan) -> bool {
        self.bystanders(vlan, Bystander::Shut).next().is_some()
    }

    fn bystanders(&self, vlan: LocalVlan, kind: Bystander) -> impl Iterator<Item = OfPort> {
        let all = (vlan, kind, OfPort::new(0))..=(vlan, kind, OfPort::new(u32::MAX));
        self.bystanders.range(all).map(|&(.., port)| port)
    }

    pub(super) fn rules_of<'a>(
        &'a self,
        port: &'a FilteredPort,
        direction: Direction,
    ) -> impl Iterator<Item = &'a Rule> {
        let rules = self.groups_of(port).flat_map(|group| &group.rules);
        rules.filter(move |rule| rule.direction == direction)
    }

    pub(super) fn users(&self, group: SecurityGroupId) -> impl Iterator<Item = PortId> {
        let (first, last) = (PortId::from_u128(0), PortId::from_u128(u128::MAX));
        self.users.range((group, first)..=(group, last)).map(|&(_, port)| port)
    }

    pub(super) fn addresses(&self, remote: Remote) -> impl Iterator<Item = Address> {
        self.addresses.get(&remote).into_iter().flat_map(|addresses| addresses.keys().copied())
    }

    pub(super) fn has_address(&self, remote: Remote, address: Address) -> bool {
        self.addresses.get(&remote).is_some_and(|addresses| addresses.contains_key(&address))
    }

    /// The addresses of a remote that are exactly `network`, with or without a MAC address.
    pub(super) fn addresses_at(
        &self,
        remote: Remote,
        network: IpNet,
    ) -> impl Iterator<Item = Address> {
        let from = self.addresses.get(&remote).into_iter();
        let from = from.flat_map(move |addresses| addresses.range(Address::from(network)..));
        from.map(|(&address, _)| address).take_while(move |address| address.network == network)
    }

    fn groups_of<'a>(&'a self, port: &'a FilteredPort) -> impl Iterator<Item = &'a CheckedGroup> {
        port.groups.iter().filter_map(|id| self.groups.get(id))
    }

    fn check_group(&self, group: &Group<'_>, rejected: &mut Vec<RejectedRule>) -> CheckedGroup {
        let mut rules = Vec::with_capacity(group.rules.len());
        for raw in &group.rules {
            match Rule::parse(raw) {
                // It is kept even so, for any port that the other driver filters.
                Ok(rule) => {
                    let reason = rule.obstacle(self.settings.driver);
                    rejected.extend(reason.map(|reason| RejectedRule { id: raw.id, reason }));
                    rules.push(rule);
                }
                Err(reason) => rejected.push(RejectedRule { id: raw.id, reason }),
            }
        }
        rules.sort_unstable();
        let outline = Outline::of(&rules);
        let rejected = rejected.iter().map(|rule| rule.id).gather();
        CheckedGroup { stateful: group.stateful, rules: rules.into(), rejected, outline }
    }

    fn add_address(&mut self, remote: Remote, address: Address) {
        let count = self.addresses.entry(remote).or_default().entry(address).or_default();
        *count += 1;
        if *count == 1 {
            self.changes.addresses.insert((remote, address));
        }
    }

    fn remove_address(&mut self, remote: Remote, address: Address) {
        let Entry::Occupied(mut addresses) = self.addresses.entry(remote) else { return };
        let Entry::Occupied(mut count) = addresses.get_mut().entry(address) else { return };
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
            self.changes.addresses.insert((remote, address));
        }
        if addresses.get().is_empty() {
            addresses.remove();
        }
    }
}
