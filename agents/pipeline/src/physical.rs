//! A physical bridge: it switches for its uplink, and translates what the integration bridge sends.

use neutron_types::LocalVlan;
use ovs_lib::flow::{Action, Flow, Match, OfPort, TableId};

use crate::common::{any, drop, from, goto, normal};
use crate::dvr::Routing;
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

    /// Its packets, as they come over `link` from their physical bridge.
    pub(crate) fn arriving(self, link: OfPort) -> Match {
        self.provider_vlan.map_or_else(|| from(link).untagged(), |tag| from(link).vlan(tag))
    }

    /// Moves such a packet to the local VLAN.
    pub(crate) fn localize(self) -> impl Iterator<Item = Action> {
        let push = self.provider_vlan.is_none().then(Action::push_vlan);
        push.into_iter().chain([Action::set_vlan(self.vlan.get())])
    }
}

/// Ordinary switching, which the host's own addresses on this bridge depend on.
pub fn base() -> Vec<Flow> {
    vec![normal(phys::CLASSIFY, 0, any())]
}

/// Drops what comes from the integration bridge, unless a [`segment`] claims it. That bridge
/// floods every local VLAN to every link.
pub fn link(link: OfPort, routing: Routing) -> Vec<Flow> {
    let detour = (routing == Routing::Distributed)
        .then(|| goto(phys::CLASSIFY, 2, from(link), phys::DVR_OUT));
    detour.into_iter().chain([drop(translation_table(routing), 2, from(link))]).collect()
}

/// Moves what comes from the integration bridge on a local VLAN to its `segment`.
pub fn segment(link: OfPort, segment: ProviderSegment, routing: Routing) -> Flow {
    let translate = segment.provider_vlan.map_or(Action::PopVlan, Action::set_vlan);
    let matches = from(link).vlan(segment.vlan.get());
    Flow::new(translation_table(routing), 4, matches, [translate, Action::NORMAL])
}

fn translation_table(routing: Routing) -> TableId {
    if routing == Routing::Distributed { phys::DVR_TRANSLATE } else { phys::CLASSIFY }
}
