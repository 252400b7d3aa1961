//! A compute node with our OVS agent and the `openvswitch` firewall.
//!
//! Only the ports that carry measured traffic have guests. The others are `dummy` interfaces, which
//! the agent wires like any VIF, but which cost the userspace switch no device to poll.

use std::ops::Deref;
use std::time::{Duration, Instant};
use std::{iter, thread};

use neutron_lab::{Agent, Guest, Host, Ini, Signal, Stream, Switch, Vm, quote};
use serde_json::json;

use super::Rig;
use super::model::{PREFIX_LENGTH, PROBE_PORTS, Port, Rule, fresh};
use super::server::Server;
use crate::figure::median;
use crate::timing::{first_datagram, timed};
use crate::usage;

pub(super) const AGENT: &str = "ovs-agent";
/// What a plug may take beyond `ovs-vsctl add-port`'s own time, in seconds.
pub(super) const PLUG_MARGIN: f64 = 0.05;
pub(super) const PROBE_INTERVAL: Duration = Duration::from_millis(1);
const PORTS_PER_NETWORK: usize = 20;
const SAMPLES: usize = 5;

/// It dereferences to its [`Host`].
pub(super) struct Compute<'a> {
    host: Host,
    server: &'a Server,
}

/// A wired guest that hears probes from anyone on its network.
pub(super) struct Witness {
    pub(super) network: u32,
    pub(super) vm: Vm,
}

impl<'a> Compute<'a> {
    pub(super) fn boot(rig: &'a Rig, options: &Ini) -> Self {
        let this = Self { host: rig.cloud.host(), server: &rig.server };
        this.enable_dummy_ports();
        let firewall = Ini::new().set("securitygroup", "firewall_driver", "openvswitch");
        this.start_agent(Agent::Ovs, &firewall.with(options));
        rig.server.when("the agent to register", |world| {
            world.calls("tunnel_sync").iter().any(|args| args["host"] == this.name())
        });
        this.settle();
        this
    }

    /// Waits until the agent has nothing left to do.
    pub(super) fn settle(&self) {
        usage::wait_quiet(Duration::from_millis(200), &[(&self.host, AGENT)]);
    }

    /// Waits for the switch too, which reconfigures itself whenever a device comes or changes.
    pub(super) fn settle_switch(&self) {
        let names = [AGENT, Switch::VSWITCHD, Switch::OVSDB].into_iter();
        let running = names.filter(|name| self.is_running(name));
        let daemons = Vec::from_iter(running.map(|name| (&**self.host, name)));
        usage::wait_quiet(Duration::from_millis(200), &daemons);
    }

    /// Ports for this host, 20 to a network. Each network has a group with [`Rule::usual`].
    pub(super) fn tenants_ports(&self, count: usize) -> Vec<Port> {
        let networks = iter::repeat_with(fresh).flat_map(|it| [it; PORTS_PER_NETWORK]);
        networks.take(count).map(|network| self.new_port(network)).collect()
    }

    pub(super) fn new_port(&self, network: u32) -> Port {
        Port::new(network, self.name())
    }

    /// Pushes the ports' bindings, and lets the agent take them in.
    pub(super) fn bind(&self, ports: &[Port]) {
        // All exist before the first is pushed, since that leads to a pull of its fellow members.
        self.server.world().insert(ports.iter().cloned());
        ports.iter().for_each(|port| self.server.create(port));
        self.server.flush();
        self.settle();
    }

    /// Plugs dummy interfaces in one transaction, and waits until the switch has them.
    pub(super) fn plug_dummies(&self, ports: &[Port]) {
        let plug = |port: &Port| {
            let (name, id, mac) = (port.device(), port.id(), port.mac());
            format!(
                "-- add-port br-int {name} -- set Interface {name} type=dummy \
                 external_ids:iface-id={id} external_ids:attached-mac={mac}\n"
            )
        };
        // It is too long to be one argument of a shell.
        let commands = self.write("plugs", String::from_iter(ports.iter().map(plug)));
        self.vsctl(&format!("$(cat {})", quote(&commands.to_string_lossy())));
    }

    /// Binds and plugs dummy interfaces, and waits until they are up.
    pub(super) fn populate(&self, ports: &[Port]) {
        self.bind(ports);
        self.plug_dummies(ports);
        self.server.wait_reported(ports);
        self.settle();
    }

    /// The guest of a port, not yet plugged.
    pub(super) fn guest(&self, port: &Port) -> Vm {
        let vm = Vm::new(self, json!({"id": port.id(), "mac_address": port.mac()}));
        vm.add_address(&format!("{}/{PREFIX_LENGTH}", port.ip()));
        vm
    }

    /// The guest of a port, once that is bound.
    pub(super) fn bound_guest(&self, port: &Port) -> Vm {
        self.server.create(port);
        self.guest(port)
    }

    /// The guest of a port, once that is up.
    pub(super) fn wired_guest(&self, port: &Port) -> Vm {
        let vm = self.bound_guest(port);
        vm.plug();
        self.server.wait_reported(std::slice::from_ref(port));
        vm
    }

    pub(super) fn witness(&self, network: u32) -> Witness {
        let group = fresh();
        self.server.world().rules.insert(group, vec![Rule::ingress("udp", PROBE_PORTS, None)]);
        Witness { network, vm: self.wired_guest(&self.new_port(network).in_group(group)) }
    }

    /// The times of several plugs beside the witness, each on a quiet host.
    pub(super) fn time_plugs(&self, witness: &Witness) -> Vec<Duration> {
        let sample = || {
            let vm = self.bound_guest(&self.new_port(witness.network));
            self.settle_switch();
            witness.time_plug(&vm)
        };
        iter::repeat_with(sample).take(SAMPLES).collect()
    }

    /// A guest that is no VIF, for [`Self::add_port_time`].
    pub(super) fn bystander(&self) -> Guest {
        Guest::new(self, &format!("other{}", fresh()), "02:00:00:00:00:01")
    }

    /// What `ovs-vsctl add-port` takes by itself, for a port that the agent ignores.
    pub(super) fn add_port_time(&self, bystander: &Guest) -> Duration {
        timed(|| self.connect("br-int", bystander))
    }

    /// The medians, on a quiet host, of that, and of a plug that needs no agent. For the second, the
    /// agent is frozen, and a guest is plugged again with the port number that its flows name.
    pub(super) fn plug_floors(&self, witness: &Witness) -> [Duration; 2] {
        let add = || {
            let bystander = self.bystander();
            self.settle_switch();
            self.add_port_time(&bystander)
        };
        let added = Vec::from_iter(iter::repeat_with(add).take(SAMPLES));
        let vm = self.wired_guest(&self.new_port(witness.network));
        let (name, number) = (vm.ovs_port(), self.ofport(vm.ovs_port()).expect("a port number"));
        let plug = vm.plug_commands("br-int");
        let replug = || {
            vm.unplug();
            self.settle_switch();
            let (stream, start) = (witness.listen_for(&vm), Instant::now());
            self.vsctl(&format!("{plug} -- set Interface {name} ofport_request={number}"));
            first_datagram(&stream, start)
        };
        self.signal(AGENT, Signal::SIGSTOP);
        let prepared = Vec::from_iter(iter::repeat_with(replug).take(SAMPLES));
        self.signal(AGENT, Signal::SIGCONT);
        self.settle();
        [median(&added), median(&prepared)]
    }

    /// The time so far of the switch's main thread, which applies the database and takes flows.
    pub(super) fn switch_time(&self) -> Duration {
        usage::main_thread_cpu(self, Switch::VSWITCHD)
    }

    pub(super) fn flow_count(&self) -> u64 {
        let reply = self.ofctl("dump-aggregate br-int");
        reply.rsplit_once("flow_count=").and_then(|(_, n)| n.parse().ok()).expect("a flow count")
    }
}

impl Witness {
    /// Starts `vm` sending to the witness.
    pub(super) fn listen_for(&self, vm: &Vm) -> Stream {
        vm.probe(&self.vm).port(PROBE_PORTS[0]).stream_every(PROBE_INTERVAL)
    }

    /// The time from running `ovs-vsctl add-port` to hearing the guest.
    pub(super) fn time_plug(&self, vm: &Vm) -> Duration {
        let stream = self.listen_for(vm);
        let start = Instant::now();
        vm.plug();
        first_datagram(&stream, start)
    }
}

impl Deref for Compute<'_> {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Compute<'_> {
    /// A killed agent would leave queues, for the broker to fill while the next is measured.
    fn drop(&mut self) {
        if !thread::panicking() {
            self.stop(AGENT, Signal::SIGTERM);
        }
    }
}
