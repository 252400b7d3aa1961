//! Three RabbitMQ 4 nodes on the management network.

use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use crate::ini::Ini;
use crate::node::Node;
use crate::paths::cache;
use crate::wait::within;

const START_UP: Duration = Duration::from_secs(240);
const PORT: u16 = 5672;

/// A broker cluster, set up as kolla-ansible does it. Its nodes are numbered from 0.
pub struct Cluster {
    nodes: [Node; 3],
}

impl Cluster {
    /// The daemon name of RabbitMQ, on each node.
    pub const BROKER: &str = "rabbitmq";

    pub(super) fn start(controller: &Node) -> Self {
        let nodes = [0, 1, 2].map(|number| Node::new(&format!("mq{number}")));
        let each = |line: fn(usize) -> String| String::from_iter((0..3).map(line));
        let names = each(|n| format!("{} mq{n}\n", Self::address(n)));
        let members =
            each(|n| format!("cluster_formation.classic_config.nodes.{n} = rabbit@mq{n}\n"));
        let options = "loopback_users = none\ncluster_partition_handling = pause_minority\n\
             cluster_formation.peer_discovery_backend = classic_config\n";
        for (number, node) in nodes.iter().enumerate() {
            controller.cable(node.name(), "management", node, "management");
            node.write("rabbitmq.conf", format!("{options}{members}"));
            node.sh(&format!(
                "ip address add {}/16 dev management
                 printf '127.0.0.1 localhost\n{names}' > /run/lab/hosts
                 echo lab | install -m 400 /dev/stdin {}/.erlang.cookie",
                Self::address(number),
                node.dir().display(),
            ));
            node.start(Self::BROKER, &command(node, "rabbitmq-server"));
        }
        let cluster = Self { nodes };
        (0..3).for_each(|number| cluster.wait_node(number));
        cluster
    }

    /// The options with which kolla-ansible has every client use quorum queues and streams.
    pub fn kolla_queues() -> Ini {
        let group = "oslo_messaging_rabbit";
        let options = Ini::new().set(group, "use_queue_manager", true).set(
            group,
            "rabbit_qos_prefetch_count",
            1,
        );
        let switches = ["quorum_queue", "transient_quorum_queue", "stream_fanout"];
        switches
            .iter()
            .fold(options, |options, it| options.set(group, &format!("rabbit_{it}"), true))
    }

    /// A node's address.
    pub fn address(number: usize) -> Ipv4Addr {
        Ipv4Addr::new(198, 18, 255, 1 + number as u8)
    }

    /// A `transport_url` that lists these nodes.
    pub fn transport_url(numbers: &[usize]) -> String {
        let hosts = numbers.iter().map(|&n| format!("guest:guest@{}:{PORT}", Self::address(n)));
        format!("rabbit://{}/", Vec::from_iter(hosts).join(","))
    }

    /// A node, whose broker a test may stop or signal.
    pub fn node(&self, number: usize) -> &Node {
        &self.nodes[number]
    }

    /// Waits until a node takes clients.
    pub fn wait_node(&self, number: usize) {
        let node = self.node(number);
        within(START_UP, "RabbitMQ to listen", || {
            assert!(node.is_running(Self::BROKER), "RabbitMQ ended: {}", node.log(Self::BROKER));
            node.netns().enter(|| TcpStream::connect((Self::address(number), PORT)).is_ok())
        });
    }

    /// Drops all that passes between a node and the other two, and with `clients` all else too.
    pub fn isolate(&self, number: usize, clients: bool) {
        let peers = if clients { "198.18.0.0/16" } else { "198.18.255.0/24" };
        self.node(number).sh(&format!(
            "iptables -A INPUT -i management -s {peers} -j DROP
             iptables -A OUTPUT -o management -d {peers} -j DROP"
        ));
    }

    /// Ends that.
    pub fn rejoin(&self, number: usize) {
        self.node(number).sh("iptables -F");
    }

    pub(super) fn rabbitmqctl(&self, arguments: &str) -> String {
        self.node(0).sh(&format!("{} --quiet {arguments}", command(self.node(0), "rabbitmqctl")))
    }
}

fn command(node: &Node, program: &str) -> String {
    let bin = cache().join("rabbitmq-4/bin");
    assert!(bin.exists(), "no RabbitMQ 4 in {}: run scripts/setup-cluster", bin.display());
    format!(
        "env HOME={dir} PATH={bin}:$PATH LANG=C.UTF-8 RABBITMQ_CONF_ENV_FILE=/nonexistent \
         RABBITMQ_CONFIG_FILE={dir}/rabbitmq.conf RABBITMQ_LOGS=- RABBITMQ_LOG_BASE={dir} \
         RABBITMQ_ENABLED_PLUGINS_FILE={dir}/plugins RABBITMQ_MNESIA_BASE=/run/rabbitmq \
         ERL_FLAGS='+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none' {bin}/{program}",
        dir = node.dir().display(),
        bin = bin.display(),
    )
}
