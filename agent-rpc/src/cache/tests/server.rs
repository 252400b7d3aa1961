//! A model of the server: it answers pulls, and makes the pushes that Neutron makes.

use std::collections::BTreeMap;

use neutron_types::{
    AddressGroupId, MacAddr, NetworkId, PortId, QosPolicyId, RuleId, SecurityGroupId, SubnetId,
};

use crate::cache::{PullRequest, Pulled, ResourceCache};
use crate::plugin::Filter;
use crate::resources::*;

pub(super) const HOST: &str = "here";

pub(super) fn port(n: u32) -> PortId {
    PortId::from_u128(1 << 64 | u128::from(n))
}

pub(super) fn network(n: u32) -> NetworkId {
    NetworkId::from_u128(2 << 64 | u128::from(n))
}

pub(super) fn group(n: u32) -> SecurityGroupId {
    SecurityGroupId::from_u128(3 << 64 | u128::from(n))
}

pub(super) fn address_group(n: u32) -> AddressGroupId {
    AddressGroupId::from_u128(4 << 64 | u128::from(n))
}

pub(super) fn policy(n: u32) -> QosPolicyId {
    QosPolicyId::from_u128(5 << 64 | u128::from(n))
}

pub(super) fn subnet(n: u32) -> SubnetId {
    SubnetId::from_u128(6 << 64 | u128::from(n))
}

#[derive(Default)]
pub(super) struct Server {
    pub(super) ports: BTreeMap<PortId, Port>,
    pub(super) networks: BTreeMap<NetworkId, Network>,
    pub(super) groups: BTreeMap<SecurityGroupId, SecurityGroup>,
    pub(super) address_groups: BTreeMap<AddressGroupId, AddressGroup>,
    pub(super) policies: BTreeMap<QosPolicyId, QosPolicy>,
    pub(super) subnets: BTreeMap<SubnetId, Subnet>,
    /// Sent, and not yet received.
    pub(super) pushes: Vec<Push>,
    rules_made: u128,
}

/// Defines a method that creates or changes an object, raises its revision and pushes it.
macro_rules! changer {
    ($name:ident, $table:ident, $id:ident, $type:ident, $new:expr) => {
        pub(super) fn $name(&mut self, n: u32, change: impl FnOnce(&mut $type)) {
            let object = self.$table.entry($id(n)).or_insert_with(|| $new($id(n)));
            object.revision += 1;
            change(object);
            self.pushes.push(Push::Updated(Resource::$type(object.clone().into())));
        }
    };
}

impl Server {
    changer!(change_port, ports, port, Port, |id| Port::new(id, network(0), MacAddr::ZERO));
    changer!(change_network, networks, network, Network, Network::new);
    changer!(change_group, groups, group, SecurityGroup, SecurityGroup::new);
    changer!(change_addresses, address_groups, address_group, AddressGroup, AddressGroup::new);
    changer!(change_policy, policies, policy, QosPolicy, QosPolicy::new);
    changer!(change_subnet, subnets, subnet, Subnet, |id| Subnet::new(
        id,
        network(0),
        Default::default()
    ));

    pub(super) fn delete_port(&mut self, n: u32) {
        self.ports.remove(&port(n));
        self.pushes.push(Push::Deleted(ResourceId::Port(port(n))));
    }

    /// A rule raises its group's revision, but only the rule is pushed.
    pub(super) fn add_rule(&mut self, n: u32, change: impl FnOnce(&mut Rule)) {
        let Some(group) = self.groups.get_mut(&group(n)) else { return };
        self.rules_made += 1;
        let id = RuleId::from_u128(self.rules_made);
        let mut rule = Rule::new(id, group.id, Direction::Ingress, EtherType::Ipv4);
        change(&mut rule);
        group.revision += 1;
        group.rules.push(rule.clone());
        self.pushes.push(Push::Updated(Resource::Rule(rule)));
    }

    pub(super) fn delete_rule(&mut self, n: u32, choice: usize) {
        if let Some(group) = self.groups.get_mut(&group(n)).filter(|group| !group.rules.is_empty())
        {
            let rule = group.rules.remove(choice % group.rules.len());
            group.revision += 1;
            self.pushes.push(Push::Deleted(ResourceId::Rule(rule.id)));
        }
    }

    /// The rules that name the group go with it, unannounced and with no new revision.
    pub(super) fn delete_group(&mut self, n: u32) {
        self.groups.remove(&group(n));
        for other in self.groups.values_mut() {
            other.rules.retain(|rule| rule.remote_group != Some(group(n)));
        }
        self.pushes.push(Push::Deleted(ResourceId::SecurityGroup(group(n))));
    }

    pub(super) fn answer(&self, filter: &Filter) -> Pulled {
        fn by_id<K: Ord, V: Clone>(
            all: &BTreeMap<K, V>,
            ids: &[K],
            wrap: fn(V) -> Resource,
        ) -> Pulled {
            ids.iter().filter_map(|id| all.get(id).cloned()).map(wrap).collect()
        }
        let wrap_port = |port| Resource::Port(Box::new(port));
        match filter {
            Filter::Ports(ids) => by_id(&self.ports, ids, wrap_port),
            Filter::Networks(ids) => by_id(&self.networks, ids, Resource::Network),
            Filter::SecurityGroups(ids) => by_id(&self.groups, ids, Resource::SecurityGroup),
            Filter::AddressGroups(ids) => by_id(&self.address_groups, ids, Resource::AddressGroup),
            Filter::QosPolicies(ids) => by_id(&self.policies, ids, Resource::QosPolicy),
            Filter::Members(ids) => {
                let is_member =
                    |port: &&Port| port.security_groups.iter().any(|id| ids.contains(id));
                self.ports.values().filter(is_member).cloned().map(wrap_port).collect()
            }
            Filter::Subnets(ids) => by_id(&self.subnets, ids, |it| Resource::Subnet(it.into())),
            other => panic!("the cache asked for {other:?}"),
        }
    }

    pub(super) fn serve(&self, cache: &mut ResourceCache, request: PullRequest) {
        let answer = self.answer(request.filter());
        cache.apply_pull(request, Ok(answer));
    }

    pub(super) fn settle(&self, cache: &mut ResourceCache) {
        for _ in 0..50 {
            cache.next_pulls().into_iter().for_each(|request| self.serve(cache, request));
        }
        assert!(cache.is_settled());
    }

    pub(super) fn deliver(&mut self, cache: &mut ResourceCache) {
        self.pushes.drain(..).for_each(|push| cache.apply_push(push));
    }
}
