//! What can go wrong.

use std::io;
use std::path::{Path, PathBuf};

use net_support::netlink;
use neutron_types::PortId;

/// Why a network could not be served or removed. Its message includes the cause.
///
/// Whatever was running before is left running where possible, and the call can be repeated.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot be used.
    #[error("{name} is unusable: {reason}")]
    Setting {
        /// Neutron's name for the setting.
        name: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// One of the network's servers makes no sense.
    #[error("cannot serve through port {port}: {reason}")]
    Server {
        /// The server's port.
        port: PortId,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// A file or directory could not be read or changed.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// What was tried.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The kernel refused a change to a namespace, device, address or route.
    #[error("cannot {action} {name}: {cause}")]
    Kernel {
        /// What was tried.
        action: &'static str,
        /// The thing that it was tried on.
        name: String,
        /// What the kernel said.
        cause: io::Error,
    },
    /// Open vSwitch could not be reached, or refused a change.
    #[error("cannot {action} {device} on the switch: {cause}")]
    Switch {
        /// What was tried.
        action: &'static str,
        /// The switch port.
        device: String,
        /// What the switch said.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// A program could not be started, signalled or stopped.
    #[error("{program} {problem}")]
    Process {
        /// The program's name.
        program: String,
        /// What happened, with what the program printed.
        problem: String,
    },
    /// Every port has its DHCP and DNS service, and only the metadata proxy is not right.
    #[error("the metadata proxy failed, though DHCP is served: {cause}")]
    Metadata {
        /// What went wrong with the proxy.
        cause: Box<Error>,
    },
    /// A failure of another crate's driver, which fits no other variant.
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl From<netlink::Error> for Error {
    fn from(netlink::Error { action, name, cause, .. }: netlink::Error) -> Self {
        Self::Kernel { action, name, cause }
    }
}

impl Error {
    pub(crate) fn file(action: &'static str, path: &Path, cause: impl Into<io::Error>) -> Self {
        Self::File { action, path: path.into(), cause: cause.into() }
    }

    pub(crate) fn kernel(
        action: &'static str,
        name: impl ToString,
        cause: impl Into<io::Error>,
    ) -> Self {
        Self::Kernel { action, name: name.to_string(), cause: cause.into() }
    }

    pub(crate) fn process(program: impl ToString, problem: impl ToString) -> Self {
        Self::Process { program: program.to_string(), problem: problem.to_string() }
    }
}
