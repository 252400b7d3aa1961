//! Telling a daemon that runs but does not answer from one that has nothing to do.
//!
//! Only `/proc` is read. A request of our own would be logged by dnsmasq, and lost in a flood.

use std::fs;

use super::handle::{shows_sleep, shows_stop, sleep_count};
use super::{MOST_CONNECTIONS, Process, Program};
use crate::files;

/// DNS, DHCP, HTTP and DHCPv6.
const SERVICE_PORTS: [u16; 4] = [53, 67, 80, 547];

/// What earlier looks at one process have seen.
#[derive(Default)]
pub(super) struct Pulse {
    /// How often it had gone to sleep.
    sleeps: String,
    /// The [`traffic`] of its namespace.
    traffic: String,
    /// While requests wait for it, its [`progress`].
    backlog: Option<u64>,
}

impl Pulse {
    /// Whether requests were waiting at the last look.
    pub(super) fn has_backlog(&self) -> bool {
        self.backlog.is_some()
    }

    /// Whether the process is stopped, or has left requests unread since the last look.
    pub(super) fn is_absent(&mut self, process: &Process) -> bool {
        let status = process.detail("status");
        if shows_stop(&status) {
            return true;
        }
        let before = self.backlog.take();
        if replace(&mut self.sleeps, sleep_count(&status).into()) || awaits_work(process, &status) {
            return false;
        }
        // The table of sockets is slow to read, so an idle network is spared that.
        let has_traffic = replace(&mut self.traffic, traffic(process));
        if (has_traffic || before.is_some()) && has_unread_requests(process) {
            self.backlog = progress(process);
        }
        self.backlog.is_some() && self.backlog == before
    }
}

/// Returns whether the value has changed.
fn replace(value: &mut String, new: String) -> bool {
    std::mem::replace(value, new) != *value
}

/// dnsmasq has one thread, and while that sleeps in `poll`, any request would wake it.
fn awaits_work(process: &Process, status: &str) -> bool {
    process.program == Program::Dnsmasq
        && shows_sleep(status)
        && process.detail("wchan").contains("poll")
}

/// A text that changes whenever a request may have come for the process.
fn traffic(process: &Process) -> String {
    match process.program {
        Program::Dnsmasq => process.detail("net/dev"),
        Program::Haproxy => {
            connections_opened(&process.detail("net/snmp")).unwrap_or_default().into()
        }
    }
}

/// A count that grows while the process works.
fn progress(process: &Process) -> Option<u64> {
    match process.program {
        // Under a flood it never sleeps, but it does read.
        Program::Dnsmasq => {
            datagrams_read(&process.detail("net/snmp"), &process.detail("net/snmp6"))
        }
        // It ends itself if a thread spins, so a thread that runs is at work.
        Program::Haproxy => {
            let threads = files::list(format!("/proc/{}/task", process.pid).as_ref()).ok()?;
            let status = |thread| process.detail(&format!("task/{thread}/status"));
            Some(threads.iter().map(|thread| context_switches(&status(thread))).sum())
        }
    }
}

fn has_unread_requests(process: &Process) -> bool {
    let (tables, most_files) = match process.program {
        Program::Dnsmasq => (["net/udp", "net/udp6"], usize::MAX),
        // At its limit, it leaves connections waiting on purpose.
        Program::Haproxy => (["net/tcp", "net/tcp6"], MOST_CONNECTIONS),
    };
    let tables = tables.map(|table| process.detail(table)).concat();
    let unread = Vec::from_iter(tables.lines().filter_map(unread_socket));
    if unread.is_empty() {
        return false;
    }
    let descriptors = fs::read_dir(format!("/proc/{}/fd", process.pid)).into_iter().flatten();
    let open = Vec::from_iter(descriptors.filter_map(|it| fs::read_link(it.ok()?.path()).ok()));
    open.len() < most_files
        && open.iter().any(|file| unread.iter().any(|socket| file.as_os_str() == &**socket))
}

/// For a line of a table of sockets that shows waiting requests, the socket's name among open files.
fn unread_socket(line: &str) -> Option<String> {
    let [_, local, _, _, queues, _, _, _, _, inode, ..] =
        Vec::from_iter(line.split_whitespace())[..]
    else {
        return None;
    };
    let port = u16::from_str_radix(local.split_once(':')?.1, 16).ok()?;
    let unread = u64::from_str_radix(queues.split_once(':')?.1, 16).ok()?;
    (unread > 0 && SERVICE_PORTS.contains(&port)).then(|| format!("socket:[{inode}]"))
}

/// Linux counts a datagram as received only once a process has read it.
fn datagrams_read(snmp: &str, snmp6: &str) -> Option<u64> {
    let count = |text: &str, name| {
        let mut rows = text.lines().filter_map(|line| line.strip_prefix(name));
        rows.find_map(|row| row.split_whitespace().next()?.parse::<u64>().ok())
    };
    Some(count(snmp, "Udp:")?.wrapping_add(count(snmp6, "Udp6InDatagrams").unwrap_or(0)))
}

/// Linux counts a connection as opened before any process has accepted it.
fn connections_opened(snmp: &str) -> Option<&str> {
    let mut rows = snmp.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    let mut columns = rows.next()?.zip(rows.next()?);
    columns.find_map(|(name, value)| (name == "PassiveOpens").then_some(value))
}

fn context_switches(status: &str) -> u64 {
    let counts = status.lines().filter_map(|line| line.split_once("voluntary_ctxt_switches:"));
    counts.filter_map(|(_, count)| count.trim().parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_waiting_requests_count() {
        let line = |port, queue| {
            format!(
                "  7: 00000000:{port} 00000000:0000 07 00000000:{queue} 00:00000000 00000000 0 0 91 2"
            )
        };
        assert_eq!(unread_socket(&line("0043", "00000900")).as_deref(), Some("socket:[91]"));
        assert_eq!(unread_socket(&line("0043", "00000000")), None);
        assert_eq!(unread_socket(&line("C001", "00000900")), None);

        let snmp = "Tcp: ActiveOpens PassiveOpens\nTcp: 3 4\n";
        assert_eq!(connections_opened(snmp), Some("4"));
        let snmp = "Udp: InDatagrams NoPorts\nUdp: 5 1\nUdpLite: InDatagrams\nUdpLite: 0\n";
        assert_eq!(datagrams_read(snmp, "Udp6InDatagrams    \t2\n"), Some(7));
        assert_eq!(datagrams_read(snmp, ""), Some(5));
    }
}
