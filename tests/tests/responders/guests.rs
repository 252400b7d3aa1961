//! A stock guest's boot, under each firewall.

use std::time::Duration;

use hickory_proto::rr::RecordType;
use neutron_lab::dhcp::{Client6, granted};
use neutron_lab::wire::contains;
use neutron_lab::{Ini, Signal, Vm, eventually, id};
use serde_json::json;

use crate::fixture::{NAME_SERVER, NAME_SERVER_V6, Site};
use crate::resolver::{self, MANY, OUTSIDE, await_answer, query};

/// Waits until the stock client prints this about a name, when it asks the server of its lease.
#[track_caller]
pub(crate) fn await_nslookup(guest: &Vm, kind: &str, name: &str, expected: &str) {
    let server = &guest.lease()["dns"];
    eventually(&format!("{name} to be {expected}"), || {
        let output = guest.output(&format!("busybox nslookup -type={kind} {name} {server}"));
        String::from_utf8_lossy(&output.stdout).contains(expected)
    });
}

/// Boots a guest beside another, on a network that has no router.
fn boot(options: &Ini) -> (Site, Vm) {
    let site = Site::start(options);
    let (cloud, network) = (site.cloud(), site.network());
    let subnet = |cidr, mode| {
        let fields = json!({"enable_dhcp": true, "ipv6_address_mode": mode, "ipv6_ra_mode": mode});
        cloud.subnet(&network.id, cidr, fields)
    };
    subnet("2001:db8:1::/64", "dhcpv6-stateful");
    subnet("2001:db8:2::/64", "slaac");
    let addresses = json!([{"ip_address": "10.0.0.5"}, {"ip_address": "2001:db8:1::5"}]);
    let guest = site.guest(&network, 5, json!({"dns_name": "web", "fixed_ips": addresses}));
    let bystander = site.guest(&network, 6, json!({"port_security_enabled": false}));
    guest.sh("ip link set eth0 down; echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad");
    cloud.boot([&guest, &bystander]);
    let overheard = bystander.wire();
    guest.sh("ip link set eth0 up");

    let lease = guest.configure_by_dhcp();
    let given = ["ip", "router", "dns", "hostname", "domain", "mtu"].map(|name| &*lease[name]);
    assert_eq!(given, ["10.0.0.5", "10.0.0.1", NAME_SERVER, "web", "cloud.test", "1450"]);
    await_nslookup(&guest, "a", "web.cloud.test", "10.0.0.5");
    await_nslookup(&guest, "ptr", "6.0.0.10.in-addr.arpa", "host-10-0-0-6.cloud.test");
    await_nslookup(&guest, "a", "www.example.test", OUTSIDE);

    // The guest's kernel takes its prefixes from the advertisement, but no default route.
    let automatic = "2001:db8:2:0:f816:3eff:fe00:5";
    eventually("a SLAAC address", || guest.sh("ip -6 address").contains(automatic));
    let routes = guest.sh("ip -6 route");
    assert!(routes.contains("2001:db8:1::/64") && !routes.contains("default"), "{routes}");
    assert_eq!(granted(&Client6::new(&guest).lease()).as_deref(), Some("2001:db8:1::5"));

    // Its solicitation went on to any router, but nobody else saw a request or an answer.
    let (mut is_solicited, is_ours) =
        (false, |frame: &[u8]| contains(frame, &[0xfa, 0x16, 0x3e, 0, 0]));
    while let Some(frame) = overheard.receive(Duration::ZERO, is_ours) {
        let protocol = if frame[12..14] == [8, 0] { frame[23] } else { frame[20] };
        assert_ne!(protocol, 17, "{frame:x?}");
        is_solicited |= protocol == 58 && frame[54] == 133;
    }
    assert!(is_solicited);

    guest.sh(&format!(
        "ip -6 route add {NAME_SERVER_V6} dev eth0
         ip neighbour add {NAME_SERVER_V6} lladdr 02:00:00:00:00:99 dev eth0"
    ));
    await_answer(&resolver::socket(&guest, automatic, NAME_SERVER_V6), "web.", "10.0.0.5");

    // A long answer says that it is cut, and comes whole over TCP.
    let cut = resolver::ask(&resolver::socket(&guest, "0.0.0.0", NAME_SERVER), "big.example.test.");
    assert!(cut.metadata.truncation && cut.answers.is_empty());
    for server in [NAME_SERVER, NAME_SERVER_V6] {
        let mut stream = resolver::connect(&guest, server);
        for name in ["big.example.test.", "web.cloud.test."] {
            resolver::write(&mut stream, &query(name, RecordType::A));
        }
        let mut counts = [(); 2].map(|()| resolver::read(&mut stream).answers.len());
        counts.sort_unstable();
        assert_eq!(counts, [1, MANY]);
    }
    assert!(site.resolver.asked().iter().all(|name| name.ends_with(".example.test.")));
    (site, guest)
}

#[test]
fn a_guest_is_served_under_the_openflow_firewall_with_dvr_and_through_restarts() {
    let options = Ini::new().set("securitygroup", "firewall_driver", "openvswitch").set(
        "agent",
        "enable_distributed_routing",
        true,
    );
    let (site, guest) = boot(&options);

    let port = id(guest.port());
    let explain =
        |to| site.tool(&format!("explain --from {port} --to {to} --proto udp --port 53")).1;
    assert!(explain(NAME_SERVER).contains("extension dns_forwarder answers it"));
    assert!(!explain("10.0.0.6").contains("extension"));
    let flows = site.tool(&format!("flows --port {port}")).1;
    assert!(flows.contains(": dhcp, port") && flows.contains(": dns_forwarder, port"), "{flows}");
    assert!(site.count("dhcp_messages", "lease") >= 2 && site.count("dns_queries", "local") >= 3);
    let (is_clean, findings) = site.tool("check");
    assert!(is_clean && !findings.contains("the flows of br-int"), "{findings}");

    let (watch, socket) = (site.watch_flows(), resolver::socket(&guest, "0.0.0.0", NAME_SERVER));
    site.restart_agent(&site.options);
    assert_eq!(guest.lease()["ip"], "10.0.0.5");
    await_answer(&socket, "web.", "10.0.0.5");
    assert_eq!(watch.changes(), [""; 0]);
    drop(watch);

    site.restart_vswitchd(Signal::SIGKILL);
    assert_eq!(guest.lease()["ip"], "10.0.0.5");
    await_answer(&socket, "new.example.test.", OUTSIDE);
}

#[test]
fn a_guest_is_served_under_the_hybrid_firewall() {
    boot(&Ini::new().set("securitygroup", "firewall_driver", "iptables_hybrid"));
}
