//! Another process, as `/proc` shows it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

/// A process, by its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(pub(crate) u32);

impl Process {
    /// Every process that is visible from here.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Self))
    }

    fn entry(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    /// Whether it is in the caller's namespace of this kind, such as `net`.
    pub(crate) fn shares_namespace(self, kind: &str) -> bool {
        let own = Path::new("/proc/thread-self/ns").join(kind);
        is_same_file(&self.entry("ns").join(kind), &own)
    }

    /// Whether it has a root directory other than the caller's.
    pub(crate) fn is_in_container(self) -> bool {
        let root = self.entry("root");
        root.exists() && !is_same_file(&root, Path::new("/"))
    }

    /// The inodes of the sockets that it has open.
    pub(crate) fn sockets(self) -> impl Iterator<Item = u64> {
        fs::read_dir(self.entry("fd")).into_iter().flatten().flatten().filter_map(|entry| {
            let target = fs::read_link(entry.path()).ok()?;
            target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
        })
    }

    /// One field of its `status` file, such as `CapEff`.
    pub(crate) fn status(self, field: &str) -> Option<String> {
        let status = fs::read_to_string(self.entry("status")).ok()?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Some(value?.trim().to_owned())
    }

    /// The caller's way to a path of the process, which may have another root or working directory.
    /// A caller that may not look into the process gets the path as it is.
    pub(crate) fn reach(self, path: &Path) -> PathBuf {
        let (base, rest) = match path.strip_prefix("/") {
            Ok(rest) => (self.entry("root"), rest),
            Err(_) => (self.entry("cwd"), path),
        };
        let through = base.join(rest);
        if !base.exists() || is_same_file(&through, path) { path.into() } else { through }
    }

    pub(crate) fn command_line(self) -> io::Result<Vec<std::ffi::OsString>> {
        let bytes = fs::read(self.entry("cmdline"))?;
        let words = bytes.strip_suffix(b"\0").unwrap_or(&bytes).split(|&byte| byte == 0);
        Ok(words.map(|word| OsStr::from_bytes(word).to_owned()).collect())
    }

    pub(crate) fn environment(self) -> io::Result<Vec<(String, String)>> {
        let bytes = fs::read(self.entry("environ"))?;
        let pairs = bytes.split(|&byte| byte == 0);
        let pairs = pairs.filter_map(|pair| str::from_utf8(pair).ok()?.split_once('='));
        Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl fmt::Display for Process {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "process {}", self.0)
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    identity(one).is_some_and(|one| Some(one) == identity(other))
}
