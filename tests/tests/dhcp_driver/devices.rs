//! The namespace, its devices and its routes.

use dhcp_driver::{DhcpDriver, Ipv6Mode, Outcome, Segment, Server, Settings};
use neutron_lab::dhcp::{ACK, Client4, REQUEST, v4};
use neutron_lab::{Node, PATIENCE, eventually};
use neutron_types::{SegmentId, SegmentationId};

use crate::client::resolve;
use crate::fixture::{add_port, add_subnet, as_is, on_host, remove_port, tap};

#[test]
fn a_new_port_starts_on_the_dead_vlan_and_is_never_put_back() {
    on_host(as_is, |host| {
        host.agent.enable(&host.network).unwrap();
        let (tap, port) = (host.tap(), host.network.servers[0].port);
        let vlan = || host.switch.vsctl(&format!("get Port {tap} tag vlan_mode trunks"));
        assert_eq!(vlan(), "4095\ntrunk\n[4095]");
        assert_eq!(
            host.switch.vsctl(&format!("get Interface {tap} external_ids")),
            format!(
                r#"{{attached-mac="fa:16:3e:00:00:02", iface-id="{port}", iface-status=active}}"#
            )
        );
        let client = Client4::new(&host.guest(5), 5);
        assert_eq!(client.try_offer(), None);

        host.enable();
        host.agent.enable(&host.network).unwrap();
        client.lease();
    });
}

#[test]
fn a_missing_bridge_is_named_and_can_be_made_later() {
    let adjust = |settings: &mut Settings, _: &Node| settings.integration_bridge = "br-late".into();
    on_host(adjust, |host| {
        let error = host.agent.enable(&host.network).unwrap_err().to_string();
        assert!(error.contains("bridge br-late does not exist"), "{error}");
        assert_eq!(host.agent.existing(), [host.network.id]);
        host.switch.add_bridge("br-late");
        assert_eq!(host.reload(), Outcome::Started);
    });
}

#[test]
fn a_veth_serves_and_can_replace_an_internal_port() {
    on_host(as_is, |host| {
        host.enable();
        host.settings.use_veth = true;
        host.restart_agent();
        assert_eq!((host.enable(), host.enable()), (Outcome::Restarted, Outcome::Unchanged));
        let (tap, inner) = (host.tap(), host.tap().replace("tap", "ns-"));
        assert_eq!(host.read("interface"), inner);
        let outer =
            format!("cat /sys/class/net/{tap}/mtu /proc/sys/net/ipv6/conf/{tap}/disable_ipv6");
        assert_eq!(host.switch.sh(&outer), "1400\n1");

        // The guest's kernel takes a DNS answer only with a finished checksum.
        let guest = host.guest(5);
        Client4::new(&guest, 5).lease();
        guest.add_address("10.0.0.5/24");
        eventually("an answer", || resolve(&guest, "10.0.0.2", "host-10-0-0-5"));
        host.agent.disable(&host.network);
        host.assert_nothing_left();
    });
}

#[test]
fn default_routes_follow_the_gateways() {
    on_host(as_is, |host| {
        add_subnet(&mut host.network, "fd01::/64", Some(Ipv6Mode::Stateful));
        for (ipv4, ipv6, routes) in [
            ("10.0.0.1", "fd01::1", "default via 10.0.0.1,default via fd01::1"),
            ("10.8.0.1", "", "default via 10.8.0.1,10.8.0.1 scope link"),
            ("", "fd08::1", "fd08::1 metric 1024,default via fd08::1"),
            ("", "", ""),
            // The kernel refuses this one, which must not stop the service.
            ("", "fd01::2", ""),
        ] {
            host.network.subnets[0].gateway_ip = ipv4.parse().ok();
            host.network.subnets[1].gateway_ip = ipv6.parse().ok();
            host.reload();
            let list = format!(
                "for v in 4 6; do ip -$v route show proto static dev {}; done | cut -d' ' -f1-3",
                host.tap()
            );
            assert_eq!(host.namespace().sh(&list).replace('\n', ","), routes);
        }
    });
}

#[test]
fn stale_devices_go_and_a_probe_of_this_host_stays() {
    on_host(as_is, |host| {
        host.enable();
        let mut add = |number, bound_to: &str, owner: &str| {
            let port = add_port(&mut host.network, number, &[]);
            (port.host, port.device_owner) = (bound_to.into(), owner.into());
            tap(port.id)
        };
        let (probe, moved, peer) =
            (add(6, "here", ""), add(7, "away", ""), add(8, "", "network:dhcp"));
        for name in [&probe, &moved, &peer, "tapunknown"] {
            host.switch
                .vsctl(&format!("add-port br-int {name} -- set Interface {name} type=internal"));
            host.switch.sh(&format!("ip link set {name} netns {}", host.namespace_name()));
        }
        // This one only shares its name with a port of the host.
        let bystander = host.guest(9);
        host.namespace().sh(&format!("ip link add {} type veth", bystander.tap()));
        assert_eq!(host.enable(), Outcome::Unchanged);
        assert_eq!(host.switch.ports("br-int"), [host.tap(), probe, bystander.tap().into()]);
        assert!(!host.namespace().sh("ip link").contains(bystander.tap()));
        host.switch.vsctl(&format!("del-port {}", bystander.tap()));

        remove_port(&mut host.network, 6);
        host.reload();
        assert_eq!(host.switch.ports("br-int"), [host.tap()]);
        assert_eq!(host.namespace().sh("ip -br link | grep -c ^tap"), "1");

        // The server's own port is replaced.
        let successor = add_port(&mut host.network, 3, &["10.0.0.3"]);
        successor.device_owner = "network:dhcp".into();
        host.network.servers[0].port = successor.id;
        remove_port(&mut host.network, 2);
        host.enable();
        assert_eq!(host.switch.ports("br-int"), [host.tap()]);
        assert_eq!(Client4::new(&host.guest(5), 5).lease().options[&54], v4("10.0.0.3"));
    });
}

#[test]
fn segments_share_a_namespace_and_leave_it_one_by_one() {
    on_host(as_is, |host| {
        let network = &mut host.network;
        add_subnet(network, "10.1.0.0/24", None);
        network.ports[0].fixed_ips.pop();
        add_port(network, 6, &["10.1.0.6"]);
        let second = add_port(network, 3, &["10.1.0.2"]);
        second.device_owner = "network:dhcp".into();
        let second = Server::new(second.id, None);
        network.servers.push(second);
        for (nth, key) in [None, Some(SegmentationId(200))].into_iter().enumerate() {
            let id = SegmentId::from_u128(nth as u128);
            network.subnets[nth].segment_id = Some(id);
            network.servers[nth].segment = Some(Segment::new(id, key));
        }
        host.enable();
        let guests = [host.guest(5), host.guest(6)];
        for (nth, server) in host.network.servers.iter().enumerate() {
            let (tap, vm, tag) = (tap(server.port), guests[nth].tap(), nth + 1);
            host.switch.vsctl(&format!("set Port {tap} tag={tag} -- set Port {vm} tag={tag}"));
        }
        guests[0].add_address("10.0.0.5/24");
        guests[1].add_address("10.1.0.6/24");
        let check = |nth: u8| {
            let (guest, server) = (&guests[usize::from(nth)], format!("10.{nth}.0.2"));
            let client = Client4::new(guest, 5 + nth);
            let lease = client.lease();
            assert_eq!(lease.options[&6], v4(&server));
            let renewal =
                client.send(REQUEST, Some((&lease.address, &server, 2 + nth)), &[], PATIENCE / 6);
            assert_eq!(renewal.unwrap().kind, ACK);
            assert_eq!(
                eventually("a name", || resolve(guest, &server, "host-10-1-0-6")),
                "10.1.0.6"
            );
        };
        check(0);
        check(1);

        host.restart_agent();
        assert_eq!(host.agent.existing(), [host.network.id]);
        add_port(&mut host.network, 7, &["10.1.0.7"]);
        assert_eq!(host.reload(), Outcome::Reloaded);
        Client4::new(&guests[1], 7).lease_at_once();
        remove_port(&mut host.network, 7);
        assert_eq!(host.reload(), Outcome::Reloaded);
        let (confs, id) = (host.settings.dhcp_confs.clone(), host.network.id);
        let directories =
            || ["None", "200"].map(|key| confs.join(format!("{key}/{id}/pid")).exists());
        assert_eq!(directories(), [true, true]);

        // The second server keeps its renewals when the first is replaced.
        let pid = |key| {
            let text = std::fs::read_to_string(confs.join(format!("{key}/{id}/pid"))).ok()?;
            text.trim().parse::<u32>().ok()
        };
        let second = pid("200").unwrap();
        host.kill("dnsmasq", pid("None").unwrap());
        eventually("the second server to follow", || pid("200").is_some_and(|it| it != second));
        check(0);
        check(1);
        assert_eq!((host.reload(), host.agent.driver.respawns()), (Outcome::Unchanged, 1));

        let first = host.network.servers.remove(0);
        host.reload();
        assert_eq!(directories(), [false, true]);
        host.wait_count("dnsmasq", 1);
        check(1);

        host.network.servers.push(first);
        host.reload();
        host.switch.vsctl(&format!("set Port {} tag=1 vlan_mode=access", tap(first.port)));
        check(0);
        check(1);
        assert_eq!(host.agent.disable(&host.network), [200]);
        host.assert_nothing_left();
    });
}
