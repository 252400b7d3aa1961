//! The extension beside the dnsmasq of our DHCP agent.

use std::collections::{BTreeMap, BTreeSet};

use neutron_lab::dhcp::{Client6, Options6};
use neutron_lab::{Agent, Ini, Lease, Vm, eventually};
use serde_json::json;

use crate::fixture::{CIDR, Site};

/// What udhcpc is given, as firmware and then as iPXE, and what a DHCPv6 client is.
fn options(guest: &Vm) -> ([Lease; 2], Options6) {
    let asked = [2, 17, 42, 58, 59, 66, 150, 224, 225, 249, 252].map(|code| format!("-O {code}"));
    let leases = ["", "-x 175:01"].map(|class| {
        let arguments = format!("{} {class}", asked.join(" "));
        let mut lease = eventually("a lease", || guest.try_lease_with(&arguments));
        // Each server names itself. dnsmasq fills a fixed field only in place of its option, and
        // does not return the client identifier.
        lease.retain(|name, _| {
            !["serverid", "boot_file", "sname", "opt61"].contains(&name.as_str())
        });
        // The order of routes means nothing.
        for name in ["staticroutes", "msstaticroutes"] {
            let words = Vec::from_iter(lease[name].split(' '));
            let routes = BTreeSet::from_iter(words.chunks(2).map(|route| route.join(" via ")));
            lease.insert(name.into(), format!("{routes:?}"));
        }
        lease
    });
    let reply = Client6::new(guest).lease();
    (leases, BTreeMap::from([3, 23, 24, 59].map(|code| (code, reply[&code].clone()))))
}

#[test]
fn a_port_gets_the_same_options_from_either() {
    let site = Site::start(&Ini::new().set("agent", "extensions", ""));
    let cloud = site.cloud();
    let subnet = json!({
        "enable_dhcp": true, "dns_nameservers": ["10.0.0.54", "10.0.0.53"],
        "allocation_pools": [{"start": "10.0.0.100", "end": "10.0.0.200"}],
        "host_routes": [
            {"destination": "10.7.0.0/16", "nexthop": "10.0.0.9"},
            // Without a router, dnsmasq would give no way to metadata.
            {"destination": "169.254.169.254/32", "nexthop": "10.0.0.1"},
        ],
    });
    let network = cloud.network_with("vxlan", CIDR, json!({}), subnet);
    cloud.subnet(&network.id, "10.0.1.0/24", json!({"enable_dhcp": true}));
    let stateful = json!({
        "enable_dhcp": true, "ipv6_address_mode": "dhcpv6-stateful",
        "dns_nameservers": ["2001:db8::53"],
    });
    cloud.subnet(&network.id, "2001:db8:1::/64", stateful);
    let extra = [
        (4, "tag:!ipxe,67", "undionly.kpxe"),
        (4, "tag:ipxe,67", "http://10.0.0.9/boot.ipxe"),
        (4, "tftp-server", "10.0.0.9"),
        (4, "server-ip-address", "10.0.0.9"),
        (4, "150", "10.0.0.9"),
        (4, "ntp-server", "10.0.0.8,10.0.0.9"),
        (4, "domain-search", "a.test,b.example"),
        (4, "time-offset", "-3600"),
        (4, "root-path", "/srv/root"),
        (4, "224", "300"),
        (4, "225", "01:a:ff"),
        (6, "tag:!ipxe6,59", "tftp://[2001:db8:1::9]/snponly.efi"),
    ];
    let extra = extra.map(|(version, name, value)| {
        json!({"ip_version": version, "opt_name": name, "opt_value": value})
    });
    let addresses = json!([{"ip_address": "10.0.0.5"}, {"ip_address": "2001:db8:1::55"}]);
    let fields = json!({"dns_name": "web", "extra_dhcp_opts": extra, "fixed_ips": addresses});
    let guest = site.guest(&network, 5, fields);
    cloud.boot([&guest]);

    site.start_agent(Agent::Dhcp, &Ini::new());
    site.serve_dhcp(&network);
    let theirs = options(&guest);
    site.restart_agent(&site.options.clone().set("agent", "extensions", "dhcp"));
    eventually("the extension to answer", || guest.lease()["serverid"] == "10.0.0.1");
    assert_eq!(options(&guest), theirs);
    assert_ne!(theirs.0[0]["bootfile"], theirs.0[1]["bootfile"]);
}
