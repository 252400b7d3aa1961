//! Reading several queues on one channel, in the order that the broker sent their messages.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::BasicAckOptions;
use lapin::{Channel, Connection, Consumer};

use super::Source;
use super::declare::short;
use super::topology::{Queue, QueueKind};
use crate::{Error, RabbitOptions};

/// The prefetch bounds what a flood can put in memory, and ahead of a reply on the socket.
const DEFAULT_PREFETCH: u16 = 64;
const MAX_PREFETCH: u16 = 256;

/// Where a message came from, and its body.
type Arrival = (Arc<Source>, Vec<u8>);

struct Feed {
    source: Arc<Source>,
    consumer: Consumer,
    head: Option<Delivery>,
}

pub(super) struct Inbox {
    channel: Channel,
    feeds: Vec<Feed>,
    /// Delivery tags count up from 1 on each channel.
    taken: u64,
    acknowledged: u64,
    acknowledge_every: u64,
}

impl Inbox {
    pub(super) async fn open(
        connection: &Connection,
        options: &RabbitOptions,
        queues: &[(Source, Queue)],
    ) -> Result<Self, Error> {
        let prefetch = match u16::try_from(options.rabbit_qos_prefetch_count) {
            Ok(0) => DEFAULT_PREFETCH,
            count => count.unwrap_or(MAX_PREFETCH).min(MAX_PREFETCH),
        };
        let channel = connection.create_channel().await.map_err(Error::broker)?;
        channel.basic_qos(prefetch, Default::default()).await.map_err(Error::broker)?;
        let mut feeds = Vec::new();
        for (source, queue) in queues {
            let (name, arguments) = (short(&queue.name)?, queue.consumer_arguments(options));
            let consumer = channel.basic_consume(name, "".into(), Default::default(), arguments);
            let consumer = consumer.await.map_err(Error::broker)?;
            feeds.push(Feed { source: Arc::new(source.clone()), consumer, head: None });
        }
        if queues.iter().any(|(_, queue)| queue.kind == QueueKind::Stream) {
            // The broker accepts a consumer before it looks for the stream's end, and what is sent
            // in between is skipped. It answers the channel's next request only after that.
            channel.basic_qos(prefetch, Default::default()).await.map_err(Error::broker)?;
        }
        let acknowledge_every = prefetch.div_ceil(2).into();
        Ok(Self { channel, feeds, taken: 0, acknowledged: 0, acknowledge_every })
    }

    /// The next message. Asking for it acknowledges the earlier ones, many at a time when busy.
    pub(super) async fn next(&mut self) -> Result<Arrival, Error> {
        if self.taken - self.acknowledged < self.acknowledge_every
            && let Some(next) = poll_fn(|cx| self.poll_next(cx)).now_or_never()
        {
            return next;
        }
        if self.taken > self.acknowledged {
            let all = BasicAckOptions { multiple: true };
            self.channel.basic_ack(self.taken, all).await.map_err(Error::broker)?;
            self.acknowledged = self.taken;
        }
        poll_fn(|cx| self.poll_next(cx)).await
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Arrival, Error>> {
        for feed in &mut self.feeds {
            if feed.head.is_none()
                && let Poll::Ready(next) = feed.consumer.poll_next_unpin(cx)
            {
                let queue = || feed.consumer.queue();
                let next = next.ok_or_else(|| Error::Broker(format!("it dropped {}", queue())))?;
                feed.head = Some(next.map_err(Error::broker)?);
            }
            if let Some(delivery) = feed.head.take_if(|head| head.delivery_tag == self.taken + 1) {
                self.taken += 1;
                return Poll::Ready(Ok((feed.source.clone(), delivery.data)));
            }
        }
        Poll::Pending
    }
}
