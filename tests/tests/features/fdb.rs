//! The `fdb` extension. Veth devices stand in for the cards, as the kernel keeps their entries alike.

use std::collections::BTreeSet;

use neutron_lab::wire::ethernet;
use neutron_lab::{Agent, Cloud, Host, Ini, Signal, Vm, binary, eventually};
use serde_json::json;

use crate::{AGENT, CIDR};

const OPERATORS: &str = "02:00:00:00:0f:01";
const PAIRED: &str = "00:00:5e:00:01:01";

#[track_caller]
fn wait_for(host: &Host, device: &str, expected: &[&str]) {
    eventually(&format!("{device} to have just {expected:?}"), || {
        let listing = host.sh(&format!("bridge fdb show dev {device}"));
        let macs = listing.lines().map(|line| &line[..17]);
        let unicast = macs.filter(|mac| !mac.starts_with("33:33") && !mac.starts_with("01:"));
        unicast.collect::<BTreeSet<_>>() == expected.iter().copied().collect()
    });
}

/// Has a guest announce the paired address, as a new VRRP master does, until `host` has followed.
#[track_caller]
fn announce(master: &Vm, host: &Host, is_on_host: bool) {
    let (wire, rarp) = (master.wire(), ethernet(PAIRED, "ff:ff:ff:ff:ff:ff", 0x8035, &[0; 46]));
    eventually("the paired address to be followed", || {
        wire.send(&rarp);
        host.sh("bridge fdb show dev pf0").contains(PAIRED) == is_on_host
    });
}

#[test]
fn shared_devices_have_the_addresses_of_the_ports_on_their_network() {
    let cloud = Cloud::attach();
    let (host, [peer]) = (&cloud.host(), &cloud.ovs_hosts(&Ini::new()));
    host.sh(&format!("ip link add pf0 type veth; bridge fdb add {OPERATORS} dev pf0 self"));
    let mappings = format!("{0}:pf0, {0}:pf1", cloud.physnet(1));
    let options = Ini::new().set("agent", "extensions", "fdb").set(
        "FDB",
        "shared_physical_device_mappings",
        mappings,
    );
    let command = format!("{} {}", binary(AGENT).display(), host.configure(Agent::Ovs, &options));
    let run =
        |what: &str| String::from_utf8(host.output(&format!("{command} {what}")).stdout).unwrap();
    host.start_agent(Agent::Ovs, &options);
    host.wait_registered(Agent::Ovs);

    // The second device is missing, which holds up neither the first nor any port.
    let (network, overlay) = (cloud.network("vlan", CIDR), cloud.network("vxlan", CIDR));
    let pairs = json!([{"ip_address": "10.0.0.250", "mac_address": PAIRED}]);
    let a = host.vm(&network, json!({"allowed_address_pairs": pairs}));
    let b = host.vm(&network, json!({"device_owner": "trunk:subport"}));
    let tunnelled = host.vm(&overlay, json!({}));
    let rival = peer.vm(&network, json!({"allowed_address_pairs": pairs}));
    cloud.boot([&a, &b, &tunnelled, &rival]);

    // A pair's address has an entry only while it was last heard from here, also over a restart.
    wait_for(host, "pf0", &[OPERATORS, a.mac(), b.mac()]);
    announce(&a, host, true);
    announce(&rival, host, false);
    announce(&a, host, true);
    eventually("the uplink to be watched", || !run("check").contains("flows of br-"));
    let watch = host.watch_flows();
    host.stop(AGENT, Signal::SIGKILL);
    host.start_again(AGENT);
    eventually("the next agent", || run("status").contains("cannot find pf1"));
    assert_eq!(watch.changes(), [""; 0]);
    wait_for(host, "pf0", &[OPERATORS, a.mac(), PAIRED, b.mac()]);
    eventually("status to name the device", || run("status").contains("cannot find pf1"));
    host.sh("ip link add pf1 type veth");
    host.sh(&format!("bridge fdb del {} dev pf0 self", b.mac()));

    // A port's update touches none of its other entries.
    host.start("monitor", "stdbuf -oL bridge monitor fdb");
    eventually("the monitor", || {
        host.sh("bridge fdb add 02:00:00:00:0f:02 dev pf1 self; bridge fdb del 02:00:00:00:0f:02 dev pf1 self");
        host.log("monitor").contains("Deleted")
    });
    cloud.update("port", a.id(), json!({"allowed_address_pairs": []}));
    wait_for(host, "pf0", &[OPERATORS, a.mac(), b.mac()]);
    wait_for(host, "pf1", &[a.mac(), b.mac()]);
    eventually("status to be clear", || !run("status").contains("failing"));

    // Nor does a restart, which removes those of a port that has gone meanwhile.
    host.stop(AGENT, Signal::SIGKILL);
    b.unplug();
    let check = run("check");
    assert!(check.contains("entries of pf1: 0 added, 1 deleted"), "{check}");
    host.start_again(AGENT);
    wait_for(host, "pf0", &[OPERATORS, a.mac()]);
    wait_for(host, "pf1", &[a.mac()]);
    host.wait_log("monitor", &format!("Deleted {} dev pf1", b.mac()));
    assert!(!host.log("monitor").contains(&format!("Deleted {} dev pf", a.mac())));

    // A device that is made again has lost everything, and nothing announces that.
    host.sh("ip link delete pf1; ip link add pf1 type veth");
    wait_for(host, "pf1", &[a.mac()]);
    a.unplug();
    wait_for(host, "pf0", &[OPERATORS]);
}
