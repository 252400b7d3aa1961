//! Which `dnsmasq_config_file` a running dnsmasq has read.
//!
//! Deployment tools copy that file anew whenever the agent's container starts, so its times alone
//! would call for needless restarts. A record in the server's directory has a digest of it.

use std::path::{Path, PathBuf};

use tracing::warn;
use uuid::Uuid;

use super::file;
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

    /// The digest of the file as it is now.
    pub(super) fn digest(&self) -> String {
        let content = self.config_file.and_then(|it| std::fs::read(it).ok()).unwrap_or_default();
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
        let Some(path) = self.config_file else { return false };
        if let Some(digest) = self.recorded(process) {
            return digest != self.digest();
        }
        // Where there are wrappers, the agent's file is a fresh copy, and a side container's is
        // the original.
        let its_own = process.view_of(path);
        let is_copy = Program::Dnsmasq.is_wrapped() && files::are_same(path, &its_own);
        !is_copy && files::changed_at(&its_own) > process.started_at()
    }
}
