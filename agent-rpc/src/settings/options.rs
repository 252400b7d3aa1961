//! The `[oslo_messaging_rabbit]` options.

use std::path::PathBuf;
use std::str::FromStr;

use super::SettingsError;

/// Declares each option once, for the struct, its default and its setter.
macro_rules! options {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr,)*) => {
        /// The `[oslo_messaging_rabbit]` options, under their own names and with their defaults.
        ///
        /// Those that shape queues and exchanges must equal the server's.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub struct RabbitOptions {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Default for RabbitOptions {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl RabbitOptions {
            /// The names of all the options.
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            /// Sets an option from its text. A name that is not in [`Self::NAMES`] is ignored.
            pub fn set(&mut self, name: &str, text: &str) -> Result<(), SettingsError> {
                match name {
                    $(stringify!($name) => {
                        self.$name = OptionValue::parse(text.trim())
                            .map_err(|reason| SettingsError::new(stringify!($name), reason))?;
                    })*
                    _ => {}
                }
                Ok(())
            }
        }
    };
}

options! {
    /// Make the control exchange and the topic queues durable.
    amqp_durable_queues: bool = false,
    /// Have the broker delete the control exchange and the topic queues once they are unused.
    amqp_auto_delete: bool = false,
    /// Ask for mirrored classic queues.
    rabbit_ha_queues: bool = false,
    /// Make the topic queues quorum queues.
    rabbit_quorum_queue: bool = false,
    /// Make the reply and fanout queues quorum queues.
    rabbit_transient_quorum_queue: bool = false,
    /// Read each fanout from one stream that the whole cloud shares.
    rabbit_stream_fanout: bool = false,
    /// How often a quorum queue redelivers a message. 0 sets no limit.
    rabbit_quorum_delivery_limit: u32 = 0,
    /// How many messages a quorum queue holds in memory. 0 sets no limit.
    rabbit_quorum_max_memory_length: u32 = 0,
    /// How many bytes a quorum queue holds in memory. 0 sets no limit.
    rabbit_quorum_max_memory_bytes: u64 = 0,
    /// Seconds that an unused reply or fanout queue lives, and that a stream keeps a message.
    /// 0 is for ever.
    rabbit_transient_queues_ttl: u32 = 1800,
    /// Unacknowledged messages for each queue. 0 means 64; at most 256 are used.
    rabbit_qos_prefetch_count: u32 = 0,
    /// Have the broker cancel a consumer when its mirrored queue fails over.
    enable_cancel_on_failover: bool = false,
    /// Name the reply and fanout queues after `hostname` and `processname`, not at random.
    use_queue_manager: bool = false,
    /// The host's part of a queue manager name.
    hostname: Option<String> = None,
    /// The process's part of a queue manager name. No two processes on a host may share it.
    processname: Option<String> = None,
    /// The AMQP heartbeat, in seconds. A broker that is silent for twice as long is left.
    heartbeat_timeout_threshold: u16 = 60,
    /// How to log in.
    rabbit_login_method: LoginMethod = LoginMethod::AmqPlain,
    /// Seconds to wait after every broker has failed once.
    rabbit_retry_interval: u32 = 1,
    /// Seconds added to that wait after each further round.
    rabbit_retry_backoff: u32 = 2,
    /// The longest such wait, in seconds.
    rabbit_interval_max: u32 = 30,
    /// Not supported: any value is refused.
    kombu_compression: Option<String> = None,
    /// Use TLS 1.2 or 1.3.
    ssl: bool = false,
    /// The only authorities to trust, as PEM. Without it, the system's are trusted.
    ssl_ca_file: Option<PathBuf> = None,
    /// The client's certificate chain, as PEM.
    ssl_cert_file: Option<PathBuf> = None,
    /// The client's private key, as PEM. Without it, the key is read from `ssl_cert_file`.
    ssl_key_file: Option<PathBuf> = None,
    /// With `ssl_ca_file`, require the broker's certificate to name the host in the URL.
    ssl_enforce_hostname_verification: bool = true,
}

/// A SASL mechanism.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoginMethod {
    /// `AMQPLAIN`: user and password.
    AmqPlain,
    /// `PLAIN`: user and password.
    Plain,
    /// `EXTERNAL`: the TLS client certificate.
    External,
}

impl FromStr for LoginMethod {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        Self::parse(text).map_err(|reason| SettingsError::new("rabbit_login_method", reason))
    }
}

/// A type that an option can have. The error says what was expected.
trait OptionValue: Sized {
    fn parse(text: &str) -> Result<Self, &'static str>;
}

impl OptionValue for LoginMethod {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "AMQPLAIN" => Ok(Self::AmqPlain),
            "PLAIN" => Ok(Self::Plain),
            "EXTERNAL" => Ok(Self::External),
            _ => Err("must be AMQPLAIN, PLAIN or EXTERNAL"),
        }
    }
}

impl OptionValue for bool {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "1" | "on" | "yes" => Ok(true),
            "false" | "0" | "off" | "no" => Ok(false),
            _ => Err("must be true or false"),
        }
    }
}

impl<T: for<'a> From<&'a str>> OptionValue for Option<T> {
    fn parse(text: &str) -> Result<Self, &'static str> {
        Ok((!text.is_empty()).then(|| text.into()))
    }
}

macro_rules! whole_numbers {
    ($($type:ty),*) => {$(
        impl OptionValue for $type {
            fn parse(text: &str) -> Result<Self, &'static str> {
                text.parse().map_err(|_| "must be a whole number, neither negative nor too large")
            }
        }
    )*};
}

whole_numbers!(u16, u32, u64);
