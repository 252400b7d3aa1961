//! The members of remote security groups.

use std::collections::{BTreeSet, HashMap, HashSet};

use net_support::Gather;
use neutron_types::{PortId, SecurityGroupId};

use super::clock::{Clock, Tick};
use super::tracker::Tracker;
use crate::resources::{Member, Membership};

#[derive(Debug)]
struct Entry {
    member: Member,
    /// All of the port's groups, so that the port is already listed when another group becomes wanted.
    groups: Box<[SecurityGroupId]>,
    revision: u64,
    heard: Tick,
}

/// Holds each port that is in a wanted group, once.
#[derive(Debug)]
pub(super) struct Members {
    pub(super) tracker: Tracker<SecurityGroupId>,
    pub(super) dirty: BTreeSet<(SecurityGroupId, PortId)>,
    ports: HashMap<PortId, Entry>,
    /// For each wanted group, the entries that name it.
    by_group: HashMap<SecurityGroupId, BTreeSet<PortId>>,
}

impl Members {
    pub(super) fn new(batch_size: usize) -> Self {
        Self {
            tracker: Tracker::new(batch_size),
            dirty: BTreeSet::new(),
            ports: HashMap::new(),
            by_group: HashMap::new(),
        }
    }

    pub(super) fn get(&self, group: SecurityGroupId, port: PortId) -> Option<&Member> {
        self.by_group.get(&group)?.get(&port)?;
        self.ports.get(&port).map(|entry| &entry.member)
    }

    pub(super) fn revision(&self, port: PortId) -> Option<u64> {
        self.ports.get(&port).map(|entry| entry.revision)
    }

    pub(super) fn of(&self, group: SecurityGroupId) -> impl Iterator<Item = (PortId, &Member)> {
        let ports = self.by_group.get(&group).into_iter().flatten();
        ports.filter_map(|&port| Some((port, &self.ports.get(&port)?.member)))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Membership> {
        self.ports.iter().map(|(&id, Entry { member, groups, revision, .. })| Membership {
            id,
            revision: *revision,
            groups: groups.clone(),
            member: member.clone(),
        })
    }

    pub(super) fn hold(&mut self, group: SecurityGroupId, now: Tick) {
        if self.tracker.hold(group, now) {
            let held = self.ports.iter().filter(|(_, entry)| entry.groups.contains(&group));
            let ports: BTreeSet<PortId> = held.map(|(&port, _)| port).gather();
            self.dirty.extend(ports.iter().map(|&port| (group, port)));
            self.by_group.insert(group, ports);
        }
    }

    pub(super) fn release(&mut self, group: SecurityGroupId) {
        if self.tracker.release(group) {
            for port in self.by_group.remove(&group).unwrap_or_default() {
                self.dirty.insert((group, port));
                self.drop_if_unwanted(port);
            }
            if self.ports.len() < self.ports.capacity() / 4 {
                self.ports.shrink_to_fit();
            }
        }
    }

    /// Records a port's membership, unless a newer revision is cached.
    pub(super) fn observe(&mut self, port: &Membership, now: Tick) {
        if self.ports.get(&port.id).is_some_and(|held| held.revision > port.revision) {
            return;
        }
        let entry = self.wants_any(&port.groups).then(|| Entry {
            member: port.member.clone(),
            groups: port.groups.clone(),
            revision: port.revision,
            heard: now,
        });
        self.replace(port.id, entry);
    }

    pub(super) fn forget(&mut self, port: PortId) {
        self.replace(port, None);
    }

    /// Takes the answer to a pull of some groups' members.
    pub(super) fn pull(
        &mut self,
        groups: &[SecurityGroupId],
        ports: &[Membership],
        asked: Tick,
        clock: &Clock,
    ) {
        let now = clock.now();
        let groups = self.tracker.answered(groups, asked, now);
        if groups.is_empty() {
            return;
        }
        let mut is_consistent = clock.remembers_since(asked);
        for port in ports {
            let id = port.id.as_u128();
            let held = self.ports.get(&port.id).is_some_and(|held| held.revision > port.revision);
            is_consistent &= held || !clock.shows_lag(id, port.revision, asked);
            let overtaken = clock.last_push(id).is_some_and(|push| {
                push.revision > port.revision || (push.revision == port.revision && push.at > asked)
            });
            if !overtaken {
                self.observe(port, now);
            }
        }
        for group in groups {
            let listed = ports.iter().filter(|port| port.groups.contains(&group));
            let listed: HashSet<PortId> = listed.map(|port| port.id).collect();
            let held = self.by_group.get(&group).into_iter().flatten().copied();
            let unheard =
                |port: &PortId| self.ports.get(port).is_some_and(|held| held.heard < asked);
            let gone: Vec<_> =
                held.filter(|port| !listed.contains(port) && unheard(port)).collect();
            for port in gone {
                self.leave(group, port);
            }
            if !is_consistent {
                self.tracker.reject_answer(group, now);
            }
        }
    }

    fn wants_any(&self, groups: &[SecurityGroupId]) -> bool {
        groups.iter().any(|group| self.by_group.contains_key(group))
    }

    fn replace(&mut self, port: PortId, new: Option<Entry>) {
        let old = self.ports.remove(&port);
        for group in old.iter().chain(&new).flat_map(|entry| &entry.groups) {
            let Some(ports) = self.by_group.get_mut(group) else { continue };
            let [before, after] = [&old, &new].map(|entry| {
                entry
                    .as_ref()
                    .filter(|entry| entry.groups.contains(group))
                    .map(|entry| &entry.member)
            });
            if before != after {
                self.dirty.insert((*group, port));
                match after {
                    Some(_) => ports.insert(port),
                    None => ports.remove(&port),
                };
            }
        }
        self.ports.extend(new.map(|entry| (port, entry)));
    }

    fn leave(&mut self, group: SecurityGroupId, port: PortId) {
        self.ports.entry(port).and_modify(|entry| {
            entry.groups = entry.groups.iter().copied().filter(|&other| other != group).collect();
        });
        self.by_group.entry(group).and_modify(|ports| _ = ports.remove(&port));
        self.dirty.insert((group, port));
        self.drop_if_unwanted(port);
    }

    fn drop_if_unwanted(&mut self, port: PortId) {
        if self.ports.get(&port).is_some_and(|entry| !self.wants_any(&entry.groups)) {
            self.ports.remove(&port);
        }
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.ports.len()
    }
}
