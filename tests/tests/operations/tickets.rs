//! Staged faults, each as a tenant would report it, and what `explain` and `status` make of them.

use std::time::{Duration, Instant};

use neutron_lab::{Agent, Cloud, Direction, Ini, Proxy, Signal, eventually, id, stretched};
use serde_json::json;

use crate::site::{
    CLOSED, OPEN, attach, external_network, floating_ip, group, guest, router_on, start_l3_agent,
    udp,
};
use crate::{Tool, firewall, mentions};

fn filtering() -> Ini {
    firewall("openvswitch")
}

#[test]
fn the_far_ends_group_denies() {
    let cloud = Cloud::attach();
    let (near, far) = (cloud.host(), cloud.host());
    let proxy = near.broker_proxy();
    let here = Tool::ready(&near, Agent::Ovs, &filtering().through(&proxy));
    let there = Tool::ready(&far, Agent::Ovs, &filtering());
    let (network, groups) = (cloud.network("vxlan", "10.0.0.0/24"), [group(&cloud), group(&cloud)]);
    let a = guest(&near, &network, &groups[0]);
    let [b, c] = [(); 2].map(|()| guest(&far, &network, &groups[1]));
    cloud.boot([&a, &b, &c]);
    eventually("the open port to pass", || a.reaches(&b));
    assert!(!a.probe(&b).port(CLOSED).udp());

    for tool in [&here, &there] {
        let answer = tool.wait_verdict(&udp(a.id(), b.id(), CLOSED), "ingress");
        assert_eq!(answer["denied_by"], json!([{"port": b.id(), "security_groups": [groups[1]]}]));
        assert!(mentions(&answer["path"], "ingress IPv4 udp port 7000 from anywhere"), "{answer}");
        let answer = tool.wait_verdict(&udp(a.id(), b.id(), OPEN), "allow");
        assert_eq!(answer["rules"].as_array().unwrap().len(), 2);
        for port in [OPEN, CLOSED] {
            let trace = || tool.json(&udp(a.id(), b.id(), port))["traces"][0].take();
            eventually("the switch to agree", || trace()["agrees"] == true);
        }
    }
    here.text(&udp(a.ip(), b.tap(), CLOSED));
    // This host has neither end, and knows them by none of these names.
    here.wait_verdict(&udp(c.mac(), b.tap(), OPEN), "allow");
    here.wait_verdict(&udp(c.ip(), &b.id()[..8], CLOSED), "ingress");
    here.wait_verdict(
        &format!("explain --from {} --to {} --proto vrrp", a.tap(), b.ip()),
        "ingress",
    );

    // The agent does not know of this setting, but the switch does.
    let allowed = udp(a.id(), b.id(), OPEN);
    near.ofctl(&format!("mod-port br-int {} no-receive", a.ovs_port()));
    eventually("the switch to ignore the port", || !a.reaches(&b));
    eventually("its trace to disagree", || {
        mentions(&here.wait_verdict(&allowed, "unknown")["differences"], "would not send it out")
    });
    here.text(&allowed);
    near.ofctl(&format!("mod-port br-int {} receive", a.ovs_port()));
    here.wait_verdict(&allowed, "allow");

    for fault in [Proxy::stall, Proxy::cut] {
        fault(&proxy);
        let asked = Instant::now();
        assert_eq!(here.json(&allowed)["verdict"], "unknown");
        assert!(asked.elapsed() < stretched(Duration::from_secs(11)));
    }
    assert_eq!(here.json(&udp(b.ip(), a.id(), CLOSED))["stage"], "ingress");
    assert_eq!(here.json(&udp(b.ip(), a.id(), OPEN))["verdict"], "unknown");
}

#[test]
fn two_networks_are_on_separate_routers() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    start_l3_agent(&host, "legacy");
    let proxy = host.broker_proxy();
    let tool = Tool::ready(&host, Agent::Ovs, &filtering().through(&proxy));
    let networks = [0, 1, 2].map(|n| cloud.network("vxlan", &format!("10.{n}.0.0/24")));
    let running = router_on(&host, &[&networks[0], &networks[1]]);
    router_on(&host, &[&networks[2]]);
    let group = group(&cloud);
    let [a, b, apart] = networks.each_ref().map(|network| guest(&host, network, &group));
    cloud.boot([&a, &b, &apart]);
    eventually("the router to route", || a.reaches(&b));
    tool.wait_verdict(&udp(a.id(), b.id(), OPEN), "allow");

    for (from, to) in [(&a, &apart), (&apart, &a)] {
        assert!(!from.reaches(to));
        let answer = tool.wait_verdict(&udp(from.id(), to.id(), OPEN), "network");
        assert!(mentions(&answer["path"], "no router joins them"), "{answer:#}");
    }
    tool.text(&udp(a.id(), apart.ip(), OPEN));

    // The server would bind the new port, were it asked about the router now.
    host.signal_group(Agent::UpstreamL3.name(), Signal::SIGKILL);
    let port = cloud.create("port", json!({"network_id": networks[2].id}));
    attach(&cloud, &running, json!({"port_id": id(&port)}));
    // The dead agent's last calls may still be waiting at the server, and would bind it too.
    eventually("explain to leave the port unbound", || {
        cloud.update("port", id(&port), json!({"binding:host_id": ""}));
        proxy.forget();
        mentions(&tool.json(&udp(a.id(), b.id(), OPEN))["unseen"], "not all in place")
            && proxy.requests(Direction::Out, "sync_routers").is_empty()
            && cloud.get(&format!("ports/{}", id(&port)))["binding:host_id"] == ""
    });
}

#[test]
fn a_virtual_address_of_two_local_ports_is_denied() {
    const VIP: &str = "10.0.0.99";
    let cloud = Cloud::attach();
    let host = cloud.host();
    let tool = Tool::ready(&host, Agent::Ovs, &filtering());
    let (network, group) = (cloud.network("local", "10.0.0.0/24"), group(&cloud));
    cloud.create("port", json!({"network_id": network.id, "fixed_ips": [{"ip_address": VIP}]}));
    let holder =
        json!({"security_groups": [group], "allowed_address_pairs": [{"ip_address": VIP}]});
    let [master, backup] = [(); 2].map(|()| host.vm(&network, holder.clone()));
    let client = guest(&host, &network, &group);
    cloud.boot([&master, &backup, &client]);
    master.add_address(&format!("{VIP}/24"));

    let probe = client.probe(&master).destination(VIP.parse().unwrap());
    eventually("the open port to pass", || probe.udp());
    tool.wait_verdict(&udp(client.id(), VIP, OPEN), "allow");
    assert!(!probe.port(CLOSED).udp());
    let denied = tool.wait_verdict(&udp(client.id(), VIP, CLOSED), "ingress")["denied_by"].take();
    assert!(mentions(&denied, master.id()) && mentions(&denied, backup.id()), "{denied}");
}

#[test]
fn a_local_ip_leads_to_a_port_that_denies() {
    let cloud = Cloud::attach();
    let hosts = [cloud.host(), cloud.host()];
    let options = filtering().set("agent", "extensions", "local_ip");
    let tools = hosts.each_ref().map(|host| Tool::ready(host, Agent::Ovs, &options));
    let (network, group) = (cloud.network("local", "10.0.0.0/24"), group(&cloud));
    let [client, server] = [(); 2].map(|()| guest(&hosts[0], &network, &group));
    cloud.boot([&client, &server]);
    let fields = json!({"local_ip": {"project_id": cloud.project_id(), "network_id": network.id}});
    let local_ip = cloud.request("POST", "local_ips", Some(fields));
    let association = json!({"port_association": {"fixed_port_id": server.id()}});
    let path = format!("local_ips/{}/port_associations", id(&local_ip));
    cloud.request("POST", &path, Some(association));

    let address = local_ip["local_ip_address"].as_str().unwrap();
    let probe = client.probe(&server).translated(address.parse().unwrap());
    eventually("the local IP to answer", || probe.udp());
    assert!(!probe.port(CLOSED).udp());
    for tool in &tools {
        tool.wait_verdict(&udp(client.id(), address, OPEN), "allow");
        let answer = tool.wait_verdict(&udp(client.id(), address, CLOSED), "ingress");
        assert_eq!(answer["denied_by"][0]["port"], server.id());
    }
}

#[test]
fn a_floating_ips_bridge_loses_its_uplink() {
    let cloud = Cloud::attach();
    let (gateway, compute) = (cloud.host(), cloud.host());
    start_l3_agent(&gateway, "legacy");
    let tools = [&gateway, &compute].map(|host| Tool::ready(host, Agent::Ovs, &filtering()));
    let (network, external) =
        (cloud.network("vxlan", "10.0.0.0/24"), external_network(&cloud, "198.51.100.0/24"));
    let fields = json!({"external_gateway_info": {"network_id": external.id}});
    cloud.update("router", &router_on(&gateway, &[&network]), fields);
    let vm = guest(&compute, &network, &group(&cloud));
    cloud.boot([&vm]);
    let floating = floating_ip(&cloud, &external, &vm);
    let outsider = cloud.outsider(2);
    outsider.add_address("198.51.100.1/24");
    let (probe, question) =
        (outsider.probe(&vm).translated(floating), udp(outsider.ip(), floating, OPEN));
    eventually("the floating IP to work", || probe.udp());
    tools.iter().for_each(|tool| drop(tool.wait_verdict(&question, "allow")));
    tools[1].wait_verdict(&udp(outsider.ip(), floating, CLOSED), "ingress");
    tools[1].text(&question);

    // No network uses the other host's bridge.
    [&gateway, &compute].iter().for_each(|host| drop(host.vsctl("del-port phys2")));
    assert!(tools[0].wait_failing("uplinks").contains("uplink phys2 is gone from br-phys2"));
    assert_eq!(tools[0].metric("uplink_lost{bridge=\"br-phys2\"}"), 1.0);
    assert!(!probe.udp());
    for tool in &tools {
        assert!(mentions(&tool.wait_verdict(&question, "network")["path"], "phys2 is gone"));
    }
    tools[0].text("status");
    tools[1].text(&question);
    tools[1].wait_ready();

    // The next agent misses it too, until the operator says that the removal was meant.
    gateway.replace_agent(Signal::SIGKILL, Agent::Ovs, &filtering());
    let advice = tools[0].wait_failing("uplinks");
    gateway.sh(advice.split('`').nth(1).expect(&advice));
    tools[0].wait_ready();

    gateway.vsctl("add-port br-phys2 phys2");
    tools[0].wait_ready();
    eventually("the floating IP to work again", || probe.udp());
    let cable = gateway.name().replace("host", "phys2-");
    cloud.fabric().sh(&format!("ip link set {cable} down"));
    assert!(tools[0].wait_failing("uplinks").contains("no carrier"));
    cloud.fabric().sh(&format!("ip link del {cable}"));
    eventually("the device to be missed", || tools[0].wait_failing("uplinks").contains("phys2"));
}

#[test]
fn the_underlays_interface_is_down() {
    let cloud = Cloud::attach();
    let (one, two) = (cloud.host(), cloud.host());
    let tools = [&one, &two].map(|host| Tool::ready(host, Agent::Ovs, &filtering()));
    let (network, group) = (cloud.network("vxlan", "10.0.0.0/24"), group(&cloud));
    let [a, b] = [&one, &two].map(|host| guest(host, &network, &group));
    cloud.boot([&a, &b]);
    eventually("the tunnel to work", || a.reaches(&b));

    let (question, address) =
        (udp(a.id(), b.id(), OPEN), format!("{}/16 dev br-underlay", one.local_ip()));
    for (fault, repair, cause) in [
        ("link set underlay down".into(), "link set underlay up".into(), "uplink underlay of"),
        (
            "link set br-underlay down".into(),
            "link set br-underlay up".into(),
            "br-underlay, which",
        ),
        (format!("address del {address}"), format!("address add {address}"), "no interface has"),
    ] {
        one.sh(&format!("ip {fault}"));
        assert!(tools[0].wait_failing("underlay").contains(cause));
        assert_eq!(tools[0].metric("underlay_lost"), 1.0);
        for tool in &tools {
            eventually(cause, || mentions(&tool.wait_verdict(&question, "network")["path"], cause));
        }
        one.sh(&format!("ip {repair}"));
        tools[0].wait_ready();
    }
    assert_eq!(tools[0].metric("underlay_lost"), 0.0);
    eventually("the tunnel to work again", || a.reaches(&b));
    tools[1].wait_verdict(&question, "allow");
}

#[test]
fn the_underlays_mtu_is_too_small() {
    let cloud = Cloud::attach();
    let (one, two) = (cloud.host(), cloud.host());
    let [tool, _] = [&one, &two].map(|host| Tool::ready(host, Agent::Ovs, &Ini::new()));
    let [large, small] = [1400, 1300]
        .map(|mtu| cloud.network_with("vxlan", "10.0.0.0/24", json!({"mtu": mtu}), json!({})));
    let [a, b, c] = [(&one, &large), (&two, &large), (&one, &small)]
        .map(|(host, network)| host.vm(network, json!({})));
    cloud.boot([&a, &b, &c]);
    let fills_the_mtu = || a.succeeds(&format!("ping -n -c1 -w1 -Mdo -s1372 {}", b.ip()));
    eventually("large packets to pass", fills_the_mtu);
    assert_eq!(tool.json("status")["failing"], json!([]));

    one.sh("ip link set underlay mtu 1420");
    let named = || tool.json("status")["failing"].as_array().unwrap().clone();
    let failing =
        eventually("the network to be named", || Some(named()).filter(|it| !it.is_empty()));
    assert_eq!((failing.len(), &failing[0]["what"]), (1, &json!(format!("network {}", large.id))));
    assert!(mentions(&failing[0]["cause"], "30 bytes too large for underlay"), "{failing:?}");
    assert_eq!(
        ["oversized_networks", "mtu_shortfall_bytes"].map(|it| tool.metric(it)),
        [1.0, 30.0]
    );
    eventually("small packets to pass", || a.pings(b.ip()));
    assert!(!fills_the_mtu());
    tool.text("status");

    one.sh("ip link set underlay mtu 1450");
    eventually("the network to fit", || named().is_empty() && fills_the_mtu());
}
