//! Delivery between hosts under the OpenFlow driver, through Neutron.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::time::Duration;

use agent_pipeline::firewall::Driver;
use neutron_lab::wire::{Wire, contains};
use neutron_lab::{Agent, Cloud, Guest, PATIENCE, Signal, Vm, eventually, once_free, settled};
use serde_json::{Value, json};

use crate::agent::{allow, group, options};

fn open() -> Value {
    json!({"port_security_enabled": false, "security_groups": []})
}

/// Sends one datagram, and says for each of `listeners` whether it came in on that guest's wire.
fn overheard<const N: usize>(sender: &Guest, to: (IpAddr, u16), listeners: [&Vm; N]) -> [bool; N] {
    let (wires, token) = (listeners.map(|vm| vm.wire()), fastrand::u64(..).to_be_bytes());
    let socket = sender.netns().enter(|| once_free(|| UdpSocket::bind((sender.ip(), 0))));
    socket.send_to(&token, to).unwrap();
    // Every guest may hear ARP, so what has not come before the last of these is not coming.
    let markers = [(); 2].map(|()| sender.broadcast());
    let (own, last) = (sender.wire(), &markers[1][markers[1].len() - 16..]);
    let has_come =
        |wire: &Wire, limit| wire.receive(limit, |it| contains(it, &token) || contains(it, last));
    markers.iter().for_each(|marker| own.send(marker));
    wires.map(|wire| {
        contains(&has_come(&wire, PATIENCE).expect("a broadcast"), &token)
            || has_come(&wire, Duration::from_millis(200)).is_some_and(|it| contains(&it, &token))
    })
}

#[test]
fn a_virtual_address_is_reached_wherever_it_moves_and_only_there() {
    const MAC: &str = "00:00:5e:00:01:07";
    // The gateway's address is the only one that no port can be given by chance.
    let vip = IpAddr::from([10, 0, 0, 1]);
    let cloud = Cloud::attach();
    let [one, two] = cloud.ovs_hosts(&options(Driver::OpenFlow));
    let network = cloud.network("vlan", "10.0.0.0/24");
    let pair = json!({"allowed_address_pairs": [{"ip_address": vip, "mac_address": MAC}]});
    let holders = [
        one.vm(&network, pair.clone()),
        two.vm(&network, pair.clone()),
        two.vm(&network, pair),
        one.vm(&network, open()),
    ];
    let clients = [&one, &two].map(|host| host.vm(&network, json!({})));
    cloud.boot(holders.iter().chain(&clients));
    for client in &clients {
        client.sh(&format!("ip neighbour add {vip} lladdr {MAC} dev eth0"));
    }
    for master in [0, 1, 2, 3, 1] {
        let announcement = neutron_lab::wire::arp_request((MAC, vip), vip);
        let expected = [0, 1, 2, 3].map(|holder| holder == master);
        eventually(&format!("holder {master} alone to be reached from both hosts"), || {
            holders[master].wire().send(&announcement);
            clients
                .iter()
                .all(|client| overheard(client, (vip, 80), holders.each_ref()) == expected)
        });
    }
}

#[test]
fn snooping_still_keeps_multicast_to_its_listeners() {
    let cloud = Cloud::attach();
    let options = options(Driver::OpenFlow).set("ovs", "igmp_snooping_enable", true);
    let [host] = cloud.ovs_hosts(&options);
    let (network, receivers) = (cloud.network("local", "10.0.0.0/24"), group(&cloud, true));
    allow(&cloud, &receivers, "udp", 5000, None);
    let filtered = || json!({"security_groups": [receivers]});
    let [sender, listener, other, open] =
        [filtered(), filtered(), filtered(), open()].map(|port| host.vm(&network, port));
    cloud.boot([&sender, &listener, &other, &open]);
    let group = Ipv4Addr::new(239, 1, 1, 1);
    let heard =
        |to: Ipv4Addr, port| overheard(&sender, (to.into(), port), [&listener, &other, &open]);
    let join = |vm: &Vm| {
        let IpAddr::V4(own) = vm.ip() else { unreachable!() };
        let socket = vm.netns().enter(|| once_free(|| UdpSocket::bind((group, 5000))));
        socket.join_multicast_v4(&group, &own).unwrap();
        socket
    };
    assert_eq!(heard(group, 5000), [false; 3]);
    assert_eq!(heard(Ipv4Addr::new(224, 0, 0, 251), 5000), [true; 3]);

    let (first, _second) = (join(&listener), join(&open));
    eventually("the listeners to hear", || heard(group, 5000) == [true, false, true]);
    assert_eq!(heard(group, 5001), [false, false, true]);

    settled(Duration::from_secs(1), || host.all_flows());
    let watch = host.watch_flows();
    host.restart(Agent::Ovs.name(), Signal::SIGKILL);
    host.wait_log(Agent::Ovs.name(), "pass 1:");
    assert_eq!(watch.changes(), [""; 0]);

    drop(first);
    eventually("the one that left to hear no more", || heard(group, 5000) == [false, false, true]);
}

#[test]
fn a_port_that_an_operator_puts_on_a_vlan_is_switched_and_judged() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&options(Driver::OpenFlow));
    let (network, servers) = (cloud.network("local", "10.0.0.0/24"), group(&cloud, true));
    allow(&cloud, &servers, "tcp", 80, None);
    let server = host.boot_vm(&network, json!({"security_groups": [servers]}));
    let probe = Guest::new(&host, "probe", "02:00:00:00:00:77");
    probe.add_address("10.0.0.1/24");
    host.vsctl(&format!("add-port br-int probe tag={}", host.tag(server.ovs_port()).unwrap()));
    eventually("a connection", || probe.probe(&server).port(80).tcp().is_some());
    assert!(probe.probe(&server).port(81).tcp().is_none());
}
