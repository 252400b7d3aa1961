//! A physical bridge: it switches for its uplink, and translates what the integration bridge sends.

use neutron_types::LocalVlan;
use ovs_lib::flow::{Action, Flow, OfPort};

use crate::common::{any, drop, from, normal};
use crate::tables::phys;

/// A flat or VLAN segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProviderSegment {
    pub(crate) vlan: LocalVlan,
    pub(crate) provider_vlan: Option<u16>,
}

impl ProviderSegment {
    /// A segment with this local VLAN, and this tag on the wire. A flat one has no tag.
    pub fn new(vlan: LocalVlan, provider_vlan: Option<u16>) -> Self {
        Self { vlan, provider_vlan }
    }
}

/// Ordinary switching, which the host's own addresses on this bridge depend on.
pub fn base() -> Vec<Flow> {
    vec![normal(phys::CLASSIFY, 0, any())]
}

/// Drops what comes from the integration bridge, unless a [`segment`] claims it. That bridge
/// floods every local VLAN to every link.
pub fn link(link: OfPort) -> Flow {
    drop(phys::CLASSIFY, 2, from(link))
}

/// Moves what comes from the integration bridge on a local VLAN to its `segment`.
pub fn segment(link: OfPort, segment: ProviderSegment) -> Flow {
    let translate = segment.provider_vlan.map_or(Action::PopVlan, Action::set_vlan);
    let matches = from(link).vlan(segment.vlan.get());
    Flow::new(phys::CLASSIFY, 4, matches, [translate, Action::NORMAL])
}
