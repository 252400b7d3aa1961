//! Which `dnsmasq_config_file` a running dnsmasq has read, with the files that it includes.
//!
//! Deployment tools copy that file anew whenever the agent's container starts, so its times alone
//! would call for needless restarts. A record in the server's directory has a digest of it.

use std::path::{Path, PathBuf};

use tracing::warn;
use uuid::Uuid;

use super::{config, file};
use crate::files;
use crate::process::{Process, Program};

pub(super) struct Provenance<'a> {
    record: PathBuf,
    config_file: Option<&'a Path>,
}

/// Names a process in a way that no later one with its pid shares.
fn identity(process: &Process) -> String {
    format!("{} {} ", process.pid, process.started_after_boot().unwrap_or_default().as_millis())
}

impl<'a> Provenance<'a> {
    pub(super) fn new(directory: &Path, config_file: Option<&'a Path>) -> Self {
        Self { record: directory.join(file::STARTED), config_file }
    }

    /// The digest of the files as they are now.
    pub(super) fn digest(&self) -> String {
        let sources = config::sources(self.config_file).into_iter();
        let content = Vec::from_iter(sources.flat_map(|source| source.content));
        Uuid::new_v5(&Uuid::nil(), &content).to_string()
    }

    /// The digest that is on record for a process that this driver has started or adopted.
    pub(super) fn recorded(&self, process: &Process) -> Option<String> {
        let text = files::read(&self.record).ok()??;
        Some(text.strip_prefix(&identity(process))?.trim_end().into())
    }

    /// Losing the record costs at most a reload or a restart.
    pub(super) fn record(&self, process: &Process, digest: &str) {
        if let Err(error) =
            files::replace(&self.record, &format!("{}{digest}\n", identity(process)))
        {
            warn!("{error}");
        }
    }

    pub(super) fn has_changed_since(&self, process: &Process) -> bool {
        if self.config_file.is_none() {
            return false;
        }
        if let Some(digest) = self.recorded(process) {
            return digest != self.digest();
        }
        // Where there are wrappers, the agent's file is a fresh copy, and a side container's is
        // the original.
        config::sources(self.config_file).iter().any(|config::Source { path, .. }| {
            let its_own = process.view_of(path);
            let is_copy = Program::Dnsmasq.is_wrapped() && files::are_same(path, &its_own);
            !is_copy && files::changed_at(&its_own) > process.started_at()
        })
    }
}
