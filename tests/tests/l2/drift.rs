//! What others do to the switch is put right; what is not ours is left alone.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use neutron_lab::wire::{BROADCAST, contains, ethernet, tagged};
use neutron_lab::{
    Cloud, Datapath, Guest, Host, PATIENCE, Signal, eventually, is_learned, stretched, throughout,
    within,
};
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
    // Damage to a port that has not been seen whole since its repair is mended without a word.
    eventually("the pass to end", || {
        host.log(AGENT).rsplit_once("repaired").is_some_and(|(_, since)| since.contains(": added "))
    });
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
        repairs(host, &damage, || scene.wait_flows_for(stretched(PROMPTLY), &flows));
    }
    assert_eq!(learned_flows(host), learned);

    let vif = scene.vm.ovs_port();
    for change in [format!("set Port {vif} tag=999"), format!("clear Port {vif} tag")] {
        let damage = format!("ovs-vsctl {change}");
        repairs(host, &damage, || within(stretched(PROMPTLY), "the tag", || scene.tags() == tags));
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
            repairs(host, &damage, || within(stretched(PROMPTLY), name, || options() == wanted));
        }
    }
    scene.wait_forwarding();
    assert!(!scene.intruder.reaches(&scene.vm));

    let flows = scene.settled_flows();
    assert!(flows.iter().any(|flow| flow.contains("table=150")));
    throughout(Duration::from_secs(2), "no more repairs", || host.all_flows() == flows);
}

/// A switch that snoops does its own forwarding, where no port is filtered by flows.
fn switching_by_itself() -> neutron_lab::Ini {
    firewall("noop").set("ovs", "igmp_snooping_enable", true)
}

/// The switch frees a trunk's set of VLANs while it still floods by it. What the allocator writes
/// there names some of the lowest VLANs, which is where the noise is.
#[test]
fn a_port_that_leaves_the_dead_vlan_hears_no_other_network() {
    const NOISE: &[u8] = b"another network's broadcast";
    const SOURCE: &str = "02:00:00:00:00:01";
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&switching_by_itself());
    let network = cloud.network("local", CIDR);
    let [vm, neighbour] = [(); 2].map(|()| host.boot_vm(&network, json!({})));
    let (vif, tag) = (vm.ovs_port(), host.tag(vm.ovs_port()));

    // Each frame has a new source, so that the datapath has nothing cached for it.
    let [source, witness] = ["source", "witness"].map(|name| Guest::new(&host, name, SOURCE));
    host.vsctl("add-port br-int source -- add-port br-int witness tag=2");
    let (source, witness, victim) = (source.wire(), witness.wire(), vm.wire());
    let is_noise = |frame: &[u8]| contains(frame, NOISE);
    let (running, stopped) = mpsc::channel::<()>();
    thread::spawn(move || {
        let mut pause = Duration::from_millis(1);
        while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let start = Instant::now();
            for vlan in (2..24).filter(|&vlan| Some(vlan) != tag) {
                let mut frame = ethernet(SOURCE, BROADCAST, 0x88b5, NOISE);
                fastrand::fill(&mut frame[8..12]);
                source.send(&tagged(&frame, vlan));
            }
            // On an emulated processor, the upcalls would leave no time for anything else.
            if Datapath::current() == Datapath::Kernel {
                pause = pause.max(4 * start.elapsed()).min(Duration::from_millis(250));
            }
        }
    });
    assert!(witness.receive(PATIENCE, is_noise).is_some());
    for _ in 0..10 {
        host.vsctl(&format!("set Port {vif} tag=4095 vlan_mode=trunk trunks=4095"));
        eventually("the tag", || host.tag(vif) == tag);
    }
    drop(running);
    eventually("traffic on its own network", || neighbour.reaches(&vm));
    assert_eq!(victim.receive(Duration::ZERO, is_noise), None);

    // As an agent that was killed at the wrong moment leaves it.
    host.stop(AGENT, Signal::SIGKILL);
    host.ofctl(&format!("mod-port br-int {vif} no-forward"));
    eventually("silence", || !neighbour.reaches(&vm));
    host.start_again(AGENT);
    eventually("traffic again", || neighbour.reaches(&vm));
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
    let knows = |vm: &neutron_lab::Vm| {
        host.flows("br-int", "table=63").iter().any(|it| it.contains(vm.mac()))
    };
    assert!(knows(&staying.1) && knows(&leaving.1));

    leaving.0.unplug();
    cloud.wait_status(leaving.0.id(), "DOWN");
    let _heir = host.boot_vm(&cloud.network("vxlan", CIDR), json!({}));
    eventually("the old network's traces to go", || traces(&leaving.1) == (false, false));
    assert_eq!(traces(&staying.1), in_use);
    assert!(staying.2.is_alive());
    eventually("its addresses to be forgotten", || !knows(&leaving.1));
    assert!(knows(&staying.1));
}

#[test]
fn a_vlan_that_was_freed_while_no_agent_ran_passes_no_address_on() {
    let cloud = Cloud::attach();
    let [host, peer] = cloud.ovs_hosts(&switching_by_itself());
    let [leaving, staying] = ["10.0.1.0/24", "10.0.2.0/24"].map(|cidr| {
        let network = cloud.network("vxlan", cidr);
        let [near, far] = [&host, &peer].map(|host| host.boot_vm(&network, json!({})));
        eventually("traffic", || far.reaches(&near));
        (near, far)
    });
    let knows = |vm: &neutron_lab::Vm| host.appctl("fdb/show br-int").contains(vm.mac());
    let heir = host.vm(&cloud.network("vxlan", CIDR), json!({}));
    let tag = host.tag(leaving.0.ovs_port());
    host.stop(crate::AGENT, neutron_lab::Signal::SIGKILL);
    leaving.0.unplug();
    assert_eq!([&leaving.1, &staying.1].map(knows), [true, true]);

    host.start_again(crate::AGENT);
    cloud.boot([&heir]);
    assert_eq!(host.tag(heir.ovs_port()), tag);
    assert_eq!([&leaving.1, &staying.1].map(knows), [false, true]);
}
