//! What others do to the switch is put right; what is not ours is left alone.

use std::time::Duration;

use neutron_lab::{Cloud, Host, eventually, is_learned, throughout, within};
use serde_json::json;

use crate::scene::Scene;
use crate::{AGENT, CIDR, STALE_FLOW, firewall, tunnel_ports};

const PROMPTLY: Duration = Duration::from_secs(2);

fn learned_flows(host: &Host) -> Vec<String> {
    host.flows("br-tun", "table=20").into_iter().filter(|flow| is_learned(flow)).collect()
}

/// Does some damage, and waits for `mended` and for a new line about it in the log.
#[track_caller]
fn repairs(host: &Host, damage: &str, mended: impl FnOnce()) {
    let reports = || host.log(AGENT).matches("repaired").count();
    let before = reports();
    println!("{damage}");
    host.sh(damage);
    mended();
    eventually(&format!("a log line after `{damage}`"), || reports() > before);
}

with_each_firewall!(drift_is_repaired_and_logged);
fn drift_is_repaired_and_logged(driver: &str) {
    let scene = Scene::new(driver);
    let host = &scene.host;
    scene.proxy.cut();
    host.ofctl("add-flow br-int table=150,actions=drop");
    let (flows, tags, learned) = (scene.settled_flows(), scene.tags(), learned_flows(host));
    assert!(!learned.is_empty());

    for change in [
        "del-flows br-int table=60",
        "mod-flows br-int table=0,actions=drop",
        &format!("add-flow br-int {STALE_FLOW}"),
        "del-flows br-tun table=22",
        "del-flows br-phys1",
    ] {
        let damage = format!("ovs-ofctl -O OpenFlow14 {change}");
        repairs(host, &damage, || scene.wait_flows_for(PROMPTLY, &flows));
    }
    assert_eq!(learned_flows(host), learned);

    let vif = scene.vm.ovs_port();
    for change in [format!("set Port {vif} tag=999"), format!("clear Port {vif} tag")] {
        let damage = format!("ovs-vsctl {change}");
        repairs(host, &damage, || within(PROMPTLY, "the tag", || scene.tags() == tags));
    }
    scene.wait_forwarding();

    let tunnel = &tunnel_ports(host)[0];
    for (name, option) in
        [("patch-tun", "peer"), ("phy-br-phys1", "peer"), (tunnel.as_str(), "df_default")]
    {
        let options = || host.vsctl(&format!("--if-exists get Interface {name} type options"));
        let wanted = options();
        for change in
            [format!("set Interface {name} options:{option}=false"), format!("del-port {name}")]
        {
            let damage = format!("ovs-vsctl {change}");
            repairs(host, &damage, || within(PROMPTLY, name, || options() == wanted));
        }
    }
    scene.wait_forwarding();
    assert!(!scene.intruder.reaches(&scene.vm));

    let flows = scene.settled_flows();
    assert!(flows.iter().any(|flow| flow.contains("table=150")));
    throughout(Duration::from_secs(2), "no more repairs", || host.all_flows() == flows);
}

with_each_firewall!(a_reclaimed_vlan_leaves_nothing_to_inherit);
fn a_reclaimed_vlan_leaves_nothing_to_inherit(driver: &str) {
    let cloud = Cloud::attach();
    let [host, peer] = cloud.ovs_hosts(&firewall(driver));
    let [staying, leaving] = ["10.0.1.0/24", "10.0.2.0/24"].map(|cidr| {
        let network = cloud.network("vxlan", cidr);
        let [near, far] = [&host, &peer].map(|host| host.vm(&network, json!({})));
        cloud.boot([&near, &far]);
        eventually("traffic both ways", || far.reaches(&near) && near.reaches(&far));
        let connection = far.probe(&near).tcp().expect("a connection");
        (near, far, connection)
    });
    let traces = |vm: &neutron_lab::Vm| {
        let connections = match driver {
            "iptables_hybrid" => host.sh("conntrack -L"),
            _ => host.appctl("dpctl/dump-conntrack"),
        };
        let tracked = connections.split([' ', ',']).any(|word| word == format!("dst={}", vm.ip()));
        (learned_flows(&host).iter().any(|flow| flow.contains(vm.mac())), tracked)
    };
    let in_use = (true, driver != "noop");
    eventually("traces of traffic", || {
        traces(&leaving.1) == in_use && traces(&staying.1) == in_use
    });

    leaving.0.unplug();
    cloud.wait_status(leaving.0.id(), "DOWN");
    let _heir = host.boot_vm(&cloud.network("vxlan", CIDR), json!({}));
    eventually("the old network's traces to go", || traces(&leaving.1) == (false, false));
    assert_eq!(traces(&staying.1), in_use);
    assert!(staying.2.is_alive());
}
