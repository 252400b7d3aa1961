//! Notifications that are lost without a sign, and an agent that cannot work.

use std::time::Duration;

use neutron_lab::{Agent, Cloud, Direction, Ini, Proxy, Vm, eventually, id, throughout};
use serde_json::json;

use crate::{Tool, dhcp_network, firewall, mentions};

const MISSED: &str = "missed_changes_total";

fn eager(proxy: &Proxy) -> Ini {
    firewall("openvswitch").through(proxy).set("agent", "comparison_interval", 2)
}

/// Waits until a whole comparison that began after this call has been worked through.
fn wait_compared(tool: &Tool) {
    let start = std::time::Instant::now();
    eventually("a comparison", || {
        let (elapsed, (_, body)) = (start.elapsed().as_secs(), tool.get("/readyz"));
        let age = body.strip_prefix("ready\nin step: ").and_then(|it| it.strip_suffix(" s ago\n"));
        age.is_some_and(|age| age.parse::<u64>().unwrap() < elapsed)
    });
}

#[test]
fn the_ovs_agent_finds_every_kind_of_change_that_it_was_not_told_of() {
    let cloud = Cloud::attach();
    let (host, [peer]) = (cloud.host(), cloud.ovs_hosts(&firewall("openvswitch")));
    let proxy = host.broker_proxy();
    let tool = Tool::ready(&host, Agent::Ovs, &eager(&proxy).set("agent", "extensions", "qos"));
    let network = cloud.network("vxlan", "10.0.0.0/24");
    let [group, friends] = ["server", "friends"]
        .map(|name| id(&cloud.create("security_group", json!({"name": name}))).to_owned());
    let addresses = cloud.create("address_group", json!({"addresses": ["10.0.0.0/24"]}));
    let policy = cloud.create("policy", json!({"name": "any"}));
    let allow = |port: u16, remote: &str, name: &str| {
        let rule = json!({"security_group_id": group, "direction": "ingress", "protocol": "udp",
            "port_range_min": port, "port_range_max": port, remote: name});
        cloud.create("security_group_rule", rule)
    };
    let rule = allow(1, "remote_ip_prefix", "0.0.0.0/0");
    allow(2, "remote_group_id", &friends);
    allow(3, "remote_address_group_id", id(&addresses));
    allow(4, "remote_ip_prefix", "0.0.0.0/0");
    let server =
        host.vm(&network, json!({"security_groups": [group], "qos_policy_id": id(&policy)}));
    let pair = json!([{"ip_address": "10.9.9.9/24"}]);
    let [client, doomed] = [&peer, &host].map(|host| {
        host.vm(&network, json!({"security_groups": [friends], "allowed_address_pairs": pair}))
    });
    cloud.boot([&server, &client, &doomed]);
    let open = |from: &Vm| [1, 2, 3, 4].map(|port| from.probe(&server).port(port).udp());
    eventually("every rule to apply", || [&client, &doomed].map(open) == [[true; 4]; 2]);

    wait_compared(&tool);
    proxy.forget();
    wait_compared(&tool);
    let pulls = proxy.requests(Direction::Out, "bulk_pull");
    assert!(pulls.iter().all(|pull| mentions(pull, "fields")), "nothing differs: {pulls:?}");
    assert_eq!(
        (tool.metric(MISSED), host.log("ovs-agent").contains("cannot compare")),
        (0.0, false)
    );

    proxy.tamper(Direction::In, r#"\"push\""#, r#"\"lost\""#);
    let found = |what: &str| host.wait_log("ovs-agent", &format!("a missed change to {what}"));
    // The first finding has everything pulled again, so the others are made after that.
    cloud.delete("security_group_rule", id(&rule));
    found(&format!("security group {group}"));
    wait_compared(&tool);
    cloud.update("port", client.id(), json!({"security_groups": [group]}));
    let path = format!("address-groups/{}/remove_addresses", id(&addresses));
    cloud.request("PUT", &path, Some(json!({"addresses": ["10.0.0.0/24"]})));
    cloud.delete("port", doomed.id());
    cloud.update("network", &network.id, json!({"mtu": 1300}));
    let path = format!("qos/policies/{}/dscp_marking_rules", id(&policy));
    cloud.request("POST", &path, Some(json!({"dscp_marking_rule": {"dscp_mark": 26}})));
    for what in [
        format!("the members of security group {friends}"),
        format!("address group {}", id(&addresses)),
        format!("port {}", doomed.id()),
        format!("network {}", network.id),
        format!("QoS policy {}", id(&policy)),
    ] {
        found(&what);
    }
    eventually("every change to apply", || {
        [&client, &doomed].map(open) == [[false, false, false, true], [false; 4]]
    });
    assert!(tool.metric(MISSED) >= 6.0);

    proxy.tamper(Direction::In, "_fdb_entries", "_fdb_is_lost");
    let newcomer = peer.boot_vm(&network, json!({}));
    found(&format!("the way to port {}", newcomer.id()));
    proxy.restore();
    let arp = format!("table=21,arp,arp_tpa={}", newcomer.ip());
    eventually("the port to be known", || !host.flows("br-tun", &arp).is_empty());

    // A dump that was still to come would remove the port without a word.
    wait_compared(&tool);
    proxy.tamper(Direction::In, "remove_fdb_entries", "remove_fdb_is_lost");
    cloud.delete("port", newcomer.id());
    found(&format!("network {}: {} has gone", network.id, newcomer.mac()));
    eventually("the port to be forgotten", || host.flows("br-tun", &arp).is_empty());
    assert!(!host.flows("br-tun", &format!("table=21,arp,arp_tpa={}", client.ip())).is_empty());
}

#[test]
fn a_full_mesh_gains_a_host_whose_announcement_was_lost() {
    let cloud = Cloud::attach();
    let mesh = Ini::new().set("agent", "l2_population", false).set("agent", "arp_responder", false);
    let host = cloud.host();
    let proxy = host.broker_proxy();
    Tool::ready(&host, Agent::Ovs, &eager(&proxy).with(&mesh));
    let network = cloud.network("vxlan", "10.0.0.0/24");
    let near = host.boot_vm(&network, json!({}));
    proxy.tamper(Direction::In, "tunnel_update", "tunnel_upXXXX");
    let [peer] = cloud.ovs_hosts(&mesh);
    let far = peer.boot_vm(&network, json!({}));
    eventually("traffic between the hosts", || near.reaches(&far));
}

#[test]
fn the_dhcp_agent_finds_the_ports_that_it_was_not_told_of() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let proxy = host.broker_proxy();
    let tool = Tool::ready(&host, Agent::Dhcp, &eager(&proxy));
    let network = dhcp_network(&cloud, "10.0.0.0/24");
    host.serve_dhcp(&network);
    let doomed = host.boot_vm(&network, json!({}));
    doomed.lease();
    wait_compared(&tool);
    let dnsmasq = host.sh("pgrep -x dnsmasq");
    wait_compared(&tool);
    assert_eq!(tool.metric(MISSED), 0.0);

    proxy.tamper(Direction::In, "_end", "_XXX");
    let vm = Vm::new(&host, host.port(&network, json!({})));
    cloud.boot([&vm]);
    assert_eq!(vm.lease()["ip"], vm.ip().to_string());
    cloud.delete("port", doomed.id());
    let hosts = host.state_path().join("dhcp").join(&network.id).join("host");
    eventually("the deleted port to go", || {
        !std::fs::read_to_string(&hosts).unwrap().contains(doomed.mac())
    });
    eventually("the loss to be counted", || tool.metric(MISSED) > 0.0);
    assert_eq!(host.sh("pgrep -x dnsmasq"), dnsmasq);
}

#[test]
fn an_agent_that_cannot_subscribe_stops_its_heartbeats_until_it_can() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let proxy = host.broker_proxy();
    // A host's queue is then bound to an exchange that does not exist, while calls still work.
    for topic in ["dhcp_agent.", "q-agent-notifier-tunnel-update."] {
        let queue = format!("{topic}{}", host.name());
        let bind = |exchange| format!("{queue}\x07{exchange}");
        proxy.tamper(Direction::Out, &bind("neutron"), &bind("nowhere"));
    }
    let options = Ini::new().through(&proxy);
    let tools = [Agent::Ovs, Agent::Dhcp].map(|agent| Tool::new(&host, agent, &options));
    tools.iter().for_each(Tool::start);
    let beats = || tools.each_ref().map(|tool| host.agent_row(tool.agent, "heartbeat_timestamp"));
    for tool in &tools {
        host.wait_registered(tool.agent);
        host.wait_log(tool.agent.name(), "heartbeats stop");
        assert!(mentions(&tool.run("status").1["checks"]["server"], "held back"));
    }
    let last = beats();
    throughout(Duration::from_secs(5), "no heartbeat", || beats() == last);
    proxy.restore();
    tools.iter().for_each(Tool::wait_ready);
    eventually("heartbeats", || beats().iter().zip(&last).all(|(now, before)| now > before));
}
