//! Pulling versioned objects.

use neutron_types::{AddressGroupId, NetworkId, PortId, QosPolicyId, SecurityGroupId, SubnetId};
use serde_json::{Value, json};
use tracing::warn;

use super::{PluginClient, target};
use crate::cache::{PullRequest, Pulled};
use crate::resources::{Membership, Primitive, Resource, ResourceType, ResourceVersions};
use crate::{Error, Listing};

/// Which objects to pull.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Filter {
    /// These ports.
    Ports(Vec<PortId>),
    /// The ports of these networks.
    NetworkPorts(Vec<NetworkId>),
    /// The ports that are in any of these security groups.
    Members(Vec<SecurityGroupId>),
    /// These networks.
    Networks(Vec<NetworkId>),
    /// These security groups, with their rules.
    SecurityGroups(Vec<SecurityGroupId>),
    /// These address groups.
    AddressGroups(Vec<AddressGroupId>),
    /// These QoS policies.
    QosPolicies(Vec<QosPolicyId>),
    /// These subnets.
    Subnets(Vec<SubnetId>),
    /// The subnets of these networks.
    NetworkSubnets(Vec<NetworkId>),
    /// Every packet log in the cloud, enabled or not.
    AllLogs,
    /// Every association of a local IP in the cloud.
    AllLocalIpAssociations,
    /// The associations of local IPs with these ports.
    LocalIpAssociations(Vec<PortId>),
}

impl Filter {
    /// The type to pull, and unless all are wanted, the field and values to filter by.
    pub(super) fn parts(&self) -> (ResourceType, Option<(&'static str, Value)>) {
        use ResourceType as Type;
        let (kind, field, values) = match self {
            Self::Ports(ids) => (Type::Port, "id", json!(ids)),
            Self::NetworkPorts(ids) => (Type::Port, "network_id", json!(ids)),
            Self::Members(ids) => (Type::Port, "security_group_ids", json!(ids)),
            Self::Networks(ids) => (Type::Network, "id", json!(ids)),
            Self::SecurityGroups(ids) => (Type::SecurityGroup, "id", json!(ids)),
            Self::AddressGroups(ids) => (Type::AddressGroup, "id", json!(ids)),
            Self::QosPolicies(ids) => (Type::QosPolicy, "id", json!(ids)),
            Self::Subnets(ids) => (Type::Subnet, "id", json!(ids)),
            Self::NetworkSubnets(ids) => (Type::Subnet, "network_id", json!(ids)),
            Self::LocalIpAssociations(ids) => {
                (Type::LocalIpAssociation, "fixed_port_id", json!(ids))
            }
            Self::AllLogs => return (Type::Log, None),
            Self::AllLocalIpAssociations => return (Type::LocalIpAssociation, None),
        };
        (kind, Some((field, values)))
    }
}

impl PluginClient {
    /// The server's object versions, which this client learns from everything that it pulls.
    pub fn versions(&self) -> ResourceVersions {
        self.versions.clone()
    }

    /// Learns what versions it can from one of this host's ports, its network and its groups.
    ///
    /// Doing so before subscribing saves queues. Nothing else depends on it.
    pub async fn discover_versions(&self) -> Result<ResourceVersions, Error> {
        let ports = self.ports_on_host().await?.items;
        let sample = ports.iter().max_by_key(|port| port.device_owner.starts_with("compute:"));
        let filter = Filter::Ports(sample.iter().map(|port| port.id).collect());
        if let Some(Resource::Port(port)) = self.bulk_pull(&filter).await?.items.pop() {
            let network = Filter::Networks(vec![port.network_id]);
            let groups = Filter::SecurityGroups(port.security_groups);
            tokio::try_join!(self.bulk_pull(&network), self.bulk_pull(&groups))?;
        }
        Ok(self.versions())
    }

    /// Fetches objects, at the server's own versions. It changes nothing on the server.
    pub async fn bulk_pull(&self, filter: &Filter) -> Result<Listing<Resource>, Error> {
        let (kind, condition) = filter.parts();
        let mut listing = Listing::default();
        let filters = match condition {
            // The server would answer an empty list of groups with every port in the cloud.
            Some((_, values)) if values == json!([]) => return Ok(listing),
            Some((field, values)) => json!({field: values}),
            None => json!({}),
        };
        let args = json!({"resource_type": kind, "version": null, "filter_kwargs": filters});
        let reply = self.transport.call_raw(&target(1), "bulk_pull", &args).await?;
        let objects: Vec<Primitive<'_>> =
            reply.parse().map_err(|error| Error::invalid("reply to bulk_pull", error))?;
        for object in objects {
            object.note_versions(&self.versions);
            match object.read() {
                Ok(resource) => listing.items.push(resource),
                Err(malformed) => listing.malformed.push(malformed),
            }
        }
        Ok(listing)
    }

    /// The ports that are in any of these groups. That costs the server a quarter of what
    /// [`bulk_pull`](Self::bulk_pull) does, and the reply is smaller still.
    pub async fn members(&self, groups: &[SecurityGroupId]) -> Result<Listing<Membership>, Error> {
        // The server would answer with every port in the cloud.
        if groups.is_empty() {
            return Ok(Listing::default());
        }
        self.call(0, "get_ports", json!({"filters": {"security_groups": groups}})).await
    }

    async fn fetch(&self, filter: &Filter) -> Result<Listing<Resource>, Error> {
        let Filter::Members(groups) = filter else { return self.bulk_pull(filter).await };
        let Listing { items, malformed } = self.members(groups).await?;
        Ok(Listing { items: items.into_iter().map(Resource::Membership).collect(), malformed })
    }

    /// Carries out a cache's request, after the pause that it asks for, and logs a failure.
    ///
    /// An object that cannot be read is logged and left out. The cache then treats it as
    /// absent, which allows no traffic.
    pub async fn pull(&self, request: &PullRequest) -> Result<Pulled, Error> {
        if !request.pause().is_zero() {
            tokio::time::sleep(request.pause()).await;
        }
        let (kind, ..) = request.filter().parts();
        let listing = self.fetch(request.filter()).await.inspect_err(|error| match error {
            // These have been logged where they happened.
            Error::Closed | Error::Unavailable(_) | Error::Broker(_) => {}
            _ => warn!("cannot pull {kind} objects, will ask again: {error}"),
        })?;
        for malformed in &listing.malformed {
            warn!("treated as absent: {kind} {malformed}");
        }
        Ok(listing.items)
    }
}
