//! What the operator's subcommands read from the state.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dhcp_driver::Port;
use net_support::Gather;
use neutron_types::NetworkId;

use super::{ExistingNetwork, HostIdentity, NetworkPorts, Pacing, State, Step, Summary};
use crate::neutron::Snapshot;

impl State {
    /// What a new agent would do first for a network that is on its host, and scheduled to it.
    pub(crate) fn first_step(
        identity: HostIdentity,
        pacing: Pacing,
        snapshot: Snapshot,
        now: Instant,
    ) -> Option<Step> {
        let id = snapshot.info.network.id;
        let mut state =
            Self::new(identity, pacing, &[ExistingNetwork { network: id, is_served: true }]);
        let started = state.shared.clock.advance();
        state.networks.get_mut(&id)?.listed(snapshot, started, now, &mut state.shared);
        state.next_step(id, now)
    }

    pub(crate) fn summaries(&self) -> BTreeMap<NetworkId, Summary> {
        self.networks.iter().map(|(&id, network)| (id, network.summary())).gather()
    }

    /// The ports that are `wanted`, in each network that has any.
    pub(crate) fn ports(&self, wanted: impl Fn(NetworkId, &Port) -> bool) -> Vec<NetworkPorts> {
        let all = self.networks.iter().map(|(&id, it)| it.ports(|port| wanted(id, port)));
        let mut found = Vec::from_iter(all.filter(|network| !network.ports.is_empty()));
        found.sort_by_key(|network| network.id);
        found
    }

    pub(crate) fn is_disabled(&self) -> bool {
        self.admin_state.is_disabled
    }

    /// Whether the first sync is complete, or what it waits for. Once complete, it stays complete.
    pub(crate) fn first_sync(&self) -> Result<String, String> {
        match self.unsettled.as_ref().map(|networks| networks.len()) {
            None => Err("the server has yet to list this host's networks".into()),
            Some(0) => Ok("complete".into()),
            Some(count) => Err(format!("networks yet to be served: {count}")),
        }
    }

    /// How long ago the agent last had all the server's state, and how often it compares.
    pub(crate) fn freshness(&self, now: Instant) -> (Option<Duration>, Duration) {
        (self.in_sync_at.map(|since| now - since), self.comparison_interval)
    }

    /// Why the last call for the list of networks failed, if it did.
    pub(crate) fn sync_failure(&self) -> Option<&str> {
        self.sync_failure.as_deref()
    }

    pub(crate) fn queue_depths(&self) -> [(&'static str, usize); 2] {
        [("networks", self.queue.busy()), ("ready_reports", self.shared.ready.len())]
    }
}
