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
            transport_url: Secret = "rabbit://" [secret_url],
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
    ($($(#[doc = $help:literal])+ $name:ident: $type:ty $(= $default:literal $([$($mark:tt)+])?)?,)*) => {
        crate::options! {
            pub(crate) struct RabbitGroup {
                oslo_messaging_rabbit {
                    $($(#[doc = $help])+ $name: $type $(= $default $([$($mark)+])?)?,)*
                }
            }
        }

        impl RabbitGroup {
            const NAMES: &[&str] = &[$(stringify!($name)),*];

            fn apply(self, rabbit: &mut RabbitOptions) {
                $(rabbit.$name = self.$name;)*
            }
        }
    };
}

agent_rpc::with_rabbit_options!(rabbit_options);

/// The settings for [`agent_rpc::Transport`].
pub fn broker_settings(config: &Config) -> Result<Settings, ConfigError> {
    let locate = |error: SettingsError| {
        let group = if RabbitGroup::NAMES.contains(&error.option) { RABBIT } else { "DEFAULT" };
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

    use crate::config::tests::load;

    #[test]
    fn only_the_names_of_the_host_and_the_process_differ_from_the_transports_defaults() {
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
