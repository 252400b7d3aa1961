//! Networks that move between agents, have several, or are routed.

use neutron_lab::Vm;

use super::*;

fn unschedule(host: &Host, network: &Network) {
    let agent = host.wait_registered(Agent::Dhcp);
    host.cloud().request("DELETE", &format!("agents/{agent}/dhcp-networks/{}", network.id), None);
}

#[test]
fn agents_share_a_network_and_inherit_each_others_ports() {
    let cloud = Cloud::attach();
    let [one, two] = [(); 2].map(|()| unwired_host(&cloud, &options()));
    let network = served_network(&one, "10.0.0.0/24");
    let port = dhcp_ports(&cloud, &network)[0][..36].to_owned();
    let device = file(&one, &network.id, "interface");
    assert!(!file(&one, &network.id, "opts").contains("dns-server"));

    unschedule(&one, &network);
    wait_removed(&one, &network, &device);
    assert_eq!(dhcp_ports(&cloud, &network), [format!("{port} reserved_dhcp_port")]);
    two.serve_dhcp(&network);
    wait_dnsmasq(&two, &network.id);
    assert_eq!(file(&two, &network.id, "interface"), device);
    let claimed = cloud.get(&format!("ports/{port}"));
    assert_eq!(claimed["binding:host_id"], two.name());
    assert!(claimed["device_id"].as_str().unwrap().ends_with(&network.id));

    one.serve_dhcp(&network);
    wait_dnsmasq(&one, &network.id);
    let ports = cloud.get(&format!("ports?network_id={}", network.id));
    let address = |port: &Value| port["fixed_ips"][0]["ip_address"].as_str().unwrap().to_owned();
    let mut addresses: Vec<_> = ports.as_array().unwrap().iter().map(address).collect();
    addresses.sort();
    assert_eq!(addresses.len(), 2);

    let guest = one.port(&network, json!({}));
    for host in [&one, &two] {
        eventually("both agents to be announced as DNS servers", || {
            let options = file(host, &network.id, "opts");
            let Some((_, servers)) = options.split_once("option:dns-server,") else { return false };
            let mut servers: Vec<_> = servers.trim().split(',').collect();
            servers.sort_unstable();
            servers == addresses
        });
        eventually("the guest's entry", || file(host, &network.id, "host").contains(mac(&guest)));
    }
}

#[test]
fn each_local_segment_of_a_routed_network_has_its_own_server() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    start(&host, &options());
    let vlan = |physnet, tag: u32| json!({"network_type": "vlan", "physical_network": cloud.physnet(physnet), "segmentation_id": tag});
    let body = cloud.create(
        "network",
        json!({"provider:network_type": "vlan", "provider:physical_network": cloud.physnet(1),
            "provider:segmentation_id": 110, "mtu": 1400}),
    );
    let network = Network { id: id(&body).to_owned(), subnet_id: String::new(), body };
    let near = cloud.get(&format!("segments?network_id={}", network.id))[0].take();
    let add_segment = |mut fields: Value| {
        fields["network_id"] = network.id.clone().into();
        cloud.create("segment", fields)
    };
    let (other, far) = (add_segment(vlan(2, 120)), add_segment(json!({"network_type": "vxlan"})));
    let add_subnet = |cidr, segment: &Value| {
        cloud.subnet(&network.id, cidr, json!({"enable_dhcp": true, "segment_id": id(segment)}))
    };
    let subnets = [("10.0.1.0/24", &near), ("10.0.2.0/24", &other), ("10.0.3.0/24", &far)]
        .map(|(cidr, segment)| add_subnet(cidr, segment));

    host.serve_dhcp(&network);
    let servers = [110, 120].map(|tag| format!("{tag}/{}", network.id));
    for (server, own) in servers.iter().zip(&subnets) {
        let process = wait_dnsmasq(&host, server);
        let is_served = |subnet| subnet == own || subnet == &subnets[2];
        assert!(subnets.iter().all(|subnet| process.contains(id(subnet)) == is_served(subnet)));
    }
    let relayed = json!({"network_id": network.id, "fixed_ips": [{"ip_address": "10.0.3.50"}]});
    crate::wait_ready(&host, &servers[0], &cloud.create("port", relayed));
    let ports = dhcp_ports(&cloud, &network);
    let mut suffixes: Vec<_> = ports.iter().filter_map(|port| port.rsplit('-').next()).collect();
    suffixes.sort_unstable();
    assert_eq!(suffixes, ["110", "120"]);

    let vm = Vm::new(&host, host.port(&network, at("10.0.1.50")));
    cloud.boot([&vm]);
    let server_address = vm.lease()["serverid"].clone();

    // The server cannot add an address to a segment's port.
    let macs = || {
        let ports =
            cloud.get(&format!("ports?network_id={}&device_owner=network:dhcp", network.id));
        let macs = ports.as_array().unwrap().iter().map(|port| crate::mac(port).to_owned());
        std::collections::BTreeSet::from_iter(macs)
    };
    let before = macs();
    let second = add_subnet("10.0.4.0/24", &near);
    eventually("the segment's second subnet", || {
        dnsmasq(&host, &servers[0]).is_some_and(|process| process.contains(id(&second)))
    });
    assert_eq!((&vm.lease()["serverid"], macs()), (&server_address, before));

    // Nor can it give the port an address in a full subnet, which must cost the others nothing.
    let full = cloud.subnet(&network.id, "10.0.5.0/30", json!({"segment_id": id(&near)}));
    let squatter = host.port(&network, at("10.0.5.2"));
    cloud.update("subnet", id(&full), json!({"enable_dhcp": true}));
    host.wait_log(AGENT, "IpAddressGenerationFailure");
    eventually("the port to be restored", || {
        host.log(AGENT).matches("replaced the DHCP port").count() >= 2
    });
    assert_eq!(vm.lease()["serverid"], server_address);
    cloud.delete("port", id(&squatter));
    eventually("the third subnet", || {
        dnsmasq(&host, &servers[0]).is_some_and(|process| process.contains(id(&full)))
    });

    let device = file(&host, &servers[1], "interface");
    unschedule(&host, &network);
    wait_removed(&host, &network, &device);
    eventually("both ports' release", || dhcp_ports(&cloud, &network).is_empty());
}
