//! `ports`, `networks`, `flows` and `/metrics`, against what the host really has.

use neutron_lab::{Agent, Cloud, Ini, Signal, eventually, id, is_learned};
use serde_json::{Value, json};

use crate::{Tool, dhcp_network, firewall, mentions, row};

/// No sample may name a port or a network, and each must be a name and a number.
#[track_caller]
fn check_exposition(tool: &Tool, ids: &[&str]) {
    let (code, body) = tool.get("/metrics");
    assert!(code == 200 && body.ends_with("# EOF\n") && !body.contains(",}"), "{body}");
    assert!(ids.iter().all(|id| !body.contains(&id[..8])), "{body}");
    for sample in body.lines().filter(|line| !line.starts_with('#')) {
        assert!(sample.split_once(' ').unwrap().1.parse::<f64>().is_ok(), "{sample}");
    }
}

#[test]
fn the_ovs_agent_tells_of_its_ports_networks_and_flows() {
    let cloud = Cloud::attach();
    let (host, far) = (cloud.host(), cloud.host());
    let [tool, _] = [&host, &far].map(|it| Tool::ready(it, Agent::Ovs, &firewall("openvswitch")));
    let (network, other) =
        (cloud.network("vxlan", "10.0.0.0/24"), cloud.network("vlan", "10.1.0.0/24"));
    let [vm, apart, remote] = [(&host, &network), (&host, &other), (&far, &network)]
        .map(|(host, network)| host.vm(network, json!({})));
    let stranger = host.stranger();
    stranger.plug();
    cloud.boot([&vm, &apart, &remote]);

    let (ports, vlan) = (tool.json("ports")["ports"].take(), host.tag(vm.ovs_port()));
    let expected = json!({
        "id": vm.id(), "interface": vm.ovs_port(), "network": network.id, "local_vlan": vlan,
        "state": "up", "reason": null, "mac": vm.port()["mac_address"], "addresses": [vm.ip()],
        "address_pairs": [], "port_security": true, "security_groups": vm.port()["security_groups"],
        "device_owner": vm.port()["device_owner"], "device_id": vm.port()["device_id"],
    });
    assert_eq!(row(&ports, vm.id()), expected);
    eventually("the stranger to be dead", || {
        row(&tool.json("ports")["ports"], stranger.id())["state"] == "dead"
    });
    assert!(tool.text("ports").contains("Neutron has no such port"));
    let (mac, group) = (&vm.port()["mac_address"], &vm.port()["security_groups"][0]);
    for (filter, only) in [
        (vm.ip().to_string(), vm.id()),
        (format!("--port {mac}"), vm.id()),
        (stranger.ovs_port().into(), stranger.id()),
        ("--state dead,failed".into(), stranger.id()),
        (format!("--network {} --owner compute --group {group}", &other.id[..8]), apart.id()),
    ] {
        let ports = tool.json(&format!("ports {filter}"))["ports"].take();
        assert_eq!(Vec::from_iter(ports.as_array().unwrap().iter().map(|it| &it["id"])), [only]);
    }
    assert_eq!(tool.json("ports --owner network:")["ports"], json!([]));
    assert_eq!(tool.run("ports 10.9.9.9").0, 1);

    let expected = json!({
        "id": network.id, "network_type": "vxlan", "physical_network": null,
        "segmentation_id": network.body["provider:segmentation_id"], "local_vlan": vlan,
        "ports": 1, "tunnel_peers": [far.local_ip()],
    });
    eventually("the peer", || row(&tool.json("networks")["networks"], &network.id) == expected);
    assert!(tool.text("networks").contains(&cloud.physnet(1)));

    let explain = |to: &str| {
        let question = format!("explain --from {} --to {to} --proto udp --port 53", &vm.id()[..8]);
        tool.text(&question);
        tool.run(&question)
    };
    eventually("the whole path to be seen", || explain(remote.id()).1["verdict"] == "allow");
    eventually("no router", || explain(apart.id()).1["stage"] == "network");
    assert_eq!(explain(stranger.id()).1["stage"], "port");
    let (code, answer) = explain("nonsense");
    assert!(code == 1 && mentions(&answer["error"], "nonsense"), "{answer}");

    let text = tool.text("flows");
    for bridge in ["br-int", "br-tun", "br-phys1"] {
        let lines = text.lines().filter(|line| line.contains(&format!("# {bridge}: ")));
        let file = host.write("flows", lines.map(|line| format!("{line}\n")).collect::<String>());
        // Exit code 2 means that it read both, and that they differ.
        let diff = host.ofctl(&format!("diff-flows {bridge} {} || [ $? = 2 ]", file.display()));
        // It parses `nw_frag` with a wider mask than a switch reports, so compare what it prints.
        let side = |sign| diff.lines().filter_map(move |line: &str| line.strip_prefix(sign));
        assert!(side('-').filter(|flow| !is_learned(flow)).eq(side('+')), "{diff}");
        let count = host.flows(bridge, "").into_iter().filter(|flow| !is_learned(flow));
        assert_eq!(tool.metric(&format!("flows{{bridge=\"{bridge}\"}}")), count.count() as f64);
    }
    let of_port = tool.text(&format!("flows --port {}", vm.ip()));
    assert!(of_port.contains(&format!("firewall, port {}", vm.id())));
    assert!(of_port.contains("security group") && !of_port.contains(apart.id()));
    let of_network = tool.json(&format!("flows --network {}", &other.id[..8]));
    assert!(
        [other.id.as_str(), apart.id(), "br-phys1"].iter().all(|text| mentions(&of_network, text))
    );
    assert!(![network.id.as_str(), vm.id()].iter().any(|text| mentions(&of_network, text)));

    for (sample, value) in [
        ("ports{state=\"up\"}", 2.0),
        ("ports{state=\"dead\"}", 1.0),
        ("networks{state=\"up\"}", 2.0),
        ("plug_to_wired_seconds_count", 2.0),
        ("repairs_total{kind=\"flows\"}", 0.0),
    ] {
        assert_eq!(tool.metric(sample), value, "{sample}");
    }
    assert!(
        tool.metric("pass_seconds_count") * tool.metric("rpc_seconds_sum{call=\"pull\"}") > 0.0
    );
    host.ofctl("del-flows br-int table=60");
    eventually("the repair to count", || tool.metric("repairs_total{kind=\"flows\"}") >= 1.0);
    check_exposition(&tool, &[vm.id(), &network.id]);
}

#[test]
fn the_dhcp_agent_tells_of_its_networks_and_is_ready_despite_one_that_fails() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    host.add_bridge("br-int");
    let options = Ini::new().set("DEFAULT", "force_metadata", true);
    let tool = Tool::ready(&host, Agent::Dhcp, &options);
    let (good, full) = (dhcp_network(&cloud, "10.0.0.0/24"), dhcp_network(&cloud, "10.1.0.0/30"));
    let hog = cloud.create("port", json!({"network_id": full.id}));
    host.serve_dhcp(&good);
    host.serve_dhcp(&full);
    let listed = |id: &str| row(&tool.json("networks")["networks"], id);
    eventually("the network to be served", || listed(&good.id)["state"] == "served");

    host.restart(Agent::Dhcp.name(), Signal::SIGTERM);
    tool.wait_ready();
    let pid = |program: &str| {
        let only = || host.sh(&format!("pgrep -x {program}")).parse::<u32>().ok();
        eventually(&format!("exactly one {program}"), only)
    };
    let expected = json!({
        "id": good.id, "state": "served", "namespace": format!("qdhcp-{}", good.id),
        "dnsmasq": [pid("dnsmasq")], "proxy": pid("haproxy"), "ports": 1, "last_error": null,
    });
    assert_eq!(listed(&good.id), expected);
    let (failing, cause) = (tool.run("status").1["failing"].take(), "IpAddressGenerationFailure");
    assert!(mentions(&failing, &full.id) && mentions(&failing, cause), "{failing}");
    assert!(!mentions(&failing, &good.id) && mentions(&listed(&full.id)["last_error"], cause));
    assert!(tool.text("status").contains(cause) && tool.text("networks").contains(cause));

    host.sh(&format!("kill -KILL {}", expected["dnsmasq"][0]));
    eventually("the restart to count", || tool.metric("child_restarts_total") == 1.0);
    assert_eq!(listed(&good.id)["dnsmasq"], json!([pid("dnsmasq")]));
    for sample in [
        "networks{state=\"served\"}",
        "networks{state=\"failing\"}",
        "rpc_seconds_count{call=\"sync\"}",
        "serve_seconds_count{work=\"inspect\"}",
    ] {
        assert!(tool.metric(sample) >= 1.0, "{sample}");
    }
    eventually("the queue to empty", || tool.metric("queue_depth{queue=\"networks\"}") == 0.0);
    check_exposition(&tool, &[&good.id, &full.id]);

    cloud.delete("port", id(&hog));
    eventually("the failure to clear", || listed(&full.id)["state"] == "served");
    assert_eq!(listed(&full.id)["last_error"], Value::Null);
    assert_eq!(tool.run("status").1["failing"], json!([]));
}
