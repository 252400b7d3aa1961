//! What networks render to.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::path::Path;

use neutron_types::{MacAddr, NetworkId, PortId, SegmentId, SegmentationId, SubnetId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::arguments::Coverage;
use super::tables::{Tables, same_table};
use super::*;
use crate::scope::{Omission, ServerScope};
use crate::{
    DnsAssignment, ExtraOption, FixedIp, HostRoute, IpVersion, Ipv6Mode, Network, Port, Segment,
    Server, Settings, Subnet,
};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn subnet(number: u8, cidr: &str, mode: Option<Ipv6Mode>) -> Subnet {
    let mut subnet = Subnet::new(SubnetId::from_u128(number.into()), cidr.parse().unwrap());
    subnet.gateway_ip = subnet.cidr.hosts().next().filter(IpAddr::is_ipv4);
    subnet.ipv6_address_mode = mode;
    subnet
}

fn add_port<'a>(network: &'a mut Network, number: u8, owner: &str, ips: &[&str]) -> &'a mut Port {
    let mut port =
        Port::new(PortId::from_u128(number.into()), MacAddr::new([2, 0, 0, 0, 0, number]));
    port.device_owner = owner.into();
    for address in ips.iter().map(|text| ip(text)) {
        let mut subnets = network.all_subnets();
        let subnet = subnets.find(|subnet| subnet.cidr.contains(&address)).unwrap();
        port.fixed_ips.push(FixedIp::new(subnet.id, address));
    }
    network.ports.push_mut(port)
}

/// Has the subnet 10.0.0.0/24, and port 2 as its server.
fn network(more: impl IntoIterator<Item = Subnet>) -> Network {
    let mut network = Network::new(NetworkId::from_u128(0xa));
    network.subnets = [subnet(1, "10.0.0.0/24", None)].into_iter().chain(more).collect();
    let own = add_port(&mut network, 2, "network:dhcp", &["10.0.0.2"]).id;
    network.servers.push(Server::new(own, None));
    network
}

fn settings() -> Settings {
    let mut settings = Settings::new("host", "/state");
    settings.dnsmasq.dns_domain = "lab".into();
    settings
}

fn render(network: &Network, settings: &Settings, previous: &str) -> (Tables, Vec<Omission>) {
    let mut omissions = Vec::new();
    let tables =
        Tables::render(&ServerScope::all(network).unwrap()[0], settings, previous, &mut omissions);
    (tables, omissions)
}

fn tables(network: &Network, settings: &Settings) -> Tables {
    render(network, settings, "").0
}

/// The lines, with ids and MACs cut to their last byte.
fn lines(text: &str) -> Vec<String> {
    let short =
        text.replace("00000000-0000-0000-0000-0000000000", "").replace("02:00:00:00:00:", "");
    short.lines().map(str::to_owned).collect()
}

fn option(name: &str, value: &str) -> ExtraOption {
    ExtraOption::new(name, value, IpVersion::V4)
}

#[test]
fn each_kind_of_address_gets_its_lines() {
    let mut no_dhcp = subnet(5, "10.5.0.0/24", None);
    no_dhcp.enable_dhcp = false;
    let mut network = network([
        subnet(2, "fd02::/64", Some(Ipv6Mode::Stateful)),
        subnet(3, "fd03::/64", Some(Ipv6Mode::Stateless)),
        subnet(4, "fd04::/64", Some(Ipv6Mode::Slaac)),
        no_dhcp,
    ]);
    let ips = ["fd02::5", "10.0.0.5", "fd02::6", "fd03::5", "fd04::5", "10.5.0.5"];
    let port = add_port(&mut network, 5, "compute:nova", &ips);
    port.dns_assignment.push(DnsAssignment::new(ip("10.0.0.5"), "web", "web.example."));
    port.extra_dhcp_opts = vec![option("61", "*"), option("67", "boot")];
    add_port(&mut network, 6, "", &["10.0.0.6", "fd03::6"]);
    add_port(&mut network, 7, "", &["10.0.0.7"]).extra_dhcp_opts =
        vec![option("client-id", "1:2:0:0:0:0:7")];
    add_port(&mut network, 8, "network:floatingip", &["10.0.0.8"]);

    let mut settings = settings();
    let plain = tables(&network, &settings);
    assert_eq!(
        lines(&plain.host),
        [
            "05,tag:dhcpv6,set:port-05",
            "05,tag:dhcpv6,id:*,host-fd02--5.lab,[fd02::5],set:port-05",
            "05,tag:!dhcpv6,id:*,web.example.,10.0.0.5,set:port-05",
            "05,tag:dhcpv6,id:*,host-fd02--6.lab,[fd02::6],set:port-05",
            "06,tag:!dhcpv6,host-10-0-0-6.lab,10.0.0.6,id:*",
            "07,id:1:2:0:0:0:0:7,host-10-0-0-7.lab,10.0.0.7",
        ]
    );
    let names = lines(&plain.addn_hosts);
    assert_eq!(names.len(), 9);
    for line in ["10.0.0.5\tweb.example. web", "fd04::5\thost-fd04--5.lab host-fd04--5"] {
        assert!(names.contains(&line.into()), "{names:?}");
    }

    settings.dnsmasq.addr6_list = true;
    assert_eq!(
        lines(&tables(&network, &settings).host)[1..3],
        [
            "05,tag:!dhcpv6,id:*,web.example.,10.0.0.5,set:port-05",
            "05,tag:dhcpv6,id:*,host-fd02--5.lab,[fd02::5],[fd02::6],set:port-05",
        ]
    );
}

#[test]
fn options_come_by_subnet_then_by_port() {
    let mut network = network([
        subnet(2, "10.2.0.0/24", None),
        subnet(3, "fd03::/64", Some(Ipv6Mode::Stateless)),
        subnet(4, "fd04::/64", Some(Ipv6Mode::Slaac)),
    ]);
    let route = |to: &str, via| HostRoute::new(to.parse().unwrap(), ip(via));
    network.subnets[0].gateway_ip = None;
    network.subnets[0].host_routes =
        vec![route("0.0.0.0/0", "10.0.0.9"), route("10.9.0.0/16", "10.0.0.8")];
    network.subnets[1].gateway_ip = None;
    network.subnets[1].dns_nameservers = vec![ip("0.0.0.0")];
    network.subnets[2].dns_nameservers = vec![ip("fd03::53"), ip("fd03::54")];
    add_port(&mut network, 3, "network:dhcp", &["10.0.0.3"]);
    add_port(&mut network, 5, "", &["10.0.0.5"]).extra_dhcp_opts =
        vec![option("tag:ipxe,bootfile-name", "a"), ExtraOption::new("59", "url", IpVersion::V6)];
    add_port(&mut network, 6, "", &["fd03::6"]).extra_dhcp_opts =
        vec![ExtraOption::new("tag:ipxe6,59", "url", IpVersion::V6)];

    let routes = "10.2.0.0/24,0.0.0.0,10.9.0.0/16,10.0.0.8,0.0.0.0/0,10.0.0.9";
    let opts = tables(&network, &settings()).opts;
    assert!(!opts.ends_with('\n'));
    assert_eq!(
        lines(&opts),
        [
            &format!("tag:subnet-01,option:classless-static-route,{routes}"),
            &format!("tag:subnet-01,249,{routes}"),
            "tag:subnet-01,option:router,10.0.0.9",
            "tag:subnet-02,option:dns-server",
            "tag:subnet-02,option:classless-static-route,10.0.0.0/24,0.0.0.0",
            "tag:subnet-02,249,10.0.0.0/24,0.0.0.0",
            "tag:subnet-02,option:router",
            "tag:subnet-03,option6:dns-server,[fd03::53],[fd03::54]",
            "tag:subnet-03,option6:domain-search,lab",
            "tag:port-05,tag:ipxe,option:bootfile-name,a",
            "tag:port-06,tag:ipxe6,option6:59,url",
            "tag:subnet-01,option:dns-server,10.0.0.2,10.0.0.3",
        ]
    );
}

#[test]
fn the_metadata_route_leads_to_whoever_serves_it() {
    let nexthop = |network: &Network, isolated, force| {
        let mut settings = settings();
        (settings.metadata.isolated, settings.metadata.force) = (isolated, force);
        let opts = tables(network, &settings).opts;
        opts.split_once("169.254.169.254/32,").map(|(_, rest)| rest[..8].to_owned())
    };
    let mut network = network([]);
    assert_eq!(nexthop(&network, false, false), None);
    assert_eq!(nexthop(&network, true, false).unwrap(), "10.0.0.2");
    add_port(&mut network, 1, "network:router_interface", &["10.0.0.1"]);
    assert_eq!(nexthop(&network, true, false).unwrap(), "10.0.0.1");
    assert_eq!(nexthop(&network, false, true).unwrap(), "10.0.0.2");
    add_port(&mut network, 4, "network:distributed", &["10.0.0.4"]).device_id = "ovnmeta-a".into();
    assert_eq!(nexthop(&network, true, true).unwrap(), "10.0.0.4");
}

#[test]
fn a_segment_serves_its_own_subnets_and_the_relayed_ones() {
    let segment = |number| Some(SegmentId::from_u128(number));
    let mut network = network([subnet(2, "10.2.0.0/24", None)]);
    network.non_local_subnets.push(subnet(3, "10.3.0.0/24", None));
    for (number, subnet) in
        (1..).zip(network.subnets.iter_mut().chain(&mut network.non_local_subnets))
    {
        subnet.segment_id = segment(number);
    }
    network.servers[0].segment = segment(1).map(|id| Segment::new(id, Some(SegmentationId(7))));

    assert_eq!(
        lines(&tables(&network, &settings()).opts),
        ["tag:subnet-01,option:router,10.0.0.1", "tag:subnet-03,option:router,10.3.0.1"]
    );
    let scope = &ServerScope::all(&network).unwrap()[0];
    let coverage = Coverage::of(scope);
    let instance = Instance::new(network.id, scope.slot, &coverage, &settings().into(), None);
    assert_eq!(instance.directory, Path::new("/state/dhcp/7").join(network.id.to_string()));
    assert_eq!(instance.daemon.args.iter().filter(|arg| arg.contains("range")).count(), 2);
}

#[test]
fn every_setting_reaches_the_command_line() {
    let mut only_advertised = subnet(5, "fd05::/64", None);
    only_advertised.ipv6_ra_mode = Some(Ipv6Mode::Stateful);
    let mut network = network([
        subnet(2, "fd02::/64", Some(Ipv6Mode::Stateless)),
        subnet(3, "fd03::/48", Some(Ipv6Mode::Stateful)),
        subnet(4, "fd04::/64", Some(Ipv6Mode::Slaac)),
        only_advertised,
    ]);
    network.mtu = 1450;
    let mut settings = settings().dnsmasq;
    (settings.renewal_time, settings.rebinding_time) = (NonZeroU32::new(30), NonZeroU32::new(60));
    settings.broadcast_reply = true;
    settings.config_file = Some("/extra.conf".into());
    settings.dns_servers = vec!["192.0.2.53".into()];
    settings.txt_record = "a,b".into();
    settings.local_resolv = true;
    let render = |network: &Network, settings: &_, log| {
        let coverage = Coverage::of(&ServerScope::all(network).unwrap()[0]);
        let args = arguments::render(&coverage, settings, Path::new("/d"), log);
        assert_eq!(Coverage::recover(&args), Some(coverage));
        lines(&args.join(" ")).remove(0)
    };
    assert_eq!(
        render(&network, &settings, Some(Path::new("/log"))),
        "--no-hosts --no-resolv --pid-file=/d/pid --dhcp-hostsfile=/d/host \
         --addn-hosts=/d/addn_hosts --dhcp-optsfile=/d/opts --dhcp-leasefile=/d/leases \
         --dhcp-match=set:ipxe,175 --dhcp-userclass=set:ipxe6,iPXE --local-service --bind-dynamic \
         --dhcp-range=set:subnet-01,10.0.0.0,static,255.255.255.0,86400s \
         --dhcp-range=set:subnet-02,fd02::,static,64,86400s --dhcp-option-force=option:mtu,1450 \
         --dhcp-lease-max=16777216 --dhcp-option-force=option:T1,30s \
         --dhcp-option-force=option:T2,60s --txt-record=a,b --conf-file=/extra.conf \
         --server=192.0.2.53 --domain=lab --dhcp-broadcast --log-queries --log-dhcp \
         --log-facility=/log"
    );

    network.subnets.truncate(1);
    settings.dns_servers.clear();
    settings.lease_duration = None;
    let line = render(&network, &settings, None);
    assert!(line.contains("255.0,infinite ") && line.contains("-max=256 "), "{line}");
    assert!(!line.contains("--no-resolv") && !line.contains("--log"), "{line}");
}

#[test]
fn nothing_but_ranges_and_the_mtu_is_taken_from_a_running_dnsmasq() {
    let coverage = Coverage::of(&ServerScope::all(&network([])).unwrap()[0]);
    let args = arguments::render(&coverage, &settings().dnsmasq, Path::new("/d"), None);
    let with = |arg: &str| Coverage::recover(&[args.clone(), vec![arg.into()]].concat());
    assert_eq!(with("--dhcp-script=/other"), Some(coverage));
    assert_eq!(with("--dhcp-range=set:tag0,10.1.0.0,static,255.255.255.0,1s"), None);
    assert_eq!(with("--dhcp-option-force=option:mtu,large"), None);
    // As for a process that has just ended.
    assert_eq!(Coverage::recover(&[]), None);
}

#[test]
fn no_line_outgrows_what_dnsmasq_reads_at_once() {
    let mut network = network((10..90).map(|n| subnet(n, &format!("10.{n}.0.0/24"), None)));
    network.subnets.push(subnet(2, "fd02::/64", Some(Ipv6Mode::Stateful)));
    let many = Vec::from_iter((1..200).map(|n| format!("fd02::{n}")));
    let port = add_port(&mut network, 5, "", &Vec::from_iter(many.iter().map(String::as_str)));
    // Within the API's 255 characters, and the end would be read as an option for everybody.
    let value = "\u{1F600}".repeat(243) + ",3,10.0.0.66";
    port.extra_dhcp_opts = vec![ExtraOption::new("59", value, IpVersion::V6)];
    let mut settings = settings();
    settings.dnsmasq.addr6_list = true;

    let (tables, omissions) = render(&network, &settings, "");
    assert!(
        tables.host.lines().chain(tables.opts.lines()).all(|it| it.len() <= text::LONGEST_LINE)
    );
    assert!(tables.host.contains("[fd02::1],") && tables.opts.contains("router,10.0.0.1"));
    for what in ["\"59\" of port", "\"fd02::199\" of port", "\"49 routes\" of subnet"] {
        assert!(omissions.iter().any(|it| it.to_string().contains(what)), "{what}");
    }
}

#[test]
fn a_port_cannot_take_anothers_client_id_or_name() {
    let mut network = network([]);
    add_port(&mut network, 6, "", &["10.0.0.6"]).extra_dhcp_opts = vec![option("61", "ab")];
    let before = tables(&network, &settings()).host;

    for id in ["ab", "61:62", "0:61:62", "01:02:00:00:00:00:06", "0:3:0:1:2:0:0:0:0:6"] {
        let mut network = network.clone();
        let rival = add_port(&mut network, 5, "", &["10.0.0.5"]);
        rival.extra_dhcp_opts = vec![option("61", id)];
        rival.dns_assignment = vec![DnsAssignment::new(ip("10.0.0.5"), "a", "Host-10-0-0-6.lab")];
        let (tables, omissions) = render(&network, &settings(), &before);
        let own = "02:00:00:00:00:05,tag:!dhcpv6,host-10-0-0-5.lab,10.0.0.5,id:*";
        assert_eq!(tables.host, format!("{own}\n{before}"));
        assert_eq!(omissions.len(), 2, "{id}");
    }
}

#[test]
fn lines_with_a_client_id_are_the_only_ones_without_a_tag() {
    let mut network = network([subnet(2, "fd02::/64", Some(Ipv6Mode::Stateful))]);
    add_port(&mut network, 5, "", &["10.0.0.5", "fd02::5"]);
    add_port(&mut network, 6, "", &["10.0.0.6", "fd02::6"]).extra_dhcp_opts =
        vec![option("61", "me")];
    assert_eq!(
        lines(&tables(&network, &settings()).host),
        [
            "05,tag:!dhcpv6,host-10-0-0-5.lab,10.0.0.5,id:*",
            "05,tag:dhcpv6,host-fd02--5.lab,[fd02::5]",
            "06,id:me,host-10-0-0-6.lab,10.0.0.6",
            "06,id:me,host-fd02--6.lab,[fd02::6]",
        ]
    );
}

#[test]
fn a_client_id_cannot_lie_in_wait_for_a_new_ports_mac() {
    let mut network = network([]);
    add_port(&mut network, 6, "", &["10.0.0.6"]).extra_dhcp_opts =
        vec![option("61", "1:2:0:0:0:0:5")];
    let before = tables(&network, &settings()).host;
    assert!(before.contains("id:1:2:0:0:0:0:5"), "{before}");

    add_port(&mut network, 5, "", &["10.0.0.5"]);
    let (tables, omissions) = render(&network, &settings(), &before);
    assert_eq!(
        lines(&tables.host),
        ["05,host-10-0-0-5.lab,10.0.0.5,id:*", "06,host-10-0-0-6.lab,10.0.0.6,id:*"]
    );
    assert_eq!(omissions.len(), 1);
}

#[test]
fn only_the_order_within_a_port_tells_tables_apart() {
    assert!(same_table("a,1\nb,1\na,2\n", "b,1\na,1\na,2\n"));
    assert!(!same_table("a,1\na,2\n", "a,2\na,1\n"));
    assert!(!same_table("a,1\n", "a,2\n"));
}

/// Arbitrary bytes, mixed with pieces that mean something to dnsmasq.
fn tenant_text() -> impl Strategy<Value = String> {
    let pieces = "\n|\r|\0|\t| |,|#|\"|\\|:|.|*|tag:|tag:a,|set:|id:|option:|port-|subnet-|3|61|67|\
                  client-id|router|ignore|10.0.0.6|[fd02::6]|02:00:00:00:00:06|ab|web|host-10-0-0-6";
    let piece = prop_oneof![
        8 => prop::sample::select(Vec::from_iter(pieces.split('|').map(str::to_owned))),
        2 => prop::collection::vec(any::<u8>(), 0..8).prop_map(|it| String::from_utf8_lossy(&it).into()),
        1 => (0..1100usize).prop_map(|length| "x".repeat(length)),
    ];
    prop::collection::vec(piece, 0..4).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_a_tenant_writes_stays_within_its_own_port(
        [owner, device_id, host, hostname, fqdn, client_id, value] in prop::array::uniform7(tenant_text()),
        options in prop::collection::vec((tenant_text(), tenant_text(), any::<bool>()), 0..4),
    ) {
        let mut network = network([subnet(2, "fd02::/64", Some(Ipv6Mode::Stateful))]);
        add_port(&mut network, 6, "", &["10.0.0.6", "fd02::6"]).extra_dhcp_opts =
            vec![option("61", "ab"), option("67", "boot")];
        let before = tables(&network, &settings());

        let port = add_port(&mut network, 5, &owner, &["10.0.0.5", "fd02::5"]);
        (port.device_id, port.host) = (device_id, host);
        port.dns_assignment = vec![DnsAssignment::new(ip("10.0.0.5"), hostname, fqdn)];
        port.extra_dhcp_opts = vec![option("client-id", &client_id), option("67", &value)];
        port.extra_dhcp_opts.extend(options.into_iter().map(|(name, value, ipv4)| {
            ExtraOption::new(name, value, if ipv4 { IpVersion::V4 } else { IpVersion::V6 })
        }));
        let (after, _) = render(&network, &settings(), &before.host);

        // Its lines are whole, and once they are taken out, the files are what they were.
        let split = |text: &str, starts: &[&str]| -> (Vec<String>, Vec<String>) {
            lines(text).into_iter().partition(|line| starts.iter().any(|it| line.starts_with(it)))
        };
        for (old, new, starts) in [
            (&before.host, &after.host, &["05,"][..]),
            (&before.addn_hosts, &after.addn_hosts, &["10.0.0.5\t", "fd02::5\t"]),
            (&before.opts, &after.opts, &["tag:port-05,"]),
        ] {
            prop_assert_eq!(split(new, starts).1, lines(old));
            prop_assert!(new.lines().all(|line| line.len() <= text::LONGEST_LINE));
            prop_assert!(!new.contains(|c: char| c.is_control() && c != '\n' && c != '\t'));
        }
        // Its host lines hold its own MAC, address and tag, at most one id, and one name.
        for line in split(&after.host, &["05,"]).0 {
            let known = ["tag:dhcpv6", "tag:!dhcpv6", "10.0.0.5", "[fd02::5]", "set:port-05", "id:*"];
            let mut rest = Vec::from_iter(line.split(',').skip(1).filter(|it| !known.contains(it)));
            let name = rest.pop().unwrap();
            prop_assert!(!name.contains([':', ' ', '"', '#']) && name != "ignore", "{}", line);
            prop_assert!(name.parse::<IpAddr>().is_err() && !name.starts_with("host-10-0-0-6."));
            prop_assert!(rest.len() <= 1, "{}", line);
            prop_assert!(rest.iter().all(|id| id.starts_with("id:") && *id != "id:ab"), "{}", line);
        }
        for line in split(&after.addn_hosts, &["10.0.0.5\t"]).0 {
            prop_assert_eq!(line.split_whitespace().count(), 3);
        }
    }
}
