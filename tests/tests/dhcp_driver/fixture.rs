//! A host with a switch, a driver and one network.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use dhcp_driver::{
    DhcpDriver, Dnsmasq, Error, ExtraOption, FixedIp, IpVersion, Ipv6Mode, Network, Outcome, Port,
    Server, Settings, Subnet,
};
use neutron_lab::{Guest, Node, Shell, Switch, eventually, inside_node};
use neutron_types::{MacAddr, NetworkId, PortId, SubnetId};
use ovs_lib::ovsdb::Client;
use tokio::runtime::{Builder, Runtime};

/// The address of the first server of [`network`].
pub(crate) const SERVER: &str = "10.0.0.2";

/// Names the part that a second copy of the running test is to play.
const DOUBLE_VARIABLE: &str = "DHCP_DRIVER_DOUBLE";

/// A driver on a runtime that keeps supervising while the test does other things.
pub(crate) struct Agent {
    pub(crate) driver: Dnsmasq,
    pub(crate) runtime: Runtime,
    switch: Client,
}

impl Agent {
    pub(crate) fn new(settings: &Settings) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let endpoint = format!("tcp:{}", Switch::DB_ADDRESS).parse().unwrap();
        let switch = runtime.block_on(async { Client::new(endpoint) });
        Self { driver: Dnsmasq::new(settings.clone(), switch.clone()).unwrap(), runtime, switch }
    }

    /// Waits until the driver has heard of all that others have done to the switch.
    pub(crate) fn catch_up(&self) {
        eventually("the switch's database", || self.runtime.block_on(self.switch.refresh()).ok());
    }

    pub(crate) fn enable(&self, network: &Network) -> Result<Outcome, Error> {
        self.runtime.block_on(self.driver.enable(network))
    }

    pub(crate) fn reload(&self, network: &Network) -> Result<Outcome, Error> {
        self.runtime.block_on(self.driver.reload_allocations(network))
    }

    pub(crate) fn disable(&self, network: &Network) -> Vec<u32> {
        let ids = self.runtime.block_on(self.driver.disable(network.id)).unwrap();
        ids.iter().map(|id| id.0).collect()
    }

    pub(crate) fn existing(&self) -> Vec<NetworkId> {
        Vec::from_iter(self.runtime.block_on(self.driver.existing_networks()).unwrap())
    }
}

pub(crate) struct Host {
    pub(crate) switch: Switch,
    pub(crate) settings: Settings,
    pub(crate) network: Network,
    pub(crate) agent: Agent,
}

/// Runs the test on a host whose network is not yet served.
#[track_caller]
pub(crate) fn on_host(adjust: impl Fn(&mut Settings, &Node), test: impl FnOnce(&mut Host)) {
    on_host_with_double(adjust, |_| unreachable!("this test starts no double"), test);
}

/// As [`on_host`]. The process that [`double`] starts runs `part` on the same host.
#[track_caller]
pub(crate) fn on_host_with_double(
    adjust: impl Fn(&mut Settings, &Node),
    part: impl FnOnce(Agent),
    test: impl FnOnce(&mut Host),
) {
    inside_node(|node| {
        let mut settings = Settings::new("here", node.dir().join("state"));
        settings.kill_scripts_path = None;
        settings.userspace_datapath = true;
        adjust(&mut settings, node);
        if std::env::var_os(DOUBLE_VARIABLE).is_some() {
            part(Agent::new(&settings));
            std::process::exit(0);
        }
        let switch = Switch::on(node);
        switch.add_bridge("br-int");
        test(&mut Host { switch, agent: Agent::new(&settings), settings, network: network(1) });
    });
}

/// A command that runs the current test again, behind `prefix`, as its double.
pub(crate) fn double(prefix: &str) -> Command {
    let mut command = Command::new("env");
    command.args(prefix.split_whitespace()).arg(std::env::current_exe().unwrap());
    command.args(std::env::args().skip(1)).env(DOUBLE_VARIABLE, "1");
    command
}

pub(crate) fn as_is(_: &mut Settings, _: &Node) {}

/// Has the driver look for what [`Host::kill_script`] installs.
pub(crate) fn with_kill_scripts(settings: &mut Settings, node: &Node) {
    settings.kill_scripts_path = Some(node.dir().join("scripts"));
}

/// Has the subnet 10.0.0.0/24, a server at .2 (port 2), and a guest at .5 (port 5).
pub(crate) fn network(number: u16) -> Network {
    let mut network = Network::new(NetworkId::from_u128(number.into()));
    network.mtu = 1400;
    let server = add_port(&mut network, 2, &[]);
    server.device_owner = "network:dhcp".into();
    let server = Server::new(server.id, None);
    network.servers.push(server);
    add_subnet(&mut network, "10.0.0.0/24", None).gateway_ip = "10.0.0.1".parse().ok();
    add_port(&mut network, 5, &["10.0.0.5"]);
    network
}

/// Adds a subnet, and gives the first port its address number 2.
pub(crate) fn add_subnet<'a>(
    network: &'a mut Network,
    cidr: &str,
    mode: Option<Ipv6Mode>,
) -> &'a mut Subnet {
    let id = SubnetId::from_u128(network.subnets.len() as u128 + 1);
    let mut subnet = Subnet::new(id, cidr.parse().unwrap());
    subnet.ipv6_address_mode = mode;
    let own = subnet.cidr.hosts().nth(if mode.is_some() { 2 } else { 1 }).unwrap();
    subnet.allocation_pools = vec![own..=subnet.cidr.broadcast()];
    network.ports[0].fixed_ips.push(FixedIp::new(id, own));
    network.subnets.push_mut(subnet)
}

pub(crate) fn mac(port: u8) -> MacAddr {
    neutron_lab::dhcp::mac(port).parse().unwrap()
}

/// Adds port `number`, or replaces it.
pub(crate) fn add_port<'a>(network: &'a mut Network, number: u8, ips: &[&str]) -> &'a mut Port {
    remove_port(network, number);
    let id = PortId::from_u128(u128::from(number) << 112 | network.id.as_u128() << 96);
    let mut port = Port::new(id, mac(number));
    for address in ips.iter().map(|text| text.parse().unwrap()) {
        let subnet = network.subnets.iter().find(|subnet| subnet.cidr.contains(&address));
        port.fixed_ips.push(FixedIp::new(subnet.unwrap().id, address));
    }
    network.ports.push_mut(port)
}

pub(crate) fn remove_port(network: &mut Network, number: u8) {
    network.ports.retain(|port| port.mac_address != mac(number));
}

pub(crate) fn option(name: &str, value: &str) -> ExtraOption {
    ExtraOption::new(name, value, IpVersion::V4)
}

/// The switch's name for the device of a port.
pub(crate) fn tap(port: PortId) -> String {
    format!("tap{}", port.prefix(11))
}

impl Host {
    /// Enables the network, and does the L2 agent's part by lifting the dead VLAN.
    #[track_caller]
    pub(crate) fn enable(&self) -> Outcome {
        self.agent.catch_up();
        let outcome = self.agent.enable(&self.network).unwrap();
        for server in &self.network.servers {
            self.switch.vsctl(&format!("clear Port {} tag vlan_mode trunks", tap(server.port)));
        }
        outcome
    }

    #[track_caller]
    pub(crate) fn reload(&self) -> Outcome {
        self.agent.catch_up();
        self.agent.reload(&self.network).unwrap()
    }

    /// Replaces the driver by one that knows nothing, and has the present settings.
    pub(crate) fn restart_agent(&mut self) {
        self.agent = Agent::new(&self.settings);
    }

    /// Boots a guest with the MAC of port `number`, and no address.
    pub(crate) fn guest(&self, number: u8) -> Guest {
        let guest = Guest::new(&self.switch, &format!("vm{number}"), &mac(number).to_string());
        guest.sh("ip link set eth0 down; echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad
                  ip link set eth0 up");
        self.switch.connect("br-int", &guest);
        guest
    }

    pub(crate) fn tap(&self) -> String {
        tap(self.network.servers[0].port)
    }

    pub(crate) fn namespace_name(&self) -> String {
        format!("qdhcp-{}", self.network.id)
    }

    #[track_caller]
    pub(crate) fn namespace(&self) -> Shell {
        self.switch.in_netns(&self.namespace_name())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.settings.dhcp_confs.join(self.network.id.to_string()).join(name)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// The live processes of a program, on this host.
    pub(crate) fn pids(&self, program: &str) -> Vec<u32> {
        let found = self.switch.sh(&format!("pgrep -x -r R,S,D,T {program} || true"));
        found.lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// The one process of a program, once those that put it in the background have left.
    #[track_caller]
    pub(crate) fn pid(&self, program: &str) -> u32 {
        let only = || <[u32; 1]>::try_from(self.pids(program)).ok();
        eventually(&format!("exactly one {program}"), only)[0]
    }

    /// Waits until a program has this many processes. Those that put it in the background linger.
    #[track_caller]
    pub(crate) fn wait_count(&self, program: &str, count: usize) {
        eventually(&format!("{count} of {program}"), || self.pids(program).len() == count);
    }

    pub(crate) fn kill_script(&self, program: &str, body: &str) {
        let path =
            self.switch.write(&format!("scripts/{program}-kill"), format!("#!/bin/sh\n{body}"));
        self.switch.sh(&format!("chmod +x {}", path.display()));
    }

    /// Kills the process, and waits until it has ended.
    pub(crate) fn kill(&self, program: &str, pid: u32) {
        self.switch.sh(&format!("kill -KILL {pid}"));
        eventually("the process to end", || !self.pids(program).contains(&pid));
    }

    #[track_caller]
    pub(crate) fn assert_nothing_left(&self) {
        let state = self.switch.dir().join("state");
        let left = self.switch.sh(&format!(
            "ls /run/netns /sys/class/net; ovs-vsctl list-ports br-int; find {} -type f",
            state.display()
        ));
        assert!(["qdhcp-", "tap", "ns-", "state/"].iter().all(|it| !left.contains(it)), "{left}");
        assert_eq!((self.pids("dnsmasq"), self.pids("haproxy")), (vec![], vec![]));
        assert_eq!(self.agent.existing(), []);
    }
}
