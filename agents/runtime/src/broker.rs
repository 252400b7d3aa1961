//! oslo.messaging's options, and the transport settings that they make.

use std::path::PathBuf;
use std::time::Duration;

use agent_rpc::{LoginMethod, RabbitOptions, Settings, SettingsError};

use crate::{Config, ConfigError, Secret};

const RABBIT: &str = "oslo_messaging_rabbit";

crate::options! {
    /// How to reach the broker, and the shape of its queues.
    pub(crate) struct BrokerOptions {
        DEFAULT {
            /// The brokers: `rabbit://user:password@host:port,.../vhost`. A query may follow,
            /// with options of `[oslo_messaging_rabbit]`.
            transport_url: Secret = "rabbit://" [secret],
            /// The exchange that the server uses.
            control_exchange: String = "neutron",
            /// The time allowed for a call. Each timeout doubles it for that method.
            rpc_response_timeout: Duration = 60,
            /// Where that doubling stops.
            rpc_response_max_timeout: Duration = 600,
        }
    }
}

/// Declares the options, and copies each to the field of the same name.
macro_rules! rabbit_options {
    ($($(#[doc = $help:literal])+ $name:ident: $type:ty $(= $default:literal $([$mark:ident])?)?,)*) => {
        crate::options! {
            pub(crate) struct RabbitGroup {
                oslo_messaging_rabbit {
                    $($(#[doc = $help])+ $name: $type $(= $default $([$mark])?)?,)*
                }
            }
        }

        impl RabbitGroup {
            fn apply(self, rabbit: &mut RabbitOptions) {
                $(rabbit.$name = self.$name;)*
            }
        }
    };
}

rabbit_options! {
    /// Durable topic queues. It must equal the server's.
    amqp_durable_queues: bool = false,
    /// Topic queues that go when unused. It must equal the server's.
    amqp_auto_delete: bool = false,
    /// Mirrored classic queues. It must equal the server's.
    rabbit_ha_queues: bool = false,
    /// Quorum topic queues. It must equal the server's.
    rabbit_quorum_queue: bool = false,
    /// Quorum reply and fanout queues. It must equal the server's.
    rabbit_transient_quorum_queue: bool = false,
    /// Streams for fanouts. It must equal the server's.
    rabbit_stream_fanout: bool = false,
    /// A quorum queue's limit on redeliveries, or 0 for none.
    rabbit_quorum_delivery_limit: u32 = 0,
    /// A quorum queue's limit on messages in memory, or 0 for none.
    rabbit_quorum_max_memory_length: u32 = 0,
    /// A quorum queue's limit on bytes in memory, or 0 for none.
    rabbit_quorum_max_memory_bytes: u64 = 0,
    /// Seconds until an unused reply or fanout queue expires, or 0 for never.
    rabbit_transient_queues_ttl: u32 = 1800,
    /// The prefetch window of each queue, or 0 for the agent's own choice.
    rabbit_qos_prefetch_count: u32 = 0,
    /// Consume afresh when a mirrored queue fails over.
    enable_cancel_on_failover: bool = false,
    /// Give the reply and fanout queues fixed names, made of `hostname` and `processname`.
    use_queue_manager: bool = false,
    /// The host in those names.
    hostname: Option<String> = "" [system_hostname],
    /// The process in those names. The default is upstream's name for the agent.
    processname: Option<String>,
    /// The AMQP heartbeat timeout, in seconds.
    heartbeat_timeout_threshold: u16 = 60,
    /// `AMQPLAIN`, `PLAIN` or `EXTERNAL`.
    rabbit_login_method: LoginMethod = "AMQPLAIN",
    /// The first pause between rounds of connection attempts, in seconds.
    rabbit_retry_interval: u32 = 1,
    /// How many seconds longer each further pause is.
    rabbit_retry_backoff: u32 = 2,
    /// The longest pause, in seconds.
    rabbit_interval_max: u32 = 30,
    /// Refused if set: messages are never compressed.
    kombu_compression: Option<String>,
    /// Connect with TLS.
    ssl: bool = false,
    /// The CA of the brokers' certificates. The default is the system's trust store.
    ssl_ca_file: Option<PathBuf>,
    /// Our certificate, if the broker asks for one.
    ssl_cert_file: Option<PathBuf>,
    /// Its key, if that is in a file of its own.
    ssl_key_file: Option<PathBuf>,
    /// Check that the broker's certificate has the host name in `transport_url`.
    ssl_enforce_hostname_verification: bool = true,
}

/// The settings for [`agent_rpc::Transport`].
pub fn broker_settings(config: &Config) -> Result<Settings, ConfigError> {
    let locate = |error: SettingsError| {
        let group = if RabbitOptions::NAMES.contains(&error.option) { RABBIT } else { "DEFAULT" };
        config.error(group, error.option, error.reason)
    };
    let options: BrokerOptions = config.read()?;
    let program = config.program().name;

    let mut settings = Settings::new(options.transport_url.expose().parse().map_err(locate)?);
    settings.control_exchange = options.control_exchange;
    settings.rpc_response_timeout = options.rpc_response_timeout;
    settings.rpc_response_max_timeout = options.rpc_response_max_timeout;
    settings.connection_name = format!("{program}:{}", std::process::id());
    config.read::<RabbitGroup>()?.apply(&mut settings.rabbit);
    settings.rabbit.processname.get_or_insert_with(|| program.to_owned());
    settings.check().map_err(locate)?;
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;
    use crate::config::tests::load;

    #[test]
    fn every_option_of_the_transport_is_declared_with_its_default() {
        assert_eq!(RabbitGroup::DECLARED.len(), RabbitOptions::NAMES.len());
        let mut rabbit = broker_settings(&load(&[""]).unwrap()).unwrap().rabbit;
        assert_eq!(rabbit.processname.take().unwrap(), "neutron-test-agent");
        assert_eq!(rabbit.hostname.take(), crate::config::system_hostname().ok());
        assert_eq!(rabbit, RabbitOptions::default());
    }

    #[test]
    fn what_the_transport_refuses_is_located() {
        for (text, place) in [
            ("[DEFAULT]\ntransport_url = kafka://u:hunter2@h", ":2: [DEFAULT] transport_url: "),
            ("[oslo_messaging_rabbit]\n\nrabbit_stream_fanout = 1", ":3: [oslo_messaging_rabbit] "),
        ] {
            let error = broker_settings(&load(&[text]).unwrap()).unwrap_err().to_string();
            assert!(error.contains(place) && !error.contains("hunter2"), "{error}");
        }
    }
}
