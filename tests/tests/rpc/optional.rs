//! What the shared server has turned off. One private server shows it all, as each takes 20 s.

use agent_rpc::notify::{self, Interest, Notification};
use agent_rpc::plugin::Filter;
use agent_rpc::resources::{
    LocalIp, LocalIpAssociation, Log, LogEvent, Push, Resource, ResourceId, ResourceType,
};
use agent_rpc::{PluginClient, Subscription};
use neutron_lab::{Cloud, Ini, Signal, binary, eventually, id};
use serde_json::json;

use crate::support::*;

#[test]
fn the_optional_parts_of_a_server() {
    let server = Ini::new().set("oslo_messaging_notifications", "driver", "messagingv2").set(
        "DEFAULT",
        "service_plugins",
        "router,qos,trunk,segments,log,local_ip",
    );
    let cloud = Cloud::private(&Ini::new(), &server);
    the_listener_example_prints_each_event_once(&cloud);
    run_in(cloud.controller().netns(), async || {
        let transport = connect(&cloud.transport_url());
        let plugin = PluginClient::new(&transport, "host0", "test");
        let types = [ResourceType::Log, ResourceType::LocalIpAssociation];
        let interest = Interest::new("host0").resources(plugin.versions(), types);
        let mut events = established(notify::subscribe(&transport, interest)).await;
        logs_are_pushed_and_pulled(&cloud, &plugin, &mut events).await;
        local_ips_are_pushed_and_pulled(&cloud, &plugin, &mut events).await;
        assert!(plugin.versions().known().keys().eq(&types));
    });
}

fn the_listener_example_prints_each_event_once(cloud: &Cloud) {
    let (node, url) = (cloud.controller(), cloud.transport_url());
    let listen = |url: &str| format!("{} {url} example", binary("examples/listen").display());
    let refused = node.output(&listen(&url.replace(":guest@", ":hunter2@")));
    let said = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && said.contains("ACCESS_REFUSED"), "{said}");
    assert!(!said.contains("hunter2"), "{said}");

    node.start("listen", &listen(&url));
    node.wait_log("listen", "listening as example");
    let network = cloud.create("network", json!({"name": "blue"}));
    let about = format!(r#"id="{}" name="blue""#, id(&network));
    let line = node.wait_log("listen", &format!("info network.create.end {about}"));
    assert!(line.contains("request=req-"), "{line}");
    eventually("the acknowledgement", || {
        node.rabbitmqctl("list_queues name messages").lines().any(|line| line == "example\t0")
    });

    // The pool's queue keeps what is sent while the listener is away.
    node.stop("listen", Signal::SIGTERM);
    cloud.delete("network", id(&network));
    node.start_again("listen");
    node.wait_log("listen", &format!("info network.delete.end {about}"));
    assert!(!node.log("listen").contains("network.create.end"));
}

async fn push(events: &mut Subscription<Notification>) -> Push {
    match message(events).await {
        Notification::Pushes(mut pushes) if pushes.len() == 1 => pushes.remove(0),
        other => panic!("{other:?}"),
    }
}

async fn pull(plugin: &PluginClient, filter: Filter) -> Vec<Resource> {
    let listing = plugin.bulk_pull(&filter).await.unwrap();
    assert_eq!(listing.malformed, []);
    listing.items
}

async fn logs_are_pushed_and_pulled(
    cloud: &Cloud,
    plugin: &PluginClient,
    events: &mut Subscription<Notification>,
) {
    let group = cloud.create("security_group", json!({}));
    let fields = json!({"log": {"project_id": cloud.project_id(), "event": "DROP",
        "resource_type": "security_group", "resource_id": id(&group)}});
    let created = cloud.request("POST", "log/logs", Some(fields));
    let path = format!("log/logs/{}", id(&created));
    let mut log = Log::new(typed(created), cloud.project_id());
    (log.resource_id, log.event) = (Some(typed(group)), LogEvent::Drop);
    assert_eq!(push(events).await, Push::Updated(Resource::Log(log.clone().into())));

    cloud.request("PUT", &path, Some(json!({"log": {"enabled": false}})));
    log.enabled = false;
    assert_eq!(push(events).await, Push::Updated(Resource::Log(log.clone().into())));
    assert_eq!(pull(plugin, Filter::AllLogs).await, [Resource::Log(log.clone().into())]);

    cloud.request("DELETE", &path, None);
    assert_eq!(push(events).await, Push::Deleted(ResourceId::Log(log.id)));
}

async fn local_ips_are_pushed_and_pulled(
    cloud: &Cloud,
    plugin: &PluginClient,
    events: &mut Subscription<Notification>,
) {
    let network = cloud.network("vxlan", "10.0.0.0/24");
    let port = cloud.create(
        "port",
        json!({"network_id": network.id, "fixed_ips": [{"ip_address": "10.0.0.5"}]}),
    );
    let fields = json!({"local_ip": {"project_id": cloud.project_id(), "network_id": network.id,
        "local_ip_address": "10.0.0.53"}});
    let local_ip = cloud.request("POST", "local-ips", Some(fields));
    let path = format!("local-ips/{}/port_associations", id(&local_ip));
    let fields = json!({"port_association": {"fixed_port_id": id(&port)}});
    // Neutron 29 stores and pushes the association, and then fails to write its reply as JSON.
    if let Err(error) = cloud.try_request("POST", &path, Some(fields)) {
        assert!(error.starts_with("500 "), "{error}");
    }

    let owner = typed(local_ip["local_port_id"].clone());
    let address = LocalIp::new(typed(local_ip), [10, 0, 0, 53].into(), typed(network.id), owner);
    let (address_id, port_id) = (address.id, typed(port));
    let association = LocalIpAssociation::new(address, port_id, [10, 0, 0, 5].into());
    let expected = [Resource::LocalIpAssociation(association.into())];
    assert_eq!(push(events).await, Push::Updated(expected[0].clone()));
    assert_eq!(pull(plugin, Filter::AllLocalIpAssociations).await, expected);
    assert_eq!(pull(plugin, Filter::LocalIpAssociations(vec![port_id])).await, expected);
    assert_eq!(pull(plugin, Filter::LocalIpAssociations(vec![owner])).await, []);

    cloud.request("DELETE", &format!("{path}/{port_id}"), None);
    let deleted = ResourceId::LocalIpAssociation(address_id, port_id);
    assert_eq!(push(events).await, Push::Deleted(deleted));
}
