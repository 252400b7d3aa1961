//! `drops`, and the log of policy changes.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Instant;

use etherparse::PacketBuilder;
use neutron_lab::wire::{arp_request, ethernet, mac_bytes, tagged};
use neutron_lab::{Signal, Vm, eventually, id};
use serde_json::{Value, json};

use crate::{AGENT, CLOSED, OPEN, Scene, port_of, with_each_firewall};

const SSH: u16 = 22;
const FORGED: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 251);

impl Scene {
    /// A host with default settings, and so with no `log`.
    fn plain(driver: &str) -> Self {
        let mut scene = Self::new(driver);
        scene.options = scene.options.set("agent", "extensions", "");
        scene
    }

    fn dropped(&self, vm: &Vm, direction: &str, reason: &str) -> Value {
        let filters = format!("--port {} --direction {direction} --reason {reason}", vm.id());
        self.drops(&filters).pop().unwrap_or(json!({"packets": 0}))
    }

    /// Waits for a line of the policy's log that has all of these parts.
    #[track_caller]
    fn policy_line(&self, parts: &[&str]) {
        let is_it =
            |line: &&str| line.contains("policy: ") && parts.iter().all(|it| line.contains(it));
        let line = eventually(&format!("a change with {parts:?}"), || {
            self.host.log(AGENT).lines().find(is_it).map(String::from)
        });
        println!("{line}");
    }
}

fn packets(row: &Value) -> u64 {
    row["packets"].as_u64().unwrap()
}

fn ipv4(vm: &Vm) -> [u8; 4] {
    vm.ip().to_string().parse::<Ipv4Addr>().unwrap().octets()
}

/// UDP between two ports, or without them a reply to a ping that no one sent.
fn frame(from: &Vm, source: [u8; 4], to: &Vm, ports: Option<(u16, u16)>) -> Vec<u8> {
    let [src, dst] = [from, to].map(|vm| mac_bytes(vm.mac()).try_into().unwrap());
    let (ip, mut frame) = (PacketBuilder::ethernet2(src, dst).ipv4(source, ipv4(to), 64), vec![]);
    match ports {
        Some((src, dst)) => ip.udp(src, dst).write(&mut frame, b"secret").unwrap(),
        None => ip.icmpv4_echo_reply(1, 1).write(&mut frame, b"secret").unwrap(),
    }
    frame
}

with_each_firewall!(who_dropped_my_packet_last_night);
fn who_dropped_my_packet_last_night(driver: &str) {
    let scene = Scene::plain(driver);
    let ssh = scene.allow(&scene.group, "tcp", SSH, json!({"remote_ip_prefix": "10.0.0.0/24"}));
    scene.start();
    let (host, [client, server]) = (&scene.host, &scene.guests());
    let session = eventually("SSH to work", || client.probe(server).port(SSH).tcp());
    let rules = "policy: rules of group";
    assert!(!host.log(AGENT).contains(rules), "a start and a plug change no rule");
    host.start("follower", &scene.command(&format!("drops {} --follow --json", server.ip())));

    // In the night, someone deletes the rule. A session is cut, and a new one fails.
    scene.cloud.delete("security_group_rule", &ssh);
    eventually("the session to be cut", || !session.is_alive());
    assert!(client.probe(server).port(SSH).source_port(40_000).tcp().is_none());
    host.wait_log("follower", r#""src_port":40000"#);

    // In the morning, the ticket has only the server's address.
    let rule = format!("removed rule {ssh} (ingress IPv4 tcp port 22 from 10.0.0.0/24)");
    scene.policy_line(&[rules, &scene.group, &rule, " revision ", client.id(), server.id()]);
    let text = scene.run(&format!("drops {} --since 12h", server.ip()));
    println!("{text}");
    let syn = format!("tcp {}:40000 > {}:22 SYN from {}", client.ip(), server.ip(), client.mac());
    assert!(text.contains(&syn) && text.contains("revoked") && !text.contains(client.id()));
    let row = scene.dropped(server, "ingress", "no_rule");
    let (sample, time) = (&row["samples"][0], &row["last_seen"]);
    let expected = json!({
        "time": time, "src_mac": client.mac(), "dst_mac": server.mac(), "ethertype": 0x800,
        "src": client.ip(), "dst": server.ip(), "protocol": 6, "src_port": 40_000, "dst_port": SSH,
        "tcp_flags": ["SYN"],
    });
    assert_eq!((sample, &row["port"]), (&expected, &json!(server.id())));
    assert!(scene.run("drops 10.9.9.9 --json").contains("knows no port"));
    assert!(host.log("follower").lines().all(|line| line.contains(server.id())));

    // The counts are the datapath's, and outlast the agent. They are no news to its metrics.
    let watch = host.watch_flows();
    host.restart(AGENT, Signal::SIGKILL);
    eventually("the agent", || scene.run("status").starts_with("ready"));
    assert_eq!(packets(&scene.dropped(server, "ingress", "no_rule")), packets(&row));
    assert_eq!(scene.metric(r#"dropped_packets_total{reason="no_rule"}"#), 0);
    assert_eq!(watch.changes(), [""; 0]);

    // Members and the port's own groups are policy too, and a dead port's packets are drops.
    let other = id(&scene.cloud.create("security_group", json!({}))).to_owned();
    scene.cloud.update("port", client.id(), json!({"security_groups": [other]}));
    let left = format!("port {} left with {}/32 at revision ", client.id(), client.ip());
    scene.policy_line(&[&format!("members of group {}", scene.group), &left, server.id()]);
    let moved = format!("added group {other}; removed group {} at revision ", scene.group);
    scene.policy_line(&[&format!("port {}: {moved}", client.id())]);
    scene.cloud.update("port", client.id(), json!({"admin_state_up": false}));
    eventually("the dead port's packets", || {
        client.wire().send(&frame(client, ipv4(client), server, Some((9, OPEN))));
        scene.dropped(client, "egress", "dead_port")["samples"][0]["dst_port"] == OPEN
    });
}

with_each_firewall!(each_reason_is_counted_exactly_and_logged);
fn each_reason_is_counted_exactly_and_logged(driver: &str) {
    let scene = Scene::new(driver);
    let ssh = scene.allow(&scene.group, "tcp", SSH, json!({}));
    scene.create_log(json!({"event": "DROP"}));
    scene.start();
    let [a, b] = &scene.guests();
    let session = eventually("a connection", || a.probe(b).port(SSH).tcp());
    scene.logs(&[&port_of(b)], || a.probe(b).port(9).udp());

    let allowed = frame(a, ipv4(a), b, Some((9, OPEN)));
    let cases = [
        (b, "ingress", "no_rule", vec![frame(a, ipv4(a), b, Some((9, CLOSED)))]),
        (b, "ingress", "invalid", vec![frame(a, ipv4(a), b, None)]),
        (a, "egress", "forbidden", vec![frame(a, ipv4(a), b, Some((67, 68)))]),
        (
            a,
            "egress",
            "spoofed",
            vec![
                frame(a, FORGED.octets(), b, Some((9, OPEN))),
                arp_request((a.mac(), FORGED.into()), b.ip()),
            ],
        ),
        (
            a,
            "egress",
            "ethertype",
            vec![ethernet(a.mac(), b.mac(), 0x88b5, b"secret"), tagged(&allowed, 7)],
        ),
    ];
    let count = |rows: &[Value], vm: &Vm, direction: &str, reason: &str| {
        let key = json!([vm.id(), direction, reason]);
        let is_it = |row: &&Value| json!([row["port"], row["direction"], row["reason"]]) == key;
        rows.iter().find(is_it).map_or(0, packets)
    };
    let (wire, before) = (a.wire(), scene.drops(""));
    let send_each = || {
        cases.iter().flat_map(|case| &case.3).for_each(|frame| wire.send(frame));
        assert!(session.is_alive());
    };
    // The first round meets an empty cache, and is within the limit on samples.
    send_each();
    let parts = [&format!("arp {FORGED} > {}", b.ip())[..], "type 0x88b5", "vlan 7 udp"];
    let text = eventually("the samples", || {
        Some(scene.run("drops")).filter(|text| parts.iter().all(|part| text.contains(part)))
    });
    assert!(!text.contains("incomplete") && !scene.run("drops --json").contains("secret"));
    (1..20).for_each(|_| send_each());
    assert!(a.frame_reaches(b, &allowed));
    let expected = cases.each_ref().map(|(.., frames)| 20 * frames.len() as u64);
    let gains = eventually("the counts", || {
        let rows = scene.drops("");
        let gains = cases
            .each_ref()
            .map(|&(vm, way, why, _)| count(&rows, vm, way, why) - count(&before, vm, way, why));
        gains.iter().zip(expected).all(|(&gain, sent)| gain >= sent).then_some(gains)
    });
    assert_eq!(gains, expected);
    assert_eq!(scene.metric(r#"dropped_packets_total{reason="spoofed"}"#), 40);
    for (vm, direction, reason, _) in &cases {
        scene.logs(&[&port_of(vm), &format!("direction={direction} reason={reason}")], || ());
    }
    for part in ["arp(", "ethertype=34997", "vid=7)"] {
        scene.logs(&[&port_of(a), part], || ());
    }

    scene.cloud.delete("security_group_rule", &ssh);
    eventually("the connection to be cut", || !session.is_alive());
    scene.logs(&["reason=revoked"], || session.is_alive());
    assert!(!scene.drops("--reason revoked").is_empty());
    assert!(!scene.run("status").contains("failing"));
}

with_each_firewall!(a_flood_is_counted_in_the_datapath_and_hides_nothing);
fn a_flood_is_counted_in_the_datapath_and_hides_nothing(driver: &str) {
    const ROUNDS: u64 = 20;
    const BURST: u64 = 50;

    let scene = Scene::plain(driver);
    scene.allow(&scene.group, "tcp", OPEN, json!({}));
    scene.start();
    let (host, [sender, flooded, quiet]) = (&scene.host, &scene.guests());
    let connections = [flooded, quiet]
        .map(|target| eventually("a connection", || sender.probe(target).port(OPEN).tcp()));
    let socket = sender.netns().enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let flood = |port| {
        for _ in 0..ROUNDS {
            (0..BURST).for_each(|_| _ = socket.send_to(b"", (flooded.ip(), port)).unwrap());
            // The round trips empty the queues on the way, so that every datagram meets the filter.
            assert!(connections.iter().all(|connection| connection.is_alive()));
        }
    };
    if driver == "openvswitch" {
        // Without its meters the switch sends every packet, and tells no one that they are gone.
        let meters = || host.ofctl("dump-meters br-int").matches("meter=").count();
        assert_eq!(meters(), 6);
        host.ofctl("del-meters br-int");
        eventually("the meters to be back", || {
            quiet.wire().send(&frame(quiet, ipv4(quiet), sender, Some((9, CLOSED))));
            meters() == 6
        });
        eventually("the repair to end", || scene.run("status").starts_with("ready"));
    }

    host.start("follower", &scene.command("drops --follow --json"));
    let start = Instant::now();
    flood(CLOSED);
    let allowance = 10 + 2 * (start.elapsed().as_secs() as usize + 1);
    flooded.wire().send(&frame(flooded, FORGED.octets(), quiet, Some((9, OPEN))));
    socket.send_to(b"", (quiet.ip(), CLOSED)).unwrap();

    let samples = |vm: &Vm, reason: &str| {
        let is_it = |line: &&str| line.contains(vm.id()) && line.contains(reason);
        host.log("follower").lines().filter(is_it).count()
    };
    eventually("the other drops", || samples(quiet, "no_rule") + samples(flooded, "spoofed") == 2);
    assert!((1..=allowance).contains(&samples(flooded, "no_rule")), "{}", host.log("follower"));
    // No one has asked for the counts, so it was the samples that had them read.
    let total = || scene.metric(r#"dropped_packets_total{reason="no_rule"}"#);
    eventually("the metric", || total() > ROUNDS * BURST);
    let row = scene.dropped(flooded, "ingress", "no_rule");
    assert_eq!((packets(&row), row["samples"].as_array().unwrap().len()), (ROUNDS * BURST, 5));

    // What happened to a port is still known once it has left.
    flooded.unplug();
    eventually("the port to go", || !scene.run("ports").contains(flooded.id()));
    assert_eq!(scene.dropped(flooded, "ingress", "no_rule"), row);
}

#[test]
fn a_rate_limit_is_a_reason_and_counts_need_no_samples() {
    let mut scene = Scene::new("openvswitch");
    scene.options = (scene.options.set("agent", "extensions", "qos"))
        .set("ovs", "qos_meter_bandwidth", true)
        .set("securitygroup", "sample_drops", false);
    scene.start();
    let (cloud, [a, b]) = (&scene.cloud, &scene.guests());
    eventually("the allowed port to work", || a.probe(b).port(OPEN).udp());
    a.wire().send(&frame(a, ipv4(a), b, Some((9, CLOSED))));
    let row = eventually("the drop", || scene.drops(&format!("{} --reason no_rule", b.id())).pop());
    assert_eq!((packets(&row), &row["samples"]), (1, &json!([])));

    let policy = id(&cloud.create("policy", json!({"name": "slow"}))).to_owned();
    let rule = json!({"bandwidth_limit_rule": {"max_kbps": 1, "max_burst_kbps": 1}});
    cloud.request("POST", &format!("qos/policies/{policy}/bandwidth_limit_rules"), Some(rule));
    cloud.update("port", a.id(), json!({"qos_policy_id": policy}));
    let (wire, allowed) = (a.wire(), frame(a, ipv4(a), b, Some((9, OPEN))));
    eventually("the limit's drops", || {
        (0..50).for_each(|_| wire.send(&allowed));
        packets(&scene.dropped(a, "egress", "limit")) > 0
    });
}
