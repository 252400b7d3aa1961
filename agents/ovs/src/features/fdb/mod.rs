//! The `fdb` extension, for a card that Open vSwitch shares with SR-IOV virtual functions.
//!
//! The card's own switch sends a frame for an address that it does not know out by the wire. So the
//! addresses of this host's ports are put in the forwarding database of the card's device.

mod kernel;
mod pairs;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::pin::Pin;
use std::str::FromStr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use agent_rpc::resources::Port;
use agent_runtime::admin::{Counter, Findings, Gauge, Metrics, Status};
use agent_runtime::{Capability, CommonOptions, Config, ConfigError, Options};
use net_support::Gather;
use neutron_types::{LocalVlan, PortId};
use nix::libc::IFNAMSIZ;
use ovs_lib::flow::TableId;
use tokio::task::JoinHandle;
use tracing::warn;

use self::kernel::{Entries, Outcome};
use self::pairs::Whereabouts;
use super::Offer;
use crate::extension::{
    Datagram, Extension, Failure, Feature, Handling, PacketIn, PacketOut, Plan, View,
};
use crate::host::is_bound_to;

pub(super) const OFFER: Offer = Offer { name: "fdb", options: FdbOptions::DECLARED, read };

/// A device loses its entries when its driver is loaded again, and says nothing of it.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
const DISTRIBUTED_ROUTER: &str = "network:router_interface_distributed";

agent_runtime::options! {
    struct FdbOptions {
        FDB {
            /// For `fdb`, the devices that are shared with virtual functions, as `physnet:device`. A physical network may have several.
            shared_physical_device_mappings: Vec<Mapping>,
        }
    }
}

#[derive(Debug, Clone)]
struct Mapping {
    physical_network: String,
    device: String,
}

impl FromStr for Mapping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (network, device) = text.split_once(':').ok_or("expected physnet:device")?;
        let (network, device) = (network.trim(), device.trim());
        let is_odd = |c: char| c.is_whitespace() || c == '/' || c == ':';
        if network.is_empty() || !(1..IFNAMSIZ).contains(&device.len()) || device.contains(is_odd) {
            return Err("expected a physical network and the name of a device, as physnet:device");
        }
        Ok(Self { physical_network: network.into(), device: device.into() })
    }
}

#[derive(Debug, Clone)]
struct Fdb {
    mappings: Vec<Mapping>,
    /// The file that lists the entries that are the agent's.
    record: PathBuf,
}

fn read(config: &Config) -> Result<Arc<dyn Extension>, ConfigError> {
    let mappings = config.read::<FdbOptions>()?.shared_physical_device_mappings;
    if mappings.is_empty() {
        let problem = "the fdb extension needs at least one physnet:device";
        return Err(config.error("FDB", "shared_physical_device_mappings", problem));
    }
    let record = config.read::<CommonOptions>()?.state_path.join("ovs-agent-fdb");
    Ok(Arc::new(Fdb { mappings, record }))
}

impl Fdb {
    fn shares(&self, view: &View, port: PortId) -> bool {
        let wiring = view.state(port).and_then(|state| state.wiring());
        let network = wiring.and_then(|wiring| wiring.segment.physical_network.as_deref());
        self.mappings.iter().any(|it| network == Some(&it.physical_network))
    }

    fn wanted(&self, view: &View, whereabouts: &Whereabouts) -> Entries {
        let mut wanted: Entries =
            self.mappings.iter().map(|it| (it.device.clone(), BTreeSet::new())).gather();
        for (id, wiring) in view.wirings() {
            let Some(record) = view.record(id).found() else { continue };
            let network = wiring.segment.physical_network.as_deref();
            let is_here = !wiring.is_on_several_hosts || is_in_use_on(record, view.host());
            let mappings = self.mappings.iter().filter(|it| network == Some(&it.physical_network));
            for mapping in mappings.filter(|_| is_here) {
                let paired = pairs::of(wiring.mac, record);
                let macs = paired.filter(|&mac| whereabouts.is_here((wiring.vlan, mac)));
                wanted.entry(mapping.device.clone()).or_default().extend(macs.chain([wiring.mac]));
            }
        }
        wanted
    }
}

/// An entry on a standby router's host, or on a migration's other host, would draw the virtual
/// functions' frames away from the host that has the port.
fn is_in_use_on(port: &Port, host: &str) -> bool {
    port.device_owner == DISTRIBUTED_ROUTER || is_bound_to(port, host)
}

impl Extension for Fdb {
    fn name(&self) -> &'static str {
        OFFER.name
    }

    fn tables(&self) -> &[TableId] {
        &[pairs::REPORT]
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::NET_ADMIN]
    }

    fn start(&self, view: &View) -> Option<Box<dyn Feature>> {
        let inherited = kernel::load(&self.record).into_values().flatten().gather();
        Some(Box::new(Keeper {
            settings: self.clone(),
            whereabouts: Whereabouts::new(view, inherited),
            wanted: None,
            is_changed: false,
            next_check: view.now(),
            running: None,
            owned: None,
            faults: BTreeMap::new(),
            instruments: None,
        }))
    }
}

/// Keeps the devices' entries equal to what the ports need.
#[derive(Debug)]
struct Keeper {
    settings: Fdb,
    whereabouts: Whereabouts,
    /// It is `None` until the first sync, so that no entry of a port that is still unknown goes.
    wanted: Option<Entries>,
    is_changed: bool,
    next_check: Instant,
    running: Option<JoinHandle<Outcome>>,
    /// The agent's entries, once the record has been read.
    owned: Option<Entries>,
    /// By the device, or the file, that is at fault.
    faults: BTreeMap<String, String>,
    instruments: Option<(Gauge, Counter)>,
}

impl Keeper {
    fn finish(&mut self, outcome: Outcome) {
        let is_new = |(what, cause): &(&String, &String)| self.faults.get(*what) != Some(cause);
        outcome.faults.iter().filter(is_new).for_each(|(_, cause)| warn!("extension fdb: {cause}"));
        if outcome.repaired > 0 {
            warn!("restored {} forwarding entries that devices had lost", outcome.repaired);
        }
        if let Some((entries, repairs)) = &self.instruments {
            outcome.present.iter().for_each(|(device, &count)| entries.set(device, count));
            repairs.add("", outcome.repaired);
        }
        (self.owned, self.faults) = (Some(outcome.owned), outcome.faults);
    }
}

impl Feature for Keeper {
    fn plan_segment(&self, view: &View, vlan: LocalVlan) -> Result<Plan, Failure> {
        let ports = view.ports_on(vlan).filter(|port| self.settings.shares(view, port.record.id));
        Ok(self.whereabouts.watch(ports))
    }

    fn wants_packets(&self) -> bool {
        true
    }

    fn receive(&mut self, _: &View, packet: &PacketIn) -> Vec<PacketOut> {
        self.whereabouts.hear(packet);
        Vec::new()
    }

    fn conclude(&mut self, view: &View) {
        let ports = view.wirings().filter_map(|(id, _)| view.wired_port(id));
        self.whereabouts
            .retain(ports.flat_map(|port| {
                pairs::of(port.mac, port.record).map(move |mac| (port.vlan, mac))
            }));
        let wanted = Some(self.settings.wanted(view, &self.whereabouts));
        self.is_changed |= wanted != self.wanted;
        self.wanted = wanted;
    }

    fn poll(&mut self, view: &View, context: &mut Context<'_>) -> Poll<Vec<PacketOut>> {
        let is_due = self.running.is_none() && (self.is_changed || self.next_check <= view.now());
        if let Some(wanted) = self.wanted.as_ref().filter(|_| is_due) {
            (self.is_changed, self.next_check) = (false, view.now() + CHECK_INTERVAL);
            let (record, owned) = (self.settings.record.clone(), self.owned.clone());
            let wanted = wanted.clone();
            let work = move || kernel::reconcile(&record, owned, &wanted);
            self.running = Some(tokio::task::spawn_blocking(work));
        }
        let Some(running) = &mut self.running else { return Poll::Pending };
        let outcome = ready!(Pin::new(running).poll(context));
        self.running = None;
        outcome.into_iter().for_each(|outcome| self.finish(outcome));
        Poll::Ready(Vec::new())
    }

    fn next_call(&self, _: Instant) -> Option<Instant> {
        Some(self.next_check)
    }

    fn explain(&self, _: &View, _: Option<PortId>, _: &Datagram) -> Handling {
        Handling::Untouched
    }

    fn declare_metrics(&mut self, metrics: &mut Metrics) {
        self.instruments = Some((
            metrics.gauge("fdb_entries", "The ports' addresses that a device has", "device"),
            metrics.counter(
                "fdb_repairs",
                "Entries that a device lost, and was given again",
                "",
                &[""],
            ),
        ));
    }

    fn status(&self, _: &View, status: Status) -> Status {
        status.failing(self.faults.values().map(|cause| ("extension fdb".into(), cause.clone())))
    }

    fn preview(&self, findings: &mut Findings) {
        if let Some(wanted) = &self.wanted {
            kernel::preview(&self.settings.record, wanted, findings);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::config::tests::settings;

    #[test]
    fn mappings_are_checked_only_if_the_extension_is_on() {
        let read = |extensions: &str, mappings: &str| {
            let option = format!("[FDB]\nshared_physical_device_mappings = {mappings}");
            settings(&format!("[agent]\nextensions = {extensions}\n{option}"))
        };
        assert!(read("fdb", "a:eth0, a:eth1, b:eth0").is_ok());
        for bad in ["", "eth0", "a:", ":eth0", "a:b:c", "a:sixteen-letters0"] {
            let error = read("fdb", bad).unwrap_err().to_string();
            assert!(error.contains("agent.conf:4") && error.contains("physnet:device"), "{error}");
            assert!(read("qos", bad).is_ok());
        }
    }
}
