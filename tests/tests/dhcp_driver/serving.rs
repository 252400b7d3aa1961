//! What guests are told.

use std::fs;
use std::num::NonZeroU32;

use dhcp_driver::{
    DhcpDriver, DnsAssignment, ExtraOption, HostRoute, IpVersion, Ipv6Mode, Outcome,
};
use neutron_lab::dhcp::{Client4, Client6, checksum, granted, v4};
use neutron_lab::wire::contains;
use neutron_lab::{PATIENCE, eventually};

use crate::client::{connect, resolve, resolve_over};
use crate::fixture::{SERVER, add_port, add_subnet, as_is, on_host, option, remove_port};

#[test]
fn a_real_client_gets_its_lease_and_teardown_leaves_nothing() {
    let adjust = |settings: &mut dhcp_driver::Settings, node: &neutron_lab::Node| {
        settings.dnsmasq.lease_duration = Some(600);
        settings.dnsmasq.renewal_time = NonZeroU32::new(100);
        settings.dnsmasq.base_log_dir = Some(node.dir().join("logs"));
    };
    on_host(adjust, |host| {
        let route = HostRoute::new("10.9.0.0/16".parse().unwrap(), "10.0.0.9".parse().unwrap());
        host.network.subnets[0].host_routes.push(route);
        assert_eq!(host.enable(), Outcome::Started);
        assert_eq!(host.agent.existing(), [host.network.id]);

        let guest = host.guest(5);
        let lease = guest.lease();
        for (name, value) in [
            ("ip", "10.0.0.5"),
            ("router", "10.0.0.1"),
            ("dns", SERVER),
            ("mtu", "1400"),
            ("lease", "600"),
            ("domain", "openstacklocal"),
            ("staticroutes", "10.9.0.0/16 10.0.0.9 0.0.0.0/0 10.0.0.1"),
        ] {
            assert_eq!(lease[name], value, "{lease:?}");
        }
        assert_eq!(Client4::new(&guest, 5).lease().options[&58], 100u32.to_be_bytes());
        assert_eq!(Client4::new(&guest, 6).try_offer(), None);
        let log = host.switch.dir().join(format!("logs/{}/dhcp_dns_log", host.network.id));
        assert!(fs::read_to_string(log).unwrap().contains("DHCPACK"));

        host.agent.disable(&host.network);
        host.assert_nothing_left();
        host.agent.disable(&host.network);
    });
}

#[test]
fn each_change_costs_the_least_that_it_can() {
    on_host(as_is, |host| {
        host.enable();
        let (guest, pid) = (host.guest(5), host.pid("dnsmasq"));
        Client4::new(&guest, 5).lease();
        assert_eq!((host.enable(), host.reload()), (Outcome::Unchanged, Outcome::Unchanged));

        // Process ids count threads too, and one enters the namespace to ask for the port's lease.
        let last_pid = || fs::read_to_string("/proc/sys/kernel/ns_last_pid").unwrap();
        let last_pid = || last_pid().trim().parse::<u32>().unwrap();
        add_port(&mut host.network, 6, &["10.0.0.6"]);
        let before = last_pid();
        assert_eq!(host.reload(), Outcome::Reloaded);
        assert_eq!(last_pid(), before + 1);
        assert_eq!(Client4::new(&guest, 6).lease_at_once().address, "10.0.0.6");

        remove_port(&mut host.network, 6);
        host.network.subnets[0].dns_nameservers = vec!["10.0.0.53".parse().unwrap()];
        host.network.subnets[0].gateway_ip = "10.0.0.254".parse().ok();
        assert_eq!(host.reload(), Outcome::Reloaded);
        let lease = Client4::new(&guest, 5).lease_at_once();
        assert_eq!([&lease.options[&3], &lease.options[&6]], [&v4("10.0.0.254"), &v4("10.0.0.53")]);
        assert_eq!(Client4::new(&guest, 6).try_offer(), None);
        assert_eq!(host.pid("dnsmasq"), pid);

        add_subnet(&mut host.network, "10.1.0.0/24", None);
        add_port(&mut host.network, 7, &["10.1.0.7"]);
        assert_eq!(host.reload(), Outcome::Restarted);
        assert_eq!(Client4::new(&guest, 7).lease_at_once().address, "10.1.0.7");

        let (agent, pid) = (&host.agent, host.pid("dnsmasq"));
        let restarted = agent.runtime.block_on(agent.driver.restart(&host.network));
        assert_eq!(restarted.unwrap(), Outcome::Restarted);
        assert_ne!(host.pid("dnsmasq"), pid);
    });
}

#[test]
fn routes_past_the_size_of_an_option_do_not_cost_the_others() {
    on_host(as_is, |host| {
        let route = HostRoute::new("10.99.0.0/16".parse().unwrap(), "10.0.0.9".parse().unwrap());
        host.network.subnets[0].host_routes.push(route);
        for number in 1..=35 {
            add_subnet(&mut host.network, &format!("10.{number}.0.0/24"), None);
        }
        host.enable();
        let mut client = Client4::new(&host.guest(5), 5);
        client.options.push((57, 1400u16.to_be_bytes().into()));
        let routes = &client.offer().options[&121];
        let last = [16, 10, 99, 10, 0, 0, 9, 0, 10, 0, 0, 1];
        assert!(routes.len() > 255 - 8 && routes.ends_with(&last), "{routes:?}");
    });
}

#[test]
fn boot_options_follow_the_port_and_the_kind_of_client() {
    on_host(as_is, |host| {
        add_port(&mut host.network, 6, &["10.0.0.6"]).extra_dhcp_opts = vec![
            option("tag:!ipxe,67", "undionly.kpxe"),
            option("tag:ipxe,bootfile-name", "boot.ipxe"),
        ];
        add_port(&mut host.network, 7, &["10.0.0.7"]).extra_dhcp_opts =
            vec![option("client-id", "card")];
        host.enable();
        let guest = host.guest(5);
        assert_eq!(Client4::new(&guest, 5).lease().text(67), None);

        let mut client = Client4::new(&guest, 6);
        assert_eq!(client.lease().text(67), Some("undionly.kpxe"));
        client.options.push((175, vec![1, 1, 1]));
        assert_eq!(client.lease().text(67), Some("boot.ipxe"));

        let mut by_id = Client4::new(&guest, 99);
        by_id.options.push((61, b"card".to_vec()));
        assert_eq!(by_id.lease().address, "10.0.0.7");
    });
}

#[test]
fn ipv6_guests_get_what_their_subnets_mode_gives() {
    on_host(as_is, |host| {
        add_subnet(&mut host.network, "fd01::/64", Some(Ipv6Mode::Stateful)).dns_nameservers =
            vec!["fd01::53".parse().unwrap()];
        add_subnet(&mut host.network, "fd02::/64", Some(Ipv6Mode::Stateless));
        add_subnet(&mut host.network, "fd03::/64", Some(Ipv6Mode::Slaac));
        add_port(&mut host.network, 5, &["10.0.0.5", "fd01::5"]);
        add_port(&mut host.network, 6, &["10.0.0.6", "fd02::6", "fd03::6"]).extra_dhcp_opts =
            vec![ExtraOption::new("59", "tftp://boot", IpVersion::V6)];
        host.enable();

        let lease = Client6::new(&host.guest(5)).lease();
        assert_eq!(granted(&lease).unwrap(), "fd01::5");
        assert_eq!(lease[&23], v4("fd01::53"));
        assert!(contains(&lease[&24], b"openstacklocal") && !lease.contains_key(&59));

        let guest = host.guest(6);
        let client = Client6::new(&guest);
        let boot = eventually("the option", || client.ask(Client6::INFORM, None, None).remove(&59));
        assert_eq!(boot, b"tftp://boot");
        assert_eq!(granted(&client.ask(Client6::SOLICIT, None, None)), None);
        assert_eq!(Client4::new(&guest, 6).lease().address, "10.0.0.6");

        guest.add_address("fd03::6/64");
        let lookup = "busybox nslookup -type=aaaa host-fd03--6.openstacklocal fd03::2";
        assert!(guest.sh(lookup).contains("Address: fd03::6"));
    });
}

#[test]
fn a_network_with_only_slaac_gets_dns_alone() {
    on_host(as_is, |host| {
        host.network.subnets.clear();
        host.network.ports[0].fixed_ips.clear();
        add_subnet(&mut host.network, "fd03::/64", Some(Ipv6Mode::Slaac));
        add_port(&mut host.network, 5, &["fd03::5"]);
        assert_eq!((host.enable(), host.enable()), (Outcome::Started, Outcome::Unchanged));
        let sockets = || host.namespace().sh("ss -Hlun");
        eventually("a DNS socket", || sockets().contains("[fd03::2]:53"));
        assert!(!sockets().contains(":547"));
    });
}

/// LP 1501206.
#[test]
fn names_resolve_for_the_subnet_and_for_nobody_else() {
    on_host(as_is, |host| {
        let address = "10.0.0.5".parse().unwrap();
        host.network.ports[1].dns_assignment = vec![DnsAssignment::new(address, "web", "web.lab.")];
        host.enable();
        let guest = host.guest(5);
        guest.add_address("10.0.0.1/24");
        let over_tcp = || resolve_over(&mut connect(&guest, "10.0.0.2:53")?, "web.lab");
        assert_eq!(eventually("an answer", || resolve(&guest, SERVER, "web.lab")), "10.0.0.5");
        assert_eq!(eventually("an answer over TCP", over_tcp), "10.0.0.5");

        // The guest is the gateway, and now speaks for an address beyond it.
        guest.add_address("198.51.100.1/32");
        guest.sh("ip route add 10.0.0.2 dev eth0 src 198.51.100.1");
        eventually("a way there and back", || guest.pings(SERVER.parse().unwrap()));
        assert_eq!((resolve(&guest, SERVER, "web.lab"), over_tcp()), (None, None));
    });
}

/// LP 1244589 and LP 1811639.
#[test]
fn replies_have_finished_checksums_despite_offload() {
    let offloading_veth = |settings: &mut dhcp_driver::Settings, _: &_| {
        (settings.use_veth, settings.userspace_datapath) = (true, false);
    };
    on_host(offloading_veth, |host| {
        add_subnet(&mut host.network, "fd01::/64", Some(Ipv6Mode::Stateful));
        host.enable();
        let guest = host.guest(5);
        // The guest's kernel would drop a bad reply, so the question is put through the wire.
        let client6 = Client6::new(&guest);
        let valid = || {
            let wire = guest.wire();
            Client4::new(&guest, 5).offer();
            let frame =
                wire.receive(PATIENCE, |it| it[12] == 8 && it[34..38] == [0, 67, 0, 68]).unwrap();
            let ipv4 = checksum(&[&frame[26..34], &[0, 17], &frame[38..40], &frame[34..]].concat());
            let frame = eventually("a DHCPv6 reply", || {
                client6.provoke();
                wire.receive(neutron_lab::dhcp::SILENCE, |it| {
                    it.get(54..58) == Some(&[2, 35, 2, 34])
                })
            });
            let ipv6 = checksum(&[&frame[22..54], &[0, 17], &frame[58..60], &frame[54..]].concat());
            (ipv4 == 0, ipv6 == 0)
        };
        assert_eq!(valid(), (true, true));
        host.namespace().sh("iptables -t mangle -F; ip6tables -t mangle -F");
        eventually("unfinished checksums", || valid() == (false, false));
    });
}
