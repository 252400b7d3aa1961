//! Which firewall driver filters each VIF.
//!
//! iptables sees only a VIF behind a Linux bridge, so flows filter the others. And the two drivers
//! keep connections in different zones: a VIF that changed drivers would lose those that only its
//! peer was speaking on. So it keeps the one that it has until it is plugged again.
//!
//! A trunk's parent may be behind a Linux bridge too. That bridge carries the subports' tagged
//! frames, so it gets rules that pass everything, and flows filter the parent like its subports.

use agent_pipeline::firewall::{Driver, OpenFlowFirewall};
use neutron_types::PortId;
use ovs_lib::flow::Flow;
use ovs_lib::ovsdb::Vif;
use tracing::info;

use super::Host;
use super::filter::Filter;
use crate::Error;

/// os-vif gives this name to the switch's end of the link to a VIF's Linux bridge.
const BRIDGED_PREFIX: &str = "qvo";

pub(super) fn has_linux_bridge(vif: &Vif) -> bool {
    vif.name.starts_with(BRIDGED_PREFIX)
}

/// A VIF's driver, if that is not the host's.
pub(super) fn driver_of(filter: &Filter, vif: &Vif, kept: Option<Driver>) -> Option<Driver> {
    let is_unseen = filter.uses(Driver::Hybrid) && !has_linux_bridge(vif);
    kept.or(is_unseen.then_some(Driver::OpenFlow))
}

impl Host {
    /// Fails if a VIF is filtered now. One behind a Linux bridge counts, as iptables may be unreadable.
    pub(crate) fn refuse_to_unfilter(
        &self,
        flows: &[Flow],
        has_chains: impl Fn(PortId) -> bool,
    ) -> Result<(), Error> {
        let with_flows = OpenFlowFirewall::ports_filtered_by(flows);
        let filtered = self.ports.iter().filter(|&(&id, port)| {
            let has_flows = port.vif.ofport.is_some_and(|ofport| with_flows.contains(&ofport));
            has_flows || has_chains(id) || has_linux_bridge(&port.vif)
        });
        match filtered.count() {
            0 => Ok(()),
            ports => Err(Error::WouldUnfilter { ports }),
        }
    }

    /// Finds the VIFs that only the other driver is filtering. `flows` are the integration bridge's.
    pub(crate) fn keep_drivers(&mut self, flows: &[Flow], has_chains: impl Fn(PortId) -> bool) {
        let with_flows = OpenFlowFirewall::ports_filtered_by(flows);
        for (&id, port) in self.ports.iter_mut().filter(|(_, port)| has_linux_bridge(&port.vif)) {
            let has_flows = port.vif.ofport.is_some_and(|ofport| with_flows.contains(&ofport));
            let (driver, means) = match (has_flows, has_chains(id)) {
                (true, false) if self.filter.uses(Driver::Hybrid) => (Driver::OpenFlow, "flows"),
                (false, true) if self.filter.uses(Driver::OpenFlow) => (Driver::Hybrid, "iptables"),
                _ => continue,
            };
            info!(
                "port {id} ({}) stays filtered by {means} until it is plugged again",
                port.vif.name
            );
            port.kept_driver = Some(driver);
            self.has_kept_iptables |= driver == Driver::Hybrid;
        }
        let is_parent = |id| self.trunks.as_ref().is_some_and(|it| it.instance_vif(id).is_some());
        let ports = self.ports.keys().copied();
        self.leaving_iptables = ports.filter(|&id| is_parent(id) && has_chains(id)).collect();
    }

    /// Lets go of the chains that Neutron's agent gave trunks' parents. Call it once the flows are
    /// in. Returns whether there were any, in which case their ports must be planned again.
    pub(crate) fn release_chains(&mut self) -> bool {
        let ports = std::mem::take(&mut self.leaving_iptables);
        self.dirty.extend(ports.iter().filter(|id| self.ports.contains_key(id)));
        !ports.is_empty()
    }
}
