//! Smart NICs (`baremetal_smartnic`). The agent runs on the card, and itself plugs the representor of
//! each bare-metal port that is bound there. From then on that is an ordinary VIF.

mod device;

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use agent_rpc::PluginClient;
use agent_rpc::cache::Lookup;
use agent_rpc::notify::Notification;
use agent_rpc::resources::{Port, Push, Resource};
use agent_runtime::admin::{Findings, Gauge, Metrics, Status};
use neutron_types::{LocalVlan, PortId};
use ovs_lib::ovsdb::{Batch, InterfaceRow, PortSpec, Replica, Vif, Vlan};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::config::{BridgeId, Settings};
use crate::database::bridge_row;
use crate::extension::{
    Attachment, Call, Failure, Feature, Fetch, Input, PacketOut, Reply, Rpc, Saved, View,
};

const VNIC_TYPE: &str = "smart-nic";
/// The key of an Interface's `external_ids` that says that it is a representor. Without it, that of a
/// port which was deleted while the agent was down could not be told from any other VIF.
const MARK: &str = "neutron-smartnic";
/// How long a device that cannot be plugged is left before the next look.
const RETRY: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct SmartNic {
    host: String,
    /// The smart-NIC ports that may be bound here. Their records say whether they are.
    ports: Input<BTreeSet<PortId>>,
    fetch: Fetch,
    /// What was found of each device that is wanted and not yet on the switch.
    devices: Input<BTreeMap<String, Finding>>,
    inspections: JoinSet<(String, Result<(), String>)>,
    /// The devices that have an inspection under way.
    inspecting: BTreeSet<String>,
    /// Why each port that should have a representor has none.
    faults: BTreeMap<PortId, String>,
    gauge: Option<Gauge>,
}

/// Nothing before the first inspection, and then whether a device may be plugged.
type Finding = Option<Result<(), String>>;

pub(super) fn start(settings: &Settings, view: &View) -> Option<Box<dyn Feature>> {
    settings.baremetal_smartnic.then(|| {
        Box::new(SmartNic {
            host: settings.host.clone(),
            ports: view.input("smart-NIC ports", BTreeSet::new()),
            fetch: Fetch::default(),
            devices: view.input("representors", BTreeMap::new()),
            inspections: JoinSet::new(),
            inspecting: BTreeSet::new(),
            faults: BTreeMap::new(),
            gauge: None,
        }) as _
    })
}

impl Feature for SmartNic {
    fn observe(&mut self, view: &View, replica: &Replica) {
        self.ports.update(|ports| {
            ports.retain(|&id| match view.record(id) {
                Lookup::Found(port) => is_bound(port, view.host()),
                known => known == Lookup::Unknown,
            })
        });
        let (mut devices, mut faults) = (BTreeMap::new(), BTreeMap::new());
        for port in self.records(view) {
            let fault = match representor(port) {
                None => Some(
                    "its binding's profile has no device's name in local_link_information".into(),
                ),
                Some(name) if is_plugged(view, replica, port.id, name) => None,
                Some(name)
                    if replica.interface_named(name).is_some()
                        || replica.port_named(name).is_some() =>
                {
                    Some(format!("device {name} is on the switch for another purpose"))
                }
                Some(name) => {
                    let finding = self.devices.get().get(name).cloned().flatten();
                    devices.insert(name.to_owned(), finding.clone());
                    finding.and_then(Result::err)
                }
            };
            if let Some(fault) = fault {
                if self.faults.get(&port.id) != Some(&fault) {
                    warn!("port {} is not plugged: {fault}", port.id);
                }
                faults.insert(port.id, fault);
            }
        }
        self.devices.set(devices);
        self.faults = faults;
    }

    fn attachments(&self) -> Vec<(PortId, Attachment)> {
        self.ports.get().iter().map(|&id| (id, Attachment::Device)).collect()
    }

    fn edit(&self, view: &View, replica: &Replica, batch: &mut Batch) {
        let Some(bridge) = bridge_row(replica, view.layout(), BridgeId::INTEGRATION) else {
            return;
        };
        for vif in
            replica.vifs(bridge).filter(|vif| !view.is_provisional() && is_obsolete(view, vif))
        {
            info!("removing {}: it is no longer the representor of port {}", vif.name, vif.id);
            batch.delete_port(vif.port);
        }
        let mut taken = BTreeSet::new();
        for port in self.records(view) {
            let Some(name) = representor(port) else { continue };
            let mut spec = PortSpec::system(name)
                .vif(port.id, port.mac)
                .external_id("vm-uuid", &port.device_id)
                .external_id(MARK, "true");
            match view.network(port.network_id) {
                Lookup::Found(network) => {
                    spec = network.mtu.into_iter().fold(spec, PortSpec::mtu_request)
                }
                _ => continue,
            }
            if is_plugged(view, replica, port.id, name) {
                batch.ensure_port(replica, bridge.id, spec);
            } else if self.devices.get().get(name) == Some(&Some(Ok(()))) && taken.insert(name) {
                info!("plugging {name}, the representor of port {}", port.id);
                // It is born dead. From then on its VLAN is the wiring's to set.
                batch.add_port(bridge.id, spec.vlan(Vlan::trunk_only(LocalVlan::DEAD_TAG)));
            }
        }
    }

    fn notify(&mut self, notification: &Notification) {
        let Notification::Pushes(pushes) = notification else { return };
        let bound = pushes.iter().filter_map(|push| match push {
            Push::Updated(Resource::Port(port)) if is_bound(port, &self.host) => Some(port.id),
            _ => None,
        });
        self.ports.update(|ports| ports.extend(bound));
    }

    fn refresh(&mut self) {
        self.fetch.restart();
    }

    fn calls(&mut self, view: &View) -> Vec<Call> {
        Vec::from_iter(self.fetch.start(view.now()).then(|| Call::new(ListPorts)))
    }

    fn answer(&mut self, view: &View, reply: Reply) {
        match reply.of::<ListPorts>() {
            Ok((_, Some(listed))) => {
                self.fetch.succeeded();
                self.ports.update(|ports| ports.extend(listed));
            }
            _ => self.fetch.failed(view.now()),
        }
    }

    fn next_call(&self, now: Instant) -> Option<Instant> {
        self.fetch.retry_at(now)
    }

    fn save(&self) -> Option<Saved> {
        Saved::new(self.ports.get())
    }

    fn restore(&mut self, _: &View, saved: &Saved) -> Result<(), Failure> {
        saved.read().map(|ports| self.ports.set(ports))
    }

    fn poll(&mut self, _: &View, context: &mut Context<'_>) -> Poll<Vec<PacketOut>> {
        for (name, finding) in self.devices.get() {
            if *finding != Some(Ok(())) && self.inspecting.insert(name.clone()) {
                let pause = if finding.is_some() { RETRY } else { Duration::ZERO };
                self.inspections.spawn(inspect(name.clone(), pause));
            }
        }
        let Some(Ok((name, found))) = ready!(self.inspections.poll_join_next(context)) else {
            return Poll::Pending;
        };
        self.inspecting.remove(&name);
        self.devices.update(|devices| _ = devices.get_mut(&name).map(|it| it.insert(found)));
        Poll::Ready(Vec::new())
    }

    fn declare_metrics(&mut self, metrics: &mut Metrics) {
        let help = "Smart-NIC ports that are bound here and cannot be plugged.";
        self.gauge = Some(metrics.gauge("unplugged_representors", help, ""));
    }

    fn status(&self, _: &View, status: Status) -> Status {
        self.gauge.iter().for_each(|gauge| gauge.set("", self.faults.len()));
        status.failing(self.faults.iter().map(|(id, fault)| (format!("port {id}"), fault.clone())))
    }

    fn preview(&self, findings: &mut Findings) {
        findings.unpredictable.push("which representors would be plugged or removed".into());
    }
}

impl SmartNic {
    fn records<'a>(&'a self, view: &'a View) -> impl Iterator<Item = &'a Port> {
        let records = self.ports.get().iter().filter_map(|&id| view.record(id).found());
        records.filter(|port| is_bound(port, view.host()))
    }
}

async fn inspect(name: String, pause: Duration) -> (String, Result<(), String>) {
    tokio::time::sleep(pause).await;
    let device = name.clone();
    let found = tokio::task::spawn_blocking(move || device::inspect(&device)).await;
    (name, found.unwrap_or_else(|error| Err(error.to_string())))
}

fn is_smart_nic(port: &Port) -> bool {
    port.bindings.iter().any(|binding| binding.vnic_type == VNIC_TYPE)
}

fn is_bound(port: &Port, host: &str) -> bool {
    port.active_binding().is_some_and(|binding| {
        binding.host == host && binding.vnic_type == VNIC_TYPE && binding.vif_type == "ovs"
    })
}

fn representor(port: &Port) -> Option<&str> {
    let name = port.details.as_ref()?.local_links.first()?.port_id.as_deref();
    name.filter(|name| device::is_name(name))
}

fn is_plugged(view: &View, replica: &Replica, port: PortId, name: &str) -> bool {
    let is_for_port = |device: &InterfaceRow| {
        let bridge = replica.port_of(device.id).and_then(|row| replica.bridge_of(row.id));
        device.external_ids.get("iface-id") == Some(&port.to_string())
            && bridge.is_some_and(|bridge| bridge.name == view.layout().integration_bridge())
    };
    replica.interface_named(name).is_some_and(is_for_port)
}

/// Whether a VIF is a representor that its port no longer wants. Any other VIF is left alone.
fn is_obsolete(view: &View, vif: &Vif) -> bool {
    let is_marked = vif.external_ids.contains_key(MARK);
    match vif.id.parse().map_or(Lookup::Absent, |id| view.record(id)) {
        Lookup::Unknown => false,
        Lookup::Absent => is_marked,
        Lookup::Found(port) => {
            let is_wanted = is_bound(port, view.host()) && representor(port) == Some(&vif.name);
            (is_marked || is_smart_nic(port)) && !is_wanted
        }
    }
}

/// Lists the smart-NIC ports that are bound here.
#[derive(Debug)]
struct ListPorts;

impl Rpc for ListPorts {
    type Output = Vec<PortId>;

    const KIND: &'static str = "smartnic";

    fn purpose(&self) -> String {
        "list this host's smart-NIC ports".into()
    }

    async fn call(&self, server: &PluginClient) -> Result<Vec<PortId>, agent_rpc::Error> {
        let ports = server.ports_by_vnic_type(VNIC_TYPE).await?;
        Ok(ports.items.into_iter().map(|port| port.id).collect())
    }
}
