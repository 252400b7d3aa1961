//! The host's load, kept as a running sum so that reading it does not visit every network.

use std::collections::HashMap;

use neutron_types::NetworkId;

use crate::neutron::Load;

#[derive(Default)]
pub(super) struct LoadTotals {
    shares: HashMap<NetworkId, Load>,
    total: Load,
}

impl LoadTotals {
    /// Replaces a network's share. A network that is not on the host has no share.
    pub(super) fn count(&mut self, network: NetworkId, share: Option<Load>) {
        let old = match share {
            Some(share) => self.shares.insert(network, share),
            None => self.shares.remove(&network),
        };
        let (total, old, new) = (self.total, old.unwrap_or_default(), share.unwrap_or_default());
        self.total = Load {
            networks: total.networks - old.networks + new.networks,
            subnets: total.subnets - old.subnets + new.subnets,
            ports: total.ports - old.ports + new.ports,
        };
    }

    pub(super) fn total(&self) -> Load {
        self.total
    }
}
