//! Reading several queues, in the order that the broker sent their messages.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::{Connection, Consumer};

use super::Source;
use super::consume::ConsumerChannel;
use super::topology::{QueueKind, Route};
use crate::{Error, RabbitOptions};

/// The prefetch bounds what a flood can put in memory, and ahead of a reply on the socket.
const DEFAULT_PREFETCH: u16 = 64;
const MAX_PREFETCH: u16 = 256;

/// Where a message came from, and its body.
type Arrival = (Arc<Source>, Vec<u8>);

/// All of a subscription's consumers.
///
/// A channel serves one request at a time, and while a node of its cluster is silent the broker
/// takes 8 s to open a stream. So each stream has a channel, and they open together. Streams have
/// no order among themselves to lose.
pub(super) struct Inbox {
    lanes: Vec<Lane>,
}

impl Inbox {
    pub(super) async fn open(
        connection: &Connection,
        options: &RabbitOptions,
        routes: &[Route],
    ) -> Result<Self, Error> {
        let (streams, others): (Vec<_>, Vec<_>) =
            routes.iter().partition(|route| route.queue.kind == QueueKind::Stream);
        let groups = streams.chunks(1).chain([others.as_slice()]);
        let lanes = groups.map(|routes| Lane::open(connection, options, routes));
        Ok(Self { lanes: try_join_all(lanes).await? })
    }

    /// The next message. Asking for it acknowledges the earlier ones, many at a time when busy.
    pub(super) async fn next(&mut self) -> Result<Arrival, Error> {
        if !self.lanes.iter().any(Lane::is_half_full)
            && let Some(next) = poll_fn(|cx| self.poll_next(cx)).now_or_never()
        {
            return next;
        }
        for lane in &mut self.lanes {
            lane.acknowledge().await?;
        }
        poll_fn(|cx| self.poll_next(cx)).await
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Arrival, Error>> {
        for index in 0..self.lanes.len() {
            if let ready @ Poll::Ready(_) = self.lanes[index].poll_next(cx) {
                // It goes last, so that a flood on one stream starves no other.
                self.lanes.rotate_left(index + 1);
                return ready;
            }
        }
        Poll::Pending
    }
}

struct Feed {
    source: Arc<Source>,
    consumer: Consumer,
    head: Option<Delivery>,
}

/// The consumers of one channel.
struct Lane {
    /// First, to be dropped first.
    channel: ConsumerChannel,
    feeds: Vec<Feed>,
    /// Delivery tags count up from 1 on each channel.
    taken: u64,
    acknowledged: u64,
    prefetch: u16,
}

impl Lane {
    async fn open(
        connection: &Connection,
        options: &RabbitOptions,
        routes: &[&Route],
    ) -> Result<Self, Error> {
        let prefetch = match u16::try_from(options.rabbit_qos_prefetch_count) {
            Ok(0) => DEFAULT_PREFETCH,
            count => count.unwrap_or(MAX_PREFETCH).min(MAX_PREFETCH),
        };
        let channel = ConsumerChannel::open(connection).await?;
        let mut lane = Self { channel, feeds: Vec::new(), taken: 0, acknowledged: 0, prefetch };
        lane.channel.prefetch(prefetch).await?;
        for Route { source, queue, .. } in routes {
            let consumer = lane.channel.consume(queue, options, Default::default()).await?;
            lane.feeds.push(Feed { source: Arc::new(source.clone()), consumer, head: None });
            if queue.kind == QueueKind::Stream {
                // The broker accepts a consumer before it looks for the stream's end, and what is
                // sent in between is skipped. It answers the channel's next request only after that.
                lane.channel.prefetch(prefetch).await?;
            }
        }
        Ok(lane)
    }

    fn is_half_full(&self) -> bool {
        self.taken - self.acknowledged >= self.prefetch.div_ceil(2).into()
    }

    async fn acknowledge(&mut self) -> Result<(), Error> {
        if self.taken > self.acknowledged {
            self.channel.acknowledge_up_to(self.taken).await?;
            self.acknowledged = self.taken;
        }
        Ok(())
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
