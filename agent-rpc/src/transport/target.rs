//! Where messages go, and what a subscriber takes in.

use std::time::Duration;

use crate::{RemoteError, Version};

/// The receiver of a call or cast.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub(super) topic: String,
    pub(super) exchange: Option<String>,
    host: Option<String>,
    pub(super) namespace: Option<String>,
    pub(super) version: Version,
    pub(super) timeout: Option<Duration>,
}

impl Target {
    /// Any one server of a topic, at version 1.0 and with no namespace.
    pub fn new(topic: impl Into<String>) -> Self {
        let (topic, version) = (topic.into(), Version::default());
        Self { topic, exchange: None, host: None, namespace: None, version, timeout: None }
    }

    /// The server's exchange, such as `nova`, in place of the settings' `control_exchange`. A fanout
    /// ignores this, as each topic's fanout has an exchange of its own.
    pub fn exchange(mut self, exchange: impl Into<String>) -> Self {
        self.exchange = Some(exchange.into());
        self
    }

    /// Only the server on this host.
    pub fn host(mut self, host: impl Into<String>) -> Self {
        self.host = Some(host.into());
        self
    }

    /// The namespace of the method.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// The lowest version of the interface that will do.
    pub fn version(mut self, major: u16, minor: u16) -> Self {
        self.version = Version::new(major, minor);
        self
    }

    /// A fixed deadline, in place of the one in the settings.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    pub(super) fn routing_key(&self) -> String {
        match &self.host {
            Some(host) => format!("{}.{host}", self.topic),
            None => self.topic.clone(),
        }
    }
}

/// One of the three ways to listen to a topic.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// What is sent to all listeners of the topic.
    Fanout(String),
    /// What is sent to one host.
    Host {
        /// The topic.
        topic: String,
        /// The host.
        host: String,
    },
    /// What is sent to any one server of the topic. Each message taken from here is one that
    /// no other server sees.
    Shared(String),
}

impl Source {
    /// All three sources of a topic: what an oslo.messaging server listens to.
    pub fn all(topic: &str, host: &str) -> [Self; 3] {
        let [fanout, host] = Self::fanout_and_host(topic, host);
        [Self::Shared(topic.into()), host, fanout]
    }

    /// A topic's fanout and its queue for one host: what an agent listens to. Neutron's server
    /// sends nothing to the shared queue of an agent's topic.
    pub fn fanout_and_host(topic: &str, host: &str) -> [Self; 2] {
        [Self::Fanout(topic.into()), Self::Host { topic: topic.into(), host: host.into() }]
    }
}

/// The methods that a subscriber serves. Calls to any other are refused on its behalf.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub(super) exchange: Option<String>,
    namespace: Option<String>,
    version: Version,
    methods: Vec<String>,
}

impl Endpoint {
    /// These methods, at this version and every earlier minor one.
    pub fn new(version: Version, methods: &[&str]) -> Self {
        let methods = methods.iter().map(|&method| method.into()).collect();
        Self { exchange: None, namespace: None, version, methods }
    }

    /// The exchange that callers name, in place of the settings' `control_exchange`.
    ///
    /// A queue's name does not include the exchange. So servers of one topic share their requests,
    /// whichever exchanges they name.
    pub fn exchange(mut self, exchange: impl Into<String>) -> Self {
        self.exchange = Some(exchange.into());
        self
    }

    /// The namespace of the methods.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Health probes call a method that does not exist, and look for these words in the error.
    pub(super) fn refusal(
        &self,
        namespace: Option<&str>,
        version: Version,
        method: &str,
    ) -> Option<RemoteError> {
        if namespace != self.namespace.as_deref() || !self.version.serves(version) {
            let message = format!("Endpoint does not support RPC version {version}");
            Some(RemoteError::new("UnsupportedVersion", message))
        } else if !self.methods.iter().any(|known| known == method) {
            let message = format!("Endpoint does not support RPC method {method}");
            Some(RemoteError::new("NoSuchMethod", message))
        } else {
            None
        }
    }
}
