//! The agent's dealings with the Neutron server. Every call runs beside the main loop.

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
use tracing::{debug, info, warn};

use crate::config::{PROGRAM, Settings};
use crate::host::{Answer, Host, Request, Status, TrunkCall, TrunkReply};
use crate::tools::metrics::Instruments;

/// The most notifications taken in before the switch gets a look again.
const MAX_DRAIN: usize = 64;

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

    /// The checks of the broker and the server.
    pub(crate) fn status(&self) -> admin::Status {
        let subscription = match &self.subscribed {
            Subscribed::Yes => Ok(()),
            Subscribed::NotYet => Err("not connected yet".into()),
            Subscribed::Interrupted(cause) => Err(cause.clone()),
        };
        admin::Status::default()
            .broker(&self.transport, subscription)
            .server(self.heartbeat.as_ref())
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
                    host.resync();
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
        let mut requests: Vec<_> = host.start_pulls().collect();
        // The server announces a port at the endpoint that the agent's record has.
        if self.heartbeat.as_ref().is_some_and(Heartbeat::is_registered) {
            requests.extend(host.start_reports(self.report_size, Instant::now()));
        }
        for request in requests {
            let (plugin, time) = (self.plugin(), self.instruments.rpc_time.clone());
            self.calls.spawn(async move {
                let (kind, start) = (request.kind(), Instant::now());
                let answer = call(&plugin, request).await;
                time.observe(kind, start.elapsed());
                Some(answer)
            });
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
                host.resync();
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
            if let Answer::Pull(_, result) = &answer {
                self.has_answered |= result.is_ok();
                self.pull_failure = result.as_ref().err().map(ToString::to_string);
            }
            host.answer(answer, Instant::now());
        }
    }
}

async fn call(plugin: &PluginClient, request: Request) -> Answer {
    match request {
        Request::Pull(request) => {
            let result = plugin.pull(&request).await;
            Answer::Pull(request, result)
        }
        Request::TunnelSync(kind, local_ip) => {
            let reply = plugin.tunnel_sync(local_ip, kind).await;
            let reply = reply.inspect_err(|error| {
                warn!("cannot register the {kind} endpoint, and will try again: {error}")
            });
            Answer::TunnelSync(
                kind,
                reply.ok().map(|all| all.iter().map(|peer| peer.ip_address).collect()),
            )
        }
        Request::DvrMacs => {
            // The first call allocates our address, and only then does the list have it.
            let fetch = async {
                Ok::<_, agent_rpc::Error>((plugin.dvr_mac().await?, plugin.dvr_macs().await?))
            };
            let reply = fetch.await.inspect_err(|error| {
                warn!("cannot fetch the DVR MAC addresses, and will try again: {error}")
            });
            Answer::DvrMacs(reply.ok().map(|(own, all)| {
                (own.mac_address, all.iter().map(|host| host.mac_address).collect())
            }))
        }
        Request::Trunk(parent, call) => {
            let reply = match call {
                TrunkCall::Fetch => plugin.trunk_of(parent).await.map(TrunkReply::Fetched),
                TrunkCall::Bind(subport) => {
                    let id = subport.port_id;
                    plugin.update_subport_bindings(&[subport]).await.map(|bound| {
                        TrunkReply::Bound(id, bound.values().any(|ports| !ports.items.is_empty()))
                    })
                }
                TrunkCall::SetStatus(id, status) => {
                    let reply = plugin.update_trunk_status(id, status).await;
                    reply.map(|()| TrunkReply::StatusSet(status))
                }
            };
            let reply = reply.inspect_err(|error| {
                warn!("a call for the trunk of port {parent} failed, and will be repeated: {error}")
            });
            Answer::Trunk(parent, reply.ok())
        }
        Request::Report(report, segments) => {
            debug!("reporting {:?} for {:?}", report.status, report.ports);
            let (ports, none) = (report.ports.as_slice(), [].as_slice());
            let (up, down) =
                if report.status == Status::Down { (none, ports) } else { (ports, none) };
            let failed = match plugin
                .update_device_list(up, down, report.status == Status::UpAndRefresh)
                .await
            {
                Ok(reply) => {
                    let failed = [reply.failed_up, reply.failed_down].concat();
                    for port in &failed {
                        warn!(
                            "the server could not set the status of port {port}; it will be sent again"
                        );
                    }
                    failed
                }
                Err(error) => {
                    warn!(
                        "cannot report the status of {} ports, and will try again: {error}",
                        ports.len()
                    );
                    ports.to_vec()
                }
            };
            Answer::Report { report, segments, failed }
        }
    }
}
