//! One dnsmasq: its files, its command line and its leases.

mod arguments;
mod client;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hosts;
mod instance;
mod leases;
mod log;
mod options;
mod plan;
mod provenance;
#[cfg(test)]
mod tests;
mod text;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(crate) use instance::Instance;
pub(crate) use plan::{DnsmasqPlan, Running};

use crate::Settings;
use crate::scope::{Omission, ServerScope};

/// The names in a server's directory.
pub(crate) mod file {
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
}

/// The files that dnsmasq reads again on SIGHUP.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Tables {
    host: String,
    addn_hosts: String,
    opts: String,
}

impl Tables {
    /// `previous` is the `host` file that these will replace.
    fn render(
        scope: &ServerScope<'_>,
        settings: &Settings,
        previous: &str,
        omissions: &mut Vec<Omission>,
    ) -> Self {
        let (host, addn_hosts) = hosts::render(scope, &settings.dnsmasq, previous, omissions);
        Self { host, addn_hosts, opts: options::render(scope, settings, omissions) }
    }

    fn files(&self, directory: &Path) -> [(PathBuf, &str); 3] {
        [(file::ADDN_HOSTS, &self.addn_hosts), (file::OPTS, &self.opts), (file::HOST, &self.host)]
            .map(|(name, text)| (directory.join(name), text.as_str()))
    }
}

/// Whether two versions of a table say the same. Each line begins with the MAC, address or tag
/// that it is about, and order matters only among lines that begin alike.
fn same_table(one: &str, other: &str) -> bool {
    fn by_subject(text: &str) -> BTreeMap<Option<&str>, Vec<&str>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for line in text.lines() {
            groups.entry(line.split([',', '\t']).next()).or_default().push(line);
        }
        groups
    }
    one == other || (one.len() == other.len() && by_subject(one) == by_subject(other))
}
