//! The agent's dealings with the Neutron server. Every call runs beside the main loop.

mod broker;
mod calls;
mod freshness;

use std::convert::Infallible;
use std::time::{Duration, Instant};

use agent_rpc::notify::Notification;
use ovs_lib::ovsdb::Replica;
use tracing::{info, warn};

pub(crate) use self::broker::Broker;
use self::freshness::Freshness;
use crate::config::Settings;
use crate::host::{Answer, Host, Missed, Request};
use crate::reconciler::now;
use crate::tools::metrics::Instruments;

/// A server that answers anything has answered a comparison by then, so it is not just one
/// tenant's object that cannot be pulled.
const PULL_TIMEOUT: Duration = Duration::from_secs(120);

/// How long a host with saved state may take to wire that, before it listens to the server all the same.
const HEAD_START: Duration = Duration::from_secs(5);

/// Neutron through the broker, or the tests' simulation of it.
pub(crate) trait Server {
    /// Waits for news. It is cancel safe.
    async fn next(&mut self) -> Option<News>;

    /// The news that is waiting.
    fn drain(&mut self) -> Vec<News>;

    fn start(&mut self, request: Request);

    /// Has [`News::Turn`] come once the server has room for a resync.
    fn ask_for_turn(&mut self);

    /// Whether the server has accepted a heartbeat.
    fn is_registered(&self) -> bool;

    fn renew_subscription(&mut self);

    /// Says whether a subscription that is down may wait for its turn at the broker.
    fn set_urgent(&self, is_urgent: bool);

    /// Whether a call would go out now. It can while the subscription waits for its turn.
    fn is_connected(&self) -> bool;

    /// Keeps the heartbeat true. It stops while the switch is down, so that no port is bound here.
    fn report_state(&mut self, is_switch_up: bool, replica: &Replica, host: &Host);

    /// Stops the heartbeats for as long as there is a cause.
    fn set_obstacle(&self, cause: Option<String>);
}

#[derive(Debug)]
pub(crate) enum News {
    /// No notification will be missed from now on, but earlier ones may have been.
    Subscribed,
    Interrupted(String),
    Notification(Notification),
    Answer(Answer),
    /// The server has room for a resync.
    Turn,
    /// The server has accepted a heartbeat, perhaps after giving this agent up for dead.
    Heartbeat {
        is_revival: bool,
    },
}

/// Carries the host's calls to a server, and the server's news to the host.
pub(crate) struct Session<S> {
    pub(crate) server: S,
    report_size: usize,
    /// Why there is none, if so.
    subscription: Result<(), String>,
    was_subscribed: bool,
    /// Whether a resync is due, and waits until the server has room for it.
    awaits_turn: bool,
    /// Whether the server has given the agent up since the last resync.
    is_revived: bool,
    has_answered: bool,
    started_at: Instant,
    pull_failure: Option<String>,
    /// Since when no pull or comparison has succeeded, if any has failed.
    failing_since: Option<Instant>,
    freshness: Freshness,
    instruments: Instruments,
}

impl<S: Server> Session<S> {
    pub(crate) fn new(server: S, settings: &Settings, instruments: Instruments) -> Self {
        Self {
            server,
            report_size: settings.report_size,
            subscription: Err("not connected yet".into()),
            was_subscribed: false,
            awaits_turn: false,
            is_revived: false,
            has_answered: false,
            started_at: now(),
            pull_failure: None,
            failing_since: None,
            freshness: Freshness::new(settings.comparison_interval, now()),
            instruments,
        }
    }

    /// Whether the server has given this process any answer.
    pub(crate) fn has_answered(&self) -> bool {
        self.has_answered
    }

    /// Whether the host has all that the server has said, and would hear of any change.
    pub(crate) fn is_current(&self, host: &Host) -> bool {
        let is_listening = self.subscription.is_ok() && self.failing_since.is_none();
        is_listening && !self.awaits_turn && host.is_synced() && !host.is_provisional()
    }

    /// Why the last pull failed, if it did.
    pub(crate) fn pull_failure(&self) -> Option<&str> {
        self.pull_failure.as_deref()
    }

    /// Stops the heartbeats while no port can be wired. `fault` is the host's own reason for that.
    pub(crate) fn report_obstacle(&self, host: &Host, fault: Option<&str>) {
        let deaf =
            self.subscription.as_ref().err().map(|cause| format!("it hears nothing: {cause}"));
        let is_lasting = self.failing_since.is_some_and(|since| now() - since > PULL_TIMEOUT);
        let pulls = self.pull_failure().filter(|_| is_lasting && !host.is_in_step());
        let pulls = pulls.map(|cause| format!("it can fetch nothing: {cause}"));
        self.server.set_obstacle(fault.map(|cause| format!("it {cause}")).or(deaf).or(pulls));
    }

    /// When a comparison is next due.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.freshness.due()
    }

    /// Until when news must wait, if it must. From the server's first answer to its last the switch
    /// is left as it is, so saved state that came second would be of no use.
    pub(crate) fn head_start(&self, host: &Host) -> Option<Instant> {
        let is_about_to_wire = host.is_provisional() && !host.is_synced() && host.can_sync();
        Some(self.started_at + HEAD_START).filter(|&end| is_about_to_wire && now() < end)
    }

    /// Waits for the end of any [head start](Self::head_start), and then for news. It is cancel safe.
    pub(crate) async fn next(&mut self, head_start: Option<Instant>) -> Option<News> {
        if let Some(end) = head_start {
            tokio::time::sleep_until(end.into()).await;
        }
        self.server.next().await
    }

    /// Waits for news and gives it to the host, with all else that is waiting. It is cancel safe.
    async fn listen(&mut self, host: &mut Host) {
        if let Some(news) = self.next(self.head_start(host)).await {
            self.take_in(news, host);
        }
        self.drain(host);
    }

    /// Keeps the host's calls going, for as long as it is awaited. It is cancel safe.
    pub(crate) async fn attend(&mut self, host: &mut Host) -> Infallible {
        loop {
            host.absorb(now());
            self.start_calls(host);
            self.listen(host).await;
        }
    }

    /// Gives the host the news that is waiting.
    pub(crate) fn drain(&mut self, host: &mut Host) {
        if self.head_start(host).is_none() {
            self.server.drain().into_iter().for_each(|news| self.take_in(news, host));
        }
    }

    /// Starts the calls that the host needs.
    pub(crate) fn start_calls(&mut self, host: &mut Host) {
        let is_needy = || !host.is_synced() || host.is_provisional() || host.has_new_port(now());
        let is_deaf = self.subscription.is_err();
        let is_urgent = is_deaf && is_needy();
        self.server.set_urgent(is_urgent);
        // A host that waits to subscribe finds revocations by comparing. One that needs more than
        // that subscribes at once, and pulls afterwards, when no answer can be outdated unheard.
        if is_urgent || is_deaf && !self.server.is_connected() {
            return self.freshness.skip(now());
        }
        self.review_findings(host);
        let mut requests: Vec<_> = host.start_pulls().collect();
        if let Some((depth, period)) = self.freshness.start(now()) {
            requests.extend(host.start_comparison(depth, period));
        }
        // The server announces a port at the endpoint that the agent's record has.
        if !is_deaf && self.server.is_registered() {
            requests.extend(host.start_calls(self.report_size, now()));
        }
        requests.into_iter().for_each(|request| self.server.start(request));
    }

    fn review_findings(&mut self, host: &mut Host) {
        if host.is_in_step() {
            self.freshness.settled();
        }
        // A gap that is known of explains whatever a comparison finds.
        let has_gap = self.awaits_turn || self.subscription.is_err();
        for missed in host.take_missed().into_iter().filter(|_| !has_gap) {
            self.instruments.missed.add("", 1);
            match missed {
                Missed::Push(subject) => {
                    warn!("a comparison found a missed change to {subject}");
                    self.server.renew_subscription();
                }
                Missed::Forwarding(port) => {
                    warn!("a comparison found a missed change to the way to port {port}")
                }
                Missed::Removal((network, mac)) => {
                    warn!("a comparison found a missed change to network {network}: {mac} has gone")
                }
            }
        }
    }

    pub(crate) fn take_in(&mut self, news: News, host: &mut Host) {
        match news {
            News::Subscribed => {
                let is_again =
                    std::mem::replace(&mut self.was_subscribed, true) && self.has_answered;
                self.instruments.reconnects.add("broker", is_again.into());
                self.subscription = Ok(());
                if is_again { self.catch_up(host) } else { self.resync(host) }
            }
            News::Turn => {
                // A subscription that has been lost since will ask for another turn.
                if std::mem::take(&mut self.awaits_turn) && self.subscription.is_ok() {
                    self.resync(host);
                }
            }
            News::Interrupted(cause) => {
                (self.subscription, self.was_subscribed) = (Err(cause), true)
            }
            News::Notification(notification) => host.notify(notification, now()),
            News::Answer(answer) => {
                self.note_outcome(&answer);
                host.answer(answer, now());
            }
            News::Heartbeat { is_revival } => {
                self.has_answered = true;
                if is_revival {
                    info!("the server had given this agent up for dead, so it resyncs");
                    self.is_revived = true;
                    self.catch_up(host);
                }
            }
        }
    }

    /// Resyncs after a gap. A whole cloud's hosts may have had the same one, so a host that can work
    /// from what it has waits for its turn. New ports' calls and comparisons go on meanwhile.
    fn catch_up(&mut self, host: &mut Host) {
        if !host.is_synced() || host.is_provisional() {
            self.resync(host);
        } else if !std::mem::replace(&mut self.awaits_turn, true) {
            self.freshness.postpone_whole(now());
            self.server.ask_for_turn();
        }
    }

    fn resync(&mut self, host: &mut Host) {
        self.freshness.resyncing(now());
        if std::mem::take(&mut self.is_revived) {
            host.register_again();
        }
        host.resync().into_iter().for_each(|request| self.server.start(request));
    }

    fn note_outcome(&mut self, answer: &Answer) {
        let has_failed = match answer {
            Answer::Pull(_, result) => {
                self.has_answered |= result.is_ok();
                self.pull_failure = result.as_ref().err().map(ToString::to_string);
                result.is_err()
            }
            Answer::Compare(comparison, result) => {
                self.freshness.finish(result.is_ok());
                if comparison.is_empty() {
                    return;
                }
                result.is_err()
            }
            _ => return,
        };
        self.failing_since = has_failed.then(|| self.failing_since.unwrap_or_else(now));
    }
}
