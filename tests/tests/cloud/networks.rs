//! Every type of network carries its own traffic, and nobody else's.

use neutron_lab::wire::tagged;
use neutron_lab::{Agent, Cloud, Ini, Vm, eventually};
use serde_json::json;

use crate::{CIDR, full_mesh};

fn guests_lease_and_ping_across_hosts(kind: &str) {
    let cloud = Cloud::attach();
    let [one, two] = cloud.ovs_hosts(&full_mesh());
    one.start_agent(Agent::Dhcp, &Ini::new());
    let network = cloud.network_with(kind, CIDR, json!({}), json!({"enable_dhcp": true}));
    one.serve_dhcp(&network);
    let [a, b] = [&one, &two].map(|host| Vm::new(host, host.port(&network, json!({}))));
    cloud.boot([&a, &b]);
    for vm in [&a, &b] {
        let lease = vm.lease();
        assert_eq!(lease["ip"], vm.ip().to_string());
        assert_eq!(lease["router"], "10.0.0.1");
        assert_eq!(lease["mtu"], network.body["mtu"].to_string());
        vm.add_address(&format!("{}/{}", lease["ip"], lease["mask"]));
    }
    eventually("a ping across hosts", || a.pings(b.ip()));
}

#[test]
fn lease_and_ping_over_vxlan() {
    guests_lease_and_ping_across_hosts("vxlan");
}

#[test]
fn lease_and_ping_over_gre() {
    guests_lease_and_ping_across_hosts("gre");
}

#[test]
fn lease_and_ping_over_geneve() {
    guests_lease_and_ping_across_hosts("geneve");
}

#[test]
fn lease_and_ping_over_a_vlan() {
    guests_lease_and_ping_across_hosts("vlan");
}

#[test]
fn lease_and_ping_over_a_flat_network() {
    guests_lease_and_ping_across_hosts("flat");
}

#[test]
fn a_local_network_stays_on_its_host() {
    let cloud = Cloud::attach();
    let [one, two] = cloud.ovs_hosts(&full_mesh());
    one.start_agent(Agent::Dhcp, &Ini::new());
    let network = cloud.network_with("local", CIDR, json!({}), json!({"enable_dhcp": true}));
    one.serve_dhcp(&network);
    let [a, near, far] = [&one, &one, &two].map(|host| host.vm(&network, json!({})));
    let outsider = cloud.outsider(1);
    cloud.boot([&a, &near, &far]);
    assert_eq!(a.lease()["ip"], a.ip().to_string());
    eventually("a ping on one host", || a.pings(near.ip()));
    assert!(!a.floods_to(&far) && !far.floods_to(&a) && !a.floods_to(&outsider));
}

#[test]
fn networks_with_the_same_addresses_are_isolated() {
    let cloud = Cloud::attach();
    let [one, two] = cloud.ovs_hosts(&full_mesh());
    let open = json!({"port_security_enabled": false});
    let pairs = ["vxlan", "vxlan", "vlan"].map(|kind| {
        let network = cloud.network_with(kind, CIDR, open.clone(), json!({}));
        [(&one, "10.0.0.11"), (&two, "10.0.0.12")]
            .map(|(host, ip)| host.vm(&network, json!({"fixed_ips": [{"ip_address": ip}]})))
    });
    // Opposite orders give a network different local VLANs on the two hosts.
    for vm in pairs.iter().map(|[a, _]| a).chain(pairs.iter().rev().map(|[_, b]| b)) {
        cloud.boot([vm]);
    }
    for (index, [a, b]) in pairs.iter().enumerate() {
        eventually("a broadcast within a network", || a.floods_to(b) && b.floods_to(a));
        let [near, far] = &pairs[(index + 1) % pairs.len()];
        assert!(!a.floods_to(near) && !a.floods_to(far) && !a.reaches(far), "network {index}");
        let hop = tagged(&a.broadcast(), one.tag(near.ovs_port()).unwrap());
        assert!(!a.frame_reaches(near, &hop), "network {index} hopped a VLAN");
    }
}

#[test]
fn provider_networks_use_their_own_tag_on_the_wire() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let vlan =
        cloud.network_with("vlan", CIDR, json!({"provider:segmentation_id": 123}), json!({}));
    let on_vlan = host.boot_vm(&vlan, json!({}));
    let on_flat = host.boot_vm(&cloud.network("flat", CIDR), json!({}));
    let outsider = cloud.outsider(1);
    let hears = |vm: &Vm, tag| outsider.frame_reaches(vm, &tagged(&outsider.broadcast(), tag));

    assert!(hears(&on_vlan, 123) && outsider.floods_to(&on_flat));
    assert!(!hears(&on_vlan, 124) && !hears(&on_flat, 123) && !outsider.floods_to(&on_vlan));
    for vm in [&on_vlan, &on_flat] {
        assert!(!hears(vm, host.tag(vm.ovs_port()).unwrap()), "a local VLAN is open to the wire");
    }
}
