//! The options for reaching Open vSwitch, and the client settings that they make.

mod manager;

use std::path::PathBuf;
use std::time::Duration;

use ovs_lib::ovsdb::{self, Client, Endpoint, Tls};

use crate::{Config, ConfigError};

crate::options! {
    /// How to reach Open vSwitch.
    pub struct OvsdbOptions {
        ovs {
            /// The bridge that ports are plugged into.
            integration_bridge: String = "br-int",
            /// `system` for the kernel's datapath, or `netdev` for the userspace one.
            datapath_type: String = "system",
            /// The switch's database, as `tcp:ADDRESS:PORT`, `unix:PATH` or `ssl:ADDRESS:PORT`.
            ovsdb_connection: Endpoint = "tcp:127.0.0.1:6640",
            /// The time allowed for a transaction.
            ovsdb_timeout: Duration = 10,
            /// Our private key, for an `ssl:` connection.
            ssl_key_file: Option<PathBuf>,
            /// Our certificate, for an `ssl:` connection.
            ssl_cert_file: Option<PathBuf>,
            /// The CA that signed the database's certificate, for an `ssl:` connection.
            ssl_ca_cert_file: Option<PathBuf>,
        }
    }
}

/// How to connect to the switch's database.
#[derive(Debug, Clone)]
pub struct OvsdbSettings {
    endpoint: Endpoint,
    options: ovsdb::Options,
}

impl OvsdbSettings {
    /// Checks the [`OvsdbOptions`], and reads any TLS files that they name.
    pub fn read(config: &Config) -> Result<Self, ConfigError> {
        let read: OvsdbOptions = config.read()?;
        if !["system", "netdev"].contains(&read.datapath_type.as_str()) {
            return Err(config.error("ovs", "datapath_type", "it must be system or netdev"));
        }
        if read.ovsdb_timeout.is_zero() {
            return Err(config.error("ovs", "ovsdb_timeout", "it must be more than 0"));
        }
        let mut options = ovsdb::Options::default().timeout(read.ovsdb_timeout);
        if matches!(read.ovsdb_connection, Endpoint::Ssl(..)) {
            let file = |name, path: Option<PathBuf>| {
                path.ok_or_else(|| config.error("ovs", name, "an ssl: ovsdb_connection needs it"))
            };
            let key = file("ssl_key_file", read.ssl_key_file)?;
            let certificate = file("ssl_cert_file", read.ssl_cert_file)?;
            let authority = file("ssl_ca_cert_file", read.ssl_ca_cert_file)?;
            options = options.tls(Tls::load(&key, &certificate, &authority).map_err(|error| {
                let name = match &error {
                    ovsdb::Error::Tls { file, .. } if *file == authority => "ssl_ca_cert_file",
                    ovsdb::Error::Tls { file, .. } if *file == certificate => "ssl_cert_file",
                    _ => "ssl_key_file",
                };
                config.error("ovs", name, error)
            })?);
        }
        Ok(Self { endpoint: read.ovsdb_connection, options })
    }

    /// Where the database is.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// A client for a daemon.
    ///
    /// If its address is a loopback TCP one that does not answer, while the database's own socket
    /// does, a Manager record for that address is added.
    pub fn connect(&self) -> Client {
        let client = self.connect_passively();
        manager::ensure_listener(&client);
        client
    }

    /// A client that adds no Manager record, as a dry run needs.
    pub fn connect_passively(&self) -> Client {
        Client::with_options(self.endpoint.clone(), self.options.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::load;

    #[test]
    fn an_ssl_connection_needs_three_readable_files() {
        let error = |text: &str| {
            let file = format!("[ovs]\novsdb_connection = ssl:127.0.0.1:6640\n{text}");
            OvsdbSettings::read(&load(&[&file]).unwrap()).unwrap_err().to_string()
        };
        assert!(error("").starts_with("not set: [ovs] ssl_key_file: "));
        let missing =
            error("ssl_key_file = /no/k\nssl_cert_file = /no/c\nssl_ca_cert_file = /no/a");
        assert!(missing.contains(":5: [ovs] ssl_ca_cert_file: "), "{missing}");
    }
}
