//! The `host` file, which says who gets which address, and `addn_hosts`, which names them.

use std::collections::HashMap;
use std::net::IpAddr;

use neutron_types::{MacAddr, PortId};

use super::text::{self, LONGEST_LINE, Refusal};
use crate::scope::{Omission, ServerScope};
use crate::{DnsmasqSettings, FixedIp, Ipv6Mode, Port};

/// Keeps a guest's own choice of client id off its lease. dnsmasq looks a lease up by that id first,
/// so any guest that sent the same one could end it. Neutron's agent overlooks this at a line's end.
const IGNORE_ID: &str = ",id:*";

/// Renders `host` and `addn_hosts`. `previous` is the `host` file that they replace.
pub(super) fn render(
    scope: &ServerScope<'_>,
    settings: &DnsmasqSettings,
    previous: &str,
    omissions: &mut Vec<Omission>,
) -> (String, String) {
    let client_ids = client_ids(scope, previous, omissions);
    let (mut host, mut addn_hosts) = (String::new(), String::new());
    let mode = |ip: &FixedIp| {
        scope.subnet(ip.subnet_id).filter(|it| it.is_ipv6()).and_then(|it| it.ipv6_address_mode)
    };

    // dnsmasq looks a client up by its id before its MAC, but among lines with a tag before any other
    // line. Another port's guest could send a port's id, by chance or to take its address. So the
    // lines with an id go without a tag, and then every other line needs one.
    let has_id = |port: &Port| client_ids.get(&port.id).is_some_and(|&id| id != "*");
    let ipv4_tag = if scope.ports.iter().any(|it| has_id(it)) { "tag:!dhcpv6," } else { "" };

    for port in scope.ports.iter().filter(|port| port.is_served()) {
        let mac = port.mac_address;
        let id = client_ids.get(&port.id).map(|id| format!("id:{id},")).unwrap_or_default();
        let set = match port.extra_dhcp_opts.as_slice() {
            [] => String::new(),
            [only] if text::is_client_id(only) => String::new(),
            _ => format!(",set:port-{}", port.id),
        };

        // dnsmasq tries a client's last line first, and a line with no address would end the search.
        let mut ips = port.fixed_ips.clone();
        ips.sort_by_key(|ip| mode(ip) != Some(Ipv6Mode::Stateless));

        let mut lists = String::new();
        for ip in &ips {
            let address = ip.ip_address;
            let (hostname, fqdn) = names(scope, port, address, &settings.dns_domain, omissions);
            addn_hosts += &format!("{address}\t{fqdn} {hostname}\n");

            let family = match address {
                _ if has_id(port) => "",
                IpAddr::V4(_) => ipv4_tag,
                IpAddr::V6(_) => "tag:dhcpv6,",
            };
            let start = format!("{mac},{family}{id}{fqdn}");
            match mode(ip) {
                Some(Ipv6Mode::Stateless) if !port.extra_dhcp_opts.is_empty() => {
                    host += &format!("{mac},{family}set:port-{}\n", port.id);
                }
                Some(Ipv6Mode::Stateless | Ipv6Mode::Slaac) => {}
                _ if !scope.subnet(ip.subnet_id).is_some_and(|subnet| subnet.enable_dhcp) => {}
                Some(Ipv6Mode::Stateful) if settings.addr6_list => {
                    if port.addresses_in(ip.subnet_id).next() == Some(address) {
                        lists += &address_list(port, ip, start, &set, omissions);
                    }
                }
                _ => {
                    let end = if address.is_ipv4() && id.is_empty() { IGNORE_ID } else { "" };
                    host += &format!("{start},{}{set}{end}\n", literal(address));
                }
            }
        }
        host += &lists;
    }
    (host, addn_hosts)
}

/// One line with as many of the port's addresses in the subnet of `first` as fit.
fn address_list(
    port: &Port,
    first: &FixedIp,
    mut line: String,
    set: &str,
    omissions: &mut Vec<Omission>,
) -> String {
    for address in port.addresses_in(first.subnet_id) {
        let field = format!(",{}", literal(address));
        if line.len() + field.len() + set.len() <= LONGEST_LINE {
            line += &field;
        } else {
            omissions.push(Omission::of_port(port.id, &address.to_string(), text::TOO_LONG));
        }
    }
    format!("{line}{set}\n")
}

/// An address as dnsmasq's DHCP files spell it.
pub(super) fn literal(address: IpAddr) -> String {
    if address.is_ipv6() { format!("[{address}]") } else { address.to_string() }
}

fn generated_name(address: IpAddr) -> String {
    format!("host-{address}").replace(['.', ':'], "-")
}

/// The short and the full name of one address.
fn names(
    scope: &ServerScope<'_>,
    port: &Port,
    address: IpAddr,
    domain: &str,
    omissions: &mut Vec<Omission>,
) -> (String, String) {
    if let Some(given) = port.dns_assignment.iter().find(|it| it.ip_address == address) {
        let checked = text::check_dns_name(&given.hostname)
            .and_then(|()| text::check_host_field(&given.fqdn))
            .and_then(|()| check_not_borrowed(scope, port, &given.hostname))
            .and_then(|()| check_not_borrowed(scope, port, &given.fqdn));
        match checked {
            Ok(()) => return (given.hostname.clone(), given.fqdn.clone()),
            Err(reason) => omissions.push(Omission::of_port(port.id, &given.fqdn, reason)),
        }
    }
    let hostname = generated_name(address);
    let fqdn = if domain.is_empty() { hostname.clone() } else { format!("{hostname}.{domain}") };
    (hostname, fqdn)
}

/// Refuses the name that another port gets from its address.
fn check_not_borrowed(scope: &ServerScope<'_>, port: &Port, name: &str) -> Result<(), Refusal> {
    let label = name.split('.').next().unwrap_or(name).to_ascii_lowercase();
    let Some(digits) = label.strip_prefix("host-") else { return Ok(()) };
    let named = [".", ":"].iter().find_map(|mark| digits.replace('-', mark).parse::<IpAddr>().ok());
    let holds = |port: &Port| port.fixed_ips.iter().any(|ip| Some(ip.ip_address) == named);
    if !holds(port) && scope.ports.iter().any(|other| holds(other)) {
        return Err("it is the name of another port's address");
    }
    Ok(())
}

/// The client ids that can be written. A port that claimed another's would hand that port's guest
/// the wrong address and options.
fn client_ids<'a>(
    scope: &ServerScope<'a>,
    previous: &str,
    omissions: &mut Vec<Omission>,
) -> HashMap<PortId, &'a str> {
    let mut refuse =
        |port: &Port, why| omissions.push(Omission::of_port(port.id, "client-id", why));
    let mut accepted = HashMap::new();
    let mut claims: Vec<(Vec<u8>, &Port, &str)> = Vec::new();
    for &port in scope.ports.iter().filter(|port| port.is_served()) {
        let Some(option) = port.extra_dhcp_opts.iter().find(|it| text::is_client_id(it)) else {
            continue;
        };
        // Most clients end their id or DUID with their MAC. That MAC's port wins even if it is the
        // newer one: the loser is still found by its own MAC, and nobody can lie in wait.
        let is_anothers = |bytes: &[u8]| {
            let ends_id = |it: &Port| bytes.ends_with(&it.mac_address.octets());
            !ends_id(port) && scope.ports.iter().any(|other| ends_id(other))
        };
        match text::client_id_bytes(&option.value) {
            // This one means "ignore the client's id", and claims nothing.
            Ok(_) if option.value == "*" => drop(accepted.insert(port.id, "*")),
            Ok(bytes) if is_anothers(&bytes) => refuse(port, "it ends with another port's MAC"),
            Ok(bytes) => claims.push((significant(&bytes).into(), port, &option.value)),
            Err(reason) => refuse(port, reason),
        }
    }

    // A contested id stays with the port that had it first.
    claims.sort_by(|a, b| a.0.cmp(&b.0));
    for rivals in claims.chunk_by(|a, b| a.0 == b.0) {
        let winner = if let [(_, only, _)] = rivals {
            Some(only.mac_address)
        } else {
            let had_it = |entry: &Entry| entry.has_client_id(&rivals[0].0);
            entries(previous).find(had_it).map(|entry| entry.mac)
        };
        for &(_, port, id) in rivals {
            if winner == Some(port.mac_address) {
                accepted.insert(port.id, id);
            } else {
                refuse(port, "another port has the same one");
            }
        }
    }
    accepted
}

/// dnsmasq also matches a client id that has a zero in front.
fn significant(client_id: &[u8]) -> &[u8] {
    client_id.strip_prefix(&[0]).unwrap_or(client_id)
}

/// An address that a `host` file hands out, and to whom.
pub(super) struct Entry<'a> {
    pub(super) address: IpAddr,
    pub(super) mac: MacAddr,
    client_id: Option<&'a str>,
}

impl Entry<'_> {
    pub(super) fn has_client_id(&self, id: &[u8]) -> bool {
        let own = self.client_id.and_then(|text| text::client_id_bytes(text).ok());
        own.is_some_and(|own| significant(&own) == significant(id))
    }
}

/// Reads a `host` file, skipping whatever hands out no address.
pub(super) fn entries(host: &str) -> impl Iterator<Item = Entry<'_>> {
    host.lines().flat_map(|line| {
        let mac = line.split(',').next().and_then(|mac| mac.parse().ok());
        let client_id = line.split(',').find_map(|field| field.strip_prefix("id:"));
        let client_id = client_id.filter(|&id| id != "*");
        line.split(',').skip(1).filter_map(move |field| {
            let address = field.trim_matches(['[', ']']).parse().ok()?;
            Some(Entry { address, mac: mac?, client_id })
        })
    })
}
