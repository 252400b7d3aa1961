//! The `qos` extension.

use std::sync::Arc;

use agent_pipeline::firewall::Direction as Side;
use agent_pipeline::qos::{self, Rate};
use agent_rpc::resources::{Direction, Port, QosRule};
use agent_runtime::Options;

use super::Offer;
use crate::extension::{Extension, Failure, Limit, Meter, MeterUnit, Plan, WiredPort};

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

    fn plan(&self, port: &WiredPort<'_>) -> Result<Plan, Failure> {
        let mut plan = Plan::default();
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
