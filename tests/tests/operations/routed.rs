//! `explain`, against real packets, over random clouds with two hosts and upstream's routers.

use std::net::IpAddr;

use fastrand::Rng;
use neutron_lab::{Agent, Cloud, Host, Network, PATIENCE, Vm, eventually, id, poll};
use serde_json::{Value, json};

use crate::site::{
    self, CLOSED, OPEN, allow, attach, external_network, floating_ip, guest, router, schedule,
    start_l3_agent, udp,
};
use crate::{Tool, firewall, mentions};

const NETWORKS: usize = 4;
const GUESTS: usize = 6;
const RANDOM_PACKETS: usize = 14;
/// These guests, one behind each router, have a floating IP and let anyone in at the open port.
const SERVERS: [usize; 2] = [0, 2];

#[derive(Debug, Clone, Copy)]
struct Packet {
    from: usize,
    to: usize,
    port: u16,
    /// Whether it goes to the receiver's floating IP, if that has one.
    is_floated: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Legacy,
    Ha,
    Distributed,
}

/// Network `n` has `10.n.0.0/24`, and guest `n` is on network `n` or, past the last, on any.
struct Scene {
    guests: Vec<Vm>,
    floating: Vec<Option<IpAddr>>,
}

impl Scene {
    fn build(cloud: &Cloud, hosts: &[Host; 2], kind: Kind, rng: &mut Rng) -> Self {
        let networks: [Network; NETWORKS] = std::array::from_fn(|n| {
            cloud.network(["vxlan", "gre", "vlan"][rng.usize(..3)], &format!("10.{n}.0.0/24"))
        });
        let external = external_network(cloud, "192.0.2.0/24");
        let fields = json!({
            "ha": kind == Kind::Ha, "distributed": kind == Kind::Distributed,
            "external_gateway_info": {"network_id": external.id},
        });
        // The first router has two networks, and the last network is the second's or no one's.
        let owners = [Some(0), Some(0), Some(1), rng.bool().then_some(1)];
        let routers = [0, 1].map(|number| {
            let own = networks.iter().zip(owners).filter(|(_, owner)| *owner == Some(number));
            router(cloud, fields.clone(), &Vec::from_iter(own.map(|(network, _)| network)))
        });
        if kind != Kind::Distributed {
            // Extra routes join the first network to the third, across the second.
            let address = json!([{"ip_address": "10.1.0.254"}]);
            let port =
                cloud.create("port", json!({"network_id": networks[1].id, "fixed_ips": address}));
            attach(cloud, &routers[1], json!({"port_id": id(&port)}));
            for (router, (to, via)) in routers.iter().zip([(2, "10.1.0.254"), (0, "10.1.0.1")]) {
                let route = json!({"destination": format!("10.{to}.0.0/24"), "nexthop": via});
                cloud.update("router", router, json!({"routes": [route]}));
            }
        }

        let groups =
            [(); 3].map(|()| id(&cloud.create("security_group", json!({"name": "g"}))).to_owned());
        for group in &groups {
            let prefix = ["0.0.0.0/0", "10.0.0.0/15", "192.0.2.0/24"][rng.usize(..3)];
            allow(cloud, group, OPEN, json!({"remote_ip_prefix": prefix}));
            allow(cloud, group, CLOSED, json!({"remote_group_id": groups[rng.usize(..3)]}));
        }
        let public = site::group(cloud);
        let homes = (0..GUESTS).map(|n| if n < NETWORKS { n } else { rng.usize(..NETWORKS) });
        let homes: Vec<_> = homes.collect();
        let guests = homes.iter().enumerate().map(|(n, &home)| {
            guest(
                &hosts[n % 2],
                &networks[home],
                if SERVERS.contains(&n) { &public } else { &groups[rng.usize(..3)] },
            )
        });
        let guests: Vec<_> = guests.collect();
        cloud.boot(&guests);
        let floating = guests.iter().enumerate().map(|(n, vm)| {
            let has_one = SERVERS.contains(&n) || owners[homes[n]].is_some() && rng.bool();
            has_one.then(|| floating_ip(cloud, &external, vm))
        });
        let floating = floating.collect();

        for router in &routers {
            match kind {
                Kind::Ha => hosts.iter().for_each(|host| schedule(host, router)),
                Kind::Legacy | Kind::Distributed => schedule(&hosts[0], router),
            }
        }
        let unready = format!(
            "select id from ports where device_id in ('{}') and status != 'ACTIVE' union
             select id from floatingips where floating_network_id = '{}' and status != 'ACTIVE'",
            routers.join("', '"),
            external.id
        );
        eventually("the routers to be built", || cloud.sql(&unready).is_empty());
        for (vm, &home) in guests.iter().zip(&homes).filter(|(_, home)| owners[**home].is_some()) {
            eventually("a guest's gateway", || vm.pings([10, home as u8, 0, 1].into()));
        }
        Self { guests, floating }
    }

    /// Asks about a packet until `explain` and the real one agree. Returns the answer.
    fn check(
        &self,
        tool: &Tool,
        Packet { from, to, port, is_floated }: Packet,
        rng: &mut Rng,
    ) -> Value {
        let (sender, target) = (&self.guests[from], &self.guests[to]);
        let probe = sender.probe(target).port(port);
        let (probe, name) = match self.floating[to].filter(|_| is_floated) {
            Some(floating) => (probe.translated(floating), floating.to_string()),
            None => (probe, [target.id(), target.mac(), target.tap()][rng.usize(..3)].to_owned()),
        };
        let question = udp(sender.id(), name, port);
        // Only a VLAN with no router may have one that Neutron does not know.
        let agrees = |answer: &Value| match answer["verdict"].as_str() {
            Some("unknown") => mentions(&answer["unseen"], "not one of Neutron's") && !probe.udp(),
            verdict => probe.udp() == (verdict == Some("allow")),
        };
        let answer = poll(PATIENCE, || Some(tool.json(&question)).filter(agrees));
        let answer =
            answer.unwrap_or_else(|| panic!("arrives: {}\n{}", probe.udp(), tool.text(&question)));
        assert_eq!(answer["differences"], json!([]), "{answer:#}");
        println!("{question}: {} {}", answer["verdict"], answer["stage"]);
        answer
    }
}

fn agrees_with_packets(kind: Kind, driver: &str, seed: u64) {
    let (cloud, mut rng) = (Cloud::attach(), Rng::with_seed(seed));
    let hosts = [cloud.host(), cloud.host()];
    let modes: &[_] = match kind {
        Kind::Legacy => &["legacy"],
        Kind::Ha => &["legacy", "legacy"],
        Kind::Distributed => &["dvr_snat", "dvr"],
    };
    hosts.iter().zip(modes).for_each(|(host, mode)| start_l3_agent(host, mode));
    let options =
        firewall(driver).set("agent", "enable_distributed_routing", kind == Kind::Distributed);
    let tools = hosts.each_ref().map(|host| Tool::ready(host, Agent::Ovs, &options));
    let scene = Scene::build(&cloud, &hosts, kind, &mut rng);

    let state = format!(
        "select id, revision_number from standardattributes where id in (
             select standard_attr_id from ports where network_id in (
                 select id from networks where project_id = '{}')) order by id",
        cloud.project_id()
    );
    let before = cloud.sql(&state);
    // Whatever the seed, these are routed, turned round, and sent from one router to the other.
    for (from, to, is_floated) in [(1, 0, false), (1, 0, true), (1, 2, true), (2, 0, true)] {
        let packet = Packet { from, to, port: OPEN, is_floated };
        let (sender, target) = (&scene.guests[from], &scene.guests[to]);
        let address = scene.floating[to].filter(|_| is_floated).unwrap_or(target.ip());
        eventually(&format!("{packet:?}"), || sender.probe(target).translated(address).udp());
        assert_eq!(scene.check(&tools[to / 2], packet, &mut rng)["verdict"], "allow");
    }
    for _ in 0..RANDOM_PACKETS {
        let (from, port) = (rng.usize(..GUESTS), [OPEN, CLOSED][rng.usize(..2)]);
        let to = (from + rng.usize(1..GUESTS)) % GUESTS;
        let packet = Packet { from, to, port, is_floated: rng.bool() };
        scene.check(&tools[rng.usize(..2)], packet, &mut rng);
    }
    assert_eq!(cloud.sql(&state), before, "asking changed a port");
}

#[test]
#[ignore = "upstream's L3 agent is slow to build routers"]
fn it_agrees_with_legacy_routers() {
    agrees_with_packets(Kind::Legacy, "openvswitch", 1);
}

#[test]
#[ignore = "upstream's L3 agent is slow to build routers"]
fn it_agrees_with_ha_routers() {
    agrees_with_packets(Kind::Ha, "iptables_hybrid", 2);
}

#[test]
#[ignore = "upstream's L3 agent is slow to build routers"]
fn it_agrees_with_distributed_routers() {
    agrees_with_packets(Kind::Distributed, "openvswitch", 3);
}
