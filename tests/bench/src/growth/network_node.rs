//! Our DHCP agent on a host, with its networks.

use std::iter;
use std::time::{Duration, Instant};

use neutron_lab::{Agent, Guest, Host, Ini, Signal};

use super::model::{ELSEWHERE, Port, fresh};
use super::server::Server;
use crate::client::Question;
use crate::timing::when;
use crate::usage;

pub(super) const AGENT: &str = "dhcp-agent";
const PORTS_PER_NETWORK: usize = 4;

pub(super) struct NetworkNode<'a> {
    host: &'a Host,
    server: &'a Server,
    pub(super) networks: Vec<u32>,
    /// The instances' ports that the networks begin with, network by network.
    ports: Vec<Port>,
}

impl<'a> NetworkNode<'a> {
    /// Schedules new networks to `host`, whose agent is yet to start.
    pub(super) fn new(server: &'a Server, host: &'a Host, networks: usize) -> Self {
        let networks = Vec::from_iter(iter::repeat_with(fresh).take(networks));
        let each = networks.iter().flat_map(|&network| [network; PORTS_PER_NETWORK]);
        let ports = Vec::from_iter(each.map(|network| Port::new(network, ELSEWHERE)));
        let mut world = server.world();
        world.scheduled.insert(host.name().to_owned(), networks.clone());
        world.insert(ports.iter().cloned());
        Self { host, server, networks, ports }
    }

    /// Starts the agent for the first time, and says when every port was reported ready.
    pub(super) fn start(&self) -> Instant {
        self.host.start_agent(Agent::Dhcp, &Ini::new());
        self.wait_in_sync().max(self.server.wait_reported(&self.ports))
    }

    /// Waits until the agent says that it serves every network.
    pub(super) fn wait_in_sync(&self) -> Instant {
        let done = when("the DHCP agent's sync", Duration::from_millis(5), || {
            assert!(self.host.is_running(AGENT), "{AGENT} ended: {}", self.host.log(AGENT));
            self.host.log(AGENT).contains("in sync:")
        });
        let line = self.host.wait_log(AGENT, "in sync:");
        let wanted = format!("{} networks on this host, 0 failing", self.networks.len());
        assert!(line.ends_with(&wanted), "{line}");
        done
    }

    pub(super) fn settle(&self) {
        usage::wait_quiet(Duration::from_millis(200), &[(self.host, AGENT)]);
    }

    /// Kills the agent and every dnsmasq, as the end of their container does.
    pub(super) fn kill_container(&self) {
        self.host.stop(AGENT, Signal::SIGKILL);
        self.host.sh(&format!("kill -KILL $(cat {}/dhcp/*/pid)", self.host.state_path().display()));
    }

    /// Does an L2 agent's part: gives each network a VLAN, and plugs a guest that has them all.
    pub(super) fn trunk(&self) -> Guest {
        let servers = self.server.world().dhcp_ports();
        let tag = |&network: &u32| {
            let (device, vlan) = (servers[&network].device(), self.vlan(network));
            format!("-- set Port {device} tag={vlan} vlan_mode=access trunks=[] ")
        };
        self.host.vsctl(&String::from_iter(self.networks.iter().map(tag)));
        let guest = Guest::new(self.host, "trunk", "02:00:00:00:00:01");
        self.host.connect("br-int", &guest);
        guest
    }

    pub(super) fn vlan(&self, network: u32) -> u16 {
        1 + self.networks.binary_search(&network).expect("one of the networks") as u16
    }

    /// A DHCP and a DNS question from a known client, on every `step`th network.
    pub(super) fn questions(&self, step: usize) -> Vec<Question> {
        let servers = self.server.world().dhcp_ports();
        let ask = |port: &Port| {
            let vlan = self.vlan(port.network);
            let (guest, server) = ((&*port.mac(), port.ip()), &servers[&port.network]);
            let name = format!("{}.cloud.test.", port.hostname());
            let query = Question::resolve(guest, (&server.mac(), server.ip()), &name, port.ip());
            // No guest is there to answer the server's ARP.
            [Question::discover(guest), query.after_arp(guest, server.ip())]
                .map(|it| it.on_vlan(vlan))
        };
        self.ports.iter().step_by(step * PORTS_PER_NETWORK).flat_map(ask).collect()
    }
}
