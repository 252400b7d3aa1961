//! The tunnel bridge: it carries local VLANs to other hosts, each under its segment's key.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use net_support::Gather;
use neutron_types::{LocalVlan, MacAddr, SegmentationId, TunnelType};
use ovs_lib::flow::{
    Action, Field, Flow, FlowFilter, FlowKey, Learn, Match, OfPort, TableId, eth_type,
};

use crate::Ledger;
use crate::common::{
    ARP_REQUEST, NEIGHBOUR_ADVERTISEMENT, ROUTER_ADVERTISEMENT, any, drop, from, goto, icmpv6,
    multicast, unicast,
};
use crate::dvr::Routing;
use crate::fdb::Fdb;
use crate::tables::{COOKIE, LEARNED_SECONDS, VLAN_ID, tun};

const ARP_REPLY: u16 = 2;

/// A VXLAN, GRE or Geneve segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TunnelSegment {
    vlan: LocalVlan,
    kind: TunnelType,
    key: SegmentationId,
}

impl TunnelSegment {
    /// A segment with this local VLAN, and this key in tunnels of this kind.
    pub fn new(vlan: LocalVlan, kind: TunnelType, key: SegmentationId) -> Self {
        Self { vlan, kind, key }
    }

    /// Its local VLAN.
    pub fn vlan(self) -> LocalVlan {
        self.vlan
    }

    fn local(self) -> Match {
        any().vlan(self.vlan.get())
    }

    fn send(self, tunnels: impl IntoIterator<Item = OfPort>) -> impl Iterator<Item = Action> {
        let encapsulate = [Action::PopVlan, Action::set_tunnel(self.key.0)];
        encapsulate.into_iter().chain(tunnels.into_iter().map(Action::output))
    }
}

/// What happens to a packet that no segment claims.
pub fn base(arp_responder: bool) -> Vec<Flow> {
    let dead_ends = [tun::CLASSIFY, tun::FROM_GRE, tun::FROM_VXLAN, tun::FROM_GENEVE, tun::FLOOD];
    let mut flows = vec![
        goto(tun::FROM_LOCAL, 0, unicast(any()), tun::UNICAST),
        goto(tun::FROM_LOCAL, 0, multicast(any()), tun::FLOOD),
        goto(tun::UNICAST, 0, unlearned(), tun::FLOOD),
    ];
    flows.extend(dead_ends.map(|table| drop(table, 0, any())));
    if arp_responder {
        // A broadcast reply announces a move, and so must reach the other hosts.
        let arp = any().eth_dst(MacAddr::BROADCAST).eth_type(eth_type::ARP);
        let request = arp.with(Field::ARP_OP, ARP_REQUEST);
        flows.push(goto(tun::FROM_LOCAL, 1, request, tun::ARP_RESPONDER));
        flows.push(goto(tun::ARP_RESPONDER, 0, any(), tun::FLOOD));
    }
    flows
}

/// The condition that every flow of ours or of Neutron's for a remote address has, and that no
/// learned flow has: those match a VLAN's number without the bit that says that there is a tag.
pub fn unlearned() -> Match {
    any().tagged()
}

/// The way in from, and out to, the integration bridge.
///
/// Sources are learned even under l2population, which never announces an address pair's MAC or a
/// port that has no IP address.
pub fn link(link: OfPort, routing: Routing) -> Vec<Flow> {
    let learn = Learn::new(tun::UNICAST, tun::LEARNED_PRIORITY)
        .cookie(COOKIE)
        .hard_timeout(LEARNED_SECONDS)
        .match_field(VLAN_ID, VLAN_ID)
        .match_field(Field::ETH_DST, Field::ETH_SRC)
        .load_value(Field::VLAN_TCI, 0u16)
        .load_field(Field::TUN_ID, Field::TUN_ID)
        .output(Field::IN_PORT);
    let deliver = |priority, matches| {
        Flow::new(tun::LEARN, priority, matches, [learn.clone().into(), Action::output(link)])
    };
    let first = if routing == Routing::Distributed { tun::DVR_OUT } else { tun::FROM_LOCAL };
    vec![
        goto(tun::CLASSIFY, 1, from(link), first),
        deliver(1, any()),
        // The datapath's cache hides most packets from the learn action for a while. A flow of
        // their own makes announcements of a moved address miss that cache, and count at once.
        deliver(2, any().eth_type(eth_type::ARP).with(Field::ARP_THA, MacAddr::BROADCAST)),
        deliver(2, icmpv6(any(), ROUTER_ADVERTISEMENT)),
        deliver(2, icmpv6(any(), NEIGHBOUR_ADVERTISEMENT)),
    ]
}

/// Accepts packets from a tunnel port.
pub fn port(tunnel: OfPort, kind: TunnelType) -> Option<Flow> {
    Some(goto(tun::CLASSIFY, 1, from(tunnel), key_table(kind)?))
}

/// Whether a tunnel bridge's ledger accepts packets from this port.
pub fn is_port(ledger: &Ledger, port: OfPort) -> bool {
    ledger.owners(&FlowKey::new(tun::CLASSIFY, 1, from(port))).next().is_some()
}

/// Moves what arrives with a segment's key to its local VLAN.
pub fn segment(segment: TunnelSegment, routing: Routing) -> Option<Flow> {
    let next = if routing == Routing::Distributed { tun::DVR_IN } else { tun::LEARN };
    let actions =
        [Action::push_vlan(), Action::set_vlan(segment.vlan.get()), Action::GotoTable(next)];
    Some(Flow::new(key_table(segment.kind)?, 1, any().with(Field::TUN_ID, segment.key.0), actions))
}

/// The segment that a flow of either agent's takes in from the tunnels, if it is such a flow.
pub fn recover_segment(flow: &Flow) -> Option<TunnelSegment> {
    let kinds = [TunnelType::Gre, TunnelType::Vxlan, TunnelType::Geneve];
    let kind = kinds.into_iter().find(|&kind| key_table(kind) == Some(flow.key.table))?;
    let key = SegmentationId(flow.key.matches.get(Field::TUN_ID)?.try_into().ok()?);
    let tag = written(flow, Field::VLAN_VID).or_else(|| written(flow, Field::VLAN_TCI))?;
    Some(TunnelSegment::new(LocalVlan::new(u16::try_from(tag & 0xfff).ok()?)?, kind, key))
}

/// Sends a segment's broadcasts to the hosts that `fdb` names. An endpoint for which `tunnel_to`
/// has no port, such as this host's own, is left out.
pub fn flood(
    segment: TunnelSegment,
    fdb: &Fdb,
    tunnel_to: impl Fn(IpAddr) -> Option<OfPort>,
) -> Option<Flow> {
    let peers: Vec<_> = fdb.flood_endpoints().filter_map(tunnel_to).collect();
    (!peers.is_empty()).then(|| Flow::new(tun::FLOOD, 1, segment.local(), segment.send(peers)))
}

/// The way to one remote address. It says all that its flow does, at a small part of the cost, so
/// that a change to a large network can be found by comparing routes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Frames for this address leave by this tunnel.
    Unicast(MacAddr, OfPort),
    /// Requests for this address are answered here.
    Arp(Ipv4Addr, MacAddr),
}

impl Route {
    /// The routes to the ports of `fdb` that `tunnel_to` has a tunnel for.
    pub fn all(
        fdb: &Fdb,
        arp_responder: bool,
        tunnel_to: impl Fn(IpAddr) -> Option<OfPort>,
    ) -> BTreeSet<Self> {
        let unicast = |(&mac, &endpoint)| Some(Self::Unicast(mac, tunnel_to(endpoint)?));
        let is_remote = |mac| fdb.endpoints.get(mac).copied().and_then(&tunnel_to).is_some();
        let answered = fdb.arp.iter().filter(|(_, mac)| arp_responder && is_remote(mac));
        let answers = answered.map(|(&address, &mac)| Self::Arp(address, mac));
        fdb.endpoints.iter().filter_map(unicast).chain(answers).gather()
    }

    /// Its flow on the tunnel bridge.
    pub fn flow(self, segment: TunnelSegment) -> Flow {
        match self {
            Self::Unicast(mac, tunnel) => {
                Flow::new(tun::UNICAST, 2, segment.local().eth_dst(mac), segment.send([tunnel]))
            }
            Self::Arp(address, mac) => answer_arp(segment, address, mac),
        }
    }
}

/// Turns a request for `address` into its reply, and sends that back the way it came.
fn answer_arp(segment: TunnelSegment, address: Ipv4Addr, mac: MacAddr) -> Flow {
    let request = segment.local().eth_type(eth_type::ARP).with(Field::ARP_TPA, address);
    let actions = [
        Action::set(Field::ARP_OP, ARP_REPLY),
        Action::copy(Field::ARP_SHA, Field::ARP_THA),
        Action::copy(Field::ARP_SPA, Field::ARP_TPA),
        Action::set(Field::ARP_SHA, mac),
        Action::set(Field::ARP_SPA, address),
        Action::copy(Field::ETH_SRC, Field::ETH_DST),
        Action::set(Field::ETH_SRC, mac),
        Action::output(OfPort::IN_PORT),
    ];
    Flow::new(tun::ARP_RESPONDER, 1, request, actions)
}

/// Reads a segment's forwarding database back from flows that either agent installed.
///
/// The server has no call that returns it, so after a restart this is all there is to forward by.
/// `flows` are those that match the segment's local VLAN.
pub fn recover<'a>(
    flows: impl IntoIterator<Item = &'a Flow>,
    endpoint_of: impl Fn(OfPort) -> Option<IpAddr>,
) -> Fdb {
    let mut fdb = Fdb::default();
    for flow in flows {
        let mut endpoints = outputs(flow).filter_map(&endpoint_of);
        let matched = |field| flow.key.matches.get(field);
        match flow.key.table {
            tun::FLOOD => fdb.flood.extend(endpoints),
            tun::UNICAST if flow.key.priority != tun::LEARNED_PRIORITY => {
                fdb.endpoints.extend(matched(Field::ETH_DST).map(mac_from).zip(endpoints.next()));
            }
            tun::ARP_RESPONDER => {
                let address = matched(Field::ARP_TPA).and_then(|bits| u32::try_from(bits).ok());
                let mac = written(flow, Field::ARP_SHA).map(mac_from);
                fdb.arp.extend(address.map(Ipv4Addr::from).zip(mac));
            }
            _ => {}
        }
    }
    fdb
}

/// Selects all that may have been learned.
pub fn maybe_learned() -> FlowFilter {
    FlowFilter::all().table(tun::UNICAST)
}

/// Selects all that was learned on a VLAN. No filter can leave out that VLAN's [`Route`]s.
pub fn learned_on(vlan: LocalVlan) -> FlowFilter {
    maybe_learned().matching(any().bits(VLAN_ID, vlan.get()))
}

fn key_table(kind: TunnelType) -> Option<TableId> {
    match kind {
        TunnelType::Gre => Some(tun::FROM_GRE),
        TunnelType::Vxlan => Some(tun::FROM_VXLAN),
        TunnelType::Geneve => Some(tun::FROM_GENEVE),
        _ => None,
    }
}

fn outputs(flow: &Flow) -> impl Iterator<Item = OfPort> {
    flow.actions.iter().filter_map(|action| match action {
        Action::Output(port) => Some(*port),
        _ => None,
    })
}

fn written(flow: &Flow, field: Field) -> Option<u128> {
    flow.actions.iter().find_map(|action| match action {
        Action::SetField(set) if set.field() == field => Some(set.value()),
        _ => None,
    })
}

fn mac_from(bits: u128) -> MacAddr {
    let [.., a, b, c, d, e, f] = bits.to_be_bytes();
    MacAddr::new([a, b, c, d, e, f])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fdb::Entry;

    fn segment() -> TunnelSegment {
        TunnelSegment::new(LocalVlan::MIN, TunnelType::Vxlan, SegmentationId(70))
    }

    fn host(n: u8) -> IpAddr {
        [192, 0, 2, n].into()
    }

    /// Host 1 is this one. Each other's tunnel port has its number.
    fn tunnel_to(endpoint: IpAddr) -> Option<OfPort> {
        (2..9).find(|&n| host(n) == endpoint).map(|n| OfPort::new(n.into()))
    }

    fn fdb(hosts: &[u8]) -> Fdb {
        let mut fdb = Fdb::default();
        for &n in hosts {
            fdb.add(host(n), Entry::Flood);
            fdb.add(
                host(n),
                Entry::Port(MacAddr::new([0xfa, 0, 0, 0, 0, n]), [10, 0, 0, n].into()),
            );
        }
        fdb
    }

    fn forwarding(fdb: &Fdb, arp_responder: bool) -> Vec<Flow> {
        let routes = Route::all(fdb, arp_responder, tunnel_to).into_iter();
        let flood = flood(segment(), fdb, tunnel_to).into_iter();
        flood.chain(routes.map(|route| route.flow(segment()))).collect()
    }

    #[test]
    fn only_remote_ports_are_forwarded_to() {
        let expected = [
            "table=22,priority=1,dl_vlan=1,actions=pop_vlan,set_tunnel:70,output:2",
            "table=20,priority=2,dl_vlan=1,dl_dst=fa:00:00:00:00:02,actions=pop_vlan,set_tunnel:70,output:2",
        ];
        let flows = forwarding(&fdb(&[1, 2]), false);
        assert_eq!(flows, expected.map(|text| text.parse::<Flow>().unwrap()));
    }

    #[test]
    fn the_database_is_recovered_from_its_flows() {
        let flows = forwarding(&fdb(&[1, 2, 3]), true);
        let endpoint_of = |port: OfPort| Some(host(port.get().try_into().unwrap()));
        assert_eq!(recover(&flows, endpoint_of), fdb(&[2, 3]));
    }

    #[test]
    fn a_segment_is_recovered_from_its_flow() {
        let flow = super::segment(segment(), Routing::Central).unwrap();
        assert_eq!(recover_segment(&flow), Some(segment()));
        assert!(base(true).iter().all(|flow| recover_segment(flow).is_none()));
    }

    #[test]
    fn a_learned_flow_is_not_recovered() {
        let flow: Flow = "table=20,priority=1,vlan_tci=0x0001/0x0fff,dl_dst=fa:00:00:00:00:02,\
            actions=load:0->NXM_OF_VLAN_TCI[],load:0x46->NXM_NX_TUN_ID[],output:2"
            .parse()
            .unwrap();
        assert_eq!(recover([&flow], |_| Some(host(2))), Fdb::default());
    }
}
