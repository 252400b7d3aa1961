//! The flows that lead a segment's guests from a local IP to the port that answers for it.
//!
//! ```text
//! client ─► 0 ─► 30 ─► 31 destination := the server's ─► 32 learn ─► 58 meters ─► filters ─► server
//! server ─► 0 ─► 30 ─┬─► 36 recall ─► 58 meters ─► filters ─► 34 source := the local IP ─► client
//! router ─► 0 ─► 58 ─┘
//! ```
//!
//! A request is translated before the filters and a reply after them, so that security groups judge
//! one connection between the two ports' own addresses.
//!
//! Only its request tells which of the server's addresses a reply must come from. For TCP, the switch
//! learns that into table 33. It can match no ICMP id and no fragment's ports, so for every other
//! protocol the tracker keeps a *note*: a record that translates nothing, with that address in its
//! label. A note has an alias in place of the server's address, so no filter ever meets it.
//!
//! With conntrack, only tables 30, 31 and 35 are used, and a reply is translated at once: only
//! iptables filters such a segment, outside the switch.

use std::net::{IpAddr, Ipv4Addr};

use agent_pipeline::firewall::{before_delivery, once_passed};
use agent_pipeline::tables::{COOKIE, int};
use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{
    Action, Cookie, Ct, CtState, Field, Flow, Learn, Match, Nat, NatSide, OfPort, Subfield,
    TableId, eth_type, ip_proto,
};

use super::aliases::{self, Aliases};
use crate::features::arp;

/// Records a client's request, so that the reply can be translated back.
const LEARN: TableId = TableId(32);
/// Holds only what the switch learns.
const REPLIES: TableId = TableId(33);
/// Gives a reply the source that its client expects.
const RESTORE: TableId = TableId(34);
/// Takes a packet back from the tracker.
const TRACKED: TableId = TableId(35);
/// Finds the request that a packet from a server's address answers, if any.
const RECALL: TableId = TableId(36);
pub(super) const TABLES: &[TableId] = &[LEARN, REPLIES, RESTORE, TRACKED, RECALL];

/// What stands for the server's address in a note.
const ALIAS: Field = Field::reg(2);
/// The address that the client sent to. Until that is recalled, a reply has its own source here.
const ASKED: Field = Field::reg(3);
/// The client's local VLAN. The firewall's register would tell other features that it has been there.
const SEGMENT: Subfield = Subfield::new(Field::reg(4), 0, 12);
/// Whether the request was translated, and so its reply is still to be.
const IS_TRANSLATED: Subfield = Subfield::new(Field::reg(4), 12, 1);
/// Whether this is a request that is still to be noted.
const NEEDS_NOTE: Subfield = Subfield::new(Field::reg(4), 13, 1);
/// Whether the tracker is looking for this packet's note.
const SEEKS_NOTE: Subfield = Subfield::new(Field::reg(4), 14, 1);
/// Whether it has a server's address, but comes from a router.
const IS_ROUTED: Subfield = Subfield::new(Field::reg(4), 15, 1);

/// A note's [`ASKED`], and the bit that tells a note from any other record.
const LABEL_ASKED: Subfield = Subfield::new(Field::CT_LABEL, 0, 32);
const LABEL_IS_NOTE: Subfield = Subfield::new(Field::CT_LABEL, 32, 1);

/// Above the meters of table 58.
const ROUTED_PRIORITY: u16 = 110;
/// In table 60, below the firewall's flows, and above those that switch without it.
const UNFILTERED_PRIORITY: u16 = 21;

/// How many flows the switch may learn for one client.
const LEARNED_PER_CLIENT: u32 = 8192;
/// Longer than Linux's keepalive takes to begin, and then to give up.
const TCP_IDLE_SECONDS: u16 = 7900;
const CLOSED_IDLE_SECONDS: u16 = 10;

/// How replies find their way back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Conntrack,
    /// By learned flows and notes. The userspace datapath needs [`Aliases`] for fragments.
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
    /// The other ports that may send from `fixed_ip`, as a router does when it passes a reply on.
    pub(super) routers: Vec<OfPort>,
    /// The way to the routers of other hosts.
    pub(super) uplink: Option<OfPort>,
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
        flows.extend(guests.iter().map(|&guest| learning(guest)));
        flows.extend(notes(vlan, guests));
        flows.extend(recollection());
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
            // A socket that turns to the server's own address must overwrite its note.
            let direct = || to(fixed_ip).eth_dst(server.mac);
            let note = [Action::load(NEEDS_NOTE, 1), onward.clone()];
            flows.extend([
                Flow::new(int::LOCAL_IP, 9, direct().ip_proto(ip_proto::TCP), [onward]),
                Flow::new(int::LOCAL_IP, 8, direct(), about(fixed_ip, fixed_ip).chain(note)),
            ]);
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
    about(address, fixed_ip).chain([
        Action::set(Field::IPV4_DST, fixed_ip),
        Action::resubmit(LEARN),
        Action::GotoTable(int::PACKET_RATE),
    ])
}

fn about(asked: Ipv4Addr, fixed_ip: Ipv4Addr) -> impl Iterator<Item = Action> {
    [Action::set(ASKED, asked), Action::set(ALIAS, aliases::in_notes(fixed_ip))].into_iter()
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

fn replies(vlan: LocalVlan, mode: Mode, service: &Service) -> Vec<Flow> {
    let Some(fixed_ip) = service.fixed_ip else { return Vec::new() };
    let sent = |base: Match| base.ip_src(IpAddr::from(fixed_ip).into());
    let on_link = |look_up: Vec<Action>| {
        let actions = [Action::load(SEGMENT, vlan)].into_iter().chain(look_up);
        Flow::new(int::LOCAL_EGRESS, 11, sent(from(service.server)), actions)
    };
    if mode == Mode::Conntrack {
        return vec![on_link(vec![track_back(vlan)])];
    }
    let recall = || about(fixed_ip, fixed_ip).chain([Action::resubmit(RECALL)]);
    // A reply that the server gives to a router is not yet addressed to its client.
    let here = service.routers.iter().map(|&port| Match::new().in_port(port).untagged());
    let elsewhere = service.uplink.map(|link| Match::new().in_port(link).vlan(vlan));
    let routed = here.chain(elsewhere).map(|arriving| {
        let matches = sent(arriving).bits(IS_ROUTED, 0).bits(NEEDS_NOTE, 0);
        let enter = [Action::load(IS_ROUTED, 1), Action::load(SEGMENT, vlan)];
        Flow::new(int::PACKET_RATE, ROUTED_PRIORITY, matches, enter.into_iter().chain(recall()))
    });
    routed.chain([on_link(recall().collect())]).collect()
}

/// What is learned applies only to frames for the client's own MAC address. So a forged source,
/// which no filter has seen yet, cannot alter another guest's traffic.
fn learning(client: Endpoint) -> Flow {
    // The switch counts each cookie's flows apart.
    let cookie = Cookie(COOKIE.0 ^ (u64::from(client.ofport.get()) << 8));
    let mut learn = Learn::new(REPLIES, 2)
        .cookie(cookie)
        .limit(LEARNED_PER_CLIENT)
        .idle_timeout(TCP_IDLE_SECONDS)
        .match_field(SEGMENT, SEGMENT)
        .match_field(Field::ETH_DST, Field::ETH_SRC)
        .match_value(Field::ETH_TYPE, eth_type::IPV4)
        .match_field(Field::IPV4_SRC, Field::IPV4_DST)
        .match_field(Field::IPV4_DST, Field::IPV4_SRC)
        .match_value(Field::IP_PROTO, ip_proto::TCP)
        .match_field(Field::TCP_SRC, Field::TCP_DST)
        .match_field(Field::TCP_DST, Field::TCP_SRC)
        .load_field(ASKED, ASKED)
        .load_value(IS_TRANSLATED, 1);
    learn.fin_idle_timeout = CLOSED_IDLE_SECONDS;
    Flow::new(LEARN, 2, ip().in_port(client.ofport).ip_proto(ip_proto::TCP), [learn.into()])
}

/// Writes and seeks a segment's notes. A request is noted only once the filters have passed it, so
/// what is forged or refused changes no note, and takes no room in the tracker.
fn notes(vlan: LocalVlan, guests: &[Endpoint]) -> Vec<Flow> {
    let ip = || ip().bits(SEGMENT, vlan);
    let label = [Action::copy(ASKED, LABEL_ASKED), Action::load(LABEL_IS_NOTE, 1)];
    let write =
        vec![Action::copy(ALIAS, Field::IPV4_DST), tracker(vlan).commit().exec(label).into()];
    let (request, done) = (|| ip().bits(NEEDS_NOTE, 1), Action::load(NEEDS_NOTE, 0));
    let unfiltered =
        [done.clone(), Action::Clone(write.clone().into()), Action::resubmit(int::DISPATCH)];
    let seek = [
        Action::load(SEEKS_NOTE, 1),
        Action::copy(ALIAS, Field::IPV4_SRC),
        tracker(vlan).table(TRACKED).into(),
    ];
    let mut flows = vec![
        Flow::new(LEARN, 1, ip(), [Action::load(NEEDS_NOTE, 1)]),
        once_passed(request(), done, write),
        Flow::new(int::DISPATCH, UNFILTERED_PRIORITY, request(), unfiltered),
    ];
    flows.extend(guests.iter().map(|it| Flow::new(RECALL, 1, ip().eth_dst(it.mac), seek.clone())));
    flows
}

/// Takes in what a learned flow or a note says, and leads the packet on.
fn recollection() -> [Flow; 5] {
    // A server may be another local IP's client.
    let onward = || Action::resubmit(int::LOCAL_IP);
    let sought = || ip().bits(SEEKS_NOTE, 1);
    // An ICMP error has the label of the record that it is about.
    let (reply, others) = (CtState::TRACKED | CtState::REPLY, CtState::RELATED | CtState::INVALID);
    let found = sought().ct_state(reply, others).bits(LABEL_IS_NOTE, 1);
    let resume = |read: &[Action]| {
        let unseek = [Action::load(SEEKS_NOTE, 0), Action::copy(ASKED, Field::IPV4_SRC)];
        // The firewall must not take a note's state for that of its own record.
        [&unseek, read, &[Action::CtClear, onward()]].concat()
    };
    let read = [Action::copy(LABEL_ASKED, ASKED), Action::load(IS_TRANSLATED, 1)];
    let is_routed = Match::new().bits(IS_ROUTED, 1);
    [
        Flow::new(RECALL, 2, ip().ip_proto(ip_proto::TCP), [Action::resubmit(REPLIES), onward()]),
        Flow::new(RECALL, 0, Match::new(), [onward()]),
        Flow::new(TRACKED, 4, found, resume(&read)),
        Flow::new(TRACKED, 3, sought(), resume(&[])),
        Flow::new(int::LOCAL_IP, 15, is_routed, [Action::GotoTable(int::PACKET_RATE)]),
    ]
}

/// Gives a reply the source that its client expects, once no filter in the switch is left to see it.
fn restoration() -> [Flow; 3] {
    let reply = || ip().bits(IS_TRANSLATED, 1);
    let (done, restore) = (Action::load(IS_TRANSLATED, 0), Action::resubmit(RESTORE));
    let unfiltered = [done.clone(), restore.clone(), Action::resubmit(int::DISPATCH)];
    [
        before_delivery(reply(), done, [restore]),
        Flow::new(int::DISPATCH, UNFILTERED_PRIORITY, reply(), unfiltered),
        Flow::new(RESTORE, 1, ip(), [Action::copy(ASKED, Field::IPV4_SRC)]),
    ]
}

fn ip() -> Match {
    Match::new().eth_type(eth_type::IPV4)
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
