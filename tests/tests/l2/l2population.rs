//! Tunnels and forwarding entries that the server hands out.

use std::net::IpAddr;
use std::time::Duration;

use neutron_lab::wire::{arp_reply, arp_request, contains, ip_bytes, mac_bytes};
use neutron_lab::{Agent, Cloud, Ini, Signal, Vm, eventually, quote, venv};
use serde_json::json;

use crate::{AGENT, CIDR, tunnel_ports};

#[test]
fn tunnels_exist_only_while_a_network_needs_them() {
    let cloud = Cloud::attach();
    let [one, two, idle] = cloud.ovs_hosts(&Ini::new());
    let [first, second] = [(); 2].map(|()| cloud.network("gre", CIDR));
    let [a, c] = [&first, &second].map(|network| one.boot_vm(network, json!({})));
    assert_eq!(tunnel_ports(&one), [""; 0]);

    let [b, d] = [&first, &second].map(|network| two.boot_vm(network, json!({})));
    eventually("pings", || a.pings(b.ip()) && c.pings(d.ip()));
    assert!(matches!(&tunnel_ports(&one)[..], [only] if only.starts_with("gre-")));
    assert_eq!(tunnel_ports(&idle), [""; 0]);

    cloud.delete("port", b.id());
    eventually("the first network to stop flooding", || {
        let vlan = one.tag(a.ovs_port()).unwrap();
        !one.flows("br-tun", &format!("table=22,dl_vlan={vlan}")).concat().contains("output")
    });
    assert!(c.floods_to(&d));

    d.unplug();
    eventually("both ends to go", || {
        tunnel_ports(&one).is_empty() && tunnel_ports(&two).is_empty()
    });
}

#[test]
fn unicast_goes_only_to_the_host_of_its_destination() {
    let cloud = Cloud::attach();
    let hosts: [_; 3] = cloud.ovs_hosts(&Ini::new());
    let network = cloud.network("vxlan", CIDR);
    let [a, b, c] = hosts.each_ref().map(|host| host.vm(&network, json!({})));
    // A guest that never speaks cannot be learned.
    b.sh("ip link set eth0 arp off; echo 1 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6");
    cloud.boot([&a, &b, &c]);
    eventually("broadcasts to reach both", || a.floods_to(&b) && a.floods_to(&c));

    let to = |mac| arp_reply((a.mac(), a.ip()), (mac, b.ip()));
    eventually("unicast to spare the third host", || !a.frame_reaches(&c, &to(b.mac())));
    assert!(a.frame_reaches(&b, &to(b.mac())));
    assert!(a.frame_reaches(&c, &to("02:00:00:00:99:99")), "unknown unicast is flooded");
}

/// Whether `asker` is told that `owner` has `ip`.
fn resolves(asker: &Vm, ip: IpAddr, owner: &Vm) -> bool {
    let wire = asker.wire();
    wire.send(&arp_request((asker.mac(), asker.ip()), ip));
    let reply = [vec![0, 2], mac_bytes(owner.mac()), ip_bytes(ip)].concat();
    wire.receive(Duration::from_millis(500), |frame| contains(frame, &reply)).is_some()
}

#[test]
fn the_arp_responder_follows_a_remote_ports_addresses() {
    let cloud = Cloud::attach();
    let [one, two] = cloud.ovs_hosts(&Ini::new());
    let network = cloud.network("vxlan", CIDR);
    let a = one.vm(&network, json!({"fixed_ips": [{"ip_address": "10.0.0.10"}]}));
    // This guest has no address configured, so any answer comes from the switch.
    let b = Vm::new(&two, two.port(&network, json!({"fixed_ips": [{"ip_address": "10.0.0.20"}]})));
    cloud.boot([&a, &b]);
    eventually("an answer", || resolves(&a, b.ip(), &b));

    let changed = "10.0.0.21".parse().unwrap();
    cloud.update("port", b.id(), json!({"fixed_ips": [{"ip_address": changed}]}));
    eventually("the new address to answer", || resolves(&a, changed, &b));
    eventually("the old address to fall silent", || !resolves(&a, b.ip(), &b));

    one.replace_agent(
        Signal::SIGTERM,
        Agent::Ovs,
        &Ini::new().set("agent", "arp_responder", false),
    );
    eventually("no answer without the responder", || !resolves(&a, changed, &b));
    one.replace_agent(Signal::SIGTERM, Agent::Ovs, &Ini::new());
    eventually("an answer again", || resolves(&a, changed, &b));

    cloud.delete("port", b.id());
    eventually("a deleted port to fall silent", || !resolves(&a, changed, &b));
}

/// Announces forwarding entries to every host, as a thread of the server does.
const ANNOUNCE: &str = r#"
import json, sys
import oslo_messaging as m
from oslo_config import cfg
url, entries = sys.argv[1:]
target = m.Target(topic="q-agent-notifier-l2population-update", fanout=True)
client = m.get_rpc_client(m.get_rpc_transport(cfg.CONF, url), target)
client.cast({}, "add_fdb_entries", fdb_entries=json.loads(entries))
"#;

#[test]
fn a_late_announcement_of_a_moved_port_or_a_reused_address_is_undone() {
    let cloud = Cloud::attach();
    let [watcher, owner, former] = cloud.ovs_hosts(&Ini::new());
    let network = cloud.network("vxlan", CIDR);
    let [client, moved, heir] = [&watcher, &owner, &owner].map(|it| it.vm(&network, json!({})));
    cloud.boot([&client, &moved, &heir]);
    let is_delivered = || {
        let frame = arp_reply((client.mac(), client.ip()), (moved.mac(), moved.ip()));
        client.frame_reaches(&moved, &frame)
    };
    eventually("the right entries", || resolves(&client, heir.ip(), &heir) && is_delivered());

    let stale = json!([[moved.mac(), moved.ip()], ["fa:16:3e:00:de:ad", heir.ip()]]);
    let entries = json!({&network.id: {
        "network_type": "vxlan",
        "segment_id": network.body["provider:segmentation_id"],
        "ports": {former.local_ip().to_string(): stale},
    }});
    let arguments = [ANNOUNCE, &cloud.transport_url(), &entries.to_string()].map(quote).join(" ");
    // Otherwise the harm would be over before it could be seen.
    owner.signal(AGENT, Signal::SIGSTOP);
    eventually("the announcement to mislead another host", || {
        former.sh(&format!("{}/bin/python -c {arguments}", venv().display()));
        !resolves(&client, heir.ip(), &heir) && !is_delivered()
    });
    owner.signal(AGENT, Signal::SIGCONT);
    eventually("the right entries again", || resolves(&client, heir.ip(), &heir) && is_delivered());
}

/// Launchpad bug 1853613.
#[test]
fn a_guest_that_appears_late_after_a_reboot_gets_its_flood_list() {
    let cloud = Cloud::attach();
    let [host, peer] = cloud.ovs_hosts(&Ini::new());
    let network = cloud.network("vxlan", CIDR);
    // Unasked, the server sends a network's entries only to a host with under three active ports.
    let guests = [(); 3].map(|()| host.vm(&network, json!({})));
    let far = peer.vm(&network, json!({}));
    let early = host.vm(&cloud.network("local", CIDR), json!({}));
    cloud.boot(guests.iter().chain([&far]));

    host.stop(AGENT, Signal::SIGKILL);
    host.vsctl("del-br br-int -- del-br br-tun");
    host.start_again(AGENT);
    eventually("br-int", || host.succeeds("ovs-vsctl br-exists br-int"));
    cloud.boot([&early]);

    guests[0].plug();
    eventually("a broadcast to reach the peer", || guests[0].floods_to(&far));
}
