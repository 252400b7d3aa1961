//! However pushes and pulls interleave, the cache ends equal to the server.

use std::collections::{BTreeMap, BTreeSet};

use neutron_types::{MacAddr, PortId, SecurityGroupId};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::server::*;
use crate::Error;
use crate::cache::table::Revised;
use crate::cache::{Lookup, PullRequest, Pulled, ResourceCache};
use crate::resources::{Binding, FixedIp, QosRule};

const PORTS: u32 = 5;
const GROUPS: u32 = 3;

/// Everything that a cache's owner can see, as text, by key.
type View = BTreeMap<String, String>;

fn shown<V: Revised + Clone + std::fmt::Debug>(lookup: Lookup<&V>) -> String {
    let Lookup::Found(value) = lookup else { return format!("{lookup:?}") };
    let mut value = value.clone();
    value.set_revision(0);
    format!("{value:?}")
}

fn view(cache: &ResourceCache) -> View {
    let mut view = View::new();
    for id in (0..PORTS).map(port) {
        view.insert(id.to_string(), format!("{} {}", shown(cache.port(id)), cache.is_complete(id)));
        for group in (0..GROUPS).map(group) {
            view.insert(format!("{group}{id}"), format!("{:?}", cache.member(group, id)));
        }
    }
    for n in 0..GROUPS {
        view.insert(network(n).to_string(), shown(cache.network(network(n))));
        view.insert(group(n).to_string(), shown(cache.security_group(group(n))));
        view.insert(address_group(n).to_string(), shown(cache.address_group(address_group(n))));
        view.insert(policy(n).to_string(), shown(cache.qos_policy(policy(n))));
        view.insert(subnet(n).to_string(), shown(cache.subnet(subnet(n))));
    }
    view
}

struct World {
    server: Server,
    cache: ResourceCache,
    watched: BTreeSet<PortId>,
    deleted: BTreeSet<u128>,
    /// Requests under way, with their answers once the server has read its database.
    pulls: Vec<(PullRequest, Option<Pulled>)>,
    /// The view when changes were last taken.
    seen: View,
}

impl World {
    fn new() -> Self {
        let mut server = Server::default();
        for n in 0..GROUPS {
            server.change_group(n, |_| {});
            server.add_rule(n, |rule| rule.remote_group = Some(group((n + 1) % GROUPS)));
        }
        for n in 0..PORTS - 1 {
            server.change_port(n, |port| port.security_groups = vec![group(n % 2)]);
        }
        server.pushes.clear();
        let mut cache = ResourceCache::new(HOST).with_qos().with_subnets();
        cache.watch_port(port(0));
        let (watched, seen) = ([port(0)].into(), view(&cache));
        Self { server, cache, watched, deleted: BTreeSet::new(), pulls: Vec::new(), seen }
    }

    fn change_server(&mut self, kind: u8, n: u32, choice: u32) {
        let server = &mut self.server;
        let (p, g) = (n % PORTS, n % GROUPS);
        let other = choice % GROUPS;
        let exists = |n| server.groups.contains_key(&group(n));
        let groups: Vec<SecurityGroupId> =
            (0..GROUPS).filter(|&n| choice >> n & 1 == 1 && exists(n)).map(group).collect();
        let unused = server.ports.values().all(|port| !port.security_groups.contains(&group(g)));
        match kind % 15 {
            0..=4 if self.deleted.contains(&port(p).as_u128()) => {}
            0 | 1 => server.change_port(p, |port| port.security_groups = groups),
            2 => server.change_port(p, |port| {
                port.bindings = vec![Binding::new(if other == 0 { HOST } else { "other" })];
            }),
            3 => server.change_port(p, |port| {
                port.mac = MacAddr::new([choice as u8; 6]);
                port.qos_policy_id = (other > 0).then(|| policy(other));
                // A port may have two addresses in one subnet.
                let address = |n| FixedIp { subnet_id: subnet(n), ip: [10, 0, 0, 1].into() };
                port.fixed_ips = [g, other].map(address).into();
            }),
            4 if other == 0 => {
                self.deleted.insert(port(p).as_u128());
                server.delete_port(p);
            }
            5 if exists(other) => server.add_rule(g, |rule| rule.remote_group = Some(group(other))),
            6 => server.add_rule(g, |rule| rule.remote_address_group = Some(address_group(other))),
            7 | 8 => server.delete_rule(g, choice as usize),
            9 if exists(g) => server.change_group(g, |group| group.stateful ^= true),
            10 if unused => server.delete_group(g),
            11 => server.change_network(0, |network| network.qos_policy_id = Some(policy(other))),
            12 => server.change_policy(g, |policy| {
                policy.rules = vec![QosRule::DscpMarking { dscp_mark: choice as u8 }];
            }),
            // Removing an address need not raise the revision.
            13 => server.change_addresses(g, |group| {
                group.revision -= u64::from(choice % 2);
                group.addresses = vec![format!("10.0.0.{other}/32").parse().unwrap()];
            }),
            // Nor need a change of name servers.
            14 => server.change_subnet(g, |subnet| {
                subnet.revision -= u64::from(choice % 2);
                subnet.dns_nameservers = vec![[10, 0, 0, other as u8].into()];
            }),
            _ => {}
        }
    }

    fn step(&mut self, (action, kind, n, choice): (u8, u8, u32, u32)) {
        let (pushes, pulls) = (self.server.pushes.len(), self.pulls.len());
        let pick = |len: usize| n as usize % len;
        match action {
            0..=7 => self.change_server(kind, n, choice),
            8..=13 if pushes > 0 => self.cache.apply_push(self.server.pushes.remove(pick(pushes))),
            14 if pushes > 0 => self.cache.apply_push(self.server.pushes[pick(pushes)].clone()),
            15..=18 => self.pulls.extend(self.cache.next_pulls().into_iter().map(|r| (r, None))),
            19..=26 if pulls > 0 => match &mut self.pulls[pick(pulls)] {
                (request, answer @ None) => *answer = Some(self.server.answer(request.filter())),
                _ => {
                    let (request, answer) = self.pulls.remove(pick(pulls));
                    let answer = answer.filter(|_| choice % 8 > 0).ok_or(Error::Closed);
                    self.cache.apply_pull(request, answer);
                }
            },
            27 | 28 => {
                let id = port(n % PORTS);
                if self.watched.insert(id) {
                    self.cache.watch_port(id);
                } else {
                    self.watched.remove(&id);
                    self.cache.unwatch_port(id);
                }
            }
            29 if choice % 2 == 0 => {
                self.server.pushes.clear();
                self.cache.invalidate();
            }
            30 => self.check_changes(),
            _ => {}
        }
    }

    /// Whatever looks different must have been announced.
    fn check_changes(&mut self) {
        let changes = self.cache.take_changes();
        let mut dirty = BTreeSet::new();
        dirty.extend(changes.ports.iter().map(ToString::to_string));
        dirty.extend(changes.networks.iter().map(ToString::to_string));
        dirty.extend(changes.security_groups.iter().map(ToString::to_string));
        dirty.extend(changes.address_groups.iter().map(ToString::to_string));
        dirty.extend(changes.qos_policies.iter().map(ToString::to_string));
        dirty.extend(changes.subnets.iter().map(ToString::to_string));
        dirty.extend(changes.members.iter().map(|(group, port)| format!("{group}{port}")));
        let now = view(&self.cache);
        for (key, value) in &now {
            assert!(
                dirty.contains(key) || self.seen[key] == *value,
                "{key} became {value} in silence"
            );
        }
        self.seen = now;
    }

    fn finish(mut self) {
        while let Some(push) = self.server.pushes.pop() {
            self.cache.apply_push(push);
        }
        for (request, answer) in std::mem::take(&mut self.pulls) {
            let answer = answer.unwrap_or_else(|| self.server.answer(request.filter()));
            self.cache.apply_pull(request, Ok(answer));
        }
        self.server.settle(&mut self.cache);
        self.check_changes();

        let mut fresh = ResourceCache::new(HOST).with_qos().with_subnets();
        let local = self.cache.ports().filter(|port| port.concerns(HOST)).map(|port| port.id);
        local.chain(self.watched).for_each(|id| fresh.watch_port(id));
        self.server.settle(&mut fresh);
        for (ours, theirs) in self.seen.iter().zip(&view(&fresh)) {
            assert_eq!(ours, theirs);
        }
        for port in self.cache.ports() {
            assert_eq!(port, &self.server.ports[&port.id]);
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 600,
        rng_seed: RngSeed::Fixed(29),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_history_ends_equal_to_a_fresh_cache(
        steps in prop::collection::vec((0..31u8, any::<u8>(), 0..840u32, 0..240u32), 0..200),
    ) {
        let mut world = World::new();
        steps.into_iter().for_each(|step| world.step(step));
        world.finish();
    }
}
