//! An HA router of upstream's L3 agent, moved by keepalived.

use std::net::IpAddr;

use neutron_lab::{Agent, Cloud, Host, Ini, eventually, id};
use serde_json::json;

use crate::firewall;

#[test]
fn a_floating_ip_works_throughout_the_rebindings_of_a_failover_and_a_failback() {
    let cloud =
        Cloud::private(&Ini::new(), &Ini::new().set("DEFAULT", "router_auto_schedule", true));
    let [one, two] = cloud.ovs_hosts(&firewall("openvswitch"));
    let hosts = [&one, &two];
    let options = Ini::new()
        .set("DEFAULT", "enable_metadata_proxy", false)
        .set("DEFAULT", "ovs_use_veth", true)
        .set("DEFAULT", "ha_vrrp_advert_int", 1);
    hosts.iter().for_each(|host| host.start_agent(Agent::UpstreamL3, &options));
    let inside = cloud.network("vxlan", "10.0.0.0/24");
    let external = json!({"router:external": true});
    let external = cloud.network_with("flat", "203.0.113.0/24", external, json!({}));
    let vm = one.boot_vm(&inside, json!({"port_security_enabled": false}));
    vm.sh("ip route add default via 10.0.0.1");
    let outsider = cloud.outsider(1);
    outsider.add_address("203.0.113.1/24");

    hosts.iter().for_each(|host| drop(host.wait_registered(Agent::UpstreamL3)));
    let router = json!({"ha": true, "external_gateway_info": {"network_id": external.id}});
    let router = id(&cloud.create("router", router)).to_owned();
    let path = format!("routers/{router}/add_router_interface");
    cloud.request("PUT", &path, Some(json!({"subnet_id": inside.subnet_id})));
    let floating = json!({"floating_network_id": external.id, "port_id": vm.id()});
    let floating = cloud.create("floatingip", floating)["floating_ip_address"].take();
    let floating: IpAddr = floating.as_str().unwrap().parse().unwrap();

    // The host that both of the router's ports are bound to and active on.
    let master = || {
        let ports = cloud.sql(&format!(
            "select host from ports join ml2_port_bindings on id = port_id
             where device_id = '{router}' and device_owner != 'network:router_ha_interface'
             and ports.status = 'ACTIVE' and vif_type = 'ovs'"
        ));
        hosts.into_iter().position(|host| ports == format!("{0}\n{0}", host.name()))
    };
    let tags = |host: &Host| {
        let names = host.ports("br-int").into_iter().filter(|name| name.starts_with("tap"));
        Vec::from_iter(names.map(|name| host.tag(&name)))
    };
    let is_wired = |host: &Host, count| {
        tags(host).into_iter().flatten().filter(|&tag| tag != 4095).count() == count
    };
    eventually("both routers to be wired", || is_wired(&one, 4) && is_wired(&two, 3));
    let mut active = eventually("a master", master);
    eventually("the floating IP", || outsider.pings(floating));
    let wiring = hosts.map(tags);

    for _ in ["failover", "failback"] {
        let namespace = hosts[active].in_netns(&format!("qrouter-{router}"));
        let set_link = |state| {
            namespace.sh(&format!("ip link set $(ip -o link | grep -o 'ha-[^@:]*') {state}"))
        };
        set_link("down");
        active = 1 - active;
        // The server hears of it only after keepalived has moved the addresses.
        let heir = hosts[active].in_netns(&format!("qrouter-{router}"));
        eventually("keepalived to move the address", || {
            heir.sh("ip address").contains(&format!("{floating}/")) && outsider.pings(floating)
        });
        let stream = vm.probe(&outsider).stream();
        stream.wait_flowing();
        assert_ne!(master(), Some(active), "the rebinding was over before it could be watched");
        eventually("the rebinding", || master() == Some(active));
        assert!(outsider.pings(floating));
        assert_eq!((stream.finish().lost, hosts.map(tags)), (0, wiring.clone()));
        set_link("up");
        eventually("the old master to stand by", || {
            let states =
                cloud.sql("select state from ha_router_agent_port_bindings order by state");
            states.contains("standby") && states.contains("active")
        });
    }
}
