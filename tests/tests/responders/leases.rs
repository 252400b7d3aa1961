//! Who gets a lease, and how it is kept and lost.

use std::time::Duration;

use neutron_lab::dhcp::{Client4, Client6, DISCOVER, NAK, REQUEST, SILENCE, granted, v4};
use neutron_lab::{Datapath, Ini, PATIENCE, Signal, Vm, eventually, id};
use serde_json::json;

use crate::fixture::{AGENT, CIDR, GATEWAY, Site, port_fields};

const MAGIC_COOKIE: [u8; 4] = [99, 130, 83, 99];

fn is_dhcp(frame: &[u8]) -> bool {
    frame.get(278..282) == Some(&MAGIC_COOKIE)
}

#[test]
fn a_stock_client_renews_by_unicast_and_follows_a_change_of_address() {
    let site = Site::start(&Ini::new());
    let (cloud, network) = (site.cloud(), site.network());
    let [guest, router] = [5, 1].map(|n| site.guest(&network, n, json!({})));
    router.configure_addresses();
    cloud.boot([&guest, &router]);
    guest.configure_by_dhcp();
    eventually("the gateway to answer", || guest.pings(GATEWAY.parse().unwrap()));

    let (at_router, script) =
        (router.wire(), site.write("report", "#!/bin/sh\necho \"$1 $ip $dns.\"\n"));
    let (script, netns) = (script.display(), format!("guest-{}", guest.tap()));
    site.sh(&format!("chmod +x {script}"));
    site.start(
        "udhcpc",
        &format!("ip netns exec {netns} busybox udhcpc -f -i eth0 -T1 -s {script}"),
    );
    site.wait_log("udhcpc", "bound 10.0.0.5");
    let renews_to = |event: &str| {
        eventually(event, || {
            site.signal("udhcpc", Signal::SIGUSR1);
            let has_come = || site.log("udhcpc").contains(event);
            neutron_lab::poll(Duration::from_secs(2), has_come).is_some()
        })
    };
    renews_to("renew 10.0.0.5");

    // The stock client would fall back to a broadcast, so this shows that it need not.
    let client = Client4::new(&guest, 5);
    let renew = || client.send(REQUEST, Some(("10.0.0.5", GATEWAY, 1)), &[], PATIENCE).unwrap();
    assert_eq!(renew().address, "10.0.0.5");
    cloud.update("subnet", &network.subnet_id, json!({"dns_nameservers": ["10.0.0.53"]}));
    eventually("the new name server", || renew().options[&6] == v4("10.0.0.53"));

    cloud.update("port", guest.id(), json!({"fixed_ips": [{"ip_address": "10.0.0.50"}]}));
    eventually("a refusal", || renew().kind == NAK);
    renews_to("bound 10.0.0.50 10.0.0.53.");
    assert!(site.log("udhcpc").contains("nak"));
    assert_eq!(at_router.receive(Duration::ZERO, is_dhcp), None);
}

#[test]
fn a_guest_gets_only_its_own_lease_and_other_requests_go_on() {
    let site = Site::start(&Ini::new());
    let (cloud, network) = (site.cloud(), site.network());
    let insecure = json!({"port_security_enabled": false});
    let option = json!([{"opt_name": "nonsense", "opt_value": "1"}]);
    let owner = site.guest(&network, 5, json!({"extra_dhcp_opts": option}));
    let [forger, server] = [6, 7].map(|n| site.guest(&network, n, insecure.clone()));
    // Another tenant's port, with the same MAC address.
    let other = cloud.network_with("vxlan", "10.9.0.0/24", json!({}), json!({"enable_dhcp": true}));
    let twin = site.guest(&other, 5, json!({"fixed_ips": [{"ip_address": "10.9.0.5"}]}));
    cloud.boot([&owner, &forger, &server, &twin]);
    assert_eq!(Client4::new(&twin, 5).lease().address, "10.9.0.5");
    assert_eq!(Client4::new(&owner, 5).lease().address, "10.0.0.5");
    site.wait_log(AGENT, "goes without its DHCP option \"nonsense\"");

    let (at_owner, at_server) = (owner.wire(), server.wire());
    let client = Client4::new(&forger, 6);
    let claims = [(50, v4("10.0.0.5")), (61, vec![1, 0xfa, 0x16, 0x3e, 0, 0, 5])];
    assert_eq!(client.send(DISCOVER, None, &claims, PATIENCE).unwrap().address, "10.0.0.6");
    assert_eq!(client.send(REQUEST, None, &claims, PATIENCE).unwrap().kind, NAK);
    assert_eq!(at_server.receive(Duration::ZERO, is_dhcp), None);

    // A request from any other MAC address is not the agent's to answer, or to drop.
    let nested = Client4::new(&forger, 5);
    eventually("the request to go on", || {
        assert_eq!(nested.try_offer(), None);
        at_server.receive(SILENCE, is_dhcp)
    });
    let is_reply = |frame: &[u8]| is_dhcp(frame) && frame[42] == 2;
    assert_eq!(at_owner.receive(Duration::ZERO, is_reply), None);

    // Nor is any request, once the subnet has no DHCP.
    let at_server = server.wire();
    cloud.update("subnet", &network.subnet_id, json!({"enable_dhcp": false}));
    eventually("the request to go on", || {
        client.try_offer().is_none() && at_server.receive(SILENCE, is_dhcp).is_some()
    });
}

#[test]
fn a_subport_gets_its_lease_and_its_stateless_options() {
    let site = Site::start(&Ini::new());
    let cloud = site.cloud();
    let (native, tagged) = (cloud.network("vxlan", CIDR), site.network());
    let stateless = json!({
        "enable_dhcp": true, "ipv6_address_mode": "dhcpv6-stateless",
        "dns_nameservers": ["2001:db8::53"],
    });
    cloud.subnet(&tagged.id, "2001:db8:3::/64", stateless);
    let parent = cloud.create("port", json!({"network_id": native.id}));
    let subport = cloud.create("port", port_fields(5, json!({"network_id": tagged.id})));
    let member =
        json!({"port_id": id(&subport), "segmentation_type": "vlan", "segmentation_id": 7});
    cloud.create("trunk", json!({"port_id": id(&parent), "sub_ports": [member]}));
    let binding = json!({"device_owner": "compute:nova", "binding:host_id": site.name()});
    let parent = Vm::new(&site, cloud.update("port", id(&parent), binding));

    // An access port on the trunk's bridge stands for the guest's VLAN device.
    let subport = Vm::new(&site, subport);
    let bridge = parent.port()["binding:vif_details"]["bridge_name"].as_str().unwrap();
    site.vsctl(&format!(
        "add-br {bridge} -- set Bridge {bridge} datapath_type={} {} -- add-port {bridge} {} tag=7",
        Datapath::current(),
        parent.plug_commands(bridge),
        subport.tap(),
    ));
    assert_eq!(subport.lease()["ip"], "10.0.0.5");
    let client = Client6::new(&subport);
    assert_eq!(client.ask(Client6::INFORM, None, None)[&23], v4("2001:db8::53"));
    assert_eq!(granted(&client.ask(Client6::SOLICIT, None, None)), None);
}
