//! Ports that move between hosts, and networks whose segments multiply or change.

use neutron_lab::wire::tagged;
use neutron_lab::{Cloud, Direction, Guest, Ini, Vm, eventually, id};
use serde_json::json;

use crate::{CIDR, firewall};

#[test]
fn a_binding_that_is_half_done_or_has_failed_is_made_again_only_for_its_own_host() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&firewall("openvswitch"));
    let network = cloud.network("local", CIDR);
    let [peer, ours, failed, anothers] = [(); 4].map(|()| host.vm(&network, json!({})));
    // The server has stored `unbound` when it turns to its drivers.
    for (vm, host, vif_type) in [
        (&ours, host.name(), "unbound"),
        (&failed, host.name(), "binding_failed"),
        (&anothers, "elsewhere", "unbound"),
    ] {
        let port = format!("where port_id = '{}'", vm.id());
        cloud.sql(&format!(
            "delete from ml2_port_binding_levels {port};
             update ml2_port_bindings set vif_type = '{vif_type}', host = '{host}' {port}"
        ));
    }
    host.stop(crate::AGENT, neutron_lab::Signal::SIGKILL);
    std::fs::remove_file(host.state_path().join("ovs-agent.state")).ok();
    host.start_again(crate::AGENT);
    anothers.plug();
    cloud.boot([&peer, &ours, &failed]);
    assert!(peer.floods_to(&ours) && peer.floods_to(&failed) && !peer.floods_to(&anothers));
    let stored =
        format!("select vif_type from ml2_port_bindings where port_id = '{}'", anothers.id());
    assert_eq!(cloud.sql(&stored), "unbound");
}

with_each_firewall!(a_migrating_port_is_wired_before_it_is_activated);
/// Launchpad bug 1901707.
fn a_migrating_port_is_wired_before_it_is_activated(driver: &str) {
    let cloud = Cloud::attach();
    let [from] = cloud.ovs_hosts(&firewall(driver));
    let to = cloud.host();
    let proxy = to.start_proxied(&firewall(driver));
    let network = cloud.network("vxlan", CIDR);
    let [source, left_behind] = [(); 2].map(|()| from.vm(&network, json!({})));
    cloud.boot([&source, &left_behind]);
    let port = source.id();
    let bindings = format!("ports/{port}/bindings");

    cloud.request("POST", &bindings, Some(json!({"binding": {"host": to.name()}})));
    cloud.update("port", port, json!({"binding:profile": {"migrating_to": to.name()}}));
    let target = Vm::new(&to, source.port().clone());
    target.configure_addresses();
    let stream = left_behind.probe(&source).port(7001).stream();
    target.plug_isolated();
    // This report is what tells Nova to go ahead.
    eventually("the target to be reported up", || {
        let calls = proxy.requests(Direction::Out, "update_device_list");
        calls.iter().any(|call| call["devices_up"] == json!([port]))
    });
    let tag = to.tag(target.ovs_port()).filter(|tag| *tag != 4095).expect("a local VLAN");
    let vni = &network.body["provider:segmentation_id"];
    assert_eq!(to.flows("br-tun", &format!("table=4,tun_id={vni}")).len(), 1);
    assert_eq!(stream.finish().lost, 0, "the source was disturbed");

    let waiting = to.boot_vm(&network, json!({}));
    assert_eq!(to.tag(waiting.ovs_port()), Some(tag));
    eventually("the target to work before activation", || {
        target.reaches(&waiting) && waiting.reaches(&target)
    });

    // A frame from the target does not prove that the guest has left.
    eventually("the source's host to serve both", || {
        target.floods_to(&left_behind)
            && [&target, &source].iter().all(|it| left_behind.reaches(it))
    });

    // The source's last broadcast teaches the target's bridge that the address is elsewhere.
    eventually("the source to be heard on the target's host", || source.floods_to(&waiting));
    cloud.request("PUT", &format!("{bindings}/{}/activate", to.name()), None);
    eventually("the source to leave br-int", || from.ofport(source.ovs_port()).is_none());
    cloud.request("DELETE", &format!("{bindings}/{}", from.name()), None);
    cloud.update("port", port, json!({"binding:host_id": to.name(), "binding:profile": {}}));
    cloud.wait_status(port, "ACTIVE");
    eventually("traffic to follow", || {
        // QEMU announces a guest that has resumed, several times. A bridge that learns has no other
        // way to find it.
        target.wire().send(&target.broadcast());
        left_behind.reaches(&target)
    });
    eventually("the target's own traffic to leave", || target.reaches(&left_behind));
}

/// Nova makes the tap only once the target has been reported, and may give up after that.
#[test]
fn a_target_with_no_device_is_reported_and_an_aborted_migration_leaves_the_port_active() {
    let cloud = Cloud::attach();
    let [from] = cloud.ovs_hosts(&firewall("openvswitch"));
    let to = cloud.host();
    let proxy = to.start_proxied(&firewall("openvswitch"));
    let network = cloud.network("vxlan", CIDR);
    let [vm, neighbour] = [(); 2].map(|()| from.vm(&network, json!({})));
    cloud.boot([&vm, &neighbour]);
    let (port, stream) = (vm.id(), neighbour.probe(&vm).stream());
    let bindings = format!("ports/{port}/bindings");
    let is_reported = || {
        let calls = proxy.requests(Direction::Out, "update_device_list");
        calls.iter().any(|call| call["devices_up"] == json!([port]))
    };

    cloud.request("POST", &bindings, Some(json!({"binding": {"host": to.name()}})));
    to.output(&format!("ovs-vsctl {}", vm.plug_commands("br-int")));
    eventually("the row to be parked", || to.tag(vm.ovs_port()) == Some(4095));
    assert!(!is_reported(), "no migration has begun");
    cloud.update("port", port, json!({"binding:profile": {"migrating_to": to.name()}}));
    eventually("the target to be reported up", is_reported);

    cloud.update("port", port, json!({"binding:profile": {}}));
    cloud.request("DELETE", &format!("{bindings}/{}", to.name()), None);
    cloud.wait_status(port, "ACTIVE");
    assert_eq!(stream.finish().lost, 0);
}

#[test]
fn a_routers_port_keeps_forwarding_while_the_server_rebinds_it() {
    let cloud = Cloud::attach();
    let [one, two] = cloud.ovs_hosts(&firewall("openvswitch"));
    let network = cloud.network("vlan", CIDR);
    let gateway =
        one.vm(&network, json!({"device_owner": "network:router_gateway", "device_id": ""}));
    let outside = two.vm(&network, json!({}));
    cloud.boot([&gateway, &outside]);
    let (tag, stream) = (one.tag(gateway.ovs_port()), outside.probe(&gateway).stream());
    stream.wait_flowing();
    // A host that has no agent leaves it unbound for as long as it takes to see that.
    for host in [two.name(), &cloud.host_name(), one.name()] {
        cloud.update("port", gateway.id(), json!({"binding:host_id": host}));
        one.boot_vm(&network, json!({}));
    }
    cloud.wait_status(gateway.id(), "ACTIVE");
    assert_eq!((one.tag(gateway.ovs_port()), stream.finish().lost), (tag, 0));

    cloud.update("port", gateway.id(), json!({"admin_state_up": false, "binding:host_id": ""}));
    eventually("a disabled one to die", || one.tag(gateway.ovs_port()) == Some(4095));
}

fn hears_vlan(vm: &Vm, outsider: &Guest, vlan: u16) -> bool {
    outsider.frame_reaches(vm, &tagged(&outsider.broadcast(), vlan))
}

#[test]
fn segments_of_one_network_stay_apart_on_one_host() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let segment = |vlan: u16| {
        json!({
            "provider:network_type": "vlan", "provider:physical_network": cloud.physnet(1),
            "provider:segmentation_id": vlan,
        })
    };
    let body = cloud.create("network", json!({"segments": [segment(101), segment(102)]}));
    let subnets = [101, 102].map(|vlan| {
        let segments =
            cloud.get(&format!("segments?network_id={}&segmentation_id={vlan}", id(&body)));
        let fields = json!({"segment_id": id(&segments[0])});
        id(&cloud.subnet(id(&body), &format!("10.0.{vlan}.0/24"), fields)).to_owned()
    });
    let [a, b] = subnets.map(|subnet_id| {
        let fields = json!({"fixed_ips": [{"subnet_id": subnet_id}]});
        let network = neutron_lab::Network { id: id(&body).into(), subnet_id, body: body.clone() };
        host.boot_vm(&network, fields)
    });
    let outsider = cloud.outsider(1);

    assert!(hears_vlan(&a, &outsider, 101) && hears_vlan(&b, &outsider, 102));
    assert!(!hears_vlan(&a, &outsider, 102) && !hears_vlan(&b, &outsider, 101) && !a.floods_to(&b));
    a.unplug();
    cloud.wait_status(a.id(), "DOWN");
    assert!(hears_vlan(&b, &outsider, 102));
}

#[test]
fn a_segmentation_id_changes_under_running_guests() {
    let cloud = Cloud::attach();
    let [one, two] = cloud.ovs_hosts(&firewall("openvswitch"));
    let network =
        cloud.network_with("vlan", CIDR, json!({"provider:segmentation_id": 101}), json!({}));
    let [a, near, far] = [&one, &one, &two].map(|host| host.vm(&network, json!({})));
    cloud.boot([&a, &near, &far]);
    let outsider = cloud.outsider(1);
    assert!(hears_vlan(&a, &outsider, 101));
    eventually("local traffic", || a.reaches(&near));
    let (tag, stream) = (one.tag(a.ovs_port()), a.probe(&near).port(7001).stream());

    cloud.update("network", &network.id, json!({"provider:segmentation_id": 102}));
    eventually("the new VLAN", || {
        hears_vlan(&a, &outsider, 102) && hears_vlan(&far, &outsider, 102)
    });
    eventually("the old VLAN to fall silent", || !hears_vlan(&a, &outsider, 101));
    eventually("traffic across hosts", || a.reaches(&far) && far.reaches(&a));
    assert_eq!((one.tag(a.ovs_port()), stream.finish().lost), (tag, 0));
    // Whichever agent starts next takes the segment from here.
    let recorded = format!("get Port {} other_config:segmentation_id", a.ovs_port());
    eventually("the port's record", || one.vsctl(&recorded) == "\"102\"");
}

#[test]
fn a_port_that_is_bound_again_loses_nothing() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&firewall("openvswitch"));
    let network = cloud.network("vlan", CIDR);
    let [vm, peer] = [(); 2].map(|()| host.vm(&network, json!({})));
    cloud.boot([&vm, &peer]);
    let stream = peer.probe(&vm).port(7001).stream();
    stream.wait_flowing();
    cloud.update("port", vm.id(), json!({"binding:profile": {"note": "changed"}}));
    cloud.wait_status(vm.id(), "ACTIVE");
    assert_eq!(stream.finish().lost, 0);
    assert!(!host.log(crate::AGENT).contains("is dead"));

    cloud.update("port", vm.id(), json!({"binding:host_id": null}));
    eventually("an unbound port to be shut", || !peer.reaches(&vm));
}
