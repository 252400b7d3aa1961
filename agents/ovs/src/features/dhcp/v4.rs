//! DHCP for IPv4 (RFC 2131).

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dhcproto::v4::{HType, Message, MessageType, Opcode, OptionCode as Code, UnknownOption};
use dhcproto::{Decodable, Decoder, Encodable};
use ipnet::Ipv4Net;
use neutron_types::MacAddr;

use super::client::{Binding, Client, Route, octets, route_octets};
use super::extra::{self, Family, LONGEST_V4, NEXT_SERVER, Traits, Values};
use super::settings::FOREVER;
use super::{Answer, Outcome};
use crate::features::responder::frame::{Endpoint, Envelope};

pub(super) const SERVER_PORT: u16 = 67;
pub(super) const CLIENT_PORT: u16 = 68;

const MAGIC: [u8; 4] = [99, 130, 83, 99];
/// The length of the fixed fields, with the magic cookie.
const HEADER: usize = 240;
/// The lengths of the `file` and `sname` fields.
const FILE: usize = 128;
const SNAME: usize = 64;
/// BOOTP's length, below which some clients drop a message.
const SHORTEST_MESSAGE: usize = 300;
/// The IP packet that every client must accept.
const SAFE_PACKET: u16 = 576;

/// iPXE's own options, by which it is told from the firmware that loaded it.
const IPXE: u8 = 175;
const MICROSOFT_ROUTES: u8 = 249;
/// The options that a client gets whether or not it asks, in the order in which they get room.
const UNASKED: [Code; 7] = [
    Code::AddressLeaseTime,
    Code::Renewal,
    Code::Rebinding,
    Code::SubnetMask,
    Code::Router,
    Code::InterfaceMtu,
    Code::BroadcastAddr,
];

/// The room that the message type, the server identifier and the [`UNASKED`] options need.
const BEFORE_ROUTES: usize = 68;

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
    let binding = own.or_else(|| client.bindings().next())?;
    let is_ours = |server| client.bindings().any(|binding| binding.server() == server);

    let (kind, outcome) = match request.kind()? {
        MessageType::Discover => (MessageType::Offer, Outcome::Offer),
        // The client has chosen another server's offer.
        MessageType::Request if !request.address(Code::ServerIdentifier).is_none_or(is_ours) => {
            return None;
        }
        MessageType::Request if own.is_some() => (MessageType::Ack, Outcome::Lease),
        MessageType::Request if wanted.is_some() => (MessageType::Nak, Outcome::Refusal),
        MessageType::Inform if held.is_some() => (MessageType::Ack, Outcome::Information),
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
    let mut options = vec![
        (Code::MessageType, vec![kind.into()]),
        (Code::ServerIdentifier, binding.server().octets().into()),
    ];
    if outcome == Outcome::Refusal {
        options.push((Code::Message, b"wrong address".into()));
        return encode(header, options, room);
    }

    let mut values = configuration(client, binding, request, room);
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

    let mut asked = match request.option(Code::ParameterRequestList) {
        Some(codes) => codes.to_vec(),
        None => values.keys().map(|&code| code as u8).collect(),
    };
    // The routes are too long for the fields that the other options can spill into.
    asked.sort_by_key(|&code| Code::from(code) != Code::ClasslessStaticRoute);
    for code in UNASKED.into_iter().chain(asked.into_iter().map(Code::from)) {
        options.extend(values.remove(&key(code)).map(|value| (code, value)));
    }
    encode(header, options, room)
}

/// Every option that there is for this client.
fn configuration(
    client: &Client<'_>,
    binding: Binding<'_>,
    request: &Request,
    room: usize,
) -> Values {
    let room_for_routes = LONGEST_V4.min(room - HEADER - BEFORE_ROUTES);
    let (times, routes) = (client.settings.times, fit(&client.routes(binding), room_for_routes));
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

    // A client that gets classless routes ignores the router option (RFC 3442), so they end with
    // the way to whichever router the port's own options have left it.
    let router = values.get(&key(Code::Router)).and_then(|it| it.first_chunk::<4>());
    let default = router.map(|&router| (Ipv4Net::default(), router.into()));
    let complete =
        fit(&[client.routes(binding), Vec::from_iter(default)].concat(), room_for_routes);
    for code in [Code::ClasslessStaticRoute, MICROSOFT_ROUTES.into()].map(key) {
        values.entry(code).and_modify(|value| {
            if *value == routes {
                value.clone_from(&complete);
            }
        });
    }
    values
}

/// As many routes as there is room for, counted from the last.
fn fit(routes: &[Route], room: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    for route in routes.iter().rev().map(|&route| route_octets(route)) {
        if bytes.len() + route.len() > room {
            break;
        }
        bytes.splice(..0, route);
    }
    bytes
}

/// Older boot ROMs read the server and the file only from the fixed fields.
fn set_boot_fields(header: &mut Message, values: &mut Values) {
    if let Some(&server) = values.remove(&NEXT_SERVER).as_ref().and_then(|it| it.first_chunk::<4>())
    {
        header.set_siaddr(server);
    }
    if let Some(file) = values.get(&key(Code::BootfileName)).filter(|it| it.len() < FILE) {
        header.set_fname(file);
    }
    if let Some(name) = values.get(&key(Code::TFTPServerName)).filter(|it| it.len() < SNAME) {
        header.set_sname(name);
    }
}

/// A message of at most `room` bytes. Options spill into the `file` and `sname` fields if those
/// are free, and one that fits nowhere is left out.
fn encode(mut header: Message, options: Vec<(Code, Vec<u8>)>, room: usize) -> Option<Vec<u8>> {
    const OVERLOAD: usize = 3;
    let end = u8::from(Code::End);
    let if_free = |field: Option<&[u8]>, length| if field.is_none() { length } else { 0 };
    let limits =
        [room - HEADER - OVERLOAD, if_free(header.fname(), FILE), if_free(header.sname(), SNAME)];
    let mut areas = [const { Vec::new() }; 3];
    for (code, value) in options {
        let option = UnknownOption::new(code, value).to_vec().ok()?;
        // Each area keeps a byte for its end mark.
        let fits = |(area, limit): &(&mut Vec<u8>, usize)| area.len() + option.len() < *limit;
        if let Some((area, _)) = areas.iter_mut().zip(limits).find(fits) {
            area.extend(option);
        }
    }
    let [mut main, file, sname] = areas;
    let overload = u8::from(!file.is_empty()) | u8::from(!sname.is_empty()) << 1;
    if !file.is_empty() {
        header.set_fname(&[file, vec![end]].concat());
    }
    if !sname.is_empty() {
        header.set_sname(&[sname, vec![end]].concat());
    }
    if overload != 0 {
        main.extend([Code::OptionOverload.into(), 1, overload]);
    }
    let mut message = [header.to_vec().ok()?, main, vec![end]].concat();
    message.resize(message.len().max(SHORTEST_MESSAGE), 0);
    Some(message)
}

fn key(code: Code) -> u16 {
    u8::from(code).into()
}

impl Request {
    /// Options are kept as bytes. The library's typed ones end, without a word, at the first value
    /// that it dislikes, such as a host name that is not UTF-8.
    fn parse(message: &[u8]) -> Option<Self> {
        let (fixed, rest) = message.split_at_checked(HEADER)?;
        let header = Message::from_bytes(fixed).ok().filter(|_| fixed.ends_with(&MAGIC))?;
        let is_direct_request = header.opcode() == Opcode::BootRequest
            && (header.htype(), header.hlen()) == (HType::Eth, 6)
            && header.giaddr().is_unspecified();
        if !is_direct_request {
            return None;
        }
        let (mut decoder, mut options) = (Decoder::new(rest), BTreeMap::<_, Vec<_>>::new());
        loop {
            match decoder.peek_u8().map_or(Code::End, Code::from) {
                Code::End => return Some(Self { header, options }),
                Code::Pad => drop(decoder.read_u8()),
                _ => {
                    let (code, part) = UnknownOption::decode(&mut decoder).ok()?.into_parts();
                    options.entry(code.into()).or_default().extend(part);
                }
            }
        }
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
