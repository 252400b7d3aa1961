//! A comparison pulls only what differs, and counts only what no push told of.

use std::collections::BTreeSet;

use super::*;
use crate::resources::{EtherType, FixedIp};

fn summary(server: &Server) -> Summary {
    let ports = server.ports.values().map(|it| (it.id.as_u128(), it.revision));
    let groups = server.groups.values().map(|it| (it.id.as_u128(), it.revision));
    let networks = server.networks.values().map(|it| (it.id.as_u128(), it.revision));
    let members = server.ports.values().filter(|port| port.security_groups.contains(&group(1)));
    let addresses: BTreeSet<_> =
        members.flat_map(|it| &it.fixed_ips).map(|it| it.ip.into()).collect();
    Summary {
        revisions: ports.chain(groups).chain(networks).collect(),
        addresses: [(group(1).as_u128(), [(EtherType::Ipv4, addresses)].into())].into(),
    }
}

fn join(server: &mut Server, n: u8) {
    server.change_port(n.into(), |port| {
        let subnet_id = neutron_types::SubnetId::from_u128(1);
        port.fixed_ips = vec![FixedIp { subnet_id, ip: [10, 0, 0, n].into() }];
        port.security_groups = vec![group(1)];
    });
}

/// Returns whether it called for any pull, and what it found.
fn compare(server: &Server, cache: &mut ResourceCache, depth: Depth) -> (bool, Vec<Subject>) {
    cache.apply_comparison(&cache.comparison(depth), &summary(server));
    let has_pulled = !cache.is_settled();
    server.settle(cache);
    (has_pulled, cache.take_missed())
}

#[test]
fn a_lost_push_is_found_once_and_a_delivered_one_never() {
    let mut server = cloud();
    join(&mut server, 1);
    let mut cache = settled(&server);
    assert_eq!(compare(&server, &mut cache, Depth::Whole), (false, vec![]));

    server.add_rule(0, |_| {});
    server.deliver(&mut cache);
    assert_eq!(compare(&server, &mut cache, Depth::Recent), (true, vec![]));
    assert_eq!(cache.take_changes().security_groups, [group(0)].into());

    server.delete_rule(0, 1);
    server.delete_port(1);
    let rules = Subject::Object(ResourceId::SecurityGroup(group(0)));
    assert_eq!(compare(&server, &mut cache, Depth::Recent), (true, vec![rules]));
    assert_eq!(
        compare(&server, &mut cache, Depth::Whole),
        (true, vec![Subject::Members(group(1))])
    );
    let changes = cache.take_changes();
    assert_eq!((changes.security_groups.len(), changes.members.len()), (1, 1));
    assert_eq!(compare(&server, &mut cache, Depth::Whole), (false, vec![]));
}

#[test]
fn members_that_come_and_go_during_a_comparison_cause_no_pull() {
    let mut server = cloud();
    (1..=2).for_each(|n| join(&mut server, n));
    let mut cache = settled(&server);
    let comparison = cache.comparison(Depth::Whole);
    server.delete_port(1);
    join(&mut server, 3);
    let answer = summary(&server);
    server.delete_port(2);
    join(&mut server, 4);
    server.deliver(&mut cache);
    cache.apply_comparison(&comparison, &answer);
    assert!(cache.is_settled());
}

#[test]
fn a_restored_cache_pulls_only_the_ports_that_changed_and_ends_as_a_new_one() {
    let mut server = cloud();
    join(&mut server, 1);
    (2..=3).for_each(|n| server.change_port(n, |port| port.bindings = vec![Binding::new(HOST)]));
    server.change_port(2, |_| {});
    let mut old = settled(&server);
    server.deliver(&mut old);
    let saved = serde_json::to_string(&old.snapshot()).unwrap();

    let mut cache = ResourceCache::new(HOST);
    cache.restore(serde_json::from_str(&saved).unwrap());
    assert!(cache.is_complete(port(0)) && cache.is_settled());
    assert_eq!(cache.snapshot(), old.snapshot());

    // The server's database has been put back, so one port and the group are older than before.
    server.change_port(2, |port| (port.admin_state_up, port.revision) = (false, 1));
    server.change_group(0, |group| (group.stateful, group.revision) = (false, 1));
    server.delete_port(3);
    server.delete_port(1);
    join(&mut server, 4);
    let comparison = cache.revalidate();
    cache.next_pulls().into_iter().for_each(|request| server.serve(&mut cache, request));
    assert!(!cache.is_settled());
    cache.apply_comparison(&comparison, &summary(&server));
    let [request] = cache.next_pulls().try_into().unwrap();
    assert_eq!(request.filter(), &Filter::Ports(vec![port(2), port(3)]));
    server.serve(&mut cache, request);

    let mut new = settled(&server);
    (2..=3).for_each(|n| new.watch_port(port(n)));
    server.settle(&mut new);
    assert_eq!((cache.snapshot(), cache.take_missed()), (new.snapshot(), vec![]));
}
