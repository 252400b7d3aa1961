//! Restarting or replacing the agent, and restarting the switch, under traffic.

use std::sync::{Mutex, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use neutron_lab::{Agent, Direction, Ini, Signal, Switch, eventually, is_learned, throughout};
use serde_json::json;

use crate::scene::{Scene, provoke_upstream_sweep};
use crate::{AGENT, STALE_FLOW, has_stale_flow};

with_each_firewall!(an_agent_restart_changes_nothing);
/// Launchpad bug 1383674.
fn an_agent_restart_changes_nothing(driver: &str) {
    let scene = Scene::new(driver);
    let (tags, _) = (scene.tags(), scene.settled_flows());
    let (traffic, watch) = (scene.traffic(), scene.host.watch_flows());
    let restart = |signal| {
        scene.host.stop(AGENT, signal);
        scene.proxy.forget();
        scene.host.start_again(AGENT);
    };
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        restart(signal);
        scene.wait_synced();
    }
    // These land at every stage of starting up.
    for (round, milliseconds) in [0, 5, 10, 20, 40, 80, 160, 320, 640].into_iter().enumerate() {
        sleep(Duration::from_millis(milliseconds));
        restart(if round % 2 == 0 { Signal::SIGKILL } else { Signal::SIGTERM });
    }
    scene.wait_synced();

    traffic.assert_undisturbed();
    assert_eq!(watch.changes(), [""; 0]);
    assert_eq!(scene.tags(), tags);
}

with_each_firewall!(a_restart_catches_up_and_only_then_sweeps);
fn a_restart_catches_up_and_only_then_sweeps(driver: &str) {
    let scene = Scene::new(driver);
    let host = &scene.host;
    let [arriving, leaving] = [(); 2].map(|()| host.vm(&scene.network, json!({})));
    scene.cloud.boot([&leaving]);
    host.wait_saved();

    // The agent dies while it wires one port, loses its saved state, and misses the loss of another.
    arriving.plug_isolated();
    host.stop(AGENT, Signal::SIGKILL);
    std::fs::remove_file(host.state_file()).unwrap();
    scene.cloud.delete("port", leaving.id());
    let bridges = ["br-int", "br-tun", "br-phys1"];
    for bridge in bridges {
        host.ofctl(&format!("add-flow {bridge} {STALE_FLOW}"));
    }
    let traffic = scene.traffic();
    scene.proxy.tamper(Direction::Out, "bulk_pull", "bulk_pool");
    scene.proxy.forget();
    host.start_again(AGENT);
    eventually("a pull to fail", || scene.proxy.requests(Direction::Out, "bulk_pull").len() > 1);
    throughout(Duration::from_secs(2), "old flows to stay", || {
        bridges.iter().all(|bridge| has_stale_flow(host, bridge))
    });

    scene.proxy.restore();
    eventually("stale flows to go", || !bridges.iter().any(|bridge| has_stale_flow(host, bridge)));
    scene.cloud.wait_status(arriving.id(), "ACTIVE");
    eventually("the new port to work", || arriving.reaches(&scene.far));
    eventually("the deleted port to die", || !leaving.floods_to(&scene.vm));
    traffic.assert_undisturbed();
}

with_each_firewall!(upstreams_agent_can_be_replaced_and_brought_back);
fn upstreams_agent_can_be_replaced_and_brought_back(driver: &str) {
    // Upstream's agent takes a core to start, and several at once starve the switches.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let scene = Scene::build(driver, Agent::UpstreamOvs, &Ini::new());
    let (host, tags) = (&scene.host, scene.tags());
    let cookies = || {
        let flows = host.flows("br-int", "");
        let cookie = |flow: &String| flow.split(',').next().unwrap().to_owned();
        flows
            .iter()
            .filter(|flow| !is_learned(flow))
            .map(cookie)
            .collect::<std::collections::BTreeSet<_>>()
    };

    let (traffic, theirs) = (scene.traffic(), cookies());
    host.stop(AGENT, Signal::SIGKILL);
    scene.proxy.forget();
    host.start_agent(Agent::Ovs, &scene.options);
    scene.wait_synced();
    eventually("upstream's flows to be replaced", || cookies().is_disjoint(&theirs));
    traffic.assert_undisturbed();
    assert_eq!(scene.tags(), tags);

    let (traffic, ours) = (scene.traffic(), cookies());
    host.replace_agent(Signal::SIGTERM, Agent::UpstreamOvs, &scene.options);
    provoke_upstream_sweep(host);
    scene.wait_forwarding();
    // Upstream's start drops traffic even after itself: for half a second, or on a busy machine for
    // the same small share of a longer start.
    traffic.assert_lost_at_most(|sent| (sent / 20).max(100));
    assert_eq!(scene.tags(), tags);
    assert!(cookies().is_disjoint(&ours), "upstream could not sweep all of our flows");
    if driver == "iptables_hybrid" {
        eventually("our nftables rules to let go of the bridges", || {
            scene.vm.reaches(&scene.far)
                && host.sh("nft list set inet neutron-ovs-agent released").contains("qbr")
        });
    }
}

with_each_firewall!(switch_restarts_are_repaired_without_the_server);
/// Launchpad bugs 1804842, 2004041, 1805808 and 2131666.
fn switch_restarts_are_repaired_without_the_server(driver: &str) {
    let direct = Ini::new().set("agent", "explicitly_egress_direct", true);
    let scene = Scene::build(driver, Agent::Ovs, &direct);
    scene.proxy.cut();
    let (host, flows, tags) = (&scene.host, scene.settled_flows(), scene.tags());

    let (traffic, watch) = (scene.traffic(), host.watch_flows());
    host.restart_ovsdb(Signal::SIGKILL);
    host.wait_configured();
    eventually("the agent to reconnect", || {
        host.log(AGENT).matches("connected to OVSDB").count() > 1
    });
    scene.settled_flows();
    assert_eq!(watch.changes(), [""; 0]);
    drop(watch);
    host.vsctl(&format!("set Port {} tag=999", scene.intruder.ovs_port()));
    eventually("a tag to be mended", || scene.tags() == tags);
    // The userspace datapath itself forwards nothing while `ovs-vswitchd` has no database.
    traffic.assert_connected_and_tight();
    drop(traffic);

    let intrusion = scene.intrusion();
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        host.restart_vswitchd(signal);
        scene.wait_flows(&flows);
        scene.wait_forwarding();
    }
    assert_eq!(intrusion.finish().received, 0);
    assert_eq!(scene.tags(), tags);
}

/// This is how packages upgrade the switch.
#[test]
fn the_flows_that_ovs_ctl_restores_are_never_deleted() {
    let scene = Scene::new("openvswitch");
    let (host, intrusion) = (&scene.host, scene.intrusion());
    // It insists on loading the kernel's module, which the userspace datapath does not use.
    host.write("bin/modprobe", "");
    let ovs_ctl = |command| {
        host.sh(&format!(
            "cd {}; chmod +x bin/*; mkdir -p openvswitch
             PATH=$PWD/bin:$PATH OVS_RUNDIR=/run/openvswitch OVS_DBDIR=$PWD OVS_LOGDIR=$PWD \
             OVS_SYSCONFDIR=$PWD /usr/share/openvswitch/scripts/ovs-ctl --system-id=random \
                 --no-monitor --no-mlockall --no-record-hostname {command} &>>ovs-ctl.log",
            host.dir().display()
        ))
    };
    let flows = scene.settled_flows();
    host.vsctl("set-manager ptcp:6640:127.0.0.1");
    for daemon in [Switch::VSWITCHD, Switch::OVSDB] {
        host.stop(daemon, Signal::SIGTERM);
    }
    ovs_ctl("start");
    scene.wait_flows(&flows);

    // The agent leaves this table alone, so the flow lasts only if none is ever deleted.
    host.ofctl("add-flow br-int table=200,actions=drop");
    let flows = scene.settled_flows();
    let restart = || {
        let stream = scene.vm.probe(&scene.far).port(7001).stream();
        stream.wait_flowing();
        ovs_ctl("restart");
        assert_eq!(host.all_flows(), flows);
        scene.wait_forwarding();
        assert_eq!(scene.settled_flows(), flows);
        stream.finish().lost
    };
    let with_agent = [restart(), restart()];

    let watch = host.watch_flows();
    host.stop(AGENT, Signal::SIGTERM);
    scene.wait_forwarding();
    assert_eq!(watch.changes(), [""; 0]);
    drop(watch);
    let without = [restart(), restart()];
    println!("datagrams lost in a restart: {with_agent:?} with the agent, {without:?} without");
    assert_eq!(intrusion.finish().received, 0);

    // Neutron's agent works through the controllers as they are now, and causes no flush.
    host.start_agent(Agent::UpstreamOvs, &scene.options);
    let newcomer = host.boot_vm(&scene.network, json!({}));
    eventually("upstream to wire a port", || newcomer.reaches(&scene.far));
    let kinds = host.vsctl("--bare --columns type list Controller");
    assert_eq!(kinds.split_whitespace().collect::<Vec<_>>(), ["service"; 4]);
}

/// Launchpad bug 1607787.
#[test]
fn a_frozen_agent_costs_no_flow() {
    let scene = Scene::build("noop", Agent::Ovs, &Ini::new().set("ovs", "of_inactivity_probe", 1));
    let host = &scene.host;
    for bridge in ["br-int", "br-tun", "br-phys1", "br-phys2"] {
        assert_eq!(host.vsctl(&format!("get-fail-mode {bridge}")), "secure", "{bridge}");
    }
    scene.settled_flows();
    let (traffic, watch) = (scene.traffic(), host.watch_flows());
    host.signal(AGENT, Signal::SIGSTOP);
    host.wait_log(Switch::VSWITCHD, "no response to inactivity probe");
    // A bridge that is not secure fails open after three probe intervals.
    throughout(Duration::from_secs(4), "no flow change", || watch.changes().is_empty());
    host.signal(AGENT, Signal::SIGCONT);
    scene.settled_flows();
    traffic.assert_undisturbed();
    assert_eq!(watch.changes(), [""; 0]);
}
