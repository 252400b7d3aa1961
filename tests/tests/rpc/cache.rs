//! The resource cache, fed by a real server.

use std::time::Duration;

use agent_rpc::cache::{Depth, Lookup, Subject};
use agent_rpc::notify::{self, Interest, Notification};
use agent_rpc::plugin::Filter;
use agent_rpc::resources::{Direction, Membership, QosRule, Resource, ResourceId, ResourceType};
use agent_rpc::{
    AgentState, Event, Heartbeat, PluginClient, ResourceCache, Subscription, Transport,
};
use neutron_lab::{Direction as Way, id};
use neutron_types::{PortId, SecurityGroupId};
use serde_json::{Value, json};

use crate::agent::Agent;
use crate::support::*;

/// A cache and what feeds it.
struct Follower {
    cache: ResourceCache,
    plugin: PluginClient,
    events: Subscription<Notification>,
}

impl Follower {
    async fn start(transport: &Transport, host: &str) -> Self {
        Self::feeding(ResourceCache::new(host).with_qos(), transport, host).await
    }

    async fn feeding(cache: ResourceCache, transport: &Transport, host: &str) -> Self {
        let plugin = PluginClient::new(transport, host, "test");
        let versions = plugin.discover_versions().await.unwrap();
        let interest = Interest::new(host).resources(versions, cache.resource_types());
        Self { cache, plugin, events: established(notify::subscribe(transport, interest)).await }
    }

    async fn until(&mut self, what: &str, holds: impl Fn(&ResourceCache) -> bool) {
        let following = async {
            loop {
                while !self.cache.is_settled() {
                    for request in self.cache.next_pulls() {
                        let pulled = self.plugin.pull(&request).await;
                        self.cache.apply_pull(request, pulled);
                    }
                }
                if holds(&self.cache) {
                    return;
                }
                match self.events.next().await.unwrap() {
                    Event::Established => self.cache.invalidate(),
                    Event::Message(Notification::Pushes(pushes)) => {
                        pushes.into_iter().for_each(|push| self.cache.apply_push(push));
                    }
                    _ => {}
                }
            }
        };
        soon(what, following).await;
    }
}

#[test]
fn pushes_and_pulls_keep_a_hosts_policy_current_across_a_gap() {
    in_cloud(async |cloud| {
        let (agent, proxy) = (Agent::register(cloud).await, cloud.broker_proxy());
        let mut follower = Follower::start(&connect(&proxy.transport_url()), &agent.host).await;
        let network = cloud.network("vlan", "10.0.0.0/24");
        let [own, remote] = [false, true]
            .map(|stateful| cloud.create("security_group", json!({"stateful": stateful})));
        let (own_id, remote_id): (SecurityGroupId, SecurityGroupId) =
            (typed(own.clone()), typed(remote.clone()));
        let allow = |mut rule: Value| {
            (rule["security_group_id"], rule["direction"]) = (json!(id(&own)), json!("ingress"));
            cloud.create("security_group_rule", rule)
        };
        let join = || {
            cloud
                .create("port", json!({"network_id": network.id, "security_groups": [id(&remote)]}))
        };
        let members =
            |cache: &ResourceCache| cache.members(remote_id).map(|(id, _)| id).collect::<Vec<_>>();
        allow(json!({"remote_group_id": id(&remote)}));
        let first = join();

        let pairs = json!([{"ip_address": "10.8.0.0/16", "mac_address": "FA-16-3E-00-00-09"}]);
        let port = agent
            .port(&network, json!({"security_groups": [id(&own)], "allowed_address_pairs": pairs}));
        let port_id: PortId = typed(port.clone());
        follower.until("the port, unasked", |cache| cache.segment(port_id).is_some()).await;
        let cache = &follower.cache;
        assert!(cache.is_complete(port_id));
        let pair = cache.port(port_id).found().unwrap().address_pairs[0];
        assert_eq!(format!("{} {}", pair.mac, pair.prefix), "fa:16:3e:00:00:09 10.8.0.0/16");
        let group = cache.security_group(own_id).found().unwrap();
        assert_eq!((group.stateful, group.rules.len()), (false, 3));
        assert_eq!(members(cache), [typed::<PortId>(first.clone())]);

        // A member is pulled in one form and pushed in another, and they must agree.
        let pushed = Membership::from(cache.port(port_id).found().unwrap());
        let pulled = follower.plugin.members(&[own_id]).await.unwrap().items;
        assert_eq!(pulled.len(), 1);
        assert_eq!((&pulled[0].member, &pulled[0].groups), (&pushed.member, &pushed.groups));
        assert!(pulled[0].revision >= pushed.revision && pushed.revision > 0);

        let addresses = cloud.create(
            "address_group",
            json!({"name": "a", "addresses": ["10.1.0.0/16", "10.2.0.0/16"]}),
        );
        let addresses_id = typed(addresses.clone());
        let count = |cache: &ResourceCache| {
            cache.address_group(addresses_id).found().map(|group| group.addresses.len())
        };
        let rule = allow(json!({"remote_address_group_id": id(&addresses), "protocol": "tcp"}));
        follower.until("the address group", |cache| count(cache) == Some(2)).await;
        let path = format!("address-groups/{}/remove_addresses", id(&addresses));
        cloud.request("PUT", &path, Some(json!({"addresses": ["10.1.0.0/16"]})));
        follower.until("an address to go", |cache| count(cache) == Some(1)).await;
        cloud.delete("security_group_rule", id(&rule));
        follower.until("the rule to go", |cache| count(cache).is_none()).await;

        let policy = cloud.create("policy", json!({"name": "p"}));
        let rules = |cache: &ResourceCache| {
            cache.qos_policy(typed(policy.clone())).found().map(|found| found.rules.clone())
        };
        cloud.update("network", &network.id, json!({"qos_policy_id": id(&policy)}));
        follower.until("the policy", |cache| rules(cache).is_some()).await;
        let limit = json!({"bandwidth_limit_rule": {"max_kbps": 900, "max_burst_kbps": 90, "direction": "ingress"}});
        cloud.request(
            "POST",
            &format!("qos/policies/{}/bandwidth_limit_rules", id(&policy)),
            Some(limit),
        );
        let limit = QosRule::BandwidthLimit {
            direction: Direction::Ingress,
            max_kbps: 900,
            max_burst_kbps: 90,
        };
        follower.until("its rule", |cache| rules(cache) == Some(vec![limit.clone()])).await;
        cloud.update("network", &network.id, json!({"provider:segmentation_id": 999}));
        let vlan =
            |cache: &ResourceCache| cache.segment(port_id).unwrap().segmentation_id.unwrap().0;
        follower.until("the new VLAN", |cache| vlan(cache) == 999).await;

        proxy.cut();
        cloud.delete("port", id(&first));
        let second: PortId = typed(join());
        proxy.restore();
        follower.until("what the gap hid", |cache| members(cache) == [second]).await;

        cloud.delete("port", &second.to_string());
        follower.until("the member to go", |cache| members(cache).is_empty()).await;
        cloud.delete("security_group", id(&remote));
        follower
            .until("its rule to go with the group", |cache| !cache.has_members(remote_id))
            .await;
        follower.cache.watch_port(port_id);
        cloud.delete("port", id(&port));
        follower.until("the port to go", |cache| cache.port(port_id) == Lookup::Absent).await;
        assert_eq!(
            follower.plugin.bulk_pull(&Filter::Members(Vec::new())).await.unwrap().items,
            []
        );
        assert_eq!(follower.plugin.members(&[own_id]).await.unwrap().items, []);
    });
}

#[test]
fn only_versions_that_the_server_has_shown_are_reported() {
    in_cloud(async |cloud| {
        let (agent, proxy) = (Agent::register(cloud).await, cloud.broker_proxy());
        assert!(agent.plugin.discover_versions().await.unwrap().known().is_empty());
        agent.port(&cloud.network("vxlan", "10.0.0.0/24"), json!({}));
        let transport = connect(&proxy.transport_url());
        let versions = Follower::start(&transport, &agent.host).await.plugin.versions();
        let known = versions.known();
        use ResourceType::*;
        assert!(known.keys().eq(&[Port, Network, SecurityGroup, SecurityGroupRule]), "{known:?}");
        let subscribed = proxy.transcript(Way::Out);
        let topics = subscribed.matches("neutron-vo-Port-").count();
        assert!(
            topics > 0
                && topics
                    == subscribed.matches(&format!("neutron-vo-Port-{}", known[&Port])).count()
        );

        let state = AgentState::new("test", "Open vSwitch agent", "N/A", &agent.host);
        soon(
            "a report",
            Heartbeat::start(&transport, state, Duration::ZERO, Some(versions)).next(),
        )
        .await;
        let stored = cloud
            .sql(&format!("select resource_versions from agents where host = '{}'", agent.host));
        assert_eq!(serde_json::from_str::<Value>(&stored).unwrap(), json!(known));
    });
}

#[test]
fn a_version_that_was_not_expected_is_subscribed_to_once_it_is_seen() {
    in_cloud(async |cloud| {
        let (host, proxy) = (cloud.host_name(), cloud.broker_proxy());
        let mut follower = Follower::start(&connect(&proxy.transport_url()), &host).await;
        let group = cloud.create("address_group", json!({"name": "a"}));
        proxy.tamper(Way::In, r#"version\": \"1.2\""#, r#"version\": \"1.9\""#);
        follower.plugin.bulk_pull(&Filter::AddressGroups(vec![typed(group)])).await.unwrap();
        while next(&mut follower.events).await != Event::Established {}
        assert!(proxy.transcript(Way::Out).contains("neutron-vo-AddressGroup-1.9_fanout"));
    });
}

#[test]
fn subnets_and_a_ports_details_are_pulled_pushed_and_compared() {
    in_cloud(async |cloud| {
        let agent = Agent::register(cloud).await;
        let routes = json!([{"destination": "10.9.0.0/16", "nexthop": "10.0.0.9"}]);
        let network = cloud.network_with(
            "vxlan",
            "10.0.0.0/24",
            json!({"dns_domain": "blue.test.", "mtu": 1400}),
            json!({"dns_nameservers": ["10.0.0.8", "10.0.0.7"], "host_routes": routes}),
        );
        let links = json!([{"port_id": "rep0", "switch_id": "0a:00:00:00:00:01"}]);
        let port = agent.port(
            &network,
            json!({"dns_name": "web", "device_id": "server-1",
                "extra_dhcp_opts": [{"opt_name": "bootfile-name", "opt_value": "pxe.0"}]}),
        );
        cloud.update(
            "port",
            id(&port),
            json!({"binding:profile": {"local_link_information": links}}),
        );
        let (port_id, subnet_id) = (typed(port.clone()), typed(network.subnet_id.clone()));
        let cache = ResourceCache::new(&agent.host).with_subnets().with_port_details();
        let mut follower = Follower::feeding(cache, &agent.transport, &agent.host).await;
        follower.cache.watch_port(port_id);
        follower.until("the port", |cache| cache.is_complete(port_id)).await;

        let found = follower.cache.port(port_id).found().unwrap();
        assert_eq!((&*found.device_id, &*found.bindings[0].vnic_type), ("server-1", "normal"));
        let details = found.details.as_ref().unwrap();
        assert_eq!((&*details.project_id, &*details.dns_name), (cloud.project_id(), "web"));
        let [option] = &details.dhcp_options[..] else { panic!("{details:?}") };
        assert_eq!(
            (&*option.opt_name, &*option.opt_value, option.ip_version),
            ("bootfile-name", "pxe.0", 4)
        );
        assert_eq!(details.local_links[0].port_id.as_deref(), Some("rep0"));
        let blue = follower.cache.network(found.network_id).found().unwrap();
        assert_eq!((&*blue.dns_domain, blue.mtu), ("blue.test.", Some(1400)));
        let subnet = follower.cache.subnet(subnet_id).found().unwrap().clone();
        assert_eq!(
            format!("{} {:?} {:?}", subnet.cidr, subnet.gateway_ip, subnet.dns_nameservers),
            "10.0.0.0/24 Some(10.0.0.1) [10.0.0.8, 10.0.0.7]"
        );
        let [route] = subnet.host_routes[..] else { panic!("{subnet:?}") };
        assert_eq!(format!("{} {}", route.destination, route.nexthop), "10.9.0.0/16 10.0.0.9");
        let of_network = agent.plugin.bulk_pull(&Filter::NetworkSubnets(vec![blue.id])).await;
        assert_eq!(of_network.unwrap().items, [Resource::Subnet(subnet.into())]);

        let servers =
            |cache: &ResourceCache| cache.subnet(subnet_id).found().unwrap().dns_nameservers.len();
        cloud.update("subnet", &network.subnet_id, json!({"dns_nameservers": ["10.0.0.6"]}));
        follower.until("the name server", |cache| servers(cache) == 1).await;
        cloud.update("port", id(&port), json!({"dns_name": "db"}));
        let is_renamed = |cache: &ResourceCache| {
            cache.port(port_id).found().unwrap().details.as_ref().unwrap().dns_name == "db"
        };
        follower.until("the new name", is_renamed).await;

        // The push of this change is never read.
        cloud.update("subnet", &network.subnet_id, json!({"dns_nameservers": []}));
        let comparison = follower.cache.comparison(Depth::Whole);
        let summary = follower.plugin.compare(&comparison).await.unwrap();
        follower.cache.apply_comparison(&comparison, &summary);
        follower.until("the pulls", |_| true).await;
        assert_eq!(servers(&follower.cache), 0);
        assert!(
            follower.cache.take_missed().contains(&Subject::Object(ResourceId::Subnet(subnet_id)))
        );
    });
}
