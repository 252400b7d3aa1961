//! Reporting an agent's state for as long as it runs.

use std::time::Duration;

use net_support::Backoff;
use serde_json::{Map, Value};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use crate::resources::ResourceVersions;
use crate::throttle::LogThrottle;
use crate::{AgentState, AgentStatus, StateClient, Transport};

/// A busy server needs this long, however short the interval.
const SHORTEST_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(5));
/// Most obstacles, such as a reconnect, end within this time.
const OBSTACLE_GRACE: Duration = Duration::from_secs(30);

/// News from a [`Heartbeat`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeartbeatEvent {
    /// The first report was accepted. Only now are ports bound, or networks scheduled, here.
    Registered,
    /// The server had marked the agent as dead, or the agent's record had been deleted. This also
    /// comes when a reply that may have said `revived` was lost.
    /// The agent should resynchronize.
    Revived,
}

/// Sends state reports in the background until it is dropped.
///
/// The start flag is sent until a report is accepted. A report that fails or is ignored is
/// repeated within 5 s.
#[derive(Debug)]
pub struct Heartbeat {
    input: watch::Sender<Input>,
    /// How many events there have been: the registration, and each revival.
    events: watch::Receiver<u64>,
    seen: u64,
    failure: watch::Receiver<Option<String>>,
    /// Dropping it ends the reports.
    _task: JoinSet<()>,
}

#[derive(Debug)]
struct Input {
    state: AgentState,
    /// What is added to the state's `configurations`, and reported as soon as it changes.
    alarms: Map<String, Value>,
    paused: bool,
    /// What keeps the agent from its work, and when the first of the present obstacles began.
    obstacle: Option<(String, Instant)>,
}

impl Input {
    fn lasting_obstacle(&self) -> Option<&str> {
        let (cause, since) = self.obstacle.as_ref()?;
        (since.elapsed() >= OBSTACLE_GRACE).then_some(cause)
    }
}

impl Heartbeat {
    /// Reports now and then every `interval`; if that is zero, only until one is accepted.
    /// Each report names those of `versions` that are known by then.
    pub fn start(
        transport: &Transport,
        state: AgentState,
        interval: Duration,
        versions: Option<ResourceVersions>,
    ) -> Self {
        let client = StateClient::new(transport, interval.max(SHORTEST_DEADLINE));
        let (input, inputs) =
            watch::channel(Input { state, alarms: Map::new(), paused: false, obstacle: None });
        let (counter, events) = watch::channel(0);
        let (failures, failure) = watch::channel(None);
        let task = beat(client, interval, versions, inputs, counter, failures);
        Self { input, events, seen: 0, failure, _task: JoinSet::from_iter([task]) }
    }

    /// Replaces the `configurations` of the next reports.
    pub fn set_configurations(&self, configurations: Value) {
        self.input.send_modify(|input| input.state.configurations = configurations);
    }

    /// Replaces the keys that are added to `configurations`. A change is reported at once, so the
    /// caller must limit how often it makes one.
    pub fn set_alarms(&self, alarms: Map<String, Value>) {
        self.input.send_if_modified(|input| {
            let is_new = input.alarms != alarms;
            input.alarms = alarms;
            is_new
        });
    }

    /// Holds reports back, so that the server comes to treat the agent as dead. On resuming, a
    /// report that is due goes out at once.
    pub fn set_paused(&self, paused: bool) {
        self.input.send_modify(|input| input.paused = paused);
    }

    /// Says what keeps the agent from its work, if anything does. Once there has been an obstacle
    /// for 30 s, reports are held back until there is none, so that the server sends no more work.
    pub fn set_obstacle(&self, cause: Option<String>) {
        self.input.send_if_modified(|input| {
            let since = input.obstacle.take().map(|(_, since)| since);
            input.obstacle = cause.map(|cause| (cause, since.unwrap_or_else(Instant::now)));
            since.is_some() && input.obstacle.is_none()
        });
    }

    /// Whether a report has been accepted yet.
    pub fn is_registered(&self) -> bool {
        *self.events.borrow() > 0
    }

    /// Why the last report failed, or which obstacle holds reports back.
    pub fn failure(&self) -> Option<String> {
        let held_back = |cause: &str| format!("heartbeats are held back, as {cause}");
        let failure = self.failure.borrow().clone();
        failure.or_else(|| self.input.borrow().lasting_obstacle().map(held_back))
    }

    /// Waits for the next event. Revivals that pile up are merged. It is cancel safe.
    pub async fn next(&mut self) -> HeartbeatEvent {
        let seen = self.seen;
        let count = self.events.wait_for(|&count| count > seen).await.map(|count| *count);
        let Ok(count) = count else { return std::future::pending().await };
        self.seen = if seen == 0 { 1 } else { count };
        if seen == 0 { HeartbeatEvent::Registered } else { HeartbeatEvent::Revived }
    }
}

async fn beat(
    client: StateClient,
    interval: Duration,
    versions: Option<ResourceVersions>,
    mut inputs: watch::Receiver<Input>,
    events: watch::Sender<u64>,
    failure: watch::Sender<Option<String>>,
) {
    let mut throttle = LogThrottle::default();
    let mut failures = 0u32;
    let (mut accepted, mut has_lost_reply) = (Instant::now(), false);
    loop {
        if let Some(cause) = inputs.borrow().lasting_obstacle() {
            warn!("heartbeats stop, so that the server sends no work here, as {cause}");
        }
        let is_free = |input: &Input| !input.paused && input.lasting_obstacle().is_none();
        let unpaused = inputs.wait_for(is_free).await;
        let input = unpaused.map(|input| (input.state.clone(), input.alarms.clone()));
        let Ok((mut state, alarms)) = input else { return };
        if let Some(configurations) = state.configurations.as_object_mut() {
            configurations.extend(alarms.clone());
        }
        let registered = *events.borrow() > 0;
        state.start_flag &= !registered;
        state.resource_versions.extend(versions.iter().flat_map(ResourceVersions::known));

        let sent = Instant::now();
        let fault = match client.report(&state).await {
            Ok(Some(status)) => {
                failure.send_replace(None);
                // The server says `revived` only once, and only after over two silent intervals.
                let may_have_revived = has_lost_reply && accepted.elapsed() > 2 * interval;
                (accepted, has_lost_reply) = (sent, false);
                if !registered {
                    info!("registered with the server as {} on {}", state.agent_type, state.host);
                } else if status != AgentStatus::Alive {
                    warn!("the server had given this agent up");
                } else if failures > 0 {
                    info!("the server takes state reports again");
                }
                if !registered || status != AgentStatus::Alive || may_have_revived {
                    events.send_modify(|count| *count += 1);
                }
                if interval.is_zero() {
                    return;
                }
                (failures, throttle) = (0, LogThrottle::default());
                let news = inputs.wait_for(|input| input.alarms != alarms);
                if matches!(timeout_at(sent + interval, news).await, Ok(Err(_))) {
                    return;
                }
                continue;
            }
            Ok(None) => {
                "the server ignored it as older than its own start; check the clocks".into()
            }
            Err(crate::Error::Closed) => return,
            Err(error) => {
                has_lost_reply |= matches!(error, crate::Error::Timeout { .. });
                error.to_string()
            }
        };
        if throttle.admits(&fault) {
            warn!("state report failed, will keep trying: {fault}");
        }
        failure.send_replace(Some(fault));
        failures = failures.saturating_add(1);
        sleep(RETRY.delay(failures)).await;
    }
}
