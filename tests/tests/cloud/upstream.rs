//! Beside upstream's agents.

use neutron_lab::{Agent, Cloud, Host, Ini, Signal, eventually, id};
use serde_json::{Value, json};

use crate::{CIDR, full_mesh};

fn works_beside_an_upstream_host(options: &Ini, kinds: &[&str]) {
    let cloud = Cloud::attach();
    let theirs = cloud.host();
    theirs.start_agent(Agent::UpstreamOvs, options);
    let [ours] = cloud.ovs_hosts(options);
    theirs.wait_registered(Agent::UpstreamOvs);
    for kind in kinds {
        let network = cloud.network(kind, CIDR);
        let [a, b] = [&ours, &theirs].map(|host| host.vm(&network, json!({})));
        cloud.boot([&a, &b]);
        eventually(&format!("a ping over {kind}"), || a.pings(b.ip()));
        eventually(&format!("broadcasts over {kind}"), || a.floods_to(&b) && b.floods_to(&a));
    }
}

#[test]
fn guests_reach_an_upstream_host_under_l2population() {
    works_beside_an_upstream_host(&Ini::new(), &["vxlan", "vlan"]);
}

#[test]
fn guests_reach_an_upstream_host_over_a_full_mesh() {
    works_beside_an_upstream_host(&full_mesh(), &["gre", "geneve"]);
}

#[test]
fn an_upstream_router_routes_between_our_networks() {
    let cloud = Cloud::attach();
    let options = Ini::new().set("securitygroup", "firewall_driver", "openvswitch");
    let [one, two] = cloud.ovs_hosts(&options);
    one.start_agent(Agent::UpstreamL3, &Ini::new().set("DEFAULT", "enable_metadata_proxy", false));
    let router = cloud.create("router", json!({}));
    let [a, b] = [(&one, "vlan", 1), (&two, "vxlan", 2)].map(|(host, kind, number)| {
        let network = cloud.network(kind, &format!("10.0.{number}.0/24"));
        let path = format!("routers/{}/add_router_interface", id(&router));
        cloud.request("PUT", &path, Some(json!({"subnet_id": network.subnet_id})));
        let vm = host.boot_vm(&network, json!({}));
        vm.sh(&format!("ip route add default via 10.0.{number}.1"));
        vm
    });
    let path = format!("agents/{}/l3-routers", one.wait_registered(Agent::UpstreamL3));
    // Adding an interface may have scheduled the router already.
    let scheduled = cloud.try_request("POST", &path, Some(json!({"router_id": id(&router)})));
    assert!(
        scheduled.is_ok() || cloud.get(&path).to_string().contains(id(&router)),
        "{scheduled:?}"
    );
    eventually("pings through the router", || a.pings(b.ip()) && b.pings(a.ip()));
}

/// The agent's record, which is then deleted so that the next agent starts afresh.
fn take_record(host: &Host, agent: Agent) -> Value {
    let path = format!("agents/{}", host.wait_registered(agent));
    // The record may be the last agent's, brought back by a late report, and then comes this one's
    // first report, which is unlike the rest.
    for _ in 0..2 {
        let last = host.agent_row(agent, "heartbeat_timestamp");
        eventually("another heartbeat", || host.agent_row(agent, "heartbeat_timestamp") != last);
    }
    host.stop(agent.name(), Signal::SIGKILL);
    let mut record = host.cloud().get(&path);
    for varying in ["id", "created_at", "started_at", "heartbeat_timestamp"] {
        record[varying].take();
    }
    // A last report may be on its way, and would bring the record back.
    eventually("the record to stay deleted", || {
        host.cloud().sql(&format!("delete from agents where host = '{}'", host.name()));
        let back = || host.agent_row(agent, "id");
        neutron_lab::poll(std::time::Duration::from_millis(500), back).is_none()
    });
    record
}

#[test]
fn heartbeats_say_what_upstreams_do() {
    let host = Cloud::attach().host();
    let options = Ini::new()
        .set("agent", "report_interval", 1)
        .set("securitygroup", "firewall_driver", "iptables_hybrid")
        .set("ovs", "vhostuser_socket_dir", "/run/vhost")
        .set("ovs", "resource_provider_bandwidths", "br-phys1:1000:2000,br-phys2::5")
        .set("ovs", "resource_provider_hypervisors", "br-phys1:big")
        .set("ovs", "resource_provider_packet_processing_without_direction", ":300");
    let record = |agent| {
        host.start_agent(agent, &options);
        take_record(&host, agent)
    };
    let (ours, theirs) = (record(Agent::Ovs), record(Agent::UpstreamOvs));
    let said = &ours["configurations"];
    assert_eq!(said["tunneling_ip"], host.local_ip().to_string());
    assert_eq!(said["vhostuser_socket_dir"], "/run/vhost");
    assert_eq!(said["resource_provider_bandwidths"]["br-phys1"]["ingress"], 2000);
    assert_eq!(ours, theirs);
    assert_eq!(record(Agent::Dhcp), record(Agent::UpstreamDhcp));
}
