//! What each object makes the cache want in turn.
//!
//! Ports want networks, subnets, groups and QoS policies; networks want QoS policies; groups want remote
//! members and address groups. Each such want is counted. When an object changes, its new wants
//! are added before its old ones are taken away, so that nothing still needed is dropped.

use std::collections::BTreeSet;

use net_support::Gather;
use neutron_types::{PortId, SecurityGroupId};

use super::table::Replaced;
use super::{Lookup, ResourceCache};
use crate::resources::{Network, Port, SecurityGroup};

impl ResourceCache {
    pub(super) fn port_replaced(&mut self, replaced: Option<Replaced<Port>>) {
        let Some(Replaced { id, old }) = replaced else { return };
        let now = self.clock.now();
        let mut concerns_host = false;
        if let Some(port) = self.ports.get(id) {
            concerns_host = port.concerns(&self.host);
            self.networks.tracker.hold(port.network_id, now);
            for address in port.fixed_ips.iter().filter(|_| self.wants.subnets) {
                self.subnets.tracker.hold(address.subnet_id, now);
            }
            for &group in port.security_groups.iter().filter(|_| self.wants.groups) {
                self.groups.tracker.hold(group, now);
            }
            if let Some(policy) = port.qos_policy_id.filter(|_| self.wants.qos) {
                self.qos_policies.tracker.hold(policy, now);
            }
        }
        self.port_dropped(old);
        self.set_local(id, concerns_host);
    }

    /// A port that concerns this host is wanted, even if the port is not watched.
    pub(super) fn set_local(&mut self, id: PortId, local: bool) {
        if local && self.local.insert(id) {
            self.ports.tracker.hold(id, self.clock.now());
        } else if !local && self.local.remove(&id) {
            self.release_port(id);
        }
    }

    pub(super) fn release_port(&mut self, id: PortId) {
        let dropped = self.ports.release(id);
        self.port_dropped(dropped);
    }

    fn port_dropped(&mut self, port: Option<Port>) {
        let Some(port) = port else { return };
        let network = self.networks.release(port.network_id);
        self.network_dropped(network);
        for address in port.fixed_ips {
            self.subnets.release(address.subnet_id);
        }
        for id in port.security_groups {
            let group = self.groups.release(id);
            self.group_dropped(group);
            if !self.groups.tracker.wants(id) {
                self.rules_during_pull.remove(&id);
            }
        }
        if let Some(policy) = port.qos_policy_id {
            self.qos_policies.release(policy);
        }
    }

    pub(super) fn network_replaced(&mut self, replaced: Option<Replaced<Network>>) {
        let Some(Replaced { id, old }) = replaced else { return };
        let policy = self.networks.get(id).and_then(|network| network.qos_policy_id);
        if let Some(policy) = policy.filter(|_| self.wants.qos) {
            self.qos_policies.tracker.hold(policy, self.clock.now());
        }
        self.network_dropped(old);
    }

    fn network_dropped(&mut self, network: Option<Network>) {
        if let Some(policy) = network.and_then(|network| network.qos_policy_id) {
            self.qos_policies.release(policy);
        }
    }

    pub(super) fn group_replaced(&mut self, replaced: Option<Replaced<SecurityGroup>>) {
        let Some(Replaced { id, old }) = replaced else { return };
        let now = self.clock.now();
        for rule in self.groups.get(id).into_iter().flat_map(|group| &group.rules) {
            if let Some(remote) = rule.remote_group {
                self.members.hold(remote, now);
            }
            if let Some(addresses) = rule.remote_address_group {
                self.address_groups.tracker.hold(addresses, now);
            }
        }
        self.group_dropped(old);
    }

    fn group_dropped(&mut self, group: Option<SecurityGroup>) {
        for rule in group.into_iter().flat_map(|group| group.rules) {
            if let Some(remote) = rule.remote_group {
                self.members.release(remote);
            }
            if let Some(addresses) = rule.remote_address_group {
                self.address_groups.release(addresses);
            }
        }
    }

    /// Whether the server has answered for a group and for everything that its rules name.
    pub(super) fn is_group_complete(&self, id: SecurityGroupId) -> bool {
        match self.groups.lookup(id) {
            Lookup::Unknown => false,
            Lookup::Absent => true,
            Lookup::Found(group) => group.rules.iter().all(|rule| {
                rule.remote_group.is_none_or(|remote| self.members.tracker.knows(remote))
                    && rule
                        .remote_address_group
                        .is_none_or(|id| self.address_groups.tracker.knows(id))
            }),
        }
    }

    pub(super) fn is_complete_given(
        &self,
        id: PortId,
        is_group_complete: impl Fn(SecurityGroupId) -> bool,
    ) -> bool {
        match self.ports.lookup(id) {
            Lookup::Unknown => false,
            Lookup::Absent => true,
            Lookup::Found(port) => {
                let network = self.networks.get(port.network_id);
                let policy = port.qos_policy_id.or(network.and_then(|it| it.qos_policy_id));
                self.networks.tracker.knows(port.network_id)
                    && (!self.wants.subnets
                        || port.fixed_ips.iter().all(|it| self.subnets.tracker.knows(it.subnet_id)))
                    && (!self.wants.qos
                        || policy.is_none_or(|id| self.qos_policies.tracker.knows(id)))
                    && (!self.wants.groups
                        || port.security_groups.iter().all(|&id| is_group_complete(id)))
            }
        }
    }

    /// Dirties the ports that have become complete, or have ceased to be.
    pub(super) fn review_completeness(&mut self) {
        let groups = self.groups.tracker.keys().filter(|&id| self.is_group_complete(id));
        let groups: BTreeSet<_> = groups.gather();
        let lacking = |&id: &PortId| {
            self.ports.get(id).is_some() && !self.is_complete_given(id, |id| groups.contains(&id))
        };
        let incomplete: BTreeSet<_> = self.ports.tracker.keys().filter(lacking).gather();
        self.ports.dirty.extend(incomplete.symmetric_difference(&self.incomplete));
        self.incomplete = incomplete;
    }

    /// Reviews the completeness of the dirty ports alone, for when only ports have changed.
    pub(super) fn review_changed_ports(&mut self) {
        for &id in &self.ports.dirty {
            match self.ports.get(id).is_some() && !self.is_complete(id) {
                true => self.incomplete.insert(id),
                false => self.incomplete.remove(&id),
            };
        }
    }
}
