//! What is logged, and what each line says.

use neutron_lab::wire::ethernet;
use neutron_lab::{eventually, id};
use serde_json::{Value, json};

use crate::{AGENT, CLOSED, OPEN, Scene, port_of, to_port, with_each_firewall};

const SSH: u16 = 22;

with_each_firewall!(a_line_names_the_rule_or_the_reason);
fn a_line_names_the_rule_or_the_reason(driver: &str) {
    let scene = Scene::new(driver);
    scene.start();
    scene.cloud.subnet(&scene.network.id, "fd00::/64", json!({}));
    let [a, b] = &scene.guests();
    let (log, group) = (scene.create_log(json!({})), &scene.group);
    let (at_a, at_b) = (&port_of(a), &port_of(b));

    let (open, rule) = (&to_port(OPEN), &scene.rule);
    let send = || a.probe(b).port(OPEN).udp();
    eventually("the allowed port to work", send);
    let line = scene.logs(&[at_b, open, "ACCEPT"], send);
    let upstream = format!(
        " INFO neutron.services.logapi.drivers.openvswitch.ovs_firewall_log [-] action=ACCEPT \
         project_id={} log_resource_ids=['{log}'] {at_b} \
         pkt=ethernet(dst='{}',ethertype=2048,src='{}'), ipv4(csum=",
        scene.cloud.project_id(),
        b.mac(),
        a.mac(),
    );
    let ours = format!(") direction=ingress security_group_ids=['{group}'] rule_ids=['{rule}']");
    assert!(line.contains(&upstream) && line.ends_with(&ours), "{line}");
    // The sender is logged too, although the packet never leaves this host.
    scene.logs(&["action=ACCEPT", at_a, open, "direction=egress", group], send);

    for (layer, probe) in [("ipv4(", a.probe(b)), ("ipv6(", a.probe(b).ipv6())] {
        let end = "direction=ingress reason=no_rule";
        let parts = ["action=DROP", at_b, layer, &to_port(CLOSED), end];
        scene.logs(&parts, || assert!(!probe.port(CLOSED).udp()));
    }
    let forged = a.probe(b).port(OPEN).source([10, 0, 0, 251].into());
    let parts = [at_a, "src='10.0.0.251'", "direction=egress reason=spoofed"];
    scene.logs(&parts, || assert!(!forged.udp()));
    let offer = a.probe(b).source_port(67).port(68);
    scene
        .logs(&[at_a, &to_port(68), "direction=egress reason=forbidden"], || assert!(!offer.udp()));

    // Of two address groups, only the one that has the sender allows it.
    let [named, _] = [format!("{}/32", a.ip()), "192.0.2.0/24".into()].map(|prefix| {
        let addresses = scene.cloud.create("address_group", json!({"addresses": [prefix]}));
        scene.allow(group, "tcp", SSH, json!({"remote_address_group_id": id(&addresses)}))
    });
    let connection = eventually("the rule to apply", || a.probe(b).port(SSH).tcp());
    assert!(connection.is_alive());
    scene.logs(&[at_b, "bits=2,", &to_port(SSH), &format!("rule_ids=['{named}']")], || ());
    // This comes after the connection's data, which must not be logged.
    scene.logs(&[at_b, &to_port(OPEN), "src_port=999,"], || a.probe(b).source_port(999).udp());
    assert!(scene.lines(&["ACCEPT", "bits=24,"]).is_empty());
    assert!(scene.lines(&["ACCEPT", "arp("]).is_empty());

    let (status, agent_log) = (scene.run("status"), scene.host.log(AGENT));
    assert!(!status.contains("failing") && !agent_log.contains("action="), "{status}{agent_log}");
    let question = format!("explain --from {} --to {} --proto udp --port {OPEN}", a.id(), b.id());
    assert!(!scene.run(&question).contains("not seen"));
}

#[test]
fn the_switch_tells_more_reasons_and_sees_addresses_that_move() {
    const SHARED_MAC: &str = "00:00:5e:00:01:01";

    let mut scene = Scene::new("openvswitch");
    scene.options = scene.options.set("DEFAULT", "use_json", true);
    scene.start();
    let [a, b, c] = &scene.guests();
    let other = id(&scene.cloud.create("security_group", json!({}))).to_owned();
    let ssh = scene.allow(&other, "tcp", SSH, json!({}));
    let pairs = json!([{"ip_address": "10.0.0.250", "mac_address": SHARED_MAC}]);
    for holder in [b, c] {
        let fields =
            json!({"security_groups": [scene.group, other], "allowed_address_pairs": pairs});
        scene.cloud.update("port", holder.id(), fields);
    }
    let log = scene.create_log(json!({"resource_id": scene.group}));
    let record = |line: String| serde_json::from_str::<Value>(&line).unwrap()["extra"].take();

    let (at_a, at_b) = (&port_of(a), &port_of(b));
    let accept = record(scene.logs(&[at_b, "ACCEPT"], || a.probe(b).port(OPEN).udp()));
    let expected = json!({
        "action": "ACCEPT", "project_id": scene.cloud.project_id(), "log_resource_ids": [log],
        "vm_port": b.id(), "direction": "ingress", "pkt": accept["pkt"],
        "security_group_ids": [scene.group], "rule_ids": [scene.rule],
    });
    assert_eq!(accept, expected);
    assert_eq!(accept["pkt"]["udp"]["dst_port"], OPEN);
    assert_eq!(accept["pkt"]["ipv4"]["src"], json!(a.ip()));

    // No one has spoken from this address, so each of its holders gets a copy.
    a.sh(&format!("ip neighbour replace 10.0.0.250 lladdr {SHARED_MAC} dev eth0"));
    for (port, action) in [(OPEN, "ACCEPT"), (CLOSED, "DROP")] {
        let send = || a.sh(&format!("bash -c 'echo secret > /dev/udp/10.0.0.250/{port}'"));
        for holder in [b, c] {
            scene.logs(&[action, &port_of(holder), SHARED_MAC, "direction=ingress"], send);
        }
    }

    let frame = ethernet(a.mac(), b.mac(), 0x88b5, b"secret");
    scene.logs(&[at_a, "direction=egress reason=ethertype"], || a.wire().send(&frame));

    let connection = eventually("the other group", || a.probe(b).port(SSH).tcp());
    assert!(connection.is_alive());
    scene.cloud.delete("security_group_rule", &ssh);
    eventually("the connection to be cut", || !connection.is_alive());
    scene.logs(&[at_b, "reason=revoked"], || connection.is_alive());

    // The log names one group, and it was the other that let the connection in.
    assert!(scene.lines(&["ACCEPT", at_b, &to_port(SSH)]).is_empty());
    assert!(scene.lines(&["secret"]).is_empty());
}
