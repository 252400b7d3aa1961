//! The seal in a server's directory, which holds only while nobody else has been at work there.
//!
//! Neutron's agent and our earlier releases know nothing of seals. But every agent gives dnsmasq new
//! tables by replacing their files, and new arguments by a start, for which it replaces the lease
//! file. So a seal is stored with the identity of those files.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use uuid::Uuid;

use super::file;
use crate::{Error, files};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Seal {
    pub(crate) word: String,
    /// How many servers the network has, so that the removal of one shows in the others.
    pub(crate) servers: usize,
}

impl Seal {
    /// The directory's seal, if it has one that holds.
    pub(crate) fn read(directory: &Path) -> Option<Self> {
        let text = files::read(&directory.join(file::SEALED)).ok()??;
        let mut words = text.split(' ');
        let seal = Self { word: words.next()?.into(), servers: words.next()?.parse().ok()? };
        (text == seal.record(directory)).then_some(seal)
    }

    /// Seals the files as they are now.
    pub(crate) fn store(&self, directory: &Path) -> Result<(), Error> {
        files::update(&directory.join(file::SEALED), &self.record(directory))
    }

    pub(crate) fn withdraw(directory: &Path) -> Result<(), Error> {
        files::remove(&directory.join(file::SEALED))
    }

    fn record(&self, directory: &Path) -> String {
        format!("{} {} {}\n", self.word, self.servers, fingerprint(directory))
    }
}

/// The time of a change of status is left out, since deployment tools set owners at each start.
fn fingerprint(directory: &Path) -> Uuid {
    let nanos = |time: std::io::Result<SystemTime>| {
        time.ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok()).unwrap_or_default().as_nanos()
    };
    let identity = |name| match fs::metadata(directory.join(name)) {
        Err(_) => "none\n".to_owned(),
        // dnsmasq rewrites this one in place. A file system soon uses an inode again.
        Ok(it) if name == file::LEASES => format!("{} {}\n", it.ino(), nanos(it.created())),
        Ok(it) => format!("{} {} {}\n", it.ino(), it.len(), nanos(it.modified())),
    };
    let names = [file::HOST, file::ADDN_HOSTS, file::OPTS, file::INTERFACE, file::LEASES];
    Uuid::new_v5(&Uuid::nil(), String::from_iter(names.map(identity)).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_outlasts_dnsmasqs_work_and_no_agents() {
        let directory = tempfile::tempdir().unwrap();
        let (directory, seal) = (directory.path(), Seal { word: "a".into(), servers: 1 });
        for name in [file::HOST, file::ADDN_HOSTS, file::OPTS, file::INTERFACE, file::LEASES] {
            files::replace(&directory.join(name), "same").unwrap();
            seal.store(directory).unwrap();
            assert_eq!(Seal::read(directory).as_ref(), Some(&seal));
            files::replace(&directory.join(name), "same").unwrap();
            assert_eq!(Seal::read(directory), None, "{name}");
        }

        seal.store(directory).unwrap();
        fs::write(directory.join(file::LEASES), "a new lease").unwrap();
        fs::write(directory.join(file::PID), "7").unwrap();
        assert_eq!(Seal::read(directory), Some(seal));
        Seal::withdraw(directory).unwrap();
        assert_eq!(Seal::read(directory), None);
    }
}
