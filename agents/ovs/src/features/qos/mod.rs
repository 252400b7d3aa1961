//! The `qos` extension.

use std::collections::BTreeSet;
use std::sync::Arc;

use agent_pipeline::firewall::Direction as Side;
use agent_pipeline::qos::{self, Rate};
use agent_rpc::resources::{Direction, Port, QosRule};
use agent_runtime::Options;
use net_support::Gather;
use neutron_types::{MacAddr, PortId};

use super::Offer;
use crate::extension::{
    Extension, Failure, Feature, Limit, Meter, MeterUnit, Plan, View, WiredPort,
};

pub(super) const OFFER: Offer = Offer {
    name: "qos",
    options: Qos::DECLARED,
    read: |config| Ok(Arc::new(config.read::<Qos>()?)),
};

agent_runtime::options! {
    struct Qos {
        ovs {
            /// Enforce bandwidth limits by meters, not by policing and queues.
            qos_meter_bandwidth: bool = false,
        }
    }
}

impl Extension for Qos {
    fn name(&self) -> &'static str {
        OFFER.name
    }

    fn enforces_qos(&self) -> bool {
        true
    }

    fn start(&self, _view: &View) -> Option<Box<dyn Feature>> {
        Some(Box::new(Self { ..*self }))
    }
}

impl Feature for Qos {
    fn plan_port(&self, view: &View, id: PortId) -> Result<Plan, Failure> {
        let mut plan = Plan::default();
        let Some(port) = &view.wired_port(id) else { return Ok(plan) };
        let policy = port.qos_policy.filter(|_| is_subject(port.record));
        for rule in policy.iter().flat_map(|policy| &policy.rules) {
            match *rule {
                QosRule::DscpMarking { dscp_mark } => {
                    plan.flows.extend(qos::mark(port.ofport, dscp_mark))
                }
                // A rate of zero is no limit.
                QosRule::BandwidthLimit { max_kbps: 0, .. }
                | QosRule::PacketRateLimit { max_kpps: 0, .. } => {}
                QosRule::BandwidthLimit { direction, max_kbps: rate, max_burst_kbps: burst } => {
                    self.limit_bandwidth(&mut plan, port, direction, Limit { rate, burst });
                }
                QosRule::PacketRateLimit { direction, max_kpps, max_burst_kpps } => {
                    let [rate, burst] =
                        [max_kpps, max_burst_kpps].map(|kilo| kilo.saturating_mul(1000));
                    meter(&mut plan, port, direction, Rate::Packets, Limit { rate, burst });
                }
                QosRule::MinimumBandwidth { direction: Direction::Egress, min_kbps } => {
                    plan.shaping.minimum_egress =
                        (port.is_on_physical_network && min_kbps > 0).then_some(min_kbps);
                }
                // The other guarantees are kept by scheduling, not by the switch.
                _ => {}
            }
        }
        meter_pairs(&mut plan, view, port);
        let queue = plan.shaping.minimum_egress.map(|_| port.ofport.get());
        plan.flows.push(qos::sender(port.ofport, port.vlan, queue));
        Ok(plan)
    }
}

impl Qos {
    fn limit_bandwidth(
        &self,
        plan: &mut Plan,
        port: &WiredPort<'_>,
        direction: Direction,
        limit: Limit,
    ) {
        if self.qos_meter_bandwidth || port.is_trunk_member {
            return meter(plan, port, direction, Rate::Bits, limit);
        }
        match direction {
            Direction::Ingress => plan.shaping.ingress = Some(limit),
            Direction::Egress => plan.shaping.egress = Some(limit),
        }
    }
}

/// A network's policy spares Neutron's own ports on it, except gateways to the outside.
fn is_subject(port: &Port) -> bool {
    let owner = port.device_owner.as_str();
    let is_gateway =
        ["network:router_gateway", "network:floatingip_agent_gateway"].contains(&owner);
    port.qos_policy_id.is_some()
        || is_gateway
        || !(owner.starts_with("network:") || owner.starts_with("neutron:"))
}

fn meter(plan: &mut Plan, port: &WiredPort<'_>, direction: Direction, rate: Rate, limit: Limit) {
    let side = match direction {
        Direction::Egress => {
            plan.flows.push(qos::limit_sent(port.ofport, rate));
            Side::Egress
        }
        Direction::Ingress => {
            plan.flows.extend(qos::limit_received(
                port.ofport,
                port.mac,
                port.vlan,
                port.uplink,
                rate,
            ));
            Side::Ingress
        }
    };
    let unit = if rate == Rate::Packets { MeterUnit::Packets } else { MeterUnit::Kilobits };
    let [per_second, burst] =
        [limit.rate, limit.burst].map(|value| u32::try_from(value).unwrap_or(u32::MAX));
    let meter = Meter::new(qos::meter_id(port.ofport, rate, side), unit, per_second);
    plan.meters.push(meter.with_burst(burst));
}

/// Has a port's ingress meters count what is sent to its address pairs too. A pair cannot bring the
/// traffic of a neighbour's own MAC address under a limit.
fn meter_pairs(plan: &mut Plan, view: &View, port: &WiredPort<'_>) {
    let is_limited = |rate: &Rate| plan.has_meter(qos::meter_id(port.ofport, *rate, Side::Ingress));
    let rates = Vec::from_iter([Rate::Packets, Rate::Bits].into_iter().filter(is_limited));
    let mut macs: BTreeSet<_> = pair_macs(port).gather();
    if rates.is_empty() || macs.is_empty() {
        return;
    }
    let mut shared = BTreeSet::new();
    for neighbour in view.ports_on(port.vlan).filter(|it| it.ofport != port.ofport) {
        macs.remove(&neighbour.mac);
        shared.extend(pair_macs(&neighbour));
    }
    for (mac, &rate) in macs.into_iter().flat_map(|mac| rates.iter().map(move |it| (mac, it))) {
        // A frame for an unheard address goes to each holder, and one's limit must not stop the others'.
        let takes_unheard = view.flows_switch_everything && !shared.contains(&mac);
        let WiredPort { ofport, vlan, uplink, .. } = *port;
        plan.flows.extend(qos::limit_received_by_pair(
            ofport,
            mac,
            vlan,
            uplink,
            rate,
            takes_unheard,
        ));
    }
}

fn pair_macs(port: &WiredPort<'_>) -> impl Iterator<Item = MacAddr> {
    let macs = port.record.address_pairs.iter().map(|pair| pair.mac);
    macs.filter(|&mac| mac != port.mac && !mac.is_multicast())
}
