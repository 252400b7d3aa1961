//! All that a decision may read.

use std::collections::BTreeSet;
use std::time::Instant;

use agent_pipeline::firewall::Driver;
use agent_pipeline::names;
use agent_rpc::cache::Lookup;
use agent_rpc::resources::{Network, Port, SecurityGroup};
use net_support::Gather;
use neutron_types::{LocalVlan, NetworkId, PortId, SecurityGroupId};
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::Vif;

use super::input::{Input, Inputs};
use super::port::{Path, PortState, Wiring};
use super::tracker::Tracker;
use super::vifs::Vifs;
use super::vlans::Vlans;
use super::world::World;
use crate::config::{Layout, PerBridge, Role, Settings};
use crate::database::{Ends, Peer, Topology};
use crate::extension::{OwnBridge, WiredPort};

/// What the agent knows of the server, the switch and its ports.
///
/// The agent notes what each plan reads here, and makes that plan again when any of it changes.
#[derive(Debug)]
pub struct View {
    pub(super) tracker: Tracker,
    pub(super) host: String,
    pub(super) layout: Layout,
    firewall_driver: Driver,
    pub(crate) flows_switch_everything: bool,

    pub(super) world: World,
    pub(super) is_provisional: Input<bool>,

    pub(super) vifs: Vifs,
    pub(super) links: Input<PerBridge<Ends>>,
    pub(super) stray_links: Input<Vec<OfPort>>,
    pub(super) tunnels: Inputs<Peer, OfPort>,

    pub(super) vlans: Vlans,
    pub(super) ports: Inputs<PortId, PortState>,
}

impl View {
    pub(super) fn new(settings: &Settings, tracker: &Tracker) -> Self {
        let no_links = settings.layout.bridges.map(|_| Ends::default());
        Self {
            tracker: tracker.clone(),
            host: settings.host.clone(),
            layout: settings.layout.clone(),
            firewall_driver: match settings.firewall.enable_security_group {
                true => settings.firewall.driver,
                false => Driver::Noop,
            },
            flows_switch_everything: settings.firewall.flows_switch_everything(),
            world: World::new(settings, tracker),
            is_provisional: Input::new(tracker.source("the confirmation"), false),
            vifs: Vifs::new(tracker, !settings.firewall.flows_switch_everything()),
            links: Input::new(tracker.source("links"), no_links),
            stray_links: Input::new(tracker.source("stray links"), Vec::new()),
            tunnels: Inputs::new(tracker.source("tunnels")),
            vlans: Vlans::new(tracker),
            ports: Inputs::new(tracker.source("port states")),
        }
    }

    pub(super) fn set_topology(&mut self, topology: &Topology) {
        self.links.set(topology.links.clone());
        self.stray_links.set(topology.strays.clone());
        self.tunnels.set_all(topology.tunnels.clone());
    }

    /// Makes a part of a feature's own state one that its plans can depend on.
    pub fn input<T: PartialEq>(&self, name: &'static str, value: T) -> Input<T> {
        Input::new(self.tracker.source(name), value)
    }

    /// This host's name in Neutron.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The present time. A plan asks [`has_passed`](Self::has_passed) instead.
    pub fn now(&self) -> Instant {
        self.tracker.now()
    }

    /// Whether a time has come. A plan that is told no is made again at that time.
    pub fn has_passed(&self, time: Instant) -> bool {
        self.tracker.has_passed(time)
    }

    /// Whether it is saved state that the server has yet to confirm.
    pub fn is_provisional(&self) -> bool {
        *self.is_provisional.get()
    }

    /// Neutron's record of a port that is plugged here, bound here, or attached by a feature.
    pub fn record(&self, port: PortId) -> Lookup<&Port> {
        self.world.port(port)
    }

    /// Neutron's record of such a port's network.
    pub fn network(&self, id: NetworkId) -> Lookup<&Network> {
        self.world.network(id)
    }

    /// Neutron's record of one of such a port's security groups.
    pub fn security_group(&self, id: SecurityGroupId) -> Lookup<&SecurityGroup> {
        self.world.security_group(id)
    }

    /// A port that has a local VLAN on the integration bridge.
    pub fn wired_port(&self, id: PortId) -> Option<WiredPort<'_>> {
        let state = self.state(id)?;
        let (wiring, record) = (state.wiring()?, self.record(id).found()?);
        Some(WiredPort {
            record,
            network: self.network(record.network_id).found(),
            qos_policy: wiring.qos_policy.as_ref(),
            ofport: wiring.ofport,
            mac: wiring.mac,
            vlan: wiring.vlan,
            uplink: wiring.uplink,
            is_on_physical_network: matches!(wiring.path, Path::Provider(..)),
            is_trunk_member: self.vif(id).is_some_and(|vif| names::is_trunk_patch(&vif.name)),
            is_open: state.is_open(),
            is_on_several_hosts: wiring.is_on_several_hosts,
        })
    }

    /// The wired ports of a segment, in the order of their ids.
    pub fn ports_on(&self, vlan: LocalVlan) -> impl Iterator<Item = WiredPort<'_>> {
        self.vlans.ports_on(vlan).filter_map(|id| self.wired_port(id))
    }

    /// A port's VIF on the integration bridge.
    pub fn vif(&self, port: PortId) -> Option<&Vif> {
        self.vifs.plug(port).filter(|plug| !plug.is_ancillary).map(|plug| &plug.vif)
    }

    /// Every port that has a VIF on the integration bridge, in the order of their ids.
    pub fn vifs(&self) -> impl Iterator<Item = (PortId, &Vif)> {
        let plugs = self.vifs.plugs().iter();
        plugs.filter(|(_, plug)| !plug.is_ancillary).map(|(&id, plug)| (id, &plug.vif))
    }

    /// The [bridge](crate::extension::Extension::bridge) that an extension has by this name.
    pub fn own_bridge(&self, name: &str) -> Option<OwnBridge> {
        let mut bridges = self.layout.bridges.iter();
        let (id, _) = bridges.find(|(_, it)| it.role == Role::Extension && it.name == name)?;
        let ends = self.links()[id];
        Some(OwnBridge { id, inner: ends.inner?, outer: ends.outer? })
    }

    pub(crate) fn state(&self, port: PortId) -> Option<&PortState> {
        self.ports.get(port)
    }

    /// Every wired port, in the order of their ids.
    pub(crate) fn wirings(&self) -> impl Iterator<Item = (PortId, &Wiring)> {
        self.ports.all().iter().filter_map(|(&id, state)| Some((id, &**state.wiring()?)))
    }

    /// The OpenFlow ports of the VIFs that can never be wired.
    pub(crate) fn unusable_vifs(&self) -> BTreeSet<OfPort> {
        self.vifs.unusable().iter().filter_map(|vif| vif.ofport).gather()
    }

    /// Whether the integration bridge has a port that is neither a VIF, nor a link, nor its own.
    pub(super) fn has_foreign_ports(&self) -> bool {
        self.vifs.foreign().iter().any(|&(port, _)| !self.is_infrastructure(port))
    }

    /// Whether a port of the integration bridge is its own, or a link to another bridge.
    pub(super) fn is_infrastructure(&self, port: OfPort) -> bool {
        port == OfPort::LOCAL
            || self.links().iter().any(|(_, ends)| ends.inner == Some(port))
            || self.stray_links.get().contains(&port)
    }

    /// The driver that applies security groups.
    pub(crate) fn firewall_driver(&self) -> Driver {
        self.firewall_driver
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn links(&self) -> &PerBridge<Ends> {
        self.links.get()
    }

    /// How the segment on a local VLAN leaves this host.
    pub(crate) fn path(&self, vlan: LocalVlan) -> Option<Path> {
        Path::of(self.vlans.segment(vlan)?, &self.layout).ok()
    }
}
