//! Physical and ancillary bridges.

use std::time::Duration;

use neutron_lab::wire::tagged;
use neutron_lab::{Agent, Cloud, Guest, Host, Ini, Signal, Vm, eventually, throughout};
use serde_json::json;

use crate::{AGENT, CIDR};

fn veths() -> Ini {
    Ini::new().set("ovs", "use_veth_interconnection", true)
}

/// On each physical network, a guest on its flat network and a machine outside.
fn flat_pairs(host: &Host) -> [(Vm, Guest); 2] {
    let cloud = host.cloud();
    [1, 2].map(|number| {
        let physnet = json!({"provider:physical_network": cloud.physnet(number)});
        let network = cloud.network_with("flat", CIDR, physnet, json!({}));
        (host.boot_vm(&network, json!({})), cloud.outsider(number))
    })
}

#[track_caller]
fn wait_wired(pairs: &[(Vm, Guest); 2]) {
    for (vm, outsider) in pairs {
        eventually("a guest to reach its wire", || {
            vm.floods_to(outsider) && outsider.floods_to(vm)
        });
    }
    let [(first_vm, first), (second_vm, second)] = pairs;
    assert!(!first.floods_to(second) && !first.floods_to(second_vm) && !first_vm.floods_to(second));
}

fn link_type(host: &Host) -> String {
    host.vsctl("--if-exists get Interface int-br-phys1 type")
}

#[test]
fn several_bridges_are_linked_by_patches_or_by_veths() {
    let [host] = Cloud::attach().ovs_hosts(&Ini::new());
    let pairs = flat_pairs(&host);
    wait_wired(&pairs);
    assert_eq!(link_type(&host), "patch");
    let has_mtu = |mtu: u32| {
        ["int-br-phys1", "phy-br-phys1", "int-br-phys2", "phy-br-phys2"].iter().all(|device| {
            host.succeeds(&format!(
                "ip -d link show {device} | tr -d '\\n' | grep 'mtu {mtu} .*veth'"
            ))
        })
    };

    for (options, mtu) in [(veths(), 9000), (veths().set("agent", "veth_mtu", 4000), 4000)] {
        host.replace_agent(Signal::SIGTERM, Agent::Ovs, &options);
        eventually("veth pairs", || has_mtu(mtu) && link_type(&host) != "patch");
        wait_wired(&pairs);
    }

    host.sh("ip link delete int-br-phys1");
    eventually("a deleted pair to be made again", || has_mtu(4000));
    wait_wired(&pairs);

    host.replace_agent(Signal::SIGTERM, Agent::Ovs, &Ini::new());
    eventually("patches again", || link_type(&host) == "patch");
    eventually("the veths to go", || !host.sh("ip link").contains("int-br-phys"));
    wait_wired(&pairs);
}

fn recreated_bridge_is_rewired(options: &Ini) {
    let [host] = Cloud::attach().ovs_hosts(options);
    let pairs = flat_pairs(&host);
    wait_wired(&pairs);
    host.vsctl("del-br br-phys1");
    let (vm, outsider) = &pairs[1];
    assert!(vm.floods_to(outsider), "the other bridge was disturbed");

    host.add_bridge("br-phys1");
    host.vsctl("add-port br-phys1 phys1");
    wait_wired(&pairs);
    assert_eq!(host.vsctl("get-fail-mode br-phys1"), "secure");
}

#[test]
fn a_recreated_bridge_gets_its_patch_back() {
    recreated_bridge_is_rewired(&Ini::new());
}

#[test]
fn a_recreated_bridge_gets_its_veth_back() {
    recreated_bridge_is_rewired(&veths());
}

/// Launchpad bug 1887148.
fn uplinks_stay_apart_from_a_cold_boot(options: &Ini) {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let [first, second, beside] = [1, 2, 1].map(|physnet| cloud.outsider(physnet));
    first.add_address("192.0.2.10/24");
    // The host's own address is on a physical bridge, as a management address often is.
    host.sh("ip address add 192.0.2.20/24 dev br-phys1; ip link set br-phys1 up");
    let proxy = host.broker_proxy();
    let (sender, listener) = (first.wire(), second.wire());
    let frame = first.broadcast();
    assert!(first.frame_reaches(&beside, &frame));
    let apart = || {
        sender.send(&tagged(&frame, 1));
        !sender.delivers(&listener, &frame)
    };
    let wait_apart = |what: &str, holds: &dyn Fn() -> bool| {
        eventually(what, || {
            assert!(apart(), "joined while waiting for {what}");
            holds()
        });
    };
    let is_reachable = || first.pings("192.0.2.20".parse().unwrap());

    proxy.cut();
    host.start_agent(Agent::Ovs, &options.clone().through(&proxy));
    throughout(Duration::from_secs(2), "a first boot with no server", apart);
    wait_apart("a secure bridge", &|| host.vsctl("get-fail-mode br-phys1") == "secure");
    wait_apart("the host's address to answer", &is_reachable);
    proxy.restore();
    wait_apart("the agent to register", &|| host.agent_row(Agent::Ovs, "id").is_some());
    eventually("the links", || host.ofport("int-br-phys2").is_some());
    assert!(apart());

    // Now the links are there already, and the tables are empty.
    proxy.cut();
    host.stop(AGENT, Signal::SIGKILL);
    host.restart_vswitchd(Signal::SIGKILL);
    host.change_boot_id();
    host.start_again(AGENT);
    throughout(Duration::from_secs(2), "a reboot with no server", apart);
    eventually("base flows", || !host.flows("br-phys1", "").is_empty());
    eventually("the host's address to answer", is_reachable);
    assert!(apart());
}

#[test]
fn patched_uplinks_are_never_joined() {
    uplinks_stay_apart_from_a_cold_boot(&Ini::new());
}

#[test]
fn uplinks_behind_veths_are_never_joined() {
    uplinks_stay_apart_from_a_cold_boot(&veths());
}

#[test]
fn a_long_bridge_name_is_shortened_as_upstream_does() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    host.add_bridge("br-provider1");
    host.vsctl("del-port phys1 -- add-port br-provider1 phys1");
    let mapping = format!("{}:br-provider1", cloud.physnet(1));
    host.start_agent(Agent::Ovs, &Ini::new().set("ovs", "bridge_mappings", mapping));
    host.wait_registered(Agent::Ovs);
    let vm = host.boot_vm(&cloud.network("flat", CIDR), json!({}));
    assert!(vm.floods_to(&cloud.outsider(1)));
    assert_eq!(host.vsctl("get Interface int-br-prcebb81 options:peer"), "phy-br-prcebb81");
}

#[test]
fn ports_of_an_ancillary_bridge_are_only_reported() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    for bridge in ["br-ex", "br-other"] {
        host.add_bridge(bridge);
    }
    host.vsctl("br-set-external-id br-ex bridge-id br-ex");
    host.start_agent(Agent::Ovs, &Ini::new());
    host.wait_registered(Agent::Ovs);
    let network = cloud.network("local", CIDR);
    let [foreign, vm] = [(); 2].map(|()| host.vm(&network, json!({})));

    host.vsctl(&foreign.plug_commands("br-other"));
    host.vsctl(&vm.plug_commands("br-ex"));
    cloud.wait_status(vm.id(), "ACTIVE");
    assert_eq!(host.tag(vm.ovs_port()), None);
    assert_eq!(host.flows("br-ex", ""), ["priority=0 actions=NORMAL"]);
    assert_eq!(host.vsctl("get-fail-mode br-ex"), "");

    vm.unplug();
    cloud.wait_status(vm.id(), "DOWN");
    assert_eq!((cloud.status(foreign.id()).as_str(), host.tag(foreign.ovs_port())), ("DOWN", None));
}

with_each_firewall!(a_priority_tag_hides_no_second_tag);
fn a_priority_tag_hides_no_second_tag(driver: &str) {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&crate::firewall(driver));
    let open = json!({"port_security_enabled": false});
    let vm = host.boot_vm(&cloud.network_with("vlan", CIDR, open, json!({})), json!({}));
    let outsider = cloud.outsider(1);
    let passes = |frame: &[u8]| vm.frame_reaches(&outsider, &tagged(frame, 0));
    eventually("a priority tag to pass", || passes(&vm.broadcast()));
    for kind in [[0x81, 0], [0x88, 0xa8]] {
        let mut hidden = tagged(&vm.broadcast(), 100);
        hidden[12..14].copy_from_slice(&kind);
        assert!(!passes(&hidden), "{kind:x?}");
    }
    assert!(passes(&vm.broadcast()));
}
