//! Swapping with Neutron's own agent and its extensions.

use neutron_lab::dhcp::{ACK, Client4, Client6, REQUEST, SILENCE, granted, v4};
use neutron_lab::{Agent, Ini, PATIENCE, Signal, eventually, within};
use serde_json::json;

use crate::fixture::{GATEWAY, NAME_SERVER, Site};
use crate::resolver::{OUTSIDE, await_answer, socket};

#[test]
#[ignore = "starts upstream's agent, which is slow"]
fn leases_and_names_outlive_a_swap_in_either_direction() {
    let site = Site::start(&Ini::new());
    let network = site.network();
    // Upstream's extension fails on a port whose IPv6 address happens to be listed first.
    let stateful = json!({"enable_dhcp": true, "ipv6_address_mode": "dhcpv6-stateful"});
    let network6 = site.cloud().network_with("vxlan", "2001:db8:1::/64", json!({}), stateful);
    let guest = site.guest(&network, 5, json!({}));
    let guest6 = site.guest(&network6, 6, json!({"fixed_ips": [{"ip_address": "2001:db8:1::6"}]}));
    site.cloud().boot([&guest, &guest6]);
    guest.configure_by_dhcp();
    // Upstream's extensions answer no ARP.
    guest.sh(&format!("ip neighbour replace {NAME_SERVER} lladdr 02:00:00:00:00:99 dev eth0"));
    let (client, client6) = (Client4::new(&guest, 5), Client6::new(&guest6));
    let socket = socket(&guest, "0.0.0.0", NAME_SERVER);

    site.replace_agent(Signal::SIGTERM, Agent::UpstreamOvs, &site.options);
    // It sweeps only after a minute or more.
    within(3 * PATIENCE, "upstream's sweep", || {
        site.flows("br-int", "table=60").iter().all(|it| !it.contains("userdata"))
    });
    assert_eq!(client.lease().options[&54], v4(GATEWAY));
    let server = client6.ask(Client6::SOLICIT, None, None)[&2].clone();
    await_answer(&socket, "one.example.test.", OUTSIDE);

    site.restart_agent(&site.options);
    let renewal = || client.send(REQUEST, Some(("10.0.0.5", GATEWAY, 1)), &[], SILENCE);
    assert_eq!(eventually("a renewal", renewal).kind, ACK);
    let renewed = client6.ask(Client6::RENEW, Some("2001:db8:1::6"), Some(&server));
    assert_eq!(granted(&renewed).as_deref(), Some("2001:db8:1::6"));
    await_answer(&socket, "two.example.test.", OUTSIDE);
    assert!(site.all_flows().iter().all(|flow| !flow.contains("CONTROLLER:")));
}
