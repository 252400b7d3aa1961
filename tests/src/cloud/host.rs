//! A compute or network node.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Deref;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::api::merge;
use super::{Cloud, Controller, Network, Vm};
use crate::datapath::Datapath;
use crate::ini::Ini;
use crate::node::Node;
use crate::paths::{binary, venv};
use crate::proxy::Proxy;
use crate::switch::Switch;
use crate::wait::{eventually, settled};

/// A program that a [`Host`] can run. Ours and upstream's read the same files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agent {
    /// Our `ovs-agent`.
    Ovs,
    /// Our `dhcp-agent`.
    Dhcp,
    /// The last release's `ovs-agent`, which `scripts/setup-released` builds.
    ReleasedOvs,
    /// The last release's `dhcp-agent`.
    ReleasedDhcp,
    /// Upstream's OVS agent.
    UpstreamOvs,
    /// Upstream's DHCP agent.
    UpstreamDhcp,
    /// Upstream's L3 agent.
    UpstreamL3,
}

impl Agent {
    /// Its daemon name on a [`Node`]. Ours and upstream's share one, as they never run together.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ovs | Self::ReleasedOvs | Self::UpstreamOvs => "ovs-agent",
            Self::Dhcp | Self::ReleasedDhcp | Self::UpstreamDhcp => "dhcp-agent",
            Self::UpstreamL3 => "l3-agent",
        }
    }

    /// The `binary` under which it registers.
    fn registers_as(self) -> &'static str {
        match self {
            Self::Ovs | Self::ReleasedOvs | Self::UpstreamOvs => "neutron-openvswitch-agent",
            Self::Dhcp | Self::ReleasedDhcp | Self::UpstreamDhcp => "neutron-dhcp-agent",
            Self::UpstreamL3 => "neutron-l3-agent",
        }
    }

    fn program(self) -> PathBuf {
        match self {
            Self::Ovs | Self::Dhcp => binary(self.name()),
            Self::ReleasedOvs | Self::ReleasedDhcp => {
                venv().with_file_name("released").join(self.name())
            }
            _ => venv().join("bin").join(self.registers_as()),
        }
    }
}

/// A node with a switch, a management link, and three bridges: `br-underlay`, which holds the
/// tunnel addresses, and `br-phys1` and `br-phys2`, whose uplinks are `phys1` and `phys2`.
///
/// It dereferences to its [`Switch`], and so to its [`Node`].
pub struct Host {
    switch: Switch,
    number: u16,
    cloud: Cloud,
}

impl Host {
    pub(super) fn boot(cloud: &Cloud, number: u16) -> Self {
        let node = Node::new(&format!("host{number}"));
        let controller = cloud.controller();
        controller.cable(&format!("host{number}"), "management", &node, "management");
        for link in ["underlay", "phys1", "phys2"] {
            cloud.fabric().cable(&format!("{link}-{number}"), link, &node, link);
        }
        let host = Self { switch: Switch::on(&node), number, cloud: cloud.clone() };
        let [high, low] = (number + 1).to_be_bytes();
        let datapath = Datapath::current();
        // The bridge has a MAC of its own so that the kernel ignores what the uplink receives.
        host.sh(&format!(
            "ip address add 198.18.{high}.{low}/16 dev management
             ovs-vsctl $(for link in underlay phys1 phys2; do
                 echo -- add-br br-$link -- set Bridge br-$link datapath_type={datapath} \
                      -- add-port br-$link $link
             done) -- set Bridge br-underlay other_config:hwaddr=02:00:02:00:{high:02x}:{low:02x}
             echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore
             ip address add {}/16 dev br-underlay
             ip address add {}/64 dev br-underlay nodad
             ip link set br-underlay up
             mkdir {}",
            host.local_ip(),
            host.local_ip6(),
            host.state_path().display(),
        ));
        host
    }

    /// The cloud that it belongs to.
    pub fn cloud(&self) -> &Cloud {
        &self.cloud
    }

    /// Its IPv4 tunnel address. The upper half of that /16 is free for tests.
    pub fn local_ip(&self) -> IpAddr {
        let [high, low] = self.number.to_be_bytes();
        Ipv4Addr::new(198, 19, high, low).into()
    }

    /// Its IPv6 tunnel address.
    pub fn local_ip6(&self) -> IpAddr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, self.number).into()
    }

    /// The agents' `state_path`.
    pub fn state_path(&self) -> PathBuf {
        self.dir().join("state")
    }

    /// Our OVS agent's state file, as seen from outside.
    pub fn state_file(&self) -> PathBuf {
        self.path(&self.state_path().join("ovs-agent.state").to_string_lossy())
    }

    /// Waits until the switch has the seal of that file and keeps it, and returns the file.
    #[track_caller]
    pub fn wait_saved(&self) -> String {
        let read =
            || self.vsctl("--if-exists get Controller br-int external_ids:neutron-saved-state");
        eventually("the state to be saved and sealed", || {
            let seal = settled(Duration::from_millis(500), read);
            let file = fs::read_to_string(self.state_file()).ok()?;
            (file.lines().next()?.rsplit(' ').next() == Some(seal.trim_matches('"')))
                .then_some(file)
        })
    }

    /// Makes it seem to have rebooted, to the programs that start from now on.
    pub fn change_boot_id(&self) {
        let file = self.write("boot-id", format!("{}\n", uuid::Uuid::new_v4()));
        self.sh(&format!("mount --bind {} /proc/sys/kernel/random/boot_id", file.display()));
    }

    /// Whether a subcommand of our agent succeeds with the files that it last had, and what it prints.
    pub fn subcommand(&self, agent: Agent, arguments: &str) -> (bool, String) {
        let own = self.dir().join(format!("{}.ini", agent.name()));
        let files = [self.cloud.controller().common_config(), own];
        let flags = files.map(|file| format!("--config-file {}", file.display())).join(" ");
        let output = self.output(&format!("{} {flags} {arguments}", agent.program().display()));
        (output.status.success(), String::from_utf8_lossy(&output.stdout).into())
    }

    /// Writes an agent's configuration, and returns the flags that name its files.
    ///
    /// An OVS agent has every tunnel type, both physical networks, l2population with the ARP
    /// responder, and the `noop` firewall, unless `options` says otherwise.
    pub fn configure(&self, agent: Agent, options: &Ini) -> String {
        let mut base = Ini::new()
            .set("DEFAULT", "state_path", self.state_path().display())
            .set("DEFAULT", "interface_driver", "openvswitch")
            .set("agent", "root_helper", "env")
            .set("ovs", "datapath_type", Datapath::current());
        if matches!(agent, Agent::Ovs | Agent::ReleasedOvs | Agent::UpstreamOvs) {
            let mappings = [1, 2].map(|n| format!("{}:br-phys{n}", self.cloud.physnet(n)));
            base = base
                .set("agent", "tunnel_types", "vxlan,gre,geneve")
                .set("agent", "l2_population", true)
                .set("agent", "arp_responder", true)
                .set("ovs", "local_ip", self.local_ip())
                .set("ovs", "bridge_mappings", mappings.join(","))
                .set("securitygroup", "firewall_driver", "noop");
        }
        // An agent that is starting must not find the file half written.
        let draft = self.write(&format!("{}.draft", agent.name()), base.with(options).to_string());
        let own = draft.with_extension("ini");
        std::fs::rename(draft, &own).expect("putting the configuration in place");
        let common = self.cloud.controller().common_config();
        format!("--config-file {} --config-file {}", common.display(), own.display())
    }

    /// Starts an agent, with `options` over those of [`Host::configure`].
    #[track_caller]
    pub fn start_agent(&self, agent: Agent, options: &Ini) {
        let flags = self.configure(agent, options);
        // Upstream's agents look for their privsep helper on the path.
        let path = format!("PATH={}/bin:$PATH", venv().display());
        self.start(agent.name(), &format!("env {path} {} {flags}", agent.program().display()));
    }

    /// Starts our OVS agent behind a proxy to the broker, and waits until it has registered.
    #[track_caller]
    pub fn start_proxied(&self, options: &Ini) -> Proxy {
        let proxy = self.broker_proxy();
        self.start_agent(Agent::Ovs, &options.clone().through(&proxy));
        self.wait_registered(Agent::Ovs);
        proxy
    }

    /// Stops whichever agent of this kind runs, and starts `agent` in its place.
    #[track_caller]
    pub fn replace_agent(&self, signal: Signal, agent: Agent, options: &Ini) {
        self.stop(agent.name(), signal);
        self.start_agent(agent, options);
    }

    /// Columns of the agent's row in the server's `agents` table, once it has one.
    pub fn agent_row(&self, agent: Agent, columns: &str) -> Option<String> {
        let (host, binary) = (self.name(), agent.registers_as());
        let query =
            format!("select {columns} from agents where host='{host}' and `binary`='{binary}'");
        Some(self.cloud.sql(&query)).filter(|row| !row.is_empty())
    }

    /// Waits until the server knows the agent, and returns its id.
    #[track_caller]
    pub fn wait_registered(&self, agent: Agent) -> String {
        let name = agent.name();
        eventually(&format!("{name} to register on {}", self.name()), || {
            assert!(self.is_running(name), "{name} ended: {}", self.log(name));
            self.agent_row(agent, "id")
        })
    }

    /// Schedules a network to this host's DHCP agent. The server schedules nothing by itself.
    #[track_caller]
    pub fn serve_dhcp(&self, network: &Network) {
        self.wait_registered(Agent::Dhcp);
        self.schedule(network);
    }

    /// The same, for a DHCP agent that the lab did not start.
    #[track_caller]
    pub fn schedule(&self, network: &Network) {
        let agent = eventually("a DHCP agent", || self.agent_row(Agent::Dhcp, "id"));
        let path = format!("agents/{agent}/dhcp-networks");
        self.cloud.request("POST", &path, Some(json!({"network_id": network.id})));
    }

    /// Creates a compute port that is bound to this host.
    #[track_caller]
    pub fn port(&self, network: &Network, fields: Value) -> Value {
        let base = json!({
            "network_id": network.id, "device_owner": "compute:nova", "device_id": "vm",
            "binding:host_id": self.name(),
        });
        self.cloud.create("port", merge(base, fields))
    }

    /// Creates a port and a guest that has its addresses, not yet plugged.
    #[track_caller]
    pub fn vm(&self, network: &Network, fields: Value) -> Vm {
        let vm = Vm::new(self, self.port(network, fields));
        vm.configure_addresses();
        vm
    }

    /// A guest, not yet plugged, whose port Neutron has never heard of.
    pub fn stranger(&self) -> Vm {
        Vm::new(self, json!({"id": uuid::Uuid::new_v4(), "mac_address": "02:00:00:00:00:01"}))
    }

    /// Creates and plugs a guest, and waits until its port is ACTIVE.
    #[track_caller]
    pub fn boot_vm(&self, network: &Network, fields: Value) -> Vm {
        let vm = self.vm(network, fields);
        self.cloud.boot([&vm]);
        vm
    }

    /// A proxy to the broker for this host's agents: give them its `transport_url`.
    pub fn broker_proxy(&self) -> Proxy {
        Proxy::start(self.netns(), self.cloud.controller().netns(), Controller::BROKER_ADDRESS)
    }

    /// Makes the management link drop everything, with no sign at either end.
    pub fn cut_management(&self) {
        self.cloud.controller().sh(&format!("ip link set {} nomaster", self.name()));
    }

    /// Mends the management link.
    pub fn restore_management(&self) {
        self.cloud.controller().sh(&format!("ip link set {} master management", self.name()));
    }
}

impl Deref for Host {
    type Target = Switch;

    fn deref(&self) -> &Switch {
        &self.switch
    }
}
