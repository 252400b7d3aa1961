//! ISC's DHCPv6 client, stateful and stateless.

use neutron_lab::{Ini, Network, Signal, Vm, eventually};
use serde_json::json;

use crate::fixture::{NAME_SERVER_V6, Site};

const CLIENT: &str = "dhclient";
/// Takes the place of the client's own script, which would edit the machine's `resolv.conf`.
const REPORT: &str = "#!/bin/sh
echo \"$reason old=$old_ip6_address new=$new_ip6_address\" \\
    \"dns=$new_dhcp6_name_servers search=$new_dhcp6_domain_search\"
";

fn boot(site: &Site, mode: &str, address: Option<&str>) -> (Network, Vm) {
    let subnet = json!({"enable_dhcp": true, "ipv6_address_mode": mode, "ipv6_ra_mode": mode});
    let network = site.cloud().network_with("vxlan", "2001:db8:1::/64", json!({}), subnet);
    let fields = address.map_or(json!({}), |ip| json!({"fixed_ips": [{"ip_address": ip}]}));
    let guest = Vm::new(site, site.port(&network, fields));
    site.cloud().boot([&guest]);
    eventually("a link-local address", || {
        !guest.sh("ip -6 address show dev eth0 scope link -tentative").is_empty()
    });
    (network, guest)
}

/// Starts the client, with no leases.
fn start(site: &Site, guest: &Vm, flags: &str) {
    let script = site.write("report", REPORT);
    let leases = site.write("leases", "");
    let (script, leases, tap) = (script.display(), leases.display(), guest.tap());
    site.sh(&format!("chmod +x {script}"));
    let files = format!("--no-pid -cf /dev/null -sf {script} -lf {leases}");
    site.start(CLIENT, &format!("ip netns exec guest-{tap} dhclient -6 -d {flags} {files} eth0"));
}

fn site() -> Site {
    let options = Ini::new().set("securitygroup", "firewall_driver", "openvswitch");
    Site::start(&options.set("dhcp", "dhcp_renewal_time", 1))
}

#[test]
fn a_stateful_client_renews_through_a_restart_and_follows_a_change_of_address() {
    let site = site();
    let (_, guest) = boot(&site, "dhcpv6-stateful", Some("2001:db8:1::5"));
    start(&site, &guest, "");
    let given = format!("new=2001:db8:1::5 dns={NAME_SERVER_V6} search=cloud.test.");
    site.wait_log(CLIENT, &format!("BOUND6 old= {given}"));
    let renewal = format!("RENEW6 old=2001:db8:1::5 {given}");
    site.wait_log(CLIENT, &renewal);

    // A renewal names its server, so this shows that the next agent has the same identity.
    site.restart_agent(&site.options);
    let renewals = || site.log(CLIENT).matches(&renewal).count();
    let before = renewals();
    eventually("more renewals", || renewals() > before + 1);

    let addresses = json!({"fixed_ips": [{"ip_address": "2001:db8:1::50"}]});
    site.cloud().update("port", guest.id(), addresses);
    site.wait_log(CLIENT, "new=2001:db8:1::50 ");
    site.wait_log(CLIENT, "EXPIRE6 old=2001:db8:1::5 ");
}

#[test]
fn a_stateless_client_gets_its_options_and_no_address() {
    let site = site();
    let (network, guest) = boot(&site, "dhcpv6-stateless", None);
    // A client refreshes no sooner than in ten minutes, so a new one asks each time.
    let ask = || {
        start(&site, &guest, "-S");
        let line = site.wait_log(CLIENT, "search=cloud.test.");
        site.stop(CLIENT, Signal::SIGKILL);
        line
    };
    assert!(ask().contains(&format!("new= dns={NAME_SERVER_V6} ")));
    let servers = json!({"dns_nameservers": ["2001:db8::53"]});
    site.cloud().update("subnet", &network.subnet_id, servers);
    eventually("the new name server", || ask().contains("new= dns=2001:db8::53 "));
}
