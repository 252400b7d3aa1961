//! A host's own services beside a distributed router, which upstream's L3 agent builds.

use neutron_lab::dhcp::{ACK, Client4, REQUEST, mac};
use neutron_lab::{Agent, Cloud, Ini, MetadataService, Network, PATIENCE, Vm, eventually, id};
use serde_json::json;

use crate::local_ip::{associate, create, serve, wait_answer};
use crate::metadata::{URL, assert_is, with_metadata};
use crate::{AGENT, CIDR};

const GATEWAY: &str = "10.0.0.1";

#[track_caller]
fn assert_resolves(guest: &Vm, server: &str) {
    let command = format!("busybox nslookup -type=a web.cloud.test {server} | grep -F 10.0.0.5");
    eventually(&format!("an answer from {server}"), || guest.succeeds(&command));
}

fn every_service_works_beside_a_router(firewall: &str) {
    let cloud = Cloud::attach();
    let options = with_metadata(firewall)
        .set("agent", "extensions", "dhcp,dns_forwarder,metadata_path,local_ip")
        .set("agent", "enable_distributed_routing", true);
    let [host] = &cloud.ovs_hosts(&options);
    let l3 = Ini::new()
        .set("DEFAULT", "agent_mode", "dvr")
        .set("DEFAULT", "ovs_use_veth", true)
        .set("DEFAULT", "enable_metadata_proxy", false);
    host.start_agent(Agent::UpstreamL3, &l3);
    MetadataService::on(host);

    let dhcp = || json!({"enable_dhcp": true});
    let [near, far] =
        [CIDR, "10.2.0.0/24"].map(|cidr| cloud.network_with("vxlan", cidr, json!({}), dhcp()));
    let second = cloud.subnet(&near.id, "10.0.1.0/24", dhcp());
    let slaac = json!({"enable_dhcp": true, "ipv6_address_mode": "slaac", "ipv6_ra_mode": "slaac"});
    let slaac = cloud.subnet(&near.id, "2001:db8:1::/64", slaac);
    let router = cloud.create("router", json!({"distributed": true}));
    for subnet in [&near.subnet_id, id(&second), id(&slaac), &far.subnet_id] {
        let path = format!("routers/{}/add_router_interface", id(&router));
        cloud.request("PUT", &path, Some(json!({"subnet_id": subnet})));
    }
    let guest = |network: &Network, n, address: &str, name: &str| {
        let fields = json!({
            "mac_address": mac(n), "fixed_ips": [{"ip_address": address}],
            "device_id": name, "dns_name": name,
        });
        Vm::new(host, host.port(network, fields))
    };
    let client = &guest(&near, 5, "10.0.0.5", "web");
    let server = &guest(&near, 6, "10.0.1.6", "cache");
    let owner = &guest(&far, 7, "10.2.0.7", "origin");
    cloud.boot([client, server, owner]);
    for vm in [client, server, owner] {
        assert_eq!(vm.configure_by_dhcp()["ip"], vm.ip().to_string());
    }
    [server, owner].into_iter().for_each(serve);
    wait_answer(client, owner.ip(), owner);

    // The renewal is sent to the router's address, and the agent answers it.
    let renewal =
        Client4::new(client, 5).send(REQUEST, Some(("10.0.0.5", GATEWAY, 1)), &[], PATIENCE);
    assert_eq!(renewal.map(|reply| reply.kind), Some(ACK));

    // The default route is the router's, and the agent's advertisement does not take it away.
    client.sh("echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad");
    client.sh("cd /proc/sys/net/ipv6/conf/eth0; echo 1 > disable_ipv6; echo 0 > disable_ipv6");
    assert_resolves(client, "fd00::254");
    assert_eq!(client.sh("ip -6 route show default").lines().count(), 1);

    // The lease puts the address on the link. A guest that ignores that sends to its router.
    for next_hop in ["0.0.0.0", GATEWAY] {
        client.sh(&format!("ip route replace 169.254.169.254 via {next_hop} dev eth0"));
        assert_resolves(client, "169.254.169.254");
        assert_is(client, "web", URL);
    }

    // The local IP's real owner is behind the router.
    let local_ip = create(&cloud, json!({"local_port_id": owner.id()}));
    let association = associate(&cloud, &local_ip, server);
    wait_answer(client, owner.ip(), server);
    wait_answer(server, owner.ip(), owner);
    // Without its lease's route to the client's subnet, the server replies by way of the router.
    server.sh(&format!("ip route delete {CIDR}"));
    wait_answer(client, owner.ip(), server);
    wait_answer(client, server.ip(), server);
    cloud.request("DELETE", &association, None);
    wait_answer(client, owner.ip(), owner);
    assert!(!host.log(AGENT).contains("goes without"), "{}", host.log(AGENT));
}

#[test]
fn under_the_openflow_firewall() {
    every_service_works_beside_a_router("openvswitch");
}

#[test]
#[ignore = "upstream's L3 agent is slow to build a router"]
fn under_the_hybrid_firewall() {
    every_service_works_beside_a_router("iptables_hybrid");
}
