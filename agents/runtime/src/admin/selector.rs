//! The ways in which an operator names a port.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use agent_rpc::resources::Port;
use net_support::Gather;
use neutron_types::{MacAddr, NetworkId, PortId};
use serde::{Deserialize, Serialize};

/// What Nova and Neutron put before the start of a port's id to name its devices.
const DEVICE_PREFIXES: [&str; 15] = [
    "tap", "vhu", "qvo", "qvb", "qbr", "qr-", "qg-", "sg-", "fg-", "ha-", "ns-", "tpi-", "tpt-",
    "spi-", "spt-",
];
/// The fewest characters of the id that such a name holds.
const DEVICE_ID_LENGTH: usize = 10;
/// How many candidates an error lists.
const MAX_LISTED: usize = 5;

/// A port as an operator names it: by its id or a prefix of that, its interface, its MAC address or
/// one of its IP addresses.
///
/// ```
/// # use agent_runtime::admin::{PortNames, PortSelector};
/// let id = "06bc7012-210c-44bf-bb8d-c38190d72156".parse()?;
/// let port = PortNames::new(id).addresses(["10.0.0.5".parse()?]);
/// for name in ["06bc", "tap06bc7012-21", "10.0.0.5"] {
///     assert_eq!(name.parse::<PortSelector>()?.one([port.clone()])?, id);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct PortSelector(String);

/// All the names that one port goes by.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PortNames {
    id: PortId,
    network: Option<NetworkId>,
    interface: Option<String>,
    macs: Vec<MacAddr>,
    addresses: Vec<IpAddr>,
}

/// Why a [`PortSelector`] does not name exactly one port.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SelectorError {
    /// The text is empty, as from a shell variable that is not set.
    #[error("give a port's id, interface, MAC address or IP address")]
    Empty,
    /// No port goes by that name.
    #[error("this host knows no port whose id, interface or address is {0:?}")]
    Unknown(String),
    /// Several do. Tenants' addresses overlap, and ports may share one as an allowed pair.
    #[error("{0:?} could be {list}: name one by its id", list = candidates(.1))]
    Ambiguous(String, Vec<PortNames>),
}

impl PortSelector {
    /// The id, if a whole one was given. That port may be one that this host does not know.
    pub fn id(&self) -> Option<PortId> {
        self.0.parse().ok()
    }

    /// The IP address, if one was given.
    pub fn address(&self) -> Option<IpAddr> {
        self.0.parse().ok()
    }

    /// The MAC address, if one was given.
    pub fn mac(&self) -> Option<MacAddr> {
        self.0.parse().ok()
    }

    /// Whether the port goes by this name.
    pub fn matches(&self, port: &PortNames) -> bool {
        self.matches_vif(&port.id.to_string(), port.interface.as_deref())
            || self.mac().is_some_and(|mac| port.macs.contains(&mac))
            || self.address().is_some_and(|address| port.addresses.contains(&address))
    }

    /// Whether this names a VIF by its `iface-id`, which need not be a port's id, or its interface.
    pub fn matches_vif(&self, id: &str, interface: Option<&str>) -> bool {
        let in_device_name = DEVICE_PREFIXES.iter().find_map(|it| self.0.strip_prefix(it));
        let prefix = in_device_name.filter(|it| it.len() >= DEVICE_ID_LENGTH).unwrap_or(&self.0);
        interface == Some(&self.0)
            || id.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    }

    /// The ports that go by this name, each once and in the order of their ids.
    pub fn all(&self, ports: impl IntoIterator<Item = PortNames>) -> Vec<PortNames> {
        let found = ports.into_iter().filter(|port| self.matches(port));
        found.map(|port| (port.id, port)).gather::<BTreeMap<_, _>>().into_values().collect()
    }

    /// The only port that goes by this name.
    pub fn one(&self, ports: impl IntoIterator<Item = PortNames>) -> Result<PortId, SelectorError> {
        let found = self.all(ports);
        match found.as_slice() {
            [only] => Ok(only.id),
            [] => Err(self.unknown()),
            _ => Err(SelectorError::Ambiguous(self.0.clone(), found)),
        }
    }

    /// The error for a listing in which nothing goes by this name.
    pub fn unknown(&self) -> SelectorError {
        SelectorError::Unknown(self.0.clone())
    }
}

impl FromStr for PortSelector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        match text.trim() {
            "" => Err(SelectorError::Empty),
            name => Ok(Self(name.into())),
        }
    }
}

impl TryFrom<String> for PortSelector {
    type Error = SelectorError;

    fn try_from(text: String) -> Result<Self, SelectorError> {
        text.parse()
    }
}

impl Display for PortSelector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// A query's error is a message for the operator.
impl From<SelectorError> for String {
    fn from(error: SelectorError) -> Self {
        error.to_string()
    }
}

impl PortNames {
    /// A port of which only the id is known.
    pub fn new(id: PortId) -> Self {
        Self { id, network: None, interface: None, macs: Vec::new(), addresses: Vec::new() }
    }

    /// The port's id.
    pub fn id(&self) -> PortId {
        self.id
    }

    /// Sets its network, by which an error tells it from another port with the same address.
    pub fn network(self, network: NetworkId) -> Self {
        Self { network: Some(network), ..self }
    }

    /// Sets its interface. The usual names, such as `tap` and the start of the id, need not be set.
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// Adds MAC addresses.
    pub fn macs(mut self, macs: impl IntoIterator<Item = MacAddr>) -> Self {
        self.macs.extend(macs);
        self
    }

    /// Adds IP addresses.
    pub fn addresses(mut self, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        self.addresses.extend(addresses);
        self
    }
}

/// An allowed pair names the port only if it is a single address: `0.0.0.0/0` would match them all.
impl From<&Port> for PortNames {
    fn from(port: &Port) -> Self {
        let pairs = port.address_pairs.iter().map(|pair| pair.prefix);
        let single = pairs.filter(|prefix| prefix.prefix_len() == prefix.max_prefix_len());
        Self::new(port.id)
            .network(port.network_id)
            .macs([port.mac])
            .macs(port.address_pairs.iter().map(|pair| pair.mac))
            .addresses(port.fixed_ips.iter().map(|fixed| fixed.ip))
            .addresses(single.map(|prefix| prefix.addr()))
            .addresses([port.mac.link_local().into()])
    }
}

fn candidates(ports: &[PortNames]) -> String {
    let name = |port: &PortNames| match port.network {
        Some(network) => format!("port {} on network {network}", port.id),
        None => format!("port {}", port.id),
    };
    let mut names: Vec<_> = ports.iter().take(MAX_LISTED).map(name).collect();
    if ports.len() > MAX_LISTED {
        names.push(format!("{} more", ports.len() - MAX_LISTED));
    }
    names.join(" or ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const WEB: &str = "06bc7012-210c-44bf-bb8d-c38190d72156";
    const DATABASE: &str = "06bd7e88-1848-4408-84a5-319abac060b2";

    fn select(name: &str) -> Result<String, String> {
        let addresses =
            |list: &[&str]| list.iter().map(|it| it.parse().unwrap()).collect::<Vec<_>>();
        let web = PortNames::new(WEB.parse().unwrap())
            .network(NetworkId::from_u128(1))
            .interface("enp3s0f0_4")
            .macs(["fa:16:3e:00:0a:01".parse().unwrap()])
            .addresses(addresses(&["10.0.0.5", "10.0.0.9", "2001:db8::5"]));
        let database = PortNames::new(DATABASE.parse().unwrap())
            .network(NetworkId::from_u128(2))
            .addresses(addresses(&["10.0.0.9", "10.0.0.50"]));
        Ok(name.parse::<PortSelector>()?.one([web.clone(), database, web])?.to_string())
    }

    #[test]
    fn a_port_goes_by_each_of_its_names() {
        let names = [
            WEB,
            "06BC",
            " 06bc7012\n",
            "enp3s0f0_4",
            "tap06bc7012-21",
            "qvo06bc7012-21",
            "FA-16-3E-00-0A-01",
            "10.0.0.5",
            "2001:DB8:0::5",
        ];
        for name in names {
            assert_eq!(select(name).as_deref(), Ok(WEB), "{name:?}");
        }
    }

    #[test]
    fn part_of_an_address_or_an_interface_names_nothing() {
        for name in ["10.0.0", "fa:16:3e", "enp3", "tap", "tap06", "é", "06bc7012-210d"] {
            assert!(select(name).unwrap_err().contains("knows no port"), "{name:?}");
        }
        assert_eq!(select(" "), Err(SelectorError::Empty.into()));
    }

    #[test]
    fn an_ambiguous_name_lists_the_ports_and_their_networks() {
        for name in ["06b", "10.0.0.9"] {
            let error = select(name).unwrap_err();
            let network = NetworkId::from_u128(2);
            assert!(error.contains(WEB), "{error}");
            assert!(error.contains(&format!("port {DATABASE} on network {network}")), "{error}");
        }
    }
}
