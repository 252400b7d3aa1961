//! The flows that lead a segment's guests from a local IP to the port that answers for it.
//!
//! ```text
//! client ─► 0 ─► 30 ─► 31 destination := the server's ─► 32 learn ─► 58 meters ─► filters ─► server
//! server ─► 0 ─► 30 look up in 33 ─► 58 meters ─► filters ─► source := the local IP ─► client
//! ```
//!
//! A request is translated before the filters and a reply after them, so that security groups judge
//! one connection between the two ports' own addresses. With conntrack, tables 32 and 33 are unused,
//! and a reply is translated at once: only iptables filters such a segment, outside the switch.

use std::net::{IpAddr, Ipv4Addr};

use agent_pipeline::firewall::before_delivery;
use agent_pipeline::tables::{COOKIE, int};
use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{
    Action, Cookie, Ct, Field, Flow, Learn, Match, Nat, NatSide, OfPort, Subfield, TableId,
    eth_type, ip_proto,
};

use crate::features::arp;

/// Records a client's request, so that the reply can be translated back.
const LEARN: TableId = TableId(32);
/// Holds only what the switch learns.
const REPLIES: TableId = TableId(33);
pub(super) const TABLES: &[TableId] = &[LEARN, REPLIES];

/// The address that the client sent to.
const ASKED: Field = Field::reg(3);
/// The client's local VLAN. The firewall's register would tell other features that it has been there.
const SEGMENT: Subfield = Subfield::new(Field::reg(4), 0, 12);
/// Whether the request was translated, and so its reply is still to be.
const IS_TRANSLATED: Subfield = Subfield::new(Field::reg(4), 12, 1);

/// How many flows the switch may learn for one client.
const LEARNED_PER_CLIENT: u32 = 8192;
const TCP_IDLE_SECONDS: u16 = 3600;
const CLOSED_IDLE_SECONDS: u16 = 10;
const IDLE_SECONDS: u16 = 30;

/// How replies find their way back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Conntrack,
    Static,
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
    let mut flows = Vec::new();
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
    }
    if mode == Mode::Static {
        flows.extend(guests.iter().flat_map(|&guest| learning(guest)));
        flows.extend(restoration());
    }
    flows
}

fn requests(vlan: LocalVlan, mode: Mode, service: &Service) -> Vec<Flow> {
    let Service { address, server, fixed_ip, .. } = *service;
    let on_segment = || Match::new().bits(SEGMENT, vlan).bits(IS_TRANSLATED, 0);
    let to = |address: Ipv4Addr| on_segment().ip_dst(IpAddr::from(address).into());
    let (ask, onward) =
        (|| arp::request(on_segment(), address), Action::GotoTable(int::PACKET_RATE));
    let learn = |asked, is_translated: u8| {
        [
            Action::set(ASKED, asked),
            Action::load(IS_TRANSLATED, is_translated),
            Action::resubmit(LEARN),
        ]
    };

    let mut flows = vec![Flow::new(int::LOCAL_IP, 10, ask(), arp::reply(server.mac))];
    for &port in &service.exempt {
        let pass =
            |matches: Match| Flow::new(int::LOCAL_IP, 11, matches.in_port(port), [onward.clone()]);
        flows.extend([pass(ask()), pass(to(address))]);
    }
    // The client may well have the real owner's MAC address, so nothing depends on its ARP cache.
    let mut redirect = vec![Action::set(Field::ETH_DST, server.mac)];
    match (fixed_ip, mode) {
        (None, _) => redirect.push(onward),
        (Some(fixed_ip), Mode::Conntrack) => {
            redirect.push(
                tracker(vlan).commit().nat(Nat::to(NatSide::Destination, fixed_ip.into())).into(),
            );
        }
        (Some(fixed_ip), Mode::Static) => {
            redirect.push(Action::set(Field::IPV4_DST, fixed_ip));
            redirect.extend(learn(address, 1));
            redirect.extend([Action::load(IS_TRANSLATED, 0), onward.clone()]);
            // Without ports, a reply is known only by its addresses. So it comes from whichever of
            // the server's two the client last sent to.
            let direct = learn(fixed_ip, 0).into_iter().chain([onward]);
            flows.push(Flow::new(int::LOCAL_IP, 9, to(fixed_ip).eth_dst(server.mac), direct));
        }
    }
    flows.push(Flow::new(int::LOCAL_IP, 10, to(address), redirect));
    flows
}

fn replies(vlan: LocalVlan, mode: Mode, service: &Service) -> Option<Flow> {
    let sent = from(service.server).ip_src(IpAddr::from(service.fixed_ip?).into());
    let look_up = match mode {
        Mode::Conntrack => tracker(vlan).table(int::LOCAL_IP).nat(Nat::default()).into(),
        Mode::Static => Action::resubmit(REPLIES),
    };
    // The server may be another local IP's client.
    let onward = (mode == Mode::Static).then_some(Action::GotoTable(int::LOCAL_IP));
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
    let fragments = template(3, IDLE_SECONDS).match_value(Field::IP_PROTO, ip_proto::UDP);
    let fragments = fragments.match_value(Field::UDP_SRC, 0).match_value(Field::UDP_DST, 0);
    let other = template(1, IDLE_SECONDS).match_field(Field::IP_PROTO, Field::IP_PROTO);

    let ip = || Match::new().in_port(client.ofport).eth_type(eth_type::IPV4);
    let translated = |protocol: u8| ip().ip_proto(protocol).bits(IS_TRANSLATED, 1);
    vec![
        Flow::new(LEARN, 3, translated(ip_proto::TCP), [finish(tcp)]),
        Flow::new(LEARN, 3, translated(ip_proto::UDP), [finish(udp), finish(fragments.clone())]),
        Flow::new(LEARN, 2, ip().ip_proto(ip_proto::TCP), []),
        Flow::new(LEARN, 2, ip().ip_proto(ip_proto::UDP), [finish(fragments)]),
        Flow::new(LEARN, 1, ip(), [finish(other)]),
    ]
}

/// Gives a reply the source that its client expects, once no filter in the switch is left to see it.
fn restoration() -> [Flow; 2] {
    let reply = || Match::new().eth_type(eth_type::IPV4).bits(IS_TRANSLATED, 1);
    let (done, restore) = (Action::load(IS_TRANSLATED, 0), Action::copy(ASKED, Field::IPV4_SRC));
    // This lies below the firewall's flows, and above those that switch without it.
    let unfiltered = [done.clone(), restore.clone(), Action::resubmit(int::DISPATCH)];
    [before_delivery(reply(), done, [restore]), Flow::new(int::DISPATCH, 20, reply(), unfiltered)]
}

fn from(port: Endpoint) -> Match {
    Match::new().in_port(port.ofport).untagged().eth_src(port.mac)
}

/// The zone is the one that Neutron's agent uses, so connections last through a swap.
fn tracker(vlan: LocalVlan) -> Ct {
    Ct::new().zone(vlan.get()).table(int::PACKET_RATE)
}
