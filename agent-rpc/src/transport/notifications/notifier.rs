//! Sending notifications.

use futures_util::future::join_all;
use serde::Serialize;

use super::message::{self, Header};
use super::{Format, Priority, Topic};
use crate::transport::link::Outgoing;
use crate::transport::topology::Queue;
use crate::{Error, RequestContext, Transport};

/// Sends notifications to some topics.
///
/// As oslo.messaging does, a notifier declares the queue `<topic>.<priority>`, so that
/// notifications wait there for a listener. If no listener ever reads that queue, it grows until
/// a policy of the broker limits it.
///
/// If the queue is deleted, notifications are lost with no error until it is declared again, within
/// [`binding_check_interval`](crate::Settings::binding_check_interval).
#[derive(Debug, Clone)]
pub struct Notifier {
    transport: Transport,
    publisher_id: String,
    topics: Vec<Topic>,
    format: Format,
}

impl Notifier {
    /// A notifier that uses format 2. By custom, `publisher_id` is `<service>.<host>`.
    pub fn new(
        transport: &Transport,
        publisher_id: impl Into<String>,
        topics: impl IntoIterator<Item: Into<Topic>>,
    ) -> Self {
        Self {
            transport: transport.clone(),
            publisher_id: publisher_id.into(),
            topics: topics.into_iter().map(Into::into).collect(),
            format: Format::default(),
        }
    }

    /// The format of the messages.
    #[must_use]
    pub fn format(mut self, format: Format) -> Self {
        self.format = format;
        self
    }

    /// Sends a notification to every topic, and waits until the broker has it, for at most
    /// `rpc_response_timeout`. Only the [redacted](RequestContext::redacted) context is sent.
    ///
    /// A failure on one topic does not stop the other topics. The first failure is returned.
    pub async fn notify(
        &self,
        context: &RequestContext,
        priority: Priority,
        event_type: &str,
        payload: &impl Serialize,
    ) -> Result<(), Error> {
        if self.topics.is_empty() {
            return Err(Error::invalid("notifier", "it has no topic"));
        }
        let shared = &self.transport.shared;
        let (settings, header) =
            (&shared.settings, &Header::new(&self.publisher_id, event_type, priority));
        let sends = self.topics.iter().map(|topic| async move {
            let (exchange, key) = topic.address(settings, priority)?;
            let queue = Queue::notifications(&settings.rabbit, &key);
            // Each copy needs its own `_unique_id`, or oslo.messaging drops it as a repeat.
            let body = message::encode(header, context, payload, self.format)?;
            let message = Outgoing { queue: Some(&queue), ..Outgoing::new(&exchange, &key, &body) };
            shared.send(event_type, settings.rpc_response_timeout, message).await
        });
        join_all(sends).await.into_iter().collect()
    }
}
