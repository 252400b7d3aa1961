//! Failures are logged with their cause, disturb nothing else, and heal unaided.

use neutron_lab::{Direction, Signal, Switch};

use super::*;

#[test]
fn a_failed_network_is_retried_alone() {
    let cloud = Cloud::attach();
    let host = bare_host(&cloud);
    let proxy = host.broker_proxy();
    start(&host, &options().through(&proxy));
    let good = served_network(&host, "10.0.0.0/24");
    let process = wait_dnsmasq(&host, &good.id);

    // The server has no address for one network's port, and the host no room for another's files.
    let full = dhcp_network(&cloud, "10.0.1.0/30");
    let squatter = cloud.create("port", json!({"network_id": full.id}));
    let blocked = dhcp_network(&cloud, "10.0.2.0/24");
    let obstacle = host.state_path().join("dhcp").join(&blocked.id);
    fs::write(&obstacle, "").unwrap();
    proxy.forget();
    host.serve_dhcp(&full);
    host.serve_dhcp(&blocked);
    let waiting = host.port(&blocked, json!({}));

    for (network, cause) in [(&full, "IpAddressGenerationFailure"), (&blocked, "cannot serve it")] {
        eventually("a second attempt, with its cause", || {
            let log = host.log(AGENT);
            log.lines().filter(|line| line.contains(&network.id) && line.contains(cause)).count()
                > 1
        });
    }
    wait_ready(&host, &good.id, &host.port(&good, json!({})));
    assert!(is_blocked(&cloud, &waiting));

    cloud.delete("port", id(&squatter));
    fs::remove_file(obstacle).unwrap();
    wait_dnsmasq(&host, &full.id);
    wait_ready(&host, &blocked.id, &waiting);

    assert_eq!(dnsmasq(&host, &good.id), Some(process));
    assert_eq!(proxy.requests(Direction::Out, "get_active_networks_info"), [Value::Null; 0]);
    let fetches = proxy.requests(Direction::Out, "get_network_info");
    assert!(!fetches.is_empty() && fetches.iter().all(|args| args["network_id"] != *good.id));
}

/// A creation that timed out can still take effect after it has been repeated.
#[test]
fn of_two_dhcp_ports_one_is_released_and_no_longer_announced() {
    let cloud = Cloud::attach();
    let host = unwired_host(&cloud, &options());
    let network = served_network(&host, "10.0.0.0/24");
    let [first] = dhcp_ports(&cloud, &network).try_into().unwrap();
    let device_id = first.split_once(' ').unwrap().1;
    host.port(&network, json!({"device_owner": "network:dhcp", "device_id": device_id}));

    let kept = eventually("one port to be left", || {
        let [kept] = dhcp_ports(&cloud, &network).try_into().ok()?;
        Some(kept.strip_suffix(device_id)?.trim().to_owned())
    });
    eventually("it to be the only one in service", || {
        host.ports("br-int") == [format!("tap{}", &kept[..11])]
            && !file(&host, &network.id, "opts").contains("dns-server")
    });
    wait_ready(&host, &network.id, &host.port(&network, json!({})));
}

#[test]
fn a_dhcp_port_that_a_dying_server_left_unbound_gets_bound() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    start(&host, &options());
    let network = served_network(&host, "10.0.0.0/24");
    let [port] = dhcp_ports(&cloud, &network).try_into().unwrap();
    let (port, _) = port.split_once(' ').unwrap();
    cloud.wait_status(port, "ACTIVE");

    host.stop(AGENT, Signal::SIGKILL);
    cloud.sql(&format!(
        "update ml2_port_bindings set vif_type = 'unbound' where port_id = '{port}';
         delete from ml2_port_binding_levels where port_id = '{port}'"
    ));
    let vif_type = format!("select vif_type from ml2_port_bindings where port_id = '{port}'");
    assert_eq!(cloud.sql(&vif_type), "unbound");
    host.start_again(AGENT);
    eventually("the port to be bound", || cloud.sql(&vif_type) == "ovs");
    host.boot_vm(&network, json!({})).lease();
}

#[test]
fn a_start_without_broker_server_or_switch_waits_and_disturbs_nothing() {
    let cloud = Cloud::attach();
    let host = bare_host(&cloud);
    let proxy = host.broker_proxy();
    let options = options().through(&proxy).set("ovs", "ovsdb_timeout", 3);
    start(&host, &options);
    let network = served_network(&host, "10.0.0.0/24");
    let process = wait_dnsmasq(&host, &network.id);
    let agent = host.wait_registered(Agent::Dhcp);
    host.stop(AGENT, Signal::SIGTERM);
    let new = dhcp_network(&cloud, "10.0.1.0/24");
    let schedule = Some(json!({"network_id": new.id}));
    cloud.request("POST", &format!("agents/{agent}/dhcp-networks"), schedule);

    proxy.cut();
    host.stop(Switch::OVSDB, Signal::SIGTERM);
    let attempts = proxy.connections();
    host.start_again(AGENT);
    eventually("the agent to keep trying", || proxy.connections() > attempts + 1);
    for missing in [proxy.address(), Switch::DB_ADDRESS].map(|address| address.to_string()) {
        eventually(&format!("a warning about {missing}"), || {
            host.log(AGENT).lines().any(|line| line.contains("WARNING") && line.contains(&missing))
        });
    }

    // The server answers the sync with an error, which is not an empty list.
    host.signal(AGENT, Signal::SIGSTOP);
    proxy.restore();
    proxy.tamper(Direction::Out, "get_active_networks_info", "get_active_networks_infX");
    host.signal(AGENT, Signal::SIGCONT);
    eventually("two failed syncs", || {
        host.log(AGENT).matches("cannot fetch this host's networks").count() > 1
    });
    let heartbeat = || host.agent_row(Agent::Dhcp, "heartbeat_timestamp");
    let last = heartbeat();
    eventually("a heartbeat before any sync has ended", || heartbeat() != last);
    assert_eq!(dnsmasq(&host, &network.id).as_ref(), Some(&process));

    proxy.restore();
    host.wait_log(AGENT, &format!("network {}: cannot serve it", new.id));
    host.start_again(Switch::OVSDB);
    wait_dnsmasq(&host, &new.id);
    assert_eq!(dnsmasq(&host, &network.id), Some(process));

    // As in a container, dnsmasq dies with the agent. It is back though no sync ever ends.
    host.stop(AGENT, Signal::SIGKILL);
    remove_saved_state(&host);
    host.sh(&format!("kill -9 {}", file(&host, &network.id, "pid")));
    eventually("dnsmasq to die", || dnsmasq(&host, &network.id).is_none());
    proxy.tamper(Direction::Out, "get_active_networks_info", "get_active_networks_infX");
    host.start_again(AGENT);
    wait_dnsmasq(&host, &network.id);
    assert!(!host.log(AGENT).contains("the server lists"));
}

#[test]
fn a_subnet_that_awaits_its_prefix_holds_up_no_port() {
    let cloud = Cloud::attach();
    let host = unwired_host(&cloud, &options());
    let network = dhcp_network(&cloud, "10.0.0.0/24");
    let subnet = json!({"network_id": network.id, "ip_version": 6, "ipv6_ra_mode": "dhcpv6-stateless",
        "ipv6_address_mode": "dhcpv6-stateless", "subnetpool_id": "prefix_delegation"});
    let subnet = cloud.create("subnet", subnet);
    // The server gives that address only to a DHCP port that joins the subnet later.
    cloud.sql(&format!("update subnets set enable_dhcp = 0 where id = '{}'", id(&subnet)));
    host.serve_dhcp(&network);
    wait_dnsmasq(&host, &network.id);
    cloud.update("subnet", id(&subnet), json!({"enable_dhcp": true}));
    let query = format!("select ip_address from ipallocations where subnet_id = '{}'", id(&subnet));
    eventually("the DHCP port to get `::1`", || cloud.sql(&query) == "::1");
    eventually("the subnet to be served", || {
        dnsmasq(&host, &network.id).is_some_and(|process| process.contains(id(&subnet)))
    });
    wait_ready(&host, &network.id, &host.port(&network, at("10.0.0.50")));
    assert!(!host.log(AGENT).contains("cannot serve"));
}

#[test]
fn a_subnet_that_cannot_be_served_holds_up_only_its_own_ports() {
    let cloud = Cloud::attach();
    let host = unwired_host(&cloud, &options());
    let network = served_network(&host, "10.0.0.0/24");
    let namespace = host.in_netns(&format!("qdhcp-{}", network.id));
    let disable_ipv6 =
        |flag| namespace.sh(&format!("sysctl net.ipv6.conf.all.disable_ipv6={flag}"));
    disable_ipv6(1);
    cloud.subnet(&network.id, "fd00::/64", json!({"enable_dhcp": true}));
    host.wait_log(AGENT, "cannot serve all of it");

    let [six, four] = ["fd00::50", "10.0.0.50"].map(|ip| host.port(&network, at(ip)));
    wait_ready(&host, &network.id, &four);
    assert!(is_blocked(&cloud, &six));
    disable_ipv6(0);
    wait_ready(&host, &network.id, &six);
}
