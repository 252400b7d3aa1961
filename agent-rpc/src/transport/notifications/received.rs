//! A received notification, and its acknowledgement.

use std::fmt;
use std::time::{Duration, SystemTime};

use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicRejectOptions};
use serde::Deserialize;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};

use super::Priority;
use super::message::Header;
use crate::transport::Json;
use crate::{Error, RequestContext};

/// Keeps a notification that always fails from circling at full speed.
const REQUEUE_DELAY: Duration = Duration::from_secs(1);

/// A notification that a [`Listener`](super::Listener) has received.
///
/// The broker keeps it until [`ack`](Self::ack) is called. Dropped without that, it goes back to
/// its queue after a second, and is delivered again. So it is if the connection or the process
/// ends first. A notification can therefore arrive twice, with the same
/// [`message_id`](Self::message_id).
///
/// Each return counts towards a quorum queue's delivery limit.
#[must_use = "a notification is delivered again unless `ack` is called"]
pub struct Notification {
    pub(super) header: Header,
    pub(super) payload: Json,
    pub(super) redelivered: bool,
    pub(super) receipt: Receipt,
}

impl Notification {
    /// What happened, such as `port.create.end`.
    pub fn event_type(&self) -> &str {
        &self.header.event_type
    }

    /// The priority.
    pub fn priority(&self) -> Priority {
        self.header.priority
    }

    /// The sender, such as `network.host-1`. It is empty if the sender gave none.
    pub fn publisher_id(&self) -> &str {
        &self.header.publisher_id
    }

    /// The event's id, which is the same on every topic. It is empty if the sender gave none.
    pub fn message_id(&self) -> &str {
        &self.header.message_id
    }

    /// When the notification was sent, by the sender's clock, if that can be read.
    pub fn timestamp(&self) -> Option<SystemTime> {
        self.header.time()
    }

    /// The event's data.
    pub fn payload<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        self.payload.parse().map_err(|error| Error::invalid("payload", error))
    }

    /// The context of the request that caused the event. It is parsed on each call.
    pub fn context(&self) -> Result<RequestContext, Error> {
        self.payload.context()
    }

    /// Whether the broker has delivered this notification before, to this or another listener.
    pub fn is_redelivered(&self) -> bool {
        self.redelivered
    }

    /// Tells the broker that the notification has been handled. Notifications may be acknowledged
    /// in any order.
    ///
    /// After an error, expect the notification again: the subscription has been interrupted or
    /// dropped since the delivery.
    pub async fn ack(mut self) -> Result<(), Error> {
        let Receipt { channel, tag, deadline, is_settled, .. } = &mut self.receipt;
        *is_settled = true;
        match timeout(*deadline, channel.basic_ack(*tag, BasicAckOptions::default())).await {
            Ok(sent) => sent.map_err(Error::broker),
            Err(_) => Err(Error::Timeout { method: "ack".into(), after: *deadline }),
        }
    }

    /// Gives the notification back to its queue after a second. Dropping it does the same.
    pub fn requeue(self) {}
}

/// Leaves out the payload and the context, which may be large or private.
impl fmt::Debug for Notification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notification")
            .field("event_type", &self.event_type())
            .field("priority", &self.priority())
            .field("publisher_id", &self.publisher_id())
            .field("message_id", &self.message_id())
            .finish_non_exhaustive()
    }
}

/// A delivery that the broker still holds. Dropping the receipt requeues the delivery.
pub(super) struct Receipt {
    channel: Channel,
    tag: u64,
    deadline: Duration,
    /// A receipt may be dropped on any thread.
    runtime: Handle,
    is_settled: bool,
}

impl Receipt {
    pub(super) fn new(channel: Channel, tag: u64, deadline: Duration) -> Self {
        Self { channel, tag, deadline, runtime: Handle::current(), is_settled: false }
    }

    /// Refuses the delivery for good. A dead-letter exchange gets it, if the queue has one.
    pub(super) async fn discard(mut self) -> Result<(), Error> {
        self.is_settled = true;
        let rejected = self.channel.basic_reject(self.tag, BasicRejectOptions { requeue: false });
        rejected.await.map_err(Error::broker)
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if self.is_settled {
            return;
        }
        let (channel, tag) = (self.channel.clone(), self.tag);
        self.runtime.spawn(async move {
            sleep(REQUEUE_DELAY).await;
            // This fails only on a closed channel, whose deliveries the broker has requeued.
            let _ = channel.basic_reject(tag, BasicRejectOptions { requeue: true }).await;
        });
    }
}
