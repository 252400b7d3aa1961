//! What a [`Transport`](crate::Transport) needs to know.

mod options;
mod url;

use std::time::Duration;

pub use options::{LoginMethod, RabbitOptions};
pub(crate) use url::Broker;
pub use url::TransportUrl;

/// How to reach the broker, and how to behave there.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The brokers. Options in its query override those in `rabbit`.
    pub url: TransportUrl,
    /// The exchange for calls, casts and notifications that name no other: `neutron`.
    pub control_exchange: String,
    /// How long a call may take: 60 s. Each timeout doubles it for that method.
    pub rpc_response_timeout: Duration,
    /// Where that doubling stops: 600 s.
    pub rpc_response_max_timeout: Duration,
    /// The name under which the broker lists the connection.
    pub connection_name: String,
    /// The largest incoming cast, call or notification, in bytes: 16 MiB. A larger one counts as a gap.
    pub max_request_size: usize,
    /// The largest reply, in bytes: 128 MiB. A larger one fails its call.
    pub max_reply_size: usize,
    /// How long a subscribed topic may be silent before its binding is checked: 60 s.
    pub binding_check_interval: Duration,
    /// The `[oslo_messaging_rabbit]` options.
    pub rabbit: RabbitOptions,
}

impl Settings {
    /// The default settings for these brokers.
    pub fn new(url: TransportUrl) -> Self {
        Self {
            url,
            control_exchange: "neutron".into(),
            rpc_response_timeout: Duration::from_secs(60),
            rpc_response_max_timeout: Duration::from_secs(600),
            connection_name: env!("CARGO_PKG_NAME").into(),
            max_request_size: 16 << 20,
            max_reply_size: 128 << 20,
            binding_check_interval: Duration::from_secs(60),
            rabbit: RabbitOptions::default(),
        }
    }

    /// Makes the checks that [`Transport::connect`](crate::Transport::connect) does, which
    /// include reading the TLS files, without a runtime.
    pub fn check(&self) -> Result<(), SettingsError> {
        crate::transport::tls::connector(&self.clone().resolve()?.rabbit).map(drop)
    }

    /// These settings, changed for a tool that runs beside the daemon that these settings are for.
    ///
    /// Under `use_queue_manager` the tool and the daemon would read one reply queue, and each get half of the replies.
    #[must_use]
    pub fn with_own_queues(mut self) -> Self {
        self.rabbit.use_queue_manager = false;
        self.url.options.retain(|(name, _)| name != "use_queue_manager");
        self
    }

    /// Applies the URL's options, and refuses what cannot work.
    pub(crate) fn resolve(mut self) -> Result<Self, SettingsError> {
        for (name, value) in &self.url.options {
            self.rabbit.set(name, value)?;
        }
        let rabbit = &self.rabbit;
        let quorum = rabbit.rabbit_quorum_queue || rabbit.rabbit_transient_quorum_queue;
        let needed_by_manager = "must be set when use_queue_manager is";
        let faults = [
            (
                quorum && rabbit.rabbit_ha_queues,
                "rabbit_ha_queues",
                "cannot be combined with quorum queues",
            ),
            (
                rabbit.rabbit_stream_fanout && !rabbit.rabbit_transient_quorum_queue,
                "rabbit_stream_fanout",
                "needs rabbit_transient_quorum_queue",
            ),
            (rabbit.use_queue_manager && rabbit.hostname.is_none(), "hostname", needed_by_manager),
            (
                rabbit.use_queue_manager && rabbit.processname.is_none(),
                "processname",
                needed_by_manager,
            ),
            (rabbit.kombu_compression.is_some(), "kombu_compression", "is not supported"),
            (
                !(1..=255).contains(&self.control_exchange.len()),
                "control_exchange",
                "must be 1 to 255 bytes long",
            ),
            (self.rpc_response_timeout.is_zero(), "rpc_response_timeout", "must not be 0"),
        ];
        match faults.into_iter().find(|(faulty, ..)| *faulty) {
            Some((_, option, reason)) => Err(SettingsError::new(option, reason)),
            None => Ok(self),
        }
    }
}

/// An option whose value cannot be used. It never holds a password.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{option}: {reason}")]
#[non_exhaustive]
pub struct SettingsError {
    /// The option's name.
    pub option: &'static str,
    /// What is wrong with it.
    pub reason: String,
}

impl SettingsError {
    pub(crate) fn new(option: &'static str, reason: impl Into<String>) -> Self {
        Self { option, reason: reason.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(query: &str) -> Result<Settings, SettingsError> {
        let mut settings = Settings::new(format!("rabbit://u:p@h/v?{query}").parse()?);
        settings.rabbit.ssl_ca_file = Some("/from/file".into());
        settings.resolve()
    }

    #[test]
    fn the_query_overrides_options_unless_its_value_is_empty() {
        let rabbit = resolve("ssl=1&ssl_version=TLSv1_2&ssl_ca_file=").unwrap().rabbit;
        assert!(rabbit.ssl);
        assert_eq!(rabbit.ssl_ca_file, Some("/from/file".into()));
        let rabbit = resolve("ssl=0&ssl_ca_file=%2Fca").unwrap().rabbit;
        assert!(!rabbit.ssl);
        assert_eq!(rabbit.ssl_ca_file, Some("/ca".into()));
    }

    #[test]
    fn what_cannot_work_is_refused_by_name() {
        for (query, option) in [
            ("ssl=perhaps", "ssl"),
            ("rabbit_transient_queues_ttl=-1", "rabbit_transient_queues_ttl"),
            ("rabbit_login_method=RABBIT-CR-DEMO", "rabbit_login_method"),
            ("rabbit_ha_queues=1&rabbit_quorum_queue=1", "rabbit_ha_queues"),
            ("rabbit_stream_fanout=1", "rabbit_stream_fanout"),
            ("use_queue_manager=1&hostname=h", "processname"),
            ("kombu_compression=gzip", "kombu_compression"),
        ] {
            assert_eq!(resolve(query).unwrap_err().option, option);
        }
    }
}
