//! What can go wrong with the database.

use std::time::Duration;

/// A failure of the OVSDB client.
///
/// A transaction that ends in [`Timeout`](Self::Timeout) or
/// [`Disconnected`](Self::Disconnected) may or may not have been committed. It is never sent
/// again: look at the replica, and plan afresh.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Text that is not an [`Endpoint`](super::Endpoint).
    #[error("{text:?} is not an OVSDB endpoint: {reason}")]
    #[non_exhaustive]
    Endpoint {
        /// The text.
        text: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// A key or certificate cannot be used.
    #[error("cannot use {} for TLS: {reason}", file.display())]
    #[non_exhaustive]
    Tls {
        /// The file that holds it.
        file: std::path::PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The server could not be reached in time. Nothing was sent, or will be.
    #[error("OVSDB at {endpoint} is unavailable: {cause}")]
    #[non_exhaustive]
    Unavailable {
        /// Where the server, or each of a cluster's servers, should be.
        endpoint: String,
        /// Why the last attempt to reach each failed.
        cause: String,
    },
    /// A transaction was sent, and not answered in time.
    #[error("OVSDB did not answer a transaction within {0:?}")]
    Timeout(Duration),
    /// A transaction was sent, and the connection broke before the answer.
    #[error("the OVSDB connection broke during a transaction")]
    Disconnected,
    /// A transaction holds something that OVSDB cannot store. It was not sent.
    #[error("invalid OVSDB transaction: {0}")]
    Invalid(String),
    /// The server refused a transaction, which changed nothing.
    #[error("OVSDB refused {operation}: {error}: {details}")]
    #[non_exhaustive]
    Refused {
        /// The operation at fault, such as `insert on Port`, or `the transaction`.
        operation: String,
        /// The class of error, such as `constraint violation`.
        error: String,
        /// The server's explanation.
        details: String,
    },
    /// The server sent something that the protocol or the schema does not allow.
    #[error("malformed OVSDB message: {0}")]
    Protocol(String),
    /// A table or a row does not fit the type that the caller gave for it.
    #[error("OVSDB data does not fit its type: {0}")]
    Mismatch(String),
    /// The database has no root row: nothing has run `ovs-vsctl init`.
    #[error("the Open_vSwitch database is not initialized")]
    Uninitialized,
    /// A change was committed, but `ovs-vswitchd` did not confirm it in time.
    #[error("ovs-vswitchd did not apply a committed change within {0:?}; is it running?")]
    NotApplied(Duration),
}

impl Error {
    pub(super) fn protocol(cause: impl ToString) -> Self {
        Self::Protocol(cause.to_string())
    }
}
