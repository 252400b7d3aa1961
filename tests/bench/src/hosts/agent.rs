//! One simulated host: all that an OVS agent says to the broker and the server, with no switch.
//!
//! The connection, the subscription, the heartbeat, the cache, its comparisons and the taking of turns
//! are the agent's own, from `agent-rpc`. Only the loop that joins them is written again here.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent_rpc::cache::{Comparison, Depth, PullRequest, Pulled, Summary};
use agent_rpc::neutron_types::{NetworkId, PortId, TunnelType};
use agent_rpc::notify::{self, Interest, Notification};
use agent_rpc::resources::{Push, Resource, ResourceType, ResourceVersions};
use agent_rpc::{
    AgentState, ConnectionState, Error, Event, Heartbeat, HeartbeatEvent, PluginClient,
    ResourceCache, Settings, Transport,
};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until};
use tracing::warn;

use super::board::Board;
use crate::tenant::HOST_PREFIX;

pub(super) const BINARY: &str = "neutron-openvswitch-agent";
pub(super) const AGENT_TYPE: &str = "Open vSwitch agent";
/// Host 0's tunnel address. Nothing is ever sent to it.
pub(super) const FIRST_ENDPOINT: Ipv4Addr = Ipv4Addr::new(198, 19, 128, 1);

// The agent's defaults.
const RECENT_INTERVAL: Duration = Duration::from_secs(75);
const RETRY: Duration = Duration::from_secs(5);

/// What a host starts from.
pub(super) struct Seed {
    pub(super) number: usize,
    pub(super) network: NetworkId,
    pub(super) ports: Vec<PortId>,
    /// What its first sync would have pulled, and the versions that it would have learned.
    pub(super) resources: Arc<Pulled>,
    pub(super) versions: ResourceVersions,
    pub(super) behaviour: Behaviour,
}

#[derive(Clone, Copy)]
pub(super) struct Behaviour {
    /// Whether its network is a tunnel network, with l2population.
    pub(super) has_tunnels: bool,
    pub(super) takes_turns: bool,
    pub(super) report_interval: Duration,
    /// That of the comparisons of everything.
    pub(super) comparison_interval: Duration,
}

enum Answer {
    Turn,
    Pull(PullRequest, Result<Pulled, Error>),
    Compare(Comparison, Result<Summary, Error>),
    /// Of a call whose result only a switch would need.
    Other,
}

struct Agent {
    seed: Seed,
    transport: Transport,
    plugin: PluginClient,
    board: Arc<Board>,
    cache: ResourceCache,
    calls: JoinSet<Answer>,
    is_subscribed: bool,
    awaits_turn: bool,
    is_revived: bool,
    awaits_dump: bool,
    next_recent: Instant,
    next_whole: Instant,
}

/// The part of a state report that the server reads.
pub(super) fn configurations(endpoint: &str, behaviour: Behaviour) -> Value {
    json!({
        "bridge_mappings": {}, "datapath_type": "system", "tunneling_ip": endpoint,
        "tunnel_types": Vec::from_iter(behaviour.has_tunnels.then_some("vxlan")),
        "l2_population": behaviour.has_tunnels, "extensions": [], "ovs_hybrid_plug": false,
    })
}

/// Runs a host that has long been in step. `started` is told when it has subscribed.
pub(super) async fn run(
    seed: Seed,
    settings: Settings,
    board: Arc<Board>,
    started: oneshot::Sender<()>,
) {
    let name = format!("{HOST_PREFIX}{}", seed.number);
    let transport = Transport::connect(settings).expect("usable settings");
    let mut agent = Agent::new(seed, &name, &transport, board);
    let mut events = notify::subscribe(&transport, agent.interest(&name));
    while events.next().await.is_some_and(|event| event != Event::Established) {}
    agent.publish();
    let _ = started.send(());

    let mut state = AgentState::new(BINARY, AGENT_TYPE, "N/A", &name);
    state.configurations = configurations(&agent.endpoint().to_string(), agent.seed.behaviour);
    state.start_flag = false;
    let interval = agent.seed.behaviour.report_interval;
    let (mut heartbeat, first_beat) = (None, Instant::now() + part_of(interval));
    loop {
        let is_beating = heartbeat.is_some();
        let beat = async { Some(Heartbeat::next(heartbeat.as_mut()?).await) };
        let comparison = agent.next_recent.min(agent.next_whole);
        tokio::select! {
            Some(event) = events.next() => match event {
                Event::Message(notification) => agent.notify(notification),
                Event::Interrupted(_) => agent.is_subscribed = false,
                Event::Established => {
                    agent.is_subscribed = true;
                    agent.catch_up();
                }
            },
            Some(answer) = agent.calls.join_next() => agent.take(answer.expect("a call")),
            Some(event) = beat => if event == HeartbeatEvent::Revived {
                agent.is_revived = true;
                agent.catch_up();
            },
            () = sleep_until(comparison.into()) => agent.compare(),
            () = sleep_until(first_beat.into()), if !is_beating => {
                let versions = Some(agent.seed.versions.clone());
                heartbeat = Some(Heartbeat::start(&transport, state.clone(), interval, versions));
            }
        }
        agent.start_pulls();
        agent.publish();
    }
}

impl Agent {
    fn new(seed: Seed, name: &str, transport: &Transport, board: Arc<Board>) -> Self {
        let mut cache = ResourceCache::new(name);
        seed.ports.iter().for_each(|&port| cache.watch_port(port));
        while !cache.is_settled() {
            for request in cache.next_pulls() {
                cache.apply_pull(request, Ok(seed.resources.to_vec()));
            }
        }
        assert!(seed.ports.iter().all(|&port| cache.segment(port).is_some()), "an unbound port");
        let whole_interval = seed.behaviour.comparison_interval;
        Self {
            transport: transport.clone(),
            plugin: PluginClient::new(transport, name, format!("ovs-agent-{name}")),
            seed,
            board,
            cache,
            calls: JoinSet::new(),
            is_subscribed: true,
            awaits_turn: false,
            is_revived: false,
            awaits_dump: false,
            next_recent: Instant::now() + part_of(period(RECENT_INTERVAL)),
            next_whole: Instant::now() + part_of(period(whole_interval)),
        }
    }

    /// That of an agent with the `openvswitch` firewall, trunks, and no extension.
    fn interest(&self, name: &str) -> Interest {
        let types = self.cache.resource_types().into_iter().chain([ResourceType::SubPort]);
        let interest = Interest::new(name).tunnels().resources(self.seed.versions.clone(), types);
        if self.seed.behaviour.has_tunnels { interest.l2population() } else { interest }
    }

    fn endpoint(&self) -> IpAddr {
        Ipv4Addr::from_bits(FIRST_ENDPOINT.to_bits() + self.seed.number as u32).into()
    }

    fn notify(&mut self, notification: Notification) {
        self.board.count_delivery();
        match notification {
            Notification::Pushes(pushes) => {
                for push in pushes {
                    if let Push::Updated(Resource::Port(port)) = &push {
                        self.board.note_change(&port.device_id);
                    }
                    self.cache.apply_push(push);
                }
                self.cache.take_changes();
            }
            Notification::FdbAdd(entries) if entries.direct => self.awaits_dump = false,
            _ => {}
        }
    }

    fn take(&mut self, answer: Answer) {
        match answer {
            Answer::Turn => {
                if std::mem::take(&mut self.awaits_turn) && self.is_subscribed {
                    self.resync();
                }
            }
            Answer::Pull(request, result) => self.cache.apply_pull(request, result),
            Answer::Compare(comparison, Ok(summary)) => {
                self.cache.apply_comparison(&comparison, &summary);
            }
            Answer::Compare(_, Err(error)) => warn!("cannot compare: {error}"),
            Answer::Other => {}
        }
    }

    fn catch_up(&mut self) {
        if !self.seed.behaviour.takes_turns {
            self.resync();
        } else if !std::mem::replace(&mut self.awaits_turn, true) {
            self.next_whole = Instant::now() + period(self.seed.behaviour.comparison_interval);
            let plugin = self.plugin.clone();
            self.calls.spawn(async move {
                plugin.wait_for_turn().await;
                Answer::Turn
            });
        }
    }

    /// Pulls everything, and asks for the network's forwarding entries by reporting one port up.
    fn resync(&mut self) {
        self.postpone_comparisons();
        self.cache.invalidate();
        if std::mem::take(&mut self.is_revived) {
            self.register_again();
        }
        if self.seed.behaviour.has_tunnels && !std::mem::replace(&mut self.awaits_dump, true) {
            let port = self.seed.ports[0];
            self.insist(move |plugin| async move {
                let reply = plugin.update_device_list(&[port], &[], true).await?;
                Ok(reply.failed_up.is_empty())
            });
        }
    }

    fn register_again(&mut self) {
        if self.seed.behaviour.has_tunnels {
            let endpoint = self.endpoint();
            self.insist(move |plugin| async move {
                plugin.tunnel_sync(endpoint, TunnelType::Vxlan).await.map(|_| true)
            });
        }
    }

    /// Repeats a call until it says that it had its effect.
    fn insist<F>(&mut self, call: impl Fn(PluginClient) -> F + Send + 'static)
    where
        F: Future<Output = Result<bool, Error>> + Send,
    {
        let (plugin, board) = (self.plugin.clone(), self.board.clone());
        self.calls.spawn(async move {
            loop {
                let calling = call(plugin.clone());
                match board.timed(calling).await {
                    Ok(true) => return Answer::Other,
                    Ok(false) => warn!("the server could not carry out a call"),
                    Err(error) => warn!("a call failed: {error}"),
                }
                sleep(period(RETRY)).await;
            }
        });
    }

    fn start_pulls(&mut self) {
        if self.cache.is_settled() || !self.is_connected() {
            return;
        }
        for request in self.cache.next_pulls() {
            let (plugin, board) = (self.plugin.clone(), self.board.clone());
            self.calls.spawn(async move {
                let result = board.timed(plugin.pull(&request)).await;
                Answer::Pull(request, result)
            });
        }
    }

    fn postpone_comparisons(&mut self) {
        self.next_recent = Instant::now() + period(RECENT_INTERVAL);
        self.next_whole = Instant::now() + period(self.seed.behaviour.comparison_interval);
    }

    fn compare(&mut self) {
        let now = Instant::now();
        let depth = if self.next_whole <= now { Depth::Whole } else { Depth::Recent };
        self.next_recent = now + period(RECENT_INTERVAL);
        if depth == Depth::Whole {
            self.next_whole = now + period(self.seed.behaviour.comparison_interval);
        }
        if !self.is_connected() {
            return;
        }
        if depth == Depth::Whole && self.seed.behaviour.has_tunnels {
            let (networks, age) = ([self.seed.network], self.seed.behaviour.comparison_interval);
            self.insist(move |plugin| async move {
                plugin.changed_ports(&networks, age).await.map(|_| true)
            });
        }
        let (plugin, comparison) = (self.plugin.clone(), self.cache.comparison(depth));
        self.calls.spawn(async move {
            let result = plugin.compare(&comparison).await;
            Answer::Compare(comparison, result)
        });
    }

    fn is_connected(&self) -> bool {
        self.transport.state() == ConnectionState::Connected
    }

    fn publish(&self) {
        let is_in_step =
            self.is_subscribed && !self.awaits_turn && !self.awaits_dump && self.cache.is_settled();
        let mtu = self.cache.network(self.seed.network).found().and_then(|network| network.mtu);
        self.board.note_host(self.seed.number, self.is_subscribed, mtu.filter(|_| is_in_step));
    }
}

/// Shortened at random by up to a third, as the agent's periods are.
fn period(longest: Duration) -> Duration {
    longest.mul_f64(1.0 - fastrand::f64() / 3.0)
}

/// What is left of a period, on a host that has long been running.
fn part_of(period: Duration) -> Duration {
    period.mul_f64(fastrand::f64())
}
