//! A guest that names its neighbour's MAC address to the server.

use std::net::{IpAddr, SocketAddrV6, UdpSocket};
use std::time::Duration;

use dhcp_driver::{Ipv6Mode, Outcome};
use neutron_lab::dhcp::{
    Client4, Client6, DECLINE, RELEASE, REQUEST, SILENCE, association, checksum, granted, mac, v4,
};
use neutron_lab::wire::{contains, ethernet, mac_bytes};
use neutron_lab::{Guest, eventually};

use crate::fixture::{Host, SERVER, add_port, add_subnet, as_is, on_host};

const SERVER_V6: &str = "fd01::2";

#[test]
fn a_guest_cannot_end_anothers_lease() {
    on_host(as_is, |host| {
        add_port(&mut host.network, 6, &["10.0.0.6"]);
        host.enable();
        let (owner, guest) = (Client4::new(&host.guest(5), 5), host.guest(6));
        let [honest, mut impostor] = [(); 2].map(|()| Client4::new(&guest, 6));
        impostor.poses_as = Some(5);
        let (server, address) = ((54, v4(SERVER)), (50, v4("10.0.0.5")));
        let ends_lease = |host: &Host, kind, source: Option<&str>| {
            owner.lease();
            let options = [server.clone(), address.clone()];
            let options = &options[..if kind == RELEASE { 1 } else { 2 }];
            impostor.send(kind, source.map(|it| (it, SERVER, 2)), options, Duration::ZERO);
            // dnsmasq takes a guest's messages in order, and writes its file after each.
            honest.offer();
            !host.read("leases").contains("10.0.0.5")
        };
        assert!(!ends_lease(host, RELEASE, Some("10.0.0.5")));
        assert!(!ends_lease(host, DECLINE, None) && !ends_lease(host, DECLINE, Some("10.0.0.6")));

        // This is a namespace as an earlier release or upstream's agent leaves it.
        host.namespace().sh("iptables -t mangle -F INPUT; ip link set lo alias ''");
        assert!(ends_lease(host, RELEASE, Some("10.0.0.5")));
        host.restart_agent();
        assert_eq!(host.enable(), Outcome::Unchanged);
        assert!(!ends_lease(host, RELEASE, Some("10.0.0.5")));

        // Outside the pool, a sender may be a relay.
        host.network.subnets[0].allocation_pools = vec![ip("10.0.0.2")..=ip("10.0.0.5")];
        host.reload();
        assert!(!ends_lease(host, DECLINE, None) && ends_lease(host, DECLINE, Some("10.0.0.6")));
    });
}

#[test]
fn a_guest_cannot_end_anothers_lease_by_its_client_id() {
    on_host(as_is, |host| {
        add_port(&mut host.network, 6, &["10.0.0.6"]);
        host.enable();
        let [owner, impostor] = [5, 6].map(|port| {
            let mut client = Client4::new(&host.guest(port), port);
            client.options.push((61, [vec![1], mac_bytes(&mac(5))].concat()));
            client
        });
        let ends_lease = |client: &Client4| {
            assert_eq!(owner.lease().address, "10.0.0.5");
            let release = [(54, v4(SERVER))];
            client.send(RELEASE, Some(("10.0.0.5", SERVER, 2)), &release, Duration::ZERO);
            client.offer();
            assert_eq!(impostor.lease().address, "10.0.0.6");
            impostor.offer();
            !host.read("leases").contains("10.0.0.5")
        };
        assert!(!ends_lease(&impostor) && ends_lease(&owner));
    });
}

#[test]
fn a_guest_cannot_take_anothers_ipv6_address() {
    on_host(as_is, |host| {
        add_subnet(&mut host.network, "fd01::/64", Some(Ipv6Mode::Stateful));
        add_port(&mut host.network, 5, &["fd01::5"]);
        add_port(&mut host.network, 6, &["fd01::6"]);
        host.enable();
        let impostor = host.guest(6);
        assert_eq!(granted(&Client6::new(&impostor).lease()).unwrap(), "fd01::6");
        for address in ["fd01::1/64", "fd01::6/64"] {
            impostor.add_address(address);
        }
        eventually("a relay's answer", || is_offered_anothers(&impostor, "fd01::1"));
        assert!(!is_offered_anothers(&impostor, "fd01::6"));

        for (kind, option) in [(135, 1), (136, 2)] {
            // The later claim shows when the earlier one would have arrived.
            for (address, port) in [("fe80::5", 5), ("fe80::6", 6)] {
                let tap = host.tap();
                let stale = format!("lladdr {} nud stale", mac(9));
                host.namespace().sh(&format!("ip neigh replace {address} dev {tap} {stale}"));
                impostor.wire().send(&claim(kind, option, address, port));
            }
            eventually("the honest claim", || neighbour(host, "fe80::6").contains(&mac(6)));
            assert!(!neighbour(host, "fe80::5").contains(&mac(5)), "type {kind}");
        }
    });
}

#[test]
fn a_guest_that_knows_anothers_duid_cannot_cost_it_its_address() {
    on_host(as_is, |host| {
        add_subnet(&mut host.network, "fd01::/64", Some(Ipv6Mode::Stateful));
        add_port(&mut host.network, 5, &["fd01::5"]);
        add_port(&mut host.network, 6, &["fd01::6"]);
        host.enable();
        let guests = [5, 6].map(|port| host.guest(port));
        let [owner, mut impostor] = guests.each_ref().map(Client6::new);
        let server = owner.lease().remove(&2).unwrap();
        assert_eq!(granted(&impostor.lease()).unwrap(), "fd01::6");
        impostor.pose_as(&owner);

        let ask = |client: &Client6, kind| client.ask(kind, Some("fd01::5"), Some(&server));
        for kind in [Client6::RELEASE, Client6::DECLINE] {
            ask(&impostor, kind);
            assert_ne!(granted(&ask(&impostor, REQUEST)).as_deref(), Some("fd01::5"));
            // NoBinding, with no lifetime of zero, has a client keep its address and request it.
            let renewed = association(&ask(&owner, Client6::RENEW));
            assert_eq!((&renewed[&13][..2], renewed.get(&5)), (&[0, 3][..], None), "type {kind}");
            assert_eq!(granted(&ask(&owner, REQUEST)).unwrap(), "fd01::5");
        }
    });
}

#[test]
fn what_a_guest_forged_before_the_first_ipv6_subnet_is_forgotten() {
    on_host(as_is, |host| {
        add_port(&mut host.network, 6, &["10.0.0.6"]);
        host.enable();
        let (impostor, tap) = (host.guest(6), host.tap());
        let set = |host: &Host, address: &str, state: &str| {
            let entry = format!("{address} dev {tap} lladdr {} nud {state}", mac(9));
            host.namespace().sh(&format!("ip neigh replace {entry}"));
        };
        let forge = |address: &str, port| impostor.wire().send(&claim(136, 2, address, port));
        // The claims are sent to this address, which the subnet will give to the server.
        host.namespace().sh(&format!("ip address add {SERVER_V6}/64 dev {tap} nodad"));
        set(host, "fe80::7", "permanent");
        set(host, "fe80::5", "stale");
        forge("fe80::5", 5);
        eventually("the forgery", || neighbour(host, "fe80::5").contains(&mac(5)));

        add_subnet(&mut host.network, "fd01::/64", Some(Ipv6Mode::Stateful));
        host.reload();
        assert!(!neighbour(host, "fe80::5").contains(&mac(5)));
        assert!(neighbour(host, "fe80::7").contains(&mac(9)), "an operator's entry stays");

        for (address, port) in [("fe80::5", 5), ("fe80::6", 6)] {
            set(host, address, "stale");
            forge(address, port);
        }
        eventually("the honest claim", || neighbour(host, "fe80::6").contains(&mac(6)));
        assert!(!neighbour(host, "fe80::5").contains(&mac(5)));
    });
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn neighbour(host: &Host, address: &str) -> String {
    host.namespace().sh(&format!("ip neigh show {address}"))
}

/// Relays a solicitation in the name of port 5.
fn is_offered_anothers(guest: &Guest, source: &str) -> bool {
    let option = |code: u8, value: &[u8]| [&[0, code, 0, value.len() as u8], value].concat();
    let solicit = [vec![1, 0, 0, 1], option(1, &[0, 2, 0, 0, 0, 9, 1]), option(3, &[0; 12])];
    let client = option(79, &[vec![0, 1], mac_bytes(&mac(5))].concat());
    let relayed = [vec![12, 0], v4(source), v4("fe80::5"), client, option(9, &solicit.concat())];

    let socket = neutron_lab::once_free(|| guest.netns().enter(|| UdpSocket::bind((source, 547))));
    socket.set_read_timeout(Some(SILENCE)).unwrap();
    let server = SocketAddrV6::new(SERVER_V6.parse().unwrap(), 547, 0, 0);
    socket.send_to(&relayed.concat(), server).unwrap();
    let mut reply = [0; 1500];
    socket.recv(&mut reply).is_ok_and(|length| contains(&reply[..length], &v4("fd01::5")))
}

/// Neighbour discovery from port 6, which says that `address` is at the MAC address of `port`.
fn claim(kind: u8, option: u8, address: &str, port: u8) -> Vec<u8> {
    const OVERRIDE: u8 = 0x20;
    let (flags, target) = if option == 2 { (OVERRIDE, address) } else { (0, SERVER_V6) };
    let header = vec![kind, 0, 0, 0, flags, 0, 0, 0];
    let mut message = [header, v4(target), vec![option, 1], mac_bytes(&mac(port))].concat();
    let ends = [v4(address), v4(SERVER_V6)].concat();
    let sum = checksum(&[&ends[..], &[0, 32, 0, 58], &message].concat());
    message[2..4].copy_from_slice(&sum.to_be_bytes());
    let packet = [&[0x60, 0, 0, 0, 0, 32, 58, 255], &ends[..], &message].concat();
    ethernet(&mac(6), &mac(2), 0x86dd, &packet)
}
