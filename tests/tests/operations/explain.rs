//! `explain`, against real packets and against a reading of the rules that shares no code with it.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;

use fastrand::Rng;
use neutron_lab::{Agent, Cloud, Vm, eventually, id, poll};
use serde_json::{Value, json};

use crate::{Tool, firewall};

const PORTS: [u16; 3] = [1000, 1001, 1002];
const ROUNDS: usize = 3;
/// This guest's group is stateless, so it has no TCP without rules for the way back.
const STATELESS: usize = 2;

/// Three guests, each in a group of its own.
struct Scene {
    cloud: Cloud,
    groups: [String; 3],
    vms: [Vm; 3],
    rules: Vec<Value>,
}

#[derive(Debug, Clone, Copy)]
struct Packet {
    from: usize,
    to: usize,
    protocol: &'static str,
    port: u16,
}

impl Scene {
    fn add_rule(&mut self, rng: &mut Rng, owner: usize, direction: &str) {
        let mut rule = json!({
            "project_id": self.cloud.project_id(), "security_group_id": self.groups[owner],
            "direction": direction,
        });
        if let Some(protocol) = [Some("udp"), Some("udp"), Some("tcp"), None][rng.usize(..4)] {
            let first = rng.usize(..PORTS.len());
            rule["protocol"] = protocol.into();
            rule["port_range_min"] = PORTS[first].into();
            rule["port_range_max"] = PORTS[rng.usize(first..PORTS.len())].into();
        }
        let peer = (owner + rng.usize(1..3)) % 3;
        match rng.usize(..3) {
            0 => rule["remote_group_id"] = self.groups[peer].as_str().into(),
            1 => rule["remote_ip_prefix"] = format!("{}/32", self.vms[peer].ip()).into(),
            _ => {}
        }
        let body = json!({"security_group_rule": rule});
        match self.cloud.try_request("POST", "security-group-rules", Some(body)) {
            Ok(rule) => self.rules.push(rule),
            Err(error) => assert!(error.contains("SecurityGroupRuleExists"), "{error}"),
        }
    }

    fn remove_rule(&mut self, index: usize) {
        self.cloud.delete("security_group_rule", id(&self.rules.remove(index)));
    }

    /// The rules that let the packet through, or the stage that has none.
    fn expected(&self, packet: Packet) -> Result<BTreeSet<String>, &'static str> {
        let Packet { from, to, protocol, port } = packet;
        let mut deciding = BTreeSet::new();
        for (direction, owner, peer) in [("egress", from, to), ("ingress", to, from)] {
            let is_open_or = |field: &Value, wanted: &str| field.is_null() || field == wanted;
            let bound = |field: &Value| field.as_u64().map_or(port, |bound| bound as u16);
            let matches = |rule: &&Value| {
                rule["security_group_id"] == self.groups[owner]
                    && rule["direction"] == direction
                    && rule["ethertype"] == "IPv4"
                    && is_open_or(&rule["protocol"], protocol)
                    && (bound(&rule["port_range_min"])..=bound(&rule["port_range_max"]))
                        .contains(&port)
                    && is_open_or(&rule["remote_group_id"], &self.groups[peer])
                    && is_open_or(&rule["remote_ip_prefix"], &format!("{}/32", self.vms[peer].ip()))
            };
            let before = deciding.len();
            deciding.extend(self.rules.iter().filter(matches).map(|rule| id(rule).to_owned()));
            if deciding.len() == before {
                return Err(direction);
            }
        }
        Ok(deciding)
    }

    /// Waits for the agent to have heard of the latest rules, and to explain the packet by them.
    fn check_explanation(&self, tool: &Tool, packet: Packet, by_address: bool) {
        let Packet { from, to, protocol, port } = packet;
        let to = if by_address { self.vms[to].ip().to_string() } else { self.vms[to].id().into() };
        let from = &self.vms[from].id()[..13];
        let question = format!("explain --from {from} --to {to} --proto {protocol} --port {port}");
        let expected = match self.expected(packet) {
            Ok(rules) => json!(["allow", null, rules, rules]),
            Err(stage) => json!(["drop", stage, [], []]),
        };
        let summary = || {
            let answer = tool.json(&question);
            let (text, known) = (answer.to_string(), self.rules.iter().map(id));
            let named: BTreeSet<_> = known.filter(|rule| text.contains(rule)).collect();
            json!([answer["verdict"], answer["stage"], answer["rules"], named])
        };
        if poll(neutron_lab::PATIENCE, || summary() == expected).is_none() {
            assert_eq!(summary(), expected, "{}{:#?}", tool.text(&question), self.rules);
        }
    }

    fn gets_through(&self, Packet { from, to, protocol, port }: Packet) -> bool {
        let probe = self.vms[from].probe(&self.vms[to]).port(port);
        if protocol == "udp" { probe.udp() } else { probe.tcp().is_some() }
    }
}

/// Every packet, grouped by the socket that would receive it.
fn packets() -> Vec<Vec<Packet>> {
    let mut groups = Vec::new();
    for (to, protocol) in [(0, "udp"), (1, "udp"), (2, "udp"), (0, "tcp"), (1, "tcp")] {
        let senders = (0..3).filter(|&from| from != to && (protocol == "udp" || from != STATELESS));
        for port in PORTS {
            groups.push(senders.clone().map(|from| Packet { from, to, protocol, port }).collect());
        }
    }
    groups
}

fn agrees_with_packets(driver: &str, seed: u64) {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let tool = Tool::ready(&host, Agent::Ovs, &firewall(driver));
    let network = cloud.network("local", "10.0.0.0/24");
    let created = [0, 1, 2]
        .map(|n| cloud.create("security_group", json!({"name": "g", "stateful": n != STATELESS})));
    let groups = created.each_ref().map(|group| id(group).to_owned());
    let vms = groups.each_ref().map(|group| host.vm(&network, json!({"security_groups": [group]})));
    cloud.boot(&vms);
    let defaults = created.iter().flat_map(|it| it["security_group_rules"].as_array().unwrap());
    let rules = defaults.filter(|rule| rule["ethertype"] == "IPv4").cloned().collect();
    let mut scene = Scene { cloud: cloud.clone(), groups, vms, rules };
    // The first guest may now send only what a random rule allows.
    scene.remove_rule(0);

    let (mut rng, mut outcomes) = (Rng::with_seed(seed), BTreeMap::new());
    for round in 0..ROUNDS {
        for _ in 0..round {
            scene.remove_rule(rng.usize(2..scene.rules.len()));
        }
        for (owner, direction) in [(0, "egress"), (0, "ingress"), (1, "ingress"), (2, "ingress")] {
            scene.add_rule(&mut rng, owner, direction);
        }
        for packet in packets().concat() {
            scene.check_explanation(&tool, packet, rng.bool());
            outcomes.insert(scene.expected(packet).err(), packet);
        }
        thread::scope(|scope| {
            for packets in packets() {
                let scene = &scene;
                scope.spawn(move || {
                    for packet in packets {
                        let is_allowed = scene.expected(packet).is_ok();
                        eventually(&format!("{packet:?} to be allowed: {is_allowed}"), || {
                            scene.gets_through(packet) == is_allowed
                        });
                    }
                });
            }
        });
    }
    assert!(outcomes.keys().eq(&[None, Some("egress"), Some("ingress")]), "{outcomes:?}");
}

#[test]
fn it_agrees_with_the_openflow_firewall() {
    agrees_with_packets("openvswitch", 1);
}

#[test]
fn it_agrees_with_the_iptables_firewall() {
    agrees_with_packets("iptables_hybrid", 2);
}
