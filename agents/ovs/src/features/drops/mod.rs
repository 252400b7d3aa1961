//! `drops`: how many packets each port has had dropped and why, with the headers of the latest.
//!
//! ```text
//! flows ─► meter ─► packet-in ──┬─► a sample ─────────────────────┐
//! netfilter ─► limit ─► NFLOG ──┘      └─► counters are read ─► the journal ─► a listing
//! ```
//!
//! The datapath counts every drop, and copies a few a second of each side of each port. This file
//! has the flows for that. The [`Watcher`] does the rest beside the agent's loop, so no flood delays
//! a plug. Since a drop announces itself by a sample, a quiet host's counters are not read.

mod counters;
mod journal;
mod listing;
mod watcher;

use std::ops::RangeInclusive;

use agent_pipeline::firewall::drops::{SAMPLING, counting_flow, port_flow};
use agent_pipeline::firewall::{Direction, Driver};
use agent_pipeline::tables::int;
use agent_runtime::admin::Status;
use neutron_types::PortId;
use ovs_lib::Culprit;
use ovs_lib::flow::{Action, MeterId, OfPort};
use tracing::warn;

pub(crate) use self::listing::Question;
pub(crate) use self::watcher::Watcher;
use crate::config::Settings;
use crate::extension::{Failure, Feature, Input, Meter, MeterUnit, Plan, View, to_agent};

pub(super) const NAME: &str = "drops";

/// Two for each OpenFlow port.
pub(crate) const METERS: RangeInclusive<MeterId> = MeterId(0x0200_0000)..=MeterId(0x0201_ffff);

/// How much the switch is asked to do. It goes down when the switch refuses something.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Service {
    Samples,
    Counts,
    Nothing,
}

#[derive(Debug)]
struct Drops {
    service: Input<Service>,
    fault: Option<String>,
}

pub(super) fn start(settings: &Settings, view: &View) -> Option<Box<dyn Feature>> {
    let service = if settings.firewall.samples_drops { Service::Samples } else { Service::Counts };
    Some(Box::new(Drops { service: view.input("drop reports", service), fault: None }))
}

impl Feature for Drops {
    fn plan_host(&self, _: &View) -> Result<Plan, Failure> {
        Ok(Plan::of((*self.service.get() != Service::Nothing).then(counting_flow)))
    }

    fn plan_port(&self, view: &View, port: PortId) -> Result<Plan, Failure> {
        let (mut plan, service) = (Plan::default(), *self.service.get());
        let ofport = view.vif(port).and_then(|vif| vif.ofport);
        let Some(ofport) = ofport.filter(|_| service != Service::Nothing) else { return Ok(plan) };
        let filter = view.state(port).and_then(|state| state.wiring()?.filter);
        let ingress = (filter == Some(Driver::OpenFlow)).then_some(Direction::Ingress);
        // Each side has a meter of its own, so what others send to a port hides nothing that it sends.
        for direction in ingress.into_iter().chain([Direction::Egress]) {
            let sample = (service == Service::Samples).then(|| {
                let meter =
                    Meter::new(meter_id(ofport, direction), MeterUnit::Packets, SAMPLING.rate);
                let send = to_agent(NAME, &[]).meter(meter.id);
                plan.meters.push(meter.with_burst(SAMPLING.burst));
                // As for `log`, the clone hides the meter from Neutron's agent, which cannot read it.
                Action::Clone([send.into()].into())
            });
            plan.flows.push(port_flow(port, ofport, direction, sample));
        }
        Ok(plan)
    }

    fn forgo(&mut self, culprit: &Culprit, reason: &str) -> bool {
        let is_ours = match culprit {
            Culprit::Meter(id) => METERS.contains(id),
            Culprit::Flow(flow) => {
                (flow.key.table, flow.key.priority)
                    == (int::DROP_HOOK, counting_flow().key.priority)
            }
            _ => false,
        };
        let (service, loss) = match self.service.get() {
            Service::Samples if is_ours => (Service::Counts, "are counted but not sampled"),
            Service::Counts if is_ours => (Service::Nothing, "are not counted"),
            _ => return false,
        };
        self.service.set(service);
        warn!("{}", self.fault.insert(format!("the switch's drops {loss}: {reason}")));
        true
    }

    fn status(&self, _: &View, status: Status) -> Status {
        status.failing(self.fault.clone().map(|cause| (NAME.into(), cause)))
    }
}

fn meter_id(port: OfPort, direction: Direction) -> MeterId {
    let offset = (port.get() & 0xffff) * 2 + u32::from(direction == Direction::Ingress);
    MeterId(METERS.start().0 + offset)
}
