//! The programs that run as daemons.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use net_support::daemon::{CapabilitySet, installed};

/// How many connections a haproxy takes. Further ones wait in its queue.
pub(crate) const MOST_CONNECTIONS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Program {
    Dnsmasq,
    Haproxy,
}

impl Program {
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::Dnsmasq => "dnsmasq",
            Self::Haproxy => "haproxy",
        }
    }

    /// Whether the name runs a script, such as kolla's, which starts the program in a side
    /// container.
    pub(crate) fn is_wrapped(self) -> bool {
        installed(self.name()).first().is_some_and(|it| is_script(it))
    }

    /// The program itself, behind any wrappers.
    pub(crate) fn unwrapped(self) -> Option<PathBuf> {
        installed(self.name()).into_iter().find(|it| !is_script(it))
    }

    /// The file in these arguments that no other instance uses.
    pub(crate) fn own_file(self, args: &[String]) -> Option<&Path> {
        let file = match self {
            Self::Dnsmasq => args.iter().find_map(|arg| arg.strip_prefix("--pid-file=")),
            Self::Haproxy => args.iter().skip_while(|arg| *arg != "-f").nth(1).map(String::as_str),
        };
        file.map(Path::new)
    }

    /// Whether these arguments are those of the instance with this file, however it is spelled.
    pub(crate) fn is_for(self, args: &[String], own_file: &Path) -> bool {
        let folder = |path: &Path| path.parent()?.canonicalize().ok();
        self.own_file(args).is_some_and(|file| {
            file == own_file
                || (file.iter().rev().take(2).eq(own_file.iter().rev().take(2))
                    && folder(file).is_some_and(|it| Some(it) == folder(own_file)))
        })
    }

    /// The capabilities that the program needs under an agent that is not root. It faces guests, so
    /// it gets no others.
    pub(super) fn capabilities(self) -> CapabilitySet {
        CapabilitySet::NET_BIND_SERVICE
            | match self {
                Self::Dnsmasq => CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW,
                Self::Haproxy => CapabilitySet::SETUID | CapabilitySet::SETGID,
            }
    }
}

fn is_script(path: &Path) -> bool {
    let mut magic = [0; 2];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"#!"
}
