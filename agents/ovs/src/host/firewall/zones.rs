//! The conntrack zones that the OpenFlow firewall uses, and the flows that count for them.

use std::collections::{BTreeMap, BTreeSet};

use agent_pipeline::firewall::{Changes, Driver, Policy};
use agent_pipeline::{Ledger, Owner, conntrack};
use net_support::Gather;
use neutron_types::{LocalVlan, NetworkId};

use crate::host::View;

/// The zones that the OpenFlow firewall uses, and each one's network.
pub(crate) type Zones = BTreeMap<LocalVlan, NetworkId>;

#[derive(Debug, Default)]
pub(super) struct ZoneFlows {
    pub(super) zones: Zones,
    crowded: BTreeSet<LocalVlan>,
}

impl ZoneFlows {
    pub(super) fn update(
        &mut self,
        view: &View,
        policy: &Policy,
        changes: &Changes,
        crowded: &BTreeSet<LocalVlan>,
        ledger: &mut Ledger,
    ) {
        if self.crowded == *crowded && changes.ports().next().is_none() {
            return;
        }
        let ports = policy.ports().map(|(_, port)| port);
        let filtered = ports.filter(|port| policy.filters_with(port, Driver::OpenFlow));
        let zones: Zones = filtered
            .filter_map(|port| Some((port.vlan, view.vlans.segment(port.vlan)?.network)))
            .gather();
        for &gone in self.zones.keys().filter(|zone| !zones.contains_key(zone)) {
            ledger.remove(Owner::Zone(gone));
            ledger.remove(Owner::Probe(gone));
        }
        for &zone in zones.keys() {
            if !self.zones.contains_key(&zone) {
                ledger.set(Owner::Zone(zone), [conntrack::counter(zone)]);
            }
            let probe = crowded.contains(&zone).then(|| conntrack::probe(zone));
            ledger.set(Owner::Probe(zone), probe.unwrap_or_default());
        }
        (self.zones, self.crowded) = (zones, crowded.clone());
    }
}
