//! The part of a port that matters to the rules that name its groups.

use std::net::IpAddr;

use neutron_types::{MacAddr, PortId, SecurityGroupId};
use serde::{Deserialize, Serialize};

use super::port::PairFields;
use super::{AddressPair, Port};
use crate::lenient::{or_default, readable};

/// What a firewall needs to know of a remote group's member.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// Its MAC address.
    pub mac: MacAddr,
    /// Its addresses, sorted.
    pub addresses: Box<[IpAddr]>,
    /// Its allowed address pairs, sorted.
    pub pairs: Box<[AddressPair]>,
}

impl From<&Port> for Member {
    fn from(port: &Port) -> Self {
        let addresses = port.fixed_ips.iter().map(|fixed| fixed.ip).collect();
        Self { mac: port.mac, addresses: sorted(addresses), pairs: port.address_pairs[..].into() }
    }
}

/// A port as a member of its security groups. It is read from the REST form of a port.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(from = "RestFields")]
#[non_exhaustive]
pub struct Membership {
    /// The port.
    pub id: PortId,
    /// The port's revision.
    pub revision: u64,
    /// All of its groups, sorted.
    pub groups: Box<[SecurityGroupId]>,
    /// Its addresses.
    pub member: Member,
}

impl From<&Port> for Membership {
    fn from(port: &Port) -> Self {
        let groups = port.security_groups[..].into();
        Self { id: port.id, revision: port.revision, groups, member: port.into() }
    }
}

#[derive(Deserialize)]
struct RestFields {
    id: PortId,
    revision_number: Option<u64>,
    mac_address: MacAddr,
    #[serde(default, deserialize_with = "readable")]
    fixed_ips: Vec<RestAddress>,
    #[serde(default, deserialize_with = "or_default")]
    allowed_address_pairs: Vec<PairFields>,
    security_groups: Vec<SecurityGroupId>,
}

#[derive(Deserialize)]
struct RestAddress {
    ip_address: IpAddr,
}

impl From<RestFields> for Membership {
    fn from(port: RestFields) -> Self {
        let addresses = port.fixed_ips.iter().map(|fixed| fixed.ip_address).collect();
        let pairs = port.allowed_address_pairs.iter().filter_map(PairFields::read).collect();
        Self {
            id: port.id,
            revision: port.revision_number.unwrap_or_default(),
            groups: sorted(port.security_groups),
            member: Member {
                mac: port.mac_address,
                addresses: sorted(addresses),
                pairs: sorted(pairs),
            },
        }
    }
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Box<[T]> {
    items.sort_unstable();
    items.into()
}
