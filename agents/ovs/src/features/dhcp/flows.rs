//! The flows that bring a port's requests to the agent.
//!
//! Each matches one port and its own MAC address, so every other request on the bridge goes on as
//! it would without them: one from another host, say, or from a guest's nested machine.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use agent_pipeline::tables::{SOLICITATION_COPIED, int};
use net_support::Gather;
use neutron_types::MacAddr;
use ovs_lib::flow::{Action, Field, Flow, Match, eth_type, ip_proto};

use super::advertisement::{self, ALL_ROUTERS, SOLICITATION, multicast_mac};
use super::client::Client;
use super::{OFFER, v4, v6};
use crate::extension::{Plan, WiredPort};
use crate::features::arp;
use crate::features::responder::{Punt, Rate, sent};

/// Above the way into any filter.
const PRIORITY: u16 = 101;
const FIRST_METER: u32 = 0x44_0000;
/// A boot takes about ten messages.
const RATE: Rate = Rate { per_second: 50, burst: 50 };
/// The MAC address of the services on this host, as Neutron's agent gives it for metadata.
const SERVICE_MAC: MacAddr = MacAddr::new([0xfa, 0x16, 0xee, 0xff, 0xff, 0xff]);

/// What the agent answers for one port.
#[derive(Debug, Default)]
pub(super) struct Services {
    /// The destinations of the DHCPv4 messages that it takes.
    pub(super) v4: BTreeSet<Ipv4Addr>,
    pub(super) has_v6: bool,
    has_advertisements: bool,
    on_link: BTreeSet<Ipv4Addr>,
}

impl Services {
    pub(super) fn of(client: &Client<'_>) -> Self {
        Self {
            v4: client.bindings().flat_map(|it| [Ipv4Addr::BROADCAST, it.server()]).gather(),
            has_v6: client.dhcpv6_subnet().is_some(),
            has_advertisements: !advertisement::subnets(client).is_empty(),
            on_link: client.bindings().flat_map(|it| client.on_link_services(it)).gather(),
        }
    }

    /// For a port whose subnets have yet to come. Its first requests can then wait in the agent,
    /// and do not have to be repeated.
    pub(super) fn presumed(port: &WiredPort<'_>, serves_ipv6: bool) -> Self {
        let has =
            |family: fn(&IpAddr) -> bool| port.record.fixed_ips.iter().any(|it| family(&it.ip));
        let has_v6 = serves_ipv6 && has(IpAddr::is_ipv6);
        let v4 =
            has(IpAddr::is_ipv4).then_some(Ipv4Addr::BROADCAST).into_iter().gather::<BTreeSet<_>>();
        Self { v4, has_v6, has_advertisements: has_v6, on_link: BTreeSet::new() }
    }

    pub(super) fn plan(&self, port: &WiredPort<'_>) -> Plan {
        let Punt { meter, actions } = Punt::new(OFFER.name, port, FIRST_METER, RATE);
        let own = || sent(port, port.mac);
        let punt = |matches| Flow::new(int::DISPATCH, PRIORITY, matches, actions.clone());
        let mut flows = Vec::new();

        // A match on the group's MAC address ends the lookup of a unicast frame early, which keeps
        // the flows that the datapath caches wide.
        for &server in &self.v4 {
            let base =
                if server.is_broadcast() { own().eth_dst(MacAddr::BROADCAST) } else { own() };
            let base = base.eth_type(eth_type::IPV4).ip_dst(IpAddr::V4(server).into());
            flows.push(punt(udp(base, v4::CLIENT_PORT, v4::SERVER_PORT)));
        }
        let to_group = |group| own().eth_dst(multicast_mac(group)).eth_type(eth_type::IPV6);
        if self.has_v6 {
            flows.push(punt(udp(to_group(v6::ALL_SERVERS), v6::CLIENT_PORT, v6::SERVER_PORT)));
        }
        if self.has_advertisements {
            // The solicitation goes on, since only a real router can offer a default route.
            let matches = to_group(ALL_ROUTERS)
                .ip_proto(ip_proto::ICMPV6)
                .with(Field::ICMPV6_TYPE, SOLICITATION)
                .bits(SOLICITATION_COPIED, 0);
            let again = [Action::load(SOLICITATION_COPIED, 1), Action::resubmit(int::DISPATCH)];
            let actions = actions.clone().into_iter().chain(again);
            flows.push(Flow::new(int::DISPATCH, PRIORITY, matches, actions));
        }
        flows.extend(self.on_link.iter().map(|&address| {
            Flow::new(
                int::DISPATCH,
                PRIORITY,
                arp::request(own(), address),
                arp::reply(SERVICE_MAC),
            )
        }));

        let mut plan = Plan::of(flows);
        plan.meters.extend((!plan.flows.is_empty()).then_some(meter));
        plan
    }
}

fn udp(base: Match, src: u16, dst: u16) -> Match {
    base.ip_proto(ip_proto::UDP).with(Field::UDP_SRC, src).with(Field::UDP_DST, dst)
}
