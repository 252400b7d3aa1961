//! Receiving notifications.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::task::{Context, Poll};

use lapin::Consumer;
use lapin::message::Delivery;
use tokio::time::sleep;

use super::received::Receipt;
use super::{Notification, Priority, Topic, message};
use crate::transport::consume::{ConsumerChannel, poll_delivery, prefetch_count};
use crate::transport::declare::{Declarer, short};
use crate::transport::link::Link;
use crate::transport::subscription::{Outlet, Reader, within_declare_timeout};
use crate::transport::topology::{Exchange, Queue};
use crate::transport::{bindings, envelope};
use crate::{Error, Event, Settings, Subscription, Transport};

/// Which notifications to receive.
///
/// Listeners of one pool share its notifications, and each pool gets a copy of every notification.
/// Listeners that name no pool share the queues `<topic>.<priority>`. So give a new program a
/// [`pool`](Self::pool) of its own, or it takes messages away from a service such as Ceilometer.
///
/// The queues outlive the listener, and collect notifications until the next listener comes.
///
/// A listener reads no batches, has no filters and drops no repeats. A message that is too large,
/// is not JSON, or lacks an event type or a known priority is rejected for good, and reported as an
/// [`Event::Interrupted`]. A binding or an exchange that is deleted is declared again within
/// [`Settings::binding_check_interval`], and what was sent meanwhile is lost.
#[derive(Debug, Clone)]
#[must_use]
pub struct Listener {
    topics: Vec<Topic>,
    priorities: Vec<Priority>,
    pool: Option<String>,
}

impl Listener {
    /// Every priority of these topics, with no pool.
    pub fn new(topics: impl IntoIterator<Item: Into<Topic>>) -> Self {
        let topics = topics.into_iter().map(Into::into).collect();
        Self { topics, priorities: Priority::ALL.into(), pool: None }
    }

    /// Only these priorities.
    pub fn priorities(mut self, priorities: impl IntoIterator<Item = Priority>) -> Self {
        self.priorities = priorities.into_iter().collect();
        self
    }

    /// Joins a pool, which is a queue of that name. The queue receives every topic and priority
    /// that any of the pool's listeners has ever asked for.
    pub fn pool(mut self, name: impl Into<String>) -> Self {
        self.pool = Some(name.into());
        self
    }

    /// Starts to listen. This fails if there is no topic or no priority, or if a name is unusable.
    ///
    /// Each queue delivers up to `rabbit_qos_prefetch_count` notifications ahead of their
    /// [acknowledgement](Notification::ack). The queues keep what is sent during an
    /// [`Event::Interrupted`], unless the broker loses the queues.
    pub fn subscribe(&self, transport: &Transport) -> Result<Subscription<Notification>, Error> {
        if self.topics.is_empty() || self.priorities.is_empty() {
            return Err(Error::invalid("listener", "it needs a topic and a priority"));
        }
        if self.pool.as_deref() == Some("") {
            return Err(Error::invalid("pool", "its name is empty"));
        }
        let settings = &transport.shared.settings;
        let mut bindings = Vec::new();
        for topic in &self.topics {
            for &priority in &self.priorities {
                let (exchange, key) = topic.address(settings, priority)?;
                let name = self.pool.as_ref().unwrap_or(&key);
                short(name)?;
                let queue = Queue::notifications(&settings.rabbit, name);
                bindings.push(Binding { exchange, key, queue });
            }
        }
        Ok(transport.spawn_subscription(NotificationReader { bindings }))
    }
}

struct Binding {
    exchange: Exchange,
    key: String,
    queue: Queue,
}

struct NotificationReader {
    bindings: Vec<Binding>,
}

impl Reader for NotificationReader {
    type Message = Notification;

    async fn read(
        &mut self,
        settings: &Settings,
        link: &Link,
        outlet: &mut Outlet<Notification>,
    ) -> Result<(), Error> {
        let mut consumers = within_declare_timeout(self.open(settings, link)).await?;
        let renewal = outlet.renewal();
        let renewed = renewal.notified();
        outlet.emit(Event::Established).await;
        tokio::select! {
            Err(error) = consumers.forward(settings, outlet) => Err(error),
            Err(error) = self.keep_bindings(settings, link) => Err(error),
            () = renewed => Ok(()),
        }
    }
}

impl NotificationReader {
    async fn open(&self, settings: &Settings, link: &Link) -> Result<Consumers, Error> {
        let (mut declarer, mut queues) = (Declarer::new(&link.connection), BTreeMap::new());
        for Binding { exchange, key, queue } in &self.bindings {
            declarer.bound_queue(exchange, &mut queue.clone(), key).await?;
            queues.insert(&queue.name, queue);
        }
        let channel = ConsumerChannel::open(&link.connection).await?;
        let mut opened = Consumers { channel, consumers: Vec::new() };
        opened.channel.prefetch(prefetch_count(&settings.rabbit)).await?;
        for queue in queues.into_values() {
            let consumer = opened.channel.consume(queue, &settings.rabbit, Default::default());
            opened.consumers.push(consumer.await?);
        }
        Ok(opened)
    }

    /// The broker gives no notice when a binding or an exchange is deleted.
    async fn keep_bindings(&self, settings: &Settings, link: &Link) -> Result<Infallible, Error> {
        loop {
            sleep(settings.binding_check_interval).await;
            let mut declarer = Declarer::new(&link.connection);
            for Binding { exchange, key, queue } in &self.bindings {
                bindings::rebind(&mut declarer, exchange, queue, key).await?;
            }
        }
    }
}

/// One consumer for each queue.
struct Consumers {
    /// The channel must be dropped before the consumers.
    channel: ConsumerChannel,
    consumers: Vec<Consumer>,
}

impl Consumers {
    async fn forward(
        &mut self,
        settings: &Settings,
        outlet: &mut Outlet<Notification>,
    ) -> Result<Infallible, Error> {
        loop {
            let Delivery { delivery_tag, redelivered, data, .. } =
                poll_fn(|cx| self.poll_next(cx)).await?;
            let receipt =
                Receipt::new(self.channel.handle(), delivery_tag, settings.rpc_response_timeout);
            let sized = envelope::check_size(&data, settings.max_request_size);
            match sized.and_then(|()| message::decode(data)) {
                Ok((header, payload)) => {
                    let notification = Notification { header, payload, redelivered, receipt };
                    outlet.emit(Event::Message(notification)).await;
                }
                Err(error) => {
                    receipt.discard().await?;
                    outlet.report_dropped(error).await;
                }
            }
        }
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery, Error>> {
        for index in 0..self.consumers.len() {
            if let ready @ Poll::Ready(_) = poll_delivery(&mut self.consumers[index], cx) {
                // This consumer goes last, so that a flood on one queue starves no other queue.
                self.consumers.rotate_left(index + 1);
                return ready;
            }
        }
        Poll::Pending
    }
}
