//! The parts of a port that only some extensions need.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Child, parse_children};
use crate::api::DhcpOption;

/// The parts of a port that wiring and filtering do not need. A value that cannot be read is left
/// out, and never makes the port unreadable.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortDetails {
    /// The project that owns the port.
    pub project_id: String,
    /// The port's extra DHCP options, sorted by IP version and name. They are a tenant's text.
    pub dhcp_options: Vec<DhcpOption>,
    /// The port's host name, or nothing.
    pub dns_name: String,
    /// The port's own DNS domain, or nothing.
    pub dns_domain: String,
    /// The `local_link_information` in the active binding's profile.
    pub local_links: Vec<LocalLink>,
}

/// Where a bare-metal port is cabled. The server does not check these texts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LocalLink {
    /// The switch's port. On a smart NIC, this is the name of the representor device.
    pub port_id: Option<String>,
    /// The switch's MAC address or datapath id.
    pub switch_id: Option<String>,
    /// The switch's name.
    pub switch_info: Option<String>,
}

#[derive(Default, Deserialize)]
struct DnsFields {
    dns_name: Option<String>,
    dns_domain: Option<String>,
}

impl PortDetails {
    pub(super) fn read(
        project_id: Option<&RawValue>,
        dhcp_options: Option<&RawValue>,
        dns: Option<&RawValue>,
        profile: Option<&Value>,
    ) -> Self {
        fn parse<'a, T: Deserialize<'a>>(field: Option<&'a RawValue>) -> Option<T> {
            serde_json::from_str(field?.get()).ok()
        }
        let dns = parse::<Child<DnsFields>>(dns).map(|child| child.data).unwrap_or_default();
        let mut dhcp_options: Vec<DhcpOption> = parse_children(parse(dhcp_options));
        dhcp_options.sort_by(|a, b| (a.ip_version, &a.opt_name).cmp(&(b.ip_version, &b.opt_name)));
        let links = profile.and_then(|profile| profile["local_link_information"].as_array());
        let links =
            links.into_iter().flatten().filter_map(|link| LocalLink::deserialize(link).ok());
        Self {
            project_id: parse(project_id).unwrap_or_default(),
            dhcp_options,
            dns_name: dns.dns_name.unwrap_or_default(),
            dns_domain: dns.dns_domain.unwrap_or_default(),
            local_links: links.collect(),
        }
    }
}
