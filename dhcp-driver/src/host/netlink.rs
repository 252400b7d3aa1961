//! Links, addresses and routes of the calling thread's namespace.
//!
//! The kernel does a request's work inside `send`, which for a link can take tens of
//! milliseconds. So this is blocking, and used only on threads set aside for it.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::RawFd;

use ipnet::IpNet;
use neutron_types::MacAddr;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload,
};
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rtnetlink::sys::{Socket, SocketAddr, protocols};
use rtnetlink::{LinkUnspec, LinkVeth};

use crate::Error;

#[derive(Debug, Clone)]
pub(crate) struct Link {
    pub(crate) index: u32,
    pub(crate) name: String,
    pub(crate) mac: Option<MacAddr>,
    mtu: u32,
    up: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Address {
    pub(crate) link: u32,
    pub(crate) cidr: IpNet,
    /// Whether it neither expires nor has been found to be a duplicate.
    pub(crate) sound: bool,
}

/// A route of the main table that the kernel did not derive from an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Route {
    pub(crate) link: u32,
    pub(crate) destination: IpNet,
    pub(crate) gateway: Option<IpAddr>,
}

pub(crate) struct Netlink(Socket);

impl Netlink {
    pub(crate) fn open() -> Result<Self, Error> {
        let open = || {
            let socket = Socket::new(protocols::NETLINK_ROUTE)?;
            socket.connect(&SocketAddr::new(0, 0))?;
            io::Result::Ok(Self(socket))
        };
        open().map_err(|cause| Error::kernel("open", "a netlink socket", cause))
    }

    fn request(&self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let mut answers = Vec::new();
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let answer = NetlinkMessage::<Message>::deserialize(rest)
                    .map_err(|error| io::Error::other(error.to_string()))?;
                let length = (answer.header.length as usize).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
                match answer.payload {
                    NetlinkPayload::InnerMessage(message) => answers.push(message),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(answers),
                    _ => {}
                }
            }
        }
    }

    fn change(
        &self,
        action: &'static str,
        name: impl ToString,
        message: Message,
        flags: u16,
    ) -> Result<(), Error> {
        self.request(message, flags).map(drop).map_err(|cause| Error::kernel(action, name, cause))
    }

    fn dump<T>(
        &self,
        name: &str,
        message: Message,
        read: fn(Message) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let answers = self.request(message, NLM_F_DUMP);
        let answers = answers.map_err(|cause| Error::kernel("list", name, cause))?;
        Ok(answers.into_iter().filter_map(read).collect())
    }

    pub(crate) fn links(&self) -> Result<Vec<Link>, Error> {
        self.dump("devices", Message::GetLink(LinkMessage::default()), read_link)
    }

    pub(crate) fn link(&self, name: &str) -> Result<Option<Link>, Error> {
        match self.request(Message::GetLink(LinkUnspec::new_with_name(name).build()), 0) {
            Ok(answers) => Ok(answers.into_iter().find_map(read_link)),
            Err(error) if error.raw_os_error() == Some(nix::libc::ENODEV) => Ok(None),
            Err(cause) => Err(Error::kernel("look up", name, cause)),
        }
    }

    pub(crate) fn require_link(&self, name: &str) -> Result<Link, Error> {
        self.link(name)?.ok_or_else(|| Error::kernel("find", name, nix::Error::ENODEV))
    }

    pub(crate) fn add_veth(&self, name: &str, peer: &str) -> Result<(), Error> {
        let mut pair = LinkVeth::new(name, peer).build();
        pair.header.flags = LinkFlags::empty();
        self.change("create", name, Message::NewLink(pair), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Deletes the link if it is there.
    pub(crate) fn delete_link(&self, name: &str) -> Result<(), Error> {
        match self.request(Message::DelLink(LinkUnspec::new_with_name(name).build()), 0) {
            Err(cause) if cause.raw_os_error() != Some(nix::libc::ENODEV) => {
                Err(Error::kernel("delete", name, cause))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn move_link(&self, name: &str, mac: MacAddr, to: RawFd) -> Result<(), Error> {
        let link = LinkUnspec::new_with_index(self.require_link(name)?.index);
        let link = link.setns_by_fd(to).address(mac.octets().into()).build();
        self.change("move", name, Message::SetLink(link), 0)
    }

    /// Sets the link up, with this MTU unless it is zero.
    pub(crate) fn raise(&self, link: &Link, mtu: u32) -> Result<(), Error> {
        let mtu = if mtu == 0 { link.mtu } else { mtu };
        if link.up && link.mtu == mtu {
            return Ok(());
        }
        let message = LinkUnspec::new_with_index(link.index).mtu(mtu).up().build();
        self.change("set the MTU and state of", &link.name, Message::SetLink(message), 0)
    }

    pub(crate) fn addresses(&self) -> Result<Vec<Address>, Error> {
        self.dump("addresses", Message::GetAddress(AddressMessage::default()), read_address)
    }

    /// Neutron gives an address to one port only, so only a link-local one is probed for rivals.
    pub(crate) fn add_address(&self, link: u32, cidr: IpNet) -> Result<(), Error> {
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

    pub(crate) fn delete_address(&self, link: u32, cidr: IpNet) -> Result<(), Error> {
        self.change("delete", cidr, Message::DelAddress(address_message(link, cidr)), 0)
    }

    pub(crate) fn routes(&self) -> Result<Vec<Route>, Error> {
        self.dump("routes", Message::GetRoute(RouteMessage::default()), read_route)
    }

    pub(crate) fn add_route(&self, route: Route) -> Result<(), Error> {
        let mut message = route_message(route);
        message.header.protocol = RouteProtocol::Static;
        message.header.scope =
            if route.gateway.is_some() { RouteScope::Universe } else { RouteScope::Link };
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        self.change("add a route to", route.destination, Message::NewRoute(message), flags)
    }

    pub(crate) fn delete_route(&self, route: Route) -> Result<(), Error> {
        let mut message = route_message(route);
        message.header.scope = RouteScope::NoWhere;
        self.change("delete the route to", route.destination, Message::DelRoute(message), 0)
    }

    pub(crate) fn add_neighbour(&self, link: u32, ip: Ipv6Addr, mac: MacAddr) -> Result<(), Error> {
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
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn read_link(message: Message) -> Option<Link> {
    let Message::NewLink(LinkMessage { header, attributes, .. }) = message else { return None };
    let up = header.flags.contains(LinkFlags::Up);
    let mut link = Link { index: header.index, name: String::new(), mac: None, mtu: 0, up };
    for attribute in attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Address(bytes) => link.mac = bytes.try_into().ok().map(MacAddr::new),
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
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
        sound: header.flags.contains(AddressHeaderFlags::Permanent)
            && !header.flags.contains(AddressHeaderFlags::Dadfailed),
    })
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
