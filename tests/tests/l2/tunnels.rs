//! Tunnel endpoints and options, as they show on the underlay.

use std::time::Duration;

use neutron_lab::wire::{Wire, contains, ip_bytes};
use neutron_lab::{Agent, Cloud, Host, Ini, Signal, Vm, eventually};
use serde_json::json;

use crate::{CIDR, tunnel_ports};

/// The outer IP packet that carries a ping with DSCP 10 to `to` on `host`.
fn outer_packet(from: &Vm, host: &Host, to: &Vm) -> Option<Vec<u8>> {
    let underlay = Wire::open(host.netns(), "underlay");
    from.succeeds(&format!("ping -c1 -w1 -Q40 -p c0ffee {}", to.ip())).then_some(())?;
    let ping = |frame: &[u8]| contains(frame, &[0xc0, 0xff, 0xee, 0xc0, 0xff, 0xee]);
    Some(underlay.receive(Duration::from_secs(1), ping)?[14..].to_vec())
}

#[derive(Debug, PartialEq)]
struct Outer {
    dscp: u8,
    dont_fragment: bool,
    port: u16,
    checksum: bool,
}

#[test]
fn tunnel_options_shape_the_outer_packet() {
    let cloud = Cloud::attach();
    let [one, two] = cloud.ovs_hosts(&Ini::new());
    let network = cloud.network("vxlan", CIDR);
    let [a, b] = [&one, &two].map(|host| host.vm(&network, json!({})));
    cloud.boot([&a, &b]);
    let outer = || {
        outer_packet(&a, &two, &b).map(|packet| Outer {
            dscp: packet[1] >> 2,
            dont_fragment: packet[6] & 0x40 != 0,
            port: u16::from_be_bytes([packet[22], packet[23]]),
            checksum: packet[26..28] != [0, 0],
        })
    };
    let plain = || Outer { dscp: 0, dont_fragment: true, port: 4789, checksum: false };
    assert_eq!(eventually("a tunnel packet", outer), plain());

    let marked = Ini::new().set("agent", "dscp", 46);
    let unusual = (marked.clone())
        .set("agent", "dont_fragment", false)
        .set("agent", "vxlan_udp_port", 8472)
        .set("agent", "tunnel_csum", true);
    for (options, wanted) in [
        (unusual, Outer { dscp: 46, dont_fragment: false, port: 8472, checksum: true }),
        (marked.set("agent", "dscp_inherit", true), Outer { dscp: 10, ..plain() }),
        (Ini::new(), plain()),
    ] {
        for host in [&one, &two] {
            host.replace_agent(Signal::SIGTERM, Agent::Ovs, &options);
        }
        eventually(&format!("{wanted:?}"), || outer().as_ref() == Some(&wanted));
    }
}

#[test]
fn every_tunnel_type_runs_over_ipv6() {
    let cloud = Cloud::private(&Ini::new(), &Ini::new().set("ml2", "overlay_ip_version", 6));
    let [one, two] = [cloud.host(), cloud.host()];
    for host in [&one, &two] {
        host.start_agent(Agent::Ovs, &Ini::new().set("ovs", "local_ip", host.local_ip6()));
        host.wait_registered(Agent::Ovs);
    }
    for kind in ["vxlan", "gre", "geneve"] {
        let network = cloud.network(kind, CIDR);
        let [a, b] = [&one, &two].map(|host| host.vm(&network, json!({})));
        cloud.boot([&a, &b]);
        let packet = eventually(&format!("a ping over {kind}"), || outer_packet(&a, &two, &b));
        assert_eq!(packet[8..40], [one.local_ip6(), two.local_ip6()].map(ip_bytes).concat());
    }
    // Upstream's name for a tunnel to 2001:db8::1, the first host of a new controller.
    assert!(tunnel_ports(&two).contains(&"vxlan-xsyzhsi4u".to_owned()), "{:?}", tunnel_ports(&two));
}
