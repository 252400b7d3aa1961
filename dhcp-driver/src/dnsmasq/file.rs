//! The names in a server's directory.

pub(crate) const INTERFACE: &str = "interface";
pub(crate) const PID: &str = "pid";
pub(super) const HOST: &str = "host";
pub(super) const ADDN_HOSTS: &str = "addn_hosts";
pub(super) const OPTS: &str = "opts";
pub(super) const LEASES: &str = "leases";
/// Present until dnsmasq has read the files as they are, and let go of the leases that ended.
/// It holds a [`Reassigned`](super::leases::Reassigned).
pub(super) const UNREAD: &str = ".unread";
/// dnsmasq's pid, its start in milliseconds after boot, and a digest of its configuration file.
pub(super) const STARTED: &str = ".started";
/// When guests took their leases: a [`History`](super::history::History).
pub(super) const LEASED: &str = ".leased";
/// The agent's name for what the directory serves: a [`Seal`](super::Seal).
pub(super) const SEALED: &str = ".sealed";
