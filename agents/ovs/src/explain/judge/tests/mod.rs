mod cloud;

use std::cell::RefCell;

use agent_rpc::plugin::routers::GATEWAY_OWNER;
use agent_rpc::resources::{AddressPair, Direction, PortStatus};
use serde_json::json;

use self::cloud::{Cloud, EXTERNAL, HOSTS, ip, ip6};
use super::Need;
use super::Stage::{Egress, Ingress, Network, Port, Router};
use super::Verdict::{self, Allow, Drop, Unknown};

const ANYONE: &str = "0.0.0.0/0";
const NO_ONE: &str = "192.0.2.0/24";
const ONE: &str = HOSTS[0];
const TWO: &str = HOSTS[1];

/// Checks the verdict, and that the account says `text`. The loss of any one fact may make the
/// verdict `unknown`, but never another.
#[track_caller]
fn check(cloud: &Cloud, ends: [&dyn ToString; 2], verdict: Verdict, text: &str) {
    let asked = RefCell::new(Vec::new());
    let note = |need: &Need| {
        asked.borrow_mut().push(need.clone());
        false
    };
    let account = cloud.explain_despite(ends, note).unwrap();
    let told = account.steps.iter().map(|step| &step.text).chain(&account.unseen);
    let is_told = told.into_iter().any(|line| line.contains(text));
    assert!(account.verdict() == verdict && is_told, "{account:#?}");
    for lost in asked.take() {
        let partial = cloud.explain_despite(ends, |need| *need == lost).unwrap();
        let is_sound = match partial.verdict() {
            Unknown => true,
            Allow => verdict == Allow,
            Drop(_) => matches!(verdict, Drop(_)),
        };
        assert!(is_sound, "without {lost:?}: {partial:#?}");
    }
}

#[test]
fn both_ends_are_judged_from_a_host_that_has_neither() {
    let mut cloud = Cloud::default();
    let [a, b] = [cloud.guest((1, 5), ONE, NO_ONE), cloud.guest((1, 6), TWO, "10.1.0.5/32")];
    check(&cloud, [&a, &b], Allow, "from host one to host two");
    check(&cloud, [&ip(1, 5), &cloud.ports[1].mac], Allow, "ingress");
    check(&cloud, [&b, &ip(1, 5)], Drop(Ingress), &cloud.groups[&a].id.to_string());
    check(&cloud, [&a, &ip(1, 7)], Drop(Network), "no port");
    let losses: [fn(&Need) -> bool; 3] = [
        |need| matches!(need, Need::Port(_)),
        |need| matches!(need, Need::Groups(_)),
        |need| matches!(need, Need::Agent(_)),
    ];
    for is_lost in losses {
        assert_eq!(cloud.explain_despite([&a, &b], is_lost).unwrap().verdict(), Unknown);
    }

    cloud.agents.insert(TWO, json!({"link_faults": {"underlay": "eth0 is down"}}));
    check(&cloud, [&a, &b], Drop(Network), "cut off on host two: eth0 is down");
    cloud.agents.insert(TWO, json!({"extensions": ["qos", "fwaas_v2"]}));
    check(&cloud, [&a, &b], Unknown, "fwaas_v2");
    cloud.get(b).status = PortStatus::Down;
    check(&cloud, [&a, &b], Drop(Port), "is down");
    cloud.get(a).admin_state_up = false;
    check(&cloud, [&a, &b], Drop(Port), "administratively down");
}

#[test]
fn a_remote_groups_member_counts_even_if_it_is_neither_end() {
    let mut cloud = Cloud::default();
    let [a, b, c] = [5, 6, 7].map(|number| cloud.guest((1, number), ONE, ANYONE));
    let remote = cloud.groups[&c].id;
    let rule = &mut cloud.groups.get_mut(&b).unwrap().rules[1];
    (rule.remote_prefix, rule.remote_group) = (None, Some(remote));
    check(&cloud, [&c, &b], Allow, "ingress");
    check(&cloud, [&a, &b], Drop(Ingress), "no rule");
    let port = cloud.get(c);
    port.address_pairs.push(AddressPair { mac: port.mac, prefix: ip(1, 5).into() });
    check(&cloud, [&a, &b], Allow, "ingress");
}

#[test]
fn a_virtual_address_is_judged_at_each_port_that_may_hold_it() {
    for (peers, verdict, text) in [
        ([ANYONE, ANYONE], Allow, "allowed address pair"),
        ([NO_ONE, NO_ONE], Drop(Ingress), "no rule"),
        ([ANYONE, NO_ONE], Unknown, "which of them"),
    ] {
        let mut cloud = Cloud::default();
        let client = cloud.guest((1, 5), ONE, NO_ONE);
        let reserved = cloud.port((1, 99), "", "").id;
        for (number, peers) in [6, 7].into_iter().zip(peers) {
            let holder = cloud.guest((1, number), TWO, peers);
            let port = cloud.get(holder);
            port.address_pairs.push(AddressPair { mac: port.mac, prefix: ip(1, 99).into() });
        }
        check(&cloud, [&client, &ip(1, 99)], verdict, text);
        check(&cloud, [&client, &reserved], verdict, text);
    }
}

#[test]
fn routers_join_their_own_networks_and_those_that_their_routes_name() {
    let mut cloud = Cloud::default();
    let [a, b, c, d] = [1, 2, 3, 4].map(|network| cloud.guest((network, 5), TWO, "10.1.0.0/24"));
    let near = cloud.router(&[(1, 1), (2, 1), (EXTERNAL, 2)], json!({}));
    let far = cloud.router(&[(3, 1), (2, 2), (EXTERNAL, 3)], json!({}));
    check(&cloud, [&a, &b], Allow, "routes it");
    let untold = cloud.explain_despite([&a, &b], |need| matches!(need, Need::Router(..)));
    assert_eq!(untold.unwrap().verdict(), Unknown);
    check(&cloud, [&ip(1, 5), &b], Allow, "routes it");
    check(&cloud, [&a, &ip(2, 1)], Allow, "has 10.2.0.1");
    check(&cloud, [&b, &a], Drop(Ingress), "no rule");
    for (from, to) in [(a, c), (a, d), (d, a)] {
        check(&cloud, [&from, &to], Drop(Network), "no router joins them");
    }
    check(&cloud, [&a, &ip(3, 5)], Drop(Network), "no router joins them");
    check(&cloud, [&a, &"198.51.100.1"], Unknown, "beyond 10.9.0.1");

    let via = |hop| json!({"routes": [{"destination": "10.3.0.5/32", "nexthop": ip(2, hop)}]});
    cloud.routers.insert((near, ONE), via(2));
    check(&cloud, [&a, &c], Allow, "via 10.2.0.2");
    cloud.routers.insert((far, ONE), via(1));
    check(&cloud, [&a, &c], Drop(Router), "loop");
    cloud.routers.insert((near, ONE), via(5));
    check(&cloud, [&a, &c], Unknown, "next hop");

    let scoped = json!({"id": cloud.ports[4].id, "address_scopes": {"4": "inside"}});
    cloud.routers.insert((near, ONE), json!({"_interfaces": [scoped]}));
    check(&cloud, [&a, &b], Drop(Router), "address scopes");
    cloud.ports[5].bindings.clear();
    cloud.routers.insert((near, ONE), json!({}));
    check(&cloud, [&a, &b], Drop(Router), "is not bound");
}

#[test]
fn a_receiver_sees_the_source_that_the_routers_give() {
    let mut cloud = Cloud::default();
    let [plain, floated] = [5, 6].map(|number| cloud.guest((1, number), TWO, "10.9.0.2/32"));
    let (server, public) =
        (cloud.guest((2, 5), TWO, "10.9.0.16/30"), cloud.guest((EXTERNAL, 50), TWO, "10.1.0.0/24"));
    let [own, other] =
        [(16, ip(1, 6)), (25, ip(2, 5))].map(|(n, fixed)| cloud.floating_ip(n, fixed));
    let near = cloud.router(&[(1, 1), (EXTERNAL, 2)], json!({"_floatingips": [own]}));
    cloud.router(&[(2, 1), (EXTERNAL, 3)], json!({"_floatingips": [other]}));
    check(&cloud, [&floated, &ip(EXTERNAL, 25)], Allow, "becomes the floating IP 10.9.0.16");
    check(&cloud, [&plain, &ip(EXTERNAL, 25)], Drop(Ingress), "gateway's address 10.9.0.2");
    check(&cloud, [&plain, &ip(EXTERNAL, 16)], Allow, "leads to 10.1.0.6");
    check(&cloud, [&ip(EXTERNAL, 17), &ip(EXTERNAL, 25)], Allow, "from the physical network");
    check(&cloud, [&"198.51.100.1", &server], Drop(Ingress), "is at 10.9.0.25");
    check(&cloud, [&plain, &public], Drop(Ingress), "gateway's address");

    cloud.routers.insert((near, ONE), json!({"enable_snat": false}));
    check(&cloud, [&plain, &public], Allow, "ingress");
    check(&cloud, [&server, &ip(EXTERNAL, 16)], Drop(Router), "not associated");
}

#[test]
fn ipv6_has_its_own_rules_and_is_routed_without_translation() {
    let mut cloud = Cloud::default();
    let [a, near, far, public] =
        [(1, 5), (1, 6), (2, 5), (EXTERNAL, 50)].map(|address| cloud.guest(address, TWO, ANYONE));
    cloud.guest((3, 5), TWO, ANYONE);
    cloud.router(&[(1, 1), (2, 1)], json!({}));
    cloud.add_ipv6();
    check(&cloud, [&a, &ip(1, 6)], Allow, "ingress");
    check(&cloud, [&a, &ip6(1, 6)], Drop(Egress), "no rule");
    cloud.allow_ipv6(a, Direction::Egress, "::/0");
    check(&cloud, [&a, &ip6(1, 6)], Drop(Ingress), "no rule");
    for receiver in [near, far, public] {
        cloud.allow_ipv6(receiver, Direction::Ingress, "2001:db8:1::5/128");
    }
    check(&cloud, [&a, &ip6(1, 6)], Allow, "ingress");
    check(&cloud, [&ip6(1, 5), &far], Allow, "routes it");
    check(&cloud, [&a, &ip6(3, 5)], Drop(Network), "no router joins them");

    let (router, gateway) = (cloud.ports[5].device_id.clone(), (EXTERNAL, 2));
    cloud.port(gateway, GATEWAY_OWNER, ONE).device_id = router;
    cloud.ports.iter_mut().for_each(|port| port.fixed_ips.truncate(1));
    cloud.add_ipv6();
    check(&cloud, [&a, &ip(EXTERNAL, 50)], Allow, "becomes the gateway's address");
    check(&cloud, [&a, &ip6(EXTERNAL, 50)], Allow, "routes it");
}

#[test]
fn a_port_forwarding_leads_only_its_own_ports_inside() {
    for (port, verdict, text) in
        [(53, Allow, "10.1.0.5, port 5353"), (54, Drop(Router), "other ports")]
    {
        let mut cloud = Cloud::default();
        cloud.guest((1, 5), TWO, ANYONE);
        cloud.floating_ip(16, ip(1, 5));
        let router = cloud.router(&[(1, 1), (EXTERNAL, 2)], json!({}));
        cloud.forwardings.push(json!({
            "router_id": router, "protocol": "udp", "internal_ip_address": ip(1, 5),
            "external_port": port, "internal_port": 5353,
        }));
        check(&cloud, [&ip(EXTERNAL, 99), &ip(EXTERNAL, 16)], verdict, text);
    }
}

#[test]
fn a_distributed_router_works_on_the_guests_host_but_for_snat() {
    let mut cloud = Cloud::default();
    let [plain, floated] = [(1, 5), (2, 5)].map(|address| cloud.guest(address, TWO, ANYONE));
    let public = cloud.guest((EXTERNAL, 50), TWO, ANYONE);
    let floating = cloud.floating_ip(16, ip(2, 5));
    let router = cloud.router(&[(1, 1), (2, 1), (EXTERNAL, 2)], json!({}));
    cloud.distribute(router, json!({"_floatingips": [floating]}));
    cloud.agents.insert(ONE, json!({"link_faults": {"uplinks": {"public": "eth1 is gone"}}}));
    check(&cloud, [&plain, &floated], Allow, "on host two routes it");
    check(&cloud, [&floated, &public], Allow, "floating IP");
    check(&cloud, [&ip(EXTERNAL, 99), &ip(EXTERNAL, 16)], Allow, "on host two, and leads to");
    check(&cloud, [&plain, &public], Drop(Network), "cut off on host one");
}

#[test]
fn a_name_that_fits_no_port_or_several_is_an_error() {
    let mut cloud = Cloud::default();
    let [a, b] = [1, 2].map(|network| cloud.guest((network, 5), ONE, ANYONE));
    cloud.get(b).fixed_ips[0].ip = ip(1, 5);
    let error = |ends: [&dyn ToString; 2]| cloud.explain_despite(ends, |_| false).unwrap_err();
    assert!(error([&a, &"nonsense"]).contains("nonsense"));
    assert!(error([&a, &"tap0123abcd-45"]).contains("Neutron has no port"));
    assert!(error([&a, &"2001:db8::1"]).contains("one family"));
    assert!(error([&ip(1, 5), &"198.51.100.1"]).contains("could be on network"));
    assert!(error([&"198.51.100.2", &"198.51.100.1"]).contains("no port has"));
}
