//! The same networks, served in turn by our agent and by upstream's.

use std::collections::{BTreeMap, BTreeSet};

use neutron_lab::Signal;

use super::*;

/// Out of order, since their order must be kept.
const NAME_SERVERS: [&str; 2] = ["10.1.0.53", "10.1.0.52"];

/// Networks that between them use every subnet mode, route source, name source and kind of
/// extra option.
fn varied_networks(host: &Host) -> Vec<Network> {
    let cloud = host.cloud();
    let dhcp = |mut fields: Value| {
        fields["enable_dhcp"] = true.into();
        fields
    };
    let option = |name: &str, value: &str, version: u8| json!({"opt_name": name, "opt_value": value, "ip_version": version});
    let route = |to: &str, via: &str| json!({"destination": to, "nexthop": via});
    let on = |subnets: &[&str]| Value::from_iter(subnets.iter().map(|id| json!({"subnet_id": id})));

    let routes = json!([route("10.9.0.0/16", "10.1.0.9"), route("0.0.0.0/0", "10.1.0.8")]);
    let first = dhcp(json!({"host_routes": routes, "dns_nameservers": NAME_SERVERS}));
    let v4 = cloud.network_with("vxlan", "10.1.0.0/24", json!({"mtu": 1400}), first);
    let bare = dhcp(json!({"gateway_ip": null, "dns_nameservers": ["0.0.0.0"]}));
    let bare = cloud.subnet(&v4.id, "10.1.1.0/24", bare);
    let unserved = cloud.subnet(&v4.id, "10.1.2.0/24", json!({}));
    let pxe = [
        option("tag:ipxe,bootfile-name", "http://10.1.0.7/boot.ipxe", 4),
        option("tag:!ipxe,67", "undionly.kpxe", 4),
        option("server-ip-address", "10.1.0.7", 4),
        option("bootfile-url", "unused", 6),
    ];
    for fields in [
        json!({"dns_name": "web", "fixed_ips": on(&[&v4.subnet_id, id(&bare), id(&unserved)])}),
        json!({"extra_dhcp_opts": pxe, "admin_state_up": false}),
        json!({"extra_dhcp_opts": [option("client-id", "guest-7", 4)]}),
    ] {
        host.port(&v4, fields);
    }

    let dual = dhcp_network(cloud, "10.2.0.0/24");
    let mode = |mode: &str| dhcp(json!({"ipv6_address_mode": mode, "ipv6_ra_mode": mode}));
    let stateful = cloud.subnet(&dual.id, "fd00:1::/64", mode("dhcpv6-stateful"));
    let mut stateless = mode("dhcpv6-stateless");
    stateless["dns_nameservers"] = json!(["fd00:2::53"]);
    cloud.subnet(&dual.id, "fd00:2::/64", stateless);
    cloud.subnet(&dual.id, "fd00:3::/64", mode("slaac"));
    let router = cloud.create("router", json!({}));
    let attach = format!("routers/{}/add_router_interface", id(&router));
    cloud.request("PUT", &attach, Some(json!({"subnet_id": dual.subnet_id})));
    let addresses = on(&[&dual.subnet_id, id(&stateful), id(&stateful)]);
    let boot = [option("bootfile-url", "tftp://[fd00:1::7]/boot", 6), option("mtu", "1300", 4)];
    for fields in [
        json!({"fixed_ips": addresses, "dns_name": "db"}),
        json!({"extra_dhcp_opts": boot}),
        json!({"device_owner": "network:dhcp", "device_id": "another-agent"}),
    ] {
        host.port(&dual, fields);
    }
    vec![v4, dual]
}

/// What dnsmasq is given, by network, file and subject. A subject is a port's MAC, an address or
/// a tag: order matters among one subject's lines, and not between subjects.
type Given = BTreeMap<(String, &'static str, String), Vec<String>>;

/// A subnet without name servers is given its DHCP ports, which the server lists in no fixed order.
fn in_any_port_order(line: &str) -> String {
    match line.split_once("dns-server,") {
        Some((head, servers)) if !servers.contains(NAME_SERVERS[0]) => {
            let mut servers = Vec::from_iter(servers.split(','));
            servers.sort_unstable();
            format!("{head}dns-server,{}", servers.join(","))
        }
        _ => line.to_owned(),
    }
}

fn given(host: &Host, networks: &[Network]) -> Given {
    let mut given = Given::new();
    for Network { id, .. } in networks {
        let process = wait_dnsmasq(host, id);
        let arguments = process.split_whitespace().skip(2).map(str::to_owned).collect();
        given.insert((id.clone(), "arguments", String::new()), arguments);
        let proxies = processes(host, "haproxy", id).len().to_string();
        given.insert((id.clone(), "proxies", String::new()), vec![proxies]);
        for name in ["host", "addn_hosts", "opts", "interface"] {
            for line in file(host, id, name).lines() {
                // These keep one port's client id from matching another port's guest or lease.
                let line = line.trim_end_matches(",id:*").replace("tag:!dhcpv6,", "");
                let subject = line.split([',', '\t']).next().unwrap().to_owned();
                given
                    .entry((id.clone(), name, subject))
                    .or_default()
                    .push(in_any_port_order(&line));
            }
        }
    }
    given
}

#[track_caller]
fn assert_same(ours: &Given, upstreams: &Given) {
    assert!(ours.len() > 30, "too little to compare: {ours:#?}");
    let subjects: BTreeSet<_> = ours.keys().chain(upstreams.keys()).collect();
    let differing = subjects.into_iter().map(|key| (key, ours.get(key), upstreams.get(key)));
    let differing: Vec<_> = differing.filter(|(_, ours, upstreams)| ours != upstreams).collect();
    assert!(differing.is_empty(), "(subject, ours, upstream's): {differing:#?}");
}

#[test]
fn dnsmasq_is_given_what_upstream_gives_it_and_either_agent_can_take_over() {
    let cloud = Cloud::attach();
    let host = bare_host(&cloud);
    let networks = varied_networks(&host);
    let plain = Ini::new().set("DEFAULT", "enable_isolated_metadata", true);
    let elaborate = [
        ("force_metadata", "true"),
        ("dhcp_lease_duration", "600"),
        ("dhcp_renewal_time", "100"),
        ("dhcp_rebinding_time", "200"),
        ("dhcp_broadcast_reply", "true"),
        ("dnsmasq_dns_servers", "127.0.0.53,127.0.0.54"),
        ("dnsmasq_lease_max", "400"),
        ("dnsmasq_enable_addr6_list", "true"),
        ("dnsmasq_txt_record", "agent.test,here"),
        ("dnsmasq_config_file", host.write("dnsmasq.conf", "no-negcache\n").to_str().unwrap()),
        ("dnsmasq_base_log_dir", host.dir().join("dnsmasq-logs").to_str().unwrap()),
    ]
    .iter()
    .fold(Ini::new(), |ini, (option, value)| ini.set("DEFAULT", option, value));

    start(&host, &plain);
    networks.iter().for_each(|network| host.serve_dhcp(network));
    let probe = served_network(&host, "10.3.0.0/24");
    for network in &networks {
        wait_dnsmasq(&host, &network.id);
    }
    let is_serving = || wait_ready(&host, &probe.id, &host.port(&probe, json!({})));
    let children = || ["dnsmasq", "haproxy"].map(|program| processes(&host, program, ""));

    // The second round also shows that changed options are applied over upstream's processes.
    for options in [plain, elaborate] {
        host.stop(AGENT, Signal::SIGTERM);
        start(&host, &options);
        let ours = given(&host, &networks);
        let our_servers: Vec<_> = networks.iter().map(|it| file(&host, &it.id, "pid")).collect();

        host.stop(AGENT, Signal::SIGTERM);
        for (Network { id, .. }, name) in
            networks.iter().flat_map(|n| ["host", "addn_hosts", "opts"].map(|name| (n, name)))
        {
            fs::remove_file(host.state_path().join("dhcp").join(id).join(name)).unwrap();
        }
        host.start_agent(Agent::UpstreamDhcp, &options);
        is_serving();
        // Its worker would outlive it by seconds, and take events meant for our agent.
        host.signal_group(AGENT, Signal::SIGKILL);
        host.wait_exit(AGENT);
        assert_same(&ours, &given(&host, &networks));

        for (network, pid) in networks.iter().zip(our_servers) {
            assert_ne!(file(&host, &network.id, "pid"), pid, "those arguments were not upstream's");
        }

        let upstreams = children();
        start(&host, &options);
        is_serving();
        // Upstream's proxies pass on identity headers from guests, so each is replaced.
        let [servers, proxies] = upstreams;
        eventually("every proxy to be replaced", || {
            let [_, now] = children();
            now.len() == proxies.len() && now.iter().all(|it| !proxies.contains(it))
        });
        assert_eq!(children()[0], servers);
        assert_same(&given(&host, &networks), &ours);
    }
}
