//! What the firewall must know of a segment besides its live ports, in order to switch it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use net_support::Gather;
use neutron_types::LocalVlan;
use ovs_lib::flow::OfPort;

/// A port on a local VLAN that is not a live port of the policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Bystander {
    /// A VIF that has lost its filter, but not yet its tag. It must be sent nothing meanwhile.
    Shut,
    /// An access port that is not Neutron's. It is switched like one without port security.
    Foreign,
    /// A trunk that is not Neutron's. It is switched like the uplink.
    Trunk,
}

/// What the integration bridge's IGMP and MLD snooping has learned, and how it is set up.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snooping {
    /// The ports that have joined each group.
    pub groups: BTreeMap<(LocalVlan, IpAddr), BTreeSet<OfPort>>,
    /// The ports that queries have come from, which get every group.
    pub routers: BTreeSet<(LocalVlan, OfPort)>,
    /// `igmp_flood`: the uplinks get every group too.
    pub floods_uplinks: bool,
    /// `igmp_flood_unregistered`: a group that no one has joined goes to everyone.
    pub floods_unregistered: bool,
}

impl Snooping {
    pub(super) fn groups_of(
        &self,
        vlan: LocalVlan,
    ) -> impl Iterator<Item = (IpAddr, &BTreeSet<OfPort>)> {
        let all = (vlan, IpAddr::from([0; 4]))..=(vlan, IpAddr::from([0xff; 16]));
        self.groups.range(all).map(|(&(_, group), listeners)| (group, listeners))
    }

    /// The segments whose multicast goes elsewhere by `other`, or `None` if any may.
    pub(super) fn differences(&self, other: &Self) -> Option<BTreeSet<LocalVlan>> {
        let options = |it: &Self| (it.floods_uplinks, it.floods_unregistered);
        let keys = self.groups.keys().chain(other.groups.keys());
        let groups = keys.filter(|key| self.groups.get(key) != other.groups.get(key));
        let routers = self.routers.symmetric_difference(&other.routers);
        let segments = groups.map(|&(vlan, _)| vlan).chain(routers.map(|&(vlan, _)| vlan));
        (options(self) == options(other)).then(|| segments.gather())
    }
}
