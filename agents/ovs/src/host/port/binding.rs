//! What Neutron's record of a port means for this host.

use agent_pipeline::firewall::OverLimit;
use agent_rpc::resources::{Port, PortStatus};
use neutron_types::{LocalVlan, NetworkType, SegmentationId, TunnelType};
use vlan_manager::Segment;

use crate::config::{BridgeId, Layout};

/// Why a VIF carries no traffic.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Dead {
    #[error("Neutron has no such port")]
    Unknown,
    #[error("it is not bound")]
    Unbound,
    #[error("it is bound to another host")]
    Elsewhere,
    /// Its binding was activated on another host while it was plugged here, so its VIF must go.
    #[error("it is bound to another host")]
    Evicted,
    #[error("it is administratively down")]
    AdminDown,
    #[error("its network is of type {0}, which this host does not carry")]
    NetworkType(NetworkType),
    #[error("its physical network {0:?} is not in bridge_mappings")]
    Unmapped(String),
    #[error("its segment has no valid segmentation id")]
    SegmentationId,
    #[error(transparent)]
    Vlan(#[from] vlan_manager::Error),
    #[error(transparent)]
    Policy(#[from] OverLimit),
}

impl Dead {
    /// Whether the server expects the port to work here, so that this is a fault.
    pub(crate) fn is_failure(&self) -> bool {
        !matches!(
            self,
            Self::Unknown | Self::Unbound | Self::Elsewhere | Self::Evicted | Self::AdminDown
        )
    }
}

/// How a segment leaves this host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Path {
    Local,
    /// Through a physical bridge, with this tag unless the segment is flat.
    Provider(BridgeId, Option<u16>),
    Tunnel(BridgeId, TunnelType, SegmentationId),
}

impl Path {
    pub(crate) fn of(segment: &Segment, layout: &Layout) -> Result<Self, Dead> {
        let physical_bridge = || {
            let network = segment.physical_network.as_deref().unwrap_or_default();
            layout.physical_bridge(network).ok_or_else(|| Dead::Unmapped(network.into()))
        };
        let unsupported = || Dead::NetworkType(segment.network_type.clone());
        match segment.network_type {
            NetworkType::Local => Ok(Self::Local),
            NetworkType::Flat => Ok(Self::Provider(physical_bridge()?, None)),
            NetworkType::Vlan => {
                let tag =
                    segment.segmentation_id.and_then(|id| LocalVlan::new(id.0.try_into().ok()?));
                Ok(Self::Provider(physical_bridge()?, Some(tag.ok_or(Dead::SegmentationId)?.get())))
            }
            NetworkType::Tunnel(kind) => {
                let overlay =
                    layout.overlay.as_ref().filter(|overlay| overlay.types.contains(&kind));
                let key = segment.segmentation_id.ok_or(Dead::SegmentationId)?;
                Ok(Self::Tunnel(overlay.ok_or_else(unsupported)?.bridge, kind, key))
            }
            _ => Err(unsupported()),
        }
    }

    pub(crate) fn bridge(self) -> Option<BridgeId> {
        match self {
            Self::Local => None,
            Self::Provider(bridge, _) | Self::Tunnel(bridge, ..) => Some(bridge),
        }
    }
}

/// The owners of ports that are plugged on several hosts at once.
pub(crate) const REPLICATED: [&str; 3] = [
    "network:router_interface_distributed",
    "network:ha_router_replicated_interface",
    "network:router_centralized_snat",
];

/// This host's part in a port's life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    /// The port is bound here.
    Bound,
    /// It is bound here, and its instance is migrating away.
    Leaving,
    /// Its instance is migrating here. It is wired early, so that it works the moment it resumes.
    Arriving,
    /// It belongs to a distributed or HA router, which has it on several hosts at once.
    Replicated,
    /// It is bound elsewhere, but is no instance's, and those follow whoever plugs them.
    Visiting,
}

impl Presence {
    fn of(port: &Port, host: &str) -> Result<Self, Dead> {
        let is_bound = is_bound_to(port, host);
        // An inactive binding says nothing. A finished migration leaves one at its source and an
        // aborted one at its target, and the server tells no one when Nova deletes it.
        match port.active_binding().and_then(|active| active.migrating_to.as_deref()) {
            _ if REPLICATED.contains(&port.device_owner.as_str()) => Ok(Self::Replicated),
            Some(target) if is_bound && target != host => Ok(Self::Leaving),
            _ if is_bound => Ok(Self::Bound),
            _ if !port.is_compute() => Ok(Self::Visiting),
            Some(target) if target == host => Ok(Self::Arriving),
            _ => Err(Dead::Elsewhere),
        }
    }
}

/// Whether a port is plugged on every host of its router, and bound to whichever is active.
pub(crate) fn moves_with_its_router(port: &Port) -> bool {
    const OWNERS: [&str; 3] = [
        "network:ha_router_replicated_interface",
        "network:router_gateway",
        "network:router_centralized_snat",
    ];
    OWNERS.contains(&port.device_owner.as_str())
}

/// Whether a port has a host, for which the server has yet to try its drivers.
pub(super) fn is_being_bound(port: &Port) -> bool {
    port.active_binding().is_some_and(|it| !it.host.is_empty() && it.vif_type == "unbound")
}

pub(crate) fn is_bound_to(port: &Port, host: &str) -> bool {
    port.active_binding().is_some_and(|binding| binding.host == host)
}

/// Whether the server has a port active, and no other host can be the reason.
pub(crate) fn is_active_on(port: &Port, host: &str) -> bool {
    port.status == PortStatus::Active && Presence::of(port, host) == Ok(Presence::Bound)
}

/// This host's part in a bound port, if Neutron wants the port working here.
pub(crate) fn presence_of(port: &Port, host: &str) -> Result<Presence, Dead> {
    let presence = Presence::of(port, host)?;
    if port.admin_state_up { Ok(presence) } else { Err(Dead::AdminDown) }
}
