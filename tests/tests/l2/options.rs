//! Options that change how a host switches.

use std::time::Duration;

use neutron_lab::wire::{arp_reply, contains};
use neutron_lab::{Agent, Cloud, Guest, Ini, Signal, eventually};
use serde_json::json;

use crate::{AGENT, CIDR, STALE_FLOW, firewall, has_stale_flow};

with_each_firewall!(direct_egress_floods_no_unicast);
fn direct_egress_floods_no_unicast(driver: &str) {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&firewall(driver));
    let network = cloud.network("flat", CIDR);
    // A port with port security is sent no other's unicast in any case.
    let near = host.vm(&network, json!({"port_security_enabled": false}));
    let vm = host.vm(&network, json!({}));
    cloud.boot([&vm, &near]);
    let outsider = cloud.outsider(1);
    let unknown = || arp_reply((vm.mac(), vm.ip()), ("02:00:00:00:99:99", near.ip()));
    eventually("unknown unicast to flood by default", || vm.frame_reaches(&near, &unknown()));

    let direct = firewall(driver).set("agent", "explicitly_egress_direct", true);
    host.replace_agent(Signal::SIGTERM, Agent::Ovs, &direct);
    eventually("the flooding to stop", || !vm.frame_reaches(&near, &unknown()));
    assert!(vm.frame_reaches(&outsider, &unknown()));
    assert!(vm.reaches(&near) && vm.floods_to(&near) && vm.floods_to(&outsider));
    let inbound = arp_reply((outsider.mac(), near.ip()), (vm.mac(), vm.ip()));
    assert!(outsider.frame_reaches(&vm, &inbound));
}

fn multicast_reaches(from: &Guest, to: &Guest) -> bool {
    let wire = to.wire();
    from.succeeds("ping -c1 -W0.1 -I eth0 -p c0ffee 239.1.1.1");
    wire.receive(Duration::from_millis(400), |frame| contains(frame, &[0xc0, 0xff, 0xee])).is_some()
}

#[test]
fn igmp_snooping_sends_multicast_only_to_members() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let network = cloud.network("flat", CIDR);
    let [sender, member, other] = [(); 3].map(|()| host.vm(&network, json!({})));
    cloud.boot([&sender, &member, &other]);
    let outsider = cloud.outsider(1);
    eventually("multicast to flood without snooping", || multicast_reaches(&sender, &other));
    let reconfigure = |options: &Ini| host.replace_agent(Signal::SIGTERM, Agent::Ovs, options);
    let reports = || host.vsctl("get Port int-br-phys1 other_config:mcast-snooping-flood-reports");

    let snooping = Ini::new().set("ovs", "igmp_snooping_enable", true);
    reconfigure(&snooping);
    eventually("a group with no members to go nowhere", || !multicast_reaches(&sender, &other));
    assert!(!multicast_reaches(&sender, &outsider));
    assert_eq!(reports(), "\"true\"");

    reconfigure(&snooping.clone().set("ovs", "igmp_flood_unregistered", true));
    eventually("a group with no members to flood", || multicast_reaches(&sender, &other));
    member.sh("ip address add 239.1.1.1/32 dev eth0 autojoin");
    eventually("a group with a member to reach it alone", || {
        [&*member, &*other, &outsider].map(|to| multicast_reaches(&sender, to))
            == [true, false, false]
    });

    reconfigure(&snooping.set("ovs", "igmp_flood", true).set("ovs", "igmp_flood_reports", false));
    eventually("multicast to reach the wire", || multicast_reaches(&sender, &outsider));
    eventually("reports to stop flooding", || reports() == "\"false\"");
    assert!(!multicast_reaches(&sender, &other));
}

#[test]
fn an_ipv6_neighbour_is_found_after_snooping_has_forgotten_it() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&firewall("openvswitch").set("ovs", "igmp_snooping_enable", true));
    let network = cloud.network("flat", CIDR);
    cloud.subnet(&network.id, "fd00::/64", json!({}));
    let [a, b] = [(); 2].map(|()| host.boot_vm(&network, json!({})));
    eventually("a ping", || {
        host.appctl("mdb/flush br-int");
        [&a, &b].iter().for_each(|vm| drop(vm.sh("ip neighbour flush dev eth0")));
        a.pings(b.ip6())
    });
}

#[test]
fn snooping_that_neutron_23_set_up_goes_on_flooding() {
    for driver in ["noop", "openvswitch"] {
        let cloud = Cloud::attach();
        let options = crate::firewall(driver).set("ovs", "igmp_snooping_enable", true);
        let [host] = cloud.ovs_hosts(&options);
        let network = cloud.network("flat", CIDR);
        let [sender, other] = [(); 2].map(|()| host.vm(&network, json!({})));
        cloud.boot([&sender, &other]);
        let outsider = cloud.outsider(1);
        let floods = || [&*other, &outsider].map(|to| multicast_reaches(&sender, to));
        assert_eq!(floods(), [false; 2]);

        host.stop(Agent::Ovs.name(), Signal::SIGTERM);
        host.vsctl(
            "set Bridge br-int other_config:mcast-snooping-disable-flood-unregistered=false \
             -- set Port int-br-phys1 other_config:mcast-snooping-flood=true",
        );
        host.start_again(Agent::Ovs.name());
        host.boot_vm(&network, json!({}));
        eventually("groups with no members to flood", || floods() == [true; 2]);

        let options = options.set("ovs", "igmp_flood_unregistered", false);
        host.replace_agent(Signal::SIGTERM, Agent::Ovs, &options);
        eventually("the option to end it", || floods() == [false; 2]);
    }
}

#[test]
fn only_noop_takes_the_filters_off_a_host() {
    for driver in ["openvswitch", "iptables_hybrid"] {
        let cloud = Cloud::attach();
        let [host] = cloud.ovs_hosts(&crate::firewall(driver));
        let network = cloud.network("local", CIDR);
        let closed = json!({"security_groups": []});
        let [vm, intruder] = [closed, json!({})].map(|port| host.boot_vm(&network, port));

        host.replace_agent(Signal::SIGTERM, Agent::Ovs, &crate::firewall(""));
        assert!(!host.wait_exit(Agent::Ovs.name()).success());
        host.wait_log(Agent::Ovs.name(), "would take the filters off 2 ports");
        assert!(!intruder.reaches(&vm));

        host.start_agent(Agent::Ovs, &crate::firewall("noop"));
        eventually("the filters to go", || intruder.reaches(&vm));
    }
}

#[test]
fn drop_flows_on_start_does_not_wait_for_the_server() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let proxy = host.start_proxied(&Ini::new().set("agent", "drop_flows_on_start", true));
    let vm = host.boot_vm(&cloud.network("flat", CIDR), json!({}));
    let outsider = cloud.outsider(1);
    host.stop(AGENT, Signal::SIGTERM);
    // Saved state would bring the flows back at once.
    std::fs::remove_file(host.state_file()).unwrap();
    let bridges = ["br-int", "br-tun", "br-phys1"];
    for bridge in bridges {
        host.ofctl(&format!("add-flow {bridge} {STALE_FLOW}"));
    }
    assert!(vm.floods_to(&outsider));

    proxy.cut();
    host.start_again(AGENT);
    eventually("flows to be dropped", || {
        !bridges.iter().any(|bridge| has_stale_flow(&host, bridge))
    });
    eventually("the datapath to follow", || !vm.floods_to(&outsider));
    proxy.restore();
    eventually("traffic after the first sync", || vm.floods_to(&outsider));
}

#[test]
fn port_hints_reach_the_interface() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let hint = |mode| json!({"hints": {"openvswitch": {"other_config": {"tx-steering": mode}}}});
    let vm = host.boot_vm(&cloud.network("local", CIDR), hint("hash"));
    let query = format!("--if-exists get Interface {} other_config:tx-steering", vm.ovs_port());
    assert_eq!(host.vsctl(&query), "hash");
    for (fields, wanted) in [(hint("thread"), "thread"), (json!({"hints": null}), "")] {
        cloud.update("port", vm.id(), fields);
        eventually(&format!("the hint to be {wanted:?}"), || host.vsctl(&query) == wanted);
    }
}
