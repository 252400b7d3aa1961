//! Ports that the server has active here, but that are not on the switch.
//!
//! One that was unplugged while no agent ran leaves no trace on the host, so the server is asked.

use agent_rpc::api;
use agent_rpc::resources::PortStatus;
use neutron_types::PortId;
use tracing::info;

use super::binding::is_active_on;
use super::{Host, Request};

impl Host {
    /// The call for the host's active ports, if it is due.
    pub(crate) fn start_roll_call(&mut self) -> Option<Request> {
        (self.is_synced && std::mem::take(&mut self.is_roll_call_due)).then_some(Request::RollCall)
    }

    /// Calls the roll again if it failed, or if a push has since made an absent port active.
    pub(super) fn review_absentees(&mut self) {
        let is_absent =
            self.cache.ports().any(|it| is_active_on(it, &self.name) && self.lacks(it.id));
        self.is_roll_call_due |= is_absent || std::mem::take(&mut self.has_roll_call_failed);
    }

    pub(super) fn finish_roll_call(&mut self, ports: Option<Vec<api::Port>>) {
        self.has_roll_call_failed = ports.is_none();
        for port in ports.into_iter().flatten() {
            let is_ours = port.host == self.name && is_an_ovs_agents(&port);
            if is_ours && port.status == PortStatus::Active && self.lacks(port.id) {
                info!("port {} is active on the server, but is not on the switch", port.id);
                self.status.down(port.id);
            }
        }
    }

    fn lacks(&self, port: PortId) -> bool {
        !(self.ports.contains_key(&port) || self.vifs.is_in_trunk(port) || self.status.has(port))
    }
}

/// A host may also have ports of an SR-IOV agent, or of OVN, whose VIF type is `ovs` too.
pub(super) fn is_an_ovs_agents(port: &api::Port) -> bool {
    port.vif_details.bound_drivers.values().any(|driver| driver == "openvswitch")
}
