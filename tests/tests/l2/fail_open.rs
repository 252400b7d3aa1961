//! The switch's hidden fail-open flow, which would take every packet past the firewall.

use neutron_lab::{Agent, Cloud, Host, Ini, Signal, eventually};
use serde_json::json;

use crate::scene::Scene;
use crate::{AGENT, CIDR, firewall};

const BRIDGES: [&str; 3] = ["br-int", "br-tun", "br-phys1"];

fn never_probed() -> Ini {
    Ini::new().set("ovs", "of_inactivity_probe", 0)
}

fn is_open(host: &Host, bridge: &str) -> bool {
    host.appctl(&format!("bridge/dump-flows {bridge}")).contains("priority=15790320")
}

/// Does to a bridge what an agent does that writes its fail mode and its controller together.
fn open(host: &Host, bridge: &str) {
    host.vsctl(&format!("del-controller {bridge} -- del-fail-mode {bridge}"));
    host.vsctl(&format!(
        "set Bridge {bridge} fail_mode=secure controller=@c \
         -- --id=@c create Controller target='\"tcp:127.0.0.1:6633\"' inactivity_probe=0"
    ));
    assert!(is_open(host, bridge));
}

fn repairs(host: &Host) -> usize {
    let log = host.log(AGENT);
    log.lines()
        .filter(|line| line.contains("repaired bridge") && line.contains("fail-open"))
        .count()
}

#[test]
fn standalone_bridges_never_fail_open() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    ["br-int", "br-tun"].iter().for_each(|bridge| host.add_bridge(bridge));
    host.start_agent(Agent::Ovs, &firewall("openvswitch").with(&never_probed()));
    host.wait_registered(Agent::Ovs);
    let network = cloud.network("local", CIDR);
    let [a, b] = [(); 2].map(|()| host.vm(&network, json!({})));
    let outsider =
        host.vm(&network, json!({"port_security_enabled": false, "security_groups": []}));
    cloud.boot([&a, &b, &outsider]);

    eventually("allowed traffic", || a.reaches(&b) && b.reaches(&outsider));
    assert!(!outsider.reaches(&b));
    for bridge in BRIDGES {
        assert!(!is_open(&host, bridge), "{bridge}");
        // The seal of the saved state adds a millisecond.
        let probe = host.vsctl(&format!("get Controller {bridge} inactivity_probe"));
        assert!(["0", "1"].contains(&probe.as_str()), "{probe}");
    }
    assert_eq!(repairs(&host), 0);
}

#[test]
fn a_bridge_that_is_found_open_is_repaired_once() {
    let scene = Scene::build("openvswitch", Agent::Ovs, &never_probed());
    let host = &scene.host;
    host.stop(AGENT, Signal::SIGKILL);
    for bridge in BRIDGES {
        let flows = host.write("flows", host.flows(bridge, "").join("\n"));
        open(host, bridge);
        host.ofctl(&format!("add-flows {bridge} {}", flows.display()));
    }
    eventually("the leak", || scene.intruder.reaches(&scene.vm));

    // The repair does not wait for the server.
    scene.proxy.cut();
    host.start_again(AGENT);
    eventually("the repairs", || repairs(host) == BRIDGES.len());
    scene.wait_forwarding();
    assert!(!scene.intruder.reaches(&scene.vm));
    assert!(BRIDGES.iter().all(|bridge| !is_open(host, bridge)));

    let traffic = scene.traffic();
    host.stop(AGENT, Signal::SIGKILL);
    scene.proxy.restore();
    host.start_again(AGENT);
    host.wait_log(AGENT, "the first sync is complete");
    traffic.assert_undisturbed();
    assert_eq!(repairs(host), 0);

    host.signal(AGENT, Signal::SIGSTOP);
    open(host, "br-int");
    host.signal(AGENT, Signal::SIGCONT);
    eventually("a repair by the running agent", || repairs(host) == 1);
    scene.wait_forwarding();
    assert!(!scene.intruder.reaches(&scene.vm));
}
