//! The `log` extension: a line for each connection that a security group accepts, and for each
//! packet that a port's filter drops.
//!
//! ```text
//! flows ─► meter ─► packet-in ──┐
//!                               ├─► the port's share ─► the policy's rules ─► a line
//! iptables ─► limit ─► NFLOG ───┘
//! ```
//!
//! The datapath tells only the port, the verdict and the direction. The group and the rule come from
//! the policy that it was compiled from, so no flow or rule depends on which rules there are.

mod background;
mod line;
mod logs;
mod recorder;
mod transit;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use agent_pipeline::firewall::log::{Event, Events, RateLimit, port_flows, read_report};
use agent_pipeline::firewall::{Driver, Policy};
use agent_rpc::notify::Notification;
use agent_rpc::resources::ResourceType;
use agent_runtime::admin::{Findings, Metrics, Status};
use agent_runtime::{Config, ConfigError, Options, OvsdbSettings, SideLogSettings};
use neutron_types::PortId;
use ovs_lib::flow::{Action, MeterId, OfPort};

use self::background::{Background, Source};
#[cfg(test)]
pub(crate) use self::logs::FetchLogs;
use self::logs::Logs;
use self::recorder::Recorder;
use super::Offer;
use crate::extension::{
    Call, Datagram, Extension, Failure, Feature, Handling, Meter, MeterUnit, PacketIn, PacketOut,
    Plan, Reply, Saved, View, to_agent,
};
use crate::host::Wiring;

pub(super) const OFFER: Offer = Offer { name: "log", options: LogOptions::DECLARED, read };

/// Upstream's least limits, and the most that iptables can enforce.
const MIN_LIMIT: RateLimit = RateLimit { rate: 100, burst: 25 };
const MAX_LIMIT: u32 = 10_000;
/// Two meters follow for each OpenFlow port.
const FIRST_METER: u32 = 0x0100_0000;

agent_runtime::options! {
    struct LogOptions {
        network_log {
            /// The packets a second that `log` writes, from 100 to 10000. Ports share it equally.
            rate_limit: u32 = 100,
            /// The packets that it writes at once for one port and verdict, from 25 to 10000.
            burst_limit: u32 = 25,
            /// The file that it writes to. Unset is the journal with `use_journal`, or else syslog and the agent's own log.
            local_output_log_base: Option<PathBuf>,
        }
    }
}

/// One port's accepts, or its drops. Each has limits of its own, so a scan hides no connection.
type Stream = (PortId, Event);

#[derive(Debug)]
struct Log {
    limit: RateLimit,
    output: SideLogSettings,
    /// Where the bridges' management sockets are.
    run_dir: PathBuf,
}

fn read(config: &Config) -> Result<Arc<dyn Extension>, ConfigError> {
    let LogOptions { rate_limit, burst_limit, local_output_log_base } = config.read()?;
    let check = |name, value, least| {
        let problem = format!("{value} is not {least} to {MAX_LIMIT}");
        (!(least..=MAX_LIMIT).contains(&value)).then(|| config.error("network_log", name, problem))
    };
    ConfigError::all([
        check("rate_limit", rate_limit, MIN_LIMIT.rate),
        check("burst_limit", burst_limit, MIN_LIMIT.burst),
    ])?;
    Ok(Arc::new(Log {
        limit: RateLimit { rate: rate_limit, burst: burst_limit },
        output: SideLogSettings::read(config, local_output_log_base)?,
        run_dir: OvsdbSettings::read(config)?.endpoint().run_dir(),
    }))
}

impl Extension for Log {
    fn name(&self) -> &'static str {
        OFFER.name
    }

    fn needs_port_details(&self) -> bool {
        true
    }

    fn log_limit(&self) -> Option<RateLimit> {
        Some(self.limit)
    }

    fn start(&self, view: &View) -> Option<Box<dyn Feature>> {
        let bridge = self.run_dir.join(format!("{}.mgmt", view.layout().integration_bridge()));
        Some(Box::new(Logger {
            limit: self.limit,
            logs: Logs::new(view),
            recorder: Recorder::new(self.limit),
            background: Background::new(self.output.clone(), bridge, self.limit),
        }))
    }
}

#[derive(Debug)]
struct Logger {
    limit: RateLimit,
    logs: Logs,
    recorder: Recorder,
    background: Background,
}

impl Feature for Logger {
    fn logged(&self, view: &View, port: PortId) -> Events {
        self.logs.events(view, port)
    }

    fn plan_port(&self, view: &View, port: PortId) -> Result<Plan, Failure> {
        let mut plan = Plan::default();
        let wiring = view.state(port).and_then(|state| state.wiring());
        let Some(wiring) = wiring else { return Ok(plan) };
        for event in self.logs.events(view, port).iter() {
            let Some(id) = source(wiring, event).and_then(|it| it.meter) else { continue };
            let meter = Meter::new(id, MeterUnit::Packets, self.limit.rate);
            plan.meters.push(meter.with_burst(self.limit.burst).with_stats());
            // The id, unlike the OpenFlow port, is still this port's when the packet is read.
            let userdata = [&[event as u8][..], &port.as_u128().to_be_bytes()].concat();
            // Neutron's agent cannot read a controller action that has a meter, and after a hand-back
            // would never again sweep a table that holds one. It does not look inside a clone.
            let report = Action::Clone([to_agent(OFFER.name, &userdata).meter(id).into()].into());
            plan.flows.extend(port_flows(wiring.ofport, event, &report));
        }
        Ok(plan)
    }

    fn conclude(&mut self, view: &View) {
        let mut sources = BTreeMap::new();
        for (port, wiring) in view.wirings() {
            let events = self.logs.events(view, port).iter();
            sources
                .extend(events.filter_map(|event| Some(((port, event), source(wiring, event)?))));
        }
        self.background.set_sources(sources, view.now());
    }

    fn resource_types(&self) -> &[ResourceType] {
        &[ResourceType::Log]
    }

    fn notify(&mut self, notification: &Notification) {
        if let Notification::Pushes(pushes) = notification {
            pushes.iter().for_each(|push| self.logs.notice(push));
        }
    }

    fn refresh(&mut self) {
        self.logs.refresh();
    }

    fn calls(&mut self, view: &View) -> Vec<Call> {
        Vec::from_iter(self.logs.call(view.now()))
    }

    fn answer(&mut self, view: &View, reply: Reply) {
        self.logs.answer(reply, view.now());
    }

    fn next_call(&self, now: Instant) -> Option<Instant> {
        [self.logs.retry_at(now), self.background.next_deadline()].into_iter().flatten().min()
    }

    fn is_ready(&self) -> bool {
        self.logs.has_tried()
    }

    fn save(&self) -> Option<Saved> {
        Saved::new(&self.logs.all())
    }

    fn restore(&mut self, _: &View, saved: &Saved) -> Result<(), Failure> {
        saved.read().map(|logs| self.logs.replace(logs))
    }

    fn wants_packets(&self) -> bool {
        true
    }

    fn receive(&mut self, view: &View, packet: &PacketIn) -> Vec<PacketOut> {
        if let Some((port, event)) = read_userdata(&packet.userdata) {
            self.background.count_metered((port, event), view.now());
            self.recorder.take_in(port, read_report(event, packet), &packet.frame);
        }
        Vec::new()
    }

    fn poll(&mut self, view: &View, context: &mut Context<'_>) -> Poll<Vec<PacketOut>> {
        self.background.poll(&mut self.recorder, view.now(), context).map(|()| Vec::new())
    }

    fn audit(&mut self, view: &View, policy: &Policy) {
        self.recorder.write(view, policy, &self.logs);
    }

    fn explain(&self, _: &View, _: Option<PortId>, _: &Datagram) -> Handling {
        Handling::Untouched
    }

    fn declare_metrics(&mut self, metrics: &mut Metrics) {
        self.recorder.declare_metrics(metrics);
    }

    fn status(&self, _: &View, status: Status) -> Status {
        self.recorder.measure(self.background.streams());
        let faults = self.logs.fault().into_iter().chain(self.background.faults());
        status.failing(faults.map(|cause| ("extension log".into(), cause.into())))
    }

    fn preview(&self, findings: &mut Findings) {
        let folder = self.background.file().and_then(|file| file.parent());
        if let Some(folder) = folder.filter(|it| !it.as_os_str().is_empty() && !it.is_dir()) {
            let folder = folder.display();
            let problem = format!("[network_log] local_output_log_base: {folder} is no directory");
            findings.problems.push(problem);
        }
    }
}

/// The switch checks every port's source addresses, so it has drops to report under both firewalls.
fn source(wiring: &Wiring, event: Event) -> Option<Source> {
    let has_iptables = wiring.filter? != Driver::OpenFlow;
    let meter = (!has_iptables || event == Event::Drop).then(|| meter_id(wiring.ofport, event));
    Some(Source { meter, has_iptables })
}

fn meter_id(port: OfPort, event: Event) -> MeterId {
    MeterId(FIRST_METER.saturating_add(port.get().saturating_mul(2)).saturating_add(event as u32))
}

fn read_userdata(userdata: &[u8]) -> Option<Stream> {
    let (&event, port) = userdata.split_first()?;
    let port = PortId::from_u128(u128::from_be_bytes(port.try_into().ok()?));
    Some((port, Event::BOTH.into_iter().find(|&it| it as u8 == event)?))
}
