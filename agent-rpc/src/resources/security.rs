//! Security groups, their rules, and address groups.

use ipnet::IpNet;
use neutron_types::{AddressGroupId, RuleId, SecurityGroupId};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::warn;

use super::{ResourceType, children, readable_children};
use crate::error::excerpt;
use crate::lenient::parse_prefix;

/// A security group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SecurityGroup {
    /// Its id.
    pub id: SecurityGroupId,
    /// A number that grows as it changes.
    pub revision: u64,
    /// Whether replies are allowed without a rule of their own.
    pub stateful: bool,
    /// Its rules, sorted by id. One that cannot be read is logged and left out, and so allows
    /// nothing.
    pub rules: Vec<Rule>,
}

impl SecurityGroup {
    /// A stateful group with no rules.
    pub fn new(id: SecurityGroupId) -> Self {
        Self { id, revision: 0, stateful: true, rules: Vec::new() }
    }
}

/// A direction of traffic, as the port's guest sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// To the guest.
    Ingress,
    /// From the guest.
    Egress,
}

/// The IP version that a rule applies to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum EtherType {
    /// IPv4.
    #[serde(rename = "IPv4")]
    Ipv4,
    /// IPv6.
    #[serde(rename = "IPv6")]
    Ipv6,
}

/// A rule that allows some traffic. Rules are made and deleted, but never changed.
///
/// The protocol and the prefix are a tenant's text. A firewall that cannot read one must refuse
/// the rule, not take it to mean "any".
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rule {
    /// Its id.
    pub id: RuleId,
    /// Its group.
    pub group: SecurityGroupId,
    /// The direction that it allows.
    pub direction: Direction,
    /// The IP version that it allows.
    pub ethertype: EtherType,
    /// A protocol's name or number.
    pub protocol: Option<String>,
    /// The lowest port, or the ICMP type.
    pub port_range_min: Option<u16>,
    /// The highest port, or the ICMP code.
    pub port_range_max: Option<u16>,
    /// The other side's addresses.
    pub remote_prefix: Option<String>,
    /// The group that the other side must be a member of.
    pub remote_group: Option<SecurityGroupId>,
    /// The address group that the other side must be in.
    pub remote_address_group: Option<AddressGroupId>,
}

impl Rule {
    /// A rule that allows everything of one direction and IP version.
    pub fn new(
        id: RuleId,
        group: SecurityGroupId,
        direction: Direction,
        ethertype: EtherType,
    ) -> Self {
        Self {
            id,
            group,
            direction,
            ethertype,
            protocol: None,
            port_range_min: None,
            port_range_max: None,
            remote_prefix: None,
            remote_group: None,
            remote_address_group: None,
        }
    }
}

/// A named set of addresses for rules to refer to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AddressGroup {
    /// Its id.
    pub id: AddressGroupId,
    /// A number that grows as it changes.
    pub revision: u64,
    /// Its addresses, sorted. One that cannot be read is logged and left out.
    pub addresses: Vec<IpNet>,
}

impl AddressGroup {
    /// An empty group.
    pub fn new(id: AddressGroupId) -> Self {
        Self { id, revision: 0, addresses: Vec::new() }
    }
}

#[derive(Deserialize)]
pub(super) struct GroupFields<'a> {
    id: SecurityGroupId,
    revision_number: Option<u64>,
    stateful: Option<bool>,
    #[serde(borrow, default, deserialize_with = "children")]
    rules: Vec<&'a RawValue>,
}

impl From<GroupFields<'_>> for SecurityGroup {
    fn from(fields: GroupFields<'_>) -> Self {
        let rules = readable_children::<RuleFields>(ResourceType::SecurityGroupRule, &fields.rules);
        let mut rules: Vec<Rule> = rules.into_iter().map(Rule::from).collect();
        rules.sort_unstable_by_key(|rule| rule.id);
        let revision = fields.revision_number.unwrap_or_default();
        Self { id: fields.id, revision, stateful: fields.stateful.unwrap_or(true), rules }
    }
}

#[derive(Deserialize)]
pub(super) struct RuleFields {
    id: RuleId,
    security_group_id: SecurityGroupId,
    direction: Direction,
    ethertype: EtherType,
    protocol: Option<String>,
    port_range_min: Option<u16>,
    port_range_max: Option<u16>,
    remote_ip_prefix: Option<String>,
    normalized_cidr: Option<String>,
    remote_group_id: Option<SecurityGroupId>,
    remote_address_group_id: Option<AddressGroupId>,
}

impl From<RuleFields> for Rule {
    fn from(fields: RuleFields) -> Self {
        Self {
            protocol: fields.protocol,
            port_range_min: fields.port_range_min,
            port_range_max: fields.port_range_max,
            remote_prefix: fields.normalized_cidr.or(fields.remote_ip_prefix),
            remote_group: fields.remote_group_id,
            remote_address_group: fields.remote_address_group_id,
            ..Self::new(fields.id, fields.security_group_id, fields.direction, fields.ethertype)
        }
    }
}

#[derive(Deserialize)]
pub(super) struct AddressGroupFields {
    id: AddressGroupId,
    revision_number: Option<u64>,
    #[serde(default, deserialize_with = "children")]
    addresses: Vec<AddressFields>,
}

#[derive(Deserialize)]
struct AddressFields {
    address: String,
}

impl From<AddressGroupFields> for AddressGroup {
    fn from(AddressGroupFields { id, revision_number, addresses }: AddressGroupFields) -> Self {
        let read = |AddressFields { address }| {
            let prefix = parse_prefix(&address);
            if prefix.is_none() {
                warn!("left {:?} out of address group {id}: not a prefix", excerpt(&address));
            }
            prefix
        };
        let mut addresses: Vec<_> = addresses.into_iter().filter_map(read).collect();
        addresses.sort_unstable();
        Self { id, revision: revision_number.unwrap_or_default(), addresses }
    }
}
