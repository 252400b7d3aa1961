//! The agent's IP sets, and the `ipset restore` input that changes them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::names;
use crate::firewall::port::Address;
use crate::firewall::{Family, Policy, Remote};

/// The default size of a set. Neutron's agent cannot take back a set of any other.
pub const MAX_SET_ENTRIES: usize = 65_536;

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
            (false, true) if set.entries.len() >= MAX_SET_ENTRIES => {
                self.overflowing.insert(name.into());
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

    /// Makes the set `name` hold exactly a remote's addresses of one family.
    pub(super) fn fill(
        &mut self,
        policy: &Policy,
        (remote, family): (Remote, Family),
        name: &str,
        edits: &mut Edits,
    ) {
        if !self.exists(name) {
            edits.additions +=
                &format!("create {name} hash:net family {}\n", family.pick("inet", "inet6"));
        }
        let addresses =
            policy.addresses(remote).filter(|address| Family::of(address.network) == family);
        let wanted: BTreeSet<_> = addresses.flat_map(entries).collect();
        let set = self.0.entry(name.into()).or_default();
        set.followed = true;
        let surplus: Vec<_> = set.entries.difference(&wanted).copied().collect();
        for entry in wanted.iter().chain(&surplus) {
            edits.set(name, set, *entry, wanted.contains(entry));
        }
    }

    /// Applies changed addresses to the sets that are followed.
    pub(super) fn follow(
        &mut self,
        policy: &Policy,
        changed: &BTreeSet<(Remote, Address)>,
        edits: &mut Edits,
    ) {
        // In the order of the script, so that the count of entries is the kernel's.
        for adding in [true, false] {
            for &(remote, address) in changed {
                let family = Family::of(address.network);
                let name = names::set(remote, family);
                let Some(set) = self.0.get_mut(&name).filter(|set| set.followed) else { continue };
                let has = |network: IpNet| policy.has_address(remote, network.into());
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

    /// Destroys every set but those `in_use`.
    pub(super) fn sweep(&mut self, in_use: &BTreeSet<&str>) -> String {
        let unused = self.0.extract_if(.., |name, _| !in_use.contains(name.as_str()));
        unused.map(|(name, _)| format!("destroy {name}\n")).collect()
    }
}

/// A set holds no MAC addresses, and a /0 only as its two halves.
fn entries(address: Address) -> impl Iterator<Item = IpNet> {
    let network = address.network;
    let halves = network.subnets(network.prefix_len().max(1)).ok();
    halves.filter(|_| address.mac.is_none()).into_iter().flatten()
}
