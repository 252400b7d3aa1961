//! Listening to topics, and telling the listener whenever it may have missed something.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, error, warn};

use super::bindings::{self, Proofs};
use super::declare::{Declarer, short};
use super::inbox::Inbox;
use super::link::Link;
use super::topology::{Exchange, Queue, QueueKind, Route};
use super::{Endpoint, Request, Shared, Source, Transport, envelope, lock};
use crate::Error;
use crate::error::excerpt;
use crate::retry::{LogThrottle, pause_after};

/// Events that wait for the subscriber. Beyond these, messages wait on the broker.
const BACKLOG: usize = 64;
/// After a lost connection a sender repeats its last message, and the broker repeats those
/// that we had not yet acknowledged, which are at most half of the largest prefetch.
const REMEMBERED_IDS: usize = 128;
/// The broker takes a little over a minute to refuse a queue whose node is down.
const DECLARE_TIMEOUT: Duration = Duration::from_secs(90);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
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

/// A stream of messages that survives reconnects. Dropping it unsubscribes.
#[derive(Debug)]
pub struct Subscription<T> {
    events: mpsc::Receiver<Event<T>>,
    renewal: Arc<Notify>,
    renewed: Option<Instant>,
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

/// Turns a request into what the subscriber receives.
pub(crate) trait Incoming: Sized + Send + 'static {
    fn accept(request: Request) -> impl Future<Output = Result<Self, Error>> + Send;
}

impl Incoming for Request {
    async fn accept(request: Request) -> Result<Self, Error> {
        Ok(request)
    }
}

impl Transport {
    /// Serves an endpoint's methods from some sources, in the order that requests arrive.
    pub fn subscribe(
        &self,
        sources: impl IntoIterator<Item = Source>,
        endpoint: Endpoint,
    ) -> Subscription<Request> {
        self.subscribe_as(watch::channel(sources.into_iter().collect()).1, endpoint)
    }

    /// A source that joins the list is subscribed to at once. One that leaves it is dropped
    /// only at the next gap, so as not to cause one.
    pub(crate) fn subscribe_as<T: Incoming>(
        &self,
        sources: watch::Receiver<Vec<Source>>,
        endpoint: Endpoint,
    ) -> Subscription<T> {
        let (sender, events) = mpsc::channel(BACKLOG);
        let renewal = Arc::new(Notify::new());
        let listener = Listener {
            renewal: renewal.clone(),
            shared: self.shared.clone(),
            sources,
            endpoint,
            events: sender,
            ordinals: HashMap::new(),
            random_queues: Vec::new(),
            contested: Vec::new(),
            recent_ids: VecDeque::new(),
            throttle: LogThrottle::default(),
            _running: self.shared.subscriptions.subscribe(),
        };
        tokio::spawn(listener.run());
        Subscription { events, renewal, renewed: None, _keeps_connected: self.clone() }
    }
}

/// The task behind a subscription.
struct Listener<T> {
    shared: Arc<Shared>,
    sources: watch::Receiver<Vec<Source>>,
    renewal: Arc<Notify>,
    endpoint: Endpoint,
    events: mpsc::Sender<Event<T>>,
    /// For each fanout, which of the transport's subscriptions to it this is.
    ordinals: HashMap<String, u32>,
    random_queues: Vec<String>,
    /// Our own queues that had another consumer when they were declared.
    contested: Vec<String>,
    recent_ids: VecDeque<String>,
    throttle: LogThrottle,
    _running: watch::Receiver<()>,
}

impl<T: Incoming> Listener<T> {
    async fn run(mut self) {
        let (shared, events) = (self.shared.clone(), self.events.clone());
        tokio::select! {
            () = shared.closing.cancelled() => return,
            () = self.stay_subscribed() => return,
            () = events.closed() => {}
        }
        let link = lock(&shared.link).clone();
        if let Some(link) = link {
            let deleting = shared.delete_queues(&link.connection, self.random_queues);
            shared.closing.run_until_cancelled(timeout(DECLARE_TIMEOUT, deleting)).await;
        }
    }

    async fn stay_subscribed(&mut self) {
        let mut failures = 0;
        while let Ok(link) = self.shared.link().await {
            let since = Instant::now();
            let Err(error) = link.while_up(self.listen(&link)).await else { continue };
            // The supervisor reports a lost connection, and paces the way back.
            let own_fault = link.is_up();
            if own_fault && self.throttle.admits(&error) {
                error!("not receiving messages, will keep trying: {error}");
            }
            self.emit(Event::Interrupted(error.clone())).await;
            if own_fault {
                failures = if since.elapsed() > LONGEST_PAUSE { 1 } else { failures + 1 };
                // A stream can be read only where it has a replica, and a node that has just
                // started or lost a peer has none for a moment.
                if failures % ATTEMPTS_PER_NODE == 0
                    && error.to_string().contains("running replica")
                {
                    link.fail(error);
                }
                sleep(pause_after(failures, LONGEST_PAUSE)).await;
            }
        }
    }

    /// Subscribes and passes messages on, until that fails or it is time to subscribe again.
    async fn listen(&mut self, link: &Link) -> Result<(), Error> {
        let current = self.sources.borrow().clone();
        let inbox = timeout(DECLARE_TIMEOUT, self.open(link, &current)).await;
        let (mut inbox, routes) =
            inbox.map_err(|_| Error::broker("it does not declare our queues"))??;
        let (shared, renewal) = (self.shared.clone(), self.renewal.clone());
        let (renewed, proofs) = (renewal.notified(), Proofs::new(&routes));
        self.emit(Event::Established).await;

        let rivals = outlast_rivals(link, std::mem::take(&mut self.contested), self.events.clone());
        let mut sources = self.sources.clone();
        let extended = async {
            let is_extended = |now: &Vec<Source>| now.iter().any(|new| !current.contains(new));
            sources.wait_for(is_extended).await.is_ok()
        };
        tokio::select! {
            Err(error) = self.forward(&mut inbox, &proofs) => Err(error),
            Err(error) = bindings::keep(link, &shared.settings, &routes, &proofs) => Err(error),
            Err(error) = rivals => Err(error),
            true = extended => Ok(()),
            () = renewed => Ok(()),
        }
    }

    async fn open(
        &mut self,
        link: &Link,
        sources: &[Source],
    ) -> Result<(Inbox, Vec<Route>), Error> {
        let shared = self.shared.clone();
        self.contested.clear();
        let outdated = self.random_queues.clone();
        // Queues that others declare too are the ones that can be refused. With those first, a
        // lasting refusal does not make and delete every fanout queue at each attempt.
        let (fanouts, named): (Vec<_>, Vec<_>) =
            sources.iter().partition(|source| matches!(source, Source::Fanout(_)));
        let routes = async {
            let mut routes = self.declare(link, &named).await?;
            routes.extend(self.declare(link, &fanouts).await?);
            Ok::<_, Error>(routes)
        };
        let routes = routes.await;
        // Only now, since a fanout exchange goes with its last queue, to its publishers' cost.
        shared.delete_queues(&link.connection, outdated).await;
        self.random_queues.retain(|name| lock(&shared.random_queues).contains(name));
        let routes = routes?;
        Ok((Inbox::open(&link.connection, &shared.settings.rabbit, &routes).await?, routes))
    }

    /// Declares them all at once, since each may wait on a silent node.
    async fn declare(&mut self, link: &Link, sources: &[&Source]) -> Result<Vec<Route>, Error> {
        let mut routes: Vec<_> = sources.iter().map(|source| self.route(source)).collect();
        let declaring = routes.iter_mut().map(|route| prepare(link, route));
        let consumers: Vec<_> = join_all(declaring).await.into_iter().collect::<Result<_, _>>()?;
        for (Route { queue, .. }, consumers) in routes.iter().zip(consumers) {
            if consumers > 0 && queue.is_inherited() {
                self.contested.push(queue.name.clone());
            }
        }
        Ok(routes)
    }

    fn route(&mut self, source: &Source) -> Route {
        let settings = &self.shared.settings;
        let options = &settings.rabbit;
        let by_name = |queue: Queue| (Exchange::control(settings), queue.name.clone(), queue);
        let (exchange, key, queue) = match source {
            Source::Shared(topic) => by_name(Queue::shared(options, topic)),
            Source::Host { topic, host } => by_name(Queue::host(options, topic, host)),
            Source::Fanout(topic) => {
                let ordinal = self.ordinals.entry(topic.clone());
                let nth = *ordinal.or_insert_with(|| self.shared.next_ordinal(topic));
                (
                    Exchange::fanout(options, topic),
                    topic.clone(),
                    Queue::fanout(options, topic, nth),
                )
            }
        };
        if queue.kind == QueueKind::Random {
            self.random_queues.push(queue.name.clone());
            lock(&self.shared.random_queues).insert(queue.name.clone());
        }
        Route { source: source.clone(), exchange, key, queue }
    }

    async fn forward(&mut self, inbox: &mut Inbox, proofs: &Proofs) -> Result<Infallible, Error> {
        loop {
            let (source, body) = inbox.next().await?;
            proofs.note(&source);
            match self.accept(source, body).await {
                Ok(Some(message)) => self.emit(Event::Message(message)).await,
                Ok(None) => {}
                Err(error) => {
                    if self.throttle.admits(&error) {
                        warn!("dropped a message: {error}");
                    }
                    self.emit(Event::Interrupted(error)).await;
                    self.emit(Event::Established).await;
                }
            }
        }
    }

    async fn accept(&mut self, source: Arc<Source>, body: Vec<u8>) -> Result<Option<T>, Error> {
        let limit = self.shared.settings.max_request_size;
        if body.len() > limit {
            return Err(Error::TooLarge { size: body.len(), limit });
        }
        let envelope::RequestMessage { method, version, namespace, unique_id, reply_to, args } =
            envelope::decode_request(body)?;
        if let Some(id) = unique_id {
            if self.recent_ids.contains(&id) {
                return Ok(None);
            }
            self.recent_ids.truncate(REMEMBERED_IDS - 1);
            self.recent_ids.push_front(id);
        }
        let refusal = self.endpoint.refusal(namespace.as_deref(), version, &method);
        let request = Request { method, args, source, reply_to, shared: self.shared.clone() };
        let Some(refusal) = refusal else { return T::accept(request).await.map(Some) };
        if !request.is_call() && self.throttle.admits(&refusal) {
            warn!("ignored a cast: {}", excerpt(&refusal.message));
        }
        if let Err(error) = request.fail(&refusal).await {
            debug!("cannot refuse a call: {error}");
        }
        Ok(None)
    }

    async fn emit(&self, event: Event<T>) {
        // If the subscriber is gone, `run` is about to notice.
        let _ = self.events.send(event).await;
    }
}

/// Declares and binds a route's queue, and says how many consumers it has.
async fn prepare(
    link: &Link,
    Route { exchange, key, queue, .. }: &mut Route,
) -> Result<u32, Error> {
    let mut declarer = Declarer::new(&link.connection);
    let consumers = declarer.bound_queue(exchange, queue, key).await?;
    if queue.kind == QueueKind::Managed {
        // The subscriber is about to pull the present state. A backlog would replay the past.
        let (name, channel) = (short(&queue.name)?, declarer.channel().await?);
        channel.queue_purge(name, Default::default()).await.map_err(Error::broker)?;
    }
    Ok(consumers)
}

/// Another consumer of our own queue takes a share of its messages, so its leaving ends a gap. It
/// may be a worker of the agent that this one replaces, or our own last connection.
async fn outlast_rivals<T>(
    link: &Link,
    queues: Vec<String>,
    events: mpsc::Sender<Event<T>>,
) -> Result<(), Error> {
    if queues.is_empty() {
        return Ok(());
    }
    warn!(
        "another process takes messages from {}; will catch up once it has gone",
        queues.join(", ")
    );
    let mut declarer = Declarer::new(&link.connection);
    for queue in &queues {
        declarer.until_alone(queue).await?;
    }
    let _ = events.send(Event::Established).await;
    Ok(())
}
