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
            RecordType::PTR => address_of(&query.name).map(Subject::Address),
            kind @ (RecordType::A | RecordType::AAAA | RecordType::ANY) => {
                Some(Subject::Name(self.relative(&query.name)?, kind))
            }
            _ => None,
        }
    }

    /// Whether a name exists because of a port: it is a port's, or a domain above one.
    pub(super) fn has_name<'a>(
        &self,
        name: &Name,
        mut hosts: impl Iterator<Item = &'a Host> + Clone,
    ) -> bool {
        if let Some(address) = address_of(name) {
            return hosts.any(|host| host.addresses.contains(&address));
        }
        let is_ports = |relative: String| {
            let is_below = |host: &Host| {
                host.dns_name.contains(&relative)
                    && (self.cloud.relative(&host.dns_name))
                        .is_some_and(|own| naming::below(&own, &relative).is_some())
            };
            !self.addresses(&relative, hosts.clone()).is_empty()
                || name.num_labels() > 1 && hosts.any(is_below)
        };
        self.domains.contains(&text_of(name)) || self.relative(name).is_some_and(is_ports)
    }

    /// A name without its domain, if a port could have it.
    fn relative(&self, name: &Name) -> Option<String> {
        let text = text_of(name);
        // A port's name stands alone only as one label, or it could be any name at all. No port
        // can be `localhost` to the others (RFC 6761).
        let alone = (name.num_labels() == 1 && text != "localhost").then_some(&*text);
        let relative = self.domains.iter().find_map(|domain| naming::below(&text, domain));
        relative.or(alone).map(String::from)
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

/// A name in lower case, without its last dot.
fn text_of(name: &Name) -> String {
    let text = name.to_ascii().to_ascii_lowercase();
    text.strip_suffix('.').unwrap_or(&text).into()
}

/// The address whose reverse name this is.
fn address_of(name: &Name) -> Option<IpAddr> {
    let network = name.parse_arpa_name().ok()?;
    (network.prefix_len() == network.max_prefix_len()).then_some(network.addr())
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
