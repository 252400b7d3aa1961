//! Finding the running daemon.
//!
//! The kernel lists the listening sockets of each network namespace, with their paths. A daemon's
//! socket has its program's name, so that list has every daemon that works on this namespace's
//! network and no other, whatever files it was started with and whichever container it is in.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use nix::unistd::{User, geteuid};

use super::socket_name;
use crate::Program;
use crate::process::Process;

const SOCKETS: &str = "/proc/thread-self/net/unix";
/// The `Flags` of a listening socket in that table.
const LISTENING: &str = "00010000";
/// The user that packages run the daemons as.
const SERVICE_USER: &str = "neutron";
const CAP_NET_ADMIN: u64 = 1 << 12;

/// A daemon that listens.
#[derive(Debug, Clone)]
pub(super) struct Listener {
    /// Its socket, by the path that it gave.
    path: PathBuf,
    /// Unknown to a caller that cannot look into it.
    pub(super) process: Option<Process>,
}

/// Why there is no one daemon to ask.
#[derive(Debug, thiserror::Error)]
pub(super) enum NotFound {
    #[error("not running: none listens in this network namespace")]
    Absent,
    #[error("several are running, so choose one with --config-file or --state_path: {}", list(.0))]
    Several(Vec<Listener>),
    #[error(
        "not running, unless it is {}, which has neither a trusted user nor CAP_NET_ADMIN: to ask \
         that one, give its --config-file",
        list(.0)
    )]
    Untrusted(Vec<Listener>),
    #[error("cannot look for it in {SOCKETS}, so give its --config-file: {0}")]
    Unlisted(io::Error),
}

/// The only daemon of this program in the caller's network namespace.
pub(super) fn find(program: &Program) -> Result<Listener, NotFound> {
    let table = fs::read(SOCKETS).map_err(NotFound::Unlisted)?;
    let sockets = listening(&String::from_utf8_lossy(&table), &socket_name(program));
    if sockets.is_empty() {
        return Err(NotFound::Absent);
    }
    let neighbours: Vec<_> = Process::all().filter(|it| it.shares_namespace("net")).collect();
    let listeners = sockets.into_iter().map(|(inode, path)| {
        let holds = |process: &Process| process.sockets().any(|socket| socket == inode);
        Listener { path, process: neighbours.iter().copied().find(holds) }
    });
    let (mut trusted, others): (Vec<_>, Vec<_>) = listeners.partition(Listener::is_trusted);
    if trusted.iter().any(Listener::is_in_sight) {
        trusted.retain(Listener::is_in_sight);
    }
    match trusted.len() {
        0 => Err(NotFound::Untrusted(others)),
        1 => Ok(trusted.remove(0)),
        _ => Err(NotFound::Several(trusted)),
    }
}

/// The inode and path of each listening socket whose file has this name.
fn listening(table: &str, name: &str) -> Vec<(u64, PathBuf)> {
    let parse = |line: &str| {
        // Six columns of fixed width, an inode that is padded on the left, and the path as it is.
        let columns: Vec<_> = line.splitn(7, ' ').collect();
        let [_, _, _, LISTENING, _, _, rest] = columns[..] else { return None };
        let (inode, path) = rest.trim_start().split_once(' ')?;
        let is_ours = !path.starts_with('@') && Path::new(path).file_name()? == name;
        is_ours.then_some((inode.parse().ok()?, path.into()))
    };
    table.lines().filter_map(parse).collect()
}

impl Listener {
    /// The caller's way to its socket.
    pub(super) fn socket(&self) -> PathBuf {
        self.process.map_or_else(|| self.path.clone(), |process| process.reach(&self.path))
    }

    /// Whether more is known of it than a path, which anyone could have chosen.
    fn is_in_sight(&self) -> bool {
        self.process.is_some() || self.path.exists()
    }

    /// Any user can listen under a daemon's name, and must not get to answer for it.
    fn is_trusted(&self) -> bool {
        let is_known = |user: u32| {
            let service = || User::from_name(SERVICE_USER).ok().flatten();
            [0, geteuid().as_raw()].contains(&user)
                || service().is_some_and(|service| service.uid.as_raw() == user)
        };
        let Some(process) = self.process else {
            // A socket that cannot be seen cannot answer either, and the attempt will say why.
            return fs::symlink_metadata(&self.path).map_or(true, |file| is_known(file.uid()));
        };
        let user = process.status("Uid").and_then(|ids| ids.split('\t').nth(1)?.parse().ok());
        let granted = process.status("CapEff").and_then(|hex| u64::from_str_radix(&hex, 16).ok());
        // In a user namespace of its own, anyone has every capability.
        user.is_some_and(is_known)
            || granted.is_some_and(|set| set & CAP_NET_ADMIN != 0)
                && process.shares_namespace("user")
    }
}

impl fmt::Display for Listener {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.process {
            Some(process) => write!(out, "{process} on {}", self.path.display()),
            None => write!(out, "the process on {}", self.path.display()),
        }
    }
}

fn list(listeners: &[Listener]) -> String {
    listeners.iter().map(Listener::to_string).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listening_sockets_with_the_whole_name_count() {
        let table = "\
Num       RefCount Protocol Flags    Type St Inode Path
0000000000000000: 00000002 00000000 00010000 0001 01   417 /var/lib/my state/agent.sock
0000000000000000: 00000003 00000000 00000000 0001 03 90001 /var/lib/my state/agent.sock
0000000000000000: 00000002 00000000 00010000 0001 01 90002 /run/other-agent.sock
0000000000000000: 00000002 00000000 00010000 0001 01 90003 @/agent.sock
0000000000000000: 00000002 00000000 00010000 0001 01 90004
0000000000000000: 00000002 00000000 00010000 0001 01 9000005 state/agent.sock
";
        let expected =
            [(417, "/var/lib/my state/agent.sock".into()), (9000005, "state/agent.sock".into())];
        assert_eq!(listening(table, "agent.sock"), expected);
    }
}
