//! oslo.messaging's RabbitMQ driver: one supervised connection for calls, casts and serving.

mod bindings;
mod consume;
mod declare;
mod dial;
mod envelope;
#[cfg(all(feature = "neutron", any(fuzzing, feature = "internals")))]
pub mod fuzzing;
mod inbox;
mod link;
pub mod notifications;
mod publishers;
mod quorum;
mod request;
mod runtime;
mod server;
mod subscription;
mod supervisor;
mod target;
pub(crate) mod tls;
mod topology;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use lapin::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::declare::Declarer;
pub(crate) use self::envelope::Json;
use self::link::{Link, Outgoing};
pub use self::request::Request;
#[cfg(feature = "neutron")]
pub(crate) use self::server::Incoming;
pub use self::subscription::{Event, Subscription};
pub use self::target::{Endpoint, Source, Target};
use self::topology::Exchange;
use crate::{Error, RequestContext, Settings, SettingsError};

/// The state of a transport's connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionState {
    /// Trying each broker in turn.
    Connecting,
    /// Ready.
    Connected,
    /// The broker is short of memory or disk, and takes no messages for now.
    Blocked,
    /// Closed for good.
    Closed,
}

/// A connection to the broker that mends itself. Clones share it.
///
/// Whatever is sent while there is no connection waits for one, until its deadline. Nothing is
/// ever sent twice: whether to try again is the caller's decision.
#[derive(Clone)]
pub struct Transport {
    shared: Arc<Shared>,
    context: Option<Arc<RequestContext>>,
    _closes_when_unused: Arc<DropGuard>,
}

/// What the handles and the background tasks share.
struct Shared {
    settings: Settings,
    state: watch::Sender<ConnectionState>,
    link: Mutex<Option<Arc<Link>>>,
    /// Why there is no usable link.
    fault: Mutex<String>,
    /// Signalled each time that every broker has been tried in vain.
    round_failed: Notify,
    /// The deadlines of methods that have timed out.
    timeouts: Mutex<HashMap<String, Duration>>,
    /// The queues to delete on closing.
    random_queues: Mutex<BTreeSet<String>>,
    fanout_subscriptions: Mutex<HashMap<String, u32>>,
    /// Each subscription's task holds a receiver.
    subscriptions: watch::Sender<()>,
    closing: CancellationToken,
}

impl Transport {
    /// Checks the settings and starts to connect in the background.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn connect(settings: Settings) -> Result<Self, SettingsError> {
        let settings = settings.resolve()?;
        let rabbit = &settings.rabbit;
        if tls::connector(rabbit)?.is_some() && !rabbit.ssl_enforce_hostname_verification {
            tracing::warn!(
                "the broker's certificate may be for any name, as \
                 ssl_enforce_hostname_verification is off"
            );
        }
        let shared = Arc::new(Shared::new(settings));
        tokio::spawn(supervisor::run(shared.clone()));
        let guard = Arc::new(shared.closing.clone().drop_guard());
        Ok(Self { shared, context: None, _closes_when_unused: guard })
    }

    /// A handle on the same connection whose calls and casts carry this context. So do those of
    /// any client that is made from the handle.
    ///
    /// Without a context, each request is sent as a fresh [`RequestContext::admin`].
    #[must_use]
    pub fn with_context(&self, context: RequestContext) -> Self {
        Self { context: Some(Arc::new(context)), ..self.clone() }
    }

    fn context(&self) -> Cow<'_, RequestContext> {
        self.context.as_deref().map_or_else(|| Cow::Owned(RequestContext::admin()), Cow::Borrowed)
    }

    /// Waits for a connection, for a program that should stop if its URL or password is wrong.
    ///
    /// This fails with [`Error::Unavailable`] once every broker has been tried in vain, or after
    /// `rpc_response_timeout`. The transport goes on trying in either case.
    pub async fn connected(&self) -> Result<(), Error> {
        let shared = &self.shared;
        tokio::select! {
            biased;
            link = shared.link_within(shared.settings.rpc_response_timeout) => link.map(drop),
            () = shared.round_failed.notified() => Err(Error::Unavailable(lock(&shared.fault).clone())),
        }
    }

    /// Waits for a connection for as long as a call to `target` would. A call that follows then has
    /// its whole deadline for the server.
    #[cfg(feature = "neutron")]
    pub(crate) async fn ready_for(&self, target: &Target) -> Result<(), Error> {
        let allowed = target.timeout.unwrap_or(self.shared.settings.rpc_response_timeout);
        self.shared.link_within(allowed).await.map(drop)
    }

    /// The connection's state.
    pub fn state(&self) -> ConnectionState {
        *self.shared.state.borrow()
    }

    /// Waits until the state is not `from`, and returns it. A brief one may be missed, and none
    /// follows [`ConnectionState::Closed`]. It is cancel safe.
    pub async fn state_after(&self, from: ConnectionState) -> ConnectionState {
        let mut state = self.shared.state.subscribe();
        // The sender lives in `self`, so the wait cannot fail.
        state.wait_for(|&state| state != from).await.map_or(ConnectionState::Closed, |now| *now)
    }

    /// Why there is no connection, while the state is [`ConnectionState::Connecting`].
    pub fn fault(&self) -> Option<String> {
        (self.state() == ConnectionState::Connecting).then(|| lock(&self.shared.fault).clone())
    }

    /// Calls a method and waits for its result. `args` must serialize as a map.
    ///
    /// If the connection is lost, the call fails at once.
    pub async fn call<R: DeserializeOwned>(
        &self,
        target: &Target,
        method: &str,
        args: &impl Serialize,
    ) -> Result<R, Error> {
        let reply = self.call_raw(target, method, args).await?;
        reply.parse().map_err(|error| Error::invalid(format!("reply to {method}"), error))
    }

    pub(crate) async fn call_raw(
        &self,
        target: &Target,
        method: &str,
        args: &impl Serialize,
    ) -> Result<Json, Error> {
        let Shared { settings, timeouts, .. } = &*self.shared;
        let learned = lock(timeouts).get(method).copied();
        let allowed = target.timeout.or(learned).unwrap_or(settings.rpc_response_timeout);
        let (link, left) = self.shared.link_within(allowed).await?;
        let context = self.context();
        let outcome =
            timeout(left, link.call(settings, &context, target, method, args, left)).await;
        link.note_call(target, !matches!(outcome, Err(_) | Ok(Err(Error::NoServer(_)))));
        outcome.unwrap_or_else(|_| {
            // A call that needs longer than its deadline would otherwise never succeed.
            if target.timeout.is_none() {
                let longer = allowed.saturating_mul(2).min(settings.rpc_response_max_timeout);
                lock(timeouts).insert(method.into(), longer.max(allowed));
            }
            Err(Error::Timeout { method: method.into(), after: allowed })
        })
    }

    /// Sends a request to one server, and waits only until the broker has it.
    pub async fn cast(
        &self,
        target: &Target,
        method: &str,
        args: &impl Serialize,
    ) -> Result<(), Error> {
        let exchange = Exchange::topic(&self.shared.settings, target.exchange.as_deref());
        self.cast_to(exchange, target, method, args).await
    }

    /// Sends a request to every listener of the target's topic.
    pub async fn fanout(
        &self,
        target: &Target,
        method: &str,
        args: &impl Serialize,
    ) -> Result<(), Error> {
        let exchange = Exchange::fanout(&self.shared.settings.rabbit, &target.topic);
        self.cast_to(exchange, target, method, args).await
    }

    async fn cast_to(
        &self,
        exchange: Exchange,
        target: &Target,
        method: &str,
        args: &impl Serialize,
    ) -> Result<(), Error> {
        let key = target.routing_key();
        let body = envelope::encode_request(&self.context(), target, method, args, None)?;
        let message = Outgoing::new(&exchange, &key, &body);
        let allowed = target.timeout.unwrap_or(self.shared.settings.rpc_response_timeout);
        self.shared.send(method, allowed, message).await
    }

    /// Ends all calls and subscriptions, deletes this transport's randomly named queues, and
    /// disconnects. It takes at most 3 s. Dropping the last handle starts the same.
    pub async fn close(&self) {
        self.shared.closing.cancel();
        let mut state = self.state();
        while state != ConnectionState::Closed {
            state = self.state_after(state).await;
        }
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared { settings, state, .. } = &*self.shared;
        f.debug_struct("Transport")
            .field("url", &settings.url)
            .field("state", &*state.borrow())
            .finish()
    }
}

impl Shared {
    fn new(settings: Settings) -> Self {
        Self {
            settings,
            state: watch::Sender::new(ConnectionState::Connecting),
            link: Mutex::default(),
            fault: Mutex::new("still connecting".into()),
            round_failed: Notify::new(),
            timeouts: Mutex::default(),
            random_queues: Mutex::default(),
            fanout_subscriptions: Mutex::default(),
            subscriptions: watch::Sender::new(()),
            closing: CancellationToken::new(),
        }
    }

    /// Waits for a link that takes messages.
    async fn link(&self) -> Result<Arc<Link>, Error> {
        let mut state = self.state.subscribe();
        while !self.closing.is_cancelled() {
            let connected = *state.borrow_and_update() == ConnectionState::Connected;
            let link = lock(&self.link).clone();
            if let Some(link) = link.filter(|link| connected && link.is_up()) {
                return Ok(link);
            }
            self.closing.run_until_cancelled(state.changed()).await;
        }
        Err(Error::Closed)
    }

    /// A link, and how much of the allowed time is left.
    async fn link_within(&self, allowed: Duration) -> Result<(Arc<Link>, Duration), Error> {
        let started = Instant::now();
        match timeout(allowed, self.link()).await {
            Ok(link) => Ok((link?, allowed.saturating_sub(started.elapsed()))),
            Err(_) => Err(Error::Unavailable(lock(&self.fault).clone())),
        }
    }

    async fn send(
        &self,
        method: &str,
        allowed: Duration,
        message: Outgoing<'_>,
    ) -> Result<(), Error> {
        let (link, left) = self.link_within(allowed).await?;
        let sent = timeout(left, link.while_up(link.publish(message))).await;
        sent.unwrap_or_else(|_| Err(Error::Timeout { method: method.into(), after: allowed }))
    }

    async fn delete_queues(&self, connection: &Connection, names: Vec<String>) {
        join_all(names.iter().map(async |name| {
            if Declarer::new(connection).delete(name).await {
                lock(&self.random_queues).remove(name);
            }
        }))
        .await;
    }

    /// Numbers the subscriptions to one fanout, which gives each a queue manager name that is
    /// the same after a restart.
    fn next_ordinal(&self, topic: &str) -> u32 {
        *lock(&self.fanout_subscriptions).entry(topic.into()).and_modify(|n| *n += 1).or_insert(1)
    }
}

/// No holder of these locks leaves its data half changed, so poisoning means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
