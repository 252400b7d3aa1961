//! One test's share of a Neutron cloud.

mod addresses;
mod api;
mod cluster;
mod controller;
mod host;
mod nova;
mod relay;
mod remote;
mod slot;
mod vm;

use std::env;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

pub use api::{Network, id};
pub use cluster::Cluster;
pub use controller::Controller;
pub use host::{Agent, Host};
pub use nova::{Instance, Nova};
pub(crate) use relay::Relay;
pub use vm::Vm;

use crate::guest::Guest;
use crate::ini::Ini;
use crate::machine::is_emulated;
use crate::node::Node;
use crate::proxy::Proxy;
use crate::wait::eventually;
use addresses::Addresses;
use relay::{Request, Wanted};
use slot::{PHYSNETS, Slot};

/// A project, two physical networks and an underlay of a test's own, on a controller that other
/// tests may be using. Clones are the same cloud.
#[derive(Clone)]
pub struct Cloud(Arc<Inner>);

struct Inner {
    project_id: String,
    /// `None` in the emulated machine, for which the relay holds the slot.
    slot: Option<Slot>,
    physnets: [String; PHYSNETS],
    fabric: OnceLock<Node>,
    addresses: Mutex<Addresses>,
    controller: Controller,
}

impl Cloud {
    /// Joins the shared controller, or starts one if `lab run` or `lab up` has not.
    pub fn attach() -> Self {
        if is_emulated() {
            return Self::on(Controller::stand_in(Wanted::Shared));
        }
        match env::var_os(Controller::VARIABLE) {
            Some(dir) => Self::on(Controller::attach(Path::new(&dir))),
            None => Self::private(&Ini::new(), &Ini::new()),
        }
    }

    /// Starts a controller for this test alone, which it may configure and break. That takes
    /// some 20 s of CPU: a [`Proxy`] can show most faults on the shared one.
    pub fn private(common: &Ini, server: &Ini) -> Self {
        Self::on(match is_emulated() {
            true => Controller::stand_in(Wanted::Private {
                common: common.clone(),
                server: server.clone(),
            }),
            false => Controller::start(common, server),
        })
    }

    /// As [`Cloud::private`], for a server that needs more daemons on its node. `prepare` starts them.
    pub fn private_after(server: &Ini, prepare: impl FnOnce(&Node)) -> Self {
        Self::on(Controller::start_after(server, prepare))
    }

    /// As [`Cloud::private`], on a [`Cluster`] of three brokers.
    pub fn clustered(common: &Ini, server: &Ini) -> Self {
        Self::on(Controller::start_clustered(common, server))
    }

    /// Starts a controller that has only the broker, for a caller that plays the server itself.
    /// Nothing that needs the API or the database works in it.
    pub fn without_server() -> Self {
        let controller = Controller::boot(&Ini::new());
        controller.wait_broker();
        Self::on(controller)
    }

    fn on(controller: Controller) -> Self {
        let project_id = uuid::Uuid::new_v4().simple().to_string();
        let (slot, physnets) = match controller.remote() {
            Some(remote) => (None, remote.physnets()),
            None => {
                let slot = Slot::claim(&controller);
                let physnets = slot.physnets();
                (Some(slot), physnets)
            }
        };
        let (fabric, addresses) = (OnceLock::new(), Mutex::new(Addresses::new()));
        Self(Arc::new(Inner { project_id, slot, physnets, fabric, addresses, controller }))
    }

    /// The controller. Its network namespace reaches the broker.
    pub fn controller(&self) -> &Controller {
        &self.0.controller
    }

    /// The project that owns what this test creates.
    pub fn project_id(&self) -> &str {
        &self.0.project_id
    }

    /// The name of this test's physical network 1 or 2.
    pub fn physnet(&self, number: usize) -> String {
        assert!((1..=PHYSNETS).contains(&number), "there is no physical network {number}");
        self.0.physnets[number - 1].clone()
    }

    /// The broker's URL, on the controller and on hosts.
    pub fn transport_url(&self) -> String {
        transport_url(Controller::BROKER_ADDRESS)
    }

    /// A proxy to the broker, for clients in the controller's network namespace.
    pub fn broker_proxy(&self) -> Proxy {
        let netns = self.controller().netns();
        Proxy::start(netns, netns, Controller::BROKER_ADDRESS)
    }

    /// A new host name, whose agents and endpoints are removed when the test ends.
    pub fn host_name(&self) -> String {
        format!("host{}", self.new_host())
    }

    fn new_host(&self) -> u16 {
        match &self.0.slot {
            Some(slot) => slot.new_host(self.controller()),
            None => self.controller().remote().expect("a slot or a relay").ask(&Request::NewHost),
        }
    }

    /// Boots a host, with a switch and no agent.
    pub fn host(&self) -> Host {
        Host::boot(self, self.new_host())
    }

    /// Boots hosts that run our OVS agent, and waits until the server can bind ports to them.
    #[track_caller]
    pub fn ovs_hosts<const N: usize>(&self, options: &Ini) -> [Host; N] {
        let hosts = [(); N].map(|()| self.host());
        for host in &hosts {
            host.start_agent(Agent::Ovs, options);
        }
        for host in &hosts {
            host.wait_registered(Agent::Ovs);
        }
        hosts
    }

    /// The node that stands for the cabling, with the Linux bridges `underlay`, `phys1` and
    /// `phys2`.
    pub fn fabric(&self) -> &Node {
        self.0.fabric.get_or_init(|| {
            let fabric = Node::new("fabric");
            fabric.sh(&format!(
                "echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6
                 for bridge in underlay phys{{1..{PHYSNETS}}}; do
                     ip link add $bridge up type bridge mcast_snooping 0
                 done"
            ));
            fabric
        })
    }

    /// A machine outside Neutron, cabled to physical network 1 or 2.
    pub fn outsider(&self, physnet: usize) -> Guest {
        let [a, b, c, ..] = fastrand::u32(..).to_be_bytes();
        let (tap, mac) =
            (format!("out{a:02x}{b:02x}{c:02x}"), format!("02:00:01:{a:02x}:{b:02x}:{c:02x}"));
        let guest = Guest::new(self.fabric(), &tap, &mac);
        self.fabric().sh(&format!("ip link set {tap} master phys{physnet}"));
        guest
    }

    /// Runs SQL on Neutron's database, which costs the server nothing.
    #[track_caller]
    pub fn sql(&self, statements: &str) -> String {
        self.controller().sql(statements)
    }

    /// A port's status.
    pub fn status(&self, port_id: &str) -> String {
        self.sql(&format!("select status from ports where id = '{port_id}'"))
    }

    /// Waits until a port has this status.
    #[track_caller]
    pub fn wait_status(&self, port_id: &str, status: &str) {
        eventually(&format!("port {port_id} to be {status}"), || self.status(port_id) == status);
    }

    /// Plugs the guests, and waits until Neutron calls their ports ACTIVE.
    #[track_caller]
    pub fn boot<'a>(&self, vms: impl IntoIterator<Item = &'a Vm>) {
        let vms: Vec<_> = vms.into_iter().collect();
        for vm in &vms {
            vm.plug();
        }
        for vm in vms {
            self.wait_status(vm.id(), "ACTIVE");
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(slot) = &self.slot {
            slot.tidy(&self.controller);
        }
    }
}

pub(crate) fn transport_url(broker: SocketAddr) -> String {
    format!("rabbit://guest:guest@{broker}/")
}
