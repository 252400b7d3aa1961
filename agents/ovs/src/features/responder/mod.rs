//! What the features that answer guests' packets have in common.
//!
//! A guest is known only by the port that its packet came in on, and an answer goes out of that
//! port alone. Nothing that a guest writes in a packet can therefore choose whose answer it gets.

pub(crate) mod frame;
pub(super) mod mirror;
pub(super) mod naming;

use agent_rpc::resources::Port;
use agent_runtime::admin::Counter;
use neutron_types::{MacAddr, PortId};
use ovs_lib::flow::{Action, Match, MeterId};

use crate::extension::{Meter, MeterUnit, PacketIn, View, WiredPort, to_agent};

/// The MTU of a network that has none on record.
const ETHERNET_MTU: u16 = 1500;

/// The way from one port to a feature, which a meter of that port's own limits.
#[derive(Debug)]
pub(super) struct Punt {
    pub(super) meter: Meter,
    pub(super) actions: [Action; 2],
}

impl Punt {
    /// A feature's meters are numbered from `first_meter`, by OpenFlow port.
    pub(super) fn new(feature: &str, port: &WiredPort<'_>, first_meter: u32, rate: Rate) -> Self {
        let id = MeterId(first_meter + port.ofport.get());
        let send = to_agent(feature, &port.record.id.as_u128().to_be_bytes());
        Self {
            meter: Meter::new(id, MeterUnit::Packets, rate.per_second).with_burst(rate.burst),
            // The meter is the flow's, and not the controller action's. Neutron's agent cannot read
            // the latter, and would never sweep a bridge that has one.
            actions: [Action::Meter(id), send.into()],
        }
    }
}

/// How many packets one port may send to a feature.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rate {
    pub(super) per_second: u32,
    pub(super) burst: u32,
}

/// A count by outcome. A dry run declares no metrics, and then it counts nothing.
#[derive(Debug, Default)]
pub(super) struct Outcomes(pub(super) Option<Counter>);

impl Outcomes {
    pub(super) fn count(&self, outcome: &str) {
        self.0.iter().for_each(|counter| counter.add(outcome, 1));
    }
}

/// Whether a port is any but one of Neutron's own, such as a router's.
fn is_guest(record: &Port) -> bool {
    !record.device_owner.starts_with("network:")
}

/// A guest's wired port.
pub(super) fn guest(view: &View, id: PortId) -> Option<WiredPort<'_>> {
    view.wired_port(id).filter(|port| is_guest(port.record))
}

/// A guest's port that may be sent to.
pub(super) fn open_guest(view: &View, id: PortId) -> Option<WiredPort<'_>> {
    guest(view, id).filter(|port| port.is_open)
}

/// The port whose [`Punt`] sent a packet, unless it has since been shut or has changed its number.
pub(super) fn sender<'a>(view: &'a View, packet: &PacketIn) -> Option<WiredPort<'a>> {
    let id = PortId::from_u128(u128::from_be_bytes(packet.userdata[..].try_into().ok()?));
    open_guest(view, id).filter(|port| port.ofport == packet.in_port)
}

/// What a port sends from a MAC address. A frame that the guest has tagged is for another link.
pub(super) fn sent(port: &WiredPort<'_>, mac: MacAddr) -> Match {
    Match::new().in_port(port.ofport).untagged().eth_src(mac)
}

/// The MTU of a port's network.
pub(super) fn mtu(port: &WiredPort<'_>) -> u16 {
    let mtu = port.network.and_then(|network| network.mtu).filter(|&mtu| mtu > 0);
    mtu.map_or(ETHERNET_MTU, |mtu| mtu.try_into().unwrap_or(u16::MAX))
}
