//! The circumstances in which a daemon is put right.

use neutron_types::NetworkId;

use crate::netns::Namespace;
use crate::process::Supervisor;

/// How much a pass checks. A pass is one call that puts one network right.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CheckDepth {
    /// Only the daemons and their files. The namespace is assumed to be as the last pass left it.
    FilesOnly,
    /// The namespace and its devices too.
    Inspect,
    /// As `Inspect`, but a device that the network does not account for stays.
    Restore,
    /// As `Inspect`, and dnsmasq is replaced in any case.
    Restart,
}

/// The circumstances of one pass over one network.
pub(crate) struct Pass {
    pub(crate) network: NetworkId,
    pub(crate) depth: CheckDepth,
    pub(crate) namespace: Namespace,
    /// Whether the namespace has no sockets, and so no unknown daemon. This saves a search of
    /// `/proc`.
    pub(crate) namespace_is_vacant: bool,
    pub(crate) supervisor: Supervisor,
}
