mod comparison;
mod convergence;
mod server;

use neutron_types::{MacAddr, NetworkType, RuleId, SegmentId};

use self::server::*;
use super::*;
use crate::Error;
use crate::plugin::Filter;
use crate::resources::{Binding, BindingLevel, FixedIp, PortStatus};

/// Port 0 is here, in group 0, whose one rule admits group 1. Port 1 is elsewhere, in group 1.
fn cloud() -> Server {
    let mut server = Server::default();
    server.change_network(0, |_| {});
    server.change_group(0, |_| {});
    server.change_group(1, |_| {});
    server.add_rule(0, |rule| rule.remote_group = Some(group(1)));
    server.change_port(0, |port| {
        port.bindings = vec![Binding::new(HOST)];
        port.security_groups = vec![group(0)];
    });
    server.change_port(1, |port| port.security_groups = vec![group(1)]);
    server.pushes.clear();
    server
}

fn settled(server: &Server) -> ResourceCache {
    let mut cache = ResourceCache::new(HOST);
    cache.watch_port(port(0));
    server.settle(&mut cache);
    cache.take_changes();
    cache
}

fn member_ids(cache: &ResourceCache) -> Vec<PortId> {
    cache.members(group(1)).map(|(id, _)| id).collect()
}

/// Answers every pull but the first one that `hold` picks, which it returns with its answer.
fn until(
    server: &Server,
    cache: &mut ResourceCache,
    hold: impl Fn(&Filter) -> bool,
) -> (PullRequest, Pulled) {
    loop {
        let (mut held, others): (Vec<_>, Vec<_>) =
            cache.next_pulls().into_iter().partition(|request| hold(request.filter()));
        assert!(!held.is_empty() || !others.is_empty(), "never asked");
        others.into_iter().for_each(|request| server.serve(cache, request));
        if let Some(request) = held.pop() {
            let answer = server.answer(request.filter());
            return (request, answer);
        }
    }
}

#[test]
fn a_port_is_complete_after_three_round_trips() {
    let (server, mut cache) = (cloud(), ResourceCache::new(HOST));
    cache.watch_port(port(0));
    cache.watch_port(port(9));
    assert_eq!(cache.port(port(9)), Lookup::Unknown);
    for expected in [
        vec![Filter::Ports(vec![port(0), port(9)])],
        vec![Filter::Networks(vec![network(0)]), Filter::SecurityGroups(vec![group(0)])],
        vec![Filter::Members(vec![group(1)])],
    ] {
        assert!(!cache.is_complete(port(0)) && !cache.is_settled());
        cache.take_changes();
        let requests = cache.next_pulls();
        assert_eq!(requests.iter().map(|r| r.filter().clone()).collect::<Vec<_>>(), expected);
        requests.into_iter().for_each(|request| server.serve(&mut cache, request));
    }
    assert!(cache.is_complete(port(0)) && cache.is_settled());
    assert_eq!(cache.take_changes().ports, [port(0)].into());
    assert_eq!(cache.port(port(9)), Lookup::Absent);
    assert_eq!(member_ids(&cache), [port(1)]);
}

#[test]
fn a_port_that_is_bound_here_is_ready_before_it_is_watched() {
    let mut server = cloud();
    let mut cache = settled(&server);
    server.change_port(2, |port| {
        port.bindings = vec![Binding { migrating_to: Some(HOST.into()), ..Binding::new("other") }];
        let segment = Segment::new(SegmentId::from_u128(1), NetworkType::Local);
        port.levels = vec![BindingLevel::new("other", segment)];
        port.security_groups = vec![group(0)];
    });
    server.deliver(&mut cache);
    cache.watch_port(port(2));
    assert!(cache.is_complete(port(2)) && cache.next_pulls().is_empty());
}

#[test]
fn a_port_that_seems_unbound_when_it_is_watched_is_pulled_again() {
    let mut server = cloud();
    let mut cache = settled(&server);
    server.change_port(2, |port| port.bindings = vec![Binding::new(HOST)]);
    server.deliver(&mut cache);
    cache.watch_port(port(2));
    let requests = cache.next_pulls();
    assert_eq!(
        requests.iter().map(PullRequest::filter).collect::<Vec<_>>(),
        [&Filter::Ports(vec![port(2)])]
    );
}

#[test]
fn without_security_groups_none_is_pulled() {
    let mut cache = ResourceCache::new(HOST).without_security_groups();
    cache.watch_port(port(0));
    cloud().settle(&mut cache);
    assert!(cache.is_complete(port(0)));
    assert_eq!(cache.security_group(group(0)), Lookup::Unknown);
    assert_eq!(cache.resource_types(), [ResourceType::Port, ResourceType::Network]);
}

#[test]
fn only_a_members_addresses_dirty_it() {
    let mut server = cloud();
    let mut cache = settled(&server);
    server.change_port(1, |port| port.status = PortStatus::Active);
    server.change_port(0, |_| {});
    server.change_group(0, |_| {});
    server.deliver(&mut cache);
    assert!(cache.take_changes().is_empty());

    server.change_port(1, |port| port.mac = MacAddr::new([2; 6]));
    server.deliver(&mut cache);
    let members = [(group(1), port(1))].into();
    assert_eq!(cache.take_changes(), Changes { members, ..Changes::default() });
    assert!(cache.is_settled());
}

#[test]
fn pushes_that_overtake_a_pull_of_members_win() {
    let (mut server, mut cache) = (cloud(), ResourceCache::new(HOST));
    cache.watch_port(port(0));
    let (request, stale) = until(&server, &mut cache, |f| matches!(f, Filter::Members(_)));
    server.change_port(1, |port| port.security_groups.clear());
    server.change_port(2, |port| port.security_groups = vec![group(1)]);
    server.deliver(&mut cache);
    cache.apply_pull(request, Ok(stale));
    assert_eq!(member_ids(&cache), [port(2)]);
    assert!(cache.is_settled());
}

#[test]
fn a_pull_that_outlasts_the_memory_of_pushes_is_repeated() {
    let (mut server, mut cache) = (cloud(), ResourceCache::new(HOST));
    cache.watch_port(port(0));
    let (request, stale) = until(&server, &mut cache, |f| matches!(f, Filter::Members(_)));
    server.change_port(1, |port| port.security_groups.clear());
    server.deliver(&mut cache);
    flood(&mut cache, 3 * Clock::GENERATION as u128);
    cache.apply_pull(request, Ok(stale));
    server.settle(&mut cache);
    assert_eq!(member_ids(&cache), []);
}

#[test]
fn an_answer_from_a_lagging_replica_is_asked_for_again() {
    let (mut server, mut cache) = (cloud(), ResourceCache::new(HOST));
    let lagging = server.answer(&Filter::Ports(vec![port(1)]));
    server.change_port(1, |port| port.admin_state_up = false);
    server.deliver(&mut cache);
    cache.watch_port(port(1));
    let request = cache.next_pulls().remove(0);
    cache.apply_pull(request, Ok(lagging));
    server.settle(&mut cache);
    assert!(!cache.port(port(1)).found().unwrap().admin_state_up);
}

#[test]
fn a_lagging_replica_does_not_bring_a_deleted_port_back() {
    let (mut server, mut cache) = (cloud(), ResourceCache::new(HOST));
    let lagging = server.answer(&Filter::Ports(vec![port(1)]));
    server.delete_port(1);
    server.deliver(&mut cache);
    cache.watch_port(port(1));
    let request = cache.next_pulls().remove(0);
    cache.apply_pull(request, Ok(lagging));
    assert_eq!(cache.port(port(1)), Lookup::Absent);
}

#[test]
fn the_server_settles_a_tie_between_a_push_and_a_pull() {
    let (mut server, mut cache) = (cloud(), ResourceCache::new(HOST));
    server.change_port(1, |_| {});
    let late = server.pushes.remove(0);
    server.change_port(1, |port| (port.revision, port.admin_state_up) = (port.revision - 1, false));
    server.deliver(&mut cache);
    cache.watch_port(port(1));
    let (request, answer) = until(&server, &mut cache, |_| true);
    cache.apply_push(late);
    cache.apply_pull(request, Ok(answer));
    server.settle(&mut cache);
    assert!(!cache.port(port(1)).found().unwrap().admin_state_up);
}

#[test]
fn a_failure_is_not_an_empty_answer() {
    let mut server = cloud();
    let mut cache = settled(&server);
    server.delete_port(1);
    cache.invalidate();
    let (request, _) = until(&server, &mut cache, |f| matches!(f, Filter::Members(_)));
    cache.apply_pull(request, Err(Error::Closed));
    assert_eq!(member_ids(&cache), [port(1)]);
    assert!(cache.is_complete(port(0)) && cache.take_changes().is_empty());

    let [retry] = cache.next_pulls().try_into().unwrap();
    assert_eq!(retry.filter(), &Filter::Members(vec![group(1)]));
    assert!(!retry.pause().is_zero());
    server.serve(&mut cache, retry);
    assert_eq!(member_ids(&cache), []);
}

#[test]
fn a_port_that_the_server_cannot_answer_for_fails_alone() {
    let (server, mut cache) = (cloud(), ResourceCache::new(HOST));
    (0..500).for_each(|n| cache.watch_port(port(n)));
    for _ in 0..40 {
        for request in cache.next_pulls() {
            match request.filter() {
                Filter::Ports(ids) if ids.contains(&port(77)) => {
                    assert!(ids.len() <= 200);
                    let error = crate::RemoteError::new("ValueError", "");
                    cache.apply_pull(request, Err(error.into()));
                }
                _ => server.serve(&mut cache, request),
            }
        }
    }
    let incomplete: Vec<_> = (0..500).filter(|&n| !cache.is_complete(port(n))).collect();
    assert_eq!(incomplete, [77]);
}

#[test]
fn a_new_port_does_not_wait_for_a_resync() {
    let (server, mut cache) = (cloud(), ResourceCache::new(HOST));
    (0..2000).for_each(|n| cache.watch_port(port(n)));
    server.settle(&mut cache);
    cache.invalidate();
    let _under_way = cache.next_pulls();
    cache.watch_port(port(5000));
    let [request] = cache.next_pulls().try_into().unwrap();
    assert_eq!(request.filter(), &Filter::Ports(vec![port(5000)]));
}

#[test]
fn an_unreadable_push_grants_nothing_and_is_pulled() {
    let mut cache = settled(&cloud());
    cache.apply_push(Push::Unreadable(ResourceId::Port(port(1))));
    cache.apply_push(Push::Unreadable(ResourceId::Port(port(0))));
    assert_eq!(member_ids(&cache), []);
    let [request] = cache.next_pulls().try_into().unwrap();
    assert_eq!(request.filter(), &Filter::Ports(vec![port(0)]));
}

fn flood(cache: &mut ResourceCache, pushes: u128) {
    for n in (1 << 100..).take(pushes as usize) {
        let mut foreign = Port::new(PortId::from_u128(n), network(0), MacAddr::ZERO);
        foreign.security_groups = vec![group(0)];
        cache.apply_push(match n % 3 {
            0 => Push::Deleted(ResourceId::Rule(RuleId::from_u128(n))),
            _ => Push::Updated(Resource::Port(Box::new(foreign))),
        });
    }
}

#[test]
fn foreign_pushes_leave_nothing_behind_and_interest_that_ends_frees_its_data() {
    let mut server = cloud();
    let mut cache = settled(&server);
    flood(&mut cache, 100_000);
    assert!(cache.take_changes().is_empty() && cache.is_settled());
    assert_eq!((cache.ports().count(), cache.members.len()), (1, 1));
    assert_eq!(cache.clock.capacity(), 2 * Clock::GENERATION);

    cache.unwatch_port(port(0));
    assert!(cache.has_members(group(1)), "the port is still bound here");
    server.change_port(0, |port| port.bindings.clear());
    server.deliver(&mut cache);
    assert_eq!((cache.ports().count(), cache.members.len()), (0, 0));
    assert_eq!(cache.network(network(0)), Lookup::Unknown);
    assert_eq!(cache.security_group(group(0)), Lookup::Unknown);
}

#[test]
fn subnets_and_details_cost_nothing_unless_they_are_asked_for() {
    for is_asked in [false, true] {
        let (mut server, mut cache) = (cloud(), ResourceCache::new(HOST));
        if is_asked {
            cache = cache.with_subnets().with_port_details().with_qos();
        }
        server.change_subnet(0, |_| {});
        server.change_port(0, |port| {
            port.fixed_ips = vec![FixedIp { subnet_id: subnet(0), ip: [10, 0, 0, 1].into() }];
            port.details = Some(Box::default());
        });
        server.pushes.clear();
        cache.watch_port(port(0));
        if is_asked {
            let (request, answer) =
                until(&server, &mut cache, |it| matches!(it, Filter::Subnets(_)));
            for _ in 0..3 {
                cache.next_pulls().into_iter().for_each(|other| server.serve(&mut cache, other));
            }
            assert!(!cache.is_complete(port(0)));
            cache.apply_pull(request, Ok(answer));
            assert!(cache.is_complete(port(0)));
        }
        server.settle(&mut cache);
        cache.take_changes();
        assert_eq!(cache.resource_types().contains(&ResourceType::Subnet), is_asked);
        assert_eq!(cache.subnet(subnet(0)).found().is_some(), is_asked);
        assert_eq!(cache.port(port(0)).found().unwrap().details.is_some(), is_asked);

        server.change_subnet(0, |subnet| subnet.enable_dhcp = false);
        server.change_port(0, |port| port.details.as_mut().unwrap().dns_name = "new".into());
        server.deliver(&mut cache);
        let changes = cache.take_changes();
        assert_eq!([changes.ports.len(), changes.subnets.len()], [usize::from(is_asked); 2]);
    }
}
