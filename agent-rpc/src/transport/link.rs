//! One live connection: publishing on it, and the calls that wait for replies on it.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use lapin::options::{BasicConsumeOptions, BasicPublishOptions};
use lapin::{BasicProperties, Confirmation, Connection, Consumer};
use serde::Serialize;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::consume::ConsumerChannel;
use super::declare::{Declarer, is_not_found, short};
use super::dial::Socket;
use super::envelope::{self, Json, ReplyTo};
use super::publishers::Publishers;
use super::topology::{Exchange, Queue};
use super::{Target, lock};
use crate::{Error, RequestContext, Settings};

const PERSISTENT: u8 = 2;
const CROWDED_FOR: Duration = Duration::from_secs(30);

/// A message and where it goes.
pub(super) struct Outgoing<'a> {
    /// `None` is the default exchange, which routes by queue name.
    pub(super) exchange: Option<&'a Exchange>,
    pub(super) key: &'a str,
    pub(super) body: &'a [u8],
    /// Set for a call: how long its caller will wait.
    pub(super) expiry: Option<Duration>,
    /// Set for a notification: a queue to declare and bind first.
    pub(super) queue: Option<&'a Queue>,
}

impl<'a> Outgoing<'a> {
    pub(super) fn new(exchange: &'a Exchange, key: &'a str, body: &'a [u8]) -> Self {
        Self { exchange: Some(exchange), key, body, expiry: None, queue: None }
    }
}

type Answer = oneshot::Sender<Result<Json, Error>>;

/// The answers to a link's calls.
pub(super) struct Replies {
    /// The channel must be dropped before the consumer.
    _channel: ConsumerChannel,
    pub(super) consumer: Consumer,
}

pub(super) struct Link {
    pub(super) connection: Connection,
    socket: Socket,
    reply_queue: String,
    calls: Mutex<HashMap<String, Answer>>,
    /// The queue of the last call to end, if no server answered it.
    unanswered: Mutex<Option<String>>,
    /// When the broker last made a change of its records, if it was slow about it.
    slow_change: Mutex<Option<Instant>>,
    publishers: Publishers,
    cause: Mutex<Error>,
    down: CancellationToken,
}

impl Link {
    /// Makes a connection ready for calls.
    pub(super) async fn open(
        settings: &Settings,
        (connection, socket): (Connection, Socket),
        reply_queue: &Queue,
    ) -> Result<(Self, Replies), Error> {
        Declarer::new(&connection).queue(reply_queue).await?;
        let channel = ConsumerChannel::open(&connection).await?;
        // There are only as many replies as we make calls, so they need no flow control.
        let mode = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let consumer = channel.consume(reply_queue, &settings.rabbit, mode).await?;
        let replies = Replies { _channel: channel, consumer };
        let link = Self {
            connection,
            socket,
            reply_queue: reply_queue.name.clone(),
            calls: Mutex::default(),
            unanswered: Mutex::default(),
            slow_change: Mutex::default(),
            publishers: Publishers::new(settings),
            cause: Mutex::new(Error::Closed),
            down: CancellationToken::new(),
        };
        Ok((link, replies))
    }

    /// Ends the connection, and with it everything that runs under [`Self::while_up`].
    pub(super) fn fail(&self, cause: Error) {
        *lock(&self.cause) = cause;
        self.down.cancel();
        self.socket.shut_down();
    }

    pub(super) fn reply_queue(&self) -> &str {
        &self.reply_queue
    }

    pub(super) fn unanswered(&self) -> Option<String> {
        lock(&self.unanswered).clone()
    }

    /// Notes whether a server answered a call to this target.
    pub(super) fn note_call(&self, target: &Target, is_answered: bool) {
        *lock(&self.unanswered) = (!is_answered).then(|| target.routing_key());
    }

    /// Whether the broker has lately been seen to work, but slowly.
    pub(super) fn is_crowded(&self) -> bool {
        lock(&self.slow_change).is_some_and(|then| then.elapsed() < CROWDED_FOR)
    }

    pub(super) fn set_crowded(&self, is_crowded: bool) {
        *lock(&self.slow_change) = is_crowded.then(Instant::now);
    }

    pub(super) fn is_up(&self) -> bool {
        !self.down.is_cancelled() && self.connection.status().connected()
    }

    pub(super) fn while_up<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> impl Future<Output = Result<T, Error>> {
        // lapin's futures are large, and every caller's own would hold several copies of this one.
        let finished = self.down.run_until_cancelled(Box::pin(work));
        async { finished.await.unwrap_or_else(|| Err(lock(&self.cause).clone())) }
    }

    /// Sends a message and waits until the broker has taken it.
    pub(super) async fn publish(&self, message: Outgoing<'_>) -> Result<(), Error> {
        let mut properties = BasicProperties::default()
            .with_content_type("application/json".into())
            .with_content_encoding("utf-8".into())
            .with_delivery_mode(PERSISTENT);
        if let Some(expiry) = message.expiry {
            let millis = u32::try_from(expiry.as_millis()).unwrap_or(u32::MAX);
            properties = properties.with_expiration(millis.to_string().into());
        }
        let options = BasicPublishOptions { mandatory: message.expiry.is_some(), immediate: false };
        let exchange = short(message.exchange.map_or("", |exchange| &exchange.name))?;
        let key = short(message.key)?;

        let mut may_retry = true;
        loop {
            let channel = self.publishers.channel_for(&self.connection, &message).await?;
            let (exchange, key, properties) = (exchange.clone(), key.clone(), properties.clone());
            let confirmed = async {
                channel.basic_publish(exchange, key, options, message.body, properties).await?.await
            };
            match confirmed.await {
                Ok(Confirmation::Ack(None)) => return Ok(()),
                // With several messages in flight, the one returned may be another call's.
                Ok(Confirmation::Ack(Some(returned))) => {
                    let error = Error::NoServer(returned.delivery.routing_key.to_string());
                    self.fail_call_named_in(&returned.delivery.data, &error);
                    return Ok(());
                }
                Ok(_) => return Err(Error::broker("it refused the message")),
                // The exchange was deleted. A new channel declares it again.
                Err(error) if may_retry && is_not_found(&error) => may_retry = false,
                Err(error) => return Err(Error::broker(error)),
            }
        }
    }

    /// Sends a call that the broker may drop after `expiry`, and waits for its reply.
    pub(super) async fn call(
        &self,
        settings: &Settings,
        context: &RequestContext,
        target: &Target,
        method: &str,
        args: &impl Serialize,
        expiry: Duration,
    ) -> Result<Json, Error> {
        let exchange = Exchange::topic(settings, target.exchange.as_deref());
        let key = target.routing_key();
        let mut call = self.expect_reply();
        let body = envelope::encode_request(context, target, method, args, Some(&call.reply_to))?;
        self.while_up(async {
            self.publish(Outgoing {
                expiry: Some(expiry),
                ..Outgoing::new(&exchange, &key, &body)
            })
            .await?;
            call.answer().await
        })
        .await
    }

    /// Starts to wait for the reply to a call that is about to be sent.
    fn expect_reply(&self) -> PendingCall<'_> {
        let reply_to = ReplyTo { call_id: envelope::random_id(), queue: self.reply_queue.clone() };
        let (sender, answer) = oneshot::channel();
        lock(&self.calls).insert(reply_to.call_id.clone(), sender);
        PendingCall { link: self, reply_to, answer }
    }

    /// Hands a reply to the call that waits for it.
    pub(super) fn deliver_reply(&self, body: Vec<u8>, limit: usize) {
        if let Err(error) = envelope::check_size(&body, limit) {
            return self.fail_call_named_in(&body, &error);
        }
        match envelope::decode_reply(body) {
            Ok(Some(reply)) => match lock(&self.calls).remove(&reply.call_id) {
                Some(answer) => drop(answer.send(reply.outcome)),
                None => debug!("dropped a reply that no call waits for"),
            },
            Ok(None) => {}
            Err(error) => warn!("dropped a reply: {error}"),
        }
    }

    /// Fails the call whose id occurs in a message, without parsing the message.
    fn fail_call_named_in(&self, body: &[u8], error: &Error) {
        let text = String::from_utf8_lossy(body);
        for (_, answer) in lock(&self.calls).extract_if(|id, _| text.contains(id.as_str())) {
            drop(answer.send(Err(error.clone())));
        }
    }
}

/// A call that waits for its reply. Dropping it gives up.
struct PendingCall<'a> {
    link: &'a Link,
    reply_to: ReplyTo,
    answer: oneshot::Receiver<Result<Json, Error>>,
}

impl PendingCall<'_> {
    async fn answer(&mut self) -> Result<Json, Error> {
        (&mut self.answer).await.unwrap_or(Err(Error::Closed))
    }
}

impl Drop for PendingCall<'_> {
    fn drop(&mut self) {
        lock(&self.link.calls).remove(&self.reply_to.call_id);
    }
}
