//! A copy of a cache, to be saved and to start another process from.

use std::collections::{BTreeMap, BTreeSet};

use net_support::Gather;
use neutron_types::{AddressGroupId, NetworkId, PortId, QosPolicyId, SecurityGroupId, SubnetId};
use serde::{Deserialize, Serialize};

use super::ResourceCache;
use super::table::{Revised, Table};
use crate::resources::{
    AddressGroup, Member, Membership, Network, Port, QosPolicy, SecurityGroup, Subnet,
};

/// All that the server has told a cache. An object that is `None` is one that it does not have.
///
/// Equal caches give the same bytes, and later releases go on reading them. Only ports keep their
/// revisions, and only to be compared: a server whose database was put back has lower ones.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    ports: BTreeMap<PortId, Option<Port>>,
    /// Whether no port was in doubt, so that a port with the server's revision is right.
    ports_are_settled: bool,
    networks: BTreeMap<NetworkId, Option<Network>>,
    security_groups: BTreeMap<SecurityGroupId, Option<SecurityGroup>>,
    address_groups: BTreeMap<AddressGroupId, Option<AddressGroup>>,
    qos_policies: BTreeMap<QosPolicyId, Option<QosPolicy>>,
    subnets: BTreeMap<SubnetId, Option<Subnet>>,
    /// The groups whose members are all listed.
    remote_groups: BTreeSet<SecurityGroupId>,
    members: BTreeMap<PortId, SavedMember>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct SavedMember {
    groups: Box<[SecurityGroupId]>,
    member: Member,
}

impl Snapshot {
    /// The ports that it knows of.
    pub fn ports(&self) -> impl Iterator<Item = PortId> {
        self.ports.keys().copied()
    }
}

impl ResourceCache {
    /// A copy of what it holds.
    pub fn snapshot(&self) -> Snapshot {
        let remotes = &self.members.tracker;
        let member = |Membership { id, groups, member, .. }| (id, SavedMember { groups, member });
        Snapshot {
            ports: self.ports.snapshot(),
            ports_are_settled: self.ports.tracker.is_settled(),
            networks: without_revisions(&self.networks),
            security_groups: without_revisions(&self.groups),
            address_groups: without_revisions(&self.address_groups),
            qos_policies: without_revisions(&self.qos_policies),
            subnets: without_revisions(&self.subnets),
            remote_groups: remotes.keys().filter(|&group| remotes.knows(group)).gather(),
            members: self.members.all().map(member).gather(),
        }
    }

    /// Fills a new cache, and watches each of the snapshot's ports. What the snapshot lacks stays
    /// unknown. Once pushes are heard again, call [`revalidate`](Self::revalidate).
    pub fn restore(&mut self, snapshot: Snapshot) {
        // Each kind of object makes the cache want those after it.
        for (id, port) in snapshot.ports {
            self.watch_port(id);
            let replaced = self.ports.restore(id, port.map(|port| self.wants.trim(port)));
            self.port_replaced(replaced);
        }
        for (id, network) in snapshot.networks {
            let replaced = self.networks.restore(id, network);
            self.network_replaced(replaced);
        }
        for (id, group) in snapshot.security_groups {
            let replaced = self.groups.restore(id, group);
            self.group_replaced(replaced);
        }
        for (id, group) in snapshot.address_groups {
            self.address_groups.restore(id, group);
        }
        for (id, policy) in snapshot.qos_policies {
            self.qos_policies.restore(id, policy);
        }
        for (id, subnet) in snapshot.subnets {
            self.subnets.restore(id, subnet);
        }
        for group in snapshot.remote_groups {
            self.members.tracker.restored(group);
        }
        for (id, SavedMember { groups, member }) in snapshot.members {
            self.members.observe(&Membership { id, revision: 0, groups, member }, self.clock.now());
        }
        self.has_restored_revisions = true;
        if !snapshot.ports_are_settled {
            self.invalidate_ports();
        }
        self.review_due = true;
    }
}

fn without_revisions<V: Revised + Clone>(table: &Table<V>) -> BTreeMap<V::Id, Option<V>> {
    let mut objects = table.snapshot();
    objects.values_mut().flatten().for_each(|object| object.set_revision(0));
    objects
}
