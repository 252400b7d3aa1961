//! The host's load, kept as a running sum so that reading it costs nothing for each network.

use std::collections::HashMap;

use neutron_types::NetworkId;

use crate::neutron::Load;

#[derive(Default)]
pub(super) struct Census {
    shares: HashMap<NetworkId, Load>,
    total: Load,
}

impl Census {
    /// Replaces a network's share. One that is not on the host has none.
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
