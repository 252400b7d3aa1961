//! The bytes of a state file: one line that names the format and has the checksum, and then JSON.

use std::collections::BTreeMap;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

/// The most bytes that a file may have.
pub(super) const MAX_SIZE: u64 = 64 << 20;

/// The checksum of a state file, by which a host names the one file that agrees with it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Seal(String);

impl Seal {
    fn of(body: &[u8]) -> Self {
        Self(format!("{:x}", Sha256::digest(body)))
    }

    /// Its 64 hexadecimal digits.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Seal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Why a state file is set aside.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Unusable {
    /// It cannot be read.
    #[error("it cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    /// It is larger than any that a daemon writes.
    #[error("it is larger than {} MiB", MAX_SIZE >> 20)]
    TooLarge,
    /// It is not as it was written.
    #[error("it is damaged: {0}")]
    Damaged(String),
    /// A later release wrote it.
    #[error("it has format version {0}, which this release does not know")]
    Version(u32),
    /// It was written with another value of this setting.
    #[error("it was saved with another value of {0}")]
    Foreign(String),
    /// The host does not have its seal.
    #[error("this host may have been wired from newer state since it was saved")]
    Unsealed,
}

/// The host's name, and the other settings that decide what the state is and what it means.
pub(super) type Identity = BTreeMap<String, Value>;

#[derive(Serialize, Deserialize)]
pub(super) struct Body<T> {
    pub(super) identity: Identity,
    /// The kernel's id of the boot in which it was written.
    pub(super) boot: String,
    pub(super) state: T,
}

impl<'a, T: Deserialize<'a>> Body<T> {
    pub(super) fn parse(body: &'a [u8]) -> Result<Self, Unusable> {
        serde_json::from_slice(body).map_err(|error| {
            Unusable::Damaged(format!("its JSON is wrong at byte {}", error.column()))
        })
    }
}

/// A body's seal, and the first line of its file.
pub(super) fn header(program: &str, version: u32, body: &[u8]) -> (Seal, String) {
    let seal = Seal::of(body);
    let line = format!("{program} {version} {seal}\n");
    (seal, line)
}

/// Checks a file's first line, and returns its seal and its body.
pub(super) fn open<'a>(
    program: &str,
    version: u32,
    bytes: &'a [u8],
) -> Result<(Seal, &'a [u8]), Unusable> {
    let unknown = || Unusable::Damaged(format!("it is no state file of {program}"));
    let end = bytes.iter().position(|&byte| byte == b'\n').ok_or_else(unknown)?;
    let (line, body) = (str::from_utf8(&bytes[..end]).map_err(|_| unknown())?, &bytes[end + 1..]);
    let mut words = line.splitn(3, ' ');
    if words.next() != Some(program) {
        return Err(unknown());
    }
    match words.next().and_then(|number| number.parse().ok()).ok_or_else(unknown)? {
        found if found == version => {}
        other => return Err(Unusable::Version(other)),
    }
    let seal = Seal::of(body);
    match words.next() == Some(seal.as_str()) {
        true => Ok((seal, body)),
        false => Err(Unusable::Damaged("its checksum is wrong".into())),
    }
}
