//! The names of ports, which DHCP and DNS must agree on.

use std::net::IpAddr;

use agent_rpc::resources::{Network, Port};
use agent_runtime::{Config, ConfigError};

const LONGEST_LABEL: usize = 63;
const LONGEST_NAME: usize = 253;

/// `[DEFAULT] dns_domain`, in lower case and without its last dot. It may be empty.
#[derive(Debug, Clone, Default)]
pub(crate) struct CloudDomain(String);

impl CloudDomain {
    pub(crate) fn read(config: &Config) -> Result<Self, ConfigError> {
        let text: String = config.get("DEFAULT", "dns_domain")?;
        Self::new(&text).ok_or_else(|| config.error("DEFAULT", "dns_domain", "it is no DNS name"))
    }

    pub(crate) fn new(text: &str) -> Option<Self> {
        if text.is_empty() { Some(Self::default()) } else { normalize(text).map(Self) }
    }

    /// The domains of a network's ports: the network's own, if it has one, and then the cloud's.
    ///
    /// A port's own `dns_domain` is not among them. On a shared network it would let one tenant
    /// choose what any name at all means to the others.
    pub(crate) fn domains(&self, network: Option<&Network>) -> Vec<String> {
        let own = network.and_then(|network| normalize(&network.dns_domain));
        own.into_iter().chain((!self.0.is_empty()).then(|| self.0.clone())).collect()
    }

    /// A port's `dns_name` without its domain, if that is a usable name.
    pub(crate) fn relative(&self, dns_name: &str) -> Option<String> {
        let name = normalize(dns_name)?;
        match dns_name.ends_with('.') {
            true => below(&name, &self.0).map(String::from),
            false => Some(name),
        }
    }
}

/// A port's `dns_name`, as its tenant wrote it.
pub(crate) fn dns_name(port: &Port) -> &str {
    port.details.as_ref().map_or("", |details| &details.dns_name)
}

/// The name that every address has.
pub(crate) fn generated(address: IpAddr) -> String {
    format!("host-{address}").replace(['.', ':'], "-")
}

/// The address that a [`generated`] name stands for.
pub(crate) fn address_in(name: &str) -> Option<IpAddr> {
    let digits = name.strip_prefix("host-")?;
    [".", ":"].iter().find_map(|mark| digits.replace('-', mark).parse().ok())
}

/// The part of a name that is in front of a domain.
pub(crate) fn below<'a>(name: &'a str, domain: &str) -> Option<&'a str> {
    name.strip_suffix(domain)?.strip_suffix('.')
}

/// A name in the first of these domains, if there is any.
pub(crate) fn qualify(name: &str, domains: &[String]) -> String {
    domains.first().map_or_else(|| name.into(), |domain| format!("{name}.{domain}"))
}

/// A name as DNS and DHCP carry it, uncompressed.
pub(crate) fn encode(name: &str) -> Option<Vec<u8>> {
    let name = normalize(name)?;
    let labels = name.split('.').flat_map(|it| [it.len() as u8].into_iter().chain(it.bytes()));
    Some(labels.chain([0]).collect())
}

fn normalize(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=LONGEST_LABEL).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    (name.len() <= LONGEST_NAME && name.split('.').all(is_label)).then(|| name.to_ascii_lowercase())
}
