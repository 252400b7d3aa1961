//! The interface between a DHCP agent and whatever serves the leases.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::SystemTime;

use async_trait::async_trait;
use neutron_types::{NetworkId, PortId, SegmentationId, SubnetId};

use crate::{Error, IpVersion, Network};

/// Serves DHCP, DNS and metadata for networks on this host.
///
/// Every method states a goal, not a step: it can be called whatever is on the host, and again
/// after an error. Calls for different networks run side by side, and calls for one network run one
/// after another. Dropping the driver stops nothing.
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

    /// Supervises the DHCP servers that already run, and returns their networks. The agent calls
    /// this once, at its start, and attends first to the existing networks that are not named.
    async fn supervise_existing(&self) -> Result<BTreeSet<NetworkId>, Error> {
        Ok(BTreeSet::new())
    }

    /// What runs for each network that has state on this host. It changes nothing.
    async fn inventory(&self) -> Result<BTreeMap<NetworkId, Presence>, Error> {
        Ok(BTreeMap::new())
    }

    /// What [`enable`](Self::enable) would change, in lines for an operator. It changes nothing, so
    /// it is safe beside another agent.
    async fn preview(&self, _network: &Network) -> Result<Vec<String>, Error> {
        Ok(vec!["the driver cannot say what it would change".into()])
    }

    /// How the host serves each port of `network`, which is what the driver was last given. It
    /// changes nothing. A driver that cannot tell names no port.
    async fn ports(&self, _network: &Network) -> Result<BTreeMap<PortId, PortService>, Error> {
        Ok(BTreeMap::new())
    }

    /// What is wrong with each supervised daemon that does not answer, or could not be brought
    /// back. Each probe of the agent calls this, so it must be quick.
    async fn faults(&self) -> Vec<(NetworkId, String)> {
        Vec::new()
    }

    /// Stores `seal`, which is one word, beside what the host has for the network. By that word the
    /// agent names what the driver was last given, so that it can trust a saved copy.
    ///
    /// A driver that implements this also implements [`unseal`](Self::unseal) and
    /// [`seals`](Self::seals).
    async fn seal(&self, _network: NetworkId, _seal: &str) -> Result<(), Error> {
        Ok(())
    }

    /// Withdraws the network's seal, if it has one. The agent calls this before it gives the driver
    /// anything newer, and gives nothing if it fails, so it should work on a full disk.
    async fn unseal(&self, _network: NetworkId) -> Result<(), Error> {
        Ok(())
    }

    /// The seal of each network that has not changed since it was sealed. An agent that knows
    /// nothing of seals may have run meanwhile, and the driver must notice its work.
    ///
    /// A driver that cannot show this returns `None`, and the agent then saves no state.
    async fn seals(&self) -> Result<Option<BTreeMap<NetworkId, String>>, Error> {
        Ok(None)
    }

    /// Like [`enable`](Self::enable), for a network that comes from saved state. What `network` does
    /// not account for may be newer than that state, and should be left in place.
    async fn restore(&self, network: &Network) -> Result<Outcome, Error> {
        self.enable(network).await
    }

    /// How many times a daemon has died and been started again. The count never goes down.
    fn respawns(&self) -> u64 {
        0
    }
}

/// The most disturbing thing that was done to a network's DHCP servers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Outcome {
    /// The servers were running, with the right data.
    Unchanged,
    /// A running server was given new data.
    Reloaded,
    /// A server was started where none ran.
    Started,
    /// A running server was replaced.
    Restarted,
}

/// What runs on this host for one network, whoever started it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Presence {
    /// The name of its namespace.
    pub namespace: Option<String>,
    /// The process id of each live DHCP server. A routed network has one for each local segment.
    pub dnsmasq: Vec<i32>,
    /// The process id of its metadata proxy.
    pub proxy: Option<i32>,
}

/// What the host's DHCP servers do for one port.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortService {
    /// Why each address that is not served is not.
    pub refusals: BTreeMap<IpAddr, String>,
    /// When the guest last took or renewed its lease of each address, as far as that is on record.
    pub leased_at: BTreeMap<IpAddr, SystemTime>,
    /// What the guest is told besides its address.
    pub options: Vec<OfferedOption>,
    /// The values of the port and of its subnets that were left out, each with its reason.
    pub omissions: Vec<String>,
}

/// A DHCP option that a guest gets.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct OfferedOption {
    /// Its name or number. Tags may lead it, as in [`ExtraOption`](crate::ExtraOption).
    pub name: String,
    /// Its value. An empty one means that the option is withheld.
    pub value: String,
    /// Whether it is for DHCPv4 or DHCPv6.
    pub ip_version: IpVersion,
    /// Whose choice it is.
    pub source: OptionSource,
}

impl OfferedOption {
    /// An option with this name and value.
    pub fn new(name: &str, value: &str, ip_version: IpVersion, source: OptionSource) -> Self {
        Self { name: name.into(), value: value.into(), ip_version, source }
    }
}

/// Where an [`OfferedOption`] comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OptionSource {
    /// The agent's settings.
    Settings,
    /// The port's network.
    Network,
    /// One of the port's subnets.
    Subnet(SubnetId),
    /// The port's `extra_dhcp_opts`.
    Port,
}
