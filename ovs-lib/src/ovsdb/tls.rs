//! TLS for `ssl:` endpoints.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::WebPkiSupportedAlgorithms;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme, client, crypto,
};

use super::Error;

/// A client's key and certificate, and the authority that it trusts.
///
/// As in Open vSwitch's own tools, the server's certificate must come from that authority, but
/// the name in it is not checked: `ovs-pki` issues certificates that name no host. The system's
/// authorities are not trusted. Certificates must be X.509 version 3.
#[derive(Clone)]
pub struct Tls(TlsConnector);

impl Tls {
    /// Reads three PEM files.
    pub fn load(key: &Path, certificate: &Path, ca_certificate: &Path) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        for authority in certificates(ca_certificate)? {
            roots.add(authority).map_err(|cause| unusable(ca_certificate, cause))?;
        }
        let chain = certificates(certificate)?;
        ParsedCertificate::try_from(&chain[0]).map_err(|cause| unusable(certificate, cause))?;
        // A PEM error may quote the file, so only I/O errors are passed on.
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| match cause {
            rustls::pki_types::pem::Error::Io(cause) => unusable(key, cause),
            _ => unusable(key, "it holds no unencrypted private key"),
        })?;

        // Newer rustls deprecates ring for its lack of post-quantum key exchange. The alternative
        // is a second, much larger C library in every program.
        #[allow(deprecated)]
        let provider = Arc::new(crypto::ring::default_provider());
        let verifier = IssuedBy { roots, algorithms: provider.signature_verification_algorithms };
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

impl std::fmt::Debug for Tls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

fn unusable(file: &Path, reason: impl ToString) -> Error {
    Error::Tls { file: file.into(), reason: reason.to_string() }
}

/// The certificates in a file, of which there is at least one.
fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let found: Vec<_> = CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .map_err(|cause| unusable(file, cause))?;
    if found.is_empty() { Err(unusable(file, "it holds no certificate")) } else { Ok(found) }
}

/// Makes every usual check of a server but that of its name.
#[derive(Debug)]
struct IssuedBy {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for IssuedBy {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        client::verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(end_entity)?,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
