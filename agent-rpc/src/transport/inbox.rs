//! Reading several queues, in the order that the broker sent their messages.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use lapin::message::Delivery;
use lapin::{Connection, Consumer};

use super::Source;
use super::consume::{ConsumerChannel, poll_delivery, prefetch_count};
use super::topology::{QueueKind, Route};
use crate::{Error, RabbitOptions};

/// Where a message came from, and its body.
type Arrival = (Arc<Source>, Vec<u8>);

/// All of a subscription's consumers.
///
/// A channel serves one request at a time, and while a node of its cluster is silent the broker
/// takes 8 s to open a stream. So each stream has a channel, and they open together. Streams have
/// no order among themselves to lose.
pub(super) struct Inbox {
    readers: Vec<ChannelReader>,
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
        let readers = groups.map(|routes| ChannelReader::open(connection, options, routes));
        Ok(Self { readers: try_join_all(readers).await? })
    }

    /// The next message. This call acknowledges the earlier messages, many at a time when busy.
    pub(super) async fn next(&mut self) -> Result<Arrival, Error> {
        if !self.readers.iter().any(ChannelReader::is_half_full)
            && let Some(next) = poll_fn(|cx| self.poll_next(cx)).now_or_never()
        {
            return next;
        }
        for reader in &mut self.readers {
            reader.acknowledge().await?;
        }
        poll_fn(|cx| self.poll_next(cx)).await
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Arrival, Error>> {
        for index in 0..self.readers.len() {
            if let ready @ Poll::Ready(_) = self.readers[index].poll_next(cx) {
                // This channel goes last, so that a flood on one stream starves no other stream.
                self.readers.rotate_left(index + 1);
                return ready;
            }
        }
        Poll::Pending
    }
}

struct QueueReader {
    source: Arc<Source>,
    consumer: Consumer,
    head: Option<Delivery>,
}

/// The consumers of one channel.
struct ChannelReader {
    /// The channel must be dropped before the consumers.
    channel: ConsumerChannel,
    queues: Vec<QueueReader>,
    /// Delivery tags count up from 1 on each channel.
    taken: u64,
    acknowledged: u64,
    prefetch: u16,
}

impl ChannelReader {
    async fn open(
        connection: &Connection,
        options: &RabbitOptions,
        routes: &[&Route],
    ) -> Result<Self, Error> {
        let prefetch = prefetch_count(options);
        let channel = ConsumerChannel::open(connection).await?;
        let mut reader = Self { channel, queues: Vec::new(), taken: 0, acknowledged: 0, prefetch };
        reader.channel.prefetch(prefetch).await?;
        for Route { source, queue, .. } in routes {
            let consumer = reader.channel.consume(queue, options, Default::default()).await?;
            reader.queues.push(QueueReader {
                source: Arc::new(source.clone()),
                consumer,
                head: None,
            });
            if queue.kind == QueueKind::Stream {
                // The broker accepts a consumer before finding the stream's end, and skips what is
                // sent in between. The channel's next request is answered only once the end is found.
                reader.channel.prefetch(prefetch).await?;
            }
        }
        Ok(reader)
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
        for queue in &mut self.queues {
            if queue.head.is_none()
                && let Poll::Ready(next) = poll_delivery(&mut queue.consumer, cx)
            {
                queue.head = Some(next?);
            }
            if let Some(delivery) = queue.head.take_if(|head| head.delivery_tag == self.taken + 1) {
                self.taken += 1;
                return Poll::Ready(Ok((queue.source.clone(), delivery.data)));
            }
        }
        Poll::Pending
    }
}
