//! TLS settings for the broker connection.

use std::sync::Arc;

use net_support::tls::{self, AnyName, PemError};
use rustls::{ClientConfig, RootCertStore, SupportedProtocolVersion, version};
use tokio_rustls::TlsConnector;

use crate::{RabbitOptions, SettingsError};

/// Reads the certificate files. It is called for each connection, so renewed ones are seen.
pub(crate) fn connector(options: &RabbitOptions) -> Result<Option<TlsConnector>, SettingsError> {
    if !options.ssl {
        return Ok(None);
    }
    let versions = versions(options)?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &options.ssl_ca_file {
        Some(path) => tls::certificates(path).map_err(unreadable("ssl_ca_file"))?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(SettingsError::new("ssl_ca_file", "no certificate authority to trust"));
    }
    let provider = tls::provider();
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(versions)
        .map_err(|error| SettingsError::new("ssl", error.to_string()))?;
    let builder = if options.ssl_enforce_hostname_verification {
        builder.with_root_certificates(roots)
    } else {
        let verifier = Arc::new(AnyName::new(roots, &provider));
        builder.dangerous().with_custom_certificate_verifier(verifier)
    };

    let config = match (&options.ssl_cert_file, &options.ssl_key_file) {
        (None, None) => builder.with_no_client_auth(),
        (None, Some(_)) => return Err(SettingsError::new("ssl_key_file", "needs ssl_cert_file")),
        (Some(chain), key) => {
            let path = key.as_ref().unwrap_or(chain);
            let chain = tls::certificates(chain).map_err(unreadable("ssl_cert_file"))?;
            let key = tls::private_key(path).map_err(unreadable("ssl_key_file"))?;
            builder.with_client_auth_cert(chain, key).map_err(|error| {
                SettingsError::new("ssl_key_file", format!("{}: {error}", path.display()))
            })?
        }
    };
    Ok(Some(Arc::new(config).into()))
}

fn unreadable(option: &'static str) -> impl Fn(PemError) -> SettingsError {
    move |error| SettingsError::new(option, error.to_string())
}

fn versions(
    options: &RabbitOptions,
) -> Result<&'static [&'static SupportedProtocolVersion], SettingsError> {
    static OLDEST_FIRST: [&SupportedProtocolVersion; 2] = [&version::TLS12, &version::TLS13];
    let index = |option, text: &Option<String>, default: usize| match text.as_deref() {
        None => Ok(default),
        Some("1.2") => Ok(0),
        Some("1.3") => Ok(1),
        Some(_) => Err(SettingsError::new(option, "must be 1.2 or 1.3")),
    };
    let oldest = index("tls_minimum_version", &options.tls_minimum_version, 0)?;
    let newest = index("tls_maximum_version", &options.tls_maximum_version, 1)?;
    if oldest > newest {
        return Err(SettingsError::new("tls_minimum_version", "is above tls_maximum_version"));
    }
    Ok(&OLDEST_FIRST[oldest..=newest])
}

#[cfg(test)]
mod tests {
    use rustls::ProtocolVersion::{TLSv1_2, TLSv1_3};

    use super::*;

    #[test]
    fn only_the_versions_in_the_range_are_offered() {
        let offered = |oldest: Option<&str>, newest: Option<&str>| {
            let options = RabbitOptions {
                tls_minimum_version: oldest.map(String::from),
                tls_maximum_version: newest.map(String::from),
                ..RabbitOptions::default()
            };
            let versions = versions(&options).map_err(|error| error.option);
            versions.map(|all| Vec::from_iter(all.iter().map(|it| it.version)))
        };
        assert_eq!(offered(None, None), Ok(vec![TLSv1_2, TLSv1_3]));
        assert_eq!(offered(Some("1.3"), None), Ok(vec![TLSv1_3]));
        assert_eq!(offered(None, Some("1.2")), Ok(vec![TLSv1_2]));
        assert_eq!(offered(Some("1.3"), Some("1.2")), Err("tls_minimum_version"));
        assert_eq!(offered(None, Some("1.1")), Err("tls_maximum_version"));
    }
}
