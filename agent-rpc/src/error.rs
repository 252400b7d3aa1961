//! What can go wrong with a message.

use std::time::Duration;

/// Why a call, a cast or a subscription failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No broker took the message before its deadline. It was not sent.
    #[error("no broker is available: {0}")]
    Unavailable(String),
    /// The connection or channel failed. A request may or may not have been carried out.
    #[error("lost the broker: {0}")]
    Broker(String),
    /// No queue exists for the topic: its server has never run.
    #[error("no server listens on {0}")]
    NoServer(String),
    /// The deadline passed. The request may still be carried out.
    #[error("no answer to {method} within {after:?}")]
    Timeout {
        /// The method.
        method: String,
        /// The time allowed.
        after: Duration,
    },
    /// The other side raised an exception.
    #[error(transparent)]
    Remote(#[from] RemoteError),
    /// A queue or exchange exists in another shape than the settings give it.
    #[error("{object} exists with other settings; set {options} as on the server ({detail})")]
    Mismatch {
        /// The queue or exchange.
        object: String,
        /// The options that decide the property that differs.
        options: &'static str,
        /// The broker's own words.
        detail: String,
    },
    /// A message is over the limit in the settings.
    #[error("a message of {size} bytes is over the limit of {limit}")]
    TooLarge {
        /// Its size in bytes.
        size: usize,
        /// The limit in bytes.
        limit: usize,
    },
    /// A message, or a name in it, could not be read or written.
    #[error("invalid {what}: {reason}")]
    Invalid {
        /// What was being read or written.
        what: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The transport has been closed.
    #[error("the transport is closed")]
    Closed,
}

impl Error {
    /// Whether the other side raised an exception of this class, such as `PortNotFound`.
    pub fn is_remote(&self, class: &str) -> bool {
        matches!(self, Self::Remote(error) if error.class == class)
    }

    pub(crate) fn invalid(what: impl Into<String>, reason: impl ToString) -> Self {
        Self::Invalid { what: what.into(), reason: excerpt(&reason.to_string()) }
    }

    pub(crate) fn broker(cause: impl ToString) -> Self {
        Self::Broker(cause.to_string())
    }
}

/// An exception that crossed the wire.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("the server raised {}: {}", excerpt(.class), excerpt(.message))]
#[non_exhaustive]
pub struct RemoteError {
    /// The exception's class, without its module.
    pub class: String,
    /// The Python module that defines the class.
    #[serde(default)]
    pub module: String,
    /// The exception's text.
    #[serde(default)]
    pub message: String,
}

impl RemoteError {
    /// An exception to answer a call with.
    pub fn new(class: impl Into<String>, message: impl Into<String>) -> Self {
        let module = "oslo_messaging.rpc.dispatcher".into();
        Self { class: class.into(), module, message: message.into() }
    }
}

/// The start of a text that may quote a tenant, made fit for one line of a log.
pub(crate) fn excerpt(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
