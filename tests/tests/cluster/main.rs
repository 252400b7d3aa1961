//! Both daemons on a cluster of three RabbitMQ 4 nodes, through each kind of fault.

use std::time::{Duration, Instant};

use neutron_lab::{Agent, Cloud, Cluster, Host, Ini, Network, Signal, Vm, eventually, id, within};
use serde_json::json;

/// The server's node. Faults strike the others, as its own failover is not under test.
const SERVERS: usize = 0;
const VICTIM: usize = 2;
/// With classic queues the server itself is stuck until the cluster gives a node up.
const RECOVERY: Duration = Duration::from_secs(300);

#[test]
fn with_kolla_ansibles_queues() {
    survive_every_fault(&Cluster::kolla_queues());
}

#[test]
fn with_classic_queues() {
    survive_every_fault(&Ini::new());
}

fn survive_every_fault(options: &Ini) {
    let scene = Scene::new(options);
    let cluster = scene.cloud.controller().cluster();
    let victim = cluster.node(VICTIM);

    scene.move_to(VICTIM);
    cluster.isolate(VICTIM, false);
    let start = Instant::now();
    eventually("both agents to leave the node", || scene.connections_to(VICTIM) == 0);
    println!("a partition: left the node after {:.0?}", start.elapsed());
    scene.follows_changes("a partition");
    cluster.rejoin(VICTIM);
    scene.follows_changes("a healed partition");

    scene.move_to(VICTIM);
    victim.sh("pkill -STOP beam.smp");
    scene.follows_changes("a frozen node");
    victim.sh("pkill -CONT beam.smp");

    scene.move_to(VICTIM);
    cluster.isolate(VICTIM, true);
    scene.follows_changes("a lost node");
    scene.wait_given_up(VICTIM);
    for agent in [Agent::Ovs, Agent::Dhcp] {
        scene.host.restart(agent.name(), Signal::SIGKILL);
    }
    let start = Instant::now();
    scene.host.wait_log(Agent::Ovs.name(), "the first sync is complete");
    println!("a start beside a lost node: in sync after {:.0?}", start.elapsed());
    scene.follows_changes("a start beside a lost node");
    cluster.rejoin(VICTIM);

    for number in [VICTIM, 1, SERVERS] {
        scene.move_to(number);
        let node = cluster.node(number);
        node.sh("pkill -TERM beam.smp");
        node.wait_exit(Cluster::BROKER);
        node.start_again(Cluster::BROKER);
        cluster.wait_node(number);
        scene.follows_changes("a restarted node");
    }
}

struct Scene {
    cloud: Cloud,
    host: Host,
    network: Network,
    group: String,
    client: Vm,
    server: Vm,
}

impl Scene {
    fn new(options: &Ini) -> Self {
        let pinned = Ini::new().set("DEFAULT", "transport_url", Cluster::transport_url(&[SERVERS]));
        let cloud = Cloud::clustered(options, &pinned);
        let [host] =
            cloud.ovs_hosts(&Ini::new().set("securitygroup", "firewall_driver", "openvswitch"));
        host.start_agent(Agent::Dhcp, &Ini::new());
        let network =
            cloud.network_with("vxlan", "10.0.0.0/24", json!({}), json!({"enable_dhcp": true}));
        host.serve_dhcp(&network);
        let group = id(&cloud.create("security_group", json!({"name": "server"}))).to_owned();
        let client = host.boot_vm(&network, json!({}));
        let server = host.boot_vm(&network, json!({"security_groups": [group]}));
        Self { cloud, host, network, group, client, server }
    }

    fn connections_to(&self, node: usize) -> usize {
        let sockets = format!("ss -Htn state established dst {}", Cluster::address(node));
        self.host.sh(&sockets).lines().count()
    }

    /// Has both agents use one node, though they still know all three.
    fn move_to(&self, node: usize) {
        self.cloud.controller().cluster().wait_node(node);
        let address = Cluster::address(node);
        self.host.sh(&format!(
            "iptables -I OUTPUT -p tcp --dport 5672 ! -d {address} -j REJECT --reject-with tcp-reset"
        ));
        within(RECOVERY, "both agents to move", || {
            (0..3).all(|other| self.connections_to(other) == if other == node { 2 } else { 0 })
        });
        self.follows_changes("a move");
        self.host.sh("iptables -D OUTPUT 1");
    }

    fn wait_given_up(&self, node: usize) {
        eventually("the cluster to give the node up", || {
            let nodes = self.cloud.controller().rabbitmqctl("eval 'nodes().'");
            !nodes.contains(&format!("rabbit@mq{node}"))
        });
    }

    /// A rule opens and closes, and a new port, which needs both agents, goes active and gets a lease.
    #[track_caller]
    fn follows_changes(&self, after: &str) {
        let start = Instant::now();
        let is_open = || self.client.probe(&self.server).port(7000).udp();
        let rule =
            json!({"security_group_id": self.group, "direction": "ingress", "protocol": "udp"});
        let rule = self.cloud.create("security_group_rule", rule);
        within(RECOVERY, &format!("a rule to open after {after}"), is_open);
        self.cloud.delete("security_group_rule", id(&rule));
        within(RECOVERY, &format!("a rule to close after {after}"), || !is_open());

        let vm = Vm::new(
            &self.host,
            eventually("a port to be bound", || {
                Some(self.host.port(&self.network, json!({})))
                    .filter(|it| it["binding:vif_type"] == "ovs")
            }),
        );
        vm.plug();
        within(RECOVERY, &format!("a port to go active after {after}"), || {
            self.cloud.status(vm.id()) == "ACTIVE"
        });
        assert_eq!(vm.lease()["ip"], vm.ip().to_string());
        println!("{after}: every change applied in {:.0?}", start.elapsed());
    }
}
