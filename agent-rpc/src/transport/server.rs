//! Serving an endpoint: the queues of its sources, and the requests that arrive there.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::{mpsc, watch};
use tracing::{debug, warn};

use super::bindings::{self, LastSeen};
use super::declare::{Declarer, short};
use super::inbox::Inbox;
use super::link::Link;
use super::subscription::{Outlet, Reader, within_declare_timeout};
use super::topology::{Exchange, Queue, QueueKind, Route};
use super::{Endpoint, Event, Request, Shared, Source, Subscription, Transport, envelope, lock};
use crate::error::excerpt;
use crate::throttle::LogThrottle;
use crate::{Error, Settings};

/// After a lost connection a sender repeats its last message, and the broker repeats the
/// unacknowledged messages, which are at most half of the largest prefetch.
const REMEMBERED_IDS: usize = 128;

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

    /// A source that joins the list is subscribed to at once. A source that leaves the list stays
    /// subscribed until the next gap, because unsubscribing would cause a gap.
    pub(crate) fn subscribe_as<T: Incoming>(
        &self,
        sources: watch::Receiver<Vec<Source>>,
        endpoint: Endpoint,
    ) -> Subscription<T> {
        self.spawn_subscription(RequestReader {
            shared: self.shared.clone(),
            sources,
            endpoint,
            ordinals: HashMap::new(),
            random_queues: Vec::new(),
            contested: Vec::new(),
            recent_ids: VecDeque::new(),
            message: PhantomData,
        })
    }
}

struct RequestReader<T> {
    shared: Arc<Shared>,
    sources: watch::Receiver<Vec<Source>>,
    endpoint: Endpoint,
    /// For each fanout, which of the transport's subscriptions to that fanout this is.
    ordinals: HashMap<String, u32>,
    random_queues: Vec<String>,
    /// Our own queues that had another consumer when they were declared.
    contested: Vec<String>,
    recent_ids: VecDeque<String>,
    message: PhantomData<fn() -> T>,
}

impl<T: Incoming> Reader for RequestReader<T> {
    type Message = T;

    async fn read(
        &mut self,
        settings: &Settings,
        link: &Link,
        outlet: &mut Outlet<T>,
    ) -> Result<(), Error> {
        let current = self.sources.borrow().clone();
        let (mut inbox, routes) = within_declare_timeout(self.open(link, &current)).await?;
        let renewal = outlet.renewal();
        let (renewed, last_seen) = (renewal.notified(), LastSeen::new(&routes));
        outlet.emit(Event::Established).await;

        let contested = std::mem::take(&mut self.contested);
        let others_gone = wait_for_other_consumers(link, contested, outlet.sender());
        let mut sources = self.sources.clone();
        let extended = async {
            let is_extended = |now: &Vec<Source>| now.iter().any(|new| !current.contains(new));
            sources.wait_for(is_extended).await.is_ok()
        };
        tokio::select! {
            Err(error) = self.forward(&mut inbox, &last_seen, outlet) => Err(error),
            Err(error) = bindings::keep(link, settings, &routes, &last_seen) => Err(error),
            Err(error) = others_gone => Err(error),
            true = extended => Ok(()),
            () = renewed => Ok(()),
        }
    }

    fn random_queues(&self) -> Vec<String> {
        self.random_queues.clone()
    }
}

impl<T: Incoming> RequestReader<T> {
    async fn open(
        &mut self,
        link: &Link,
        sources: &[Source],
    ) -> Result<(Inbox, Vec<Route>), Error> {
        let shared = self.shared.clone();
        self.contested.clear();
        let outdated = self.random_queues.clone();
        // The broker can refuse only a queue that other processes also declare. Named queues go
        // first, so that a lasting refusal does not make and delete every fanout queue each time.
        let (fanouts, named): (Vec<_>, Vec<_>) =
            sources.iter().partition(|source| matches!(source, Source::Fanout(_)));
        let routes = async {
            let mut routes = self.declare(link, &named).await?;
            routes.extend(self.declare(link, &fanouts).await?);
            Ok::<_, Error>(routes)
        };
        let routes = routes.await;
        // The old queues are deleted last, because the broker deletes a fanout exchange with its
        // last queue, and then closes the channels of the exchange's publishers.
        shared.delete_queues(&link.connection, outdated).await;
        self.random_queues.retain(|name| lock(&shared.random_queues).contains(name));
        let routes = routes?;
        Ok((Inbox::open(&link.connection, &shared.settings.rabbit, &routes).await?, routes))
    }

    /// Declares the sources' queues concurrently, since each may wait on a silent node.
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
        let exchange = Exchange::topic(settings, self.endpoint.exchange.as_deref());
        let by_name = |queue: Queue| (exchange, queue.name.clone(), queue);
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

    async fn forward(
        &mut self,
        inbox: &mut Inbox,
        last_seen: &LastSeen,
        outlet: &mut Outlet<T>,
    ) -> Result<Infallible, Error> {
        loop {
            let (source, body) = inbox.next().await?;
            last_seen.note(&source);
            match self.accept(source, body, &mut outlet.throttle).await {
                Ok(Some(message)) => outlet.emit(Event::Message(message)).await,
                Ok(None) => {}
                Err(error) => outlet.report_dropped(error).await,
            }
        }
    }

    async fn accept(
        &mut self,
        source: Arc<Source>,
        body: Vec<u8>,
        throttle: &mut LogThrottle,
    ) -> Result<Option<T>, Error> {
        envelope::check_size(&body, self.shared.settings.max_request_size)?;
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
        if !request.is_call() && throttle.admits(&refusal) {
            warn!("ignored a cast: {}", excerpt(&refusal.message));
        }
        if let Err(error) = request.fail(&refusal).await {
            debug!("cannot refuse a call: {error}");
        }
        Ok(None)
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

/// Another consumer of our own queue takes a share of the messages, so a gap ends when that consumer
/// leaves. The consumer may be a worker of the agent being replaced, or our own last connection.
async fn wait_for_other_consumers<T>(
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
