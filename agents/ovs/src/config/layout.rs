//! The bridges that the agent manages, and how they are joined.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use agent_pipeline::dvr::{Routing, Uplink};
use agent_pipeline::tables::{int, phys, tun};
use agent_pipeline::{names, tunnel};
use agent_runtime::{Config, ConfigError, OvsdbOptions};
use neutron_types::TunnelType;
use ovs_lib::flow::TableId;
use ovs_lib::openflow::{Scope, TableSettings};
use ovs_lib::ovsdb::{Tos, Tunnel};

use super::Igmp;
use super::options::AgentOptions;

const DEFAULT_VXLAN_PORT: u16 = 4789;

/// A managed bridge's place in the [`Layout`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct BridgeId(usize);

impl BridgeId {
    pub(crate) const INTEGRATION: Self = Self(0);
}

/// One value for each managed bridge.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PerBridge<T>(Vec<T>);

impl<T> PerBridge<T> {
    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = (BridgeId, &T)> {
        self.0.iter().enumerate().map(|(index, value)| (BridgeId(index), value))
    }

    pub(crate) fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = (BridgeId, &mut T)> {
        self.0.iter_mut().enumerate().map(|(index, value)| (BridgeId(index), value))
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = BridgeId> + use<T> {
        (0..self.0.len()).map(BridgeId)
    }

    pub(crate) fn map<U>(&self, make: impl FnMut(&T) -> U) -> PerBridge<U> {
        PerBridge(self.0.iter().map(make).collect())
    }
}

impl<T> std::ops::Index<BridgeId> for PerBridge<T> {
    type Output = T;

    fn index(&self, id: BridgeId) -> &T {
        &self.0[id.0]
    }
}

impl<T> std::ops::IndexMut<BridgeId> for PerBridge<T> {
    fn index_mut(&mut self, id: BridgeId) -> &mut T {
        &mut self.0[id.0]
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Role {
    Integration,
    Tunnel,
    /// The bridge of this physical network.
    Physical(String),
    /// An extension's own bridge, which carries no network.
    Extension,
}

impl Role {
    pub(crate) fn uplink(&self) -> Option<Uplink> {
        match self {
            Self::Integration | Self::Extension => None,
            Self::Tunnel => Some(Uplink::Tunnel),
            Self::Physical(_) => Some(Uplink::Physical),
        }
    }

    /// The flows on such a bridge that are the agent's to keep.
    pub(crate) fn scope(&self, extension_tables: &[TableId]) -> Scope {
        match self {
            Self::Integration => Scope::tables(int::OWNED.iter().chain(extension_tables).copied()),
            Self::Tunnel => Scope::tables(tun::OWNED.iter().copied())
                .excluding(tun::UNICAST, tun::LEARNED_PRIORITY)
                .narrowing(tun::UNICAST, tunnel::unlearned()),
            Self::Physical(_) => Scope::tables(phys::OWNED.iter().copied()),
            Self::Extension => Scope::all(),
        }
    }

    /// The settings of its tables, if it may learn so many addresses.
    pub(crate) fn table_settings(&self, addresses: u32) -> Vec<(TableId, TableSettings)> {
        // The switch keeps its own table of addresses within this range.
        let addresses = addresses.clamp(10, 1_000_000);
        match self {
            Self::Integration => int::settings(addresses),
            Self::Tunnel => tun::settings(addresses),
            Self::Physical(_) | Self::Extension => Vec::new(),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct ManagedBridge {
    pub(crate) name: String,
    pub(crate) role: Role,
    /// Its link to the integration bridge, which itself has none.
    pub(crate) link: Option<Link>,
}

#[derive(Debug, Clone)]
pub(crate) struct Link {
    /// The port on the integration bridge.
    pub(crate) inner: String,
    /// The port on the other bridge.
    pub(crate) outer: String,
    pub(crate) kind: LinkKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LinkKind {
    Patch,
    Veth { mtu: Option<u32> },
}

#[derive(Debug, Clone)]
pub(crate) struct Overlay {
    pub(crate) bridge: BridgeId,
    pub(crate) types: Vec<TunnelType>,
    pub(crate) local_ip: IpAddr,
    pub(crate) l2_population: bool,
    arp_responder: bool,
    vxlan_port: u16,
    dont_fragment: bool,
    checksum: bool,
    tos: Option<Tos>,
}

impl Overlay {
    pub(crate) fn tunnel(&self, kind: TunnelType, remote: IpAddr) -> Tunnel {
        let mut tunnel = Tunnel::new(kind, self.local_ip, remote);
        let has_own_port = kind == TunnelType::Vxlan && self.vxlan_port != DEFAULT_VXLAN_PORT;
        tunnel.udp_port = has_own_port.then_some(self.vxlan_port);
        tunnel.dont_fragment = self.dont_fragment;
        tunnel.checksum = self.checksum;
        tunnel.tos = self.tos;
        tunnel
    }

    /// Whether there can be a tunnel from here to `endpoint`.
    pub(crate) fn reaches(&self, endpoint: IpAddr) -> bool {
        endpoint != self.local_ip && endpoint.is_ipv4() == self.local_ip.is_ipv4()
    }
}

/// The shape that the configuration gives the switch.
#[derive(Debug, Clone)]
pub(crate) struct Layout {
    pub(crate) bridges: PerBridge<ManagedBridge>,
    pub(crate) overlay: Option<Overlay>,
    pub(crate) routing: Routing,
    /// The patch that a tunnel bridge has on the integration bridge, whether or not one is in use.
    pub(crate) tunnel_patch: String,
    pub(crate) datapath_type: String,
    pub(crate) mac_table_size: u32,
    pub(crate) controller: SocketAddr,
    pub(crate) controller_probe: Duration,
    pub(crate) igmp: Igmp,
}

impl Layout {
    pub(super) fn read(
        config: &Config,
        options: &AgentOptions,
        extension_bridges: &[&str],
    ) -> Result<Self, ConfigError> {
        let ovsdb: OvsdbOptions = config.read()?;
        let mut bridges = Vec::<ManagedBridge>::new();
        let mut add = |option, name: &str, role, link| {
            if name.is_empty() || name.contains('/') {
                return Err(config.error("ovs", option, format!("{name:?} is not a bridge name")));
            }
            if bridges.iter().any(|other| other.name == name) {
                return Err(config.error("ovs", option, format!("bridge {name} is used twice")));
            }
            bridges.push(ManagedBridge { name: name.into(), role, link });
            Ok(BridgeId(bridges.len() - 1))
        };

        add("integration_bridge", &ovsdb.integration_bridge, Role::Integration, None)?;
        let mut overlay = None;
        if !options.tunnel_types.is_empty() {
            let (inner, outer) =
                (options.int_peer_patch_port.clone(), options.tun_peer_patch_port.clone());
            let link = Link { inner, outer, kind: LinkKind::Patch };
            let bridge = add("tunnel_bridge", &options.tunnel_bridge, Role::Tunnel, Some(link))?;
            overlay = Some(read_overlay(config, options, bridge)?);
        }
        let kind = match options.use_veth_interconnection {
            true => LinkKind::Veth { mtu: options.veth_mtu },
            false => LinkKind::Patch,
        };
        let link = |bridge: &str, kind| {
            let inner = names::link_end(names::INTEGRATION_END, bridge);
            Some(Link { inner, outer: names::link_end(names::PHYSICAL_END, bridge), kind })
        };
        for (network, bridge) in &options.bridge_mappings {
            // Neutron's agent takes an extension's bridge for a physical one, so files may map it.
            if !extension_bridges.contains(&bridge.as_str()) {
                add(
                    "bridge_mappings",
                    bridge,
                    Role::Physical(network.clone()),
                    link(bridge, kind),
                )?;
            }
        }
        for bridge in extension_bridges {
            add("bridge_mappings", bridge, Role::Extension, link(bridge, LinkKind::Patch))?;
        }

        Ok(Self {
            bridges: PerBridge(bridges),
            overlay,
            routing: if options.enable_distributed_routing {
                Routing::Distributed
            } else {
                Routing::Central
            },
            tunnel_patch: options.int_peer_patch_port.clone(),
            datapath_type: ovsdb.datapath_type,
            mac_table_size: options.bridge_mac_table_size,
            controller: (options.of_listen_address, options.of_listen_port.get()).into(),
            controller_probe: options.of_inactivity_probe,
            igmp: Igmp {
                snooping: options.igmp_snooping_enable,
                flood: options.igmp_flood,
                flood_reports: options.igmp_flood_reports,
                flood_unregistered: options.igmp_flood_unregistered,
            },
        })
    }

    pub(crate) fn integration_bridge(&self) -> &str {
        &self.bridges[BridgeId::INTEGRATION].name
    }

    pub(crate) fn has_arp_responder(&self) -> bool {
        self.overlay.as_ref().is_some_and(|overlay| overlay.arp_responder)
    }

    pub(crate) fn physical_bridge(&self, network: &str) -> Option<BridgeId> {
        let serves = |role: &Role| matches!(role, Role::Physical(name) if name == network);
        self.bridges.iter().find(|(_, bridge)| serves(&bridge.role)).map(|(id, _)| id)
    }

    /// Each bridge that has a link to the integration bridge.
    pub(crate) fn links(&self) -> impl Iterator<Item = (BridgeId, &Link)> {
        self.bridges.iter().filter_map(|(id, bridge)| Some((id, bridge.link.as_ref()?)))
    }
}

fn read_overlay(
    config: &Config,
    options: &AgentOptions,
    bridge: BridgeId,
) -> Result<Overlay, ConfigError> {
    let missing = || config.error("ovs", "local_ip", "tunnel_types needs a tunnel endpoint");
    if options.dscp.is_some_and(|dscp| dscp > 63) {
        return Err(config.error("agent", "dscp", "expected 0 to 63"));
    }
    if options.enable_distributed_routing && !options.l2_population {
        return Err(config.error(
            "agent",
            "enable_distributed_routing",
            "with tunnels it needs l2_population",
        ));
    }
    let fixed_tos = options.dscp.filter(|&dscp| dscp > 0).map(|dscp| Tos::Fixed(dscp << 2));
    Ok(Overlay {
        bridge,
        types: options.tunnel_types.clone(),
        local_ip: options.local_ip.ok_or_else(missing)?,
        l2_population: options.l2_population,
        // The answer to a distributed router's ARP request would go to the asked host's own router.
        arp_responder: (options.arp_responder || options.enable_distributed_routing)
            && options.l2_population,
        vxlan_port: options.vxlan_udp_port.get(),
        dont_fragment: options.dont_fragment,
        checksum: options.tunnel_csum,
        tos: options.dscp_inherit.then_some(Tos::Inherit).or(fixed_tos),
    })
}
