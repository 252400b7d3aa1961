//! The real server: the subscription, the heartbeat and the calls in flight.

use std::time::{Duration, Instant};

use agent_rpc::notify::{self, Notification};
use agent_rpc::plugin::Filter;
use agent_rpc::resources::ResourceType;
use agent_rpc::{
    AgentState, ConnectionState, Event, Heartbeat, HeartbeatEvent, PluginClient, Subscription,
    Transport,
};
use agent_runtime::admin::{Histogram, Status};
use ovs_lib::ovsdb::Replica;
use serde_json::{Map, Value, json};
use tokio::task::{JoinError, JoinSet};

use super::calls::call;
use super::{News, Server, Session};
use crate::config::{PROGRAM, Settings};
use crate::host::{Host, Request};
use crate::tools::metrics::Instruments;

/// The most notifications taken in before the switch gets a look again.
const MAX_DRAIN: usize = 64;

pub(crate) struct Broker {
    transport: Transport,
    plugin: PluginClient,
    host: String,
    report_interval: Duration,
    configurations: Map<String, Value>,
    /// It starts once the switch has been seen to work.
    heartbeat: Option<Heartbeat>,
    subscription: Subscription<Notification>,
    calls: JoinSet<Option<News>>,
    has_discovered: bool,
    rpc_time: Histogram,
}

impl Broker {
    pub(crate) fn subscribe(
        transport: Transport,
        settings: &Settings,
        host: &Host,
        instruments: &Instruments,
    ) -> Self {
        let plugin =
            PluginClient::new(&transport, &settings.host, format!("ovs-agent-{}", settings.host));
        Self {
            subscription: notify::subscribe(&transport, host.interest(plugin.versions())),
            transport,
            plugin,
            host: settings.host.clone(),
            report_interval: settings.report_interval,
            configurations: settings.configurations.clone(),
            heartbeat: None,
            calls: JoinSet::new(),
            has_discovered: false,
            rpc_time: instruments.rpc_time.clone(),
        }
    }

    pub(crate) fn plugin(&self) -> PluginClient {
        self.plugin.clone()
    }

    /// Adds to the heartbeat's `configurations`, and reports a change at once.
    pub(crate) fn set_alarms(&self, alarms: Map<String, Value>) {
        if let Some(heartbeat) = &self.heartbeat {
            heartbeat.set_alarms(alarms);
        }
    }

    pub(crate) fn calls_in_flight(&self) -> usize {
        self.calls.len()
    }

    /// Versions are learned from pulls, but a host whose ports were all pushed to it or saved has pulled
    /// none. Asking before a port is wired would only compete with the first sync for the server.
    fn discover_versions(&mut self, host: &Host) {
        if self.has_discovered {
            return;
        }
        let mut wired = host.port_states().iter().filter(|(_, it)| it.presence().is_some());
        let Some((&port, _)) = wired.next() else { return };
        self.has_discovered = true;
        let plugin = self.plugin();
        if !plugin.versions().known().contains_key(&ResourceType::Port) {
            // A failure costs little: any later pull teaches the same.
            let sample = Filter::Ports(vec![port]);
            self.calls.spawn(async move { plugin.bulk_pull(&sample).await.ok().and(None) });
        }
    }
}

impl Server for Broker {
    async fn next(&mut self) -> Option<News> {
        let heartbeat = async { Some(self.heartbeat.as_mut()?.next().await) };
        tokio::select! {
            Some(event) = self.subscription.next() => Some(notified(event)),
            Some(joined) = self.calls.join_next() => answered(joined),
            Some(event) = heartbeat => Some(News::Heartbeat { is_revival: event == HeartbeatEvent::Revived }),
            else => std::future::pending().await,
        }
    }

    fn drain(&mut self) -> Vec<News> {
        let events = std::iter::from_fn(|| self.subscription.try_next()).take(MAX_DRAIN);
        let answers = std::iter::from_fn(|| self.calls.try_join_next());
        events.map(notified).chain(answers.filter_map(answered)).collect()
    }

    fn start(&mut self, request: Request) {
        let (plugin, host, time) = (self.plugin(), self.host.clone(), self.rpc_time.clone());
        self.calls.spawn(async move {
            let (kind, start) = (request.kind(), Instant::now());
            let answer = call(&plugin, &host, request).await;
            time.observe(kind, start.elapsed());
            Some(News::Answer(answer))
        });
    }

    fn ask_for_turn(&mut self) {
        let plugin = self.plugin();
        self.calls.spawn(async move {
            plugin.wait_for_turn().await;
            Some(News::Turn)
        });
    }

    fn is_registered(&self) -> bool {
        self.heartbeat.as_ref().is_some_and(Heartbeat::is_registered)
    }

    fn renew_subscription(&mut self) {
        self.subscription.renew();
    }

    fn set_urgent(&self, is_urgent: bool) {
        self.subscription.set_urgent(is_urgent);
    }

    fn is_connected(&self) -> bool {
        self.transport.state() == ConnectionState::Connected
    }

    fn report_state(&mut self, is_switch_up: bool, replica: &Replica, host: &Host) {
        self.discover_versions(host);
        let mut configurations = self.configurations.clone();
        let capabilities = replica.root().map(
            |root| json!({"datapath_types": root.datapath_types, "iface_types": root.iface_types}),
        );
        configurations.insert("ovs_capabilities".into(), json!(capabilities));
        host.describe(&mut configurations);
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

    fn set_obstacle(&self, cause: Option<String>) {
        if let Some(heartbeat) = &self.heartbeat {
            heartbeat.set_obstacle(cause);
        }
    }
}

impl Session<Broker> {
    /// The checks of the broker and the server.
    pub(crate) fn status(&self) -> Status {
        Status::default()
            .broker(&self.server.transport, self.subscription.clone())
            .server(self.server.heartbeat.as_ref())
            .in_step(self.freshness.age(Instant::now()), self.freshness.interval)
    }
}

fn notified(event: Event<Notification>) -> News {
    match event {
        Event::Message(notification) => News::Notification(notification),
        Event::Established => News::Subscribed,
        Event::Interrupted(cause) => News::Interrupted(cause.to_string()),
    }
}

fn answered(joined: Result<Option<News>, JoinError>) -> Option<News> {
    // No call is ever cancelled, so one that did not finish has panicked.
    joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
