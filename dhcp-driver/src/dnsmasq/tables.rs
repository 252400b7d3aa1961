//! The files that dnsmasq reads again on SIGHUP.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{file, hosts, options};
use crate::Settings;
use crate::scope::{Omission, ServerScope};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Tables {
    pub(super) host: String,
    pub(super) addn_hosts: String,
    pub(super) opts: String,
}

impl Tables {
    /// `previous` is the `host` file that these will replace.
    pub(super) fn render(
        scope: &ServerScope<'_>,
        settings: &Settings,
        previous: &str,
        omissions: &mut Vec<Omission>,
    ) -> Self {
        let (host, addn_hosts) = hosts::render(scope, &settings.dnsmasq, previous, omissions);
        Self { host, addn_hosts, opts: options::render(scope, settings, omissions) }
    }

    pub(super) fn files(&self, directory: &Path) -> [(PathBuf, &str); 3] {
        [(file::ADDN_HOSTS, &self.addn_hosts), (file::OPTS, &self.opts), (file::HOST, &self.host)]
            .map(|(name, text)| (directory.join(name), text.as_str()))
    }
}

/// Whether two versions of a table say the same. Each line begins with the MAC, address or tag
/// that it is about, and order matters only among lines that begin alike.
pub(super) fn same_table(one: &str, other: &str) -> bool {
    fn by_subject(text: &str) -> BTreeMap<Option<&str>, Vec<&str>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for line in text.lines() {
            groups.entry(line.split([',', '\t']).next()).or_default().push(line);
        }
        groups
    }
    one == other || (one.len() == other.len() && by_subject(one) == by_subject(other))
}
