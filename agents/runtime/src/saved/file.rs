//! A daemon's state file on the disk.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::fcntl::OFlag;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;
use tracing::{info, warn};

use super::format::{self, Body, Identity, MAX_SIZE, Seal, Unusable};
use crate::CommonOptions;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// The file `PROGRAM.state` under `state_path`.
///
/// The time of its last modification is when the state was last known to be the server's.
#[derive(Debug, Clone)]
pub struct StateFile {
    path: PathBuf,
    program: &'static str,
    version: u32,
    identity: Identity,
    boot: String,
    max_age: Duration,
}

/// State that was read back. It may be used only if the host has its seal.
#[derive(Debug)]
#[non_exhaustive]
pub struct Restored<T> {
    /// The state.
    pub state: T,
    /// The file's seal.
    pub seal: Seal,
    /// How long ago it was last known to be the server's.
    pub age: Duration,
}

impl StateFile {
    /// The file of a program whose state has this format version.
    pub fn new(common: &CommonOptions, program: &'static str, version: u32) -> Self {
        Self {
            path: common.state_path.join(format!("{program}.state")),
            program,
            version,
            identity: [("host".into(), common.host.as_str().into())].into(),
            boot: fs::read_to_string(BOOT_ID).unwrap_or_default().trim().into(),
            max_age: common.offline_start_max_age,
        }
    }

    /// Ties the file to a setting, so that one saved with another value is not used.
    pub fn tied_to(mut self, setting: &str, value: Value) -> Self {
        self.identity.insert(setting.into(), value);
        self
    }

    /// Takes this as the id of the present boot, in the place of the kernel's.
    pub fn in_boot(self, boot: impl Into<String>) -> Self {
        Self { boot: boot.into(), ..self }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it may be used after a reboot. Then it, and the withdrawal of its seal, must survive
    /// a power failure.
    pub fn is_durable(&self) -> bool {
        !self.max_age.is_zero()
    }

    /// Reads the state, if there is any that may be used. Otherwise one line of the log says why not.
    pub fn load<T: DeserializeOwned>(&self) -> Option<Restored<T>> {
        match self.read() {
            Err(Unusable::Unreadable(error)) if error.kind() == io::ErrorKind::NotFound => None,
            outcome => outcome.inspect_err(|cause| self.set_aside(cause)).ok()?,
        }
    }

    /// Renames the file to `PROGRAM.state.rejected`, and logs why.
    pub fn set_aside(&self, cause: &Unusable) {
        // If it stays, the next start refuses it again.
        let _ = fs::rename(&self.path, self.path.with_extension("state.rejected"));
        warn!("the saved state in {} is set aside: {cause}", self.path.display());
    }

    fn read<T: DeserializeOwned>(&self) -> Result<Option<Restored<T>>, Unusable> {
        let file = self.open()?;
        let (metadata, mut bytes) = (file.metadata()?, Vec::new());
        if metadata.len() > MAX_SIZE {
            return Err(Unusable::TooLarge);
        }
        file.take(MAX_SIZE).read_to_end(&mut bytes)?;
        let (seal, body) = format::open(self.program, self.version, &bytes)?;
        let Body { identity, boot, .. } = Body::<&RawValue>::parse(body)?;
        // A setting that only a later release ties the file to was not yet of any consequence.
        if let Some((name, _)) = identity.iter().find(|&(k, v)| self.identity.get(k) != Some(v)) {
            return Err(Unusable::Foreign(name.escape_debug().to_string()));
        }

        let age = metadata.modified()?.elapsed();
        let has_rebooted = boot != self.boot || boot.is_empty();
        if has_rebooted && !age.as_ref().is_ok_and(|&age| age < self.max_age) {
            // It stays, so that an operator can still raise the limit.
            let age = age.map_or("in the future".into(), |age| format!("{} s old", age.as_secs()));
            info!(
                "the saved state in {} is not used: it is from before the last reboot and {age}, \
                 and offline_start_max_age is {} s",
                self.path.display(),
                self.max_age.as_secs(),
            );
            return Ok(None);
        }
        Ok(Some(Restored { state: Body::parse(body)?.state, seal, age: age.unwrap_or_default() }))
    }

    /// Replaces the file, unless it has the seal of this very state. Returns the seal, and how many
    /// bytes it wrote.
    pub(super) fn write(
        &self,
        state: &impl Serialize,
        current_at: SystemTime,
    ) -> io::Result<(Seal, usize)> {
        let body = Body { identity: self.identity.clone(), boot: self.boot.clone(), state };
        let body = serde_json::to_vec(&body)?;
        let (seal, header) = format::header(self.program, self.version, &body);
        let parts = [header.as_bytes(), &body];
        if (header.len() + body.len()) as u64 > MAX_SIZE {
            return Err(io::Error::other(Unusable::TooLarge));
        } else if self.holds(parts).unwrap_or(false) {
            return self.touch(current_at).map(|()| (seal, 0));
        }
        let temporary = self.path.with_extension("state.new");
        let replace = || {
            // An old one might be a link, or have other permissions.
            let _ = fs::remove_file(&temporary);
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
            parts.iter().try_for_each(|part| file.write_all(part))?;
            file.set_modified(current_at)?;
            if self.is_durable() {
                file.sync_all()?;
            }
            fs::rename(&temporary, &self.path)
        };
        replace().inspect_err(|_| _ = fs::remove_file(&temporary))?;
        Ok((seal, body.len()))
    }

    fn holds(&self, [header, body]: [&[u8]; 2]) -> io::Result<bool> {
        let (mut file, mut found) = (self.open()?, vec![0; header.len()]);
        file.read_exact(&mut found)?;
        if found != header {
            return Ok(false);
        }
        found.clear();
        file.take(MAX_SIZE).read_to_end(&mut found)?;
        Ok(found == body)
    }

    pub(super) fn touch(&self, current_at: SystemTime) -> io::Result<()> {
        self.open()?.set_modified(current_at)
    }

    /// Deletes the file for good, which works on a full disk too.
    pub(super) fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Ok(()) if self.is_durable() => File::open(self.path.with_file_name("."))?.sync_all(),
            outcome => outcome,
        }
    }

    /// Follows no link, and does not wait for a pipe's writer.
    fn open(&self) -> io::Result<File> {
        let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
        OpenOptions::new().read(true).custom_flags(flags.bits()).open(&self.path)
    }
}
