//! The flows that lead a segment's guests from a local IP to the port that answers for it.
//!
//! ```text
//! client ─► 0 ─► 30 ─► 31 destination := the server's ─► 32 learn ─► 58 meters ─► filters ─► server
//! server ─► 0 ─► 30 look up in 33 ─► 58 meters ─► filters ─► 34 source := the local IP ─► client
//! ```
//!
//! A request is translated before the filters and a reply after them, so that security groups judge
//! one connection between the two ports' own addresses. With conntrack, tables 32 to 34 are unused,
//! and a reply is translated at once: only iptables filters such a segment, outside the switch.

use std::net::{IpAddr, Ipv4Addr};

use agent_pipeline::firewall::{before_delivery, with_connection};
use agent_pipeline::tables::{COOKIE, REG_VLAN, int};
use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{
    Action, Cookie, Ct, CtState, Field, Flow, Learn, Match, Nat, NatSide, OfPort, Subfield,
    TableId, eth_type, ip_proto,
};

use super::fragments::Aliases;
use crate::features::arp;

/// Records a client's request, so that the reply can be translated back.
const LEARN: TableId = TableId(32);
/// Holds only what the switch learns.
const REPLIES: TableId = TableId(33);
/// Gives a reply the source that its client expects.
const RESTORE: TableId = TableId(34);
/// Takes a request back from the tracker.
const TRACKED: TableId = TableId(35);
pub(super) const TABLES: &[TableId] = &[LEARN, REPLIES, RESTORE, TRACKED];

/// The address that the client sent to.
const ASKED: Field = Field::reg(3);
/// The client's local VLAN. The firewall's register would tell other features that it has been there.
const SEGMENT: Subfield = Subfield::new(Field::reg(4), 0, 12);
/// Whether the request was translated, and so its reply is still to be.
const IS_TRANSLATED: Subfield = Subfield::new(Field::reg(4), 12, 1);
/// Whether a reply was known only by its addresses, and so is taken for that of the last request.
const IS_GUESS: Subfield = Subfield::new(Field::reg(4), 13, 1);
/// Whether this is a request that has been translated.
const IS_REQUEST: Subfield = Subfield::new(Field::reg(4), 14, 1);

/// [`ASKED`] and [`IS_TRANSLATED`], in the label of the firewall's record of a connection.
const LABEL_ASKED: Subfield = Subfield::new(Field::CT_LABEL, 0, 32);
const LABEL_TRANSLATED: Subfield = Subfield::new(Field::CT_LABEL, 32, 1);

/// How many flows the switch may learn for one client.
const LEARNED_PER_CLIENT: u32 = 8192;
const TCP_IDLE_SECONDS: u16 = 3600;
const CLOSED_IDLE_SECONDS: u16 = 10;
const IDLE_SECONDS: u16 = 30;

/// How replies find their way back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Conntrack,
    /// By learned flows. The userspace datapath needs [`Aliases`] for fragments.
    Static {
        is_userspace: bool,
    },
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Endpoint {
    pub(super) ofport: OfPort,
    pub(super) mac: MacAddr,
}

/// A local IP, and the port that answers for it here.
#[derive(Debug)]
pub(super) struct Service {
    pub(super) address: Ipv4Addr,
    pub(super) server: Endpoint,
    /// The MAC address that guests are given for it.
    pub(super) mac: MacAddr,
    /// The address to translate to, unless the server has the local IP itself.
    pub(super) fixed_ip: Option<Ipv4Addr>,
    /// The guests that go on reaching the address's real owner.
    pub(super) exempt: Vec<OfPort>,
}

pub(super) fn segment(
    vlan: LocalVlan,
    mode: Mode,
    guests: &[Endpoint],
    services: &[Service],
) -> Vec<Flow> {
    // What the tracker has not translated can reach no server.
    let mut flows = vec![Flow::new(TRACKED, 0, Match::new(), [])];
    for &guest in guests {
        // Anti-spoofing, where a port has it, comes first and leads to the same table.
        let sent = Match::new().in_port(guest.ofport).untagged();
        flows.push(Flow::new(int::CLASSIFY, 8, sent, [Action::GotoTable(int::LOCAL_EGRESS)]));
        let enter = [Action::load(SEGMENT, vlan), Action::GotoTable(int::LOCAL_IP)];
        flows.push(Flow::new(int::LOCAL_EGRESS, 10, from(guest), enter));
    }
    for service in services {
        flows.extend(requests(vlan, mode, service));
        flows.extend(replies(vlan, mode, service));
        if mode == (Mode::Static { is_userspace: true }) {
            flows.extend(fragments(vlan, service).into_iter().flatten());
        }
    }
    if mode != Mode::Conntrack {
        flows.extend(guests.iter().flat_map(|&guest| learning(guest)));
        flows.extend(labels(vlan, guests));
        flows.extend(restoration());
    }
    flows
}

fn requests(vlan: LocalVlan, mode: Mode, service: &Service) -> Vec<Flow> {
    let Service { address, server, fixed_ip, .. } = *service;
    let to = |address| sent_to(vlan, address);
    let (ask, onward) =
        (|| arp::request(on_segment(vlan), address), Action::GotoTable(int::PACKET_RATE));

    let mut flows = vec![Flow::new(int::LOCAL_IP, 10, ask(), arp::reply(service.mac))];
    for &port in &service.exempt {
        let pass =
            |matches: Match| Flow::new(int::LOCAL_IP, 12, matches.in_port(port), [onward.clone()]);
        flows.extend([pass(ask()), pass(to(address))]);
    }
    // Nothing depends on the MAC address that the client has sent to.
    let mut redirect = vec![Action::set(Field::ETH_DST, server.mac)];
    match (fixed_ip, mode) {
        (None, _) => redirect.push(onward),
        (Some(fixed_ip), Mode::Conntrack) => {
            redirect.extend([Action::set(ASKED, address), track_to(vlan, fixed_ip)]);
            flows.extend(inherited(vlan, service, fixed_ip));
        }
        (Some(fixed_ip), Mode::Static { .. }) => {
            redirect.extend(translate(address, fixed_ip));
            // A request to the server's own address corrects the guess at replies that show no ports.
            let direct = learn(fixed_ip, false).into_iter().chain([onward]);
            flows.push(Flow::new(int::LOCAL_IP, 9, to(fixed_ip).eth_dst(server.mac), direct));
        }
    }
    flows.push(Flow::new(int::LOCAL_IP, 10, to(address), redirect));
    flows
}

/// Carries on the connections that were led to an earlier server, which would otherwise go to its
/// address for as long as their clients kept sending. The tracker translates them once more.
fn inherited(vlan: LocalVlan, service: &Service, fixed_ip: Ipv4Addr) -> [Flow; 4] {
    let Service { address, server, .. } = *service;
    let with_state = |state| {
        on_segment(vlan).eth_type(eth_type::IPV4).ct_state(CtState::TRACKED | state, CtState::NONE)
    };
    let request = with_state(CtState::DNAT).with(ASKED, address);
    let reply = || with_state(CtState::SNAT).in_port(server.ofport);
    let onward = || [Action::GotoTable(int::PACKET_RATE)];
    [
        Flow::new(TRACKED, 2, sent_to(vlan, fixed_ip).with(ASKED, address), onward()),
        Flow::new(TRACKED, 1, request, [Action::CtClear, track_to(vlan, fixed_ip)]),
        Flow::new(int::LOCAL_IP, 14, reply().ip_src(IpAddr::from(address).into()), onward()),
        Flow::new(int::LOCAL_IP, 13, reply(), [Action::CtClear, track_back(vlan)]),
    ]
}

/// Sends a request for `address` on to `fixed_ip`.
fn translate(address: Ipv4Addr, fixed_ip: Ipv4Addr) -> impl Iterator<Item = Action> {
    let onward = [
        Action::load(IS_TRANSLATED, 0),
        Action::load(IS_GUESS, 0),
        Action::load(IS_REQUEST, 1),
        Action::GotoTable(int::PACKET_RATE),
    ];
    [Action::set(Field::IPV4_DST, fixed_ip)].into_iter().chain(learn(address, true)).chain(onward)
}

fn learn(asked: Ipv4Addr, is_translated: bool) -> [Action; 3] {
    [
        Action::set(ASKED, asked),
        Action::load(IS_TRANSLATED, u8::from(is_translated)),
        Action::resubmit(LEARN),
    ]
}

/// Has the tracker translate the fragments of a UDP datagram, between the service's [`Aliases`].
fn fragments(vlan: LocalVlan, service: &Service) -> Option<[Flow; 3]> {
    let Service { address, server, .. } = *service;
    let fixed_ip = service.fixed_ip?;
    let aliases = Aliases::of(address, fixed_ip);
    let to_alias = tracker(vlan).commit().nat(Nat::to(NatSide::Source, aliases.local.into()));
    let request = [
        Action::set(Field::ETH_DST, server.mac),
        Action::set(ASKED, address),
        Action::set(Field::IPV4_DST, aliases.local),
        track_to(vlan, aliases.fixed),
    ];
    let translated = sent_to(vlan, aliases.fixed).with(ASKED, address);
    // The firewall must not take this record's state for that of its own.
    let resume = [Action::CtClear].into_iter().chain(translate(address, fixed_ip));
    let reply = Match::new().bits(SEGMENT, vlan).with(ASKED, address);
    let restore = [
        Action::set(Field::IPV4_SRC, aliases.fixed),
        to_alias.into(),
        Action::set(Field::IPV4_SRC, address),
    ];
    Some([
        Flow::new(int::LOCAL_IP, 11, fragment(sent_to(vlan, address)), request),
        Flow::new(TRACKED, 1, translated, resume),
        Flow::new(RESTORE, 2, fragment(reply.ip_src(IpAddr::from(fixed_ip).into())), restore),
    ])
}

fn replies(vlan: LocalVlan, mode: Mode, service: &Service) -> Option<Flow> {
    let sent = from(service.server).ip_src(IpAddr::from(service.fixed_ip?).into());
    let look_up = match mode {
        Mode::Conntrack => track_back(vlan),
        Mode::Static { .. } => Action::resubmit(REPLIES),
    };
    // The server may be another local IP's client.
    let onward = (mode != Mode::Conntrack).then_some(Action::GotoTable(int::LOCAL_IP));
    let actions = [Action::load(SEGMENT, vlan), look_up].into_iter().chain(onward);
    Some(Flow::new(int::LOCAL_EGRESS, 11, sent, actions))
}

/// What is learned applies only to frames for the client's own MAC address. So a forged source,
/// which no filter has seen yet, cannot alter another guest's traffic.
fn learning(client: Endpoint) -> Vec<Flow> {
    let template = |priority, idle_seconds| {
        // The switch counts each cookie's flows apart.
        let cookie = Cookie(COOKIE.0 ^ (u64::from(client.ofport.get()) << 8));
        Learn::new(REPLIES, priority)
            .cookie(cookie)
            .limit(LEARNED_PER_CLIENT)
            .idle_timeout(idle_seconds)
            .match_field(SEGMENT, SEGMENT)
            .match_field(Field::ETH_SRC, Field::ETH_DST)
            .match_field(Field::ETH_DST, Field::ETH_SRC)
            .match_value(Field::ETH_TYPE, eth_type::IPV4)
            .match_field(Field::IPV4_SRC, Field::IPV4_DST)
            .match_field(Field::IPV4_DST, Field::IPV4_SRC)
    };
    let finish = |learn: Learn| -> Action {
        learn.load_field(ASKED, ASKED).load_field(IS_TRANSLATED, IS_TRANSLATED).into()
    };
    let by_ports = |protocol: u8, source: Field, destination: Field, idle_seconds| {
        let learn = template(2, idle_seconds).match_value(Field::IP_PROTO, protocol);
        learn.match_field(source, destination).match_field(destination, source)
    };
    let mut tcp = by_ports(ip_proto::TCP, Field::TCP_SRC, Field::TCP_DST, TCP_IDLE_SECONDS);
    tcp.fin_idle_timeout = CLOSED_IDLE_SECONDS;
    let udp = by_ports(ip_proto::UDP, Field::UDP_SRC, Field::UDP_DST, IDLE_SECONDS);
    // The switch sees no ports in a fragment, even the first.
    let guess = |priority| template(priority, IDLE_SECONDS).load_value(IS_GUESS, 1);
    let fragments = guess(3).match_value(Field::IP_PROTO, ip_proto::UDP);
    let fragments = fragments.match_value(Field::UDP_SRC, 0).match_value(Field::UDP_DST, 0);
    let other = guess(1).match_field(Field::IP_PROTO, Field::IP_PROTO);

    let ip = || Match::new().in_port(client.ofport).eth_type(eth_type::IPV4);
    let translated = |protocol: u8| ip().ip_proto(protocol).bits(IS_TRANSLATED, 1);
    // A request in fragments may have a reply that is whole, and whose ports no flow has learned.
    let without_ports = [finish(fragments.clone()), finish(other.clone())];
    vec![
        Flow::new(LEARN, 4, fragment(ip()).bits(IS_TRANSLATED, 1), without_ports.clone()),
        Flow::new(LEARN, 3, translated(ip_proto::TCP), [finish(tcp)]),
        Flow::new(LEARN, 3, translated(ip_proto::UDP), [finish(udp), finish(fragments)]),
        Flow::new(LEARN, 2, ip().ip_proto(ip_proto::TCP), []),
        Flow::new(LEARN, 2, ip().ip_proto(ip_proto::UDP), without_ports),
        Flow::new(LEARN, 1, ip(), [finish(other)]),
    ]
}

/// Labels the firewall's record of a translated connection, for the replies that learned flows cannot
/// place: those that show no ports, and those that come by way of a router.
fn labels(vlan: LocalVlan, guests: &[Endpoint]) -> Vec<Flow> {
    let ip = || Match::new().eth_type(eth_type::IPV4);
    // An ICMP error has the label of the connection that it is about.
    let others = CtState::RELATED | CtState::INVALID;
    let request = || ip().ct_state(CtState::TRACKED, CtState::REPLY | others);
    let reply = || ip().ct_state(CtState::TRACKED | CtState::REPLY, others);
    let write = [Action::copy(ASKED, LABEL_ASKED), Action::load(LABEL_TRANSLATED, 1)];
    let write = Ct::new().zone(Subfield::new(REG_VLAN, 0, 16)).commit().exec(write);
    let read = |unmark| {
        [unmark, Action::copy(LABEL_ASKED, ASKED), Action::copy(LABEL_TRANSLATED, IS_TRANSLATED)]
    };

    let unlabelled = request().bits(IS_REQUEST, 1).bits(LABEL_TRANSLATED, 0);
    let (known, own) = (Action::load(IS_GUESS, 0), Action::load(IS_TRANSLATED, 0));
    let mut flows = vec![
        with_connection(unlabelled, [Action::load(IS_REQUEST, 0)], [write.into()]),
        with_connection(reply().bits(IS_GUESS, 1), read(known.clone()), []),
        with_connection(request().bits(IS_GUESS, 1), [known, own], []),
    ];
    flows.extend(guests.iter().map(|guest| {
        let routed = reply().bits(SEGMENT, 0).with(REG_VLAN, vlan).eth_dst(guest.mac);
        with_connection(routed.bits(LABEL_TRANSLATED, 1), read(Action::load(SEGMENT, vlan)), [])
    }));
    flows
}

/// Gives a reply the source that its client expects, once no filter in the switch is left to see it.
fn restoration() -> [Flow; 3] {
    let ip = || Match::new().eth_type(eth_type::IPV4);
    let reply = || ip().bits(IS_TRANSLATED, 1);
    let (done, restore) = (Action::load(IS_TRANSLATED, 0), Action::resubmit(RESTORE));
    // This lies below the firewall's flows, and above those that switch without it.
    let unfiltered = [done.clone(), restore.clone(), Action::resubmit(int::DISPATCH)];
    [
        before_delivery(reply(), done, [restore]),
        Flow::new(int::DISPATCH, 20, reply(), unfiltered),
        Flow::new(RESTORE, 1, ip(), [Action::copy(ASKED, Field::IPV4_SRC)]),
    ]
}

/// What a segment's guests send, but for replies that are to be translated.
fn on_segment(vlan: LocalVlan) -> Match {
    Match::new().bits(SEGMENT, vlan).bits(IS_TRANSLATED, 0)
}

fn sent_to(vlan: LocalVlan, address: Ipv4Addr) -> Match {
    on_segment(vlan).ip_dst(IpAddr::from(address).into())
}

/// Any fragment of a UDP datagram.
fn fragment(base: Match) -> Match {
    base.ip_proto(ip_proto::UDP).masked(Field::IP_FRAG, 1, 1)
}

fn from(port: Endpoint) -> Match {
    Match::new().in_port(port.ofport).untagged().eth_src(port.mac)
}

/// The zone is the one that Neutron's agent uses, so connections last through a swap.
fn tracker(vlan: LocalVlan) -> Ct {
    Ct::new().zone(vlan.get())
}

fn track_to(vlan: LocalVlan, server: Ipv4Addr) -> Action {
    tracker(vlan).commit().nat(Nat::to(NatSide::Destination, server.into())).table(TRACKED).into()
}

fn track_back(vlan: LocalVlan) -> Action {
    tracker(vlan).nat(Nat::default()).table(int::LOCAL_IP).into()
}
