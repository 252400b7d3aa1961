//! Leases across restarts, moves and changes of owner.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use dhcp_driver::{DhcpDriver, FixedIp, Ipv6Mode, Outcome, Subnet};
use neutron_lab::dhcp::{ACK, Client4, Client6, NAK, REQUEST, SILENCE, association, granted, v4};
use neutron_lab::{Guest, PATIENCE, eventually};
use neutron_types::SubnetId;

use crate::fixture::{
    Host, SERVER, add_port, add_subnet, as_is, mac, on_host, remove_port, with_kill_scripts,
};

/// Whether the driver says that a guest has taken a lease of this address, which must be served.
fn has_leased(host: &Host, address: &str) -> bool {
    let address = address.parse().unwrap();
    let ports = host.agent.runtime.block_on(host.agent.driver.ports(&host.network)).unwrap();
    assert!(ports.values().all(|port| !port.refusals.contains_key(&address)), "{ports:#?}");
    ports.values().any(|port| port.leased_at.contains_key(&address))
}

fn add_ipv6(host: &mut Host) {
    add_subnet(&mut host.network, "fd01::/64", Some(Ipv6Mode::Stateful));
    add_port(&mut host.network, 5, &["10.0.0.5", "fd01::5"]);
}

/// LP 1913723 and LP 1645835.
#[test]
fn a_reused_address_goes_to_its_new_owner_without_a_restart() {
    on_host(as_is, |host| {
        add_ipv6(host);
        host.enable();
        let pid = host.pid("dnsmasq");
        let guests = [5, 6, 7].map(|port| host.guest(port));
        let mut first = Client4::new(&guests[0], 5);
        first.options.push((61, b"chosen by the guest".to_vec()));
        first.lease();
        Client6::new(&guests[0]).lease();

        // The second change happens while no agent runs.
        for (old, new) in [(5, 6), (6, 7)] {
            remove_port(&mut host.network, old);
            add_port(&mut host.network, new, &["10.0.0.5", "fd01::5"]);
            assert_eq!(host.reload(), Outcome::Reloaded);
            let guest = &guests[usize::from(new) - 5];
            assert_eq!(Client4::new(guest, new).lease_at_once().address, "10.0.0.5");
            assert_eq!(granted(&Client6::new(guest).lease()).unwrap(), "fd01::5");
            assert_eq!(Client4::new(guest, old).try_offer(), None);
            host.restart_agent();
        }
        assert_eq!(host.pid("dnsmasq"), pid);
    });
}

/// LP 1861032.
#[test]
fn a_rebuilt_guest_gets_its_ipv6_address_and_its_neighbour_keeps_its_own() {
    on_host(as_is, |host| {
        add_ipv6(host);
        add_port(&mut host.network, 6, &["fd01::6"]);
        host.enable();
        let [mut rebuilt, neighbour] = [5, 6].map(|port| Client6::new(&host.guest(port)));
        let server = neighbour.lease().remove(&2).unwrap();
        let mut rebuild = || {
            rebuilt.reinstall();
            assert_eq!(granted(&rebuilt.lease()).unwrap(), "fd01::5");
        };
        rebuild();
        let pid = host.pid("dnsmasq");
        rebuild();
        host.restart_agent();
        host.enable();
        rebuild();
        assert_eq!(host.pid("dnsmasq"), pid);

        let renewed = neighbour.ask(Client6::RENEW, Some("fd01::6"), Some(&server));
        assert_eq!(granted(&renewed).unwrap(), "fd01::6");
    });
}

#[test]
fn a_lease_that_the_former_owner_takes_during_the_change_ends_too() {
    on_host(with_kill_scripts, |host| {
        add_ipv6(host);
        host.enable();
        let clients = [5, 6, 7].map(|port| Client6::new(&host.guest(port)));
        for (old, new, outcome) in [(5, 6, Outcome::Reloaded), (6, 7, Outcome::Started)] {
            // The files change, but dnsmasq does not hear of it, and the agent ends.
            host.kill_script("dnsmasq", "exit 1");
            remove_port(&mut host.network, old);
            add_port(&mut host.network, new, &["10.0.0.5", "fd01::5"]);
            host.agent.reload(&host.network).unwrap_err();
            host.restart_agent();
            let lease = |port: u8| granted(&clients[usize::from(port) - 5].lease());
            assert_eq!(lease(old).unwrap(), "fd01::5");

            host.kill_script("dnsmasq", "kill -$1 $2");
            if outcome == Outcome::Started {
                host.kill("dnsmasq", host.pid("dnsmasq"));
            }
            assert_eq!(host.reload(), outcome);
            assert_eq!(lease(new).unwrap(), "fd01::5");
        }
    });
}

/// dnsmasq empties its lease file at each renewal, and then writes it anew.
#[test]
fn leases_end_while_other_guests_renew_theirs() {
    on_host(as_is, |host| {
        add_ipv6(host);
        add_port(&mut host.network, 9, &["10.0.0.9"]);
        host.enable();
        let clients = [5, 6].map(|port| Client6::new(&host.guest(port)));
        let bystander = Client4::new(&host.guest(9), 9);
        let (_running, stopped) = mpsc::channel::<()>();
        thread::spawn(move || {
            while stopped.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
                let choice = [(50, v4("10.0.0.9")), (54, v4(SERVER))];
                bystander.send(REQUEST, None, &choice, SILENCE);
            }
        });
        for (old, new) in [(5, 6), (6, 5)].repeat(10) {
            assert_eq!(granted(&clients[usize::from(old) - 5].lease()).unwrap(), "fd01::5");
            remove_port(&mut host.network, old);
            add_port(&mut host.network, new, &["10.0.0.5", "fd01::5"]);
            host.agent.reload(&host.network).unwrap();
        }
    });
}

#[test]
fn many_leases_are_released_at_once_and_others_stay() {
    on_host(as_is, |host| {
        for number in 10..110 {
            add_port(&mut host.network, number, &[&format!("10.0.0.{number}")]);
        }
        host.enable();
        assert_eq!(host.read("leases").lines().count(), 101);
        host.network.ports.truncate(2);
        assert_eq!(host.reload(), Outcome::Reloaded);
        assert_eq!(host.read("leases"), "0 fa:16:3e:00:00:05 10.0.0.5 host-10-0-0-5 *\n");
    });
}

#[test]
fn a_lease_that_cannot_be_released_costs_a_restart() {
    on_host(as_is, |host| {
        host.enable();
        host.namespace().sh("iptables -A INPUT -i lo -p udp --dport 67 -j DROP");
        remove_port(&mut host.network, 5);
        add_port(&mut host.network, 6, &["10.0.0.5"]);
        assert_eq!(host.reload(), Outcome::Restarted);
        assert_eq!(Client4::new(&host.guest(6), 6).lease().address, "10.0.0.5");
    });
}

/// LP 1345947, LP 2124215 and LP 1457900.
#[test]
fn a_server_with_no_history_renews_and_leaves_other_servers_clients_alone() {
    on_host(as_is, |host| {
        host.enable();
        let guest = host.guest(5);
        guest.add_address("10.0.0.5/24");
        let client = Client4::new(&guest, 5);
        let renew = |address| {
            eventually("an answer", || {
                client.send(REQUEST, Some((address, SERVER, 2)), &[], SILENCE)
            })
        };
        assert_eq!(renew("10.0.0.5").kind, ACK);
        assert_eq!(renew("10.0.0.77").kind, NAK);

        let select = |server, patience| {
            client.send(REQUEST, None, &[(50, v4("10.0.0.5")), (54, v4(server))], patience)
        };
        assert_eq!(select("10.0.0.3", SILENCE), None);
        assert_eq!(select(SERVER, PATIENCE).unwrap().kind, ACK);
    });
}

/// LP 1722126.
#[test]
fn an_ipv6_lease_outlasts_a_restart_and_a_move() {
    on_host(as_is, |host| {
        add_ipv6(host);
        host.enable();
        let client = Client6::new(&host.guest(5));
        let server = client.lease().remove(&2).unwrap();

        host.network.mtu = 1300;
        assert_eq!(host.reload(), Outcome::Restarted);
        assert!(has_leased(host, "fd01::5") && !has_leased(host, "10.0.0.5"));
        let renewed = client.ask(Client6::RENEW, Some("fd01::5"), Some(&server));
        assert_eq!(granted(&renewed).unwrap(), "fd01::5");

        // The next host has only the port. Its NoBinding has a client send a REQUEST at once.
        host.agent.disable(&host.network);
        assert_eq!(host.enable(), Outcome::Started);
        let renewed = client.ask(Client6::RENEW, Some("fd01::5"), Some(&server));
        assert_eq!(association(&renewed)[&13][..2], [0, 3]);
        let request = || granted(&client.ask(REQUEST, Some("fd01::5"), Some(&server)));
        assert_eq!(eventually("the address", request), "fd01::5");
    });
}

/// Its guest may have its lease from another agent's server, which has since gone.
#[test]
fn a_port_that_was_added_later_can_rebind_and_reboot() {
    on_host(as_is, |host| {
        host.enable();
        let (pid, guest) = (host.pid("dnsmasq"), host.guest(6));
        Client4::new(&host.guest(5), 5).offer();
        let wire = guest.wire();
        for port in 6..80 {
            add_port(&mut host.network, port, &[&format!("10.0.0.{port}")]);
        }
        assert_eq!(host.reload(), Outcome::Reloaded);
        let is_reply = |frame: &[u8]| frame.get(34..36) == Some(&[0, 67]);
        assert_eq!(wire.receive(SILENCE, is_reply), None, "no guest is told what it did not ask");

        let rebooting = |port, address| {
            Client4::new(&guest, port).send(REQUEST, None, &[(50, v4(address))], PATIENCE / 6)
        };
        assert_eq!(rebooting(7, "10.0.0.7").unwrap().kind, ACK);
        assert_eq!(rebooting(79, "10.0.0.79").unwrap().kind, ACK);
        assert_eq!(rebooting(8, "10.0.0.9").unwrap().kind, NAK);
        guest.add_address("10.0.0.6/24");
        let rebinding = Some(("10.0.0.6", "255.255.255.255", 2));
        let reply = Client4::new(&guest, 6).send(REQUEST, rebinding, &[], PATIENCE / 6).unwrap();
        assert_eq!((reply.kind, &reply.options[&51][..]), (ACK, &86_400_u32.to_be_bytes()[..]));
        assert_eq!(host.pid("dnsmasq"), pid);
    });
}

#[test]
fn ports_that_come_in_bulk_all_get_leases_but_for_one_that_goes_meanwhile() {
    on_host(as_is, |host| {
        host.enable();
        let (pid, guest) = (host.pid("dnsmasq"), host.guest(6));
        let before = host.read("leases").lines().count();
        for port in 6..250 {
            add_port(&mut host.network, port, &[&format!("10.0.0.{port}")]);
        }
        assert_eq!(host.reload(), Outcome::Reloaded);
        remove_port(&mut host.network, 6);
        assert_eq!(host.reload(), Outcome::Reloaded);
        eventually("a lease for each port that is left", || {
            let held = host.read("leases");
            held.lines().count() == before + 243 && !held.contains("10.0.0.6 ")
        });
        let rebooting = [(50, v4("10.0.0.248"))];
        let reply = Client4::new(&guest, 248).send(REQUEST, None, &rebooting, PATIENCE / 6);
        assert_eq!(reply.unwrap().kind, ACK);
        assert_eq!(host.pid("dnsmasq"), pid);
    });
}

#[test]
fn a_subnet_behind_a_relay_is_served_and_its_addresses_change_hands() {
    on_host(as_is, |host| {
        let far = Subnet::new(SubnetId::from_u128(9), "10.9.0.0/24".parse().unwrap());
        let give = |host: &mut Host, port| {
            let address = FixedIp::new(far.id, "10.9.0.5".parse().unwrap());
            add_port(&mut host.network, port, &[]).fixed_ips.push(address);
        };
        host.network.non_local_subnets.push(far.clone());
        give(host, 8);
        host.enable();
        let pid = host.pid("dnsmasq");

        let router = host.guest(1);
        let guest = Guest::new(&host.switch, "far", &mac(8).to_string());
        host.switch.sh("ip link set far netns guest-vm1");
        router.add_address("10.0.0.1/24");
        router.sh(&format!(
            "ip address add 10.9.0.1/24 dev far; ip link set far up
             dnsmasq --conf-file=/dev/null --pid-file --port=0 --dhcp-relay=10.9.0.1,{SERVER}"
        ));
        assert_eq!(Client4::new(&guest, 8).lease().address, "10.9.0.5");
        eventually("the lease to be on record", || has_leased(host, "10.9.0.5"));

        remove_port(&mut host.network, 8);
        give(host, 9);
        assert_eq!(host.reload(), Outcome::Reloaded);
        assert!(!has_leased(host, "10.9.0.5"), "the driver's own request counted");
        let rebooting = [(50, v4("10.9.0.5"))];
        let reply = Client4::new(&guest, 9).send(REQUEST, None, &rebooting, PATIENCE / 6);
        assert_eq!(reply.unwrap().kind, ACK);
        assert_eq!(Client4::new(&guest, 8).try_offer(), None);
        assert!(host.pids("dnsmasq").contains(&pid));
    });
}
