//! Starting consumers, and ending them safely.

use std::task::{Context, Poll};

use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicConsumeOptions};
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::{Channel, Connection, Consumer};

use super::declare::short;
use super::topology::Queue;
use crate::{Error, RabbitOptions};

/// The prefetch bounds what a flood can put in memory, and ahead of a reply on the socket.
const DEFAULT_PREFETCH: u16 = 64;
const MAX_PREFETCH: u16 = 256;

/// How many unacknowledged messages each consumer may have.
pub(super) fn prefetch_count(options: &RabbitOptions) -> u16 {
    match u16::try_from(options.rabbit_qos_prefetch_count) {
        Ok(0) => DEFAULT_PREFETCH,
        count => count.unwrap_or(MAX_PREFETCH).min(MAX_PREFETCH),
    }
}

/// A consumer's next message. The end of a consumer is an error.
pub(super) fn poll_delivery(
    consumer: &mut Consumer,
    cx: &mut Context<'_>,
) -> Poll<Result<Delivery, Error>> {
    consumer.poll_next_unpin(cx).map(|next| match next {
        Some(delivery) => delivery.map_err(Error::broker),
        None => Err(Error::Broker(format!("it dropped {}", consumer.queue()))),
    })
}

/// A channel that closes when dropped, which ends its consumers. Drop it before the consumers.
///
/// Left to itself, lapin cancels each dropped consumer. A quorum queue that is deleted meanwhile
/// may confirm the cancellation twice, and lapin then gives up the connection. A consumer that the broker
/// accepts after we stopped waiting for it would never be cancelled at all.
pub(super) struct ConsumerChannel(Channel);

impl ConsumerChannel {
    pub(super) async fn open(connection: &Connection) -> Result<Self, Error> {
        connection.create_channel().await.map(Self).map_err(Error::broker)
    }

    pub(super) async fn consume(
        &self,
        queue: &Queue,
        options: &RabbitOptions,
        mode: BasicConsumeOptions,
    ) -> Result<Consumer, Error> {
        let (name, arguments) = (short(&queue.name)?, queue.consumer_arguments(options));
        self.0.basic_consume(name, "".into(), mode, arguments).await.map_err(Error::broker)
    }

    /// A handle for settling single deliveries. The channel closes even while handles exist.
    pub(super) fn handle(&self) -> Channel {
        self.0.clone()
    }

    pub(super) async fn prefetch(&self, count: u16) -> Result<(), Error> {
        self.0.basic_qos(count, Default::default()).await.map_err(Error::broker)
    }

    pub(super) async fn acknowledge_up_to(&self, tag: u64) -> Result<(), Error> {
        self.0.basic_ack(tag, BasicAckOptions { multiple: true }).await.map_err(Error::broker)
    }
}

impl Drop for ConsumerChannel {
    fn drop(&mut self) {
        // The first poll sends the request, or finds the channel closed already.
        let _ = self.0.close(REPLY_SUCCESS, "OK".into()).now_or_never();
    }
}
