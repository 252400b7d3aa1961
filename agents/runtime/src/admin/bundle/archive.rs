//! The archive's file.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;

/// A bundle names tenants' ports and addresses, so it is its owner's alone, packed or not.
const OWNER_ONLY: u32 = 0o600;

#[derive(Debug, thiserror::Error)]
pub(super) enum ArchiveError {
    #[error("cannot write {}: {cause}", .0.display(), cause = .1)]
    File(PathBuf, io::Error),
    #[error("cannot write to standard output: {0}")]
    Stdout(io::Error),
    #[error("with --output -, redirect standard output, and leave out --json")]
    StdoutInUse,
}

pub(super) enum Destination {
    File(PathBuf, File),
    Stdout,
}

impl Destination {
    /// The file must be new, since an old one may be a link, or be open to others.
    pub(super) fn open(output: &Path, name: &str, wants_json: bool) -> Result<Self, ArchiveError> {
        if output == Path::new("-") {
            let is_in_use = wants_json || io::stdout().is_terminal();
            return if is_in_use { Err(ArchiveError::StdoutInUse) } else { Ok(Self::Stdout) };
        }
        let path =
            if output.is_dir() { output.join(format!("{name}.tar.gz")) } else { output.into() };
        match File::options().write(true).create_new(true).mode(OWNER_ONLY).open(&path) {
            Ok(file) => Ok(Self::File(path, file)),
            Err(error) => Err(ArchiveError::File(path, error)),
        }
    }

    /// Writes the files under one folder, and returns the archive's path if it has one.
    pub(super) fn write(
        self,
        folder: &str,
        time: jiff::Timestamp,
        files: &[(String, String)],
    ) -> Result<Option<PathBuf>, ArchiveError> {
        let pack = |out: &mut dyn Write| {
            let mut archive = tar::Builder::new(GzEncoder::new(out, Compression::default()));
            for (name, text) in files {
                let mut header = tar::Header::new_gnu();
                header.set_size(text.len() as u64);
                header.set_mode(OWNER_ONLY);
                header.set_uid(0);
                header.set_gid(0);
                header.set_mtime(time.as_second().try_into().unwrap_or_default());
                archive.append_data(&mut header, format!("{folder}/{name}"), text.as_bytes())?;
            }
            archive.into_inner()?.finish()?.flush()
        };
        match self {
            Self::Stdout => pack(&mut io::stdout()).map(|()| None).map_err(ArchiveError::Stdout),
            Self::File(path, mut file) => match pack(&mut file) {
                Ok(()) => Ok(Some(path)),
                Err(error) => {
                    // Half an archive would pass for a whole one.
                    let _ = fs::remove_file(&path);
                    Err(ArchiveError::File(path, error))
                }
            },
        }
    }
}
