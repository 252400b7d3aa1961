//! Declaring exchanges and queues, and explaining a refusal.

use std::pin::pin;
use std::time::Duration;

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions, QueueDeleteOptions};
use lapin::types::{FieldTable, ShortString};
use lapin::{Channel, Connection, ErrorKind, ExchangeKind};
use net_support::Backoff;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::topology::{Exchange, Queue};
use crate::Error;

const CONSUMER_POLL: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(2));
/// A queue that is silent for this long, twice over, has no process. Both waits must fit well
/// into the time allowed for connecting.
const SILENT_AFTER: Duration = Duration::from_secs(2);

/// A name as AMQP carries it: 255 bytes at most.
pub(super) fn short(name: &str) -> Result<ShortString, Error> {
    ShortString::try_new(name).map_err(|_| Error::invalid("name over 255 bytes long", name))
}

/// A channel for declarations. Each refusal closes it, so it reopens as needed.
pub(super) struct Declarer<'a> {
    connection: &'a Connection,
    channel: Option<Channel>,
}

impl<'a> Declarer<'a> {
    pub(super) fn new(connection: &'a Connection) -> Self {
        Self { connection, channel: None }
    }

    pub(super) async fn channel(&mut self) -> Result<&Channel, Error> {
        let channel = match self.channel.take().filter(|channel| channel.status().connected()) {
            Some(channel) => channel,
            None => self.connection.create_channel().await.map_err(Error::broker)?,
        };
        Ok(self.channel.insert(channel))
    }

    /// Declares an exchange, and says whether it is durable. Like oslo.messaging, this accepts
    /// a transient one where the settings ask for a durable one.
    pub(super) async fn exchange(&mut self, exchange: &Exchange) -> Result<bool, Error> {
        let kind = if exchange.fanout { ExchangeKind::Fanout } else { ExchangeKind::Topic };
        let Exchange { mut durable, auto_delete, .. } = *exchange;
        loop {
            let options = ExchangeDeclareOptions { durable, auto_delete, ..Default::default() };
            let (name, channel) = (short(&exchange.name)?, self.channel().await?);
            let declared =
                channel.exchange_declare(name, kind.clone(), options, FieldTable::default());
            let Err(error) = declared.await else { return Ok(durable) };
            match differing_property(&error) {
                Some("durable") if durable => durable = false,
                property => {
                    let options = property.map(|property| exchange.options_for(property));
                    return Err(refusal("exchange", &exchange.name, options, &error));
                }
            }
        }
    }

    /// Declares a queue, and says how many consumers it has. A transient queue is accepted where the
    /// settings ask for a durable one.
    ///
    /// A classic queue lives on one node of a cluster. While that node is down or silent, the
    /// queue can only be replaced. The other nodes answer that the queue is not found. With Khepri
    /// they keep the queue's record, and answer only after trying the queue for a minute.
    pub(super) async fn queue(&mut self, queue: &Queue) -> Result<u32, Error> {
        let Queue { mut durable, auto_delete, .. } = *queue;
        let (connection, mut may_replace) = (self.connection, queue.is_replaceable());
        loop {
            let options = QueueDeclareOptions { durable, auto_delete, ..Default::default() };
            let (name, channel) = (short(&queue.name)?, self.channel().await?);
            let mut declared = pin!(channel.queue_declare(name, options, queue.arguments.clone()));
            let answer = match timeout(SILENT_AFTER, &mut declared).await {
                Ok(answer) => answer,
                Err(_) => {
                    let deleted = may_replace
                        && queue.is_inherited()
                        && delete_if_silent(connection, &queue.name).await;
                    let answer = declared.await;
                    if deleted {
                        // That answer may be from before the deletion.
                        may_replace = false;
                        continue;
                    }
                    answer
                }
            };
            let error = match answer {
                Ok(found) => return Ok(found.consumer_count()),
                Err(error) => error,
            };
            if is_not_found(&error) && std::mem::take(&mut may_replace) {
                warn!("replacing queue {}, whose node is away: {error}", queue.name);
                Self::new(connection).delete(&queue.name).await;
                continue;
            }
            match differing_property(&error) {
                Some("durable") if durable && !queue.is_replicated() => durable = false,
                property => {
                    let options = property.map(|property| queue.options_for(property));
                    return Err(refusal("queue", &queue.name, options, &error));
                }
            }
        }
    }

    /// Declares a queue, has an exchange feed it, and says how many consumers it has.
    pub(super) async fn bound_queue(
        &mut self,
        exchange: &Exchange,
        queue: &mut Queue,
        key: &str,
    ) -> Result<u32, Error> {
        let mut may_retry = true;
        loop {
            // oslo.messaging makes the queue transient too, and may come to use it after us.
            queue.durable &= self.exchange(exchange).await? || queue.is_replicated();
            let consumers = self.queue(queue).await?;
            match self.try_bind(exchange, queue, key).await? {
                // The exchange went with another process's queue in the meantime.
                Err(error) if may_retry && is_not_found(&error) => may_retry = false,
                bound => return bound.map(|()| consumers).map_err(Error::broker),
            }
        }
    }

    /// Has an existing exchange feed an existing queue. The inner error is the broker's refusal.
    pub(super) async fn try_bind(
        &mut self,
        exchange: &Exchange,
        queue: &Queue,
        key: &str,
    ) -> Result<lapin::Result<()>, Error> {
        let (queue, exchange, key) = (short(&queue.name)?, short(&exchange.name)?, short(key)?);
        let (options, arguments) = Default::default();
        Ok(self.channel().await?.queue_bind(queue, exchange, key, options, arguments).await)
    }

    /// Waits until a queue has no consumer but ours. The broker gives no notice of that.
    pub(super) async fn until_alone(&mut self, name: &str) -> Result<(), Error> {
        for polls in 1.. {
            sleep(CONSUMER_POLL.delay(polls)).await;
            // A quorum queue whose leader is slow to answer is said to have none at all.
            if self.consumers(name).await? == 1 {
                break;
            }
        }
        Ok(())
    }

    /// How many consumers an existing queue has.
    pub(super) async fn consumers(&mut self, name: &str) -> Result<u32, Error> {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        let (name, channel) = (short(name)?, self.channel().await?);
        let found = channel.queue_declare(name, options, FieldTable::default()).await;
        Ok(found.map_err(Error::broker)?.consumer_count())
    }

    /// Deletes a queue if it can, and says whether the broker answered. Asking again after a
    /// refusal would not help, and a queue that stays expires by itself.
    pub(super) async fn delete(&mut self, name: &str) -> bool {
        let deleted = async {
            let (name, channel) = (short(name)?, self.channel().await?);
            channel.queue_delete(name, QueueDeleteOptions::default()).await.map_err(Error::broker)
        };
        let Err(error) = deleted.await else { return true };
        debug!("cannot delete queue {name}: {error}");
        self.connection.status().connected()
    }
}

/// Deletes a queue that does not answer, and says whether the queue was silent. A passive
/// declaration waits on that queue alone, so a broker that is slow to create queues loses no queue.
async fn delete_if_silent(connection: &Connection, name: &str) -> bool {
    let mut declarer = Declarer::new(connection);
    if declarer.channel().await.is_err() {
        return false;
    }
    let mut asked = pin!(declarer.consumers(name));
    if timeout(SILENT_AFTER, &mut asked).await.is_ok() {
        return false;
    }
    warn!("replacing queue {name}, which does not answer");
    Declarer::new(connection).delete(name).await;
    // The broker may be about to close that channel, which our own closing must not cross.
    let _ = asked.await;
    true
}

pub(super) fn is_not_found(error: &lapin::Error) -> bool {
    const NOT_FOUND: u16 = 404;
    matches!(error.kind(), ErrorKind::ProtocolError(error) if error.get_id() == NOT_FOUND)
}

/// The property that RabbitMQ names in `inequivalent arg 'durable' for queue ...`.
fn differing_property(error: &lapin::Error) -> Option<&str> {
    let ErrorKind::ProtocolError(error) = error.kind() else { return None };
    let (_, rest) = error.get_message().as_str().split_once("inequivalent arg '")?;
    rest.split('\'').next()
}

fn refusal(kind: &str, name: &str, options: Option<&'static str>, error: &lapin::Error) -> Error {
    let object = format!("{kind} {name}");
    match (options, error.kind()) {
        (Some(options), ErrorKind::ProtocolError(error)) => {
            Error::Mismatch { object, options, detail: error.get_message().to_string() }
        }
        _ => Error::Broker(format!("cannot declare {object}: {error}")),
    }
}
