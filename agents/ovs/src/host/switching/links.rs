//! The flows that belong to no segment: each bridge's defaults, and the entries from links and tunnels.

use std::collections::BTreeSet;

use agent_pipeline::{Ledger, Owner, integration, physical, tunnel};
use ovs_lib::flow::Flow;

use crate::config::{BridgeId, PerBridge, Role};
use crate::host::View;

pub(super) fn write(view: &View, ledgers: &mut PerBridge<Ledger>) {
    let layout = &view.layout;
    let mut physical_links = view.stray_links.get().clone();
    let mut trunks = BTreeSet::new();
    for (id, bridge) in layout.bridges.iter() {
        let (ends, mut entries) = (view.links()[id], Vec::<Flow>::new());
        let base = match bridge.role {
            Role::Integration if view.flows_switch_everything => integration::closed_base(),
            Role::Integration => integration::base(),
            Role::Tunnel => {
                trunks.extend(ends.inner);
                entries
                    .extend(ends.outer.iter().flat_map(|&end| tunnel::link(end, layout.routing)));
                let tunnels = view.tunnels.all().iter();
                entries.extend(tunnels.filter_map(|(&(kind, _), &port)| tunnel::port(port, kind)));
                tunnel::base(layout.has_arp_responder())
            }
            Role::Physical(_) => {
                physical_links.extend(ends.inner);
                entries
                    .extend(ends.outer.iter().flat_map(|&end| physical::link(end, layout.routing)));
                physical::base()
            }
            Role::Extension => {
                physical_links.extend(ends.inner);
                Vec::new()
            }
        };
        ledgers[id].set(Owner::Base, base);
        ledgers[id].set(Owner::Links, entries);
    }

    // Any other port that is no VIF may send tagged frames. Only its segments' flows may pass what
    // a physical bridge sends.
    let mut foreign = view.vifs.foreign().to_vec();
    foreign.retain(|(port, _)| !physical_links.contains(port) && !trunks.contains(port));
    trunks.extend(foreign.iter().filter(|(_, vlan)| vlan.is_none()).map(|&(port, _)| port));
    // Alone, the bridge's own port could reach only the VIFs that the agent has not seen.
    let needs_way = view.flows_switch_everything && view.has_foreign_ports();
    let switched = foreign.iter().filter(|_| needs_way);
    let switched = switched.map(|&(port, _)| integration::foreign_port(port));
    let ledger = &mut ledgers[BridgeId::INTEGRATION];
    let passes = trunks.into_iter().map(integration::trunk);
    ledger.set(Owner::Trunks, passes.chain(integration::unknown_trunks()).chain(switched));
    ledger.set(Owner::Links, physical_links.into_iter().map(integration::physical_link));
}
