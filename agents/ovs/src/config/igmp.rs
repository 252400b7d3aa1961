//! Where multicast goes when the integration bridge snoops.
//!
//! Up to Neutron 23, snooping still flooded groups with no members, and sent all groups to the
//! other bridges. Neutron 24 added options for both, which are off by default. The same files thus
//! mean two things, and only the bridge's own record says which.

use ovs_lib::ovsdb::BridgeRow;

const NO_FLOODING: &str = "mcast-snooping-disable-flood-unregistered";
/// Present while an option asks for flooding, so that removing the option ends it.
const ASKED_FOR: &str = "neutron-agents-flood-unregistered";

#[derive(Debug, Clone, Copy)]
pub(crate) struct Igmp {
    pub(crate) snooping: bool,
    pub(super) flood: Option<bool>,
    pub(crate) flood_reports: bool,
    pub(super) flood_unregistered: Option<bool>,
}

impl Igmp {
    fn is_as_of_neutron_23(self, bridge: Option<&BridgeRow>) -> bool {
        let has_flooded = |bridge: &BridgeRow| {
            bridge.mcast_snooping_enable
                && bridge.other_config.get(NO_FLOODING).is_none_or(|value| value != "true")
                && !bridge.other_config.contains_key(ASKED_FOR)
        };
        self.snooping && self.flood_unregistered.is_none() && bridge.is_some_and(has_flooded)
    }

    pub(crate) fn floods_uplinks(self, bridge: Option<&BridgeRow>) -> bool {
        self.flood.unwrap_or(self.is_as_of_neutron_23(bridge))
    }

    pub(crate) fn floods_unregistered(self, bridge: Option<&BridgeRow>) -> bool {
        self.flood_unregistered.unwrap_or(self.is_as_of_neutron_23(bridge))
    }

    /// The keys of the bridge's `other_config`. One with no value must be absent.
    pub(crate) fn record(self, bridge: Option<&BridgeRow>) -> [(&'static str, Option<bool>); 2] {
        [
            (NO_FLOODING, Some(!self.floods_unregistered(bridge))),
            (ASKED_FOR, self.flood_unregistered.filter(|&floods| floods)),
        ]
    }
}
