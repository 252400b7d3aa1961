//! The parts of a rustls client that rustls does not bring: PEM files whose errors are safe to
//! log, and a verifier for servers whose certificates name no host.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, RootCertStore, SignatureScheme, client};

/// A PEM file that cannot be used. The message never quotes the file, which may hold a key.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", file.display())]
#[non_exhaustive]
pub struct PemError {
    /// The file's path.
    pub file: PathBuf,
    /// What is wrong with the file.
    pub reason: PemFault,
}

/// What is wrong with a PEM file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PemFault {
    /// The file cannot be read.
    #[error(transparent)]
    Io(io::Error),
    /// The file has no certificate, or has a malformed section.
    #[error("it holds no certificate")]
    NoCertificate,
    /// The file has no key, or only an encrypted or malformed one.
    #[error("it holds no unencrypted private key")]
    NoKey,
}

impl PemError {
    /// The parser's errors can quote the file, so only I/O errors are passed on.
    fn new(file: &Path, cause: pem::Error, otherwise: PemFault) -> Self {
        let reason =
            if let pem::Error::Io(cause) = cause { PemFault::Io(cause) } else { otherwise };
        Self { file: file.into(), reason }
    }
}

/// Reads the certificates in a PEM file. The list is never empty.
pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, PemError> {
    CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|cause| PemError::new(file, cause, PemFault::NoCertificate))
}

/// Reads the first private key in a PEM file.
pub fn private_key(file: &Path) -> Result<PrivateKeyDer<'static>, PemError> {
    PrivateKeyDer::from_pem_file(file).map_err(|cause| PemError::new(file, cause, PemFault::NoKey))
}

/// The cryptography of `ring`.
///
/// Newer rustls deprecates ring for its lack of post-quantum key exchange. The alternative is a
/// second, much larger C library in every program.
#[allow(deprecated)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

/// Verifies a server's chain of certificates and its signatures, but not its name.
#[derive(Debug)]
pub struct AnyName {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl AnyName {
    /// Trusts every server whose certificate comes from one of `roots`.
    pub fn new(roots: RootCertStore, provider: &CryptoProvider) -> Self {
        Self { roots, algorithms: provider.signature_verification_algorithms }
    }
}

impl ServerCertVerifier for AnyName {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_names_the_file_but_does_not_quote_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in ["", "-----BEGIN hunter2\n", "-----BEGIN hunter2-----\nhunter2\n"] {
            std::fs::write(&file, text).unwrap();
            let path = file.path().display();
            let error = certificates(file.path()).unwrap_err();
            assert_eq!(error.to_string(), format!("{path}: it holds no certificate"));
            let error = private_key(file.path()).unwrap_err();
            assert_eq!(error.to_string(), format!("{path}: it holds no unencrypted private key"));
        }
        let missing = private_key(&file.path().with_extension("missing")).unwrap_err();
        assert!(matches!(missing.reason, PemFault::Io(_)), "{missing}");
    }
}
