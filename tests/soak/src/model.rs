//! What the tenant has asked of the cloud, and the actions that change it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;

macro_rules! numbered {
    ($($name:ident $prefix:literal),*) => {$(
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) struct $name(pub(crate) u16);

        impl fmt::Debug for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(out, "{}{}", $prefix, self.0)
            }
        }
    )*};
}

// No number is used twice in a run. A host's is the one in its name in the lab.
numbered!(HostId "host", NetworkId "net", GuestId "guest", GroupId "group");

pub(crate) const HOSTS: [HostId; 3] = [HostId(1), HostId(2), HostId(3)];

/// Every network has this subnet, so that only the agents keep networks apart.
pub(crate) const SUBNET: &str = "10.0.0.0/24";

pub(crate) const fn address(last: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, last)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NetworkType {
    Vlan,
    Vxlan,
    Gre,
    Geneve,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Network {
    pub(crate) kind: NetworkType,
    pub(crate) dhcp_hosts: [HostId; 2],
    pub(crate) nameserver: Ipv4Addr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Guest {
    pub(crate) network: NetworkId,
    pub(crate) host: HostId,
    pub(crate) ip: Ipv4Addr,
    pub(crate) groups: BTreeSet<GroupId>,
    pub(crate) is_enabled: bool,
    pub(crate) boot_file: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    Ingress,
    Egress,
}

/// Every probe is UDP, so a TCP rule must let none through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Protocol {
    Udp,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Peer {
    Any,
    Prefix(Ipv4Addr, u8),
    Group(GroupId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rule {
    pub(crate) group: GroupId,
    pub(crate) direction: Direction,
    pub(crate) protocol: Protocol,
    /// The first and the last destination port.
    pub(crate) ports: (u16, u16),
    pub(crate) peer: Peer,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    AddGroup(GroupId),
    AddNetwork(NetworkId, Network),
    RemoveNetwork(NetworkId),
    SetNameserver(NetworkId, Ipv4Addr),
    AddGuest(GuestId, Guest),
    RemoveGuest { guest: GuestId, unplug_first: bool },
    SetEnabled(GuestId, bool),
    SetGroups(GuestId, BTreeSet<GroupId>),
    SetBootFile(GuestId, Option<String>),
    Migrate(GuestId, HostId),
    AddRule(Rule),
    RemoveRule(Rule),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Model {
    pub(crate) networks: BTreeMap<NetworkId, Network>,
    pub(crate) guests: BTreeMap<GuestId, Guest>,
    pub(crate) rules: BTreeSet<Rule>,
}

impl Model {
    /// Panics at an action that Neutron would refuse, which is a fault of the planner's.
    pub(crate) fn apply(&mut self, action: &Action) {
        match action.clone() {
            Action::AddGroup(_) => {}
            Action::AddNetwork(id, network) => assert!(self.networks.insert(id, network).is_none()),
            Action::RemoveNetwork(id) => {
                assert!(self.guests_on(id).next().is_none() && self.networks.remove(&id).is_some());
            }
            Action::SetNameserver(id, ip) => {
                self.networks.get_mut(&id).expect("a known network").nameserver = ip;
            }
            Action::AddGuest(id, guest) => {
                assert!(self.networks.contains_key(&guest.network));
                assert!(self.is_free(guest.network, guest.ip));
                assert!(self.guests.insert(id, guest).is_none());
            }
            Action::RemoveGuest { guest, .. } => assert!(self.guests.remove(&guest).is_some()),
            Action::SetEnabled(id, is_enabled) => self.guest(id).is_enabled = is_enabled,
            Action::SetGroups(id, groups) => self.guest(id).groups = groups,
            Action::SetBootFile(id, name) => self.guest(id).boot_file = name,
            Action::Migrate(id, host) => {
                assert_ne!(std::mem::replace(&mut self.guest(id).host, host), host);
            }
            Action::AddRule(rule) => assert!(self.rules.insert(rule)),
            Action::RemoveRule(rule) => assert!(self.rules.remove(&rule)),
        }
    }

    pub(crate) fn guests_on(&self, network: NetworkId) -> impl Iterator<Item = GuestId> {
        self.guests.iter().filter(move |(_, guest)| guest.network == network).map(|(&id, _)| id)
    }

    pub(crate) fn is_free(&self, network: NetworkId, ip: Ipv4Addr) -> bool {
        self.guests_on(network).all(|id| self.guests[&id].ip != ip)
    }

    /// How many networks a host's DHCP agent serves.
    pub(crate) fn served_by(&self, host: HostId) -> usize {
        self.networks.values().filter(|network| network.dhcp_hosts.contains(&host)).count()
    }

    fn guest(&mut self, id: GuestId) -> &mut Guest {
        self.guests.get_mut(&id).expect("a known guest")
    }
}
