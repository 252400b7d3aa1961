//! One port's text against another port's answers, as the real dnsmasq reads it.

use dhcp_driver::{DnsAssignment, Ipv6Mode, Settings};
use neutron_lab::dhcp::{Client4, Client6, DISCOVER, granted};
use neutron_lab::{Node, PATIENCE, eventually};

use crate::client::resolve;
use crate::fixture::{SERVER, add_port, add_subnet, as_is, on_host, option};

/// CVE-2021-40085.
#[test]
fn no_text_changes_another_ports_answers_or_ends_dnsmasq() {
    let unsupervised = |settings: &mut Settings, _: &Node| settings.respawn = false;
    on_host(unsupervised, |host| {
        let (victim, subnet) = (host.network.ports[1].id, host.network.subnets[0].id);
        host.enable();
        let guest = host.guest(5);
        guest.add_address("10.0.0.5/24");
        let mut client = Client4::new(&guest, 5);
        client.options.push((61, vec![1, 0xfa, 0x16, 0x3e, 0, 0, 5]));
        client.lease();
        let before = client.offer();

        let (by_port, by_subnet) =
            (format!("tag:port-{victim},42"), format!("tag:subnet-{subnet},42"));
        let names =
            ["42", "router", "58", "66", "67", "119", "255", "61", "3\n42", &by_port, &by_subnet];
        // In the first, the 1024th byte of the line is the last before the option for everybody.
        let overflow = "x".repeat(1024 - "tag:port-,66,".len() - 36) + "42,10.6.6.6";
        let values = [
            &overflow,
            "x\n42,10.6.6.6",
            "x\r42,10.6.6.6",
            "\"\\n\"42,10.6.6.6",
            "10.6.6.6",
            "",
            " ",
            "\"\"",
            "\"",
            "s",
            " #",
            ",",
            "\0",
            "01:fa:16:3e:00:00:05",
            "a,fa:16:3e:00:00:05",
            "a,10.0.0.5",
            "10.0.0.5",
            "host-10-0-0-5",
        ];
        let mut ports = 10..;
        for (name, value) in names.iter().flat_map(|name| values.map(|value| (name, value))) {
            let number = ports.next().unwrap();
            let address = format!("10.0.0.{number}");
            let port = add_port(&mut host.network, number, &[&address]);
            port.extra_dhcp_opts = vec![option(name, value)];
            port.dns_assignment = vec![DnsAssignment::new(address.parse().unwrap(), value, value)];
        }
        host.reload();
        let pid = host.pid("dnsmasq");

        assert_eq!(client.send(DISCOVER, None, &[], PATIENCE), Some(before));
        assert_eq!(
            eventually("an answer", || resolve(&guest, SERVER, "host-10-0-0-5")),
            "10.0.0.5"
        );
        let mut each = Client4::new(&guest, 0);
        for number in 10..ports.start {
            each.port = number;
            let offer = each.send(DISCOVER, None, &[], PATIENCE / 6).map(|offer| offer.address);
            assert_eq!(offer, Some(format!("10.0.0.{number}")));
        }
        assert_eq!(host.pid("dnsmasq"), pid);
    });
}

#[test]
fn a_client_id_finds_only_a_guest_that_no_mac_address_does() {
    on_host(as_is, |host| {
        add_subnet(&mut host.network, "fd01::/64", Some(Ipv6Mode::Stateful));
        add_port(&mut host.network, 5, &["10.0.0.5", "fd01::5"]);
        let guests = [5, 6].map(|port| host.guest(port));
        // The first guest's DUID, which does not end with the bytes of its MAC address.
        let id = [&[0, 2, 0, 0, 0, 9], guests[0].mac().as_bytes()].concat();
        let text = Vec::from_iter(id.iter().map(|byte| format!("{byte:02x}"))).join(":");
        add_port(&mut host.network, 6, &["10.0.0.6", "fd01::6"]).extra_dhcp_opts =
            vec![option("client-id", &text)];
        add_port(&mut host.network, 7, &["10.0.0.7"]).extra_dhcp_opts =
            vec![option("client-id", "01:fa:16:3e:00:00:07")];
        host.enable();

        let offer = |port, id: &[u8]| {
            let mut client = Client4::new(&guests[0], port);
            client.options.push((61, id.into()));
            client.offer().address
        };
        assert_eq!([5, 6, 99].map(|it| offer(it, &id)), ["10.0.0.5", "10.0.0.6", "10.0.0.6"]);
        let by_mac = [1, 0xfa, 0x16, 0x3e, 0, 0, 7];
        assert_eq!([5, 7].map(|it| offer(it, &by_mac)), ["10.0.0.5", "10.0.0.7"]);
        // dnsmasq goes by the id alone until it has learned a DHCPv6 client's MAC address.
        for (guest, address) in guests.iter().zip(["fd01::5", "fd01::6"]) {
            let client = Client6::new(guest);
            let offered = || granted(&client.ask(Client6::SOLICIT, None, None));
            eventually("the port's own address", || offered().is_some_and(|it| it == address));
        }
    });
}
