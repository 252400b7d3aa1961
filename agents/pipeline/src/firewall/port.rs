//! Ports, as the firewall sees them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use net_support::Gather;
use neutron_types::{LocalVlan, MacAddr, SecurityGroupId};
use ovs_lib::flow::OfPort;

use super::Driver;
use super::log::Events;

/// Addresses that a port may send from, and the MAC address that goes with them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AddressPair {
    pub(super) mac: MacAddr,
    pub(super) network: IpNet,
}

impl AddressPair {
    /// The pair of a MAC address and an IP address or prefix. Host bits are dropped.
    pub fn new(mac: MacAddr, network: impl Into<IpNet>) -> Self {
        Self { mac, network: network.into().trunc() }
    }

    /// The MAC address.
    pub fn mac(self) -> MacAddr {
        self.mac
    }

    /// The IP addresses.
    pub fn network(self) -> IpNet {
        self.network
    }
}

/// A live port on this host. The policy needs them all, including those that it lets through.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FilteredPort {
    /// Its port on the integration bridge.
    pub ofport: OfPort,
    /// Its segment's local VLAN.
    pub vlan: LocalVlan,
    /// The patch port towards its segment. Only a local network has none.
    pub uplink: Option<OfPort>,
    /// Its own MAC address.
    pub mac: MacAddr,
    /// Its own IP addresses.
    pub fixed_ips: Vec<IpAddr>,
    /// Its allowed address pairs.
    pub address_pairs: Vec<AddressPair>,
    /// The groups whose rules apply to it.
    pub groups: BTreeSet<SecurityGroupId>,
    /// Neutron's `port_security_enabled`.
    pub port_security: bool,
    /// Whether its owner is `network:*`.
    pub trusted: bool,
    /// Whether its MAC address may be live on another host instead, as an HA router's may. Only
    /// MAC learning can find such a port.
    pub replicated: bool,
    /// Whether it is `replicated` because its instance is migrating away.
    pub leaving: bool,
    /// The driver that filters it, where that is not the host's. iptables sees only a VIF behind a
    /// Linux bridge, and a live VIF cannot change drivers without losing its connections.
    pub driver: Option<Driver>,
    /// Whether it is plugged through a Linux bridge. If not, iptables never sees its packets and
    /// gets no rule for it, so its `driver` must not be [`Driver::Hybrid`] if it is to be filtered.
    pub has_linux_bridge: bool,
    /// The verdicts that iptables reports, on a host that logs. The switch reports those that it has
    /// [`port_flows`](super::log::port_flows) for.
    pub logged: Events,
}

impl FilteredPort {
    /// A port with port security on, and no address, group or uplink.
    pub fn new(ofport: OfPort, vlan: LocalVlan, mac: MacAddr) -> Self {
        Self {
            ofport,
            vlan,
            uplink: None,
            mac,
            fixed_ips: Vec::new(),
            address_pairs: Vec::new(),
            groups: BTreeSet::new(),
            port_security: true,
            trusted: false,
            replicated: false,
            leaving: false,
            driver: None,
            has_linux_bridge: true,
            logged: Events::default(),
        }
    }

    pub(super) fn is_secured(&self) -> bool {
        self.port_security && !self.trusted
    }

    /// Every MAC address that it may send from.
    pub(super) fn macs(&self) -> BTreeSet<MacAddr> {
        self.address_pairs.iter().map(|pair| pair.mac).chain([self.mac]).gather()
    }

    /// Every source that it may use, once.
    pub(super) fn sources(&self) -> BTreeSet<AddressPair> {
        self.listed_sources().gather()
    }

    /// Whether it may use `ip`, with this MAC address or with any.
    pub(super) fn owns(&self, mac: Option<MacAddr>, ip: IpAddr) -> bool {
        let mut sources = self.listed_sources();
        sources.any(|pair| mac.is_none_or(|mac| pair.mac == mac) && pair.network.contains(&ip))
    }

    /// Neighbour discovery needs each MAC address's link-local address as well.
    fn listed_sources(&self) -> impl Iterator<Item = AddressPair> {
        let fixed = self.fixed_ips.iter().map(|&ip| AddressPair::new(self.mac, ip));
        let link_local = |mac: MacAddr| AddressPair::new(mac, IpAddr::V6(mac.link_local()));
        let pairs = self.address_pairs.iter().copied();
        let macs = pairs.clone().map(|pair| pair.mac).chain([self.mac]);
        fixed.chain(pairs).chain(macs.map(link_local))
    }
}

/// What one port, on any host, adds to a group that rules name as their remote.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member(pub(super) Box<[Address]>);

impl Member {
    /// The member with these fixed addresses and allowed address pairs.
    pub fn new(
        fixed_ips: impl IntoIterator<Item = IpAddr>,
        address_pairs: impl IntoIterator<Item = AddressPair>,
    ) -> Self {
        let paired = address_pairs.into_iter().map(|AddressPair { mac, network }| Address {
            network,
            mac: (network.prefix_len() == 0).then_some(mac),
        });
        let fixed = fixed_ips.into_iter().map(|ip| Address::from(IpNet::from(ip)));
        Self(fixed.chain(paired).gather::<BTreeSet<_>>().into_iter().collect())
    }

    /// Its addresses and prefixes.
    pub fn networks(&self) -> impl ExactSizeIterator<Item = IpNet> {
        self.0.iter().map(|address| address.network)
    }
}

/// One way for a peer to belong to a remote.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Address {
    pub(super) network: IpNet,
    /// A /0 pair would make everyone a member, so it counts only together with its MAC address.
    pub(super) mac: Option<MacAddr>,
}

impl From<IpNet> for Address {
    fn from(network: IpNet) -> Self {
        Self { network: network.trunc(), mac: None }
    }
}
