//! Extensions: optional features, chosen by `[agent] extensions`.
//!
//! The simplest [`Extension`] is a pure function from a wired port to what that port needs on the
//! switch. One that needs state, calls to the server, timers or packets
//! [starts](Extension::start) a [`Feature`], which is also what the agent's own features are.
//! Either way the agent does all the applying, removing and restoring itself.
//!
//! `examples/no_smtp.rs` adds one and composes a daemon with it, through
//! [`Settings::read_with`](crate::Settings::read_with).

mod call;
mod feature;
mod saved;

use std::fmt::Debug;

use agent_pipeline::firewall::log::RateLimit;
pub use agent_pipeline::firewall::{Datagram, Transport};
pub use agent_rpc::resources;
use agent_rpc::resources::{Network, Port, QosPolicy};
use agent_runtime::Capability;
use neutron_types::{LocalVlan, MacAddr};
pub use ovs_lib::flow;
use ovs_lib::flow::{Flow, MeterId, OfPort, TableId};
pub use ovs_lib::openflow::{Meter, MeterUnit, PacketIn};

pub use self::call::{Call, Fetch, Reply, Rpc};
pub use self::feature::{Attachment, Feature, Handling, PacketOut, to_agent};
pub use self::saved::Saved;
use crate::config::BridgeId;
pub use crate::host::{Input, View};

/// Why an extension cannot serve a port.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// An optional feature of the agent.
pub trait Extension: Debug + Send + Sync {
    /// The name by which `[agent] extensions` turns it on.
    fn name(&self) -> &'static str;

    /// What a port needs. It must depend on `port` alone, and must not block.
    ///
    /// If it fails, panics, returns something that the switch refuses, or wants other actions for a
    /// flow than the agent or an earlier extension does, that is logged and the port goes without
    /// this extension. Other ports and other extensions are not affected.
    fn plan(&self, _port: &WiredPort<'_>) -> Result<Plan, Failure> {
        Ok(Plan::default())
    }

    /// Starts a feature that takes the place of [`plan`](Self::plan). Its plans are checked, and
    /// its panics contained, in the same way.
    fn start(&self, _view: &View) -> Option<Box<dyn Feature>> {
        None
    }

    /// The integration bridge's tables that it uses, beyond the agent's. The agent then owns every
    /// flow in them, but for those that a `learn` action of a plan has put there.
    fn tables(&self) -> &[TableId] {
        &[]
    }

    /// The name of a bridge of its own. The agent makes that bridge, owns every flow on it, and
    /// patches it to the integration bridge. Nothing crosses the patch but what the extension's
    /// flows send and take. See [`View::own_bridge`].
    fn bridge(&self) -> Option<&str> {
        None
    }

    /// Whether it reads [`Port::details`]. The agent keeps those only if an extension does.
    fn needs_port_details(&self) -> bool {
        false
    }

    /// Whether it enforces QoS policies. The agent then fetches those, and applies [`Plan::shaping`].
    fn enforces_qos(&self) -> bool {
        false
    }

    /// The capabilities that it needs. The agent refuses to start without them.
    fn capabilities(&self) -> &[Capability] {
        &[]
    }

    /// If it logs the firewall's verdicts, how fast the datapath may report them. The firewall
    /// then has hooks for that, and asks what is [logged](Feature::logged) for each port.
    fn log_limit(&self) -> Option<RateLimit> {
        None
    }
}

/// A port that has a local VLAN on the integration bridge.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct WiredPort<'a> {
    /// Neutron's record of it.
    pub record: &'a Port,
    /// Neutron's record of its network.
    pub network: Option<&'a Network>,
    /// Its own QoS policy, or else its network's, if any extension [enforces](Extension::enforces_qos) them.
    pub qos_policy: Option<&'a QosPolicy>,
    /// Its OpenFlow port.
    pub ofport: OfPort,
    /// The MAC address that it was plugged with.
    pub mac: MacAddr,
    /// Its segment's local VLAN.
    pub vlan: LocalVlan,
    /// The OpenFlow port that leads to the rest of its segment. A local network has none.
    pub uplink: Option<OfPort>,
    /// Whether its segment is a flat or VLAN one.
    pub is_on_physical_network: bool,
    /// Whether it is a trunk's parent or subport. Those are patch ports, which have no device for
    /// [`Shaping`] to limit.
    pub is_trunk_member: bool,
    /// Whether its tag and its filter are in place. Until then, no flow may output to it.
    pub is_open: bool,
    /// Whether another host may have it too, as with a router's port or during a migration.
    pub is_on_several_hosts: bool,
}

/// An extension's [own bridge](Extension::bridge), once its patch is in place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OwnBridge {
    pub(crate) id: BridgeId,
    /// The patch's end on the integration bridge.
    pub inner: OfPort,
    /// Its end on this bridge.
    pub outer: OfPort,
}

/// What one feature wants for one port, one segment or the host.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// Flows on the integration bridge. A flow that several ports want stays until none does. In
    /// table 0, priorities from 65534 up are the agent's.
    pub flows: Vec<Flow>,
    /// Every meter that those flows use. While any extension is on, the agent owns all meters of
    /// the integration bridge. If two extensions want one id, the first in `[agent] extensions` has
    /// it. Those of `qos` are below 262,144.
    pub meters: Vec<Meter>,
    /// A port's limits that the switch's database holds.
    pub shaping: Shaping,
    pub(crate) other_flows: Vec<(BridgeId, Flow)>,
}

impl Plan {
    /// The plan that has just these flows.
    pub fn of(flows: impl IntoIterator<Item = Flow>) -> Self {
        Self { flows: flows.into_iter().collect(), ..Self::default() }
    }

    /// Adds flows on the extension's own bridge. They can use no meter.
    pub fn add_own(&mut self, bridge: OwnBridge, flows: impl IntoIterator<Item = Flow>) {
        self.add_to(bridge.id, flows);
    }

    pub(crate) fn all_flows(&self) -> impl Iterator<Item = &Flow> {
        self.flows.iter().chain(self.other_flows.iter().map(|(_, flow)| flow))
    }

    pub(crate) fn has_meter(&self, id: MeterId) -> bool {
        self.meters.iter().any(|meter| meter.id == id)
    }

    /// Adds flows on a tunnel bridge or a physical one.
    pub(crate) fn add_to(&mut self, bridge: BridgeId, flows: impl IntoIterator<Item = Flow>) {
        self.other_flows.extend(flows.into_iter().map(|flow| (bridge, flow)));
    }
}

/// A port's rates, where the switch enforces them on a device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shaping {
    /// The limit on what the guest sends.
    pub egress: Option<Limit>,
    /// The limit on what it receives.
    pub ingress: Option<Limit>,
    /// The kbit/s that it is guaranteed on its physical network's uplinks, in the queue whose number
    /// is its OpenFlow port.
    pub minimum_egress: Option<u64>,
}

/// A rate, and how far a burst may exceed it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limit {
    /// The rate, in kbit/s.
    pub rate: u64,
    /// The burst, in kbit. Zero asks for a default.
    pub burst: u64,
}
