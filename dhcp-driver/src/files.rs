//! Files that a reader sees whole or not at all.
//!
//! No content is synced to disk: after a reboot every file is checked, and made again if need be.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::Error;

/// The most that is read from or written to one file: the tables of some 500,000 addresses.
const LARGEST_MIB: u64 = 64;

fn check_size(bytes: u64) -> io::Result<()> {
    if bytes > LARGEST_MIB << 20 {
        let message = format!("it is over the limit of {LARGEST_MIB} MiB");
        return Err(io::Error::new(ErrorKind::FileTooLarge, message));
    }
    Ok(())
}

/// New content that is on the disk, but not yet under its name. Dropping it discards it.
///
/// Staging is what a full disk can refuse, so callers stage all they need before they act.
pub(crate) struct Staged {
    temporary: PathBuf,
    path: PathBuf,
}

impl Staged {
    pub(crate) fn new(path: &Path, content: &str) -> Result<Self, Error> {
        // The name is fixed, so what a killed agent left is overwritten and cannot pile up.
        let name = path.file_name().unwrap_or_default().display();
        let temporary = path.with_file_name(format!(".{name}.new"));
        let staged = Self { temporary, path: path.into() };
        remove(&staged.temporary)?;
        let write = || {
            check_size(content.len() as u64)?;
            let mut file = File::create_new(&staged.temporary)?;
            // dnsmasq reads as `nobody`, whatever our umask.
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.write_all(content.as_bytes())
        };
        write().map_err(|cause| Error::file("write", path, cause))?;
        Ok(staged)
    }

    pub(crate) fn commit(self) -> Result<(), Error> {
        fs::rename(&self.temporary, &self.path).map_err(|it| Error::file("replace", &self.path, it))
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary);
    }
}

pub(crate) fn replace(path: &Path, content: &str) -> Result<(), Error> {
    Staged::new(path, content)?.commit()
}

/// Replaces the file unless it has this content.
pub(crate) fn update(path: &Path, content: &str) -> Result<(), Error> {
    let is_current = read(path).is_ok_and(|old| old.as_deref() == Some(content));
    if is_current { Ok(()) } else { replace(path, content) }
}

fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// The file's text, or `None` if there is no such file.
pub(crate) fn read(path: &Path) -> Result<Option<String>, Error> {
    let read = || {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        check_size(size)?;
        // It may grow meanwhile, or be a device.
        let mut bytes = Vec::with_capacity(size as usize + 64);
        file.take((LARGEST_MIB << 20) + 1).read_to_end(&mut bytes)?;
        check_size(bytes.len() as u64)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    optional(read()).map_err(|cause| Error::file("read", path, cause))
}

/// When the file's content or identity last changed. Unlike `mtime`, this cannot be set back.
pub(crate) fn changed_at(path: &Path) -> Option<SystemTime> {
    let status = fs::metadata(path).ok()?;
    let (seconds, nanos) = (status.ctime().try_into().ok()?, status.ctime_nsec().try_into().ok()?);
    Some(SystemTime::UNIX_EPOCH + Duration::new(seconds, nanos))
}

/// Whether two paths lead to one file.
pub(crate) fn are_same(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::metadata(path).map(|it| (it.dev(), it.ino())).ok();
    identity(one) == identity(other)
}

/// Whether a daemon that we start may write there. Unless we are root, it lacks our `DAC_OVERRIDE`,
/// and so does the check that `access` makes.
pub(crate) fn is_writable_unaided(path: &Path) -> bool {
    nix::unistd::access(path, nix::unistd::AccessFlags::W_OK).is_ok()
}

/// The names in a directory, or none if there is no such directory.
pub(crate) fn list(path: &Path) -> Result<Vec<String>, Error> {
    let names = || -> io::Result<_> {
        let entries = optional(fs::read_dir(path))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    };
    names().map_err(|cause| Error::file("list", path, cause))
}

pub(crate) fn remove(path: &Path) -> Result<(), Error> {
    optional(fs::remove_file(path)).map(drop).map_err(|cause| Error::file("remove", path, cause))
}

/// Waits until the names in a directory, and the lack of others, are on the disk.
pub(crate) fn sync_directory(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|it| it.sync_all()).map_err(|cause| Error::file("sync", path, cause))
}

pub(crate) fn remove_directory(path: &Path) -> Result<(), Error> {
    optional(fs::remove_dir_all(path)).map(drop).map_err(|cause| Error::file("remove", path, cause))
}

/// Makes a directory and its parents, readable by all.
pub(crate) fn make_directory(path: &Path) -> Result<(), Error> {
    if path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), make_directory)?;
    match fs::create_dir(path) {
        Err(_) if path.is_dir() => Ok(()),
        made => made
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))
            .map_err(|cause| Error::file("create", path, cause)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_over_the_limit_is_neither_read_nor_written() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("leases");
        let too_long = "\0".repeat((LARGEST_MIB << 20) as usize + 1);
        replace(&path, "small").unwrap();
        let unwritten = replace(&path, &too_long).unwrap_err();
        assert_eq!(read(&path).unwrap().as_deref(), Some("small"));

        File::create(&path).unwrap().set_len(1 << 32).unwrap();
        for error in [unwritten, read(&path).unwrap_err()] {
            assert!(
                error.to_string().ends_with("leases: it is over the limit of 64 MiB"),
                "{error}"
            );
        }
    }
}
