//! The state, as the operator's subcommands tell it.

use std::collections::BTreeMap;
use std::time::Duration;

use neutron_types::NetworkId;
use tokio::time::Instant;

use super::{Found, Identity, Pacing, State, Step};
use crate::neutron::Snapshot;

/// How a network is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Served,
    /// Its details, its DHCP port or its first turn with the driver are still to come.
    Waiting,
    /// Some step is being retried. The rest may well be served.
    Failing,
    /// It is down, or has no subnet with DHCP.
    Idle,
    Leaving,
}

impl Phase {
    pub(crate) const ALL: [Self; 5] =
        [Self::Served, Self::Waiting, Self::Failing, Self::Idle, Self::Leaving];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Served => "served",
            Self::Waiting => "waiting",
            Self::Failing => "failing",
            Self::Idle => "idle",
            Self::Leaving => "leaving",
        }
    }
}

pub(crate) struct Summary {
    pub(crate) phase: Phase,
    pub(crate) ports: usize,
    /// The latest failure, while it is failing.
    pub(crate) error: Option<String>,
}

impl State {
    /// What a new agent would do first for a network that is on its host, and scheduled to it.
    pub(crate) fn first_step(
        identity: Identity,
        pacing: Pacing,
        snapshot: Snapshot,
    ) -> Option<Step> {
        let id = snapshot.layout.network.id;
        let mut state = Self::new(identity, pacing, &[Found { network: id, is_served: true }]);
        let started = state.shared.clock.advance();
        state.networks.get_mut(&id)?.listed(snapshot, started, &mut state.shared);
        state.next_step(id, Instant::now())
    }

    pub(crate) fn summaries(&self) -> BTreeMap<NetworkId, Summary> {
        self.networks.iter().map(|(&id, network)| (id, network.summary())).collect()
    }

    /// That the first sync is complete, which it then stays, or what it waits for.
    pub(crate) fn first_sync(&self) -> Result<String, String> {
        match self.unsettled.as_ref().map(|networks| networks.len()) {
            None => Err("the server has yet to list this host's networks".into()),
            Some(0) => Ok("complete".into()),
            Some(count) => Err(format!("networks yet to be served: {count}")),
        }
    }

    /// How long ago the agent last had all the server's state, and how often it compares.
    pub(crate) fn freshness(&self) -> (Option<Duration>, Duration) {
        (self.in_step.map(|since| since.elapsed()), self.comparison_interval)
    }

    /// Why the last call for the list of networks failed, if it did.
    pub(crate) fn sync_failure(&self) -> Option<&str> {
        self.sync_failure.as_deref()
    }

    pub(crate) fn queue_depths(&self) -> [(&'static str, usize); 2] {
        [("networks", self.turns.busy()), ("ready_reports", self.shared.ready.len())]
    }
}
