//! Each of Nova's operations, judged by its events, the port's status, and packets.

use std::thread;

use neutron_lab::{Agent, Ini, Instance, Nova, Signal, eventually};
use serde_json::json;

use crate::firewall;

/// The userspace datapath, with or without an agent, can drop a tunnel's datagrams for up to 0.1 s
/// when a port is plugged or unplugged. A target that took the guest's traffic would lose more.
const TUNNEL_LOSS_PER_PLUG: u64 = 20;

#[test]
fn every_operation_works_with_each_firewall() {
    let nova = &Nova::start(&Ini::new());
    // Each mostly waits, for a server that sends its events once a second.
    thread::scope(|scope| {
        for driver in ["noop", "openvswitch", "iptables_hybrid"] {
            let named = thread::Builder::new().name(driver.into());
            named.spawn_scoped(scope, move || live_a_life(nova, driver)).unwrap();
        }
    });
}

fn live_a_life(nova: &Nova, driver: &str) {
    let cloud = nova.cloud();
    let [one, two] = cloud.ovs_hosts(&firewall(driver));
    let network = cloud.network("vxlan", "10.0.0.0/24");
    let friend = two.boot_vm(&network, json!({}));
    let foe = two.boot_vm(&network, json!({"port_security_enabled": false}));
    let works = |instance: &Instance, after: &str| {
        cloud.wait_status(instance.port(), "ACTIVE");
        let guest = instance.guest();
        eventually(&format!("traffic after {after}"), || {
            friend.reaches(guest) && guest.reaches(&friend) && guest.reaches(&foe)
        });
        assert_eq!(foe.reaches(guest), driver == "noop", "after {after}");
    };

    let mut instance = nova.boot(&one, &network);
    works(&instance, "a boot");
    instance.hard_reboot();
    works(&instance, "a hard reboot");
    instance.stop();
    instance.hard_reboot();
    works(&instance, "a stop and a start");
    instance.detach();
    instance.attach(&one);
    works(&instance, "an attach");

    instance.resize(&two);
    works(&instance, "a resize");
    instance.resize(&one);
    works(&instance, "a revert");
    instance.shelve();
    instance.spawn_on(&two);
    works(&instance, "unshelving");

    instance.live_migrate(&one);
    works(&instance, "a live migration");
    let stream = friend.probe(instance.guest()).stream();
    stream.wait_flowing();
    instance.abort_live_migration(&two);
    cloud.wait_status(instance.port(), "ACTIVE");
    let tally = stream.finish();
    assert!(tally.lost <= 2 * TUNNEL_LOSS_PER_PLUG, "in an aborted migration: {tally:?}");
    works(&instance, "an aborted migration");

    one.stop(Agent::Ovs.name(), Signal::SIGKILL);
    let clean_up = instance.evacuate(&two);
    works(&instance, "an evacuation");
    one.start_again(Agent::Ovs.name());
    one.wait_log(Agent::Ovs.name(), "the first sync is complete");
    clean_up();
    // The server has then had all that the old host has to say.
    one.boot_vm(&network, json!({}));
    works(&instance, "the dead host's return");
}
