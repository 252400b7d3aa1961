//! DHCP for IPv4 (RFC 2131).

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dhcproto::Decodable;
use dhcproto::v4::{HType, Message, MessageType, Opcode, OptionCode as Code};
use ipnet::Ipv4Net;
use neutron_types::MacAddr;

use super::client::{Binding, Client, Route, octets, route_octets};
use super::extra::{self, Family, NEXT_SERVER, Traits, Values};
use super::layout::{self, FILE, HEADER, LONGEST_PART, Layout, SNAME};
use super::settings::{FOREVER, Times};
use super::{Answer, Outcome};
use crate::features::responder::frame::{Endpoint, Envelope};

pub(super) const SERVER_PORT: u16 = 67;
pub(super) const CLIENT_PORT: u16 = 68;

const MAGIC: [u8; 4] = [99, 130, 83, 99];
/// The IP packet that every client must accept.
const SAFE_PACKET: u16 = 576;

/// iPXE's own options, by which it is told from the firmware that loaded it.
const IPXE: u8 = 175;
const MICROSOFT_ROUTES: u8 = 249;
/// The options that a client gets whether or not it asks, in the order in which they get room.
///
/// Guests rely on two of dnsmasq's ways, though the RFCs differ: the router comes even beside
/// classless routes, and any other option, such as a port's extra one, comes only on request.
const UNASKED: [Code; 7] = [
    Code::AddressLeaseTime,
    Code::Renewal,
    Code::Rebinding,
    Code::SubnetMask,
    Code::Router,
    Code::InterfaceMtu,
    Code::BroadcastAddr,
];

/// The room that the message type, the server identifier, an empty client identifier and the
/// [`UNASKED`] options need.
const BEFORE_ROUTES: usize = 70;

/// A client's message.
struct Request {
    header: Message,
    options: BTreeMap<u8, Vec<u8>>,
}

/// The answer to a message, if it calls for one.
pub(super) fn answer(client: &Client<'_>, message: &[u8]) -> Option<Answer> {
    let request = Request::parse(message).filter(|it| it.header.chaddr() == client.mac.octets())?;
    let held = Some(request.header.ciaddr()).filter(|address| !address.is_unspecified());
    let wanted = held.or(request.address(Code::RequestedIpAddress));
    let own = client.bindings().find(|binding| Some(binding.address) == wanted);
    let near = client.bindings().find(|it| wanted.is_some_and(|ip| it.cidr.contains(&ip)));
    let binding = own.or(near).or_else(|| client.bindings().next())?;
    let is_ours = |server| client.bindings().any(|binding| binding.server() == server);

    let (kind, outcome) = match request.kind()? {
        MessageType::Discover => (MessageType::Offer, Outcome::Offer),
        // The client has chosen another server's offer, or has its lease from another.
        _ if !request.address(Code::ServerIdentifier).is_none_or(is_ours) => return None,
        MessageType::Request if own.is_some() => (MessageType::Ack, Outcome::Lease),
        MessageType::Request if wanted.is_some() => (MessageType::Nak, Outcome::Refusal),
        // The mask and the router of one subnet would be wrong for an address of any other.
        MessageType::Inform if held.is_some() && near.is_some() => {
            (MessageType::Ack, Outcome::Information)
        }
        MessageType::Decline if own.is_some() => return Some(Answer::silent(Outcome::Declined)),
        MessageType::Release => return Some(Answer::silent(Outcome::Released)),
        _ => return None,
    };

    let everyone = Endpoint::new(MacAddr::BROADCAST, Ipv4Addr::BROADCAST, CLIENT_PORT);
    let to = match held {
        _ if kind == MessageType::Nak => everyone,
        Some(address) => Endpoint::new(client.mac, address, CLIENT_PORT),
        None if request.header.flags().broadcast() => everyone,
        None => Endpoint::new(client.mac, binding.address, CLIENT_PORT),
    };
    let from = Endpoint::new(client.settings.mac, binding.server(), SERVER_PORT);
    let envelope = Envelope { from, to };
    let room = envelope.room(request.largest_packet().min(client.mtu).max(SAFE_PACKET));
    let message = reply(client, binding, &request, (kind, outcome), room)?;
    Some(Answer { outcome, frame: Some(envelope.udp(&message)) })
}

fn reply(
    client: &Client<'_>,
    binding: Binding<'_>,
    request: &Request,
    (kind, outcome): (MessageType, Outcome),
    room: usize,
) -> Option<Vec<u8>> {
    let (none, xid) = (Ipv4Addr::UNSPECIFIED, request.header.xid());
    let mut header = Message::new_with_id(xid, none, none, none, none, &client.mac.octets());
    header.set_opcode(Opcode::BootReply).set_flags(request.header.flags());
    let begin = |header| {
        let mut layout = Layout::new(header, room);
        layout.add(Code::MessageType, &[kind.into()]);
        layout.add(Code::ServerIdentifier, &binding.server().octets());
        layout
    };
    // RFC 6842 has every reply return it.
    let client_id = request.option(Code::ClientIdentifier).unwrap_or_default();
    let client_id = if client_id.len() <= LONGEST_PART { client_id } else { &[] };
    if outcome == Outcome::Refusal {
        let mut layout = begin(header);
        layout.add(Code::ClientIdentifier, client_id);
        layout.add(Code::Message, b"wrong address");
        return layout.finish(&[]);
    }

    let room_for_routes = (room - HEADER).saturating_sub(BEFORE_ROUTES + client_id.len());
    let (mut values, surplus) = configuration(client, binding, request, room_for_routes);
    if kind == MessageType::Ack {
        header.set_ciaddr(request.header.ciaddr());
    }
    if outcome == Outcome::Information {
        for timer in [Code::AddressLeaseTime, Code::Renewal, Code::Rebinding] {
            values.remove(&key(timer));
        }
    } else {
        header.set_yiaddr(binding.address);
    }
    set_boot_fields(&mut header, &mut values);

    let asked = match request.option(Code::ParameterRequestList) {
        Some(codes) => codes.to_vec(),
        None => values.keys().map(|&code| code as u8).collect(),
    };
    let mut codes = Vec::from_iter(asked.iter().copied().map(Code::from));
    // The routes are too long for the fields that the other options can spill into.
    codes.sort_by_key(|&code| code != Code::ClasslessStaticRoute);
    let (mut layout, mut has_routes) = (begin(header), false);
    layout.add(Code::ClientIdentifier, client_id);
    for code in UNASKED.into_iter().chain(codes) {
        let is_added = values.remove(&key(code)).is_some_and(|value| layout.add(code, &value));
        has_routes |= is_added && code == Code::ClasslessStaticRoute;
    }
    // Each instance is a whole route, and the first has those that matter most. So a client that
    // reads only the first, or each by itself, gets no wrong route.
    if has_routes && request.joins_routes() {
        for &route in surplus.iter().rev() {
            layout.add(Code::ClasslessStaticRoute, &route_octets(route));
        }
    }
    layout.finish(&asked)
}

/// Every option that there is for this client, and the routes that its option has no room for.
fn configuration(
    client: &Client<'_>,
    binding: Binding<'_>,
    request: &Request,
    room_for_routes: usize,
) -> (Values, Vec<Route>) {
    let times = client.settings.times;
    let routes = take_last(&mut client.routes(binding), room_for_routes);
    let timer = |seconds: u32| match seconds {
        FOREVER => Vec::new(),
        _ => seconds.to_be_bytes().into(),
    };
    // A /31 or a /32 has no broadcast address of its own (RFC 3021).
    let broadcast = (binding.cidr.prefix_len() < 31).then(|| binding.cidr.broadcast().into());
    let name = client.host_name(binding.address.into());
    let defaults = [
        (Code::AddressLeaseTime, times.lease.to_be_bytes().into()),
        (Code::Renewal, timer(times.renewal)),
        (Code::Rebinding, timer(times.rebinding)),
        (Code::SubnetMask, binding.cidr.netmask().octets().into()),
        (Code::BroadcastAddr, octets(broadcast)),
        (Code::Router, octets(binding.gateway().map(Into::into))),
        (Code::DomainNameServer, octets(client.name_servers(binding.subnet))),
        (Code::DomainName, client.domains.first().cloned().unwrap_or_default().into()),
        (Code::Hostname, name.split('.').next().unwrap_or_default().into()),
        (Code::InterfaceMtu, client.mtu.to_be_bytes().into()),
        (Code::ClasslessStaticRoute, routes.clone()),
        (MICROSOFT_ROUTES.into(), routes.clone()),
    ];
    let mut values = Values::from_iter(defaults.map(|(code, value)| (key(code), value)));
    let traits = Traits {
        tags: Vec::from_iter(request.options.contains_key(&IPXE).then_some("ipxe")),
        vendor_class: request.option(Code::ClassIdentifier).unwrap_or_default(),
    };
    let server = client.server(binding.server().into());
    extra::apply(client.extra_options(), Family::V4, &traits, &server, &mut values);
    order_timers(&mut values, times.lease);

    // A client that gets classless routes ignores the router option (RFC 3442), so they end with
    // the way to whichever router the port's own options have left it.
    let router = values.get(&key(Code::Router)).and_then(|it| it.first_chunk::<4>());
    let default = router.map(|&router| (Ipv4Net::default(), router.into()));
    let mut all = [client.routes(binding), Vec::from_iter(default)].concat();
    let complete = take_last(&mut all, room_for_routes);
    if values.get(&key(Code::ClasslessStaticRoute)) != Some(&routes) {
        all.clear();
    }
    for code in [Code::ClasslessStaticRoute, MICROSOFT_ROUTES.into()].map(key) {
        values.entry(code).and_modify(|value| {
            if *value == routes {
                value.clone_from(&complete);
            }
        });
    }
    (values, all)
}

/// Takes as many routes off the end as one instance of an option holds in this room.
fn take_last(routes: &mut Vec<Route>, room: usize) -> Vec<u8> {
    let (mut room, mut taken) = (room.min(LONGEST_PART), Vec::new());
    while let Some(route) = routes.pop_if(|it| route_octets(*it).len() <= room) {
        room -= route_octets(route).len();
        taken.insert(0, route);
    }
    // A client adds them in order, and can use only a next hop that is on the link by then.
    taken.sort_by_key(|(_, hop)| !hop.is_unspecified());
    taken.into_iter().flat_map(route_octets).collect()
}

/// A port's own options may have put the timers out of order.
fn order_timers(values: &mut Values, lease: u32) {
    let read = |code| Some(u32::from_be_bytes(*values.get(&key(code))?.first_chunk()?));
    let [renewal, rebinding] = [Code::Renewal, Code::Rebinding].map(read);
    let times = Times::new(lease, renewal.unwrap_or_default(), rebinding.unwrap_or_default());
    for (code, seconds) in [(Code::Renewal, times.renewal), (Code::Rebinding, times.rebinding)] {
        let present = values.get_mut(&key(code)).filter(|it| !it.is_empty() && seconds != FOREVER);
        present.into_iter().for_each(|value| *value = seconds.to_be_bytes().into());
    }
}

/// Older boot ROMs read the server and the file only from the fixed fields.
fn set_boot_fields(header: &mut Message, values: &mut Values) {
    if let Some(&server) = values.remove(&NEXT_SERVER).as_ref().and_then(|it| it.first_chunk::<4>())
    {
        header.set_siaddr(server);
    }
    if let Some(file) = values.get(&key(Code::BootfileName)).filter(|it| it.len() < FILE.len()) {
        header.set_fname(file);
    }
    if let Some(name) = values.get(&key(Code::TFTPServerName)).filter(|it| it.len() < SNAME.len()) {
        header.set_sname(name);
    }
}

fn key(code: Code) -> u16 {
    u8::from(code).into()
}

impl Request {
    fn parse(message: &[u8]) -> Option<Self> {
        let fixed = message.get(..HEADER).filter(|fixed| fixed.ends_with(&MAGIC))?;
        let header = Message::from_bytes(fixed).ok()?;
        let is_direct_request = header.opcode() == Opcode::BootRequest
            && (header.htype(), header.hlen()) == (HType::Eth, 6)
            && header.giaddr().is_unspecified();
        is_direct_request.then_some(Self { header, options: layout::read(message)? })
    }

    /// Whether it joins the instances of the routes option, as RFC 3442 requires of a client that
    /// asks for that. Windows has its own way to carry a long option.
    fn joins_routes(&self) -> bool {
        let asked = self.option(Code::ParameterRequestList).unwrap_or_default();
        asked.contains(&Code::ClasslessStaticRoute.into())
            && !self.option(Code::ClassIdentifier).is_some_and(|class| class.starts_with(b"MSFT"))
    }

    fn option(&self, code: Code) -> Option<&[u8]> {
        self.options.get(&code.into()).map(Vec::as_slice)
    }

    fn fixed<const N: usize>(&self, code: Code) -> Option<[u8; N]> {
        self.option(code)?.try_into().ok()
    }

    fn kind(&self) -> Option<MessageType> {
        self.fixed(Code::MessageType).map(|[kind]| kind.into())
    }

    fn address(&self, code: Code) -> Option<Ipv4Addr> {
        self.fixed::<4>(code).map(Ipv4Addr::from)
    }

    fn largest_packet(&self) -> u16 {
        self.fixed(Code::MaxMessageSize).map_or(SAFE_PACKET, u16::from_be_bytes)
    }
}
