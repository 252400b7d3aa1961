//! How a connection or a request fails.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::flow::InvalidFlow;
use crate::openflow::SwitchError;
use crate::openflow::codec::DecodeError;

/// A failure of a connection, or of one request on it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A socket could not be opened, read or written.
    #[error("OpenFlow socket {address}: {cause}")]
    #[non_exhaustive]
    Io {
        /// The socket's path or address.
        address: Arc<str>,
        /// What the system said.
        cause: Arc<io::Error>,
    },
    /// The switch closed the connection.
    #[error("the switch closed the OpenFlow connection")]
    Closed,
    /// The switch made no progress for this long, and the connection was closed.
    #[error("the switch did not answer OpenFlow within {0:?}")]
    Timeout(Duration),
    /// The other end does not speak OpenFlow 1.4.
    #[error("the bridge does not offer OpenFlow 1.4: add OpenFlow14 to its protocols")]
    Version,
    /// The switch sent something malformed, and the connection was closed.
    #[error("the switch sent a bad OpenFlow message: {0}")]
    Malformed(DecodeError),
    /// The answer to one request went past this many bytes, and the connection was closed.
    #[error("the switch's answer to an OpenFlow request is longer than {0} bytes")]
    ReplyTooLong(usize),
    /// The switch refused a request, none of which took effect.
    #[error("the switch refused {request}: {reason}")]
    #[non_exhaustive]
    Refused {
        /// What was asked; for a commit, the change at fault in `ovs-ofctl` syntax.
        request: String,
        /// For a commit, the position of the change at fault.
        index: Option<usize>,
        /// What the switch said.
        reason: SwitchError,
    },
    /// A request cannot be encoded, and none of it took effect.
    #[error("cannot send {request}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// What was asked; for a commit, the change at fault in `ovs-ofctl` syntax.
        request: String,
        /// For a commit, the position of the change at fault.
        index: Option<usize>,
        /// What is wrong with it.
        reason: InvalidFlow,
    },
    /// A flow to be synchronised, given as text, is in none of the scope's tables.
    #[error("the flow {0} is outside the tables being synchronised")]
    OutOfScope(String),
}

impl Error {
    /// Whether the connection is gone, and not merely one request refused. A change that was under
    /// way has then been applied either whole or not at all.
    pub fn is_disconnect(&self) -> bool {
        !matches!(self, Self::Refused { .. } | Self::Invalid { .. } | Self::OutOfScope(_))
    }

    pub(super) fn io(address: &str, cause: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match cause.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed,
            _ => Self::Io { address: address.into(), cause: Arc::new(cause) },
        }
    }
}
