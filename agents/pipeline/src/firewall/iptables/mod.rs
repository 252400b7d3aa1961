//! The `iptables_hybrid` driver, without its I/O: what to tell the kernel, and in which order.
//!
//! Each filtered VIF sits behind a Linux bridge of its own, where iptables sees its packets.
//! [`Netfilter`] is a picture of what the kernel holds. It turns changes of the policy into
//! [`Step`]s, and assumes that they succeed: after a failure, read a new one.

mod bpf;
mod compile;
mod credit;
pub mod log;
mod names;
mod saved;
mod sets;
mod tables;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use net_support::Gather;
use neutron_types::{LocalVlan, MacAddr, PortId};

use self::compile::{SetNames, Wanted};
pub use self::credit::{Allowance, Credits, Grant, Standing, Usage};
use self::log::Verdicts;
pub use self::names::Device;
use self::names::STAND_IN;
use self::saved::Protocols;
pub use self::saved::unlisted_table;
use self::sets::{Edits, Sets};
pub use self::sets::{MAX_LARGE_SET_ENTRIES, MAX_SET_ENTRIES};
use self::tables::{Script, Tables};
use super::port::Address;
use super::rule::Rule;
use super::{Changes, Datagram, Direction, Driver, Family, FilteredPort, Policy, Remote};

/// The conntrack zones for ports. Those below are local VLANs', and those above [`fragment_zone`]s.
const ZONES: RangeInclusive<u16> = 4097..=u16::MAX - 4096;

/// The conntrack zone in which a network's stateless ports have their fragments joined.
pub fn fragment_zone(vlan: LocalVlan) -> u16 {
    u16::MAX - vlan.get()
}

/// The bit of a connection's mark that cuts it. Deleting its entry would not: the guest's next
/// packet would open it anew as an outgoing connection.
pub const MARK_REVOKED: u32 = 0x2000_0000;

/// The bit of a connection's mark that says that only its peer's MAC address can still allow it.
/// ICMP errors about it then pass only to and from members.
pub const MARK_BY_MAC: u32 = 0x0400_0000;

/// The bit of a packet's own mark that the `raw` table sets on VIFs' Linux bridges. Neutron's agent
/// deletes that rule, so the bit shows whose rules are in force.
pub const MARK_WITNESS: u32 = 0x1000_0000;

/// The bit of a connection's mark that says that it was opened in this direction.
const fn opened_mark(direction: Direction) -> u32 {
    match direction {
        Direction::Ingress => 0x1000_0000,
        Direction::Egress => 0x0800_0000,
    }
}

/// Whether iptables enforces a port's security groups. Any other port that is behind a Linux bridge
/// gets only the rules that let the bridge pass everything.
pub fn filters(policy: &Policy, port: &FilteredPort) -> bool {
    port.has_linux_bridge && policy.filters_with(port, Driver::Hybrid)
}

/// Whether a policy calls for any rule at all.
pub fn has_rules(policy: &Policy) -> bool {
    let settings = policy.settings();
    (settings.driver == Driver::Hybrid && settings.enable_security_group)
        || policy.ports().any(|(_, port)| port.has_linux_bridge)
}

/// The live port with this id, if iptables sees its packets.
fn bridged(policy: &Policy, id: PortId) -> Option<&FilteredPort> {
    policy.port(id).filter(|port| port.has_linux_bridge)
}

/// The ports whose filter chains a kernel had when it was read, whichever agent wrote them.
#[derive(Debug, Clone, Default)]
pub struct Filters(BTreeSet<Device>);

impl Filters {
    /// Whether this port is among them.
    pub fn contains(&self, port: PortId) -> bool {
        self.0.contains(&Device::of_port(port))
    }
}

/// Whether a port may keep the connection that `request` opened, whose entry has this `mark`.
///
/// A request that both came in and went out, as one that a guest forwards does, needs both rules.
pub fn keeps(policy: &Policy, port: &FilteredPort, mark: u32, request: &Datagram) -> bool {
    standing(policy, port, mark, request) != MARK_REVOKED
}

/// The bit that such a connection's mark should have: [`MARK_REVOKED`], [`MARK_BY_MAC`] or none.
pub fn standing(policy: &Policy, port: &FilteredPort, mark: u32, request: &Datagram) -> u32 {
    let keeps = |peer_mac| {
        let mut opened = Direction::BOTH.into_iter().filter(|&way| mark & opened_mark(way) != 0);
        let keeps = |way| policy.keeps_with_peer(port, way, request, peer_mac);
        keeps(opened.next()) && opened.all(|way| keeps(Some(way)))
    };
    // No member sends from the broadcast address.
    if keeps(Some(MacAddr::BROADCAST)) {
        0
    } else if keeps(None) {
        MARK_BY_MAC
    } else {
        MARK_REVOKED
    }
}

/// One thing to do to the kernel.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    /// Delete every conntrack entry in these zones, which are about to get new owners.
    FlushZones(BTreeSet<u16>),
    /// Run `ipset restore` on this input.
    Sets(String),
    /// Run the family's `iptables-restore --noflush` on this input.
    Rules(Family, String),
}

/// Why a port cannot be given rules.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// Another port's id begins with the same ten characters.
    #[error("its chains would have the same names as those of port {0}")]
    NameTaken(PortId),
    /// Every zone is in use.
    #[error("no conntrack zone is free")]
    NoZone,
}

/// The way from what the kernel holds to what the policy wants. It has at most seven steps.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Plan {
    /// What to do, in order. At no point is a packet treated worse, or better, than by both.
    pub steps: Vec<Step>,
    /// The ports that were left out.
    pub refused: Vec<(PortId, Refusal)>,
    /// The ports that may now have connections that their rules do not allow.
    pub narrowed: BTreeSet<PortId>,
    /// The ports whose connections must also be reviewed before the steps. Their old rules may be
    /// all that stops a connection with a peer that was a member by its MAC address.
    pub review_first: BTreeSet<PortId>,
    /// The ports whose remotes gained addresses, so that cut connections may be allowed again.
    pub widened: BTreeSet<PortId>,
    /// The sets that are past [`MAX_LARGE_SET_ENTRIES`]. What does not fit is granted nothing.
    pub overflowing: BTreeSet<String>,
}

impl Plan {
    fn sets(&mut self, text: String) {
        self.steps.extend((!text.is_empty()).then_some(Step::Sets(text)));
    }

    fn rules(&mut self, scripts: &BTreeMap<Family, Script>) {
        for (&family, script) in scripts {
            let text = script.text();
            self.steps.extend((!text.is_empty()).then_some(Step::Rules(family, text)));
        }
    }
}

/// The zones that change hands in one plan.
#[derive(Default)]
struct ZoneMoves {
    taken: BTreeSet<u16>,
    /// Not free until the plan is carried out: their last owners' packets still go there.
    released: BTreeSet<u16>,
}

/// The agent's chains, sets and zones, as the kernel has them.
#[derive(Debug)]
pub struct Netfilter {
    tables: BTreeMap<Family, Tables>,
    sets: Sets,
    zones: BTreeMap<Device, u16>,
    /// The port that each device's rules were last compiled for, and the remotes that they name.
    holders: BTreeMap<Device, (PortId, BTreeSet<(Remote, Family)>)>,
    /// Whether rules are compiled without NFLOG.
    is_silent: bool,
}

impl Netfilter {
    /// Adopts what is there, from each family's `iptables-save`, `ipset save` and
    /// `/etc/protocols`. A family that is left out gets no rules.
    pub fn read(rules: &[(Family, String)], sets: &str, protocols: &str) -> Self {
        let protocols = Protocols::new(protocols);
        let tables: BTreeMap<_, _> =
            rules.iter().map(|(family, text)| (*family, saved::read(text, &protocols))).gather();
        // Should two devices share a zone, one of them moves.
        let mut owners = BTreeMap::new();
        for (device, unit) in tables.values().flat_map(|tables| &tables.units) {
            let mut rules = unit.hooks.iter().map(|installed| &installed.hook.rule);
            let zone =
                rules.find_map(|rule| rule.split_once("-j CT --zone ")?.1.parse::<u16>().ok());
            if let (Some(device), Some(zone @ 1..)) = (*device, zone) {
                owners.entry(zone).or_insert(device);
            }
        }
        let zones = owners.into_iter().map(|(zone, device)| (device, zone)).gather();
        Self { tables, sets: Sets::read(sets), zones, holders: BTreeMap::new(), is_silent: false }
    }

    /// Leaves out the rules that log and sample packets, for a kernel that refuses them. Drops are
    /// still counted.
    #[must_use]
    pub fn silent(self, is_silent: bool) -> Self {
        Self { is_silent, ..self }
    }

    /// A stateful port's conntrack zone.
    pub fn zone(&self, port: PortId) -> Option<u16> {
        let device = Device::of_port(port);
        self.holders.get(&device).filter(|(holder, _)| *holder == port)?;
        self.zones.get(&device).copied()
    }

    /// The ports that have chains for both directions.
    pub fn filters(&self) -> Filters {
        let units = self.tables.values().flat_map(|tables| &tables.units);
        let devices = units.filter_map(|(device, unit)| {
            let has = |device: Device, way| unit.chains.contains_key(&device.rules_chain(way));
            device.filter(|&device| Direction::BOTH.into_iter().all(|way| has(device, way)))
        });
        Filters(devices.gather())
    }

    /// The live ports whose chains `changes` may alter.
    pub fn touched(&self, policy: &Policy, changes: &Changes) -> Vec<PortId> {
        let mut ports = changes.ports.clone();
        ports.extend(changes.groups.iter().flat_map(|&group| policy.users(group)));
        let ipset = policy.settings().enable_ipset;
        let outgrown = self.sets.outgrown(policy, &changes.addresses);
        ports.extend(self.naming(changes, |remote, address| {
            !ipset
                || address.mac.is_some()
                || outgrown.contains(&(remote, Family::of(address.network)))
        }));
        ports.into_iter().filter(|&id| bridged(policy, id).is_some()).collect()
    }

    /// Brings the shared chains, the chains of `ports`, and the sets up to date.
    ///
    /// It removes nothing of any other port, which may be dead, or not yet known.
    pub fn plan(&mut self, policy: &Policy, ports: &[PortId], changes: &Changes) -> Plan {
        let mut plan = Plan::default();
        let mut scripts = BTreeMap::<Family, Script>::new();
        for (&family, tables) in self.tables.iter_mut().filter(|_| has_rules(policy)) {
            let script = scripts.entry(family).or_default();
            tables.create_shared(script);
            tables.change(None, compile::base(), script);
        }
        let (mut moves, mut set_names) = (ZoneMoves::default(), SetNames::new());
        for (id, port) in ports.iter().filter_map(|&id| Some((id, bridged(policy, id)?))) {
            let device = Device::of_port(id);
            if let Err(refusal) = self.claim(policy, id, port, &mut moves) {
                plan.refused.push((id, refusal));
                continue;
            }
            for &named in self.holders[&device].1.iter().filter(|_| policy.settings().enable_ipset)
            {
                let name = || self.sets.name_for(policy, named, &changes.addresses);
                set_names.entry(named).or_insert_with(name);
            }
            let verdicts = Verdicts::new(policy, id, port, self.is_silent);
            for (&family, tables) in &mut self.tables {
                let judged =
                    tables.units.get(&Some(device)).is_some_and(|unit| unit.judges_established);
                let wanted = compile::port(
                    policy,
                    &set_names,
                    &verdicts,
                    port,
                    family,
                    self.zones.get(&device).copied(),
                );
                if tables.change(Some(device), wanted, scripts.entry(family).or_default()) {
                    plan.narrowed.insert(id);
                    plan.review_first.extend(judged.then_some(id));
                }
            }
        }
        let remotes: BTreeMap<_, _> =
            set_names.into_iter().map(|(named, name)| (name, named)).gather();
        plan.narrowed
            .extend(self.naming(changes, |remote, address| !policy.has_address(remote, address)));
        plan.widened
            .extend(self.naming(changes, |remote, address| policy.has_address(remote, address)));

        // Rules can name a set only once it exists. A set that live rules name changes after them.
        let (mut before, mut after) = (Edits::default(), Edits::default());
        self.sets.follow(policy, &changes.addresses, &mut after);
        for (name, &named) in &remotes {
            if !self.sets.is_followed(name) {
                let edits = if self.sets.exists(name) { &mut after } else { &mut before };
                self.sets.fill(policy, named, name, edits);
            }
        }
        // New rules over old members would be neither policy, and no commit spans both. So a
        // chain that changes along with a set uses a finished copy until the set has caught up.
        let mut back = BTreeMap::new();
        for (&family, script) in &mut scripts {
            let (sets, script) = script.use_stand_ins(|set| after.edited.contains(set));
            back.insert(family, script);
            for name in sets {
                self.sets.fill(policy, remotes[&name], &format!("{name}{STAND_IN}"), &mut before);
            }
        }

        plan.steps.extend((!moves.taken.is_empty()).then_some(Step::FlushZones(moves.taken)));
        plan.sets(before.text());
        plan.rules(&scripts);
        plan.sets(after.text());
        plan.rules(&back);
        plan.overflowing = &before.overflowing | &after.overflowing;
        plan
    }

    /// Removes the rules of every port that is not in the policy or has no Linux bridge, and the
    /// sets that no rule uses. A policy that [has no rules](has_rules) loses the shared chains too.
    pub fn sweep(&mut self, policy: &Policy) -> Plan {
        let live = policy.ports().filter(|(_, port)| port.has_linux_bridge);
        let live: BTreeSet<_> = live.map(|(id, _)| Device::of_port(id)).gather();
        self.zones.retain(|device, _| live.contains(device));
        self.holders.retain(|_, (holder, _)| bridged(policy, *holder).is_some());
        let mut scripts = BTreeMap::<Family, Script>::new();
        for (&family, tables) in &mut self.tables {
            let script = scripts.entry(family).or_default();
            let devices = tables.units.keys().flatten().copied();
            for device in devices.filter(|device| !live.contains(device)).collect::<Vec<_>>() {
                tables.change(Some(device), Wanted::default(), script);
            }
            if !has_rules(policy) {
                tables.remove_shared(script);
            }
        }
        let mut plan = Plan::default();
        plan.rules(&scripts);
        plan.sets(self.sets.sweep(&self.tables.values().flat_map(Tables::sets_in_use).gather()));
        plan
    }

    /// Gives a port its device's names, and a zone if it needs one.
    fn claim(
        &mut self,
        policy: &Policy,
        id: PortId,
        port: &FilteredPort,
        moves: &mut ZoneMoves,
    ) -> Result<(), Refusal> {
        let device = Device::of_port(id);
        if let Some(&(holder, _)) = self.holders.get(&device).filter(|(holder, _)| *holder != id) {
            if bridged(policy, holder).is_some() {
                return Err(Refusal::NameTaken(holder));
            }
            moves.released.extend(self.zones.remove(&device));
        }
        if !filters(policy, port) || policy.is_stateless(port) {
            moves.released.extend(self.zones.remove(&device));
        } else if !self.zones.contains_key(&device) {
            let zone = self.free_zone(&moves.released).ok_or(Refusal::NoZone)?;
            self.zones.insert(device, zone);
            moves.taken.insert(zone);
        }
        let rules =
            Direction::BOTH.into_iter().flat_map(|direction| policy.rules_of(port, direction));
        let named =
            |rule: &Rule| Some((rule.remote()?, rule.family)).filter(|_| filters(policy, port));
        self.holders.insert(device, (id, rules.filter_map(named).gather()));
        Ok(())
    }

    fn free_zone(&self, released: &BTreeSet<u16>) -> Option<u16> {
        let used = || self.zones.values().chain(released).copied();
        let next = used().max().map_or(Some(0), |highest| highest.checked_add(1));
        next.map(|zone| zone.max(*ZONES.start())).filter(|zone| ZONES.contains(zone)).or_else(
            || {
                let used: BTreeSet<_> = used().gather();
                ZONES.into_iter().find(|zone| !used.contains(zone))
            },
        )
    }

    /// The ports whose rules name a remote with a changed address that is `wanted`.
    fn naming(&self, changes: &Changes, wanted: impl Fn(Remote, Address) -> bool) -> Vec<PortId> {
        let changed =
            changes.addresses.iter().filter(|(remote, address)| wanted(*remote, *address));
        let changed: BTreeSet<_> =
            changed.map(|(remote, address)| (*remote, Family::of(address.network))).gather();
        let holders = self.holders.values().filter(|(_, named)| !named.is_disjoint(&changed));
        holders.map(|(id, _)| *id).collect()
    }
}
