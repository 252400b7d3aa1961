//! The interface between a DHCP agent and whatever serves the leases.

use std::collections::BTreeSet;

use async_trait::async_trait;
use neutron_types::{NetworkId, SegmentationId, SubnetId};

use crate::{Error, Network};

/// Serves DHCP, DNS and metadata for networks on this host.
///
/// Every method states a goal, not a step: it can be called whatever is on the host, and again
/// after an error. Calls for different networks run side by side, and calls for one network take
/// turns. Dropping the driver stops nothing.
#[async_trait]
pub trait DhcpDriver: Send + Sync {
    /// Inspects all that the host has for this network, and makes it right with the least
    /// disturbance. On success, and with [`Error::Metadata`], every port is being served.
    ///
    /// Servers that are no longer in [`Network::servers`] are removed.
    async fn enable(&self, network: &Network) -> Result<Outcome, Error>;

    /// Has the result of [`enable`](Self::enable), but trusts that the namespace and devices are
    /// as the last call left them. For a change to ports this starts no process.
    async fn reload_allocations(&self, network: &Network) -> Result<Outcome, Error>;

    /// Like [`enable`](Self::enable), but replaces the DHCP servers even if they are right.
    async fn restart(&self, network: &Network) -> Result<Outcome, Error>;

    /// After a call has failed, the subnets whose ports are served all the same, as `network` has
    /// them. It changes nothing. A driver that cannot tell names none.
    async fn served_subnets(&self, _network: &Network) -> BTreeSet<SubnetId> {
        BTreeSet::new()
    }

    /// Removes all that the host has for this network, if anything.
    ///
    /// Returns the segmentation ids of the segments that had a server, which name their ports.
    async fn disable(&self, network: NetworkId) -> Result<Vec<SegmentationId>, Error>;

    /// The networks that have state on this host, whoever left it.
    async fn existing_networks(&self) -> Result<BTreeSet<NetworkId>, Error>;
}

/// The most disturbing thing that was done to a network's DHCP servers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Outcome {
    /// They were running, with the right data.
    Unchanged,
    /// A running server was given new data.
    Reloaded,
    /// A server was started where none ran.
    Started,
    /// A running server was replaced.
    Restarted,
}
