//! TLS for `ssl:` endpoints.

use std::io;
use std::path::Path;
use std::sync::Arc;

use net_support::tls::{AnyName, PemError, certificates, private_key, provider};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::Error;

/// A client's key and certificate, and the authority that it trusts.
///
/// As in Open vSwitch's own tools, the server's certificate must come from that authority, but
/// the name in it is not checked: `ovs-pki` issues certificates that name no host. The system's
/// authorities are not trusted. Certificates must be X.509 version 3.
#[derive(Clone, derive_more::Debug)]
#[debug("Tls {{ .. }}")]
pub struct Tls(TlsConnector);

impl Tls {
    /// Reads three PEM files.
    pub fn load(key: &Path, certificate: &Path, ca_certificate: &Path) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        for authority in certificates(ca_certificate).map_err(unreadable)? {
            roots.add(authority).map_err(|cause| unusable(ca_certificate, cause))?;
        }
        let chain = certificates(certificate).map_err(unreadable)?;
        ParsedCertificate::try_from(&chain[0]).map_err(|cause| unusable(certificate, cause))?;
        let secret = private_key(key).map_err(unreadable)?;

        let provider = provider();
        let verifier = AnyName::new(roots, &provider);
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder
                    .dangerous()
                    .with_custom_certificate_verifier(Arc::new(verifier))
                    .with_client_auth_cert(chain, secret)
            })
            .map_err(|cause| unusable(key, cause))?;
        Ok(Self(Arc::new(config).into()))
    }

    pub(super) async fn connect(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        self.0.connect(stream.peer_addr()?.ip().into(), stream).await
    }
}

fn unusable(file: &Path, reason: impl ToString) -> Error {
    Error::Tls { file: file.into(), reason: reason.to_string() }
}

fn unreadable(error: PemError) -> Error {
    unusable(&error.file, error.reason)
}
