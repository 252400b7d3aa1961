//! One port's text against another port's answers, as the real dnsmasq reads it.

use dhcp_driver::{DnsAssignment, Settings};
use neutron_lab::dhcp::{Client4, DISCOVER};
use neutron_lab::{Node, PATIENCE, eventually};

use crate::client::resolve;
use crate::fixture::{SERVER, add_port, on_host, option};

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
