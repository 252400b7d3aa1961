//! A Neutron port that is plugged into this host.
//!
//! ```text
//!            the server answers        iptables has        the switch confirms
//!                                       its rules                its tag
//!  Waiting ─┬────────────────► Unprotected ────┬───► Filtered ──────────────► Open ─► reported up
//!           │                    ▲             └───► Untagged ─────────────────┘
//!           ├─► Loading ─────────┘
//!           ├─► Ancillary ─► reported up
//!           └─► Dead  ◄── from any state
//! ```
//!
//! [`decide`] reads the view and says what should become of a port. [`Placer`] commits that, which
//! can fail for want of a VLAN or at a limit of the firewall. [`advance`] then takes the port to the
//! right, and back if its rules are lost or its tag is altered. An untagged or open port has no
//! gate, and only those and a filtered one are given their tags.

mod binding;
mod decide;
mod place;
mod tag;

use std::rc::Rc;

use agent_pipeline::firewall::Driver;
use agent_rpc::resources::QosPolicy;
use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::{InterfaceRow, RowId};
use vlan_manager::Segment;

pub(crate) use self::binding::{Dead, Path, Presence, is_bound_to};
pub(super) use self::binding::{REPLICATED, is_active_on, presence_of};
pub(crate) use self::decide::{filtered_port, has_linux_bridge};
pub(super) use self::place::Placer;
pub(super) use self::tag::{NETWORK_KEY, SEGMENTATION_KEY, Tagger, park};
use super::View;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum PortState {
    /// Its details have yet to come from the server.
    Waiting,
    Dead(Dead),
    /// It is on a bridge that something else switches, so it is only reported.
    Ancillary(Presence),
    /// Some of its address pairs, or of its remote groups' members, wait for a later round.
    Loading(Rc<Wiring>),
    /// Its iptables rules are not in place.
    Unprotected(Rc<Wiring>),
    /// Its filter is in place, or will be with the next bundle, and it waits for its tag.
    Filtered(Rc<Wiring>),
    /// Flows alone carry its traffic, until it has its tag.
    Untagged(Rc<Wiring>),
    /// It carries traffic, and has its tag.
    Open(Rc<Wiring>),
}

/// Where a port is on the integration bridge.
#[derive(Debug, PartialEq)]
pub(crate) struct Wiring {
    pub(crate) presence: Presence,
    pub(crate) segment: Segment,
    pub(crate) path: Path,
    pub(crate) vlan: LocalVlan,
    pub(crate) interface: RowId<InterfaceRow>,
    pub(crate) ofport: OfPort,
    pub(crate) mac: MacAddr,
    pub(crate) uplink: Option<OfPort>,
    pub(crate) is_on_several_hosts: bool,
    /// The driver that enforces its security groups, if it has any to enforce.
    pub(crate) filter: Option<Driver>,
    /// While a new policy is fetched, this is the old one.
    pub(crate) qos_policy: Option<QosPolicy>,
}

/// How far the kernel has a port's iptables rules. A port that needs none has them all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protection {
    Current,
    /// The latest update failed, and may have had changes for them.
    Outdated,
    Missing,
    Refused,
}

impl PortState {
    pub(crate) fn wiring(&self) -> Option<&Rc<Wiring>> {
        match self {
            Self::Waiting | Self::Dead(_) | Self::Ancillary(_) => None,
            Self::Loading(it)
            | Self::Unprotected(it)
            | Self::Filtered(it)
            | Self::Untagged(it)
            | Self::Open(it) => Some(it),
        }
    }

    pub(crate) fn vlan(&self) -> Option<LocalVlan> {
        self.wiring().map(|wiring| wiring.vlan)
    }

    /// This host's part in a port that should carry traffic.
    pub(crate) fn presence(&self) -> Option<Presence> {
        match self {
            Self::Ancillary(presence) => Some(*presence),
            _ => self.wiring().map(|wiring| wiring.presence),
        }
    }

    /// Whether it carries traffic.
    pub(crate) fn is_open(&self) -> bool {
        matches!(self, Self::Untagged(_) | Self::Open(_))
    }
}

/// The state of a placed port whose VIF is on the VLAN `tag`.
pub(super) fn advance(
    view: &View,
    placed: &PortState,
    tag: Option<LocalVlan>,
    protection: Protection,
) -> PortState {
    let is_safe = matches!(protection, Protection::Current | Protection::Outdated);
    match placed {
        PortState::Unprotected(wiring) if is_safe => match tag {
            Some(tag) if tag == wiring.vlan => PortState::Open(wiring.clone()),
            None if needs_only_flows(view, wiring) => PortState::Untagged(wiring.clone()),
            _ => PortState::Filtered(wiring.clone()),
        },
        other => other.clone(),
    }
}

/// Whether a port may send before the switch's database knows of its wiring. A bandwidth limit is
/// in that database, and a new VLAN must first be rid of its last segment's connections.
fn needs_only_flows(view: &View, wiring: &Wiring) -> bool {
    view.flows_switch_everything
        && wiring.qos_policy.is_none()
        && !view.vlans.fresh.get().contains(&wiring.vlan)
}
