//! The flows that bring a port's queries to the agent.

use std::collections::BTreeSet;
use std::net::IpAddr;

use agent_pipeline::tables::int;
use net_support::Gather;
use neutron_types::MacAddr;
use ovs_lib::flow::{Field, Flow, eth_type, ip_proto};

use super::OFFER;
use super::settings::{Settings, is_unicast};
use crate::extension::{Plan, WiredPort};
use crate::features::responder::{Punt, sent};

/// Above the way into any filter.
const PRIORITY: u16 = 102;
const FIRST_METER: u32 = 0x35_0000;
const TRANSPORTS: [(u8, Field); 2] =
    [(ip_proto::UDP, Field::UDP_DST), (ip_proto::TCP, Field::TCP_DST)];

pub(super) fn plan(settings: &Settings, port: &WiredPort<'_>) -> Plan {
    let Punt { meter, actions } = Punt::new(OFFER.name, port, FIRST_METER, settings.rate);
    let pairs = port.record.address_pairs.iter().map(|pair| pair.mac);
    let mut plan = Plan::default();
    for mac in pairs.chain([port.mac]).gather::<BTreeSet<_>>() {
        for server in &settings.addresses {
            let family = if server.is_ipv4() { eth_type::IPV4 } else { eth_type::IPV6 };
            let base = sent(port, mac).eth_type(family).ip_dst(server.ip().into());
            plan.flows.extend(TRANSPORTS.map(|(protocol, field)| {
                let matches = base.clone().ip_proto(protocol).with(field, server.port());
                Flow::new(int::DISPATCH, PRIORITY, matches, actions.clone())
            }));
        }
    }
    plan.meters.push(meter);
    plan
}

/// Whether port security lets a port send from these addresses. The flows come before its filter.
pub(super) fn may_send(port: &WiredPort<'_>, mac: MacAddr, address: IpAddr) -> bool {
    let record = port.record;
    let is_own = record.fixed_ips.iter().any(|fixed| fixed.ip == address)
        || address == port.mac.link_local();
    let mut pairs = record.address_pairs.iter();
    let is_allowed = !record.port_security
        || mac == port.mac && is_own
        || pairs.any(|pair| pair.mac == mac && pair.prefix.contains(&address));
    is_allowed && is_unicast(address)
}
