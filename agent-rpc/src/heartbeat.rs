//! Reporting an agent's state for as long as it runs.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use crate::resources::ResourceVersions;
use crate::retry::{LogThrottle, pause_after};
use crate::{AgentState, AgentStatus, StateClient, Transport};

/// A busy server needs this long, however short the interval.
const SHORTEST_DEADLINE: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// News from a [`Heartbeat`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeartbeatEvent {
    /// The first report was accepted. Only now are ports bound, or networks scheduled, here.
    Registered,
    /// Since then the server had given the agent up for dead, or its record had been deleted.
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
    task: AbortHandle,
}

#[derive(Debug)]
struct Input {
    state: AgentState,
    paused: bool,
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
        let (input, inputs) = watch::channel(Input { state, paused: false });
        let (counter, events) = watch::channel(0);
        let (failures, failure) = watch::channel(None);
        let task = tokio::spawn(beat(client, interval, versions, inputs, counter, failures));
        Self { input, events, seen: 0, failure, task: task.abort_handle() }
    }

    /// Replaces the `configurations` of the next reports.
    pub fn set_configurations(&self, configurations: Value) {
        self.input.send_modify(|input| input.state.configurations = configurations);
    }

    /// Holds reports back, so that the server comes to treat the agent as dead. On resuming, a
    /// report that is due goes out at once.
    pub fn set_paused(&self, paused: bool) {
        self.input.send_modify(|input| input.paused = paused);
    }

    /// Whether a report has been accepted yet.
    pub fn is_registered(&self) -> bool {
        *self.events.borrow() > 0
    }

    /// Why the last report failed, unless it was accepted or there has been none.
    pub fn failure(&self) -> Option<String> {
        self.failure.borrow().clone()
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

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.task.abort();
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
    loop {
        let unpaused = inputs.wait_for(|input| !input.paused).await;
        let Ok(mut state) = unpaused.map(|input| input.state.clone()) else { return };
        let registered = *events.borrow() > 0;
        state.start_flag &= !registered;
        state.resource_versions.extend(versions.iter().flat_map(ResourceVersions::known));

        let sent = Instant::now();
        let fault = match client.report(&state).await {
            Ok(Some(status)) => {
                failure.send_replace(None);
                if !registered {
                    info!("registered with the server as {} on {}", state.agent_type, state.host);
                } else if status != AgentStatus::Alive {
                    warn!("the server had given this agent up");
                } else if failures > 0 {
                    info!("the server takes state reports again");
                }
                if !registered || status != AgentStatus::Alive {
                    events.send_modify(|count| *count += 1);
                }
                if interval.is_zero() {
                    return;
                }
                (failures, throttle) = (0, LogThrottle::default());
                sleep_until(sent + interval).await;
                continue;
            }
            Ok(None) => {
                "the server ignored it as older than its own start; check the clocks".into()
            }
            Err(crate::Error::Closed) => return,
            Err(error) => error.to_string(),
        };
        if throttle.admits(&fault) {
            warn!("state report failed, will keep trying: {fault}");
        }
        failure.send_replace(Some(fault));
        failures = failures.saturating_add(1);
        sleep(pause_after(failures, LONGEST_RETRY)).await;
    }
}
