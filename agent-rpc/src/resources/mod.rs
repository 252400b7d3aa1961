//! Neutron's versioned objects, as the server pushes them and as `bulk_pull` returns them.
//!
//! Only the fields that agents use are kept, and unknown ones are ignored, so objects of any
//! minor version can be read.
//!
//! The types' own serde form is not the server's. It is a plain one for saving them, which later
//! releases go on reading: a new field must have a default there.

mod local_ip;
mod log;
mod membership;
mod network;
mod port;
mod port_details;
mod qos;
mod security;
mod subnet;
#[cfg(test)]
mod tests;
mod trunk;
mod versions;

use std::fmt;
use std::ops::RangeInclusive;

use neutron_types::{
    AddressGroupId, LocalIpId, LogId, NetworkId, PortId, QosPolicyId, RuleId, SecurityGroupId,
    SubnetId, TrunkId,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use tracing::warn;

pub use self::local_ip::{LocalIp, LocalIpAssociation};
pub use self::log::{Log, LogEvent};
pub use self::membership::{Member, Membership};
pub use self::network::{Network, Segment};
pub use self::port::{AddressPair, Binding, BindingLevel, FixedIp, Port, PortStatus};
pub use self::port_details::{LocalLink, PortDetails};
pub use self::qos::{QosPolicy, QosRule};
pub use self::security::{AddressGroup, Direction, EtherType, Rule, SecurityGroup};
pub use self::subnet::Subnet;
pub use self::trunk::{SubPort, Trunk, TrunkStatus};
pub use self::versions::ResourceVersions;
use crate::lenient::or_default;
use crate::{Error, Malformed};

/// A type of object. It prints as the server's name for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ResourceType {
    /// [`Port`].
    Port,
    /// [`Network`].
    Network,
    /// [`SecurityGroup`].
    SecurityGroup,
    /// [`Rule`].
    SecurityGroupRule,
    /// [`AddressGroup`].
    AddressGroup,
    /// [`QosPolicy`].
    QosPolicy,
    /// [`Trunk`].
    Trunk,
    /// [`SubPort`].
    SubPort,
    /// [`Subnet`].
    Subnet,
    /// [`Log`].
    Log,
    /// [`LocalIpAssociation`].
    #[serde(rename = "LocalIPAssociation")]
    LocalIpAssociation,
}

impl ResourceType {
    /// From Neutron 21's version to Neutron 29's. The major version has always been 1.
    fn supported_minor_versions(self) -> RangeInclusive<u16> {
        match self {
            Self::Port => 7..=11,
            Self::Network => 1..=3,
            Self::SecurityGroup => 5..=6,
            Self::SecurityGroupRule => 2..=3,
            Self::AddressGroup => 2..=2,
            Self::QosPolicy => 10..=10,
            Self::Trunk => 1..=1,
            Self::Subnet => 1..=2,
            Self::SubPort | Self::Log | Self::LocalIpAssociation => 0..=0,
        }
    }
}

impl fmt::Display for ResourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LocalIpAssociation => f.write_str("LocalIPAssociation"),
            _ => fmt::Debug::fmt(self, f),
        }
    }
}

/// An object of any type.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resource {
    /// A port.
    Port(Box<Port>),
    /// A network.
    Network(Network),
    /// A security group.
    SecurityGroup(SecurityGroup),
    /// A security group's rule.
    Rule(Rule),
    /// An address group.
    AddressGroup(AddressGroup),
    /// A QoS policy.
    QosPolicy(QosPolicy),
    /// A trunk.
    Trunk(Trunk),
    /// A trunk's subport.
    SubPort(SubPort),
    /// A subnet.
    Subnet(Box<Subnet>),
    /// A packet log.
    Log(Box<Log>),
    /// A local IP's association with a port.
    LocalIpAssociation(Box<LocalIpAssociation>),
    /// A remote group's member. It is pulled, but never pushed: its port is.
    Membership(Membership),
}

/// The id of an object of any type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ResourceId {
    /// A port's.
    Port(PortId),
    /// A network's.
    Network(NetworkId),
    /// A security group's.
    SecurityGroup(SecurityGroupId),
    /// A rule's.
    Rule(RuleId),
    /// An address group's.
    AddressGroup(AddressGroupId),
    /// A QoS policy's.
    QosPolicy(QosPolicyId),
    /// A trunk's.
    Trunk(TrunkId),
    /// A subport's: its trunk and its port.
    SubPort(TrunkId, PortId),
    /// A subnet's.
    Subnet(SubnetId),
    /// A packet log's.
    Log(LogId),
    /// An association's: its local IP and its port.
    LocalIpAssociation(LocalIpId, PortId),
}

/// News of one object. Pushes can be repeated, and can overtake each other.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Push {
    /// It was created or changed, and is now like this.
    Updated(Resource),
    /// It was deleted.
    Deleted(ResourceId),
    /// It was created or changed, but could not be read. This has been logged.
    Unreadable(ResourceId),
}

/// An object as it travels, with its fields not yet read.
#[derive(Deserialize)]
pub(crate) struct Primitive<'a> {
    #[serde(rename = "versioned_object.name")]
    kind: ResourceType,
    #[serde(rename = "versioned_object.version")]
    version: &'a str,
    #[serde(rename = "versioned_object.data", borrow)]
    data: &'a RawValue,
}

impl Primitive<'_> {
    pub(crate) fn read(&self) -> Result<Resource, Malformed> {
        self.read_fields().map_err(|error| Malformed::new(self.data, &error))
    }

    fn read_fields(&self) -> serde_json::Result<Resource> {
        use serde_json::from_str;
        let data = self.data.get();
        Ok(match self.kind {
            ResourceType::Port => {
                Resource::Port(Box::new(from_str::<port::PortFields<'_>>(data)?.into()))
            }
            ResourceType::Network => {
                Resource::Network(from_str::<network::NetworkFields>(data)?.into())
            }
            ResourceType::SecurityGroup => {
                Resource::SecurityGroup(from_str::<security::GroupFields<'_>>(data)?.into())
            }
            ResourceType::SecurityGroupRule => {
                Resource::Rule(from_str::<security::RuleFields>(data)?.into())
            }
            ResourceType::AddressGroup => {
                Resource::AddressGroup(from_str::<security::AddressGroupFields>(data)?.into())
            }
            ResourceType::QosPolicy => {
                Resource::QosPolicy(from_str::<qos::PolicyFields>(data)?.into())
            }
            ResourceType::Trunk => Resource::Trunk(from_str::<trunk::TrunkFields>(data)?.into()),
            ResourceType::SubPort => Resource::SubPort(from_str(data)?),
            ResourceType::Subnet => {
                Resource::Subnet(Box::new(from_str::<subnet::SubnetFields>(data)?.into()))
            }
            ResourceType::Log => Resource::Log(from_str(data)?),
            ResourceType::LocalIpAssociation => Resource::LocalIpAssociation(Box::new(
                from_str::<local_ip::AssociationFields>(data)?.into(),
            )),
        })
    }

    fn id(&self) -> serde_json::Result<ResourceId> {
        fn id<T: DeserializeOwned>(data: &RawValue) -> serde_json::Result<T> {
            #[derive(Deserialize)]
            struct Named<T> {
                id: T,
            }
            serde_json::from_str::<Named<T>>(data.get()).map(|named| named.id)
        }
        Ok(match self.kind {
            ResourceType::Port => ResourceId::Port(id(self.data)?),
            ResourceType::Network => ResourceId::Network(id(self.data)?),
            ResourceType::SecurityGroup => ResourceId::SecurityGroup(id(self.data)?),
            ResourceType::SecurityGroupRule => ResourceId::Rule(id(self.data)?),
            ResourceType::AddressGroup => ResourceId::AddressGroup(id(self.data)?),
            ResourceType::QosPolicy => ResourceId::QosPolicy(id(self.data)?),
            ResourceType::Trunk => ResourceId::Trunk(id(self.data)?),
            ResourceType::SubPort => {
                let SubPort { trunk_id, port_id, .. } = serde_json::from_str(self.data.get())?;
                ResourceId::SubPort(trunk_id, port_id)
            }
            ResourceType::Subnet => ResourceId::Subnet(id(self.data)?),
            ResourceType::Log => ResourceId::Log(id(self.data)?),
            ResourceType::LocalIpAssociation => {
                let key: local_ip::AssociationKey = serde_json::from_str(self.data.get())?;
                ResourceId::LocalIpAssociation(key.local_ip_id, key.fixed_port_id)
            }
        })
    }

    /// Fails only if not even the id can be read, so that no tenant's value can cause a gap.
    pub(crate) fn to_push(&self, deleted: bool) -> Result<Push, Error> {
        let id = || self.id().map_err(|error| Error::invalid(format!("{} id", self.kind), error));
        if deleted {
            return id().map(Push::Deleted);
        }
        self.read().map(Push::Updated).or_else(|malformed| {
            warn!("pushed {} {malformed}", self.kind);
            id().map(Push::Unreadable)
        })
    }

    /// Notes the version of a pulled object, and for a group that of its rules.
    pub(crate) fn note_versions(&self, versions: &ResourceVersions) {
        #[derive(Deserialize)]
        struct Rules<'a> {
            #[serde(borrow)]
            rules: Vec<Primitive<'a>>,
        }
        let learn = |object: &Primitive<'_>| {
            if let Ok(version) = object.version.parse() {
                versions.learn(object.kind, version);
            }
        };
        learn(self);
        if self.kind == ResourceType::SecurityGroup
            && let Ok(Rules { rules }) = serde_json::from_str(self.data.get())
            && let Some(rule) = rules.first()
        {
            learn(rule);
        }
    }
}

/// An object inside another.
#[derive(Deserialize)]
struct Child<T> {
    #[serde(rename = "versioned_object.data")]
    data: T,
}

fn children<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    let children: Vec<Child<T>> = or_default(list)?;
    Ok(children.into_iter().map(|child| child.data).collect())
}

/// Reads a list of children, which may be null, and leaves out the unreadable children.
fn lenient_children<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    list: D,
) -> Result<Vec<T>, D::Error> {
    Deserialize::deserialize(list).map(parse_children)
}

/// Nothing is logged, as any tenant's object is pushed to every host.
fn parse_children<T: DeserializeOwned>(children: Option<Vec<&RawValue>>) -> Vec<T> {
    let parse = |child: &RawValue| serde_json::from_str::<Child<T>>(child.get()).ok();
    children.into_iter().flatten().filter_map(parse).map(|child| child.data).collect()
}

/// The children that can be read. The others share one line of the log.
fn readable_children<T: DeserializeOwned>(kind: ResourceType, children: &[&RawValue]) -> Vec<T> {
    let mut first = None;
    let read = children.iter().filter_map(|child| {
        let note = |error: &_| _ = first.get_or_insert_with(|| Malformed::new(child, error));
        serde_json::from_str(child.get()).inspect_err(note).ok()
    });
    let readable: Vec<T> = read.collect();
    if let Some(first) = first {
        warn!("ignored {} {kind} objects: {first}", children.len() - readable.len());
    }
    readable
}
