//! The agent's dealings with the Neutron server. Every call runs beside the main loop.

mod calls;
mod freshness;

use std::convert::Infallible;
use std::time::{Duration, Instant};

use agent_pipeline::dvr::Routing;
use agent_rpc::notify::{self, Interest, Notification};
use agent_rpc::resources::ResourceType;
use agent_rpc::{
    AgentState, Event, Heartbeat, HeartbeatEvent, PluginClient, Subscription, Transport,
};
use agent_runtime::admin;
use ovs_lib::ovsdb::Replica;
use serde_json::{Map, Value, json};
use tokio::task::JoinSet;
use tracing::{info, warn};

use self::calls::call;
use self::freshness::Freshness;
use crate::config::{PROGRAM, Settings};
use crate::host::{Answer, Host, Missed};
use crate::tools::metrics::Instruments;

/// The most notifications taken in before the switch gets a look again.
const MAX_DRAIN: usize = 64;
/// A server that answers anything has answered a comparison by then, so it is not just one
/// tenant's object that cannot be pulled.
const PULL_PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Server {
    transport: Transport,
    plugin: PluginClient,
    host: String,
    report_size: usize,
    report_interval: Duration,
    configurations: Map<String, Value>,
    /// It starts once the switch has been seen to work.
    heartbeat: Option<Heartbeat>,
    subscription: Subscription<Notification>,
    /// A pull made while pushes are not arriving could be outdated without our hearing.
    subscribed: Subscribed,
    has_answered: bool,
    pull_failure: Option<String>,
    /// Since when no pull or comparison has succeeded, if any has failed.
    failing_since: Option<Instant>,
    freshness: Freshness,
    has_discovered: bool,
    calls: JoinSet<Option<Answer>>,
    instruments: Instruments,
}

enum Subscribed {
    NotYet,
    Yes,
    Interrupted(String),
}

impl Server {
    pub(crate) fn new(
        transport: Transport,
        settings: &Settings,
        host: &Host,
        instruments: Instruments,
    ) -> Self {
        let plugin =
            PluginClient::new(&transport, &settings.host, format!("ovs-agent-{}", settings.host));
        let mut interest = Interest::new(&settings.host)
            .resources(plugin.versions(), host.resource_types())
            .tunnels();
        if settings.layout.overlay.as_ref().is_some_and(|overlay| overlay.l2_population) {
            interest = interest.l2population();
        }
        if settings.layout.routing == Routing::Distributed {
            interest = interest.dvr();
        }
        Self {
            subscription: notify::subscribe(&transport, interest),
            transport,
            plugin,
            host: settings.host.clone(),
            report_size: settings.report_size,
            report_interval: settings.report_interval,
            configurations: settings.configurations.clone(),
            heartbeat: None,
            subscribed: Subscribed::NotYet,
            instruments,
            has_answered: false,
            pull_failure: None,
            failing_since: None,
            freshness: Freshness::new(settings.comparison_interval, Instant::now()),
            has_discovered: false,
            calls: JoinSet::new(),
        }
    }

    /// Whether the server has given this process any answer.
    pub(crate) fn has_answered(&self) -> bool {
        self.has_answered
    }

    /// Why the last pull failed, if it did.
    pub(crate) fn pull_failure(&self) -> Option<&str> {
        self.pull_failure.as_deref()
    }

    pub(crate) fn plugin(&self) -> PluginClient {
        self.plugin.clone()
    }

    pub(crate) fn calls_in_flight(&self) -> usize {
        self.calls.len()
    }

    fn subscription(&self) -> Result<(), String> {
        match &self.subscribed {
            Subscribed::Yes => Ok(()),
            Subscribed::NotYet => Err("not connected yet".into()),
            Subscribed::Interrupted(cause) => Err(cause.clone()),
        }
    }

    /// The checks of the broker and the server.
    pub(crate) fn status(&self) -> admin::Status {
        admin::Status::default()
            .broker(&self.transport, self.subscription())
            .server(self.heartbeat.as_ref())
            .in_step(self.freshness.age(Instant::now()), self.freshness.interval)
    }

    /// Stops the heartbeats while no port can be wired. `fault` is the host's own reason for that.
    pub(crate) fn report_obstacle(&self, host: &Host, fault: Option<&str>) {
        let Some(heartbeat) = &self.heartbeat else { return };
        let deaf = self.subscription().err().map(|cause| format!("it hears nothing: {cause}"));
        let is_lasting = self.failing_since.is_some_and(|since| since.elapsed() > PULL_PATIENCE);
        let pulls = self.pull_failure().filter(|_| is_lasting && !host.is_in_step());
        let pulls = pulls.map(|cause| format!("it can fetch nothing: {cause}"));
        heartbeat.set_obstacle(fault.map(|cause| format!("it {cause}")).or(deaf).or(pulls));
    }

    /// When a comparison is next due.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.freshness.due().filter(|_| matches!(self.subscribed, Subscribed::Yes))
    }

    /// Waits for news and gives it to the host, with all else that is waiting. It is cancel safe.
    pub(crate) async fn listen(&mut self, host: &mut Host) {
        let heartbeat = async {
            match &mut self.heartbeat {
                Some(heartbeat) => heartbeat.next().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Some(event) = self.subscription.next() => self.notified(event, host),
            Some(joined) = self.calls.join_next() => self.answered(joined, host),
            event = heartbeat => {
                self.has_answered = true;
                if event == HeartbeatEvent::Revived {
                    info!("the server had given this agent up for dead, so it resyncs");
                    self.resync(host);
                }
            }
        }
        self.drain(host);
    }

    /// Keeps the host's calls going, for as long as it is awaited. It is cancel safe.
    pub(crate) async fn attend(&mut self, host: &mut Host) -> Infallible {
        loop {
            host.absorb(Instant::now());
            self.start_calls(host);
            self.listen(host).await;
        }
    }

    /// Gives the host the news that is waiting.
    pub(crate) fn drain(&mut self, host: &mut Host) {
        for _ in 0..MAX_DRAIN {
            let Some(event) = self.subscription.try_next() else {
                break;
            };
            self.notified(event, host);
        }
        while let Some(joined) = self.calls.try_join_next() {
            self.answered(joined, host);
        }
    }

    /// Starts the calls that the host needs.
    pub(crate) fn start_calls(&mut self, host: &mut Host) {
        if !matches!(self.subscribed, Subscribed::Yes) {
            return;
        }
        self.discover_versions(host);
        self.review_findings(host);
        let mut requests: Vec<_> = host.start_pulls().collect();
        if let Some(depth) = self.freshness.start(Instant::now()) {
            requests.extend(host.start_comparison(depth, self.freshness.interval));
        }
        // The server announces a port at the endpoint that the agent's record has.
        if self.heartbeat.as_ref().is_some_and(Heartbeat::is_registered) {
            requests.extend(host.start_reports(self.report_size, Instant::now()));
            requests.extend(host.start_roll_call());
        }
        for request in requests {
            let (plugin, time) = (self.plugin(), self.instruments.rpc_time.clone());
            let name = self.host.clone();
            self.calls.spawn(async move {
                let (kind, start) = (request.kind(), Instant::now());
                let answer = call(&plugin, &name, request).await;
                time.observe(kind, start.elapsed());
                Some(answer)
            });
        }
    }

    fn resync(&mut self, host: &mut Host) {
        self.freshness.resyncing(Instant::now());
        host.resync();
    }

    fn review_findings(&mut self, host: &mut Host) {
        if host.is_in_step() {
            self.freshness.settled();
        }
        for missed in host.take_missed() {
            self.instruments.missed.add("", 1);
            match missed {
                Missed::Push(subject) => {
                    warn!("a comparison found a missed change to {subject}");
                    self.subscription.renew();
                }
                Missed::Forwarding(port) => {
                    warn!("a comparison found a missed change to the way to port {port}")
                }
            }
        }
    }

    /// Versions are learned from pulls, but a host whose ports have all been pushed to it has pulled
    /// none. Asking any sooner would only compete with the first sync for the server.
    fn discover_versions(&mut self, host: &Host) {
        if !self.has_discovered && host.has_wired_port() {
            self.has_discovered = true;
            let plugin = self.plugin();
            if !plugin.versions().known().contains_key(&ResourceType::Port) {
                self.calls.spawn(async move {
                    // A failure costs little: any later pull teaches the same.
                    let _ = plugin.discover_versions().await;
                    None
                });
            }
        }
    }

    /// Keeps the heartbeat true. It stops while the switch is down, so that no port is bound here.
    pub(crate) fn report_state(&mut self, is_switch_up: bool, replica: &Replica, host: &Host) {
        let mut configurations = self.configurations.clone();
        let capabilities = replica.root().map(
            |root| json!({"datapath_types": root.datapath_types, "iface_types": root.iface_types}),
        );
        configurations.insert("ovs_capabilities".into(), json!(capabilities));
        configurations.insert("devices".into(), host.port_count().into());
        configurations.insert("in_distributed_mode".into(), host.is_distributed().into());
        if let Some(heartbeat) = &self.heartbeat {
            heartbeat.set_configurations(configurations.into());
            heartbeat.set_paused(!is_switch_up);
        } else if is_switch_up {
            let mut state = AgentState::new(PROGRAM.name, "Open vSwitch agent", "N/A", &self.host);
            state.configurations = configurations.into();
            let versions = Some(self.plugin.versions());
            self.heartbeat =
                Some(Heartbeat::start(&self.transport, state, self.report_interval, versions));
        }
    }

    fn notified(&mut self, event: Event<Notification>, host: &mut Host) {
        match event {
            Event::Message(notification) => host.notify(notification),
            Event::Established => {
                self.instruments.reconnects.add(
                    "broker",
                    (!matches!(self.subscribed, Subscribed::NotYet) && self.has_answered).into(),
                );
                self.subscribed = Subscribed::Yes;
                self.resync(host);
            }
            Event::Interrupted(cause) => {
                self.subscribed = Subscribed::Interrupted(cause.to_string())
            }
        }
    }

    fn answered(
        &mut self,
        joined: Result<Option<Answer>, tokio::task::JoinError>,
        host: &mut Host,
    ) {
        // No call is ever cancelled, so one that did not finish has panicked.
        let answer = joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
        if let Some(answer) = answer {
            let failure = match &answer {
                Answer::Pull(_, result) => {
                    self.has_answered |= result.is_ok();
                    self.pull_failure = result.as_ref().err().map(ToString::to_string);
                    Some(result.is_err())
                }
                Answer::Compare(comparison, result) => {
                    self.freshness.finish(result.is_ok());
                    (!comparison.is_empty()).then_some(result.is_err())
                }
                _ => None,
            };
            if let Some(has_failed) = failure {
                let since = self.failing_since.unwrap_or_else(Instant::now);
                self.failing_since = has_failed.then_some(since);
            }
            host.answer(answer, Instant::now());
        }
    }
}
