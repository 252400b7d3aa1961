//! DHCP for IPv6 (RFC 8415).

use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;

use agent_rpc::api::Ipv6Mode;
use agent_rpc::resources::Subnet;
use dhcproto::v6::{
    DhcpOption, IAAddr, IANA, IAPD, IATA, Message, MessageType, OptionCode as Code, Status,
    StatusCode, UnknownOption,
};
use dhcproto::{Decoder, Encodable};
use neutron_types::MacAddr;

use super::client::{Client, octets};
use super::extra::{self, Family, Traits, Values};
use super::{Answer, Outcome};
use crate::features::responder::frame::{Endpoint, Envelope};
use crate::features::responder::naming;

pub(super) const SERVER_PORT: u16 = 547;
pub(super) const CLIENT_PORT: u16 = 546;
pub(super) const ALL_SERVERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);
/// The MTU that every IPv6 link has.
pub(super) const LEAST_MTU: u16 = 1280;

/// How the DUIDs of an Ethernet address begin, without a time and with one.
const DUID_LL: [u8; 4] = [0, 3, 0, 1];
const DUID_LLT: [u8; 4] = [0, 1, 0, 1];
const DUID_LENGTHS: RangeInclusive<usize> = 3..=130;
/// The least time in seconds after which a client may be told to ask for its options again.
const SHORTEST_REFRESH: u32 = 600;
/// Limits that keep a reply within [`LEAST_MTU`].
const MOST_ASSOCIATIONS: usize = 4;
const MOST_ADDRESSES: usize = 16;
const MOST_WITHDRAWN: usize = 2;
/// A client takes an offer of this preference without waiting for others.
const HIGHEST_PREFERENCE: u8 = 255;
/// The flags of option 39 that say that the server, and not the client, keeps the name in DNS.
const SERVER_UPDATES: u8 = 0b01;
const OVERRIDDEN: u8 = 0b10;

/// Options in the order in which they came.
struct Options<'a>(Vec<(Code, &'a [u8])>);

/// An IA_NA, IA_TA or IA_PD of the client's.
struct Association {
    code: Code,
    id: u32,
    addresses: Vec<Ipv6Addr>,
}

/// The answer to a message from `sender`, if it calls for one.
pub(super) fn answer(client: &Client<'_>, sender: Endpoint, message: &[u8]) -> Option<Answer> {
    use MessageType::{
        Confirm, Decline, InformationRequest, Rebind, Release, Renew, Request, Solicit,
    };

    let subnet = client.dhcpv6_subnet()?;
    let (&[kind, xid @ ..], rest) = message.split_first_chunk::<4>()?;
    let (kind, request) = (MessageType::from(kind), Options::parse(rest)?);
    let (client_id, server_id) = (request.get(Code::ClientId), request.get(Code::ServerId));
    let associations = request.associations()?;
    let is_valid = match kind {
        Solicit | Confirm => client_id.is_some() && server_id.is_none(),
        Rebind => client_id.is_some() && server_id.is_none() && !associations.is_empty(),
        Request | Renew | Release | Decline => client_id.is_some() && server_id.is_some(),
        InformationRequest => associations.is_empty(),
        _ => false,
    };
    let mac = client.settings.mac;
    if !is_valid
        || client_id.is_some_and(|id| !DUID_LENGTHS.contains(&id.len()))
        || server_id.is_some_and(|id| !is_ours(id, mac))
    {
        return None;
    }

    let own_id = || [&DUID_LL[..], &mac.octets()].concat();
    let mut options = vec![DhcpOption::ServerId(server_id.map_or_else(own_id, Vec::from))];
    options.extend(client_id.map(|id| DhcpOption::ClientId(id.into())));
    let is_offer = kind == Solicit && request.get(Code::RapidCommit).is_none();
    let outcome = match kind {
        InformationRequest => Outcome::Information,
        Confirm => {
            let (outcome, code) = match holds_only_own(client, &associations)? {
                true => (Outcome::Lease, Status::Success),
                false => (Outcome::Refusal, Status::NotOnLink),
            };
            options.push(status(code));
            outcome
        }
        Release | Decline => {
            let own = stateful_addresses(client);
            let unknown = associations.iter().filter(|it| !it.holds_any(&own));
            options.extend(unknown.map(|it| it.answer((0, 0), vec![status(Status::NoBinding)])));
            options.push(status(Status::Success));
            if kind == Release { Outcome::Released } else { Outcome::Declined }
        }
        _ => {
            let is_granted = assign(client, kind, &associations, &mut options);
            match (is_granted, is_offer) {
                (true, true) => options.push(DhcpOption::Preference(HIGHEST_PREFERENCE)),
                (false, true) => options.push(status(Status::NoAddrsAvail)),
                (_, false) => options.extend((kind == Solicit).then_some(DhcpOption::RapidCommit)),
            }
            match (is_granted, is_offer) {
                (false, _) => Outcome::Refusal,
                (true, true) => Outcome::Offer,
                (true, false) => Outcome::Lease,
            }
        }
    };

    let reply_kind = if is_offer { MessageType::Advertise } else { MessageType::Reply };
    let mut reply = Message::new_with_id(reply_kind, xid);
    reply.set_opts(options.into_iter().collect());
    let mut reply = reply.to_vec().ok()?;
    let from = Endpoint::new(mac, mac.link_local(), SERVER_PORT);
    let envelope = Envelope { from, to: sender };
    if !matches!(kind, Confirm | Release | Decline) {
        let room = envelope.room(client.mtu.max(LEAST_MTU));
        for (code, value) in configuration(client, subnet, kind, &request) {
            for value in instances(code.into(), &value) {
                let option = DhcpOption::Unknown(UnknownOption::new(code.into(), value));
                let option = option.to_vec().ok()?;
                if reply.len() + option.len() <= room {
                    reply.extend(option);
                }
            }
        }
    }
    Some(Answer { outcome, frame: Some(envelope.udp(&reply)) })
}

/// The values of an option's instances. Each time source has one of its own (RFC 5908).
fn instances(code: Code, value: &[u8]) -> Vec<Vec<u8>> {
    let Some(Options(sources)) = Options::parse(value).filter(|_| code == Code::NtpServer) else {
        return vec![value.into()];
    };
    let whole = |(code, value): (Code, &[u8])| {
        [&u16::from(code).to_be_bytes(), &(value.len() as u16).to_be_bytes(), value].concat()
    };
    sources.into_iter().map(whole).collect()
}

/// Neutron's own agent puts the time of day in its DUID, and its clients renew with that.
fn is_ours(duid: &[u8], mac: MacAddr) -> bool {
    match duid.strip_suffix(&mac.octets()) {
        Some(head) => head == DUID_LL || head.len() == 8 && head.starts_with(&DUID_LLT),
        None => false,
    }
}

/// Whether all the addresses that a client has are the port's, unless it names none. Any other is
/// of no use on this link, whatever its prefix.
fn holds_only_own(client: &Client<'_>, associations: &[Association]) -> Option<bool> {
    let mut held = associations.iter().flat_map(|it| &it.addresses).peekable();
    held.peek()?;
    Some(held.all(|address| client.ipv6().any(|(own, ..)| own == *address)))
}

/// The addresses that the port gets by DHCPv6.
fn stateful_addresses(client: &Client<'_>) -> Vec<Ipv6Addr> {
    let stateful = client.ipv6().filter(|&(_, mode, _)| mode == Ipv6Mode::Stateful);
    stateful.map(|(address, ..)| address).take(MOST_ADDRESSES).collect()
}

/// Answers each identity association. One gets all of the port's addresses, so that a boot loader
/// and the system that it starts have the same. Returns whether any address was given.
fn assign(
    client: &Client<'_>,
    kind: MessageType,
    associations: &[Association],
    options: &mut Vec<DhcpOption>,
) -> bool {
    let (times, own) = (client.settings.times, stateful_addresses(client));
    let is_on_link = |&address: &Ipv6Addr| {
        client.subnets.iter().any(|subnet| subnet.cidr.contains(&IpAddr::V6(address)))
    };
    let is_off_link =
        |it: &Association| kind == MessageType::Request && !it.addresses.iter().all(is_on_link);
    let candidates = associations.iter().filter(|it| it.code == Code::IANA && !is_off_link(it));
    let holder = candidates.min_by_key(|it| !it.holds_any(&own)).filter(|_| !own.is_empty());
    // The timers are the same in every association of a reply.
    let timers = holder.map_or((0, 0), |_| (times.renewal, times.rebinding));
    let lease = |addr, life| {
        let opts = Default::default();
        DhcpOption::IAAddr(IAAddr { addr, preferred_life: life, valid_life: life, opts })
    };

    for association in associations {
        let is_holder = holder.is_some_and(|holder| std::ptr::eq(holder, association));
        let given = if is_holder { &own[..] } else { &[] };
        let mut inside = Vec::from_iter(given.iter().map(|&address| lease(address, times.lease)));
        if matches!(kind, MessageType::Renew | MessageType::Rebind)
            && association.code == Code::IANA
        {
            let lost = association.addresses.iter().filter(|address| !given.contains(address));
            inside.extend(lost.take(MOST_WITHDRAWN).map(|&address| lease(address, 0)));
        }
        let refusal = match association.code {
            Code::IAPD => Status::NoPrefixAvail,
            _ if is_off_link(association) => Status::NotOnLink,
            _ => Status::NoAddrsAvail,
        };
        inside.extend((!is_holder).then(|| status(refusal)));
        options.push(association.answer(timers, inside));
    }
    holder.is_some()
}

/// The options that the client has asked for, of those that there are for it.
fn configuration(
    client: &Client<'_>,
    subnet: &Subnet,
    kind: MessageType,
    request: &Options<'_>,
) -> Values {
    let search = client.domains.first().and_then(|domain| naming::encode(domain));
    let mut values = Values::from([
        (Code::DomainNameServers.into(), octets(client.name_servers(subnet))),
        (Code::DomainSearchList.into(), search.unwrap_or_default()),
    ]);
    if kind == MessageType::InformationRequest {
        let seconds = client.settings.times.lease.to_be_bytes();
        values.insert(Code::InformationRefreshTime.into(), seconds.into());
    } else {
        values.extend(full_name(client, subnet, request).map(|it| (Code::ClientFqdn.into(), it)));
    }

    let is_ipxe = request.all(Code::UserClass).any(|it| it.windows(4).any(|text| text == b"iPXE"));
    let tags = ["dhcpv6"].into_iter().chain(is_ipxe.then_some("ipxe6")).collect();
    extra::apply(
        client.extra_options(),
        Family::V6,
        &Traits { tags, vendor_class: &[] },
        &client.server(subnet.gateway_ip.unwrap_or(client.settings.mac.link_local().into())),
        &mut values,
    );

    // Whatever the port's options say, only a client with no lease to renew gets a time to refresh.
    let refresh = Code::InformationRefreshTime.into();
    if let Some(time) = values.remove(&refresh).filter(|_| kind == MessageType::InformationRequest)
    {
        values.insert(refresh, time.max(SHORTEST_REFRESH.to_be_bytes().into()));
    }
    // RFC 4704 wants a client both to send a name and to ask for one. Few do both, and dnsmasq
    // tells every client its name.
    let asked = request.get(Code::ORO).unwrap_or_default().as_chunks().0;
    values.retain(|&code, _| {
        asked.contains(&code.to_be_bytes())
            || code == u16::from(Code::ClientFqdn) && request.get(Code::ClientFqdn).is_some()
    });
    values
}

/// The value of the Client FQDN option (RFC 4704).
fn full_name(client: &Client<'_>, subnet: &Subnet, request: &Options<'_>) -> Option<Vec<u8>> {
    let (address, ..) = client.ipv6().find(|(.., other)| other.id == subnet.id)?;
    let name = naming::qualify(&client.host_name(address.into()), &client.domains);
    let wish = request.get(Code::ClientFqdn).and_then(<[u8]>::first);
    let overridden =
        if wish.is_some_and(|flags| flags & SERVER_UPDATES == 0) { OVERRIDDEN } else { 0 };
    let mut value = [vec![SERVER_UPDATES | overridden], naming::encode(&name)?].concat();
    // A name without a domain does not end with the root.
    value.truncate(value.len() - usize::from(client.domains.is_empty()));
    Some(value)
}

fn status(status: Status) -> DhcpOption {
    DhcpOption::StatusCode(StatusCode { status, msg: String::new() })
}

impl<'a> Options<'a> {
    /// Values are kept as bytes. The library's typed options nest to any depth, and some of them
    /// subtract from a length that they have not checked.
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (mut decoder, mut options) = (Decoder::new(bytes), Vec::new());
        while !decoder.buffer().is_empty() {
            let (code, length) = (decoder.read_u16().ok()?, decoder.read_u16().ok()?);
            options.push((code.into(), decoder.read_slice(length.into()).ok()?));
        }
        Some(Self(options))
    }

    fn all(&self, wanted: Code) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |(code, _)| *code == wanted).map(|&(_, value)| value)
    }

    fn get(&self, code: Code) -> Option<&'a [u8]> {
        self.all(code).next()
    }

    fn associations(&self) -> Option<Vec<Association>> {
        let read = |code, value: &[u8]| {
            // An id, and then two timers unless its addresses are temporary.
            let inside = Options::parse(value.get(if code == Code::IATA { 4 } else { 12 }..)?)?;
            let addresses =
                inside.all(Code::IAAddr).map(|it| Some((*it.first_chunk::<16>()?).into()));
            let mut addresses: Vec<Ipv6Addr> = addresses.collect::<Option<_>>()?;
            // That one is only a wish for lifetimes.
            addresses.retain(|address| !address.is_unspecified());
            Some(Association { code, id: u32::from_be_bytes(*value.first_chunk()?), addresses })
        };
        let of_kind = |code| self.all(code).take(MOST_ASSOCIATIONS).map(move |it| read(code, it));
        [Code::IANA, Code::IATA, Code::IAPD].into_iter().flat_map(of_kind).collect()
    }
}

impl Association {
    fn holds_any(&self, addresses: &[Ipv6Addr]) -> bool {
        self.addresses.iter().any(|address| addresses.contains(address))
    }

    fn answer(&self, (t1, t2): (u32, u32), inside: Vec<DhcpOption>) -> DhcpOption {
        let (id, opts) = (self.id, inside.into_iter().collect());
        match self.code {
            Code::IATA => DhcpOption::IATA(IATA { id, opts }),
            Code::IAPD => DhcpOption::IAPD(IAPD { id, t1, t2, opts }),
            _ => DhcpOption::IANA(IANA { id, t1, t2, opts }),
        }
    }
}
