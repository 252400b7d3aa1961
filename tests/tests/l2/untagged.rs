//! Unless the switch snoops, a VIF's tag has no say in what it sends or hears.

use std::time::Duration;

use neutron_lab::wire::{arp_reply, contains, mac_bytes, tagged};
use neutron_lab::{Agent, Cloud, Direction, Guest, Proxy, Signal, Switch, Vm, eventually, id};
use serde_json::json;

use crate::{AGENT, CIDR, firewall};

#[test]
fn a_port_works_and_is_filtered_before_it_has_its_tag() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let database = Proxy::start(host.netns(), host.netns(), Switch::DB_ADDRESS);
    let connection = format!("tcp:{}", database.address());
    host.start_agent(
        Agent::Ovs,
        &firewall("openvswitch").set("ovs", "ovsdb_connection", connection),
    );
    host.wait_registered(Agent::Ovs);
    let [network, other] = [(); 2].map(|()| cloud.network("vlan", CIDR));
    let closed = cloud.create("security_group", json!({"name": "closed"}));
    let [friend, plain, isolated] = [(); 3].map(|()| host.vm(&network, json!({})));
    let outsider = host.vm(&network, json!({"security_groups": [id(&closed)]}));
    let stranger = host.vm(&other, json!({"port_security_enabled": false}));
    cloud.boot([&friend, &outsider, &stranger]);

    // The database refuses every change of a port's VLAN.
    database.tamper(Direction::Out, "vlan_mode", "vlan_mood");
    plain.plug();
    isolated.plug_isolated();
    for (vm, tag) in [(&plain, None), (&isolated, Some(4095))] {
        eventually("traffic", || vm.reaches(&friend) && friend.reaches(vm));
        assert!(vm.floods_to(&friend) && friend.floods_to(vm));
        assert!(vm.reaches(&friend) && !outsider.reaches(vm));
        assert!(!vm.floods_to(&stranger) && !stranger.floods_to(vm));
        assert_eq!((host.tag(vm.ovs_port()), cloud.status(vm.id())), (tag, "DOWN".into()));
    }

    let streams =
        [&plain, &isolated].map(|vm| friend.probe(vm).stream_every(Duration::from_millis(5)));
    database.restore();
    for vm in [&plain, &isolated] {
        cloud.wait_status(vm.id(), "ACTIVE");
        assert_eq!(host.tag(vm.ovs_port()), host.tag(friend.ovs_port()));
    }
    assert_eq!(streams.map(|stream| stream.finish().lost), [0, 0]);
}

with_each_firewall!(a_vif_that_the_agent_has_not_seen_hears_nothing_and_reaches_nothing);
fn a_vif_that_the_agent_has_not_seen_hears_nothing_and_reaches_nothing(driver: &str) {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&firewall(driver));
    let open = json!({"port_security_enabled": false});
    let network = cloud.network_with("vlan", CIDR, open, json!({}));
    let [speaker, listener, first, second] = [(); 4].map(|()| host.vm(&network, json!({})));
    cloud.boot([&speaker, &listener]);

    host.signal(AGENT, Signal::SIGSTOP);
    [&first, &second].into_iter().for_each(Vm::plug);
    // A leaked frame would come with its tag.
    let wire = first.wire();
    assert!(speaker.floods_to(&listener) && !speaker.floods_to(&first));
    assert_eq!(wire.receive(Duration::ZERO, |it| contains(it, &mac_bytes(speaker.mac()))), None);
    assert!(!first.floods_to(&second) && !first.floods_to(&listener));
    host.signal(AGENT, Signal::SIGCONT);
    eventually("floods", || speaker.floods_to(&first) && first.floods_to(&second));
}

#[test]
fn a_port_that_is_put_on_a_segment_by_hand_joins_it_unless_it_is_a_bond() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&firewall("openvswitch"));
    let open = json!({"port_security_enabled": false});
    let vm = host.boot_vm(&cloud.network_with("vlan", CIDR, open, json!({})), json!({}));
    let tag = host.tag(vm.ovs_port()).expect("a tag");
    let [single, left, right] = [("single", 1), ("left", 2), ("right", 3)]
        .map(|(name, n)| Guest::new(&host, name, &format!("02:00:00:00:00:0{n}")));
    host.vsctl(&format!(
        "add-port br-int single tag={tag} -- add-bond br-int bond left right tag={tag}"
    ));
    eventually("floods", || single.floods_to(&vm) && vm.floods_to(&single));
    assert!(!left.floods_to(&right) && !right.floods_to(&left));

    let [trunk, other] = [("trunk", 4), ("other", 5)]
        .map(|(name, n)| Guest::new(&host, name, &format!("02:00:00:00:00:0{n}")));
    host.vsctl("add-port br-int trunk -- add-port br-int other trunks=4000");
    eventually("floods on the trunk", || vm.floods_to(&trunk));
    assert!(!vm.floods_to(&other) && trunk.frame_reaches(&vm, &tagged(&trunk.broadcast(), tag)));
    let answer = arp_reply((vm.mac(), vm.ip()), (trunk.mac(), vm.ip()));
    eventually("unicast to go to the trunk alone", || !vm.frame_reaches(&single, &answer));
    assert!(vm.frame_reaches(&trunk, &answer));

    host.vsctl("set Port single vlan_mode=native-untagged");
    host.vsctl(&format!("set Port other vlan_mode=native-tagged tag={tag}"));
    eventually("floods on a native VLAN", || vm.floods_to(&other));
    assert!(vm.floods_to(&single) && single.floods_to(&vm));

    host.vsctl(
        "--id=@p get Port trunk -- --id=@m create Mirror name=capture output-port=@p \
         -- set Bridge br-int mirrors=@m",
    );
    eventually("a mirror's output to get only what it selects", || !vm.floods_to(&trunk));
    host.vsctl("set Mirror capture select-all=true");
    eventually("a copy", || vm.floods_to(&trunk));
}
