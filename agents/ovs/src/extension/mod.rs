//! Extensions: optional features, chosen by `[agent] extensions`.
//!
//! An extension is a pure function from a wired port to what that port needs on the switch. The
//! agent calls it again whenever the port's state changes, and does all the applying, removing and
//! restoring itself, so an extension has no start-up, resync or switch-restart logic.
//!
//! `examples/no_smtp.rs` adds one and composes a daemon with it, through
//! [`Settings::read_with`](crate::Settings::read_with).

mod qos;

use std::fmt::Debug;

pub use agent_rpc::resources;
use agent_rpc::resources::{Network, Port, QosPolicy};
use neutron_types::{LocalVlan, MacAddr};
pub use ovs_lib::flow;
use ovs_lib::flow::{Flow, OfPort, TableId};
pub use ovs_lib::openflow::{Meter, MeterUnit};

pub(crate) use self::qos::Qos;

/// Why an extension cannot serve a port.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// An optional feature of the agent.
pub trait Extension: Debug + Send + Sync {
    /// The name by which `[agent] extensions` turns it on.
    fn name(&self) -> &'static str;

    /// What a port needs. It must depend on `port` alone, and must not block.
    ///
    /// If it fails, panics, or returns something that the switch refuses, that is logged and the
    /// port goes without this extension. Other ports and other extensions are not affected.
    fn plan(&self, port: &WiredPort<'_>) -> Result<Plan, Failure>;

    /// The integration bridge's tables that it uses, beyond the agent's. The agent then owns every
    /// flow in them.
    fn tables(&self) -> &[TableId] {
        &[]
    }

    /// Whether it enforces QoS policies. The agent then fetches those, and applies [`Plan::shaping`].
    fn enforces_qos(&self) -> bool {
        false
    }
}

/// A port on the integration bridge that carries traffic.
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
}

/// What one extension wants for one port.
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
    /// Limits that the switch's database holds.
    pub shaping: Shaping,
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
