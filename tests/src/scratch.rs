//! The folder of one test's logs and state, which outlives the test only if it fails.

use std::cell::RefCell;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::{env, thread};

/// Names the folder under which tests make theirs.
pub(crate) const PARENT_VARIABLE: &str = "NEUTRON_LAB_LOGS";
/// When set, logs are kept even after a success.
pub(crate) const KEEP_VARIABLE: &str = "NEUTRON_LAB_KEEP";

thread_local! {
    static CURRENT: RefCell<Weak<Scratch>> = const { RefCell::new(Weak::new()) };
}

pub(crate) struct Scratch(PathBuf);

impl Scratch {
    /// The calling thread's folder, so that all the nodes of a test log side by side.
    pub(crate) fn current() -> Arc<Self> {
        CURRENT.with_borrow_mut(|current| {
            current.upgrade().unwrap_or_else(|| {
                let scratch = Arc::new(Self::create());
                *current = Arc::downgrade(&scratch);
                scratch
            })
        })
    }

    fn create() -> Self {
        let parent = env::var_os(PARENT_VARIABLE).map_or_else(env::temp_dir, PathBuf::from);
        // The name is short because socket paths are, and dnsmasq reads here as `nobody`.
        let dir = tempfile::Builder::new()
            .prefix("lab-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir_in(&parent)
            .unwrap_or_else(|error| panic!("no folder in {}: {error}", parent.display()));
        Self(dir.keep())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if thread::panicking() || env::var_os(KEEP_VARIABLE).is_some() {
            eprintln!("logs are kept in {}", self.0.display());
        } else if let Err(error) = fs::remove_dir_all(&self.0) {
            eprintln!("cannot remove {}: {error}", self.0.display());
        }
    }
}
