//! dnsmasq's log files. It does not start unless it can open them.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use tracing::info;

use super::config;
use crate::Error;
use crate::files;

/// The files that these arguments, or these lines of a configuration file, have it log to.
pub(super) fn named_in<'a>(options: impl Iterator<Item = &'a str>) -> Vec<PathBuf> {
    let facilities = options.filter_map(|option| config::value_of("log-facility", option));
    // Anything else is a syslog facility.
    facilities.filter(|value| value.contains('/')).map(config::absolute).collect()
}

/// Makes sure that a dnsmasq of ours can write to a log.
///
/// A dnsmasq that root started has given its log to `nobody`. Taking the log back would need
/// `CAP_CHOWN`, so it is renamed, as a rotation would. Any dnsmasq that has the old file open goes
/// on writing there.
pub(super) fn claim(path: &Path) -> Result<(), Error> {
    // A log that the configuration file names is every network's.
    static LOCK: Mutex<()> = Mutex::new(());
    let _guard = LOCK.lock();
    if files::is_writable_unaided(path) {
        return Ok(());
    }
    if path.is_file() {
        let changed = files::changed_at(path).and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        let aside = format!("{}.{}", path.display(), changed.unwrap_or_default().as_secs());
        fs::rename(path, &aside).map_err(|cause| Error::file("rename", path, cause))?;
        info!("{} was another user's, and is now {aside}", path.display());
    }
    let created = File::options().append(true).create(true).mode(0o640).open(path);
    created.map(drop).map_err(|cause| Error::file("create", path, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_files_count_as_logs() {
        let options = [
            "--log-facility=/var/log/a",
            " log-facility = \"/var/log/b\" # all networks",
            "log-facility=local0",
            "log-facility=-",
            "#log-facility=/var/log/c",
            "log-async",
        ];
        assert_eq!(named_in(options.into_iter()), ["/var/log/a", "/var/log/b"].map(PathBuf::from));
    }
}
