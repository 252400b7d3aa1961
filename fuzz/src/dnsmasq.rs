//! The server's networks, through to the text that dnsmasq reads.

use std::net::IpAddr;
use std::sync::LazyLock;

use dhcp_driver::fuzzing::render;
use dhcp_driver::{DnsAssignment, ExtraOption, IpVersion, Network, Port, Server, Settings};

/// dnsmasq takes the rest of a longer line for a line of its own.
const LONGEST_LINE: usize = 1023;

pub(crate) fn networks(input: &[u8]) -> bool {
    let networks = served(input);
    !networks.is_empty() && networks.iter().all(confines_tenants)
}

/// The input is the agent's part of its state file, with no checksum around it to break.
pub(crate) fn saved(input: &[u8]) -> bool {
    let networks = neutron_dhcp_agent::fuzzing::saved(input);
    let removes = |network: &Network| network.servers.is_empty();
    assert!(!networks.iter().any(removes), "the file's word would remove a network");
    !networks.is_empty() && networks.iter().all(confines_tenants)
}

/// Puts the input where a tenant's text goes, with no JSON around it to break.
pub(crate) fn tenant_text(input: &[u8]) -> bool {
    static NETWORK: LazyLock<Network> =
        LazyLock::new(|| served(include_bytes!("../seeds/dhcp_networks/dual-stack")).remove(0));
    let [name, value, client_id, hostname, fqdn] = crate::sections(input);
    let mut network = NETWORK.clone();
    let port = network.ports.last_mut().unwrap();
    port.extra_dhcp_opts = vec![
        ExtraOption::new(&name, &value, IpVersion::V4),
        ExtraOption::new(name, value, IpVersion::V6),
        ExtraOption::new("client-id", client_id, IpVersion::V4),
    ];
    let named = port.fixed_ips.iter().map(|ip| DnsAssignment::new(ip.ip_address, &hostname, &fqdn));
    port.dns_assignment = named.collect();
    confines_tenants(&network)
}

/// The networks in a reply, each served through its first port.
fn served(reply: &[u8]) -> Vec<Network> {
    let mut networks = neutron_dhcp_agent::fuzzing::networks(reply);
    for network in &mut networks {
        network.servers.extend(network.ports.first().map(|port| Server::new(port.id, None)));
    }
    networks
}

/// Checks that a port's text adds no line or field, and reaches nothing but that port.
fn confines_tenants(network: &Network) -> bool {
    let mut settings = Settings::new("here", "/state");
    settings.dnsmasq.addr6_list = network.mtu.is_multiple_of(2);
    settings.metadata.isolated = true;
    let Some((files, args)) = render(network, &settings, "") else { return false };
    for line in files.iter().flat_map(|file| file.split_terminator('\n')) {
        assert!(line.len() <= LONGEST_LINE, "{line:?} is too long");
        crate::assert_one_line(line.replace('\t', " "));
    }
    let [host, addn_hosts, opts] = &files;
    host.lines().for_each(|line| check_host_line(line, &network.ports));

    let mut blank = network.clone();
    for port in &mut blank.ports {
        port.extra_dhcp_opts.clear();
        port.dns_assignment.clear();
    }
    let ([_, blank_addn_hosts, blank_opts], blank_args) = render(&blank, &settings, "").unwrap();
    assert_eq!(args, blank_args);
    assert_eq!(shape(addn_hosts), shape(&blank_addn_hosts));

    let (own, shared): (Vec<_>, Vec<_>) = opts.lines().partition(|it| it.starts_with("tag:port-"));
    assert_eq!(shared, Vec::from_iter(blank_opts.lines()));
    for line in &own {
        let tag = line.split(',').next().unwrap();
        let owners = network.ports.iter().filter(|port| tag == format!("tag:port-{}", port.id));
        let options: usize = owners.map(|port| port.extra_dhcp_opts.len()).sum();
        assert!(
            own.iter().filter(|it| it.starts_with(tag)).count() <= options,
            "{line:?} is extra"
        );
    }
    true
}

/// Each line's address, and how many names follow it.
fn shape(addn_hosts: &str) -> Vec<(Option<&str>, usize)> {
    let lines = addn_hosts.lines().map(str::split_whitespace);
    lines.map(|mut words| (words.next(), words.count())).collect()
}

/// Sorts the fields by their looks, as dnsmasq does. All must be one port's.
fn check_host_line(line: &str, ports: &[Port]) {
    assert!(!line.contains([' ', '\t', '"', '#']), "{line:?} has a quote or a comment");
    let fields = Vec::from_iter(line.split(','));
    let is_of = |port: &Port| {
        let (mut ids, mut names) = (0, 0);
        let is_own = |field: &&str| match field.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => port.fixed_ips.iter().any(|ip| ip.ip_address == address),
            _ if field.starts_with("id:") => std::mem::replace(&mut ids, 1) == 0,
            _ if field.contains(':') => {
                matches!(*field, "tag:dhcpv6" | "tag:!dhcpv6")
                    || *field == format!("set:port-{}", port.id)
            }
            _ => {
                let is_time =
                    field.trim_end_matches(['s', 'm', 'h', 'd', 'w']).parse::<u64>().is_ok()
                        && field.chars().filter(char::is_ascii_alphabetic).count() <= 1;
                let is_keyword = matches!(*field, "ignore" | "infinite");
                !is_time && !is_keyword && std::mem::replace(&mut names, 1) == 0
            }
        };
        fields[0] == port.mac_address.to_string() && fields[1..].iter().all(is_own)
    };
    assert!(ports.iter().any(is_of), "{line:?} is no port's own");
}
