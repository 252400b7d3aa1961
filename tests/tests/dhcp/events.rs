//! Each kind of event, as the real server sends it.

use neutron_lab::{Direction, Vm};

use super::*;

#[test]
fn guests_get_what_their_ports_say_and_a_reused_address_changes_hands() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let proxy = host.broker_proxy();
    start(&host, &options().through(&proxy));
    let network = served_network(&host, "10.0.0.0/24");
    let boot = |ip| {
        let vm = Vm::new(&host, host.port(&network, at(ip)));
        cloud.boot([&vm]);
        assert_eq!(vm.lease()["ip"], ip);
        vm
    };

    let first = boot("10.0.0.50");
    let process = wait_dnsmasq(&host, &network.id);
    let rules = host.sh(&format!("ip netns exec qdhcp-{} iptables -t mangle -S", network.id));
    assert!(rules.contains("10.0.0.2-10.0.0.254"), "the server's pool tells guests from relays");
    let moved = cloud.update("port", first.id(), at("10.0.0.51"));
    wait_ready(&host, &network.id, &moved);
    eventually("the new address", || first.lease()["ip"] == "10.0.0.51");

    cloud.delete("port", first.id());
    let second = boot("10.0.0.51");

    proxy.tamper(Direction::In, "port_delete_end", "port_delete_enX");
    cloud.delete("port", second.id());
    let third = boot("10.0.0.51");
    assert!(proxy.transcript(Direction::In).contains(&format!(r#"port_id\": \"{}"#, second.id())));
    assert!(!file(&host, &network.id, "host").contains(second.mac()));

    assert_eq!(dnsmasq(&host, &network.id), Some(process), "port events need no restart");
    assert_eq!(proxy.requests(Direction::Out, "get_active_networks_info").len(), 1);

    let option = json!([{"opt_name": "bootfile-name", "opt_value": "boot.ipxe"}]);
    cloud.update("port", third.id(), json!({"extra_dhcp_opts": option}));
    eventually("the option", || third.lease().values().any(|value| value == "boot.ipxe"));
}

#[test]
fn subnet_and_network_changes_reload_or_restart_as_they_need() {
    let cloud = Cloud::attach();
    // The agent leaves a busy server this long to delete a subnet after taking our address in it.
    let host = unwired_host(&cloud, &options().set("DEFAULT", "resync_interval", 30));
    let network = served_network(&host, "10.0.0.0/24");
    let first = wait_dnsmasq(&host, &network.id);
    let ports = dhcp_ports(&cloud, &network);
    let wait_arguments = |what, holds: &dyn Fn(&str) -> bool| {
        eventually(what, || dnsmasq(&host, &network.id).is_some_and(|process| holds(&process)));
    };

    cloud.update("network", &network.id, json!({"name": "renamed"}));
    cloud.update("subnet", &network.subnet_id, json!({"dns_nameservers": ["10.0.0.53"]}));
    eventually("the new DNS server", || file(&host, &network.id, "opts").contains("10.0.0.53"));
    assert_eq!(dnsmasq(&host, &network.id), Some(first));

    cloud.update("network", &network.id, json!({"mtu": 1300}));
    wait_arguments("the new MTU", &|process| process.contains("option:mtu,1300"));

    let stateless = json!({"enable_dhcp": true, "ipv6_address_mode": "dhcpv6-stateless"});
    for (cidr, fields) in
        [("10.0.1.0/24", json!({"enable_dhcp": true})), ("fd00:1::/64", stateless)]
    {
        let subnet = cloud.subnet(&network.id, cidr, fields);
        wait_arguments("the new range", &|process| process.contains(id(&subnet)));
        cloud.delete("subnet", id(&subnet));
        wait_arguments("the range to go", &|process| !process.contains(id(&subnet)));
    }
    assert_eq!(dhcp_ports(&cloud, &network), ports, "one port serves throughout");
}

#[test]
fn every_way_to_end_service_leaves_nothing_and_can_be_undone() {
    let cloud = Cloud::attach();
    let host = unwired_host(&cloud, &options().set("DEFAULT", "force_metadata", true));
    let network = served_network(&host, "10.0.0.0/24");
    let agent = host.wait_registered(Agent::Dhcp);

    for (kind, id, field) in [
        ("subnet", &network.subnet_id, "enable_dhcp"),
        ("network", &network.id, "admin_state_up"),
        ("agent", &agent, "admin_state_up"),
    ] {
        let device = file(&host, &network.id, "interface");
        cloud.update(kind, id, json!({field: false}));
        wait_removed(&host, &network, &device);
        eventually("the port's release", || dhcp_ports(&cloud, &network).is_empty());
        cloud.update(kind, id, json!({field: true}));
        wait_dnsmasq(&host, &network.id);
    }

    let old = file(&host, &network.id, "interface");
    cloud.delete("port", &dhcp_ports(&cloud, &network)[0][..36]);
    let device = eventually("a new DHCP port", || {
        let device = file(&host, &network.id, "interface");
        (device != old && host.ports("br-int") == [device.clone()]).then_some(device)
    });

    cloud.delete("network", &network.id);
    wait_removed(&host, &network, &device);
}

#[test]
fn heartbeats_carry_upstreams_fields_and_the_load() {
    let cloud = Cloud::attach();
    let options = options().set("AGENT", "availability_zone", "east");
    let host = unwired_host(&cloud, &options.set("DEFAULT", "dhcp_lease_duration", -1));
    let network = served_network(&host, "10.0.0.0/24");
    host.port(&network, json!({}));

    let expected = json!({
        "dhcp_driver": "neutron.agent.linux.dhcp.Dnsmasq", "dhcp_lease_duration": -1,
        "log_agent_heartbeats": false, "networks": 1, "subnets": 1, "ports": 2,
    });
    eventually("the load to be reported", || {
        let reported = host.agent_row(Agent::Dhcp, "configurations").unwrap();
        serde_json::from_str::<Value>(&reported).unwrap() == expected
    });
    let row = host.agent_row(Agent::Dhcp, "agent_type, topic, availability_zone, `load`");
    assert_eq!(row.unwrap(), "DHCP agent\tdhcp_agent\teast\t1");
}
