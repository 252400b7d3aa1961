//! Reading several queues on one channel, in the order that the broker sent their messages.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::{Connection, Consumer};

use super::Source;
use super::consume::ConsumerChannel;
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
    /// First, to be dropped first.
    channel: ConsumerChannel,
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
        let mut inbox = Self {
            channel: ConsumerChannel::open(connection).await?,
            feeds: Vec::new(),
            taken: 0,
            acknowledged: 0,
            acknowledge_every: prefetch.div_ceil(2).into(),
        };
        inbox.channel.prefetch(prefetch).await?;
        for (source, queue) in queues {
            let consumer = inbox.channel.consume(queue, options, Default::default()).await?;
            inbox.feeds.push(Feed { source: Arc::new(source.clone()), consumer, head: None });
        }
        if queues.iter().any(|(_, queue)| queue.kind == QueueKind::Stream) {
            // The broker accepts a consumer before it looks for the stream's end, and what is sent
            // in between is skipped. It answers the channel's next request only after that.
            inbox.channel.prefetch(prefetch).await?;
        }
        Ok(inbox)
    }

    /// The next message. Asking for it acknowledges the earlier ones, many at a time when busy.
    pub(super) async fn next(&mut self) -> Result<Arrival, Error> {
        if self.taken - self.acknowledged < self.acknowledge_every
            && let Some(next) = poll_fn(|cx| self.poll_next(cx)).now_or_never()
        {
            return next;
        }
        if self.taken > self.acknowledged {
            self.channel.acknowledge_up_to(self.taken).await?;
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
