//! The ports that are on a local VLAN without being wired to it, which the firewall must switch around.

use std::collections::BTreeSet;

use agent_pipeline::firewall::{Bystander, Driver};
use net_support::Gather;
use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::Vif;

use super::Firewall;
use crate::host::View;
use crate::host::vifs::access_vlan;

impl Firewall {
    /// Says whether a port's VIF is on the wrong VLAN, and if so which driver it has kept.
    pub(crate) fn set_misplaced(&mut self, id: PortId, vif: Option<(&Vif, Option<Driver>)>) {
        match vif.and_then(|(vif, kept)| self.exposure(vif, kept)) {
            Some(place) => self.misplaced.insert(id, place),
            None => self.misplaced.remove(&id),
        };
    }

    pub(super) fn bystanders(&self, view: &View) -> BTreeSet<(LocalVlan, Bystander, OfPort)> {
        let unusable = view.vifs.unusable().iter().filter_map(|vif| self.exposure(vif, None));
        let shut = self.misplaced.values().copied().chain(unusable);
        let foreign = view.vifs.foreign().iter();
        let foreign = foreign.filter_map(|&(port, vlan)| Some((vlan?, Bystander::Foreign, port)));
        let trunks = view.vifs.trunks().iter().filter(|(port, _)| !view.is_infrastructure(*port));
        let trunks = trunks.flat_map(|(port, list)| {
            let vlans = self.policy.ports().map(|(_, wired)| wired.vlan);
            let carried = vlans.filter(|vlan| list.is_empty() || list.contains(&vlan.get()));
            carried.map(|vlan| (vlan, Bystander::Trunk, *port))
        });
        shut.map(|(vlan, port)| (vlan, Bystander::Shut, port)).chain(foreign).chain(trunks).gather()
    }

    /// iptables goes on filtering a VIF until the VIF is off its VLAN, but its flows go at once.
    fn exposure(&self, vif: &Vif, kept: Option<Driver>) -> Option<(LocalVlan, OfPort)> {
        let driver = self.driver_of(vif, kept);
        let has_flows = driver.map_or(self.uses(Driver::OpenFlow), |it| it == Driver::OpenFlow);
        access_vlan(&vif.vlan).filter(|_| has_flows).zip(vif.ofport)
    }
}
