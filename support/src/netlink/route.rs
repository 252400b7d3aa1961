//! Links, addresses, routes and sysctls of the calling thread's network namespace.

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::RawFd;
use std::{fs, io};

use ipnet::IpNet;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload,
};
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rtnetlink::sys::{Socket, SocketAddr, protocols};
use rtnetlink::{LinkUnspec, LinkVeth};

use super::{DUMP_ATTEMPTS, Reply};
use crate::MacAddr;

/// A request that the kernel refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {name}: {cause}")]
#[non_exhaustive]
pub struct Error {
    /// What was tried.
    pub action: &'static str,
    /// The device, address or setting.
    pub name: String,
    /// What the kernel said.
    pub cause: io::Error,
}

impl Error {
    fn new(action: &'static str, name: impl ToString, cause: impl Into<io::Error>) -> Self {
        Self { action, name: name.to_string(), cause: cause.into() }
    }
}

/// A network device.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Link {
    /// The interface index.
    pub index: u32,
    /// The interface name.
    pub name: String,
    /// The text that describes it, if it has any.
    pub alias: Option<String>,
    /// The hardware address, if that is an Ethernet address.
    pub mac: Option<MacAddr>,
    /// Whether the device is one end of a veth pair.
    pub is_veth: bool,
    /// Whether it is a dummy device, which only holds addresses.
    pub is_dummy: bool,
    /// The index of the bridge or bond that the device is a port of.
    pub master: Option<u32>,
    /// The index of the device that it is stacked on, as a VLAN device is. A veth has its peer here.
    pub parent: Option<u32>,
    /// What its driver calls its port on an embedded switch, such as `p0` or `pf0vf1`.
    pub port_name: Option<String>,
    /// Its MTU.
    pub mtu: u32,
    /// Whether it is administratively up.
    pub up: bool,
    /// Whether it is up and has a carrier.
    pub has_carrier: bool,
}

/// An address of a device.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Address {
    /// The device's index.
    pub link: u32,
    /// The address, with its prefix length.
    pub cidr: IpNet,
    /// Whether the address is permanent, and has not been found to be a duplicate.
    pub is_usable: bool,
}

/// A route of the main table that the kernel did not derive from an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route {
    /// The index of the outgoing device.
    pub link: u32,
    /// The prefix that is routed.
    pub destination: IpNet,
    /// The next hop, unless the destination is on the link.
    pub gateway: Option<IpAddr>,
}

/// An IPv6 neighbour whose MAC address is known.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Neighbour {
    /// The device's index.
    pub link: u32,
    /// Its IP address.
    pub address: Ipv6Addr,
    /// Its MAC address.
    pub mac: MacAddr,
}

/// A permanent entry of a device's own forwarding database, for every VLAN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FdbEntry {
    /// The device's index.
    pub link: u32,
    /// The address.
    pub mac: MacAddr,
}

/// A routing socket, in the network namespace of the thread that opened it.
///
/// The kernel does a request's work inside `send`, which for a link can take tens of milliseconds.
/// So every call blocks, and async code should make it on another thread.
#[derive(Debug)]
pub struct Netlink(Socket);

impl Netlink {
    /// Opens a socket.
    pub fn open() -> Result<Self, Error> {
        let open = || {
            let socket = Socket::new(protocols::NETLINK_ROUTE)?;
            socket.connect(&SocketAddr::new(0, 0))?;
            io::Result::Ok(Self(socket))
        };
        open().map_err(|cause| Error::new("open", "a netlink socket", cause))
    }

    fn request(&self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let (mut reply, mut answers) = (Reply::default(), Vec::new());
        while !reply.read(&self.0.recv_from_full()?.0, |message| {
            answers.push(NetlinkMessage::<Message>::deserialize(message.into_inner()));
        })? {}
        let inner = |answer: Result<NetlinkMessage<_>, _>| match answer.map(|it| it.payload) {
            Ok(NetlinkPayload::InnerMessage(message)) => Some(Ok(message)),
            Ok(_) => None,
            Err(error) => Some(Err(io::Error::other(error))),
        };
        answers.into_iter().filter_map(inner).collect()
    }

    fn change(
        &self,
        action: &'static str,
        name: impl ToString,
        message: Message,
        flags: u16,
    ) -> Result<(), Error> {
        self.request(message, flags).map(drop).map_err(|cause| Error::new(action, name, cause))
    }

    fn dump<T>(
        &self,
        name: &str,
        message: Message,
        read: fn(Message) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let mut attempts = (0..DUMP_ATTEMPTS).map(|_| self.request(message.clone(), NLM_F_DUMP));
        let is_interrupted = |error: &io::Error| error.kind() == io::ErrorKind::Interrupted;
        let answers = attempts.find(|answers| !answers.as_ref().is_err_and(is_interrupted));
        let answers = answers.unwrap_or_else(|| Err(io::ErrorKind::Interrupted.into()));
        let answers = answers.map_err(|cause| Error::new("list", name, cause))?;
        Ok(answers.into_iter().filter_map(read).collect())
    }

    /// Every device.
    pub fn links(&self) -> Result<Vec<Link>, Error> {
        self.dump("devices", Message::GetLink(LinkMessage::default()), read_link)
    }

    /// The device with this name. A name that is too long for a device names none.
    pub fn link(&self, name: &str) -> Result<Option<Link>, Error> {
        if name.len() >= nix::libc::IFNAMSIZ {
            return Ok(None);
        }
        self.find_link(name, LinkUnspec::new_with_name(name).build())
    }

    /// The device with this index.
    pub fn link_at(&self, index: u32) -> Result<Option<Link>, Error> {
        self.find_link(&format!("device {index}"), LinkUnspec::new_with_index(index).build())
    }

    fn find_link(&self, name: &str, wanted: LinkMessage) -> Result<Option<Link>, Error> {
        match self.request(Message::GetLink(wanted), 0) {
            Ok(answers) => Ok(answers.into_iter().find_map(read_link)),
            Err(error) if error.raw_os_error() == Some(nix::libc::ENODEV) => Ok(None),
            Err(cause) => Err(Error::new("look up", name, cause)),
        }
    }

    /// The device with this name, which must exist.
    pub fn require_link(&self, name: &str) -> Result<Link, Error> {
        self.link(name)?.ok_or_else(|| Error::new("find", name, nix::Error::ENODEV))
    }

    /// Creates a veth pair, with both ends down.
    pub fn add_veth(&self, name: &str, peer: &str) -> Result<(), Error> {
        let mut pair = LinkVeth::new(name, peer).build();
        // The builder would bring one end up.
        (pair.header.flags, pair.header.change_mask) = Default::default();
        self.change("create", name, Message::NewLink(pair), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Deletes a device, if it exists.
    pub fn delete_link(&self, name: &str) -> Result<(), Error> {
        match self.request(Message::DelLink(LinkUnspec::new_with_name(name).build()), 0) {
            Err(cause) if cause.raw_os_error() != Some(nix::libc::ENODEV) => {
                Err(Error::new("delete", name, cause))
            }
            _ => Ok(()),
        }
    }

    /// Gives a device a MAC address, and moves it to the namespace that `to` refers to.
    pub fn move_link(&self, name: &str, mac: MacAddr, to: RawFd) -> Result<(), Error> {
        let link = LinkUnspec::new_with_index(self.require_link(name)?.index);
        let link = link.setns_by_fd(to).address(mac.octets().into()).build();
        self.change("move", name, Message::SetLink(link), 0)
    }

    /// Sets a device up or down, and sets its MTU if one is given. Sends nothing if both are right.
    pub fn set_link(&self, link: &Link, up: bool, mtu: Option<u32>) -> Result<(), Error> {
        let mtu = mtu.unwrap_or(link.mtu);
        if (link.up, link.mtu) == (up, mtu) {
            return Ok(());
        }
        let change = LinkUnspec::new_with_index(link.index).mtu(mtu);
        let message = if up { change.up() } else { change.down() }.build();
        self.change("set the MTU and state of", &link.name, Message::SetLink(message), 0)
    }

    /// Sets a device's [`alias`](Link::alias), of at most 254 bytes.
    pub fn set_alias(&self, link: &Link, alias: &str) -> Result<(), Error> {
        let mut message = LinkUnspec::new_with_index(link.index).build();
        message.attributes.push(LinkAttribute::IfAlias(alias.into()));
        self.change("set the alias of", &link.name, Message::SetLink(message), 0)
    }

    /// The addresses of every device.
    pub fn addresses(&self) -> Result<Vec<Address>, Error> {
        self.dump("addresses", Message::GetAddress(AddressMessage::default()), read_address)
    }

    /// Adds an address. Only a link-local IPv6 address goes through duplicate detection.
    pub fn add_address(&self, link: u32, cidr: IpNet) -> Result<(), Error> {
        let mut message = address_message(link, cidr);
        match cidr {
            IpNet::V4(cidr) if cidr.prefix_len() < 31 => {
                message.attributes.push(AddressAttribute::Broadcast(cidr.broadcast()));
            }
            IpNet::V6(cidr) if !cidr.addr().is_unicast_link_local() => {
                message.header.flags = AddressHeaderFlags::Nodad;
            }
            _ => {}
        }
        self.change("add", cidr, Message::NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// Deletes an address.
    pub fn delete_address(&self, link: u32, cidr: IpNet) -> Result<(), Error> {
        self.change("delete", cidr, Message::DelAddress(address_message(link, cidr)), 0)
    }

    /// The static routes of the main table.
    pub fn routes(&self) -> Result<Vec<Route>, Error> {
        self.dump("routes", Message::GetRoute(RouteMessage::default()), read_route)
    }

    /// Adds a route, or replaces the route to its destination.
    pub fn add_route(&self, route: Route) -> Result<(), Error> {
        let mut message = route_message(route);
        message.header.protocol = RouteProtocol::Static;
        message.header.scope =
            if route.gateway.is_some() { RouteScope::Universe } else { RouteScope::Link };
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        self.change("add a route to", route.destination, Message::NewRoute(message), flags)
    }

    /// Deletes a route.
    pub fn delete_route(&self, route: Route) -> Result<(), Error> {
        let mut message = route_message(route);
        message.header.scope = RouteScope::NoWhere;
        self.change("delete the route to", route.destination, Message::DelRoute(message), 0)
    }

    /// The IPv6 neighbours of every device.
    pub fn neighbours(&self) -> Result<Vec<Neighbour>, Error> {
        let mut message = NeighbourMessage::default();
        message.header.family = AddressFamily::Inet6;
        self.dump("neighbours", Message::GetNeighbour(message), read_neighbour)
    }

    /// Adds a permanent IPv6 neighbour entry.
    pub fn add_neighbour(&self, link: u32, ip: Ipv6Addr, mac: MacAddr) -> Result<(), Error> {
        let mut message = NeighbourMessage::default();
        message.header.family = AddressFamily::Inet6;
        message.header.ifindex = link;
        message.header.state = NeighbourState::Permanent;
        message.attributes = vec![
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)),
            NeighbourAttribute::LinkLayerAddress(mac.octets().into()),
        ];
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        self.change("add the neighbour", ip, Message::NewNeighbour(message), flags)
    }

    /// Deletes the IPv6 neighbour entries that came from the network, so that the kernel asks again.
    pub fn flush_neighbours(&self) -> Result<(), Error> {
        let mut all = NeighbourMessage::default();
        all.header.family = AddressFamily::Inet6;
        for entry in self.dump("neighbours", Message::GetNeighbour(all), read_learned_neighbour)? {
            match self.request(Message::DelNeighbour(entry), 0) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(Error::new("delete", "a neighbour", cause));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The permanent entries that devices have in their own forwarding databases, as
    /// `bridge fdb show self` lists them. A bridge's entries for its ports are not among them.
    pub fn fdb_entries(&self) -> Result<Vec<FdbEntry>, Error> {
        let mut message = NeighbourMessage::default();
        message.header.family = AddressFamily::Bridge;
        self.dump("forwarding entries", Message::GetNeighbour(message), read_fdb_entry)
    }

    /// Has a device take in the frames for one more address.
    pub fn add_fdb_entry(&self, entry: FdbEntry) -> Result<(), Error> {
        let message = Message::NewNeighbour(fdb_message(entry));
        self.change("add the forwarding entry", entry.mac, message, NLM_F_CREATE)
    }

    /// Deletes such an entry.
    pub fn delete_fdb_entry(&self, entry: FdbEntry) -> Result<(), Error> {
        let message = Message::DelNeighbour(fdb_message(entry));
        self.change("delete the forwarding entry", entry.mac, message, 0)
    }
}

/// Sets a value under `/proc/sys/net`, such as `ipv6/conf/eth0/disable_ipv6`, if it differs.
/// A setting that does not exist is no error, since a kernel without IPv6 has none of its settings.
pub fn set_sysctl(name: &str, value: &str) -> Result<(), Error> {
    let path = format!("/proc/sys/net/{name}");
    let set = |old: String| if old.trim() == value { Ok(()) } else { fs::write(&path, value) };
    match fs::read_to_string(&path).and_then(set) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Error::new("set", path, cause))
        }
        _ => Ok(()),
    }
}

/// How many connections the kernel's tracker can hold, which is 0 for no limit, and how many it does.
pub fn conntrack_size() -> Result<(u32, u32), Error> {
    let read = |name| {
        let path = format!("/proc/sys/net/netfilter/{name}");
        let parse = |text: String| text.trim().parse().map_err(io::Error::other);
        fs::read_to_string(&path).and_then(parse).map_err(|cause| Error::new("read", path, cause))
    };
    Ok((read("nf_conntrack_max")?, read("nf_conntrack_count")?))
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn read_link(message: Message) -> Option<Link> {
    let Message::NewLink(LinkMessage { header, attributes, .. }) = message else { return None };
    let up = header.flags.contains(LinkFlags::Up);
    let has_carrier = header.flags.contains(LinkFlags::LowerUp);
    let mut link = Link { index: header.index, up, has_carrier, ..Link::default() };
    for attribute in attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::IfAlias(alias) => link.alias = Some(alias),
            LinkAttribute::Address(bytes) => link.mac = bytes.try_into().ok().map(MacAddr::new),
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Controller(index) => link.master = Some(index),
            LinkAttribute::Link(index) => link.parent = Some(index),
            LinkAttribute::PhysPortName(name) => link.port_name = Some(name),
            LinkAttribute::LinkInfo(info) => {
                link.is_veth = info.contains(&LinkInfo::Kind(InfoKind::Veth));
                link.is_dummy = info.contains(&LinkInfo::Kind(InfoKind::Dummy));
            }
            _ => {}
        }
    }
    Some(link)
}

fn address_message(link: u32, cidr: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(cidr.addr());
    message.header.prefix_len = cidr.prefix_len();
    message.header.index = link;
    message.attributes =
        vec![AddressAttribute::Local(cidr.addr()), AddressAttribute::Address(cidr.addr())];
    message
}

fn read_address(message: Message) -> Option<Address> {
    let Message::NewAddress(AddressMessage { header, attributes, .. }) = message else {
        return None;
    };
    let address = attributes.into_iter().find_map(|attribute| match attribute {
        AddressAttribute::Address(address) => Some(address),
        _ => None,
    })?;
    Some(Address {
        link: header.index,
        cidr: IpNet::new(address, header.prefix_len).ok()?,
        is_usable: header.flags.contains(AddressHeaderFlags::Permanent)
            && !header.flags.contains(AddressHeaderFlags::Dadfailed),
    })
}

fn read_neighbour(message: Message) -> Option<Neighbour> {
    let Message::NewNeighbour(NeighbourMessage { header, attributes, .. }) = message else {
        return None;
    };
    let (mut address, mut mac) = (None, None);
    for attribute in attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => address = Some(ip),
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok(),
            _ => {}
        }
    }
    Some(Neighbour { link: header.ifindex, address: address?, mac: MacAddr::new(mac?) })
}

/// The message that names such an entry.
fn read_learned_neighbour(message: Message) -> Option<NeighbourMessage> {
    let Message::NewNeighbour(mut entry) = message else { return None };
    entry.attributes.retain(|it| matches!(it, NeighbourAttribute::Destination(_)));
    let is_static = matches!(entry.header.state, NeighbourState::Permanent | NeighbourState::Noarp);
    (!is_static).then_some(entry)
}

fn fdb_message(entry: FdbEntry) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = AddressFamily::Bridge;
    message.header.ifindex = entry.link;
    message.header.state = NeighbourState::Permanent;
    message.header.flags = NeighbourFlags::Own;
    message.attributes = vec![NeighbourAttribute::LinkLayerAddress(entry.mac.octets().into())];
    message
}

fn read_fdb_entry(message: Message) -> Option<FdbEntry> {
    let Message::NewNeighbour(NeighbourMessage { header, attributes, .. }) = message else {
        return None;
    };
    let mac = attributes.into_iter().find_map(|attribute| match attribute {
        NeighbourAttribute::LinkLayerAddress(bytes) => bytes.try_into().ok().map(MacAddr::new),
        _ => None,
    })?;
    let is_own = header.flags.contains(NeighbourFlags::Own);
    (is_own && header.state == NeighbourState::Permanent)
        .then_some(FdbEntry { link: header.ifindex, mac })
}

fn route_message(route: Route) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(route.destination.addr());
    message.header.destination_prefix_length = route.destination.prefix_len();
    message.header.table = RouteHeader::RT_TABLE_MAIN;
    message.header.kind = RouteType::Unicast;
    message.attributes = vec![
        RouteAttribute::Destination(route.destination.addr().into()),
        RouteAttribute::Oif(route.link),
    ];
    message.attributes.extend(route.gateway.map(|it| RouteAttribute::Gateway(it.into())));
    message
}

fn read_route(message: Message) -> Option<Route> {
    let Message::NewRoute(RouteMessage { header, attributes, .. }) = message else { return None };
    if header.table != RouteHeader::RT_TABLE_MAIN || header.protocol == RouteProtocol::Kernel {
        return None;
    }
    let ip = |address| match address {
        RouteAddress::Inet(ip) => Some(IpAddr::V4(ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::V6(ip)),
        _ => None,
    };
    let mut destination = match header.address_family {
        AddressFamily::Inet => IpAddr::from([0u8; 4]),
        AddressFamily::Inet6 => IpAddr::from([0u8; 16]),
        _ => return None,
    };
    let (mut link, mut gateway) = (None, None);
    for attribute in attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address)?,
            RouteAttribute::Gateway(address) => gateway = ip(address),
            RouteAttribute::Oif(index) => link = Some(index),
            _ => {}
        }
    }
    let destination = IpNet::new(destination, header.destination_prefix_length).ok()?;
    Some(Route { link: link?, destination, gateway })
}
