//! The way between a guest and the proxy.
//!
//! ```text
//!        integration bridge                    metadata bridge
//! VIF ──► source := the provider address ──► destination := the proxy ──► tap-meta
//! ```
//!
//! A request gets its provider address from the port that it came in on, and the answer goes out of
//! that port alone. Nothing that a guest writes has a say in either. No state is kept.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use agent_pipeline::tables::int;
use neutron_types::MacAddr;
use ovs_lib::flow::{Action, Field, Flow, Match, MeterId, OfPort, TableId, eth_type, ip_proto};

use super::options::Settings;
use crate::extension::{Meter, MeterUnit, Plan, WiredPort};
use crate::features::arp;

pub(super) const SERVICE_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
pub(super) const SERVICE_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0xa9fe, 0xa9fe);
pub(super) const SERVICE_PORT: u16 = 80;
/// An IPv6 provider address is an IPv4 one behind these 96 bits.
pub(super) const PROVIDER_PREFIX: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 0);

// These two are those of Neutron's agent, so that neighbour caches stay right through a swap.
const SERVICE_MAC: MacAddr = MacAddr::new([0xfa, 0x16, 0xee, 0xff, 0xff, 0xff]);
pub(super) const TAP_MAC: MacAddr = MacAddr::new([0xfa, 0x16, 0xee, 0, 0, 1]);

/// Above anti-spoofing, and below the QoS flows that come back to table 0.
const PRIORITY: u16 = 200;
const FIRST_METER: u32 = 0x0a9f_0000;
const PACKETS_PER_SECOND: u32 = 2000;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

/// One of a guest's addresses, and the address that the proxy sees in its place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Translation {
    pub(super) guest: IpAddr,
    pub(super) provider: IpAddr,
}

/// A guest's flows on the integration bridge. `link` leads to the metadata bridge.
pub(super) fn guest(port: &WiredPort<'_>, link: OfPort, translations: &[Translation]) -> Plan {
    let flow =
        |priority, matches, actions: Vec<_>| Flow::new(int::CLASSIFY, priority, matches, actions);
    let meter = MeterId(FIRST_METER + port.ofport.get());
    let sent = || Match::new().in_port(port.ofport);
    let own = || sent().untagged().eth_src(port.mac);

    let mut flows = vec![flow(
        PRIORITY,
        arp::request(own(), SERVICE_V4),
        [Action::Meter(meter)].into_iter().chain(arp::reply(SERVICE_MAC)).collect(),
    )];
    // A request from any other source must not go on to a proxy that would believe that source.
    for service in [SERVICE_V4.into(), SERVICE_V6.into()] {
        flows.push(flow(PRIORITY - 1, request(sent(), service), Vec::new()));
    }
    for &Translation { guest, provider } in translations {
        let (service, source, destination) = match guest {
            IpAddr::V4(_) => (SERVICE_V4.into(), Field::IPV4_SRC, Field::IPV4_DST),
            IpAddr::V6(_) => (SERVICE_V6.into(), Field::IPV6_SRC, Field::IPV6_DST),
        };
        let from_guest = || own().ip_src(guest.into());
        let ask = vec![Action::Meter(meter), Action::set(source, provider), Action::output(link)];
        // The kernel datapath cannot turn a solicitation into an advertisement, so the host answers.
        let solicit = guest.is_ipv6().then(|| discovery(from_guest(), SOLICITATION));
        flows.extend(solicit.map(|matches| flow(PRIORITY, matches, ask.clone())));
        flows.push(flow(PRIORITY, request(from_guest(), service), ask));

        let to_guest = Match::new().in_port(link).ip_dst(provider.into());
        let deliver = vec![
            Action::set(Field::ETH_DST, port.mac),
            Action::set(destination, guest),
            Action::output(port.ofport),
        ];
        flows.push(flow(PRIORITY, to_guest, deliver));
    }
    let limit = Meter::new(meter, MeterUnit::Packets, PACKETS_PER_SECOND);
    Plan { meters: vec![limit.with_burst(PACKETS_PER_SECOND)], ..Plan::of(flows) }
}

/// The metadata bridge's flows. They let nothing reach the host but requests to the proxy.
pub(super) fn bridge(settings: &Settings, link: OfPort, tap: OfPort) -> Vec<Flow> {
    let flow = |matches, actions: Vec<_>| Flow::new(TableId(0), PRIORITY, matches, actions);
    let from = |port| Match::new().in_port(port).untagged();
    let (options, proxy_v4) = (&settings.options, settings.proxy_address());
    let port = options.host_proxy_listen_port.get();

    let cidr = options.provider_cidr.trunc();
    let any_guest = arp::any_request(from(tap)).masked(Field::ARP_TPA, cidr.addr(), cidr.netmask());
    let mut flows = vec![
        Flow::new(TableId(0), 0, Match::new(), []),
        flow(
            any_guest.with(Field::ARP_SPA, proxy_v4),
            arp::reply(options.provider_base_mac).into(),
        ),
        flow(discovery(from(link), SOLICITATION), vec![Action::output(tap)]),
        flow(discovery(from(tap), ADVERTISEMENT), vec![Action::output(link)]),
    ];
    let families: [(IpAddr, IpAddr, _, _); 2] = [
        (SERVICE_V4.into(), proxy_v4.into(), Field::IPV4_SRC, Field::IPV4_DST),
        (SERVICE_V6.into(), SERVICE_V6.into(), Field::IPV6_SRC, Field::IPV6_DST),
    ];
    for (service, proxy, source, destination) in families {
        let ask = vec![
            Action::set(Field::ETH_DST, TAP_MAC),
            Action::set(destination, proxy),
            Action::set(Field::TCP_DST, port),
            Action::output(tap),
        ];
        let answer = vec![
            Action::set(Field::ETH_SRC, SERVICE_MAC),
            Action::set(source, service),
            Action::set(Field::TCP_SRC, SERVICE_PORT),
            Action::output(link),
        ];
        let from_proxy = from(tap).ip_src(proxy.into()).ip_proto(ip_proto::TCP);
        flows.push(flow(request(from(link), service), ask));
        flows.push(flow(from_proxy.with(Field::TCP_SRC, port), answer));
    }
    flows
}

fn request(base: Match, service: IpAddr) -> Match {
    base.ip_dst(service.into()).ip_proto(ip_proto::TCP).with(Field::TCP_DST, SERVICE_PORT)
}

/// Neighbour discovery of the service's address.
fn discovery(base: Match, kind: u8) -> Match {
    let icmp = base.eth_type(eth_type::IPV6).ip_proto(ip_proto::ICMPV6);
    icmp.with(Field::ICMPV6_TYPE, kind)
        .with(Field::ICMPV6_CODE, 0u8)
        .with(Field::ND_TARGET, SERVICE_V6)
}
