//! Tunnels without l2population: one to every endpoint that the server knows.

use std::net::IpAddr;

use neutron_lab::{Agent, Cloud, Host, Signal, eventually};
use serde_json::json;

use crate::{AGENT, CIDR, full_mesh};

/// How many of the three types of tunnel lead from `host` to `peer`, under upstream's names.
fn tunnels(host: &Host, peer: IpAddr) -> usize {
    let IpAddr::V4(peer) = peer else { unreachable!("the underlay is IPv4") };
    let ports = host.ports("br-tun");
    let names = ["vxlan", "gre", "geneve"].map(|kind| format!("{kind}-{:08x}", peer.to_bits()));
    names.iter().filter(|name| ports.contains(name)).count()
}

#[test]
fn tunnels_follow_endpoints_that_come_move_and_go() {
    let cloud = Cloud::attach();
    let network = cloud.network("vxlan", CIDR);
    let [one] = cloud.ovs_hosts(&full_mesh());
    let a = one.boot_vm(&network, json!({}));

    // The newcomer learns from its own sync, and the other host from an update.
    let [two] = cloud.ovs_hosts(&full_mesh());
    let b = two.boot_vm(&network, json!({}));
    eventually("tunnels from the newcomer", || tunnels(&two, one.local_ip()) == 3);
    eventually("tunnels to the newcomer", || tunnels(&one, two.local_ip()) == 3);
    assert_eq!(tunnels(&one, one.local_ip()), 0);
    eventually("a ping", || a.pings(b.ip()));

    let IpAddr::V4(old) = two.local_ip() else { unreachable!("the underlay is IPv4") };
    let moved = IpAddr::V4((old.to_bits() | 0x8000).into());
    two.stop(AGENT, Signal::SIGTERM);
    two.sh(&format!(
        "ip address del {old}/16 dev br-underlay; ip address add {moved}/16 dev br-underlay"
    ));
    two.start_agent(Agent::Ovs, &full_mesh().set("ovs", "local_ip", moved));
    eventually("tunnels to move", || tunnels(&one, moved) == 3 && tunnels(&one, old.into()) == 0);
    eventually("traffic to the new endpoint", || a.floods_to(&b) && a.pings(b.ip()));

    let agent = two.wait_registered(Agent::Ovs);
    two.stop(AGENT, Signal::SIGTERM);
    cloud.delete("agent", &agent);
    eventually("tunnels to go", || tunnels(&one, moved) == 0);
}
