//! The agent's IP sets, and the `ipset restore` input that changes them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use net_support::Gather;

use super::names;
use crate::firewall::port::Address;
use crate::firewall::{Family, Policy, Remote};

/// The default size of a set. Neutron's agent cannot take back a set of any other.
pub const MAX_SET_ENTRIES: usize = 65_536;

/// The size of the set, of another name, that a remote gets once it has outgrown the default.
/// The kernel takes memory only for the entries that there are.
pub const MAX_LARGE_SET_ENTRIES: usize = 1 << 30;

type Changed = BTreeSet<(Remote, Address)>;

#[derive(Debug, Default)]
pub(super) struct Sets(BTreeMap<String, Set>);

#[derive(Debug, Default)]
struct Set {
    entries: BTreeSet<IpNet>,
    /// Whether it has been compared with the policy in full, so that changes alone keep it right.
    followed: bool,
}

/// Changes to sets. Additions go first, so a packet that two versions allow is never dropped.
#[derive(Debug, Default)]
pub(super) struct Edits {
    additions: String,
    removals: String,
    pub(super) edited: BTreeSet<String>,
    pub(super) overflowing: BTreeSet<String>,
}

impl Edits {
    pub(super) fn text(&self) -> String {
        format!("{}{}", self.additions, self.removals)
    }

    fn set(&mut self, name: &str, set: &mut Set, entry: IpNet, wanted: bool) {
        match (set.entries.contains(&entry), wanted) {
            (false, true) if set.entries.len() >= capacity(name) => {
                // A set of the default size fills up only as a large one takes over.
                self.overflowing.extend(names::is_large_set(name).then(|| name.into()));
                return;
            }
            (false, true) => {
                set.entries.insert(entry);
                self.additions += &format!("add {name} {entry}\n");
            }
            (true, false) => {
                set.entries.remove(&entry);
                self.removals += &format!("del {name} {entry}\n");
            }
            _ => return,
        }
        self.edited.insert(name.into());
    }
}

impl Sets {
    /// Reads `ipset save`.
    pub(super) fn read(text: &str) -> Self {
        let mut sets = BTreeMap::<String, Set>::new();
        for line in text.lines() {
            let mut words = line.split(' ');
            let Some(name) = words.nth(1).filter(|name| names::is_set(name)) else { continue };
            let entry = words.next().and_then(|entry| {
                entry.parse().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)).ok()
            });
            sets.entry(name.into()).or_default().entries.extend(entry);
        }
        Self(sets)
    }

    pub(super) fn exists(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(super) fn is_followed(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|set| set.followed)
    }

    /// The set for a remote's addresses of one family. A large one stays for as long as it is used.
    pub(super) fn name_for(
        &self,
        policy: &Policy,
        named: (Remote, Family),
        changed: &Changed,
    ) -> String {
        let large = names::large_set(named.0, named.1);
        if self.exists(&large) || !self.fits(policy, named, changed) {
            return large;
        }
        names::set(named.0, named.1)
    }

    /// The remotes whose sets, of the default size, cannot take these changes.
    pub(super) fn outgrown(
        &self,
        policy: &Policy,
        changed: &Changed,
    ) -> BTreeSet<(Remote, Family)> {
        let named = changed.iter().map(|(remote, address)| (*remote, Family::of(address.network)));
        let mut named: BTreeSet<_> = named.gather();
        named.retain(|&(remote, family)| {
            self.exists(&names::set(remote, family))
                && !self.fits(policy, (remote, family), changed)
        });
        named
    }

    /// Additions go first, so a set of the default size needs room for the old and the new.
    fn fits(&self, policy: &Policy, (remote, family): (Remote, Family), changed: &Changed) -> bool {
        let set = self.0.get(&names::set(remote, family));
        let has_room = |set: &Set| set.entries.len() + 2 * changed.len() <= MAX_SET_ENTRIES;
        set.is_some_and(|set| set.followed && has_room(set)) || {
            let mut both = wanted(policy, (remote, family));
            both.extend(set.iter().flat_map(|set| &set.entries));
            both.len() <= MAX_SET_ENTRIES
        }
    }

    /// Makes the set `name` hold exactly a remote's addresses of one family.
    pub(super) fn fill(
        &mut self,
        policy: &Policy,
        (remote, family): (Remote, Family),
        name: &str,
        edits: &mut Edits,
    ) {
        if !self.exists(name) {
            let (family, size) = (family.pick("inet", "inet6"), capacity(name));
            edits.additions += &format!("create {name} hash:net family {family} maxelem {size}\n");
        }
        let wanted = wanted(policy, (remote, family));
        let set = self.0.entry(name.into()).or_default();
        set.followed = true;
        let surplus: Vec<_> = set.entries.difference(&wanted).copied().collect();
        for entry in wanted.iter().chain(&surplus) {
            edits.set(name, set, *entry, wanted.contains(entry));
        }
    }

    /// Applies changed addresses to the sets that are followed.
    pub(super) fn follow(&mut self, policy: &Policy, changed: &Changed, edits: &mut Edits) {
        // In the order of the script, so that the count of entries is the kernel's.
        for adding in [true, false] {
            for &(remote, address) in changed {
                let family = Family::of(address.network);
                let has = |network: IpNet| policy.has_address(remote, network.into());
                for name in [names::set, names::large_set].map(|name| name(remote, family)) {
                    let Some(set) = self.0.get_mut(&name).filter(|set| set.followed) else {
                        continue;
                    };
                    for entry in entries(address) {
                        let wanted =
                            has(entry) || (entry.prefix_len() == 1 && has(family.everywhere()));
                        if wanted == adding {
                            edits.set(&name, set, entry, wanted);
                        }
                    }
                }
            }
        }
    }

    /// Destroys every set but those `in_use`.
    pub(super) fn sweep(&mut self, in_use: &BTreeSet<&str>) -> String {
        let unused = self.0.extract_if(.., |name, _| !in_use.contains(name.as_str()));
        unused.map(|(name, _)| format!("destroy {name}\n")).collect()
    }
}

fn capacity(name: &str) -> usize {
    if names::is_large_set(name) { MAX_LARGE_SET_ENTRIES } else { MAX_SET_ENTRIES }
}

fn wanted(policy: &Policy, (remote, family): (Remote, Family)) -> BTreeSet<IpNet> {
    let addresses = policy.addresses(remote);
    addresses.filter(|address| Family::of(address.network) == family).flat_map(entries).gather()
}

/// A set holds no MAC addresses, and a /0 only as its two halves.
fn entries(address: Address) -> impl Iterator<Item = IpNet> {
    let network = address.network;
    let halves = network.subnets(network.prefix_len().max(1)).ok();
    halves.filter(|_| address.mac.is_none()).into_iter().flatten()
}
