//! Ports that the server has active here, but that are not on the switch.
//!
//! A port that was unplugged while no agent ran leaves no trace on the host, so the server is asked.

use agent_rpc::api;
use agent_rpc::resources::PortStatus;
use neutron_types::PortId;
use tracing::info;

use crate::host::port::is_active_on;
use crate::host::{Host, Request};

/// The state of the call for the host's active ports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Absentees {
    #[default]
    Due,
    Asked,
    /// It is repeated with the next resync or whole comparison.
    Failed,
}

impl Host {
    pub(in crate::host) fn ask_for_active_ports(&mut self) -> Option<Request> {
        let is_due = self.is_synced && self.absentees == Absentees::Due;
        is_due.then(|| {
            self.absentees = Absentees::Asked;
            Request::ActivePorts
        })
    }

    /// Asks again if the last call failed, or if a push has since made an absent port active.
    pub(in crate::host) fn review_absentees(&mut self, is_whole_comparison: bool) {
        let mut ports = self.view.world.cache.ports().filter(|_| is_whole_comparison);
        let is_absent = ports.any(|it| is_active_on(it, &self.view.host) && self.lacks(it.id));
        if is_absent || self.absentees == Absentees::Failed {
            self.absentees = Absentees::Due;
        }
    }

    pub(in crate::host) fn report_absentees(&mut self, active: Option<Vec<api::Port>>) {
        let Some(ports) = active else { return self.absentees = Absentees::Failed };
        for port in ports {
            let is_ours = port.host == self.view.host && is_an_ovs_agents(&port);
            if is_ours && port.status == PortStatus::Active && self.lacks(port.id) {
                info!("port {} is active on the server, but is not on the switch", port.id);
                self.reports.queue.down(port.id);
            }
        }
    }

    fn lacks(&self, port: PortId) -> bool {
        !(self.view.vifs.plug(port).is_some()
            || self.placer.attachments.contains(port)
            || self.reports.queue.has(port))
    }
}

/// A host may also have ports of an SR-IOV agent, or of OVN, whose VIF type is `ovs` too.
pub(crate) fn is_an_ovs_agents(port: &api::Port) -> bool {
    port.vif_details.bound_drivers.values().any(|driver| driver == "openvswitch")
}
