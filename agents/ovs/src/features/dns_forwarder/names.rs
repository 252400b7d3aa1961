//! The records of one network's ports.

use std::net::IpAddr;

use agent_rpc::plugin::Filter;
use agent_rpc::resources::{Resource, ResourceId};
use hickory_proto::op::Query;
use hickory_proto::rr::rdata::PTR;
use hickory_proto::rr::{Name, RData, RecordType};
use neutron_types::{NetworkId, PortId};
use serde::{Deserialize, Serialize};

use crate::features::responder::mirror::{Mirrored, Version};
use crate::features::responder::naming::{self, CloudDomain};

/// The most records in one answer, however many ports a tenant has given one name.
const MOST_RECORDS: usize = 256;

/// What DNS needs of a port.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Host {
    /// In lower case, or empty.
    pub(super) dns_name: Box<str>,
    pub(super) addresses: Box<[IpAddr]>,
}

/// The domains that a network's ports are named in.
#[derive(Debug)]
pub(super) struct Zone<'a> {
    pub(super) cloud: &'a CloudDomain,
    pub(super) domains: Vec<String>,
}

/// What a query asks, in a form that a port could have.
#[derive(Debug)]
pub(super) enum Subject {
    /// A name without its domain, and the type of record.
    Name(String, RecordType),
    Address(IpAddr),
}

impl Zone<'_> {
    /// What a query asks, unless no port could be the answer.
    pub(super) fn subject(&self, query: &Query) -> Option<Subject> {
        match query.query_type {
            RecordType::PTR => {
                let network = query.name.parse_arpa_name().ok()?;
                let is_whole = network.prefix_len() == network.max_prefix_len();
                is_whole.then_some(Subject::Address(network.addr()))
            }
            kind @ (RecordType::A | RecordType::AAAA | RecordType::ANY) => {
                let text = query.name.to_ascii().to_ascii_lowercase();
                let name = text.strip_suffix('.').unwrap_or(&text);
                // A port's name stands alone only as one label, or it could be any name at all.
                let alone = (query.name.num_labels() == 1).then_some(name);
                let relative = self.domains.iter().find_map(|domain| naming::below(name, domain));
                Some(Subject::Name(relative.or(alone)?.into(), kind))
            }
            _ => None,
        }
    }

    /// The records, unless no port has the name. There are none if it has only the other family.
    pub(super) fn look_up<'a>(
        &self,
        subject: &Subject,
        mut hosts: impl Iterator<Item = &'a Host> + Clone,
    ) -> Option<Vec<RData>> {
        match subject {
            Subject::Address(address) => {
                let host = hosts.find(|host| host.addresses.contains(address))?;
                let name = self.cloud.relative(&host.dns_name);
                let name = name.unwrap_or_else(|| naming::generated(*address));
                let name = Name::from_ascii(naming::qualify(&name, &self.domains) + ".").ok()?;
                Some(vec![RData::PTR(PTR(name))])
            }
            Subject::Name(name, kind) => {
                let addresses = self.addresses(name, hosts);
                let records = addresses.iter().map(|&address| RData::from(address));
                let wanted =
                    records.filter(|it| *kind == RecordType::ANY || it.record_type() == *kind);
                (!addresses.is_empty()).then(|| wanted.take(MOST_RECORDS).collect())
            }
        }
    }

    fn addresses<'a>(
        &self,
        name: &str,
        hosts: impl Iterator<Item = &'a Host> + Clone,
    ) -> Vec<IpAddr> {
        // No port can borrow the name that another has from its address.
        let is_held = |address: &IpAddr| hosts.clone().any(|host| host.addresses.contains(address));
        if let Some(address) = naming::address_in(name).filter(is_held) {
            return vec![address];
        }
        let has_name = |host: &&Host| {
            host.dns_name.starts_with(name)
                && self.cloud.relative(&host.dns_name).is_some_and(|own| own == name)
        };
        hosts.filter(has_name).flat_map(|host| host.addresses.iter().copied()).collect()
    }
}

impl Mirrored for Host {
    type Id = PortId;

    const KIND: &str = "names";
    /// A provider network may have thousands of ports.
    const BATCH: usize = 4;

    fn filter(networks: Vec<NetworkId>) -> Filter {
        Filter::NetworkPorts(networks)
    }

    fn read(resource: &Resource) -> Option<Version<Self>> {
        let Resource::Port(port) = resource else { return None };
        let value = Self {
            dns_name: naming::dns_name(port).to_ascii_lowercase().into(),
            addresses: port.fixed_ips.iter().map(|fixed| fixed.ip).collect(),
        };
        Some(Version { id: port.id, network: port.network_id, revision: port.revision, value })
    }

    fn id(id: ResourceId) -> Option<PortId> {
        if let ResourceId::Port(id) = id { Some(id) } else { None }
    }
}
