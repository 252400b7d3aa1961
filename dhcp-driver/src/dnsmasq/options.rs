//! The `opts` file: what guests are told besides their address.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};

use super::hosts::literal;
use super::text::{self, LONGEST_LINE};
use crate::host::METADATA_V4;
use crate::scope::{Omission, ServerScope};
use crate::{HostRoute, IpVersion, Ipv6Mode, Port, Settings, Subnet};

/// Microsoft's number for the classless static route option.
const MICROSOFT_ROUTES: &str = "249";
/// dnsmasq drops a longer DHCPv4 option, rather than split it.
const LONGEST_OPTION: usize = 255;
/// What a line has left for routes, after its tag and the option's name.
const ROOM_FOR_ROUTES: usize = LONGEST_LINE - 80;

struct Lines<'a> {
    lines: Vec<String>,
    omissions: &'a mut Vec<Omission>,
}

pub(super) fn render(
    scope: &ServerScope<'_>,
    settings: &Settings,
    omissions: &mut Vec<Omission>,
) -> String {
    let mut out = Lines { lines: Vec::new(), omissions };
    let subnets = || {
        let is_slaac = |it: &Subnet| it.is_ipv6() && it.ipv6_address_mode == Some(Ipv6Mode::Slaac);
        scope.subnets().filter(move |subnet| subnet.enable_dhcp && !is_slaac(subnet))
    };

    for subnet in subnets() {
        out.nameservers(subnet);
        let domain = &settings.dnsmasq.dns_domain;
        if !subnet.is_ipv6() {
            out.routing(scope, settings, subnet);
        } else if !domain.is_empty() {
            out.subnet_option(subnet, "domain-search", [domain.clone()]);
        }
    }
    for port in &scope.ports {
        out.extra_options(port);
    }
    // Left alone, each dnsmasq announces only itself.
    for subnet in subnets().filter(|subnet| subnet.dns_nameservers.is_empty()) {
        let servers = scope.ports.iter().filter(|port| port.is_dhcp());
        let servers = Vec::from_iter(servers.flat_map(|port| port.addresses_in(subnet.id)));
        if servers.len() > 1 {
            out.subnet_option(subnet, "dns-server", servers.into_iter().map(literal));
        }
    }
    out.lines.join("\n")
}

impl Lines<'_> {
    /// With no values, this stops dnsmasq from sending its default for the option.
    fn subnet_option(
        &mut self,
        subnet: &Subnet,
        name: &str,
        values: impl IntoIterator<Item = String>,
    ) {
        let option = text::spell(subnet.cidr.addr().into(), name);
        let start = format!("tag:subnet-{},{option}", subnet.id);
        let line = values.into_iter().fold(start, |line, value| line + "," + &value);
        if line.len() <= LONGEST_LINE {
            self.lines.push(line);
        } else {
            self.omissions.push(Omission::of_subnet(subnet.id, name, text::TOO_LONG));
        }
    }

    fn nameservers(&mut self, subnet: &Subnet) {
        let (usable, foreign): (Vec<IpAddr>, Vec<IpAddr>) =
            subnet.dns_nameservers.iter().partition(|ip| ip.is_ipv6() == subnet.is_ipv6());
        for server in foreign {
            let reason = "this DNS server is of the other IP version";
            self.omissions.push(Omission::of_subnet(subnet.id, &server.to_string(), reason));
        }
        match usable[..] {
            [] => {}
            [only] if only.is_unspecified() => self.subnet_option(subnet, "dns-server", []),
            _ => self.subnet_option(subnet, "dns-server", usable.into_iter().map(literal)),
        }
    }

    fn routing(&mut self, scope: &ServerScope<'_>, settings: &Settings, subnet: &Subnet) {
        let (defaults, host_routes): (Vec<&HostRoute>, Vec<_>) = (subnet.host_routes.iter())
            .filter(|route| route.destination.addr().is_ipv4() && route.nexthop.is_ipv4())
            .partition(|route| route.destination.prefix_len() == 0);
        let gateway = subnet.gateway_ip.or(defaults.first().map(|route| route.nexthop));

        let neighbours = scope.subnets().rev().filter(|other| {
            !other.is_ipv6() && other.cidr != subnet.cidr && other.segment_id == subnet.segment_id
        });
        let metadata = metadata_nexthop(scope, settings, subnet, gateway);
        let mut routes: Vec<HostRoute> = neighbours
            .map(|other| HostRoute::new(other.cidr, Ipv4Addr::UNSPECIFIED.into()))
            .chain(host_routes.into_iter().copied())
            .chain(metadata.map(|it| HostRoute::new(IpAddr::V4(METADATA_V4).into(), it)))
            .collect();

        if !routes.is_empty() {
            // A client that gets these routes ignores the router option (RFC 3442).
            routes.extend(gateway.map(|it| HostRoute::new(IpNet::V4(Ipv4Net::default()), it)));
            let (wanted, routes) = (routes.len(), fit(&routes));
            if routes.len() < wanted {
                let surplus = format!("{} routes", wanted - routes.len());
                let reason = "a DHCP option has no room for them";
                self.omissions.push(Omission::of_subnet(subnet.id, &surplus, reason));
            }
            self.subnet_option(subnet, "classless-static-route", routes.clone());
            self.subnet_option(subnet, MICROSOFT_ROUTES, routes);
        }
        self.subnet_option(subnet, "router", gateway.map(literal));
    }

    fn extra_options(&mut self, port: &Port) {
        for option in port.extra_dhcp_opts.iter().filter(|option| !text::is_client_id(option)) {
            if !port.fixed_ips.iter().any(|ip| IpVersion::from(ip.ip_address) == option.ip_version)
            {
                continue;
            }
            let line = text::option_fields(option)
                .map(|fields| format!("tag:port-{},{fields}", port.id))
                .and_then(|it| if it.len() <= LONGEST_LINE { Ok(it) } else { Err(text::TOO_LONG) });
            match line {
                Ok(line) => self.lines.push(line),
                Err(reason) => {
                    self.omissions.push(Omission::of_port(port.id, &option.name, reason))
                }
            }
        }
    }
}

/// The text of as many routes as one option has room for. The last matter most.
fn fit(routes: &[HostRoute]) -> Vec<String> {
    let (mut bytes, mut letters) = (0, 0);
    let fitting = routes.iter().rev().map_while(|HostRoute { destination, nexthop }| {
        let text = format!("{destination},{nexthop}");
        // The prefix's length, its significant bytes, and the router.
        bytes += 1 + usize::from(destination.prefix_len().div_ceil(8)) + 4;
        letters += 1 + text.len();
        (bytes <= LONGEST_OPTION && letters <= ROOM_FOR_ROUTES).then_some(text)
    });
    let mut texts = Vec::from_iter(fitting);
    texts.reverse();
    texts
}

/// Where guests of an IPv4 subnet should send metadata requests.
fn metadata_nexthop(
    scope: &ServerScope<'_>,
    settings: &Settings,
    subnet: &Subnet,
    gateway: Option<IpAddr>,
) -> Option<IpAddr> {
    let address_of = |port: &Port| port.addresses_in(subnet.id).next();
    let isolated = scope.network.isolates(subnet);
    scope.network.ovn_metadata_port().and_then(address_of).or_else(|| {
        if settings.metadata.force || (isolated && settings.metadata.isolated) {
            address_of(scope.own_port)
        } else {
            gateway.filter(|_| !isolated)
        }
    })
}
