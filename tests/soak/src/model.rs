//! What the tenant has asked of the cloud, and the actions that change it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use clap::ValueEnum;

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

// No number is used twice in a run.
numbered!(HostId "host", NetworkId "net", GuestId "guest", GroupId "group", QosId "qos");

pub(crate) const HOSTS: [HostId; 3] = [HostId(1), HostId(2), HostId(3)];

/// The last bytes of the guests' addresses.
pub(crate) const GUEST_ADDRESSES: Range<u8> = 16..26;

/// An address in `10.0.0.0/24`. Most networks have that subnet, so that only the agents keep them
/// apart.
pub(crate) const fn address(last: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, last)
}

/// Another address of the same subnet.
pub(crate) const fn beside(ip: Ipv4Addr, last: u8) -> Ipv4Addr {
    Ipv4Addr::from_bits(ip.to_bits() & !0xff | last as u32)
}

/// The external network's subnet.
pub(crate) const OUTSIDE: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 0);

/// The model names every address by its IPv4 form. Each has an IPv6 twin that ends in the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    pub(crate) fn address(self, ip: Ipv4Addr) -> IpAddr {
        let [_, subnet, _, last] = ip.octets().map(u16::from);
        match self {
            Self::V4 => ip.into(),
            Self::V6 => Ipv6Addr::new(0xfd00, subnet, 0, 0, 0, 0, 0, last).into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NetworkType {
    Flat,
    Vlan,
    Vxlan,
    Gre,
    Geneve,
}

/// What a network is to the router.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Isolated,
    Routed,
    External,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Router {
    Ha,
    Distributed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Network {
    pub(crate) kind: NetworkType,
    pub(crate) role: Role,
    /// The first address of its /24.
    pub(crate) subnet: Ipv4Addr,
    pub(crate) dhcp_hosts: Vec<HostId>,
    pub(crate) nameserver: Ipv4Addr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attachment {
    Plain,
    TrunkParent,
    /// Its host is its parent's.
    SubportOf(GuestId),
}

/// A guest's part in its network's *shared address*: a MAC and an IP address that move, as VRRP's do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Share {
    None,
    /// Its port has the address pair.
    Standby,
    /// It also sends from the address.
    Holder,
}

/// A port, and whatever is behind it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Guest {
    pub(crate) network: NetworkId,
    pub(crate) host: HostId,
    pub(crate) ip: Ipv4Addr,
    pub(crate) attachment: Attachment,
    /// `None` if it has no port security.
    pub(crate) groups: Option<BTreeSet<GroupId>>,
    pub(crate) is_enabled: bool,
    pub(crate) share: Share,
    pub(crate) has_floating_ip: bool,
    /// Whether it is the one guest that its network's local IP leads to.
    pub(crate) has_local_ip: bool,
    pub(crate) qos: Option<QosId>,
    pub(crate) boot_file: Option<String>,
}

impl Guest {
    pub(crate) fn new(
        network: NetworkId,
        host: HostId,
        ip: Ipv4Addr,
        groups: Option<BTreeSet<GroupId>>,
    ) -> Self {
        Self {
            network,
            host,
            ip,
            attachment: Attachment::Plain,
            groups,
            is_enabled: true,
            share: Share::None,
            has_floating_ip: false,
            has_local_ip: false,
            qos: None,
            boot_file: None,
        }
    }

    pub(crate) fn parent(&self) -> Option<GuestId> {
        match self.attachment {
            Attachment::SubportOf(parent) => Some(parent),
            Attachment::Plain | Attachment::TrunkParent => None,
        }
    }

    pub(crate) fn shared_ip(&self) -> Ipv4Addr {
        beside(self.ip, 100)
    }

    pub(crate) fn local_ip(&self) -> Ipv4Addr {
        beside(self.ip, 98)
    }

    /// It follows from the fixed address, whether or not the guest has it now.
    pub(crate) fn floating_ip(&self) -> Ipv4Addr {
        let [_, subnet, _, last] = self.ip.octets();
        beside(OUTSIDE, 100 + 20 * subnet + last)
    }
}

/// One of Nova's sequences. Each ends with the guest running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    HardReboot,
    StopAndStart,
    Reattach,
    AbortMigration(HostId),
    Migrate(HostId),
    Resize(HostId),
    Evacuate(HostId),
    ShelveAndUnshelve(HostId),
}

impl Operation {
    /// The other host that it involves.
    pub(crate) fn target(self) -> Option<HostId> {
        match self {
            Self::HardReboot | Self::StopAndStart | Self::Reattach => None,
            Self::AbortMigration(host)
            | Self::Migrate(host)
            | Self::Resize(host)
            | Self::Evacuate(host)
            | Self::ShelveAndUnshelve(host) => Some(host),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    Ingress,
    Egress,
}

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
    pub(crate) family: Family,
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
    RemoveGuest {
        guest: GuestId,
        unplug_first: bool,
    },
    SetEnabled(GuestId, bool),
    SetGroups(GuestId, Option<BTreeSet<GroupId>>),
    SetBootFile(GuestId, Option<String>),
    SetPair(GuestId, bool),
    /// The guest takes the shared address. Neutron hears nothing of it.
    Claim(GuestId),
    SetFloatingIp(GuestId, bool),
    SetLocalIp(GuestId, bool),
    SetQos(GuestId, Option<QosId>),
    /// Gives a QoS policy a DSCP mark, and makes the policy if it is new.
    SetMark(QosId, u8),
    SetLogging(bool),
    Nova(GuestId, Operation),
    AddRouter(Router),
    AddRule(Rule),
    RemoveRule(Rule),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Model {
    pub(crate) networks: BTreeMap<NetworkId, Network>,
    pub(crate) guests: BTreeMap<GuestId, Guest>,
    pub(crate) rules: BTreeSet<Rule>,
    pub(crate) marks: BTreeMap<QosId, u8>,
    pub(crate) is_logging: bool,
}

impl Model {
    /// Panics at an action that Neutron would refuse, which is a fault of the planner's.
    pub(crate) fn apply(&mut self, action: &Action) {
        match action.clone() {
            Action::AddGroup(_) | Action::AddRouter(_) => {}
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
            Action::RemoveGuest { guest, .. } => {
                assert!(self.subports(guest).is_empty());
                let guest = self.guests.remove(&guest).expect("a known guest");
                assert!(!guest.has_floating_ip && !guest.has_local_ip);
            }
            Action::SetEnabled(id, is_enabled) => self.guest(id).is_enabled = is_enabled,
            Action::SetGroups(id, groups) => {
                assert!(groups.is_some() || self.guest(id).share == Share::None);
                self.guest(id).groups = groups;
            }
            Action::SetBootFile(id, name) => self.guest(id).boot_file = name,
            Action::SetPair(id, has_pair) => {
                assert!(self.guest(id).groups.is_some());
                self.guest(id).share = if has_pair { Share::Standby } else { Share::None };
            }
            Action::Claim(id) => {
                if let Some(holder) = self.holder(self.guests[&id].network) {
                    self.guest(holder).share = Share::Standby;
                }
                assert_eq!(self.guest(id).share, Share::Standby);
                self.guest(id).share = Share::Holder;
            }
            Action::SetFloatingIp(id, has_one) => self.guest(id).has_floating_ip = has_one,
            Action::SetLocalIp(id, has_one) => self.guest(id).has_local_ip = has_one,
            Action::SetQos(id, qos) => self.guest(id).qos = qos,
            Action::SetMark(qos, mark) => drop(self.marks.insert(qos, mark)),
            Action::SetLogging(is_on) => self.is_logging = is_on,
            Action::Nova(_, Operation::AbortMigration(_)) => {}
            Action::Nova(id, operation) => {
                if let Some(host) = operation.target() {
                    for member in self.subports(id).into_iter().chain([id]) {
                        assert_ne!(std::mem::replace(&mut self.guest(member).host, host), host);
                    }
                }
            }
            Action::AddRule(rule) => assert!(self.rules.insert(rule)),
            Action::RemoveRule(rule) => assert!(self.rules.remove(&rule)),
        }
    }

    pub(crate) fn guests_on(&self, network: NetworkId) -> impl Iterator<Item = GuestId> {
        self.guests.iter().filter(move |(_, guest)| guest.network == network).map(|(&id, _)| id)
    }

    pub(crate) fn subports(&self, parent: GuestId) -> Vec<GuestId> {
        let members = self.guests.iter().filter(|(_, guest)| guest.parent() == Some(parent));
        members.map(|(&id, _)| id).collect()
    }

    pub(crate) fn holder(&self, network: NetworkId) -> Option<GuestId> {
        self.guests_on(network).find(|id| self.guests[id].share == Share::Holder)
    }

    pub(crate) fn local_ip_holder(&self, network: NetworkId) -> Option<GuestId> {
        self.guests_on(network).find(|id| self.guests[id].has_local_ip)
    }

    pub(crate) fn role(&self, guest: &Guest) -> Role {
        self.networks[&guest.network].role
    }

    /// The guests whose ports an action plugs, unplugs or wires afresh.
    pub(crate) fn disturbed_by(&self, action: &Action) -> Vec<GuestId> {
        match *action {
            Action::AddGuest(id, _)
            | Action::RemoveGuest { guest: id, .. }
            | Action::SetEnabled(id, _) => vec![id],
            Action::Nova(id, _) => [self.subports(id), vec![id]].concat(),
            Action::SetGroups(id, ref groups)
                if groups.is_some() != self.guests[&id].groups.is_some() =>
            {
                vec![id]
            }
            _ => Vec::new(),
        }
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
