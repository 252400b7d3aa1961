//! Subscriptions: streams of messages that survive reconnects, and that report every gap.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{FutureExt, Stream};
use net_support::Backoff;
use tokio::sync::{Mutex, Notify, mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, warn};

use super::declare::Declarer;
use super::link::Link;
use super::{Shared, Transport, lock, quorum};
use crate::throttle::LogThrottle;
use crate::turn::wait_for_room;
use crate::{Error, Settings};

/// Events that wait for the subscriber. Beyond these, messages wait on the broker.
const BACKLOG: usize = 64;
/// The broker takes a little over a minute to refuse a queue whose node is down.
const DECLARE_TIMEOUT: Duration = Duration::from_secs(90);
/// A broker that changes a record within this time has room.
const PROMPT: Duration = Duration::from_millis(500);
/// Revocations go unheard meanwhile. Shortened at random by up to two thirds, this still spreads a
/// thousand hosts thinly enough for one core of a broker.
const LONGEST_TURN: Duration = Duration::from_secs(180);
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
/// A subscription that lasts this long starts its count of failures afresh.
const STABLE_AFTER: Duration = Duration::from_secs(10);
const ATTEMPTS_PER_NODE: u32 = 5;
const RENEW_AT_MOST_EVERY: Duration = Duration::from_secs(600);

/// What a [`Subscription`] yields.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event<T> {
    /// Nothing sent from now on will be missed, but anything sent before may have been. This
    /// comes first, and again after every gap: it is the time to ask the server for its state.
    Established,
    /// Messages are being missed, for a reason that has been logged. The subscription mends
    /// itself, and then yields `Established`.
    Interrupted(Error),
    /// A message.
    Message(T),
}

/// A [`Stream`] of [`Event`]s that survives reconnects, and ends when the transport is closed.
/// Dropping it unsubscribes.
#[derive(Debug)]
pub struct Subscription<T> {
    events: mpsc::Receiver<Event<T>>,
    renewal: Arc<Notify>,
    renewed: Option<Instant>,
    is_urgent: watch::Sender<bool>,
    _keeps_connected: Transport,
}

impl<T> Subscription<T> {
    /// Waits for the next event, or `None` once the transport is closed. It is cancel safe.
    pub async fn next(&mut self) -> Option<Event<T>> {
        self.events.recv().await
    }

    /// The next event, if one is waiting.
    pub fn try_next(&mut self) -> Option<Event<T>> {
        self.events.try_recv().ok()
    }

    /// After a gap, a subscription waits until the broker has room for it. An urgent one does not.
    pub fn set_urgent(&self, is_urgent: bool) {
        self.is_urgent.send_replace(is_urgent);
    }

    /// Subscribes afresh, for a subscriber that has found messages missing. `Established` follows.
    ///
    /// It does so at most once in ten minutes. Messages also seem to be missing when the server is
    /// behind with them, and every subscriber pulling its state would then put it further behind.
    pub fn renew(&mut self) {
        if self.renewed.is_none_or(|last| last.elapsed() >= RENEW_AT_MOST_EVERY) {
            self.renewed = Some(Instant::now());
            self.renewal.notify_waiters();
        }
    }
}

impl<T> Stream for Subscription<T> {
    type Item = Event<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event<T>>> {
        self.events.poll_recv(cx)
    }
}

/// The part of a subscription that knows which queues to read, and how to decode their messages.
pub(super) trait Reader: Send + 'static {
    type Message: Send + 'static;

    /// Subscribes on one link, emits `Established`, and passes messages on. `Ok` asks to
    /// subscribe again without an interruption.
    fn read(
        &mut self,
        settings: &Settings,
        link: &Link,
        outlet: &mut Outlet<Self::Message>,
    ) -> impl Future<Output = Result<(), Error>> + Send;

    /// The queues to delete when the subscription is dropped.
    fn random_queues(&self) -> Vec<String> {
        Vec::new()
    }
}

/// The sending end of a [`Subscription`].
pub(super) struct Outlet<T> {
    events: mpsc::Sender<Event<T>>,
    renewal: Arc<Notify>,
    is_urgent: watch::Receiver<bool>,
    pub(super) throttle: LogThrottle,
}

impl<T> Outlet<T> {
    pub(super) async fn emit(&self, event: Event<T>) {
        // If the subscriber is gone, `run` is about to notice.
        let _ = self.events.send(event).await;
    }

    /// Reports a message that could not be used, as a gap.
    pub(super) async fn report_dropped(&mut self, error: Error) {
        if self.throttle.admits(&error) {
            warn!("dropped a message: {error}");
        }
        self.emit(Event::Interrupted(error)).await;
        self.emit(Event::Established).await;
    }

    pub(super) fn sender(&self) -> mpsc::Sender<Event<T>> {
        self.events.clone()
    }

    /// The signal of [`Subscription::renew`].
    pub(super) fn renewal(&self) -> Arc<Notify> {
        self.renewal.clone()
    }
}

impl Transport {
    pub(super) fn spawn_subscription<R: Reader>(&self, reader: R) -> Subscription<R::Message> {
        let (sender, events) = mpsc::channel(BACKLOG);
        let renewal = Arc::new(Notify::new());
        let (is_urgent, throttle) = (watch::Sender::new(false), LogThrottle::default());
        let outlet = Outlet {
            events: sender,
            renewal: renewal.clone(),
            is_urgent: is_urgent.subscribe(),
            throttle,
        };
        let (shared, running) = (self.shared.clone(), self.shared.subscriptions.subscribe());
        tokio::spawn(async move {
            run(&shared, reader, outlet).await;
            drop(running);
        });
        Subscription { events, renewal, renewed: None, is_urgent, _keeps_connected: self.clone() }
    }
}

/// The task behind a subscription.
async fn run<R: Reader>(shared: &Shared, mut reader: R, mut outlet: Outlet<R::Message>) {
    let events = outlet.sender();
    tokio::select! {
        () = shared.closing.cancelled() => return,
        () = stay_subscribed(shared, &mut reader, &mut outlet) => return,
        () = events.closed() => {}
    }
    let link = lock(&shared.link).clone();
    if let Some(link) = link {
        let deleting = shared.delete_queues(&link.connection, reader.random_queues());
        shared.closing.run_until_cancelled(timeout(DECLARE_TIMEOUT, deleting)).await;
    }
}

async fn stay_subscribed<R: Reader>(
    shared: &Shared,
    reader: &mut R,
    outlet: &mut Outlet<R::Message>,
) {
    let (mut failures, mut was_interrupted) = (0, false);
    while let Ok(link) = shared.link().await {
        if std::mem::take(&mut was_interrupted) {
            tokio::select! {
                biased;
                _ = outlet.is_urgent.wait_for(|&is_urgent| is_urgent) => {}
                _ = link.while_up(wait_for_turn(&link).map(Ok)) => {}
                () = sleep(LONGEST_TURN.mul_f64(1.0 - fastrand::f64() / 1.5)) => {}
            }
            link.set_crowded(false);
        }
        let since = Instant::now();
        let reading = reader.read(&shared.settings, &link, outlet);
        let Err(error) = link.while_up(reading).await else { continue };
        was_interrupted = true;
        // The supervisor reports a lost connection, and paces the reconnection.
        let own_fault = link.is_up();
        if own_fault && outlet.throttle.admits(&error) {
            error!("not receiving messages, will keep trying: {error}");
        }
        outlet.emit(Event::Interrupted(error.clone())).await;
        if own_fault {
            failures = if since.elapsed() > STABLE_AFTER { 1 } else { failures + 1 };
            // A stream can be read only on a node that has a replica, and a node that has just
            // started or lost a peer has none for a moment.
            if failures % ATTEMPTS_PER_NODE == 0 && error.to_string().contains("running replica") {
                link.fail(error);
            }
            sleep(RETRY.delay(failures)).await;
        }
    }
}

/// Waits until the broker has room for more declarations. Every host may be making its own.
async fn wait_for_turn(link: &Link) {
    let declarer = Mutex::new(Declarer::new(&link.connection));
    let delay = async || {
        let (asked, mut declarer) = (Instant::now(), declarer.lock().await);
        let answer = timeout(DECLARE_TIMEOUT, quorum::change_records(&mut declarer, link)).await;
        link.set_crowded(matches!(answer, Ok(Ok(()))) && asked.elapsed() > PROMPT);
        // The subscription will meet any fault itself.
        answer.map(|_| asked.elapsed()).map_err(|_| Error::Closed)
    };
    // One slow answer may be a cluster's election, after which there is no cause to wait.
    if delay().await.is_ok_and(|delay| delay > PROMPT) {
        wait_for_room("broker", PROMPT, &delay).await;
    }
}

/// Bounds the time that a reader takes to declare its queues and start its consumers.
pub(super) async fn within_declare_timeout<T>(
    opening: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let opened = timeout(DECLARE_TIMEOUT, opening).await;
    opened.map_err(|_| Error::broker("it does not declare our queues"))?
}
