//! oslo.messaging's notifications: the events that services publish for billing, auditing and
//! other services, such as `port.create.end`.
//!
//! A [`Notifier`] sends them and a [`Listener`] receives them. A service sends none unless its
//! `[oslo_messaging_notifications] driver` is `messaging` or `messagingv2`.
//!
//! ```no_run
//! use agent_rpc::notifications::{Listener, Notifier, Priority};
//! use agent_rpc::{Event, RequestContext, Transport};
//!
//! async fn relay(transport: &Transport) -> Result<(), agent_rpc::Error> {
//!     let notifier = Notifier::new(transport, "relay.host-1", ["audit"]);
//!     let mut events = Listener::new(["notifications"]).pool("relay").subscribe(transport)?;
//!     while let Some(event) = events.next().await {
//!         let Event::Message(notification) = event else { continue };
//!         let payload: serde_json::Value = notification.payload()?;
//!         let context: RequestContext = notification.context()?;
//!         notifier.notify(&context, Priority::Audit, notification.event_type(), &payload).await?;
//!         notification.ack().await?;
//!     }
//!     Ok(())
//! }
//! ```

mod listener;
pub(super) mod message;
mod notifier;
mod received;

pub use self::listener::Listener;
pub use self::notifier::Notifier;
pub use self::received::Notification;
use super::declare::short;
use super::topology::Exchange;
use crate::{Error, Settings};

/// The kind of a notification. Each priority of a topic is routed separately.
///
/// It prints in lower case, as in a queue's name, and parses in either case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = Error, parse_err_fn = unknown_priority)]
pub enum Priority {
    /// A record for auditors.
    Audit,
    /// Detail for developers.
    Debug,
    /// An ordinary event. Nearly all notifications have this priority.
    Info,
    /// A warning.
    Warn,
    /// A failed operation.
    Error,
    /// A failed service.
    Critical,
    /// A frequent measurement.
    Sample,
}

impl Priority {
    /// Every priority.
    pub const ALL: [Self; 7] = [
        Self::Audit,
        Self::Debug,
        Self::Info,
        Self::Warn,
        Self::Error,
        Self::Critical,
        Self::Sample,
    ];
}

fn unknown_priority(text: &str) -> Error {
    Error::invalid("priority", text)
}

/// How a [`Notifier`] writes its messages. A [`Listener`] reads both formats.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Format {
    /// Plain JSON, as the `messaging` driver sends.
    V1,
    /// JSON inside a versioned envelope, as the `messagingv2` driver sends.
    #[default]
    V2,
}

/// A topic of notifications, and its exchange. A string converts to a topic on the settings'
/// `control_exchange`. Services send on the topic `notifications` by default.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topic {
    name: String,
    exchange: Option<String>,
}

impl Topic {
    /// A topic on the settings' `control_exchange`.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), exchange: None }
    }

    /// The same topic on another service's exchange, such as `nova`.
    #[must_use]
    pub fn exchange(mut self, exchange: impl Into<String>) -> Self {
        self.exchange = Some(exchange.into());
        self
    }

    /// The exchange and routing key of one priority. The key is also the default queue's name.
    fn address(
        &self,
        settings: &Settings,
        priority: Priority,
    ) -> Result<(Exchange, String), Error> {
        let exchange = Exchange::topic(settings, self.exchange.as_deref());
        let key = format!("{}.{priority}", self.name);
        short(&exchange.name)?;
        short(&key)?;
        Ok((exchange, key))
    }
}

impl<T: Into<String>> From<T> for Topic {
    fn from(name: T) -> Self {
        Self::new(name)
    }
}
